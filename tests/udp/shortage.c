/* Whichever resource Shunt is refused, no datagram is lost, and later sockets go fast. */
#include <sys/epoll.h>

#include "udp/pair.h"

#define ROUNDS 60

static void exchange_both_ways(void)
{
	struct epoll_event event = { .events = EPOLLIN };
	struct pair pair, back;
	int set;

	shortage_start();
	pair = pair_open(NET_IPV4);
	set = MUST(epoll_create1(0));
	MUST(epoll_ctl(set, EPOLL_CTL_ADD, pair.receiver, &event));
	pair_exchange(&pair, SMALL);
	back = pair_reversed(&pair);
	for (int i = 0; i < ROUNDS; i++) {
		pair_send(&pair, SMALL);
		CHECK_EQ(epoll_wait(set, &event, 1, -1), 1);
		pair_receive(&pair, SMALL);
		pair_exchange(&back, i % 10 ? SMALL : 5000);
		pause_for_upgrade();
	}
	check_is_empty(pair.receiver);
	status_check_reason_is_not(pair.receiver, "stdio");
	pair_close(&pair);
}

static void open_another(void)
{
	pair_fast(NET_IPV4);
}

TEST_IN_C(ShmDatagramShortage, InALookupAndInWaits)
{
	shortage_sweep(exchange_both_ways, open_another);
}

TEST_IN_C(DatagramShortage, OnlyRdmaWaitsForTheRandomSourceAfterABoot)
{
	struct pair pair;

	shortage_of_entropy_start();
	pair = pair_open(NET_IPV4);
	if (test_path() == SHUNT_PATH_RDMA) {
		pair_await_reason(&pair, pair.sender, "no_entropy");
		shortage_of_entropy_end();
	}
	pair_make_fast(&pair);
}
