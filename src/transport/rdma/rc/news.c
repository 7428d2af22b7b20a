/* Takes in what the peer has done, by note or by immediate, and moves the link on. */
#include <arpa/inet.h>

#include "base/clock.h"
#include "transport/rdma/rc/cursors.h"
#include "transport/rdma/rc/post.h"

/* A note is one packet. It stays half written this long only if the peer means it to. */
#define TORN_NOTE_LIMIT (100 * MILLISECOND)

static NOINLINE void copy_note(struct rc *rc)
{
	const volatile struct wire_note *mailbox = &rc->queues.scratch->control.note;
	struct wire_note note = *mailbox;

	for (uint64_t since = 0; note.checksum != wire_note_checksum(&note); note = *mailbox) {
		if (!since)
			since = clock_now();
		if (load_relaxed(&rc->broken) == REASON_PROTOCOL ||
		    clock_now() - since > TORN_NOTE_LIMIT) {
			rc_break(rc, REASON_PROTOCOL);
			return;
		}
		cpu_relax();
	}
	/* The ring bytes that it tells of were written before it. */
	atomic_thread_fence(memory_order_acquire);
	rc_include_device_in_order();
	rc->peer = note;
	rc->peer_changed = true;
	rc_end_shortcuts(rc);
	/* Until the note has been followed, a look without the lock must not take it for old. */
	store_relaxed(&rc->waiting, true);
	store_release(&rc->peer_checksum, note.checksum);
}

void rc_read_note(struct rc *rc)
{
	if (unlikely(rc_has_new_note(rc)))
		copy_note(rc);
}

/* These wait for a send completion, and no thread of the application may be there to take it. */
static bool needs_worker(const struct rc *rc)
{
	const struct rc_sending *sending = &rc->sending;
	const bool probing = sending->probes_wanted > sending->probes_done;
	const bool has_bytes = rc->tx.sent != rc->tx.committed;

	return sending->note_due || (has_bytes && sending->flush_due) ||
	       ((has_bytes || sending->imm_due) && rc_credits(rc)) ||
	       (probing && (rc->rx.backlog_ticket || rc->evicting || rc->resizing ||
			    rc->handshake || rc->delegated));
}

static void ready_for_imms(struct rc *rc)
{
	const bool is_usual =
		rc->rx.opened && !load_relaxed(&rc->waiting) && !load_relaxed(&rc->broken);

	rc->rx.usual_until = is_usual ? rc->rx.reposted + rc->queues.receive_depth / 4 : 0;
}

void rc_advance(struct rc *rc)
{
	while (rc->connected && !load_relaxed(&rc->broken)) {
		/* Completions first: a note that a probe has passed is then sure to be seen. */
		if (rc->sending.proven != rc->sending.posted)
			rc_take_completions(rc);
		rc_read_note(rc);
		rc->peer_changed = false;
		rc_follow_writer(rc);
		rc_follow_reader(rc);
		rc_post_due(rc);
		if (rc->armed || !needs_worker(rc) || load_relaxed(&rc->broken))
			break;
		/* Then go round again, for a completion that came before this. */
		rc_arm(rc);
	}
	store_release(&rc->waiting, rc_has_backlog(rc));
	rc_ready_post(rc);
	ready_for_imms(rc);
}

static ALWAYS_INLINE void hear_imm(struct rc *rc, uint32_t word, uint32_t size)
{
	rc->rx.imms_heard++;
	rc->rx.rung_bytes += word & IMM_NO_BYTES ? 0 : size;
	rc->tx.rung_head += word & IMM_HEAD_MASK;
	rc->sending.granted += word >> IMM_RECEIVES_SHIFT & IMM_RECEIVES_MASK;
}

static void take_entry(struct rc *rc, const struct ibv_wc *entry)
{
	if (entry->status != IBV_WC_SUCCESS) {
		rc_completion_failed(rc, entry);
	} else if (entry->opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
		hear_imm(rc, ntohl(entry->imm_data), entry->byte_len);
	} else {
		const volatile struct wire_imm *imm =
			&rc->queues.imms[rc->rx.imms_heard & (rc->queues.receive_depth - 1)];

		hear_imm(rc, imm->word, imm->size);
	}
}

