#include "ring/resident.h"

#include "base/at_fork.h"
#include "base/clock.h"
#include "base/lock.h"
#include "base/user_memory.h"
#include "config/config.h"

#define MAX_RANGES 64
#define BUDGET (160 * MIB)
/* Most connections that end sooner would never have used the pages. */
#define FIRST_DELAY (2 * MILLISECOND)
/* In steps, since the thread may be taking its CPU from one that spins. */
#define STEP (64 * KIB)
#define STEP_PAUSE (100 * MICROSECOND)

struct range {
	const char *start;
	size_t size, filled;
	uint64_t due;
};

/* It comes after every other lock, and is held while pages are touched. */
static struct lock lock;
static struct range ranges[MAX_RANGES];
static size_t count, total;

void resident_add(void *memory, size_t size)
{
	if (!config.control.thread)
		return;
	lock_take(&lock);
	if (count < MAX_RANGES && size <= BUDGET - total) {
		ranges[count++] = (struct range){ memory, size, 0, clock_now() + FIRST_DELAY };
		total += size;
	}
	lock_drop(&lock);
}

void resident_forget(void *memory, size_t size)
{
	if (!config.control.thread)
		return;
	lock_take(&lock);
	for (size_t i = count; i-- > 0;) {
		if ((uintptr_t)ranges[i].start - (uintptr_t)memory >= size)
			continue;
		total -= ranges[i].size;
		ranges[i] = ranges[--count];
	}
	lock_drop(&lock);
}

bool resident_covers(const void *address)
{
	bool covers = false;

	if (!config.control.thread)
		return false;
	lock_take(&lock);
	for (size_t i = 0; i < count; i++)
		covers |= (uintptr_t)address - (uintptr_t)ranges[i].start < ranges[i].size;
	lock_drop(&lock);
	return covers;
}

/* A read is enough: shared memory keeps no account of writes, so the page is mapped for them too.
 */
uint64_t resident_fill(uint64_t now)
{
	struct range *next = NULL;

	lock_take(&lock);
	for (struct range *range = ranges; range < ranges + count; range++)
		if (range->filled < range->size && (!next || range->due < next->due))
			next = range;
	if (next && now >= next->due) {
		const size_t size = min_size(next->size - next->filled, STEP);

		user_touch_pages(next->start + next->filled, size, false);
		next->filled += size;
		now = clock_now() + STEP_PAUSE;
	} else {
		now = next ? next->due : FOREVER;
	}
	lock_drop(&lock);
	return now;
}

static void reset_in_child(void)
{
	lock_reset(&lock);
	count = total = 0;
}
AT_FORK(reset_in_child);
