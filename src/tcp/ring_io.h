/* The steps of moving bytes through an open ring. Each needs that direction's lock. */
#pragma once

#include "ring/memory.h"
#include "tcp/internal.h"

/* Bytes move in steps of at most this, so that one end copies out while the other copies in. */
#define RING_STEP ((size_t)64 * 1024)

/* Starts an empty ring from its first page again, so that light use touches little memory. */
static ALWAYS_INLINE void tx_rewind(struct stream *stream)
{
	struct stream_side *side = &stream->side[TX];

	side->origin = side->position;
	store_relaxed(&stream->link->tx.control->origin, side->origin);
}

static ALWAYS_INLINE size_t tx_place(struct stream *stream, size_t size)
{
	struct stream_side *side = &stream->side[TX];
	const struct ring *ring = &stream->link->tx;
	const size_t offset = (side->position - side->origin) & (ring->size - 1);

	/* The commit needs this line; fetching it now overlaps that with the copy. */
	if (size <= SMALL_WRITE)
		prefetch_for_write(&ring->control->tail);
	if (likely(offset >> RESIDENT_SHIFT == (offset + size) >> RESIDENT_SHIFT) ||
	    stream_room(stream) != ring->size || !offset || !stream->link->is_pageable)
		return offset;
	tx_rewind(stream);
	if (this_thread.has_sent && size <= SMALL_WRITE)
		for (size_t ahead = 0; ahead <= WRITE_AHEAD; ahead += CACHE_LINE / 2)
			prefetch_for_write(side->data + ahead);
	return 0;
}

/* The reader's line is left alone for as long as the last head shows enough room. */
static inline bool tx_is_known_to_fit(const struct stream *stream, size_t size)
{
	const struct stream_side *side = &stream->side[TX];

	return side->position - side->known_head + size <= side->capacity;
}

/* Where the next bytes go, if nothing stands in the way of putting them there in one piece. */
static ALWAYS_INLINE uint8_t *tx_find_room(struct stream *stream, size_t size, size_t most)
{
	const struct stream_side *side = &stream->side[TX];
	size_t offset;

	if (unlikely(!side->direct || size - 1 >= most || load_relaxed(&stream->failed) ||
		     load_relaxed(&process_is_sandboxed) ||
		     socket_watch_suspects(&stream->watch, POLL_ALWAYS)))
		return NULL;
	if (unlikely(!tx_is_known_to_fit(stream, size)) &&
	    (!stream_room(stream) || !tx_is_known_to_fit(stream, size)))
		return NULL;
	offset = tx_place(stream, size);
	return likely(offset + size <= side->span) ? side->data + offset : NULL;
}

/* False if the ring has closed, and none of the bytes was sent. */
static ALWAYS_INLINE bool tx_commit(struct stream *stream, size_t size, bool starts_call)
{
	struct stream_side *side = &stream->side[TX];
	struct link *link = stream->link;
	struct direction_stats *stats;

	if (unlikely(link->ops->commit(link, size))) {
		stream_set_open(stream, TX, false);
		return false;
	}
	stats = &stream->stats->direction[TX];
	stats_add(&stats->fast_calls, starts_call);
	stats_add(&stats->fast_bytes, size);
	side->position += size;
	/* In a run of sends, upkeep tells of a move to another CPU soon enough. */
	if (!this_thread.has_sent)
		link_publish_cpu(link);
	else if (size <= SMALL_WRITE)
		prefetch_for_write(side->data + ((side->position - side->origin + WRITE_AHEAD) &
						 (link->tx.size - 1)));
	this_thread.has_sent = true;
	return true;
}

/*
 * Makes the reader's copy of the tail good for a read of that size. It leaves the writer's cache
 * line alone while earlier looks show enough. False if the ring has closed.
 */
static ALWAYS_INLINE bool rx_look_ahead(struct stream *stream, uint64_t head, size_t size)
{
	struct stream_side *side = &stream->side[RX];

	if (side->position - head >= size)
		return true;
	if (side->position == head)
		pace_wait(&side->pace);
	return rx_refresh(stream);
}

/* The next *size bytes as of the last look, or fewer unless `whole`, if they lie in one piece. */
static ALWAYS_INLINE const uint8_t *rx_locate(const struct stream *stream, uint64_t head,
					      size_t *size, bool whole)
{
	const struct stream_side *side = &stream->side[RX];
	const struct ring *ring = &stream->link->rx;
	const size_t unread = side->position - head;
	const size_t offset = (head - side->origin) & (ring->size - 1);

	if (unlikely(unread > ring->size) ||
	    (unread < *size && (whole || load_relaxed(&stream->low_water) > 1)))
		return NULL;
	*size = min_size(*size, unread);
	return *size - 1 < RING_STEP && likely(offset + *size <= side->span) ? side->data + offset
									     : NULL;
}

