/* Multicast on one host, with no rule: what members get. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <net/if.h>
#include <netinet/udp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>

#include "udp/group.h"

static struct parcel parcel;

TEST_IN_C(ShmGroup, FastAndPlainMembersEachGetOneCopyOfEverySize)
{
	static const size_t sizes[] = { 0, 1, SMALL, 1316, 1472, 9000, LARGEST };

	group_set_up(NULL);
	for (enum net_family family = NET_IPV4; family <= NET_MAPPED; family++) {
		struct pair members[2] = { group_open(family, 1 + (int)family) }, plain;

		members[1] = group_join(members);
		group_make_fast(members, 2);
		plain = group_join_plainly(members);
		for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
			pair_send(members, sizes[i]);
			group_receive_fast(&members[0], sizes[i]);
			group_receive_fast(&members[1], sizes[i]);
			group_receive_plainly(&plain, sizes[i]);
		}
		CHECK(!kernel_has_input(plain.receiver));
		check_is_empty(members[0].receiver);
		AWAIT(status_of(members->sender).send_path == test_path());
		AWAIT(status_of(members->receiver).receive_path == test_path());
		KERNEL_CALL(SYS_close, plain.receiver);
		close(members[1].receiver);
		pair_close(members);
	}
}

static void ask_for_everything(int fd, bool ipv6)
{
	static const int options[][2] = { { IP_PKTINFO, IPV6_RECVPKTINFO },
					  { IP_RECVTTL, IPV6_RECVHOPLIMIT },
					  { IP_RECVTOS, IPV6_RECVTCLASS } };

	for (size_t i = 0; i < 3; i++)
		net_set_option(fd, ipv6 ? SOL_IPV6 : SOL_IP, options[i][ipv6], 1);
}

/* The reference is a datagram that the sender's own socket gives to the kernel. */
TEST_IN_C(ShmGroup, NeitherCopyCanBeToldFromAPlainDatagram)
{
	static struct parcel plain, copy;

	group_set_up(NULL);
	for (enum net_family family = NET_IPV4; family <= NET_IPV6; family++) {
		const bool ipv6 = family == NET_IPV6;
		struct pair feed = group_open(family, 1), slow;

		ask_for_everything(feed.receiver, ipv6);
		net_set_option(feed.sender, ipv6 ? SOL_IPV6 : SOL_IP, ipv6 ? IPV6_TCLASS : IP_TOS,
			       0x88);
		net_set_option(feed.sender, ipv6 ? SOL_IPV6 : SOL_IP,
			       ipv6 ? IPV6_MULTICAST_HOPS : IP_MULTICAST_TTL, ipv6 ? 0 : 7);
		group_make_fast(&feed, 1);
		slow = group_join(&feed);
		ask_for_everything(slow.receiver, ipv6);
		parcel_init(&parcel, &feed, SMALL);
		parcel_send(&parcel, &feed);
		pair_send_plainly(&feed, SMALL);
		CHECK_EQ(parcel_receive(&parcel, feed.receiver, 0), SMALL);
		CHECK_EQ(parcel_receive(&plain, feed.receiver, 0), SMALL);
		CHECK_EQ(parcel_receive(&copy, slow.receiver, 0), SMALL);
		for (struct parcel *one = &parcel; one; one = one == &parcel ? &copy : NULL) {
			CHECK(!memcmp(&one->name, &plain.name, plain.message.msg_namelen));
			CHECK_EQ(one->message.msg_controllen, plain.message.msg_controllen);
			CHECK(!memcmp(one->control, plain.control, plain.message.msg_controllen));
		}
		close(slow.receiver);
		pair_close(&feed);
		memset(plain.control, 0, sizeof(plain.control));
		memset(copy.control, 0, sizeof(copy.control));
	}
}

TEST_IN_C(ShmGroup, SourceFiltersChooseWhoIsHeard)
{
	group_set_up(NULL);
	for (enum net_family family = NET_IPV4; family <= NET_IPV6; family++) {
		const struct net_address source = group_source(family);
		struct pair members[2] = { group_open(family, 1) };

		members[1] = members[0];
		members[1].receiver = group_socket(family);
		group_set(members[1].receiver, MCAST_JOIN_SOURCE_GROUP, &members->to, &source);
		group_make_fast(members, 2);
		pair_send(members, 100);
		group_set(members->receiver, MCAST_BLOCK_SOURCE, &members->to, &source);
		pair_send(members, 101);
		group_set(members->receiver, MCAST_UNBLOCK_SOURCE, &members->to, &source);
		pair_send(members, 102);
		for (size_t size = 100; size <= 102; size++)
			group_receive_fast(&members[1], size);
		group_receive_fast(members, 100);
		members->received++;
		group_receive_fast(members, 102);
		close(members[1].receiver);
		pair_close(members);
	}
}

