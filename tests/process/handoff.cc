/* Sockets that pass to another program, which may not run Shunt. */
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <wordexp.h>

#include <cinttypes>

#include "harness/cases.h"

namespace
{
/* Where the other program finds the socket. */
constexpr int TARGET = 9;

struct Launch {
	/* Runs the call in a forked child that has the socket at TARGET, and our environment. */
	int forked(const std::function<void()> &call)
	{
		return child_wait(in_child([&] {
			MUST(dup2(fd, TARGET));
			environ = command.envp;
			call();
			CASE_FAIL("exec: %m");
		}));
	}

	int vforked()
	{
		const pid_t child = vfork();

		if (!child) {
			dup2(fd, TARGET);
			close_range(3, TARGET - 1, 0);
			execve(command.argv[0], command.argv, command.envp);
			_exit(1);
		}
		return child_wait(child);
	}

	int spawned(decltype(&posix_spawn) spawn, int (*wait)(int) = child_wait)
	{
		posix_spawn_file_actions_t actions;
		pid_t child = -1;

		posix_spawn_file_actions_init(&actions);
		posix_spawn_file_actions_adddup2(&actions, fd, TARGET);
		CHECK_EQ(spawn(&child, command.argv[0], &actions, nullptr, command.argv,
			       command.envp),
			 0);
		posix_spawn_file_actions_destroy(&actions);
		return wait(child);
	}

	/* For calls that can only inherit. */
	int inheriting(const std::function<int()> &call) const
	{
		MUST(dup2(fd, TARGET));

		const int status = call();

		close(TARGET);
		return status;
	}

	int expanded() const
	{
		const std::string words = std::string("$(") + command.line + " && echo done)";
		wordexp_t result;

		return wordexp(words.c_str(), &result, WRDE_SHOWERR) || result.we_wordc != 1;
	}

	int passed()
	{
		int channel[2];
		pid_t child = -1;

		MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel));
		MUST(dup2(channel[1], TARGET));
		command.argv[1] = const_cast<char *>("take");
		CHECK_EQ(posix_spawn(&child, command.argv[0], nullptr, nullptr, command.argv,
				     command.envp),
			 0);
		close(TARGET);
		net_send_descriptor(channel[0], fd);
		return child_wait(child);
	}

	int fd;
	peer_command command;
	char *const *const argv = command.argv;
};

struct Way {
	const char *name;
	int (*run)(Launch &);
};

#define WAY(name, call)                                       \
	{                                                     \
#name, [](Launch & l) -> int { return call; } \
	}
#define EXEC(name, call) WAY(name, l.forked([&] { call; }))

// clang-format off
const Way ways[] = {
	EXEC(execve, execve(l.argv[0], l.argv, environ)),
	WAY(vfork, l.vforked()),
	WAY(posix_spawn, l.spawned(posix_spawn)),
	WAY(system, l.inheriting([&] { return system(l.command.line); })),
	WAY(scm_rights, l.passed()),
};

const Way rarer_ways[] = {
	EXEC(execv, execv(l.argv[0], l.argv)),
	EXEC(execvp, execvp(l.argv[0], l.argv)),
	EXEC(execvpe, execvpe(l.argv[0], l.argv, environ)),
	EXEC(execl, execl("/bin/sh", "sh", "-c", l.command.line, nullptr)),
	EXEC(execle, execle("/bin/sh", "sh", "-c", l.command.line, nullptr, environ)),
	EXEC(execlp, execlp("sh", "sh", "-c", l.command.line, nullptr)),
	EXEC(fexecve, fexecve(open(l.argv[0], O_RDONLY | O_CLOEXEC), l.argv, environ)),
	EXEC(execveat, execveat(AT_FDCWD, l.argv[0], l.argv, environ, 0)),
	EXEC(syscall_execve, syscall(SYS_execve, l.argv[0], l.argv, environ)),
	WAY(posix_spawnp, l.spawned(posix_spawnp)),
	WAY(pidfd_spawn, l.spawned(pidfd_spawn, child_wait_by_pidfd)),
	WAY(pidfd_spawnp, l.spawned(pidfd_spawnp, child_wait_by_pidfd)),
	WAY(wordexp, l.inheriting([&] { return l.expanded(); })),
	WAY(popen, l.inheriting([&] { return pclose(popen(l.command.line, "r")); })),
};
// clang-format on

