#include "ring/dgram_ring.h"

#include <errno.h>

#include "base/pool.h"
#include "base/sys.h"
#include "ring/memory.h"
#include "ring/placement.h"
#include "ring/resident.h"

#define DGRAM_RING_MIN_SIZE ((uint32_t)128 << 10)
/* The reader can keep changing the tail word, which must not hold the writer for ever. */
#define SWAP_ATTEMPTS 64

_Static_assert(sizeof(struct dgram_ring_control) <= DGRAM_RING_HEADER_SIZE,
	       "the header outgrew its page");
_Static_assert(sizeof(struct dgram_ring_record) == 16, "the record has padding");
_Static_assert(DATAGRAM_MAX_SIZE + sizeof(struct dgram_ring_prefix) +
			       2 * sizeof(struct dgram_ring_record) <=
		       DGRAM_RING_MAX_RECORD,
	       "any record fits");

static struct pool dgram_ring_pool = POOL_INIT(struct dgram_ring);

uint32_t dgram_ring_size_for(uint32_t capacity)
{
	uint32_t size = DGRAM_RING_MIN_SIZE;

	while (size < DGRAM_RING_MAX_SIZE && size - DGRAM_RING_MAX_RECORD < capacity)
		size *= 2;
	return size;
}

size_t dgram_ring_memory_size(uint32_t size)
{
	return DGRAM_RING_HEADER_SIZE + size;
}

struct dgram_ring *dgram_ring_create(int memory_fd, uint32_t size)
{
	const size_t total = dgram_ring_memory_size(size);
	void *memory = memory_map(total, memory_fd);
	struct dgram_ring *ring = memory ? pool_alloc(&dgram_ring_pool) : NULL;

	if (!ring) {
		if (memory)
			memory_unmap(memory, total);
		return NULL;
	}
	memory_tune(memory, total);
	resident_add(memory, total);
	ring->control = memory;
	ring->data = (uint8_t *)memory + DGRAM_RING_HEADER_SIZE;
	ring->size = size;
	return ring;
}

void dgram_ring_free(struct dgram_ring *ring)
{
	if (ring->release)
		ring->release(ring);
	memory_unmap(ring->control, dgram_ring_memory_size(ring->size));
	pool_free(&dgram_ring_pool, ring);
}

bool dgram_ring_set_capacity(const struct dgram_ring *ring, uint32_t capacity)
{
	store_relaxed(&ring->control->capacity, capacity);
	return ring->size >= dgram_ring_size_for(capacity);
}

void dgram_ring_open(struct dgram_ring *ring, uint32_t capacity)
{
	dgram_ring_set_capacity(ring, capacity);
	store_relaxed(&ring->control->wants_times, 1);
	store_relaxed(&ring->control->writer_cpu, RING_NO_CPU);
	store_relaxed(&ring->control->reader_cpu, RING_NO_CPU);
	store_release(&ring->control->tail, RING_OPEN);
}

static bool has_room(const struct dgram_ring *ring, uint32_t size)
{
	const uint64_t queued = ring->position - ring->known_head;

	return queued <= load_relaxed(&ring->control->capacity) && queued + size <= ring->size;
}

/* The reader's line is looked at only when the ring may be full. */
static NOINLINE bool has_room_after_all(struct dgram_ring *ring, uint32_t size)
{
	ring->known_head = load_acquire(&ring->control->head);
	return has_room(ring, size);
}

static ALWAYS_INLINE uint64_t write_bytes(const struct dgram_ring *ring, uint64_t position,
					  const void *from, size_t size)
{
	const size_t offset = dgram_ring_offset(ring, position);
	const size_t first = min_size(size, ring->size - offset);

	if (size)
		memcpy(ring->data + offset, from, first);
	if (unlikely(first < size))
		memcpy(ring->data, (const uint8_t *)from + first, size - first);
	return position + size;
}

