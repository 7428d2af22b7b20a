#include "reactor/wait_queue.h"

void wait_queue_init(struct wait_queue *waiters)
{
	lock_reset(&waiters->lock);
	list_init(&waiters->watchers);
	list_init(&waiters->exclusive_watchers);
}

void wait_queue_add(struct wait_queue *waiters, struct watcher *watcher)
{
	lock_take(&waiters->lock);
	list_append(watcher->exclusive ? &waiters->exclusive_watchers : &waiters->watchers,
		    &watcher->node);
	lock_drop(&waiters->lock);
}

static void notify(struct list *node)
{
	struct watcher *watcher = container_of(node, struct watcher, node);

	watcher->notify(watcher);
}

static void notify_first(const struct wait_queue *waiters)
{
	if (!list_is_empty(&waiters->exclusive_watchers))
		notify(waiters->exclusive_watchers.next);
}

void wait_queue_remove(struct wait_queue *waiters, struct watcher *watcher)
{
	bool was_first;

	lock_take(&waiters->lock);
	was_first = waiters->exclusive_watchers.next == &watcher->node;
	list_remove(&watcher->node);
	/* It may leave behind what it was told of, and has not armed for what comes next. */
	if (was_first)
		notify_first(waiters);
	lock_drop(&waiters->lock);
}

void wait_queue_wake(struct wait_queue *waiters)
{
	lock_take(&waiters->lock);
	list_for_each(node, &waiters->watchers)
		notify(node);
	notify_first(waiters);
	lock_drop(&waiters->lock);
}

bool wait_queue_is_first(struct wait_queue *waiters, const struct watcher *watcher)
{
	bool is_first;

	lock_take(&waiters->lock);
	is_first = waiters->exclusive_watchers.next == &watcher->node;
	lock_drop(&waiters->lock);
	return is_first;
}

bool wait_queue_is_empty(struct wait_queue *waiters)
{
	bool is_empty;

	lock_take(&waiters->lock);
	is_empty = list_is_empty(&waiters->watchers) && list_is_empty(&waiters->exclusive_watchers);
	lock_drop(&waiters->lock);
	return is_empty;
}
