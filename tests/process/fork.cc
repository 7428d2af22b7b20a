/* Sockets that a fork leaves in two processes. */
#include <malloc.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <atomic>
#include <numeric>

#include "harness/cases.h"

namespace
{
/* The peer turns the connection fast whenever it is asked to, and sends 1000 bytes each time. */
class Fork : public Remote
{
protected:
	void SetUp() override
	{
		start_peer([](end &other) {
			for (char order; MUST(read(other.fd, &order, 1));) {
				if (order == 'f')
					end_make_fast(&other, false);
				else
					end_send(&other, 1000);
			}
		});
	}

	void TearDown() override
	{
		if (own.fd >= 0)
			end_close(&own);
		Remote::TearDown();
	}

	void request()
	{
		const int earlier = net_count(own.fd, FIONREAD);

		ASSERT_EQ(write(own.fd, "s", 1), 1);
		AWAIT(net_count(own.fd, FIONREAD) == earlier + 1000);
	}

	void exchange()
	{
		request();
		end_receive(&own, 1000);
	}

	void expect_fast_again()
	{
		ASSERT_EQ(write(own.fd, "f", 1), 1);
		end_make_fast(&own, true);
	}
};

TEST_F(Fork, ParentKeepsReceivingWhileTheChildSleeps)
{
	request();

	const pid_t child = in_child([] { pause(); });

	end_receive(&own, 1000);
	for (int round = 0; round < 50; round++)
		exchange();
	MUST(kill(child, SIGKILL));
	EXPECT_EQ(child_wait(child), -SIGKILL);
	expect_fast_again();
}

TEST_F(Fork, ParentAndChildTakeTurnsOnUnreadBytes)
{
	request();

	const pid_t child = in_child([&] {
		for (int turn = 0; turn < 40; turn += 2) {
			stage_await(steps, turn);
			end_receive(&own, 300);
			request();
			stage_reach(steps, turn + 1);
		}
	});

	for (int turn = 1; turn < 40; turn += 2) {
		stage_await(steps, turn);
		end_receive(&own, 300);
		request();
		stage_reach(steps, turn + 1);
	}
	EXPECT_EQ(child_wait(child), 0);
	end_receive(&own, 41 * 1000 - 40 * 300);
	expect_fast_again();
}

TEST_F(Fork, SharedSocketSaysSo)
{
	const pid_t child = in_child([&] { stage_await(steps, 1); });

	for (int round = 0; round < 20; round++)
		exchange();
	status_check_reason(own.fd, "shared");
	stage_reach(steps, 1);
	EXPECT_EQ(child_wait(child), 0);
}

TEST_F(Fork, ChildThatClosesItsCopyResetsNothing)
{
	request();

	const pid_t child = in_child([&] {
		end_close(&own);
		stage_reach(steps, 1);
		stage_await(steps, 2);
	});

	stage_await(steps, 1);
	end_receive(&own, 1000);
	expect_fast_again();
	stage_reach(steps, 2);
	EXPECT_EQ(child_wait(child), 0);
}

TEST_F(Fork, ChildThatExitsResetsNothing)
{
	request();
	EXPECT_EQ(child_wait(in_child([] { exit(0); })), 0);
	EXPECT_EQ(child_wait(in_child([] {})), 0);
	end_receive(&own, 1000);
	expect_fast_again();
}

TEST_F(Fork, ChildGoesOnFastOnceTheParentHasClosed)
{
	request();

	const pid_t child = in_child([&] {
		stage_await(steps, 1);
		end_receive(&own, 1000);
		expect_fast_again();
	});

	end_close(&own);
	stage_reach(steps, 1);
	EXPECT_EQ(child_wait(child), 0);
}

TEST_F(Fork, GrandchildReadsWhatTwoGenerationsLeft)
{
	request();
	EXPECT_EQ(child_wait(in_child([&] {
			  end_receive(&own, 100);
			  EXPECT_EQ(child_wait(in_child([&] { end_receive(&own, 100); })), 0);
			  end_receive(&own, 100);
		  })),
		  0);
	end_receive(&own, 700);
	expect_fast_again();
}

TEST_F(Fork, ChildOfARawCloneSharesTheStream)
{
	request();

	const pid_t child = MUST(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0));

	if (!child) {
		end_receive(&own, 1000);
		exchange();
		_exit(0);
	}
	EXPECT_EQ(child_wait(child), 0);
	exchange();
	expect_fast_again();
}

