#include "base/fdmap.h"

#include "base/sys.h"

static fdmap_entry *make_leaf(_Atomic(fdmap_entry *) *slot)
{
	const size_t size = FDMAP_LEAF_SIZE * sizeof(fdmap_entry);
	fdmap_entry *existing = load_acquire(slot);
	fdmap_entry *leaf = existing ? existing : sys_map(size, -1);

	if (existing || !leaf || atomic_compare_exchange_strong(slot, &existing, leaf))
		return leaf;
	sys_unmap((void *)leaf, size);
	return existing;
}

static fdmap_entry *make_entry(struct fdmap *map, int fd)
{
	const unsigned int index = (unsigned int)fd;
	int end = load_relaxed(&map->end);
	fdmap_entry *leaf;

	if (index >= FDMAP_LIMIT)
		return NULL;
	leaf = make_leaf(&map->leaves[index >> FDMAP_LEAF_BITS]);
	if (!leaf)
		return NULL;
	while (end <= fd && !atomic_compare_exchange_weak(&map->end, &end, fd + 1))
		continue;
	return &leaf[index % FDMAP_LEAF_SIZE];
}

bool fdmap_set(struct fdmap *map, int fd, void *value)
{
	fdmap_entry *entry = make_entry(map, fd);

	if (entry)
		store_release(entry, value);
	return entry;
}

bool fdmap_swap(struct fdmap *map, int fd, void *old, void *value)
{
	fdmap_entry *entry = fdmap_get(map, fd) == old ? make_entry(map, fd) : NULL;

	return entry && atomic_compare_exchange_strong(entry, &old, value);
}

int fdmap_next(struct fdmap *map, int from)
{
	const int end = load_relaxed(&map->end);

	for (int fd = from; fd < end; fd++)
		if (fdmap_get(map, fd))
			return fd;
	return -1;
}
