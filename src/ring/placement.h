/* Gives effect to the memory.* options. */
#pragma once

#include "config/config.h"

#define SMALLEST_HUGE_PAGE (2 * MIB)

static inline bool wants_huge_pages(size_t size)
{
	return config.memory.huge_pages && size >= SMALLEST_HUGE_PAGE;
}

/*
 * Call it on each fresh, page-aligned mapping of a ring, before touching or registering it. It
 * keeps the contents, never fails, and makes no system call when the options have their defaults.
 */
void memory_tune(void *memory, size_t size);
