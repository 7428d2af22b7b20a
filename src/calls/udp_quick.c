/* Shortcuts for the commonest calls on a UDP socket: one buffer, and a fast path that is ready. */
#include <errno.h>

#include "calls/quick.h"
#include "calls/udp.h"

static ALWAYS_INLINE bool begin(struct udp *udp, int fd, enum direction direction)
{
	if (unlikely(load_relaxed(&process_is_sandboxed)))
		return false;
	thread_allow_cancel();
	return file_enter(&udp->file, fd, &udp->dgram.side[direction].lock);
}

bool udp_send_quickly(struct udp *udp, int fd, const struct iovec *part, int flags,
		      const struct sockaddr *name, socklen_t name_size)
{
	const int saved_errno = errno;
	bool sent;

	if (!begin(udp, fd, TX))
		return false;
	sent = dgram_send_quickly(&udp->dgram, part, flags, name, name_size);
	udp_leave(udp, TX, sent);
	errno = saved_errno;
	return sent;
}

ssize_t udp_receive_quickly(struct udp *udp, int fd, const struct iovec *part, int flags,
			    struct sockaddr *name, socklen_t *name_size)
{
	const int saved_errno = errno;
	ssize_t size = -EAGAIN;
	bool lingers;

	if (!load_relaxed(&udp->dgram.pollable.managed) || unlikely(flags & ~QUICK_RECEIVE_FLAGS) ||
	    !begin(udp, fd, RX))
		return -EAGAIN;
	lingers = blocking_may_linger(&udp->blocking, flags);
	if (likely(load_relaxed(&udp->dgram.pollable.managed)))
		size = dgram_receive_quickly(&udp->dgram, part, name, name_size, &lingers);
	udp_leave(udp, RX, size >= 0 && !lingers);
	errno = saved_errno;
	return size;
}
