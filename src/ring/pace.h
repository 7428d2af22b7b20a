/*
 * Keeps a reader from chasing a writer that sends as fast as it can. Each look at the tail takes
 * its cache line away, and the writer's next commit waits to get it back; a reader that keeps up
 * makes every message pay that. So when small messages stream in, the reader tries looking less
 * often, and keeps to that only while it makes the writer faster. A feed that comes at its own
 * rate is left alone, and a thread that answers what it reads is never held up.
 */
#pragma once

#include "base/clock.h"
#include "base/thread.h"

#define PACE_INTERVAL (4 * MICROSECOND)

/*
 * The writer's side of it: in a run of small writes it fetches the lines this far ahead, which the
 * reader still has. Lines further on would be taken back by the reader's own prefetcher.
 */
#define SMALL_WRITE 256
#define WRITE_AHEAD (3 * CACHE_LINE)

/* A blocking read spins this long before it sets up a wait: enough for another core to answer. */
#define LINGER_TURNS 48
#define LINGER_TIME (2 * MICROSECOND)

struct pace {
	uint64_t position; /* the ring's end at the last find */
	uint64_t found;	   /* and its time */
	/* Where and when the present run of finds began; while pacing, the last run's extent. */
	uint64_t run_bytes, run_time;
	uint32_t finds;	  /* in this run; 0 if there is none */
	uint32_t backoff; /* finds added to a run, since earlier trials gained nothing */
	uint32_t strikes; /* paced finds in a row that showed no gain */
	bool on;
};

static inline void pace_reset(struct pace *pace)
{
	if (unlikely(pace->on)) {
		pace->on = false;
		pace->finds = 0;
	}
}

/* Before a look at the tail, with nothing left to read. */
static inline void pace_wait(const struct pace *pace)
{
	while (unlikely(pace->on) && !this_thread.has_sent &&
	       clock_now() - pace->found < PACE_INTERVAL)
		cpu_relax();
}

void pace_learn(struct pace *pace, uint64_t position, uint64_t now);

/* A look found that the ring now ends at `position`. */
static inline void pace_note(struct pace *pace, uint64_t position)
{
	if (likely(this_thread.has_sent)) {
		this_thread.has_sent = pace->on = false;
		pace->finds = 0;
		pace->position = position;
	} else {
		pace_learn(pace, position, clock_now());
	}
}