TEST_IN_C(ShmGroup, TheTwoLinesOfAFeedAreReadInTheOrderSent)
{
	struct pair lines[2];

	group_set_up(NULL);
	lines[0] = group_open_fast(NET_IPV4);
	lines[1] = (struct pair){ net_socket(NET_IPV4, SOCK_DGRAM),
				  lines->receiver,
				  NET_IPV4,
				  group_address(NET_IPV4, 2),
				  5000,
				  5000 };
	group_set(lines->receiver, MCAST_JOIN_GROUP, &lines[1].to, NULL);
	group_make_fast(&lines[1], 1);
	for (int i = 0; i < 60; i++)
		pair_send(&lines[i % 3 == 0], SMALL);
	for (int i = 0; i < 60; i++)
		group_receive_fast(&lines[i % 3 == 0], SMALL);
}

/* For a socket that asks for stamps, the kernel stamps such a datagram when it is peeked at. */
TEST_IN_C(ShmGroup, DatagramsThatTheKernelHasNotStampedKeepTheirPlace)
{
	struct pair feed;

	group_set_up(NULL);
	feed = group_open(NET_IPV4, 1);
	for (int i = 0; i < 100; i++)
		pair_send(&feed, SMALL);
	for (int i = 0; i < 60; i++) {
		pair_receive(&feed, SMALL);
		pair_send(&feed, SMALL);
		usleep(2000);
	}
	net_set_option(feed.receiver, SOL_SOCKET, SO_TIMESTAMPNS, 1);
	while (test_has_shunt() && !status_of(feed.sender).fast_bytes_sent) {
		pair_receive(&feed, SMALL);
		pair_send(&feed, SMALL);
		usleep(2000);
	}
	for (int i = 0; i < 100; i++)
		pair_receive(&feed, SMALL);
}

/* As programs do that both send to a group and hear it, such as those for mDNS. */
TEST_IN_C(ShmGroup, TwoSendersWithOneSourceAreBothHeard)
{
	struct pair members[2], other;

	group_set_up(NULL);
	members[0] = group_open(NET_IPV4, 1);
	members[1] = group_join(members);
	members[0].sender = members[0].receiver;
	group_make_fast(members, 2);
	other = members[0];
	other.sender = members[1].receiver;
	for (int i = 0; i < 60; i++, usleep(300)) {
		other.sent = members->sent++;
		pair_send(&other, SMALL);
		pair_receive(&members[0], SMALL);
		pair_receive(&members[1], SMALL);
		pair_send(members, SMALL);
		pair_receive(&members[0], SMALL);
		pair_receive(&members[1], SMALL);
	}
	check_is_empty(members[0].receiver);
	check_is_empty(members[1].receiver);
}

TEST_IN_C(ShmGroup, WorksThroughLoopbackWithNoSourceAddress)
{
	struct pair feed;
	struct ip_mreqn request = { .imr_ifindex = 1 };

	net_enter_namespace();
	feed = (struct pair){ net_socket(NET_IPV4, SOCK_DGRAM),
			      group_socket(NET_IPV4),
			      NET_IPV4,
			      group_address(NET_IPV4, 1),
			      0,
			      0 };
	request.imr_multiaddr = ((struct sockaddr_in *)&feed.to.storage)->sin_addr;
	MUST(setsockopt(feed.receiver, SOL_IP, IP_ADD_MEMBERSHIP, &request, sizeof(request)));
	MUST(setsockopt(feed.sender, SOL_IP, IP_MULTICAST_IF, &request, sizeof(request)));
	group_make_fast(&feed, 1);
	pair_exchange_fast(&feed, SMALL);
}

TEST_IN_C(ShmGroup, WorksForALinkLocalGroupAndForEndsBoundToTheDevice)
{
	struct pair feed = { .family = NET_IPV6, .to = group_address(NET_IPV6, 1) };
	struct sockaddr_in6 *group = (struct sockaddr_in6 *)&feed.to.storage;

	group_set_up(NULL);
	group->sin6_addr.s6_addr[1] = 2;
	group->sin6_addr.s6_addr[14] = 9;
	group->sin6_scope_id = if_nametoindex(NET_INTERFACE);
	feed.sender = net_socket(NET_IPV6, SOCK_DGRAM);
	feed = group_join(&feed);
	group_make_fast(&feed, 1);

	feed = group_open(NET_IPV4, 1);
	for (int fd = feed.sender; fd; fd = fd == feed.sender ? feed.receiver : 0)
		MUST(setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, NET_INTERFACE,
				sizeof(NET_INTERFACE)));
	group_make_fast(&feed, 1);
}

