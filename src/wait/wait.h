/* The one way to wait, for blocking calls, poll, select and epoll: spin, arm, look again, sleep. */
#pragma once

#include <limits.h>

#include "base/sys.h"
#include "base/user_memory.h"
#include "reactor/pollable.h"
#include "wait/sleep.h"
#include "wait/spin.h"

enum look {
	LOOK_MEMORY,
	LOOK_KERNEL, /* at kernel descriptors too */
	LOOK_ARM, /* the last before a sleep: watch the wait queues and arm what they belong to */
};

/* How far a wait's spin has got. */
struct spin {
	bool is_on;
	unsigned int turn, clock_mask;
	/* The most that the first look suggested. */
	uint64_t limit;
	uint64_t start, now, end, next_kernel_look;
	/* When a thread that has given way to others is to try again, or 0. */
	uint64_t resume;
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
	/* It stands in for a real call: each look is a system call, and none needs the reactor. */
	bool is_plain;
	/* Any such waiter can take what it waits for in place of the others, so one is woken. */
	bool exclusive;
	bool slept;
	struct poll_query query;
	struct spin spin;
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

/* For wait_to_receive(). If spin.is_on afterwards, another turn is due and there is no result. */
int wait_take_turn(struct waiter *waiter, bool looks);

/* From wait_to_receive(): the spin itself has finished the call. */
#define WAIT_RECEIVED INT_MAX

/*
 * As wait_run(), but each turn of the spin first tries `receive`, which returns 1 if it is done, 0
 * to go on spinning, or a negative number if it takes a look. Inline, since the bytes wait for
 * every return.
 */
static ALWAYS_INLINE int wait_to_receive(struct waiter *waiter,
					 int (*receive)(struct waiter *waiter))
{
	waiter->spin.is_on = false;
	waiter->spin.now = clock_now();
	for (;; cpu_relax()) {
		int result;

		waiter->query.spin = 0;
		result = receive(waiter);
		if (likely(result > 0)) {
			spin_hit(waiter->spin.is_on);
			return WAIT_RECEIVED;
		}
		result = wait_take_turn(waiter, result < 0);
		if (!waiter->spin.is_on)
			return result;
	}
}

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
/*
 * Before "nothing is there" is said: whether the control thread's word will do for it, since this
 * thread asks over and over.
 */
bool wait_will_come_back(uint64_t now);
/* When this thread last had cause to look at kernel descriptors. */
extern THREAD_LOCAL uint64_t last_refresh;

/*
 * Runs the handlers of signals that only the wait's own mask lets through. Returns whether any ran.
 */
bool wait_deliver_masked(const sigset_t *mask);
