/* The latency profile's thread: what it spares the program's threads, and that it hinders none. */
#include <glob.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include <fstream>
#include <string>

#include "wait/waiters.h"

namespace
{
constexpr int MESSAGES = 1000000;

/* The folder of each thread, with a slash. GCC 8 has std::filesystem only in a library apart. */
std::vector<std::string> task_folders()
{
	glob_t found;

	CHECK_EQ(glob("/proc/self/task/*/", 0, nullptr, &found), 0);

	std::vector<std::string> folders(found.gl_pathv, found.gl_pathv + found.gl_pathc);

	globfree(&found);
	return folders;
}

/* Its id, or 0. */
pid_t find_control_thread()
{
	for (const std::string &task : task_folders()) {
		std::string name;

		std::ifstream(task + "comm") >> name;
		if (name == "shunt-control")
			return std::stoi(task.substr(strlen("/proc/self/task/")));
	}
	return 0;
}

class ShmControl : public testing::Test
{
protected:
	void SetUp() override
	{
		case_restart_with("SHUNT_PROFILE=latency", nullptr);
		ends_connect(&client, &server);
		AWAIT(!test_has_shunt() || find_control_thread());
	}

	/* With no call on either socket but a poll, which shows how it is waited for. */
	void idle_until_linked() const
	{
		for (const int fd : { client.fd, server.fd })
			net_readiness(fd);
		for (const int fd : { client.fd, server.fd })
			AWAIT(!test_has_shunt() || !strcmp(status_of(fd).reason, "switching"));
	}

	/* Both rings are mapped at both ends. */
	static void await_resident_rings()
	{
		AWAIT(!test_has_shunt() || process_status("RssShmem") >= 4 * 1024);
	}

	/* A thread that has lost its CPU for long, or whose helper has, may look for itself. */
	void expect_no_system_call(const std::function<void()> &round) const
	{
		const int rounds = test_has_shunt() ? MESSAGES : 100;

		idle_until_linked();
		await_resident_rings();
		ends_check_fast(&client, &server);
		call_count_start();
		for (int i = 0; i < rounds / 10; i++)
			round();

		const uint64_t before = call_count(), start = time_now_ms();

		for (int i = 0; i < rounds; i++)
			round();

		const uint64_t calls = call_count() - before;

		RecordProperty("calls", (int)calls);
		if (test_has_shunt())
			EXPECT_LE(calls, (time_now_ms() - start) / 50);
		else
			EXPECT_GE(calls, (uint64_t)rounds);
	}

