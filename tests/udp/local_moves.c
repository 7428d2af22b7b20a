/* A fast member gets one copy of each datagram, in order, as it or its sender changes paths. */
#include <fcntl.h>
#include <linux/filter.h>
#include <signal.h>
#include <stdlib.h>

#include "udp/group.h"

#define MEMBERS 3

static void send_in_pieces(struct pair *feed)
{
	uint8_t bytes[SMALL];

	pattern_fill(bytes, SMALL, feed->sent++, 0);
	CHECK_EQ(sendto(feed->sender, bytes, 10, MSG_MORE, &feed->to.any, feed->to.size), 10);
	CHECK_EQ(sendto(feed->sender, bytes + 10, SMALL - 10, 0, &feed->to.any, feed->to.size),
		 SMALL - 10);
}

static void disturb(struct pair *members, struct pair *member, uint64_t *random)
{
	switch (random_below(random, 8)) {
	case 0:
		process_fork_briefly();
		break;
	case 1:
		shunt_seal(member->receiver);
		break;
	case 2:
		shunt_seal(members->sender);
		break;
	case 3:
		/* Shunt cannot keep what follows behind a send that it does not see. */
		pair_send_plainly(members, SMALL);
		for (int i = 0; i < MEMBERS; i++)
			group_catch_up(&members[i], members->sent);
		break;
	case 4:
		if (!random_below(random, 4))
			send_in_pieces(members);
		break;
	case 5:
		/* Since another socket here is a member, the kernel goes on delivering to this one.
		 */
		group_set(member->receiver, MCAST_LEAVE_GROUP, &members->to, NULL);
		pair_send(members, SMALL);
		group_set(member->receiver, MCAST_JOIN_GROUP, &members->to, NULL);
		break;
	case 6:
		net_set_option(member->receiver, SOL_SOCKET, SO_RCVBUF,
			       200000 << random_below(random, 4));
		break;
	default:
		close(member->receiver);
		member->receiver = group_join(members).receiver;
		member->received = members->sent;
	}
}

TEST_IN_C(ShmGroupMoves, AtRandomUnderMembersThatAreBehind)
{
	uint64_t random = test_number("SHUNT_TEST_SEED", 1), fast = 0;
	struct pair members[MEMBERS];

	group_set_up(NULL);
	members[0] = group_open(NET_IPV4, 1);
	for (int i = 1; i < MEMBERS; i++)
		members[i] = group_join(members);
	group_make_fast(members, MEMBERS);
	for (size_t step = 0; step < 60 * test_number("SHUNT_TEST_ROUNDS", 100); step++) {
		struct pair *member = &members[random_below(&random, MEMBERS)];
		const uint64_t before = status_of(member->receiver).fast_bytes_received;

		for (size_t count = random_below(&random, 4); count; count--)
			pair_send(members, SMALL);
		group_catch_up(member,
			       members->sent -
				       random_below(&random, members->sent - member->received + 1) /
					       2);
		fast += status_of(member->receiver).fast_bytes_received - before;
		if (member->received == members->sent)
			check_is_empty(member->receiver);
		for (int i = 0; i < MEMBERS; i++)
			group_catch_up(&members[i], members->sent > 100 ? members->sent - 100 : 0);
		if (!random_below(&random, 60))
			disturb(members, member, &random);
		usleep(100);
	}
	CHECK_EQ(fast > members->sent * SMALL / 4, test_has_shunt());
}

/* The sender never pauses, so that each move falls into the middle of its stream. */
TEST_IN_C(ShmGroupMoves, WhileAnotherProcessSends)
{
	struct {
		_Atomic uint64_t read;
		_Atomic bool is_over;
	} *shared = shared_alloc(sizeof(*shared));
	struct pair members[2];
	pid_t sender;

	group_set_up(NULL);
	members[0] = group_open(NET_IPV4, 1);
	members[1] = group_join(members);
	sender = MUST(fork());
	if (!sender) {
		close(members[0].receiver);
		close(members[1].receiver);
		while (!shared->is_over)
			if (members->sent < shared->read + 150)
				pair_send(members, SMALL);
		_exit(0);
	}
	close(members->sender);
	for (size_t round = 0; round < 40; round++) {
		const int fd = members[round % 2].receiver;
		const uint64_t before = status_of(fd).fast_bytes_received;

		do {
			shared->read = members->received;
			for (int i = 0; i < 20; i++) {
				pair_receive(&members[0], SMALL);
				pair_receive(&members[1], SMALL);
			}
		} while (test_has_shunt() &&
			 status_of(fd).fast_bytes_received < before + 400 * SMALL);
		shared->read = members->received;
		if (round % 4 == 3)
			process_fork_briefly();
		else
			shunt_seal(fd);
	}
	shared->is_over = true;
	CHECK_EQ(child_wait(sender), 0);
}

