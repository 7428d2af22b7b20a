/*
 * Moves what fast paths have queued to the kernel socket, for readers that cannot see the queue:
 * another program, or a call that Shunt leaves to the kernel.
 */
#include <linux/sock_diag.h>

#include "base/sys.h"
#include "udp/resender.h"

/* Another processor may be the one to deliver a datagram, or loopback may hold it back. */
#define DELIVERY_WAIT (200 * MILLISECOND)
#define DELIVERY_NAP (50 * MICROSECOND)
/* How many more of a group's datagrams may come while its queue is being moved. */
#define MAX_LATECOMERS 256

struct mover {
	struct resender resender;
	int fd;
	bool is_needed, has_moved_group;
	uint64_t since;		/* see movable_since() */
	uint32_t before, moved; /* of the kernel's queue, in its own units */
};

/*
 * A fast member's filter drops all the time, and a firewall's drops count nowhere. What is taken
 * for lost is read from its ring, and so would be read twice if it came after all.
 */
static bool send_and_see(const struct dgram *dgram, const struct resender *resender,
			 const struct queued *queued, int fd)
{
	const uint32_t before = dgram_kernel_memory(fd, SK_MEMINFO_RMEM_ALLOC, 0);
	const bool may_be_full =
		before + kernel_charge(queued->record.size) > load_relaxed(&dgram->sink.capacity);
	const uint32_t drops = may_be_full ? dgram_kernel_memory(fd, SK_MEMINFO_DROPS, 0) : 0;
	const uint64_t deadline = clock_now() + DELIVERY_WAIT;
	bool is_lost = false;

	if (!resender_send(resender, queued))
		return false;
	while (dgram_kernel_memory(fd, SK_MEMINFO_RMEM_ALLOC, 0) == before) {
		if (is_lost)
			return false;
		sys_sleep(DELIVERY_NAP);
		is_lost = clock_now() > deadline ||
			  (may_be_full && dgram_kernel_memory(fd, SK_MEMINFO_DROPS, 0) != drops);
	}
	return true;
}

static bool arrives(const struct dgram *dgram, const struct resender *resender,
		    const struct queued *queued, int fd)
{
	uint32_t drops;

	if (dgram->options.has_own_filter || endpoint_is_multicast(&resender->arrival.flow.local))
		return send_and_see(dgram, resender, queued, fd);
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

/* Returns how many datagrams it has dealt with. */
static uint32_t move_some(struct dgram *dgram, struct mover *mover, uint32_t limit)
{
	struct queued next;
	uint32_t count = 0;

	/* Bounded, since a writer can open its ring again. */
	for (; count < limit && mover->moved < DGRAM_RING_MAX_SIZE && peek(dgram, &next); count++) {
		struct dgram_ring_prefix storage;
		const struct arrival *arrival = &queued_prefix(&next, &storage)->arrival;
		const bool tries = may_move(&next, arrival, mover->is_needed, mover->since);

		if (tries)
			resender_aim(&mover->resender, dgram, next.ring, arrival);
		if (!tries || !move(dgram, &mover->resender, &next, mover->fd)) {
			leave_behind(dgram, &next, mover->moved ? mover->before + mover->moved : 0);
			continue;
		}
		mover->moved += next.record.size + KERNEL_OVERHEAD;
		mover->has_moved_group |= next.record.flags & DATAGRAM_TIMED;
	}
	return count;
}

/* Goes on with some that have come meanwhile. What is published after those cannot be moved. */
static void leave_publishers(struct dgram *dgram, struct mover *mover)
{
	uint32_t left = MAX_LATECOMERS, count = 1;
	struct queued next;
	uint64_t now;

	for (; count && left && queue_is_empty(&dgram->queue); left -= count) {
		lock_drop(&dgram->sink_lock);
		dgram_progress(dgram);
		lock_take(&dgram->sink_lock);
		count = move_some(dgram, mover, left);
	}
	now = clock_wall();
	lock_drop(&dgram->sink_lock);
	local_groups_release(dgram, mover->fd, NULL);
	lock_take(&dgram->sink_lock);
	queue_postdate(&dgram->queue, now);
	while (peek(dgram, &next))
		leave_behind(dgram, &next, mover->moved);
}

static void move_all(struct dgram *dgram, int fd, bool is_needed)
{
	struct mover mover = { .resender.fd = -1, .fd = fd, .is_needed = is_needed };

	mover.before = dgram_kernel_memory(fd, SK_MEMINFO_RMEM_ALLOC, 1);
	mover.since = movable_since(dgram, is_needed, mover.before);
	move_some(dgram, &mover, UINT32_MAX);
	if (mover.has_moved_group)
		leave_publishers(dgram, &mover);
	resender_close(&mover.resender);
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
