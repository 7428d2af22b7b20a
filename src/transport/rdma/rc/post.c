#include "transport/rdma/rc/post.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"

/* A longer one could outlast rdma.timeout on a slow link with no completion to show for it. */
#define LONGEST_TRANSFER ((uint32_t)256 * 1024)
/* The most work requests in one step: a read, the note that waits for it, its immediate, and a
 * nudge. */
#define STEP_REQUESTS 4
#define COMPLETION_BATCH 16
#define RECEIVE_BATCH 16

static bool has_room_for(const struct rc *rc, uint32_t steps)
{
	return !load_relaxed(&rc->broken) &&
	       rc->sending.posted - rc->sending.completed + steps * STEP_REQUESTS <=
		       rc->queues.send_depth;
}

/* The last step's room is for rc_post_backlog(). */
static bool has_room(const struct rc *rc)
{
	return has_room_for(rc, 2);
}

static union rc_slot *next_slot(const struct rc *rc)
{
	return &rc->queues.slots[rc->sending.posted & (rc->queues.send_depth - 1)];
}

static uint64_t peer_control(const struct rc *rc, size_t offset)
{
	return rc->queues.peer.address + 2 * (uint64_t)rc->link.rx.size + offset;
}

void rc_post_failed(struct rc *rc, int error)
{
	/*
	 * Soft-RoCE has queued the request, but takes its doorbell only from threads with
	 * the very credentials that opened it. After a setuid each thread has a copy of its own.
	 */
	if (error == EACCES && !rc->sending.refused) {
		rc->sending.nudge_due = true;
		worker_post(&rc->job, 0);
		return;
	}
	log_info("cannot post to queue pair %u: error %d", rc->queues.qp->qp_num, error);
	rc_break_fabric(rc);
}

static NOINLINE void post(struct rc *rc, enum ibv_wr_opcode opcode, unsigned int flags,
			  const void *local, uint32_t size, uint64_t remote)
{
	const bool dropped_sigpipe = this_thread.drops_sigpipe;

	/* The rest of the request stays as it is from one to the next. */
	rc->sending.piece.lkey = rc->queues.mr->lkey;
	rc->sending.request.sg_list = &rc->sending.piece;
	rc->sending.request.num_sge = 1;
	rc->sending.request.wr.rdma.rkey = rc->queues.peer.key;
	this_thread.drops_sigpipe = true;
	rc_post(rc, opcode, flags, local, size, remote);
	this_thread.drops_sigpipe = dropped_sigpipe;
}

static void read_remote(struct rc *rc, void *local, uint32_t size, uint64_t remote)
{
	post(rc, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, local, size, remote);
}

static void read_and_ignore(struct rc *rc)
{
	union rc_slot *slot = next_slot(rc);

	read_remote(rc, &slot->ignored, sizeof(slot->ignored),
		    peer_control(rc, offsetof(struct wire_control, probe_area)));
}

void rc_nudge(struct rc *rc)
{
	if (!rc->sending.nudge_due || load_relaxed(&rc->broken))
		return;
	rc->sending.nudge_due = false;
	read_and_ignore(rc);
	if (rc->sending.nudge_due)
		rc_break_fabric(rc);
}

static void write_with_imm(struct rc *rc, unsigned int flags, const void *local, uint32_t size,
			   uint64_t remote, uint32_t kind)
{
	const uint32_t word = rc_make_imm(rc, load_acquire(&rc->link.rx.control->head)) | kind;
	struct wire_imm *imm;

	if (!rc->queues.iwarp) {
		rc->sending.request.imm_data = htonl(word);
		post(rc, IBV_WR_RDMA_WRITE_WITH_IMM, flags, local, size, remote);
		return;
	}
	post(rc, IBV_WR_RDMA_WRITE, flags, local, size, remote);
	imm = &next_slot(rc)->imm;
	*imm = (struct wire_imm){ word, size };
	post(rc, IBV_WR_SEND, 0, imm, sizeof(*imm), 0);
}

/* How much of a ring, from one position to another, a single work request can move. */
static uint32_t piece_size(const struct ring *ring, uint64_t from, uint64_t to)
{
	const uint64_t offset = from & (ring->size - 1);

	return (uint32_t)min_u64(min_u64(ring->size - offset, LONGEST_TRANSFER), to - from);
}

