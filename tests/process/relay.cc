/* A relay lends a socket's unread bytes to a program that cannot see its ring. */
#include <sys/prctl.h>

#include <cinttypes>
#include <fstream>
#include <utility>

#include "process/holders.h"

namespace
{
/* The server's end has bytes in its ring, and a helper has a stand-in for it. */
class Lent : public Holders
{
protected:
	void SetUp() override
	{
		MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
		Holders::SetUp();
		MUST(fcntl(channel[1], F_SETFD, 0));
		end_deliver(&client, &server, 1000);
	}

	/* It comes to this process as an orphan. There is none in the reference run. */
	static pid_t find_relay(pid_t other_than = 0)
	{
		std::ifstream children("/proc/self/task/" + std::to_string(getpid()) + "/children");
		std::string name;

		for (pid_t child; children >> child;)
			if (std::ifstream("/proc/" + std::to_string(child) + "/comm") >> name &&
			    name == "shunt-relay" && child != other_than)
				return child;
		if (test_has_shunt())
			case_skip("this kernel does not list a task's children");
		return 0;
	}

	pid_t start_helper(const std::string &actions)
	{
		return peer_start(PEER_PLAIN,
				  "use %d in %" PRIu64 " %" PRIu64 " out %" PRIu64 " %" PRIu64
				  " %s",
				  server.fd, server.in->seed, server.in->read, server.out->seed,
				  server.out->written, actions.c_str());
	}

	/* So that every buffer on the way is full. */
	void receive_slowly(size_t left)
	{
		for (; left; usleep(200)) {
			const long got =
				outcome(end_try_receive(&client, std::min(left, 64 * KiB), 0));

			ASSERT_GT(got, 0);
			left -= static_cast<size_t>(got);
		}
	}

	std::string awaiting() const
	{
		return "await " + std::to_string(channel[1]);
	}

	/* The first helper stays idle until `between` is over, and then both write in turn. */
	void write_in_turn(const std::function<void()> &between)
	{
		const pid_t first = start_helper(awaiting() + " send 100"), relay = find_relay();
		int gate[2];

		between();
		MUST(pipe(gate));
		end_sent(&server, 100);

		const pid_t second = start_helper("await " + std::to_string(gate[0]) + " send 100");

		end_sent(&server, 100);
		usleep(SHORT_MS * 1000);
		if (relay)
			child_stop(relay);
		MUST(write(channel[0], "g", 1));
		EXPECT_EQ(child_wait(first), 0);
		MUST(write(gate[1], "g", 1));
		EXPECT_EQ(child_wait(second), 0);
		usleep(SHORT_MS * 1000);
		if (relay)
			MUST(kill(relay, SIGCONT));
		end_receive(&client, 200);
	}

	/* Leaves the server's end to a child, and kills that. */
	void kill_holder()
	{
		const pid_t holder = in_child([] { pause(); });

		end_close(&server);
		end_child(holder);
	}

	void kill_holder_after_loan()
	{
		const pid_t helper = start_helper(awaiting()), relay = find_relay();

		end_child(helper);
		if (relay) {
			EXPECT_EQ(child_wait(relay), 0);
		}
		kill_holder();
	}

	/* Trades the server's end for what a program without Shunt would get. */
	int pass_to_plain_program()
	{
		net_send_descriptor(channel[0], server.fd);
		end_close(&server);
		return static_cast<int>(pass_unseen(SYS_recvmsg, channel[1], -1));
	}

	/* Passes the server's end to this process, and uses it until it is the real socket again.
	 */
	void reclaim()
	{
		const uint16_t port = net_port(server.fd);
		const auto kernels_port = [&] {
			sockaddr_in address = {};
			socklen_t size = sizeof(address);

			MUST(KERNEL_CALL(SYS_getsockname, server.fd, &address, &size));
			return ntohs(address.sin_port);
		};

		net_send_descriptor(channel[0], server.fd);
		end_close(&server);
		server.fd = net_receive_descriptor(channel[1]);
		AWAIT((end_send(&server, 1), end_receive(&client, 1), kernels_port() == port));
	}

	void expect_reset()
	{
		EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), -ECONNRESET);
	}
};

