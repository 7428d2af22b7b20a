/* Rings that change size. The dialler writes, and each case plays the worker's ticks itself. */
#include <sys/resource.h>
#include <unistd.h>

#include "transport/rdma/pair.h"

#define LOCKED_LIMIT (8 << 20)

/* With so long a round trip, even a software device is worth a large ring. */
static void move_far_away(struct rc *rc)
{
	lock_take(&rc->lock);
	rc->sending.round_trip = 100 * MILLISECOND;
	lock_drop(&rc->lock);
}

static void tick(const struct side *side)
{
	side_call_in_worker(side, rc_review_size);
}

/* As if the ring had last been needed long ago. */
static void review_much_later(struct rc *rc)
{
	rc->needed_time = clock_now() - 60 * SECOND;
	rc_review_size(rc);
}

static void transfer(const struct pair *pair, size_t size)
{
	const struct side *writer = &pair->dialler;
	const uint64_t end = ring_position(side_tx_word(writer)) + size;

	CHECK_EQ(side_send(writer, size), 0);
	side_receive_to(&pair->listener, end);
}

static void become_ordinary_user(void)
{
	process_limit(RLIMIT_MEMLOCK, LOCKED_LIMIT);
	MUST(setuid(NOBODY));
}

/* Keeps a new link busy until the reader has made a large ring, or has declined to. */
static void offer_large_ring(struct pair *pair)
{
	const struct side *writer = &pair->dialler, *reader = &pair->listener;

	pair_link(pair);
	side_call_in_worker(writer, rc_unwatch);
	side_call_in_worker(reader, rc_unwatch);
	ring_open(writer, reader);
	side_call_in_worker(writer, move_far_away);
	side_call_in_worker(reader, move_far_away);
	for (int i = 0; i < 9; i++)
		transfer(pair, writer->link->tx.size);
	tick(writer);
	CHECK(side_rc(writer)->tx.large.mr);
	AWAIT((side_rx_word(reader), side_rc(reader)->rx.offered));
	side_call_in_worker(reader, rc_resize);
}

static void begin_next_round(const struct pair *pair)
{
	AWAIT(!((side_tx_word(&pair->dialler) | side_rx_word(&pair->listener)) & RING_OPEN));
	ring_open(&pair->dialler, &pair->listener);
}

/* Returns the size that the ring had at first. */
static uint32_t link_and_grow(struct pair *pair)
{
	uint32_t first_size;

	become_ordinary_user();
	offer_large_ring(pair);
	first_size = pair->listener.link->rx.size;
	begin_next_round(pair);
	CHECK(pair->listener.link->rx.size > first_size);
	return first_size;
}

TEST_IN_C(RcGrowth, ReaderOfAShrunkRingReturnsRoomInTime)
{
	struct pair pair;
	const uint32_t first_size = link_and_grow(&pair);
	const struct link *link = pair.listener.link;

	transfer(&pair, 1);
	CHECK(rc_give_up_growth(side_rc(&pair.dialler)));
	AWAIT((side_rx_word(&pair.listener), tick(&pair.dialler), tick(&pair.listener),
	       !side_rc(&pair.listener)->rx.large.mr));
	begin_next_round(&pair);
	CHECK_EQ(link->rx.size, first_size);
	/* The stream tells the transport of no read before this position. */
	CHECK(link->quiet_end <= link->rx.control->head + ring_wake_room(&link->rx));
}

/* A full first ring in each tick is enough to make it grow. */
TEST_IN_C(RcGrowth, UseThatMakesARingGrowKeepsItLarge)
{
	struct pair pair;
	const uint32_t first_size = link_and_grow(&pair);

	transfer(&pair, first_size);
	side_call_in_worker(&pair.dialler, review_much_later);
	CHECK(side_rc(&pair.dialler)->own.writer_ring.size &&
	      !side_rc(&pair.dialler)->tx.is_shrinking);
	side_call_in_worker(&pair.dialler, review_much_later);
	AWAIT(!(side_tx_word(&pair.dialler) & RING_OPEN));
}

/* A reader cannot take them back for a new link. */
TEST_IN_C(RcGrowth, ReceivingRingsTakeAQuarterOfTheLimitAtMost)
{
	struct pair pairs[3];
	size_t total = 0;

	become_ordinary_user();
	for (size_t i = 0; i < ARRAY_SIZE(pairs); i++) {
		const struct rc_large_ring *large;

		offer_large_ring(&pairs[i]);
		large = &side_rc(&pairs[i].listener)->rx.large;
		total += large->mr ? large->size : 0;
	}
	CHECK(total && total <= LOCKED_LIMIT / 4);
}
