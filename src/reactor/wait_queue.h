/*
 * Tells whoever waits on an object to look at it again. A signal carries no state: readiness always
 * comes from the object itself.
 */
#pragma once

#include "base/list.h"
#include "base/lock.h"

struct watcher {
	struct list node;
	/* Runs under the wait queue's lock, on any thread, and may take only the wait layer's
	 * locks. */
	void (*notify)(struct watcher *watcher);
	/* Of those that set this, only the first is told. When it leaves, the next is. */
	bool exclusive;
};

struct wait_queue {
	struct lock lock;
	struct list watchers, exclusive_watchers;
};

void wait_queue_init(struct wait_queue *waiters);
void wait_queue_add(struct wait_queue *waiters, struct watcher *watcher);
/* Once this returns, the watcher's notify is not running. Harmless if it was not watching. */
void wait_queue_remove(struct wait_queue *waiters, struct watcher *watcher);
/* May be called with any transport or stream lock held. */
void wait_queue_wake(struct wait_queue *waiters);
/* Whether it is the exclusive watcher that would be told. */
bool wait_queue_is_first(struct wait_queue *waiters, const struct watcher *watcher);
bool wait_queue_is_empty(struct wait_queue *waiters);
