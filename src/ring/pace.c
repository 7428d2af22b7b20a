#include "ring/pace.h"

/* Finds further apart than this, or larger, are not held up by the looks. */
#define RUN_GAP (3 * MICROSECOND / 2)
#define LARGE_BATCH 16384
#define UNPACED_FINDS 16
/* After these the writer's own rate is measured again. */
#define PACED_FINDS 1024
/* The writer needs an interval or two to win back the lines that the reader had fetched ahead. */
#define STRIKES 3
#define MAX_BACKOFF 65536

static void start_run(struct pace *pace)
{
	pace->on = false;
	pace->finds = 1;
	pace->run_bytes = pace->position;
	pace->run_time = pace->found;
}

/* By at least a quarter. */
static bool is_faster(const struct pace *pace, uint64_t bytes, uint64_t time)
{
	return time < MILLISECOND && 4 * bytes * pace->run_time >= 5 * pace->run_bytes * time;
}

void pace_learn(struct pace *pace, uint64_t position, uint64_t now)
{
	const uint64_t bytes = position - pace->position, time = now - pace->found;

	pace->position = position;
	pace->found = now;
	if (pace->on && is_faster(pace, bytes, time)) {
		pace->backoff = pace->strikes = 0;
		if (++pace->finds == PACED_FINDS)
			start_run(pace);
	} else if (pace->on) {
		if (++pace->strikes < STRIKES)
			return;
		pace->backoff = (uint32_t)min_u64(2 * pace->backoff + UNPACED_FINDS, MAX_BACKOFF);
		start_run(pace);
	} else if (!pace->finds || time > RUN_GAP || bytes >= LARGE_BATCH) {
		start_run(pace);
	} else if (++pace->finds > UNPACED_FINDS + pace->backoff) {
		pace->run_bytes = position - pace->run_bytes;
		pace->run_time = now - pace->run_time;
		pace->finds = pace->strikes = 0;
		pace->on = true;
	}
}
