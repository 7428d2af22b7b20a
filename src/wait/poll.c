#include "wait/poll.h"

#include <errno.h>

#include "base/sys.h"

static int look_at_kernel(struct poll_wait *wait)
{
	struct waiter *waiter = &wait->waiter;
	const int ready = waiter->fd_count ? sys_poll_now(waiter->fds, wait->count) : 0;

	wait->kernel_seen = true;
	for (size_t i = 0; ready > 0 && i < wait->count; i++)
		if (waiter->fds[i].fd >= 0)
			wait->fds[i].revents = waiter->fds[i].revents;
	return ready == -EINTR ? 0 : ready;
}

static int look(struct waiter *waiter, enum look kind)
{
	struct poll_wait *wait = container_of(waiter, struct poll_wait, waiter);
	int ready = 0, kernel_ready;

	for (size_t i = 0; i < wait->entry_count; i++) {
		struct poll_entry *entry = &wait->entries[i];
		struct pollfd *fd = &wait->fds[entry->index];

		if (kind == LOOK_ARM)
			wait_watch(waiter, &entry->watch, &entry->pollable->waiters);
		waiter->query.events = (uint16_t)fd->events;
		fd->revents = (short)entry->pollable->poll(entry->pollable, &waiter->query);
		ready += fd->revents != 0;
	}
	/* Unlike epoll's, poll's answer is about every descriptor, so it is never given in part. */
	if (!ready && kind != LOOK_KERNEL && wait->kernel_seen)
		return 0;
	kernel_ready = look_at_kernel(wait);
	return kernel_ready < 0 ? kernel_ready : ready + kernel_ready;
}

static void unwatch(struct waiter *waiter)
{
	const struct poll_wait *wait = container_of(waiter, struct poll_wait, waiter);

	for (size_t i = 0; i < wait->entry_count; i++)
		wait_unwatch(&wait->entries[i].watch, &wait->entries[i].pollable->waiters);
}

int poll_wait_run(struct poll_wait *wait)
{
	struct waiter *waiter = &wait->waiter;
	size_t next_entry = 0;

	for (size_t i = 0; i < wait->count; i++) {
		const bool managed =
			next_entry < wait->entry_count && wait->entries[next_entry].index == i;

		wait->fds[i].revents = 0;
		waiter->fds[i] = wait->fds[i];
		if (managed) {
			waiter->fds[i].fd = -1;
			next_entry++;
		}
		if (waiter->fds[i].fd >= 0)
			waiter->fd_count = wait->count;
	}
	waiter->look = look;
	waiter->unwatch = unwatch;
	return wait_run(waiter);
}
