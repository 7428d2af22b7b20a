/* The configuration file and the variables, through shunt config. */
#include <sstream>

#include "cli/shell.h"

namespace
{

using ConfigFile = Shell;

constexpr char clean[] = R"(profile = "latency";
spin = "50us";
ring_size = 262144;
upgrade = { after_calls = 3; };
memory = { prefault = true; };
rdma = { peers = ["10.1.0.0/16"]; };
rules = (
  { port = 5201; path = "kernel"; },
  { program = "feed*"; protocol = "udp"; address = "239.1.0.0/16"; path = "rdma"; mirror = true; },
  { port = "9000-9010"; spin = "forever"; on_fallback = "fail"; }
);
)";

TEST_F(ConfigFile, GivesEachValueWithItsLine)
{
	const std::string at = "# " + folder + "/clean.conf:";

	write("clean.conf", clean);
	EXPECT_TRUE(
		has(ok("shunt config show clean.conf"),
		    { "profile = \"latency\";", at + "1\n", "spin = \"50us\";", at + "2\n",
		      "ring_size = \"256K\";", at + "3\n", "after_calls = 3;", at + "4\n",
		      "prefault = true;", "peers = [\"10.1.0.0/16\"];", at + "6\n",
		      "{ port = 5201; path = \"kernel\"; }, " + at + "8\n",
		      "{ program = \"feed*\"; protocol = \"udp\"; address = \"239.1.0.0/16\"; "
		      "path = \"rdma\"; mirror = true; }, " +
			      at + "9\n",
		      "{ port = \"9000-9010\"; spin = \"forever\"; on_fallback = \"fail\"; } " }));
	EXPECT_EQ(ok("shunt config check clean.conf"), folder + "/clean.conf: ok, with 3 rules\n");
}

TEST_F(ConfigFile, MeansTheSameAsPeopleSaveIt)
{
	std::istringstream edits(R"EDITS(sed '1s/^/\xef\xbb\xbf/'
sed 's/$/\r/'
tr '\n' '\r'
head -c -1
{ cat; printf '# the end'; }
iconv -t UTF-16
{ printf '\xfe\xff'; iconv -t UTF-16BE; }
sed 's/.*/\U&/; s/FEED/feed/'
sed 's/ /\t/g; s/$/  /'
sed 's/ /\xc2\xa0/g'
sed 's/"\([^"]*\)"/\xe2\x80\x9c\1\xe2\x80\x9d/g'
tr '"' "'"
tr -d '"'
tr -d '";'
sed 's/ = /: /g'
sed 's/ = {/ {/'
sed 's/262144/256K/'
sed 's/262144/256 KiB/'
sed 's/262144/"0.25mb"/'
sed 's/262144/0x40000L/'
sed 's/"50us"/0.05 ms/'
sed 's/50us/50\xc2\xb5s/'
sed 's/= \([0-9]*\);/= " \1 ";/'
sed 's/true/"Yes"/'
tr -d '[]'
sed 's/5201/[5201]/; s|10.1.0.0|10.1.2.3|'
tr '()[]' '[]()'
sed 's/"fail"; }/&,/; s|/16"\]|/16",]|'
sed 's/upgrade = { after_calls = 3; }/upgrade.after-calls = 3/'
sed 's|$| // a comment|; 3s|^|/* a "\n } */|')EDITS");

	write("clean.conf", clean);
	const std::string expected = ok("values clean.conf");

	for (std::string edit; std::getline(edits, edit);)
		EXPECT_EQ(ok(edit + " <clean.conf >x.conf; ! cmp -s clean.conf x.conf || exit 9\n"
				    "values x.conf"),
			  expected)
			<< edit;
}

TEST_F(ConfigFile, OneRuleMayStandInPlaceOfAList)
{
	write("x.conf", "rules = { port = 80; path = kernel }");
	EXPECT_TRUE(has(ok("values x.conf"), { "(\n  { port = 80; path = \"kernel\"; }\n);" }));
}

TEST_F(ConfigFile, LargeNumbersKeepTheirValue)
{
	write("x.conf", "upgrade = { after_bytes = 4294967297; };");
	EXPECT_TRUE(has(ok("values x.conf"), { "after_bytes = 4294967297;" }));
}