TEST_F(Fork, ChildOfAForkWithoutHandlersSharesTheStream)
{
	request();

	const pid_t child = MUST(_Fork());

	if (!child) {
		end_receive(&own, 1000);
		exchange();
		_exit(0);
	}
	EXPECT_EQ(child_wait(child), 0);
	exchange();
	expect_fast_again();
}

TEST_F(Fork, ChildOfLibcsCloneSharesTheStream)
{
	alignas(16) static char stack[256 * KiB];
	std::function<void()> body = [&] {
		end_receive(&own, 1000);
		exchange();
	};
	const auto start = [](void *function) {
		(*static_cast<std::function<void()> *>(function))();
		return 7;
	};

	request();
	EXPECT_EQ(child_wait(MUST(clone(start, stack + sizeof(stack), SIGCHLD, &body))), 7);
	exchange();
	expect_fast_again();
}

TEST_F(Fork, VforkChildChangesNothingInTheParent)
{
	request();

	const int fd = own.fd;
	const pid_t child = vfork();

	if (!child) {
		dup2(fd, 50);
		dup2(STDERR_FILENO, fd);
		signal(SIGUSR1, SIG_DFL);
		close_range(3, ~0U, 0);
		execl("/bin/true", "true", nullptr);
		_exit(1);
	}
	EXPECT_EQ(child_wait(child), 0);
	EXPECT_EQ(outcome(write(50, "x", 1)), -EBADF);
	EXPECT_TRUE(status_is_fast(own.fd));
	end_receive(&own, 1000);
	exchange();
}

using ForkLocal = Fast;

/* The child may not return from the function that made it. */
__attribute__((noinline)) int in_vfork_child(const std::function<bool()> &body)
{
	const pid_t child = vfork();

	if (!child)
		_exit(!body());
	return child_wait(child);
}

TEST_F(ForkLocal, VforkChildUsesTheFileThatItPutOnTheNumber)
{
	int ends[2];
	char byte = 0;

	MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends));
	ASSERT_EQ(write(ends[0], "r", 1), 1);
	end_deliver(&client, &server, 100);
	EXPECT_EQ(in_vfork_child([&] {
			  return dup2(ends[1], server.fd) >= 0 && read(server.fd, &byte, 1) == 1 &&
				 write(server.fd, "w", 1) == 1;
		  }),
		  0);
	EXPECT_EQ(byte, 'r');
	EXPECT_EQ(read(ends[0], &byte, 1), 1);
	end_receive(&server, 100);
	ends_check_fast(&client, &server);
}

TEST_F(ForkLocal, VforkChildSharesTheStreamThroughACopy)
{
	const end copy = { MUST(open("/dev/null", O_RDWR | O_NONBLOCK)), server.in, server.out };

	net_set_timeout(server.fd, SO_RCVTIMEO, 5000000);
	end_deliver(&client, &server, 100);
	end_send_fast(&server, 10);
	EXPECT_EQ(in_vfork_child([&] {
			  return dup2(server.fd, copy.fd) >= 0 && !close(server.fd) &&
				 end_try_receive(&copy, 40, MSG_WAITALL) == 40 &&
				 end_try_send(&copy, 10, 0) == 10;
		  }),
		  0);
	end_send(&server, 10);
	end_receive(&client, 30);
	end_receive(&server, 60);
	ends_make_fast(&client, &server);
}

TEST_F(ForkLocal, CloneThatActsAsVforkUsesItsOwnDescriptors)
{
	alignas(16) static char stack[256 * KiB];
	const auto start = [](void *fd) {
		const int number = *static_cast<int *>(fd);

		return dup2(open("/dev/full", O_WRONLY), number) < 0
			       ? 0
			       : -(int)outcome(write(number, "x", 1));
	};

	EXPECT_EQ(child_wait(MUST(clone(start, stack + sizeof(stack),
					CLONE_VM | CLONE_VFORK | SIGCHLD, &server.fd))),
		  ENOSPC);
	ends_check_fast(&client, &server);
}

using ForkReaders = Fast;

