/* When a reader looks less often, given writers of known habits. The times are not measured. */
#include "ring/pace.h"

#include "harness/check.h"

#define MESSAGE 64
#define LOOKS 100000

/* The share of the time, in percent, that the reader spends pacing a writer with those gaps. */
static uint64_t paced_share(uint64_t chased_gap, uint64_t free_gap)
{
	struct pace pace = { 0 };
	uint64_t now = SECOND, position = 0, paced = 0;

	for (int look = 0; look < LOOKS; look++) {
		const uint64_t time = pace.on ? PACE_INTERVAL : chased_gap;

		paced += pace.on ? time : 0;
		position += MESSAGE * (pace.on ? PACE_INTERVAL / free_gap : 1);
		now += time;
		pace_learn(&pace, position, now);
	}
	return 100 * paced / (now - SECOND);
}

TEST_IN_C(Pace, StaysOnWhileItSpeedsTheWriterUp)
{
	CHECK(paced_share(250, 25) >= 99);
}

TEST_IN_C(Pace, LeavesAFeedAtItsOwnRateAlone)
{
	CHECK_EQ(paced_share(250, 250), 0);
	CHECK_EQ(paced_share(10 * MICROSECOND, 25), 0);
}

TEST_IN_C(Pace, EndsWhenTheReaderAnswersOrTheWriterStops)
{
	struct pace answered = { .on = true }, stopped = { .on = true };

	this_thread.has_sent = true;
	pace_note(&answered, MESSAGE);
	pace_reset(&stopped);
	CHECK(!answered.on && !stopped.on);
}
