/* Opening and sealing rings, and what crosses on the way. */
#include <pthread.h>

#include "reactor/reactor.h"
#include "transport/rdma/pair.h"

#define STATE (RING_OPEN | RING_WELCOME)

TEST_IN_C(RcRounds, WritersSealDeliversEverything)
{
	struct pair pair;
	const struct side *a = &pair.dialler, *b = &pair.listener;

	pair_link(&pair);
	for (uint64_t round = 1; round <= 5; round++) {
		ring_open(a, b);
		for (int i = 0; i < 300; i++)
			CHECK_EQ(side_send(a, 100), 0);
		a->link->ops->seal_tx(a->link);
		CHECK_EQ(side_rx_word(b), ring_advance(0, round * 30000));
		CHECK_EQ(side_drain(b), 30000);
		CHECK_EQ(side_send(a, 1), -EPIPE);
	}
	side_check_healthy(a);
	side_check_healthy(b);
}

/* With its lock held the writer is as good as stopped, and it has bytes that it never posted. */
TEST_IN_C(RcRounds, ReaderFetchesWhatAStoppedWriterHasNotPosted)
{
	struct pair pair;
	const struct side *a = &pair.dialler, *b = &pair.listener;
	struct rc *writer;

	pair_link(&pair);
	ring_open(a, b);
	writer = side_rc(a);
	lock_take(&writer->lock);
	pattern_fill(a->link->tx.data, 5000, a->seed, 0);
	writer->tx.committed = writer->tx.intent = 5000;
	rc_expose(&writer->queues.scratch->control.probe_area.intent, wire_scramble(5000));
	/* Both ends share a queue here, and its entries for the writer would wait for the lock. */
	side_rc(b)->sending.rung = side_rc(b)->sending.granted;
	b->link->ops->seal_rx(b->link);
	CHECK_EQ(b->link->rx.control->tail, ring_advance(0, 5000));
	lock_drop(&writer->lock);
	CHECK_EQ(side_drain(b), 5000);
	CHECK_EQ(side_tx_word(a), ring_advance(0, 5000));
	side_check_healthy(a);
	side_check_healthy(b);
}

TEST_IN_C(RcRounds, WithdrawnWelcomeCannotBeOpened)
{
	struct pair pair;
	const struct side *a = &pair.dialler, *b = &pair.listener;

	pair_link(&pair);
	b->link->ops->welcome(b->link);
	AWAIT(side_tx_word(a) & RING_WELCOME);
	b->link->ops->seal_rx(b->link);
	CHECK(!a->link->ops->open(a->link, 7));
	CHECK_EQ(side_rx_word(b) & STATE, 0);
	ring_open(a, b);
	CHECK_EQ(side_send(a, 10), 0);
	side_receive_to(b, 10);
}

struct writer {
	const struct side *side;
	_Atomic bool stop;
	_Atomic uint64_t accepted;
};

static void *write_and_seal(void *argument)
{
	struct writer *writer = argument;
	struct link *link = writer->side->link;
	uint64_t seed = 1;

	while (!writer->stop) {
		const size_t size = random_size(&seed, 8000);
		const uint64_t word = side_tx_word(writer->side);

		if (word & RING_WELCOME)
			link->ops->open(link, 0);
		else if (!(word & RING_OPEN))
			sched_yield();
		else if (!random_below(&seed, 40))
			link->ops->seal_tx(link);
		else if (!side_send(writer->side, size))
			writer->accepted += size;
	}
	return NULL;
}

TEST_IN_C(RcRounds, CrossingSealsLoseAndRepeatNothing)
{
	struct pair pair;
	struct writer writer = { .side = &pair.dialler };
	const struct side *reader = &pair.listener;
	uint64_t seed = test_number("SHUNT_TEST_SEED", 1);
	pthread_t thread;

	pair_link(&pair);
	CHECK_EQ(pthread_create(&thread, NULL, write_and_seal, &writer), 0);
	/* On a busy machine the writer can miss any number of rounds. */
	for (int round = 0; round < 150 || !writer.accepted; round++) {
		uint64_t final;

		reader->link->ops->welcome(reader->link);
		for (size_t turns = random_below(&seed, 6); turns; turns--) {
			side_drain(reader);
			sched_yield();
		}
		reader->link->ops->seal_rx(reader->link);
		final = reader->link->rx.control->tail;
		CHECK_EQ(final & STATE, 0);
		side_drain(reader);
		sched_yield();
		CHECK_EQ(side_rx_word(reader), final);
	}
	writer.stop = true;
	pthread_join(thread, NULL);
	CHECK_EQ(reader->link->rx.control->head, writer.accepted);
	side_check_healthy(reader);
	side_check_healthy(writer.side);
}

