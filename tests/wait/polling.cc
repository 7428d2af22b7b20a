/* Waits on sockets that stay on the kernel, which a spin in a rule or the latency profile polls. */
#include <arpa/inet.h>

#include <atomic>
#include <utility>

#include "wait/waiters.h"

namespace
{
/* A wait makes more before it first judges whether it has a core to itself. */
constexpr uint64_t POLLING_CALLS = 12;

struct Kind {
	const char *name;
	int type;
	bool is_group;
};

const Kind kinds[] = { { "Tcp", SOCK_STREAM, false },
		       { "Udp", SOCK_DGRAM, false },
		       { "Multicast", SOCK_DGRAM, true } };

std::atomic<int> handled;

void handle_signal(int flags)
{
	struct sigaction action = {};

	action.sa_handler = [](int) { handled++; };
	action.sa_flags = flags;
	MUST(sigaction(SIGUSR1, &action, nullptr));
}

/* The sender is made and used unseen, so it is a plain peer. */
class PlainSender : public testing::TestWithParam<Kind>
{
protected:
	void open_sockets()
	{
		const Kind &kind = GetParam();

		net_enter_namespace();
		net_add_interface();
		reader = net_socket(NET_IPV4, kind.type);

		sockaddr_in address = { AF_INET, 0, {}, {} };
		socklen_t size = sizeof(address);

		address.sin_addr.s_addr = inet_addr(kind.is_group ? "239.255.0.7" : "127.0.0.1");
		MUST(bind(reader, reinterpret_cast<sockaddr *>(&address), size));
		MUST(getsockname(reader, reinterpret_cast<sockaddr *>(&address), &size));
		if (kind.is_group) {
			const ip_mreq membership = { address.sin_addr, {} };

			MUST(setsockopt(reader, SOL_IP, IP_ADD_MEMBERSHIP, &membership,
					sizeof(membership)));
		}
		if (kind.type == SOCK_STREAM)
			MUST(listen(reader, 1));
		sender = MUST(KERNEL_CALL(SYS_socket, AF_INET, kind.type));
		MUST(KERNEL_CALL(SYS_connect, sender, &address, size));
		if (kind.type == SOCK_STREAM)
			reader = net_accept(reader);
	}

	/* Does `act` once the wait is under way, and proves that it `polls` or else sleeps. */
	static long during(const std::function<long()> &wait,
			   const std::function<void(Thread &)> &act, bool polls = test_has_shunt())
	{
		std::atomic<bool> is_counting = false;
		long result = 0;

		/* Each count has a process of its own. */
		Thread waiter([&] {
			call_count_start();
			is_counting = true;
			result = wait();
		});

		AWAIT(is_counting);
		if (polls) {
			AWAIT(waiter_call_count() >= 3 * POLLING_CALLS || waiter.finished());
		} else {
			usleep(50000);
			EXPECT_LT(call_count(), POLLING_CALLS);
		}
		EXPECT_FALSE(waiter.finished());
		act(waiter);
		waiter.join();
		return result;
	}

	void send_byte() const
	{
		ASSERT_EQ(KERNEL_CALL(SYS_write, sender, "x", 1), 1);
	}

	long read_byte() const
	{
		char byte;

		return outcome(recv(reader, &byte, 1, 0));
	}

	void expect_read_to(bool poll)
	{
		open_sockets();
		EXPECT_EQ(during([&] { return read_byte(); }, [&](Thread &) { send_byte(); }, poll),
			  1);
	}

	int reader = -1, sender = -1;
};

class Polling : public PlainSender
{
protected:
	void SetUp() override
	{
		case_restart_with("SHUNT_PROFILE=latency", nullptr);
	}

