/* A connection is one stream in the file, whatever paths, calls and processes it has had. */
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

#include <deque>

#include "capture/fixture.h"

namespace
{
struct Mode {
	const char *name;
	bool records;
	net_family family;
};

class Streams : public Capture, public testing::WithParamInterface<Mode>
{
protected:
	void SetUp() override
	{
		Capture::SetUp();
		if (GetParam().records)
			restart_recording();
		else
			start();
	}

	int end() const
	{
		return GetParam().records ? convert() : stop();
	}

	Pcapng whole() const
	{
		EXPECT_EQ(end(), 0) << contents("log");
		return Pcapng("out");
	}
};

void send_by_any_call(Connection &link, int end, size_t size, uint64_t *random)
{
	const std::string bytes = link.prepare(end, size);
	const size_t cut = random_below(random, size);
	iovec parts[] = { { (void *)bytes.data(), cut },
			  { nullptr, 0 },
			  { (void *)(bytes.data() + cut), size - cut } };
	std::string spare(size, '\0');
	const int fd = link.fds[end];
	msghdr message{};
	off_t offset = 7;

	message.msg_iov = parts;
	message.msg_iovlen = 3;
	switch (random_below(random, 5)) {
	case 0:
		CHECK_EQ(send(fd, bytes.data(), size, 0), size);
		break;
	case 1:
		CHECK_EQ(writev(fd, parts, 3), size);
		break;
	case 2:
		CHECK_EQ(sendmsg(fd, &message, 0), size);
		break;
	case 3: {
		const int file = MUST(memfd_create("file", MFD_CLOEXEC));

		CHECK_EQ(pwrite(file, bytes.data(), size, offset), size);
		CHECK_EQ(sendfile(fd, file, &offset, size), size);
		close(file);
		break;
	}
	default:
		void *room = memcpy(shunt_reserve(fd, spare.data(), size), bytes.data(), size);

		CHECK_EQ(shunt_commit(fd, room, spare.data(), size, 0), size);
	}
}

void receive_by_any_call(Connection &link, int end, uint64_t *random)
{
	const int fd = link.fds[end];

	while (link.received[end] < link.sent[!end].size()) {
		std::string room(random_size(random, 100000), '\0');
		const size_t cut = random_below(random, room.size());
		const iovec parts[] = { { room.data(), cut },
					{ room.data() + cut, room.size() - cut } };
		const void *data = room.data();
		const size_t call = random_below(random, 4);
		const size_t size = (size_t)MUST(
			call == 0   ? read(fd, room.data(), room.size())
			: call == 1 ? readv(fd, parts, 2)
			: call == 2 ? shunt_receive(fd, &data, room.data(), room.size(), 0)
				    : recv(fd, room.data(), room.size(), MSG_PEEK));

		if (call != 3)
			link.note_received(end, std::string((const char *)data, size));
		if (call == 2)
			shunt_release(fd, data);
	}
}

void exchange_by_any_calls(Connection &link, int rounds, uint64_t *random)
{
	for (int round = 0; round < rounds; round++) {
		send_by_any_call(link, round % 2, random_size(random, 100000), random);
		receive_by_any_call(link, !(round % 2), random);
	}
}

TEST_P(Streams, AreWholeAcrossUpgradesAndSeals)
{
	Connection link(GetParam().family);
	uint64_t random = 1;

	for (int phase = 0; phase < 3; phase++) {
		exchange_by_any_calls(link, 20, &random);
		link.make_fast();
		exchange_by_any_calls(link, 60, &random);
		MUST(shunt_seal(link.fds[phase % 2]));
	}
	MUST(shutdown(link.fds[0], SHUT_WR));
	link.send(1, 10);
	link.receive(0);
	close(link.fds[1]);
	close(link.fds[0]);

	const Pcapng file = whole();

	link.expect_in(file);
	for (int end = 0; end < 2; end++) {
		const Stream stream = link.stream(file, end);

		EXPECT_EQ(stream.paths, both_paths());
		EXPECT_EQ(stream.processes, std::set{ process_name(getpid()) });
		EXPECT_EQ(std::tuple(stream.syns, stream.fins, stream.resets), std::tuple(1, 1, 0));
	}
	EXPECT_EQ(file.packets.at(0).from, link.ports[0]);
	EXPECT_EQ(file.packets.at(0).source.find(':') != std::string::npos,
		  GetParam().family == NET_IPV6);
}

/* With the other end out of sight, so that each end's own calls are all there is to go by. */
TEST_P(Streams, AreWholeFromTheReaderAlone)
{
	Connection link(GetParam().family);
	uint64_t random = 2;
	const pid_t echo = peer_start(PEER_PLAIN, "use %d echo", link.fds[1]);

	close(link.fds[1]);
	for (int round = 0; round < 100; round++) {
		send_by_any_call(link, 0, random_size(&random, 30000), &random);
		link.sent[1] = link.sent[0];
		receive_by_any_call(link, 0, &random);
	}
	MUST(shutdown(link.fds[0], SHUT_WR));
	EXPECT_EQ(read(link.fds[0], &random, 1), 0);
	EXPECT_EQ(child_wait(echo), 0);

	const Pcapng file = whole();

	link.expect_in(file);
	EXPECT_EQ(link.stream(file, 1).fins, 1U);
	for (const Packet &packet : file.packets)
		EXPECT_EQ(packet.is_inbound, packet.from == link.ports[1]);
}

TEST_P(Streams, OfManyThreadsStayApart)
{
	std::deque<Connection> links;

	for (int i = 0; i < 10; i++)
		links.emplace_back(GetParam().family);
	{
		std::deque<Thread> threads;

		for (Connection &link : links)
			threads.emplace_back([&link] {
				for (size_t round = 0; round < test_scaled(2000); round++)
					link.exchange(1 + round % 300);
			});
	}

	const Pcapng file = whole();

	for (const Connection &link : links)
		link.expect_in(file);
}

TEST_P(Streams, GoOnThroughForkAndExec)
{
	Connection link(GetParam().family);
	std::set<std::string> processes = { process_name(getpid()) };

	link.make_fast();
	for (int round = 0; round < 3; round++) {
		const size_t position = link.sent[0].size();
		const std::string bytes = link.prepare(0, 500);
		const pid_t child =
			round == 1 ? peer_start(PEER_SHUNT, "use %d out %u %zu send 500",
						link.fds[0], link.ports[0], position)
				   : in_child([&] {
					     CHECK_EQ(write(link.fds[0], bytes.data(), 500), 500);
				     });

		EXPECT_EQ(child_wait(child), 0);
		processes.insert(
			process_name(child, round == 1 ? "peer" : program_invocation_short_name));
		link.receive(1);
		link.make_fast();
	}

	const Pcapng file = whole();

	link.expect_in(file);
	EXPECT_EQ(link.stream(file, 0).processes, processes);
}

TEST_P(Streams, IncludeWhatARelayCarries)
{
	for (const peer_kind kind : { PEER_PLAIN, PEER_SHUNT }) {
		Connection link(GetParam().family);

		link.make_fast();

		const size_t in = link.sent[0].size(), out = link.sent[1].size();

		link.send(0, 3000);
		net_await(link.fds[1], POLLIN);
		MUST(fcntl(link.fds[0], F_SETFD, FD_CLOEXEC));

		const pid_t child =
			peer_start(kind, "use %d in %u %zu out %u %zu receive 3000 send 2000",
				   link.fds[1], link.ports[0], in, link.ports[1], out);

		close(link.fds[1]);
		link.prepare(1, 2000);
		link.receive(0);
		EXPECT_EQ(child_wait(child), 0);
		close(link.fds[0]);
		link.expect_in(whole());
		if (!GetParam().records)
			start();
	}
}

TEST_P(Streams, ShowAResetForUnreadBytes)
{
	Connection link(GetParam().family);

	link.make_fast();
	link.send(0, 10);
	net_await(link.fds[1], POLLIN);
	close(link.fds[1]);

	const Pcapng file = whole();

	link.expect_in(file);
	EXPECT_EQ(std::pair(link.stream(file, 1).resets, link.stream(file, 1).fins),
		  std::pair(1UL, 0UL));
}

TEST_P(Streams, MarkSplicedBytesAsMissed)
{
	Connection link(GetParam().family);
	int ends[2];

	link.make_fast();
	MUST(pipe(ends));
	CHECK_EQ(write(ends[1], link.prepare(0, 700).data(), 700), 700);
	CHECK_EQ(splice(ends[0], nullptr, link.fds[0], nullptr, 700, 0), 700);
	link.receive(1);
	link.exchange();
	EXPECT_EQ(end(), 1);
	EXPECT_TRUE(has(contents("log"), "missed 700 bytes that it spliced"));

	const Stream stream = link.stream(Pcapng("out"), 0);

	EXPECT_EQ(stream.missing, 700U);
	EXPECT_TRUE(stream.bytes ==
		    link.sent[0].replace(link.sent[0].size() - 800, 700, 700, '\0'));
}

TEST_P(Streams, CountWhatNoTapSaw)
{
	Connection link(GetParam().family);

	link.exchange();
	EXPECT_EQ(child_wait(peer_start(PEER_PLAIN, "use %d out %u 100 send 4321", link.fds[0],
					link.ports[0])),
		  0);
	link.prepare(0, 4321);
	link.receive(1);
	close(link.fds[0]);
	EXPECT_EQ(end(), 1);
	EXPECT_TRUE(
		has(contents("log"), ":" + std::to_string(link.ports[1]) + ": missed 4321 bytes"));
	EXPECT_TRUE(has(Pcapng("out").marks, "missed 4321 bytes"));
}

TEST_P(Streams, AreNotCalledWholeOnceCallsMayGoUnseen)
{
	Connection link(GetParam().family);
	unsigned long context = 0;

	link.exchange();
	MUST(syscall(SYS_io_setup, 1, &context));
	syscall(SYS_io_uring_setup, 1, std::string(256, '\0').data());
	EXPECT_EQ(end(), 1);
	EXPECT_TRUE(has(contents("log"), "unseen ("));
}

INSTANTIATE_TEST_SUITE_P(Capture, Streams,
			 testing::Values(Mode{ "Live", false, NET_IPV4 },
					 Mode{ "LiveMapped", false, NET_MAPPED },
					 Mode{ "RecordedIpv6", true, NET_IPV6 }),
			 ByName());

TEST_F(Capture, AttachesWithoutMovingASocketOrMissingItsNextMessage)
{
	Connection link;

	link.make_fast();
	for (int round = 0; round < 2; round++) {
		const size_t first = link.sent[0].size(), second = link.sent[1].size();
		timespec before{}, after{};

		start();
		clock_gettime(CLOCK_REALTIME, &before);
		link.check_fast();
		clock_gettime(CLOCK_REALTIME, &after);

		const Pcapng file = finish();

		link.expect_in(file, first, second);
		ASSERT_EQ(file.packets.size(), 2U);
		EXPECT_EQ(file.packets[0].path, fast_path());
		EXPECT_GE(file.packets[0].time, before.tv_sec * 1000000000ULL + before.tv_nsec);
		EXPECT_LT(file.packets[0].time, file.packets[1].time);
		EXPECT_LE(file.packets[1].time, after.tv_sec * 1000000000ULL + after.tv_nsec);
		link.check_fast();
	}
}

TEST_F(Capture, GetsAReadThatWasWaitingAlready)
{
	Connection link;
	char byte = 0;
	Thread reader([&] { CHECK_EQ(read(link.fds[1], &byte, 1), 1); });

	reader.await_blocked();
	start();
	CHECK_EQ(KERNEL_CALL(SYS_write, link.fds[0], "x", 1), 1);
	reader.join();
	EXPECT_EQ(link.stream(finish(), 0).bytes, "x");
}

TEST_F(Capture, ShowsAConnectionOnceWhenTwoProcessesAreCaptured)
{
	const int listener = net_listen(NET_IPV4);
	const uint16_t port = net_port(listener);
	std::string sent;
	char echo[50];

	start();

	const pid_t server = peer_start(PEER_SHUNT, "accept %d echo", listener);
	const int fd = net_connect(NET_IPV4, port);

	for (int fast_rounds = 0; fast_rounds < 100; fast_rounds += status_is_fast(fd)) {
		pattern_fill(echo, sizeof(echo), 1, sent.size());
		sent.append(echo, sizeof(echo));
		CHECK_EQ(write(fd, echo, sizeof(echo)), sizeof(echo));
		CHECK_EQ(recv(fd, echo, sizeof(echo), MSG_WAITALL), sizeof(echo));
	}
	MUST(shutdown(fd, SHUT_WR));
	EXPECT_EQ(child_wait(server), 0);

	const Pcapng file = finish();

	EXPECT_TRUE(file.stream(net_port(fd), port).bytes == sent);
	EXPECT_TRUE(file.stream(port, net_port(fd)).bytes == sent);
	EXPECT_TRUE(file.stream(port, net_port(fd)).processes.count(process_name(server, "peer")));
}

TEST_F(Capture, FollowsTheShellsOfSystemAndPopen)
{
	Connection link;
	peer_command command;

	start();
	for (const bool by_popen : { false, true }) {
		peer_command_init(&command, PEER_SHUNT, "use %d out %u %zu send 300", link.fds[0],
				  link.ports[0], link.sent[0].size());
		link.prepare(0, 300);
		EXPECT_EQ(by_popen ? pclose(popen(command.line, "r")) : system(command.line), 0);
	}
	link.expect_in(finish());
}

TEST_F(Capture, TellsConnectionsOnTheSamePortsApart)
{
	const int listener = net_listen(NET_IPV4);
	const net_address address = net_address_for(NET_IPV4, net_port(listener));
	const linger abort = { 1, 0 };
	uint16_t port = 0;
	std::vector<std::string> seen;
	char byte;

	start();
	for (const char *text : { "a", "b", "c" }) {
		const int near = net_socket(NET_IPV4, SOCK_STREAM);

		port = net_bind(near, NET_IPV4, port);
		MUST(connect(near, &address.any, address.size));

		const int far = net_accept(listener);

		CHECK_EQ(write(near, text, 1), 1);
		CHECK_EQ(read(far, &byte, 1), 1);
		MUST(setsockopt(near, SOL_SOCKET, SO_LINGER, &abort, sizeof(abort)));
		close(near);
		CHECK_EQ(outcome(read(far, &byte, 1)), -ECONNRESET);
		close(far);
	}
	for (const Packet &packet : finish().packets)
		if (packet.length || packet.flags == TH_SYN)
			seen.push_back(packet.length ? packet.payload : "SYN");
	EXPECT_EQ(seen, (std::vector<std::string>{ "SYN", "a", "SYN", "b", "SYN", "c" }));
}

TEST_F(Capture, HasWhatEitherEndMovesAroundABacklog)
{
	for (const bool is_fast : { false, true }) {
		Connection unread, behind;
		char part[4];

		if (is_fast) {
			unread.make_fast();
			behind.make_fast();
		}

		const size_t starts[] = { unread.sent[0].size(), behind.sent[0].size() };

		unread.send(0, 4);
		behind.send(0, 800);
		start();
		CHECK_EQ(read(unread.fds[1], part, 4), 4);
		for (int i = 0; i < 100; i++)
			unread.send(0, 10);
		behind.send(0, 4);
		behind.receive(1);

		const Pcapng file = finish();

		unread.expect_in(file, starts[0], unread.sent[1].size());
		behind.expect_in(file, starts[1], behind.sent[1].size());
	}
}

TEST_F(Capture, MissesNoByteWhereAServersHelperCannotTellItsRole)
{
	Connection link;

	link.make_fast();
	start();
	link.send(1, 500);
	EXPECT_EQ(child_wait(peer_start(PEER_SHUNT, "use %d out 1 0 send 500", link.fds[1])), 0);
	link.send(1, 500);
	close(link.fds[1]);
	EXPECT_EQ(stop(), 0) << contents("log");
}

TEST_F(Capture, SaysSoWhereTwoEndsCannotBeLinedUp)
{
	Connection link;
	char part[4];

	CHECK_EQ(KERNEL_CALL(SYS_write, link.fds[0], "1234", 4), 4);
	start();
	CHECK_EQ(read(link.fds[1], part, 4), 4);
	link.send(0, 1000);
	EXPECT_EQ(stop(), 1);
	EXPECT_TRUE(has(contents("log"), "missed 996 bytes"));
}
} // namespace