/* Steps that tell tests/peer where the streams of an end stand. */
std::string positions(const end &own)
{
	char text[128];

	snprintf(text, sizeof(text), "in %" PRIu64 " %" PRIu64 " out %" PRIu64 " %" PRIu64,
		 own.in->seed, own.in->read, own.out->seed, own.out->written);
	return text;
}

class HandoffBase : public Remote
{
protected:
	/* The peer sends the bytes, and then does as the case says. */
	void start(size_t unread, const std::function<void(end &)> &then)
	{
		start_peer([&](end &other) {
			if (unread)
				end_send_fast(&other, unread);
			then(other);
		});
		MUST(fcntl(own.fd, F_SETFD, FD_CLOEXEC));
		AWAIT(net_count(own.fd, FIONREAD) == (int)unread);
	}

	/* Runs the steps in the other program, and counts the bytes that they move. */
	void hand(const Way &way, peer_kind kind, const char *actions, size_t read, size_t written)
	{
		Launch launch = { own.fd, {} };

		peer_command_init(&launch.command, kind, "use %d %s %s", TARGET,
				  positions(own).c_str(), actions);
		ASSERT_EQ(way.run(launch), 0);
		own.in->read += read;
		end_sent(&own, written);
	}
};

class Handoff : public HandoffBase, public testing::WithParamInterface<Way>
{
};

using EveryHandoff = Handoff;

TEST_P(EveryHandoff, PlainProgramReadsTheUnreadBytesAndCarriesOn)
{
	if (strstr(GetParam().name, "pidfd_spawn"))
		libc_require(GetParam().name);
	start(1000, [](end &other) {
		end_receive(&other, 300);
		end_send(&other, 500);
		end_receive(&other, 100);
		end_make_fast(&other, false);
	});
	end_send_fast(&own, 100);
	hand(GetParam(), PEER_PLAIN, "receive 1000 send 200 receive 500", 1500, 200);
	end_send(&own, 100);
	end_make_fast(&own, true);
}

INSTANTIATE_TEST_SUITE_P(Common, EveryHandoff, testing::ValuesIn(ways), ByName());
INSTANTIATE_TEST_SUITE_P(Rarer, EveryHandoff, testing::ValuesIn(rarer_ways), ByName());

TEST_P(Handoff, WithNothingUnreadIsClean)
{
	start(0, [](end &other) {
		end_receive(&other, 200);
		end_send(&other, 500);
		end_receive_to_eof(&other);
	});
	hand(GetParam(), PEER_PLAIN, "send 200 receive 500", 500, 200);
	end_close(&own);
}

TEST_P(Handoff, ProgramUnderShuntReadsTheUnreadBytes)
{
	start(1000, [](end &other) {
		for (int round = 0; round < 12; round++) {
			end_receive(&other, 10);
			end_send(&other, 10);
		}
		end_receive_to_eof(&other);
	});

	std::string actions = "receive 1000";

	for (int round = 0; round < 12; round++)
		actions += " send 10 receive 10";
	hand(GetParam(), PEER_SHUNT, actions.c_str(), 1120, 120);
	end_close(&own);
}

TEST_F(HandoffBase, ProgramUnderShuntIsFastAgainThoughBytesWereUnread)
{
	start(3000, [](end &other) {
		end_receive(&other, 100);
		end_make_fast(&other, false);
		end_receive_to_eof(&other);
	});
	MUST(fcntl(own.fd, F_SETFD, 0));

	const pid_t program = in_child([&] {
		peer_command command;

		peer_command_init(&command, PEER_SHUNT,
				  "use %d %s receive 3000 send 100 lead close", own.fd,
				  positions(own).c_str());
		end_sent(&own, 100);
		MUST(execve(command.argv[0], command.argv, command.envp));
	});

	close(own.fd);
	EXPECT_EQ(child_wait(program), 0);
}

