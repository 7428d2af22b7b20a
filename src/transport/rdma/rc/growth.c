/*
 * A busy direction gets a large ring at each end, in a mapping of its own, and goes back to the
 * first ring when that would do again. A ring changes only between two rounds.
 *
 * The writer registers one and offers it. The reader registers one that is no larger, and seals, so
 * that its next welcome names it. To shrink, the writer ends its round and withdraws the offer.
 * Each end deregisters once the other can no longer be reading or writing there.
 */
#include "base/at_fork.h"
#include "base/log.h"
#include "base/sys.h"
#include "ring/memory.h"
#include "ring/placement.h"
#include "transport/rdma/device/pinned.h"
#include "transport/rdma/rc/rc.h"

/* Beside the round trip, a ring has to last while each end copies and while a sleeper wakes. */
#define HOST_DELAY (80 * MICROSECOND)
#define LARGEST_RING (UINT64_C(16) << 20)
/* In all, for a process that has no limit on locked memory. */
#define LARGEST_TOTAL ((size_t)256 << 20)
/*
 * One ring takes at most this share of what may still be pinned. Only a writer can take a ring back
 * for a new link, so all the receiving ones together take at most this share of the limit.
 */
#define LIMIT_SHARE 4
/* In first rings: what must pass without a pause for one to grow. */
#define RINGS_TO_GROW 8
#define IDLE_TIME (2 * SECOND)
#define SHORTAGE_PAUSE (10 * SECOND)

static size_t total[2]; /* by direction */

static struct rc_large_ring *large_of(struct rc *rc, enum direction direction)
{
	return direction == RX ? &rc->rx.large : &rc->tx.large;
}

static bool is_in_use(const struct rc *rc, enum direction direction)
{
	return rc->link.apart[direction].iov_len;
}

/* Needs the lock. */
static void unmap_if_spent(struct rc *rc, enum direction direction)
{
	struct rc_large_ring *large = large_of(rc, direction);

	if (!large->data || large->mr || is_in_use(rc, direction))
		return;
	memory_unmap(large->data, large->size);
	large->data = NULL;
}

void rc_choose_ring(struct rc *rc, enum direction direction, uint32_t size)
{
	const struct rc_large_ring *large = large_of(rc, direction);
	struct ring *ring = direction == RX ? &rc->link.rx : &rc->link.tx;
	const uint32_t first_size = rc->queues.ring_size;

	/* A forked child knows only of the one that is in use. */
	if (!size == is_in_use(rc, direction))
		sys_call(SYS_madvise, large->data, large->size, size ? MADV_DOFORK : MADV_DONTFORK);
	rc->link.apart[direction] = (struct iovec){ large->data, size ? large->size : 0 };
	ring->data = size ? large->data
			  : (uint8_t *)rc->link.mapping + (direction == TX ? first_size : 0);
	ring->size = size ? size : first_size;
	if (direction == RX)
		rc->link.quiet_end = 0;
	unmap_if_spent(rc, direction);
}

bool rc_awaits_growth(const struct rc *rc)
{
	return rc->tx.large.mr && !rc->tx.is_shrinking && !is_in_use(rc, TX);
}

bool rc_is_resizing(const struct rc *rc, enum direction direction)
{
	return direction == TX ? rc->tx.is_shrinking || rc_awaits_growth(rc)
			       : rc->rx.large.mr && !is_in_use(rc, RX);
}

/* The bandwidth-delay product, or as much as can be afforded, as a power of two. */
static uint32_t choose_size(const struct rc *rc, enum direction direction, uint64_t most)
{
	const uint64_t speed = device_port_speed(rc->queues.device, rc->user.port) / 8;
	const uint64_t delay = HOST_DELAY + 2 * min_u64(rc->sending.round_trip, SECOND);
	const uint64_t product = speed / (SECOND / MICROSECOND) * (delay / MICROSECOND);
	const size_t room =
		min_size(pinned_room(), LARGEST_TOTAL - total[RX] - total[TX]) / LIMIT_SHARE;
	uint64_t size = rc->queues.ring_size;

	most = min_u64(min_u64(most, room), memory_allowance());
	if (direction == RX)
		most = min_u64(most, max_u64(pinned_limit() / LIMIT_SHARE, total[RX]) - total[RX]);
	while (size < product && 2 * size <= most)
		size *= 2;
	return (uint32_t)size;
}

/* Returns with the lock, and whether there is now a large ring. */
static bool add_and_lock(struct rc *rc, enum direction direction, uint64_t most)
{
	const int access = direction == RX ? IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE
					   : IBV_ACCESS_REMOTE_READ;
	struct rc_large_ring large = { .size = choose_size(rc, direction, most) };

	if (large.size > rc->queues.ring_size)
		large.data = memory_map(large.size, -1);
	if (large.data) {
		sys_call(SYS_madvise, large.data, large.size, MADV_DONTFORK);
		memory_tune(large.data, large.size);
		large.mr = verbs.reg_mr(rc->queues.qp.pd, large.data, large.size, access);
	}
	lock_take(&rc->lock);
	*large_of(rc, direction) = large;
	unmap_if_spent(rc, direction);
	if (!large.mr) {
		rc->next_growth = clock_now() + SHORTAGE_PAUSE;
		return false;
	}
	total[direction] += large.size;
	log_debug("queue pair %u: a %s ring of %u bytes", rc->queues.qp.handle->qp_num,
		  direction == RX ? "receiving" : "sending", large.size);
	return true;
}

