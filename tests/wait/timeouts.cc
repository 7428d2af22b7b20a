/* Timeouts that are negative, clocks that are faked or shifted, and a wake-up that fails. */
#include <glob.h>
#include <sched.h>
#include <semaphore.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <fstream>
#include <sstream>

#include "wait/waiters.h"

namespace
{
void set_negative(int fd, int name)
{
	const timeval past = { -1, 500000 };

	MUST(setsockopt(fd, SOL_SOCKET, name, &past, sizeof(past)));
}

void expect_blocking_receive(const end &own, const end &peer)
{
	const Thread reader([&] { end_receive(&own, 1); });

	reader.await_blocked();
	end_send(&peer, 1);
}

using NegativeTimeout = Fast;

TEST_F(NegativeTimeout, ReceiveDoesNotWaitUntilItIsSetAgain)
{
	set_negative(server.fd, SO_RCVTIMEO);
	EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), -EAGAIN);
	end_deliver(&client, &server, 1);
	end_receive(&server, 1);
	net_set_timeout(server.fd, SO_RCVTIMEO, 0);
	expect_blocking_receive(server, client);
}

TEST_F(NegativeTimeout, SendDoesNotWaitButReceiveDoes)
{
	ssize_t sent;

	set_negative(client.fd, SO_SNDTIMEO);
	expect_blocking_receive(client, server);
	while ((sent = outcome(end_try_send(&client, 64 * KiB, 0))) > 0)
		continue;
	EXPECT_EQ(sent, -EAGAIN);
}

TEST_F(NegativeTimeout, FromAnotherProcessCounts)
{
	EXPECT_EQ(child_wait(in_child([&] { set_negative(server.fd, SO_RCVTIMEO); })), 0);
	ends_make_fast(&client, &server);
	EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), -EAGAIN);
}

TEST_F(NegativeTimeout, OfAListenerIsInherited)
{
	const int listener = net_listen(NET_IPV4);

	set_negative(listener, SO_RCVTIMEO);
	ends_init(&client, &server);
	client.fd = net_connect(NET_IPV4, net_port(listener));
	net_await(listener, POLLIN);
	server.fd = net_accept(listener);
	for (int round = 0; round < 50; round++) {
		end_send(&client, 1);
		net_await(server.fd, POLLIN);
		end_receive(&server, 1);
		ASSERT_EQ(outcome(end_try_receive(&server, 1, 0)), -EAGAIN);
	}
}

uint64_t true_ms()
{
	timespec now;

	KERNEL_CALL(SYS_clock_gettime, CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

struct Fake {
	const char *name, *time;
	bool before_shunt;
	/* Given to poll and its kin, and how many true milliseconds it lasts at least. */
	int timeout;
	uint64_t lasts = 15;
	const char *spin = nullptr;
};

class FakedClock : public Fast, public testing::WithParamInterface<Fake>
{
protected:
	void SetUp() override
	{
		const std::string own = getenv("LD_PRELOAD") ? getenv("LD_PRELOAD") : "";
		glob_t found;

		if (test_is_sanitized() ||
		    glob(getenv("SHUNT_TEST_FAKETIME")
				 ?: "/usr/lib{/*,64}/faketime/libfaketimeMT.so.1",
			 GLOB_BRACE, nullptr, &found))
			case_skip("this needs libfaketime, and no sanitizer");

		const std::string fake = found.gl_pathv[0];
		const std::string preload =
			"LD_PRELOAD=" +
			(GetParam().before_shunt ? fake + ":" + own : own + ":" + fake);
		const std::string time = std::string("FAKETIME=") + GetParam().time;

		/* The harness's own limits go by the monotonic clock, and would pass in a moment.
		 */
		case_restart_with(preload.c_str(), time.c_str(),
				  GetParam().timeout > 20 ? "FAKETIME_DONT_FAKE_MONOTONIC=1"
							  : "FAKETIME_DONT_FAKE_MONOTONIC=0",
				  GetParam().spin, nullptr);
		remove_shared_memory();
		Fast::SetUp();
	}

	/* libfaketime would do it only in exit(). */
	static void remove_shared_memory()
	{
		std::istringstream names(getenv("FAKETIME_SHARED") ? getenv("FAKETIME_SHARED")
								   : "");
		std::string semaphore, memory;

		names >> semaphore >> memory;
		sem_unlink(semaphore.c_str());
		shm_unlink(memory.c_str());
	}

	void expect_timeouts()
	{
		for (const Waiter &waiter : waiters()) {
			pollfd entry = { server.fd, POLLIN, 0 };
			const uint64_t start = true_ms();
			const std::string name = waiter.name;

			/* libfaketime scales few of the others. */
			if (name != "poll" && name != "select" && name != "epoll_wait")
				continue;
			EXPECT_EQ(waiter.wait(&entry, 1, GetParam().timeout, nullptr), 0);
			EXPECT_GE(true_ms() - start, GetParam().lasts) << waiter.name;
		}

		const uint64_t start = true_ms();

		net_set_timeout(server.fd, SO_RCVTIMEO, 30000);
		EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), -EAGAIN);
		EXPECT_GE(true_ms() - start, 15U);
	}
};