TEST_F(HandoffBase, ReceiverUnderShuntGetsTheRealSocketAndTheBytesStillUnread)
{
	int channel[2];

	start(3000, [&](end &other) {
		stage_await(steps, 1);
		end_send(&other, 500);
		stage_await(steps, 2);
		end_receive(&other, end_unread(&other));
		end_make_fast(&other, false);
	});

	const uint16_t port = net_port(own.fd);
	const int set = MUST(epoll_create1(0));
	epoll_event event = { EPOLLIN, { nullptr } };

	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	net_send_descriptor(channel[0], own.fd);
	close(own.fd);
	own.fd = net_receive_descriptor(channel[1]);
	MUST(epoll_ctl(set, EPOLL_CTL_ADD, own.fd, &event));
	end_receive(&own, 1000);
	stage_reach(steps, 1);
	AWAIT((end_send(&own, 1), net_port(own.fd) == port));
	stage_reach(steps, 2);
	for (int part = 0; part < 5; part++) {
		EXPECT_EQ(epoll_wait(set, &event, 1, -1), 1);
		end_receive(&own, 500);
	}
	AWAIT(own.out->read == own.out->written);
	end_make_fast(&own, true);
}

TEST_P(Handoff, ProgramThatIgnoresTheSocketTakesNothing)
{
	start(1000, [](end &other) { end_make_fast(&other, false); });

	const uint16_t port = net_port(own.fd);

	hand(GetParam(), PEER_PLAIN, "close", 0, 0);
	EXPECT_EQ(net_port(own.fd), port);
	EXPECT_EQ(net_count(own.fd, FIONREAD), 1000);
	end_receive(&own, 1000);
	end_make_fast(&own, true);
}

TEST_P(Handoff, ProgramThatReadsAPartLeavesTheRest)
{
	start(1000, [](end &other) { end_receive_to_eof(&other); });
	hand(GetParam(), PEER_PLAIN, "receive 400", 400, 0);
	end_receive(&own, 600);
	end_close(&own);
}

TEST_P(Handoff, WorksWhileThePeerIsStopped)
{
	start(1000, [](end &other) { end_receive(&other, 200); });
	child_stop(peer);
	hand(GetParam(), PEER_PLAIN, "receive 1000 send 200", 1000, 200);
	MUST(kill(peer, SIGCONT));
}

TEST_P(Handoff, WorksWhenThePeerIsGone)
{
	start(1000, [](end &) {});
	EXPECT_EQ(child_wait(peer), 0);
	peer = -1;
	hand(GetParam(), PEER_PLAIN, "receive 1000 eof", 1000, 0);
}

INSTANTIATE_TEST_SUITE_P(Common, Handoff, testing::ValuesIn(ways), ByName());

using Exec = Remote;

/* The only holder execs, as inetd does. */
TEST_F(Exec, InPlaceKeepsTheStreamOnStandardDescriptors)
{
	start_peer([](end &other) {
		peer_command command;

		AWAIT(net_count(other.fd, FIONREAD) == 1000);
		end_send_fast(&other, 100);
		peer_command_init(&command, PEER_PLAIN,
				  "use 0 %s receive 1000 use 1 send 200 receive 300 eof send 50",
				  positions(other).c_str());
		MUST(dup2(other.fd, 0));
		MUST(dup2(other.fd, 1));
		end_close(&other);
		execve(command.argv[0], command.argv, command.envp);
		FAIL();
	});
	end_send_fast(&own, 1000);
	end_receive(&own, 300);
	end_send(&own, 300);
	MUST(shutdown(own.fd, SHUT_WR));
	end_receive(&own, 50);
	EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), 0);
}

TEST_F(Exec, InPlaceUnderShuntTurnsFastAgain)
{
	start_peer([&](end &other) {
		peer_command command;

		peer_command_init(&command, PEER_SHUNT, "use %d %s send 1 follow", other.fd,
				  positions(other).c_str());
		execve(command.argv[0], command.argv, command.envp);
		FAIL();
	});
	end_receive(&own, 1);
	end_make_fast(&own, true);
}

/* As tcpclient starts its program, with one number for each direction. */
TEST_F(Exec, SocketOnTwoNumbersIsOneSocket)
{
	start_peer([](end &other) {
		peer_command command;

		AWAIT(net_count(other.fd, FIONREAD) == 1000);
		MUST(dup2(other.fd, 100));
		MUST(dup2(other.fd, 101));
		end_close(&other);
		peer_command_init(
			&command, PEER_SHUNT,
			"use 100 %s receive 1000 send 1 follow close use 101 send 200 eof",
			positions(other).c_str());
		execve(command.argv[0], command.argv, command.envp);
		FAIL();
	});
	end_send_fast(&own, 1000);
	end_receive(&own, 1);
	end_make_fast(&own, true);
	end_receive(&own, 200);
	end_close(&own);
}

