/* The filter that matches a mirrored datagram's two copies. */
#include "udp/dup_filter.h"

#include "harness/harness.h"

#define BEAT 42

/* Returns whether the application gets it. */
static bool arrive(struct dup_filter *dup_filter, bool from_kernel)
{
	const bool is_second = dup_filter_is_second(dup_filter, BEAT, from_kernel);

	dup_filter_note(dup_filter, BEAT, from_kernel);
	return !is_second;
}

TEST_IN_C(DupFilter, LostCopiesOfAHeartbeatAreForgottenWhileItGoesOn)
{
	for (int kernel = 0; kernel < 2; kernel++) {
		struct dup_filter *dup_filter = dup_filter_create(0);

		for (int i = 0; i < 5; i++)
			CHECK(arrive(dup_filter, !kernel));
		for (uint64_t now = 0; now < SECOND; now += 10 * MILLISECOND) {
			CHECK(arrive(dup_filter, !kernel));
			CHECK(!arrive(dup_filter, kernel));
			dup_filter_found_empty(dup_filter, kernel, now);
		}
		for (int i = 0; i < 10; i++)
			CHECK(arrive(dup_filter, kernel));
		dup_filter_free(dup_filter);
	}
}

TEST_IN_C(DupFilter, ACopyIsAwaitedForAsLongAsItsPathHasABacklog)
{
	struct dup_filter *dup_filter = dup_filter_create(0);

	CHECK(arrive(dup_filter, false));
	dup_filter_found_empty(dup_filter, true, 0);
	CHECK(arrive(dup_filter, false));
	dup_filter_found_empty(dup_filter, true, MILLISECOND);
	for (uint64_t now = 0; now < 10 * SECOND; now += SECOND)
		dup_filter_found_empty(dup_filter, false, now);
	CHECK(!arrive(dup_filter, true));
	CHECK(!arrive(dup_filter, true));
	CHECK(arrive(dup_filter, true));
	dup_filter_free(dup_filter);
}
