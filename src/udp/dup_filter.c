#include "udp/dup_filter.h"

#include "base/hash.h"
#include "base/sys.h"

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
	struct dup_filter *filter;

	while (entries < MAX_ENTRIES && entries * BYTES_PER_ENTRY < capacity)
		entries *= 2;
	size = sizeof(*filter) + entries * sizeof(struct dup_entry);
	filter = sys_map(size, -1);
	if (filter) {
		filter->mapping_size = size;
		filter->mask = entries - WAYS;
	}
	return filter;
}

void dup_filter_free(struct dup_filter *filter)
{
	if (filter)
		sys_unmap(filter, filter->mapping_size);
}

uint64_t dup_filter_hash(const struct endpoint *source, const void *payload, size_t size)
{
	return hash_bytes(hash_endpoint(source), payload, size);
}

/* How many copies are still awaited. */
static uint32_t owed(const struct dup_filter *filter, const struct dup_entry *entry)
{
	const uint32_t passed = filter->epochs[entry->kernel_owes].number - entry->epoch;

	return passed > 1 ? 0 : entry->recent + (passed ? 0 : entry->old);
}

static uint32_t staleness(const struct dup_filter *filter, const struct dup_entry *entry)
{
	return owed(filter, entry) ? filter->clock - entry->age : UINT32_MAX;
}

/* The entry with that hash, or else the one to give up for it. */
static struct dup_entry *find(struct dup_filter *filter, uint64_t hash)
{
	struct dup_entry *set = &filter->table[hash & filter->mask], *stalest = set;

	for (struct dup_entry *entry = set; entry < set + WAYS; entry++) {
		if (entry->hash == hash)
			return entry;
		if (staleness(filter, entry) > staleness(filter, stalest))
			stalest = entry;
	}
	return stalest;
}

bool dup_filter_is_second(struct dup_filter *filter, uint64_t hash, bool from_kernel)
{
	const struct dup_entry *entry = find(filter, hash);

	return entry->hash == hash && entry->kernel_owes == from_kernel && owed(filter, entry);
}

void dup_filter_note(struct dup_filter *filter, uint64_t hash, bool from_kernel)
{
	struct dup_entry *entry = find(filter, hash);
	struct dup_filter_epoch *epoch;

	if (entry->hash != hash || !owed(filter, entry))
		*entry = (struct dup_entry){ .hash = hash, .kernel_owes = !from_kernel };
	epoch = &filter->epochs[entry->kernel_owes];
	if (entry->epoch != epoch->number) {
		entry->old = entry->recent;
		entry->recent = 0;
		entry->epoch = epoch->number;
	}
	entry->age = ++filter->clock;
	/* The newest is settled first, so that repeats do not keep an old loss alive. */
	if (entry->kernel_owes == from_kernel) {
		--*(entry->recent ? &epoch->recent : &epoch->old);
		--*(entry->recent ? &entry->recent : &entry->old);
		return;
	}
	entry->recent++;
	epoch->recent++;
	epoch->last_owed = epoch->number;
}

uint64_t dup_filter_next_expiry(const struct dup_filter *filter, bool kernel)
{
	const struct dup_filter_epoch *epoch = &filter->epochs[kernel];

	return epoch->number - epoch->last_owed > 1 ? FOREVER : epoch->end;
}

void dup_filter_found_empty(struct dup_filter *filter, bool kernel, uint64_t now)
{
	struct dup_filter_epoch *epoch = &filter->epochs[kernel];

	if (now < epoch->end)
		return;
	epoch->number++;
	epoch->old = epoch->recent;
	epoch->recent = 0;
	epoch->end = now + EPOCH_TIME;
}
