#include "wait/crowding.h"

/* Longer than an interrupt or a thread that soon sleeps again, and shorter than a time slice. */
#define SHORTEST_GAP (500 * MICROSECOND)
/* Two gaps mean a rival if the thread ran for no more than so many times the shorter between. */
#define RUN_PER_GAP 4
#define FIRST_PAUSE (16 * MILLISECOND)
/* Each new try costs a few messages a time slice each. */
#define LONGEST_PAUSE (16 * SECOND)
/* After this, a crowd of idle threads would only go on disturbing each other. */
#define LONGEST_RESUMED_PAUSE (300 * MILLISECOND)

static THREAD_LOCAL struct {
	uint64_t last_gap, last_gap_end;
	uint64_t pause, pause_end;
} history;

bool crowding_note(uint64_t before, uint64_t now)
{
	const uint64_t gap = now - before;
	bool has_rival, is_relapse;

	if (likely(gap < SHORTEST_GAP))
		return false;
	has_rival = before - history.last_gap_end <= RUN_PER_GAP * min_u64(gap, history.last_gap);
	history.last_gap = gap;
	history.last_gap_end = now;
	if (!has_rival)
		return false;
	/* The rivals give way too, and come back in their own time. */
	is_relapse = now < history.pause_end + 4 * history.pause;
	history.pause = is_relapse ? min_u64(4 * history.pause, LONGEST_PAUSE) : FIRST_PAUSE;
	history.pause_end = now + history.pause;
	return true;
}

bool crowding_holds(uint64_t now, uint64_t *resume)
{
	if (likely(now >= history.pause_end))
		return false;
	*resume = history.pause <= LONGEST_RESUMED_PAUSE ? history.pause_end : 0;
	return true;
}
