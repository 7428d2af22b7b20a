#include <linux/mempolicy.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sys.h"
#include "config/config.h"
#include "harness/harness.h"
#include "ring/memory.h"
#include "ring/placement.h"

#define SIZE (4 * MIB)
#define MARK 0x5a

/* Shared as a ring is, with a byte already written by the peer. */
static char *tuned_ring(void)
{
	char *ring = memory_map(SIZE, MUST(sys_memfd("ring", SIZE)));

	CHECK(ring);
	ring[0] = MARK;
	memory_tune(ring, SIZE);
	CHECK_EQ(ring[0], MARK);
	return ring;
}

/* A field of the ring's entry in smaps, in bytes. */
static size_t ring_usage(const char *field)
{
	FILE *smaps = fopen("/proc/self/smaps", "r");
	bool in_ring = false;
	char line[512];

	CHECK(smaps);
	while (fgets(line, sizeof(line), smaps)) {
		in_ring |= strstr(line, "/memfd:ring") != NULL;
		if (in_ring && strncmp(line, field, strlen(field)) == 0) {
			fclose(smaps);
			return strtoul(line + strlen(field), NULL, 10) * KIB;
		}
	}
	CASE_FAIL("no %s", field);
}

static long placement_of(const char *address, unsigned long *nodes)
{
	int mode = 0;

	if (sys_call(SYS_get_mempolicy, &mode, nodes, 64, address, MPOL_F_ADDR))
		case_skip("no NUMA calls here");
	return mode;
}

TEST_IN_C(Memory, IsLeftAloneByDefault)
{
	unsigned long nodes = 0;
	const char *ring = tuned_ring();

	CHECK(ring_usage("Rss:") < SIZE);
	CHECK_EQ(placement_of(ring, &nodes), MPOL_DEFAULT);
}

TEST_IN_C(Memory, PrefaultMakesEveryPageResident)
{
	config.memory.prefault = true;
	tuned_ring();
	CHECK_EQ(ring_usage("Rss:"), SIZE);
}

TEST_IN_C(Memory, TheNodeIsPreferred)
{
	unsigned long nodes = 0;

	config.valid = true;
	config.memory.numa_node = 0;
	CHECK_EQ(placement_of(tuned_ring() + SIZE - 1, &nodes), MPOL_PREFERRED);
	CHECK_EQ(nodes, 1);
}
