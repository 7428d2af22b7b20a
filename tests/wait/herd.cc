/* One event wakes a fixed number of threads, however many wait for it, and none is left asleep. */
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <atomic>
#include <list>

#include "wait/waiters.h"

namespace
{
constexpr int THREADS = 32, EVENTS = 40;

class ThreadHerd : public Fast
{
protected:
	/* Each call of `take` waits for an event and uses it up. */
	void expect_few_wake_ups(const std::function<void()> &cause,
				 const std::function<void()> &take, bool on_kernel_too = true)
	{
		std::atomic<long> sleeps{ 0 };
		std::atomic<int> taken{ 0 };
		std::list<Thread> threads;

		for (int i = 0; i < THREADS; i++) {
			threads.emplace_back([&] {
				rusage usage{};

				do
					take();
				while (++taken <= EVENTS);
				MUST(getrusage(RUSAGE_THREAD, &usage));
				sleeps += usage.ru_nvcsw;
			});
			threads.back().await_blocked();
		}
		for (int event = 1; event <= EVENTS + THREADS; event++) {
			cause();
			AWAIT(taken == event);
			usleep(2000);
		}
		threads.clear();
		if (on_kernel_too || test_has_shunt()) {
			EXPECT_LT(sleeps, (EVENTS + THREADS) * THREADS / 4);
		}
	}

	void send_byte() const
	{
		CHECK_EQ(send(client.fd, "x", 1, 0), 1);
	}
};

using ShmThreadHerd = ThreadHerd;

/* The kernel wakes them all. */
TEST_F(ShmThreadHerd, OnASocket)
{
	const traffic before = traffic_of(client.fd);

	expect_few_wake_ups([&] { send_byte(); },
			    [&] {
				    char byte;

				    CHECK_EQ(recv(server.fd, &byte, 1, 0), 1);
			    },
			    false);
	traffic_check_path(client.fd, &before);
}

TEST_F(ShmThreadHerd, OnAnEpollSetForFastAndKernelEvents)
{
	const int counter = MUST(eventfd(0, EFD_NONBLOCK));
	const traffic before = traffic_of(client.fd);
	const Epoll set;
	int turn = 0;

	set.add(server.fd, EPOLLIN | EPOLLET);
	set.add(counter, EPOLLIN | EPOLLET);
	expect_few_wake_ups(
		[&] { turn++ % 2 ? send_byte() : (void)MUST(eventfd_write(counter, 1)); },
		[&] {
			epoll_event event;
			char bytes[8];

			CHECK_EQ(epoll_wait(set.fd, &event, 1, -1), 1);
			CHECK(read(event.data.fd, bytes, sizeof(bytes)) > 0);
		});
	traffic_check_path(client.fd, &before);
}

TEST_F(ThreadHerd, LevelTriggeredEventReachesEveryWaiter)
{
	std::list<Thread> threads;
	const Epoll set;

	set.add(server.fd, EPOLLIN);
	for (int i = 0; i < 8; i++)
		threads.emplace_back([&] { EXPECT_EQ(set.wait(-1).size(), 1U); }).await_blocked();
	end_send_fast(&client, 1);
}

TEST_F(ThreadHerd, OneSendServesAsManyReadersAsItHasBytes)
{
	std::list<Thread> threads;

	for (int i = 0; i < 8; i++)
		threads.emplace_back([&] {
			       char byte;

			       EXPECT_EQ(recv(server.fd, &byte, 1, 0), 1);
		       })
			.await_blocked();
	end_send_fast(&client, 8);
}
} // namespace
