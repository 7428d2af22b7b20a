#include "wait/poll.h"

#include <errno.h>

#include "base/sys.h"

/* Whether a polled socket has left the number that the kernel was asked about. */
static bool has_stale_number(const struct poll_wait *wait)
{
	for (const struct poll_entry *entry = wait->entries;
	     entry < wait->entries + wait->entry_count; entry++)
		if (entry->is_polled && wait->waiter.fds[entry->index].fd != entry->pollable->fd)
			return true;
	return false;
}

static int look_at_kernel(struct poll_wait *wait)
{
	struct waiter *waiter = &wait->waiter;
	const int ready = waiter->fd_count ? sys_poll_now(waiter->fds, wait->count) : 0;

	wait->kernel_seen = likely(ready <= 0) || !has_stale_number(wait);
	if (!wait->kernel_seen)
		return 0;
	for (size_t i = 0; ready > 0 && i < wait->count; i++)
		if (waiter->fds[i].fd >= 0)
			wait->fds[i].revents = waiter->fds[i].revents;
	return ready == -EINTR ? 0 : ready;
}

/* False once the socket has turned managed, which it may do during the wait. */
static bool leave_to_kernel(struct poll_wait *wait, struct poll_entry *entry)
{
	struct waiter *waiter = &wait->waiter;
	const struct pollable *pollable = entry->pollable;

	entry->is_polled = !pollable->managed;
	waiter->fds[entry->index].fd = entry->is_polled ? pollable->fd : -1;
	if (!entry->is_polled)
		return false;
	waiter->fd_count = wait->count;
	waiter->query.spin = max_u64(waiter->query.spin, load_relaxed(&pollable->kernel_spin));
	waiter->query.polls |= POLLS_KERNEL;
	return true;
}

static int look(struct waiter *waiter, enum look kind)
{
	struct poll_wait *wait = container_of(waiter, struct poll_wait, waiter);
	int ready = 0, kernel_ready;
	bool any_managed = false;

	for (size_t i = 0; i < wait->entry_count; i++) {
		struct poll_entry *entry = &wait->entries[i];
		struct pollfd *fd = &wait->fds[entry->index];

		if (kind == LOOK_ARM)
			wait_watch(waiter, &entry->watch, &entry->pollable->waiters);
		if (unlikely(entry->is_polled) && leave_to_kernel(wait, entry))
			continue;
		any_managed = true;
		waiter->query.events = (uint16_t)fd->events;
		fd->revents = (short)entry->pollable->poll(entry->pollable, &waiter->query);
		ready += fd->revents != 0;
	}
	waiter->is_plain = !any_managed;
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

	waiter->is_plain = true;
	for (size_t i = 0; i < wait->count; i++) {
		const bool managed =
			next_entry < wait->entry_count && wait->entries[next_entry].index == i;

		wait->fds[i].revents = 0;
		waiter->fds[i] = wait->fds[i];
		if (managed) {
			waiter->fds[i].fd = -1;
			waiter->is_plain &= wait->entries[next_entry++].is_polled;
		}
		if (waiter->fds[i].fd >= 0)
			waiter->fd_count = wait->count;
	}
	waiter->look = look;
	waiter->unwatch = unwatch;
	return wait_run(waiter);
}
