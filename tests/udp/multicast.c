/* Joining, leaving and handing on groups that go over RDMA. */
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "udp/rdma_group.h"

TEST_IN_C(Multicast, TwoMembersOnOneHostGetOneCopyEachUntilOneCloses)
{
	struct pair first = feed_of(DIRECT), second = another_member(&first, DIRECT);

	pair_send(&first, 1316);
	receive_fast(&first, 1316);
	receive_fast(&second, 1316);
	check_silence(second.receiver);
	close(second.receiver);
	pair_send(&first, 1472);
	receive_fast(&first, 1472);
	check_silence(first.receiver);
}

TEST_IN_C(Multicast, AGroupWithNoRuleStaysOffRdma)
{
	const struct in_addr group = group_of(UNRULED, 1);
	struct pair pair;

	load_rules();
	pair = pair_for(group, member_of(group, 0));
	if (!is_fast_run()) {
		pair_make_fast(&pair);
		return;
	}
	pair_exchange_slow(&pair);
	status_check_reason(pair.sender, "multicast");
}

TEST_IN_C(Multicast, ASocketHearsEachOfItsGroupsUntilItLeaves)
{
	struct pair one = feed_of(DIRECT), two = pair_for(group_of(DIRECT, 2), one.receiver);
	_Alignas(struct cmsghdr) char control[64];
	struct msghdr message = { .msg_control = control, .msg_controllen = sizeof(control) };
	struct in_pktinfo info;

	set_membership(one.receiver, IP_ADD_MEMBERSHIP, group_of(DIRECT, 2));
	make_sender_fast(&two);
	net_set_option(one.receiver, SOL_IP, IP_PKTINFO, 1);
	pair_send(&two, SMALL);
	MUST(recvmsg(one.receiver, &message, MSG_PEEK));
	CHECK(control_find(&message, SOL_IP, IP_PKTINFO));
	memcpy(&info, control_find(&message, SOL_IP, IP_PKTINFO), sizeof(info));
	CHECK_EQ(info.ipi_addr.s_addr, group_of(DIRECT, 2).s_addr);
	CHECK_EQ(info.ipi_spec_dst.s_addr, own_address().s_addr);
	receive_fast(&two, SMALL);

	set_membership(one.receiver, IP_DROP_MEMBERSHIP, group_of(DIRECT, 2));
	pair_send(&two, SMALL);
	pair_send(&one, 100);
	receive_fast(&one, 100);
	check_silence(one.receiver);
}

static void set_source(int fd, int name, struct in_addr source)
{
	const struct ip_mreq_source request = { .imr_multiaddr = group_of(DIRECT, 1),
						.imr_interface = own_address(),
						.imr_sourceaddr = source };

	MUST(setsockopt(fd, SOL_IP, name, &request, sizeof(request)));
}

TEST_IN_C(Multicast, SourceFiltersChooseWhoIsHeard)
{
	const struct in_addr stranger = { inet_addr("192.0.2.99") };
	struct pair feed = feed_of(DIRECT), picky = feed;

	picky.receiver = bind_any(net_port(feed.receiver));
	set_source(picky.receiver, IP_ADD_SOURCE_MEMBERSHIP, stranger);
	pair_exchange(&feed, SMALL);
	check_silence(picky.receiver);

	set_source(picky.receiver, IP_ADD_SOURCE_MEMBERSHIP, own_address());
	set_source(feed.receiver, IP_BLOCK_SOURCE, own_address());
	picky.received = feed.sent;
	pair_send(&feed, SMALL);
	receive_fast(&picky, SMALL);
	check_silence(feed.receiver);

	set_source(picky.receiver, IP_DROP_SOURCE_MEMBERSHIP, own_address());
	set_source(feed.receiver, IP_UNBLOCK_SOURCE, own_address());
	feed.received = feed.sent;
	pair_send(&feed, SMALL);
	receive_fast(&feed, SMALL);
	check_silence(picky.receiver);
}

/* With no pause, so that the read itself finds each on the device. */
TEST_IN_C(Multicast, ASourceThatWasJustHeardIsBlockedAtOnce)
{
	struct pair feed = feed_of(DIRECT);

	/* Otherwise the interface itself would stop hearing that source. */
	another_member(&feed, DIRECT);
	for (int round = 0; round < 10; round++) {
		for (int i = 0; i < 5; i++)
			pair_exchange(&feed, SMALL);
		set_source(feed.receiver, IP_BLOCK_SOURCE, own_address());
		pair_send(&feed, SMALL);
		for (int i = 0; i < 200; i++)
			check_is_empty(feed.receiver);
		check_silence(feed.receiver);
		set_source(feed.receiver, IP_UNBLOCK_SOURCE, own_address());
		feed.received = feed.sent;
	}
}

TEST_IN_C(Multicast, AGroupMayBeJoinedBeforeTheBindAndBeBoundTo)
{
	struct pair feed = feed_of(DIRECT), early = feed;

	early.receiver = net_socket(NET_IPV4, SOCK_DGRAM);
	net_set_option(early.receiver, SOL_SOCKET, SO_REUSEADDR, 1);
	set_membership(early.receiver, IP_ADD_MEMBERSHIP, group_of(DIRECT, 1));
	MUST(bind(early.receiver, &feed.to.any, feed.to.size));
	pair_send(&feed, SMALL);
	receive_fast(&early, SMALL);
}