/* A reader that requeues takes a record first, and sends it from the ring afterwards. */
static bool is_unused_up_to(const struct dgram_ring *ring, uint64_t end)
{
	return load_acquire(&ring->control->head) == end && !atomic_load(&ring->control->requeuing);
}

/* Starts an empty ring from its first page again, so that light use touches little memory. */
static NOINLINE void rewind_if_empty(struct dgram_ring *ring)
{
	const uint64_t start = ring->position + dgram_ring_offset(ring, -ring->position);
	uint64_t head = ring->position;

	if (is_unused_up_to(ring, head) &&
	    atomic_compare_exchange_strong(&ring->control->head, &head, start))
		ring->position = ring->published = ring->known_head = start;
}

void dgram_ring_put(struct dgram_ring *ring, const void *prefix, const struct datagram *datagram,
		    uint64_t time)
{
	const uint32_t size = dgram_ring_record_size(ring, datagram->size);
	struct dgram_ring_record *record;
	uint64_t position;

	if (unlikely((ring->position ^ (ring->position + size)) >> RESIDENT_SHIFT))
		rewind_if_empty(ring);
	if (unlikely(!has_room(ring, size)) && !has_room_after_all(ring, size)) {
		store_relaxed(&ring->control->drops, ++ring->drops);
		return;
	}
	record = (void *)(ring->data + dgram_ring_offset(ring, ring->position));
	position = ring->position + sizeof(*record);
	record->size = (uint16_t)datagram->size;
	record->flags = datagram->flags;
	record->traffic_class = datagram->traffic_class;
	record->drops = ring->drops;
	record->time = time;
	if (ring->prefix_size)
		position = write_bytes(ring, position, prefix, ring->prefix_size);
	datagram_write(datagram, ring->data, ring->size, position);
	ring->position += size;
}

static NOINLINE int start_afresh(struct dgram_ring *ring)
{
	if (atomic_load(&ring->control->trimmers)) {
		dgram_ring_close(ring);
		return -EPIPE;
	}
	atomic_fetch_and(&ring->control->tail, ~DGRAM_RING_TRIMMED);
	ring->position = ring->published;
	rewind_if_empty(ring);
	return -EAGAIN;
}

int dgram_ring_publish(struct dgram_ring *ring)
{
	const uint64_t next = ring_advance(RING_OPEN, ring->position);
	/* A guess, since loading the word first would fetch its line twice. */
	uint64_t tail = ring_advance(RING_OPEN, ring->published);

	for (int attempt = 0; attempt < SWAP_ATTEMPTS && tail & RING_OPEN; attempt++) {
		if (likely(atomic_compare_exchange_strong(&ring->control->tail, &tail, next))) {
			ring->published = ring->position;
			return (tail & RING_ARMED) != 0;
		}
		if (tail & DGRAM_RING_TRIMMED)
			return start_afresh(ring);
	}
	dgram_ring_close(ring);
	return -EPIPE;
}

bool dgram_ring_trim(struct dgram_ring *ring)
{
	struct dgram_ring_control *control = ring->control;
	uint64_t tail = load_acquire(&control->tail);
	const uint64_t end = ring_position(tail), moved = end - ring->reviewed_at;

	ring->reviewed_at = end;
	if (moved > RESIDENT_SIZE || !is_unused_up_to(ring, end))
		return !moved;
	/* A reader that has closed it may yet put back a record that it could not requeue. */
	if (end - ring->trimmed_at <= RESIDENT_SIZE || tail & DGRAM_RING_TRIMMED ||
	    !(tail & RING_OPEN))
		return true;
	ring->trimmed_at = end;
	if (!memory_has_surplus(ring->data, ring->size))
		return true;
	control->trimmers++;
	if (atomic_compare_exchange_strong(&control->tail, &tail, tail | DGRAM_RING_TRIMMED))
		memory_discard(ring->data + RESIDENT_SIZE, ring->size - RESIDENT_SIZE);
	control->trimmers--;
	return true;
}
