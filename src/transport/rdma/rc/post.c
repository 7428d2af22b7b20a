#include "transport/rdma/rc/post.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"

/* A longer one could outlast rdma.timeout on a slow link with no completion to show for it. */
#define LONGEST_TRANSFER ((uint32_t)256 * 1024)
/* The most work requests in one step: a write, its immediate on iWARP, and a nudge. */
#define STEP_REQUESTS 3
/* Longer than a reader that is only just behind needs to return credits. */
#define FIRST_RETRY_PAUSE (200 * MICROSECOND)
#define COMPLETION_BATCH 16
#define RECEIVE_BATCH 16

static bool has_room_for(const struct rc *rc, uint32_t steps)
{
	return !load_relaxed(&rc->broken) &&
	       rc->sending.posted - rc->sending.completed + steps * STEP_REQUESTS <
		       rc->queues.send_depth;
}

/* The last step's room is for rc_post_backlog(). */
static bool has_room(const struct rc *rc)
{
	return has_room_for(rc, 2);
}

static uint64_t peer_control(const struct rc *rc, size_t offset)
{
	return rc->queues.peer.address + 2 * (uint64_t)rc->queues.ring_size + offset;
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
	log_info("cannot post to queue pair %u: error %d", rc->queues.qp.handle->qp_num, error);
	rc_break_fabric(rc);
}

static NOINLINE void post(struct rc *rc, struct ibv_send_wr *request, enum ibv_wr_opcode opcode,
			  unsigned int flags)
{
	const uint32_t size = request->sg_list->length;
	const bool dropped_sigpipe = verbs_drop_sigpipe();

	if (rc_signal_is_due(rc) || size >= BYTES_PER_SIGNAL)
		flags |= IBV_SEND_SIGNALED;
	if (opcode != IBV_WR_RDMA_READ)
		flags |= rc_inline_flag(rc, size);
	request->opcode = opcode;
	rc_post(rc, request, flags, size, rc->tx.told);
	verbs_restore_sigpipe(dropped_sigpipe);
}

/* A request between the scratch area and that place in the peer's control area. */
#define CONTROL_REQUEST(rc, local, field)                                            \
	(&(struct ibv_send_wr){                                                      \
		.sg_list = &(struct ibv_sge){ (uintptr_t)(local), sizeof(*(local)),  \
					      (rc)->queues.mr->lkey },               \
		.num_sge = 1,                                                        \
		.wr.rdma = { peer_control(rc, offsetof(struct wire_control, field)), \
			     (rc)->queues.peer.key } })

static void post_read(struct rc *rc, struct ibv_send_wr *request)
{
	post(rc, request, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED);
	rc->sending.last_read = rc->sending.posted;
}

