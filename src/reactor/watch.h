/*
 * Knows the state of the kernel socket under a managed object without asking each time. The reactor
 * reports its edges, so "not ready" can be believed until the next one; "ready" is checked before
 * use.
 */
#pragma once

#include "reactor/pollable.h"
#include "reactor/reactor.h"

/* The word holds the events, then a count of reports from the reactor, then one of input edges. */
#define WATCH_REPORT_SHIFT 16
#define WATCH_EDGE_SHIFT 32

struct socket_watch {
	_Atomic uint64_t word;
	_Atomic bool active;
	_Atomic uint32_t hang_ups; /* reports with POLLHUP */
	/* Among all sockets' reports of input, the number of its latest. */
	_Atomic uint64_t input_report;
	uint32_t events;
	struct pollable *pollable;
	/* Stands in for sys_poll_one(), unless NULL. */
	uint32_t (*poll)(struct pollable *pollable, uint32_t events);
	struct reactor_fd entry;
};

void socket_watch_init(struct socket_watch *watch, struct pollable *pollable, uint32_t events);
/* From here on each edge signals the pollable's wait queue. Harmless if it already watches. */
int socket_watch_start(struct socket_watch *watch);
void socket_watch_stop(struct socket_watch *watch);
/* Makes another descriptor of the same socket the pollable's. */
void socket_watch_move(struct socket_watch *watch, int fd);

/* All its events. Those of `wanted` that are set are certain; the rest are as of a reactor_poll. */
uint32_t socket_watch_events(struct socket_watch *watch, uint32_t wanted);

/* Has the kernel asked about these events the next time that they are wanted. */
static inline void socket_watch_doubt(struct socket_watch *watch, uint32_t events)
{
	atomic_fetch_or(&watch->word, events);
}

static inline bool socket_watch_suspects(const struct socket_watch *watch, uint32_t events)
{
	return load_relaxed(&watch->word) & events;
}

static inline uint32_t socket_watch_input_edges(const struct socket_watch *watch)
{
	return (uint32_t)(load_relaxed(&watch->word) >> WATCH_EDGE_SHIFT);
}

/* Changes with every edge of any kind. */
static inline uint64_t socket_watch_reports(const struct socket_watch *watch)
{
	return load_relaxed(&watch->word) >> WATCH_REPORT_SHIFT;
}

/* Bracket a call that shows these events not to hold. */
static inline uint64_t socket_watch_mark(const struct socket_watch *watch)
{
	return load_acquire(&watch->word);
}

static inline void socket_watch_clear(struct socket_watch *watch, uint64_t mark, uint32_t events)
{
	atomic_compare_exchange_strong(&watch->word, &mark, mark & ~(uint64_t)events);
}
