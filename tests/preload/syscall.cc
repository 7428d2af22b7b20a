/* syscall() behaves as the system call does, and not as libc's function of that name. */
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>

#include "wait/waiters.h"

namespace
{
constexpr size_t MASK_SIZE = 8;

/* The kernel's struct sigaction. */
struct RawAction {
	void (*handler)(int);
	unsigned long flags;
	void (*restorer)();
	uint64_t mask;
};

void ignore(int)
{
}

class Syscall : public Fast
{
protected:
	/* Each waits for the server's input. */
	long wait_by(long number, const void *time, const void *mask, size_t mask_size) const
	{
		const uintptr_t sized[] = { (uintptr_t)mask, mask_size };
		pollfd entry = { server.fd, POLLIN, 0 };
		epoll_event event;
		fd_set fds;

		FD_ZERO(&fds);
		FD_SET(server.fd, &fds);
		if (number == SYS_ppoll)
			return outcome(syscall(number, &entry, 1L, time, mask, mask_size));
		if (number == SYS_pselect6)
			return outcome(syscall(number, server.fd + 1L, &fds, 0L, 0L, time, sized));
		return outcome(syscall(number, (long)set.fd, &event, 1L,
				       number == SYS_epoll_pwait ? nullptr : time, mask,
				       mask_size));
	}

	void *const bad = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	const uint64_t no_signals = 0;
	const Epoll set{};
};

TEST_F(Syscall, WaitsSayHowMuchTimeIsLeft)
{
	const itimerval soon = { { 0, 10000 }, { 0, 10000 } };

	signal(SIGALRM, ignore);
	MUST(setitimer(ITIMER_REAL, &soon, nullptr));
	for (const long number : { SYS_ppoll, SYS_pselect6 }) {
		timespec time = { 100, 0 };

		ASSERT_EQ(wait_by(number, &time, &no_signals, MASK_SIZE), -EINTR);
		ASSERT_TRUE(time.tv_sec < 100 && time.tv_sec > 50) << time.tv_sec;
		time = { 0, 30000000 };
		while (wait_by(number, &time, nullptr, 0) == -EINTR)
			continue;
		EXPECT_EQ(time.tv_sec + time.tv_nsec, 0);
	}
}

TEST_F(Syscall, WaitsRefuseBadMasksAndTimeouts)
{
	set.add(server.fd, EPOLLIN);
	end_deliver(&client, &server, 1);
	for (const long number : { SYS_ppoll, SYS_pselect6, SYS_epoll_pwait, SYS_epoll_pwait2 }) {
		timespec time = { 1, 0 };

		SCOPED_TRACE(number);
		EXPECT_EQ(wait_by(number, &time, &no_signals, 3), -EINVAL);
		EXPECT_EQ(wait_by(number, &time, &no_signals, sizeof(sigset_t)), -EINVAL);
		EXPECT_EQ(wait_by(number, &time, bad, MASK_SIZE), -EFAULT);
		EXPECT_EQ(wait_by(number, bad, nullptr, 0),
			  number == SYS_epoll_pwait ? 1 : -EFAULT);
		EXPECT_EQ(wait_by(number, &time, nullptr, 3), 1);
		EXPECT_EQ(wait_by(number, &time, &no_signals, MASK_SIZE), 1);
	}
	EXPECT_EQ(outcome(syscall(SYS_pselect6, 0L, 0L, 0L, 0L, 0L, bad)), -EFAULT);
}

TEST_F(Syscall, IgnoresTheHighHalfOfNarrowArguments)
{
	const long noise = 0x5a5aL << 32;
	pollfd entry = { server.fd, POLLIN, 0 };
	char byte;

	end_deliver(&client, &server, 1);
	EXPECT_EQ(outcome(syscall(SYS_ppoll, &entry, noise | 1, 0L, 0L, 0L)), 1);
	ASSERT_EQ(outcome(syscall(noise | SYS_recvfrom, noise | server.fd, &byte, 1L,
				  noise | MSG_DONTWAIT, 0L, 0L)),
		  1);
	end_received(&server, &byte, 1);
}

TEST_F(Syscall, IsNoCancellationPoint)
{
	int pipe_ends[2];
	long received = 0;
	char bytes[2];

	MUST(pipe(pipe_ends));

	Thread reader([&] {
		received += syscall(SYS_read, server.fd, bytes, 1L);
		received += syscall(SYS_write, pipe_ends[1], bytes, 1L);
		received += wait_by(SYS_ppoll, nullptr, nullptr, 0);
		received += !syscall(SYS_close, pipe_ends[1]);
		pthread_testcancel();
	});

	reader.await_blocked();
	ASSERT_EQ(pthread_cancel(reader.handle), 0);
	reader.await_blocked();
	end_send(&client, 2);
	EXPECT_EQ(reader.join(), PTHREAD_CANCELED);
	EXPECT_EQ(received, 4);
}

TEST_F(Syscall, IsEndedByAsynchronousCancellation)
{
	Thread reader([&] {
		char byte;

		// NOLINTNEXTLINE(cert-pos47-c)
		pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, nullptr);
		syscall(SYS_read, server.fd, &byte, 1L);
	});

