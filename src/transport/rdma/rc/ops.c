#include "base/clock.h"
#include "base/sys.h"
#include "base/thread.h"
#include "transport/rdma/rc/cursors.h"
#include "transport/rdma/rc/post.h"

#define SPIN_TIME (20 * MICROSECOND)
#define FIRST_NAP (50 * MICROSECOND)
#define LONGEST_NAP MILLISECOND
/* After this part of rdma.timeout the fabric may be dead, and other links with it. */
#define SUSPICIOUS_FRACTION 8
/* A full ring must have time to cross the link, and its credit to come back. */
#define PATIENCE_IN_ROUND_TRIPS 32

static struct rc *rc_of(struct link *link)
{
	return container_of(link, struct rc, link);
}

/* Closed, open or welcome: no step is under way. */
static bool tx_is_steady(const struct rc *rc)
{
	return rc->tx.stage <= TX_WELCOME || rc->tx.stage == TX_OPEN;
}

static void pause_for(uint64_t waited)
{
	const struct timespec nap =
		clock_to_timespec(min_u64(max_u64(waited / 4, FIRST_NAP), LONGEST_NAP));

	if (waited > rdma_timeout() / SUSPICIOUS_FRACTION)
		rc_probe_all();
	if (waited < SPIN_TIME)
		cpu_relax();
	else
		sys_call(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &nap, NULL);
}

/*
 * Needs the lock, which it drops now and then. Returns when the condition holds, as it does at the
 * latest when the link ends. The wait is for the peer's NIC, and needs no other thread here.
 */
static void await(struct rc *rc, bool (*is_done)(const struct rc *))
{
	const bool delegates = process_is_vfork_child();
	uint64_t since = rc_wait_clock();
	uint32_t proven = rc->sending.proven;

	if (delegates && !load_relaxed(&rc->broken)) {
		rc->delegated = true;
		worker_post(&rc->job, 0);
	}
	for (;;) {
		uint64_t now, waited;

		if (!delegates)
			rc_advance(rc);
		if (is_done(rc))
			break;
		now = rc_wait_clock();
		if (proven != rc->sending.proven && rc->tx.stage != TX_DECIDING)
			since = now;
		proven = rc->sending.proven;
		/* A delegate takes no completions, and the answer may be among them. */
		if (rc->sending.silent_since && !delegates)
			since = min_u64(since, rc->sending.silent_since);
		waited = now - since;
		if (waited > rdma_timeout())
			rc_break_fabric(rc);
		lock_drop(&rc->lock);
		if (load_relaxed(&rc->broken))
			rc_end(rc, REASON_LINK_FAILED);
		else
			pause_for(waited);
		lock_take(&rc->lock);
	}
	if (delegates)
		rc->delegated = false;
}

static bool has_news(const struct rc *rc)
{
	return rc_has_new_note(rc) || load_acquire(&rc->waiting);
}

static NOINLINE void catch_up(struct rc *rc)
{
	shared_cq_poll(rc->queues.receive_cq);
	if (has_news(rc)) {
		lock_take(&rc->lock);
		rc_advance(rc);
		lock_drop(&rc->lock);
	}
	/* A broken link follows no notes, and the stream must not act on a stale ring. */
	if (load_relaxed(&rc->broken) && !load_acquire(&rc->end_time))
		rc_end(rc, REASON_LINK_FAILED);
}

/* The poll comes last, so that nothing stands between a completion and the reader. */
static void progress(struct link *link)
{
	struct rc *rc = rc_of(link);

	if (unlikely(has_news(rc) || load_relaxed(&rc->broken)))
		catch_up(rc);
	else
		shared_cq_poll(rc->queues.receive_cq);
}

static void welcome(struct link *link)
{
	struct rc *rc = rc_of(link);

	lock_take(&rc->lock);
	rc_begin_welcome(rc);
	rc_advance(rc);
	lock_drop(&rc->lock);
}

