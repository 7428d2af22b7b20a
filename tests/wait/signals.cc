/* Signals that arrive during socket calls, and what handlers may do. */
#include <sys/signalfd.h>
#include <sys/time.h>

#include <atomic>
#include <csetjmp>

#include "wait/waiters.h"

extern "C" int __sigaction(int number, const struct sigaction *action, struct sigaction *old);

namespace
{
std::atomic<int> handled;

void count_signal(int)
{
	handled++;
}

void handle(int number, void (*handler)(int), int flags)
{
	struct sigaction action = {};

	action.sa_handler = handler;
	action.sa_flags = flags;
	MUST(sigaction(number, &action, nullptr));
}

void interrupt(const Thread &thread, int number = SIGUSR1)
{
	const int earlier = handled;

	thread.await_blocked();
	CHECK_EQ(pthread_kill(thread.handle, number), 0);
	AWAIT(handled > earlier);
}

void set_alarm(long microseconds, long interval)
{
	const itimerval timer = { { 0, interval }, { 0, microseconds } };

	MUST(setitimer(ITIMER_REAL, &timer, nullptr));
}

sigset_t set_of(int number)
{
	sigset_t signals;

	sigemptyset(&signals);
	sigaddset(&signals, number);
	return signals;
}

bool is_blocked(int number)
{
	sigset_t signals;

	pthread_sigmask(SIG_BLOCK, nullptr, &signals);
	return sigismember(&signals, number);
}

class Interrupted : public Fast, public testing::WithParamInterface<Waiter>
{
protected:
	long wait(const sigset_t *mask)
	{
		pollfd entry = { server.fd, POLLIN, 0 };

		return GetParam().wait(&entry, 1, -1, mask);
	}
};

TEST_P(Interrupted, EvenWithRestart)
{
	handle(SIGUSR1, count_signal, SA_RESTART);

	const Thread waiter([&] { EXPECT_EQ(wait(nullptr), -EINTR); });

	interrupt(waiter);
}

INSTANTIATE_TEST_SUITE_P(Wait, Interrupted, testing::ValuesIn(waiters()), ByName());

using Masked = Interrupted;

TEST_P(Masked, LetsAPendingSignalInAndRestoresTheMask)
{
	const sigset_t blocked = set_of(SIGUSR1), other = set_of(SIGUSR2);

	handle(SIGUSR1, count_signal, SA_RESTART);
	sigprocmask(SIG_BLOCK, &blocked, nullptr);
	raise(SIGUSR1);
	EXPECT_EQ(wait(&other), -EINTR);
	EXPECT_EQ(handled, 1);
	EXPECT_TRUE(is_blocked(SIGUSR1));
	EXPECT_FALSE(is_blocked(SIGUSR2));

	const Thread waiter([&] {
		EXPECT_EQ(wait(&other), -EINTR);
		EXPECT_EQ(handled, 2);
		EXPECT_TRUE(is_blocked(SIGUSR1));
	});

	interrupt(waiter);
}

TEST_P(Masked, KeepsASignalOutUntilItReturns)
{
	const sigset_t blocked = set_of(SIGUSR1);

	handle(SIGUSR1, count_signal, 0);

	const Thread waiter([&] {
		EXPECT_EQ(wait(&blocked), 1);
		EXPECT_EQ(handled, 1);
	});

	waiter.await_blocked();
	pthread_kill(waiter.handle, SIGUSR1);
	waiter.await_blocked();
	EXPECT_EQ(handled, 0);
	end_send(&client, 1);
}

INSTANTIATE_TEST_SUITE_P(Wait, Masked, testing::ValuesIn(waiters(true)), ByName());

struct Installer {
	const char *name;
	bool restarts;
	void (*install)();
};

class Handler : public Fast, public testing::WithParamInterface<Installer>
{
};

TEST_P(Handler, DecidesWhetherRecvAndAcceptResume)
{
	const int listener = net_listen(NET_IPV4);
	const bool restarts = GetParam().restarts;

	GetParam().install();

	Thread reader(
		[&] { EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), restarts ? 1 : -EINTR); });

	interrupt(reader);
	if (!restarts)
		reader.join();
	end_send_fast(&client, 1);
	GetParam().install();

	const Thread acceptor([&] {
		EXPECT_EQ(outcome(accept(listener, nullptr, nullptr)) == -EINTR, !restarts);
	});

	interrupt(acceptor);
	net_connect(NET_IPV4, net_port(listener));
}

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
const Installer installers[] = {
	{ "sigaction", false, [] { handle(SIGUSR1, count_signal, 0); } },
	{ "sigaction_restart", true, [] { handle(SIGUSR1, count_signal, SA_RESTART); } },
	{ "sigaction_once", true,
	  [] { handle(SIGUSR1, count_signal, (int)(SA_RESTART | SA_RESETHAND | SA_NODEFER)); } },
	{ "sigaction_alias", false,
	  [] {
		  struct sigaction action = {};

		  action.sa_handler = count_signal;
		  __sigaction(SIGUSR1, &action, nullptr);
	  } },
	{ "signal", true, [] { signal(SIGUSR1, count_signal); } },
	{ "sysv_signal", false, [] { __sysv_signal(SIGUSR1, count_signal); } },
	{ "sigset", false, [] { sigset(SIGUSR1, count_signal); } },
	{ "siginterrupt_after", false,
	  [] {
		  signal(SIGUSR1, count_signal);
		  siginterrupt(SIGUSR1, 1);
	  } },
	{ "siginterrupt_before", false,
	  [] {
		  siginterrupt(SIGUSR1, 1);
		  signal(SIGUSR1, count_signal);
	  } },
};