/* The same after a look, if nothing comes before them. */
static ALWAYS_INLINE const uint8_t *rx_find_bytes(struct stream *stream, size_t *size, bool whole)
{
	uint64_t head;

	if (unlikely(!stream->side[RX].direct || load_relaxed(&stream->failed) ||
		     socket_watch_suspects(&stream->watch, KERNEL_INPUT)))
		return NULL;
	head = load_relaxed(&stream->link->rx.control->head);
	return likely(rx_look_ahead(stream, head, *size)) ? rx_locate(stream, head, size, whole)
							  : NULL;
}

/* After a look that found nothing: whether bytes came within a moment. Not if upkeep is due. */
static ALWAYS_INLINE bool rx_linger(struct stream *stream)
{
	const struct stream_side *side = &stream->side[RX];
	const uint64_t head = side->position;
	struct poll_query query = { 0 };

	if (!stream_is_quiet(stream, &query) || query.spin < LINGER_TIME ||
	    stream_is_due(stream, 0))
		return false;
	for (int turn = 0; turn < LINGER_TURNS && rx_refresh(stream); turn++) {
		if (side->position != head) {
			stats_add(&stream->stats->direction[RX].spins, 1);
			return !socket_watch_suspects(&stream->watch, KERNEL_INPUT) &&
			       !load_relaxed(&stream->failed);
		}
		cpu_relax();
	}
	return false;
}

/* receive.c */
void rx_note_arrival(const struct link *link, uint64_t end, struct arrival_time *time);
/* As stream_receive(), with no shortcut. */
int rx_take_steps(struct stream *stream, struct transfer *transfer);
/* shared_read.c: the same, for a socket that others hold too. */
int rx_receive_shared(struct stream *stream, struct transfer *transfer);

/* The bytes from `head` on lie at that offset. */
static ALWAYS_INLINE bool rx_copy(const struct link *link, uint64_t head, size_t offset,
				  struct transfer *transfer, size_t size)
{
	const struct ring *ring = &link->rx;
	const size_t first = min_size(size, ring->size - offset);

	if (unlikely(transfer->receipt) && size)
		rx_note_arrival(link, head + size, &transfer->receipt->time);
	if (unlikely(transfer->flags & MSG_TRUNC)) {
		transfer_advance(transfer, size);
		return true;
	}
	if (unlikely(!cursor_write(&transfer->next, ring->data + offset, first)) ||
	    (unlikely(first < size) && !cursor_write(&transfer->next, ring->data, size - first)))
		return false;
	transfer->done += size;
	return true;
}

bool rx_read_tapped(struct stream *stream, uint64_t head, size_t offset, struct transfer *transfer,
		    size_t size);

/* As rx_copy(), for bytes that then leave the ring. */
static ALWAYS_INLINE bool rx_read(struct stream *stream, uint64_t head, size_t offset,
				  struct transfer *transfer, size_t size)
{
	return tap_is_on() ? rx_read_tapped(stream, head, offset, transfer, size)
			   : rx_copy(stream->link, head, offset, transfer, size);
}

static ALWAYS_INLINE void rx_count(struct stream *stream, size_t size, bool starts_call)
{
	struct direction_stats *stats = &stream->stats->direction[RX];

	stats_add(&stats->fast_calls, starts_call);
	stats_add(&stats->fast_bytes, size);
}

/* Moves the head past the next bytes, and returns where it was. */
static ALWAYS_INLINE uint64_t rx_advance(struct stream *stream, size_t size, bool starts_call)
{
	struct ring_control *control = stream->link->rx.control;
	const uint64_t head = load_relaxed(&control->head);

	store_release(&control->head, head + size);
	rx_count(stream, size, starts_call);
	return head;
}

/* Gives the writer back the room of the next bytes. */
static ALWAYS_INLINE void rx_consume(struct stream *stream, size_t size, bool starts_call)
{
	struct link *link = stream->link;
	const uint64_t head = rx_advance(stream, size, starts_call);
	const uint64_t end = stream->side[RX].position;

	if (end >= link->quiet_end && end - head >= link->quiet_backlog)
		link->ops->consumed(link, head);
}

static ALWAYS_INLINE void rx_keep_pace(struct stream *stream)
{
	struct stream_side *side = &stream->side[RX];

	if (stream->link->own_cpu && side->position != side->pace.position)
		pace_note(&side->pace, side->position);
}
