/*
 * A thread may be asleep in the real epoll_wait when another gives the set its first managed item.
 * An eventfd that is always readable is added to wake it, and is kept from the application's sight.
 */
#include <errno.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "wait/epoll_item.h"

/* A thread that left the real call by longjmp or cancellation is never seen to come out. */
#define KICK_TIMEOUT SECOND

static int kick_fd = -1;

static int control(const struct epoll_set *set, int operation, uint32_t events)
{
	const struct epoll_event event = { .events = events, .data.u64 = EPOLL_OWN_DATA };

	return set_tell_kernel(set, operation, ownfd_number(&kick_fd), &event);
}

static int add_kick(const struct epoll_set *set, uint32_t events)
{
	int error;

	lock_take(&reactor_lock);
	if (kick_fd < 0)
		ownfd_open(&kick_fd, sys_call(SYS_eventfd2, 1, EFD_CLOEXEC));
	lock_drop(&reactor_lock);
	error = control(set, EPOLL_CTL_ADD, events);
	return error == -EEXIST ? control(set, EPOLL_CTL_MOD, events) : error;
}

void set_nudge(struct epoll_set *set)
{
	if (!set->kicked_until)
		add_kick(set, EPOLLIN | EPOLLONESHOT);
}

/* The set's lock keeps the program from registering the socket until it is out again. */
static int kick_with_socket(struct epoll_set *set, int fd)
{
	const struct epoll_event event = { EPOLLOUT, { .u64 = EPOLL_OWN_DATA } };
	const uint64_t deadline = clock_coarse() + KICK_TIMEOUT;
	const int error = set_tell_kernel(set, EPOLL_CTL_ADD, fd, &event);

	if (error)
		return error;
	while (pollable_is_pinned(&set->pollable, RX) && clock_coarse() < deadline)
		sys_sleep(20 * MICROSECOND);
	set_tell_kernel(set, EPOLL_CTL_DEL, fd, NULL);
	return 0;
}

/* A program that has left no number for the eventfd lends a socket that is ready. */
static int kick_without_eventfd(struct epoll_set *set)
{
	struct rlimit limit = { 0 };

	sys_call(SYS_prlimit64, 0, RLIMIT_NOFILE, NULL, &limit);
	for (int fd = 0; (rlim_t)fd < limit.rlim_cur; fd++) {
		const int error = set->find_target(fd) && sys_poll_one(fd, POLLOUT) & POLLOUT
					  ? kick_with_socket(set, fd)
					  : -EEXIST;

		if (error != -EEXIST && error != -EBADF)
			return error;
	}
	return -ENOMEM;
}

int set_kick(struct epoll_set *set)
{
	int error;

	if (set->kicked_until || !pollable_is_pinned(&set->pollable, RX))
		return 0;
	error = add_kick(set, EPOLLIN);
	if (error)
		return ownfd_number(&kick_fd) < 0 ? kick_without_eventfd(set) : error;
	set->kicked_until = clock_coarse() + KICK_TIMEOUT;
	/* Its last managed item may have gone again already. */
	atomic_store(&set->pollable.managed, true);
	return 0;
}

bool set_recall_waiters(struct epoll_set *set)
{
	if (atomic_exchange(&set->pollable.managed, true) || !set_kick(set))
		return true;
	set_review_managed(set);
	return false;
}

bool set_kernel_is_empty(const struct epoll_set *set)
{
	bool is_empty;

	if (set->kicked_until)
		control(set, EPOLL_CTL_MOD, 0);
	is_empty = !sys_poll_one(set->pollable.fd, POLLIN);
	if (set->kicked_until)
		control(set, EPOLL_CTL_MOD, EPOLLIN);
	return is_empty;
}

void set_forget_kick(struct epoll_set *set)
{
	if (set->kicked_until)
		control(set, EPOLL_CTL_DEL, 0);
	set->kicked_until = 0;
}

void set_end_kick(struct epoll_set *set)
{
	if (set->kicked_until &&
	    (!pollable_is_pinned(&set->pollable, RX) || clock_coarse() > set->kicked_until))
		set_forget_kick(set);
}

int epoll_set_sift(struct epoll_set *set, struct epoll_event *events, int count)
{
	if (count > 0)
		set->harvests++;
	for (int i = 0; i < count; i++)
		if (unlikely(events[i].data.u64 == EPOLL_OWN_DATA))
			events[i--] = events[--count];
	return count;
}
