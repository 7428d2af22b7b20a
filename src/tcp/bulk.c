#include "tcp/bulk.h"

#include "base/clock.h"

#if defined(__x86_64__)
#include <emmintrin.h>

#define LINE ((size_t)64)
/* One copy in this many is made the slower way, to see whether it still is. */
#define TRIAL_GAP 128

static void copy_past_cache(uint8_t *to, const char *from, size_t size)
{
	const size_t lead = min_size(-(uintptr_t)to % LINE, size);
	const size_t end = lead + (size - lead) / LINE * LINE;

	memcpy(to, from, lead);
	for (size_t at = lead; at < end; at += sizeof(__m128i))
		_mm_stream_si128((__m128i *)(void *)(to + at),
				 _mm_loadu_si128((const __m128i *)(const void *)(from + at)));
	memcpy(to + end, from + end, size - end);
}

static void copy_parts_past_cache(struct cursor *cursor, uint8_t *to, size_t size)
{
	for (size_t run; (run = size) != 0; to += run, size -= run) {
		const char *from = cursor_take(cursor, &run);

		copy_past_cache(to, from, run);
	}
	/* A release does not order these stores. */
	_mm_sfence();
}

static NOINLINE bool read_past_cache(struct cursor *cursor, uint8_t *to, size_t size)
{
	USER_ACCESS(copy_parts_past_cache(cursor, to, size));
}

/* A page fault or an interrupt only ever adds time, so a rise is believed slowly. */
static void learn(uint32_t *cost, uint64_t sample)
{
	const uint64_t ceiling = *cost ? *cost + *cost / 4 + 1 : MILLISECOND;

	*cost = (uint32_t)min_u64(min_u64(sample + 1, ceiling), MILLISECOND);
}

bool bulk_copy(struct bulk *bulk, struct cursor *cursor, uint8_t *to, size_t size)
{
	/* By a clear margin, because the reader then has to go to memory too. */
	const bool pays = 3 * bulk->cost[true] < 2 * bulk->cost[false] && bulk->cost[true];
	const bool past_cache = ++bulk->copies % TRIAL_GAP ? pays : !pays;
	const uint64_t start = clock_now();
	const bool whole = (past_cache ? read_past_cache : cursor_read)(cursor, to, size);

	learn(&bulk->cost[past_cache], (clock_now() - start) * BULK_SIZE / size);
	return whole;
}
#else
bool bulk_copy(struct bulk *bulk, struct cursor *cursor, uint8_t *to, size_t size)
{
	(void)bulk;
	return cursor_read(cursor, to, size);
}
#endif
