/* A group on one host while its network, its buffers or its members change. */
#include <arpa/inet.h>
#include <net/if.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "udp/group.h"

#define BIG 1316

static void run(const char *command)
{
	char line[512];

	snprintf(line, sizeof(line), "export LD_PRELOAD= PATH=$PATH:/usr/sbin:/sbin; %s", command);
	CHECK_EQ(system(line), 0); // NOLINT(cert-env33-c)
	/* A sender looks for news this often. */
	usleep(2000);
}

static struct pair fast_feed(void)
{
	struct pair feed = group_open(NET_IPV4, 1);

	group_make_fast(&feed, 1);
	return feed;
}

TEST_IN_C(ShmGroupChanges, ASenderFollowsTheRoute)
{
	struct pair feed, there;
	struct group_req request;

	group_set_up(NULL);
	run("ip link add other type veth peer name end; ip link set end up; ip link set other up; "
	    "ip address add 203.0.113.1/24 dev other");
	feed = there = group_open(NET_IPV4, 1);
	there.receiver = group_socket(NET_IPV4);
	request = (struct group_req){ if_nametoindex("other"), feed.to.storage };
	net_set_option(there.receiver, SOL_IP, IP_MULTICAST_ALL, 0);
	net_set_option(feed.receiver, SOL_IP, IP_MULTICAST_ALL, 0);
	MUST(setsockopt(there.receiver, SOL_IP, MCAST_JOIN_GROUP, &request, sizeof(request)));
	group_make_fast(&feed, 1);
	/* A change that is none of its business. */
	run("ip route add 192.0.2.0/24 dev other");
	pair_send(&feed, SMALL);
	group_receive_fast(&feed, SMALL);
	run("ip route replace 224.0.0.0/4 dev other");
	there.sent = there.received = feed.sent;
	pair_send(&there, SMALL);
	CHECK(net_readiness(there.receiver) & POLLIN);
	pair_receive(&there, SMALL);
	group_make_fast(&there, 1);
}

TEST_IN_C(ShmGroupChanges, EachMemberGetsOneCopyWhenTheAddressChanges)
{
	struct pair feed, plain;

	group_set_up(NULL);
	feed = fast_feed();
	plain = group_join_plainly(&feed);
	run("ip address add 203.0.113.1/24 dev " NET_INTERFACE "; "
	    "ip address delete " NET_INTERFACE_IPV4 "/24 dev " NET_INTERFACE);
	pair_send(&feed, SMALL);
	CHECK(kernel_has_input(plain.receiver));
	group_receive_plainly(&plain, SMALL);
	pair_receive(&feed, SMALL);
	check_is_empty(feed.receiver);
}

TEST_IN_C(ShmGroupChanges, TheFirstSendAfterALinkGoesDownFails)
{
	struct pair feed;

	group_set_up(NULL);
	feed = fast_feed();
	run("ip link set " NET_INTERFACE " down");
	CHECK_FAILS(sendto(feed.sender, "x", 1, 0, &feed.to.any, feed.to.size), ENETUNREACH);
	check_is_empty(feed.receiver);
}

TEST_IN_C(ShmGroupChanges, ASlowLinkRefusesANonBlockingSend)
{
	uint8_t bytes[BIG];
	struct pair feed;
	int sent = 0;

	group_set_up(NULL);
	run("tc qdisc add dev " NET_INTERFACE " root tbf rate 1mbit burst 4k limit 10m");
	feed = fast_feed();
	for (; sent < 400; sent++, feed.sent++) {
		pattern_fill(bytes, BIG, feed.sent, 0);
		if (sendto(feed.sender, bytes, BIG, MSG_DONTWAIT, &feed.to.any, feed.to.size) < 0)
			break;
		pair_receive(&feed, BIG);
	}
	CHECK(sent < 400 && errno == EAGAIN);
	check_is_empty(feed.receiver);
	run("tc qdisc delete dev " NET_INTERFACE " root");
	group_make_fast(&feed, 1);
}

static void fill_and_read(struct pair *feed, size_t size, int count)
{
	for (int i = 0; i < count; i++)
		pair_send(feed, size);
	for (int i = 0; i < count; i++)
		pair_receive(feed, size);
}

TEST_IN_C(ShmGroupChanges, ALargerBufferCountsAtOnce)
{
	struct pair feed;

	process_require_root();
	group_set_up(NULL);
	feed = fast_feed();
	net_set_option(feed.receiver, SOL_SOCKET, SO_RCVBUFFORCE, 16 << 20);
	fill_and_read(&feed, BIG, 5000);
}

