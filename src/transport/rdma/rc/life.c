#include "base/clock.h"
#include "base/sys.h"
#include "session/backoff.h"
#include "transport/rdma/rc/rc.h"

#define LONGEST_RESEND_PAUSE (100 * MILLISECOND)
/* From then on the tick looks for credits. */
#define LONGEST_RETRY_PAUSE (64 * MILLISECOND)
/* A writer that goes on sending finds credits by itself, but its bytes should not depend on it. */
#define RETRIES_PER_FLUSH 16

void rc_break(struct rc *rc, enum reason reason)
{
	struct ibv_qp_attr attributes = { .qp_state = IBV_QPS_ERR };
	struct verbs_guard guard;

	if (load_relaxed(&rc->broken))
		return;
	store_relaxed(&rc->broken, (uint8_t)reason);
	rc_end_shortcuts(rc);
	/* The peer's probes see this even where the QP cannot be stopped, as in a vfork child. */
	rc_expose(&rc->queues.scratch->control.probe_area.gone, 1);
	/* Acknowledge no more: the peer would take those bytes as delivered. */
	guard = verbs_enter();
	if (rc->queues.qp.handle->state != IBV_QPS_RESET)
		verbs.modify_qp(rc->queues.qp.handle, &attributes, IBV_QP_STATE);
	verbs_leave(guard);
	worker_post(&rc->job, 0);
}

void rc_break_fabric(struct rc *rc)
{
	if (!load_relaxed(&rc->broken) && !rc->handshake)
		backoff_record(&rc->remote, clock_now());
	rc_break(rc, REASON_LINK_FAILED);
}

void rc_end(struct rc *rc, enum reason reason)
{
	struct link *link = &rc->link;

	lock_take(&rc->lock);
	rc_break(rc, reason);
	lock_drop(&rc->lock);
	shared_cq_drain(rc->queues.receive_cq);
	lock_take(&rc->lock);
	if (!load_relaxed(&rc->end_time)) {
		rc_abandon_rounds(rc);
		reason = load_relaxed(&rc->broken);
		if (reason == REASON_PEER_LEFT && (link->rx_unsettled || link->tx_unsettled))
			reason = REASON_LINK_FAILED;
		store_release(&rc->end_time, clock_now());
		atomic_store(&link->ended, (uint8_t)reason);
		rc_signal(rc);
	}
	lock_drop(&rc->lock);
}

/*
 * The application may never call again, as when it only waits for the reply. If the worker must
 * end, the stream is being retired or the exit handler follows, and either settles the link.
 */
static void resend(struct job *job)
{
	struct rc *rc = container_of(job, struct rc, job);
	const uint64_t now = clock_now(), pause = (now - rc->end_time) / 8 + MILLISECOND;
	struct wait_queue *waiters;
	bool closed;

	lock_take(&rc->lock);
	waiters = rc->link.tx_unsettled && !rc->header_is_moot && rc->needs_attention &&
				  !worker_must_end()
			  ? rc->link.waiters
			  : NULL;
	worker_cancel(job);
	rc->released = !waiters;
	closed = rc->closed;
	lock_drop(&rc->lock);
	if (waiters) {
		worker_post(job, now + min_u64(pause, LONGEST_RESEND_PAUSE));
		rc->needs_attention(waiters);
		return;
	}
	if (closed)
		rc_free(rc);
	worker_release();
}

/* Ends the link if need be, and gives back all that is scarce. */
static void retire(struct rc *rc, enum reason reason)
{
	rc_end(rc, reason);
	rc_unwatch(rc);
	list_remove(&rc->user.node);
	rc_release(rc);
	lock_take(&rc->lock);
	if (!rc->collected)
		sys_call(SYS_madvise, rc->link.mapping, rc->link.mapping_size, MADV_REMOVE);
	lock_drop(&rc->lock);
	rc->job.run = resend;
	resend(&rc->job);
}

/* Needs the lock, which it drops for a moment. The application may be away for good. */
static void retry(struct rc *rc)
{
	struct rc_sending *sending = &rc->sending;
	const uint64_t now = clock_now();
	uint64_t pause = 2 * sending->retry_pause;

	if (now >= sending->retry_time) {
		lock_drop(&rc->lock);
		shared_cq_drain(rc->queues.receive_cq);
		lock_take(&rc->lock);
		if (rc->tx.sent != rc->tx.committed) {
			sending->flush_due |= sending->committed_at_retry == rc->tx.committed ||
					      ++sending->retries % RETRIES_PER_FLUSH == 0;
			pause = min_u64(pause, RETRY_PAUSE_WITH_BYTES);
		}
		sending->committed_at_retry = rc->tx.committed;
		sending->retry_pause = pause;
		sending->retry_time =
			rc_lacks_credit(rc) && pause <= LONGEST_RETRY_PAUSE ? now + pause : 0;
	}
	if (sending->retry_time)
		worker_post(&rc->job, sending->retry_time);
}

