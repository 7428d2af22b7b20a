/* The epoll calls over the descriptor table. Each is for a thread that is not inside Shunt. */
#pragma once

#include <sys/epoll.h>

#include "process/file.h"

/* Not a count and not an errno: make the real call. */
#define EPOLL_KERNEL (-65536)

void epoll_created(int fd);
/* Returns 0, a negative errno or EPOLL_KERNEL. */
int epoll_control(int epoll_fd, int operation, int fd, const struct epoll_event *event);

struct epoll_call {
	int fd;
	struct epoll_event *events;
	int room;
	uint64_t timeout;
	const sigset_t *mask;
	/* For the real call. */
	struct epoll_set *set;
	struct pin pin;
	uint64_t started;
};

/* Returns a count, a negative errno or EPOLL_KERNEL. A cancellation point. */
int epoll_start(struct epoll_call *call);
/*
 * Takes the real call's count, or its negative errno, and returns the application's. EPOLL_KERNEL
 * means that the call was woken for Shunt's sake and has to start again, with the timeout it has
 * left.
 */
int epoll_finish(struct epoll_call *call, int result);