TEST_F(Lent, BytesWaitForAChildThatIsStoppedAtBirth)
{
	const pid_t helper = start_helper(awaiting());
	const pid_t child = fork_stopped([&] {
		net_await(channel[1], POLLIN);
		net_set_timeout(server.fd, SO_RCVTIMEO, 5000000);
		EXPECT_EQ(outcome(end_try_receive(&server, 1000, MSG_WAITALL)), 1000);
	});

	end_close(&server);
	usleep(LONG_MS * 1000);
	MUST(kill(child, SIGCONT));
	MUST(write(channel[0], "gg", 2));
	EXPECT_EQ(child_wait(child), 0);
	EXPECT_EQ(child_wait(helper), 0);
}

TEST_F(Lent, WritesKeepTheirOrderWhileTheRelayIsStopped)
{
	const pid_t helper = start_helper(awaiting() + " send 100"), relay = find_relay();

	if (relay)
		child_stop(relay);
	MUST(write(channel[0], "g", 1));
	EXPECT_EQ(child_wait(helper), 0);
	end_sent(&server, 100);

	const Thread writer([&] { end_send(&server, 100); });

	usleep(LONG_MS * 1000);
	if (relay)
		MUST(kill(relay, SIGCONT));
	end_receive(&client, 200);
	end_receive(&server, 1000);
}

TEST_F(Lent, ShutdownComesAfterAllThatTheHelperWrote)
{
	const size_t size = test_scaled(16 * MiB);
	const Thread reader([&] { receive_slowly(size); });

	EXPECT_EQ(child_wait(start_helper("send " + std::to_string(size))), 0);
	MUST(shutdown(server.fd, SHUT_WR));
}

TEST_F(Lent, UrgentSendThatMayNotWaitIsRefusedBehindABorrowersBytes)
{
	static char bytes[64 * KiB];

	net_send_descriptor(channel[0], server.fd);

	const long fd = pass_unseen(SYS_recvmsg, channel[1], -1);

	for (int round = 0; round < 5; round++, usleep(SHORT_MS * 200))
		while (KERNEL_CALL(SYS_sendto, fd, bytes, sizeof(bytes), MSG_DONTWAIT) > 0)
			continue;
	/* The kernel may still find room in its last segment. */
	AWAIT(outcome(send(server.fd, bytes, sizeof(bytes), MSG_DONTWAIT | MSG_OOB)) == -EAGAIN);
}

TEST_F(Lent, ShutdownThatEndsTheConnectionSucceedsOnce)
{
	net_send_descriptor(channel[0], server.fd);
	MUST(pass_unseen(SYS_recvmsg, channel[1], -1));
	MUST(shutdown(client.fd, SHUT_WR));
	net_await(server.fd, POLLRDHUP);
	MUST(shutdown(server.fd, SHUT_WR));
	EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), 0);
	AWAIT(outcome(shutdown(server.fd, SHUT_WR)) == -ENOTCONN);
	end_receive_to_eof(&server);
}

TEST_F(Lent, ShutdownWaitsForNoPeerAndStopsAWritingBorrower)
{
	static char bytes[64 * KiB];
	size_t sent = 0, received = 0;
	long moved;

	net_send_descriptor(channel[0], server.fd);

	const long fd = pass_unseen(SYS_recvmsg, channel[1], -1);
	const auto send_more = [&] {
		return KERNEL_CALL(SYS_sendto, fd, bytes, sizeof(bytes),
				   MSG_DONTWAIT | MSG_NOSIGNAL);
	};

	for (int round = 0; round < 5; round++, usleep(SHORT_MS * 200))
		while ((moved = send_more()) > 0)
			sent += static_cast<size_t>(moved);
	MUST(shutdown(server.fd, SHUT_WR));
	AWAIT((moved = send_more(), sent += moved > 0 ? size_t(moved) : 0, moved == -EPIPE));
	while ((moved = MUST(read(client.fd, bytes, sizeof(bytes)))))
		received += static_cast<size_t>(moved);
	EXPECT_EQ(received, sent);
}

TEST_F(Lent, HelpersThatWriteInTurnDoSoInOrder)
{
	const size_t size = test_scaled(16 * MiB);
	const Thread reader([&] { receive_slowly(size + 200); });

	EXPECT_EQ(child_wait(start_helper("send " + std::to_string(size))), 0);
	end_sent(&server, size);
	EXPECT_EQ(child_wait(start_helper("receive 1000 send 100")), 0);
	end_sent(&server, 100);
	EXPECT_EQ(child_wait(start_helper("send 100")), 0);
	end_close(&server);
}

