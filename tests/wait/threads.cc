/* Sockets that threads share, cancellation, and closing under a blocked thread. */
#include <atomic>
#include <climits>
#include <deque>
#include <sys/resource.h>

#include "wait/waiters.h"

namespace
{
using Threads = Fast;

class ThreadsCancel : public Fast, public testing::WithParamInterface<Waiter>
{
};

void cancel(Thread &thread)
{
	thread.await_blocked();
	CHECK_EQ(pthread_cancel(thread.handle), 0);
	EXPECT_EQ(thread.join(), PTHREAD_CANCELED);
}

TEST_P(ThreadsCancel, EndsAWaitAndLeavesOthersServed)
{
	pollfd entry = { server.fd, POLLIN, 0 };
	Thread first([&] { GetParam().wait(&entry, 1, -1, nullptr); });

	first.await_blocked();

	const Thread second([&] { end_receive(&client, 10); });

	second.await_blocked();
	cancel(first);
	end_send_fast(&server, 10);
}

/* syscall() is no cancellation point. */
std::vector<Waiter> cancellable_waiters()
{
	std::vector<Waiter> chosen;

	for (const Waiter &waiter : waiters())
		if (!strstr(waiter.name, "syscall"))
			chosen.push_back(waiter);
	return chosen;
}

INSTANTIATE_TEST_SUITE_P(Wait, ThreadsCancel, testing::ValuesIn(cancellable_waiters()), ByName());

using Sleeper = Remote;

TEST_F(Sleeper, ThatCannotArmTheDeviceIsStillWoken)
{
	start_peer([&](end &other) {
		for (int round = 1; round <= 5; round++) {
			stage_await(steps, round);
			usleep(20000);
			end_send_fast(&other, 10);
		}
		stage_await(steps, 6);
	});
	shortage_of_verbs_start();
	for (int round = 1; round <= 5; round++) {
		stage_reach(steps, round);
		end_receive(&own, 10);
	}
	stage_reach(steps, 6);
}

TEST_F(Threads, CancelledReaderLeavesTheSocketUsableAndClosable)
{
	Thread reader([&] { end_receive(&server, 1); });

	cancel(reader);
	ends_check_fast(&client, &server);
	end_close(&server);
	EXPECT_EQ(end_try_receive(&client, 1, 0), 0);
}

TEST_F(Threads, AsynchronousCancellationLeavesTheSocketUsable)
{
	for (int round = 0; round < 30; round++) {
		std::atomic<int> calls{ 0 };

		end_deliver(&server, &client, 2048);
		Thread user([&] {
			char data[2048];

			// NOLINTNEXTLINE(cert-pos47-c)
			pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, nullptr);
			for (;; calls++)
				recv(client.fd, data, sizeof(data), MSG_PEEK | MSG_DONTWAIT);
		});

		AWAIT(calls > round);
		ASSERT_EQ(pthread_cancel(user.handle), 0);
		EXPECT_EQ(user.join(), PTHREAD_CANCELED);
		end_receive(&client, 2048);
		ends_check_fast(&client, &server);
	}
}

/* The kernel lets another writer in only when a call has to wait for room. */
TEST_F(Threads, RecordsThatTheKernelHasRoomForStayWhole)
{
	constexpr size_t RECORD = 1000, WRITERS = 4;
	const size_t count = std::min(2 * MiB, kernel_capacity() * 3 / 4) / RECORD / WRITERS;

	for (int round = 0; round < (test_path() == SHUNT_PATH_RDMA ? 2 : 10); round++) {
		std::deque<Thread> writers;
		char record[RECORD];
		end from, to;

		ends_connect(&from, &to);
		ends_make_fast(&from, &to);
		for (size_t i = 0; i < WRITERS; i++)
			writers.emplace_back([&, i] {
				const std::string own(RECORD, char('a' + i));

				for (size_t sent = 0; sent < count; sent++)
					CHECK_EQ(write(from.fd, own.data(), RECORD), RECORD);
			});
		usleep(500);
		for (size_t got = 0; got < count * WRITERS; got++) {
			if (got % 100 == 0)
				usleep(200);
			CHECK_EQ(recv(to.fd, record, RECORD, MSG_WAITALL), RECORD);
			CHECK(!memcmp(record, record + 1, RECORD - 1));
		}
		EXPECT_EQ(traffic_of(from.fd).fast_sent > 100 * RECORD, test_has_shunt());
	}
}

