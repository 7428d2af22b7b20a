#include "ring/placement.h"

#include <errno.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <string.h>

#include "base/log.h"
#include "base/sys.h"

#define MAX_NODES 1024

static void note(const char *option, long error)
{
	if (error)
		log_error("%s had no effect: %s", option, strerrordesc_np((int)-error));
}

static long prefer_node(void *memory, size_t size, size_t node)
{
	unsigned long mask[MAX_NODES / LONG_WIDTH] = { 0 };

	mask[node / LONG_WIDTH] = 1UL << (node % LONG_WIDTH);
	/* The kernel reads one bit fewer than it is told. */
	return sys_call(SYS_mbind, memory, size, MPOL_PREFERRED, mask, MAX_NODES + 1, MPOL_MF_MOVE);
}

static long prefault(char *memory, size_t size)
{
	const long error = sys_call(SYS_madvise, memory, size, MADV_POPULATE_WRITE);

	if (error != -EINVAL)
		return error;
	/* An older kernel. The peer may be writing already, so each write must change nothing. */
	for (size_t offset = 0; offset < size; offset += SMALLEST_PAGE)
		atomic_fetch_or_explicit((volatile _Atomic uint32_t *)(void *)(memory + offset), 0,
					 memory_order_relaxed);
	return 0;
}

void memory_tune(void *memory, size_t size)
{
	const bool huge = wants_huge_pages(size);

	/* Placement first, since it governs the faults that follow. */
	if (config.memory.numa_node >= 0 && config.valid)
		note("memory.numa_node",
		     prefer_node(memory, size, (size_t)config.memory.numa_node));
	if (huge)
		sys_call(SYS_madvise, memory, size, MADV_HUGEPAGE);
	if (config.memory.prefault || huge)
		note("memory.prefault", prefault(memory, size));
	/* Most systems ignore the advice above for shared memory, but grant this request. */
	if (huge)
		note("memory.huge_pages", sys_call(SYS_madvise, memory, size, MADV_COLLAPSE));
}
