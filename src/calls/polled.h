/* A blocking read of a socket that has a kernel_spin and is not managed: tried over and over. */
#pragma once

#include "process/blocking.h"
#include "process/file.h"
#include "reactor/watch.h"
#include "stats/stats.h"
#include "wait/wait.h"

enum {
	POLLED_DONE = 1,
	POLLED_NO_MORE /* the call is to go on in the usual way */
};

struct polled_read {
	struct file *file; /* with a reference */
	struct socket_watch *socket_watch;
	struct socket_stats *const *stats;
	/* Reads without waiting, unless the socket has turned managed. True if the call is over. */
	bool (*attempt)(struct polled_read *read);
	short events; /* to sleep for */
	struct waiter waiter;
	struct wait_watch watch;
	struct pollfd fds[1 + SLEEP_EXTRA_FDS];
};

/* Returns one of the above, or as wait_run() does. Fills *rest if it gives up a wait. */
int polled_read_run(struct polled_read *read, uint64_t timeout, struct polled_rest *rest);
