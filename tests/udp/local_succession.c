/* A group's datagrams reach whoever holds a member's socket next. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "udp/group.h"

#define QUEUED 20
#define LARGE 1000

TEST_IN_C(ShmGroupSuccession, AProgramThatInheritsAMemberGetsItsQueueAndGoesFast)
{
	struct pair feed = { .receiver = 100, .to = group_address(NET_IPV4, 1) };

	if (!test_number("MEMBER", 0)) {
		group_set_up(NULL);
		feed = group_open(NET_IPV4, 1);
		group_make_fast(&feed, 1);
		feed.sent = 0;
		for (int i = 0; i < 10; i++)
			pair_send(&feed, SMALL);
		MUST(dup2(feed.receiver, 100));
		case_restart_with("MEMBER=1", NULL);
	}
	feed.sender = net_socket(NET_IPV4, SOCK_DGRAM);
	feed.sent = 10;
	pair_send(&feed, SMALL);
	group_catch_up(&feed, feed.sent);
	group_make_fast(&feed, 1);
}

static uint64_t bytes_sent_out(void)
{
	FILE *file = fopen("/proc/self/net/dev", "r");
	char line[512], *field = NULL;

	CHECK(file);
	while (!field && fgets(line, sizeof(line), file))
		field = strstr(line, NET_INTERFACE ":");
	fclose(file);
	CHECK(field);
	field = strchr(field, ':') + 1;
	for (int skipped = 0; skipped < 8; skipped++)
		strtoull(field, &field, 10);
	return strtoull(field, NULL, 10);
}

static void queue_up(struct pair *feed, int count, size_t size)
{
	for (int i = 0; i < count; i++)
		pair_send(feed, size);
	CHECK_EQ(kernel_has_input(feed->receiver), !test_has_shunt());
}

/* To a program that leaves the socket alone. */
static void lend(int fd)
{
	MUST(fcntl(fd, F_SETFD, 0));
	CHECK_EQ(child_wait(peer_start(PEER_PLAIN, "use 0")), 0);
	MUST(fcntl(fd, F_SETFD, FD_CLOEXEC));
}

static void check_lending(enum net_family family, bool sender_stays)
{
	struct pair feed = group_open_fast(family);
	const uint16_t port = net_port(feed.sender);
	uint64_t sent_out;

	queue_up(&feed, QUEUED, LARGE);
	if (!sender_stays)
		close(feed.sender);
	sent_out = bytes_sent_out();
	lend(feed.receiver);
	CHECK(bytes_sent_out() - sent_out < LARGE);
	while (feed.received < feed.sent) {
		struct net_address source = { .size = sizeof(source.storage) };
		struct net_address expected = group_source(family);

		CHECK_EQ(KERNEL_CALL(SYS_recvfrom, feed.receiver, NULL, 0,
				     MSG_PEEK | MSG_DONTWAIT | MSG_TRUNC, &source.any,
				     &source.size),
			 LARGE);
		/* It lies at the same place in both families. */
		((struct sockaddr_in *)&expected.storage)->sin_port = htons(port);
		CHECK(!memcmp(&source.storage, &expected.storage, expected.size));
		group_receive_plainly(&feed, LARGE);
	}
	check_is_empty(feed.receiver);
	close(feed.receiver);
	if (sender_stays) {
		CHECK_EQ(net_option(feed.sender, SOL_SOCKET, SO_REUSEADDR), 0);
		close(feed.sender);
	}
}

TEST_IN_C(ShmGroupSuccession, TheQueueMovesToTheKernelSocketByEachMeansAndStaysOnThisHost)
{
	group_set_up(NULL);
	for (int has_raw = 1; has_raw >= 0; has_raw--) {
		for (enum net_family family = NET_IPV4; family <= NET_IPV6; family++) {
			check_lending(family, true);
			check_lending(family, false);
		}
		process_drop_capabilities();
	}
}

TEST_IN_C(ShmGroupSuccession, ASenderInTheMembersProcessStaysSharedWithTheChild)
{
	struct pair feed;
	pid_t child;

	group_set_up(NULL);
	process_drop_capabilities();
	feed = group_open_fast(NET_IPV4);
	queue_up(&feed, QUEUED, SMALL);
	child = MUST(fork());
	if (!child) {
		for (int i = 0; i < 100; i++, usleep(3000))
			pair_send(&feed, SMALL);
		if (test_has_shunt())
			status_check_reason(feed.sender, "shared");
		_exit(0);
	}
	CHECK_EQ(child_wait(child), 0);
}

