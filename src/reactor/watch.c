#include "reactor/watch.h"

#include <sys/epoll.h>

#include "base/sys.h"

/* Every report from the reactor counts in the word, so that none is overwritten. */
#define REPORT_UNIT (UINT64_C(1) << WATCH_REPORT_SHIFT)
#define EVENT_BITS (REPORT_UNIT - 1)

static uint64_t input_reports; /* needs reactor_lock */

static void socket_changed(struct reactor_fd *entry, uint32_t events)
{
	struct socket_watch *watch = container_of(entry, struct socket_watch, entry);
	const uint64_t count =
		REPORT_UNIT + ((uint64_t)((events & POLLIN) != 0) << WATCH_EDGE_SHIFT);
	uint64_t word = load_relaxed(&watch->word);

	if (events & POLLIN)
		store_relaxed(&watch->input_report, ++input_reports);
	if ((events & (POLLIN | POLLRDHUP)) == POLLIN)
		reactor_note_use(REACTOR_HAS_INPUT);
	while (!atomic_compare_exchange_weak(&watch->word, &word,
					     (word + count) | (events & EVENT_BITS)))
		continue;
	if (events & (POLLHUP | POLLRDHUP))
		watch->hang_ups++;
	wait_queue_wake(&watch->pollable->waiters);
}

void socket_watch_init(struct socket_watch *watch, struct pollable *pollable, uint32_t events)
{
	watch->events = events;
	watch->pollable = pollable;
	watch->entry =
		(struct reactor_fd){ pollable_fd_slot(pollable), events | EPOLLET, socket_changed };
}

int socket_watch_start(struct socket_watch *watch)
{
	int error = 0;

	lock_take(&reactor_lock);
	if (!watch->active) {
		socket_watch_doubt(watch, watch->events);
		error = reactor_add(&watch->entry);
		watch->active = !error;
	}
	lock_drop(&reactor_lock);
	return error;
}

void socket_watch_stop(struct socket_watch *watch)
{
	if (!watch->active)
		return;
	lock_take(&reactor_lock);
	reactor_remove(&watch->entry);
	watch->active = false;
	lock_drop(&reactor_lock);
	wait_queue_wake(&watch->pollable->waiters);
}

void socket_watch_move(struct socket_watch *watch, int fd)
{
	const bool active = watch->active;

	socket_watch_stop(watch);
	watch->pollable->fd = fd;
	if (active)
		socket_watch_start(watch);
	/* A polled wait sleeps on the number itself. */
	else if (watch->pollable->kernel_spin)
		wait_queue_wake(&watch->pollable->waiters);
}

uint32_t socket_watch_events(struct socket_watch *watch, uint32_t wanted)
{
	uint64_t word = load_acquire(&watch->word);
	uint32_t events;

	if (likely(!(word & wanted) && watch->active))
		return (uint32_t)(word & EVENT_BITS);
	events = watch->poll ? watch->poll(watch->pollable, watch->events)
			     : sys_poll_one(watch->pollable->fd, watch->events);
	atomic_compare_exchange_strong(&watch->word, &word, (word & ~EVENT_BITS) | events);
	return events;
}