TEST_F(ConfigFile, AMistakeNamesItsLineAndCause)
{
	static const char *const mistakes[][2] = {
		{ "\nring_sise = 4K;",
		  "2: unknown option \"ring_sise\"; the nearest is \"ring_size\"" },
		{ "peers = [];", "1: unknown option \"peers\"; the nearest is \"rdma.peers\"" },
		{ "rmda = { };", "1: unknown option \"rmda\"; the nearest is \"rdma\"" },
		{ "log = {\r\n\r\nlevl = info };",
		  "3: unknown option \"log.levl\"; the nearest is \"log.level\"" },
		{ "rule = ();", "1: unknown option \"rule\"; the nearest is \"rules\"" },
		{ "profile = latancy;",
		  "1: profile: \"latancy\" is not a valid value; expected default, latency, "
		  "throughput or efficient (the nearest is \"latency\")" },
		{ "spin = 50;", "1: spin: \"50\" needs a unit" },
		{ "spin = 5 parsecs;", "1: spin: \"5 parsecs\" has an unknown unit" },
		{ "spin = -1us;", "1: spin: \"-1us\" is out of range" },
		{ "spin = \"1,5ms\";", "1: spin: \"1,5ms\" is not a number" },
		{ "ring_size = 2K;", "1: ring_size: \"2K\" is out of range; expected a power of "
				     "two from 4K to 64M, or auto" },
		{ "ring_size = 128M;", "1: ring_size: \"128M\" is out of range" },
		{ "ring_size = 100K;", "1: ring_size: \"100K\" is not a power of two" },
		{ "ring_size = 4294971392;", "1: ring_size: \"4294971392\" is out of range" },
		{ "ring_size = 340282366920938463463374607431768215552;",
		  "1: ring_size: \"340282366920938463463374607431768215552\" is out of range" },
		{ "upgrade.after_calls = 1.5;",
		  "1: upgrade.after_calls: \"1.5\" does not come to a whole number" },
		{ "upgrade.after_bytes = 65,536;",
		  "1: expected the name of an option, found \"536;\"" },
		{ "memory.prefault = maybe;",
		  "1: memory.prefault: \"maybe\" is not a valid value; expected true or false" },
		{ "path = [shm, rdma];", "1: path takes one value, not a list" },
		{ "path = { };", "1: path: expected auto, kernel, shm or rdma" },
		{ "rdma = on;", "1: rdma is a group" },
		{ "rdma.peers = [\n\"10.0.0.0/8\",\n\"10.1/16\"\n];",
		  "3: rdma.peers: \"10.1/16\" is not an address" },
		{ "rdma.peers = \"10.0.0.0/33\";",
		  "1: rdma.peers: the prefix length in \"10.0.0.0/33\" must be 0 to 32" },
		{ "path = shm;\npath = rdma;", "2: path is already set on line 1" },
		{ "log.level = off;\nLOG = { level = info };",
		  "2: log.level is already set on line 1" },
		{ "port = 80;", "1: port belongs in a rule" },
		{ "rules = (\n{ prot = 80; });",
		  "2: unknown name \"prot\" in a rule; the nearest is \"port\"" },
		{ "rules = ({ profile = latency; });", "1: profile cannot be set in a rule" },
		{ "rules = ({ port = 65536; });", "1: port: \"65536\" is not a port" },
		{ "rules = ({ port = \"90-80\"; });", "1: port: the range 90-80 runs backwards" },
		{ "rules = ({ port = []; });", "1: port is empty" },
		{ "rules = ({ port = 1; port = 2; });", "1: port is set twice in this rule" },
		{ "rules = ({ port = [\"80\" \"81\"]; });", "1: expected a comma or ]" },
		{ "rules = ( 80 );", "1: expected a rule" },
		{ "rules = (\n{ port = 1; }\n{ port = 2; });", "3: expected a comma or )" },
		{ "rules = (\n{ port = 1;\n);", "3: expected } for the { on line 2, found )" },
		{ "\nlog = {\nlevel = info;\n", "2: this { is never closed" },
		{ "path = shm; };", "1: this } closes nothing" },
		{ "path = \"shm;\nspin = \"0\";", "1: the closing quote is missing" },
		{ "\n/* path = shm;", "2: this comment is never closed" },
		{ "path =\nspin = 0;", "1: path has no value" },
		{ "path shm", "1: path has no value" },
		{ "[rdma]\n", "1: expected a group as name = { ... };" },
		{ "@include \"/tmp\"\n", "1: @include is not supported" },
		{ "rules = ((((((((((", "1: brackets are nested too deeply" },
	};

	for (const auto &mistake : mistakes) {
		write("x.conf", mistake[0]);
		EXPECT_TRUE(has(fails(2, "shunt config check x.conf"),
				{ "shunt: " + folder + "/x.conf:" + mistake[1] }));
	}
}