/* The sender goes on between the fork and the exec. */
TEST_IN_C(ShmGroupSuccession, AProgramWithoutShuntReadsTheQueueAndThenWhatFollows)
{
	const int output = MUST(memfd_create("output", 0));
	struct stage *stage = stage_new();
	uint8_t bytes[SMALL];
	struct pair feed;
	char total[32];
	pid_t heir;

	group_set_up(NULL);
	feed = group_open_fast(NET_IPV4);
	queue_up(&feed, QUEUED, SMALL);
	snprintf(total, sizeof(total), "-c%d", 2 * QUEUED * SMALL);
	heir = MUST(fork());
	if (!heir) {
		stage_await(stage, 1);
		MUST(dup2(feed.receiver, 0));
		MUST(dup2(output, 1));
		MUST(execvpe("head", (char *[]){ "head", total, NULL }, (char *[]){ NULL }));
	}
	close(feed.receiver);
	for (int i = 0; i < QUEUED; i++)
		pair_send(&feed, SMALL);
	stage_reach(stage, 1);
	CHECK_EQ(child_wait(heir), 0);
	for (int i = 0; i < 2 * QUEUED; i++) {
		CHECK_EQ(pread(output, bytes, SMALL, i * SMALL), SMALL);
		pattern_check(bytes, SMALL, feed.received++, 0);
	}
}

TEST_IN_C(ShmGroupSuccession, WhatTheKernelSocketHasNoRoomForKeepsItsPlace)
{
	struct pair feed;

	group_set_up(NULL);
	feed = group_open_fast(NET_IPV4);
	queue_up(&feed, test_has_shunt() ? 1000 : 200, SMALL);
	lend(feed.receiver);
	group_catch_up(&feed, feed.received + 150);
	for (int i = 0; i < QUEUED; i++)
		pair_send(&feed, SMALL);
	group_catch_up(&feed, feed.sent);
	check_is_empty(feed.receiver);
}

TEST_IN_C(ShmGroupSuccession, NobodyElseHearsTheQueueAgain)
{
	struct pair feed, other;
	uint64_t sent_out;

	group_set_up(NULL);
	feed = group_open_fast(NET_IPV4);
	other = group_join_plainly(&feed);
	queue_up(&feed, QUEUED, SMALL);
	lend(feed.receiver);
	while (other.received < feed.sent)
		group_receive_plainly(&other, SMALL);
	CHECK(!kernel_has_input(other.receiver));
	group_catch_up(&feed, feed.sent);
	CHECK_EQ(KERNEL_CALL(SYS_close, other.receiver), 0);
	/* With no member left on this host, even a TTL of 0 would reach the link. */
	group_make_fast(&feed, 1);
	queue_up(&feed, QUEUED, LARGE);
	group_set(feed.receiver, MCAST_LEAVE_GROUP, &feed.to, NULL);
	sent_out = bytes_sent_out();
	lend(feed.receiver);
	CHECK(bytes_sent_out() - sent_out < LARGE);
	while (feed.received < feed.sent)
		pair_receive(&feed, LARGE);
}

TEST_IN_C(ShmGroupSuccession, AFirewallThatDropsWhatIsSentAgainCostsNothing)
{
	struct pair feed;

	group_set_up(NULL);
	group_block("udp dport 7000 ip ttl 0");
	feed = group_open_fast(NET_IPV4);
	queue_up(&feed, QUEUED, SMALL);
	process_fork_briefly();
	group_catch_up(&feed, feed.sent);
	check_is_empty(feed.receiver);
}