	end client{}, server{};
};

TEST_F(ShmControl, AnUpgradeWhileIdleRepeatsNoEdge)
{
	for (int round = 0; round < 20; round++) {
		const int listener = net_listen(NET_IPV4);
		const Epoll set;
		const int near = net_connect(NET_IPV4, net_port(listener));

		set.add(near, EPOLLIN | EPOLLOUT | EPOLLET);

		const int far = MUST(accept(listener, nullptr, nullptr));
		Epoll::Events told;

		/* Both before any wait: behind an unread event, Shunt cannot see what was told. */
		set.add(far, EPOLLIN | EPOLLOUT | EPOLLET);
		while (told.size() < 2)
			for (const auto &event : set.wait(-1))
				ASSERT_TRUE(told.insert(event).second);
		ASSERT_EQ(told, (Epoll::Events{ { near, EPOLLOUT }, { far, EPOLLOUT } }));
		for (const int fd : { near, far })
			while (test_has_shunt() && strcmp(status_of(fd).reason, "switching") != 0)
				ASSERT_EQ(set.wait(1), Epoll::Events{});
		ASSERT_EQ(set.wait(0), Epoll::Events{});
		MUST(write(far, "x", 1));
		ASSERT_EQ(set.wait(-1), (Epoll::Events{ { near, EPOLLIN | EPOLLOUT } }));
		for (const int fd : { near, far, listener, set.fd })
			close(fd);
	}
}

TEST_F(ShmControl, MakesTheFirstMessageFast)
{
	idle_until_linked();
	ends_check_fast(&client, &server);
}

TEST_F(ShmControl, LeavesNoSystemCallToMessages)
{
	expect_no_system_call([&] {
		end_send(&client, 8);
		end_receive(&server, 8);
	});
}

TEST_F(ShmControl, LeavesNoSystemCallToAnIdleLoop)
{
	expect_no_system_call(
		[&] { CHECK_EQ(outcome(end_try_receive(&server, 8, MSG_DONTWAIT)), -EAGAIN); });
}

TEST_F(ShmControl, LeavesNoSystemCallToAnIdleEpollLoop)
{
	const Epoll set;
	epoll_event event;

	set.add(server.fd, EPOLLIN);
	expect_no_system_call([&] { CHECK_EQ(epoll_wait(set.fd, &event, 1, 0), 0); });
}

TEST_F(ShmControl, LeavesNoPageFaultToMessages)
{
	static char bytes[32 * KiB];
	rusage before, after;
	const auto pass_through_ring = [&](int pieces) {
		for (int i = 0; i < pieces; i++)
			CHECK_EQ(send(client.fd, bytes, sizeof(bytes), 0), sizeof(bytes));
		for (int i = 0; i < pieces; i++)
			CHECK_EQ(recv(server.fd, bytes, sizeof(bytes), MSG_WAITALL), sizeof(bytes));
	};

	if (!test_has_shunt() || test_is_sanitized())
		case_skip("counts the faults on Shunt's rings");
	idle_until_linked();
	await_resident_rings();
	pass_through_ring(1);

	const traffic earlier = traffic_of(client.fd);

	MUST(getrusage(RUSAGE_THREAD, &before));
	pass_through_ring(30);
	MUST(getrusage(RUSAGE_THREAD, &after));
	EXPECT_EQ(after.ru_minflt - before.ru_minflt, 0);
	traffic_check_sent(client.fd, &earlier, 30 * sizeof(bytes));
}

TEST_F(ShmControl, TellsAnIdleLoopOfAPeersDeath)
{
	const int listener = net_listen(NET_IPV4);
	const pid_t peer = peer_start(PEER_SHUNT, "connect %d follow echo", net_port(listener));
	const end own = { net_accept(listener), nullptr, nullptr };
	long result = -EAGAIN;
	char byte;

	end_make_fast(&own, true);
	for (int turn = 0; result == -EAGAIN; turn++) {
		if (turn == 10000)
			kill(peer, SIGKILL);
		result = outcome(recv(own.fd, &byte, 1, MSG_DONTWAIT));
	}
	EXPECT_EQ(result, 0);
	EXPECT_EQ(child_wait(peer), -SIGKILL);
}

TEST_F(ShmControl, MakesWayForACallThatNeedsOneThread)
{
	if (test_is_sanitized() || child_wait(in_child([] { _exit(!!unshare(CLONE_NEWUSER)); })))
		case_skip("no user namespace can be made here");
	ends_make_fast(&client, &server);
	EXPECT_EQ(outcome(unshare(CLONE_NEWUSER)), 0);
	ends_exchange(&client, &server);
}

TEST_F(ShmControl, DoesNotOutliveTheProgramsLastThread)
{
	const pid_t child = fork();

	if (!child) {
		/* Google Test would catch the unwinding. */
		ends_connect(&client, &server);
		AWAIT(!test_has_shunt() || find_control_thread());
		KERNEL_CALL(SYS_exit, 0);
	}
	EXPECT_EQ(child_wait(child), 0);
}

void exit_with_what_the_thread_lacks()
{
	pthread_attr_t attributes;
	size_t stack = 0;
	sigset_t mask;

	pthread_getattr_np(pthread_self(), &attributes);
	pthread_attr_getstacksize(&attributes, &stack);
	pthread_sigmask(SIG_BLOCK, nullptr, &mask);
	_exit(8 + (stack < MiB) + 2 * sigismember(&mask, SIGALRM));
}

TEST_F(ShmControl, LeavesExitHandlersAnOrdinaryThread)
{
	pid_t child = 0;

	/* The child's one thread then ends by returning, which needs no unwinding. */
	Thread([&] {
		child = fork();
		if (!child) {
			ends_connect(&client, &server);
			atexit(exit_with_what_the_thread_lacks);
		}
	}).join();
	EXPECT_EQ(child_wait(child), 8);
}

TEST_F(ShmControl, DoesNotOutliveItWithoutProc)
{
	process_require_root();

	const pid_t child = fork();

	if (!child) {
		ends_connect(&client, &server);
		MUST(chroot("/proc/sys"));
		usleep(150000);
		ends_connect(&client, &server);
		syscall(SYS_exit, 7);
	}
	EXPECT_EQ(child_wait(child), 7);
}

TEST_F(ShmControl, KeepsNothingThatTheProgramGivesUp)
{
	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	for (const std::string &task : task_folders()) {
		std::ifstream status(task + "status");

		for (std::string line; std::getline(status, line);)
			EXPECT_NE(line, "NoNewPrivs:\t0");
	}
}

TEST_F(ShmControl, IsNotStartedUnderAFilter)
{
	const long calls[] = { SYS_sched_setaffinity, SYS_sched_setscheduler };
	call_filter filter;

	call_filter_init(&filter, calls, std::size(calls), SECCOMP_RET_KILL_PROCESS,
			 SECCOMP_RET_ALLOW);
	EXPECT_EQ(child_wait(in_child([&] {
			  MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
			  MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter.program));
			  ends_connect(&client, &server);
			  ends_make_fast(&client, &server);
		  })),
		  0);
}

