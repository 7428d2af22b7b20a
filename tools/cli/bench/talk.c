#include "talk.h"

#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "address.h"

#define MAX_EVENTS 16

struct talk talk_make(struct worker *worker)
{
	const struct trial *trial = &worker->orders.trial;
	struct talk talk = {
		.fd = -1,
		.epoll = -1,
		.timeout = -1,
		.is_udp = trial->protocol == PROTOCOL_UDP,
		.is_in_place = trial->side == SIDE_IN_PLACE || trial->side == SIDE_COPIED,
		.copies = trial->side == SIDE_COPIED,
		.size = trial->size,
		.outgoing = worker_allocate(trial->size),
		.incoming = worker_allocate(trial->size),
		.outcome = &worker->outcome,
	};

	memset(talk.outgoing, 'x', talk.size);
	return talk;
}

static int open_socket(const struct sockaddr_storage *address, enum protocol protocol)
{
	const int type = protocol == PROTOCOL_TCP ? SOCK_STREAM : SOCK_DGRAM, on = 1;
	const int fd = worker_check(socket(address->ss_family, type, 0), "open a socket");

	/* An accepted socket inherits it. */
	if (protocol == PROTOCOL_TCP)
		setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
	return fd;
}

int talk_dial(const struct orders *orders, enum protocol protocol)
{
	const struct sockaddr_storage address =
		address_with_port(&orders->server, orders->ports[protocol]);
	const int fd = open_socket(&address, protocol);

	worker_check(connect(fd, (const struct sockaddr *)&address, sizeof(address)), "connect");
	return fd;
}

int talk_bind(struct worker *worker, enum protocol protocol)
{
	const struct orders *orders = &worker->orders;
	struct sockaddr_storage address =
		address_with_port(&orders->server, orders->ports[protocol]);
	const int fd = open_socket(&address, protocol), on = 1;

	if (protocol == PROTOCOL_TCP)
		setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
	if (bind(fd, (const struct sockaddr *)&address, sizeof(address)) ||
	    (protocol == PROTOCOL_TCP && listen(fd, SOMAXCONN)))
		worker_fail("cannot listen on %s port %u: %s", protocol_names[protocol],
			    orders->ports[protocol], strerror(errno));
	address = address_of_socket(fd, false);
	worker->outcome.ports[protocol] = address_port(&address);
	return fd;
}

int talk_accept(const struct orders *orders, int listener)
{
	for (;;) {
		struct sockaddr_storage from = { 0 };
		socklen_t size = sizeof(from);
		const int fd =
			worker_check(accept(listener, (struct sockaddr *)&from, &size), "accept");

		if (address_same_host(&from, &orders->client))
			return fd;
		close(fd);
	}
}

bool talk_await(const struct talk *talk)
{
	struct epoll_event events[MAX_EVENTS];
	int count;

	do
		count = epoll_wait(talk->epoll, events, MAX_EVENTS, talk->timeout);
	while (unlikely(count < 0) && errno == EINTR);
	if (unlikely(count < 0))
		talk_fail(count, "wait in epoll");
	if (unlikely(count > 1 || (count && events[0].data.fd != talk->fd)))
		worker_fail("epoll reported an idle descriptor");
	return count;
}

bool talk_may_go_on(const struct talk *talk, uint64_t *since)
{
	if (talk->timeout < 0)
		return true;
	if (!*since)
		*since = clock_now();
	return clock_now() - *since < (uint64_t)talk->timeout * MILLISECOND;
}

void talk_fail(ssize_t result, const char *action)
{
	if (!result)
		worker_fail("the other end closed the connection");
	worker_fail("cannot %s: %s", action, strerror(errno));
}
