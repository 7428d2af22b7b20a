/*
 * A sender's datagrams to a multicast group, for any number of readers who cannot write here. The
 * writer never waits: it overwrites the oldest records, so a reader checks after each copy that
 * what it copied was still there. A reader trusts nothing that it finds.
 */
#pragma once

#include "ring/dgram_ring.h"

#define GROUP_RING_MIN_SIZE ((uint32_t)1 << 20)
/* The writer overwrites a whole segment at a time, as far as readers can tell. */
#define GROUP_RING_SEGMENTS 8

enum group_ring_phase {
	GROUP_RING_IDLE,
	GROUP_RING_PUBLISHING, /* it has looked at its readers' flags, and will publish */
	GROUP_RING_COPYING     /* the kernel's copy has yet to be sent */
};

struct group_ring_header {
	alignas(CACHE_LINE) _Atomic uint64_t tail; /* as a ring's: the position and RING_OPEN */

	/* Rarely written. */
	alignas(CACHE_LINE) _Atomic uint64_t oldest; /* where the first intact record lies */
	_Atomic uint32_t writer_cpu;

	/* Rarely read. */
	alignas(CACHE_LINE) _Atomic uint32_t phase;
	_Atomic uint32_t copies; /* datagrams that the kernel has been given too */
};

/* Its records are those of a datagram ring, with their number in place of the drops. */
struct group_ring {
	struct group_ring_header *header; /* NULL if there is no ring */
	uint8_t *data;
	uint32_t size; /* a power of two */
	/* Of the next record to write or read. */
	uint32_t number;
	uint64_t position;

	/* The writer's: where the first record of each segment lies. */
	uint64_t starts[GROUP_RING_SEGMENTS];
	/* The reader's. */
	uint64_t known_tail;
};

/* One that holds at least what a socket of that capacity would. */
uint32_t group_ring_size_for(uint32_t capacity);
/* Returns a descriptor by which others can only read it, or a negative errno. */
int group_ring_create(struct group_ring *ring, uint32_t size);
int group_ring_map(struct group_ring *ring, int fd, uint32_t size);
void group_ring_unmap(struct group_ring *ring);

void group_ring_put(struct group_ring *ring, const struct datagram *datagram, uint64_t time);
/* Starts again from the first page, so that light use touches little. Nobody may be behind. */
void group_ring_rewind(struct group_ring *ring);

/* Notes how far the writer has got. Returns whether it may write more. */
bool group_ring_look(struct group_ring *ring);
/*
 * Finds the next record up to there, passing over what has been overwritten. Returns 1, or 0 if
 * there is none, or -EPROTO.
 */
int group_ring_peek(struct group_ring *ring, struct dgram_ring_record *record);
/* Where that record's bytes lie. */
void group_ring_locate(const struct group_ring *ring, size_t size, struct iovec parts[2]);

static inline uint32_t group_ring_record_size(size_t size)
{
	const size_t unit = sizeof(struct dgram_ring_record);

	return (uint32_t)((2 * unit + size - 1) & ~(unit - 1));
}

static inline void group_ring_publish(const struct group_ring *ring)
{
	store_release(&ring->header->tail, ring_advance(RING_OPEN, ring->position));
}

static inline void group_ring_close(const struct group_ring *ring)
{
	store_release(&ring->header->tail, ring_advance(0, ring->position));
}

static inline void group_ring_pop(struct group_ring *ring, const struct dgram_ring_record *record)
{
	ring->position += group_ring_record_size(record->size);
	ring->number = record->drops + 1;
}