	reader.await_blocked();
	ASSERT_EQ(pthread_cancel(reader.handle), 0);
	EXPECT_EQ(reader.join(), PTHREAD_CANCELED);
	ends_exchange(&client, &server);
}

TEST_F(Syscall, GivesTheKernelsOwnResults)
{
	const long slack = 1L << 40;

	EXPECT_EQ(outcome(syscall(SYS_getrlimit, RLIMIT_NOFILE, nullptr)), -EFAULT);
	EXPECT_EQ(outcome(syscall(SYS_setrlimit, RLIMIT_NOFILE, nullptr)), -EFAULT);
	EXPECT_EQ(outcome(syscall(SYS_clone3, bad, 64L)), KERNEL_CALL(SYS_clone3, bad, 64));
	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	EXPECT_EQ(outcome(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0L, bad)), -EFAULT);
	MUST(syscall(SYS_prctl, PR_SET_TIMERSLACK, slack));
	EXPECT_EQ(syscall(SYS_prctl, PR_GET_TIMERSLACK), slack);
	MUST(prctl(PR_SET_TIMERSLACK, 0));
}

TEST_F(Syscall, SignalActionsReadBackAsTheyWereSet)
{
	RawAction action, seen;
	struct sigaction by_libc;

	ASSERT_EQ(outcome(syscall(SYS_rt_sigaction, SIGSEGV, nullptr, &seen, MASK_SIZE)), 0);
	MUST(sigaction(SIGSEGV, nullptr, &by_libc));
	EXPECT_EQ(seen.handler, by_libc.sa_handler);
	signal(SIGUSR1, ignore);
	MUST(syscall(SYS_rt_sigaction, SIGUSR1, nullptr, &action, MASK_SIZE));
	EXPECT_EQ(action.handler, ignore);
	action.restorer = abort;
	action.mask = 1;
	MUST(syscall(SYS_rt_sigaction, SIGUSR2, &action, nullptr, MASK_SIZE));
	MUST(syscall(SYS_rt_sigaction, SIGUSR2, nullptr, &seen, MASK_SIZE));
	EXPECT_EQ(memcmp(&seen, &action, sizeof(seen)), 0);
	EXPECT_EQ(outcome(syscall(SYS_rt_sigaction, SIGUSR2, &action, nullptr, 3L)), -EINVAL);
	EXPECT_EQ(outcome(syscall(SYS_rt_sigaction, SIGKILL, &action, nullptr, MASK_SIZE)),
		  -EINVAL);
	EXPECT_EQ(outcome(syscall(SYS_rt_sigaction, SIGUSR2, bad, nullptr, MASK_SIZE)), -EFAULT);
	EXPECT_EQ(outcome(syscall(SYS_rt_sigaction, SIGUSR2, nullptr, bad, MASK_SIZE)), -EFAULT);
}

TEST_F(Syscall, HandlerThatItSetsMayUseSockets)
{
	static const end *sender = &client;
	const itimerval soon = { {}, { 0, 20000 } };
	RawAction action;

	signal(SIGALRM, ignore);
	MUST(syscall(SYS_rt_sigaction, SIGALRM, nullptr, &action, MASK_SIZE));
	action.handler = [](int) { end_send(sender, 10); };
	MUST(syscall(SYS_rt_sigaction, SIGALRM, &action, nullptr, MASK_SIZE));
	MUST(setitimer(ITIMER_REAL, &soon, nullptr));

	const traffic before = traffic_of(client.fd);

	end_receive(&server, 10);
	traffic_check_sent(client.fd, &before, 10);
}

TEST_F(Syscall, BlockingFaultsStillLeavesABadBufferToEfault)
{
	const uint64_t all = UINT64_MAX;
	uint64_t mask = 0;

	MUST(syscall(SYS_rt_sigprocmask, SIG_BLOCK, &all, nullptr, MASK_SIZE));
	EXPECT_EQ(outcome(write(client.fd, bad, 10)), -EFAULT);
	MUST(syscall(SYS_rt_sigprocmask, SIG_BLOCK, nullptr, &mask, MASK_SIZE));
	EXPECT_EQ(~mask, 1U << (SIGKILL - 1) | 1U << (SIGSTOP - 1));
}

TEST_F(Syscall, NumberThatItGivesOutIsNoLongerTheSocket)
{
	MUST(KERNEL_CALL(SYS_close, client.fd));

	int file;

	do
		file = MUST(syscall(SYS_memfd_create, "file", 0L));
	while (file != client.fd);
	ASSERT_EQ(write(file, "private", 7), 7);
	EXPECT_EQ(lseek(file, 0, SEEK_END), 7);
	end_receive_to_eof(&server);
}

using SyscallExit = Remote;

TEST_F(SyscallExit, EndsTheProcessAndDeliversWhatWasSent)
{
	start_peer([](end &other) {
		end_send(&other, 10000);
		syscall(SYS_exit, 0);
	});
	end_receive_to_eof(&own);
	EXPECT_EQ(own.in->read, 10000U);
}
} // namespace
