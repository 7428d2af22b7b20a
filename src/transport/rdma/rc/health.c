/* Watches over all the links of the process, on the worker's tick and while a thread waits. */
#include "base/at_fork.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "stats/stats.h"
#include "transport/rdma/rc/rc.h"

#define TICKS_PER_TIMEOUT 8
#define LONGEST_TICK (100 * MILLISECOND)
/* How long a link must have been idle to give way to another. */
#define EVICTION_AGE SECOND
#define ARRIVALS_INTERVAL MILLISECOND
#define COLLECTION_TIME (10 * SECOND)
/* A link that never sends would not notice that its peer left while the fabric was down. */
#define KEEPALIVE_INTERVAL (10 * SECOND)
/* A longer gap between two looks at the clock means that no waiting thread ran. */
#define LONGEST_COUNTED_TURN (20 * MILLISECOND)

/* Comes before a link's lock. Only the worker changes the list, and so reads it without. */
static struct lock links_lock;
static struct list links = LIST_INIT(links);
static void tick(struct job *job), probe_links(struct job *job), take_arrivals(struct job *job);
static struct job tick_job = { .run = tick }, probe_job = { .run = probe_links },
		  arrivals_job = { .run = take_arrivals };

static uint64_t tick_length(void)
{
	return min_u64(rdma_timeout() / TICKS_PER_TIMEOUT, LONGEST_TICK);
}

/* A probe on top of such a request would prove no more, and add to a congested fabric's load. */
static bool awaits_proof(const struct rc *rc)
{
	const struct rc_sending *sending = &rc->sending;

	return sending->probes_wanted != sending->probes_done ||
	       (!rc->queues.iwarp && sending->last_signalled != sending->completed);
}

/* Most sends ask for no completion, so silence alone says nothing until a probe has gone out. */
static void check_for_stall(struct rc *rc)
{
	struct rc_sending *sending = &rc->sending;
	const bool moved = sending->proven != rc->last_proven;

	rc->last_proven = sending->proven;
	sending->signal_next = true;
	sending->ready_flags = IBV_SEND_SIGNALED;
	if (moved || sending->proven == sending->posted) {
		rc->stalled_ticks = 0;
	} else if (++rc->stalled_ticks * tick_length() >= rdma_timeout()) {
		log_info("queue pair %u: no answer within rdma.timeout",
			 rc->queues.qp.handle->qp_num);
		rc_break_fabric(rc);
	} else if (!awaits_proof(rc)) {
		rc_announce(rc, NOTE_NONE);
	}
}

static void check_idleness(struct rc *rc)
{
	const uint64_t traffic = rc->tx.committed + rc->rx.tail;
	const bool unused = rc->tx.stage != TX_OPEN;

	rc->idle_ticks = traffic == rc->last_traffic ? rc->idle_ticks + 1 : 0;
	rc->last_traffic = traffic;
	if (!rc->collected && rc->idle_ticks * tick_length() >= COLLECTION_TIME)
		rc_break(rc, REASON_IDLE);
	if (unused && (rc->idle_ticks + 1) % (KEEPALIVE_INTERVAL / tick_length()) == 0)
		rc_announce(rc, NOTE_NONE);
}

/* Not at the first chance, since under load the next commit would need another write. */
static void check_own_backlog(struct rc *rc)
{
	if (rc->own.backlogs_ended != rc->tx.backlogs_begun && rc->idle_ticks &&
	    rc->tx.told == rc->tx.committed && rc->sending.proven == rc->sending.posted) {
		rc->own.backlogs_ended = rc->tx.backlogs_begun;
		rc_note_is_due(rc, NOTE_QUIET);
	}
}

/*
 * The writer may have been stopped with bytes that it has not posted. If its probe area shows some,
 * and none has come for a tick before and after that look, a seal fetches them.
 */
static void check_peer_backlog(struct rc *rc)
{
	struct rc_receiving *rx = &rc->rx;
	const bool moved = rx->tail != rc->last_tail;

	rc->last_tail = rx->tail;
	if (rx->stage > RX_WELCOME)
		return;
	if (moved || !rc_peer_is_backlogged(rc) || !rx->opened)
		rx->backlog_ticket = 0;
	else if (!rc_is_proven(rc, rx->backlog_ticket))
		return;
	else if (rx->backlog_ticket && wire_unscramble(rc->sending.seen.intent) > rx->tail)
		rc_begin_seal_rx(rc);
	else
		rx->backlog_ticket = rc_announce(rc, NOTE_NONE);
}

/* If this process is killed, the writer goes by what it was last told to have been read. */
static void check_head(struct rc *rc)
{
	const uint64_t announced = load_relaxed(&rc->rx.announced_head);

	if (announced == rc->last_announced &&
	    announced != load_acquire(&rc->link.rx.control->head))
		rc_note_is_due(rc, NOTE_QUIET);
	rc->last_announced = announced;
}

