/* Calls and waits that go round the wrappers either reach them or keep the socket on the kernel. */
/* With older headers, this must come before the kernel's. */
#include <sys/mount.h>

#include <gnu/lib-names.h>
#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>

#include <atomic>

#include "wait/waiters.h"

namespace
{
constexpr size_t SIZE = 100;
/* IOCB_CMD_POLL, which the headers of Linux 4.18 lack. */
constexpr uint16_t AIO_POLL = 5;

void *checked(void *pointer)
{
	CHECK(pointer);
	return pointer;
}

void *libc()
{
	return checked(dlopen(LIBC_SO, RTLD_NOW));
}

void install_filter(long refused, int error)
{
	call_filter filter;

	call_filter_init(&filter, &refused, 1, SECCOMP_RET_ERRNO | (uint32_t)error,
			 SECCOMP_RET_ALLOW);
	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter.program));
}

/* A way to find read or write. */
struct Binding {
	const char *name;
	void *(*find)(const std::string &function);
	const char *reason;
};

#ifdef __x86_64__
#define FIRST_VERSION "GLIBC_2.2.5"
#else
#define FIRST_VERSION "GLIBC_2.17"
#endif

void *in_plugin(void *plugin, const std::string &function)
{
	return dlsym(checked(plugin), ("plugin_" + function).c_str());
}

const Binding bindings[] = {
	{ "libc_handle", [](auto &name) { return dlsym(libc(), name.c_str()); }, nullptr },
	{ "other_handle", [](auto &name) { return dlsym(dlopen(LIBM_SO, RTLD_NOW), name.c_str()); },
	  nullptr },
	{ "dlvsym", [](auto &name) { return dlvsym(libc(), name.c_str(), FIRST_VERSION); },
	  nullptr },
	{ "dlvsym_default",
	  [](auto &name) { return dlvsym(RTLD_DEFAULT, name.c_str(), FIRST_VERSION); }, nullptr },
	{ "deepbind",
	  [](auto &name) {
		  return in_plugin(dlopen(test_file("plugin.so"), RTLD_LAZY | RTLD_DEEPBIND), name);
	  },
	  nullptr },
	{ "dlmopen",
	  [](auto &name) {
		  static void *const plugin =
			  dlmopen(LM_ID_NEWLM, test_file("plugin.so"), RTLD_NOW);

		  return in_plugin(plugin, name);
	  },
	  "unseen_calls" },
	{ "read_only_libc",
	  [](auto &name) {
		  install_filter(SYS_mprotect, EACCES);
		  return dlsym(libc(), name.c_str());
	  },
	  "unseen_calls" },
};

class Bound : public Fast, public testing::WithParamInterface<Binding>
{
protected:
	template <class Function> Function *find(Function *, const char *name)
	{
		return reinterpret_cast<Function *>(checked(GetParam().find(name)));
	}

	void check_path()
	{
		if (GetParam().reason)
			status_check_reason(client.fd, GetParam().reason);
		else
			ends_check_fast(&client, &server);
	}

	char data[SIZE];
};

TEST_P(Bound, WriteKeepsItsPlace)
{
	const auto other_write = find(write, "write");

	for (int round = 0; round < 20; round++) {
		end_send(&client, SIZE);
		end_prepare(&client, data, SIZE);
		ASSERT_EQ(other_write(client.fd, data, SIZE), (long)SIZE);
		end_sent(&client, SIZE);
	}
	end_receive(&server, 40 * SIZE);
	check_path();
}

TEST_P(Bound, ReadGetsWhatWasSentBefore)
{
	end_deliver(&client, &server, SIZE);

	const auto other_read = find(read, "read");

	net_set_timeout(server.fd, SO_RCVTIMEO, 10000000);
	ASSERT_EQ(outcome(other_read(server.fd, data, SIZE)), (long)SIZE);
	end_received(&server, data, SIZE);
	ends_exchange(&client, &server);
	check_path();
}

INSTANTIATE_TEST_SUITE_P(Loader, Bound, testing::ValuesIn(bindings), ByName());

using Loader = Fast;

TEST_F(Loader, NumberClosedThroughLibcsHandleGoesToAFile)
{
	const int number = client.fd;

	MUST(reinterpret_cast<decltype(&close)>(dlsym(libc(), "close"))(number));
	ASSERT_EQ(KERNEL_CALL(SYS_dup3, MUST(KERNEL_CALL(SYS_memfd_create, "file", 0)), 100, 0),
		  100);
	KERNEL_CALL(SYS_dup3, 100, number, 0);
	ASSERT_EQ(write(number, "private", 7), 7);
	EXPECT_EQ(lseek(number, 0, SEEK_END), 7);
	end_receive_to_eof(&server);
}

TEST_F(Loader, LibcsHandleGivesWhatTheProgramIsBoundTo)
{
	for (const char *name : { "poll", "__poll_chk", "epoll_wait", "sendmmsg", "dup2", "fcntl64",
				  "execve", "posix_spawn", "syscall", "sigaction", "getpid" })
		EXPECT_EQ(dlsym(libc(), name), dlsym(RTLD_DEFAULT, name)) << name;
}

