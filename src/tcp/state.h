/* Where a stream is in its life. It changes under both of the stream's locks. */
#pragma once

#include "base/compiler.h"

enum stream_state {
	STREAM_UNCONNECTED = 1,
	STREAM_YOUNG,	 /* too little traffic to be worth an offer */
	STREAM_KERNEL,	 /* it will offer when it is eligible and the time has come */
	STREAM_OFFERED,	 /* it has an offer */
	STREAM_LINKED,	 /* it has a link, or the remnant of one. Each ring has its own state */
	STREAM_DECLINED, /* a further offer would fare no better */
	STREAM_STATE_END
};

enum stream_event {
	EVENT_CONNECT,
	EVENT_MATURE,
	EVENT_OFFER,
	EVENT_LINK,
	EVENT_LAPSE, /* the offer or the link is gone */
	EVENT_DECLINE,
	EVENT_RECONSIDER,
	EVENT_DISCONNECT,
	EVENT_COUNT
};

struct stream;

/* Returns whether the event means anything in the present state. */
bool stream_advance(struct stream *stream, enum stream_event event);
