/*
 * Puts fragments together, in any order, and counts the datagrams that never became whole. The
 * caller does the locking.
 */
#pragma once

#include "transport/rdma/ud/wire.h"

/* So at most 4 MiB, whatever arrives, and no sender can hold all of it. */
#define ASSEMBLY_SLOTS 64
#define ASSEMBLY_SLOTS_EACH 4
/* As for IP in Linux. It is long because it also runs while this process does not. */
#define ASSEMBLY_TIME (30 * SECOND)

/* One sender's stream of datagrams. */
struct numbering {
	uint32_t next;
	/* False until the first datagram of a group's sender, which may have begun long ago. */
	bool known;
};

struct assembly_slot {
	const struct numbering *owner; /* NULL while it is free */
	uint64_t start_time;
	uint32_t sequence, missing;
	uint16_t size, stride;
	uint64_t present[UD_MAX_FRAGMENTS / 64];
};

struct assembly {
	struct assembly_slot slots[ASSEMBLY_SLOTS];
	/* The slots from this one on are free. */
	size_t used;
	uint8_t *memory;
};

/* Maps the memory, so that no datagram is lost for want of it. False in a shortage. */
bool assembly_reserve(struct assembly *assembly);
/*
 * Takes a parsed packet. Returns the datagram's bytes if it is now whole, which last until the next
 * call, and otherwise NULL.
 */
const uint8_t *assembly_add(struct assembly *assembly, const struct numbering *owner,
			    const struct ud_packet *packet, uint64_t now);
/* Drops a sender's fragments, before its numbering is freed. */
void assembly_drop(struct assembly *assembly, const struct numbering *owner);
/* Drops everything, and gives the memory back. */
void assembly_clear(struct assembly *assembly);

/* Notes that all datagrams before that one have been sent. Returns how many were not seen. */
static inline uint32_t numbering_reach(struct numbering *numbering, uint32_t number)
{
	const int32_t gap = numbering->known ? (int32_t)(number - numbering->next) : 0;

	if (gap < 0)
		return 0;
	numbering->next = number;
	numbering->known = true;
	return (uint32_t)gap;
}

/* The same, for a datagram that has arrived whole. */
static inline uint32_t numbering_take(struct numbering *numbering, uint32_t number)
{
	const uint32_t gap = numbering_reach(numbering, number);

	if (numbering->next == number)
		numbering->next++;
	return gap;
}