TEST_F(Lent, HelpersThatOverlapWriteInOrder)
{
	write_in_turn([] {});
}

TEST_F(Lent, HelperThatComesOnceTheRingIsEmptyOvertakesNobody)
{
	write_in_turn([&] { end_receive(&server, 1000); });
}

TEST_F(Lent, HelperThatComesOnceTheRingIsEmptyReadsNothingTwice)
{
	int gate[2];

	MUST(pipe(gate));
	server.in->read += 1100;

	const pid_t first = start_helper(awaiting() + " receive 100");

	server.in->read -= 1100;
	end_receive(&server, 1000);

	const pid_t second = start_helper("await " + std::to_string(gate[0]) + " receive 100");

	end_send(&client, 200);
	/* Until the first has been shown them. */
	usleep(6 * SHORT_MS * 1000);
	MUST(write(gate[1], "g", 1));
	EXPECT_EQ(child_wait(second), 0);
	MUST(write(channel[0], "g", 1));
	EXPECT_EQ(child_wait(first), 0);
}

TEST_F(Lent, BorrowerUnderShuntLeavesTheStandInToALaterOne)
{
	int gate[2];

	MUST(pipe(gate));
	net_send_descriptor(channel[0], server.fd);

	end copy = { net_receive_descriptor(channel[1]), server.in, server.out };
	const auto exchange_for_a_while = [&] {
		for (int round = 0; round < 20; round++, usleep(SHORT_MS * 250))
			ends_exchange(&client, &copy);
	};

	MUST(fcntl(copy.fd, F_SETFD, FD_CLOEXEC));
	end_receive(&copy, 1000);
	exchange_for_a_while();

	const pid_t helper = peer_start(PEER_PLAIN, "use %d await %d echo", server.fd, gate[0]);
	char byte = 0;

	end_close(&server);
	exchange_for_a_while();
	MUST(write(gate[1], "g", 1));
	MUST(write(client.fd, "e", 1));
	ASSERT_EQ(read(client.fd, &byte, 1), 1);
	EXPECT_EQ(byte, 'e');
	end_child(helper);
	ends_make_fast(&client, &copy);
}

TEST_F(Lent, HelperThatShutsDownCausesNoReset)
{
	net_send_descriptor(channel[0], server.fd);
	MUST(KERNEL_CALL(SYS_shutdown, pass_unseen(SYS_recvmsg, channel[1], -1), SHUT_WR));
	EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), 0);
	end_receive(&server, 1000);
}

TEST_F(Lent, SoleBorrowerThatShutsDownCausesNoReset)
{
	const int fd = pass_to_plain_program();
	char bytes[1000];

	usleep(SHORT_MS * 1000);
	MUST(KERNEL_CALL(SYS_shutdown, fd, SHUT_WR));
	EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), 0);
	EXPECT_EQ(KERNEL_CALL(SYS_recvfrom, fd, bytes, sizeof(bytes), MSG_WAITALL), 1000);
}

TEST_F(Lent, BorrowerThatGoesLastWithBytesUnreadResets)
{
	const pid_t helper = start_helper(awaiting()), relay = find_relay();

	if (relay)
		child_stop(relay);
	end_close(&server);
	end_child(helper);
	if (relay)
		MUST(kill(relay, SIGCONT));
	expect_reset();
}

TEST_F(Lent, BorrowersLastBytesComeBeforeItsReset)
{
	const pid_t helper = start_helper(awaiting() + " send 100"), relay = find_relay();

	end_close(&server);
	usleep(SHORT_MS * 1000);
	if (relay)
		child_stop(relay);
	MUST(write(channel[0], "g", 1));
	EXPECT_EQ(child_wait(helper), 0);
	if (relay)
		MUST(kill(relay, SIGCONT));
	end_sent(&server, 100);
	end_receive(&client, 100);
	expect_reset();
}

TEST_F(Lent, BorrowerThatIsKilledResetsAPeerThatDoesNotRead)
{
	const pid_t helper = start_helper("send " + std::to_string(1024 * MiB));

	end_close(&server);
	usleep(5 * SHORT_MS * 1000);
	end_child(helper);
	EXPECT_TRUE(net_await(client.fd, 0) & POLLERR);
}

