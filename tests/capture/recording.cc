/* Recordings: what they survive, and what is said of those that are not whole. */
#include <glob.h>
#include <sys/mount.h>
#include <sys/resource.h>

#include "capture/fixture.h"

namespace
{
using ShmRecording = Capture;

std::vector<std::string> matches(const std::string &pattern)
{
	glob_t found;

	CHECK_EQ(glob(pattern.c_str(), 0, nullptr, &found), 0);

	std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);

	globfree(&found);
	return paths;
}

void await_other_threads_asleep()
{
	for (const std::string &task : matches("/proc/self/task/*"))
		if (const pid_t id = std::stoi(task.substr(task.rfind('/') + 1)); id != gettid())
			AWAIT(task_is_asleep(id));
}

/* Adds that many seconds to the time of each record in a file. */
void postpone(const std::string &path, uint64_t seconds)
{
	const int fd = MUST(open(path.c_str(), O_RDWR));
	struct {
		uint32_t kind;
		uint16_t size, length;
		uint64_t time;
	} start{};

	for (off_t at = 384; pread(fd, &start, sizeof(start), at) == sizeof(start) && start.kind;
	     at += (72 + start.size + 7) / 8 * 8) {
		start.time += seconds * 1000000000;
		CHECK_EQ(pwrite(fd, &start, sizeof(start), at), sizeof(start));
	}
	close(fd);
}

size_t count_of(const std::string &text, const std::string &after)
{
	const size_t at = text.find(after);

	CHECK(at != std::string::npos);
	return std::stoul(text.substr(at + after.size()));
}

TEST_F(ShmRecording, HasEveryMessageOfAProgramThatIsKilled)
{
	restart_recording();

	auto *ports = (uint16_t *)shared_alloc(2 * sizeof(uint16_t));
	auto *size = (size_t *)shared_alloc(sizeof(size_t));
	const pid_t child = in_child([&] {
		Connection link;

		link.make_fast();
		for (int i = 0; i < 5000; i++)
			link.exchange();
		link.send(0, 77);
		memcpy(ports, link.ports, sizeof(link.ports));
		*size = link.sent[0].size();
		KERNEL_CALL(SYS_kill, getpid(), SIGKILL);
	});

	EXPECT_EQ(child_wait(child), -SIGKILL);
	ASSERT_EQ(convert(), 0) << contents("log");

	const Stream stream = Pcapng("out").stream(ports[0], ports[1]);

	ASSERT_EQ(stream.bytes.size(), *size);
	pattern_check(stream.bytes.data(), *size, ports[0], 0);
	EXPECT_EQ(output("stat -c %a out records/* | sort -u"), "600\n");
}

TEST_F(ShmRecording, TakesOnlyTheSocketsOfItsRule)
{
	restart_recording("rules = ({ address = \"::1\"; record = true; });");

	Connection wanted(NET_IPV6), other(NET_IPV4);

	wanted.make_fast();
	other.make_fast();
	ASSERT_EQ(convert(), 0);
	wanted.expect_in(Pcapng("out"));
	EXPECT_EQ(other.stream(Pcapng("out"), 0).bytes, "");
}

TEST_F(ShmRecording, GoesOnBesideALiveCapture)
{
	restart_recording();

	Connection link;

	link.make_fast();

	const size_t size = link.sent[0].size();

	start("-s 60 $self");
	link.exchange(1000);
	EXPECT_EQ(link.stream(finish(), 0).bytes.size(), link.sent[0].size() - size);
	link.exchange();
	ASSERT_EQ(convert(), 0);
	link.expect_in(Pcapng("out"));
}

TEST_F(ShmRecording, CountsWhatAFullDiskCostsAndThenGoesOn)
{
	if (unshare(CLONE_NEWNS))
		case_skip("a small file system needs a mount namespace");
	restart_recording();
	MUST(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr));
	MUST(mount("tmpfs", "records", "tmpfs", 0, "size=256k"));

	Connection link;

	link.make_fast();
	for (int i = 0; i < 1000; i++)
		link.exchange(1000);
	link.check_fast();

	const std::string convert = "shunt capture -r /proc/$self/cwd/records -w out 2>log";

	EXPECT_EQ(shell(convert), 1);
	EXPECT_TRUE(has(contents("log"), "since it could not write to capture.directory"));
	EXPECT_GT(Pcapng("out").drops, 3000U);

	MUST(mount(nullptr, "records", nullptr, MS_REMOUNT, "size=16m"));
	usleep(150000);
	link.exchange();
	EXPECT_EQ(shell(convert), 1);

	const Pcapng file("out");
	size_t missing = 0;

	for (int end = 0; end < 2; end++) {
		const Stream stream = link.stream(file, end);

		EXPECT_EQ(stream.bytes.size(), link.sent[end].size());
		EXPECT_EQ(stream.bytes.substr(stream.bytes.size() - 100),
			  link.sent[end].substr(stream.bytes.size() - 100));
		missing += stream.missing;
	}
	/* Each byte was missed at both ends, but for a message that fitted at one. */
	EXPECT_NEAR((double)count_of(contents("log"), " calls with "), 2.0 * (double)missing, 2000);
	MUST(umount2("records", MNT_DETACH));
}

