/* The command's flags and files, and that no fate of the command harms the program. */
#include <sys/resource.h>

#include "capture/fixture.h"

namespace
{
using ShmCommand = Capture;

class ShmReader : public Capture
{
protected:
	size_t rings() const
	{
		return std::stoul(output("grep -c shunt-capture /proc/$self/maps"));
	}
};

TEST_F(ShmReader, ThatHasStoppedCostsOnlyWhatIsCountedAndMarked)
{
	Connection link;
	size_t sends = 0, found = 0;

	link.make_fast();

	const size_t first = link.sent[0].size();

	start("--buffer 256K $self");
	link.exchange();
	EXPECT_EQ(shell("kill -STOP $capture; until [[ $(ps -o s= $capture) == T ]]; do :; done"),
		  0);
	for (; sends < 3000; sends++)
		link.exchange();
	link.check_fast();
	EXPECT_EQ(shell("kill -CONT $capture"), 0);
	AWAIT(contents("out").size() > 100000);
	usleep(50000);
	link.exchange();
	EXPECT_EQ(stop(), 1);
	EXPECT_TRUE(has(contents("log"), "since its buffer was full"));
	EXPECT_TRUE(has(contents("log"), "some traffic is missing"));

	const Pcapng file("out");
	const Stream stream = link.stream(file, 0);
	uint64_t marked = 0;

	EXPECT_EQ(stream.bytes.size(), link.sent[0].size() - first);
	EXPECT_EQ(stream.bytes.substr(stream.bytes.size() - 100),
		  link.sent[0].substr(link.sent[0].size() - 100));
	for (const Packet &packet : file.packets) {
		found++;
		marked += packet.drops;
		EXPECT_EQ(packet.drops != 0, packet.comment.find("missed") != std::string::npos);
	}
	EXPECT_EQ(marked, file.drops);
	/* Each message is two calls, of which the ring may have had room for one. */
	EXPECT_NEAR((double)(2 * found + file.drops), 4.0 * (double)(sends + 3), 2);
}

TEST_F(ShmReader, ThatEndsLeavesNothingInTheProgram)
{
	const size_t descriptors = (Connection().make_fast(), folder_size("/proc/self/fd"));
	Connection link;

	start();
	link.make_fast();
	EXPECT_EQ(rings(), 1U);
	EXPECT_LE(folder_size("/proc/self/fd"), descriptors + 2);
	EXPECT_EQ(stop("TERM"), 0);
	link.expect_in(Pcapng("out"));
	link.check_fast();
	EXPECT_EQ(rings(), 0U);
	EXPECT_EQ(system("! env | grep _SHUNT_CAPTURE"), 0);
}

TEST_F(ShmReader, ThatIsKilledIsNoticedAndCanBeReplaced)
{
	Connection link;

	start("--buffer 256K $self");
	link.make_fast();
	stop("KILL");

	const size_t size = link.sent[0].size();

	start("--buffer 256K $self");
	link.check_fast();
	link.expect_in(finish(), size, size);

	start("--buffer 256K $self");
	link.check_fast();
	stop("KILL");
	AWAIT((link.exchange(20000), !rings()));
}

TEST_F(ShmReader, CountsCallsAtTheDescriptorLimit)
{
	Connection link;
	rlimit limit{};

	link.make_fast();
	start();
	MUST(getrlimit(RLIMIT_NOFILE, &limit));

	const rlimit none = { 3, limit.rlim_max };

	MUST(setrlimit(RLIMIT_NOFILE, &none));
	link.exchange();
	MUST(setrlimit(RLIMIT_NOFILE, &limit));
	EXPECT_EQ(stop(), 1);
	EXPECT_TRUE(has(contents("log"), "missed 4 calls, for which it could not make a buffer"));
}

TEST_F(ShmCommand, FiltersAndCutsPackets)
{
	Connection wanted, other;

	start("-s 74 -f 'tcp dst port " + std::to_string(wanted.ports[1]) +
	      " and len > 100' $self");
	wanted.make_fast();
	other.make_fast();
	wanted.exchange(20);

	const Pcapng file = finish();
	size_t position = 0;

	for (const Packet &packet : file.packets) {
		EXPECT_EQ(packet.payload, wanted.sent[0].substr(position, 20));
		position += packet.length;
	}
	EXPECT_EQ(position, wanted.sent[0].size() - 20);
}

TEST_F(ShmCommand, RotatesBySizeAndKeepsTheNewest)
{
	Connection link;
	std::string kept;

	start("-w a.pcapng -C 20K -W 3 $self");
	for (int i = 0; i < 100; i++)
		link.exchange(1000);
	EXPECT_EQ(stop(), 0);
	EXPECT_EQ(output("stat -c %a a-*.pcapng; find . -name 'a-*' -size +20480c"),
		  "600\n600\n600\n");
	EXPECT_EQ(shell("set -- a-*.pcapng; mv $1 0; mv $2 1; mv $3 2"), 0);
	for (const char *name : { "0", "1", "2" })
		kept += link.stream(Pcapng(name), 0).bytes;
	EXPECT_GT(kept.size(), 15000U);
	EXPECT_TRUE(kept == link.sent[0].substr(link.sent[0].size() - kept.size()));
}

TEST_F(ShmCommand, RotatesByTimeWithNoFurtherTrafficAndSparesEarlierFiles)
{
	Connection link;

	EXPECT_EQ(shell("echo earlier >out-00007"), 0);
	start("-G 50ms $self");
	link.send(0, 10);
	AWAIT(!access("out-00009", F_OK));
	link.expect_in(Pcapng("out-00008"));
	EXPECT_EQ(stop(), 0);
	EXPECT_EQ(contents("out-00007"), "earlier\n");
}

TEST_F(ShmCommand, FeedsTcpdumpAsTrafficComesAndEndsWithIt)
{
	Connection link;

	link.make_fast();
	EXPECT_EQ(shell("{ shunt capture -w - $self 2>log; echo $? >status; } | tcpdump -c 2 -lnq "
			"-r - >seen 2>&1 &"),
		  0);
	AWAIT(!contents("log").empty());
	link.exchange(123);
	AWAIT(output("grep -c 'tcp 123' seen") == "2\n");
	AWAIT((link.exchange(), !contents("status").empty()));
	EXPECT_EQ(contents("status"), "0\n");
}

TEST_F(ShmCommand, LeavesWholePacketsWhenItsDiskIsFull)
{
	Connection link;

	EXPECT_EQ(shell("(ulimit -f 50; exec shunt capture -w out $self 2>log) & capture=$!"), 0);
	AWAIT(!contents("log").empty());
	for (int i = 0; i < 100; i++)
		link.exchange(1000);
	EXPECT_EQ(shell("wait $capture"), 1);
	EXPECT_TRUE(has(contents("log"), "cannot write out: File too large"));
	EXPECT_GT(Pcapng("out").packets.size(), 40U);
	link.make_fast();
}

TEST_F(ShmCommand, EndsWithItsProcessesAndTheirChildren)
{
	const int listener = net_listen(NET_IPV4);
	stage *const steps = stage_new();
	const pid_t parent = in_child([&] {
		stage_await(steps, 1);
		if (MUST(fork()))
			return;
		/* As a daemon does, and longer than it takes the command to look. */
		usleep(500000);
		CHECK_EQ(write(net_connect(NET_IPV4, net_port(listener)), "late", 4), 4);
		_exit(0);
	});

	start(std::to_string(parent));
	stage_reach(steps, 1);
	EXPECT_EQ(child_wait(parent), 0);
	EXPECT_EQ(shell("wait $capture"), 0) << contents("log");
	EXPECT_EQ(Pcapng("out").packets.at(3).payload, "late");
}

TEST_F(ShmCommand, ReachesAnotherNetworkNamespace)
{
	net_enter_namespace();

	Connection link;

	start();
	link.make_fast();
	link.expect_in(finish());
}

TEST_F(ShmCommand, TakesAllThatItMayTraceWithNoPid)
{
	const std::string script =
		"ip link set lo up; "
		"shunt run $talker listen 7000 accept echo & "
		"shunt run $talker connect 127.0.0.1 7000 until shm touch fast await go ping 5 999 "
		"& "
		"until [[ -e fast ]]; do sleep 0.02; done; "
		"shunt capture -w out 2>log & until [[ -s log ]]; do sleep 0.02; done; "
		"touch go; wait %1 %2; kill %3; wait %3";

	/* Apart from other cases' processes. */
	if (shell("unshare --pid --fork --mount-proc true 2>/dev/null"))
		case_skip("it needs a pid namespace");
	EXPECT_EQ(shell("talker=" + std::string(test_file("cli/talker")) +
			" unshare --net --pid --fork --mount-proc bash -c '" + script + "'"),
		  0);
	EXPECT_TRUE(has(contents("log"), "capturing 2 processes"));
	EXPECT_EQ(output("tcpdump -nq -r - <out 2>/dev/null | grep -c 'tcp 999'"), "10\n");
}

TEST_F(ShmCommand, NeedsTheRightToTrace)
{
	process_require_root();
	EXPECT_EQ(shell("chmod 777 .; cp $(command -v shunt) ."), 0);
	EXPECT_EQ(shell("setpriv --reuid 65534 ./shunt capture -w out $self 2>log"), 1);
	EXPECT_TRUE(has(contents("log"), "needs the right to trace it"));
	EXPECT_NE(access("out", F_OK), 0);
}

TEST_F(ShmCommand, RefusesWhatItCannotDoBeforeItTouchesTheFile)
{
	const std::tuple<const char *, int, const char *> mistakes[] = {
		{ "$self", 2, "name the output with -w" },
		{ "-w kept -f 'port (' $self", 2, "--filter: " },
		{ "-w kept -W 2 $self", 2, "--keep needs" },
		{ "-w - -C 1M $self", 2, "only files can rotate" },
		{ "-w kept -B 1K $self", 2, "--buffer: " },
		{ "-w kept -r", 2, "name the folder" },
		{ "-w kept -r kept", 2, "is part of the recording" },
		{ "-w new -r -D -s 100 .", 2, "--delete needs the whole recording" },
		{ "-w kept -r absent", 1, "cannot read absent: No such file" },
		{ "-w kept -r .", 1, "there is no recording in ." },
		{ "-w kept $$", 1, "does not run Shunt" },
		{ "-w kept 2000000000", 1, "there is no process 2000000000" },
		{ "-w kept $self", 1, "is being captured already" },
	};

	start();
	EXPECT_EQ(shell("echo earlier >kept"), 0);
	for (const auto &[arguments, status, complaint] : mistakes) {
		EXPECT_EQ(shell(std::string("shunt capture ") + arguments + " 2>error"), status)
			<< arguments;
		EXPECT_TRUE(has(contents("error"), complaint));
	}
	EXPECT_EQ(contents("kept"), "earlier\n");
	finish();
	EXPECT_TRUE(has(output("shunt capture -w absent/out $self"),
			"cannot write absent/out: No such file"));
	EXPECT_TRUE(has(output("SHUNT_RECORD=true shunt config check"),
			"record needs capture.directory"));
}

TEST_F(ShmReader, ThatKeepsUpLeavesMostOfTheRingUnused)
{
	Connection link;
	struct stat status {
	};

	start();
	for (off_t round = 1; round <= 40; round++) {
		for (int i = 0; i < 50; i++) {
			link.send(0, 1000);
			link.receive(1);
		}
		AWAIT(!stat("out", &status) && status.st_size > round * 50000);
		usleep(10000);
	}
	EXPECT_LT(std::stoi(output(
			  "grep -A5 shunt-capture /proc/$self/smaps | awk '/^Rss/ {print $2}'")),
		  2000);
	link.expect_in(finish());
}

TEST_F(ShmReader, WaitsForAWriterThatHasBegunALapAndPublishedNoRecordYet)
{
	const size_t lap_start_offset = 152;
	Connection link;

	start("--buffer 256K $self");
	link.exchange();
	AWAIT(contents("out").find(link.sent[1]) != std::string::npos);
	usleep(20000);

	const uintptr_t ring =
		std::stoull(output("grep shunt-capture /proc/$self/maps"), nullptr, 16);

	*(volatile uint64_t *)(ring + lap_start_offset) = 256 * KiB;
	usleep(20000);
	link.expect_in(finish());
}

TEST_F(ShmReader, ReportsALossThatIsToldOfOnlyAsItEnds)
{
	for (int round = 0; round < 3; round++) {
		Connection link;

		start("--buffer 256K $self");
		link.exchange();
		EXPECT_EQ(shell("kill -STOP $capture; until [[ $(ps -o s= $capture) == T ]]; do :; "
				"done"),
			  0);
		for (int i = 0; i < 200; i++)
			link.exchange(1000);
		EXPECT_EQ(shell("kill -INT $capture; kill -CONT $capture"), 0);
		while (contents("log").find("packets") == std::string::npos)
			link.exchange(1);
		EXPECT_EQ(shell("wait $capture"), 1);
	}
}

TEST_F(ShmReader, ThatHasStoppedLeavesTheProgramItsDescriptorsInFlight)
{
	int channel[2];

	process_limit(RLIMIT_NOFILE, 200);
	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));

	Connection link;

	start();
	EXPECT_EQ(shell("kill -STOP $capture; until [[ $(ps -o s= $capture) == T ]]; do :; done"),
		  0);
	process_drop_capabilities();
	for (int i = 0; i < 250; i++)
		EXPECT_EQ(child_wait(in_child([&] { link.send(0, 1); })), 0);
	net_send_descriptor(channel[0], STDIN_FILENO);
	EXPECT_EQ(shell("kill -CONT $capture"), 0);
	EXPECT_EQ(stop(), 1);
	EXPECT_TRUE(has(contents("log"), "may have been turned away"));
}