static void attend(struct job *job)
{
	struct rc *rc = container_of(job, struct rc, job);
	enum reason reason;

	if (!rc->handshake)
		rc_resize(rc);
	lock_take(&rc->lock);
	rc->armed = false;
	if (rc->sending.retry_time)
		retry(rc);
	rc_nudge(rc);
	if (rc->closed)
		rc_break(rc, REASON_PEER_LEFT);
	if (rc->evicting) {
		rc_begin_seal_rx(rc);
		rc_begin_seal_tx(rc);
	}
	rc_advance(rc);
	if (rc->evicting && rc_rx_is_sealed(rc) && rc->tx.stage <= TX_WELCOME)
		rc_break(rc, REASON_IDLE);
	/* The seal is over, and the next step has no event of its own. */
	if (rc->resizing && rc->rx.stage <= RX_WELCOME && !rc_has_backlog(rc) &&
	    (rc->tx.stage <= TX_WELCOME || rc->tx.stage == TX_OPEN)) {
		rc->resizing = false;
		worker_post(job, 0);
	}
	reason = load_relaxed(&rc->broken);
	lock_drop(&rc->lock);
	if (rc->handshake)
		worker_post(rc->handshake, 0);
	else if (reason)
		retire(rc, reason);
}

static void lost(struct device_user *user)
{
	struct rc *rc = container_of(user, struct rc, user);

	if (!rc->handshake) {
		retire(rc, REASON_DEVICE_LOST);
		return;
	}
	lock_take(&rc->lock);
	if (rc->link.mapping)
		rc_break(rc, REASON_DEVICE_LOST);
	lock_drop(&rc->lock);
}

static void connection_event(struct fabric_client *client, const struct fabric_event *event)
{
	struct rc *rc = container_of(client, struct rc, fabric_client);

	switch (event->type) {
	case RDMA_CM_EVENT_DISCONNECTED:
	case RDMA_CM_EVENT_REJECTED:
		retire(rc, REASON_PEER_LEFT);
		break;
	case RDMA_CM_EVENT_ADDR_CHANGE:
		retire(rc, REASON_DEVICE_LOST);
		break;
	case RDMA_CM_EVENT_CONNECT_ERROR:
	case RDMA_CM_EVENT_UNREACHABLE:
		retire(rc, REASON_LINK_FAILED);
		break;
	default:
		break;
	}
}

/* A QP cannot change its completion queue, but the stream offers again at once. */
void rc_follow_home(struct rc *rc)
{
	const uint32_t home = rc->link.home;
	const uint64_t tail = ring_position(load_relaxed(&rc->link.rx.control->tail));

	if (tail == rc->tail_at_look)
		return;
	rc->tail_at_look = tail;
	if (!shared_cq_is_crowded(rc->queues.receive_cq, &rc->crowding, home) || home == rc->home)
		return;
	lock_take(&rc->lock);
	rc->evicting = true;
	if (!load_relaxed(&rc->broken))
		worker_post(&rc->job, 0);
	lock_drop(&rc->lock);
}

void rc_init(struct rc *rc)
{
	rc->link.ops = &rc_ops;
	rc->link.path = PATH_RDMA;
	rc->cq_client.received = rc_received;
	rc->job.run = attend;
	rc->user.lost = lost;
	rc->fabric_client.event = connection_event;
}

static void take_id(struct rc *rc, struct rdma_cm_id *id)
{
	rc->queues.id = id;
	id->context = &rc->fabric_client;
	device_use(rc->queues.device, &rc->user, id->port_num);
}

void rc_start(struct rc *rc, struct rdma_cm_id *id, void (*needs_attention)(struct wait_queue *))
{
	rc->needs_attention = needs_attention;
	lock_take(&rc->lock);
	rc->handshake = NULL;
	lock_drop(&rc->lock);
	take_id(rc, id);
	rc_watch(rc);
	worker_post(&rc->job, 0);
}

void rc_discard(struct rc *rc)
{
	lock_take(&rc->lock);
	/* Without memory, nothing was ever posted. */
	if (rc->link.mapping)
		rc_break(rc, REASON_PEER_LEFT);
	lock_drop(&rc->lock);
	rc_release(rc);
	rc_free(rc);
}

static void discard_user(struct device_user *user)
{
	list_remove(&user->node);
	rc_discard(container_of(user, struct rc, user));
	worker_release();
}

static void discard_client(struct fabric_client *client, const struct fabric_event *event)
{
	(void)event;
	discard_user(&container_of(client, struct rc, fabric_client)->user);
}

void rc_discard_at_next_event(struct rc *rc, struct rdma_cm_id *id)
{
	rc->handshake = NULL;
	rc->fabric_client.event = discard_client;
	rc->user.lost = discard_user;
	take_id(rc, id);
}
