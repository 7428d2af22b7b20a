/*
 * A queue of datagrams in MAP_SHARED memory, from one writer to one socket. What does not
 * fit is dropped and counted. Either end closes it by clearing RING_OPEN in the tail
 * word, after which the reader takes what is left.
 *
 * Over shared memory the two ends are different processes, and neither trusts a value read from
 * here. Processes related by fork may read one ring together.
 */
#pragma once

#include "ring/datagram.h"
#include "ring/pace.h"
#include "ring/ring.h"

/* In the tail word: pages were given back, perhaps with records that were put and not published. */
#define DGRAM_RING_TRIMMED RING_WELCOME

#define DGRAM_RING_HEADER_SIZE ((size_t)4096)
#define DGRAM_RING_MAX_SIZE ((uint32_t)1 << 30)
/* A socket with a larger SO_RCVBUF could hold more than any ring. */
#define DGRAM_RING_MAX_CAPACITY (DGRAM_RING_MAX_SIZE / 4 * 3)

struct dgram_ring_control {
	/* As a ring's: the position, RING_OPEN and RING_ARMED. */
	alignas(CACHE_LINE) _Atomic uint64_t tail;
	_Atomic uint32_t writer_epoch; /* as a ring's */
	alignas(CACHE_LINE) _Atomic uint64_t head;
	alignas(CACHE_LINE) _Atomic uint32_t drops;

	/* Rarely written. */
	/* A datagram is dropped if more than this is queued before it. */
	alignas(CACHE_LINE) _Atomic uint32_t capacity;
	_Atomic uint32_t slot;	      /* the bit in the ready set that wakes the reader */
	_Atomic uint32_t wants_times; /* otherwise the coarse clock will do */
	_Atomic uint32_t writer_cpu, reader_cpu;
	_Atomic uint32_t lag; /* with more than this queued, the writer holds back */
	/* The reader is moving what is queued to the kernel, which the writer must not overtake. */
	_Atomic uint32_t requeuing;
	_Atomic int32_t source_fd; /* the sending socket, in the writer's process */
	/* The writer has gone on through the kernel, so what is queued here comes first. */
	_Atomic uint32_t bypassed;
	/* Counts the times that the kernel may have given the flow to another socket. */
	_Atomic uint32_t doubts;
	_Atomic uint32_t name_needs; /* of a ring in a file: see udp/carry.c */
	_Atomic uint32_t trimmers;   /* those that are giving pages back just now */
};

/* Comes before each datagram. Records are aligned to its size, so that it never wraps. */
struct dgram_ring_record {
	uint16_t size;
	uint8_t flags; /* enum datagram_flag, and those below */
	uint8_t traffic_class;
	uint32_t drops; /* the ring's, when it was queued */
	uint64_t time;
};

/* Set by the reader: the socket's rings together were over its capacity when this one came. */
#define DGRAM_RING_REFUSED 0x80

/* How a datagram came. */
struct dgram_ring_prefix {
	struct arrival arrival;
	struct endpoint answerer; /* the address that a reply to it would come from */
	uint16_t gap;		  /* as in struct datagram */
};

#define DGRAM_RING_MAX_RECORD (DATAGRAM_MAX_SIZE + 128)

struct dgram_ring {
	struct dgram_ring_control *control;
	uint8_t *data;
	uint32_t size; /* a power of two */
	/* 0 where all its datagrams come as `prefix` says; else each starts with its own. */
	uint32_t prefix_size;
	struct dgram_ring_prefix prefix;

	/* The writer's. */
	uint64_t position, published, known_head;
	uint32_t drops;

	/* Where it ended at the last dgram_ring_trim(), and when it last had no pages to spare. */
	uint64_t reviewed_at, trimmed_at;

	/* The reader's. */
	bool broken;	    /* the writer put something impossible there */
	bool stuck;	    /* its next datagram cannot be moved to the kernel */
	bool inherited;	    /* its writer wakes another process */
	uint64_t known_end; /* spares the writer's line a look for each record */
	uint64_t settled;   /* records before this have waited for the kernel's datagrams */
	uint64_t vetted;    /* records before this were held against the socket's capacity */
	struct pace pace;
	int source_pid; /* of a writer in another process or this one, or 0 */
	uint64_t source_cookie;
	/* Of a ring that is kept in a file: its socket, and that file. */
	struct {
		struct queue_id {
			uint64_t network, socket; /* cookies */
		} id;
		uint64_t inode;
		bool is_maker;
	} file;
	uint32_t refused_bytes, drops_passed, drops_counted;
	/* Set for as long as a transport refers to the ring. Called just before it is freed. */
	void (*release)(struct dgram_ring *ring);
	void *owner;
	void *pool_link;
};