TEST_F(Threads, CancelledWriterLeavesTheSocketUsable)
{
	const size_t size = end_fill(&client);
	char data[2048];
	Thread writer([&] {
		for (;;)
			end_send(&client, sizeof(data));
	});

	cancel(writer);
	end_receive(&server, size);
	/* The cancelled call may have sent a part, which nobody counted. */
	MUST(shutdown(client.fd, SHUT_WR));
	while (MUST(end_try_receive(&server, sizeof(data), 0)))
		continue;
	EXPECT_LT(server.in->read - server.in->written, sizeof(data));
}

TEST_F(Threads, ReaderCancelledOnTheKernelDoesNotPreventTheUpgrade)
{
	end a, b;

	ends_connect(&a, &b);

	Thread reader([&] { end_receive(&b, 1); });

	Thread poller([&] { net_await(a.fd, POLLIN); });

	cancel(reader);
	cancel(poller);
	ends_make_fast(&a, &b);
}

TEST_F(Threads, PendingCancellationActsBeforeAnyByteMoves)
{
	char byte = 0;

	end_deliver(&client, &server, 10);
	for (const bool sending : { false, true }) {
		Thread thread([&] {
			pthread_cancel(pthread_self());
			if (sending)
				send(server.fd, &byte, 1, 0);
			else
				recv(server.fd, &byte, 1, 0);
		});

		EXPECT_EQ(thread.join(), PTHREAD_CANCELED);
	}
	end_receive(&server, 10);
	ends_check_fast(&client, &server);
}

TEST_F(Threads, DisabledCancellationInterruptsNothing)
{
	const Thread reader([&] {
		pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
		EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), 1);
	});

	reader.await_blocked();
	pthread_cancel(reader.handle);
	reader.await_blocked();
	end_send_fast(&client, 1);
}

/* The call holds the socket open, and goes on with it whatever becomes of the number. */
TEST_F(Threads, BlockedReadOutlivesACloseAndAReuseOfTheNumber)
{
	const end blocked = server;
	end a, b;

	ends_connect(&a, &b);
	ends_make_fast(&a, &b);

	Thread reader([&] { EXPECT_EQ(outcome(end_try_receive(&blocked, 100, 0)), 10); });

	reader.await_blocked();
	end_close(&server);
	MUST(dup2(b.fd, blocked.fd));
	end_deliver(&a, &b, 20);
	reader.await_blocked();
	EXPECT_EQ(net_readiness(client.fd), POLLOUT);
	end_send(&client, 10);
	reader.join();
	EXPECT_EQ(end_try_receive(&client, 1, 0), 0);
	end_receive(&b, 20);
}

/* How Java closes a socket that a thread is blocked on. */
TEST_F(Threads, ReplacingTheDescriptorAndSignallingEndsARead)
{
	struct sigaction action = {};
	int pair[2];

	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
	close(pair[1]);
	action.sa_handler = [](int) {};
	action.sa_flags = SA_RESTART;
	MUST(sigaction(SIGRTMAX - 2, &action, nullptr));

	const Thread reader([&] { EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), 0); });

	reader.await_blocked();
	MUST(dup2(pair[0], server.fd));
	pthread_kill(reader.handle, SIGRTMAX - 2);
	EXPECT_EQ(end_try_receive(&client, 1, 0), 0);
}