	/* Runs the check in a child for each call that waits for descriptors. */
	void with_each_waiter(const std::function<void(const Waiter &, pollfd &)> &check)
	{
		for (const Waiter &waiter : waiters()) {
			SCOPED_TRACE(waiter.name);
			EXPECT_EQ(child_wait(in_child([&] {
					  open_sockets();

					  pollfd entry = { reader, POLLIN, 0 };

					  check(waiter, entry);
				  })),
				  0);
		}
	}
};

void interrupt(Thread &thread)
{
	pthread_kill(thread.handle, SIGUSR1);
}

TEST_P(PlainSender, IsNotPolledByDefault)
{
	expect_read_to(false);
}

TEST_P(PlainSender, IsNotPolledForASpinOutsideARule)
{
	case_restart_with("SHUNT_SPIN=forever", nullptr);
	expect_read_to(false);
}

TEST_P(Polling, ARead)
{
	expect_read_to(test_has_shunt());
	EXPECT_EQ(status_of(reader).receive_path, SHUNT_PATH_KERNEL);
}

TEST_P(Polling, EveryWait)
{
	with_each_waiter([&](const Waiter &waiter, pollfd &entry) {
		EXPECT_EQ(during([&] { return waiter.wait(&entry, 1, -1, nullptr); },
				 [&](Thread &) { send_byte(); }),
			  1);
		EXPECT_EQ(entry.revents, POLLIN);
		EXPECT_EQ(read_byte(), 1);
	});
}

TEST_P(Polling, EveryWaitEndsAtASignal)
{
	handle_signal(SA_RESTART);
	with_each_waiter([&](const Waiter &waiter, pollfd &entry) {
		EXPECT_EQ(during([&] { return waiter.wait(&entry, 1, -1, nullptr); }, interrupt),
			  -EINTR);
		EXPECT_EQ(handled, 1);
	});
}

TEST_P(Polling, NoWaitEndsBeforeItsTimeout)
{
	with_each_waiter([&](const Waiter &waiter, pollfd &entry) {
		const uint64_t start = time_now_ms();

		EXPECT_EQ(waiter.wait(&entry, 1, 10, nullptr), 0);
		EXPECT_GE(time_now_ms() - start, 10U);
	});
}

TEST_P(Polling, AReadEndsAtASignal)
{
	handle_signal(0);
	open_sockets();
	EXPECT_EQ(during([&] { return read_byte(); }, interrupt), -EINTR);
}

TEST_P(Polling, AReadRestartsAfterASignal)
{
	handle_signal(SA_RESTART);
	open_sockets();
	EXPECT_EQ(during([&] { return read_byte(); },
			 [&](Thread &thread) {
				 interrupt(thread);
				 AWAIT(handled);
				 send_byte();
			 }),
		  1);
}

TEST_P(Polling, AReadWithATimeoutDoesNotRestart)
{
	handle_signal(SA_RESTART);
	open_sockets();
	net_set_timeout(reader, SO_RCVTIMEO, 100000000);
	EXPECT_EQ(during([&] { return read_byte(); }, interrupt), -EINTR);
}

TEST_P(Polling, AReadTimesOut)
{
	const uint64_t start = time_now_ms();

	open_sockets();
	net_set_timeout(reader, SO_RCVTIMEO, 30000);
	EXPECT_EQ(read_byte(), -EAGAIN);
	/* The kernel counts in ticks. */
	EXPECT_GE(time_now_ms() - start, 20U);
}

TEST_P(Polling, AReadThatWaitsIgnoresALaterChangeOfMode)
{
	open_sockets();
	EXPECT_EQ(during([&] { return read_byte(); },
			 [&](Thread &) {
				 net_set_blocking(reader, false);
				 usleep(30000);
				 send_byte();
			 }),
		  1);
}

TEST_P(Polling, TheShortestWaitLetsInAPendingSignal)
{
	const timespec instant = { 0, 1000 };
	const Epoll set;
	epoll_event event;
	sigset_t all, none;

	open_sockets();
	set.add(reader, EPOLLIN);
	handle_signal(0);
	sigemptyset(&none);
	all = none;
	sigaddset(&all, SIGUSR1);
	MUST(sigprocmask(SIG_BLOCK, &all, nullptr));
	raise(SIGUSR1);
	EXPECT_EQ(outcome(epoll_pwait2(set.fd, &event, 1, &instant, &none)), -EINTR);
	EXPECT_EQ(handled, 1);
}

TEST_P(Polling, AReadCanBeCancelled)
{
	open_sockets();
	EXPECT_EQ(during([&] { return read_byte(); },
			 [](Thread &thread) { pthread_cancel(thread.handle); }),
		  0);
	send_byte();
	EXPECT_EQ(read_byte(), 1);
}

TEST_P(Polling, AReadEndsAtAShutdown)
{
	open_sockets();
	EXPECT_EQ(during([&] { return read_byte() + 1; },
			 [&](Thread &) { shutdown(reader, SHUT_RD); }),
		  1);
}

/* Closes the descriptor, and puts a file on its number that is never ready. */
void replace_by_pipe(int fd)
{
	int ends[2];

	MUST(pipe(ends));
	MUST(dup2(ends[0], fd));
}

using PollingAsleep = PlainSender;

TEST_P(PollingAsleep, OutlastsTheDescriptorThatItSleepsOn)
{
	case_restart_with("SHUNT_PROFILE=latency", "SHUNT_SPIN=100us", nullptr);
	open_sockets();

	const Epoll set;
	const int copy = MUST(dup(reader)), set_copy = MUST(dup(set.fd));
	char byte;

	set.add(copy, EPOLLIN);

	const Thread reads([&] { EXPECT_EQ(recv(copy, &byte, 1, MSG_PEEK), 1); });
	const Thread polls([&] { EXPECT_EQ(net_await(copy, POLLIN), POLLIN); });
	const Thread waits([&] {
		epoll_event event;

		EXPECT_EQ(epoll_wait(set_copy, &event, 1, -1), 1);
	});

	for (const Thread *thread : { &reads, &polls, &waits })
		thread->await_blocked();
	replace_by_pipe(reader);
	replace_by_pipe(set.fd);
	send_byte();
}

TEST_P(Polling, AReadOutlastsTheClosesOfOtherDescriptors)
{
	open_sockets();
	for (int round = 0; round < 300; round++) {
		const int older = std::exchange(reader, MUST(dup(reader)));
		std::atomic<bool> has_begun = false;
		const Thread reads([&] {
			has_begun = true;
			EXPECT_EQ(read_byte(), 1);
		});

		AWAIT(has_begun);
		close(older);
		send_byte();
	}
}

TEST_P(Polling, AsksTheKernelToPollTheQueueUnlessTheProgramHas)
{
	process_require_root();
	open_sockets();
	send_byte();
	EXPECT_EQ(read_byte(), 1);
	EXPECT_EQ(net_option(reader, SOL_SOCKET, SO_BUSY_POLL) != 0, test_has_shunt());

	const int own = net_socket(NET_IPV4, SOCK_DGRAM);

	net_set_option(own, SOL_SOCKET, SO_BUSY_POLL, 7);
	net_bind(own, NET_IPV4, 0);
	EXPECT_EQ(net_option(own, SOL_SOCKET, SO_BUSY_POLL), 7);
}

/* The lab's guests have no namespaces to spare, and nothing here depends on the transport. */
INSTANTIATE_TEST_SUITE_P(Shm, PlainSender, testing::ValuesIn(kinds), ByName());
INSTANTIATE_TEST_SUITE_P(Shm, PollingAsleep, testing::ValuesIn(kinds), ByName());
INSTANTIATE_TEST_SUITE_P(Shm, Polling, testing::ValuesIn(kinds), ByName());
} // namespace