/* One write for as many committed bytes as lie together, however many sends they came from. */
static void post_bytes(struct rc *rc)
{
	const struct ring *ring = &rc->link.tx;
	const uint32_t offset = (uint32_t)rc->tx.sent & (ring->size - 1);
	const uint32_t size = piece_size(ring, rc->tx.sent, rc->tx.committed);
	const uint64_t remote = rc->queues.peer.address + offset;

	rc->tx.sent += size;
	if (rc_credits(rc)) {
		/* Unless earlier bytes still wait for their note. */
		if (rc->tx.told + size == rc->tx.sent)
			rc->tx.told = rc->tx.sent;
		write_with_imm(rc, 0, ring->data + offset, size, remote, 0);
	} else {
		post(rc, IBV_WR_RDMA_WRITE, 0, ring->data + offset, size, remote);
		rc->own.quiet_tail += size;
		rc->sending.note_due = NOTE_WITH_IMM;
		rc->sending.before_note = rc->sending.posted;
	}
}

/*
 * The peer finds a note by looking at memory, and verbs do not promise that writes reach memory in
 * order. But a read is answered only when those before it have. Returns the flags for the note.
 */
static unsigned int keep_note_behind(struct rc *rc)
{
	struct rc_sending *sending = &rc->sending;

	/* Soft-iWARP answers no read while it waits at a fence, so two ends at one would deadlock.
	 */
	if (rc->queues.peer.in_order)
		return 0;
	/* END tells of all the bytes, whether their immediates have been heard or not. */
	if (rc->own.writer_phase == WIRE_CLOSING)
		sending->before_note = sending->posted;
	if (sending->posted - sending->before_note >= sending->posted - sending->proven)
		return 0;
	read_and_ignore(rc);
	return IBV_SEND_FENCE;
}

static void post_note(struct rc *rc)
{
	/* Its completion usually spares the next note a read. */
	const unsigned int flags = keep_note_behind(rc) | IBV_SEND_SIGNALED;
	struct wire_note *own = &rc->own, *copy = &next_slot(rc)->note;
	const uint64_t head = load_acquire(&rc->link.rx.control->head);
	const uint64_t remote = peer_control(rc, offsetof(struct wire_control, note));
	const bool wants_imm = rc->sending.note_due == NOTE_WITH_IMM;

	/* A peer that has just granted credits either sees this, or has them seen below. */
	rc_expose(&rc->queues.scratch->control.probe_area.sequence, wire_scramble(++own->sequence));
	rc_read_note(rc);
	own->quiet_head += head - load_relaxed(&rc->rx.announced_head);
	store_relaxed(&rc->rx.announced_head, head);
	rc_put_credits_in_note(rc);
	own->kernel_read = load_relaxed(&rc->link.rx.control->kernel_read);
	own->checksum = wire_note_checksum(own);
	*copy = *own;
	rc->tx.told = rc->tx.sent;
	rc->sending.note_due = NOTE_NONE;
	rc->sending.before_note = rc->sending.posted + 1;
	if (wants_imm && rc_credits(rc))
		write_with_imm(rc, flags, copy, sizeof(*copy), remote, IMM_NOTE);
	else
		post(rc, IBV_WR_RDMA_WRITE, flags, copy, sizeof(*copy), remote);
}

static void post_pull(struct rc *rc)
{
	const struct ring *ring = &rc->link.rx;
	const uint32_t offset = (uint32_t)rc->rx.pull_from & (ring->size - 1);
	const uint32_t size = piece_size(ring, rc->rx.pull_from, rc->rx.pull_to);

	read_remote(rc, ring->data + offset, size, rc->queues.peer.address + ring->size + offset);
	rc->rx.pull_from += size;
	rc->sending.pull_due = rc->rx.pull_from != rc->rx.pull_to;
}

static void post_probe(struct rc *rc)
{
	struct rc_sending *sending = &rc->sending;

	sending->probe_time = clock_now();
	read_remote(rc, &rc->queues.scratch->probed, sizeof(struct wire_probe_area),
		    peer_control(rc, offsetof(struct wire_control, probe_area)));
	sending->last_probe = sending->posted;
	sending->probes_posted++;
}

/* The order matters: a note describes the bytes before it, and a probe vouches for both. */
static NOINLINE void post_control(struct rc *rc)
{
	struct rc_sending *sending = &rc->sending;

	if (sending->note_due && has_room(rc))
		post_note(rc);
	while (sending->pull_due && has_room(rc))
		post_pull(rc);
	if (sending->probes_wanted > sending->probes_posted &&
	    sending->probes_posted == sending->probes_done && has_room(rc))
		post_probe(rc);
}

void rc_post_due(struct rc *rc)
{
	while (rc->tx.sent != rc->tx.committed && has_room(rc))
		post_bytes(rc);
	if (unlikely(rc_has_backlog(rc)) && rc->connected)
		post_control(rc);
}