TEST_F(Threads, BlockedWriteOutlivesAClose)
{
	const size_t size = 16 * MiB;
	const end blocked = client;
	const Thread writer([&] { EXPECT_EQ(end_try_send(&blocked, size, 0), (long)size); });

	net_await(server.fd, POLLIN);
	writer.await_blocked();
	end_close(&client);
	end_receive(&server, size);
	EXPECT_EQ(end_try_receive(&server, 1, 0), 0);
}

TEST_F(Threads, PollOnAClosedDescriptorEndsByItsTimeout)
{
	pollfd entry = { server.fd, POLLIN, 0 };
	const Thread waiter([&] {
		/* On a slow machine the timeout may come first. */
		while (!MUST(poll(&entry, 1, 300)))
			continue;
		EXPECT_EQ(entry.revents, POLLNVAL);
	});

	waiter.await_blocked();
	end_close(&server);
}

TEST_F(Threads, BlockedReaderHoldsUpNoOtherCall)
{
	const Thread reader([&] { end_receive(&server, 1); });
	char byte;

	reader.await_blocked();
	EXPECT_EQ(outcome(recv(server.fd, &byte, 1, MSG_DONTWAIT)), -EAGAIN);
	EXPECT_EQ(net_count(server.fd, FIONREAD), 0);
	EXPECT_EQ(net_readiness(server.fd), POLLOUT);
	end_send_fast(&server, 10);
	end_receive(&client, 10);
	end_send_fast(&client, 1);
}

TEST(ThreadsUpgrade, ReaderThatIsAlwaysBlockedStillTurnsFast)
{
	end client, server;

	ends_connect(&client, &server);

	const Thread reader([&] { end_receive_to_eof(&server); });

	AWAIT((end_send(&client, 10), status_of(client.fd).send_path == test_path()));
	end_send_fast(&client, 10);
	end_close(&client);
}

TEST(SmallStack, HoldsAnUpgradeAndEveryKindOfWait)
{
	const auto body = [](void *) -> void * {
		end client, server;

		ends_connect(&client, &server);
		ends_make_fast(&client, &server);
		for (const Waiter &waiter : waiters()) {
			pollfd entry = { server.fd, POLLIN, 0 };

			EXPECT_EQ(waiter.wait(&entry, 1, 1, nullptr), 0);
		}
		end_close(&client);
		end_close(&server);
		return nullptr;
	};
	const size_t size = test_is_sanitized() ? MiB : 16 * KiB + (size_t)PTHREAD_STACK_MIN;
	pthread_attr_t attributes;
	pthread_t thread;

	pthread_attr_init(&attributes);
	CHECK_EQ(pthread_attr_setstacksize(&attributes, size), 0);
	CHECK_EQ(pthread_create(&thread, &attributes, body, nullptr), 0);
	pthread_join(thread, nullptr);
}

