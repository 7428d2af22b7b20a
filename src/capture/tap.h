/*
 * The tap shows a socket's traffic to `shunt capture` and to a recording. It sits where the program
 * sends and reads, so it sees each byte once whatever its path, and changes no path.
 */
#pragma once

#include "base/direction.h"
#include "capture/format.h"
#include "ring/datagram.h"
#include "stats/stats.h"

/* For one direction of a socket, under that direction's lock. It starts as zeroes. */
struct tap {
	uint64_t socket; /* 0 until it is aimed */
	uint64_t offset;
	uint64_t next_look; /* at the kernel: for its byte count, or for a route */
	uint32_t connection;
	struct flow flow;
	uint8_t lane;
	uint8_t flags;	      /* for its next record */
	bool is_contradicted; /* the kernel has counted other bytes than the process */
	bool is_corked;
	bool is_recorded;
	bool is_ignored;
};

extern struct capture_switch capture_switch __attribute__((visibility("hidden")));

static ALWAYS_INLINE bool tap_is_on(void)
{
	return unlikely(load_relaxed(&capture_switch.is_on));
}

/* It may be on only to time reads. */
static ALWAYS_INLINE bool tap_takes_bytes(void)
{
	return load_relaxed(&capture_switch.is_live) || load_relaxed(&capture_switch.records);
}

static ALWAYS_INLINE bool tap_times_reads(void)
{
	return unlikely(load_relaxed(&capture_switch.times_reads));
}

/* At each upkeep, so that a read need not look at the statistics. Returns tap_times_reads(). */
static inline bool tap_follow_stats(void)
{
	const bool is_wanted = stats_is_switched(STATS_TIMES_READS);

	if (is_wanted != tap_times_reads())
		store_relaxed(&capture_switch.times_reads, is_wanted);
	return is_wanted;
}

static ALWAYS_INLINE bool tap_is_wanted(const struct tap *tap)
{
	return tap->is_recorded || load_relaxed(&capture_switch.is_live);
}

/* After the settings are loaded. */
void tap_start(void);
/* Before the first record, and whenever the flow has changed. */
void tap_aim(struct tap *tap, int fd, const struct flow *flow, bool is_recorded);
/* Adds what the tap knows to a record, and may change it further. `payload` may be NULL. */
void tap_write(struct tap *tap, struct capture_record *record, const struct datagram *payload);
/* live.c: for a whole call's bytes in one piece. `start` is the record's first four bytes. */
bool live_append_quickly(const struct tap *tap, uint32_t start, uint64_t time, uint64_t offset,
			 const void *bytes, uint16_t size);

/* As tap_write(), with the commonest record kept in registers until it is in the ring. */
static ALWAYS_INLINE void tap_show(struct tap *tap, const struct capture_record *record,
				   const struct datagram *payload)
{
	const uint32_t start = record->kind | (uint32_t)record->flags << 8 |
			       (uint32_t)record->direction << 16 | (uint32_t)record->path << 24;
	struct capture_record copy;

	if (likely(!tap->is_recorded && !tap->flags && record->size &&
		   record->size == record->length &&
		   record->size <= payload->parts->iov_len - payload->offset) &&
	    likely(live_append_quickly(tap, start, record->time, record->offset,
				       (const uint8_t *)payload->parts->iov_base + payload->offset,
				       record->size)))
		return;
	copy = *record;
	tap_write(tap, &copy, payload);
}

/* For a record that only tells of an event. */
void tap_note(struct tap *tap, enum capture_kind kind, enum direction direction, uint8_t flags);
/* From now on the process may move bytes that no tap sees. */
void tap_note_blindness(enum reason reason);
/* Before it enters a namespace from which it may not reach the command. */
void tap_note_departure(void);
/* In a copy of the process that was made without fork's locks. */
void tap_disown(void);