/* A size that never drops a datagram which that capacity admits, up to DGRAM_RING_MAX_SIZE. */
uint32_t dgram_ring_size_for(uint32_t capacity);
size_t dgram_ring_memory_size(uint32_t size);
/* Maps a ring; with a negative descriptor, one that only forked children share. */
struct dgram_ring *dgram_ring_create(int memory_fd, uint32_t size);
void dgram_ring_free(struct dgram_ring *ring);
/* For the reader, before the writer gets it. */
void dgram_ring_open(struct dgram_ring *ring, uint32_t capacity);
/* False if the ring is too small for it. */
bool dgram_ring_set_capacity(const struct dgram_ring *ring, uint32_t capacity);

/* Queues a datagram behind `prefix_size` bytes of prefix, or counts it as dropped. */
void dgram_ring_put(struct dgram_ring *ring, const void *prefix, const struct datagram *datagram,
		    uint64_t time);
/*
 * Shows the reader what was put. Returns whether it must be woken, -EPIPE if it is closed, or
 * -EAGAIN if all that has to be put again.
 */
int dgram_ring_publish(struct dgram_ring *ring);
/* For either end, now and then: gives back an idle ring's pages. False if it is not idle yet. */
bool dgram_ring_trim(struct dgram_ring *ring);

/* Returns what the tail word held. */
static inline uint64_t dgram_ring_close(const struct dgram_ring *ring)
{
	return atomic_fetch_and(&ring->control->tail, ~(RING_OPEN | RING_ARMED));
}

static inline bool dgram_ring_is_open(const struct dgram_ring *ring)
{
	return load_acquire(&ring->control->tail) & RING_OPEN;
}

static inline uint64_t dgram_ring_end(const struct dgram_ring *ring)
{
	return ring_position(load_acquire(&ring->control->tail));
}

static inline bool dgram_ring_is_empty(const struct dgram_ring *ring)
{
	const uint64_t end = dgram_ring_end(ring);

	/* The head is ahead while the writer starts an empty ring from its first page again. */
	return ring->broken || load_acquire(&ring->control->head) - end <= ring->size;
}

static inline size_t dgram_ring_offset(const struct dgram_ring *ring, uint64_t position)
{
	return (size_t)(position & (ring->size - 1));
}

static inline uint32_t dgram_ring_record_size(const struct dgram_ring *ring, size_t size)
{
	const size_t unit = sizeof(struct dgram_ring_record);

	return (uint32_t)((unit + ring->prefix_size + size + unit - 1) & ~(unit - 1));
}

/* Has the start of the next record come along with the tail, instead of after it. */
static inline void dgram_ring_prefetch(const struct dgram_ring *ring, uint64_t position)
{
	__builtin_prefetch(ring->data + dgram_ring_offset(ring, position));
	__builtin_prefetch(ring->data + dgram_ring_offset(ring, position + 64));
}

/* Where those bytes lie, before the ring's end and after its start. */
static inline void dgram_ring_locate(const struct dgram_ring *ring, uint64_t position, size_t size,
				     struct iovec parts[2])
{
	const size_t offset = dgram_ring_offset(ring, position);
	const size_t first = min_size(size, ring->size - offset);

	parts[0] = (struct iovec){ ring->data + offset, first };
	parts[1] = (struct iovec){ ring->data, size - first };
}

/* Copies out of the ring, across its end if need be. */
static inline void dgram_ring_read(const struct dgram_ring *ring, uint64_t position, void *to,
				   size_t size)
{
	const size_t offset = dgram_ring_offset(ring, position);
	const size_t first = min_size(size, ring->size - offset);

	memcpy(to, ring->data + offset, first);
	if (unlikely(first < size))
		memcpy((uint8_t *)to + first, ring->data, size - first);
}
