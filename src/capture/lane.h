/*
 * A lane appends records to one ring or to a series of files. A process has several of each kind,
 * so that its threads seldom meet. Nothing here waits for a reader: what finds no room is counted.
 */
#pragma once

#include "base/clock.h"
#include "base/lock.h"
#include "capture/tap.h"

#define LANE_COUNT 8
/* After a failure to get room. */
#define LANE_PAUSE (100 * MILLISECOND)

/* The lock comes after all of a socket's and a transport's, and before a timer's. */
struct lane {
	alignas(CACHE_LINE) struct lock lock;
	struct capture_header *header; /* or NULL */
	uint8_t *next;
	uint64_t tail;
	size_t room; /* at `next`, for which make_room need not be asked */
	struct capture_loss missed;
	bool is_live;
	uint64_t retry_time; /* on the coarse clock */
};

/* The reader's core has these lines, or none has. */
static ALWAYS_INLINE void lane_write_ahead(const struct lane *lane)
{
	prefetch_for_write(lane->next + 512);
	prefetch_for_write(lane->next + 576);
}

static ALWAYS_INLINE void lane_advance(struct lane *lane, size_t room)
{
	lane->next += room;
	lane->tail += room;
	lane->room -= room;
}

/* Returns whether the lane now has that much room. */
typedef bool room_maker(struct lane *lane, size_t room);

/* These need the lane's lock. `payload` has at least record->size bytes. False: a call is missed.
 */
bool lane_append(struct lane *lane, room_maker *make_room, const struct capture_record *record,
		 const struct datagram *payload);
/* Starts on a header that lane_describe() has filled, or on none. */
void lane_move(struct lane *lane, struct capture_header *header);

/* Fills a new header in. */
void lane_describe(struct capture_header *header, size_t size, size_t lane);
/* Shows readers that a file is in use, for as long as it stays open or mapped. */
void lane_claim(int fd);
uint64_t lane_writer(void);
void lane_forget_writer(void);

/* live.c and recording.c. The last two are for a copy of the process, which may have no others. */
void live_append(size_t lane, struct capture_record *record, const struct datagram *payload);
void recording_append(size_t lane, const struct capture_record *record,
		      const struct datagram *payload);
void live_forget(bool unmaps);
void recording_forget(bool unmaps);