void rc_post_backlog(struct rc *rc)
{
	if (rc->own.backlogged || !has_room_for(rc, 1))
		return;
	rc->own.backlogged = true;
	post_note(rc);
}

uint64_t rc_announce(struct rc *rc, enum note_urgency urgency)
{
	rc_note_is_due(rc, urgency);
	rc->sending.probes_wanted = rc->sending.probes_posted + 1;
	return rc->sending.probes_wanted;
}

void rc_post_hello(struct rc *rc, const struct wire_hello *hello)
{
	struct wire_hello *copy = &next_slot(rc)->hello;

	*copy = *hello;
	post(rc, IBV_WR_RDMA_WRITE, 0, copy, sizeof(*copy),
	     peer_control(rc, offsetof(struct wire_control, hello)));
}

static void probe_completed(struct rc *rc)
{
	struct rc_sending *sending = &rc->sending;
	const uint64_t sample = clock_now() - sending->probe_time;

	sending->seen = rc->queues.scratch->probed;
	if (sending->seen.gone) {
		rc_break(rc, REASON_PEER_LEFT);
		return;
	}
	sending->probes_done++;
	/* A completion that was taken late only makes a sample too long, so keep the least. */
	if (!sending->round_trip || sample < sending->round_trip)
		sending->round_trip = sample;
}

static void completed(struct rc *rc, const struct ibv_wc *entry)
{
	struct rc_sending *sending = &rc->sending;
	const uint32_t told = (uint32_t)(entry->wr_id >> 32);

	if (unlikely(entry->status != IBV_WC_SUCCESS)) {
		rc_completion_failed(rc, entry);
		return;
	}
	sending->completed = (uint32_t)entry->wr_id;
	if (rc->queues.iwarp && entry->opcode != IBV_WC_RDMA_READ)
		return;
	sending->proven = sending->completed;
	sending->silent_since = 0;
	rc->tx.delivered = rc->tx.told - ((uint32_t)rc->tx.told - told);
	if (sending->probes_posted > sending->probes_done &&
	    sending->completed == sending->last_probe)
		probe_completed(rc);
}

void rc_completion_failed(struct rc *rc, const struct ibv_wc *entry)
{
	/* A flush follows some other cause, such as the peer's closing an iWARP connection. */
	if (entry->status == IBV_WC_WR_FLUSH_ERR) {
		rc_break(rc, REASON_PEER_LEFT);
		return;
	}
	log_info("queue pair %u: %s", entry->qp_num, verbs.wc_status_str(entry->status));
	rc_break_fabric(rc);
}

void rc_take_completions(struct rc *rc)
{
	struct ibv_wc entries[COMPLETION_BATCH];
	int count = COMPLETION_BATCH;

	while (count == COMPLETION_BATCH && !load_relaxed(&rc->broken)) {
		count = ibv_poll_cq(rc->queues.send_cq, COMPLETION_BATCH, entries);
		if (count < 0)
			rc_break(rc, REASON_LINK_FAILED);
		for (int i = 0; i < count && !load_relaxed(&rc->broken); i++)
			completed(rc, &entries[i]);
	}
}

void rc_post_receives(struct rc *rc, uint64_t first, uint32_t count)
{
	const struct rc_queues *queues = &rc->queues;
	struct ibv_recv_wr requests[RECEIVE_BATCH], *bad;
	struct ibv_sge pieces[RECEIVE_BATCH];

	while (count && !load_relaxed(&rc->broken)) {
		const uint32_t batch = (uint32_t)min_u64(count, RECEIVE_BATCH);

		for (uint32_t i = 0; i < batch; i++) {
			const struct wire_imm *imm =
				&queues->imms[first++ & (queues->receive_depth - 1)];

			pieces[i] =
				(struct ibv_sge){ (uintptr_t)imm, sizeof(*imm), queues->mr->lkey };
			requests[i] = (struct ibv_recv_wr){ (uintptr_t)&rc->cq_client,
							    &requests[i + 1], &pieces[i], 1 };
		}
		requests[batch - 1].next = NULL;
		if (ibv_post_recv(queues->qp, requests, &bad))
			rc_break(rc, REASON_LINK_FAILED);
		count -= batch;
	}
}

void rc_arm(struct rc *rc)
{
	const struct verbs_guard guard = verbs_enter();

	rc->armed = true;
	if (ibv_req_notify_cq(rc->queues.send_cq, 0))
		rc_break(rc, REASON_LINK_FAILED);
	verbs_leave(guard);
}
