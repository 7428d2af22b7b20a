/* The epoll calls. */
#include "wrap.h"

#include <limits.h>

#include "base/ownfd.h"
#include "base/user_memory.h"
#include "calls/epoll.h"
#include "process/descriptor.h"

enum flavour {
	EPOLL_WAIT,
	EPOLL_PWAIT,
	EPOLL_PWAIT2
};

static int create_set(int (*create)(int), int argument)
{
	int fd;

	descriptor_prepare_open();
	sets_begun++;
	fd = create(argument);
	KEEPING_ERRNO(epoll_created(fd));
	sets_made++;
	return fd;
}

EXPORT int epoll_create(int size)
{
	return create_set(REAL(epoll_create), size);
}

EXPORT int epoll_create1(int flags)
{
	return create_set(REAL(epoll_create1), flags);
}

EXPORT int epoll_ctl(int epoll_fd, int operation, int fd, struct epoll_event *event)
{
	const int result = epoll_control(epoll_fd, operation, fd, event);

	return result == EPOLL_KERNEL ? REAL(epoll_ctl)(epoll_fd, operation, fd, event)
				      : (int)with_errno(result);
}

static int real_wait(const struct epoll_call *call, enum flavour flavour)
{
	const bool endless = call->timeout == FOREVER;
	const struct timespec time = clock_to_timespec(call->timeout);
	const int milliseconds =
		endless ? -1
			: (int)min_u64((call->timeout + MILLISECOND - 1) / MILLISECOND, INT_MAX);

	if (flavour == EPOLL_WAIT)
		return REAL(epoll_wait)(call->fd, call->events, call->room, milliseconds);
	if (flavour == EPOLL_PWAIT)
		return REAL(epoll_pwait)(call->fd, call->events, call->room, milliseconds,
					 call->mask);
	return REAL(epoll_pwait2)(call->fd, call->events, call->room, endless ? NULL : &time,
				  call->mask);
}

static int wait_for_events(struct epoll_call *call, enum flavour flavour)
{
	int result;

	do {
		result = epoll_start(call);
		if (result != EPOLL_KERNEL)
			return (int)with_errno(result);
		result = epoll_finish(call, real_wait(call, flavour));
	} while (result == EPOLL_KERNEL);
	return result;
}

EXPORT int epoll_wait(int fd, struct epoll_event *events, int room, int milliseconds)
{
	return wait_for_events(
		&(struct epoll_call){ .fd = fd,
				      .events = events,
				      .room = room,
				      .timeout = clock_from_milliseconds(milliseconds) },
		EPOLL_WAIT);
}

EXPORT int epoll_pwait(int fd, struct epoll_event *events, int room, int milliseconds,
		       const sigset_t *mask)
{
	return wait_for_events(
		&(struct epoll_call){ .fd = fd,
				      .events = events,
				      .room = room,
				      .timeout = clock_from_milliseconds(milliseconds),
				      .mask = mask },
		EPOLL_PWAIT);
}

EXPORT int epoll_pwait2(int fd, struct epoll_event *events, int room, const struct timespec *time,
			const sigset_t *mask)
{
	if (time && (!user_can_read(time, sizeof(*time)) || !clock_is_valid(time)))
		return REAL(epoll_pwait2)(fd, events, room, time, mask);
	return wait_for_events(
		&(struct epoll_call){ .fd = fd,
				      .events = events,
				      .room = room,
				      .timeout = time ? clock_from_timespec(time) : FOREVER,
				      .mask = mask },
		EPOLL_PWAIT2);
}
