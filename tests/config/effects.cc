/* What each option does to a running program. Those of the rdma group are tested in the lab. */
#include "cli/shell.h"

namespace
{

using Effect = Network;
using Preloaded = Network;

TEST_F(Effect, PathChoosesTheTransport)
{
	EXPECT_EQ(
		ok("for path in auto shm kernel rdma; do\n"
		   "  serve; talk -s path=$path -- settle report | cut -d' ' -f1,2; wait $server\n"
		   "done"),
		"shm none\nshm none\nkernel rule\nkernel rule\n");
}

TEST_F(Effect, RulesPickTheSocketsTheyName)
{
	EXPECT_EQ(ok("for rule in 'port = 7000' 'port = 7001' 'program = \"talk*\"' 'program = "
		     "other' \\\n"
		     "  'role = client' 'role = server' 'address = 127.0.0.0/8' 'protocol = udp'; "
		     "do\n"
		     "  echo \"rules = ({ $rule; path = kernel; });\" >x.conf\n"
		     "  serve; talk -c x.conf -- settle report | cut -d' ' -f1; wait $server\n"
		     "done | xargs"),
		  "kernel shm kernel shm kernel shm kernel shm\n");
}

TEST_F(Effect, ARuleForTheServersPortServesTheServerToo)
{
	write("x.conf", "rules = ({ role = server; port = 7000; path = kernel; });");
	EXPECT_EQ(ok("serve -c x.conf; hold -- settle; connection $server .reason"), "rule\n");
}

/* What becomes of a flow under these settings; tests/cli/flow.c has the words. */
std::string flow_under(const std::string &settings, const std::string &flow)
{
	return "echo '" + settings + "' >x.conf; shunt run -c x.conf flow " + flow;
}

TEST_F(Effect, AConditionOnOneEndIgnoresTheOther)
{
	const char *const cases[][2] = {
		{ "role = client; remote_address = 127.0.0.3", "sender\n" },
		{ "role = client; remote_address = 127.0.0.2", "shm\n" },
		{ "role = client; local_address = 127.0.0.2", "sender\n" },
		{ "role = client; local_address = 127.0.0.3", "shm\n" },
		{ "role = server; local_address = 127.0.0.3", "receiver\n" },
		{ "role = server; local_address = 127.0.0.2", "shm\n" },
		{ "role = server; remote_address = 127.0.0.2", "receiver\n" },
		{ "local_port = 6000", "sender\n" },
		{ "remote_port = 6000", "receiver\n" },
		{ "local_port = 6000; remote_port = 6000", "shm\n" },
	};

	for (const std::string kind : { "tcp", "udp" })
		for (const auto &[conditions, result] : cases)
			EXPECT_EQ(ok(flow_under(std::string("rules = { ") + conditions +
							"; path = kernel }",
						kind + " 127.0.0.2:6000 127.0.0.3:7000")),
				  result)
				<< kind << ": " << conditions;
}

TEST_F(Effect, AReceiverOnTheWildcardIsJudgedByTheAddressThatWasSentTo)
{
	const std::string deny = "rules = { local_address = 127.0.0.3; path = kernel }";
	const std::string allow = "path = kernel; rules = ({ role = client; path = auto },"
				  "{ local_address = 127.0.0.3; path = auto })";

	for (const std::string start : { "tcp 127.0.0.2:0 ", "udp 127.0.0.2:0 " }) {
		EXPECT_EQ(ok(flow_under(deny, start + "127.0.0.3:7000 0.0.0.0")), "receiver\n");
		EXPECT_EQ(ok(flow_under(deny, start + "127.0.0.4:7000 0.0.0.0")), "shm\n");
		EXPECT_EQ(ok(flow_under(allow, start + "127.0.0.3:7000 0.0.0.0")), "shm\n");
		EXPECT_EQ(ok(flow_under(allow, start + "127.0.0.4:7000 0.0.0.0")), "receiver\n");
	}
}

TEST_F(Effect, ConnectedTellsUdpSocketsApart)
{
	const std::string rule = "rules = { connected = true; path = kernel }";
	const std::string ends = " 127.0.0.2:6000 127.0.0.3:7000";

	EXPECT_EQ(ok(flow_under(rule, "udp" + ends)), "shm\n");
	EXPECT_EQ(ok(flow_under(rule, "connected" + ends)), "sender\n");
	EXPECT_EQ(ok(flow_under(rule, "replies" + ends)), "receiver\n");
	EXPECT_EQ(ok(flow_under(rule, "late-connected" + ends)), "sender\n");
	EXPECT_EQ(ok(flow_under(rule, "late-replies" + ends)), "receiver\n");
}

TEST_F(Effect, AGroupIsItsSendersRemoteAddressAndItsMembersLocalOne)
{
	const std::string feed = "udp 127.0.0.1:0 239.1.0.1:7000 0.0.0.0";

	EXPECT_EQ(ok(flow_under("rules = { remote_address = 239.1.0.0/16; path = kernel }", feed)),
		  "sender\n");
	EXPECT_EQ(ok(flow_under("rules = { local_address = 239.1.0.0/16; path = kernel }", feed)),
		  "receiver\n");
	/* Both ends go for RDMA, which is not set up. */
	EXPECT_EQ(ok(flow_under("rules = ({ local_address = 239.1.0.0/16; path = rdma },"
				"{ remote_address = 239.1.0.0/16; path = rdma })",
				feed)),
		  "not_rdma_peer/not_rdma_peer\n");
}

TEST_F(Effect, PathShmSinglesOutAGroupForSharedMemory)
{
	for (const std::string general : { "kernel", "rdma" })
		EXPECT_EQ(ok(flow_under("path = " + general +
						"; rules = { address = 239.1.0.1; path = shm }",
					"udp 127.0.0.1:0 239.1.0.1:7000 0.0.0.0")),
			  "shm\n");
}

TEST_F(Effect, SpinDecidesWhetherAWaitSleeps)
{
	write("x.conf", "profile = efficient; rules = ({ port = 7000; spin = forever; });");
	EXPECT_EQ(
		ok("serve -p efficient; hold -- until shm ping 100 1\n"
		   "await grep 'State:.S' /proc/$server/status; connection $server '.sleeps > 0'"),
		"true\n");
	if (ok("nproc") == "1\n")
		case_skip("a thread does not spin for a peer on its own processor");
	if (ok("nice -n -39 nice 2>/dev/null") != "-20\n")
		case_skip("without priority, a spin gives way to the other tests");
	EXPECT_EQ(ok("cpus=($(taskset -cp $$ | sed 's/.*: //; s/[-,]/ /g'))\n"
		     "taskset -cp ${cpus[0]} $$ >/dev/null; serve -c x.conf\n"
		     "renice --priority -20 $server >/dev/null\n"
		     "taskset -cp ${cpus[1]} $$ >/dev/null; hold -- until shm\n"
		     "ticks() { awk '{print $14 + $15}' /proc/$server/stat; }\n"
		     "start=$(ticks); until (($(ticks) > start + 10)); do sleep 0.02; done\n"
		     "connection $server .path"),
		  "shm\n");
}

TEST_F(Effect, SpinInARulePollsASocketOnTheKernel)
{
	write("x.conf", "rules = ({ port = 7000; spin = 1ms; });");
	write("y.conf", "rules = ({ port = 7001; spin = 1ms; });");
	EXPECT_EQ(ok("for flags in '-c x.conf' '-c y.conf' '-p latency' '-s spin=1ms'; do\n"
		     "  talker listen 7000 accept echo & plain=$!; hold $flags -- ping 2 1\n"
		     "  connection $client '[.path, .polled]'; shunt stat $client | grep -c polled "
		     "|| :\n"
		     "  kill $client; wait $plain\n"
		     "done | xargs"),
		  "[kernel,true] 1 [kernel,false] 0 [kernel,true] 1 [kernel,false] 0\n");
}

TEST_F(Effect, RingSizeSizesTheMapping)
{
	write("x.conf", "ring_size = 4M; rules = ({ port = 7000; ring_size = 8M; });");
	EXPECT_EQ(ok("mapped() { awk '/shunt-link/ {getline; print int($2 / 1024)}' "
		     "/proc/$client/smaps; }\n"
		     "for flags in '-s ring_size=4K' '-p throughput' '-c x.conf'; do\n"
		     "  serve $flags; hold $flags -- until shm ping 10 4000; mapped\n"
		     "  kill $client; wait $server\n"
		     "done"),
		  "0\n4\n16\n");
}

TEST_F(Effect, PeersRingSizeDoesNotOverrideASmallerOne)
{
	EXPECT_EQ(
		ok("mapped() { awk '/shunt-link/ {getline; print int($2 / 1024)}' "
		   "/proc/$client/smaps; }\n"
		   "for sizes in '1M 8M' '8M 1M' 'auto 2M'; do\n"
		   "  serve -s ring_size=${sizes% *}; hold -s ring_size=${sizes#* } -- until shm\n"
		   "  mapped; kill $client; wait $server\n"
		   "done"),
		"2\n2\n4\n");
}

TEST_F(Effect, MemoryOptionsReachTheRings)
{
	EXPECT_EQ(ok("serve; hold -s memory.prefault=true -s memory.numa_node=0 -- until shm\n"
		     "awk '/shunt-link/ {found = 1} found && /^Size/ {size = $2} \n"
		     "  found && /^Rss/ {print size == $2; exit}' /proc/$client/smaps\n"
		     "if [[ -e /proc/$client/numa_maps ]]; then grep -q ' prefer:0 .*shunt-link' "
		     "/proc/$client/numa_maps; fi"),
		  "1\n");
}

TEST_F(Effect, HugePagesReachTheRings)
{
	if (run("grep -qv '\\[deny\\]' /sys/kernel/mm/transparent_hugepage/shmem_enabled\n"
		"printf '6.1\\n%s\\n' $(uname -r) | sort -CV")
		    .status)
		case_skip("this kernel gives shared memory no huge pages on request");
	EXPECT_EQ(ok("export SHUNT_RING_SIZE=4M SHUNT_MEMORY_HUGE_PAGES=true; serve; hold -- until "
		     "shm ping 10 1000\n"
		     "awk '/shunt-link/ {found = 1} found && /^ShmemPmdMapped/ {print ($2 >= "
		     "6144); exit}' /proc/$client/smaps"),
		  "1\n");
}

TEST_F(Effect, OnFallbackIsQuietOrLogsOrFails)
{
	const std::string plain = "talker listen 7000 accept echo & ";

	EXPECT_TRUE(has(ok(plain + "talk -- settle ping 1 1 report"), { "kernel no_answer" }));
	EXPECT_TRUE(has(ok(plain + "talk -s on_fallback=log -- settle ping 1 1 2>&1"),
			{ " error: fd ", "-> 127.0.0.1:7000: on the kernel: no_answer" }));
	const Output failed = run(plain + "talk -s on_fallback=fail -- settle ping 1 1");

	EXPECT_EQ(failed.status, 3);
	EXPECT_EQ(failed.out, "Link has been severed\n");
	ok("serve; talk -s on_fallback=fail -- until shm ping 10 10");
}

TEST_F(Effect, UpgradeWaitsForEnoughCallsOrBytes)
{
	EXPECT_EQ(
		ok("try() { serve -p latency; talk \"$@\" report | cut -d' ' -f2; wait $server; }\n"
		   "export SHUNT_UPGRADE_AFTER_CALLS=1000\n"
		   "try -- ping 490 1; try -- ping 510 1 | grep -vc young\n"
		   "export SHUNT_UPGRADE_AFTER_BYTES=20K\n"
		   "try -- ping 9 1024; try -- ping 11 1024 | grep -vc young\n"
		   "try -s upgrade.after_calls=0 -- | grep -vc young"),
		"young\n1\nyoung\n1\n1\n");
}

TEST_F(Effect, MaxOffersCapsThosePending)
{
	EXPECT_EQ(ok("talker listen 7000 await never &\n"
		     "for cap in 2 64; do hold -p latency -s upgrade.max_offers=$cap -- crowd 20\n"
		     "  query $client '.fallbacks.too_many_offers > 0'; done"),
		  "true\nfalse\n");
}

TEST_F(Effect, StallBoundsTheWaitForAnAbsentReader)
{
	const std::string script = "export SHUNT_RING_SIZE=4K; rm -f fast go; serve\n"
				   "replace=yes talk -s stream.stall=$stall -- until shm touch "
				   "fast await go send 8000 touch sent "
				   "await never & client=$!\n"
				   "await test -e fast; kill -STOP $server; touch go\n";
	const std::string end = "connection $client '[.stalls > 0, .tx_path]'; "
				"for pid in $client $server; do kill -KILL $pid; "
				"wait $pid 2>/dev/null || true; done";

	EXPECT_EQ(ok("stall=1ms\n" + script + "await test -e sent; rm sent\n" + end),
		  "[true,\"kernel\"]\n");
	EXPECT_EQ(ok("stall=1min\n" + script +
		     "until (($(connection $client .stalls))); do :; done\n"
		     "sleep 0.3; [[ ! -e sent ]]\n" +
		     end),
		  "[true,\"shm\"]\n");
}

TEST_F(Effect, KernelIntervalPacesTheSystemCallsOfABusyLoop)
{
	EXPECT_GE(std::stol(ok("serve; talk -s wait.kernel_interval=0 -- until shm poll 2000")),
		  2000);
	EXPECT_LT(std::stol(ok("serve; talk -s wait.kernel_interval=1s -- until shm poll 2000")),
		  100);
}

TEST_F(Effect, LogHasALineForEachUpgradeInAFileForEachProcess)
{
	EXPECT_TRUE(has(
		ok("export SHUNT_LOG_LEVEL=info SHUNT_LOG_FILE=%p.log; serve; hold -- until shm\n"
		   "grep -Ec \"^[0-9-]{10}T[0-9:.]{15}Z shunt.$client. info: fd \" $client.log\n"
		   "cat $client.log $server.log"),
		{ "1\n", "-> 127.0.0.1:7000: upgraded to shm\n", "127.0.0.1:7000 -> ",
		  "upgraded to shm\n" }));
}

TEST_F(Effect, LogLevelsAddDetail)
{
	write("x.conf", "\nrules = ({ port = 7000; });");
	EXPECT_EQ(ok("serve; talk -c x.conf -s log.level=error -- until shm"), "");
	EXPECT_TRUE(
		lacks(ok("serve; talk -c x.conf -s log.level=info -- until shm 2>&1"), " debug: "));
	EXPECT_TRUE(has(ok("serve; talk -c x.conf -s log.level=debug -- until shm 2>&1"),
			{ "debug: talker starts with the default profile",
			  "matches the rule on line 2", "info: fd " }));
}

TEST_F(Preloaded, ABadFileIsReportedOnceAndLeavesAllOnTheKernel)
{
	write("x.conf", "\nspinn = 0;\npath = x;");
	const Output output = run(
		"serve; SHUNT_CONFIG=x.conf LD_PRELOAD=$BUILD/libshunt.so bash -c '\n"
		"  cd /; /bin/true; talker connect 127.0.0.1 7000 settle ping 50 10 report; true'");

	EXPECT_EQ(output.status, 0);
	EXPECT_TRUE(has(output.out, { "kernel bad_config" }));
	EXPECT_EQ(output.err, "shunt: " + folder +
				      "/x.conf:2: unknown option \"spinn\"; the nearest is "
				      "\"spin\". Every socket stays on the kernel.\n");
}

TEST_F(Preloaded, RelativeNamesSurviveAChangeOfFolder)
{
	write("x.conf", "log.level = debug; rules = ({ path = kernel; });");
	EXPECT_TRUE(
		has(ok("serve; SHUNT_CONFIG=x.conf SHUNT_LOG_FILE=x.log "
		       "LD_PRELOAD=$BUILD/libshunt.so \\\n"
		       "  bash -c 'cd /; talker connect 127.0.0.1 7000 settle report'; cat x.log"),
		    { "kernel rule", "talker starts" }));
}

TEST_F(Preloaded, LibconfigAndTheProgramDoNotMeet)
{
	write("x.conf", "spin = 1us; log.level = debug;");
	write("own.c",
	      "#include <dlfcn.h>\n#include <stdlib.h>\n"
	      "void config_init(void) { abort(); }\nvoid config_setting_add(void) { abort(); }\n"
	      "int main(void) { return dlsym(0, \"config_read_string\") || dlerror() == 0; }\n");
	EXPECT_TRUE(has(ok("cc -rdynamic -o own own.c; shunt run -c x.conf ./own 2>&1"),
			{ "own starts" }));
}

TEST_F(Preloaded, LoadsLibconfigOnlyForAFileWithSettings)
{
	write("x.conf", "spin = 1us;");
	EXPECT_EQ(ok("for file in /dev/null \"$SOURCE/config/shunt.conf\" x.conf; do\n"
		     "  SHUNT_CONFIG=$file LD_DEBUG=files LD_PRELOAD=$BUILD/libshunt.so /bin/true "
		     "2>&1 |\n"
		     "    awk '/calling init.*libconfig/ {n++} END {print n + 0}'\n"
		     "done"),
		  "0\n0\n1\n");
}

} /* namespace */
