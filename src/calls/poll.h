/* poll over the descriptor table: finds which descriptors Shunt has to judge. */
#pragma once

#include "base/scratch.h"
#include "process/file.h"
#include "wait/poll.h"

/* Not a count and not an errno: make the real call, then poll_finish(). */
#define POLL_KERNEL (-65536)

struct poll_call {
	struct poll_wait wait;
	struct file **files; /* of the entries */
	struct pin *pins;
	size_t pin_count;
	struct scratch scratch;
};

/*
 * Returns a count, a negative errno or POLL_KERNEL. *timeout is in nanoseconds or FOREVER, and
 * becomes the time left. A cancellation point.
 */
int poll_start(struct poll_call *call, struct pollfd *fds, size_t count, uint64_t *timeout,
	       const sigset_t *mask);
void poll_finish(struct poll_call *call);