TEST_F(ShmRecording, KeepsToTheLimitOnAFilesSize)
{
	restart_recording();
	process_limit(RLIMIT_FSIZE, 40000);

	Connection link;

	for (int i = 0; i < 300; i++)
		link.exchange(1000);
	ASSERT_EQ(convert(), 0) << contents("log");
	link.expect_in(Pcapng("out"));
}

TEST_F(ShmRecording, OutlivesAFileThatIsCutShortUnderIt)
{
	restart_recording();

	Connection link;

	link.make_fast();
	EXPECT_EQ(shell("for file in records/*; do truncate -s 4096 $file; done"), 0);
	for (int i = 0; i < 100; i++)
		link.exchange(1000);
	link.check_fast();
	EXPECT_EQ(convert(), 1);
	EXPECT_TRUE(has(contents("log"), "it is cut short after"));
	EXPECT_TRUE(has(link.stream(Pcapng("out"), 0).bytes,
			link.sent[0].substr(link.sent[0].size() - 90000)));
}

TEST_F(ShmRecording, SaysAtOnceThatItsFolderIsMissingAndLaterHowMuchThatCost)
{
	restart_recording("record = true; log = { file = \"events\"; };");
	MUST(rmdir("records"));

	Connection link;

	link.exchange(10);
	link.exchange(10);
	EXPECT_EQ(output("grep -c 'traffic goes unrecorded: capture.directory .*/records: No such "
			 "file' events"),
		  "1\n");
	EXPECT_TRUE(has(output("shunt stat --json $self"), "\"unrecorded_calls\":8,"));
	EXPECT_EQ(shell("mkdir records; sleep 0.15"), 0);
	link.exchange(10);
	EXPECT_EQ(convert(), 1);
	EXPECT_TRUE(has(contents("log"), "missed 8 calls with 80 bytes"));
}

TEST_F(ShmRecording, NamesAFileThatIsMissingOrDamaged)
{
	restart_recording();

	Connection link;

	for (int i = 0; i < 300; i++)
		link.exchange(300);
	EXPECT_EQ(shell("set -- $(ls -v records/*); mv $2 kept; second=$2"), 0);
	EXPECT_EQ(convert(), 1);
	EXPECT_TRUE(has(contents("log"), "missed: 1 files before records/"));
	EXPECT_GT(link.stream(Pcapng("out"), 0).missing, 0U);

	EXPECT_EQ(shell("shunt capture -w out -r records kept records 2>log"), 0);
	link.expect_in(Pcapng("out"));

	EXPECT_EQ(shell("{ head -c 1000 kept; yes | head -c 40000; } >$second; echo text "
			">records/a.shunt"),
		  0);
	EXPECT_EQ(convert(), 1);
	EXPECT_TRUE(has(contents("log"), "it is damaged after"));
	EXPECT_TRUE(has(contents("log"), "records/a.shunt: it is no recording of Shunt's"));
}

TEST_F(ShmRecording, CanBeArchivedWhileItGrows)
{
	restart_recording();

	Connection link;
	std::string archived;

	for (int round = 0; round < 4; round++) {
		for (int i = 0; i < 100 << round; i++)
			link.exchange(300);
		unlink("out");
		ASSERT_EQ(convert(round < 3 ? "--delete" : ""), 0) << contents("log");
		archived += link.stream(Pcapng("out"), 0).bytes;
		EXPECT_TRUE(round == 3 || output("ls records | wc -l") == "1\n");
	}
	EXPECT_TRUE(archived == link.sent[0]);
	EXPECT_EQ(convert("--delete"), 2);
	EXPECT_TRUE(has(contents("log"), "out exists"));
}

