/* shunt doctor, stat, run and bench on the two guests of a running tools/lab. */
#include "cli/lab.h"

namespace
{

const std::string peers = "--set rdma.peers=192.0.2.0/24";

TEST_F(Lab, DoctorDescribesTheDevice)
{
	EXPECT_TRUE(has(ok(in("a", "shunt doctor " + peers)),
			{ "ok       rdma-core", "rxe0/1         active, Ethernet on eth0", "GIDs: ",
			  "192.0.2.1 (RoCE v2)", "MTU ", "ok       permissions", "ok       memlock",
			  "upgraded to shm", "Between hosts:  RDMA", "0 problems" }));
}

TEST_F(Lab, DoctorFindsEachFaultAndGivesItsFix)
{
	const std::string doctor = "shunt doctor " + peers + " || echo status $?";
	/* Faults are made in a mount namespace, where they disturb nothing else. */
	const auto masked = [&](const std::string &change) {
		return ok(in("a", "unshare --mount bash -e -c '" + change + "\n" + doctor + "'"));
	};
	const std::string unprivileged = "setpriv --bounding-set -all --inh-caps -all ";

	EXPECT_TRUE(has(masked("mount -t tmpfs none /dev/infiniband"),
			{ "PROBLEM  permissions", "rdma_cm: No such file", "fix: modprobe rdma_ucm",
			  "status 1" }));
	EXPECT_TRUE(has(
		masked("cp -a /dev/infiniband /dev/closed; chmod 0 /dev/closed/*\n"
		       "mount --bind /dev/closed /dev/infiniband; trap \"rm -r /dev/closed\" EXIT\n"
		       "shunt() { " +
		       unprivileged + "shunt \"$@\"; }"),
		{ "Permission denied", "fix: chmod 666 /dev/infiniband/rdma_cm", "status 1" }));
	EXPECT_TRUE(has(masked("mount -t tmpfs none /etc/libibverbs.d"),
			{ "no provider", "ibverbs-providers", "status 1" }));
	EXPECT_TRUE(has(ok(in("a", "ulimit -l 64; " + unprivileged + doctor)),
			{ "PROBLEM  memlock        64 KiB", "fix: raise ulimit -l", "status 1" }));
}

TEST_F(Lab, DoctorFollowsAPortAsItIsSetUp)
{
	const std::string doctor =
		"shunt doctor " + peers + " --set rdma.device=rxe9 || echo status $?\n";

	EXPECT_TRUE(
		has(ok(in("a",
			  doctor +
				  "ip link add spare0 type veth peer name spare1\n"
				  "trap 'rdma link delete rxe9; ip link delete spare0' EXIT\n"
				  "rdma link add rxe9 type rxe netdev spare0\n" +
				  doctor +
				  "ip link set spare1 up; ip link set spare0 up\n"
				  "await grep ACTIVE /sys/class/infiniband/rxe9/ports/1/state\n" +
				  doctor + "ip address add 198.51.100.1/24 dev spare0\n" + doctor)),
		    { "rdma.device is rxe9", "status 1", "not active", "ip link set spare0 up",
		      "status 1", "no IP address", "fix: ip address add", "status 1",
		      "MTU 1024, of a possible 4096", "fix: ip link set spare0 mtu 4200",
		      "0 problems" }));
}

TEST_F(Lab, DoctorTestsAnUpgradeBetweenHosts)
{
	const std::string out = doctors(peers, peers);

	EXPECT_TRUE(has(out, { "upgraded to rdma; 1 MiB", "upgraded to rdma; 1 MiB" }));
	EXPECT_TRUE(lacks(out, "status"));
	EXPECT_TRUE(has(doctors("", peers),
			{ "this end stayed on the kernel: not_rdma_peer", "status 1",
			  "the peer stayed on the kernel: not_rdma_peer", "fix: add its subnet",
			  "status 1" }));
}

/* The rings then start so small that they grow during the test. */
TEST_F(Lab, DoctorPassesWithLittleLockedMemory)
{
	EXPECT_TRUE(has(doctors(peers, peers,
				"ulimit -l 1024; setpriv --bounding-set -all --inh-caps -all "),
			{ "upgraded to rdma; 1 MiB", "upgraded to rdma; 1 MiB" }));
}

TEST_F(Lab, DoctorRunsAConformancePassAndReportsIt)
{
	const std::string flags = "--full -c full.conf ";

	ok("shunt keygen key");
	write("full.conf", "rdma = { key_file = \"key\"; timeout = \"5s\"; };\n"
			   "rules = ({ path = \"kernel\"; });\n");
	EXPECT_TRUE(lacks(doctors(flags, flags + "--report report.json"), "PROBLEM"));
	EXPECT_EQ(ok("jq -c '[.checks[] | select(.verdict == \"pass\") | .name], "
		     "([.client, .listener][] | [.key, .ports[0].device, .ports[0].max_qp > 0, "
		     ".\"rdma.timeout\"])' report.json"),
		  "[\"rc_sizes\",\"rc_full_rings\",\"rc_credits\",\"rc_fork\",\"rc_failover\","
		  "\"ud_sizes\",\"multicast\"]\n"
		  "[\"set\",\"rxe0\",true,\"5s\"]\n[\"set\",\"rxe0\",true,\"5s\"]\n");
	ok("! grep -Ff <(grep -v '^#' key | grep .) -e 192.0.2 report.json");
}

TEST_F(Lab, AConformancePassNamesWhatFails)
{
	const std::string flags = "--full -s rdma.timeout=5s " + peers;
	const std::string firewall = "nft 'table ip doctor { chain in { type filter hook input "
				     "priority 0; ip daddr 239.255.74.86 drop; }; }'";
	std::string out;

	ok(in("b", firewall));
	out = doctors(flags, flags + " --report report.json");
	ok(in("b", "nft delete table ip doctor"));
	EXPECT_TRUE(has(out, { "ok       ud_sizes",
			       "PROBLEM  multicast      nothing arrives at the listener",
			       "status 1", "PROBLEM  multicast", "status 1" }));
	EXPECT_EQ(ok("jq -r '.checks[] | select(.verdict != \"pass\") | .name' report.json"),
		  "multicast\n");
}

TEST_F(Lab, DoctorNamesWhatADeviceLacks)
{
	const auto modelled = [&](const std::string &device) {
		return ok(in("a", "LD_LIBRARY_PATH=$BUILD/tests/model SHUNT_TEST_DEVICE=" + device +
					  " shunt doctor " + peers + " || echo status $?"));
	};

	EXPECT_TRUE(has(modelled("efa"), { "EFA has no RC queue pairs", "status 1" }));
	EXPECT_TRUE(has(modelled("bnxt_re"), { "cannot join a multicast group", "0 problems" }));
}

TEST_F(Lab, AKeyAloneEnablesTheSubnetAndMustMatch)
{
	ok("shunt keygen one; shunt keygen two");
	EXPECT_TRUE(has(doctors("-s rdma.key_file=one", "-s rdma.key_file=one"),
			{ "ok       key", "upgraded to rdma", "upgraded to rdma" }));
	EXPECT_TRUE(has(doctors("-s rdma.key_file=one", "-s rdma.key_file=two"),
			{ "key_mismatch", "status 1", "key_mismatch", "status 1" }));
}

TEST_F(Lab, RunWarnsOfADeviceThatIsNotEnabled)
{
	EXPECT_TRUE(has(fails(0, in("a", "shunt run true")),
			{ "RDMA device rxe0 is present but not enabled" }));
	ok(in("a", "shunt run " + peers + " true; shunt run --set path=shm true"));
}

TEST_F(Lab, StatAndDisableFollowAnRdmaConnection)
{
	EXPECT_EQ(ok(in("b", "shunt run " + peers + " talker listen 7000 accept echo") + " &\n" +
		     in("a",
			"cd $(mktemp -d)\n"
			"shunt run " +
				peers +
				" talker connect 192.0.2.2 7000 until rdma ping 20 1000 touch fast "
				"\\\n"
				"  until kernel report ping 20 1000 report touch slow \\\n"
				"  until rdma report ping 20 1000 report >reports & client=$!\n"
				"await test -e fast\n"
				"connection $client '[.peer, .path, .tx_bytes.rdma >= 20000, "
				".tx_bytes.shm]'\n"
				"shunt disable $client; await test -e slow; connection $client "
				".reason\n"
				"shunt enable $client; wait $client\n"
				"awk 'NR % 2 == 0 {print $1, $3 - before} {before = $3}' reports") +
		     "; wait $!"),
		  "[\"192.0.2.2:7000\",\"rdma\",true,0]\ndisabled\nkernel 20000\nrdma 0\n");
}

TEST_F(Lab, MemoryOptionsReachAnRdmaRing)
{
	const std::string run = "shunt run " + peers +
				" -s ring_size=1M -s memory.huge_pages=true -s memory.numa_node=0 ";

	EXPECT_EQ(
		ok(in("b",
		      "shunt run " + peers + " -s ring_size=1M talker listen 7002 accept echo") +
		   " &\n" +
		   in("a", "cd $(mktemp -d)\n" + run +
				   "talker connect 192.0.2.2 7002 until rdma ping 5 1000 touch "
				   "fast await seen &\n"
				   "await test -e fast; awk '/^ShmemPmdMapped/ {print $2}' "
				   "/proc/$!/smaps_rollup\n"
				   "grep -c ' prefer:0 ' /proc/$!/numa_maps; touch seen; wait $!") +
		   "; wait $!"),
		"2048\n1\n");
}

TEST_F(Lab, FabricShowsTheDevicesCounters)
{
	/* The receiver loses every tenth data packet, so the sender must retransmit. */
	const std::string receiver = in("b", "trap 'nft delete table inet loss' EXIT\n"
					     "nft 'add table inet loss; add chain inet loss in { "
					     "type filter hook input priority 0; };\n"
					     "add rule inet loss in udp dport 4791 meta length > "
					     "1000 numgen inc mod 10 0 drop'\n"
					     "echo dropping\n"
					     "shunt run " +
						     peers + " talker listen 7001 accept echo");
	const std::string sender = in(
		"a", "ours() { sleep 0.05; shunt stat --fabric --json | jq \".ports[0] | $1\"; }\n"
		     "before=$(ours .retransmits) low=$(ours .rx_packets)\n"
		     "shunt run " +
			     peers +
			     " talker connect 192.0.2.2 7001 until rdma ping 10 20000\n"
			     "theirs=$(rdma -j statistic show link rxe0/1 | jq '.[0].rcvd_pkts')\n"
			     "ours \".retransmits > $before, $low < $theirs and $theirs <= "
			     ".rx_packets, .cnp_sent\"");

	EXPECT_EQ(
		ok(receiver + " >receiver & await grep dropping receiver\n" + sender + "; wait $!"),
		"true\ntrue\nnull\n");
	EXPECT_TRUE(has(ok(in("a", "shunt stat --fabric --prometheus") +
			   " | tee metrics; promtool check metrics <metrics"),
			{ "shunt_fabric_retransmits_total{device=\"rxe0\",port=\"1\"} " }));
	const Output samples = run(in("a", "shunt stat --fabric --interval 1ms --count 50") +
				   " | grep -c ' rxe0/1 '");

	EXPECT_EQ(samples.out, "50\n");
	EXPECT_TRUE(has(samples.err,
			{ "write 0 to /sys/class/infiniband/rxe0/ports/1/hw_counters/lifespan" }));
}

TEST_F(Lab, BenchMeasuresBetweenHosts)
{
	const std::string flags = " --json -t latency,rate -o tcp -m 64 -r 1 -T 20ms ";

	EXPECT_EQ(ok(in("b", "shunt bench --listen " + peers) +
		     " >listener & await grep Listening listener\n" +
		     in("a", "shunt bench 192.0.2.2" + flags + peers) +
		     " >run; wait $!; jq -r '.no_floor, (.results[] | [.test, .protocol, "
		     ".floor.rounds[0] > 0, (.shunt, .in_place // empty | .path)] | join(\" \"))' "
		     "run"),
		  "null\n"
		  "latency tcp true rdma rdma\n"
		  "rate tcp true rdma rdma\n");
}

} /* namespace */