void rc_repost(struct rc *rc)
{
	struct rc_receiving *rx = &rc->rx;

	rc_post_receives(rc, rx->reposted, (uint32_t)(rx->imms_heard - rx->reposted));
	rx->reposted = rx->imms_heard;
	ready_for_imms(rc);
}

/*
 * Otherwise a send reposts, once its own message has left, and the credits ride on the next. A
 * writer that has none left is sure to get some.
 */
static void grant_credits(struct rc *rc)
{
	struct rc_receiving *rx = &rc->rx;

	if (rx->imms_heard - rx->announced_receives >= rc->queues.receive_depth / 2) {
		rc_repost(rc);
		rc_return_is_due(rc, NOTE_QUIET);
	}
}

static ALWAYS_INLINE bool has_more_than_imms(const struct rc *rc)
{
	return rc_has_new_note(rc) || !rc->rx.opened || load_relaxed(&rc->broken);
}

/* This and the next two drop the lock, which leaves the usual case with no call to return from. */
static NOINLINE void take_entries(struct rc *rc, const struct ibv_wc *entries, int count)
{
	for (int i = 0; i < count; i++)
		take_entry(rc, &entries[i]);
	grant_credits(rc);
	if (has_more_than_imms(rc) || rc_has_backlog(rc)) {
		rc_advance(rc);
	} else {
		rc_take_bytes_to(rc, rc->rx.rung_bytes + rc->peer.quiet_tail);
		rc_take_head(rc);
	}
	lock_drop(&rc->lock);
}

static NOINLINE void wait_to_take_entries(struct rc *rc, const struct ibv_wc *entries, int count)
{
	lock_wait(&rc->lock);
	take_entries(rc, entries, count);
}

static NOINLINE void wake_reader(struct rc *rc)
{
	rc_signal(rc);
	lock_drop(&rc->lock);
}

/* A message's immediate. */
static ALWAYS_INLINE bool is_usual_imm(const struct ibv_wc *entry, uint32_t word)
{
	return entry->status == IBV_WC_SUCCESS && entry->opcode == IBV_WC_RECV_RDMA_WITH_IMM &&
	       !(word & IMM_NO_BYTES);
}

/* With half of tx known to be free, the room that an immediate returns can wait for the next send.
 */
static ALWAYS_INLINE bool only_tail_must_move(const struct rc *rc, uint64_t tail)
{
	const struct ring_control *control = rc->link.rx.control;

	return rc->rx.imms_heard < rc->rx.usual_until && !rc_has_new_note(rc) &&
	       rc->tx.intent - rc->tx.head <= rc->link.tx.size / 2 && tail > rc->rx.tail &&
	       rc_fits_in_rx(rc, tail) && !ring_wants_times(control, rc->rx.tail);
}

void rc_received(struct cq_client *client, const struct ibv_wc *entries, int count)
{
	struct rc *rc = container_of(client, struct rc, cq_client);
	uint32_t word;
	uint64_t tail;

	if (unlikely(!lock_try_shared(&rc->lock))) {
		wait_to_take_entries(rc, entries, count);
		return;
	}
	word = ntohl(entries->imm_data);
	tail = rc->rx.rung_bytes + entries->byte_len + rc->peer.quiet_tail;
	if (unlikely(count != 1 || !is_usual_imm(entries, word) ||
		     !only_tail_must_move(rc, tail))) {
		take_entries(rc, entries, count);
		return;
	}
	hear_imm(rc, word, entries->byte_len);
	if (unlikely(rc_move_tail(rc, tail)))
		wake_reader(rc);
	else
		lock_drop_shared(&rc->lock);
}

void rc_abandon_rounds(struct rc *rc)
{
	/* Our probe area says `gone`, so whatever the peer takes as landed is in this last note. */
	rc_read_note(rc);
	rc_follow_writer(rc);
	rc_follow_reader(rc);
	rc_abandon_rx(rc);
	rc_abandon_tx(rc);
}