TEST_F(ConfigFile, EveryMistakeIsListedAtOnce)
{
	write("x.conf", "path = x;\nspin = 0;\nspun = 0;\n");
	EXPECT_TRUE(
		has(fails(2, "shunt config check x.conf"), { "x.conf:1: ", "\n", "x.conf:3: " }));
}

TEST_F(ConfigFile, WarnsOfARuleThatCannotBeReached)
{
	write("x.conf", "rules = ({ path = kernel },\n{ port = 80; path = shm });");
	const Output output = run("shunt config check x.conf");

	EXPECT_EQ(output.status, 0);
	EXPECT_TRUE(has(output.err, { "x.conf:2: warning:", "line 1 matches all" }));
}

TEST_F(ConfigFile, WarnsOfAPathThatDoesNothingForAGroup)
{
	const char *const idle[][2] = {
		{ "address = 239.1.0.0/16; path = shm", "mirror = false" },
		{ "local_address = ff15::1; path = shm; spin = 0", "mirror = false" },
		{ "local_address = 239.1.0.1; remote_address = 10.0.0.1; path = rdma",
		  "any sender" },
	};

	for (const auto &[rule, advice] : idle) {
		write("x.conf", std::string("rules = (\n{ ") + rule + " })");
		const Output output = run("shunt config check x.conf");

		EXPECT_EQ(output.status, 0);
		EXPECT_TRUE(has(output.err, { "x.conf:2: warning: path = ", advice }));
	}
	for (const char *useful : { "path = kernel; rules = { address = 239.1.0.1; path = shm }",
				    "rules = ({ address = 239.1.0.1; path = shm }, { address = "
				    "239.0.0.0/8; path = rdma })",
				    "rules = { address = [239.1.0.1, 10.0.0.1]; path = shm }",
				    "path = shm; rules = { address = 239.1.0.1; spin = 0 }" }) {
		write("x.conf", useful);
		ok("shunt config check x.conf");
	}
}

TEST_F(ConfigFile, WhatIsNotASmallTextFileIsRefused)
{
	ok("mkdir folder; mkfifo pipe; truncate -s 1048577 big; truncate -s 1T huge\n"
	   "head -c 1048576 /dev/zero | tr '\\0' '#' >largest; shunt config check largest\n"
	   "printf 'path = shm;\\0' >binary\n"
	   "seq -f 'a%g=1' 100000 >names\n"
	   "{ echo 'rules = ('; printf '{port=%d},' $(seq 1025); echo ')'; } >rules");
	EXPECT_TRUE(has(fails(2, "shunt config check folder"), { "/folder: this is a folder" }));
	EXPECT_TRUE(has(fails(2, "shunt config check pipe"), { "not a regular file" }));
	EXPECT_TRUE(has(fails(2, "shunt config check /dev/zero"), { "not a regular file" }));
	EXPECT_TRUE(has(fails(2, "shunt config check big"), { "limit of 1 MiB" }));
	EXPECT_TRUE(has(fails(2, "shunt config check huge"), { "limit of 1 MiB" }));
	EXPECT_TRUE(has(fails(2, "shunt config check binary"), { "not a text file" }));
	EXPECT_TRUE(has(fails(2, "shunt config check absent"), { "/absent: No such file" }));
	EXPECT_TRUE(has(fails(2, "shunt config check names"), { "names:257: ", "at most 256" }));
	EXPECT_TRUE(has(fails(2, "shunt config check rules"), { "1025 rules; the limit is 1024" }));
}

