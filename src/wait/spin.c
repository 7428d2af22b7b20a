#include "wait/spin.h"

#include "base/clock.h"
#include "base/thread.h"
#include "wait/crowding.h"

/* Two ends that both sleep see each other's answers at most this late, with time to wake each. */
#define WAKING_TIME (200 * MICROSECOND)
#define MAX_PROBE_GAP 256

THREAD_LOCAL struct spin_history spin_history;

uint64_t spin_budget(uint64_t limit)
{
	const bool peer_is_waking = this_thread.has_woken;

	this_thread.has_woken = false;
	/* What was learnt while the thread gave way does not hold for the core that it has now. */
	if (limit == FOREVER)
		spin_history = (struct spin_history){ 0 };
	if (limit == FOREVER || spin_history.probing)
		return limit;
	if (limit >> spin_history.halvings > SHORTEST_SPIN)
		return limit >> spin_history.halvings;
	return peer_is_waking ? 0 : min_u64(limit, SHORTEST_SPIN);
}

void spin_recover(void)
{
	if (spin_history.is_watched)
		crowding_note(spin_history.last_reading, clock_now());
	spin_history.is_watched = false;
	spin_history.halvings = spin_history.probing ? 0 : spin_history.halvings / 2;
	spin_history.probing = false;
	if (!spin_history.halvings)
		spin_history.probe_gap /= 2;
}

/*
 * A short sleep hints that spinning would pay if both ends did it. That is tried at growing
 * intervals, so that it costs little where it never does, as on a crowded machine.
 */
void spin_missed(uint64_t limit, uint64_t start, bool answered)
{
	if (limit >> spin_history.halvings > SHORTEST_SPIN)
		spin_history.halvings++;
	spin_history.probing = false;
	if (!answered || clock_now() - start > clock_add(limit, WAKING_TIME))
		return;
	if (spin_history.until_probe) {
		spin_history.until_probe--;
		return;
	}
	spin_history.probing = true;
	spin_history.until_probe = spin_history.probe_gap;
	spin_history.probe_gap = (uint16_t)min_u64(2U * spin_history.probe_gap + 1, MAX_PROBE_GAP);
}