INSTANTIATE_TEST_SUITE_P(Signal, Handler, testing::ValuesIn(installers), ByName());

using Signal = Fast;

TEST_F(Signal, EndsARecvWithATimeoutEvenWithRestart)
{
	handle(SIGUSR1, count_signal, SA_RESTART);
	net_set_timeout(server.fd, SO_RCVTIMEO, 1000000000);

	const Thread reader([&] { EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), -EINTR); });

	interrupt(reader);
}

/* A supervisor such as gunicorn's ends a worker's wait with SIGABRT. */
TEST_F(Signal, OfAFaultsNumberEndsARecvIfItWasSent)
{
	for (const int number : { SIGABRT, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGSEGV, SIGBUS }) {
		handle(number, count_signal, 0);
		Thread reader([&] { EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), -EINTR); });

		interrupt(reader, number);
		reader.join();
		/* On RDMA a SIGABRT seals the rings, in case it is the end. */
		ends_make_fast(&client, &server);
	}
}

TEST_F(Signal, ShortensATransferThatHasBegun)
{
	handle(SIGUSR1, count_signal, SA_RESTART);
	end_deliver(&client, &server, 30);

	const Thread reader([&] { EXPECT_EQ(end_try_receive(&server, 100, MSG_WAITALL), 30); });

	interrupt(reader);

	Thread writer([&] {
		const long sent = outcome(end_try_send(&server, 16 * MiB, 0));

		EXPECT_GT(sent, 0);
		EXPECT_LT(sent, (long)(16 * MiB));
	});

	net_await(client.fd, POLLIN);
	interrupt(writer);
	writer.join();
	end_receive(&client, end_unread(&client));
}

TEST_F(Signal, WithoutAHandlerInterruptsNothing)
{
	signal(SIGUSR1, SIG_IGN);

	const Thread reader([&] { EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), 1); });

	reader.await_blocked();
	pthread_kill(reader.handle, SIGUSR1);
	pthread_kill(reader.handle, SIGWINCH);
	reader.await_blocked();
	end_send_fast(&client, 1);
}

TEST_F(Signal, InterruptsACallThatSpinsForever)
{
	const Epoll set;
	epoll_event event;

	case_restart_with("SHUNT_SPIN=forever", nullptr);
	set.add(server.fd, EPOLLIN);
	handle(SIGALRM, count_signal, 0);
	set_alarm(20000, 20000);
	EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), -EINTR);
	handle(SIGALRM, count_signal, SA_RESTART);
	EXPECT_EQ(outcome(epoll_wait(set.fd, &event, 1, -1)), -EINTR);
	set_alarm(0, 0);
}

TEST_F(Signal, HandlersReadBackAsTheProgramSetThem)
{
	for (int number = SIGRTMIN; number <= SIGRTMAX; number++) {
		struct sigaction action = {}, old = {};

		action.sa_handler = count_signal;
		action.sa_mask = set_of(SIGUSR2);
		action.sa_flags = (int)(SA_RESETHAND | SA_NODEFER);
		ASSERT_EQ(sigaction(number, &action, &old), 0);
		EXPECT_EQ(old.sa_handler, SIG_DFL);
		ASSERT_EQ(sigaction(number, nullptr, &old), 0);
		EXPECT_EQ(old.sa_handler, count_signal);
		EXPECT_EQ(old.sa_flags & (SA_RESETHAND | SA_NODEFER | SA_SIGINFO | SA_RESTART),
			  SA_RESETHAND | SA_NODEFER);
		EXPECT_TRUE(sigismember(&old.sa_mask, SIGUSR2));
		raise(number);
		EXPECT_EQ(signal(number, count_signal), SIG_DFL);
		EXPECT_EQ(signal(number, SIG_IGN), count_signal);
	}
	EXPECT_EQ(handled, SIGRTMAX - SIGRTMIN + 1);
	EXPECT_EQ(signal(SIGKILL, count_signal), SIG_ERR);
	EXPECT_EQ(outcome(sigaction(NSIG, nullptr, nullptr)), -EINVAL);
}

