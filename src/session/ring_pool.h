/*
 * The memory for a session's links. It comes in blocks that both processes map, and a link's slot
 * is wiped and used again once both ends have left it. All but the references needs reactor_lock.
 */
#pragma once

#include "base/list.h"
#include "session/format.h"

struct ring_block;

struct ring_pool {
	struct list blocks;
	uint32_t last_id;
	uint32_t lacked; /* a block that the peer has named, and that is not here */
};

struct ring_slot {
	struct ring_block *block;
	uint32_t block_id, index, ring_size;
	struct shm_link_header *header;
};

size_t ring_slot_size(uint32_t ring_size);
/* How many slots a new block should have besides its first: as many as are in use or expected. */
uint8_t ring_pool_spares(const struct ring_pool *pool, uint32_t ring_size, size_t expected);

/*
 * These fill in the slot, with a reference to its block. The first maps a new block and gives its
 * first slot, by the slot's block_id and ring_size. The second takes a free one of its ring_size.
 * The third finds the one that the peer has taken, by its block_id, index and ring_size.
 */
bool ring_pool_add(struct ring_pool *pool, struct ring_slot *slot, int fd, uint8_t spares);
bool ring_pool_take(struct ring_pool *pool, struct ring_slot *slot);
bool ring_pool_find(struct ring_pool *pool, struct ring_slot *slot);
/* One that is not `reusable` may still be in use by another process, or through a reference. */
void ring_slot_release(const struct ring_slot *slot, enum shm_side side, bool reusable);

/* No further link goes into that block, or with 0 into any of the present ones. */
void ring_pool_retire(struct ring_pool *pool, uint32_t block_id);
/* Lets go of the blocks that had no link since the last call. Returns whether others have none. */
bool ring_pool_trim(struct ring_pool *pool);
/* Lets go of them all, and tells the peer nothing. */
void ring_pool_clear(struct ring_pool *pool);

void ring_block_hold(struct ring_block *block);
void ring_block_put(struct ring_block *block);
