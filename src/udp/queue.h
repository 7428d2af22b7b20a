/*
 * The datagrams that fast paths have brought to one socket: a ring for each sender on this host,
 * and one that RDMA's are copied into. They are read in the order of their times.
 *
 * Reading needs the socket's receive lock. Rings are added under its sink lock, and removed under
 * both.
 */
#pragma once

#include "ring/dgram_ring.h"

#define QUEUE_MAX_SENDERS 64
/* With room for RDMA's ring, and for outgrown ones that are still being read. */
#define QUEUE_MAX_RINGS (QUEUE_MAX_SENDERS + 4)

struct queue {
	_Atomic uint32_t count;
	/* Drops up to the datagram last read, and those that the statistics do not have yet. */
	uint32_t drops_passed, drops_uncounted;
	uint64_t retired_edges;
	struct dgram_ring *rings[QUEUE_MAX_RINGS];
};

/* A datagram where it lies, with a checked copy of its header. */
struct queued {
	struct dgram_ring *ring;
	uint64_t position, end; /* of its record, and of the last that is taken with it */
	struct dgram_ring_record record;
};

#define queue_for_each(ring, queue)                                                         \
	for (struct dgram_ring *const *                                                     \
		     ring##_at = (queue)->rings,                                            \
		    *const *ring##_stop = ring##_at + load_acquire(&(queue)->count), *ring; \
	     ring##_at != ring##_stop && (ring = *ring##_at, true); ring##_at++)

bool queue_add(struct queue *queue, struct dgram_ring *ring, uint32_t limit);
/* Takes out one ring that is closed and empty, or any if `all`. The caller frees it. */
struct dgram_ring *queue_remove_spent(struct queue *queue, bool all);

/* Finds the next datagram, dropping those that the capacity had no room for. */
bool queue_peek(struct queue *queue, uint32_t capacity, struct queued *next);
/* Finds the record that follows, if it is a further segment of the same send. */
bool queued_find_joined(const struct queued *first, struct queued *next);
/* False if another process took it first, in which case what was copied from it is void. */
bool queued_pop(const struct queued *queued);

bool queue_is_empty(const struct queue *queue);
/* Whether some sender has gone on through the kernel and still has datagrams here. */
bool queue_precedes_kernel(const struct queue *queue);
/* Finds such a datagram that waits for none of the kernel's, or leaves `next` alone. */
bool queue_peek_preceding(const struct queue *queue, struct queued *next);
/* Finds the oldest of the rings' next datagrams that has DATAGRAM_TIMED. */
bool queue_peek_timed(const struct queue *queue, struct queued *oldest);
/* Whether some sender on this host has come from the kernel, and none of its datagrams is read. */
bool queue_follows_kernel(const struct queue *queue);
/* With the sink lock: gives what has DATAGRAM_TIMED that time, unless it has a later one. */
void queue_postdate(const struct queue *queue, uint64_t time);
/* Has each ring's writer wake the socket at its next datagram. */
void queue_arm(const struct queue *queue);
/*
 * With the sink lock: tells the writers how far they may run ahead, and whether times must be
 * exact, as they must if the reader asks or to merge several rings.
 */
void queue_advise(const struct queue *queue, uint32_t capacity, bool wants_times);
/* Changes with every datagram that arrives. */
uint64_t queue_edges(const struct queue *queue);
/* The drops that came before a datagram of the queue's, or with NULL of the kernel's. */
uint32_t queue_drops_before(struct queue *queue, const struct queued *queued);
/* Drops since the last call. */
uint32_t queue_take_drops(struct queue *queue);

static inline bool queued_is_current(const struct queued *queued)
{
	return load_relaxed(&queued->ring->control->head) == queued->position;
}

static inline uint64_t queued_payload(const struct queued *queued)
{
	return queued->position + sizeof(queued->record) + queued->ring->prefix_size;
}

/* `storage` is used unless the ring has one for all. */
static inline const struct dgram_ring_prefix *queued_prefix(const struct queued *queued,
							    struct dgram_ring_prefix *storage)
{
	if (!queued->ring->prefix_size)
		return &queued->ring->prefix;
	dgram_ring_read(queued->ring, queued->position + sizeof(queued->record), storage,
			sizeof(*storage));
	return storage;
}
