/* What shunt stat has to explain a spike: stalls, the history of paths, and series by port and
 * group. */
#include "cli/lab.h"

namespace
{

using Stalls = Network;
using History = Network;
using Series = Network;

/* The client waits at `go`, with a small ring to a server that has been stopped. */
std::string with_stopped_reader(const std::string &patience, const std::string &steps)
{
	return "export SHUNT_RING_SIZE=4K; serve; replace=yes talk -s stream.stall=" + patience +
	       " -- until shm touch fast await go " + steps +
	       " touch sent await never & client=$!\n"
	       "await test -e fast; kill -STOP $server\n"
	       "await grep stopped /proc/$server/status; touch go\n";
}

TEST_F(Stalls, CountAWriterThatPollHoldsBack)
{
	/* With an echo to read, poll does not promise a send that would wait. */
	EXPECT_EQ(ok("export SHUNT_RING_SIZE=4K; serve\n"
		     "replace=yes talk -s stream.stall=200ms -- until shm send 3000 await go send "
		     "3500 "
		     "pour 1 touch sent await never & client=$!\n"
		     "await shows $server '.tx_bytes.shm >= 3000'; kill -STOP $server\n"
		     "await grep stopped /proc/$server/status; touch go; await test -e sent\n"
		     "connection $client '[.stalls, .tx_path]'"),
		  "[1,\"kernel\"]\n");
}

TEST_F(Stalls, OneLastsUntilTheReaderIsBack)
{
	EXPECT_EQ(ok(with_stopped_reader("1min", "send 6000") +
		     "await shows $client '.longest_stall_ns >= 2e8'; connection $client .stalls\n"
		     "kill -CONT $server; await test -e sent\n"
		     "longest=$(connection $client .longest_stall_ns); sleep 0.25\n"
		     "connection $client \"[.tx_path, .longest_stall_ns == $longest]\"\n"
		     "shunt stat $client | awk '$7 == \"shm\" {print $19}' | grep -cE "
		     "'^[0-9.]+m?s$'"),
		  "1\n[\"shm\",true]\n1\n");
}

TEST_F(Stalls, AreNoneWhileTheRingHasRoom)
{
	EXPECT_EQ(ok("serve; hold -- until shm ping 1000 1000 pour 1000\n"
		     "connection $client '[.stalls, .longest_stall_ns]'"),
		  "[0,0]\n");
}

TEST_F(Stalls, TheLongestOutlastsItsSocket)
{
	EXPECT_EQ(ok(with_stopped_reader("50ms", "ping 0 1 send 6000 close") +
		     "await test -e sent; query $client '[.closed_sockets, .totals.stalls]'\n"
		     "query $client '.totals.longest_stall_ns > 0'; stop $server"),
		  "[1,1]\ntrue\n");
}

TEST_F(Stalls, CountASenderOfDatagramsThatWaitsForItsReceiver)
{
	EXPECT_EQ(ok("shunt run caster bind 127.0.0.1 5000 hear & receiver=$!\n"
		     "shunt run caster to 127.0.0.1 5000 cast go burst 1000 touch sent await never "
		     "&\n"
		     "await_fast $!; kill -STOP $receiver; await grep stopped "
		     "/proc/$receiver/status\n"
		     "touch go; await test -e sent\n"
		     "sockets $! '[.stalls > 100, .longest_stall_ns >= 2000]'"),
		  "[true,true]\n");
}

const std::string changes = "'.history | map([.direction, .path, .reason // empty] | join(\" \"))'";

TEST_F(History, HasEachChangeWithItsTimeAndReason)
{
	const std::string out = ok(
		"start=$(date +%s.%N); serve\n"
		"replace=yes talk -- until shm touch fast until kernel touch slow until shm touch "
		"again await never & client=$!\n"
		"await test -e fast; shunt disable $client; await test -e slow\n"
		"shunt enable $client; await test -e again\n"
		"connection $client \"[$start, .history[].time, $(date +%s.%N)] | . == sort\"\n"
		"for direction in rx tx; do\n"
		"  connection $client \"[.history[] | select(.direction == \\\"$direction\\\") | "
		".path, .reason]\"\n"
		"done\n"
		"connection $server '[.history[].reason // empty] - [\"peer_sealed\", "
		"\"peer_left\"]'\n"
		"shunt stat --history $client | grep -cE \"^20[-0-9]+T[0-9:]{8}[.][0-9]{6}Z "
		"+$client "
		"+[0-9]+ +[rt]x +(shm +-|kernel +disabled)$\"");

	EXPECT_EQ(out, "true\n"
		       "[\"shm\",null,\"kernel\",\"disabled\",\"shm\",null]\n"
		       "[\"shm\",null,\"kernel\",\"disabled\",\"shm\",null]\n"
		       "[]\n6\n");
}

TEST_F(History, BlamesAFullRingOnlyForTheWriter)
{
	EXPECT_EQ(
		ok(with_stopped_reader("1ms", "send 6000 await back drain") +
		   "await shows $client '.tx_path == \"kernel\"'; kill -CONT $server\n"
		   "await shows $server '.tx_bytes | add > 6000'; stop $server; touch back\n"
		   "await shows $client '.path == \"kernel\"'; connection $client '.history[2:] | "
		   "map([.direction, .reason == \"reader_away\"])'"),
		"[[\"tx\",true],[\"rx\",false]]\n");
}

TEST_F(History, FollowsBothEndsOfAUdpFlow)
{
	EXPECT_EQ(ok("shunt run caster bind 127.0.0.1 5000 hear & receiver=$!\n"
		     "shunt run caster to 127.0.0.1 5000 cast never & sender=$!\n"
		     "await_fast $receiver; await_fast $sender; shunt disable $receiver\n"
		     "for pid in $receiver $sender; do\n"
		     "  await shows $pid '.path == \"kernel\"'; sockets $pid " +
		     changes + "\ndone"),
		  "[\"rx shm\",\"rx kernel disabled\"]\n[\"tx shm\",\"tx kernel peer_left\"]\n");
}

TEST_F(History, BelongsToOneTable)
{
	EXPECT_TRUE(has(fails(2, "shunt stat --history --watch"), { "--json always has it" }));
	EXPECT_TRUE(has(ok("serve; hold -- ping 1 1; shunt stat --history $client"),
			{ "No open socket has changed its path" }));
}

TEST_F(Lab, TheHistoryNamesALinkThatFailed)
{
	const std::string run = "shunt run -s rdma.peers=192.0.2.0/24 -s rdma.timeout=";

	EXPECT_EQ(ok(in("b", run + "1min talker listen 7000 accept echo") + " &\n" +
		     in("a", "trap 'nft delete table inet loss; stop $!' EXIT\n" + run +
				     "2s talker connect 192.0.2.2 7000 until rdma touch fast "
				     "chatter never &\n"
				     "await test -e fast; nft 'table inet loss { chain in { type "
				     "filter hook input "
				     "priority 0; udp dport 4791 drop; }; }'\n"
				     "await shows $! '.path == \"kernel\"'; connection $! "
				     "'.history[-2:] | map(.reason)'") +
		     "; wait $!"),
		  "[\"link_failed\",\"link_failed\"]\n");
}

TEST_F(Lab, ASenderOfDatagramsStallsOnRdmaToo)
{
	const std::string run = "shunt run -s spin=0 -s rdma.peers=192.0.2.0/24 caster ";

	ok(in("b",
	      run + "bind 0.0.0.0 5000 receive 1000 touch idle await never &\nawait test -e over") +
	   " &\n" +
	   in("a", "trap 'touch over; stop $!' EXIT\n" + run +
			   "to 192.0.2.2 5000 cast idle burst 500 cast over &\n"
			   "await shows $! '.stalls > 0 and .longest_stall_ns > 0'") +
	   "; wait $!");
}

/* series PID NAME: that metric's values by port or group, summed over directions and paths. */
const std::string series =
	"series() { shunt stat --prometheus --by-port --by-group $1 | tee metrics |\n"
	"  sed -n \"s/^shunt_$2{pid=[^,]*,program=[^,]*,//p\" | tr -d '\"' |\n"
	"  sed -E 's/(,direction.*|,path.*)?}//' | awk '{sum[$1] += $2} END {for (name in sum) "
	"print name, sum[name]}' | sort\n"
	"  promtool check metrics <metrics; }\n";

TEST_F(Series, CountEveryConnectionUnderItsServersPort)
{
	EXPECT_EQ(ok(series + "shunt run talker listen 7000 accept echo close accept echo close "
			      "listen 7001 accept "
			      "echo & server=$!\n"
			      "hold -- ping 1 10 close connect 127.0.0.1 7000 ping 100 10 close "
			      "connect 127.0.0.1 "
			      "7001 ping 200 10\n"
			      "await shows $server '.tx_bytes | add == 2000'; for pid in $client "
			      "$server; do series $pid port_bytes_total; done\n"
			      "series $client port_sockets; series $client group_sockets"),
		  "protocol=tcp,port=7000 2020\nprotocol=tcp,port=7001 4000\n"
		  "protocol=tcp,port=7000 2020\nprotocol=tcp,port=7001 4000\n"
		  "protocol=tcp,port=7000 0\nprotocol=tcp,port=7001 1\n");
}

TEST_F(Series, CountDatagramsUnderTheirGroupAndPort)
{
	EXPECT_EQ(
		ok(series +
		   "shunt run caster bind 0.0.0.0 5000 join 239.1.1.1 lo touch one receive 30 \\\n"
		   "  leave 239.1.1.1 lo join 239.1.1.2 lo touch two receive 40 \\\n"
		   "  join 239.1.1.3 lo touch both receive 50 open bind 127.0.0.1 5001 touch "
		   "unicast \\\n"
		   "  receive 60 touch heard await never & member=$!\n"
		   "shunt run caster await one to 239.1.1.1 5000 via lo send 30 close \\\n"
		   "  await two to 239.1.1.2 5000 via lo send 40 await both to 239.1.1.3 5000 send "
		   "50 \\\n"
		   "  open await unicast to 127.0.0.1 5001 send 60 touch sent await never &\n"
		   "await test -e heard -a -e sent; series $member group_messages_total\n"
		   "series $member port_messages_total; series $! port_messages_total\n"
		   "series $! group_messages_total | cut -d, -f1"),
		"group=239.1.1.1,port=5000 30\ngroup=239.1.1.2,port=5000 40\ngroup=other,port=5000 "
		"50\n"
		"protocol=udp,port=5000 120\nprotocol=udp,port=5001 60\n"
		"protocol=udp,port=5000 120\nprotocol=udp,port=5001 60\n"
		"group=239.1.1.1\ngroup=239.1.1.2\ngroup=other\n");
}

TEST_F(Series, AreOnlyForPrometheusAndOnlyWhenAskedFor)
{
	EXPECT_TRUE(lacks(ok("serve; hold -- ping 1 1; shunt stat -P $client"), "shunt_port_"));
	EXPECT_TRUE(has(fails(2, "shunt stat --by-port"), { "need --prometheus" }));
	EXPECT_TRUE(has(fails(2, "shunt stat -P --limit 3"), { "--limit needs" }));
}

} /* namespace */