TEST_IN_C(ShmGroup, SegmentsReachEveryKindOfMember)
{
	struct pair members[2], plain;

	group_set_up(NULL);
	members[0] = group_open(NET_IPV4, 1);
	members[1] = group_join(members);
	net_set_option(members[1].receiver, SOL_UDP, UDP_GRO, 1);
	group_make_fast(members, 2);
	plain = group_join_plainly(members);
	parcel_init(&parcel, members, 2500);
	parcel_add(&parcel, SOL_UDP, UDP_SEGMENT, &(uint16_t){ 1000 }, 2);
	parcel_send(&parcel, members);
	group_receive_fast(&members[1], 2500);
	for (size_t done = 0; done < 2500; done += 1000) {
		const size_t size = done < 2000 ? 1000 : 500;

		CHECK_EQ(recv(members->receiver, parcel.bytes, 2500, 0), size);
		pattern_check(parcel.bytes, size, members->received, done);
		CHECK_EQ(KERNEL_CALL(SYS_read, plain.receiver, parcel.bytes, 2500), size);
		pattern_check(parcel.bytes, size, members->received, done);
	}
}

TEST_IN_C(ShmGroup, WithTheLoopOffOrBehindAFirewallNothingIsHeard)
{
	struct pair feed, blocked;

	group_set_up(NULL);
	group_block("ip daddr 239.1.0.2");
	feed = group_open_fast(NET_IPV4);
	blocked = feed;
	blocked.to = group_address(NET_IPV4, 2);
	group_set(feed.receiver, MCAST_JOIN_GROUP, &blocked.to, NULL);
	for (int i = 0; i < 100; i++, usleep(300)) {
		pair_send(&blocked, 100);
		pair_send_plainly(&feed, SMALL);
		pair_receive(&feed, SMALL);
	}
	net_set_option(feed.sender, SOL_IP, IP_MULTICAST_LOOP, 0);
	for (int i = 0; i < 100; i++, usleep(300))
		pair_send(&feed, SMALL);
	check_is_empty(feed.receiver);
}

TEST_IN_C(ShmGroup, ASlowMemberLosesItsOwnDatagramsAndCountsThem)
{
	const uint64_t burst = 5000;
	struct pair members[2];
	uint64_t kept = 0;

	group_set_up(NULL);
	members[0] = group_open(NET_IPV4, 1);
	members[1] = group_join(members);
	net_set_option(members[1].receiver, SOL_SOCKET, SO_RXQ_OVFL, 1);
	group_make_fast(members, 2);
	pair_send(members, SMALL);
	pair_receive(members, SMALL);
	CHECK_EQ(parcel_receive(&parcel, members[1].receiver, 0), SMALL);
	CHECK(!control_find(&parcel.message, SOL_SOCKET, SO_RXQ_OVFL));
	for (uint64_t i = 0; i < burst; i++) {
		pair_send(members, 1400);
		group_receive_fast(members, 1400);
	}
	while (recv(members[1].receiver, parcel.bytes, LARGEST, MSG_DONTWAIT) == 1400)
		kept++;
	CHECK(kept >= 50 && kept < burst);
	pair_send(members, SMALL);
	pair_send_plainly(members, SMALL);
	for (int i = 0; i < 2; i++) {
		CHECK_EQ(parcel_receive(&parcel, members[1].receiver, 0), SMALL);
		CHECK_EQ(parcel_number(&parcel, SOL_SOCKET, SO_RXQ_OVFL), burst - kept);
	}
}

/* A member in a process of its own, which reads until the sender's empty datagram. */
static pid_t start_member(struct pair *feed, bool by_epoll)
{
	struct stage *stage = stage_new();
	_Atomic uint64_t *fast = shared_alloc(sizeof(*fast));
	const pid_t child = MUST(fork());

	if (!child) {
		struct pair member = group_join(feed);
		struct epoll_event event = { .events = EPOLLIN | EPOLLET };
		const int set = MUST(epoll_create1(0));
		ssize_t size = -1;

		close(feed->sender);
		close(feed->receiver);
		if (by_epoll)
			MUST(epoll_ctl(set, EPOLL_CTL_ADD, member.receiver, &event));
		stage_reach(stage, 1);
		while (size) {
			size = recv(member.receiver, parcel.bytes, LARGEST,
				    by_epoll ? MSG_DONTWAIT : 0);
			if (size < 0)
				CHECK_EQ(epoll_wait(set, &event, 1, -1), 1);
			else
				pattern_check(parcel.bytes, (size_t)size, member.received++, 0);
			*fast = status_of(member.receiver).fast_bytes_received;
		}
		_exit(0);
	}
	stage_await(stage, 1);
	do
		group_make_fast(feed, 1);
	while (test_has_shunt() && !*fast);
	return child;
}

