/* The one way to wait, for blocking calls, poll, select and epoll: spin, arm, look again, sleep. */
#pragma once

#include "base/sys.h"
#include "base/user_memory.h"
#include "reactor/pollable.h"
#include "wait/sleep.h"

enum look {
	LOOK_MEMORY,
	LOOK_KERNEL, /* at kernel descriptors too */
	LOOK_ARM, /* the last before a sleep: watch the wait queues and arm what they belong to */
};

struct waiter {
	/*
	 * Returns the wait's result, or 0 to go on. Passes `query` to the pollables that it asks.
	 */
	int (*look)(struct waiter *waiter, enum look look);
	/* Stops watching wait queues. */
	void (*unwatch)(struct waiter *waiter);
	/* The thread is being cancelled: drops whatever else the call holds. */
	void (*abandon)(struct waiter *waiter);
	uint64_t timeout;
	/* Set from the timeout by the first wait_run(), and kept by later ones. */
	uint64_t deadline;
	const sigset_t *mask; /* in force while waiting, or NULL */
	/* Kernel descriptors to sleep on, with room for SLEEP_EXTRA_FDS more. */
	struct pollfd *fds;
	size_t fd_count;
	/* A read or write of one socket, which was just tried and resumes after a stop signal. */
	bool is_transfer;
	/* The kernel may bring it data while a fast path is open, as with datagrams. */
	bool expects_kernel;
	/* Any such waiter can take what it waits for in place of the others, so one is woken. */
	bool exclusive;
	bool slept;
	struct poll_query query;
	struct sleeper sleeper;
};

struct wait_watch {
	struct watcher watcher;
	struct waiter *waiter;
};

/*
 * Returns what look() did, 0 at the deadline, or -EINTR. The signal's handler has not run yet: it
 * does at thread_leave(), and then wait_deliver_masked() is due. A cancellation point.
 */
int wait_run(struct waiter *waiter);

/* A call with a bad mask is left to the kernel, which refuses it at once. */
static inline bool wait_can_read_mask(const sigset_t *mask)
{
	return likely(!mask) || user_can_read(mask, SYS_SIGSET_SIZE);
}

/* Wakes the waiter at the wait queue's signals. Harmless if it already watches. */
void wait_watch(struct waiter *waiter, struct wait_watch *watch, struct wait_queue *waiters);
void wait_unwatch(struct wait_watch *watch, struct wait_queue *waiters);

/* Whether this thread is due a look at kernel descriptors. */
bool wait_is_stale(uint64_t now);
/* Runs the reactor if this thread may have missed something there. Returns whether it did. */
bool wait_refresh(void);
/* When this thread last had cause to look at kernel descriptors. */
extern THREAD_LOCAL uint64_t last_refresh;

/*
 * Runs the handlers of signals that only the wait's own mask lets through. Returns whether any ran.
 */
bool wait_deliver_masked(const sigset_t *mask);