TEST_F(ConfigFile, FlagsOverrideVariablesOverrideTheFileOverrideTheProfile)
{
	write("x.conf", "profile = latency;\nspin = 1us;");
	EXPECT_EQ(ok("value spin; value spin -p efficient; value spin -p throughput\n"
		     "SHUNT_PROFILE=latency value spin\n"
		     "export SHUNT_CONFIG=x.conf\n"
		     "value after_calls; SHUNT_PROFILE=default value after_calls\n"
		     "SHUNT_PROFILE=default value after_calls --profile latency\n"
		     "value spin -p efficient; SHUNT_SPIN= value spin; SHUNT_SPIN=2us value spin\n"
		     "SHUNT_SPIN=2us value spin --set spin=3us"),
		  "\"50us\" default\n0 profile efficient\n\"200us\" profile throughput\n"
		  "\"forever\" profile latency\n0 profile latency\n8 default\n0 profile latency\n"
		  "\"1us\" " +
			  folder + "/x.conf:2\n\"1us\" " + folder +
			  "/x.conf:2\n"
			  "\"2us\" SHUNT_SPIN\n\"3us\" command line\n");
}

TEST_F(ConfigFile, AVariableReplacesOrEmptiesAList)
{
	write("x.conf", clean);
	EXPECT_EQ(ok("SHUNT_RDMA_PEERS='192.0.2.1, 2001:DB8::/64' value peers x.conf\n"
		     "SHUNT_RDMA_PEERS= value peers x.conf"),
		  "[\"192.0.2.1\", \"2001:db8::/64\"] SHUNT_RDMA_PEERS\n[] SHUNT_RDMA_PEERS\n");
}

TEST_F(ConfigFile, IsSoughtInOrder)
{
	EXPECT_EQ(ok("mkdir -p home/.config/shunt xdg/shunt; unset SHUNT_CONFIG XDG_CONFIG_HOME\n"
		     "echo spin=1us >home/.config/shunt/shunt.conf; echo spin=2us "
		     ">xdg/shunt/shunt.conf\n"
		     "echo spin=3us >variable; echo spin=4us >flag\n"
		     "{ export HOME=$PWD/home; value spin\n"
		     "export XDG_CONFIG_HOME=$PWD/xdg; value spin\n"
		     "export SHUNT_CONFIG=variable; value spin; value spin -c flag; } | cut -d' ' "
		     "-f1"),
		  "\"1us\"\n\"2us\"\n\"3us\"\n\"4us\"\n");
}

TEST_F(ConfigFile, TheSystemsIsTheLastResort)
{
	if (run("unshare --mount true").status)
		case_skip("no permission to make a mount namespace");
	EXPECT_TRUE(has(ok("mkdir etc; echo spin=5us >etc/shunt.conf; cp /etc/ld.so.cache etc\n"
			   "unshare --mount sh -c 'mount --bind etc /etc &&\n"
			   "  env -u SHUNT_CONFIG -u XDG_CONFIG_HOME HOME=$PWD shunt config show'"),
			{ "spin = \"5us\";", "# /etc/shunt.conf:1" }));
}

TEST_F(ConfigFile, NamesOtherFilesFromItsOwnFolder)
{
	EXPECT_TRUE(
		has(ok("mkdir etc; echo 'log.file = logs/x' >etc/x.conf; value file etc/x.conf"),
		    { "\"" + folder + "/etc/logs/x\"" }));
}

TEST_F(ConfigFile, AMistakenVariableIsNamed)
{
	EXPECT_EQ(fails(2, "SHUNT_RDMA_PEER=x shunt config check"),
		  "shunt: SHUNT_RDMA_PEER: unknown variable; the nearest is SHUNT_RDMA_PEERS\n");
	EXPECT_TRUE(has(fails(2, "SHUNT_CONF=x shunt config show"), { "nearest is SHUNT_CONFIG" }));
	EXPECT_TRUE(has(fails(2, "SHUNT_SPIN=fast shunt config show"), { "SHUNT_SPIN: \"fast\"" }));
	ok("SHUNT_TEST_ANYTHING=x shunt config check");
}

