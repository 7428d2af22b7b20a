/* A sparse map from descriptor to pointer. Reading takes no lock; memory follows use. */
#pragma once

#include "base/compiler.h"

#define FDMAP_LEAF_BITS 16
#define FDMAP_LEAF_SIZE (1U << FDMAP_LEAF_BITS)
/* Descriptors from here on are never tracked, and so stay on the kernel. */
#define FDMAP_LIMIT (1U << 24)

typedef _Atomic(void *) fdmap_entry;

struct fdmap {
	_Atomic(fdmap_entry *) leaves[FDMAP_LIMIT / FDMAP_LEAF_SIZE];
	/* One past the highest descriptor ever set. */
	_Atomic int end;
};

static inline void *fdmap_get(struct fdmap *map, int fd)
{
	const unsigned int index = (unsigned int)fd;
	fdmap_entry *leaf;

	if (unlikely(index >= FDMAP_LIMIT))
		return NULL;
	leaf = load_acquire(&map->leaves[index >> FDMAP_LEAF_BITS]);
	return likely(leaf) ? load_acquire(&leaf[index % FDMAP_LEAF_SIZE]) : NULL;
}

/* False when the descriptor is out of range or memory ran out. */
bool fdmap_set(struct fdmap *map, int fd, void *value);
/* The same, only if the entry is `old`. */
bool fdmap_swap(struct fdmap *map, int fd, void *old, void *value);

/* The first descriptor from `from` on whose entry is not NULL, or -1. */
int fdmap_next(struct fdmap *map, int from);
