/*
 * A record for each socket, in memory that `shunt stat` maps from outside. Writing one costs no
 * lock and no system call. Addresses are not stored: the reader finds them from the descriptor.
 */
#pragma once

#include "base/direction.h"
#include "stats/label.h"
#include "stats/socket_option.h"

/* One direction's counters, on their own cache line since two threads may serve one socket. */
struct direction_stats {
	alignas(64) _Atomic uint64_t kernel_bytes;
	_Atomic uint64_t kernel_calls;
	_Atomic uint64_t fast_bytes;
	_Atomic uint64_t fast_calls;
	_Atomic uint64_t stalls; /* TX: times that it was held back. RX: datagrams dropped. */
	_Atomic uint64_t spins;	 /* waits that ended while spinning */
	_Atomic uint64_t sleeps; /* waits that slept */
	_Atomic uint8_t path;	 /* enum path */
};

#define STATS_HISTORY 12
#define DELAY_BUCKETS 16

/* How long data waited before it was read. */
struct delay_stats {
	_Atomic uint64_t reads[DELAY_BUCKETS];
	_Atomic uint64_t untimed; /* reads of data whose arrival is not known */
	_Atomic uint64_t longest; /* in ns */
};

/* What a bucket's delays are shorter than, in ns: 1us, 3us, 10us and so on. The last has no end. */
static inline uint64_t delay_bound(size_t bucket)
{
	uint64_t bound = bucket % 2 ? 3000 : 1000;

	for (size_t i = 0; i < bucket / 2; i++)
		bound *= 10;
	return bound;
}

struct socket_stats {
	struct direction_stats direction[2];
	_Atomic int32_t fd;
	_Atomic uint8_t protocol;  /* IPPROTO_*; 0 in a free record */
	_Atomic uint8_t reason;	   /* enum reason; NONE while either direction is fast */
	_Atomic uint8_t fast_path; /* enum path that carried fast_bytes; see stats_set_reason() */
	_Atomic uint8_t has_no_mirror;	/* it is in a group that only RDMA brings */
	_Atomic uint8_t is_polled;	/* a wait for the kernel's input spins */
	_Atomic uint32_t upgrades;	/* times a direction turned fast */
	_Atomic uint64_t longest_stall; /* in ns */
	_Atomic uint32_t option;	/* the id of the one that the reason SOCKET_OPTION means */
	_Atomic uint32_t change_count;
	/* The last changes of path, as by path_change_pack(). Entry n is at n % STATS_HISTORY. */
	_Atomic uint64_t changes[STATS_HISTORY];
	struct delay_stats delays;
};

/* Each counter has one writer at a time, so it needs no atomic instruction. */
static ALWAYS_INLINE void stats_add(_Atomic uint64_t *counter, uint64_t amount)
{
#if defined(__x86_64__)
	/* gcc makes three instructions of the other form. */
	__asm__("addq %1, %0" : "+m"(*(uint64_t *)counter) : "er"(amount) : "cc");
#else
	store_relaxed(counter, load_relaxed(counter) + amount);
#endif
}

/* A stall has lasted that long so far. Needs the send lock. */
static inline void stats_time_stall(struct socket_stats *record, uint64_t duration)
{
	if (duration > load_relaxed(&record->longest_stall))
		store_relaxed(&record->longest_stall, duration);
}

/* For a stall that is over before anybody could look. */
static inline void stats_count_stall(struct socket_stats *record, uint64_t duration)
{
	stats_add(&record->direction[TX].stalls, 1);
	stats_time_stall(record, duration);
}

/* With the receive lock, for a read of data that arrived then by the wall clock, or 0 if unknown.
 */
void stats_count_delay(struct socket_stats *record, uint64_t arrival);

/* Lets `shunt disable` reach a process that has no record yet, such as one that only listens. */
void stats_publish(void);
/* Gives up the descriptor by which others find the records, until a later socket gets one. */
void stats_withdraw(void);

/*
 * A zeroed record with reason YOUNG. Never NULL: when memory is short it is &stats_unlisted. With a
 * `port` it is labelled with that, and otherwise not yet.
 */
struct socket_stats *stats_open(int fd, int protocol, uint16_t port);
/* The same for a socket that has gone without so far, and is not to be counted as such again. */
struct socket_stats *stats_try_open(int fd, int protocol, uint16_t port);
/* Its counts so far stay with the old label, if it had one. */
void stats_relabel(struct socket_stats *record, const struct stats_label *label);
/* Adds the record to the process's totals and frees it. */
void stats_close(struct socket_stats *record);
/* With that direction's lock. A change enters the history, with its cause if it is to the kernel.
 */
void stats_set_path(struct socket_stats *record, enum direction direction, enum path path,
		    enum reason cause);
/*
 * Sets the reason and, if it changed, counts it in the process's totals. Call it after a
 * direction's path is stored, since it also notes which fast path the socket has.
 */
void stats_set_reason(struct socket_stats *record, enum reason reason);

/* Counts a wait in poll, select or epoll, which belongs to no one socket. */
void stats_count_wait(bool slept);

/* Counts a malformed or forged message, which belongs to no socket. */
void stats_count_rejected(void);
uint64_t stats_rejected(void);
/* Counts a call that a recording has missed. */
void stats_count_unrecorded(void);

/* A record that nobody reads, for sockets that have none of their own. */
extern struct socket_stats stats_unlisted;

/* What the command can turn on. A forked child starts with its parent's. */
enum stats_switch {
	STATS_DISABLED = 1 << 0,
	STATS_TIMES_READS = 1 << 1,
};

extern const _Atomic uint32_t *_Atomic stats_switches;

static inline bool stats_is_switched(enum stats_switch which)
{
	const _Atomic uint32_t *word = load_acquire(&stats_switches);

	return load_relaxed(word) & which;
}

/*
 * In a forked child, after ownfd_close_all(): unmaps the parent's records, which the caller must
 * no longer touch, and resets the lock. The next stats_open() starts the child's own.
 */
void stats_forget(void);