TEST_IN_C(ShmGroupChanges, AVeryLargeBufferHoldsWhatTheKernelsDoes)
{
	process_require_root();
	group_set_up(NULL);
	for (int of_group = 0; of_group < 2; of_group++) {
		struct pair pair = of_group ? group_open(NET_IPV4, 1) : pair_open(NET_IPV4);

		net_set_option(pair.receiver, SOL_SOCKET, SO_RCVBUFFORCE, 100 << 20);
		group_make_fast(&pair, 1);
		fill_and_read(&pair, 60000, 1400);
		pair_close(&pair);
	}
}

static _Atomic uint32_t read_count;

static void *alternate(void *context)
{
	const struct pair *lines = context;

	for (uint32_t number = 0; number < 200000; number++) {
		const struct pair *line = &lines[number % 2];

		while (number - read_count > 100)
			sched_yield();
		MUST(sendto(line->sender, &number, sizeof(number), 0, &line->to.any,
			    line->to.size));
	}
	return NULL;
}

TEST_IN_C(ShmGroupChanges, OneSendersTwoGroupsStayInOrder)
{
	struct pair lines[2];
	pthread_t thread;
	uint32_t number;

	group_set_up("rules = ({ address = \"239.1.0.0/16\"; mirror = false; });\n");
	lines[0] = lines[1] = group_open(NET_IPV4, 1);
	lines[1].to = group_address(NET_IPV4, 2);
	group_set(lines[1].receiver, MCAST_JOIN_GROUP, &lines[1].to, NULL);
	group_make_fast(&lines[0], 1);
	group_make_fast(&lines[1], 1);
	pthread_create(&thread, NULL, alternate, lines);
	for (; read_count < 200000; read_count++) {
		CHECK_EQ(recv(lines->receiver, &number, sizeof(number), 0), sizeof(number));
		CHECK_EQ(number, read_count);
	}
	pthread_join(thread, NULL);
}

static void turn_daemon(struct pair *member, struct stage *stage, const uint64_t *next)
{
	while (test_has_shunt() && status_of(member->receiver).receive_path != SHUNT_PATH_SHM)
		pair_receive(member, SMALL);
	if (MUST(fork()))
		_exit(0);
	/* Until it touches the socket, it has not shown that it is a member. */
	stage_await(stage, 2);
	while (member->received < *next) {
		CHECK(net_readiness(member->receiver) & POLLIN);
		pair_receive(member, SMALL);
	}
	stage_reach(stage, 3);
	_exit(0);
}

TEST_IN_C(ShmGroupChanges, WithoutAMirrorAMemberThatTurnsDaemonMissesNothing)
{
	struct pair feed = { .family = NET_IPV4 }, member;
	uint64_t *next = shared_alloc(sizeof(*next));
	struct stage *stage = stage_new(), *joined = stage_new();
	pid_t child;

	group_set_up("rules = ({ address = \"239.1.0.0/16\"; mirror = false; });\n");
	feed.to = group_address(NET_IPV4, 1);
	child = MUST(fork());
	if (!child) {
		member = group_join(&feed);
		stage_reach(joined, 1);
		turn_daemon(&member, stage, next);
	}
	stage_await(joined, 1);
	feed = group_open(NET_IPV4, 1);
	for (int left = 120; left; left -= !child) {
		pair_exchange(&feed, SMALL);
		usleep(3000);
		if (child && waitpid(child, NULL, WNOHANG) == child)
			child = 0;
	}
	*next = feed.sent;
	stage_reach(stage, 2);
	stage_await(stage, 3);
}

/*
 * The kernel begins to stamp datagrams only when a worker of its own gets round to it, which this
 * thread's priority puts off. Any other socket of the host that wants stamps makes the case easy.
 */
TEST_IN_C(ShmGroupChanges, OrderHoldsBeforeTheKernelStampsDatagrams)
{
	struct sched_param priority = { .sched_priority = 1 };
	struct parcel parcel;
	struct pair feed;
	cpu_set_t here;

	group_set_up(NULL);
	feed = group_open(NET_IPV4, 1);
	CPU_ZERO(&here);
	CPU_SET((size_t)sched_getcpu(), &here);
	MUST(sched_setaffinity(0, sizeof(here), &here));
	if (sched_setscheduler(0, SCHED_FIFO, &priority))
		case_skip("no permission to raise the priority");
	for (int i = 0;
	     pair_send(&feed, SMALL), i < 5000 && !status_of(feed.sender).fast_bytes_sent; i++)
		pair_receive(&feed, SMALL);
	parcel_init(&parcel, &feed, SMALL);
	CHECK_EQ(sendmsg(feed.sender, &parcel.message, MSG_DONTROUTE), SMALL);
	group_catch_up(&feed, feed.sent);
	priority.sched_priority = 0;
	MUST(sched_setscheduler(0, SCHED_OTHER, &priority));
	group_make_fast(&feed, 1);
}
