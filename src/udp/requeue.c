/*
 * Moves what fast paths have queued to the kernel socket, for readers that cannot see the queue:
 * another program, or a call that Shunt leaves to the kernel.
 */
#include <linux/sock_diag.h>

#include "base/sys.h"
#include "udp/resender.h"

#define DELIVERY_WAIT MILLISECOND
/* How many more of a group's datagrams may come while its queue is being moved. */
#define MAX_LATECOMERS 256

/* A fast member's filter drops all the time, and a firewall's drops count nowhere. */
static bool send_and_see(const struct resender *resender, const struct queued *queued, int fd)
{
	const uint32_t before = dgram_kernel_memory(fd, SK_MEMINFO_RMEM_ALLOC, 0);
	uint64_t deadline;
	bool is_late = false;

	if (!resender_send(resender, queued))
		return false;
	/* Another processor may be the one to deliver it. */
	for (deadline = clock_now() + DELIVERY_WAIT;
	     dgram_kernel_memory(fd, SK_MEMINFO_RMEM_ALLOC, 0) == before;
	     is_late = clock_now() > deadline)
		if (is_late)
			return false;
	return true;
}

static bool arrives(const struct dgram *dgram, const struct resender *resender,
		    const struct queued *queued, int fd)
{
	uint32_t drops;

	if (dgram->options.has_own_filter || endpoint_is_multicast(&resender->arrival.flow.local))
		return send_and_see(resender, queued, fd);
	drops = dgram_kernel_memory(fd, SK_MEMINFO_DROPS, 0);
	return resender_send(resender, queued) &&
	       dgram_kernel_memory(fd, SK_MEMINFO_DROPS, 0) == drops;
}

/* False if it stays where it is. Needs the sink lock, which keeps its bytes from being reused. */
static bool move(const struct dgram *dgram, const struct resender *resender,
		 const struct queued *queued, int fd)
{
	uint64_t head = queued->end;

	if (resender->fd < 0)
		return false;
	if (!queued_pop(queued) || arrives(dgram, resender, queued, fd))
		return true;
	atomic_compare_exchange_strong(&queued->ring->control->head, &head, queued->position);
	return false;
}

/* What is left of the ring is to be read after what was moved. */
static void leave_behind(struct dgram *dgram, struct queued *queued, uint32_t moved)
{
	struct dgram_ring *ring = queued->ring;

	ring->stuck = true;
	if (!moved || !queued_is_current(queued))
		return;
	queued->record.flags |= DATAGRAM_AFTER_KERNEL;
	memcpy(ring->data + dgram_ring_offset(ring, queued->position), &queued->record,
	       sizeof(queued->record));
	ring->settled = queued->position + 1;
	dgram->receiver.kernel_owed = moved;
}

static bool peek(struct dgram *dgram, struct queued *next)
{
	return queue_peek(&dgram->queue, load_relaxed(&dgram->sink.capacity), next) &&
	       !next->ring->stuck;
}

/*
 * The time after which a group's datagrams must have come to be moved. They may have successors in
 * the kernel's queue, and they lose their time and their TTL.
 */
static uint64_t movable_since(const struct dgram *dgram, bool is_needed, uint32_t kernel_memory)
{
	const struct dgram_options *options = &dgram->options;
	const bool would_show = options->wants_times || options->value[DGRAM_RECVTTL] ||
				options->value[DGRAM_RECVHOPLIMIT] || options->value[DGRAM_GRO];

	return kernel_memory || (would_show && !is_needed) ? FOREVER
							   : dgram->receiver.local.released_at;
}

/* RDMA goes on bringing a group's later datagrams, and with a mirror the kernel has these too. */
static bool may_move(const struct queued *queued, const struct arrival *arrival, bool is_needed,
		     uint64_t since)
{
	const uint8_t flags = queued->record.flags;

	if (!endpoint_is_multicast(&arrival->flow.local))
		return is_needed || !queued->ring->prefix_size;
	return queued->record.time > since &&
	       (flags & DATAGRAM_TIMED || (is_needed && flags & DATAGRAM_FROM_KERNEL));
}

