/* poll over a mix of managed objects and kernel descriptors. */
#pragma once

#include "wait/wait.h"

struct poll_entry {
	struct pollable *pollable;
	size_t index; /* among the caller's descriptors */
	bool is_polled;
	struct wait_watch watch;
};

struct poll_wait {
	/* Its `fds` must have room for all the caller's, and SLEEP_EXTRA_FDS. */
	struct waiter waiter;
	struct pollfd *fds;
	size_t count;
	/* Those that are managed or polled, in order. */
	struct poll_entry *entries;
	size_t entry_count;
	bool kernel_seen;
};

/* Returns as wait_run() does, with every revents set. */
int poll_wait_run(struct poll_wait *wait);