TEST_IN_C(ShmGroupSuccession, NothingIsSentAgainOnceAnotherHolderMayHaveLeftTheGroup)
{
	struct stage *stage = stage_new();
	struct pair feed;
	uint64_t sent_out;
	pid_t child;

	group_set_up(NULL);
	feed = group_open(NET_IPV4, 1);
	net_set_option(feed.receiver, SOL_IP, IP_RECVTTL, 1);
	group_make_fast(&feed, 1);
	queue_up(&feed, QUEUED, LARGE);
	sent_out = bytes_sent_out();
	child = MUST(fork());
	if (!child) {
		stage_await(stage, 1);
		lend(feed.receiver);
		_exit(0);
	}
	group_set(feed.receiver, MCAST_LEAVE_GROUP, &feed.to, NULL);
	stage_reach(stage, 1);
	CHECK_EQ(child_wait(child), 0);
	CHECK(bytes_sent_out() - sent_out < LARGE);
	while (feed.received < feed.sent)
		pair_receive(&feed, LARGE);
	close(feed.receiver);
}

TEST_IN_C(ShmGroupSuccession, TheKernelSocketIsFilledAsFarAsTheKernelWouldFillIt)
{
	struct pair feed;

	group_set_up(NULL);
	feed = group_open_fast(NET_IPV4);
	queue_up(&feed, 2, 65000);
	lend(feed.receiver);
	for (int i = 0; i < 2; i++) {
		CHECK(kernel_has_input(feed.receiver));
		group_receive_plainly(&feed, 65000);
	}
}

/* The sender never pauses, so that the queue is moved in the middle of its stream. */
TEST_IN_C(ShmGroupSuccession, ASoleMemberThatForksKeepsTheOrderOfAFlood)
{
	_Atomic uint64_t *read = shared_alloc(sizeof(*read));
	struct pair feed;

	group_set_up(NULL);
	feed = group_open(NET_IPV4, 1);
	if (!MUST(fork())) {
		close(feed.receiver);
		while (*read != UINT64_MAX)
			if (feed.sent < *read + 150)
				pair_send(&feed, SMALL);
		_exit(0);
	}
	close(feed.sender);
	for (int round = 0; round < 20; round++) {
		const uint64_t before = status_of(feed.receiver).fast_bytes_received;

		do {
			group_catch_up(&feed, feed.received + 100);
			*read = feed.received;
		} while (test_has_shunt() &&
			 status_of(feed.receiver).fast_bytes_received < before + 400 * SMALL);
		process_fork_briefly();
	}
	*read = UINT64_MAX;
}

static struct {
	_Atomic uint64_t wanted, sent;
} * rival;

static int outrun(const struct seccomp_data *call)
{
	(void)call;
	for (rival->wanted += 2; rival->sent < rival->wanted;)
		KERNEL_CALL(SYS_nanosleep, &(struct timespec){ .tv_nsec = 20000 });
	return 0;
}

/* Gives the fast sender to a child, which sends as many as are wanted. */
static void start_rival(struct pair *feed)
{
	rival = shared_alloc(sizeof(*rival));
	if (!MUST(fork())) {
		close(feed->receiver);
		for (;; usleep(20))
			for (; feed->sent < rival->wanted; rival->sent = feed->sent)
				pair_send(feed, SMALL);
	}
	close(feed->sender);
	do {
		group_catch_up(feed, ++rival->wanted);
		usleep(300);
	} while (test_has_shunt() && !status_of(feed->receiver).fast_bytes_received);
	rival->wanted += QUEUED;
	AWAIT(rival->sent == rival->wanted);
}

/* From now on it sends two for each datagram that is sent again here. */
static void be_outrun(void)
{
	struct call_filter filter;

	call_filter_init(&filter, (const long[]){ SYS_sendmsg }, 1, SECCOMP_RET_USER_NOTIF,
			 SECCOMP_RET_ALLOW);
	call_supervise(&filter, outrun);
}

TEST_IN_C(ShmGroupSuccession, AForkDoesNotChaseASenderThatOutrunsIt)
{
	struct pair feed;
	uint64_t before;

	group_set_up(NULL);
	feed = group_open(NET_IPV4, 1);
	net_set_option(feed.receiver, SOL_SOCKET, SO_RCVBUFFORCE, 4 << 20);
	start_rival(&feed);
	before = rival->sent;
	be_outrun();
	process_fork_briefly();
	CHECK_EQ(rival->sent > before, test_has_shunt());
	CHECK(rival->sent - before < 1000);
	group_catch_up(&feed, rival->sent);
}