/* Bytes get their time of arrival when their completion is taken, so a busy reader needs help. */
static void take_arrivals(struct job *job)
{
	const struct shared_cq *last = NULL;

	list_for_each(node, &links) {
		struct shared_cq *queue = container_of(node, struct rc, node)->queues.receive_cq;

		if (queue != last)
			shared_cq_drain(queue);
		last = queue;
	}
	if (last && stats_is_switched(STATS_TIMES_READS))
		worker_post(job, clock_now() + ARRIVALS_INTERVAL);
}

static void tick(struct job *job)
{
	if (stats_is_switched(STATS_TIMES_READS))
		worker_post(&arrivals_job, 0);
	list_for_each(node, &links) {
		struct rc *rc = container_of(node, struct rc, node);
		bool backlogged;

		lock_take(&rc->lock);
		if (rc->sending.proven != rc->sending.posted || rc_has_new_note(rc))
			rc_advance(rc);
		backlogged = rc_peer_is_backlogged(rc) || rc_lacks_credit(rc);
		lock_drop(&rc->lock);
		/* Bytes and credits that have come must not be missed because the application is
		 * away. */
		if (backlogged)
			shared_cq_drain(rc->queues.receive_cq);
		lock_take(&rc->lock);
		if (!load_relaxed(&rc->broken)) {
			check_for_stall(rc);
			check_idleness(rc);
			check_own_backlog(rc);
			check_peer_backlog(rc);
			check_head(rc);
		}
		if (rc_has_backlog(rc))
			rc_advance(rc);
		if (rc->evicting)
			worker_post(&rc->job, 0);
		lock_drop(&rc->lock);
		rc_review_size(rc);
	}
	worker_post(job, clock_now() + tick_length());
}

void rc_watch(struct rc *rc)
{
	lock_take(&links_lock);
	list_append(&links, &rc->node);
	lock_drop(&links_lock);
	worker_post(&tick_job, clock_now() + tick_length());
}

void rc_unwatch(struct rc *rc)
{
	lock_take(&links_lock);
	list_remove(&rc->node);
	lock_drop(&links_lock);
	if (!list_is_empty(&links))
		return;
	worker_cancel(&tick_job);
	worker_cancel(&arrivals_job);
}

uint64_t rc_wait_clock(void)
{
	static _Atomic uint64_t last_look, counted = 1;
	const uint64_t now = clock_now();
	uint64_t last = load_relaxed(&last_look);

	if (now > last && atomic_compare_exchange_strong(&last_look, &last, now))
		counted += min_u64(now - last, LONGEST_COUNTED_TURN);
	return counted;
}

static void probe_links(struct job *job)
{
	(void)job;
	lock_take(&links_lock);
	list_for_each(node, &links) {
		struct rc *rc = container_of(node, struct rc, node);

		lock_take(&rc->lock);
		rc_advance(rc);
		if (!rc->sending.silent_since) {
			if (!awaits_proof(rc))
				rc_announce(rc, NOTE_NONE);
			rc->sending.silent_since = rc_wait_clock();
			rc_advance(rc);
		}
		lock_drop(&rc->lock);
	}
	lock_drop(&links_lock);
}

void rc_probe_all(void)
{
	static _Atomic uint64_t not_before;
	const uint64_t now = clock_now();
	uint64_t due = load_relaxed(&not_before);

	if (now < due || !atomic_compare_exchange_strong(&not_before, &due, now + rdma_timeout()))
		return;
	/* Here if possible, since a fork keeps the worker from its jobs. */
	if (process_is_vfork_child())
		worker_post(&probe_job, 0);
	else
		probe_links(NULL);
}

bool rc_evict_one(bool lacks_memory)
{
	struct rc *oldest = NULL;

	list_for_each(node, &links) {
		struct rc *rc = container_of(node, struct rc, node);

		if (lacks_memory && rc_give_up_growth(rc))
			return true;
		if (!rc->evicting && (!oldest || rc->idle_ticks > oldest->idle_ticks))
			oldest = rc;
	}
	if (!oldest || oldest->idle_ticks * tick_length() < EVICTION_AGE)
		return false;
	lock_take(&oldest->lock);
	oldest->evicting = true;
	lock_drop(&oldest->lock);
	worker_post(&oldest->job, 0);
	return true;
}

bool rc_is_evicting(void)
{
	list_for_each(node, &links) {
		const struct rc *rc = container_of(node, struct rc, node);

		if (rc->evicting || rc->tx.is_shrinking)
			return true;
	}
	return false;
}

static void reset_in_child(void)
{
	lock_reset(&links_lock);
	list_init(&links);
	tick_job.node = probe_job.node = arrivals_job.node = (struct list){ 0 };
}
AT_FORK(reset_in_child);
