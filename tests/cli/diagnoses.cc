/* The reason that shunt stat, the log and shunt doctor give is the true one. */
#include <linux/net_tstamp.h>

#include "cli/lab.h"

namespace
{

using OptionNames = Network;
using Silence = Network;
using Namespaces = Network;
using Members = Network;
using Features = Network;

std::string set(int level, int name, int value)
{
	return " option " + std::to_string(level) + " " + std::to_string(name) + " " +
	       std::to_string(value) + " ";
}

const std::string pacing = set(SOL_SOCKET, SO_MAX_PACING_RATE, 1 << 30);

TEST_F(OptionNames, AreInTheTableTheJsonAndTheLog)
{
	EXPECT_TRUE(has(ok("serve; hold -s log.level=info -s log.file=log -- until shm" + pacing +
			   "ping 1 1\nshunt stat $client; connection $client '[.reason, .option]'; "
			   "cat log"),
			{ "kernel  socket_option,SO_MAX_PACING_RATE ",
			  "[\"socket_option\",\"SO_MAX_PACING_RATE\"]",
			  "socket_option (the option SO_MAX_PACING_RATE needs" }));
}

TEST_F(OptionNames, ComeFromEachWayThatTcpLearnsOfOne)
{
	const std::pair<std::string, std::string> ways[] = {
		{ "async", "O_ASYNC" },
		{ set(SOL_TCP, TCP_INQ, 1) + pacing, "TCP_INQ" },
		{ set(SOL_SOCKET, SO_TIMESTAMPING, SOF_TIMESTAMPING_OPT_CMSG), "SO_TIMESTAMPING" },
		/* It means nothing to TCP, and so has no name here. */
		{ set(SOL_IP, 26, 1), "0/26" },
	};

	for (const auto &[steps, name] : ways)
		EXPECT_EQ(ok("serve; hold -- " + steps + " settle; connection $client .option"),
			  name + "\n");
	EXPECT_EQ(ok("shunt run talker listen 7000" + pacing +
		     "accept echo & server=$!; hold -- ping 20 1; connection $server .option"),
		  "SO_MAX_PACING_RATE\n");
}

TEST_F(OptionNames, FollowTheOptionsOfAUdpSocket)
{
	const std::string route = set(SOL_SOCKET, SO_DONTROUTE, 1);

	EXPECT_EQ(ok("shunt run caster bind 127.0.0.1 5000" + set(SOL_IP, IP_RECVORIGDSTADDR, 1) +
		     "hear & receiver=$!\n"
		     "shunt run caster to 127.0.0.1 5000" +
		     pacing + "send 20" + route + "cast next" +
		     set(SOL_SOCKET, SO_MAX_PACING_RATE, -1) +
		     "cast never & sender=$!\n"
		     "for pid in $receiver $sender; do\n"
		     "  await_reason $pid socket_option; sockets $pid .option\n"
		     "done; touch next; await shows $sender '.option == \"SO_DONTROUTE\"'"),
		  "IP_RECVORIGDSTADDR\nSO_MAX_PACING_RATE\n");
}

/* The client's offer is out when the server, which is too young to make its own, closes. */
TEST_F(Silence, OfAConnectionThatHasEndedIsNoFallback)
{
	const std::string out =
		ok("shunt run -s upgrade.after_calls=1000 talker listen 7000 accept answer 20 &\n"
		   "hold -s on_fallback=log -- ping 20 1 finish\n"
		   "shunt stat $client; query $client .fallbacks");

	EXPECT_TRUE(has(out, { "kernel  peer_left", "\n{}\n" }));
	EXPECT_TRUE(lacks(out, "run it under Shunt"));
}

/* The client has called at the server's name, and the server closes without another look. */
TEST_F(Silence, OfAPeerThatClosesInTheHandshakeIsNoFallback)
{
	EXPECT_EQ(ok("shunt run -s upgrade.after_calls=0 talker listen 7000 accept touch offered "
		     "await "
		     "visited close touch closed await never &\n"
		     "hold -s upgrade.after_calls=2 -- await offered send 1 send 1 send 1 send 1 "
		     "touch visited "
		     "await closed finish\n"
		     "query $client .fallbacks"),
		  "{}\n");
}

/* The server is a few calls behind the client when both fall idle for longer than an offer lives.
 */
TEST_F(Silence, OfAnIdleConnectionIsNoFallback)
{
	EXPECT_EQ(
		ok("serve -s upgrade.after_calls=24\n"
		   "replace=yes talk -- ping 8 1 await go chatter never & await_reason $! offered\n"
		   "sleep 1.1; touch go; await_fast $!; query $! .fallbacks; stop $!"),
		"{}\n");
}

TEST_F(Silence, OfAPlainPeerThatHasOnlyHalfClosedIsNoAnswer)
{
	ok("talker listen 7000 accept shutdown drain &\n"
	   "replace=yes talk -- trickle never & await_reason $! no_answer; stop $!");
}

/* After two offers the ends only look for each other, and so never meet. */
TEST_F(Silence, DoesNotHideWhatAMeetingShowed)
{
	EXPECT_EQ(
		ok("lacking version shunt run talker listen 7000 accept echo &\n"
		   "lacking version shunt run talker connect 127.0.0.1 7000 ping 20 1 chatter "
		   "enough "
		   "await never & await_reason $! version\n"
		   "count=$(sockets $! '.tx_messages.kernel + 1000')\n"
		   "await shows $! \".tx_messages.kernel > $count\"; query $! '.fallbacks | keys'"),
		"[\"version\"]\n");
}

TEST_F(Silence, OfAUdpPeerThatHasGoneIsNotBlamedOnIt)
{
	EXPECT_EQ(ok("shunt run caster bind 127.0.0.1 5000 receive 100 &\n"
		     "shunt run caster to 127.0.0.1 5000 cast never &\n"
		     "await shows $! '.reason | . == \"no_receiver\" or . == \"no_answer\"'\n"
		     "query $! '.fallbacks | keys'"),
		  "[\"no_receiver\"]\n");
	/* The second sender only wakes the receiver. */
	EXPECT_EQ(ok("shunt run caster bind 127.0.0.1 5001 touch bound hear & await test -e bound\n"
		     "shunt run -s upgrade.after_calls=99 caster to 127.0.0.1 5001 send 20\n"
		     "while shows $! '.reason == \"offered\"'; do\n"
		     "  caster to 127.0.0.1 5001 send 1; sleep 0.05\n"
		     "done; sockets $! .reason"),
		  "peer_left\n");
}

const std::string every_setting[] = { "", "-s path=shm", "-s rdma.peers=198.51.100.0/24" };

/* Prints the reasons of both ends of a TCP connection to the neighbour. */
std::string reasons_across(const std::string &flags)
{
	return "neighbour; $there shunt run " + flags +
	       " talker listen 7000 accept echo & server=$!\n"
	       "shunt run " +
	       flags +
	       " talker connect 198.51.100.2 7000 chatter never & client=$!\n"
	       "for pid in $client $server; do\n"
	       "  await shows $pid '.remedy and .reason != \"young\"'; sockets $pid .reason\n"
	       "done; stop $client; ip link delete near";
}

TEST_F(Namespaces, APeerBehindAVethIsNotSentToRdma)
{
	for (const std::string &flags : every_setting)
		EXPECT_EQ(ok(reasons_across(flags)), "other_namespace\nother_namespace\n") << flags;
}

TEST_F(Namespaces, NorIsOneBehindABridge)
{
	EXPECT_EQ(ok("wire() { ip link add near type bridge\n"
		     "  ip link add port master near up type veth peer name far netns $namespace; "
		     "}\n" +
		     reasons_across("")),
		  "other_namespace\nother_namespace\n");
}

/* As far as either end can tell, that is a card on a network of other hosts. */
TEST_F(Namespaces, AMacvlanMayLeadToAnotherHost)
{
	net_add_interface();
	EXPECT_EQ(ok("ip address flush side0; wire() { ip link add near link side0 type macvlan "
		     "mode bridge\n"
		     "  ip link add far link side0 netns $namespace type macvlan mode bridge; }\n" +
		     reasons_across("")),
		  "not_rdma_peer\nnot_rdma_peer\n");
}

TEST_F(Namespaces, AreNamedForUdpAndMulticastToo)
{
	for (const std::string &flags : every_setting)
		ok("neighbour; run=\"shunt run " + flags +
		   " caster\"\n"
		   "$there $run bind 0.0.0.0 5000 hear & pids=$!\n"
		   "$run to 198.51.100.2 5000 cast never & pids+=\" $!\"\n"
		   "for address in 0.0.0.0 239.1.1.1; do\n"
		   "  $there $run bind $address 5001 join 239.1.1.1 far hear & pids+=\" $!\"\n"
		   "done; $run to 239.1.1.1 5001 via near cast never & publisher=$!\n"
		   "for pid in $pids; do await_reason $pid other_namespace; done\n"
		   "stop $pids $publisher; ip link delete near");
}

/* The sender is on what looks like another host. Prints the member's reason, and all it had. */
std::string member_with(const std::string &settings, const std::string &address)
{
	return "ip address flush side0; wire() { ip link add near link side0 type macvlan mode "
	       "bridge\n"
	       "  ip link add far link side0 netns $namespace type macvlan mode bridge; }\n"
	       "echo '" +
	       settings +
	       "' >x.conf; neighbour\n"
	       "$there caster to 239.1.1.1 5000 via far cast never & sender=$!\n"
	       "shunt run -c x.conf caster bind " +
	       address +
	       " 5000 join 239.1.1.1 near hear &\n"
	       "await shows $! '.rx_messages.kernel > 200'; query $! '.fallbacks | keys'\n"
	       "stop $sender; ip link delete near; $there ip link delete far";
}

TEST_F(Members, WithARuleAreNotToldThatThereIsNone)
{
	const std::string rule = "rules = ({ address = \"239.1.0.0/16\"; path = ";
	const std::string peers = "rdma.peers = \"198.51.100.0/24\"; ";

	net_add_interface();
	for (const std::string address : { "239.1.1.1", "0.0.0.0" }) {
		EXPECT_EQ(ok(member_with(rule + "\"rdma\"; });", address)),
			  "[\"not_rdma_peer\"]\n");
		EXPECT_TRUE(lacks(ok(member_with(peers + rule + "\"rdma\"; });", address)),
				  "multicast"));
		EXPECT_EQ(ok(member_with(peers + rule + "\"kernel\"; });", address)),
			  "[\"rule\"]\n");
		EXPECT_EQ(ok(member_with(peers + "path = \"shm\";", address)), "[\"rule\"]\n");
		EXPECT_EQ(ok(member_with(peers, address)), "[\"multicast\"]\n");
	}
}

TEST_F(Members, NorAreSendersThatNoRuleWouldHelp)
{
	net_add_interface();
	write("x.conf", "rules = ({ address = \"239.1.0.0/16\"; path = \"rdma\"; });");
	ok("shunt run -c x.conf caster to 239.1.1.1 5000" + set(SOL_IP, IP_MULTICAST_TTL, 0) +
	   "cast never & await shows $! '.option == \"IP_MULTICAST_TTL\"'\n"
	   "shunt run caster to 198.51.100.255 5000" +
	   set(SOL_SOCKET, SO_BROADCAST, 1) + "cast never & await_reason $! broadcast");
}

TEST_F(Members, NorIsASenderThatCannotMarkItsCopies)
{
	net_add_interface();
	ok("ip link set lo down; shunt run caster bind 0.0.0.0 5000 join 239.1.1.1 side0 hear &\n"
	   "shunt run caster to 239.1.1.1 5000 cast never & await_reason $! no_copy_mark");
}

TEST_F(Members, APlainOneOnThisHostIsWhatItsSenderLacks)
{
	EXPECT_EQ(
		ok("neighbour; caster bind 0.0.0.0 5000 join 239.1.1.1 near touch joined hear &\n"
		   "await test -e joined\n"
		   "shunt run -s rdma.peers=198.51.100.0/24 caster to 239.1.1.1 5000 via near cast "
		   "never &\n"
		   "await shows $! '.reason != \"offered\" and .tx_messages.kernel > 100'\n"
		   "sockets $! .reason"),
		"no_answer\n");
}

TEST_F(Members, AReceiverIsFastOnlyWhileItsDatagramsAre)
{
	EXPECT_EQ(ok("shunt run caster bind 0.0.0.0 5000 join 239.1.1.1 lo hear & member=$!\n"
		     "shunt run caster to 239.1.1.1 5000 via lo cast pause await resume cast never "
		     "& sender=$!\n"
		     "await_fast $member; touch pause; caster to 239.1.1.1 5000 via lo cast resume "
		     "&\n"
		     "await shows $member '.rx_path == \"kernel\"'; sockets $member "
		     "'.history[-1].reason'\n"
		     "sleep 1.5; sockets $member .reason; touch resume; await_fast $member\n"
		     "await_fast $sender; sockets $sender .path"),
		  "no_fast_sender\nno_fast_sender\nshm\n");
}

TEST_F(Lab, AMemberThatHasJoinedIsOnTheKernelWhileItsDatagramsAre)
{
	const std::string run = "shunt run -c x.conf caster ";

	write("x.conf", "rdma = { peers = \"192.0.2.0/24\"; timeout = \"5s\"; };\n"
			"rules = ({ address = \"239.1.0.0/16\"; path = \"rdma\"; });");
	EXPECT_EQ(ok(in("b", "await test -e joined; caster to 239.1.1.1 5000 via eth0 send 3 await "
			     "more cast plain\n" +
				     run + "to 239.1.1.1 5000 via eth0 cast over") +
		     " &\n" +
		     in("a", "trap 'touch more plain over; stop $member' EXIT\n" + run +
				     "bind 239.1.1.1 5000 join 239.1.1.1 eth0 touch joined hear & "
				     "member=$!\n"
				     "await shows $member '.rx_messages.kernel == 3'; sockets "
				     "$member .path; touch more\n"
				     "await_reason $member no_fast_sender; touch plain; await_fast "
				     "$member\n"
				     "query $member .fallbacks.multicast") +
		     "; wait $!"),
		  "kernel\nnull\n");
}

TEST_F(Lab, AMemberSaysWhenTheKernelsCopiesComeFirst)
{
	const std::string run = "shunt run -c x.conf caster ";

	write("x.conf", "rdma = { peers = \"192.0.2.0/24\"; timeout = \"5s\"; };\n"
			"rules = ({ address = \"239.1.0.0/16\"; path = \"rdma\"; });");
	ok(in("b", "trap 'tc qdisc delete dev eth0 root' EXIT\n"
		   "tc qdisc add dev eth0 root handle 1: prio\n"
		   "tc qdisc add dev eth0 parent 1:3 netem delay 150ms\n"
		   "tc filter add dev eth0 parent 1: u32 match ip dport 4791 0xffff flowid 1:3\n" +
			   run + "to 239.1.1.1 5000 via eth0 cast over") +
	   " &\n" +
	   in("a", "trap 'touch over; stop $member' EXIT\n" + run +
			   "bind 239.1.1.1 5000 join 239.1.1.1 eth0 hear & member=$!\n"
			   "await_reason $member mirror_first") +
	   "; wait $!");
}

TEST_F(Features, DoctorNamesEachThatTheKernelLacks)
{
	const char *const features[][4] = {
		{ "tcp_diag", "lacks tcp_diag", "fix: run modprobe tcp_diag",
		  "the kernel for TCP" },
		{ "udp_diag", "lacks udp_diag", "fix: run modprobe udp_diag",
		  "the kernel for UDP" },
		{ "tcp_counts", "TCP_INFO", "fix: use Linux 5.3", "the kernel for TCP" },
		{ "write_seal", "F_SEAL_FUTURE_WRITE", "fix: use Linux 5.3",
		  "the kernel for multicast" },
	};

	for (const auto &[name, finding, fix, summary] : features) {
		const Output output = run(std::string("lacking ") + name + " shunt doctor");

		EXPECT_EQ(output.status, 1);
		EXPECT_TRUE(has(output.out,
				{ "PROBLEM  kernel", finding, fix, summary, "\n1 problem" }));
		EXPECT_TRUE(lacks(output.out, "firewall"));
	}
}

TEST_F(Features, DoctorBlamesNoFirewallWithinAHost)
{
	const Output output = run("lacking tcp_diag shunt doctor -l >listener &\n"
				  "await grep Listening listener; shunt doctor 127.0.0.1");

	EXPECT_TRUE(has(output.out, { "the peer stayed on the kernel: no_tcp_diag", "modprobe" }));
	EXPECT_TRUE(lacks(output.out, "firewall"));
}

TEST_F(Features, EveryKindOfUdpSocketNamesUdpDiag)
{
	ok("run='lacking udp_diag shunt run caster'\n"
	   "$run bind 127.0.0.1 5000 hear & $run to 127.0.0.1 5000 cast never &\n"
	   "$run bind 0.0.0.0 5001 join 239.1.1.1 lo hear & $run to 239.1.1.1 5001 via lo cast "
	   "never &\n"
	   "for pid in $(jobs -p); do await_reason $pid no_udp_diag; done");
}

TEST_F(Features, APeerAtAnotherOfThisHostsAddressesIsNotTakenForAnotherHost)
{
	ok("ip address add 198.51.100.1/32 dev lo; ip address add 198.51.100.2/32 dev lo\n"
	   "ip route replace local 198.51.100.2 dev lo src 198.51.100.1 table local\n"
	   "serve; lacking tcp_diag shunt run talker connect 198.51.100.2 7000 chatter never &\n"
	   "await_reason $! no_tcp_diag; stop $!");
}

/* With the modules really absent, and the kernel unable to load them. */
TEST_F(Lab, AHostWithoutTheDiagModulesSaysSo)
{
	const std::string run = "shunt run -s rdma.peers=192.0.2.0/24 caster ";

	EXPECT_TRUE(has(ok(in("b", run + "to 192.0.2.1 5000 cast over") + " &\n" +
			   in("a", "loader=/proc/sys/kernel/modprobe; old=$(<$loader)\n"
				   "trap 'echo $old >$loader; touch over; stop $receiver' EXIT\n"
				   "echo /bin/false >$loader; modprobe -r tcp_diag udp_diag\n"
				   "shunt doctor || echo status $?\n" +
					   run +
					   "bind 0.0.0.0 5000 hear & receiver=$!\n"
					   "await_reason $receiver no_udp_diag; modprobe udp_diag; "
					   "await_fast $receiver") +
			   "; wait $!"),
			{ "lacks tcp_diag", "lacks udp_diag", "2 problems", "status 1" }));
}

} /* namespace */
