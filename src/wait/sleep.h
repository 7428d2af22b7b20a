/*
 * Threads that sleep in a wait. One of them leads: it alone sleeps on the reactor, and its handlers
 * wake the rest. A thread needs a descriptor of Shunt's only while it leads or sleeps on kernel
 * ones.
 */
#pragma once

#include <poll.h>
#include <signal.h>

#include "base/list.h"

/* A sleeper adds this many entries behind the caller's descriptors. */
#define SLEEP_EXTRA_FDS 2

struct sleeper {
	struct list node;
	_Atomic int state;
	_Atomic uint32_t poll_steps; /* odd while it may be in ppoll */
	struct waker *waker;
	/* Unlike the node, which its neighbours change, these are the thread's own. */
	bool joined, in_reactor;
	/*
	 * A library that fakes the clock may also scale the timeout of poll and its kin, so a sleep
	 * until `scaled_deadline` goes through it, and is `expired` when it says so. Others go
	 * round it.
	 */
	bool faked, expired;
	uint64_t scaled_deadline;
};

void sleeper_join(struct sleeper *sleeper);
void sleeper_leave(struct sleeper *sleeper);

/* Wakes from here on cut the next sleep short. Call it before the last look at the condition. */
void sleeper_prepare(struct sleeper *sleeper);
/*
 * Sleeps until woken, the deadline, a signal or an event on one of the descriptors. Returns whether
 * any of those may be ready, or -EINTR. A cancellation point.
 */
int sleeper_sleep(struct sleeper *sleeper, struct pollfd *fds, size_t count, uint64_t deadline,
		  const sigset_t *mask);
/* Safe in a signal handler. */
void sleeper_wake(struct sleeper *sleeper);

/* After an upkeep: runs the timers that are due, and has the leader wake for new ones. */
void sleepers_tend_timers(void);
/* Closes the descriptors that are kept for later sleepers. */
void sleepers_close_spares(void);
/*
 * Makes all sleepers take up Shunt's descriptors afresh, after one has moved. Returns once they are
 * done with the old number: ppoll looks its numbers up again when it wakes, and could sleep on.
 */
void sleepers_wake_all(void);