TEST_IN_C(ShmGroupMoves, MembersThatStayDoNotLeaveTheFastPathForOthersThatComeAndGo)
{
	struct pair members[2];

	group_set_up(NULL);
	members[0] = group_open(NET_IPV4, 1);
	group_make_fast(members, 1);
	for (int round = 0; round < 5; round++) {
		members[1] = group_join(members);
		for (int i = 0; i < 80; i++, usleep(300)) {
			pair_send(members, SMALL);
			group_receive_fast(members, SMALL);
			pair_receive(&members[1], SMALL);
		}
		group_make_fast(members, 2);
		close(members[1].receiver);
	}
}

TEST_IN_C(ShmGroupMoves, ASuccessorAtAKilledSendersPortIsHeardAtOnce)
{
	const struct net_address any = address_any(NET_IPV4, 7100);
	struct stage *stage = stage_new();
	_Atomic bool *is_fast = shared_alloc(sizeof(*is_fast));
	_Atomic uint64_t *sent = shared_alloc(sizeof(*sent));
	struct pair feed;
	pid_t sender;

	group_set_up(NULL);
	feed = group_open(NET_IPV4, 1);
	MUST(bind(feed.sender, &any.any, any.size));
	sender = MUST(fork());
	if (!sender) {
		close(feed.receiver);
		for (int more = 5; more; more -= *is_fast, usleep(500))
			pair_send(&feed, SMALL);
		*sent = feed.sent;
		stage_reach(stage, 1);
		pause();
	}
	close(feed.sender);
	do
		pair_receive(&feed, SMALL);
	while (test_has_shunt() && !status_of(feed.receiver).fast_bytes_received);
	*is_fast = true;
	stage_await(stage, 1);
	MUST(kill(sender, SIGKILL));
	CHECK_EQ(child_wait(sender), -SIGKILL);
	feed.sender = net_socket(NET_IPV4, SOCK_DGRAM);
	MUST(bind(feed.sender, &any.any, any.size));
	feed.sent = *sent;
	pair_send(&feed, SMALL);
	group_catch_up(&feed, feed.sent);
	group_make_fast(&feed, 1);
}

TEST_IN_C(ShmGroupMoves, AFilterOfTheProgramsOwnTakesThePlaceOfShunts)
{
	struct sock_filter keep_20 = BPF_STMT(BPF_RET | BPF_K, 28);
	const struct sock_fprog program = { 1, &keep_20 };
	socklen_t length = 0;
	struct pair feed;

	group_set_up(NULL);
	feed = group_open(NET_IPV4, 1);
	group_make_fast(&feed, 1);
	MUST(getsockopt(feed.receiver, SOL_SOCKET, SO_GET_FILTER, NULL, &length));
	CHECK_EQ(length, 0);
	group_make_fast(&feed, 1);
	pair_send(&feed, SMALL);
	MUST(setsockopt(feed.receiver, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof(program)));
	pair_receive(&feed, SMALL);
	for (int i = 0; i < 100; i++, usleep(300)) {
		pair_send(&feed, SMALL);
		pair_receive(&feed, 20);
	}
	net_set_option(feed.receiver, SOL_SOCKET, SO_DETACH_FILTER, 0);
	group_make_fast(&feed, 1);
}

TEST_IN_C(ShmGroupMoves, NothingLeaksAsSendersAndMembersComeAndGo)
{
	size_t descriptors = 0;
	long memory = 0;

	group_set_up(NULL);
	for (int i = 0; i < 40; i++) {
		struct pair feed = group_open(NET_IPV4, 1);

		group_make_fast(&feed, 1);
		pair_close(&feed);
		if (i == 9) {
			descriptors = folder_size("/proc/self/fd");
			memory = process_status("VmSize");
		}
	}
	CHECK_EQ(folder_size("/proc/self/fd"), descriptors);
	CHECK(test_is_sanitized() || process_status("VmSize") - memory < 2048);
}
