/* Shortcuts for the commonest calls on a UDP socket: one buffer, which can be moved at once. */
#include <errno.h>

#include "base/real.h"
#include "base/sys.h"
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

static ALWAYS_INLINE bool may_ask_kernel(const struct udp *udp, int flags)
{
	const struct pollable *pollable = &udp->dgram.pollable;

	return !load_relaxed(&pollable->managed) && pollable_wait_is_known(pollable) &&
	       (!blocking_may_wait(&udp->blocking, flags) ||
		load_relaxed(&pollable->kernel_spin)) &&
	       !dgram_receive_fails(&udp->dgram) && !dgram_is_due(&udp->dgram) &&
	       !dgram_tap_is_on();
}

/* The lock takes the place of a pin, and recvfrom is quicker than recvmsg. */
ssize_t udp_receive_from_kernel(struct udp *udp, int fd, struct msghdr *message, int flags)
{
	struct kernel_read read;
	ssize_t size = UDP_KERNEL;

	if (load_relaxed(&udp->dgram.pollable.managed) || unlikely(flags & ~QUICK_RECEIVE_FLAGS) ||
	    unlikely(load_relaxed(&real_is_interposed)) || !begin(udp, fd, RX))
		return UDP_KERNEL;
	if (may_ask_kernel(udp, flags)) {
		kernel_read_init(&read, message);
		size = sys_call(SYS_recvfrom, fd, message->msg_iov->iov_base,
				message->msg_iov->iov_len, flags | MSG_DONTWAIT, &read.source,
				&read.message.msg_namelen);
		this_thread.touched_kernel = true;
		if (size >= 0)
			dgram_received(&udp->dgram, &read.message, 0, (size_t)size, flags);
		else if (size == -EAGAIN && blocking_may_wait(&udp->blocking, flags))
			size = UDP_KERNEL;
	}
	udp_leave(udp, RX, false);
	return size >= 0 && message->msg_name && !kernel_read_finish(&read, message) ? -EFAULT
										     : size;
}
