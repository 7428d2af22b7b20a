/* epoll lists sockets in the order in which they became ready. */
#include <algorithm>
#include <numeric>

#include "wait/waiters.h"

namespace
{
using Order = std::vector<int>;

/* The descriptors that waits with that much room list, until there are `count`. */
Order listed(const Epoll &set, size_t count, int room = 64,
	     const std::function<void(int)> &serve = nullptr)
{
	Order order;

	while (order.size() < count) {
		epoll_event events[64];
		const int found = MUST(epoll_wait(set.fd, events, room, -1));

		for (int i = 0; i < found; i++) {
			order.push_back(events[i].data.fd);
			if (serve)
				serve(order.back());
		}
	}
	return order;
}

struct Mode {
	const char *name;
	uint32_t events;
	int idle_wait; /* before each round, in ms: 0 leaves the items hot, and -1 skips it */
	int room;
};

class EpollOrder : public testing::TestWithParam<Mode>
{
protected:
	static constexpr size_t COUNT = 4;

	void add_all()
	{
		for (const end &own : near)
			set.add(own.fd, GetParam().events);
	}

	void expect_every_order(const std::function<void(size_t)> &send)
	{
		std::vector<size_t> turns(COUNT);

		std::iota(turns.begin(), turns.end(), 0);
		do {
			Order expected;

			/* The kernel leaves a level-triggered item in its place until the next
			 * wait. */
			if (GetParam().idle_wait >= 0) {
				ASSERT_TRUE(set.wait(GetParam().idle_wait).empty());
			}
			for (const size_t i : turns) {
				send(i);
				expected.push_back(near[i].fd);
				await_arrival(i);
			}
			ASSERT_EQ(listed(set, COUNT, GetParam().room, [&](int fd) { serve(fd); }),
				  expected);
		} while (std::next_permutation(turns.begin(), turns.end()));
	}

	void await_arrival(size_t i) const
	{
		AWAIT(net_count(near[i].fd, FIONREAD) > 0);
	}

	void serve(int fd)
	{
		for (const end &own : near)
			if (own.fd == fd)
				end_receive(&own, 1);
		if (GetParam().events & EPOLLONESHOT)
			CHECK_EQ(set.control(EPOLL_CTL_MOD, fd, GetParam().events), 0);
	}

	end near[COUNT], far[COUNT];
	const Epoll set{};
};

TEST_P(EpollOrder, FollowsOneWriter)
{
	for (size_t i = 0; i < COUNT; i++) {
		ends_connect(&far[i], &near[i]);
		ends_make_fast(&far[i], &near[i]);
	}
	add_all();
	expect_every_order([&](size_t i) { end_send_fast(&far[i], 1); });
}

TEST_P(EpollOrder, FollowsSeveralProcesses)
{
	stage *asked[COUNT], *done[COUNT];
	pid_t writers[COUNT];
	int rounds[COUNT] = {};

	for (size_t i = 0; i < COUNT; i++) {
		asked[i] = stage_new();
		done[i] = stage_new();
		ends_connect(&far[i], &near[i]);
		writers[i] = in_child([&] {
			for (size_t other = 0; other <= i; other++)
				close(near[other].fd);
			end_make_fast(&far[i], false);
			for (int round = 1; round <= 24; round++) {
				stage_await(asked[i], round);
				end_send_fast(&far[i], 1);
				stage_reach(done[i], round);
			}
			stage_await(asked[i], 25);
		});
		close(far[i].fd);
	}
	for (const end &own : near)
		end_make_fast(&own, true);
	/* Until then, the children might be the ones to wait on it. */
	ASSERT_TRUE(set.wait(0).empty());
	add_all();
	expect_every_order([&](size_t i) {
		stage_reach(asked[i], ++rounds[i]);
		stage_await(done[i], rounds[i]);
	});
	for (size_t i = 0; i < COUNT && !HasFailure(); i++) {
		stage_reach(asked[i], 25);
		EXPECT_EQ(child_wait(writers[i]), 0);
	}
}

INSTANTIATE_TEST_SUITE_P(Modes, EpollOrder,
			 testing::Values(Mode{ "LevelHot", EPOLLIN, 0, 64 },
					 Mode{ "LevelArmed", EPOLLIN, 1, 64 },
					 Mode{ "LevelOneAtATime", EPOLLIN, 0, 1 },
					 Mode{ "Edge", EPOLLIN | EPOLLET, -1, 64 },
					 Mode{ "Oneshot", EPOLLIN | EPOLLONESHOT, -1, 3 }),
			 ByName());

/* `server` is fast, and its input always comes last. */
class EpollOvertaking : public Fast
{
protected:
	void SetUp() override
	{
		/* So that the look which goes by the clock does not hide a missing one. */
		case_restart_with("SHUNT_WAIT_KERNEL_INTERVAL=1s", nullptr);
		Fast::SetUp();
		set.add(server.fd, EPOLLIN);
	}

	void expect_first(Order order, int room = 64,
			  const std::function<void(int)> &serve = nullptr)
	{
		end_deliver(&client, &server, 1);
		order.push_back(server.fd);
		ASSERT_EQ(listed(set, order.size(), room, serve), order);
		end_receive(&server, 1);
	}

