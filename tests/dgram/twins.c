/* The filter that matches a mirrored datagram's two copies. */
#include "dgram/twins.h"

#include "harness/harness.h"

#define BEAT 42

/* Returns whether the application gets it. */
static bool arrive(struct twins *twins, bool from_kernel)
{
	const bool is_second = twins_is_second(twins, BEAT, from_kernel);

	twins_note(twins, BEAT, from_kernel);
	return !is_second;
}

TEST_IN_C(Twins, LostCopiesOfAHeartbeatAreForgottenWhileItGoesOn)
{
	for (int kernel = 0; kernel < 2; kernel++) {
		struct twins *twins = twins_create(0);

		for (int i = 0; i < 5; i++)
			CHECK(arrive(twins, !kernel));
		for (uint64_t now = 0; now < SECOND; now += 10 * MILLISECOND) {
			CHECK(arrive(twins, !kernel));
			CHECK(!arrive(twins, kernel));
			twins_found_empty(twins, kernel, now);
		}
		for (int i = 0; i < 10; i++)
			CHECK(arrive(twins, kernel));
		twins_free(twins);
	}
}

TEST_IN_C(Twins, ACopyIsAwaitedForAsLongAsItsPathHasABacklog)
{
	struct twins *twins = twins_create(0);

	CHECK(arrive(twins, false));
	twins_found_empty(twins, true, 0);
	CHECK(arrive(twins, false));
	twins_found_empty(twins, true, MILLISECOND);
	for (uint64_t now = 0; now < 10 * SECOND; now += SECOND)
		twins_found_empty(twins, false, now);
	CHECK(!arrive(twins, true));
	CHECK(!arrive(twins, true));
	CHECK(arrive(twins, true));
	twins_free(twins);
}