TEST_F(Signal, QueuedValuesArriveOnceAndInOrder)
{
	const int count = (int)test_scaled(2000);
	struct sigaction action = {};

	action.sa_flags = SA_SIGINFO | SA_RESTART;
	action.sa_sigaction = [](int, siginfo_t *info, void *) {
		CHECK_EQ(info->si_code, SI_QUEUE);
		CHECK_EQ(info->si_value.sival_int, handled++);
	};
	MUST(sigaction(SIGRTMIN, &action, nullptr));

	const Thread busy([&] {
		while (handled < count)
			ends_check_fast(&client, &server);
	});

	for (int value = 0; value < count; value++) {
		CHECK_EQ(pthread_sigqueue(busy.handle, SIGRTMIN, { value }), 0);
		if (value % 4 == 3)
			while (handled <= value)
				usleep(10);
	}
}

TEST_F(Signal, HandlerMayUseTheInterruptedSocket)
{
	static int fd;
	size_t marks = 0;
	char data[64];

	fd = client.fd;
	handle(
		SIGALRM,
		[](int) {
			CHECK_EQ(write(fd, "!", 1), 1);
			CHECK_EQ(close(dup(fd)), 0);
			handled++;
		},
		SA_RESTART);

	const traffic before = traffic_of(fd);

	set_alarm(100, test_scaled(2) == 2 ? 100 : 20000);
	while (handled < (int)test_scaled(1000)) {
		ASSERT_EQ(write(fd, ".", 1), 1);
		for (bool own = false; !own;) {
			const int size = MUST(read(server.fd, data, sizeof(data)));

			marks += (size_t)std::count(data, data + size, '!');
			own = std::count(data, data + size, '.');
		}
	}
	signal(SIGALRM, SIG_IGN);
	while (marks < (size_t)handled)
		marks += (size_t)MUST(read(server.fd, data, sizeof(data)));
	EXPECT_EQ(marks, (size_t)handled);
	traffic_check_path(fd, &before);
}

TEST_F(Signal, HandlerMayCloseTheSocketThatIsBeingRead)
{
	static int fd;

	fd = server.fd;
	handle(
		SIGUSR1,
		[](int) {
			close(fd);
			handled++;
		},
		SA_RESTART);

	const Thread reader([&] { EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), -EBADF); });

	interrupt(reader);
	EXPECT_EQ(end_try_receive(&client, 1, 0), 0);
}

TEST_F(Signal, HandlerMayJumpOutOfAnyWait)
{
	static sigjmp_buf target;
	static size_t round;
	const Epoll set;
	epoll_event event;
	char byte;

	set.add(server.fd, EPOLLIN);
	handle(
		SIGALRM, [](int) { siglongjmp(target, 1); }, 0);
	for (round = 0; round < test_scaled(300); round++) {
		if (!sigsetjmp(target, 1)) { // NOLINT(cert-err52-cpp): the subject of this case
			set_alarm(1 + (long)round * 3, 0);
			if (round % 3 == 0)
				recv(server.fd, &byte, 1, 0);
			else if (round % 3 == 1)
				epoll_wait(set.fd, &event, 1, -1);
			else
				net_await(server.fd, POLLIN);
			FAIL() << "the wait returned";
		}
		ends_check_fast(&client, &server);
	}
	end_close(&server);
	EXPECT_EQ(end_try_receive(&client, 1, 0), 0);
}

TEST_F(Signal, BlockedOnesReachASignalfd)
{
	const sigset_t blocked = set_of(SIGUSR1);
	const Epoll set;
	const int fd = MUST(signalfd(-1, &blocked, 0));

	/* A thread of Shunt's own that left it unblocked would take it, and end the process. */
	sigprocmask(SIG_BLOCK, &blocked, nullptr);
	set.add(server.fd, EPOLLIN);
	set.add(fd, EPOLLIN);
	MUST(kill(getpid(), SIGUSR1));
	EXPECT_EQ(set.wait(-1), (Epoll::Events{ { fd, EPOLLIN } }));
}
} // namespace
