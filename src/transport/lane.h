/*
 * A queue of datagrams in MAP_SHARED memory, from one writer to one socket. What does not
 * fit is dropped and counted. Either end closes it by clearing RING_OPEN in the tail
 * word, after which the reader takes what is left.
 *
 * Over shared memory the two ends are different processes, and neither trusts a value read from
 * here. Processes related by fork may read one lane together.
 */
#pragma once

#include "transport/datagram.h"
#include "transport/pace.h"
#include "transport/ring.h"

#define LANE_HEADER_SIZE ((size_t)4096)
#define LANE_MAX_SIZE ((uint32_t)64 << 20)

struct lane_control {
	/* As a ring's: the position, RING_OPEN and RING_ARMED. */
	alignas(CACHE_LINE) _Atomic uint64_t tail;
	_Atomic uint32_t writer_epoch; /* as a ring's */
	alignas(CACHE_LINE) _Atomic uint64_t head;
	alignas(CACHE_LINE) _Atomic uint32_t drops;

	/* Rarely written. */
	/* A datagram is dropped if more than this is queued before it. */
	alignas(CACHE_LINE) _Atomic uint32_t capacity;
	_Atomic uint32_t slot;	      /* the bit on the board that wakes the reader */
	_Atomic uint32_t wants_times; /* otherwise the coarse clock will do */
	_Atomic uint32_t writer_cpu, reader_cpu;
	_Atomic uint32_t lag; /* with more than this queued, the writer holds back */
	/* The reader is moving what is queued to the kernel, which the writer must not overtake. */
	_Atomic uint32_t requeuing;
	_Atomic int32_t source_fd; /* the sending socket, in the writer's process */
	/* The writer has gone on through the kernel, so what is queued here comes first. */
	_Atomic uint32_t bypassed;
};

/* Comes before each datagram. Records are aligned to its size, so that it never wraps. */
struct lane_record {
	uint16_t size;
	uint16_t flags; /* enum datagram_flag, and LANE_REFUSED */
	uint32_t drops; /* the lane's, when it was queued */
	uint64_t time;
};

/* Set by the reader: the socket's lanes together were over its capacity when this one came. */
#define LANE_REFUSED 0x8000

/* How a datagram came. */
struct lane_prefix {
	struct arrival arrival;
	struct endpoint answerer; /* the address that a reply to it would come from */
};

#define LANE_MAX_RECORD (DATAGRAM_MAX_SIZE + 128)

struct lane {
	struct lane_control *control;
	uint8_t *data;
	uint32_t size; /* a power of two */
	/* 0 where all its datagrams come as `prefix` says; else each starts with its own. */
	uint32_t prefix_size;
	struct lane_prefix prefix;

	/* The writer's. */
	uint64_t position, published, known_head;
	uint32_t drops;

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
	/* Of a lane that is kept in a file: its socket, and that file. */
	struct {
		struct queue_id {
			uint64_t network, socket; /* cookies */
		} id;
		uint64_t inode;
	} file;
	uint32_t refused_bytes, drops_passed, drops_counted;
	/* Set for as long as a transport refers to the lane. Called just before it is freed. */
	void (*release)(struct lane *lane);
	void *owner;
	void *pool_link;
};

/* A size that never drops a datagram which that capacity admits, up to LANE_MAX_SIZE. */
uint32_t lane_size_for(uint32_t capacity);
size_t lane_memory_size(uint32_t size);
/* Maps a lane; with a negative descriptor, one that only forked children share. */
struct lane *lane_create(int memory_fd, uint32_t size);
void lane_free(struct lane *lane);
/* For the reader, before the writer gets it. */
void lane_open(struct lane *lane, uint32_t capacity);
/* False if the lane is too small for it. */
bool lane_set_capacity(const struct lane *lane, uint32_t capacity);

/* Queues a datagram behind `prefix_size` bytes of prefix, or counts it as dropped. */
void lane_put(struct lane *lane, const void *prefix, const struct datagram *datagram,
	      uint64_t time);
/* Shows the reader what was put. Returns whether it must be woken, or -EPIPE if it is closed. */
int lane_publish(struct lane *lane);

/* Sends through a kernel socket, from that address. Returns the size or a negative errno. */
long datagram_send_as(int fd, const struct endpoint *source, const struct endpoint *destination,
		      struct iovec *parts, size_t count);

/* Returns what the tail word held. */
static inline uint64_t lane_close(const struct lane *lane)
{
	return atomic_fetch_and(&lane->control->tail, ~(RING_OPEN | RING_ARMED));
}

static inline bool lane_is_open(const struct lane *lane)
{
	return load_acquire(&lane->control->tail) & RING_OPEN;
}

static inline uint64_t lane_end(const struct lane *lane)
{
	return ring_position(load_acquire(&lane->control->tail));
}

static inline bool lane_is_empty(const struct lane *lane)
{
	return lane->broken || load_acquire(&lane->control->head) == lane_end(lane);
}

static inline size_t lane_offset(const struct lane *lane, uint64_t position)
{
	return (size_t)(position & (lane->size - 1));
}

static inline uint32_t lane_record_size(const struct lane *lane, size_t size)
{
	const size_t unit = sizeof(struct lane_record);

	return (uint32_t)((unit + lane->prefix_size + size + unit - 1) & ~(unit - 1));
}

/* Has the start of the next record come along with the tail, instead of after it. */
static inline void lane_prefetch(const struct lane *lane, uint64_t position)
{
	__builtin_prefetch(lane->data + lane_offset(lane, position));
	__builtin_prefetch(lane->data + lane_offset(lane, position + 64));
}

/* Where those bytes lie, before the lane's end and after its start. */
static inline void lane_locate(const struct lane *lane, uint64_t position, size_t size,
			       struct iovec parts[2])
{
	const size_t offset = lane_offset(lane, position);
	const size_t first = min_size(size, lane->size - offset);

	parts[0] = (struct iovec){ lane->data + offset, first };
	parts[1] = (struct iovec){ lane->data, size - first };
}

/* Copies out of the lane, across its end if need be. */
static inline void lane_read(const struct lane *lane, uint64_t position, void *to, size_t size)
{
	const size_t offset = lane_offset(lane, position);
	const size_t first = min_size(size, lane->size - offset);

	memcpy(to, lane->data + offset, first);
	if (unlikely(first < size))
		memcpy((uint8_t *)to + first, lane->data, size - first);
}
