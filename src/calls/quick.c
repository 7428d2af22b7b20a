#include "calls/quick.h"

NOINLINE void quick_unlock_for_upkeep(struct tcp *tcp, enum direction direction)
{
	const bool held = file_try_hold(&tcp->file);

	lock_drop(&tcp->stream.side[direction].lock);
	if (!held)
		return;
	tcp_upkeep(tcp);
	file_put(&tcp->file);
}

static ALWAYS_INLINE bool begin(struct tcp *tcp, int fd, enum direction direction)
{
	thread_allow_cancel();
	return quick_begin(tcp, fd, direction);
}

bool quick_send(struct tcp *tcp, int fd, const void *buffer, size_t size, int flags)
{
	bool sent;

	if (unlikely(flags & ~QUICK_SEND_FLAGS) || !begin(tcp, fd, TX))
		return false;
	sent = stream_send_quickly(&tcp->stream, buffer, size);
	quick_end(tcp, TX, sent);
	return sent;
}

size_t quick_receive(struct tcp *tcp, int fd, void *buffer, size_t size, int flags)
{
	size_t at_once, later = 0;

	if (unlikely(flags & ~QUICK_RECEIVE_FLAGS) || !begin(tcp, fd, RX))
		return 0;
	at_once = stream_receive_quickly(&tcp->stream, buffer, size, flags & MSG_WAITALL);
	if (!at_once && blocking_may_linger(&tcp->blocking, flags))
		later = stream_receive_lingering(&tcp->stream, buffer, size, flags & MSG_WAITALL);
	/* It lingers only while no upkeep is due, so the last one is recent. */
	if (later)
		tcp->stream.side[RX].last_active = tcp->stream.last_upkeep;
	quick_end(tcp, RX, at_once);
	return at_once + later;
}

size_t quick_receive_in_place(struct tcp *tcp, int fd, const void **bytes, size_t size, int flags)
{
	if (!begin(tcp, fd, RX))
		return 0;
	size = stream_lend(&tcp->stream, bytes, size, flags & MSG_WAITALL,
			   blocking_may_linger(&tcp->blocking, flags));
	/* The upkeep waits for the release. */
	quick_end(tcp, RX, false);
	return size;
}