	void idle() const
	{
		ASSERT_TRUE(set.wait(0).empty());
	}

	const Epoll set{};
};

TEST_F(EpollOvertaking, NotANewConnection)
{
	for (int round = 0; round < 5; round++) {
		end a, b;

		ends_connect(&a, &b);
		set.add(b.fd, EPOLLIN);
		idle();
		end_send(&a, 1);
		expect_first({ b.fd });
		close(b.fd);
		close(a.fd);
	}
}

TEST_F(EpollOvertaking, NotAWriterWithoutShunt)
{
	end a, b;
	char byte;

	ends_connect(&a, &b);
	set.add(b.fd, EPOLLIN);
	for (int round = 0; round < 3; round++) {
		ends_exchange(&client, &server);
		idle();
		CHECK_EQ(KERNEL_CALL(SYS_write, a.fd, "x", 1), 1);
		expect_first({ b.fd });
		CHECK_EQ(read(b.fd, &byte, 1), 1);
	}
}

TEST_F(EpollOvertaking, NotSeveralWithRoomForOne)
{
	end a[3], b[3];
	char byte;

	for (size_t i = 0; i < 3; i++) {
		ends_connect(&a[i], &b[i]);
		set.add(b[i].fd, EPOLLIN);
	}
	idle();
	for (const size_t i : { 2, 0, 1 })
		CHECK_EQ(write(a[i].fd, "x", 1), 1);
	expect_first({ b[2].fd, b[0].fd, b[1].fd }, 1,
		     [&](int fd) { CHECK(fd == server.fd || read(fd, &byte, 1) == 1); });
}

TEST_F(EpollOvertaking, NotAPendingAccept)
{
	const int listener = net_listen(NET_IPV4);

	set.add(listener, EPOLLIN);
	idle();
	net_connect(NET_IPV4, net_port(listener));
	expect_first({ listener });
}

TEST_F(EpollOvertaking, NotTheEndOfAFastConnectionNorTheOtherWayRound)
{
	end a[2], b[2];

	for (size_t i = 0; i < 2; i++) {
		ends_connect(&a[i], &b[i]);
		ends_make_fast(&a[i], &b[i]);
		set.add(b[i].fd, EPOLLIN | EPOLLET);
	}
	idle();
	close(a[0].fd);
	AWAIT(KERNEL_CALL(SYS_recvfrom, b[0].fd, nullptr, 1, MSG_PEEK | MSG_DONTWAIT) != -EAGAIN);
	expect_first({ b[0].fd });
	/* Only a writer on this host tells when it closed. */
	if (test_path() == SHUNT_PATH_RDMA)
		return;
	idle();
	end_deliver(&client, &server, 1);
	close(a[1].fd);
	EXPECT_EQ(listed(set, 2), (Order{ server.fd, b[1].fd }));
}

TEST_F(EpollOvertaking, NotALinkedSocketWhoseBytesCameThroughTheKernel)
{
	end a, b;

	ends_connect(&a, &b);
	ends_make_fast(&a, &b);
	set.add(b.fd, EPOLLIN);
	/* Stdio keeps the direction on the kernel. */
	ASSERT_NE(fdopen(a.fd, "w"), nullptr);
	for (int round = 0; round < 5; round++) {
		idle();
		end_send(&a, 1);
		expect_first({ b.fd });
		end_receive(&b, 1);
	}
}

using ShmEpollOrder = testing::TestWithParam<size_t>;

/* The writer may get between the looks at two rings. The other sockets are there to be looked at.
 */
TEST_P(ShmEpollOrder, BusyWaiterNeverSeesTheLaterOneAlone)
{
	const size_t rounds = test_scaled(3000), count = GetParam();
	std::vector<end> near(count), far(count);
	const size_t turns[] = { 0, count - 1 };
	const Epoll set;
	/* Not one of the set: the kernel puts off input for a socket until its own send returns. */
	end go, await;

	ends_connect(&go, &await);
	ends_make_fast(&go, &await);
	for (size_t i = 0; i < count; i++) {
		ends_connect(&far[i], &near[i]);
		ends_make_fast(&far[i], &near[i]);
		set.add(near[i].fd, EPOLLIN | EPOLLET);
	}

	const Thread writer([&] {
		for (size_t round = 0; round < rounds; round++) {
			end_send(&far[turns[round % 2]], 1);
			end_send(&far[turns[1 - round % 2]], 1);
			end_receive(&await, 1);
		}
	});

	for (size_t round = 0; round < rounds; round++) {
		CHECK((listed(set, 2) ==
		       Order{ near[turns[round % 2]].fd, near[turns[1 - round % 2]].fd }));
		for (const size_t i : turns)
			end_receive(&near[i], 1);
		/* Puts the idle ones between the two again. */
		for (size_t i = 1; count > 2 && i < count; i++) {
			CHECK_EQ(set.control(EPOLL_CTL_DEL, near[i].fd, 0), 0);
			set.add(near[i].fd, EPOLLIN | EPOLLET);
		}
		end_send_fast(&go, 1);
	}
}

INSTANTIATE_TEST_SUITE_P(ShmSockets, ShmEpollOrder, testing::Values(2, 40));
} // namespace