TEST_F(Loader, LookUpsStillDependOnTheirCaller)
{
	/* For a caller inside Shunt, the next would be libc's own. */
	EXPECT_EQ(dlsym(RTLD_NEXT, "shunt_api") != nullptr, test_has_shunt());
	EXPECT_NE(dlopen("$ORIGIN/plugin.so", RTLD_NOW), nullptr);
	EXPECT_EQ(dlsym(libc(), "no_such_function"), nullptr);
	EXPECT_NE(dlerror(), nullptr);
}

TEST_F(Loader, ChildOfAForkBesideLoadsAndLookUpsCanLookUpToo)
{
	void *const handles[] = { libc(), dlopen("libm.so.6", RTLD_NOW) };
	std::atomic<bool> done{ false };
	const Thread other([&] {
		for (size_t i = 0; !done; i++)
			CHECK(dlsym(i % 2 ? handles[0] : dlopen("libm.so.6", RTLD_NOW), "getpid"));
	});

	for (int i = 0; i < (test_path() == SHUNT_PATH_RDMA ? 10 : 100) && !HasFailure(); i++)
		EXPECT_EQ(child_wait(in_child([&] {
				  alarm(10);
				  for (void *handle : handles)
					  CHECK(dlsym(handle, "getpid"));
			  })),
			  0);
	done = true;
}

class Vetting : public testing::Test
{
protected:
	void SetUp() override
	{
		ends_connect(&client, &server);
	}

	/* Whichever end hears of the link first gives it up, and may be the only one to say why. */
	void expect_reason(const char *reason)
	{
		AWAIT((ends_exchange(&client, &server),
		       !test_has_shunt() || !strcmp(status_of(client.fd).reason, reason) ||
			       !strcmp(status_of(server.fd).reason, reason)));
		for (int round = 0; round < 20; round++)
			ends_exchange(&client, &server);
		EXPECT_EQ(traffic_of(client.fd).fast_sent, 0U);
	}

	void add_unseen(int set) const
	{
		epoll_event event = { EPOLLIN, {} };

		MUST(KERNEL_CALL(SYS_epoll_ctl, set, EPOLL_CTL_ADD, server.fd, &event));
	}

	void expect_events(int set)
	{
		for (int round = 0; round < 50; round++) {
			epoll_event event;

			end_send(&client, SIZE);
			ASSERT_EQ(KERNEL_CALL(SYS_epoll_pwait, set, &event, 1, 10000), 1);
			end_receive(&server, SIZE);
		}
	}

	void check_registration_in_libcs_set()
	{
		const Epoll set;
		end a, b;

		add_unseen(set.fd);
		expect_reason("unseen_calls");
		expect_events(set.fd);
		ends_connect(&a, &b);
		ends_make_fast(&a, &b);
	}

	static int require_ring(long result)
	{
		if (result < 0)
			case_skip("io_uring is not allowed here");
		return (int)result;
	}

	end client{}, server{};
	io_uring_params parameters{};
};

TEST_F(Vetting, EpollSetKeepsSocketsOnTheKernelUntilItCloses)
{
	const int set = MUST(KERNEL_CALL(SYS_epoll_create1, 0));

	expect_reason("unseen_calls");
	add_unseen(set);
	expect_events(set);
	MUST(KERNEL_CALL(SYS_close, set));
	ends_make_fast(&client, &server);
}

TEST_F(Vetting, RegistrationKeepsOnlyItsSocketOnTheKernel)
{
	check_registration_in_libcs_set();
}

TEST_F(Vetting, RegistrationIsFoundWhereKcmpIsForbidden)
{
	install_filter(SYS_kcmp, EPERM);
	check_registration_in_libcs_set();
}

TEST_F(Vetting, RingKeepsSocketsOnTheKernel)
{
	require_ring(KERNEL_CALL(SYS_io_uring_setup, 4, &parameters));
	expect_reason("io_uring");
}

TEST_F(Vetting, SetAndRingAreFoundWithoutProc)
{
	install_filter(SYS_readlinkat, EPERM);

	const int set = MUST(KERNEL_CALL(SYS_epoll_create1, 0));

	expect_reason("unseen_calls");
	require_ring(KERNEL_CALL(SYS_io_uring_setup, 4, &parameters));
	MUST(KERNEL_CALL(SYS_close, set));
	expect_reason("io_uring");
}

/* A poll takes this file's event, and makes a pipe wake its reader at every write. */
TEST_F(Vetting, StartOfAProgramPollsNoInheritedFile)
{
	if (unshare(CLONE_NEWNS))
		case_skip("no permission to make a mount namespace");
	MUST(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr));

	pollfd mounts = { MUST(open("/proc/self/mounts", O_RDONLY)), POLLPRI, 0 };

	MUST(mount("none", "/dev/shm", "tmpfs", 0, nullptr));
	ASSERT_EQ(child_wait(peer_start(PEER_SHUNT, "use %d", mounts.fd)), 0);
	EXPECT_EQ(poll(&mounts, 1, 0), 1);
}