TEST_F(ForkReaders, ShareTheRingsBytesAndOneThatIsStoppedHoldsUpNobody)
{
	constexpr uint32_t count = 8000;
	auto *const times_read = static_cast<std::atomic<int> *>(shared_alloc(count * sizeof(int)));
	stage *const steps = stage_new();
	std::vector<uint32_t> numbers(count);
	const auto read_number = [&] {
		uint32_t number;

		if (recv(server.fd, &number, sizeof(number), MSG_DONTWAIT) != sizeof(number))
			return false;
		times_read[number % count]++;
		return true;
	};

	std::iota(numbers.begin(), numbers.end(), 0);
	ASSERT_EQ(write(client.fd, numbers.data(), count * 4), count * 4);
	AWAIT(net_count(server.fd, FIONREAD) == count * 4);
	EXPECT_EQ(status_of(client.fd).fast_bytes_sent >= count * 4, test_has_shunt());

	const pid_t child = in_child([&] {
		stage_reach(steps, 1);
		while (read_number())
			continue;
		stage_await(steps, 2);
	});

	stage_await(steps, 1);
	for (bool has_more = true; has_more;) {
		child_stop(child);
		has_more = read_number();
		MUST(kill(child, SIGCONT));
		for (int i = 0; i < 20; i++)
			read_number();
	}
	stage_reach(steps, 2);
	EXPECT_EQ(child_wait(child), 0);
	EXPECT_EQ(std::count(times_read, times_read + count, 1), count);
}

TEST_F(ForkLocal, VforkChildCannotUseWhatItHasClosed)
{
	EXPECT_EQ(in_vfork_child([&] {
			  return !close(server.fd) && outcome(write(server.fd, "x", 1)) == -EBADF;
		  }),
		  0);
	ends_check_fast(&client, &server);
}

/* Another thread holds a lock that libc's fork takes, and uses a socket once the fork waits. */
class ForkAgainstLock : public Fast
{
protected:
	void meet_fork()
	{
		stage_reach(steps, 1);
		AWAIT(forking && task_is_asleep(getpid()));
		end_send(&client, 10);
		close(net_socket(NET_IPV4, SOCK_STREAM));
	}

	void fork_beside(const std::function<void()> &holder)
	{
		const Thread other(holder);

		stage_await(steps, 1);
		forking = true;
		EXPECT_EQ(child_wait(in_child([&] { end_receive(&server, 10); })), 0);
	}

	static ssize_t write_cookie(void *self, const char *, size_t size)
	{
		auto *const test = static_cast<ForkAgainstLock *>(self);

		if (!test->met.exchange(true))
			test->meet_fork();
		return static_cast<ssize_t>(size);
	}

	FILE *open_cookie()
	{
		return fopencookie(this, "w", { nullptr, write_cookie, nullptr, nullptr });
	}

	stage *const steps = stage_new();
	std::atomic<bool> forking{ false }, met{ false };
};

TEST_F(ForkAgainstLock, OfStdio)
{
	fork_beside([&] {
		fputs("x", open_cookie());
		fflush(nullptr);
	});
	ends_make_fast(&client, &server);
}

/* malloc_stats() prints with an arena locked, which is where a signal handler may find itself. */
TEST_F(ForkAgainstLock, OfMalloc)
{
	if (test_is_sanitized())
		case_skip("a sanitizer has its own malloc");

	FILE *const stream = open_cookie(), *const original = stderr;

	setbuf(stream, nullptr);
	fork_beside([&] {
		stderr = stream;
		malloc_stats();
		stderr = original;
	});
	ends_make_fast(&client, &server);
}

TEST_F(ForkLocal, ModeSetByTheChildHoldsInTheParent)
{
	EXPECT_EQ(child_wait(in_child([&] {
			  net_set_blocking(server.fd, false);
			  net_set_timeout(client.fd, SO_RCVTIMEO, 500000);
		  })),
		  0);
	ends_make_fast(&client, &server);
	EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), -EAGAIN);
	EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), -EAGAIN);
}

TEST_F(ForkLocal, ShutdownByTheChildHoldsInTheParent)
{
	end_send_fast(&client, 100);
	EXPECT_EQ(child_wait(in_child([&] { MUST(shutdown(client.fd, SHUT_WR)); })), 0);
	EXPECT_EQ(outcome(end_try_send(&client, 1, MSG_NOSIGNAL)), -EPIPE);
	end_receive_to_eof(&server);
}

TEST_F(ForkLocal, LastHolderToCloseOnUnreadBytesResets)
{
	stage *const steps = stage_new();

	end_deliver(&client, &server, 100);

	const pid_t child = in_child([&] {
		stage_await(steps, 1);
		end_close(&server);
	});

	end_close(&server);
	EXPECT_EQ(net_readiness(client.fd), POLLOUT);
	stage_reach(steps, 1);
	EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), -ECONNRESET);
	EXPECT_EQ(child_wait(child), 0);
}