TEST_IN_C(Multicast, WithTheLoopOffTheSendersHostHearsNothing)
{
	struct pair feed = feed_of(DIRECT);

	/* Loopback itself brings everything back. */
	if (own_address().s_addr == htonl(INADDR_LOOPBACK))
		return;
	net_set_option(feed.sender, SOL_IP, IP_MULTICAST_LOOP, 0);
	do {
		pair_send(&feed, SMALL);
		usleep(10000);
	} while (status_of(feed.sender).send_path != test_path());
	pair_send(&feed, SMALL);
	check_silence(feed.receiver);
}

TEST_IN_C(Multicast, AFastMemberHearsAPlainSender)
{
	struct pair feed = feed_of(DIRECT);

	pair_send_plainly(&feed, SMALL);
	pair_receive(&feed, SMALL);
	pair_send(&feed, SMALL);
	receive_fast(&feed, SMALL);
}

/* As a daemon does: the child hears through its parent, and then by a membership of its own. */
TEST_IN_C(Multicast, AForkedChildGoesOnHearingTheGroup)
{
	struct pair feed = feed_of(DIRECT);
	struct stage *stage = stage_new();
	const pid_t child = MUST(fork());

	if (!child) {
		close(feed.sender);
		stage_reach(stage, 1);
		pair_receive(&feed, 100);
		stage_reach(stage, 2);
		stage_await(stage, 3);
		AWAIT(!is_fast_run() || status_of(feed.receiver).receive_path == SHUNT_PATH_RDMA);
		stage_reach(stage, 4);
		receive_fast(&feed, 101);
		_exit(0);
	}
	stage_await(stage, 1);
	/* The fork sent the sender to the kernel. A new one turns fast while it is blocked. */
	feed.sender = pair_for(group_of(DIRECT, 1), feed.receiver).sender;
	set_source(feed.receiver, IP_BLOCK_SOURCE, own_address());
	do {
		CHECK_EQ(sendto(feed.sender, "", 0, 0, &feed.to.any, feed.to.size), 0);
		usleep(10000);
	} while (is_fast_run() && status_of(feed.sender).send_path != SHUNT_PATH_RDMA);
	await_arrivals();
	set_source(feed.receiver, IP_UNBLOCK_SOURCE, own_address());
	pair_send(&feed, 100);
	stage_await(stage, 2);
	close(feed.receiver);
	stage_reach(stage, 3);
	stage_await(stage, 4);
	pair_send(&feed, 101);
	CHECK_EQ(child_wait(child), 0);
}

TEST_IN_C(Multicast, AMemberThatChangesItsCredentialsJoinsAgain)
{
	struct pair feed = feed_of(DIRECT);

	MUST(setuid(getuid()));
	make_sender_fast(&feed);
	pair_send(&feed, SMALL);
	receive_fast(&feed, SMALL);
}

/* How many lines say that a member cannot hear, of those in the file that stderr leads to. */
static int count_complaints(const char *reason)
{
	char text[4096] = "", wanted[64];
	int count = 0;

	MUST(pread(STDERR_FILENO, text, sizeof(text) - 1, 0));
	snprintf(wanted, sizeof(wanted), "mirror = false: %s", reason);
	for (const char *at = text; (at = strstr(at, wanted)); at++)
		count++;
	return count;
}

TEST_IN_C(Multicast, WithoutAMirrorAMemberThatCannotHearSaysSoOnce)
{
	int saved, counts[2];

	load_rules();
	saved = MUST(dup(STDERR_FILENO));
	for (enum group_kind kind = DIRECT; kind <= MIRRORED; kind++) {
		const int fd = member_of(group_of(kind, 1), 0);

		MUST(dup2(MUST(memfd_create("log", 0)), STDERR_FILENO));
		net_set_option(fd, SOL_IP, IP_RECVORIGDSTADDR, 1);
		net_set_option(fd, SOL_IP, IP_RECVFRAGSIZE, 1);
		counts[kind == MIRRORED] = count_complaints("socket_option");
		MUST(dup2(saved, STDERR_FILENO));
	}
	CHECK_EQ(counts[0], test_has_shunt());
	CHECK_EQ(counts[1], 0);
}

TEST_IN_C(Multicast, AMemberHearsAGroupThatItJoinedBeforeAnExec)
{
	const struct in_addr group = group_of(DIRECT, 1);
	struct pair feed;

	if (!test_number("MEMBER", 0)) {
		load_rules();
		MUST(dup2(member_of(group, 0), 100));
		unsetenv("SHUNT_TEST_RESTARTED");
		case_restart_with("MEMBER=1", NULL);
	}
	feed = pair_for(group, 100);
	make_sender_fast(&feed);
	pair_send(&feed, SMALL);
	receive_fast(&feed, SMALL);
}

TEST_IN_C(Multicast, AGroupMayBeJoinedByInterfaceIndex)
{
	struct pair feed = feed_of(DIRECT), member = feed;
	struct group_req request = { .gr_interface = if_nametoindex(is_fast_run() ? "eth0" : "lo"),
				     .gr_group = feed.to.storage };

	member.receiver = bind_any(net_port(feed.receiver));
	MUST(setsockopt(member.receiver, SOL_IP, MCAST_JOIN_GROUP, &request, sizeof(request)));
	member.received = feed.sent;
	pair_exchange(&feed, SMALL);
	receive_fast(&member, SMALL);
	MUST(setsockopt(member.receiver, SOL_IP, MCAST_LEAVE_GROUP, &request, sizeof(request)));
	pair_exchange(&feed, SMALL);
	check_silence(member.receiver);
}
