/* What all commands share, shunt run and keygen. */
#include "cli/shell.h"

namespace
{

using Commands = Shell;
using Launch = Shell;
using Keygen = Shell;

TEST_F(Commands, EachHasHelp)
{
	for (const std::string name : { "run", "stat", "capture", "doctor", "bench", "config",
					"keygen", "disable", "enable" }) {
		EXPECT_TRUE(has(ok("shunt --help"), { "\n  " + name + " " }));
		EXPECT_TRUE(has(ok("shunt " + name + " --help"), { "Usage: shunt " + name }));
		EXPECT_EQ(ok("shunt help " + name), ok("shunt " + name + " -h"));
	}
	EXPECT_TRUE(has(ok("shunt --version"), { "shunt ", "." }));
}

TEST_F(Commands, MisuseIsExplained)
{
	static const char *const misuses[][2] = {
		{ "", "Usage: shunt COMMAND" },
		{ "stats", "unknown command \"stats\"; the nearest is \"stat\"" },
		{ "--profile latency run true", "flags go after the command" },
		{ "run", "name the program" },
		{ "run --profil=latency --confg x true",
		  "unknown flag --confg; the nearest is --config" },
		{ "run --profile", "--profile needs a value" },
		{ "run --profile fast true", "--profile: \"fast\" is not a valid value" },
		{ "run --set spin true", "--set needs NAME=VALUE" },
		{ "run --set spinn=0 true", "the nearest is \"spin\"" },
		{ "stat --json=1", "--json takes no value" },
		{ "stat -zj", "unknown flag -zj" },
		{ "stat 1 -z", "unknown flag -z" },
		{ "stat redis", "PID: \"redis\" is not a number" },
		{ "stat --interval 10us", "--interval: \"10us\" is out of range" },
		{ "stat --json --prometheus", "choose one" },
		{ "stat --watch --prometheus", "cannot repeat" },
		{ "stat --fabric 1", "takes no PID" },
		{ "config", "name an action" },
		{ "config chek", "the nearest is \"check\"" },
		{ "config check a b", "unexpected \"b\"" },
		{ "config import", "name the libvma.conf" },
		{ "doctor a b", "unexpected \"b\"" },
		{ "doctor --port 65536", "out of range" },
		{ "disable", "name a process" },
		{ "enable 0", "out of range" },
		{ "keygen", "name the one file" },
	};

	for (const auto &misuse : misuses)
		EXPECT_TRUE(has(fails(2, std::string("shunt ") + misuse[0]), { misuse[1] }));
}

TEST_F(Commands, AFullDiskIsAFailure)
{
	EXPECT_TRUE(has(fails(1, "shunt config sample >/dev/full"), { "cannot write" }));
}

TEST_F(Commands, ColourIsOnlyForATerminal)
{
	EXPECT_TRUE(
		has(ok("unset NO_COLOR; on_terminal 'shunt stat --reasons'"), { "\033[1mREASON" }));
	EXPECT_TRUE(lacks(ok("NO_COLOR=1 on_terminal 'shunt stat --reasons'"), "\033"));
	EXPECT_TRUE(lacks(ok("shunt stat --reasons"), "\033"));
}

TEST_F(Launch, BecomesTheProgram)
{
	EXPECT_EQ(ok("shunt run sh -c 'echo $$ >pid' & wait $!; [[ $(<pid) == $! ]]\n"
		     "shunt run printf '%s|' -p --help 'a b'; shunt run -- echo"),
		  "-p|--help|a b|\n");
	EXPECT_EQ(fails(7, "shunt run --set path=shm sh -c 'exit 7'"), "");
	EXPECT_TRUE(has(fails(127, "shunt run absent-program"), { "cannot run absent-program" }));
	EXPECT_TRUE(has(fails(126, "touch data; shunt run ./data"), { "Permission denied" }));
}

TEST_F(Launch, DoesNotStartTheProgramOnBadSettings)
{
	write("x.conf", "\nspinn = 0;");
	EXPECT_TRUE(
		has(fails(2, "shunt run -c x.conf echo started"), { "x.conf:2: ", "\"spin\"" }));
	EXPECT_TRUE(has(fails(2, "SHUNT_SPINN=0 shunt run echo started"), { "SHUNT_SPIN\n" }));
}

TEST_F(Launch, KeepsOtherPreloadsAndAddsItsOwnOnce)
{
	EXPECT_EQ(ok("LD_PRELOAD='libm.so.6 libdl.so.2' shunt run shunt run printenv LD_PRELOAD"),
		  ok("echo libm.so.6:libdl.so.2:$(realpath \"$BUILD\")/libshunt.so"));
}

TEST_F(Launch, FindsItsLibraryInAMovedInstallation)
{
	ok("mkdir -p \"old" BINDIR "\" \"old" LIBDIR "\"\n"
	   "cp \"$BUILD/shunt\" \"old" BINDIR "\"; cp \"$BUILD/libshunt.so\" \"old" LIBDIR "\"\n"
	   "mv old 'new place'; ln -s \"new place" BINDIR "/shunt\" link");
	EXPECT_TRUE(has(ok("./link run sh -c 'cd /; cat /proc/self/maps'"),
			{ folder + "/new place" LIBDIR "/libshunt.so" }));
}

TEST_F(Launch, PassesSettingsToChildrenInOtherFolders)
{
	write("x.conf", "ring_size = 8K;");
	EXPECT_TRUE(has(ok("shunt run -c x.conf -p efficient -s log.file=x.log sh -c 'cd /; shunt "
			   "config show'"),
			{ "profile = \"efficient\"", "ring_size = \"8K\"",
			  "file = \"" + folder + "/x.log\"" }));
}

TEST_F(Launch, WarnsOfProgramsThatCannotUseTheLibrary)
{
	write("main.c", "int main(void) { return 0; }");
	write("go.c", "__attribute__((used, section(\".go.buildinfo\"))) static char info[32];");
	ok("cc -static -o static main.c; cc -o go main.c go.c; cc -o plain main.c\n"
	   "echo \"#!$PWD/static\" >script; chmod +x script; shunt run ./plain");
	for (const std::string name : { "./static", "./script" })
		EXPECT_EQ(fails(0, "shunt run " + name),
			  "shunt: warning: " + name +
				  " is statically linked, so it cannot load the "
				  "library; its sockets stay on the kernel\n");
	EXPECT_TRUE(
		has(fails(0, "PATH=$PWD:$PATH shunt run go"), { "warning: go is a Go program" }));
}

TEST_F(Launch, WarnsOfProgramsForAnotherLoader)
{
	write("main.c", "int main(void) { return 0; }");
	/* The fifth byte of the header gives the word size. Neither program need be able to run. */
	ok("cc -Wl,--dynamic-linker=/absent/ld-musl.so.1 -o musl main.c; cp musl narrow\n"
	   "printf '\\1' | dd of=narrow bs=1 seek=4 conv=notrunc status=none");
	EXPECT_TRUE(has(run("shunt run ./musl").err, { "./musl is linked against musl" }));
	EXPECT_TRUE(has(run("shunt run ./narrow").err, { "./narrow is a 32-bit program" }));
}

TEST_F(Launch, SaysWhyTheLibraryCannotBePreloaded)
{
	ok("mkdir a:b broken; cp \"$BUILD\"/{shunt,libshunt.so} a:b\n"
	   "cp a:b/shunt broken; echo text >broken/libshunt.so");
	EXPECT_TRUE(has(fails(1, "a:b/shunt run echo started"), { "a folder without a colon" }));

	const Output doctor = run("broken/shunt doctor");

	EXPECT_EQ(doctor.status, 1);
	EXPECT_TRUE(has(doctor.out, { "PROBLEM  loopback", "libshunt.so did not load", "fix: " }));
}

/* RHEL 8's kernel calls itself 4.18, and has what 4.19 brought. */
TEST_F(Launch, DoctorJudgesTheKernelByWhatItCanDo)
{
	EXPECT_TRUE(has(ok("setarch --uname-2.6 shunt doctor | grep 'kernel  *Linux'"),
			{ "ok ", "Linux 2.6" }));
}

TEST_F(Launch, RunsAProgramBuiltWithAddressSanitizer)
{
	write("main.c", "int main(void) { return 7; }");
	write("x.conf", "spin = 1us;");
	EXPECT_EQ(
		fails(7, "gcc -fsanitize=address -o checked main.c; shunt run -c x.conf ./checked"),
		"");
}

TEST_F(Launch, WarnsOfASetuidProgram)
{
	if (run("cp /bin/true other; chown 65534 other; chmod u+s other\n"
		"grep -q 'NoNewPrivs:.0' /proc/self/status; [[ $(findmnt -no OPTIONS -T .) != "
		"*nosuid* ]]")
		    .status)
		case_skip("cannot make a program that is setuid to another user");
	EXPECT_TRUE(has(fails(0, "shunt run ./other"), { "warning: ./other is setuid" }));
	ok("cp /bin/true own; chmod u+s own; shunt run ./own");
	/* Nor do the variables reach such a program when the library is in it by other means. */
	ok("cp \"$BUILD/shunt\" .; chown 65534 shunt; chmod u+s shunt; echo mistake >x.conf\n"
	   "SHUNT_PATH=mistake SHUNT_MISTAKE=1 SHUNT_CONFIG=x.conf ./shunt config check");
}

TEST_F(Keygen, MakesAPrivateRandomKeyAndNeverReplacesOne)
{
	EXPECT_TRUE(
		has(ok("umask 0; shunt keygen a; shunt keygen - >b; stat -c %a a; cp a copy\n"
		       "grep -Ecx '[0-9a-f]{64}' a b; SHUNT_RDMA_KEY_FILE=a shunt config check"),
		    { "600\na:1\nb:1\n" }));
	EXPECT_NE(read("a"), read("b"));
	EXPECT_TRUE(has(fails(1, "shunt keygen a"), { "a exists" }));
	EXPECT_EQ(read("a"), read("copy"));
	EXPECT_TRUE(has(fails(1, "shunt keygen absent/a"), { "No such file" }));
}

TEST_F(Keygen, LeavesNoFileWhenItCannotWriteTheKey)
{
	EXPECT_TRUE(has(ok("(trap '' XFSZ; ulimit -f 0; shunt keygen key 2>&1 || echo status $?) | "
			   "cat; test ! -e key"),
			{ "cannot write key: File too large", "status 1" }));
	EXPECT_TRUE(has(fails(1, "shunt keygen - >/dev/full"), { "cannot write the key" }));
}

TEST_F(Keygen, AKeyThatOthersCanReadOrThatIsDamagedIsRefused)
{
	write("x.conf", "\nrdma.key_file = key;");
	ok("shunt keygen key; sed -i 's/.*/\\U&\\r/' key; shunt config check x.conf");
	for (const std::string mode : { "604", "640", "620" })
		EXPECT_TRUE(
			has(fails(2, "chmod " + mode + " key; shunt run -c x.conf echo started"),
			    { "x.conf:2: rdma.key_file: ", "mode " + mode, "chmod 600" }));
	EXPECT_TRUE(has(fails(2, "chmod 600 key; truncate -s 63 key; shunt config check x.conf"),
			{ "not a key of 64 hexadecimal digits" }));
	EXPECT_TRUE(has(fails(2, "SHUNT_RDMA_KEY_FILE=absent shunt config check"),
			{ "SHUNT_RDMA_KEY_FILE: ", "No such file" }));
}

} /* namespace */
