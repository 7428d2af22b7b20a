/*
 * A shortcut past io_start() for the commonest calls: one small buffer, and a ring that is ready.
 */
#pragma once

#include "calls/tcp.h"

/* Flags that make no difference to a call that is served at once from a ring. */
#define QUICK_SEND_FLAGS (MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE)
#define QUICK_RECEIVE_FLAGS (MSG_DONTWAIT | MSG_NOSIGNAL | MSG_WAITALL)

/*
 * For NULL or a socket that the caller holds no reference to, in a thread that is not inside. Ask
 * tcp_of() or udp_of() only once: the answer turns NULL while the pool hands the object out again.
 */
static inline bool quick_may_serve(const struct tcp *tcp)
{
	return tcp && load_relaxed(&tcp->stream.pollable.managed);
}

static ALWAYS_INLINE bool quick_begin(struct tcp *tcp, int fd, enum direction direction)
{
	return file_enter(&tcp->file, fd, &tcp->stream.side[direction].lock);
}

void quick_unlock_for_upkeep(struct tcp *tcp, enum direction direction);

/* Upkeep comes after the bytes, so that the peer does not wait for the clock to be read. */
static ALWAYS_INLINE void quick_end(struct tcp *tcp, enum direction direction, bool moved)
{
	if (moved && unlikely(stream_is_due_after(&tcp->stream, direction)))
		quick_unlock_for_upkeep(tcp, direction);
	else
		lock_drop(&tcp->stream.side[direction].lock);
	thread_leave();
}

/* Each moves nothing, and says so, if the call has to go the long way. Cancellation points. */
bool quick_send(struct tcp *tcp, int fd, const void *buffer, size_t size, int flags);
size_t quick_receive(struct tcp *tcp, int fd, void *buffer, size_t size, int flags);
size_t quick_receive_in_place(struct tcp *tcp, int fd, const void **bytes, size_t size, int flags);