static void count_signal(struct watcher *watcher);
static struct watcher counter = { .notify = count_signal };
static _Atomic unsigned int signals;

static void count_signal(struct watcher *watcher)
{
	(void)watcher;
	signals++;
}

/* The reader only ever sleeps on the reactor, while the writer keeps running out of receives. */
TEST_IN_C(RcRounds, SleeperIsWokenWhenReceivesRunOut)
{
	struct pair pair;
	const struct side *a = &pair.dialler, *b = &pair.listener;
	uint64_t seed = 1, sent = 0;

	settings_load_once();
	config.rdma.receive_depth = 8;
	/* With 256, a queue lands at the one offset that Soft-iWARP's provider refuses. */
	config.rdma.send_depth = 64;
	pair_link(&pair);
	ring_open(a, b);
	wait_queue_add(pair.listener.waiters, &counter);
	for (int burst = 0; burst < 60; burst++) {
		/* Before this, credits may always have come back in time. */
		if (burst >= 50)
			side_lose_credits(a);
		for (size_t i = random_below(&seed, 20); i-- > 0; sent++)
			CHECK_EQ(side_send(a, 1), 0);
		for (;;) {
			const unsigned int before = signals;

			if (ring_position(atomic_fetch_or(&b->link->rx.control->tail,
							  RING_ARMED)) == sent)
				break;
			AWAIT((reactor_poll(), signals != before));
		}
	}
	CHECK(side_rc(a)->own.quiet_tail > 0);
	side_receive_to(b, sent);
}

TEST_IN_C(RcRounds, OrderlyCloseIsNoFailure)
{
	struct pair pair;
	const struct side *b = &pair.listener;

	pair_link(&pair);
	ring_open(&pair.dialler, b);
	ring_open(b, &pair.dialler);
	CHECK_EQ(side_send(&pair.dialler, 1000), 0);
	side_close(&pair.dialler);
	AWAIT(b->link->ended);
	CHECK_EQ(b->link->ended, REASON_PEER_LEFT);
	CHECK(!b->link->rx_unsettled && !b->link->tx_unsettled);
	CHECK_EQ(side_drain(b), 1000);
}

TEST_IN_C(RcRounds, SealThatMeetsTheWritersIsDoneOnlyOnceItHasLanded)
{
	struct pair pair;
	const struct side *a = &pair.dialler, *b = &pair.listener;
	struct rc *reader;

	pair_link(&pair);
	ring_open(a, b);
	CHECK_EQ(side_send(a, 100), 0);
	side_receive_to(b, 100);
	reader = side_rc(b);
	lock_take(&reader->lock);
	a->link->ops->seal_tx(a->link);
	rc_begin_seal_rx(reader);
	rc_read_note(reader);
	rc_follow_writer(reader);
	CHECK(reader->rx.stage == RX_CLOSED && !rc_rx_is_sealed(reader));
	lock_drop(&reader->lock);
	b->link->ops->seal_rx(b->link);
	side_tx_word(a);
	CHECK(side_rc(a)->peer.sealed);
}

TEST_IN_C(RcRounds, OwnShutdownForReadingIsNotThePeersFin)
{
	struct pair pair;
	const struct side *a = &pair.dialler;

	pair_link(&pair);
	MUST(shutdown(a->fd, SHUT_RD));
	CHECK(!rc_has_fin(side_rc(a), a->fd));
	MUST(shutdown(pair.listener.fd, SHUT_WR));
	AWAIT(rc_has_fin(side_rc(a), a->fd));
}

/* A writer with a full ring waits for this for less than a tick of the coarse clock. */
TEST_IN_C(RcRounds, WriterHearsOfEachQuarterRingReadFromTheKernel)
{
	struct pair pair;
	const struct side *a = &pair.dialler, *b = &pair.listener;
	_Atomic uint64_t *read;

	pair_link(&pair);
	ring_open(a, b);
	read = &b->link->rx.control->kernel_read;
	for (int i = 0; i < 50; i++) {
		b->link->ops->consumed(b->link, 0);
		*read += ring_wake_room(&b->link->rx);
		b->link->ops->consumed(b->link, 0);
		AWAIT((side_tx_word(a), a->link->tx.control->kernel_read == *read));
	}
}
