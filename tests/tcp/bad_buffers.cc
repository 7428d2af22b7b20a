/* Pointers that lead nowhere give EFAULT, and cost the stream nothing. */
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

#include <csetjmp>

#include "harness/cases.h"

namespace
{
constexpr size_t AREA = 64 * KiB;

char *forbidden(int protection = PROT_NONE)
{
	void *memory = mmap(nullptr, AREA, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(memory != MAP_FAILED);
	return static_cast<char *>(memory);
}

/* An access here raises SIGBUS. */
char *past_the_end_of_a_file()
{
	void *memory = mmap(nullptr, AREA, PROT_READ | PROT_WRITE, MAP_SHARED,
			    MUST(memfd_create("empty", MFD_CLOEXEC)), 0);

	CHECK(memory != MAP_FAILED);
	return static_cast<char *>(memory);
}

template <class Type> Type *bad()
{
	return reinterpret_cast<Type *>(forbidden());
}

class BadBuffer : public Fast
{
protected:
	void expect_faults()
	{
		for (char *memory : { forbidden(), past_the_end_of_a_file() }) {
			for (const size_t size : { size_t(1), size_t(64), 4 * KiB, AREA })
				EXPECT_EQ(outcome(write(client.fd, memory, size)), -EFAULT);
			end_deliver(&client, &server, 100);
			for (const int flags : { 0, int(MSG_PEEK), int(MSG_WAITALL) }) {
				EXPECT_EQ(outcome(recv(server.fd, memory, 64, flags)), -EFAULT);
				EXPECT_EQ(outcome(recv(server.fd, memory, 100, flags)), -EFAULT);
			}
			end_receive(&server, 100);
		}
		ends_check_fast(&client, &server);
	}
};

TEST_F(BadBuffer, GivesEfault)
{
	expect_faults();
}

TEST_F(BadBuffer, GivesEfaultToAThreadThatBlocksEverySignal)
{
	sigset_t all, blocked;

	sigfillset(&all);
	CHECK_EQ(pthread_sigmask(SIG_BLOCK, &all, nullptr), 0);
	expect_faults();
	MUST(sigprocmask(SIG_UNBLOCK, &all, &blocked));
	EXPECT_TRUE(sigismember(&blocked, SIGSEGV) && sigismember(&blocked, SIGBUS));
	MUST(sigprocmask(SIG_SETMASK, &all, &blocked));
	EXPECT_FALSE(sigismember(&blocked, SIGSEGV) || sigismember(&blocked, SIGBUS));
}

TEST_F(BadBuffer, GivesEfaultToAHandlerThatBlocksEverySignal)
{
	static int fd;
	static char *memory;
	static long result;
	struct sigaction action = {};

	fd = client.fd;
	memory = forbidden();
	action.sa_handler = [](int) { result = outcome(write(fd, memory, 10)); };
	sigfillset(&action.sa_mask);
	MUST(sigaction(SIGUSR1, &action, nullptr));
	MUST(raise(SIGUSR1));
	EXPECT_EQ(result, -EFAULT);
	expect_faults();
}

TEST_F(BadBuffer, ThatIsReadOnlyTakesNoBytes)
{
	end_deliver(&client, &server, 100);
	EXPECT_EQ(outcome(read(server.fd, forbidden(PROT_READ), 100)), -EFAULT);
	end_receive(&server, 100);
}

TEST_F(BadBuffer, GivesEfaultToAReaderThatWasWaiting)
{
	Thread reader([&] { EXPECT_EQ(outcome(read(server.fd, forbidden(), 10)), -EFAULT); });

	reader.await_blocked();
	end_send_fast(&client, 10);
	reader.join();
	end_receive(&server, 10);
}

TEST_F(BadBuffer, ComesAfterTheConnectionsOwnError)
{
	end_deliver(&client, &server, 10);
	end_close(&server);
	AWAIT(KERNEL_CALL(SYS_getpeername, client.fd, nullptr, nullptr) == -ENOTCONN);
	EXPECT_EQ(outcome(send(client.fd, forbidden(), 10, MSG_NOSIGNAL)), -ECONNRESET);
}

TEST_F(BadBuffer, BehindAGoodOneMovesNothing)
{
	char good[10] = {};
	const iovec parts[] = { { good, sizeof(good) }, { forbidden(), 10 } };

	EXPECT_EQ(outcome(writev(client.fd, parts, 2)), -EFAULT);
	end_deliver(&client, &server, 20);
	EXPECT_EQ(outcome(readv(server.fd, parts, 2)), -EFAULT);
	end_receive(&server, 20);
}

TEST_F(BadBuffer, InPlaceOfAnyOtherArgumentGivesEfault)
{
	const int file = MUST(open("/proc/self/exe", O_RDONLY | O_CLOEXEC));
	char byte = 0;
	iovec part = { &byte, 1 };
	msghdr bad_vector = {}, bad_control = {};
	mmsghdr one = {};
	int pair[2];

	bad_vector.msg_iov = bad<iovec>();
	bad_control.msg_iov = one.msg_hdr.msg_iov = &part;
	bad_vector.msg_iovlen = bad_control.msg_iovlen = one.msg_hdr.msg_iovlen = 1;
	bad_control.msg_control = forbidden();
	bad_control.msg_controllen = 64;
	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
	end_deliver(&client, &server, 10);
	EXPECT_EQ(outcome(readv(server.fd, bad<iovec>(), 1)), -EFAULT);
	EXPECT_EQ(outcome(preadv2(server.fd, bad<iovec>(), 1, -1, 0)), -EFAULT);
	EXPECT_EQ(outcome(recvmsg(server.fd, bad<msghdr>(), 0)), -EFAULT);
	EXPECT_EQ(outcome(recvmsg(server.fd, &bad_vector, 0)), -EFAULT);
	EXPECT_EQ(outcome(recvmmsg(server.fd, bad<mmsghdr>(), 1, 0, nullptr)), -EFAULT);
	EXPECT_EQ(outcome(recvmmsg(server.fd, &one, 1, 0, bad<timespec>())), -EFAULT);
	EXPECT_EQ(
		outcome(recvfrom(server.fd, &byte, 1, MSG_PEEK, bad<sockaddr>(), bad<socklen_t>())),
		-EFAULT);
	EXPECT_EQ(outcome(ioctl(server.fd, FIONREAD, bad<int>())), -EFAULT);
	EXPECT_EQ(outcome(connect(server.fd, bad<sockaddr>(), sizeof(sockaddr))), -EFAULT);
	EXPECT_EQ(outcome(sendfile(client.fd, file, bad<off_t>(), 1)), -EFAULT);
	for (const int fd : { client.fd, pair[0] }) {
		EXPECT_EQ(outcome(writev(fd, bad<iovec>(), 1)), -EFAULT);
		EXPECT_EQ(outcome(pwritev2(fd, bad<iovec>(), 1, -1, 0)), -EFAULT);
		EXPECT_EQ(outcome(sendmsg(fd, bad<msghdr>(), 0)), -EFAULT);
		EXPECT_EQ(outcome(sendmsg(fd, &bad_vector, 0)), -EFAULT);
		EXPECT_EQ(outcome(sendmsg(fd, &bad_control, 0)), -EFAULT);
		EXPECT_EQ(outcome(sendmmsg(fd, bad<mmsghdr>(), 1, 0)), -EFAULT);
	}
	end_receive(&server, 10);
	ends_exchange(&client, &server);
}

TEST_F(BadBuffer, IsNoneOfTheProgramsHandlersBusiness)
{
	static sigjmp_buf back;
	static int faults;
	struct sigaction action = {}, seen = {};

	action.sa_handler = [](int) {
		faults++;
		siglongjmp(back, 1);
	};
	action.sa_flags = int(SA_RESETHAND);
	MUST(sigaction(SIGSEGV, &action, nullptr));
	expect_faults();
	MUST(sigaction(SIGSEGV, nullptr, &seen));
	EXPECT_EQ(seen.sa_handler, action.sa_handler);
	EXPECT_EQ(faults, 0);
	if (!sigsetjmp(back, 1))
		*static_cast<volatile char *>(forbidden()) = 1;
	EXPECT_EQ(faults, 1);
	EXPECT_EQ(signal(SIGSEGV, SIG_DFL), SIG_DFL);
	expect_faults();
}

TEST_F(BadBuffer, OfTheProgramsOwnStillEndsIt)
{
	process_limit(RLIMIT_CORE, 0);
	signal(SIGSEGV, SIG_DFL);
	signal(SIGBUS, SIG_DFL);
	expect_faults();
	EXPECT_EQ(child_wait(in_child([] { *static_cast<volatile char *>(forbidden()) = 1; })),
		  -SIGSEGV);
	EXPECT_EQ(child_wait(in_child(
			  [] { *static_cast<volatile char *>(past_the_end_of_a_file()) = 1; })),
		  -SIGBUS);
	EXPECT_EQ(child_wait(in_child([] { raise(SIGSEGV); })), -SIGSEGV);
}
} // namespace
