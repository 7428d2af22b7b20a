/*
 * Where everything that can end a wait comes together: one internal epoll set for descriptors, and
 * a short list of sources that spinning threads poll in memory. Handlers turn what arrives into
 * wait queue signals. Any application thread may run them, and none does while all are busy
 * elsewhere.
 *
 * Handlers run under reactor_lock, which comes after a stream's locks and before a transport's own.
 */
#pragma once

#include "base/lock.h"
#include "reactor/home.h"

extern struct lock reactor_lock;

/* Why the program's threads are running the reactor themselves. The control thread clears it. */
#define REACTOR_HAS_INPUT 1 /* for a socket or a sleeper: each event would wake two threads */
#define REACTOR_IS_POLLED 2
extern _Atomic uint8_t reactor_use;

static inline void reactor_note_use(uint8_t use)
{
	if (!(load_relaxed(&reactor_use) & use))
		reactor_use |= use;
}

struct reactor_fd {
	/* Must point to where the descriptor's current number is kept. */
	const int *fd;
	uint32_t events;
	void (*ready)(struct reactor_fd *entry, uint32_t events);
};

/*
 * A device's queue, which has a lock of its own. A spinning thread polls only those that it has
 * used, and without reactor_lock. Its memory must keep its type for good.
 */
struct poller {
	/* Unless it `waits`, it leaves the work to a thread that is at it already. */
	void (*poll)(struct poller *poller, bool waits);
	_Atomic uint32_t homes, last_user;
};

/* What a socket has seen of the other users of its queue. */
struct crowding {
	uint32_t home, meetings;
};

/*
 * For a look every millisecond or more, while the socket is in use from that home. Returns true
 * each time that it has met other homes often enough to be worth a queue of its own.
 */
bool poller_is_crowded(struct poller *poller, struct crowding *crowding, uint32_t home);

static inline void poller_note_use(struct poller *poller)
{
	if (unlikely(!(load_relaxed(&poller->homes) & own_home)))
		poller->homes |= home_of_thread();
}

/* A source is hot (polled in memory) or armed (its next event makes a reactor descriptor ready). */
struct reactor_source {
	/* Not zero when there is something to collect; stays mapped for good. */
	const _Atomic uint64_t *pending;
	/* In its place. */
	struct poller *poller;
	void (*collect)(struct reactor_source *source);
	/* The reactor collects once more afterwards, for what came in between. */
	void (*arm)(struct reactor_source *source);
	bool known; /* the reactor's own; false at first */
};

/* These need reactor_lock. After a removal the handlers are not called again. */
int reactor_add(struct reactor_fd *entry);
/* Harmless if the entry was not added. */
void reactor_remove(struct reactor_fd *entry);
/* Hands over a source that is new or whose descriptor fired: collects, then polls or arms it. */
void reactor_source_woke(struct reactor_source *source);
void reactor_source_remove(struct reactor_source *source);

/* The rest take reactor_lock themselves. */

/* Opens the set now, so that a thread which runs beside the program will not have to. True if it
 * was not open before. */
bool reactor_prepare(void);
/* The descriptor that turns ready when there is work, or -1 while it is a sleeper's to watch. */
int reactor_unwatched_fd(void);
/* Collects from the hot sources, apart from other threads' queues. Makes no system call. */
void reactor_collect(void);
/* Whether every source is known to have nothing, which an RDMA queue never is. Takes no lock. */
bool reactor_is_quiet(void);
/* On return, whatever those sources had before the call has been signalled, even if armed. */
void reactor_catch_up(void);
/* Runs the handlers of the ready descriptors, and collects. */
void reactor_poll(void);
/* For a spin, which will ask again, and must not wait for a thread that serves other sockets. */
void reactor_try_poll(void);
/* Brackets a sleep, during which every source stays armed. Returns the descriptor to sleep on. */
int reactor_sleep_begin(void);
void reactor_sleep_end(void);

/*
 * Has that descriptor turn ready when the next timer is due, which is cheaper than a timeout on
 * every sleep. False if it cannot.
 */
bool reactor_set_alarm(void);
/* Sleepers have to be woken afterwards. */
void reactor_close_if_unused(void);
/* Moves one of Shunt's own descriptors to another number. Returns 0 or a negative errno. */
int reactor_move_own_fd(int fd);
