/* Channels that pass to the queues of another thread in the middle of a stream. */
#include <unistd.h>

#include "stats/stats.h"
#include "transport/ud/mailbox.h"

#define MOVES 4
#define BURST 4
#define STRANGER (UINT32_C(1) << 31)

struct feed {
	struct mailbox *mailbox;
	struct tx_channel *tx;
	uint64_t sent;
};

static struct ud_rx *rx_of(const struct feed *feed)
{
	return container_of(feed->mailbox->rx, struct ud_rx, rx);
}

static struct ud_tx *tx_of(const struct feed *feed)
{
	return container_of(feed->tx, struct ud_tx, tx);
}

static size_t size_of(uint64_t number)
{
	return number % 5 ? 64 : 3000;
}

static void send_burst(struct feed *feed)
{
	/* A busy machine may let it lapse, which would be a true turn to the kernel. */
	lock_take(&tx_of(feed)->user.share->send_lock);
	tx_of(feed)->lease_until = FOREVER;
	lock_drop(&tx_of(feed)->user.share->send_lock);
	for (int i = 0; i < BURST; i++, feed->sent++)
		tx_channel_send(feed->tx, feed->sent, size_of(feed->sent), 0);
}

/* The sender may change its route between two bursts, and the newer queue is polled first. */
static void stream(struct feed *feed)
{
	send_burst(feed);
	feed->tx = feed->tx->ops->follow(feed->tx);
	send_burst(feed);
	ud_share_drain(rx_of(feed)->share);
	while (feed->mailbox->taken < feed->sent)
		mailbox_expect(feed->mailbox, feed->mailbox->taken, size_of(feed->mailbox->taken));
}

static void check_whole(const struct feed *feed)
{
	feed->mailbox->rx->ops->progress(feed->mailbox->rx);
	CHECK_EQ(feed->mailbox->count, feed->sent);
	CHECK_EQ(feed->mailbox->lost + stats_rejected(), 0);
	/* The socket would look for datagrams in the kernel. */
	CHECK_EQ(feed->mailbox->count_at_bypass, 0);
}

/* As an upkeep of the socket does. */
static bool is_moving(const struct feed *feed, uint32_t home)
{
	feed->mailbox->rx = feed->mailbox->rx->ops->follow(feed->mailbox->rx, home);
	return rx_of(feed)->former;
}

static void begin_move(struct feed *feed, uint32_t home)
{
	for (int look = 0; !is_moving(feed, home); look++) {
		CHECK(look < 1000);
		rx_of(feed)->share->poller.last_user = STRANGER;
	}
	/* This starts the members' successors. */
	CHECK(is_moving(feed, home));
}

static void move_receiver(struct endpoint destination, struct mailbox *mailbox)
{
	struct feed feed = { mailbox, tx_channel_open(destination), 0 };

	for (int move = 1; move <= MOVES; move++) {
		const uint32_t home = UINT32_C(1) << move % 2;

		begin_move(&feed, home);
		while (is_moving(&feed, home))
			stream(&feed);
		CHECK(rx_of(&feed)->share == ud_share_of(home));
		stream(&feed);
	}
	check_whole(&feed);
}

TEST_IN_C(UdMove, AReceiverGetsEachDatagramOnceAndInOrder)
{
	move_receiver(endpoint_here(NET_IPV4), mailbox_listen(endpoint_here(NET_IPV4)));
}

TEST_IN_C(UdMove, AMemberGetsEachDatagramOnceAndInOrder)
{
	move_receiver(endpoint_group(0), mailbox_join(endpoint_group(0)));
}

static _Atomic(struct ibv_cq *) late_cq;
static int (*real_poll)(struct ibv_cq *cq, int count, struct ibv_wc *entries);

static int poll_unless_late(struct ibv_cq *cq, int count, struct ibv_wc *entries)
{
	return cq == late_cq ? 0 : real_poll(cq, count, entries);
}

static void hold_up_own_queue(void)
{
	struct ibv_cq *cq = own_port()->receive_cq;

	real_poll = cq->context->ops.poll_cq;
	cq->context->ops.poll_cq = poll_unless_late;
	late_cq = cq;
}

/* Returns once its next datagram would be the first on a new route. */
static void await_successor(struct feed *feed)
{
	while (!tx_of(feed)->successor || feed->tx->ops->state(&tx_of(feed)->successor->tx)) {
		if (!tx_of(feed)->successor)
			feed->tx->ops->follow(feed->tx);
		usleep(1000);
	}
}

static void pass_on(struct feed *feed)
{
	const struct tx_channel *successor = &tx_of(feed)->successor->tx;

	while (feed->tx != successor)
		feed->tx = feed->tx->ops->follow(feed->tx);
}

