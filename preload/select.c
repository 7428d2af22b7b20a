/* select and pselect. */
#include "wrap.h"

#include "base/user_memory.h"
#include "calls/select.h"

EXPORT int select(int end, fd_set *readable, fd_set *writable, fd_set *exceptional,
		  struct timeval *time)
{
	struct select_call call;
	uint64_t timeout = FOREVER;
	int result;

	if (time && !user_can_read(time, sizeof(*time)))
		return (int)with_errno(-EFAULT);
	if (time && (time->tv_sec < 0 || time->tv_usec < 0))
		return REAL(select)(end, readable, writable, exceptional, time);
	if (time)
		timeout = clock_add(clock_from_timespec(&(struct timespec){ time->tv_sec, 0 }),
				    min_u64((uint64_t)time->tv_usec, INT32_MAX) * MICROSECOND);
	result = select_start(&call, &end, (fd_set *[]){ readable, writable, exceptional },
			      &timeout, NULL);
	if (result == POLL_KERNEL) {
		result = REAL(select)(end, readable, writable, exceptional, time);
		poll_finish(&call.poll);
		return result;
	}
	/* The kernel lets a timeout be read-only. */
	if (time && timeout != FOREVER && user_can_write(time, sizeof(*time)))
		*time = (struct timeval){ (time_t)(timeout / SECOND),
					  (suseconds_t)(timeout % SECOND / MICROSECOND) };
	return (int)with_errno(result);
}
ALSO_KNOWN_AS(select, __select);

EXPORT int pselect(int end, fd_set *readable, fd_set *writable, fd_set *exceptional,
		   const struct timespec *time, const sigset_t *mask)
{
	uint64_t timeout;
	struct select_call call;
	int result;

	if (time && !user_can_read(time, sizeof(*time)))
		return (int)with_errno(-EFAULT);
	if (time && !clock_is_valid(time))
		return REAL(pselect)(end, readable, writable, exceptional, time, mask);
	timeout = time ? clock_from_timespec(time) : FOREVER;
	result = select_start(&call, &end, (fd_set *[]){ readable, writable, exceptional },
			      &timeout, mask);
	if (result != POLL_KERNEL)
		return (int)with_errno(result);
	result = REAL(pselect)(end, readable, writable, exceptional, time, mask);
	poll_finish(&call.poll);
	return result;
}
