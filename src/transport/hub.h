/*
 * Where everything that can end a wait comes together: one internal epoll set for descriptors, and
 * a short list of sources that spinning threads poll in memory. Handlers turn what arrives into
 * beacon signals. Any application thread may run them, and none does while all are busy elsewhere.
 *
 * Handlers run under hub_lock, which comes after a stream's locks and before a transport's own.
 */
#pragma once

#include "base/lock.h"

extern struct lock hub_lock;

struct hub_fd {
	/* Must point to where the descriptor's current number is kept. */
	const int *fd;
	uint32_t events;
	void (*ready)(struct hub_fd *entry, uint32_t events);
};

/* A source is hot (polled in memory) or armed (its next event makes a hub descriptor ready). */
struct hub_source {
	/* Not zero when there is something to collect; stays mapped for good. NULL: always try. */
	const _Atomic uint64_t *pending;
	void (*collect)(struct hub_source *source);
	/* The hub collects once more afterwards, for what came in between. */
	void (*arm)(struct hub_source *source);
	bool known; /* the hub's own; false at first */
};

/* These need hub_lock. After a removal the handlers are not called again. */
int hub_add(struct hub_fd *entry);
/* Harmless if the entry was not added. */
void hub_remove(struct hub_fd *entry);
/* Hands over a source that is new or whose descriptor fired: collects, then polls or arms it. */
void hub_source_woke(struct hub_source *source);
void hub_source_remove(struct hub_source *source);

/* The rest take hub_lock themselves. */

/* Opens the set now, so that a thread which runs beside the program will not have to. */
void hub_prepare(void);
/* Collects from the hot sources. Makes no system call, and writes nothing if all are idle. */
void hub_collect(void);
/* Whether every source is known to have nothing, which an RDMA queue never is. Takes no lock. */
bool hub_is_quiet(void);
/* On return, whatever any source had before the call has been signalled, even an armed one's. */
void hub_catch_up(void);
/* Runs the handlers of the ready descriptors, and collects. */
void hub_poll(void);
/* For a spin, which will ask again, and must not wait for a thread that serves other sockets. */
void hub_try_poll(void);
/* Brackets a sleep, during which every source stays armed. Returns the descriptor to sleep on. */
int hub_sleep_begin(void);
void hub_sleep_end(void);

/* Moves one of Shunt's own descriptors to another number. Returns 0 or a negative errno. */
int hub_move_own_fd(int fd);

/* In a forked child, after ownfd_close_all(). */
void hub_forget(void);
