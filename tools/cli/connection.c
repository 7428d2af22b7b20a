#include "connection.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define PATIENCE_SECONDS 30

/* Listens if there is nothing to prepare. */
static int try_address(const struct addrinfo *address, void (*prepare)(int fd))
{
	const int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1, off = 0;
	int error;

	if (fd < 0)
		return -errno;
	if (prepare) {
		prepare(fd);
		error = connect(fd, address->ai_addr, address->ai_addrlen);
	} else {
		setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
		setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
		error = bind(fd, address->ai_addr, address->ai_addrlen) || listen(fd, 1);
	}
	if (!error)
		return fd;
	error = errno == EINPROGRESS ? ETIMEDOUT : errno;
	close(fd);
	return -error;
}

static int open_socket(const char *host, uint16_t port, void (*prepare)(int fd), const char **why)
{
	const struct addrinfo hints = { .ai_socktype = SOCK_STREAM };
	struct addrinfo *list;
	char service[8];
	int result;

	snprintf(service, sizeof(service), "%u", port);
	result = getaddrinfo(host, service, &hints, &list);
	if (result) {
		*why = gai_strerror(result);
		return -1;
	}
	result = -EADDRNOTAVAIL;
	for (const struct addrinfo *address = list; address && result < 0;
	     address = address->ai_next)
		result = try_address(address, prepare);
	freeaddrinfo(list);
	*why = result < 0 ? strerror(-result) : NULL;
	return result < 0 ? -1 : result;
}

int connection_dial(const char *host, uint16_t port, void (*prepare)(int fd), const char **why)
{
	return open_socket(host, port, prepare, why);
}

int connection_listen(const char *address, uint16_t port, const char **why)
{
	const int fd = open_socket(address ? address : "::", port, NULL, why);

	return fd < 0 && !address ? open_socket("0.0.0.0", port, NULL, why) : fd;
}

void connection_be_patient(int fd)
{
	const struct timeval patience = { .tv_sec = PATIENCE_SECONDS };
	const int on = 1;

	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
	setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
}

int connection_join(int listener, const struct endpoint *peer)
{
	struct sockaddr_storage name;
	const socklen_t size = endpoint_to_sockaddr(peer, &name);
	const struct addrinfo address = { .ai_family = name.ss_family,
					  .ai_addrlen = size,
					  .ai_addr = (struct sockaddr *)&name };
	int fd;

	if (listener >= 0) {
		connection_be_patient(listener);
		return accept(listener, NULL, NULL);
	}
	fd = try_address(&address, connection_be_patient);
	if (fd < 0)
		errno = -fd;
	return fd < 0 ? -1 : fd;
}

struct endpoint connection_end(int fd, int (*get)(int fd, __SOCKADDR_ARG address, socklen_t *size))
{
	struct sockaddr_storage address = { 0 };
	socklen_t size = sizeof(address);
	struct endpoint endpoint = { 0 };

	get(fd, (struct sockaddr *)&address, &size);
	endpoint_from_sockaddr(&endpoint, (struct sockaddr *)&address, size);
	return endpoint;
}

const char *connection_transfer(int fd, void *buffer, size_t size, bool sends)
{
	for (size_t done = 0; done < size;) {
		char *at = (char *)buffer + done;
		const ssize_t count = sends ? send(fd, at, size - done, MSG_NOSIGNAL)
					    : recv(fd, at, size - done, 0);

		if (!count)
			return "the peer closed the connection";
		if (count < 0)
			return errno == EAGAIN ? "the peer stopped answering" : strerror(errno);
		done += (size_t)count;
	}
	return NULL;
}

const char *connection_trade(int fd, const void *own, void *peers, size_t size)
{
	const char *why = connection_transfer(fd, (void *)own, size, true);

	return why ? why : connection_transfer(fd, peers, size, false);
}
