/* The reading end of a round: welcome, follow the writer, seal. */
#include "transport/rdma/rc/cursors.h"

/* The writer changes its intent at most once after a seal, so a second read is not torn. */
#define MAX_BAD_INTENTS 4

static void close_rx(struct rc *rc)
{
	rc->rx.stage = RX_CLOSED;
	rc->rx.opened = false;
	rc->rx.closed_empty = load_acquire(&rc->link.rx.control->head) == rc->rx.tail;
	rc->own.reader_phase = WIRE_CLOSED;
	rc->own.reader_end = rc->rx.tail;
	if (ring_close(&rc->link.rx) & RING_ARMED)
		rc_signal(rc);
}

static void confirm_rx(struct rc *rc)
{
	rc->rx.stage = RX_CONFIRMING;
	rc->own.reader_phase = WIRE_CLOSED;
	rc->own.reader_end = rc->rx.tail;
	rc->rx.ticket = rc_announce(rc, NOTE_WITH_IMM);
}

/* SEAL is in place, so the writer will commit nothing beyond the intent that the probe read. */
static void seal_landed(struct rc *rc)
{
	struct rc_receiving *rx = &rc->rx;
	const uint64_t intent = wire_unscramble(rc->sending.seen.intent);

	if (!rx->opened) {
		/* An OPEN that lands from now on is followed by a look at the seal. */
		close_rx(rc);
	} else if (intent == rx->tail) {
		confirm_rx(rc);
	} else if (intent > rx->tail && rc_fits_in_rx(rc, intent)) {
		/* The writer may be stopped with bytes not yet posted, so do not wait for them. */
		rx->stage = RX_PULLING;
		rx->pull_from = rx->tail;
		rx->pull_to = intent;
		rc->sending.pull_due = true;
		rx->ticket = rc_announce(rc, NOTE_NONE);
	} else if (++rx->bad_intents < MAX_BAD_INTENTS) {
		rx->ticket = rc_announce(rc, NOTE_NONE);
	} else {
		rc_break(rc, REASON_PROTOCOL);
	}
}

void rc_follow_writer(struct rc *rc)
{
	const struct wire_note *peer = &rc->peer;
	struct rc_receiving *rx = &rc->rx;
	const bool current = rx->stage != RX_CLOSED && peer->writer_round == rc->own.reader_round;

	if (unlikely(peer->writer_ring.size != rx->offered)) {
		rx->offered = peer->writer_ring.size;
		worker_post(&rc->job, 0);
	}
	if (current && !rx->opened) {
		rx->opened = true;
		store_relaxed(&rc->link.rx.control->kernel_start, peer->kernel_start);
		atomic_fetch_xor(&rc->link.rx.control->tail, RING_WELCOME | RING_OPEN);
	}
	rc_take_bytes_to(rc, rx->rung_bytes + peer->quiet_tail);
	if (current && peer->writer_phase != WIRE_OPEN) {
		rc_take_bytes_to(rc, peer->writer_end);
		rx->saw_end = rx->tail == peer->writer_end;
		/* A pull must finish first, or it could land on the next round's bytes. */
		if (rx->saw_end && peer->writer_phase == WIRE_CLOSED &&
		    (rx->stage != RX_PULLING || load_relaxed(&rc->broken)))
			close_rx(rc);
	}
	if (rx->stage <= RX_WELCOME || !rc_is_proven(rc, rx->ticket) || load_relaxed(&rc->broken))
		return;
	if (rx->stage == RX_SEALING) {
		seal_landed(rc);
	} else if (rx->stage == RX_PULLING) {
		rc_take_bytes_to(rc, rx->pull_to);
		confirm_rx(rc);
	} else {
		close_rx(rc);
	}
}

void rc_begin_welcome(struct rc *rc)
{
	const struct rc_large_ring *large = &rc->rx.large;
	struct wire_ring ring = { 0 };

	if (rc->rx.stage != RX_CLOSED || rc->evicting || load_relaxed(&rc->broken))
		return;
	if (large->mr && large->size <= rc->peer.writer_ring.size)
		ring = (struct wire_ring){ (uintptr_t)large->data, large->mr->rkey, large->size };
	rc_choose_ring(rc, RX, ring.size);
	rc->own.reader_ring = ring;
	rc->rx.stage = RX_WELCOME;
	rc->rx.saw_end = false;
	rc->own.sealed = false;
	rc->rx.round_start = rc->rx.tail;
	rc->own.reader_round++;
	rc->own.reader_phase = WIRE_OPEN;
	atomic_fetch_or(&rc->link.rx.control->tail, RING_WELCOME);
	rc_note_is_due(rc, NOTE_WITH_IMM);
}

void rc_begin_seal_rx(struct rc *rc)
{
	/* The writer has closed the ring, but would take this end's leaving for its death. */
	if (rc->rx.stage == RX_CLOSED && !rc->own.sealed &&
	    load_relaxed(&rc->rx.announced_head) != rc->rx.tail)
		rc->rx.seal_ticket = rc_announce(rc, NOTE_QUIET);
	rc->own.sealed = true;
	if (rc->rx.stage != RX_WELCOME)
		return;
	rc->rx.stage = RX_SEALING;
	rc->rx.bad_intents = 0;
	rc->own.reader_phase = WIRE_CLOSING;
	/* The writer's CLOSED may end the round before this note has left. */
	rc->rx.ticket = rc->rx.seal_ticket = rc_announce(rc, NOTE_WITH_IMM);
}

void rc_abandon_rx(struct rc *rc)
{
	struct rc_resume_in *resume = rc_resume_in(&rc->link);
	const struct rc_receiving *rx = &rc->rx;

	if (rx->opened) {
		resume->complete = rx->saw_end || rx->stage == RX_CONFIRMING;
		/* A writer that never learnt that its OPEN had landed sends no header either. */
		resume->optional = resume->complete || rx->tail == rx->round_start;
		atomic_store(&rc->link.rx_unsettled, true);
	}
	close_rx(rc);
}