/* Once a group's queue is moved, it goes on with some that have come meanwhile. */
static bool find_next(struct dgram *dgram, struct queued *next, bool has_moved_group,
		      uint32_t *latecomers)
{
	if (has_moved_group && queue_is_empty(&dgram->queue)) {
		lock_drop(&dgram->sink_lock);
		dgram_progress(dgram);
		lock_take(&dgram->sink_lock);
		++*latecomers;
	} else if (*latecomers) {
		++*latecomers;
	}
	return *latecomers <= MAX_LATECOMERS && peek(dgram, next);
}

/* At once, since what is published from now until then cannot be moved any more. */
static void leave_publishers(struct dgram *dgram, int fd)
{
	const uint64_t now = clock_wall();

	lock_drop(&dgram->sink_lock);
	local_groups_release(dgram, fd, NULL);
	lock_take(&dgram->sink_lock);
	queue_postdate(&dgram->queue, now);
}

static void move_all(struct dgram *dgram, int fd, bool is_needed)
{
	const uint32_t before = dgram_kernel_memory(fd, SK_MEMINFO_RMEM_ALLOC, 1);
	const uint64_t since = movable_since(dgram, is_needed, before);
	struct resender resender = { .fd = -1 };
	bool has_moved_group = false;
	struct queued next;
	uint32_t moved = 0, latecomers = 0;

	/* Bounded, since a writer can open its ring again. */
	while (moved < DGRAM_RING_MAX_SIZE &&
	       find_next(dgram, &next, has_moved_group, &latecomers)) {
		struct dgram_ring_prefix storage;
		const struct arrival *arrival = &queued_prefix(&next, &storage)->arrival;
		const bool tries = may_move(&next, arrival, is_needed, since);

		if (tries)
			resender_aim(&resender, dgram, next.ring, arrival);
		if (!tries || !move(dgram, &resender, &next, fd)) {
			leave_behind(dgram, &next, moved ? before + moved : 0);
			continue;
		}
		moved += next.record.size + KERNEL_OVERHEAD;
		has_moved_group |= next.record.flags & DATAGRAM_TIMED;
	}
	if (has_moved_group)
		leave_publishers(dgram, fd);
	while (has_moved_group && peek(dgram, &next))
		leave_behind(dgram, &next, moved);
	resender_close(&resender);
}

/* Moved now, they would come after what their senders have sent through the kernel since. */
static bool would_be_overtaken(const struct queue *queue, int fd)
{
	return queue_precedes_kernel(queue) && sys_poll_one(fd, POLLIN) & POLLIN;
}

void dgram_requeue(struct dgram *dgram, int fd, bool is_needed)
{
	struct queue *queue = &dgram->queue;
	bool moves;

	if (!load_relaxed(&queue->count))
		return;
	dgram_progress(dgram);
	lock_take(&dgram->sink_lock);
	/* First, so that a writer that turns to the kernel either waits or is seen to have turned.
	 */
	queue_for_each(ring, queue)
		atomic_store(&ring->control->requeuing, 1);
	moves = is_needed || !would_be_overtaken(queue, fd);
	queue_for_each(ring, queue)
		if (!ring->prefix_size)
			dgram_ring_close(ring);
	if (moves && !queue_is_empty(queue))
		move_all(dgram, fd, is_needed);
	queue_for_each(ring, queue) {
		ring->stuck = false;
		atomic_store(&ring->control->requeuing, 0);
	}
	lock_drop(&dgram->sink_lock);
	dgram->receiver.choice = CHOICE_NONE;
	socket_watch_doubt(&dgram->watch, POLLIN);
}

void dgram_keep_order(struct dgram *dgram)
{
	/* A new filter would judge them again. */
	if (!dgram->options.value[DGRAM_FILTER] && queue_follows_kernel(&dgram->queue) &&
	    sys_poll_one(dgram_fd(dgram), POLLIN) & POLLIN)
		dgram_requeue(dgram, dgram_fd(dgram), false);
}
