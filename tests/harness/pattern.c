#include <inttypes.h>
#include <string.h>

#include "harness/harness.h"

#define GOLDEN_RATIO UINT64_C(0x9e3779b97f4a7c15)

static uint64_t scramble(uint64_t value)
{
	value = (value ^ (value >> 32)) * GOLDEN_RATIO;
	value = (value ^ (value >> 29)) * GOLDEN_RATIO;
	return value ^ (value >> 32);
}

uint64_t random_next(uint64_t *state)
{
	*state += GOLDEN_RATIO;
	return scramble(*state);
}

size_t random_below(uint64_t *state, size_t limit)
{
	return random_next(state) % limit;
}

size_t random_size(uint64_t *state, size_t limit)
{
	const size_t bits = 64 - (size_t)__builtin_clzl(limit);

	return 1 + random_below(state, ((limit - 1) >> random_below(state, bits)) + 1);
}

void pattern_fill(void *buffer, size_t size, uint64_t seed, uint64_t position)
{
	const uint64_t base = scramble(seed + GOLDEN_RATIO);
	uint8_t *next = buffer;

	while (size) {
		const uint64_t word = scramble(base + position / sizeof(word));
		const size_t skip = position % sizeof(word);
		size_t count = sizeof(word) - skip;

		if (count == sizeof(word) && size >= count) {
			memcpy(next, &word, sizeof(word));
		} else {
			count = count < size ? count : size;
			memcpy(next, (const uint8_t *)&word + skip, count);
		}
		next += count;
		position += count;
		size -= count;
	}
}

void pattern_check(const void *buffer, size_t size, uint64_t seed, uint64_t position)
{
	const uint8_t *actual = buffer;
	uint8_t expected[1024];

	for (size_t done = 0; done < size; done += sizeof(expected)) {
		const size_t count =
			size - done < sizeof(expected) ? size - done : sizeof(expected);
		size_t at = 0;

		pattern_fill(expected, count, seed, position + done);
		if (!memcmp(actual + done, expected, count))
			continue;
		while (actual[done + at] == expected[at])
			at++;
		/* Its neighbours tell a lost byte from a repeated one. */
		pattern_fill(expected, 3, seed, position + done + at - 1);
		CASE_FAIL("stream %" PRIu64 ": byte %" PRIu64
			  " (%zu of the %zu just read) is %02x, and not as in %02x [%02x] %02x",
			  seed, position + done + at, done + at, size, actual[done + at],
			  expected[0], expected[1], expected[2]);
	}
}
