#include "callers.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "../cli.h"
#include "base/clock.h"
#include "base/sys.h"
#include "base/unix.h"

#define PATIENCE (10 * SECOND)
#define INTERVAL (5 * MILLISECOND)

struct caller {
	int fd;
	uint64_t since;
};

/* Returns whether the caller is done with. */
static bool hear(struct callers *callers, const struct caller *caller)
{
	uint64_t secret = 0;
	struct ucred peer = { 0 };
	int fd = -1;
	struct unix_message message = {
		.bytes = &secret, .size = sizeof(secret), .fds = &fd, .fd_count = 1
	};
	const long size = unix_receive(caller->fd, &message);

	if (size == -EAGAIN && clock_now() - caller->since < PATIENCE)
		return false;
	sys_getsockopt(caller->fd, SOL_SOCKET, SO_PEERCRED, &peer, sizeof(peer));
	if (size == sizeof(secret) && secret == callers->secret)
		*APPEND(callers->deliveries, callers->delivery_count) =
			(struct delivery){ peer.pid, fd };
	else if (fd >= 0)
		close(fd);
	close(caller->fd);
	return true;
}

static void collect(struct callers *callers)
{
	for (size_t i = 0; i < callers->waiting_count; i++)
		if (hear(callers, &callers->waiting[i]))
			callers->waiting[i--] = callers->waiting[--callers->waiting_count];
	for (size_t i = 0; i < callers->listener_count; i++) {
		struct caller caller = { .since = clock_now() };
		size_t count = 0;

		for (; (caller.fd = accept4(callers->listeners[i], NULL, NULL, SOCK_CLOEXEC)) >= 0;
		     count++)
			if (!hear(callers, &caller))
				*APPEND(callers->waiting, callers->waiting_count) = caller;
		callers->was_full |= count > CALLERS_BACKLOG || errno != EAGAIN;
	}
}

static void *keep_collecting(void *argument)
{
	struct callers *callers = argument;

	for (bool is_ending = false; !is_ending; sys_sleep(INTERVAL)) {
		pthread_mutex_lock(&callers->lock);
		is_ending = callers->is_ending;
		if (!is_ending)
			collect(callers);
		pthread_mutex_unlock(&callers->lock);
	}
	return NULL;
}

void callers_start(struct callers *callers, uint64_t secret)
{
	sigset_t all, before;
	int error;

	callers->secret = secret;
	pthread_mutex_init(&callers->lock, NULL);
	/* A signal has to interrupt the output. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	error = pthread_create(&callers->thread, NULL, keep_collecting, callers);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	if (error)
		cli_fail(EXIT_PROBLEM, "cannot start a thread: %s", strerror(error));
}

void callers_listen(struct callers *callers, int fd)
{
	pthread_mutex_lock(&callers->lock);
	*APPEND(callers->listeners, callers->listener_count) = fd;
	pthread_mutex_unlock(&callers->lock);
}

struct delivery *callers_take(struct callers *callers, size_t *count)
{
	struct delivery *deliveries;

	pthread_mutex_lock(&callers->lock);
	collect(callers);
	deliveries = callers->deliveries;
	*count = callers->delivery_count;
	callers->deliveries = NULL;
	callers->delivery_count = 0;
	pthread_mutex_unlock(&callers->lock);
	return deliveries;
}

bool callers_end(struct callers *callers)
{
	pthread_mutex_lock(&callers->lock);
	collect(callers);
	while (callers->listener_count)
		close(callers->listeners[--callers->listener_count]);
	while (callers->waiting_count)
		close(callers->waiting[--callers->waiting_count].fd);
	callers->is_ending = true;
	pthread_mutex_unlock(&callers->lock);
	pthread_join(callers->thread, NULL);
	free(callers->listeners);
	free(callers->waiting);
	return callers->was_full;
}
