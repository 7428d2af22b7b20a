#include "dgram/twins.h"

#include "base/sys.h"
#include "dgram/hash.h"

#define WAYS 8
#define MIN_ENTRIES ((size_t)16 << 10)
#define MAX_ENTRIES ((size_t)1 << 20)
/* Under half of what an empty datagram takes in RDMA's lane. */
#define BYTES_PER_ENTRY 32
/* A copy is awaited for the rest of one epoch and the whole of the next. */
#define EPOCH_TIME (250 * MILLISECOND)

struct twins *twins_create(uint32_t capacity)
{
	size_t entries = MIN_ENTRIES, size;
	struct twins *twins;

	while (entries < MAX_ENTRIES && entries * BYTES_PER_ENTRY < capacity)
		entries *= 2;
	size = sizeof(*twins) + entries * sizeof(struct twin);
	twins = sys_map(size, -1);
	if (twins) {
		twins->mapping_size = size;
		twins->mask = entries - WAYS;
	}
	return twins;
}

void twins_free(struct twins *twins)
{
	if (twins)
		sys_unmap(twins, twins->mapping_size);
}

uint64_t twins_hash(const struct twins *twins, const struct endpoint *source, size_t size)
{
	return hash_bytes(hash_endpoint(source), twins->payload, size);
}

/* How many copies are still awaited. */
static uint32_t owed(const struct twins *twins, const struct twin *twin)
{
	const uint32_t passed = twins->epochs[twin->kernel_owes].number - twin->epoch;

	return passed > 1 ? 0 : twin->recent + (passed ? 0 : twin->old);
}

static uint32_t staleness(const struct twins *twins, const struct twin *twin)
{
	return owed(twins, twin) ? twins->clock - twin->age : UINT32_MAX;
}

/* The entry with that hash, or else the one to give up for it. */
static struct twin *find(struct twins *twins, uint64_t hash)
{
	struct twin *set = &twins->table[hash & twins->mask], *stalest = set;

	for (struct twin *twin = set; twin < set + WAYS; twin++) {
		if (twin->hash == hash)
			return twin;
		if (staleness(twins, twin) > staleness(twins, stalest))
			stalest = twin;
	}
	return stalest;
}

bool twins_is_second(struct twins *twins, uint64_t hash, bool from_kernel)
{
	const struct twin *twin = find(twins, hash);

	return twin->hash == hash && twin->kernel_owes == from_kernel && owed(twins, twin);
}

void twins_note(struct twins *twins, uint64_t hash, bool from_kernel)
{
	struct twin *twin = find(twins, hash);
	struct twins_epoch *epoch;

	if (twin->hash != hash || !owed(twins, twin))
		*twin = (struct twin){ .hash = hash, .kernel_owes = !from_kernel };
	epoch = &twins->epochs[twin->kernel_owes];
	if (twin->epoch != epoch->number) {
		twin->old = twin->recent;
		twin->recent = 0;
		twin->epoch = epoch->number;
	}
	twin->age = ++twins->clock;
	/* The newest is settled first, so that repeats do not keep an old loss alive. */
	if (twin->kernel_owes == from_kernel) {
		--*(twin->recent ? &twin->recent : &twin->old);
		return;
	}
	twin->recent++;
	epoch->last_owed = epoch->number;
}

uint64_t twins_next_expiry(const struct twins *twins, bool kernel)
{
	const struct twins_epoch *epoch = &twins->epochs[kernel];

	return epoch->number - epoch->last_owed > 1 ? FOREVER : epoch->end;
}

void twins_found_empty(struct twins *twins, bool kernel, uint64_t now)
{
	struct twins_epoch *epoch = &twins->epochs[kernel];

	if (now < epoch->end)
		return;
	epoch->number++;
	epoch->end = now + EPOCH_TIME;
}
