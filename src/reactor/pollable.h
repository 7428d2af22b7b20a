/*
 * Something that poll, select and epoll can wait on, and whose readiness Shunt may have to judge.
 */
#pragma once

#include <poll.h>

#include "base/direction.h"
#include "reactor/control.h"
#include "reactor/home.h"
#include "reactor/wait_queue.h"

#define POLL_INPUT ((uint32_t)(POLLIN | POLLRDNORM))
#define POLL_OUTPUT ((uint32_t)(POLLOUT | POLLWRNORM))
#define POLL_ALWAYS ((uint32_t)(POLLERR | POLLHUP))
#define BOTH_DIRECTIONS (POLLIN | POLLOUT)

/* Among a pin's events: it is for a read or write, which no entry of the error queue ends. */
#define PIN_TRANSFER (UINT32_C(1) << 24)
#define PIN_BITS 20
#define PIN_MASK ((UINT64_C(1) << PIN_BITS) - 1)

/* The least `spin`: the peer needs this very CPU to answer, so only giving it up can help. */
#define SPIN_BY_YIELDING 1

/* Where a spin has to ask: the wait's own kernel descriptors, or the reactor. */
#define POLLS_KERNEL 1
#define POLLS_REACTOR 2

struct poll_query {
	uint32_t events;
	/* Bytes that make it readable; 0 means the socket's SO_RCVLOWAT. */
	size_t low_water;
	/*
	 * Make sure that the wait queue is signalled at the next change. Beside `events`, the
	 * compiler would load both at once, and that load would wait for every earlier store.
	 */
	bool arm;
	/* It wants `arrival`, and so has the writer stamp the input that comes next. */
	bool ordered;
	/* Input that was there at the last such query does not count for `arrival`. */
	bool edge_triggered;
	/* A read or write is waiting, for which a transmit stamp is no POLLERR. */
	bool is_transfer;

	/* Set if the input is now the kernel's, and a spin is to ask for it at every turn. */
	uint8_t polls; /* POLLS_* */
	/* Raised to how long spinning on it is worthwhile. */
	uint64_t spin;
	/* Lowered to when the answer may change without a signal. */
	uint64_t deadline;
	/* Changes whenever an edge-triggered waiter would be woken for these events. */
	uint64_t edge;
	/*
	 * When its input came, by clock_wall(). The kernel does not say, so what it brought has
	 * the number of the reactor's report instead, or 0, and sorts before the rest.
	 */
	uint64_t arrival;
	/* Changes when the input's writer has used a kernel descriptor since it last wrote. */
	uint32_t writer_epoch;
};

struct pollable {
	struct wait_queue waiters;
	/* Returns the query's events that hold, with POLLERR and POLLHUP. Never waits. */
	uint32_t (*poll)(struct pollable *pollable, struct poll_query *query);
	/* The cache line that a peer changes with each input, or NULL. Only for prefetching. */
	_Atomic(const volatile void *) input_line;
	/* How long a wait for it polls the kernel before it sleeps. */
	_Atomic uint64_t kernel_spin;
	/* The kernel's answer alone is not enough. */
	_Atomic bool managed;
	/* The program waits for its input in a way that Shunt sees, and so would hear of a ring. */
	_Atomic bool wait_known;
	/* As of the last epoll_ctl, it is a listening socket. */
	_Atomic bool listens;
	/* It was in no epoll set when another program got it, which may have put it into one. */
	_Atomic bool left_unregistered;
	/* The last that an epoll set saw, for one that deletes it and adds it again. */
	_Atomic uint32_t writer_epoch;
	/* Of the thread that waits on the epoll set which has it, or on the set that it is; or 0.
	 */
	_Atomic uint32_t home;
	/* One of the descriptors that refer to it, or -1. */
	_Atomic int fd;
	/*
	 * For each direction: a generation, a count for pollable_is_awaited(), and how many calls
	 * or epoll sets now rely on the kernel alone. While there are any, that direction must not
	 * leave the kernel.
	 */
	_Atomic uint64_t pins[2];
	struct control_job job;
};

/*
 * Pins outlive no object and keep none alive: a call that never returns, after a longjmp,
 * only leaves its socket on the kernel.
 */
struct pin {
	struct pollable *pollable;
	uint32_t generation;
	uint32_t events;
};

/* For new memory or an earlier object's, whose pins become void. */
void pollable_init(struct pollable *pollable, int fd,
		   uint32_t (*poll)(struct pollable *, struct poll_query *));

/* Pins the directions that the events concern. Test `managed` afterwards, not before. */
struct pin pollable_pin(struct pollable *pollable, uint32_t events);
/* Harmless on a pin that is zeroed or void. */
void pollable_unpin(struct pin *pin);
/*
 * Brackets a real call, so that its first few pins are dropped if the thread is cancelled in it. A
 * cleanup handler would not do, since longjmp out of a signal handler leaves one dangling.
 */
void pins_entrust(const struct pin *pins, size_t number);
void pins_reclaim(void);
void pollable_void_pins(struct pollable *pollable);
bool pin_is_valid(const struct pin *pin);

static inline bool pollable_is_pinned(struct pollable *pollable, enum direction direction)
{
	return atomic_load(&pollable->pins[direction]) & PIN_MASK;
}

/* Whether a poll or an epoll set relies on the kernel alone, and so for POLLERR too. */
static inline bool pollable_is_awaited(struct pollable *pollable)
{
	return (atomic_load(&pollable->pins[RX]) | atomic_load(&pollable->pins[TX])) >> PIN_BITS &
	       PIN_MASK;
}

/* The real calls that are reading it. A wait for output alone makes that one too few. */
static inline uint64_t pollable_count_reads(struct pollable *pollable)
{
	const uint64_t rx = atomic_load(&pollable->pins[RX]), tx = atomic_load(&pollable->pins[TX]);
	const uint64_t waits = (rx >> PIN_BITS & PIN_MASK) + (tx >> PIN_BITS & PIN_MASK);

	return (rx & PIN_MASK) - min_u64(rx & PIN_MASK, waits);
}

/* Whether a real call is sending on it. */
static inline bool pollable_is_sending(struct pollable *pollable)
{
	const uint64_t pins = atomic_load(&pollable->pins[TX]);

	return (pins & PIN_MASK) > (pins >> PIN_BITS & PIN_MASK);
}

static inline bool pollable_wait_is_known(const struct pollable *pollable)
{
	return load_relaxed(&pollable->wait_known);
}

static inline void pollable_note_wait(struct pollable *pollable)
{
	if (unlikely(!pollable_wait_is_known(pollable)))
		store_relaxed(&pollable->wait_known, true);
}

/* For a managed socket whose next input may come through the kernel, or `is_likely` to. */
static inline void pollable_suggest_polling(const struct pollable *pollable,
					    struct poll_query *query, bool is_likely)
{
	const uint64_t spin = load_relaxed(&pollable->kernel_spin);

	query->spin = max_u64(query->spin, spin);
	if (spin && is_likely)
		query->polls |= POLLS_REACTOR;
}

/* An epoll set's sockets share their queues, since only a queue keeps the order of arrivals. */
static inline uint32_t pollable_home(const struct pollable *pollable)
{
	const uint32_t home = load_relaxed(&pollable->home);

	return home ? home : home_of_thread();
}

/* For the reactor, which reads it only while it cannot change. */
static inline const int *pollable_fd_slot(const struct pollable *pollable)
{
	return (const int *)&pollable->fd;
}

static inline uint32_t direction_events(enum direction direction)
{
	return direction == RX ? POLLIN : POLLOUT;
}