TEST_F(Lent, BorrowerThatIsKilledWithReclaimedBytesUnreadResets)
{
	reclaim();
	end_receive(&server, 999);
	kill_holder();
	expect_reset();
}

TEST_F(Lent, BorrowerThatHasReadTheReclaimedBytesEndsCleanly)
{
	reclaim();
	EXPECT_EQ(child_wait(in_child([&] {
			  end_receive(&server, 1000);
			  raise(SIGKILL);
		  })),
		  -SIGKILL);
	KERNEL_CALL(SYS_close, server.fd);
	EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), 0);
}

TEST_F(Lent, ReclaimedBytesLeaveTheLingerToTheProgram)
{
	linger value = { 1, 1 };
	socklen_t size = sizeof(value);

	reclaim();
	MUST(getsockopt(server.fd, SOL_SOCKET, SO_LINGER, &value, &size));
	EXPECT_FALSE(value.l_onoff);
	value = { 1, 0 };
	MUST(setsockopt(server.fd, SOL_SOCKET, SO_LINGER, &value, size));
	end_receive(&server, 1000);
	end_close(&server);
	expect_reset();
}

TEST_F(Lent, ProgramThatReadsTheReclaimedBytesEndsCleanly)
{
	char bytes[1000];

	reclaim();

	const int fd = pass_to_plain_program();

	usleep(SHORT_MS * 1000);
	EXPECT_EQ(KERNEL_CALL(SYS_recvfrom, fd, bytes, sizeof(bytes), MSG_WAITALL), 1000);
	KERNEL_CALL(SYS_close, fd);
	EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), 0);
}

using ShmLent = Lent;

/* The peer does not read, so each helper's bytes stay in a relay of its own. */
class ShmRelayQueue : public Lent
{
protected:
	void SetUp() override
	{
		Lent::SetUp();
		/* Without a stand-in's buffers, the helpers would wait for room. */
		if (test_has_shunt())
			end_fill(&server);
		write_by_helper(256 * KiB);
	}

	void write_by_helper(size_t size)
	{
		EXPECT_EQ(child_wait(start_helper("send " + std::to_string(size))), 0);
		end_sent(&server, size);
	}

	void receive_all()
	{
		end_receive(&client, server.out->written - client.in->read);
	}
};

TEST_F(ShmRelayQueue, KeepsTheOrderOfManyHelpers)
{
	for (int helper = 0; helper < 40; helper++)
		write_by_helper(100);
	receive_all();
}

TEST_F(ShmRelayQueue, RelayDoesNotWaitForOneThatCameAfterIt)
{
	const pid_t first = find_relay();
	const size_t in_first = server.out->written - client.in->read;

	write_by_helper(100);

	const pid_t second = find_relay(first);

	/* Until it has seen its borrower go. */
	usleep(LONG_MS * 1000);
	if (second)
		child_stop(second);
	end_receive(&client, in_first);
	EXPECT_TRUE(!first || child_wait(first) == 0);
	write_by_helper(100);
	MUST(shutdown(server.fd, SHUT_WR));
	if (second)
		MUST(kill(second, SIGCONT));
	end_receive_to_eof(&client);
}

TEST_F(ShmLent, HolderThatIsKilledAfterTheLoanResets)
{
	kill_holder_after_loan();
	expect_reset();
}

TEST_F(ShmLent, HolderThatIsKilledResetsAReaderThatComesLate)
{
	kill_holder_after_loan();
	/* Each look does the upkeep, which ends the link and finds no peer for a new one. */
	for (int i = 0; i < 20; i++, usleep(5000))
		net_await(client.fd, POLLIN);
	expect_reset();
}

TEST_F(Lent, RelayThatIsStoppedHoldsUpNeitherForkNorClose)
{
	const pid_t helper = start_helper(awaiting()), relay = find_relay();

	if (relay)
		child_stop(relay);
	EXPECT_EQ(child_wait(in_child([] {})), 0);
	end_close(&server);
	if (relay)
		MUST(kill(relay, SIGCONT));
	end_child(helper);
	net_await(client.fd, POLLIN);
}

TEST_F(Lent, RelayThatIsKilledRepeatsNothing)
{
	const pid_t helper = start_helper("receive 400 send 1 " + awaiting());
	const pid_t relay = find_relay();

	end_receive(&client, 1);
	end_sent(&server, 1);
	server.in->read += 400;
	/* It looks at the loan before it sleeps. */
	if (relay) {
		usleep(SHORT_MS * 1000);
		AWAIT(task_is_asleep(relay));
		end_child(relay);
	}
	end_receive(&server, 600);
	end_child(helper);
}