/* The TTL keeps the queue where it is at the fork, after which the sender uses the kernel. */
TEST_IN_C(ShmGroupSuccession, AQueueThatAForkHasLeftIsNotSentAgainAmongLaterDatagrams)
{
	struct pair feed;

	group_set_up(NULL);
	feed = group_open(NET_IPV4, 1);
	net_set_option(feed.receiver, SOL_IP, IP_RECVTTL, 1);
	start_rival(&feed);
	process_fork_briefly();
	be_outrun();
	lend(feed.receiver);
	group_catch_up(&feed, ++rival->wanted);
}

TEST_IN_C(ShmGroupSuccession, WeighingTheKernelsQueueLeavesAnErrorForTheNextHolder)
{
	const struct net_address nobody = net_address_for(NET_IPV4, 7);
	struct pair feed;
	pid_t child;

	group_set_up(NULL);
	feed = group_open(NET_IPV4, 1);
	net_set_option(feed.receiver, SOL_IP, IP_RECVERR, 1);
	group_make_fast(&feed, 1);
	queue_up(&feed, 1, SMALL);
	pair_send_plainly(&feed, SMALL);
	CHECK_EQ(sendto(feed.receiver, "x", 1, 0, &nobody.any, nobody.size), 1);
	CHECK_EQ(net_await(feed.receiver, POLLIN), POLLIN | POLLERR);
	child = MUST(fork());
	if (!child)
		_exit(net_option(feed.receiver, SOL_SOCKET, SO_ERROR));
	CHECK_EQ(child_wait(child), ECONNREFUSED);
}

TEST_IN_C(ShmGroupSuccession, ADatagramThatLoopbackHoldsBackIsReadOnce)
{
	struct pair feed, direct;

	group_set_up(NULL);
	feed = group_open_fast(NET_IPV4);
	direct = (struct pair){ .sender = net_socket(NET_IPV4, SOCK_DGRAM | SOCK_CLOEXEC),
				.receiver = feed.receiver,
				.to = net_address_for(NET_IPV4, GROUP_PORT) };
	pair_make_fast(&direct);
	if (system("LD_PRELOAD= PATH=$PATH:/usr/sbin "
		   "tc qdisc add dev lo root tbf rate 1mbit burst 2k latency 1s"))
		case_skip("no tc, or no token bucket filter");
	group_make_fast(&feed, 1);
	pair_make_fast(&direct);
	for (int i = 0; i < QUEUED; i++)
		pair_send(&direct, LARGE);
	lend(feed.receiver);
	while (direct.received < direct.sent)
		pair_receive(&direct, LARGE);
	usleep(50000);
	check_is_empty(feed.receiver);
}

/* Far longer than a sender takes to find that it need send no copies. */
static void send_for_a_while(struct pair *feed)
{
	group_make_fast(feed, 1);
	for (int i = 0; i < 50; i++, usleep(5000))
		pair_exchange(feed, SMALL);
}

TEST_IN_C(ShmGroupSuccession, WithoutAMirrorAChildThatHasNotUsedItsSocketMissesNothing)
{
	_Atomic uint64_t *sent = shared_alloc(sizeof(*sent));
	struct pair feed, heir;
	pid_t child;

	group_set_up(NO_MIRROR);
	heir = group_open(NET_IPV4, 1);
	child = MUST(fork());
	if (!child) {
		close(heir.sender);
		AWAIT(*sent);
		group_catch_up(&heir, *sent);
		_exit(0);
	}
	close(heir.receiver);
	feed = group_join(&heir);
	send_for_a_while(&feed);
	*sent = feed.sent;
	CHECK_EQ(child_wait(child), 0);
	group_omit_copies(&feed, 1);
}

TEST_IN_C(ShmGroupSuccession, WithoutAMirrorASocketOnItsWayToAnotherProgramMissesNothing)
{
	struct pair members[2];
	int channel[2];

	group_set_up(NO_MIRROR);
	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	members[0] = group_open(NET_IPV4, 1);
	members[1] = group_join(members);
	net_send_descriptor(channel[0], members[1].receiver);
	close(members[1].receiver);
	send_for_a_while(members);
	members[1].receiver = net_receive_descriptor(channel[1]);
	group_catch_up(&members[1], members->sent);
	group_omit_copies(members, 2);
}