/* Whichever wins, a call gets the old connection's bytes, the new one's or EBADF, and returns. */
TEST(ThreadsRace, CloseAndReuseAgainstCallsOnTheNumber)
{
	constexpr int NUMBER = 100;
	std::atomic<bool> stop{ false };
	const Thread caller([&] {
		for (char byte; !stop; usleep(20)) {
			pollfd entry = { NUMBER, POLLIN, 0 };
			const long result = outcome(recv(NUMBER, &byte, 1, MSG_DONTWAIT));

			ASSERT_TRUE(result >= 0 || result == -EAGAIN || result == -EBADF ||
				    result == -ECONNRESET)
				<< result;
			send(NUMBER, "x", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
			MUST(poll(&entry, 1, 0));
		}
	});

	for (size_t round = 0; round < test_scaled(200); round++) {
		char data[100];
		end a, b;

		ends_connect(&a, &b);
		ends_make_fast(&a, &b);
		end_send_fast(&a, 3);
		MUST(dup2(b.fd, NUMBER));
		end_close(&b);
		ASSERT_EQ(recv(a.fd, data, 1, 0), 1);
		MUST(close(NUMBER));
		while (recv(a.fd, data, sizeof(data), 0) > 0)
			continue;
		end_close(&a);
	}
	stop = true;
}

TEST_F(Threads, EveryReaderGetsAByte)
{
	std::deque<Thread> readers;

	for (int i = 0; i < 4; i++)
		readers.emplace_back([&] {
			       char byte;

			       EXPECT_EQ(outcome(read(server.fd, &byte, 1)), 1);
		       })
			.await_blocked();
	end_send_fast(&client, 4);
}

TEST_F(Threads, WritersKeepTheirOwnOrderAndReadersShareEveryRecord)
{
	constexpr uint32_t WRITERS = 3;
	const uint32_t count = (uint32_t)test_scaled(8000);
	std::vector<std::atomic<int>> seen((size_t)WRITERS * count);
	const traffic before = traffic_of(client.fd);
	std::deque<Thread> readers, writers;

	for (int i = 0; i < 2; i++)
		readers.emplace_back([&] {
			uint32_t next[WRITERS] = {}, record;

			for (int size; (size = MUST(read(server.fd, &record, sizeof(record))));) {
				ASSERT_EQ(size, 4);
				ASSERT_EQ(seen.at(record)++, 0);
				ASSERT_GE(record, next[record / count]);
				next[record / count] = record;
			}
		});
	for (uint32_t writer = 0; writer < WRITERS; writer++)
		writers.emplace_back([&, writer] {
			for (uint32_t record = writer * count; record < (writer + 1) * count;
			     record++)
				ASSERT_EQ(write(client.fd, &record, sizeof(record)), 4);
		});
	writers.clear();
	traffic_check_path(client.fd, &before);
	end_close(&client);
	readers.clear();
	EXPECT_EQ(std::count(seen.begin(), seen.end(), 1), (long)seen.size());
}

TEST_F(Threads, ManyPairsLoseNoWakeUp)
{
	std::deque<Thread> threads;

	for (uint64_t seed = 0; seed < 6; seed++)
		threads.emplace_back([seed] {
			uint64_t random = seed;
			end a, b;

			ends_connect(&a, &b);

			/* A link that passes to another thread is made again. */
			const Thread echo([&] {
				end_make_fast(&b, false);
				while (MUST(end_try_receive(&b, 1, 0)))
					end_send(&b, 1);
			});

			end_make_fast(&a, true);

			for (size_t round = 0; round < test_scaled(1500); round++) {
				if (!random_below(&random, 8))
					usleep((useconds_t)random_below(&random, 200));
				end_send_fast(&a, 1);
				end_receive(&a, 1);
			}
			end_close(&a);
		});
}

int watched_set, watched_member;
std::atomic<int> refusals, gaps;

/* The eventfd is to get threads out of the real epoll_wait, which until then must see the socket.
 */
int refuse_eventfd(const seccomp_data *)
{
	epoll_event event = { EPOLLIN, {} };

	refusals++;
	gaps += KERNEL_CALL(SYS_epoll_ctl, watched_set, EPOLL_CTL_MOD, watched_member, &event) != 0;
	return EMFILE;
}

TEST(ShmThreads, AnUpgradeHidesNoEventFromAWaitThatHasBegun)
{
	const long call = SYS_eventfd2;
	const Epoll set;
	call_filter filter;
	end a, b;

	ends_connect(&a, &b);
	set.add(b.fd, EPOLLIN);
	watched_set = set.fd;
	watched_member = b.fd;

	const Thread waiter([&] { EXPECT_EQ(set.wait(-1).size(), 1U); });

	waiter.await_blocked();
	call_filter_init(&filter, &call, 1, SECCOMP_RET_USER_NOTIF, SECCOMP_RET_ALLOW);
	call_supervise(&filter, refuse_eventfd);
	for (int round = 0; round < 50; round++) {
		end_send(&b, 1);
		end_receive(&a, 1);
	}
	EXPECT_EQ(refusals > 0, test_has_shunt());
	EXPECT_EQ(gaps, 0);
	end_send(&a, 1);
}

class ThreadsOutOfDescriptors : public Fast, public testing::WithParamInterface<bool>
{
protected:
	void use_every_number()
	{
		const bool is_hard = GetParam();
		rlimit limit{};

		MUST(getrlimit(RLIMIT_NOFILE, &limit));
		limit = { 200, is_hard ? 200 : limit.rlim_max };
		MUST(setrlimit(RLIMIT_NOFILE, &limit));
		for (int fd; (fd = dup(STDERR_FILENO)) >= 0;)
			fillers.push_back(fd);
	}

	void check_wake_up(const Epoll &awaited, const Epoll &inner)
	{
		end_send_fast(&client, 10);
		{
			const Thread waiter([&] { EXPECT_EQ(awaited.wait(-1).size(), 1U); });

			waiter.await_blocked();
			use_every_number();
			inner.add(server.fd, EPOLLIN);
		}
		EXPECT_EQ(inner.wait(0), (Epoll::Events{ { server.fd, EPOLLIN } }));
		end_receive(&server, 10);
		EXPECT_EQ(awaited.wait(0), Epoll::Events{});
		for (const int fd : fillers)
			close(fd);
	}

	std::vector<int> fillers;
};

TEST_P(ThreadsOutOfDescriptors, AWaitThatHasBegunHearsOfANewMember)
{
	const Epoll set;

	check_wake_up(set, set);
}

TEST_P(ThreadsOutOfDescriptors, AWaitThatHasBegunHearsOfAnInnerSetsNewMember)
{
	const Epoll outer, inner;

	outer.add(inner.fd, EPOLLIN);
	check_wake_up(outer, inner);
}

INSTANTIATE_TEST_SUITE_P(Wait, ThreadsOutOfDescriptors, testing::Bool(),
			 [](const auto &test) { return test.param ? "Hard" : "Soft"; });

int refuse_watch(const seccomp_data *call)
{
	return (int)call->args[0] == watched_set && call->args[1] == EPOLL_CTL_ADD ? ENOSPC : 0;
}

/* As at fs.epoll.max_user_watches. */
TEST_F(Threads, AMemberThatAWaitCannotBeToldOfIsRefused)
{
	const long call = SYS_epoll_ctl;
	const Epoll set;
	call_filter filter;
	int pipe_ends[2];

	/* With a socket that is polled, the wait would be Shunt's own from the start. */
	MUST(pipe(pipe_ends));
	set.add(pipe_ends[0], EPOLLIN);

	const Thread waiter([&] { EXPECT_EQ(set.wait(-1).size(), 1U); });

	waiter.await_blocked();
	watched_set = set.fd;
	call_filter_init(&filter, &call, 1, SECCOMP_RET_USER_NOTIF, SECCOMP_RET_ALLOW);
	call_supervise(&filter, refuse_watch);
	for (int attempt = 0; attempt < 2; attempt++)
		EXPECT_EQ(set.control(EPOLL_CTL_ADD, server.fd, EPOLLIN), -ENOSPC);
	EXPECT_EQ(set.control(EPOLL_CTL_DEL, server.fd, 0), -ENOENT);
	close(pipe_ends[1]);
}

TEST_F(Threads, ConnectionsComeAndGoInParallel)
{
	std::deque<Thread> threads;

	for (int i = 0; i < 4; i++)
		threads.emplace_back([] {
			for (size_t round = 0; round < test_scaled(60); round++) {
				const Epoll set;
				end a, b;

				ends_connect(&a, &b);
				set.add(b.fd, EPOLLIN);
				ends_make_fast(&a, &b);
				end_send_fast(&a, 100);
				end_close(&a);
				EXPECT_EQ(set.wait(-1), (Epoll::Events{ { b.fd, EPOLLIN } }));
				end_receive_to_eof(&b);
				end_close(&b);
				close(set.fd);
			}
		});
}
} // namespace
