/*
 * Unix stream sockets between processes that run Shunt. They never block and are close-on-exec.
 * Each function returns a negative errno on failure.
 */
#pragma once

#include "base/name.h"

#define UNIX_MAX_FDS 2

/* These return a socket. */
int unix_socket(void);
int unix_bind(const struct name *name);
int unix_listen(const struct name *name, int backlog);
/* Returns `fd`, or else closes it. */
int unix_connect(int fd, const struct name *name);

/* Bytes, and the descriptors that travel with them. */
struct unix_message {
	void *bytes;
	size_t size;
	int *fds;
	size_t fd_count;
	bool truncated; /* more descriptors were sent than could be received */
	/* Credentials to send, or for a socket with SO_PASSCRED, room for them. Otherwise NULL. */
	struct ucred *sender;
};

/* Both return the number of bytes. Places in `fds` for which nothing arrives stay as they are. */
long unix_send(int fd, const struct unix_message *message);
long unix_receive(int fd, struct unix_message *message);
