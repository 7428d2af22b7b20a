/* The reactor's watch on an application's own epoll descriptor. */
#include "wait/epoll_item.h"

static void kernel_set_changed(struct reactor_fd *entry, uint32_t events)
{
	struct epoll_set *set = container_of(entry, struct epoll_set, watch);

	(void)events;
	/* Or every later event would pass through two sets. */
	if (set->is_watched_once) {
		reactor_remove(entry);
		set->watched = false;
	}
	set->kernel_changed = true;
	set->edges++;
	wait_queue_wake(&set->pollable.waiters);
}

bool set_watch_kernel(struct epoll_set *set, bool only_once)
{
	if (set->watched && !set->is_watched_once)
		return true;
	lock_take(&reactor_lock);
	set->is_watched_once = only_once;
	if (!set->watched) {
		set->watch = (struct reactor_fd){ pollable_fd_slot(&set->pollable),
						  EPOLLIN | EPOLLET, kernel_set_changed };
		set->kernel_changed = true;
		set->watched = !reactor_add(&set->watch);
	}
	lock_drop(&reactor_lock);
	return set->watched;
}
