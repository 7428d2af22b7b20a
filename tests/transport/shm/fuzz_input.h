/* What the two libFuzzer targets for shared memory have in common. */
#pragma once

#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

struct input {
	const uint8_t *data;
	size_t size;
};

static inline uint16_t take(struct input *input)
{
	const size_t count = min_size(sizeof(uint16_t), input->size);
	uint16_t value = 0;

	memcpy(&value, input->data, count);
	input->data += count;
	input->size -= count;
	return value;
}

/* Out of line, so that a stack trace shows which check failed. */
static NOINLINE void must(bool holds)
{
	if (!holds)
		abort();
}