TEST_IN_C(ShmGroup, SleepingMembersWakeAndADeadOrStoppedOneHoldsUpNobody)
{
	struct pair members[2];
	pid_t blocking, edges, killed, stopped;

	group_set_up(NULL);
	members[0] = group_open(NET_IPV4, 1);
	blocking = start_member(members, false);
	edges = start_member(members, true);
	killed = start_member(members, false);
	stopped = start_member(members, false);
	MUST(kill(killed, SIGKILL));
	CHECK_EQ(child_wait(killed), -SIGKILL);
	child_stop(stopped);
	members[1] = group_join(members);
	/* Few enough for the stopped one's buffer, and for longer than it is waited for. */
	for (int i = 0; i < 60; i++, usleep(25000)) {
		pair_send(members, SMALL);
		group_receive_fast(members, SMALL);
		pair_receive(&members[1], SMALL);
	}
	MUST(kill(stopped, SIGCONT));
	group_make_fast(members, 2);
	usleep(20000);
	pair_send(members, 0);
	CHECK_EQ(child_wait(blocking), 0);
	CHECK_EQ(child_wait(edges), 0);
	CHECK_EQ(child_wait(stopped), 0);
}

TEST_IN_C(ShmGroup, AMemberMakesNoSystemCallForADatagram)
{
	struct pair feed;
	uint64_t calls = 0;

	group_set_up(NULL);
	feed = group_open_fast(NET_IPV4);
	if (!test_has_shunt())
		return;
	call_count_start();
	for (int round = 0; round < 20; round++) {
		uint64_t before;

		for (int i = 0; i < 50; i++)
			pair_send(&feed, SMALL);
		before = call_count();
		for (int i = 0; i < 50; i++)
			pair_receive(&feed, SMALL);
		calls += call_count() - before;
	}
	/* What is left is the upkeep, once a tick. */
	CHECK(calls < 100);
}

TEST_IN_C(ShmGroup, WithoutAMirrorTheKernelSendsNothingYetEveryMemberUnderShuntHearsAll)
{
	struct pair members[3];

	group_set_up(NO_MIRROR);
	members[0] = group_open(NET_IPV4, 1);
	/* One that was there first, and is slow to start reading. */
	members[1] = group_join(members);
	group_make_fast(members, 1);
	for (int i = 0; i < 100; i++, usleep(2000))
		pair_exchange(members, SMALL);
	while (members[1].received < members->sent)
		pair_receive(&members[1], SMALL);
	group_omit_copies(members, 2);
	/* One that comes late, */
	members[2] = group_join(members);
	group_omit_copies(members, 3);
	/* and one that leaves the fast path. */
	net_set_option(members[1].receiver, SOL_IP, IP_RECVORIGDSTADDR, 1);
	for (int i = 0; i < 300; i++, usleep(1000)) {
		pair_send(members, SMALL);
		for (int n = 0; n < 3; n++)
			pair_receive(&members[n], SMALL);
	}
	close(members[1].receiver);
	members[1] = members[2];
	group_omit_copies(members, 2);
}

static void check_burst_is_given_back(struct pair *feed)
{
	for (int i = 0; i < 50; i++)
		pair_send(feed, 1400);
	for (int i = 0; i < 50; i++)
		pair_receive(feed, 1400);
	while (rings_resident() > 32 * 1024)
		CHECK_EQ(poll(&(struct pollfd){ feed->receiver, POLLIN, 0 }, 1, 100), 0);
	pair_exchange_fast(feed, SMALL);
}

TEST_IN_C(ShmGroup, AnIdleRingIsGivenBack)
{
	struct pair feed;

	group_set_up(NULL);
	feed = group_open_fast(NET_IPV4);
	for (int i = 0; i < 1000; i++)
		pair_exchange(&feed, 1400);
	CHECK(rings_resident() <= 32 * 1024);
	check_burst_is_given_back(&feed);
}

/* All of it lies between two upkeeps of the sender's. */
TEST_IN_C(ShmGroup, ABurstRightAfterTheUpgradeIsGivenBack)
{
	struct pair feed;

	group_set_up(NULL);
	feed = group_open_fast(NET_IPV4);
	check_burst_is_given_back(&feed);
}
