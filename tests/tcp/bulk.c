/* Large copies into a ring. */
#include "tcp/bulk.h"

#include "harness/check.h"
#include "harness/pattern.h"

#define GUARD 128

TEST_IN_C(Bulk, CopiesExactlyItsBytesEitherWay)
{
	static uint8_t from[2 * BULK_SIZE], to[2 * BULK_SIZE + 3 * GUARD];
	uint64_t state = 1;

	for (int round = 0; round < 400; round++) {
		const size_t size = BULK_SIZE + random_below(&state, BULK_SIZE);
		const size_t cut = random_size(&state, size),
			     at = GUARD + random_below(&state, GUARD);
		const struct iovec parts[] = { { from, cut },
					       { NULL, 0 },
					       { from + cut, size - cut } };
		struct cursor cursor = { parts, 0 };
		/* Costs that leave no doubt which way is to be taken. */
		struct bulk bulk = { .cost = { round % 2 ? 1000 : 1, 100 } };

		pattern_fill(from, size, state, 0);
		memset(to, 0, sizeof(to));
		bulk_copy(&bulk, &cursor, to + at, size);
		pattern_check(to + at, size, state, 0);
		for (size_t i = 1; i <= GUARD; i++)
			CHECK(!to[at - i] && !to[at + size + i - 1]);
	}
}
