/* A datagram ring whose pages are given back under its writer. */
#include <errno.h>

#include "harness/harness.h"
#include "ring/dgram_ring.h"

#define SIZE 20000

static void put(struct dgram_ring *ring, uint8_t fill)
{
	static uint8_t bytes[SIZE];

	memset(bytes, fill, sizeof(bytes));
	dgram_ring_put(ring, NULL,
		       &(struct datagram){ .parts = &(struct iovec){ bytes, SIZE }, .size = SIZE },
		       0);
}

static void take(const struct dgram_ring *ring, uint8_t fill)
{
	const uint64_t head = ring->control->head;
	static uint8_t bytes[SIZE];

	CHECK(!dgram_ring_is_empty(ring));
	dgram_ring_read(ring, head + sizeof(struct dgram_ring_record), bytes, SIZE);
	for (size_t i = 0; i < SIZE; i++)
		CHECK_EQ(bytes[i], fill);
	ring->control->head = head + dgram_ring_record_size(ring, SIZE);
}

/* Drained after a burst, and then seen once by the trimmer. */
static struct dgram_ring *make_idle_ring(void)
{
	struct dgram_ring *ring = dgram_ring_create(-1, dgram_ring_size_for(10 * SIZE));

	dgram_ring_open(ring, 10 * SIZE);
	for (uint8_t i = 0; i < 8; i++)
		put(ring, i);
	CHECK_EQ(dgram_ring_publish(ring), 0);
	for (uint8_t i = 0; i < 8; i++)
		take(ring, i);
	CHECK(!dgram_ring_trim(ring));
	return ring;
}

TEST_IN_C(DgramRing, WriterStartsAgainAfterATrim)
{
	struct dgram_ring *ring = make_idle_ring();

	CHECK(dgram_ring_trim(ring));
	put(ring, 'a');
	CHECK_EQ(dgram_ring_publish(ring), -EAGAIN);
	CHECK(dgram_ring_is_empty(ring));
	put(ring, 'b');
	CHECK_EQ(dgram_ring_publish(ring), 0);
	take(ring, 'b');
	CHECK(dgram_ring_is_empty(ring));
}

TEST_IN_C(DgramRing, IsNotTrimmedUnderAWriterThatHasRewoundIt)
{
	struct dgram_ring *ring = make_idle_ring();

	put(ring, 'a');
	CHECK(dgram_ring_is_empty(ring));
	dgram_ring_trim(ring);
	CHECK_EQ(dgram_ring_publish(ring), 0);
	take(ring, 'a');
}

TEST_IN_C(DgramRing, ClosesIfItsWriterMeetsATrimHalfway)
{
	struct dgram_ring *ring = make_idle_ring();

	CHECK(dgram_ring_trim(ring));
	ring->control->trimmers++;
	put(ring, 'a');
	CHECK_EQ(dgram_ring_publish(ring), -EPIPE);
	CHECK(dgram_ring_is_empty(ring) && !dgram_ring_is_open(ring));
}
