/* select, by way of poll. */
#pragma once

#include <sys/select.h>

#include "calls/poll.h"

struct select_call {
	struct poll_call poll;
	struct scratch fds_memory;
};

/*
 * As poll_start(), for the read, write and exception sets, any of which may be NULL. May lower
 * *end.
 */
int select_start(struct select_call *call, int *end, fd_set *const sets[3], uint64_t *timeout,
		 const sigset_t *mask);