static NOINLINE void return_room(struct rc *rc)
{
	/* For the credits that the writer needs as much, and those that this needs. */
	shared_cq_poll(rc->queues.receive_cq);
	lock_take(&rc->lock);
	if (load_relaxed(&rc->link.rx.control->head) != load_relaxed(&rc->rx.announced_head))
		rc_return_is_due(rc, NOTE_WITH_IMM);
	rc_advance(rc);
	lock_drop(&rc->lock);
}

/* As often as reading the ring would, since the writer asks the same pace, or else once a tick. */
static NOINLINE void show_life(struct rc *rc)
{
	const uint64_t now = clock_coarse(), read = load_relaxed(&rc->link.rx.control->kernel_read);

	if (now == rc->rx.kernel_read_time &&
	    read - rc->rx.kernel_read_told < ring_wake_room(&rc->link.rx))
		return;
	rc->rx.kernel_read_time = now;
	rc->rx.kernel_read_told = read;
	lock_take(&rc->lock);
	rc_note_is_due(rc, NOTE_WITH_IMM);
	rc_advance(rc);
	lock_drop(&rc->lock);
}

static void consumed(struct link *link, uint64_t old_head)
{
	const uint64_t head = load_relaxed(&link->rx.control->head);
	struct rc *rc = rc_of(link);

	/* Less than this waits for a ride on the next send. */
	link->quiet_end = load_relaxed(&rc->rx.announced_head) + ring_wake_room(&link->rx);
	if (unlikely(head >= link->quiet_end))
		return_room(rc);
	else if (unlikely(head == old_head))
		show_life(rc);
}

static void seal_rx(struct link *link)
{
	struct rc *rc = rc_of(link);

	/* The writer's own seal may be here already, and what has arrived need not be pulled. */
	if (!process_is_vfork_child())
		progress(link);
	lock_take(&rc->lock);
	rc_begin_seal_rx(rc);
	if (!rc_rx_is_sealed(rc))
		await(rc, rc_rx_is_sealed);
	lock_drop(&rc->lock);
}

static bool fin_is_explained(const struct rc *rc)
{
	return rc->peer.shut_down || !rc_may_have_unread(rc);
}

/*
 * A peer that ends in an orderly way seals or says so first. One that dies may close its socket a
 * moment before its QP, so only the link's end tells that from a shutdown that it did not see.
 */
static void await_death(struct rc *rc)
{
	const uint64_t since = rc_wait_clock();

	lock_take(&rc->lock);
	rc_advance(rc);
	if (!fin_is_explained(rc) && !rc->awaited_death) {
		rc->awaited_death = true;
		rc_announce(rc, NOTE_NONE);
		for (uint64_t waited = 0; waited <= rdma_timeout() && !fin_is_explained(rc) &&
					  !load_relaxed(&rc->broken);
		     waited = rc_wait_clock() - since) {
			lock_drop(&rc->lock);
			pause_for(waited);
			lock_take(&rc->lock);
			rc_advance(rc);
		}
	}
	lock_drop(&rc->lock);
	if (load_relaxed(&rc->broken))
		rc_end(rc, REASON_LINK_FAILED);
}

static void kernel_readable(struct link *link, int fd)
{
	struct rc *rc = rc_of(link);

	/* A resume header spares this end from waiting out a timeout of its own. */
	if (rc_resume_has_arrived(link, fd)) {
		rc_end(rc, REASON_LINK_FAILED);
	} else if (rc_has_fin(rc, fd) && !process_is_vfork_child()) {
		shared_cq_drain(rc->queues.receive_cq);
		await_death(rc);
	}
	if (load_acquire(&rc->end_time) && !process_is_vfork_child())
		rc_judge_end(rc, fd);
}

static bool open_tx(struct link *link, uint64_t kernel_start)
{
	struct rc *rc = rc_of(link);
	bool opened = false;

	lock_take(&rc->lock);
	rc_advance(rc);
	if (rc_begin_open(rc, kernel_start)) {
		await(rc, tx_is_steady);
		opened = rc->tx.stage == TX_OPEN;
		link->patience = min_u64(PATIENCE_IN_ROUND_TRIPS * rc->sending.round_trip,
					 rdma_timeout() / 2);
	}
	lock_drop(&rc->lock);
	return opened;
}

