/*
 * The datagrams that fast paths have brought to one socket: a lane for each sender on this host,
 * and one that RDMA's are copied into. They are read in the order of their times.
 *
 * Reading needs the socket's receive lock. Lanes are added under its sink lock, and removed under
 * both.
 */
#pragma once

#include "transport/lane.h"

#define QUEUE_MAX_SENDERS 64
/* With room for RDMA's lane, and for outgrown ones that are still being read. */
#define QUEUE_MAX_LANES (QUEUE_MAX_SENDERS + 4)

struct queue {
	_Atomic uint32_t count;
	/* Drops up to the datagram last read, and those that the statistics do not have yet. */
	uint32_t drops_passed, drops_uncounted;
	uint64_t retired_edges;
	struct lane *lanes[QUEUE_MAX_LANES];
};

/* A datagram where it lies, with a checked copy of its header. */
struct queued {
	struct lane *lane;
	uint64_t position;
	struct lane_record record;
};

#define queue_for_each(lane, queue)                                                              \
	for (struct lane *const *lane##_at = (queue)->lanes,                                     \
				*const *lane##_stop = lane##_at + load_acquire(&(queue)->count), \
				*lane;                                                           \
	     lane##_at != lane##_stop && (lane = *lane##_at, true); lane##_at++)

bool queue_add(struct queue *queue, struct lane *lane, uint32_t limit);
/* Takes out one lane that is closed and empty, or any if `all`. The caller frees it. */
struct lane *queue_remove_spent(struct queue *queue, bool all);

/* Finds the next datagram, dropping those that the capacity had no room for. */
bool queue_peek(struct queue *queue, uint32_t capacity, struct queued *next);
/* False if another process took it first, in which case what was copied from it is void. */
bool queued_pop(const struct queued *queued);

bool queue_is_empty(const struct queue *queue);
/* Whether some sender has gone on through the kernel and still has datagrams here. */
bool queue_precedes_kernel(const struct queue *queue);
/* Finds such a datagram that waits for none of the kernel's, or leaves `next` alone. */
bool queue_peek_preceding(const struct queue *queue, struct queued *next);
/* Whether some sender on this host has come from the kernel, and none of its datagrams is read. */
bool queue_follows_kernel(const struct queue *queue);
/* Has each lane's writer wake the socket at its next datagram. */
void queue_arm(const struct queue *queue);
/*
 * With the sink lock: tells the writers how far they may run ahead, and whether times must be
 * exact, as they must if the reader asks or to merge several lanes.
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
	return load_relaxed(&queued->lane->control->head) == queued->position;
}

static inline uint64_t queued_payload(const struct queued *queued)
{
	return queued->position + sizeof(queued->record) + queued->lane->prefix_size;
}

/* `storage` is used unless the lane has one for all. */
static inline const struct lane_prefix *queued_prefix(const struct queued *queued,
						      struct lane_prefix *storage)
{
	if (!queued->lane->prefix_size)
		return &queued->lane->prefix;
	lane_read(queued->lane, queued->position + sizeof(queued->record), storage,
		  sizeof(*storage));
	return storage;
}