TEST_F(ShmReader, HearsOfAShortLivedProcessThatCanMakeOnlyASmallRingOrNone)
{
	for (const size_t limit : { 1000 * KiB, 100 * KiB }) {
		Connection link;

		start();
		EXPECT_EQ(child_wait(in_child([&] {
				  process_limit(RLIMIT_FSIZE, limit);
				  link.send(0, 10);
			  })),
			  0);
		EXPECT_EQ(stop(), limit < 256 * KiB);
		EXPECT_EQ(link.stream(Pcapng("out"), 0).bytes.size(), limit < 256 * KiB ? 0U : 10U);
	}
}

TEST_F(ShmReader, HearsOfAChildThatLeavesTheNetworkNamespace)
{
	start();
	EXPECT_EQ(child_wait(in_child([] {
			  net_enter_namespace();
			  Connection().exchange();
		  })),
		  0);
	EXPECT_EQ(stop(), 1);
	EXPECT_TRUE(has(contents("log"), "unseen (another namespace)"));
}

TEST_F(ShmCommand, IsNotChargedWithTheCallThatFoundAnEarlierOneGone)
{
	Connection link;

	start();
	EXPECT_EQ(stop(), 0);
	link.exchange();
	start();
	EXPECT_EQ(stop(), 0) << contents("log");
}

TEST_F(ShmCommand, OutlastsAProgramWithoutShuntBetweenTwoWithIt)
{
	const int listener = net_listen(NET_IPV4);

	EXPECT_EQ(shell("mkfifo go; shunt run sh -c 'read <go x; library=$LD_PRELOAD; unset "
			"LD_PRELOAD\n"
			"exec sh -c \"sleep 0.7; LD_PRELOAD=$library exec " +
			std::string(test_file("peer")) + " connect " +
			std::to_string(net_port(listener)) +
			" send 9\"' & program=$!\n"
			"exec 3>go"),
		  0);
	start("$program 3>&-");
	EXPECT_EQ(shell("echo >&3; wait $program && wait $capture"), 0) << contents("log");
	EXPECT_EQ(Pcapng("out").packets.at(3).length, 9U);
}
} // namespace
