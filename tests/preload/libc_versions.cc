/* What differs between the versions of glibc. tools/check sysroots runs these under each. */
#include <aio.h>
#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <linux/seccomp.h>
#include <pty.h>
#include <resolv.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "harness/cases.h"

namespace
{
using LibcVersions = Fast;
using Loader = Fast;

template <class Function> Function *required(const char *name)
{
	return reinterpret_cast<Function *>(libc_require(name));
}

int spawn_shell(int *pidfd, const char *command)
{
	const char *const arguments[] = { "sh", "-c", command, nullptr };

	return required<decltype(posix_spawn)>("pidfd_spawnp")(
		pidfd, "sh", nullptr, nullptr, const_cast<char *const *>(arguments), environ);
}

void refuse(std::initializer_list<long> calls)
{
	call_filter filter;

	call_filter_init(&filter, calls.begin(), calls.size(), SECCOMP_RET_ERRNO | ENOSYS,
			 SECCOMP_RET_ALLOW);
	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter.program));
}

TEST_F(Loader, HandleOfEachOfLibcsLibrariesGivesTheWrappers)
{
	const std::pair<const char *, const char *> homes[] = {
		{ LIBPTHREAD_SO, "write" }, { LIBPTHREAD_SO, "pthread_sigmask" },
		{ LIBDL_SO, "dlsym" },	    { LIBRT_SO, "aio_read" },
		{ LIBUTIL_SO, "openpty" },  { LIBC_SO, "write" }
	};

	for (const auto &[library, name] : homes) {
		void *const found = dlsym(dlopen(library, RTLD_NOW), name);
		Dl_info home = {};

		ASSERT_TRUE(found && dladdr(found, &home)) << name;
		if (test_has_shunt()) {
			EXPECT_STREQ(basename(home.dli_fname), "libshunt.so") << name;
		}
	}
	ends_check_fast(&client, &server);
}

TEST_F(LibcVersions, FunctionsOfLibrtAndLibutilWork)
{
	const std::string name = "/shunt-test-" + std::to_string(getpid());
	int master, terminal;

	MUST(shm_open(name.c_str(), O_CREAT | O_EXCL | O_RDWR, 0600));
	MUST(shm_unlink(name.c_str()));
	MUST(openpty(&master, &terminal, nullptr, nullptr, nullptr));
	EXPECT_TRUE(isatty(terminal));
	ends_check_fast(&client, &server);
}

/* Before 2.34, libresolv opens its socket by an ordinary call, and closes it inside libc. */
TEST_F(LibcVersions, ResolversSocketLeavesNothingOnItsNumber)
{
	void *const library = dlopen(LIBRESOLV_SO, RTLD_NOW);
	auto *const query = reinterpret_cast<decltype(&res_nquery)>(
		dlsym(library, "res_nquery") ?: dlsym(library, "__res_nquery"));
	const int name_server = net_socket(NET_IPV4, SOCK_DGRAM);
	const net_address address = net_address_for(NET_IPV4, net_bind(name_server, NET_IPV4, 0));
	struct __res_state resolver = {};
	unsigned char message[512];

	ASSERT_TRUE(query);
	ASSERT_EQ(res_ninit(&resolver), 0);
	resolver.nscount = resolver.retry = resolver.retrans = 1;
	memcpy(resolver.nsaddr_list, &address.storage, sizeof(resolver.nsaddr_list[0]));
	EXPECT_EQ(query(&resolver, "name.test", ns_c_in, ns_t_a, message, sizeof(message)), -1);
	ASSERT_GT(recv(name_server, message, sizeof(message), MSG_DONTWAIT), 0);

	/* As libc opens a file for itself. */
	const int file = MUST(KERNEL_CALL(SYS_openat, AT_FDCWD, "/dev/zero", O_RDWR));

	EXPECT_EQ(outcome(read(file, message, 1)), 1);
}

/* The oldest version would have a shell run it. */
TEST_F(LibcVersions, SpawnRefusesAScriptWithoutAnInterpreter)
{
	const int script = MUST(memfd_create("script", 0));
	std::string path = "/proc/self/fd/" + std::to_string(script);
	char *const arguments[] = { path.data(), nullptr };
	pid_t child;

	ASSERT_EQ(write(script, "exit 0\n", 7), 7);
	EXPECT_EQ(posix_spawn(&child, path.c_str(), nullptr, nullptr, arguments, environ), ENOEXEC);
	EXPECT_EQ(posix_spawnp(&child, path.c_str(), nullptr, nullptr, arguments, environ),
		  ENOEXEC);
}