TEST_F(ShmRecording, LeavesFilesAndPageFaultsToTheControlThread)
{
	if (test_is_sanitized())
		case_skip("a sanitizer's shadow memory has page faults of its own");
	restart_recording("record = true; control = { thread = true; };");

	Connection link;
	rusage before{}, after{};
	const size_t pages = 4000;
	char page[4096] = {};

	link.make_fast();
	for (int i = 0; i < 1000; i++)
		link.exchange(2000);
	getrusage(RUSAGE_THREAD, &before);
	for (size_t i = 0; i < pages / 2; i++) {
		CHECK_EQ(write(link.fds[0], page, sizeof(page)), sizeof(page));
		CHECK_EQ(read(link.fds[1], page, sizeof(page)), sizeof(page));
		if (i % 32 == 0)
			await_other_threads_asleep();
	}
	getrusage(RUSAGE_THREAD, &after);
	EXPECT_LT(after.ru_minflt - before.ru_minflt, (long)pages / 4);
	link.sent[0] += std::string(pages / 2 * sizeof(page), '\0');
	ASSERT_EQ(convert(), 0) << contents("log");
	link.expect_in(Pcapng("out"));
}

TEST_F(ShmRecording, OfTheFirstFormatStillOpens)
{
	ASSERT_EQ(shell("shunt capture -w out -r " SOURCE_FOLDER
			"/tests/capture/format-1.shunt 2>log"),
		  0);

	const Pcapng file("out");

	EXPECT_EQ(file.stream(40000, 7000).bytes, "first order\nsecond order\n");
	EXPECT_EQ(file.stream(40000, 7000).paths, both_paths());
	EXPECT_EQ(file.stream(7000, 40000).bytes, "filled\n");
	EXPECT_EQ(file.datagrams(7001).at(0).payload, "quote");
}

TEST_F(ShmRecording, IsNotDeletedWhileItsFirstFileIsBeingMade)
{
	restart_recording();

	Connection link;
	Thread sender([&] {
		call_stop_at(SYS_pwrite64);
		link.send(0, 10);
	});

	call_await_stopped();
	/* A header may appear at any moment, so the lock must come first. */
	EXPECT_EQ(shell("grep -q \"OFDLCK.*:$(stat -c %i records/*) \" /proc/locks"), 0);
	EXPECT_EQ(convert("--delete"), 0);
	call_resume();
	sender.join();
	ASSERT_EQ(convert(), 0);
	link.expect_in(Pcapng("out"));
}

TEST_F(ShmRecording, NeverComplainsIntoAConnection)
{
	restart_recording();
	MUST(rmdir("records"));

	Connection link;

	EXPECT_EQ(child_wait(in_child([&] {
			  MUST(dup2(link.fds[0], STDERR_FILENO));
			  link.send(0, 10);
		  })),
		  0);
	EXPECT_EQ(net_count(link.fds[1], FIONREAD), 10);
}

TEST_F(ShmRecording, ByARuleForARoleGoesOnInAnotherProgram)
{
	restart_recording("rules = ({ role = \"server\"; record = true; });");

	Connection link;

	EXPECT_EQ(child_wait(peer_start(PEER_SHUNT, "use %d out %u 0 send 500", link.fds[1],
					link.ports[1])),
		  0);
	link.prepare(1, 500);
	ASSERT_EQ(convert(), 0);
	link.expect_in(Pcapng("out"));
}

TEST_F(ShmRecording, ByARuleForClientsTakesFastOpen)
{
	restart_recording("rules = ({ role = \"client\"; record = true; });");

	const int listener = net_listen(NET_IPV4), fd = net_socket(NET_IPV4, SOCK_STREAM);
	const net_address to = net_address_for(NET_IPV4, net_port(listener));

	CHECK_EQ(sendto(fd, "early", 5, MSG_FASTOPEN, &to.any, to.size), 5);
	ASSERT_EQ(convert(), 0);

	const Stream stream = Pcapng("out").stream(net_port(fd), net_port(listener));

	EXPECT_EQ(std::pair(stream.bytes, stream.syns), std::pair(std::string("early"), 1UL));
}

TEST_F(ShmRecording, OfBothEndsIsArchivedWithNoFalseAlarmAndOneNumbering)
{
	restart_recording();

	Connection link;
	std::map<uint32_t, char> bytes;

	link.exchange();
	{
		/* Each has its own files, which end at other places. */
		const Thread reader([&] {
			std::string room(250000, '\0');

			CHECK_EQ(recv(link.fds[1], room.data(), room.size(), MSG_WAITALL),
				 room.size());
		});

		for (int i = 0; i < 2500; i++)
			link.send(0, 100);
	}
	for (const char *flags : { "--delete", "" }) {
		ASSERT_EQ(convert(flags), 0) << contents("log");
		for (const Packet &packet : Pcapng("out").packets)
			for (uint32_t i = 0; packet.from == link.ports[0] && i < packet.length; i++)
				bytes[packet.sequence + i] = packet.payload[i];
	}
	EXPECT_EQ(bytes.size(), link.sent[0].size());
}

