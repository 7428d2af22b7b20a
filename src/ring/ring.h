/*
 * One direction of a link: a byte ring, and the words that say where it fits into the TCP stream.
 *
 *   stream = kernel[0, kernel_start) + ring + kernel[kernel_start, ...)      and so on again
 *
 * The tail word goes closed -> WELCOME (by the reader, once the ring is empty) -> OPEN (by the
 * writer) -> closed (by either: the seal). Positions count up through all such rounds.
 *
 * Over shared memory both ends use the same words. Over RDMA each end has its own copy, which the
 * transport keeps up to date. Either way the peer controls them: trust no value read from here.
 */
#pragma once

#include "base/clock.h"
#include "base/thread.h"

#define RING_OPEN UINT64_C(1)
#define RING_WELCOME UINT64_C(2)
/* The reader is not looking. Whoever next moves the tail or seals clears this and wakes it. */
#define RING_ARMED UINT64_C(4)
#define RING_POSITION_SHIFT 3

/*
 * With this in reader_state, a FIN from the reader does not show that it has gone. While the ring
 * has bytes, a program without Shunt holds only a stand-in, so no shutdown goes unannounced.
 */
#define RING_READER_HALF_CLOSED 1U
/* The reader is closing with bytes unread, and sends the reset itself. */
#define RING_READER_RESETS 2U

#define RING_NO_CPU UINT32_MAX

#define RING_MARKS 64

/* When the bytes before that position arrived, by clock_wall(). */
struct ring_mark {
	_Atomic uint64_t end, time;
};

struct ring_control {
	/* The writer's line. */
	alignas(CACHE_LINE) _Atomic uint64_t tail;
	/* Bytes written to the kernel socket before the ring opened. Stored before RING_OPEN. */
	_Atomic uint64_t kernel_start;
	/* The position that lies at data[0]. The writer may move it while the ring is empty. */
	_Atomic uint64_t origin;
	/* For epoll's order. The reader asks to be told when the tail leaves a position. */
	_Atomic uint64_t stamp_wanted, stamp_position, stamp;
	/* The writing thread's thread_kernel_epoch(). */
	_Atomic uint32_t writer_epoch;
	/* For receive stamps. The reader asks for a mark with each move of the tail. */
	_Atomic uint32_t wants_marks, mark_count;

	/* The reader's line. */
	alignas(CACHE_LINE) _Atomic uint64_t head;
	/* Bytes read from the kernel socket. The writer takes any change as a sign of life. */
	_Atomic uint64_t kernel_read;

	/* Rarely written. */
	/* The writer waits for room. Whoever frees enough or seals clears this and wakes it. */
	alignas(CACHE_LINE) _Atomic uint32_t writer_armed;
	/* Among the processes that share the reading end: see tcp/loan.h. */
	_Atomic uint32_t recall;
	_Atomic uint32_t reader_state;
	/* The writer's program fills the ring in place, so the reader must not give pages back. */
	_Atomic uint32_t writer_reserves;

	alignas(CACHE_LINE) struct ring_mark marks[RING_MARKS];
};

struct ring {
	struct ring_control *control;
	uint8_t *data;
	uint32_t size; /* a power of two */
};

static inline uint64_t ring_position(uint64_t tail)
{
	return tail >> RING_POSITION_SHIFT;
}

/* Whether the reader's death would now be a reset that nobody else reports. */
static inline bool ring_awaits_reader(const struct ring_control *control)
{
	return ring_position(atomic_load(&control->tail)) != atomic_load(&control->head) &&
	       !atomic_load(&control->reader_state);
}

static inline uint64_t ring_advance(uint64_t tail, size_t bytes)
{
	return tail + ((uint64_t)bytes << RING_POSITION_SHIFT);
}

static inline size_t ring_offset(const struct ring *ring, uint64_t position)
{
	return (size_t)((position - load_relaxed(&ring->control->origin)) & (ring->size - 1));
}

/* A writer that found the ring full counts as writable again from this much room on. */
static inline uint32_t ring_wake_room(const struct ring *ring)
{
	return ring->size / 4;
}

/*
 * Before the tail word moves on from that position, or closes there. `now` is clock_wall(), or 0 if
 * that has not been read. Returns whether a stamp was wanted.
 */
static inline bool ring_stamp(struct ring_control *control, uint64_t position, uint64_t now)
{
	if (likely(load_relaxed(&control->stamp_wanted) != position))
		return false;
	store_relaxed(&control->stamp_position, position);
	store_relaxed(&control->stamp, now ? now : clock_wall());
	return true;
}

/* Whether that or the next has anything to do. */
static inline bool ring_wants_times(const struct ring_control *control, uint64_t position)
{
	return load_relaxed(&control->stamp_wanted) == position ||
	       load_relaxed(&control->wants_marks);
}

/* Before the tail word moves to `end`. Returns whether a mark was wanted. */
static inline bool ring_mark(struct ring_control *control, uint64_t end)
{
	uint32_t count;

	if (likely(!load_relaxed(&control->wants_marks)))
		return false;
	count = load_relaxed(&control->mark_count);
	store_relaxed(&control->marks[count % RING_MARKS].time, clock_wall());
	store_relaxed(&control->marks[count % RING_MARKS].end, end);
	store_release(&control->mark_count, count + 1);
	return true;
}

/*
 * The index of the mark for the byte before `end`, or -1. If its own is gone that is a later
 * byte's, as when the kernel merges what waits to be read.
 */
static inline int ring_find_mark(const struct ring_control *control, uint64_t end)
{
	const uint32_t count = load_acquire(&control->mark_count);
	int found = -1;

	for (uint32_t age = 1; age <= RING_MARKS; age++) {
		const uint32_t index = (count - age) % RING_MARKS;

		if (load_relaxed(&control->marks[index].end) < end)
			break;
		found = (int)index;
	}
	return found;
}

/* Only a change is stored: a reader that spins could take the line back before the commit. */
static inline void ring_tell_epoch(_Atomic uint32_t *writer_epoch, uint32_t *told)
{
	const uint32_t epoch = thread_kernel_epoch();

	if (unlikely(epoch != *told))
		store_relaxed(writer_epoch, *told = epoch);
}

/* Closes the tail word and returns what it held. */
static inline uint64_t ring_close(const struct ring *ring)
{
	return atomic_fetch_and(&ring->control->tail, ~(RING_OPEN | RING_WELCOME | RING_ARMED));
}