TEST_F(ConfigFile, WhatShowPrintsReadsBackTheSame)
{
	write("x.conf",
	      std::string(clean) + "log.file = \"/a \\\"b\\\" \\\\ #c\\n\\x1b\\xff \xc3\xa9\";");
	EXPECT_TRUE(has(ok("values x.conf >first; shunt config show x.conf >y.conf\n"
			   "values y.conf | diff first -; cat first"),
			{ "file = \"/a \\\"b\\\" \\\\ #c\\x0a\\x1b\\xff \xc3\xa9\";" }));
}

TEST_F(ConfigFile, TheGeneratedFilesAreCurrent)
{
	EXPECT_EQ(ok("shunt config sample | diff \"$SOURCE/config/shunt.conf\" -\n"
		     "sed -n '/^<!-- Made from/,/^$/{/^|/p}' \"$SOURCE/docs/vma.md\" >table\n"
		     "shunt config reference vma | diff table -\n"
		     "shunt config reference | diff \"$SOURCE/docs/options.md\" -"),
		  "")
		<< "run make update-docs";
}

TEST_F(ConfigFile, TheSampleHoldsTheDefaultsAndIsValidWithoutItsCommentSigns)
{
	ok("values >defaults; values \"$SOURCE/config/shunt.conf\" | diff defaults -\n"
	   "sed 's/^#\\([^#]\\)/\\1/; s|/etc/shunt.key|key|' \"$SOURCE/config/shunt.conf\" "
	   ">x.conf\n"
	   "shunt keygen key; values x.conf >uncommented\n"
	   "! grep -vxF -f uncommented defaults | grep -v '= \\(\"\"\\|\\[\\]\\);'");
}

TEST_F(ConfigFile, EveryOptionIsInTheHelpAndTakesItsVariable)
{
	EXPECT_TRUE(has(
		ok("shunt config --help | sed -n 's/^  .* (\\(SHUNT_.*\\)): \\([^ ]*\\)$/\\1 "
		   "\\2/p' |\n"
		   "while read -r name default; do\n"
		   "  env \"$name=$default\" shunt config show | grep -o \"# $name\\$\"\n"
		   "done"),
		{ "# SHUNT_PROFILE\n", "# SHUNT_WAIT_KERNEL_INTERVAL\n", "# SHUNT_LOG_LEVEL\n" }));
}

TEST_F(ConfigFile, TheExamplesInTheManualAreValid)
{
	EXPECT_TRUE(has(ok("shunt keygen key >/dev/null\n"
			   "awk '/^```$/ {file = \"\"} file {print >file} /^```libconfig/ {file = "
			   "++n \".conf\"}' \\\n"
			   "  \"$SOURCE\"/docs/*.md\n"
			   "for file in *.conf; do sed -i 's|/etc/shunt.key|key|' $file; shunt "
			   "config check $file; done"),
			{ "1.conf: ok", "2.conf: ok" }));
}

TEST_F(ConfigFile, FileNamesMayStartAtHomeOrHereAndHaveALimit)
{
	EXPECT_TRUE(
		has(ok("HOME=/home/x SHUNT_LOG_FILE='~/log' value file"), { "\"/home/x/log\"" }));
	EXPECT_TRUE(has(ok("SHUNT_LOG_FILE=././log value file"), { "\"" + folder + "/log\"" }));
	EXPECT_TRUE(has(fails(2, "SHUNT_LOG_FILE=$(printf %05000d 0) shunt config check"),
			{ "SHUNT_LOG_FILE", "longer than 4095 bytes" }));
}

TEST_F(ConfigFile, ListPastItsLimitIsRefused)
{
	EXPECT_TRUE(has(fails(2, "SHUNT_RDMA_PEERS=$(for i in {0..4999}; do echo 10.0.$((i / "
				 "250)).$((i % 250)); done | paste -sd,) shunt config check"),
			{ "a list holds at most" }));
}

TEST_F(ConfigFile, Utf16KeepsCharactersBeyondItsFirstPlane)
{
	write("wide.txt", "log.file = \"/tmp/\xf0\x9f\x9a\x82\";\n");
	EXPECT_TRUE(has(ok("iconv -f UTF-8 -t UTF-16 wide.txt >wide.conf; value file wide.conf"),
			{ "/tmp/\xf0\x9f\x9a\x82" }));
}
} /* namespace */
