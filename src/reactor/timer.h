/*
 * Work that is due when something has lain idle. There is no thread for it: it is done by a thread
 * that sleeps in Shunt or sees to a socket's upkeep. All timers have one period, so they form a
 * queue.
 */
#pragma once

#include "base/clock.h"
#include "base/list.h"

#define TIMER_PERIOD (800 * MILLISECOND)

struct timer {
	struct list node;
	_Atomic uint64_t due; /* 0 unless it is running */
	/* Called with no lock held, perhaps just after a stop: the owner must live in a pool. */
	void (*expire)(struct timer *timer);
};

/* These may be called with any lock held. The first leaves a running timer as it is. */
void timer_start(struct timer *timer, void (*expire)(struct timer *timer));
void timer_stop(struct timer *timer);

/* When the next is due, or FOREVER. */
uint64_t timers_next(void);
/* With no socket's lock held: runs a few of those that are due. */
void timers_run(uint64_t now);