/* To start a thread takes malloc's lock, which the interrupted code may hold. */
TEST_F(ShmControl, IsNotStartedInASignalHandler)
{
	EXPECT_EQ(child_wait(in_child([] {
			  const long threads = process_status("Threads");

			  signal(SIGUSR1, [](int) { net_listen(NET_IPV4); });
			  raise(SIGUSR1);
			  EXPECT_EQ(process_status("Threads"), threads);
			  net_listen(NET_IPV4);
			  EXPECT_EQ(process_status("Threads") > threads, test_has_shunt());
		  })),
		  0);
}

TEST_F(ShmControl, LeavesPcloseItsStatus)
{
	EXPECT_EQ(pclose(popen("exit 5", "r")), W_EXITCODE(5, 0));
}

TEST_F(ShmControl, TakesNoNumberAndDelaysNoClose)
{
	const int listener = net_listen(NET_IPV4), lowest = MUST(dup(0));

	close(lowest);
	for (int round = 0; round < 300; round++) {
		const int near = net_connect(NET_IPV4, net_port(listener));
		const int far = net_accept(listener);
		char byte;

		ASSERT_EQ(near, lowest);
		usleep(round % 30 * 10);
		close(near);
		ASSERT_EQ(KERNEL_CALL(SYS_fcntl, near, F_GETFD), -EBADF);
		ASSERT_EQ(recv(far, &byte, 1, 0), 0);
		close(far);
	}
}

TEST_F(ShmControl, TakesNoSignal)
{
	sigset_t user;

	sigemptyset(&user);
	sigaddset(&user, SIGUSR1);
	MUST(sigprocmask(SIG_BLOCK, &user, nullptr));
	MUST(kill(getpid(), SIGUSR1));
	ends_make_fast(&client, &server);
	EXPECT_EQ(sigwaitinfo(&user, nullptr), SIGUSR1);
}

TEST_F(ShmControl, StartsAnewInAChild)
{
	EXPECT_EQ(child_wait(in_child([&] {
			  ends_connect(&client, &server);
			  idle_until_linked();
			  ends_check_fast(&client, &server);
		  })),
		  0);
}

TEST(ShmControlThread, RunsOnItsCpu)
{
	cpu_set_t cpus;
	end client, server;

	MUST(sched_getaffinity(0, sizeof(cpus), &cpus));
	if (!test_has_shunt() || !CPU_ISSET(0, &cpus))
		case_skip("needs Shunt, and CPU 0");
	case_restart_with("SHUNT_CONTROL_THREAD=true", "SHUNT_CONTROL_CPU=0", nullptr);
	ends_connect(&client, &server);
	AWAIT(find_control_thread());
	MUST(sched_getaffinity(find_control_thread(), sizeof(cpus), &cpus));
	EXPECT_TRUE(CPU_COUNT(&cpus) == 1 && CPU_ISSET(0, &cpus));
}

using ShmDefaultProfile = Fast;

TEST_F(ShmDefaultProfile, StartsNoThread)
{
	EXPECT_EQ(find_control_thread(), 0);
}
} // namespace