TEST_F(ForkLocal, ReadersInTwoProcessesShareEveryByte)
{
	constexpr size_t SIZE = 8000;
	auto *const total = static_cast<size_t *>(shared_alloc(sizeof(size_t)));
	const auto drain = [&] {
		for (char byte; MUST(read(server.fd, &byte, 1));)
			__atomic_fetch_add(total, 1, __ATOMIC_RELAXED);
	};

	end_send_fast(&client, SIZE);
	end_close(&client);

	const pid_t child = in_child(drain);

	drain();
	EXPECT_EQ(child_wait(child), 0);
	EXPECT_EQ(*total, SIZE);
}

TEST_F(ForkLocal, ChildMakesFastConnectionsOfItsOwn)
{
	EXPECT_EQ(child_wait(in_child([&] {
			  ends_connect(&client, &server);
			  ends_make_fast(&client, &server);
		  })),
		  0);
	ends_make_fast(&client, &server);
}

TEST_F(ForkLocal, WhileOtherThreadsAreInsideCalls)
{
	std::atomic<bool> stop{ false };
	const Thread reader([&] { end_receive_to_eof(&server); });
	const Thread writer([&] {
		while (!stop) {
			end_send(&client, 1000);
			close(net_socket(NET_IPV4, SOCK_STREAM));
		}
		MUST(shutdown(client.fd, SHUT_WR));
	});

	for (size_t round = 0; round < test_scaled(48); round++)
		EXPECT_EQ(child_wait(in_child([&] {
				  close(net_socket(NET_IPV4, SOCK_STREAM));
				  net_readiness(server.fd);
				  end_close(&client);
			  })),
			  0);
	stop = true;
}

TEST(ForkServer, ChildServesAndTurnsFast)
{
	const int listener = net_listen(NET_IPV4);

	for (const peer_kind kind : { PEER_PLAIN, PEER_SHUNT }) {
		const pid_t client =
			peer_start(kind, "connect %d %sin 1 0 out 1 0 send 9 receive 9",
				   net_port(listener), kind == PEER_SHUNT ? "follow " : "");
		sequence echoed = { 1, 0, 0 };
		end own = { net_accept(listener), &echoed, &echoed };
		const pid_t worker = in_child([&] {
			if (kind == PEER_SHUNT)
				end_make_fast(&own, true);
			end_receive(&own, 9);
			end_send(&own, 9);
			end_receive_to_eof(&own);
		});

		end_close(&own);
		EXPECT_EQ(child_wait(client), 0);
		EXPECT_EQ(child_wait(worker), 0);
	}
}

struct Departure {
	const char *name;
	/* Returns only in the child, and the parent ends. */
	void (*leave)();
};

class Orphan : public Remote, public testing::WithParamInterface<Departure>
{
};

TEST_P(Orphan, ReadsWhatItsParentLeftAndTurnsFast)
{
	MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
	start_peer([&](end &other) {
		AWAIT(net_count(other.fd, FIONREAD) == 1000);
		end_send_fast(&other, 100);
		GetParam().leave();
		/* daemon() leaves the process group, so this stands in for the watchdog. */
		alarm(300);
		stage_await(steps, 1);
		end_receive(&other, 1000);
		end_make_fast(&other, false);
	});
	end_send_fast(&own, 1000);
	child_wait(peer);
	stage_reach(steps, 1);
	end_receive(&own, 100);
	end_make_fast(&own, true);
	end_receive_to_eof(&own);
	peer = -1;
	EXPECT_EQ(child_wait(-1), 0);
}

template <void (*end_parent)(int)> void fork_and()
{
	if (MUST(fork()))
		end_parent(0);
}

void die(int)
{
	raise(SIGKILL);
}

void run_true(int)
{
	closefrom(3);
	execl("/bin/true", "true", nullptr);
}

INSTANTIATE_TEST_SUITE_P(Fork, Orphan,
			 testing::Values(Departure{ "exit", fork_and<exit> },
					 Departure{ "_exit", fork_and<_exit> },
					 Departure{ "killed", fork_and<die> },
					 Departure{ "exec", fork_and<run_true> },
					 Departure{ "daemon", [] { MUST(daemon(1, 1)); } }),
			 ByName());
} // namespace
