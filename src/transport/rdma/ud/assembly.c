#include "transport/rdma/ud/assembly.h"

#include <string.h>

#include "base/sys.h"

#define SLOT_SIZE ((size_t)64 * 1024)

static struct assembly_slot *older(struct assembly_slot *a, struct assembly_slot *b)
{
	if (!a)
		return b;
	if (a->owner == b->owner)
		return (int32_t)(b->sequence - a->sequence) < 0 ? b : a;
	return b->start_time < a->start_time ? b : a;
}

/* The datagram's slot, or else a slot that has been made free for it. */
static struct assembly_slot *find(struct assembly *assembly, const struct numbering *owner,
				  uint32_t sequence, uint64_t now)
{
	struct assembly_slot *spare = NULL, *oldest = NULL, *oldest_own = NULL;
	unsigned int own = 0;

	for (size_t i = 0; i < assembly->used; i++) {
		struct assembly_slot *slot = &assembly->slots[i];

		if (now - slot->start_time > ASSEMBLY_TIME)
			slot->owner = NULL;
		if (!slot->owner) {
			spare = spare ? spare : slot;
			continue;
		}
		oldest = older(oldest, slot);
		if (slot->owner != owner)
			continue;
		if (slot->sequence == sequence)
			return slot;
		oldest_own = older(oldest_own, slot);
		own++;
	}
	if (own >= ASSEMBLY_SLOTS_EACH)
		spare = oldest_own;
	else if (!spare)
		spare = assembly->used < ASSEMBLY_SLOTS ? &assembly->slots[assembly->used++]
							: oldest;
	spare->owner = NULL;
	return spare;
}

bool assembly_reserve(struct assembly *assembly)
{
	if (!assembly->memory)
		assembly->memory = sys_map(ASSEMBLY_SLOTS * SLOT_SIZE, -1);
	return assembly->memory;
}

const uint8_t *assembly_add(struct assembly *assembly, const struct numbering *owner,
			    const struct ud_packet *packet, uint64_t now)
{
	const struct ud_header *header = &packet->header;
	const uint64_t bit = UINT64_C(1) << header->index % 64;
	struct assembly_slot *slot;
	uint8_t *bytes;

	if (packet->size == header->size)
		return packet->bytes;
	if (!assembly_reserve(assembly))
		return NULL;
	slot = find(assembly, owner, header->sequence, now);
	if (!slot->owner)
		*slot = (struct assembly_slot){ .owner = owner,
						.start_time = now,
						.sequence = header->sequence,
						.missing = ud_fragment_count(header),
						.size = header->size,
						.stride = header->stride };
	if (slot->size != header->size || slot->stride != header->stride) {
		/* One of the two lies, and there is no telling which. */
		slot->owner = NULL;
		return NULL;
	}
	if (slot->present[header->index / 64] & bit)
		return NULL;
	slot->present[header->index / 64] |= bit;
	bytes = assembly->memory + (size_t)(slot - assembly->slots) * SLOT_SIZE;
	memcpy(bytes + (size_t)header->index * header->stride, packet->bytes, packet->size);
	if (--slot->missing)
		return NULL;
	slot->owner = NULL;
	return bytes;
}

void assembly_drop(struct assembly *assembly, const struct numbering *owner)
{
	for (size_t i = 0; i < assembly->used; i++)
		if (assembly->slots[i].owner == owner)
			assembly->slots[i].owner = NULL;
}

void assembly_clear(struct assembly *assembly)
{
	if (assembly->memory)
		sys_unmap(assembly->memory, ASSEMBLY_SLOTS * SLOT_SIZE);
	assembly->memory = NULL;
	assembly->used = 0;
}
