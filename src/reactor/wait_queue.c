#include "reactor/wait_queue.h"

void wait_queue_init(struct wait_queue *waiters)
{
	lock_reset(&waiters->lock);
	list_init(&waiters->watchers);
}

void wait_queue_add(struct wait_queue *waiters, struct watcher *watcher)
{
	lock_take(&waiters->lock);
	list_append(&waiters->watchers, &watcher->node);
	lock_drop(&waiters->lock);
}

void wait_queue_remove(struct wait_queue *waiters, struct watcher *watcher)
{
	lock_take(&waiters->lock);
	list_remove(&watcher->node);
	lock_drop(&waiters->lock);
}

void wait_queue_wake(struct wait_queue *waiters)
{
	lock_take(&waiters->lock);
	list_for_each(node, &waiters->watchers) {
		struct watcher *watcher = container_of(node, struct watcher, node);

		watcher->notify(watcher);
	}
	lock_drop(&waiters->lock);
}
