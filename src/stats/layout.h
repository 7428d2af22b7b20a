/* The memfd in which a process publishes its statistics: a header, then chunks of slots. */
#pragma once

#include "stats/stats.h"

#define STATS_MEMFD_NAME "shunt-stats"
#define STATS_MAGIC UINT64_C(0x74617473746e6873) /* "shntstat" */
/* Raise it with any change to these structs, or to the order of the reasons. */
#define STATS_VERSION 5

/* Both are multiples of the largest page size. */
#define STATS_HEADER_SIZE ((size_t)64 * 1024)
#define STATS_CHUNK_SIZE (STATS_CHUNK_SLOTS * sizeof(struct stats_slot))
#define STATS_CHUNK_SLOTS 1024
#define STATS_MAX_CHUNKS 1024
#define STATS_MAX_REASONS 256
#define STATS_WAIT_LINES 128
#define STATS_MAX_LABELS 128

/* What the earlier sockets of a slot did in one direction. */
struct retired_stats {
	_Atomic uint64_t bytes[PATH_COUNT], calls[PATH_COUNT];
	_Atomic uint64_t stalls, spins, sleeps;
};

/*
 * Totals are kept by slot so that a reader gets each socket exactly once, live or retired, however
 * fast sockets come and go: its counters never run backwards.
 */
struct stats_slot {
	struct socket_stats live;
	/* Odd while the slot changes hands. */
	_Atomic uint32_t sequence;
	uint32_t index, next_free;
	/* All of its counts, live and retired, are part of this label's. The first label is none.
	 */
	_Atomic uint32_t label;
	_Atomic uint64_t retired_sockets, retired_upgrades, retired_longest_stall;
	struct retired_stats retired[2];
};

struct stats_header {
	_Atomic uint64_t magic; /* stored last */
	uint32_t version, slot_size;
	/* As the process itself sees it. */
	int32_t pid;
	/* The only word that is written from outside: enum stats_switch. */
	_Atomic uint32_t switches;
	alignas(CACHE_LINE) _Atomic uint32_t slot_count;
	/* Sockets that got no slot. */
	_Atomic uint64_t unlisted;
	/* Times that a socket was given each reason. */
	_Atomic uint64_t reasons[STATS_MAX_REASONS];
	/* Malformed or forged RDMA datagrams and lookups. */
	_Atomic uint64_t rejected;
	/* Calls that a recording has missed. */
	_Atomic uint64_t unrecorded;
	/* Threads take these in turn, so that few ever share a line. */
	struct wait_stats {
		alignas(CACHE_LINE) _Atomic uint64_t spins;
		_Atomic uint64_t sleeps;
	} waits[STATS_WAIT_LINES];
	/* Odd while a slot changes its label. */
	alignas(CACHE_LINE) _Atomic uint32_t label_sequence;
	_Atomic uint32_t last_label;
	/* In the order of their first use. */
	struct stats_label labels[STATS_MAX_LABELS];
	/* What slots had when they left a label, less what they had when they came, modulo 2^64. */
	struct retired_stats label_offsets[STATS_MAX_LABELS][2];
};

_Static_assert(sizeof(struct stats_header) <= STATS_HEADER_SIZE, "the header fits");
_Static_assert(STATS_CHUNK_SIZE % STATS_HEADER_SIZE == 0, "chunks can be mapped one by one");
_Static_assert(REASON_COUNT <= STATS_MAX_REASONS, "a reason fits in a byte");

struct path_change {
	uint64_t time; /* microseconds of the wall clock */
	enum direction direction;
	enum path path;
	enum reason cause;
};

/* One word, so that a reader never sees half of it. It is never 0. */
static inline uint64_t path_change_pack(struct path_change change)
{
	return change.time << 11 | (uint64_t)change.direction << 10 | (uint64_t)change.path << 8 |
	       (uint8_t)change.cause;
}

static inline struct path_change path_change_unpack(uint64_t word)
{
	return (struct path_change){ word >> 11, word >> 10 & 1, word >> 8 & 3, word & UINT8_MAX };
}

/* The path that the record's fast counters belong to. */
static inline enum path stats_fast_path(const struct socket_stats *record)
{
	return load_relaxed(&record->fast_path) == PATH_RDMA ? PATH_RDMA : PATH_SHM;
}

/* ThreadSanitizer refuses fences, and cannot see the other process anyway. */
static inline void stats_fence(memory_order order)
{
#ifdef __SANITIZE_THREAD__
	atomic_signal_fence(order);
#else
	atomic_thread_fence(order);
#endif
}
