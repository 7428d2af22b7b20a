/* The commonest calls, with none of a transfer's bookkeeping: one small buffer and an open ring. */
#include <errno.h>

#include "tcp/ring_io.h"

/* One copy serves real sends and rehearsals, so that a rehearsal brings in the right code. */
static NOINLINE bool send_through_ring(struct stream *stream, const void *buffer, size_t size,
				       size_t published)
{
	uint8_t *room = tx_find_room(stream, size, BULK_SIZE - 1);

	if (unlikely(!room || !user_copy(room, buffer, size)) ||
	    !tx_commit(stream, published, published != 0))
		return false;
	if (tap_is_on())
		stream_tap_buffer(stream, TX, true, buffer, published);
	return true;
}

bool stream_send_quickly(struct stream *stream, const void *buffer, size_t size)
{
	return send_through_ring(stream, buffer, size, size);
}

void stream_warm(struct stream *stream, size_t size)
{
	/* The peer can see them, so they are not the application's. */
	static const uint8_t zeros[4096];
	const bool has_sent = this_thread.has_sent;
	uint8_t *room;

	size = min_size(size, sizeof(zeros));
	room = tx_find_room(stream, size, BULK_SIZE - 1);
	if (!room)
		return;
	/* Even an empty commit would wake a reader that sleeps. */
	if (load_relaxed(&stream->link->tx.control->tail) & RING_ARMED)
		memcpy(room, zeros, size);
	else
		send_through_ring(stream, zeros, size, 0);
	this_thread.has_sent = has_sent;
}

static ALWAYS_INLINE size_t take(struct stream *stream, void *buffer, const uint8_t *bytes,
				 size_t size)
{
	if (unlikely(!user_copy(buffer, bytes, size)))
		return 0;
	if (tap_is_on())
		stream_tap_buffer(stream, RX, true, buffer, size);
	rx_consume(stream, size, true);
	rx_keep_pace(stream);
	return size;
}

size_t stream_receive_quickly(struct stream *stream, void *buffer, size_t size, bool whole)
{
	const uint8_t *bytes = rx_find_bytes(stream, &size, whole);

	return bytes ? take(stream, buffer, bytes, size) : 0;
}

bool stream_is_quiet(struct stream *stream, struct poll_query *query)
{
	const struct stream_side *side = &stream->side[RX];

	if (!side->direct || !stream->watch.active ||
	    socket_watch_suspects(&stream->watch, KERNEL_INPUT | POLLPRI) ||
	    side->position != load_relaxed(&stream->link->rx.control->head))
		return false;
	stream_suggest_spin(stream, query);
	return true;
}

ssize_t stream_receive_if_quiet(struct stream *stream, void *buffer, size_t size, bool whole)
{
	struct stream_side *side = &stream->side[RX];
	const uint64_t head = side->position;
	const uint8_t *bytes;

	if (!stream_is_quiet(stream, &(struct poll_query){ 0 }) || stream_is_due(stream, 0) ||
	    !rx_refresh(stream))
		return 0;
	if (side->position == head) {
		pace_reset(&side->pace);
		return -EAGAIN;
	}
	bytes = rx_locate(stream, head, &size, whole);
	/* With no upkeep due, the last one is recent. */
	side->last_active = stream->last_upkeep;
	return bytes ? (ssize_t)take(stream, buffer, bytes, size) : 0;
}

size_t stream_receive_lingering(struct stream *stream, void *buffer, size_t size, bool whole)
{
	const uint64_t head = stream->side[RX].position;
	const uint8_t *bytes = rx_linger(stream) ? rx_locate(stream, head, &size, whole) : NULL;

	return bytes ? take(stream, buffer, bytes, size) : 0;
}
