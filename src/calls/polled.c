#include "calls/polled.h"

static struct polled_read *read_of(struct waiter *waiter)
{
	return container_of(waiter, struct polled_read, waiter);
}

/* An entry in the error queue ends no read, but would end every poll. Only edges help then. */
static void sleep_on_edges(struct polled_read *read)
{
	read->waiter.fd_count = 0;
	if (socket_watch_start(read->socket_watch))
		read->waiter.query.deadline = clock_now() + MILLISECOND;
}

static int look(struct waiter *waiter, enum look kind)
{
	struct polled_read *read = read_of(waiter);
	struct pollable *pollable = read->file->pollable;
	uint32_t events;

	if (kind == LOOK_ARM)
		wait_watch(waiter, &read->watch, &pollable->waiters);
	if (unlikely(pollable->fd < 0))
		return -EBADF;
	if (read->attempt(read))
		return POLLED_DONE;
	waiter->query.spin = load_relaxed(&pollable->kernel_spin);
	if (unlikely(pollable->managed))
		return POLLED_NO_MORE;
	if (likely(kind == LOOK_MEMORY) && waiter->fd_count)
		return 0;
	read->fds[0] = (struct pollfd){ .fd = pollable->fd, .events = read->events };
	events = kind == LOOK_ARM && waiter->fd_count ? 0 : sys_poll_one(pollable->fd, POLLRDHUP);
	if (!waiter->fd_count || (events == POLLERR && waiter->slept))
		sleep_on_edges(read);
	return events & (POLLRDHUP | POLLHUP) ? POLLED_NO_MORE : 0;
}

static void unwatch(struct waiter *waiter)
{
	struct polled_read *read = read_of(waiter);

	wait_unwatch(&read->watch, &read->file->pollable->waiters);
}

static void abandon(struct waiter *waiter)
{
	file_put(read_of(waiter)->file);
}

/* Not if the socket has just left that number. */
static bool is_nonblocking(const struct pollable *pollable)
{
	const int fd = pollable->fd;

	return sys_fcntl(fd, F_GETFL, 0) & O_NONBLOCK && fd == pollable->fd;
}

int polled_read_run(struct polled_read *read, uint64_t timeout, struct polled_rest *rest)
{
	struct waiter *waiter = &read->waiter;
	struct direction_stats *stats;
	int result;

	pollable_note_wait(read->file->pollable);
	if (read->attempt(read))
		return POLLED_DONE;
	/* The kernel itself would not miss a change that was made unseen. */
	if (is_nonblocking(read->file->pollable))
		return POLLED_NO_MORE;
	*waiter = (struct waiter){ .look = look,
				   .unwatch = unwatch,
				   .abandon = abandon,
				   .timeout = timeout,
				   .fds = read->fds,
				   .fd_count = 1,
				   .is_transfer = true,
				   .is_plain = true };
	read->watch.waiter = NULL;
	result = wait_run(waiter);
	stats = &(*read->stats)->direction[RX];
	if (likely(result == POLLED_DONE))
		stats_add(waiter->slept ? &stats->sleeps : &stats->spins, 1);
	if (unlikely(result == POLLED_NO_MORE))
		*rest = (struct polled_rest){
			true, timeout == FOREVER
				      ? FOREVER
				      : waiter->deadline - min_u64(clock_now(), waiter->deadline)
		};
	return result;
}