TEST_IN_C(UdMove, WhatTheFormerRouteBringsTooLateIsCountedAsLost)
{
	struct mailbox *mailbox = mailbox_listen(endpoint_here(NET_IPV4));
	struct feed feed = { mailbox, NULL, 0 };

	/* So that its grants are not held up too. */
	own_home = 4;
	feed.tx = tx_channel_open(endpoint_here(NET_IPV4));
	begin_move(&feed, 2);
	await_successor(&feed);
	hold_up_own_queue();
	send_burst(&feed);
	pass_on(&feed);
	send_burst(&feed);
	for (uint64_t number = BURST; number < feed.sent; number++)
		mailbox_expect(mailbox, number, size_of(number));
	late_cq = NULL;
	ud_share_drain(own_share());
	AWAIT(!is_moving(&feed, 2));
	CHECK_EQ(mailbox->count, BURST);
	CHECK_EQ(mailbox->lost, BURST);
}

TEST_IN_C(UdMove, ASenderIsNotTakenForAnotherThatHasItsAddressAndPort)
{
	struct mailbox *mailbox = mailbox_listen(endpoint_here(NET_IPV4));
	struct tx_channel_request request = request_to(endpoint_here(NET_IPV4), SOURCE_PORT);
	struct feed feed = { mailbox, tx_channel_open(endpoint_here(NET_IPV4)), 0 };
	struct tx_channel *other;

	request.cookie++;
	other = tx_channel_start(request);
	CHECK_EQ(tx_channel_settle(other), REASON_NONE);
	begin_move(&feed, 2);
	await_successor(&feed);
	pass_on(&feed);
	stream(&feed);
	tx_channel_send(other, 0, 64, 0);
	mailbox_expect(mailbox, 0, 64);
	CHECK_EQ(mailbox->lost, 0);
}

TEST_IN_C(UdMove, AMemberWaitsForCopiesThatReachItsFormerQueueLate)
{
	struct mailbox *mailbox = mailbox_join(endpoint_group(0));
	struct feed feed = { mailbox, tx_channel_open(endpoint_group(0)), 0 };

	stream(&feed);
	hold_up_own_queue();
	begin_move(&feed, 2);
	for (int i = 0; i < 40; i++) {
		send_burst(&feed);
		usleep(5000);
	}
	late_cq = NULL;
	while (is_moving(&feed, 2))
		stream(&feed);
	check_whole(&feed);
}

/* It is joined before the new queues exist, and so on the former ones. */
TEST_IN_C(UdMove, AGroupThatIsJoinedInAMoveFollows)
{
	const struct membership second = membership_of(endpoint_group(1));
	struct mailbox *mailbox = mailbox_join(endpoint_group(0));
	struct feed feed = { mailbox, tx_channel_open(second.group), 0 };

	begin_move(&feed, 2);
	CHECK_EQ(member_join(rx_of(&feed)->former, &second), REASON_NONE);
	AWAIT(!is_moving(&feed, 2));
	stream(&feed);
	check_whole(&feed);
}

static void move_sender(struct endpoint destination, struct mailbox *mailbox)
{
	struct feed feed = { mailbox, tx_channel_open(destination), 0 };

	own_home = 2;
	while (tx_of(&feed)->user.share == own_share()) {
		own_share()->poller.last_user = STRANGER;
		stream(&feed);
		usleep(2000);
	}
	stream(&feed);
	check_whole(&feed);
}

TEST_IN_C(UdMove, ASenderKeepsItsOrder)
{
	move_sender(endpoint_here(NET_IPV4), mailbox_listen(endpoint_here(NET_IPV4)));
}

TEST_IN_C(UdMove, AGroupsSenderKeepsItsOrder)
{
	move_sender(endpoint_group(0), mailbox_join(endpoint_group(0)));
}

/* The successor must not go on where the socket has left off. */
TEST_IN_C(UdMove, AGroupThatIsLeftInAMoveStaysLeft)
{
	const struct membership membership = membership_of(endpoint_group(0));
	struct mailbox *mailbox = mailbox_join(membership.group), *witness;
	struct feed feed = { mailbox, tx_channel_open(membership.group), 0 };

	begin_move(&feed, 2);
	mailbox->rx->ops->leave(mailbox->rx, &membership);
	AWAIT(!is_moving(&feed, 2));
	own_home = 2;
	witness = mailbox_join(membership.group);
	tx_channel_send(feed.tx, 0, 64, 0);
	mailbox_expect(witness, 0, 64);
	CHECK_EQ(mailbox->count, 0);
}
