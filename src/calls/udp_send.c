/* Sending on a UDP socket: each run of messages goes to a fast path or to one real call. */
#include <errno.h>

#include "base/real.h"
#include "base/user_memory.h"
#include "calls/udp.h"

static NOINLINE int send_plainly(struct udp *udp, int fd, struct mmsghdr *messages,
				 unsigned int count, int flags)
{
	long result = count == 1 ? REAL(sendmsg)(fd, &messages->msg_hdr, flags)
				 : REAL(sendmmsg)(fd, messages, count, flags);

	if (result < 0) {
		result = -errno;
	} else if (count == 1) {
		messages->msg_len = (unsigned int)result;
		result = 1;
	}
	this_thread.touched_kernel = true;
	if (file_enter(&udp->file, fd, &udp->dgram.side[TX].lock)) {
		dgram_sent(&udp->dgram, messages, result > 0 ? (unsigned int)result : 0, flags);
		udp_leave(udp, TX, true);
	}
	return (int)result;
}

static int send_all(int fd, struct mmsghdr *messages, unsigned int count, int flags)
{
	const int saved_errno = errno;
	unsigned int done = 0;
	int result = UDP_KERNEL;

	thread_allow_cancel();
	while (done < count && likely(!process_is_sandboxed)) {
		struct udp *udp = udp_of(file_peek(fd));
		unsigned int plain = 0;

		if (unlikely(!udp))
			break;
		if (unlikely(!file_enter(&udp->file, fd, &udp->dgram.side[TX].lock)))
			continue;
		result = dgram_send(&udp->dgram, messages + done, count - done, flags, &plain);
		udp_leave(udp, TX, !plain || dgram_must_mature(&udp->dgram));
		if (plain)
			result = send_plainly(udp, fd, messages + done, plain, flags);
		if (result < 0)
			break;
		done += (unsigned int)result;
		if ((unsigned int)result < plain)
			break;
		result = UDP_KERNEL;
	}
	errno = saved_errno;
	return done ? (int)done : result;
}

int udp_send(int fd, struct mmsghdr *messages, unsigned int count, int flags)
{
	/* As in the kernel, the batch ends before a header in bad memory. */
	while (count && unlikely(!user_can_write(messages, count * sizeof(*messages))))
		count--;
	return send_all(fd, messages, count, flags);
}

int udp_send_one(int fd, struct mmsghdr *message, int flags)
{
	return send_all(fd, message, 1, flags);
}
