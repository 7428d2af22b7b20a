/* shunt bench: the shape of its results, the paths that it proves, and its errors. Never speeds. */
#include "cli/shell.h"

namespace
{

class Bench : public Network
{
protected:
	/* What jq makes of a short run's results. */
	std::string json(const std::string &flags, const std::string &filter) const
	{
		return ok("shunt bench --json " + brief + flags + " | jq -c -r '" + filter + "'");
	}

	static std::string listener(const std::string &flags = "")
	{
		return "shunt bench --listen -P 7000 " + flags +
		       " >served 2>&1 & listener=$!; await grep Listening served\n";
	}

	/* On a busy machine a reader may be away for longer than the default stall. */
	const std::string brief = "--rounds 1 --time 2ms --idle 5 --set stream.stall=1min ";
};

/* `employs PID COUNT` tells whether a process has so many workers, and sets $workers. */
const std::string find_workers =
	"employs() { workers=($(ps -o pid= --ppid $1 || true)); ((${#workers[@]} == $2)); }\n"
	"gone() { ! ps -o stat= -p \"${workers[*]}\" | grep -qv Z; }\n";
/* With no floor, since both ends share a CPU, the first trial is Shunt's. */
const std::string long_run =
	"cpu=$(awk -F '[-,\\t]' '/^Cpus_allowed_list/ {print $2}' "
	"/proc/self/status)\n"
	"env --default-signal=INT shunt bench -t latency -T 10s -C $cpu,$cpu & bench=$!\n"
	"await employs $bench 2\n";

TEST_F(Bench, EveryTestRunsAndProvesItsPath)
{
	EXPECT_EQ(json("--size 64 -t "
		       "latency,epoll,polling,cold,rate,bulk,connect,multicast,fanout,video",
		       ".results[] | [.test, .protocol, "
		       "(.shunt, .in_place // .warmed // empty | .path, "
		       ".bytes > 0 and .fast_bytes == .bytes)] | join(\" \")"),
		  "latency tcp shm true shm true\n"
		  "latency udp shm true\n"
		  "epoll tcp shm true\n"
		  "epoll udp shm true\n"
		  "polling tcp shm true\n"
		  "polling udp shm true\n"
		  "cold tcp shm true shm true\n"
		  "rate tcp shm true shm true\n"
		  "rate udp shm true\n"
		  "bulk tcp shm true shm true\n"
		  "bulk udp shm true\n"
		  "connect tcp kernel false\n"
		  "multicast udp shm true\n"
		  "fanout udp shm true\n"
		  "fanout udp shm true\n"
		  "video udp shm true\n"
		  "video udp shm true\n");
}

TEST_F(Bench, ACaptureIsMeasuredOnTheFastPathAndMissesNothing)
{
	EXPECT_EQ(
		json("-t capture",
		     ".results[] | [.protocol, (.released, .captured, .recorded | "
		     "[.path, .fast_bytes == .bytes, .lost, (.added_ns | type)] | join(\",\"))] | "
		     "unique | join(\" \")"),
		"shm,true,0,number tcp\nshm,true,0,number udp\n");
}

TEST_F(Bench, AConnectionsStartIsMeasuredOnThePathThatItReaches)
{
	EXPECT_EQ(json("-t opening", ".results[] | [.shunt.path, .kernel.samples > 0]"),
		  "[\"shm\",true]\n");
	EXPECT_EQ(json("-t session", ".results[] | [.kernel.per_second > 0, .shunt.bytes]"),
		  "[true,1280]\n");
	EXPECT_EQ(json("-t first", ".results[].shunt | [.path, .client_reason, .samples > 0]"),
		  "[\"kernel\",\"young\",true]\n");
}

TEST_F(Bench, APlainSenderReachesEveryKindOfReaderOverVeth)
{
	EXPECT_EQ(
		json("-t plain -p latency",
		     ".results | [length, (map([.protocol, .members, .reader]) | unique | length), "
		     "(map([.link, .shunt.fast_bytes, .shunt.lost, .shunt.samples > 0]) | "
		     "unique[])]"),
		"[9,9,[\"veth\",0,0,true]]\n");
}

TEST_F(Bench, LatenciesAgreeWithTheirHistogramAndRounds)
{
	ok("shunt bench --json -t latency -o tcp -m 64 -r 3 -T 2ms >run");
	EXPECT_EQ(ok("jq -c '.results[0] | .kernel, .shunt, .in_place | "
		     "[.median_ns == (.rounds | sort[1]), .samples == ([.histogram[][1]] | add), "
		     "0 < .p99_ns and .p99_ns <= .p999_ns and .p999_ns <= .max_ns, "
		     ".histogram[-1][0] > 0.99 * .max_ns, .lost]' run | uniq -c | tr -d ' '"),
		  "3[true,true,true,true,0]\n");
	/* The ratio is the median of each round's own. */
	EXPECT_EQ(ok("jq '.results[0] | ([.kernel.rounds, .shunt.rounds] | transpose | "
		     "map(.[0] / .[1]) | sort[1]) / .shunt.gain - 1 | fabs < 0.001' run"),
		  "true\n");
	EXPECT_EQ(ok("jq '(.results[0] | [.floor.rounds, .ring.rounds, .shunt.distances_ns] | "
		     "map(length) | unique) == [if .client_cpu == .server_cpu then 0 else 3 end]' "
		     "run"),
		  "true\n");
}

TEST_F(Bench, StreamsAreCountedAtTheReceiver)
{
	EXPECT_EQ(json("-t bulk -o tcp -m 8,100001", ".results[] | [.size, (.kernel, .shunt, "
						     ".in_place | .sent > 0 and .lost == 0)]"),
		  "[8,true,true,true]\n[100001,true,true,true]\n");
	/* The kind of message is its first byte, and 1 is data. */
	ok("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }; "
	   "add rule ip t c meta l4proto udp @th,64,8 1 drop'");
	EXPECT_EQ(json("-t rate -o udp -m 64", ".results[0].kernel | [.sent > 0, .lost == .sent, "
					       ".per_second]"),
		  "[true,true,0]\n");
}

TEST_F(Bench, FanoutReachesEveryMemberAndLosesNothing)
{
	EXPECT_EQ(json("-t fanout -p latency", ".results[] | [.members, (.kernel, .shunt | "
					       ".sent > 0 and .lost == 0 and .send_ns_each > 0), "
					       ".shunt.bytes == 64 * .members * .shunt.sent]"),
		  "[1,true,true,true]\n[16,true,true,true]\n");
}

TEST_F(Bench, AFrameThatLosesADatagramIsLostWhole)
{
	/* One in a thousand of the data, which is kind 1. */
	ok("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }; "
	   "add rule ip t c meta l4proto udp @th,64,8 1 numgen inc mod 1000 0 drop'");
	EXPECT_EQ(json("-t video", ".results[0] | [.segments, .kernel.sent % 3765, "
				   ".kernel.lost >= .kernel.sent - 3765]"),
		  "[false,0,true]\n");
}

TEST_F(Bench, ALostPingIsCountedAndIsNoSample)
{
	/* Drops the echoes of pings (kind 2) once the measurement has begun (kind 3). */
	ok("nft 'add table ip t; add set ip t begun { type inet_service; flags dynamic; }; "
	   "add chain ip t c { type filter hook input priority 0; }; "
	   "add rule ip t c meta l4proto udp @th,64,8 3 add @begun { udp sport }; "
	   "add rule ip t c udp dport @begun @th,64,8 2 drop'");
	EXPECT_EQ(json("-t latency -o udp -m 64", ".results[0].kernel | [.lost > 0, .lost == "
						  ".sent, .samples]"),
		  "[true,true,0]\n");
}

TEST_F(Bench, IdleSocketsAreFastToo)
{
	EXPECT_EQ(json("-t epoll -o tcp --idle 30", ".results[0].shunt.fast_idle_sockets"), "30\n");
	EXPECT_TRUE(has(fails(1, "ulimit -n 100; shunt bench -t epoll -r 1 -T 1ms"),
			{ "epoll, TCP 64 B, Shunt", "raise ulimit -Hn or lower --idle" }));
}

TEST_F(Bench, PrintsTablesAndAHistogram)
{
	const std::string out = ok("shunt bench " + brief + "-o tcp -m 1K");

	EXPECT_TRUE(has(out, { "One host, from CPU",
			       "default profile; 1 round of 2ms",
			       "Latency, one way",
			       "MEDIAN",
			       "99%",
			       "99.9%",
			       "MAX",
			       "GAIN",
			       "TCP 1 KiB",
			       "kernel",
			       "Shunt: shm",
			       "in place: shm",
			       "Histogram of TCP 1 KiB",
			       "% #",
			       "beside 5 idle sockets",
			       "after other work",
			       "warmed: shm",
			       "Message rate",
			       "GBIT/S",
			       "CPU NS/B",
			       "Bulk throughput",
			       "Connections",
			       "Shunt: kernel",
			       "young" }));
	EXPECT_TRUE(lacks(out, "\033"));
}

TEST_F(Bench, ShowsProgressOnATerminal)
{
	EXPECT_TRUE(has(ok("on_terminal 'shunt bench -t connect -r 2 -T 1ms >table'"),
			{ "0%  connect, TCP 64 B, round 1 of 2", "50%", "round 2 of 2\r\033[K" }));
	EXPECT_TRUE(lacks(read("table"), "round 1 of"));
}

TEST_F(Bench, SaysWhyShuntStayedOnTheKernel)
{
	const std::string flags = "-t latency -m 64 --set path=kernel";

	EXPECT_EQ(json(flags, ".results[].shunt | [.path, .fast_bytes, .client_reason]"),
		  "[\"kernel\",0,\"rule\"]\n[\"kernel\",0,\"rule\"]\n");
	EXPECT_TRUE(has(ok("shunt bench " + brief + flags),
			{ "Shunt: kernel", "Shunt stayed on the kernel. Both ends: rule" }));
}

TEST_F(Bench, TheKernelIsMeasuredAloneEvenUnderShunt)
{
	ok("shunt run shunt bench " + brief + "-t latency -o tcp -m 64 -s log.level=info " +
	   "-s log.file=$PWD/log.%p");
	/* Two ends for Shunt, and two in place. */
	EXPECT_EQ(ok("grep -l shm log.* | wc -l"), "4\n");
}

TEST_F(Bench, MisuseIsExplained)
{
	static const char *const misuses[][2] = {
		{ "--test latncy", "the nearest is \"latency\"" },
		{ "--test latency,", "--test: \"\" is not a valid value" },
		{ "--protocol sctp", "expected tcp or udp" },
		{ "--size 7", "out of range; expected 8 to 16M" },
		{ "--size 17M", "out of range" },
		{ "--size 8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8", "at most 16 values" },
		{ "--time 5", "needs a unit" },
		{ "--time 11s", "out of range" },
		{ "--rounds 0", "out of range" },
		{ "--idle 10001", "out of range" },
		{ "--cpus 0", "two CPUs" },
		{ "--cpus 1023,1023", "CPU 1023 is absent" },
		{ "--listen --cpus 0,0", "one CPU" },
		{ "-o udp -m 64K", "nothing to measure" },
		{ "-o udp -t cold,connect", "nothing to measure" },
		{ "-t video 127.0.0.1", "for UDP on one host" },
		{ "--listen --json", "--json is for the other host" },
		{ "--port 7000", "--port needs a HOST or --listen" },
		{ "--profile fast", "not a valid value" },
		{ "127.0.0.1 again", "unexpected \"again\"" },
	};

	for (const auto &[flags, cause] : misuses)
		EXPECT_TRUE(has(fails(2, std::string("shunt bench ") + flags), { cause }));
}

TEST_F(Bench, ASignalLeavesNoWorker)
{
	for (const std::string name : { "INT", "KILL" })
		EXPECT_EQ(run(find_workers + long_run + "kill -" + name +
			      " $bench; await gone; wait $bench || echo $?")
				  .out,
			  name == "INT" ? "130\n" : "137\n");
}

TEST_F(Bench, ADeadWorkerEndsTheRun)
{
	EXPECT_TRUE(has(fails(1, find_workers + long_run +
					 "kill -KILL ${workers[0]}; await gone; wait $bench"),
			{ "latency, TCP 64 B, Shunt: ", "it died: Killed" }));
}

TEST_F(Bench, RunsAgainstAListener)
{
	for (const std::string host : { "127.0.0.1", "::1" }) {
		EXPECT_EQ(
			ok(listener() + "shunt bench --json -P 7000 -m 64 -t epoll,rate,connect " +
			   brief + host +
			   " | jq -r '.host, .no_floor, ([.results[].shunt.path] | join(\" \"))'\n"
			   "wait $listener; rm served"),
			host + "\nRDMA is not enabled; set rdma.peers at both ends\n"
			       "shm shm shm shm kernel\n");
	}
}

TEST_F(Bench, ExplainsAnAbsentOrWrongListener)
{
	EXPECT_TRUE(has(fails(1, "shunt bench -P 7000 127.0.0.1"),
			{ "cannot connect to 127.0.0.1 port 7000: Connection refused",
			  "shunt bench --listen" }));
	EXPECT_TRUE(has(fails(1, "talker listen 7000 accept echo &\n"
				 "await sh -c 'ss -Htln | grep :7000'\n"
				 "shunt bench -P 7000 127.0.0.1"),
			{ "is not a free shunt bench --listen" }));
	EXPECT_TRUE(has(fails(1, listener() + "shunt bench --listen -P 7000"),
			{ "cannot listen", "port 7000: Address already in use" }));
}

TEST_F(Bench, EachHostNoticesTheOthersDeath)
{
	const std::string both_run =
		find_workers + listener() +
		"shunt bench -t latency -T 10s -P 7000 127.0.0.1 2>lost & "
		"client=$!; await employs $client 1; await employs $listener 1\n";

	EXPECT_EQ(run(both_run + "kill -KILL $client; await gone; wait $listener").status, 1);
	EXPECT_TRUE(has(read("served"), { "lost the client" }));
	ok("rm served");
	EXPECT_EQ(run(both_run + "kill -KILL $listener; await gone; wait $client").status, 1);
	EXPECT_TRUE(has(read("lost"), { "lost the listener on 127.0.0.1" }));
}

TEST_F(Bench, TheListenerRefusesWhatIsOutOfBounds)
{
	/* A request is: start, test, protocol, side, size, time, idle sockets, patience. */
	static const char *const requests[][2] = {
		{ "9 0 0 2 64 1000000 0 0", "no such test" },
		{ "1 10 1 2 64 1000000 0 0", "no such test" },
		{ "1 13 0 2 64 1000000 0 0", "no such test" },
		{ "1 0 0 1 64 1000000 0 0", "no such test" },
		{ "1 0 0 5 64 1000000 0 0", "no such test" },
		{ "1 6 1 2 64 1000000 0 0", "no such test" },
		{ "1 0 1 4 64 1000000 0 0", "no such test" },
		{ "1 0 0 2 -1 1000000 0 0", "size is out of range" },
		{ "1 0 1 2 65508 1000000 0 0", "size is out of range" },
		{ "1 0 0 2 64 -1 0 0", "time is out of range" },
		{ "1 0 0 2 64 1000000 0 -1", "time is out of range" },
		{ "1 1 0 2 64 1000000 10001 0", "too many idle sockets" },
	};

	for (const auto &[words, cause] : requests)
		EXPECT_TRUE(has(ok(listener() +
				   "echo 'GET / HTTP/1.0 and so on' >/dev/tcp/127.0.0.1/7000\n"
				   "await grep ignored served; exec 3<>/dev/tcp/127.0.0.1/7000\n"
				   "printf 'shunt bench 3 ?\\0' >&3\n"
				   "printf \"$(printf %016x " +
				   words +
				   " | sed 's/../\\\\x&/g')\" >&3\n"
				   "wait $listener || echo status $?; cat served; rm served"),
				{ "status 1", "ignored 127.0.0.1", "refused the client's request",
				  cause }));
}

} // namespace
