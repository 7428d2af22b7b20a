/* For programs that the cases build themselves, with flags that the harness must not have. */
#pragma once

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "shunt.h"

#define REQUIRE(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(3)))

static inline void connect_ends(int ends[2])
{
	struct sockaddr_in address = { .sin_family = AF_INET,
				       .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	const int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
	socklen_t size = sizeof(address);

	ends[0] = socket(AF_INET, SOCK_STREAM, 0);
	REQUIRE(!bind(listener, (struct sockaddr *)&address, size) && !listen(listener, 1));
	REQUIRE(!getsockname(listener, (struct sockaddr *)&address, &size));
	REQUIRE(!connect(ends[0], (struct sockaddr *)&address, size));
	ends[1] = accept(listener, NULL, NULL);
	for (int i = 0; i < 2; i++)
		REQUIRE(!setsockopt(ends[i], IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)));
	close(listener);
}

static inline void exchange(const int ends[2])
{
	for (int i = 0; i < 2; i++) {
		struct pollfd entry = { ends[!i], POLLIN, 0 };
		char byte = 'x';

		REQUIRE(write(ends[i], &byte, 1) == 1 && poll(&entry, 1, -1) == 1);
		REQUIRE(read(ends[!i], &byte, 1) == 1);
	}
}

/* "fast", or why not. */
static inline const char *path_of(int fd)
{
	struct shunt_status status;

	shunt_query(fd, &status);
	return status.send_path && status.receive_path ? "fast" : status.reason;
}

static inline int is_settled(int fd)
{
	return !!strstr("fast not_loaded io_uring unseen_calls sanitizer", path_of(fd));
}

/* Exchanges bytes until an end is on the path where it will stay, and says which that is. */
static inline const char *settle(const int ends[2])
{
	for (int round = 0; round < 20; round++)
		exchange(ends);
	for (int round = 0; round < 10000; round++) {
		for (int i = 0; i < 2; i++)
			if (is_settled(ends[i])) {
				exchange(ends);
				return path_of(ends[i]);
			}
		usleep(1000);
		exchange(ends);
	}
	return path_of(ends[0]);
}
