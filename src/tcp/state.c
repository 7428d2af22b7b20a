#include "tcp/stream.h"

static const uint8_t transitions[EVENT_COUNT][STREAM_STATE_END] = {
	[EVENT_CONNECT] = { [STREAM_UNCONNECTED] = STREAM_YOUNG },
	[EVENT_MATURE] = { [STREAM_YOUNG] = STREAM_KERNEL },
	[EVENT_OFFER] = { [STREAM_KERNEL] = STREAM_OFFERED },
	/* A transplant brings a link without an offer. */
	[EVENT_LINK] = { [STREAM_OFFERED] = STREAM_LINKED,
			 [STREAM_KERNEL] = STREAM_LINKED,
			 [STREAM_DECLINED] = STREAM_LINKED },
	[EVENT_LAPSE] = { [STREAM_OFFERED] = STREAM_KERNEL, [STREAM_LINKED] = STREAM_KERNEL },
	[EVENT_DECLINE] = { [STREAM_KERNEL] = STREAM_DECLINED },
	[EVENT_RECONSIDER] = { [STREAM_DECLINED] = STREAM_KERNEL },
	[EVENT_DISCONNECT] = { [STREAM_YOUNG] = STREAM_UNCONNECTED,
			       [STREAM_KERNEL] = STREAM_UNCONNECTED,
			       [STREAM_DECLINED] = STREAM_UNCONNECTED },
};

bool stream_advance(struct stream *stream, enum stream_event event)
{
	const enum stream_state next = transitions[event][load_relaxed(&stream->state)];

	if (next)
		store_relaxed(&stream->state, next);
	return next;
}