TEST_P(FakedClock, TimeoutsLastAsLongAsWithoutShunt)
{
	const Thread other([&] { end_receive(&client, 1); });

	other.await_blocked();
	expect_timeouts();
	end_send_fast(&server, 1);
}

/* Unscaled, the timeout of the quick clock would outlast the watchdog. */
INSTANTIATE_TEST_SUITE_P(Clocks, FakedClock,
			 testing::Values(Fake{ "Ahead", "+1d", false, 20 },
					 Fake{ "BehindAndFirst", "-1d", true, 20 },
					 Fake{ "Frozen", "2020-01-01 00:00:00", false, 20 },
					 Fake{ "Quick", "+0 x10000", false, 200000 },
					 Fake{ "QuickAndFirst", "+0 x10000", true, 200000 },
					 Fake{ "Slow", "+0 x0.1", false, 2 }),
			 ByName());

using ScaledClock = FakedClock;

/* For poll, libfaketime rounds this timeout down to nothing. */
TEST_P(ScaledClock, SelectLastsItsTimeByThatClock)
{
	const auto start = std::chrono::system_clock::now();
	timeval timeout = { 0, GetParam().timeout * 1000L };
	fd_set readable{};

	FD_SET(server.fd, &readable);
	EXPECT_EQ(select(server.fd + 1, &readable, nullptr, nullptr, &timeout), 0);
	EXPECT_GE(std::chrono::system_clock::now() - start,
		  std::chrono::milliseconds(GetParam().timeout - 1));
}

INSTANTIATE_TEST_SUITE_P(, ScaledClock, testing::Values(Fake{ "Quick", "+0 x100", false, 99 }),
			 ByName());

using ShmFakedClock = FakedClock;

/* A thread spins only for a peer that was last seen on another processor. */
TEST_P(ShmFakedClock, SpinningShortensNoTimeout)
{
	cpu_set_t allowed;
	int turn = 0;

	MUST(sched_getaffinity(0, sizeof(allowed), &allowed));
	for (size_t cpu = 0; cpu < CPU_SETSIZE && turn < 2; cpu++) {
		cpu_set_t one{};

		CPU_SET(cpu, &one);
		if (!CPU_ISSET(cpu, &allowed) || sched_setaffinity(0, sizeof(one), &one) || turn++)
			continue;
		end_send_fast(&client, 1);
		end_receive(&server, 1);
	}
	if (turn < 2)
		case_skip("this needs two processors");
	expect_timeouts();
}

INSTANTIATE_TEST_SUITE_P(, ShmFakedClock,
			 testing::Values(Fake{ "Slow", "+0 x0.1", false, 20, 190,
					       "SHUNT_SPIN=forever" }),
			 ByName());

using TimeNamespace = Fast;

TEST_F(TimeNamespace, ChildWhoseClockIsBehindWaitsAndGoesFast)
{
	const Epoll set;

	set.add(server.fd, EPOLLIN);
	EXPECT_TRUE(set.wait(1).empty());
	if (unshare(CLONE_NEWTIME))
		case_skip("no time namespace can be made here");
	std::ofstream("/proc/self/timens_offsets") << "monotonic -" << true_ms() / 2000 << " 0\n";
	EXPECT_EQ(child_wait(in_child([&] {
			  EXPECT_TRUE(set.wait(5).empty());
			  ends_connect(&client, &server);
			  ends_make_fast(&client, &server);
			  set.add(server.fd, EPOLLIN);
			  EXPECT_TRUE(set.wait(5).empty());
			  end_send_fast(&client, 1);
			  EXPECT_EQ(set.wait(-1).count(server.fd), 1U);
		  })),
		  0);
}

using ShmBell = Fast;

TEST_F(ShmBell, ThatFailsForWantOfMemoryIsRungAgain)
{
	static std::atomic<int> refusals{ 3 };
	static int own_fd;
	const long calls[] = { SYS_sendto };
	const Thread reader([&] { end_receive(&server, 1); });
	call_filter filter;

	own_fd = client.fd;
	reader.await_blocked();
	call_filter_init(&filter, calls, 1, SECCOMP_RET_USER_NOTIF, SECCOMP_RET_ALLOW);
	call_supervise(&filter, [](const seccomp_data *call) {
		return (int)call->args[0] != own_fd && refusals-- > 0 ? ENOBUFS : 0;
	});
	end_send_fast(&client, 1);
	AWAIT(reader.finished());
}
} // namespace