/* Needs the lock. */
static void finish_tx(struct rc *rc)
{
	rc_begin_seal_tx(rc);
	if (!tx_is_steady(rc))
		await(rc, tx_is_steady);
}

static bool may_commit_after_all(struct rc *rc)
{
	rc_advance(rc);
	if (rc_may_commit(rc))
		return true;
	finish_tx(rc);
	return false;
}

/*
 * A note came just as the intent went out. If it is a seal, only the reader knows which was first.
 */
static bool crossed_seal(struct rc *rc)
{
	rc_read_note(rc);
	if (!rc_reader_is_sealing(rc))
		return false;
	rc->tx.stage = TX_DECIDING;
	await(rc, tx_is_steady);
	return true;
}

static bool is_nudged(const struct rc *rc)
{
	return !rc->sending.nudge_due || load_relaxed(&rc->end_time) || worker_awaits_fork();
}

/* The process may be stopped as soon as the commit returns, and the bytes must still arrive. */
static NOINLINE void secure_commit(struct rc *rc)
{
	rc_advance(rc);
	if (rc->tx.told != rc->tx.committed)
		rc_post_backlog(rc);
	if (rc_lacks_credit(rc))
		rc_retry_soon(rc);
	if (!is_nudged(rc))
		await(rc, is_nudged);
}

/* After the post, so that it adds nothing to this message's latency. */
static ALWAYS_INLINE void keep_house(struct rc *rc)
{
	rc_take_head(rc);
	if (unlikely(rc_may_repost(rc)))
		rc_repost(rc);
	if (unlikely(rc_send_queue_is_half_full(rc) || rc->tx.told != rc->tx.committed ||
		     rc->peer_changed || rc->sending.nudge_due))
		secure_commit(rc);
}

/* Needs the lock. Returns whether the reader may have sealed meanwhile. */
static ALWAYS_INLINE bool expose_intent(struct rc *rc, uint64_t tail)
{
	rc->tx.intent = tail;
	rc_expose(&rc->queues.scratch->control.probe_area.intent, wire_scramble(tail));
	return rc_has_new_note(rc);
}

static ALWAYS_INLINE void publish(struct rc *rc, uint64_t tail)
{
	rc->tx.committed = tail;
	store_release(&rc->link.tx.control->tail, ring_advance(RING_OPEN, tail));
}

/* Then the reader may have returned some, in an immediate that a pure sender would never see. */
static ALWAYS_INLINE bool is_running_short(const struct rc *rc)
{
	return rc_credits(rc) <= rc->queues.peer.receives / 4U ||
	       rc->tx.intent - rc->tx.head >= ring_wake_room(&rc->link.tx);
}

/* This and the next two drop the lock. */
static NOINLINE int end_commit(struct rc *rc, int result)
{
	bool is_short;

	if (likely(!result))
		keep_house(rc);
	rc_ready_post(rc);
	is_short = is_running_short(rc);
	lock_drop_shared(&rc->lock);
	if (unlikely(is_short))
		shared_cq_poll(rc->queues.receive_cq);
	return result;
}

static NOINLINE int commit_intent(struct rc *rc)
{
	const uint64_t tail = rc->tx.intent;

	if (rc_has_new_note(rc) && crossed_seal(rc))
		return end_commit(rc, rc->tx.committed == tail ? 0 : -EPIPE);
	publish(rc, tail);
	rc_post_due(rc);
	return end_commit(rc, 0);
}

static NOINLINE int commit_slowly(struct rc *rc, size_t size, bool has_lock)
{
	if (!has_lock)
		lock_wait(&rc->lock);
	if ((rc_has_new_note(rc) || !rc_may_commit(rc)) && !may_commit_after_all(rc))
		return end_commit(rc, -EPIPE);
	expose_intent(rc, rc->tx.committed + size);
	return commit_intent(rc);
}

