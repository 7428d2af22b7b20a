#include "session/ring_pool.h"

#include <string.h>
#include <unistd.h>

#include "base/pool.h"
#include "ring/memory.h"
#include "ring/placement.h"
#include "ring/resident.h"

#define BOTH_SIDES (1 << SHM_HOST | 1 << SHM_GUEST)
/* These are taken first, and keep the first page of each ring. */
#define WARM_SLOTS 4

struct ring_block {
	struct list node;
	struct shm_block_header *header;
	_Atomic uint32_t references;
	uint32_t id, ring_size, slot_count, used_count;
	bool was_used;
	bool is_used[BLOCK_SLOTS]; /* the header's word for it is the peer's to spoil */
	void *pool_link;
};

static struct pool block_pool = POOL_INIT(struct ring_block);

static struct ring_block *block_at(struct list *node)
{
	return container_of(node, struct ring_block, node);
}

static size_t round_to_pages(size_t size)
{
	const size_t page = (size_t)getpagesize();

	return (size + page - 1) / page * page;
}

size_t ring_slot_size(uint32_t ring_size)
{
	return round_to_pages(SHM_HEADER_SIZE + 2 * (size_t)ring_size);
}

void ring_block_hold(struct ring_block *block)
{
	block->references++;
}

void ring_block_put(struct ring_block *block)
{
	if (--block->references)
		return;
	memory_unmap(block->header, block->slot_count * ring_slot_size(block->ring_size));
	pool_free(&block_pool, block);
}

static void drop(struct ring_block *block)
{
	list_remove(&block->node);
	ring_block_put(block);
}

uint8_t ring_pool_spares(const struct ring_pool *pool, uint32_t ring_size, size_t expected)
{
	const size_t affordable = memory_allowance() / ring_slot_size(ring_size);
	size_t used = expected;

	/* Huge pages would be shared among slots, and so could not be wiped. */
	if (!affordable || config.memory.huge_pages)
		return 0;
	list_for_each(node, &pool->blocks)
		used += block_at(node)->header->retired ? 0 : block_at(node)->used_count;
	return (uint8_t)min_size(min_size(used, affordable - 1), BLOCK_SLOTS - 1);
}

static bool occupy(struct ring_slot *slot, struct ring_block *block, uint32_t index)
{
	const size_t size = ring_slot_size(block->ring_size);

	block->is_used[index] = block->was_used = true;
	block->used_count++;
	ring_block_hold(block);
	*slot = (struct ring_slot){ block, block->id, index, block->ring_size,
				    (void *)((char *)block->header + index * size) };
	memory_tune(slot->header, size);
	resident_add(slot->header, size);
	return true;
}

bool ring_pool_add(struct ring_pool *pool, struct ring_slot *slot, int fd, uint8_t spares)
{
	struct ring_block *block = pool_alloc(&block_pool);

	if (!block)
		return false;
	block->header = memory_map((1 + (size_t)spares) * ring_slot_size(slot->ring_size), fd);
	if (!block->header) {
		pool_free(&block_pool, block);
		return false;
	}
	block->references = 1;
	block->id = slot->block_id;
	block->ring_size = slot->ring_size;
	block->slot_count = 1 + (uint32_t)spares;
	list_append(&pool->blocks, &block->node);
	atomic_compare_exchange_strong(&block->header->users[0], &(uint8_t){ 0 }, BOTH_SIDES);
	return occupy(slot, block, 0);
}

bool ring_pool_take(struct ring_pool *pool, struct ring_slot *slot)
{
	list_for_each(node, &pool->blocks) {
		struct ring_block *block = block_at(node);
		_Atomic uint8_t *users = block->header->users;

		if (block->used_count == block->slot_count || block->ring_size != slot->ring_size ||
		    block->header->retired)
			continue;
		for (uint32_t index = 0; index < block->slot_count; index++)
			if (!block->is_used[index] && !users[index] &&
			    atomic_compare_exchange_strong(&users[index], &(uint8_t){ 0 },
							   BOTH_SIDES))
				return occupy(slot, block, index);
	}
	return false;
}

bool ring_pool_find(struct ring_pool *pool, struct ring_slot *slot)
{
	list_for_each(node, &pool->blocks) {
		struct ring_block *block = block_at(node);

		if (block->id == slot->block_id && block->ring_size == slot->ring_size &&
		    slot->index < block->slot_count && !block->is_used[slot->index] &&
		    !block->header->retired)
			return occupy(slot, block, slot->index);
	}
	pool->lacked = slot->block_id;
	return false;
}

/* Giving back a page and faulting it in again would cost a short connection more than the rest. */
static bool wipe(const struct ring_slot *slot)
{
	char *memory = (char *)slot->header;
	const size_t size = ring_slot_size(slot->ring_size);
	const size_t second_ring = SHM_HEADER_SIZE + slot->ring_size;
	const bool stays_warm = slot->index < WARM_SLOTS && round_to_pages(1) == SHM_HEADER_SIZE;
	const size_t kept = stays_warm ? SHM_HEADER_SIZE : 0;
	const size_t first_pages = round_to_pages(SHM_HEADER_SIZE) + kept;

	memset(memory, 0, sizeof(*slot->header));
	memset(memory + SHM_HEADER_SIZE, 0, first_pages - SHM_HEADER_SIZE);
	if (!stays_warm)
		return memory_discard(memory + first_pages, size - first_pages);
	memset(memory + second_ring, 0, kept);
	return memory_discard(memory + first_pages, second_ring - first_pages) &&
	       memory_discard(memory + second_ring + kept, size - second_ring - kept);
}

void ring_slot_release(const struct ring_slot *slot, enum shm_side side, bool reusable)
{
	struct ring_block *block = slot->block;
	_Atomic uint8_t *users = &block->header->users[slot->index];
	uint8_t seen = BOTH_SIDES;

	resident_forget(slot->header, ring_slot_size(slot->ring_size));
	/* The last to leave wipes it. */
	if (reusable && !atomic_compare_exchange_strong(users, &seen, (uint8_t)(1 << !side)) &&
	    seen == 1 << side && wipe(slot))
		*users = 0;
	block->is_used[slot->index] = false;
	block->was_used = true;
	if (!--block->used_count && list_is_linked(&block->node) &&
	    (block->header->retired || !reusable)) {
		block->header->retired = true;
		drop(block);
	}
	ring_block_put(block);
}

void ring_pool_retire(struct ring_pool *pool, uint32_t block_id)
{
	list_for_each_safe(node, &pool->blocks) {
		struct ring_block *block = block_at(node);

		if (block_id && block->id != block_id)
			continue;
		block->header->retired = true;
		if (!block->used_count)
			drop(block);
	}
}

bool ring_pool_trim(struct ring_pool *pool)
{
	bool has_unused = false;

	list_for_each_safe(node, &pool->blocks) {
		struct ring_block *block = block_at(node);

		if (block->used_count)
			continue;
		has_unused |= block->was_used;
		if (block->was_used) {
			block->was_used = false;
		} else {
			block->header->retired = true;
			drop(block);
		}
	}
	return has_unused;
}

void ring_pool_clear(struct ring_pool *pool)
{
	list_for_each_safe(node, &pool->blocks)
		drop(block_at(node));
}