TEST_F(Exec, InheritedEpollSetGoesOnReportingAStandIn)
{
	constexpr int ROUNDS = 5000;

	start_peer([](end &other) {
		epoll_event event = { EPOLLIN, { nullptr } };
		std::vector<std::string> words = { "use",
						   "100",
						   "in",
						   std::to_string(other.in->seed),
						   std::to_string(other.in->read),
						   "out",
						   std::to_string(other.out->seed),
						   std::to_string(other.out->written) };
		peer_command command;

		AWAIT(net_count(other.fd, FIONREAD) == ROUNDS);
		MUST(dup2(other.fd, 100));
		end_close(&other);
		MUST(dup2(MUST(epoll_create1(EPOLL_CLOEXEC)), 101));
		MUST(epoll_ctl(101, EPOLL_CTL_ADD, 100, &event));
		for (int round = 0; round < ROUNDS; round++)
			words.insert(words.end(), { "epoll", "101", "receive", "1", "send", "1" });
		peer_command_init(&command, PEER_SHUNT, "close");

		std::vector<char *> arguments = { command.argv[0] };

		for (std::string &word : words)
			arguments.push_back(word.data());
		arguments.push_back(nullptr);
		execve(arguments[0], arguments.data(), command.envp);
		FAIL();
	});
	end_send_fast(&own, ROUNDS);
	end_receive(&own, ROUNDS);
}

using Spawn = Fast;

TEST_F(Spawn, SocketClosedAfterAHelperLeavesItsEpollSet)
{
	const int set = MUST(epoll_create1(EPOLL_CLOEXEC));
	epoll_event event = { EPOLLIN, { nullptr } };

	MUST(fcntl(client.fd, F_SETFD, FD_CLOEXEC));
	MUST(epoll_ctl(set, EPOLL_CTL_ADD, server.fd, &event));
	end_deliver(&client, &server, 1000);
	MUST(shutdown(client.fd, SHUT_WR));
	EXPECT_EQ(system("exit"), 0);
	end_close(&server);
	EXPECT_EQ(epoll_wait(set, &event, 1, 0), 0);
}

TEST_F(Spawn, FailedExecChangesNothing)
{
	const uint16_t port = net_port(server.fd);

	end_deliver(&client, &server, 1000);
	EXPECT_EQ(outcome(execl("/nonexistent", "x", nullptr)), -ENOENT);
	EXPECT_EQ(net_port(server.fd), port);
	end_receive(&server, 1000);
	ends_make_fast(&client, &server);
}

TEST_F(Spawn, CancelledSystemGivesTheSocketBack)
{
	const uint16_t port = net_port(server.fd);
	int started[2];
	char byte;

	MUST(pipe(started));
	end_deliver(&client, &server, 1000);

	const std::string command = "echo >&" + std::to_string(started[1]) + "; exec sleep 600";
	Thread caller([&] { EXPECT_EQ(system(command.c_str()), -1); });

	ASSERT_EQ(read(started[0], &byte, 1), 1);
	ASSERT_EQ(pthread_cancel(caller.handle), 0);
	EXPECT_EQ(caller.join(), PTHREAD_CANCELED);
	ASSERT_EQ(net_port(server.fd), port);
	end_receive(&server, 1000);
	ends_make_fast(&client, &server);
}

TEST_F(Spawn, OtherThreadsKeepTheRealSocketDuringSystem)
{
	const uint16_t port = net_port(server.fd);
	struct stat before = {}, during = {};
	int gate[2];
	char byte;

	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, gate));
	MUST(dup2(gate[1], TARGET));
	MUST(fstat(server.fd, &before));
	end_deliver(&client, &server, 1000);

	Thread caller([] { EXPECT_EQ(system("echo >&9; read line <&9; exit 5"), 5 << 8); });

	ASSERT_EQ(read(gate[0], &byte, 1), 1);
	MUST(fstat(server.fd, &during));
	EXPECT_EQ(during.st_ino, before.st_ino);
	EXPECT_EQ(net_port(server.fd), port);
	net_set_blocking(server.fd, false);
	end_receive(&server, 1000);
	ASSERT_EQ(write(gate[0], "\n", 1), 1);
	caller.join();
	EXPECT_TRUE(fcntl(server.fd, F_GETFL) & O_NONBLOCK);
	ends_make_fast(&client, &server);
}

