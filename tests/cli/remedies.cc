/* For every reason that has a remedy: provokes it, follows the remedy, and sees a fast path. */
#include <set>
#include <sstream>

#include "cli/lab.h"

namespace
{

/* Scripts, with the functions of remedies.sh. The program that was started last has to go fast. */
struct Remedy {
	const char *reason, *provocation, *cure;
	/* In the lab: what the other host runs meanwhile. */
	const char *peer = "";
};

const Remedy on_one_host[] = {
	{ "young", "pair 'shunt run -s upgrade.after_calls=999999999 -s upgrade.after_bytes=1G'",
	  "pair 'shunt run -s upgrade.after_calls=20 -s upgrade.after_bytes=1G'" },
	{ "no_answer", "pair env 'shunt run'", "pair 'shunt run'" },
	{ "bad_config", "pair \"env LD_PRELOAD=$BUILD/libshunt.so SHUNT_SPIN=sometimes\"",
	  "grep -q SHUNT_SPIN log; pair \"env LD_PRELOAD=$BUILD/libshunt.so SHUNT_SPIN=1us\"" },
	{ "rule", "pair 'shunt run -s path=kernel'", "pair 'shunt run -s path=auto'" },
	{ "disabled", "pair 'shunt run'; await shunt disable $!", "shunt enable $!" },
	{ "too_many_offers",
	  "talker listen 7001 await never &\n"
	  "crowd() { pair 'shunt run' \"shunt run -s upgrade.after_calls=0 -s "
	  "upgrade.max_offers=$1\" \\\n"
	  "  swap connect 127.0.0.1 7001 crowd 8 swap; }; crowd 1",
	  "crowd 16; await_fast $!; if gives too_many_offers; then exit 1; fi" },
	{ "no_memory", "pair 'prlimit --fsize=1000000 shunt run'",
	  "pair 'prlimit --fsize=100000000 shunt run'" },
	{ "no_descriptors", "pair 'prlimit --nofile=7 shunt run'",
	  "pair 'prlimit --nofile=64 shunt run'" },
	{ "version", "pair 'lacking version shunt run'", "pair 'shunt run'" },
	{ "reader_away",
	  "overfill() { rm -f fast go sent\n"
	  "  pair \"shunt run -s ring_size=$1\" '' until shm touch fast await go send 9000 touch "
	  "sent await never\n"
	  "  await test -e fast; kill -STOP ${pids[0]}; await grep stopped "
	  "/proc/${pids[0]}/status\n"
	  "  touch go; await test -e sent; }; overfill 4K",
	  "overfill 16K; shows $! '.tx_path == \"shm\" and .stalls == 0'" },
	{ "shared", "pair 'shunt run' '' fork closed", "touch closed" },
	{ "socket_option", "pair 'shunt run' '' async", "pair 'shunt run'" },
	{ "sandbox", "pair 'talker confine shunt run'",
	  "pair 'talker confine shunt run -s sandbox.trust_inherited=true'" },
	{ "peer_sealed", "pair 'shunt run' '' until shm fork closed",
	  "await_reason $! shared; touch closed; await_fast ${pids[0]}" },
	{ "port_shared",
	  "start shunt run caster bind 0.0.0.0 5000 join 239.1.1.1 lo hear\n"
	  "publish() { start shunt run caster bind 127.0.0.1 $1 to 239.1.1.1 5000 via lo cast "
	  "never; }\n"
	  "publish 6000; await_fast $!; publish 6000",
	  "stop $!; publish 6001" },
	{ "link_local",
	  "ip address add fe80::1/64 dev lo nodad; start shunt run caster bind :: 5000 hear\n"
	  "start shunt run caster to fe80::1%lo 5000 cast wider to ::1 5000 cast never",
	  "touch wider" },
	{ "no_entropy", "pair 'lacking entropy shunt run'", "touch restored" },
	{ "other_namespace", "neighbour; host=198.51.100.1; pair 'shunt run' \"$there shunt run\"",
	  "pair 'shunt run'" },
	{ "no_tcp_diag", "pair 'lacking tcp_diag shunt run'", "touch restored" },
	{ "no_udp_diag",
	  "start lacking udp_diag shunt run caster bind 127.0.0.1 5000 hear\n"
	  "start lacking udp_diag shunt run caster to 127.0.0.1 5000 cast never",
	  "touch restored" },
	{ "no_tcp_counts", "pair 'lacking tcp_counts shunt run'", "pair 'shunt run'" },
	{ "no_write_seal",
	  "start shunt run caster bind 0.0.0.0 5000 join 239.1.1.1 lo hear\n"
	  "start lacking write_seal shunt run caster to 239.1.1.1 5000 via lo cast never",
	  "stop $!; start shunt run caster to 239.1.1.1 5000 via lo cast never" },
	{ "no_receiver", "start shunt run caster to 127.0.0.1 5000 cast never",
	  "start shunt run caster bind 127.0.0.1 5000 hear; await_fast ${pids[0]}" },
	{ "no_fast_sender",
	  "start shunt run caster bind 127.0.0.1 5000 hear\n"
	  "shunt run caster to 127.0.0.1 5000 cast pause await never &\n"
	  "await_fast ${pids[0]}; touch pause; caster to 127.0.0.1 5000 cast never &",
	  "stop $!; shunt run caster to 127.0.0.1 5000 cast never &" },
};

/* Port 7000 serves the provocation and 7001 the cure. */
const char *const two_servers =
	"$run talker listen 7000 accept echo & $run talker listen 7001 accept echo &";

const Remedy on_rdma[] = {
	{ "not_rdma_peer", "dial 7000 shunt run -s rdma.peers=198.51.100.0/24", "dial 7001 $run",
	  two_servers },
	{ "no_rdma_library", "dial 7000 masked $(library libibverbs.so.1) $run", "dial 7001 $run",
	  two_servers },
	{ "no_device", "dial 7000 masked /dev/infiniband $run",
	  "(masked /dev/infiniband shunt doctor -c x.conf) >findings || grep -q fix: findings\n"
	  "dial 7001 $run",
	  two_servers },
	{ "other_device", "dial 7000 $run -s rdma.device=rxe9",
	  "dial 7001 $run -s rdma.device=rxe0", two_servers },
	{ "no_route",
	  "tidy() { ip route flush 192.0.2.2; }; ip route add 192.0.2.2 via 192.0.2.77\n"
	  "start $run caster to 192.0.2.2 5000 cast never",
	  "ip route get 192.0.2.2 | grep -q 'via 192.0.2.77'; tidy",
	  "$run caster bind 0.0.0.0 5000 hear &" },
	{ "no_thread", "dial 7000 prlimit --nproc=1 $nobody $run",
	  "dial 7001 prlimit --nproc=64 $nobody $run", two_servers },
	{ "no_locked_memory", "dial 7000 prlimit --memlock=0 $nobody $run",
	  "dial 7001 prlimit --memlock=8000000 $nobody $run", two_servers },
	{ "no_queue_pairs",
	  "two() { restart; rm -f second; start $run -s rdma.max_links=$1 caster \\\n"
	  "  to 192.0.2.2 5000 cast second open to 192.0.2.2 5001 cast never; await_fast $!; touch "
	  "second; }\n"
	  "two 1",
	  "two 8; await all_fast $! 2",
	  "$run caster bind 0.0.0.0 5000 hear & $run caster bind 0.0.0.0 5001 hear &" },
	{ "peer_shortage",
	  "export SHUNT_PATH=rdma SHUNT_RING_SIZE=1M; host=192.0.2.1\n"
	  "pair \"prlimit --memlock=1000000 $nobody $run\" \"$run\"",
	  "await gives no_locked_memory; pair \"prlimit --memlock=8000000 $nobody "
	  "$run\" \"$run\"" },
	{ "key_mismatch", "dial 7000 $run -s rdma.key_file=two",
	  "dial 7001 $run -s rdma.key_file=one",
	  "run+=' -s rdma.key_file=one'; $run talker listen 7000 accept echo & $run talker listen "
	  "7001 accept echo &" },
	{ "no_crypto_library",
	  "sodium=$(library libsodium.so.23); dial 7000 masked $sodium $run -s rdma.key_file=one",
	  "dial 7001 $run -s rdma.key_file=one",
	  "run+=' -s rdma.key_file=one'; $run talker listen 7000 accept echo & $run talker listen "
	  "7001 accept echo &" },
	{ "link_failed",
	  "tidy() { nft delete table inet loss; }\n"
	  "lose() { await_fast $!; nft 'table inet loss { chain in { type filter hook input "
	  "priority 0; udp dport 4791 drop; }; }'; }\n"
	  "dial 7000 $run -s rdma.timeout=1s; lose",
	  "tidy; dial 7001 $run -s rdma.timeout=1min; lose; sleep 2; tidy\n"
	  "sent=$(sockets $! .tx_bytes.rdma); await shows $! \".tx_bytes.rdma > $sent\"\n"
	  "if gives link_failed; then exit 1; fi",
	  "run+=' -s rdma.timeout=1min'; $run talker listen 7000 accept echo & $run talker listen "
	  "7001 accept echo &" },
	{ "device_lost",
	  "ip link add spare0 up type veth peer name spare1; ip link set spare1 up\n"
	  "tidy() { rdma link delete rxe9; ip link delete spare0; }\n"
	  "ip address add 198.51.100.1/24 dev spare0; rdma link add rxe9 type rxe netdev spare0\n"
	  "export SHUNT_PATH=rdma SHUNT_RDMA_PEERS=198.51.100.0/24 SHUNT_RDMA_DEVICE=rxe9; "
	  "host=198.51.100.1\n"
	  "pair \"$run\"; await_fast $!; rdma link delete rxe9",
	  "shunt doctor >findings || grep -q 'rdma.device is rxe9' findings\n"
	  "rdma link add rxe9 type rxe netdev spare0" },
	{ "idle",
	  "two() { restart; start $run -s rdma.max_links=$1 talker connect 192.0.2.2 $2 until rdma "
	  "\\\n"
	  "  swap connect 192.0.2.2 $3 until rdma swap chatter never; }; two 1 7000 7001",
	  "two 2 7002 7003; await all_fast $! 2; if gives idle; then exit 1; fi",
	  "for port in {7000..7003}; do $run talker listen $port accept echo & done" },
	{ "join_failed", "start $run caster bind :: 5000 join ff15::1 eth0 hear",
	  "restart; start $run caster bind 0.0.0.0 5000 join 239.1.1.1 eth0 hear",
	  "$run caster to 239.1.1.1 5000 via eth0 cast over &" },
	{ "multicast",
	  "member() { restart; start \"$@\" caster bind 0.0.0.0 5000 join 239.1.1.1 eth0 hear; }\n"
	  "member shunt run -s rdma.peers=192.0.2.0/24",
	  "member $run", "$run caster to 239.1.1.1 5000 via eth0 cast over &" },
};

std::string script_for(const Remedy &remedy)
{
	return std::string(". \"$SOURCE/tests/cli/remedies.sh\"\n") + remedy.provocation +
	       "\nawait gives " + remedy.reason + "\necho provoked\n" + remedy.cure +
	       "\nawait_fast ${pids[-1]}; echo cured";
}

class OnOneHost : public Network, public testing::WithParamInterface<Remedy>
{
};

TEST_P(OnOneHost, LeadsToAFastPath)
{
	const Output output = run(script_for(GetParam()));

	EXPECT_EQ(output.out, "provoked\ncured\n") << read("log");
}

INSTANTIATE_TEST_SUITE_P(Remedy, OnOneHost, testing::ValuesIn(on_one_host),
			 [](const auto &row) { return std::string(row.param.reason); });

class OnRdma : public Lab
{
public:
	explicit OnRdma(const Remedy &row) : remedy(row)
	{
	}