static int commit(struct link *link, size_t size)
{
	struct rc *rc = rc_of(link);
	uint64_t tail;

	if (unlikely(!lock_try_shared(&rc->lock)))
		return commit_slowly(rc, size, false);
	if (unlikely(size - 1 >= rc->sending.ready_size))
		return commit_slowly(rc, size, true);
	tail = rc->tx.committed + size;
	if (unlikely(expose_intent(rc, tail)))
		return commit_intent(rc);
	rc_post_ready(rc, (uint32_t)size, tail);
	publish(rc, rc->tx.intent);
	return end_commit(rc, 0);
}

static bool is_posted(const struct rc *rc)
{
	return rc->tx.sent == rc->tx.committed || rc->tx.stage != TX_OPEN;
}

static enum reason why_closed(struct link *link, enum direction direction)
{
	struct rc *rc = rc_of(link);
	enum reason reason;

	lock_take(&rc->lock);
	reason = load_relaxed(&rc->broken);
	if (!reason && rc_is_resizing(rc, direction))
		reason = REASON_RESIZING;
	lock_drop(&rc->lock);
	return reason;
}

static bool is_confirmed(const struct rc *rc)
{
	return rc_is_proven(rc, rc->tx.confirm_ticket) || load_relaxed(&rc->end_time);
}

static bool confirm(struct link *link)
{
	struct rc *rc = rc_of(link);

	lock_take(&rc->lock);
	if (rc->tx.stage == TX_OPEN) {
		rc->sending.flush_due = !is_posted(rc);
		await(rc, is_posted);
		rc->tx.confirm_ticket = rc_announce(rc, NOTE_NONE);
		await(rc, is_confirmed);
	}
	lock_drop(&rc->lock);
	return !load_relaxed(&rc->broken);
}

static void seal_tx(struct link *link)
{
	struct rc *rc = rc_of(link);

	lock_take(&rc->lock);
	finish_tx(rc);
	lock_drop(&rc->lock);
}

static bool is_told(const struct rc *rc)
{
	return (tx_is_steady(rc) && rc_is_proven(rc, rc->tx.shut_down_ticket)) ||
	       load_relaxed(&rc->end_time);
}

static void shut_down(struct link *link)
{
	struct rc *rc = rc_of(link);

	lock_take(&rc->lock);
	if (!rc->own.shut_down) {
		rc->own.shut_down = true;
		/* One note and one probe serve both. */
		rc_begin_seal_tx(rc);
		rc->tx.shut_down_ticket = rc_announce(rc, NOTE_QUIET);
		await(rc, is_told);
	}
	lock_drop(&rc->lock);
}

static void close_link(struct link *link)
{
	struct rc *rc = rc_of(link);
	bool released;

	lock_take(&rc->lock);
	link->waiters = NULL;
	rc->closed = true;
	released = rc->released;
	if (!released) {
		sys_call(SYS_madvise, link->mapping, link->mapping_size, MADV_DONTFORK);
		for (enum direction direction = RX; direction <= TX; direction++)
			if (link->apart[direction].iov_len)
				sys_call(SYS_madvise, link->apart[direction].iov_base,
					 link->apart[direction].iov_len, MADV_DONTFORK);
		worker_post(&rc->job, 0);
	}
	lock_drop(&rc->lock);
	if (released)
		rc_free(rc);
}

static void want_device_times(struct link *link)
{
	shared_cq_want_times(rc_of(link)->queues.receive_cq);
}

static void tend(struct link *link, int fd)
{
	if (likely(!load_acquire(&rc_of(link)->end_time)))
		rc_follow_home(rc_of(link));
	else
		rc_tend_resume(link, fd);
}

const struct link_ops rc_ops = { .progress = progress,
				 .welcome = welcome,
				 .consumed = consumed,
				 .kernel_readable = kernel_readable,
				 .seal_rx = seal_rx,
				 .settle_rx = rc_settle_rx,
				 .open = open_tx,
				 .commit = commit,
				 .confirm = confirm,
				 .why_closed = why_closed,
				 .seal_tx = seal_tx,
				 .shut_down = shut_down,
				 .settle_tx = rc_settle_tx,
				 .want_device_times = want_device_times,
				 .tend = tend,
				 .close = close_link };
