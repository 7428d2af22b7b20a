#include "udp/dup_filter.h"

#include "base/sys.h"
#include "udp/hash.h"

#define WAYS 8
#define MIN_ENTRIES ((size_t)16 << 10)
#define MAX_ENTRIES ((size_t)1 << 20)
/* Under half of what an empty datagram takes in RDMA's ring. */
#define BYTES_PER_ENTRY 32
/* A copy is awaited for the rest of one epoch and the whole of the next. */
#define EPOCH_TIME (250 * MILLISECOND)

struct dup_filter *dup_filter_create(uint32_t capacity)
{
	size_t entries = MIN_ENTRIES, size;
	struct dup_filter *dup_filter;

	while (entries < MAX_ENTRIES && entries * BYTES_PER_ENTRY < capacity)
		entries *= 2;
	size = sizeof(*dup_filter) + entries * sizeof(struct twin);
	dup_filter = sys_map(size, -1);
	if (dup_filter) {
		dup_filter->mapping_size = size;
		dup_filter->mask = entries - WAYS;
	}
	return dup_filter;
}

void dup_filter_free(struct dup_filter *dup_filter)
{
	if (dup_filter)
		sys_unmap(dup_filter, dup_filter->mapping_size);
}

uint64_t dup_filter_hash(const struct dup_filter *dup_filter, const struct endpoint *source, size_t size)
{
	return hash_bytes(hash_endpoint(source), dup_filter->payload, size);
}

/* How many copies are still awaited. */
static uint32_t owed(const struct dup_filter *dup_filter, const struct twin *twin)
{
	const uint32_t passed = dup_filter->epochs[twin->kernel_owes].number - twin->epoch;

	return passed > 1 ? 0 : twin->recent + (passed ? 0 : twin->old);
}

static uint32_t staleness(const struct dup_filter *dup_filter, const struct twin *twin)
{
	return owed(dup_filter, twin) ? dup_filter->clock - twin->age : UINT32_MAX;
}

/* The entry with that hash, or else the one to give up for it. */
static struct twin *find(struct dup_filter *dup_filter, uint64_t hash)
{
	struct twin *set = &dup_filter->table[hash & dup_filter->mask], *stalest = set;

	for (struct twin *twin = set; twin < set + WAYS; twin++) {
		if (twin->hash == hash)
			return twin;
		if (staleness(dup_filter, twin) > staleness(dup_filter, stalest))
			stalest = twin;
	}
	return stalest;
}

bool dup_filter_is_second(struct dup_filter *dup_filter, uint64_t hash, bool from_kernel)
{
	const struct twin *twin = find(dup_filter, hash);

	return twin->hash == hash && twin->kernel_owes == from_kernel && owed(dup_filter, twin);
}

void dup_filter_note(struct dup_filter *dup_filter, uint64_t hash, bool from_kernel)
{
	struct twin *twin = find(dup_filter, hash);
	struct dup_filter_epoch *epoch;

	if (twin->hash != hash || !owed(dup_filter, twin))
		*twin = (struct twin){ .hash = hash, .kernel_owes = !from_kernel };
	epoch = &dup_filter->epochs[twin->kernel_owes];
	if (twin->epoch != epoch->number) {
		twin->old = twin->recent;
		twin->recent = 0;
		twin->epoch = epoch->number;
	}
	twin->age = ++dup_filter->clock;
	/* The newest is settled first, so that repeats do not keep an old loss alive. */
	if (twin->kernel_owes == from_kernel) {
		--*(twin->recent ? &twin->recent : &twin->old);
		return;
	}
	twin->recent++;
	epoch->last_owed = epoch->number;
}

uint64_t dup_filter_next_expiry(const struct dup_filter *dup_filter, bool kernel)
{
	const struct dup_filter_epoch *epoch = &dup_filter->epochs[kernel];

	return epoch->number - epoch->last_owed > 1 ? FOREVER : epoch->end;
}

void dup_filter_found_empty(struct dup_filter *dup_filter, bool kernel, uint64_t now)
{
	struct dup_filter_epoch *epoch = &dup_filter->epochs[kernel];

	if (now < epoch->end)
		return;
	epoch->number++;
	epoch->end = now + EPOCH_TIME;
}