	void TestBody() override
	{
		const std::string start = "run='shunt run -c x.conf' nobody='setpriv --reuid 65534 "
					  "--regid 65534 --clear-groups'\n";

		/* A spin would starve the commands that watch it, on a guest's one CPU. */
		write("x.conf", "spin = 0; "
				"rdma = { peers = \"192.0.2.0/24\"; timeout = \"5s\"; };\n"
				"rules = ({ address = [\"239.1.0.0/16\", \"ff15::/16\"]; path = "
				"\"rdma\"; });");
		const Output output =
			run("{ shunt keygen one; shunt keygen two; } >/dev/null\n" +
			    in("b", start + remedy.peer + "\nawait test -e over") + " &\n" +
			    in("a", start + script_for(remedy)) + " || true; touch over; wait $!");

		EXPECT_EQ(output.out, "provoked\ncured\n") << output.err << read("log");
	}

private:
	const Remedy &remedy;
};

/* Not as parameters, since the suite's name is what sends a case to the lab. */
const bool are_registered = []() noexcept {
	for (const Remedy &remedy : on_rdma)
		testing::RegisterTest("Lab", (std::string("Remedy_") + remedy.reason).c_str(),
				      nullptr, nullptr, __FILE__, __LINE__, [&remedy]() -> Lab * {
					      return new (std::nothrow) OnRdma(remedy);
				      });
	return true;
}();

using Remedies = Shell;

TEST_F(Remedies, EachHasACase)
{
	std::istringstream listed(ok("shunt stat --reasons | awk '/: / {print $1}'"));
	std::set<std::string> with_remedy, with_case;

	for (std::string name; listed >> name;)
		with_remedy.insert(name);
	for (const Remedy &remedy : on_one_host)
		with_case.insert(remedy.reason);
	for (const Remedy &remedy : on_rdma)
		with_case.insert(remedy.reason);
	EXPECT_TRUE(are_registered);
	EXPECT_EQ(with_case, with_remedy);
}

} /* namespace */
