#include "ring/group_ring.h"

#include <errno.h>

#include "base/sys.h"
#include "ring/memory.h"
#include "ring/placement.h"
#include "ring/resident.h"

/* A writer can keep moving `oldest`, which must not hold a reader for ever. */
#define MAX_LAPS 4

_Static_assert(sizeof(struct group_ring_header) <= DGRAM_RING_HEADER_SIZE,
	       "the header outgrew its page");
_Static_assert(GROUP_RING_MIN_SIZE / GROUP_RING_SEGMENTS >= DGRAM_RING_MAX_RECORD,
	       "a record starts in every segment");

uint32_t group_ring_size_for(uint32_t capacity)
{
	uint32_t size = GROUP_RING_MIN_SIZE;

	while (size < DGRAM_RING_MAX_SIZE && size - 2 * (size / GROUP_RING_SEGMENTS) < capacity)
		size *= 2;
	return size;
}

static int adopt(struct group_ring *ring, uint8_t *memory, uint32_t size)
{
	if (!memory)
		return -ENOMEM;
	*ring = (struct group_ring){ .header = (void *)memory,
				     .data = memory + DGRAM_RING_HEADER_SIZE,
				     .size = size };
	resident_add(memory, dgram_ring_memory_size(size));
	return 0;
}

int group_ring_create(struct group_ring *ring, uint32_t size)
{
	const size_t total = dgram_ring_memory_size(size);
	const int fd =
		total <= memory_allowance() ? sys_memfd_unsealed("shunt-link", total) : -ENOMEM;
	int error = fd < 0 ? fd : adopt(ring, memory_map(total, fd), size);

	if (!error) {
		memory_tune(ring->header, total);
		store_relaxed(&ring->header->writer_cpu, RING_NO_CPU);
		group_ring_publish(ring);
		/* Only the mapping that there is stays writable. Linux has this from 5.1 on. */
		error = sys_fcntl(fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE | F_SEAL_SEAL);
	}
	if (!error)
		return fd;
	group_ring_unmap(ring);
	if (fd >= 0)
		sys_close(fd);
	return error;
}

int group_ring_map(struct group_ring *ring, int fd, uint32_t size)
{
	const size_t total = dgram_ring_memory_size(size);

	if (size < GROUP_RING_MIN_SIZE || size > DGRAM_RING_MAX_SIZE || !is_power_of_two(size))
		return -EPROTO;
	return adopt(ring, total <= memory_allowance() ? memory_map_to_read(total, fd) : NULL,
		     size);
}

void group_ring_unmap(struct group_ring *ring)
{
	if (ring->header)
		memory_unmap(ring->header, dgram_ring_memory_size(ring->size));
	ring->header = NULL;
}

static size_t offset_of(const struct group_ring *ring, uint64_t position)
{
	return (size_t)(position & (ring->size - 1));
}

static size_t segment_of(const struct group_ring *ring, uint64_t position)
{
	return offset_of(ring, position) / (ring->size / GROUP_RING_SEGMENTS);
}

static void set_oldest(const struct group_ring *ring, uint64_t position)
{
	store_relaxed(&ring->header->oldest, position);
	/* A reader that sees one of the new bytes sees this too. */
	atomic_thread_fence(memory_order_seq_cst);
}

/* The next record starts in a segment that this one reaches first. */
static NOINLINE void enter_segment(struct group_ring *ring, uint64_t end)
{
	const size_t segment = segment_of(ring, end);

	if (end - load_relaxed(&ring->header->oldest) >=
	    ring->size - ring->size / GROUP_RING_SEGMENTS)
		set_oldest(ring, max_u64(ring->starts[(segment + 1) % GROUP_RING_SEGMENTS],
					 load_relaxed(&ring->header->oldest)));
	ring->starts[segment] = end;
}

void group_ring_put(struct group_ring *ring, const struct datagram *datagram, uint64_t time)
{
	const uint64_t start = ring->position, end = start + group_ring_record_size(datagram->size);
	struct dgram_ring_record *record = (void *)(ring->data + offset_of(ring, start));

	if (unlikely((start ^ end) >= ring->size / GROUP_RING_SEGMENTS))
		enter_segment(ring, end);
	*record = (struct dgram_ring_record){ .size = (uint16_t)datagram->size,
					      .flags = datagram->flags,
					      .traffic_class = datagram->traffic_class,
					      .drops = ring->number++,
					      .time = time };
	datagram_write(datagram, ring->data, ring->size, start + sizeof(*record));
	ring->position = end;
}

void group_ring_rewind(struct group_ring *ring)
{
	ring->position += offset_of(ring, -ring->position);
	ring->starts[0] = ring->position;
	set_oldest(ring, ring->position);
}

bool group_ring_look(struct group_ring *ring)
{
	uint64_t tail;

	/* Has the next record come along with the tail, instead of after it. */
	__builtin_prefetch(ring->data + offset_of(ring, ring->position));
	__builtin_prefetch(ring->data + offset_of(ring, ring->position + CACHE_LINE));
	tail = load_acquire(&ring->header->tail);
	ring->known_tail = ring_position(tail);
	return tail & RING_OPEN;
}

int group_ring_peek(struct group_ring *ring, struct dgram_ring_record *record)
{
	for (int lap = 0; lap < MAX_LAPS && ring->position < ring->known_tail; lap++) {
		const uint64_t left = ring->known_tail - ring->position;
		uint64_t oldest;

		if (ring->position % sizeof(*record))
			return -EPROTO;
		memcpy(record, ring->data + offset_of(ring, ring->position), sizeof(*record));
		atomic_thread_fence(memory_order_acquire);
		oldest = load_relaxed(&ring->header->oldest);
		if (likely(oldest <= ring->position))
			return left <= ring->size && record->size <= DATAGRAM_MAX_SIZE &&
					       group_ring_record_size(record->size) <= left
				       ? 1
				       : -EPROTO;
		ring->position = oldest;
	}
	return 0;
}

void group_ring_locate(const struct group_ring *ring, size_t size, struct iovec parts[2])
{
	const size_t offset = offset_of(ring, ring->position + sizeof(struct dgram_ring_record));
	const size_t first = min_size(size, ring->size - offset);

	parts[0] = (struct iovec){ ring->data + offset, first };
	parts[1] = (struct iovec){ ring->data, size - first };
}