/* Needs the lock. Pages that a stream still has mapped are given back if it `is_unused`. */
static void release(struct rc *rc, enum direction direction, bool is_unused)
{
	struct rc_large_ring *large = large_of(rc, direction);

	if (!large->mr)
		return;
	verbs.dereg_mr(large->mr);
	large->mr = NULL;
	total[direction] -= large->size;
	if (is_unused && is_in_use(rc, direction))
		memory_discard(large->data, large->size);
	unmap_if_spent(rc, direction);
}

void rc_release_large_rings(struct rc *rc)
{
	lock_take(&rc->lock);
	release(rc, RX, false);
	release(rc, TX, false);
	lock_drop(&rc->lock);
}

static bool may_add(struct rc *rc, enum direction direction)
{
	return rc->may_grow && !large_of(rc, direction)->data && !load_relaxed(&rc->broken) &&
	       !rc->evicting && clock_now() >= rc->next_growth;
}

/* Needs the lock, as the next does. */
static void shrink_tx(struct rc *rc)
{
	const bool has_round = is_in_use(rc, TX);

	if (has_round && rc->tx.stage > TX_WELCOME) {
		rc_begin_seal_tx(rc);
		rc->resizing = true;
	} else if (rc->own.writer_ring.size) {
		/* The reader takes this for proof that every write has landed. */
		rc->sending.before_note = rc->sending.posted;
		rc->own.writer_ring.size = 0;
		rc_note_is_due(rc, NOTE_WITH_IMM);
		rc->resizing = true;
	} else if (!rc->sending.note_due &&
		   (!has_round || rc->peer.reader_round != rc->own.writer_round ||
		    rc->peer.reader_phase == WIRE_CLOSED)) {
		release(rc, TX, !atomic_load(&rc->link.tx.control->writer_reserves));
		rc->tx.is_shrinking = false;
	}
}

/* The writer waits while the ring grows, which should not be for all that the kernel holds too. */
static bool has_kernel_backlog(const struct rc *rc)
{
	const struct ring_control *control = rc->link.rx.control;

	return rc->rx.opened &&
	       load_relaxed(&control->kernel_read) < load_relaxed(&control->kernel_start);
}

static void follow_offer(struct rc *rc)
{
	const bool fits = rc->rx.large.size <= rc->peer.writer_ring.size;

	if (fits && has_kernel_backlog(rc))
		return;
	if (fits != is_in_use(rc, RX) && rc->rx.stage != RX_CLOSED) {
		rc_begin_seal_rx(rc);
		rc->resizing = true;
	} else if (!fits) {
		release(rc, RX, rc->rx.closed_empty);
		rc_note_is_due(rc, NOTE_QUIET);
	}
}

void rc_resize(struct rc *rc)
{
	lock_take(&rc->lock);
	if (rc->rx.offered > rc->queues.ring_size && may_add(rc, RX)) {
		const uint32_t offered = rc->rx.offered;

		lock_drop(&rc->lock);
		add_and_lock(rc, RX, min_u64(offered, LARGEST_RING));
	}
	if (rc->rx.large.mr && !load_relaxed(&rc->broken))
		follow_offer(rc);
	if (rc->tx.is_shrinking && !load_relaxed(&rc->broken))
		shrink_tx(rc);
	lock_drop(&rc->lock);
}

static void grow_tx(struct rc *rc)
{
	const struct rc_large_ring *large = &rc->tx.large;

	lock_drop(&rc->lock);
	if (!add_and_lock(rc, TX, LARGEST_RING))
		return;
	rc->own.writer_ring =
		(struct wire_ring){ (uintptr_t)large->data, large->mr->rkey, large->size };
	rc->needed_time = clock_now();
	rc_note_is_due(rc, NOTE_WITH_IMM);
	rc_advance(rc);
}

void rc_review_size(struct rc *rc)
{
	const uint64_t first_size = rc->queues.ring_size;
	uint64_t moved;

	lock_take(&rc->lock);
	moved = rc->tx.committed - rc->last_committed;
	rc->last_committed = rc->tx.committed;
	rc->busy_bytes = moved ? rc->busy_bytes + (rc->tx.was_full ? moved : 0) : 0;
	rc->tx.was_full = false;
	if (!rc->tx.large.mr) {
		if (rc->busy_bytes >= RINGS_TO_GROW * first_size && may_add(rc, TX))
			grow_tx(rc);
	} else if (is_in_use(rc, TX) && moved &&
		   moved + rc->tx.committed - rc->tx.head >= first_size / 2) {
		/* Whatever could have made it grow keeps it so, lest it change all the time. */
		rc->needed_time = clock_now();
	} else if (!rc->tx.is_shrinking && clock_now() - rc->needed_time >= IDLE_TIME) {
		rc->tx.is_shrinking = true;
		/* The reader had no room for it. */
		if (!is_in_use(rc, TX))
			rc->next_growth = clock_now() + SHORTAGE_PAUSE;
	}
	if (rc->tx.large.mr)
		rc->busy_bytes = 0;
	if (rc->tx.is_shrinking ||
	    (rc->rx.large.mr ? rc->rx.offered <= first_size || !is_in_use(rc, RX)
			     : rc->rx.offered > first_size && may_add(rc, RX)))
		worker_post(&rc->job, 0);
	lock_drop(&rc->lock);
}

bool rc_give_up_growth(struct rc *rc)
{
	bool begins;

	lock_take(&rc->lock);
	begins = rc->tx.large.mr && !rc->tx.is_shrinking;
	if (begins) {
		rc->tx.is_shrinking = true;
		rc->next_growth = clock_now() + SHORTAGE_PAUSE;
		worker_post(&rc->job, 0);
	}
	lock_drop(&rc->lock);
	return begins;
}

static void reset_in_child(void)
{
	total[RX] = total[TX] = 0;
}
AT_FORK(reset_in_child);
