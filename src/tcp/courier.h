/*
 * Finishes a failed link's resend when the stream cannot wait for room in the kernel socket. If a
 * larger buffer is not enough, a small process takes the bytes over, and may outlive this one.
 *
 * Each call needs the send lock and a link.
 */
#pragma once

#include "tcp/stream.h"

/* About as long as the kernel keeps a closed socket whose peer's window stays shut. */
#define ORPHAN_PATIENCE (330 * SECOND)

/* Returns false if the bytes neither fit nor could be handed over. */
bool courier_take_over(struct stream *stream);
/* Nothing else may be written to the socket meanwhile, by this process or a forked one. */
bool courier_is_busy(struct stream *stream);
/* Between two looks at that, with no lock: the peer may read only once another thread here has. */
void courier_pause(void);
/* If any of the resend does not fit in the socket now, drops it and resets the connection. */
void courier_give_up(struct stream *stream);
/* With both locks, before the last holder closes: protects what the socket has yet to send. */
void courier_expect_close(struct stream *stream, bool certain);
/* With the receive lock: undoes that for a socket that stays open, or gets another holder. */
void courier_cancel_close(struct stream *stream);
void courier_forget(struct stream *stream);
