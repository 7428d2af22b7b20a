/* Puts another connection behind a stream's descriptors: a relay's stand-in, or the real one again.
 */
#include "ring/memory.h"
#include "tcp/internal.h"

/*
 * Holds the largest ring and the kernel's buffers on both sides of a relay. Mostly never touched.
 */
#define TRANSPLANT_RING_SIZE ((uint32_t)256 << 20)

bool stream_is_idle(struct stream *stream)
{
	return stream->pollable.managed && !stream->link && !stream->eligibility.barred &&
	       !stream->eligibility.kept[RX] && !stream->eligibility.kept[TX] &&
	       !pollable_is_pinned(&stream->pollable, RX) &&
	       !pollable_is_pinned(&stream->pollable, TX);
}

struct ring *stream_begin_transplant(struct stream *stream)
{
	const size_t size = sizeof(struct ring_control) + TRANSPLANT_RING_SIZE;
	struct ring_control *control = memory_map(size, -1);

	if (!control)
		return NULL;
	stream_withdraw_offer(stream);
	socket_watch_stop(&stream->watch);
	remnant_create(stream, control, TRANSPLANT_RING_SIZE);
	stream_advance(stream, EVENT_LINK);
	return &stream->remnant.rx;
}

void stream_end_transplant(struct stream *stream)
{
	/*
	 * Neither the kernel nor the peer knows that these bytes are unread, so until they are read
	 * a zero linger stands ready to give the reset if this process is killed.
	 */
	stream->linger_replaced = false;
	if (stream_ring_unread(stream))
		stream_replace_linger(stream);
	stream_restart_count(&stream->side[RX]);
	stream_reset_taps(stream, false);
	holders_replace(&stream->eligibility.holders, stream_fd(stream));
	socket_watch_start(&stream->watch);
	stream->peer_is_remote = false;
	stream->failed_offers = 0;
	stream->next_upkeep = 0;
}

void stream_leave_to_relay(struct stream *stream)
{
	if (stream->link)
		stream_drop_link(stream);
	stream_reset_taps(stream, true);
	socket_watch_stop(&stream->watch);
	store_relaxed(&stream->pollable.managed, false);
}
