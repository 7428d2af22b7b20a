/* When a long spin gives way. The times are given, not measured. */
#include "wait/crowding.h"

#include "harness/check.h"

#define SLICE (3 * MILLISECOND)

static bool gives_way(uint64_t now)
{
	uint64_t resume;

	return crowding_holds(now, &resume);
}

TEST_IN_C(Crowding, IsNotShownByInterruptsOrAGapNowAndThen)
{
	for (uint64_t now = SECOND; now < 2 * SECOND; now += MILLISECOND)
		CHECK(!crowding_note(now, now + 100 * MICROSECOND));
	for (uint64_t now = 2 * SECOND; now < 10 * SECOND; now += 100 * MILLISECOND)
		CHECK(!crowding_note(now, now + SLICE));
	CHECK(!gives_way(10 * SECOND));
}

TEST_IN_C(Crowding, IsShownByTwoSlicesAndPassesWithTheRival)
{
	uint64_t resume = 0;

	CHECK(!crowding_note(SECOND, SECOND + SLICE));
	CHECK(crowding_note(SECOND + 2 * SLICE, SECOND + 3 * SLICE));
	CHECK(crowding_holds(SECOND + 3 * SLICE, &resume));
	CHECK(resume > SECOND + 3 * SLICE && resume < SECOND + 100 * MILLISECOND);
	CHECK(!gives_way(resume));
}

TEST_IN_C(Crowding, CostsFewSlicesBesideARivalThatStays)
{
	unsigned int lost = 0;

	for (uint64_t now = SECOND; now < 60 * SECOND; now += 2 * SLICE) {
		if (gives_way(now))
			continue;
		crowding_note(now, now + SLICE);
		lost++;
	}
	CHECK(lost > 2 && lost <= 24);
	CHECK(!gives_way(100 * SECOND));
}
