/*
 * When a connection is worth an offer. One that ends soon after has paid for an upgrade and gained
 * nothing, so where that keeps happening, offers wait until they would be a small part of the cost.
 */
#include "tcp/internal.h"

/* An upgrade costs about as much processor time as this many calls through the kernel. */
#define UPGRADE_CALLS 32
#define PATIENT_CALLS (8 * UPGRADE_CALLS)
#define MAX_DOUBT 8

static _Atomic int doubt;

uint32_t youth_calls(void)
{
	const uint32_t calls = config.upgrade.after_calls;

	return calls && load_relaxed(&doubt) > MAX_DOUBT / 2
		       ? (uint32_t)max_u64(calls, PATIENT_CALLS)
		       : calls;
}

void youth_note_end(const struct stream *stream)
{
	const int before = load_relaxed(&doubt);
	uint64_t calls = 0, bytes = 0;

	for (enum direction direction = RX; direction <= TX; direction++) {
		const struct direction_stats *stats = &stream->stats->direction[direction];

		calls += stream->side[direction].calls + stats->fast_calls;
		bytes += stream->side[direction].kernel_bytes + stats->fast_bytes;
	}
	if (calls >= config.upgrade.after_calls + UPGRADE_CALLS ||
	    bytes >= config.upgrade.after_bytes)
		store_relaxed(&doubt, before - (before > 0));
	else if (calls >= config.upgrade.after_calls)
		store_relaxed(&doubt, before + (before < MAX_DOUBT));
}
