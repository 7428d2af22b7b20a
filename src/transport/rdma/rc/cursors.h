/*
 * Gives the stream the positions that the peer has told of, which may be old or false. Inline,
 * since an immediate needs little more. Needs the lock.
 */
#pragma once

#include "transport/rdma/rc/rc.h"

static inline bool rc_fits_in_rx(const struct rc *rc, uint64_t tail)
{
	return tail - load_relaxed(&rc->link.rx.control->head) <= rc->link.rx.size;
}

/*
 * Moves the tail word of rx on, to a position that fits. Returns whether the reader must be woken.
 */
static ALWAYS_INLINE bool rc_move_tail(struct rc *rc, uint64_t tail)
{
	_Atomic uint64_t *word = &rc->link.rx.control->tail;
	const uint64_t step = ring_advance(0, tail - rc->rx.tail);
	uint64_t old = load_relaxed(word);

	rc->rx.tail = tail;
	while (unlikely(!atomic_compare_exchange_weak(word, &old, (old & ~RING_ARMED) + step)))
		continue;
	return old & RING_ARMED;
}

static inline void rc_note_arrival(const struct rc *rc, uint64_t tail)
{
	struct ring_control *control = rc->link.rx.control;

	ring_stamp(control, rc->rx.tail, 0);
	if (unlikely(load_relaxed(&control->wants_marks))) {
		store_relaxed(
			&container_of(control, struct rc_controls, rx)
				 ->device_marks[load_relaxed(&control->mark_count) % RING_MARKS],
			load_relaxed(&rc->cq_client.device_time));
		ring_mark(control, tail);
	}
}

static inline void rc_take_bytes_to(struct rc *rc, uint64_t tail)
{
	if (tail <= rc->rx.tail)
		return;
	if (!rc->rx.opened || !rc_fits_in_rx(rc, tail)) {
		rc_break(rc, REASON_PROTOCOL);
		return;
	}
	rc_note_arrival(rc, tail);
	if (rc_move_tail(rc, tail))
		rc_signal(rc);
}

static inline void rc_wake_writer(const struct rc *rc)
{
	_Atomic uint32_t *armed = &rc->link.tx.control->writer_armed;

	if (atomic_load(armed) && atomic_exchange(armed, 0))
		rc_signal(rc);
}

/* Moves the head word of tx. */
static inline void rc_take_head(struct rc *rc)
{
	struct rc_transmitting *tx = &rc->tx;
	struct ring_control *control = rc->link.tx.control;
	const uint64_t head = tx->rung_head + rc->peer.quiet_head;

	if (head == tx->head)
		return;
	if (unlikely(head < tx->head || head > tx->intent)) {
		rc_break(rc, REASON_PROTOCOL);
		return;
	}
	tx->was_full |= tx->intent - tx->head > rc->link.tx.size - ring_wake_room(&rc->link.tx);
	tx->head = head;
	atomic_store(&control->head, head);
	if (unlikely(atomic_load(&control->writer_armed)) &&
	    rc->link.tx.size - (tx->intent - head) >= ring_wake_room(&rc->link.tx))
		rc_wake_writer(rc);
}
