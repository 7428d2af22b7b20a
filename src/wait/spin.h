/* How long this thread should spin, learnt from how its recent waits ended. */
#pragma once

#include "base/clock.h"

/* Catches the answer of a peer that is spinning, and costs less than going to sleep. */
#define SHORTEST_SPIN (2 * MICROSECOND)

struct spin_history {
	uint8_t halvings;
	bool is_watched; /* for a gap after `last_reading` */
	/* Short sleeps until the next full-length spin, and how many there were last time. */
	uint16_t probe_gap, until_probe;
	bool probing;
	uint64_t last_reading;
};

extern THREAD_LOCAL struct spin_history spin_history;

/* For a wait that may spin for up to `limit`. */
uint64_t spin_budget(uint64_t limit);
/*
 * The wait that began at `start` had to sleep; `answered` if it did not end by timeout or signal.
 */
void spin_missed(uint64_t limit, uint64_t start, bool answered);
void spin_recover(void);

/* A thread that loses its CPU tends to find its answer on return, before it reads the clock. */
static inline void spin_watch_for_gap(uint64_t now)
{
	spin_history.is_watched = true;
	spin_history.last_reading = now;
}

/* Whether recent spins ended with what they waited for. */
static inline bool spin_is_paying(void)
{
	return !spin_history.halvings;
}

/* Notes whether a spin ended with what it waited for. */
static inline void spin_hit(bool has_hit)
{
	if (unlikely(spin_history.halvings || spin_history.is_watched || spin_history.probe_gap) &&
	    has_hit)
		spin_recover();
}