TEST_F(Spawn, SystemWithUnreadBytesTreatsSignalsAsEver)
{
	struct sigaction action = {};
	sigset_t mask;

	signal(SIGINT, SIG_DFL);
	end_deliver(&client, &server, 1000);
	EXPECT_EQ(system("kill -INT $PPID; kill -INT $$; exit 1"), SIGINT);
	MUST(sigaction(SIGINT, nullptr, &action));
	EXPECT_EQ(action.sa_handler, SIG_DFL);
	MUST(sigprocmask(SIG_BLOCK, nullptr, &mask));
	EXPECT_FALSE(sigismember(&mask, SIGCHLD));
	end_receive(&server, 1000);
}

TEST_F(Spawn, PipeStreamsWithAndWithoutUnreadBytesDoNotKeepEachOtherOpen)
{
	const char *const command = "read line; cat; exit $line";
	FILE *streams[3];

	end_deliver(&client, &server, 1000);
	MUST(fcntl(server.fd, F_SETFD, FD_CLOEXEC));
	streams[0] = popen(command, "w");
	MUST(fcntl(server.fd, F_SETFD, 0));
	streams[1] = popen(command, "w");
	EXPECT_FALSE(popen(command, "rw"));
	end_receive(&server, 1000);
	streams[2] = popen(command, "we");
	for (int i = 0; i < 3; i++) {
		EXPECT_EQ(fcntl(fileno(streams[i]), F_GETFD), i == 2 ? FD_CLOEXEC : 0);
		fprintf(streams[i], "%d\n", i);
		EXPECT_EQ(pclose(streams[i]), i << 8);
	}
	ends_make_fast(&client, &server);
}

TEST_F(Spawn, CloseOnExecSocketReachesTheChildOnlyWhereAnActionPutsIt)
{
	const std::string command = "test ! -e /proc/self/fd/" + std::to_string(server.fd) +
				    " && test $(head -c 1000 | wc -c) = 1000";
	const char *const arguments[] = { "sh", "-c", command.c_str(), nullptr };
	posix_spawn_file_actions_t actions;
	pid_t child;

	MUST(fcntl(server.fd, F_SETFD, FD_CLOEXEC));
	end_deliver(&client, &server, 1000);
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_addopen(&actions, TARGET, "/dev/null", O_RDONLY, 0);
	posix_spawn_file_actions_adddup2(&actions, server.fd, STDIN_FILENO);
	ASSERT_EQ(posix_spawn(&child, "/bin/sh", &actions, nullptr,
			      const_cast<char *const *>(arguments), environ),
		  0);
	EXPECT_EQ(child_wait(child), 0);
	server.in->read += 1000;
	ends_make_fast(&client, &server);
}

TEST_F(Spawn, HelperThatCannotInheritLeavesConnectionsFast)
{
	MUST(fcntl(client.fd, F_SETFD, FD_CLOEXEC));
	MUST(ioctl(server.fd, FIOCLEX));
	end_deliver(&client, &server, 1000);
	EXPECT_EQ(system("exit 3"), 3 << 8);
	EXPECT_EQ(child_wait(peer_start(PEER_PLAIN, "use 0")), 0);
	end_receive(&server, 1000);
	ends_check_fast(&client, &server);
}

TEST_F(Spawn, LongLivedHelperHarmsNoConnection)
{
	int gate[2];

	MUST(pipe(gate));
	MUST(fcntl(gate[1], F_SETFD, FD_CLOEXEC));
	end_deliver(&client, &server, 1000);

	const pid_t helper = peer_start(PEER_PLAIN, "await %d", gate[0]);

	for (int round = 0; round < 50; round++) {
		end_send(&client, 100);
		end_receive(&server, 120);
	}
	close(gate[1]);
	EXPECT_EQ(child_wait(helper), 0);
	/* Nothing of Shunt's own is there for the program to reap. */
	EXPECT_EQ(outcome(waitpid(-1, nullptr, WNOHANG)), -ECHILD);
	ends_make_fast(&client, &server);
}

TEST_F(Spawn, ChildGetsNoDescriptorOfShunts)
{
	end_close(&client);
	end_close(&server);
	/* The three standard ones, and the folder itself. */
	EXPECT_EQ(system("test $(LD_PRELOAD= ls /proc/self/fd | wc -l) = 4"), 0);
}
} // namespace
