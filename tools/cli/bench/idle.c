/*
 * The epoll test's crowd: TCP connections that carry enough to become fast and then fall silent,
 * and the worker's channel, which only the kernel can watch.
 */
#include <sys/epoll.h>
#include <sys/resource.h>

#include "../cli.h"
#include "talk.h"

/* For the standard ones, the channel, the measured socket and Shunt's offers. */
#define SPARE_DESCRIPTORS 128
/* It is spent in every round if some never get their turn. */
#define MAX_IDLE_PATIENCE (10 * SECOND)

enum {
	PASS_MORE = 'm',
	PASS_LAST = 'l'
};

struct census {
	size_t fast, pending;
};

static void allow_descriptors(uint64_t count)
{
	struct rlimit limit;

	worker_check(getrlimit(RLIMIT_NOFILE, &limit), "read the descriptor limit");
	if (limit.rlim_cur >= count)
		return;
	limit.rlim_cur = count;
	if (setrlimit(RLIMIT_NOFILE, &limit))
		worker_fail(
			"the idle sockets need %lu descriptors; raise ulimit -Hn or lower --idle",
			(unsigned long)count);
}

static void send_byte(int fd, char byte)
{
	worker_check((int)send(fd, &byte, 1, MSG_NOSIGNAL), "send");
}

static char receive_byte(int fd)
{
	char byte;
	const ssize_t count = recv(fd, &byte, 1, 0);

	if (count <= 0)
		talk_fail(count, "receive");
	return byte;
}

static struct census lead_pass(const int *fds, size_t count, char byte)
{
	struct census census = { 0 };

	for (size_t i = 0; i < count; i++)
		send_byte(fds[i], byte);
	for (size_t i = 0; i < count; i++) {
		struct shunt_status status;

		receive_byte(fds[i]);
		shunt_query(fds[i], &status);
		if (status.receive_path && status.send_path)
			census.fast++;
		else if (reason_may_pass(reason_named(status.reason)))
			census.pending++;
	}
	return census;
}

/* Returns how many are fast in the end. */
static size_t lead_passes(const int *fds, size_t count, uint64_t patience)
{
	const uint64_t deadline = clock_now() + min_u64(patience, MAX_IDLE_PATIENCE);

	while (shunt_is_loaded() && lead_pass(fds, count, PASS_MORE).pending &&
	       clock_now() < deadline)
		continue;
	return lead_pass(fds, count, PASS_LAST).fast;
}

static void follow_passes(const int *fds, size_t count)
{
	for (char byte = PASS_MORE; count && byte != PASS_LAST;) {
		for (size_t i = 0; i < count; i++) {
			byte = receive_byte(fds[i]);
			send_byte(fds[i], byte);
		}
	}
}

void idle_set_add(int epoll, int fd)
{
	struct epoll_event event = { .events = EPOLLIN, .data.fd = fd };

	worker_check(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event), "add to the epoll set");
}

int idle_set_make(struct worker *worker, int listener)
{
	const struct orders *orders = &worker->orders;
	const size_t count = orders->trial.idle_sockets;
	const int epoll = worker_check(epoll_create1(0), "make an epoll set");
	int *fds = worker_allocate((count + 1) * sizeof(*fds));

	allow_descriptors(count + SPARE_DESCRIPTORS);
	idle_set_add(epoll, worker->channel);
	for (size_t i = 0; i < count; i++) {
		fds[i] = orders->is_server ? talk_accept(orders, listener)
					   : talk_dial(orders, PROTOCOL_TCP);
		idle_set_add(epoll, fds[i]);
	}
	if (orders->is_server)
		follow_passes(fds, count);
	else
		worker->outcome.fast_idle_sockets = lead_passes(fds, count, orders->trial.patience);
	return epoll;
}