TEST_F(Vetting, FilterThatIsRefusedLeavesTheRingsBarrier)
{
	sock_filter no_return = BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0);
	const sock_fprog invalid = { 1, &no_return };

	MUST(close(require_ring(syscall(SYS_io_uring_setup, 4, &parameters))));
	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	ASSERT_EQ(outcome(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &invalid)), -EINVAL);
	ends_connect(&client, &server);
	ends_settle_on_kernel(&client, &server, "io_uring");
}

TEST_F(Vetting, RingThatIsSetUpLateFindsTheUnreadBytes)
{
	char data[2 * SIZE];

	ends_make_fast(&client, &server);
	end_deliver(&client, &server, SIZE);
	require_ring(syscall(SYS_io_uring_setup, 4, &parameters));
	end_send(&client, SIZE);
	net_set_timeout(server.fd, SO_RCVTIMEO, 10000000);
	ASSERT_EQ(KERNEL_CALL(SYS_recvfrom, server.fd, data, 2 * SIZE, MSG_WAITALL),
		  2 * (long)SIZE);
	end_received(&server, data, 2 * SIZE);
	ends_exchange(&client, &server);
}

class LinuxAio : public Fast
{
protected:
	void SetUp() override
	{
		if (syscall(SYS_io_setup, 4, &context))
			case_skip("Linux AIO is not allowed here");
		Fast::SetUp();
	}

	void submit(uint16_t operation, int fd, uint64_t buffer, size_t size = 0)
	{
		iocb *list = &request;

		request = {};
		request.aio_data = 42;
		request.aio_lio_opcode = operation;
		request.aio_fildes = (uint32_t)fd;
		request.aio_buf = buffer;
		request.aio_nbytes = size;
		ASSERT_EQ(outcome(syscall(SYS_io_submit, context, 1L, &list)), 1);
		EXPECT_EQ(request.aio_fildes, (uint32_t)fd);
	}

	long result() const
	{
		timespec limit = { 10, 0 };
		io_event event;

		CHECK_EQ(syscall(SYS_io_getevents, context, 1L, 1L, &event, &limit), 1);
		CHECK(event.data == 42 && event.obj == (uintptr_t)&request);
		return event.res;
	}

	aio_context_t context = 0;
	iocb request{};
	char data[SIZE];
};

TEST_F(LinuxAio, WriteKeepsItsPlace)
{
	for (int round = 0; round < 20; round++) {
		end_send(&client, SIZE);
		end_prepare(&client, data, SIZE);
		submit(IOCB_CMD_PWRITE, client.fd, (uintptr_t)data, SIZE);
		ASSERT_EQ(result(), (long)SIZE);
		end_sent(&client, SIZE);
	}
	end_receive(&server, 40 * SIZE);
}

TEST_F(LinuxAio, ReadTakesTheNextBytes)
{
	const iovec parts[] = { { data, 7 }, { nullptr, 0 }, { data + 7, SIZE - 7 } };

	net_set_timeout(server.fd, SO_RCVTIMEO, 10000000);
	end_deliver(&client, &server, 2 * SIZE);
	for (int round = 0; round < 6; round++) {
		if (round % 2)
			submit(IOCB_CMD_PREADV, server.fd, (uintptr_t)parts, 3);
		else
			submit(IOCB_CMD_PREAD, server.fd, (uintptr_t)data, SIZE);
		ASSERT_EQ(result(), (long)SIZE);
		end_received(&server, data, SIZE);
		end_send(&client, SIZE);
	}
}

TEST_F(LinuxAio, PollReportsBytesSentBeforeAndAfter)
{
	end_deliver(&client, &server, SIZE);
	submit(AIO_POLL, server.fd, POLLIN);
	EXPECT_TRUE(result() & POLLIN);
	end_receive(&server, SIZE);
	submit(AIO_POLL, server.fd, POLLIN);
	end_send(&client, SIZE);
	EXPECT_TRUE(result() & POLLIN);
	end_receive(&server, SIZE);
}

TEST_F(LinuxAio, PollOfAnEpollSetReportsItsSockets)
{
	const Epoll set;

	set.add(server.fd, EPOLLIN);
	for (const bool sent_before : { true, false }) {
		if (sent_before)
			end_deliver(&client, &server, SIZE);
		submit(AIO_POLL, set.fd, POLLIN);
		if (!sent_before)
			end_send(&client, SIZE);
		EXPECT_TRUE(result() & POLLIN);
		EXPECT_EQ(set.wait(0).count(server.fd), 1U);
		end_receive(&server, SIZE);
	}
}

TEST_F(LinuxAio, OnAFileLeavesSocketsFast)
{
	submit(IOCB_CMD_PWRITE, MUST(memfd_create("file", 0)), (uintptr_t) "x", 1);
	EXPECT_EQ(result(), 1);
	ends_check_fast(&client, &server);
}
} // namespace