/* The oldest version would leave out each request's own notice. */
TEST_F(LibcVersions, ListedRequestGivesItsOwnNotice)
{
	const timespec patience = { 10, 0 };
	aiocb request = {}, *const list[] = { &request };
	sigset_t notice;
	char byte;

	sigemptyset(&notice);
	sigaddset(&notice, SIGUSR1);
	MUST(sigprocmask(SIG_BLOCK, &notice, nullptr));
	request.aio_fildes = MUST(open("/dev/zero", O_RDONLY));
	request.aio_lio_opcode = LIO_READ;
	request.aio_buf = &byte;
	request.aio_nbytes = 1;
	request.aio_sigevent.sigev_notify = SIGEV_SIGNAL;
	request.aio_sigevent.sigev_signo = SIGUSR1;
	MUST(lio_listio(LIO_WAIT, list, 1, nullptr));
	EXPECT_EQ(sigtimedwait(&notice, nullptr, &patience), SIGUSR1);
}

TEST_F(LibcVersions, PidfdSpawnGivesTheChildsDescriptorOrTheError)
{
	char *const arguments[] = { nullptr };
	int pidfd = -1;

	EXPECT_EQ(required<decltype(posix_spawn)>("pidfd_spawn")(
			  &pidfd, "/no/such/program", nullptr, nullptr, arguments, environ),
		  ENOENT);
	ASSERT_EQ(spawn_shell(&pidfd, "exit 7"), 0);
	EXPECT_EQ(fcntl(pidfd, F_GETFD), FD_CLOEXEC);
	EXPECT_EQ(child_wait_by_pidfd(pidfd), 7);
	ends_make_fast(&client, &server);
}

/* With one processor and its turn first, the child is often gone before the call returns. */
TEST_F(LibcVersions, PidfdSpawnSucceedsThoughChildrenAreReapedAtOnce)
{
	const sched_param none = {};
	cpu_set_t one;

	CPU_ZERO(&one);
	CPU_SET((size_t)MUST(sched_getcpu()), &one);
	MUST(sched_setaffinity(0, sizeof(one), &one));
	MUST(sched_setscheduler(0, SCHED_IDLE, &none));
	signal(SIGCHLD, SIG_IGN);
	for (int round = 0; round < 30; round++) {
		pollfd child = { -1, POLLIN, 0 };

		ASSERT_EQ(spawn_shell(&child.fd, "exit"), 0);
		ASSERT_EQ(poll(&child, 1, 30000), 1);
		ASSERT_TRUE(child.revents & POLLIN);
		MUST(close(child.fd));
	}
}

TEST_F(LibcVersions, PidfdSpawnStartsNothingOnAKernelWithoutPidfds)
{
	int pidfd = -1;

	libc_require("pidfd_spawnp");
	refuse({ SYS_pidfd_open, SYS_clone3, SYS_waitid });
	EXPECT_EQ(spawn_shell(&pidfd, "exit"), ENOSYS);
	EXPECT_EQ(outcome(waitpid(-1, nullptr, WNOHANG)), -ECHILD);
}

TEST_F(LibcVersions, PidfdGetfdGivesACopyThatSharesTheStream)
{
	const int process = required<int(pid_t, unsigned int)>("pidfd_open")(getpid(), 0);
	end copy = server;

	end_deliver(&client, &server, 200);
	copy.fd = MUST(required<int(int, int, unsigned int)>("pidfd_getfd")(process, server.fd, 0));
	end_receive(&copy, 100);
	end_close(&server);
	end_receive(&copy, 100);
	ends_make_fast(&client, &copy);
}

TEST_F(LibcVersions, ClosefromReachesEveryNumberWithoutCloseRange)
{
	auto *const close_from = required<void(int)>("closefrom");

	refuse({ SYS_close_range });
	for (int fd = 99; fd < 300; fd++)
		MUST(dup2(STDERR_FILENO, fd));
	close_from(100);
	for (int fd = 99; fd < 300; fd++)
		ASSERT_EQ(outcome(fcntl(fd, F_GETFD)), fd < 100 ? 0 : -EBADF) << fd;
}

/* Before 2.29, a spawn's dup2 onto the same number leaves it close-on-exec. */
TEST_F(LibcVersions, PopenWorksWhenItsPipeGetsTheNumberOfStandardInput)
{
	FILE *input;

	end_deliver(&client, &server, 100);
	MUST(fcntl(server.fd, F_SETFD, 0));
	MUST(close(STDIN_FILENO));
	input = popen("read status && exit $status", "w");
	ASSERT_TRUE(input);
	signal(SIGPIPE, SIG_IGN);
	fputs("5\n", input);
	EXPECT_EQ(pclose(input), W_EXITCODE(5, 0));
	end_receive(&server, 100);
}
} // namespace