TEST_F(ShmRecording, NumbersEachConnectionOnTheSamePortsItsOwnWayInEveryPart)
{
	restart_recording();

	const int listener = net_listen(NET_IPV4);
	const net_address to = net_address_for(NET_IPV4, net_port(listener));
	const net_address from = net_address_for(NET_IPV4, 7001);
	std::set<uint32_t> numbers;

	for (int part = 0; part < 2; part++) {
		EXPECT_EQ(
			child_wait(in_child([&] {
				const int fd = net_socket(NET_IPV4, SOCK_STREAM);
				const linger reset = { 1, 0 };

				MUST(setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset)));
				MUST(bind(fd, &from.any, from.size));
				MUST(connect(fd, &to.any, to.size));
				CHECK_EQ(write(fd, "order", 5), 5);
				close(fd);
			})),
			0);
		unlink("out");
		ASSERT_EQ(convert("--delete"), 0);
		numbers.insert(Pcapng("out").packets.at(0).sequence);
	}
	EXPECT_EQ(numbers.size(), 2U);
}

TEST_F(ShmRecording, ThatFailsIsNoLossOfALiveCapture)
{
	restart_recording("record = true; log = { file = \"events\"; };");
	MUST(rmdir("records"));

	Connection link;

	start();
	link.exchange();
	link.expect_in(finish());
}

TEST_F(ShmRecording, KeepsItsNumberingThroughALongSilenceAfterAFork)
{
	restart_recording();

	Connection link;
	stage *const steps = stage_new();

	link.send(0, 10);

	const pid_t child = in_child([&] {
		stage_await(steps, 1);
		link.send(0, 20);
	});

	link.prepare(0, 20);
	close(link.fds[0]);
	stage_reach(steps, 1);
	EXPECT_EQ(child_wait(child), 0);
	for (const std::string &path : matches("records/*-" + std::to_string(child) + "-*"))
		postpone(path, 3600);
	ASSERT_EQ(convert(), 0) << contents("log");
	link.expect_in(Pcapng("out"));
}

TEST_F(ShmRecording, TakesTheLongerOfTwoCopiesOfAFile)
{
	restart_recording();

	Connection link;

	link.exchange();
	EXPECT_EQ(shell("cp -r records earlier"), 0);
	link.exchange();
	for (const char *folders : { "earlier records", "records earlier" }) {
		ASSERT_EQ(shell(std::string("shunt capture -w out 2>log -r ") + folders), 0);
		link.expect_in(Pcapng("out"));
	}
}

TEST_F(ShmRecording, SaysInEveryFileThatCallsMayGoUnseen)
{
	restart_recording("record = true; log = { file = \"events\"; };");

	Connection link;

	syscall(SYS_io_uring_setup, 1, std::string(256, '\0').data());
	for (int i = 0; i < 200; i++)
		link.exchange();
	EXPECT_EQ(convert("--delete"), 1);
	EXPECT_EQ(convert(), 1);
	EXPECT_TRUE(has(contents("log"), "unseen (io_uring)"));
}

TEST_F(ShmRecording, NeedsLittleMoreStackThanASendDoes)
{
	restart_recording();

	static Connection link;
	static char stack[65536];
	const stack_t alternate = { stack, 0, sizeof(stack) };
	struct sigaction action {
	};
	size_t depths[2];

	action.sa_flags = SA_ONSTACK;
	MUST(sigaltstack(&alternate, nullptr));
	for (int sends = 0; sends < 2; sends++) {
		action.sa_handler =
			sends ? +[](int) { CHECK_EQ(write(link.fds[0], "x", 1), 1); } : +[](int) {};
		MUST(sigaction(SIGUSR1, &action, nullptr));
		raise(SIGUSR1);
		depths[sends] = (size_t)(stack + sizeof(stack) -
					 std::find_if(stack, stack + sizeof(stack),
						      [](char byte) { return byte; }));
	}
	/* Half is snprintf's. Binding a symbol saves as many registers as the signal did. */
	EXPECT_TRUE(getenv("SHUNT_TEST_LIBRARY") ||
		    depths[1] - depths[0] < std::max<size_t>(5000, depths[0] + 1000))
		<< depths[0] << " " << depths[1];
}
} // namespace
