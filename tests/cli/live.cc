/* shunt stat, disable, enable and doctor, beside programs that run under the library. */
#include "cli/shell.h"

namespace
{

using Stat = Network;
using Disable = Network;
using Doctor = Network;

TEST_F(Stat, ShowsBothEndsOfAFastConnection)
{
	const std::string out = ok(
		"serve; hold -- until shm\n"
		"shunt stat | awk -v a=$server -v b=$client '($1 == a || $1 == b) && $4 == \"tcp\" "
		"{print $2, $5, $6, $7, $8}' | sed -E 's/:[0-9]{5}/:X/' | sort");

	EXPECT_EQ(out, "talker 0.0.0.0:7000 - kernel listening\n"
		       "talker 127.0.0.1:7000 127.0.0.1:X shm -\n"
		       "talker 127.0.0.1:X 127.0.0.1:7000 shm -\n");
}

TEST_F(Stat, CountsWhatTheKernelAndTheProgramSaw)
{
	EXPECT_EQ(ok("serve; hold -- until shm ping 1000 500 report >report; read -r _ _ kernel "
		     "<report\n"
		     "connection $client \"[.tx_bytes.kernel == $kernel, .tx_bytes.shm >= 500000,\n"
		     "  (.tx_bytes | add) == (.rx_bytes | add), .tx_bytes.rdma,\n"
		     "  (.tx_bytes | add) - 64 * ((.tx_messages | add) - 1000)]\""),
		  "[true,true,true,0,500000]\n");
}

TEST_F(Stat, CountsWaitsInPollForTheProcess)
{
	EXPECT_EQ(ok("serve; hold -p efficient -- until shm idle 25\n"
		     "query $client '.totals.sleeps - ([.sockets[].sleeps] | add)'"),
		  "25\n");
}

TEST_F(Stat, GivesTheReasonAndTheRemedyForAPlainPeer)
{
	EXPECT_TRUE(has(ok("talker listen 7000 accept echo & hold -- settle\n"
			   "shunt stat $client; query $client .fallbacks\n"
			   "shunt stat --prometheus $client | tee metrics; promtool check metrics "
			   "<metrics"),
			{ "kernel  no_answer",
			  "no_answer    1     1  the peer did not answer the offer: ",
			  "run it under Shunt\n", "{\"no_answer\":1}", "shunt_kernel_sockets{",
			  "reason=\"no_answer\"} 1\n" }));
}

TEST_F(Stat, FindsAChrootedWorkerInAnotherNamespace)
{
	EXPECT_EQ(ok("chmod 777 .\n"
		     "unshare --net --pid --fork --kill-child sh -c 'ip link set lo up\n"
		     "  shunt run talker listen 7001 accept echo &\n"
		     "  exec shunt run talker connect 127.0.0.1 7001 until shm jail touch held "
		     "await never' &\n"
		     "await test -e held; worker=$(pgrep --parent $!)\n"
		     "[[ $(readlink /proc/$worker/root) == \"$PWD\" ]]\n"
		     "shunt stat --json | jq -r \".processes[] | select(.pid == $worker) | "
		     ".sockets[].peer\"\n"
		     "kill -KILL $!; wait $! 2>/dev/null || true"),
		  "127.0.0.1:7001\n");
}

TEST_F(Stat, ShowsUdpSocketsAndTheirGroups)
{
	EXPECT_TRUE(has(ok("serve; hold -- join 239.1.2.3\n"
			   "shunt stat $client; query $client .multicast_groups"),
			{ "udp  127.0.0.1:5000", "MULTICAST GROUP", "\n239.1.2.3 ",
			  "[{\"group\":\"239.1.2.3\",\"interface\":\"lo\",\"members\":1}]" }));
}

TEST_F(Stat, WatchShowsRates)
{
	/* Over an interval without traffic the rates are 0, though the totals are not. */
	EXPECT_EQ(ok("serve; hold -- until shm ping 100 1000\n"
		     "shunt stat --watch --interval 10ms --count 2 $client | awk '$7 == \"shm\" "
		     "{print $9, $11}'"),
		  "0 0\n0 0\n");
	EXPECT_TRUE(has(
		ok("serve; replace=yes talk -- until shm touch fast chatter enough & client=$!\n"
		   "await test -e fast\n"
		   "until shunt stat -i 50ms -n 1 $client | awk '$7 == \"shm\" && $11 != 0' | "
		   "grep -q .; do :; done\n"
		   "on_terminal \"shunt stat -i 10ms -n 2 $client\"; touch enough; wait"),
		{ "\033[H\033[J", "Rates per second", "\033[H\033[J" }));
}

TEST_F(Stat, SaysWhyItCannotShowAProcess)
{
	EXPECT_TRUE(has(fails(1, "shunt stat $$"), { "does not run Shunt" }));
	EXPECT_TRUE(has(fails(1, "shunt disable $$"), { "does not run Shunt" }));
	EXPECT_TRUE(has(fails(1, "shunt stat 2147483647"), { "there is no process 2147483647" }));
	EXPECT_TRUE(has(fails(1, "shunt run talker touch held await never & await test -e held; "
				 "shunt disable $!"),
			{ "runs Shunt, but" }));
}

TEST_F(Stat, ListsTheProcessesThatItCanRead)
{
	for (const std::string flag : { "", "--json", "--prometheus", "-i 1ms -n 2" }) {
		const Output output =
			run("serve; hold -- until shm; shunt stat " + flag + " $$ $client");

		EXPECT_EQ(output.status, 1);
		EXPECT_TRUE(has(output.out, { "talker" }));
		EXPECT_TRUE(has(output.err, { "does not run Shunt" }));
		EXPECT_EQ(output.err.find('\n'), output.err.size() - 1);
	}
}

TEST_F(Stat, WatchesUntilTheLastProcessHasEnded)
{
	EXPECT_EQ(
		ok("shunt run talker listen 1 touch a await end-a & a=$!\n"
		   "shunt run talker listen 2 touch b await end-b & b=$!\n"
		   "await test -e a -a -e b; shunt stat --json -i 10ms $a $b >samples 2>errors &\n"
		   "await test -s samples; touch end-a; wait $a\n"
		   "await grep -v \"pid.:$a,\" samples; touch end-b; wait $! || echo status $?\n"
		   "wc -l <errors"),
		"status 1\n2\n");
}

TEST_F(Stat, KeepsToWhatTheUserMaySee)
{
	const std::string as_nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups ";

	if (run("cp \"$BUILD/shunt\" .; " + as_nobody + "true").status)
		case_skip("cannot become another user");
	EXPECT_TRUE(
		has(fails(1, "serve; hold -- until shm; " + as_nobody + "./shunt disable $client"),
		    { "belongs to another user" }));
	EXPECT_EQ(ok("serve; hold -- until shm; " + as_nobody +
		     "./shunt stat --json | jq \".processes[] | select(.pid == $client)\""),
		  "");
}

TEST_F(Stat, LeavesNothingAfterACrash)
{
	EXPECT_TRUE(has(
		fails(1,
		      "files=$(echo /dev/shm/*shunt*)\n"
		      "serve; hold -- until shm; kill -KILL $client; wait $client "
		      "2>/dev/null || true\n"
		      "[[ $(echo /dev/shm/*shunt*) == \"$files\" ]] || exit 9; shunt stat $client"),
		{ "there is no process" }));
}

TEST_F(Disable, MovesALiveConnectionToTheKernelAndBack)
{
	/* The client checks every byte, and the kernel's own count shows where they went. */
	for (const std::string target : { "$client", "$server" })
		EXPECT_EQ(ok("rm -f fast slow; serve\n"
			     "replace=yes talk -- until shm touch fast until kernel report ping "
			     "100 1000 report \\\n"
			     "  touch slow until shm report ping 100 1000 report >reports & "
			     "client=$!\n"
			     "await test -e fast; shunt disable " +
			     target +
			     "; await test -e slow\n"
			     "connection " +
			     target + " '[.path, .reason]'; shunt stat " + target +
			     " | grep -c ' disabled$'\n"
			     "shunt enable " +
			     target +
			     "; wait $client $server\n"
			     "awk 'NR % 2 == 0 {print $1, $3 - before} {before = $3}' reports"),
			  "[\"kernel\",\"disabled\"]\n1\nkernel 100000\nshm 0\n");
}

TEST_F(Disable, HoldsForConnectionsYetToCome)
{
	EXPECT_EQ(ok("serve; await shunt disable $server; hold -- settle; connection $server "
		     ".reason"),
		  "disabled\n");
}

TEST_F(Doctor, FindsThatSharedMemoryWorks)
{
	EXPECT_TRUE(has(ok("shunt doctor"),
			{ "ok       library", "ok       settings", "upgraded to shm",
			  "On this host:   shared memory", "0 problems" }));
	EXPECT_TRUE(has(ok("SHUNT_PATH=kernel shunt doctor"),
			{ "path is kernel", "fix: ", "upgraded to shm" }));
}

TEST_F(Doctor, ReportsBadSettingsAndAnOpenKey)
{
	write("x.conf", "spinn = 0;\nrdma.key_file = key;");
	const Output output = run("shunt keygen key; chmod 644 key; shunt doctor --config x.conf");

	EXPECT_EQ(output.status, 1);
	EXPECT_TRUE(has(output.out, { "PROBLEM  settings", "x.conf:1: unknown option",
				      "PROBLEM  settings", "chmod 600", "upgraded to shm" }));
}

TEST_F(Doctor, ALackOfDevicesIsAProblemOnlyWhenRdmaIsWanted)
{
	if (!run("compgen -G '/sys/class/infiniband/*'").status)
		case_skip("this host has an RDMA device");
	const Output wanted = run("shunt doctor --set rdma.peers=192.0.2.0/24");

	EXPECT_TRUE(has(ok("shunt doctor"), { "note     devices", "Between hosts:  the kernel" }));
	EXPECT_EQ(wanted.status, 1);
	EXPECT_TRUE(has(wanted.out, { "PROBLEM  devices", "fix: " }));
	EXPECT_TRUE(has(fails(1, "shunt stat --fabric"), { "no RDMA device" }));
}

TEST_F(Doctor, EachCommandNamesAnInheritedSandbox)
{
	const Output doctor = run("talker confine shunt doctor");
	const Output program =
		run("serve; talker confine shunt run talker connect 127.0.0.1 7000 ping 20 1 \\\n"
		    "touch held await never & await test -e held; connection $! .reason");

	EXPECT_EQ(doctor.status, 1);
	EXPECT_TRUE(
		has(doctor.out, { "PROBLEM  sandbox", "sandbox.trust_inherited", "1 problem" }));
	EXPECT_EQ(program.out, "sandbox\n");
	EXPECT_TRUE(has(program.err, { "warning: a seccomp filter is in force" }));
	EXPECT_TRUE(has(ok("export SHUNT_SANDBOX_TRUST_INHERITED=true\n"
			   "talker confine shunt run true; talker confine shunt doctor"),
			{ "upgraded to shm" }));
}

TEST_F(Doctor, TestsWithAListener)
{
	for (const std::string host : { "127.0.0.1", "::1" })
		EXPECT_EQ(
			ok("rm -f listener; shunt doctor --listen >listener & await grep Listening "
			   "listener\n"
			   "shunt doctor " +
			   host + " | tail -1; wait $!; tail -1 listener"),
			"ok       upgrade        upgraded to shm; 1 MiB arrived intact each way\n"
			"ok       upgrade        upgraded to shm; 1 MiB arrived intact each way\n");
}

TEST_F(Doctor, AConformancePassNeedsBothEndsAndRdma)
{
	const auto pair = [&](const std::string &listener, const std::string &client = "") {
		return run("rm -f listener; shunt doctor -l " + listener +
			   " >listener & await grep Listening listener\n"
			   "shunt doctor --full 127.0.0.1 " +
			   client);
	};

	EXPECT_TRUE(has(pair("").out, { "only one end was asked", "fix: give both ends --full" }));
	ok("ls | (! grep json); echo earlier >kept; ! shunt doctor -f -r kept --port 1 127.0.0.1");
	EXPECT_EQ(ok("cat kept"), "earlier\n");
	EXPECT_TRUE(has(pair("--full").out, { "the two ends share a host", "ok       report" }));
	EXPECT_EQ(ok("jq -r '.checks[].verdict, .listener.key' shunt-doctor-*.json"),
		  "fail\nnone\n");
	EXPECT_TRUE(lacks(pair("--full", "-r /dev/full").out, "ok       report"));
	EXPECT_TRUE(has(fails(2, "shunt doctor --full"), { "--full tests two hosts" }));
	EXPECT_TRUE(has(fails(2, "shunt doctor -f -l --group 192.0.2.1"), { "IPv4 multicast" }));
	EXPECT_TRUE(has(ok("shunt doctor -f -r none/report.json 127.0.0.1 2>&1 || echo status $?"),
			{ "cannot write none/report.json", "status 1" }));
}

TEST_F(Doctor, GivesThePeersReason)
{
	const Output output =
		run("shunt doctor -l -s path=kernel >listener & await grep Listening listener\n"
		    "shunt doctor 127.0.0.1");

	EXPECT_EQ(output.status, 1);
	EXPECT_TRUE(has(output.out, { "PROBLEM  upgrade        the peer stayed on the kernel: rule",
				      "fix: change the path option" }));
}

TEST_F(Doctor, SaysWhenItCannotListenOrThePeerHangsUp)
{
	const Output taken = run("talker listen 7000 touch up await never & await test -e up\n"
				 "shunt doctor --listen --port 7000");
	const Output closed =
		run("shunt doctor --listen >listener & await grep Listening listener\n"
		    "talker connect 127.0.0.1 7486 close; wait $!");

	EXPECT_EQ(taken.status, 1);
	EXPECT_TRUE(has(taken.out, { "cannot listen on", "Address already in use", "--port" }));
	EXPECT_EQ(closed.status, 1);
	EXPECT_TRUE(
		has(read("listener"), { "PROBLEM  upgrade", "the peer closed the connection" }));
}

TEST_F(Doctor, KnowsWhenThereIsNoListenerOfItsKind)
{
	const Output absent = run("shunt doctor 127.0.0.1");
	const Output echo = run("talker listen 7000 touch up accept echo & await test -e up\n"
				"shunt doctor --port 7000 127.0.0.1");

	EXPECT_EQ(absent.status, 1);
	EXPECT_TRUE(has(absent.out,
			{ "cannot connect to 127.0.0.1 port 7486: Connection refused", "fix: " }));
	EXPECT_EQ(echo.status, 1);
	EXPECT_TRUE(has(echo.out, { "the peer is not shunt doctor" }));
}

} /* namespace */
