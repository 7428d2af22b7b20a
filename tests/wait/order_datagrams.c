/* epoll lists UDP sockets in the order in which they became ready, among TCP ones too. */
#include <sys/epoll.h>

#include "udp/pair.h"

#define COUNT 3

static void add(int set, int fd)
{
	MUST(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){ EPOLLIN, { .fd = fd } }));
}

static void check_order(int set, const int *expected, int count)
{
	struct epoll_event events[COUNT + 1];

	CHECK_EQ(epoll_wait(set, events, COUNT + 1, -1), count);
	for (int i = 0; i < count; i++)
		CHECK_EQ(events[i].data.fd, expected[i]);
}

static void check_is_idle(int set)
{
	CHECK_EQ(epoll_wait(set, &(struct epoll_event){ 0 }, 1, 0), 0);
}

TEST_IN_C(ShmDatagramOrder, FollowsArrival)
{
	static const int orders[][COUNT] = { { 2, 1, 0 }, { 0, 2, 1 }, { 1, 0, 2 }, { 2, 0, 1 } };
	const int set = MUST(epoll_create1(0));
	struct pair pairs[COUNT - 1] = { pair_fast(NET_IPV4), pair_fast(NET_IPV4) };
	struct end client, server;

	ends_connect(&client, &server);
	ends_make_fast(&client, &server);
	add(set, pairs[0].receiver);
	add(set, pairs[1].receiver);
	add(set, server.fd);
	for (size_t round = 0; round < sizeof(orders) / sizeof(*orders); round++) {
		int expected[COUNT];

		pair_make_fast(&pairs[0]);
		pair_make_fast(&pairs[1]);
		check_is_idle(set);
		for (int turn = 0; turn < COUNT; turn++) {
			const int i = orders[round][turn];

			if (i < COUNT - 1)
				pair_send(&pairs[i], SMALL);
			else
				end_send_fast(&client, 1);
			expected[turn] = i < COUNT - 1 ? pairs[i].receiver : server.fd;
		}
		check_order(set, expected, COUNT);
		pair_receive(&pairs[0], SMALL);
		pair_receive(&pairs[1], SMALL);
		end_receive(&server, 1);
	}
}

TEST_IN_C(ShmDatagramOrder, FastOneDoesNotOvertakeTheKernels)
{
	const int set = MUST(epoll_create1(0));
	struct pair fast = pair_fast(NET_IPV4), slow = pair_open(NET_IPV4);

	add(set, fast.receiver);
	add(set, slow.receiver);
	check_is_idle(set);
	pair_send(&slow, SMALL);
	pair_send(&fast, SMALL);
	check_order(set, (const int[]){ slow.receiver, fast.receiver }, 2);
}
