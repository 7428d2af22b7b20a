/* Gives the pages of an idle ring back. Either end does, since the other may be away from Shunt. */
#include "tcp/ring_io.h"

static uint64_t position_of(const struct ring *ring)
{
	return ring_position(load_acquire(&ring->control->tail));
}

static bool is_empty(const struct ring *ring)
{
	return position_of(ring) == load_acquire(&ring->control->head);
}

static void discard_surplus(const struct ring *ring)
{
	memory_discard(ring->data + RESIDENT_SIZE, ring->size - RESIDENT_SIZE);
}

/* The seal makes a write that is under way fail its commit, so none of its bytes is lost. */
static void trim_rx(struct stream *stream)
{
	const struct ring *ring = &stream->link->rx;

	stream_seal_rx(stream, REASON_RESIZING);
	if (!is_empty(ring))
		return;
	if (!atomic_load(&ring->control->writer_reserves))
		discard_surplus(ring);
	if (!rx_look(stream->link).before)
		stream_prepare_kernel_read(stream);
}

/* Another holder may still be copying bytes that it has claimed from a ring that is closed. */
static void trim_tx(struct stream *stream)
{
	const struct ring *ring = &stream->link->tx;

	if (!stream->side[TX].open || !(load_acquire(&ring->control->tail) & RING_OPEN))
		return;
	discard_surplus(ring);
	tx_rewind(stream);
}

/* Returns whether the ring needs another look. */
static bool review_ring(struct stream *stream, enum direction direction)
{
	struct stream_side *side = &stream->side[direction];
	const struct ring *ring = stream_ring(stream, direction);
	const uint64_t position = position_of(ring), moved = position - side->reviewed_at;

	side->reviewed_at = position;
	if (moved > RESIDENT_SIZE || !is_empty(ring) || side->window.lent)
		return moved;
	if (position - side->trimmed_at <= RESIDENT_SIZE)
		return false;
	side->trimmed_at = position;
	if (memory_has_surplus(ring->data, ring->size))
		(direction == RX ? trim_rx : trim_tx)(stream);
	return false;
}

static void expire(struct timer *timer)
{
	struct stream *stream = container_of(timer, struct stream, idle_timer);

	stream_lock(stream);
	if (stream->link && !stream->link->ended && !stream->eligibility.holders.shared) {
		const bool rx_is_busy = review_ring(stream, RX);

		if (review_ring(stream, TX) || rx_is_busy)
			stream_watch_idleness(stream);
		else
			stream->next_upkeep = 0; /* the very next bytes have to start it again */
	}
	stream_unlock(stream);
}

void stream_watch_idleness(struct stream *stream)
{
	if (stream->link->is_pageable && !stream->link->is_resident)
		timer_start(&stream->idle_timer, expire);
}
