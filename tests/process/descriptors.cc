/* Duplicating and closing descriptors, and printing to them. */
#include <dirent.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/timerfd.h>

#include "harness/cases.h"
#include "preload/fortified.h"

namespace
{
struct Call {
	const char *name;
	long (*on)(int fd);
};

#define CALL(name, call)                                   \
	{                                                  \
#name, [](int fd) -> long { return call; } \
	}

class Descriptor : public Fast, public testing::WithParamInterface<Call>
{
};

using Duplicate = Descriptor;

TEST_P(Duplicate, SharesTheStreamAndOutlivesTheOriginal)
{
	end_deliver(&client, &server, 300);

	end copy = { MUST(GetParam().on(server.fd)), server.in, server.out };

	end_receive(&copy, 100);
	end_receive(&server, 100);
	end_send_fast(&copy, 100);
	end_send_fast(&server, 100);
	end_close(&server);
	end_receive(&copy, 100);
	end_send_fast(&copy, 100);
	end_close(&copy);
	end_receive_to_eof(&client);
}

const Call duplicators[] = {
	CALL(dup, dup(fd)),
	CALL(dup2, dup2(fd, 100)),
	CALL(dup3, dup3(fd, 100, O_CLOEXEC)),
	CALL(fcntl, fcntl(fd, F_DUPFD, 100)),
	CALL(fcntl64_cloexec, fcntl64(fd, F_DUPFD_CLOEXEC, 100)),
	CALL(syscall_dup, syscall(SYS_dup, fd)),
	CALL(syscall_dup3, syscall(SYS_dup3, fd, 100, 0)),
	CALL(syscall_fcntl, syscall(SYS_fcntl, fd, F_DUPFD, 100)),
};

INSTANTIATE_TEST_SUITE_P(By, Duplicate, testing::ValuesIn(duplicators), ByName());

using Closed = Descriptor;

TEST_P(Closed, EndsTheStreamAndFreesTheNumber)
{
	const int number = MUST(dup2(server.fd, 100));
	int ends[2];
	char byte = 0;

	end_close(&server);
	server.fd = number;
	end_send_fast(&server, 100);
	MUST(GetParam().on(number));
	end_receive_to_eof(&client);

	MUST(pipe(ends));
	KERNEL_CALL(SYS_dup3, ends[1], number, 0);
	EXPECT_EQ(outcome(write(number, "p", 1)), 1);
	EXPECT_EQ(outcome(read(ends[0], &byte, 1)), 1);
	EXPECT_EQ(byte, 'p');
}

const Call closers[] = {
	CALL(close, close(fd)),
	CALL(close_range, close_range((unsigned int)fd, ~0U, 0)),
	CALL(close_range_unshare, close_range((unsigned int)fd, ~0U, CLOSE_RANGE_UNSHARE)),
	CALL(closefrom, (closefrom(fd), 0)),
	CALL(dup2, dup2(open("/dev/null", O_RDWR), fd)),
	CALL(dup3, dup3(open("/dev/null", O_RDWR), fd, 0)),
	CALL(fclose, fclose(fdopen(fd, "r+"))),
	CALL(freopen, !freopen("/dev/null", "w", fdopen(fd, "w"))),
	CALL(syscall_close, syscall(SYS_close, fd)),
	CALL(syscall_close_range, syscall(SYS_close_range, fd, fd, 0)),
};

INSTANTIATE_TEST_SUITE_P(By, Closed, testing::ValuesIn(closers), ByName());

using Reused = Descriptor;

TEST_P(Reused, NumberIsNoLongerTheSocketThatWasClosedUnseen)
{
	const int number = server.fd;
	const uint64_t one = 1;

	while (MUST(open("/dev/null", O_RDONLY)) < number)
		continue;
	end_send_fast(&server, 100);
	ASSERT_EQ(KERNEL_CALL(SYS_close, number), 0);
	ASSERT_EQ(GetParam().on(number), number);

	const long expected = KERNEL_CALL(SYS_write, number, &one, sizeof(one));

	EXPECT_EQ(outcome(write(number, &one, sizeof(one))), expected);
	end_receive_to_eof(&client);
}

template <class Maker> long first_of_pair(Maker make)
{
	int ends[2];

	MUST(make(ends));
	return ends[0];
}

long make_temporary(int)
{
	char name[] = "/tmp/shunt-test-XXXXXX";
	const int fd = MUST(mkstemp(name));

	unlink(name);
	return fd;
}

long accept_unix(int number)
{
	sockaddr_storage name = { AF_UNIX, {}, 0 };
	auto *const address = reinterpret_cast<sockaddr *>(&name);
	socklen_t size = sizeof(name);
	const long placeholder = KERNEL_CALL(SYS_eventfd2);
	const int listener = MUST(socket(AF_UNIX, SOCK_STREAM, 0));

	CHECK_EQ(placeholder, number);
	MUST(bind(listener, address, sizeof(sa_family_t)));
	MUST(listen(listener, 1));
	MUST(getsockname(listener, address, &size));
	MUST(connect(MUST(socket(AF_UNIX, SOCK_STREAM, 0)), address, size));
	KERNEL_CALL(SYS_close, placeholder);
	return accept(listener, nullptr, nullptr);
}

/* Calls a function that libc may be too old to declare. */
template <class... Arguments> int call_newer(const char *name, Arguments... arguments)
{
	const int result =
		reinterpret_cast<int (*)(Arguments...)>(libc_require(name))(arguments...);

	if (result < 0 && (errno == EPERM || errno == ENOSYS))
		case_skip("the kernel refuses the call");
	return result;
}

long spawn_with_pidfd(int)
{
	const char *const arguments[] = { "sh", "-c", "exit", nullptr };
	int pidfd = -1;

	CHECK_EQ(call_newer("pidfd_spawnp", &pidfd, "sh", nullptr, nullptr, arguments, environ), 0);
	return pidfd;
}

long take_through_pidfd(int number)
{
	const int process = 200;

	if (KERNEL_CALL(SYS_pidfd_open, getpid(), 0) != number)
		case_skip("this kernel has no pidfds");
	KERNEL_CALL(SYS_dup3, number, process, 0);
	KERNEL_CALL(SYS_close, number);
	return call_newer("pidfd_getfd", process, process, 0);
}

const sigset_t no_signals = {};

#define OPENER(name, call)                              \
	{                                               \
#name, [](int) -> long { return call; } \
	}

const Call openers[] = {
	OPENER(open, open("/dev/full", O_WRONLY)),
	OPENER(openat64, openat64(AT_FDCWD, "/dev/full", O_WRONLY)),
	OPENER(creat, creat("/dev/full", 0)),
	OPENER(pipe, first_of_pair(pipe)),
	OPENER(socketpair,
	       first_of_pair([](int *ends) { return socketpair(AF_UNIX, SOCK_STREAM, 0, ends); })),
	OPENER(unix_socket, socket(AF_UNIX, SOCK_DGRAM, 0)),
	OPENER(eventfd, eventfd(0, 0)),
	OPENER(memfd_create, memfd_create("file", 0)),
	OPENER(timerfd_create, timerfd_create(CLOCK_MONOTONIC, 0)),
	OPENER(signalfd, signalfd(-1, &no_signals, 0)),
	OPENER(inotify_init1, inotify_init1(0)),
	OPENER(fopen, fileno(fopen("/dev/full", "w"))),
	OPENER(tmpfile, fileno(tmpfile())),
	OPENER(popen, fileno(popen("exit", "r"))),
	OPENER(opendir, dirfd(opendir("/"))),
	OPENER(pidfd_open, call_newer("pidfd_open", getpid(), 0)),
	OPENER(open_tree, call_newer("open_tree", AT_FDCWD, "/", 0)),
	OPENER(fsopen, call_newer("fsopen", "tmpfs", 0)),
	OPENER(fspick, call_newer("fspick", AT_FDCWD, "/proc", 0)),
	{ "pidfd_getfd", take_through_pidfd },
	{ "pidfd_spawnp", spawn_with_pidfd },
	{ "mkstemp", make_temporary },
	{ "unix_accept", accept_unix },
};

INSTANTIATE_TEST_SUITE_P(By, Reused, testing::ValuesIn(openers), ByName());

using Descriptors = Fast;

TEST_F(Descriptors, CallsThatFailOrOnlyMarkCloseNothing)
{
	end_deliver(&client, &server, 100);
	EXPECT_EQ(outcome(dup2(server.fd, server.fd)), server.fd);
	EXPECT_EQ(outcome(dup3(server.fd, server.fd, 0)), -EINVAL);
	EXPECT_EQ(outcome(dup3(client.fd, server.fd, O_APPEND)), -EINVAL);
	EXPECT_EQ(outcome(dup2(999, server.fd)), -EBADF);
	EXPECT_EQ(outcome(dup2(server.fd, -1)), -EBADF);
	EXPECT_EQ(outcome(close_range(100, 3, 0)), -EINVAL);
	EXPECT_EQ(outcome(close_range(3, 100, 1 << 20)), -EINVAL);
	EXPECT_EQ(outcome(close_range(3, ~0U, CLOSE_RANGE_CLOEXEC)), 0);
	EXPECT_EQ(fcntl(server.fd, F_GETFD), FD_CLOEXEC);
	end_receive(&server, 100);
	ends_check_fast(&client, &server);
}

/* Shows that waking a sleeper still works, which is what Shunt's own descriptors are for. */
void check_wake_up(const end &client, const end &server)
{
	const Thread reader([&] { end_receive(&server, 10); });

	reader.await_blocked();
	end_send_fast(&client, 10);
}

TEST_F(Descriptors, ClosingAllOthersLeavesConnectionsFast)
{
	const int first = std::max(client.fd, server.fd) + 1;

	check_wake_up(client, server);
	closefrom(first);
	check_wake_up(client, server);
	MUST(close_range((unsigned int)first, ~0U, 0));
	check_wake_up(client, server);
	for (int fd = first; fd < 5000; fd++)
		ASSERT_EQ(outcome(close(fd)), -EBADF) << fd;
	check_wake_up(client, server);
}

TEST_F(Descriptors, AnyNumberCanBeTakenByDup2)
{
	const int null = MUST(open("/dev/null", O_RDONLY));
	rlimit limit{};

	check_wake_up(client, server);
	MUST(getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = limit.rlim_max;
	MUST(setrlimit(RLIMIT_NOFILE, &limit));
	for (int fd = 20; fd < (int)std::min<rlim_t>(limit.rlim_cur, 4200); fd++) {
		ASSERT_EQ(outcome(dup2(null, fd)), fd);
		ASSERT_EQ(outcome(close(fd)), 0);
	}
	check_wake_up(client, server);
}

TEST_F(Descriptors, NoneIsSpentPerConnectionOrTakesALowNumber)
{
	const size_t count = test_scaled(64);

	check_wake_up(client, server);

	const size_t before = folder_size("/proc/self/fd");

	for (size_t i = 0; i < count; i++) {
		const int last = server.fd;

		ends_connect(&client, &server);
		ends_make_fast(&client, &server);
		ASSERT_EQ(server.fd, last + 2);
	}
	/* An offer that has been taken up may be tidied away a little later. */
	AWAIT((check_wake_up(client, server), folder_size("/proc/self/fd") <= before + 2 * count));
}

TEST_F(Descriptors, LimitStaysAsSetWhileAnotherThreadUpgrades)
{
	rlimit wanted{}, found{};
	size_t surprises = 0;

	MUST(getrlimit(RLIMIT_NOFILE, &wanted));
	wanted.rlim_cur = 200;
	MUST(setrlimit(RLIMIT_NOFILE, &wanted));

	const Thread upgrader([] {
		for (size_t i = 0; i < test_scaled(48); i++) {
			end a, b;

			ends_connect(&a, &b);
			ends_make_fast(&a, &b);
			end_close(&a);
			end_close(&b);
		}
	});

	while (!upgrader.finished()) {
		MUST(getrlimit(RLIMIT_NOFILE, &found));
		surprises += found.rlim_cur != wanted.rlim_cur;
		wanted.rlim_cur ^= 1;
		MUST(setrlimit(RLIMIT_NOFILE, &wanted));
		MUST(prlimit(0, RLIMIT_NOFILE, nullptr, &found));
		surprises += found.rlim_cur != wanted.rlim_cur;
		MUST(syscall(SYS_prlimit64, 0, RLIMIT_NOFILE, nullptr, &found));
		surprises += found.rlim_cur != wanted.rlim_cur;
	}
	EXPECT_EQ(surprises, 0U);
}

TEST_F(Descriptors, ReplacingOneFastSocketByAnotherEndsOnlyTheFirst)
{
	end a, b;

	ends_connect(&a, &b);
	ends_make_fast(&a, &b);
	end_send_fast(&server, 100);
	end_deliver(&a, &b, 100);
	b.fd = MUST(dup2(b.fd, server.fd));
	end_receive_to_eof(&client);
	end_receive(&b, 100);
	ends_check_fast(&a, &b);
}

using Printer = Descriptor;

TEST_P(Printer, KeepsItsPlaceInTheStream)
{
	char text[9] = "";

	for (int round = 0; round < 30; round++) {
		ASSERT_EQ(write(client.fd, "<", 1), 1);
		MUST(GetParam().on(client.fd));
		ASSERT_EQ(write(client.fd, ">", 1), 1);
		ASSERT_EQ(recv(server.fd, text, 8, MSG_WAITALL), 8);
		ASSERT_STREQ(text, "<text 7>");
		end_send(&server, 1);
		end_receive(&client, 1);
	}
}

long print_list(bool fortified, int fd, const char *format, ...)
{
	va_list values;

	va_start(values, format);

	const int size =
		fortified ? __vdprintf_chk(fd, 1, format, values) : vdprintf(fd, format, values);

	va_end(values);
	return size;
}

long print_through_stream(int fd)
{
	static FILE *const stream = fdopen(dup(fd), "w");

	fputs("text 7", stream);
	return fflush(stream);
}

long print_through_stdout(int fd)
{
	static const int redirected = dup2(fd, STDOUT_FILENO);

	printf("text %d", 7 * redirected);
	return fflush(stdout);
}

const Call printers[] = {
	CALL(dprintf, dprintf(fd, "text %d", 7)),
	CALL(dprintf_chk, __dprintf_chk(fd, 1, "text %d", 7)),
	CALL(vdprintf, print_list(false, fd, "text %d", 7)),
	CALL(vdprintf_chk, print_list(true, fd, "text %d", 7)),
	CALL(fdopen, print_through_stream(fd)),
	CALL(standard_output, print_through_stdout(fd)),
};

INSTANTIATE_TEST_SUITE_P(Stdio, Printer, testing::ValuesIn(printers), ByName());

TEST_F(Descriptors, CopyTakenThroughAPidfdSharesTheStream)
{
	const long process = syscall(SYS_pidfd_open, getpid(), 0);
	end copy = server;

	end_deliver(&client, &server, 200);
	copy.fd = static_cast<int>(syscall(SYS_pidfd_getfd, process, server.fd, 0));
	if (copy.fd < 0)
		case_skip("pidfd_getfd is not to be had");
	end_receive(&copy, 100);
	end_close(&server);
	end_receive(&copy, 100);
	ends_make_fast(&client, &copy);
}
} // namespace