TEST_F(Lent, RelayThatIsKilledEndsNeitherStreamCleanly)
{
	if (!test_has_shunt())
		return;
	server.fd = pass_to_plain_program();

	const pid_t relay = find_relay();
	char bytes[2000];

	EXPECT_EQ(KERNEL_CALL(SYS_recvfrom, server.fd, bytes, 1000, MSG_WAITALL), 1000);
	usleep(SHORT_MS * 1000);
	AWAIT(task_is_asleep(relay));
	end_child(relay);
	EXPECT_EQ(KERNEL_CALL(SYS_read, server.fd, bytes, 1), -ECONNRESET);
	EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), -ECONNRESET);
}

/* As when a service manager signals a whole group, whose members finish their work. */
TEST_F(Lent, RelayOutlastsSigtermForAsLongAsItsBorrower)
{
	const int fd = pass_to_plain_program();
	const pid_t relay = find_relay();
	char bytes[1000];

	if (relay)
		MUST(kill(relay, SIGTERM));
	usleep(SHORT_MS * 1000);
	EXPECT_EQ(KERNEL_CALL(SYS_recvfrom, fd, bytes, sizeof(bytes), MSG_WAITALL), 1000);
	EXPECT_EQ(KERNEL_CALL(SYS_sendto, fd, "a", 1, MSG_NOSIGNAL), 1);
	MUST(KERNEL_CALL(SYS_shutdown, fd, SHUT_WR));
	EXPECT_EQ(recv(client.fd, bytes, 2, MSG_WAITALL), 1);
	usleep(SHORT_MS * 1000);
	end_send(&client, 1);
	EXPECT_EQ(KERNEL_CALL(SYS_read, fd, bytes, 1), 1);
	KERNEL_CALL(SYS_close, fd);
	if (relay) {
		EXPECT_EQ(child_wait(relay), 0);
	}
	EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), 0);
}

TEST_F(Lent, StandInTellsTheRealAddresses)
{
	sockaddr_storage real[2] = {}, told[2] = {};
	const auto ask = [&](sockaddr_storage *answers) {
		socklen_t size = sizeof(*answers);

		MUST(getsockname(server.fd, reinterpret_cast<sockaddr *>(&answers[0]), &size));
		MUST(getpeername(server.fd, reinterpret_cast<sockaddr *>(&answers[1]), &size));
	};

	ask(real);
	net_send_descriptor(channel[0], server.fd);
	server.fd = net_receive_descriptor(channel[1]);
	ask(told);
	EXPECT_EQ(memcmp(real, told, sizeof(real)), 0);
	end_receive(&server, 1000);
}

TEST_F(Lent, UrgentBytesPassThroughTheRelay)
{
	char bytes[1000];
	const int fd = pass_to_plain_program();
	pollfd urgent = { fd, POLLPRI, 0 };

	EXPECT_EQ(KERNEL_CALL(SYS_recvfrom, fd, bytes, sizeof(bytes), MSG_WAITALL), 1000);
	ASSERT_EQ(KERNEL_CALL(SYS_sendto, fd, "ab!", 3, MSG_OOB), 3);
	ASSERT_EQ(net_await(client.fd, POLLPRI), POLLPRI);
	EXPECT_EQ(recv(client.fd, bytes, 1, MSG_OOB), 1);
	EXPECT_EQ(recv(client.fd, bytes + 1, 2, MSG_WAITALL), 2);
	EXPECT_EQ(std::string(bytes, 3), "!ab");
	ASSERT_EQ(send(client.fd, "cd?", 3, MSG_OOB), 3);
	ASSERT_EQ(KERNEL_CALL(SYS_ppoll, &urgent, 1, nullptr, nullptr, 8), 1);
	EXPECT_EQ(KERNEL_CALL(SYS_recvfrom, fd, bytes, 1, MSG_OOB), 1);
	EXPECT_EQ(KERNEL_CALL(SYS_recvfrom, fd, bytes + 1, 2, MSG_WAITALL), 2);
	EXPECT_EQ(std::string(bytes, 3), "?cd");
}
} // namespace
