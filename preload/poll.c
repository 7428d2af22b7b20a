/* poll and ppoll. */
#include "wrap.h"

#include "base/user_memory.h"
#include "calls/poll.h"

EXPORT int poll(struct pollfd *fds, nfds_t count, int milliseconds)
{
	uint64_t timeout = clock_from_milliseconds(milliseconds);
	struct poll_call call;
	int result = poll_start(&call, fds, count, &timeout, NULL);

	if (result != POLL_KERNEL)
		return (int)with_errno(result);
	result = REAL(poll)(fds, count, milliseconds);
	poll_finish(&call);
	return result;
}
ALSO_KNOWN_AS(poll, __poll);

EXPORT int ppoll(struct pollfd *fds, nfds_t count, const struct timespec *time,
		 const sigset_t *mask)
{
	uint64_t timeout;
	struct poll_call call;
	int result;

	if (time && !user_can_read(time, sizeof(*time)))
		return (int)with_errno(-EFAULT);
	if (time && !clock_is_valid(time))
		return REAL(ppoll)(fds, count, time, mask);
	timeout = time ? clock_from_timespec(time) : FOREVER;
	result = poll_start(&call, fds, count, &timeout, mask);
	if (result != POLL_KERNEL)
		return (int)with_errno(result);
	result = REAL(ppoll)(fds, count, time, mask);
	poll_finish(&call);
	return result;
}

WRAPPER(int, __poll_chk, struct pollfd *fds, nfds_t count, int milliseconds, size_t room)
{
	if (room / sizeof(*fds) < count)
		__chk_fail();
	return poll(fds, count, milliseconds);
}

WRAPPER(int, __ppoll_chk, struct pollfd *fds, nfds_t count, const struct timespec *time,
	const sigset_t *mask, size_t room)
{
	if (room / sizeof(*fds) < count)
		__chk_fail();
	return ppoll(fds, count, time, mask);
}
