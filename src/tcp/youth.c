/*
 * When a connection is worth an offer, as the process's earlier ones suggest. One that ends soon
 * after has paid for an upgrade and gained nothing, so where that keeps happening, offers wait
 * until they would be a small part of the cost. Where they keep being taken up, they do not wait at
 * all.
 */
#include "tcp/internal.h"

/* An upgrade costs about as much processor time as this many calls through the kernel, */
#define UPGRADE_CALLS 32
/* and one that is made at once, within a session, as this many. */
#define PROMPT_UPGRADE_CALLS 8
#define PATIENT_CALLS (8 * UPGRADE_CALLS)
#define MAX_DOUBT 8
#define STREAK_FOR_PROMPTNESS 3

static _Atomic int doubt, streak;

uint32_t youth_calls(void)
{
	const uint32_t calls = config.upgrade.after_calls;

	if (load_relaxed(&streak) == STREAK_FOR_PROMPTNESS)
		return 0;
	return calls && load_relaxed(&doubt) > MAX_DOUBT / 2
		       ? (uint32_t)max_u64(calls, PATIENT_CALLS)
		       : calls;
}

static void step(_Atomic int *count, int change, int most)
{
	const int next = load_relaxed(count) + change;

	if (next >= 0 && next <= most)
		store_relaxed(count, next);
}

void youth_note_end(const struct stream *stream)
{
	uint64_t calls = 0, bytes = 0;
	bool repays_prompt_offer;

	for (enum direction direction = RX; direction <= TX; direction++) {
		const struct direction_stats *stats = &stream->stats->direction[direction];

		calls += stream->side[direction].calls + stats->fast_calls;
		bytes += stream->side[direction].kernel_bytes + stats->fast_bytes;
	}
	repays_prompt_offer = calls >= config.upgrade.after_calls + PROMPT_UPGRADE_CALLS &&
			      load_relaxed(&stream->stats->upgrades) && stream->transport &&
			      !stream->transport->uses_device;
	step(&streak, repays_prompt_offer ? 1 : -load_relaxed(&streak), STREAK_FOR_PROMPTNESS);
	if (calls >= config.upgrade.after_calls + UPGRADE_CALLS ||
	    bytes >= config.upgrade.after_bytes || repays_prompt_offer)
		step(&doubt, -1, MAX_DOUBT);
	else if (calls >= config.upgrade.after_calls)
		step(&doubt, 1, MAX_DOUBT);
}