static void read_and_ignore(struct rc *rc)
{
	post_read(rc, CONTROL_REQUEST(rc, &rc->queues.scratch->ignored, probe_area));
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

/* `kind` is IMM_NO_BYTES or 0. On iWARP there need be no write. */
static void write_with_imm(struct rc *rc, struct ibv_send_wr *write, unsigned int flags,
			   uint32_t kind)
{
	const uint32_t word = rc_make_imm(rc, load_acquire(&rc->link.rx.control->head)) | kind;
	struct wire_imm *imm;

	rc->sending.imm_due = (word & IMM_HEAD_MASK) == IMM_HEAD_MASK ||
			      rc->rx.reposted != rc->rx.announced_receives;
	if (!rc->queues.iwarp) {
		write->imm_data = htonl(word);
		post(rc, write, IBV_WR_RDMA_WRITE_WITH_IMM, flags);
		return;
	}
	if (write)
		post(rc, write, IBV_WR_RDMA_WRITE, flags);
	imm = &rc->queues.sent_imms[rc->sending.posted & (rc->queues.send_depth - 1)];
	*imm = (struct wire_imm){ word, write ? write->sg_list->length : 0 };
	post(rc, CONTROL_REQUEST(rc, imm, ignored), IBV_WR_SEND, 0);
}

static void post_imm(struct rc *rc)
{
	const uint8_t *any = &rc->queues.scratch->backlogs_begun;

	write_with_imm(rc, rc->queues.iwarp ? NULL : CONTROL_REQUEST(rc, any, ignored), 0,
		       IMM_NO_BYTES);
}

/* How much of a ring, from one position to another, a single work request can move. */
static uint32_t piece_size(const struct ring *ring, uint64_t from, uint64_t to)
{
	const uint64_t offset = from & (ring->size - 1);

	return (uint32_t)min_u64(min_u64(ring->size - offset, LONGEST_TRANSFER), to - from);
}

/*
 * Without a credit the reader is behind, so bytes wait to be merged. Further plain writes would
 * keep the note for earlier ones waiting.
 */
static bool may_post_bytes(const struct rc *rc)
{
	return rc->tx.sent != rc->tx.committed &&
	       (rc_credits(rc) || rc->tx.stage != TX_OPEN ||
		(rc->sending.flush_due && rc->tx.told == rc->tx.sent));
}

/* One write for as many committed bytes as lie together, however many sends they came from. */
static void post_bytes(struct rc *rc)
{
	const struct ring *ring = &rc->link.tx;
	const uint32_t size = piece_size(ring, rc->tx.sent, rc->tx.committed);
	struct ibv_send_wr *request = rc_aim(rc, rc->tx.sent & (ring->size - 1), size);
	const bool has_credit = rc_credits(rc);

	rc->tx.sent += size;
	rc->sending.flush_due &= rc->tx.sent != rc->tx.committed;
	if (has_credit) {
		/* Unless earlier bytes still wait for their note. */
		if (rc->tx.told + size == rc->tx.sent)
			rc->tx.told = rc->tx.sent;
		write_with_imm(rc, request, 0, 0);
	} else {
		post(rc, request, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED);
		rc->own.quiet_tail += size;
		rc->sending.note_due = NOTE_WITH_IMM;
	}
	/* END tells of all the bytes, whether their immediates have been heard or not. */
	if (!has_credit || rc->tx.stage != TX_OPEN)
		rc->sending.before_note = rc->sending.posted;
}

static bool is_reached(const struct rc_sending *sending, uint32_t count, uint32_t number)
{
	return sending->posted - number >= sending->posted - count;
}

/*
 * The peer finds a note by looking at memory, and verbs do not promise that writes reach memory in
 * order. Nor does every device honour a fence before a write. So a note waits for proof.
 */
static bool may_post_note(struct rc *rc)
{
	const struct rc_sending *sending = &rc->sending;

	if (rc->tx.stage != TX_OPEN && rc->tx.sent != rc->tx.committed)
		return false;
	if (is_reached(sending, sending->proven, sending->before_note))
		return true;
	if (!is_reached(sending, rc->queues.iwarp ? sending->last_read : sending->last_signalled,
			sending->before_note))
		read_and_ignore(rc);
	return false;
}

static void post_note(struct rc *rc)
{
	struct wire_note *own = &rc->own, *copy = &rc->queues.scratch->note;
	struct ibv_send_wr *request = CONTROL_REQUEST(rc, copy, note);
	const uint64_t head = load_acquire(&rc->link.rx.control->head);
	const bool wants_imm = rc->sending.note_due == NOTE_WITH_IMM;

	own->sequence++;
	own->quiet_head += head - load_relaxed(&rc->rx.announced_head);
	store_relaxed(&rc->rx.announced_head, head);
	own->quiet_receives += rc->rx.reposted - rc->rx.announced_receives;
	rc->rx.announced_receives = rc->rx.reposted;
	own->kernel_read = load_relaxed(&rc->link.rx.control->kernel_read);
	own->checksum = wire_note_checksum(own);
	*copy = *own;
	rc->tx.told = rc->tx.sent;
	rc->sending.note_due = NOTE_NONE;
	rc->sending.before_note = rc->sending.posted + 1;
	if (wants_imm && rc_credits(rc)) {
		write_with_imm(rc, request, IBV_SEND_SIGNALED, IMM_NO_BYTES);
		return;
	}
	post(rc, request, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED);
	/* The peer may have granted credits and gone to sleep just before this lands. */
	if (wants_imm) {
		rc->sending.imm_due = true;
		rc_retry_soon(rc);
	}
}

static void post_pull(struct rc *rc)
{
	const struct ring *ring = &rc->link.rx;
	const uint32_t offset = (uint32_t)rc->rx.pull_from & (ring->size - 1);
	struct ibv_sge piece = { (uintptr_t)ring->data + offset,
				 piece_size(ring, rc->rx.pull_from, rc->rx.pull_to),
				 rc->queues.mr->lkey };
	struct ibv_send_wr request = { .sg_list = &piece,
				       .num_sge = 1,
				       .wr.rdma = { rc->queues.peer.address + ring->size + offset,
						    rc->queues.peer.key } };

	if (rc->own.reader_ring.size) {
		piece.lkey = rc->rx.large.mr->lkey;
		request.wr.rdma.remote_addr = rc->peer.writer_ring.address + offset;
		request.wr.rdma.rkey = rc->peer.writer_ring.key;
	}
	post_read(rc, &request);
	rc->rx.pull_from += piece.length;
	rc->sending.pull_due = rc->rx.pull_from != rc->rx.pull_to;
}

static void post_probe(struct rc *rc)
{
	struct rc_sending *sending = &rc->sending;

	sending->probe_time = clock_now();
	post_read(rc, CONTROL_REQUEST(rc, &rc->queues.scratch->probed, probe_area));
	sending->last_probe = sending->posted;
	sending->probes_posted++;
}

/* The order matters: a note describes the bytes before it, and a probe vouches for both. */
static NOINLINE void post_control(struct rc *rc)
{
	struct rc_sending *sending = &rc->sending;

	if (sending->note_due && has_room(rc) && may_post_note(rc))
		post_note(rc);
	while (may_post_bytes(rc) && has_room(rc))
		post_bytes(rc);
	while (sending->imm_due && rc_credits(rc) && has_room(rc))
		post_imm(rc);
	while (sending->pull_due && has_room(rc))
		post_pull(rc);
	if (sending->probes_wanted > sending->probes_posted && !sending->note_due &&
	    sending->probes_posted == sending->probes_done && has_room(rc))
		post_probe(rc);
}

void rc_post_due(struct rc *rc)
{
	const uint64_t credits = rc_credits(rc);

	while (may_post_bytes(rc) && has_room(rc))
		post_bytes(rc);
	if (unlikely(rc_has_backlog(rc)) && rc->connected)
		post_control(rc);
	if (unlikely(credits && rc_lacks_credit(rc)))
		rc_retry_soon(rc);
}

void rc_post_backlog(struct rc *rc)
{
	uint8_t *begun = &rc->queues.scratch->backlogs_begun;

	if (rc->tx.backlogs_begun != rc->own.backlogs_ended || !has_room_for(rc, 1))
		return;
	*begun = ++rc->tx.backlogs_begun;
	post(rc, CONTROL_REQUEST(rc, begun, backlogs_begun), IBV_WR_RDMA_WRITE, 0);
}

void rc_retry_soon(struct rc *rc)
{
	struct rc_sending *sending = &rc->sending;

	/* The worker may be done with a broken link. */
	if (load_relaxed(&rc->broken) ||
	    (sending->retry_time && sending->retry_pause <= RETRY_PAUSE_WITH_BYTES))
		return;
	sending->retry_pause = FIRST_RETRY_PAUSE;
	sending->retry_time = clock_now() + FIRST_RETRY_PAUSE;
	worker_post(&rc->job, sending->retry_time);
}

uint64_t rc_announce(struct rc *rc, enum note_urgency urgency)
{
	rc_note_is_due(rc, urgency);
	rc->sending.probes_wanted = rc->sending.probes_posted + 1;
	return rc->sending.probes_wanted;
}

void rc_post_hello(struct rc *rc, const struct wire_hello *hello)
{
	struct wire_hello *copy = &rc->queues.scratch->hello;

	*copy = *hello;
	post(rc, CONTROL_REQUEST(rc, copy, hello), IBV_WR_RDMA_WRITE, 0);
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
	const uint32_t number = (uint32_t)entry->wr_id, told = (uint32_t)(entry->wr_id >> 32);

	if (unlikely(entry->status != IBV_WC_SUCCESS)) {
		rc_completion_failed(rc, entry);
		return;
	}
	/* Soft-iWARP completes a read after the writes and sends that were posted behind it. */
	if (!is_reached(sending, sending->completed, number))
		sending->completed = number;
	if (rc->queues.iwarp && entry->opcode != IBV_WC_RDMA_READ)
		return;
	sending->proven = number;
	sending->silent_since = 0;
	rc->tx.delivered = rc->tx.told - ((uint32_t)rc->tx.told - told);
	if (sending->probes_posted > sending->probes_done && number == sending->last_probe)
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
		if (ibv_post_recv(queues->qp.handle, requests, &bad))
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
