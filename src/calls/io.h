/*
 * Reads and writes on a TCP socket: Shunt serves the call, or tells the wrapper to make the real
 * one.
 */
#pragma once

#include "calls/tcp.h"

/* Not a count and not an errno: make the real call, then pass its result to io_finish(). */
#define IO_KERNEL ((ssize_t)-65536)

struct io_call {
	int fd;
	enum direction direction;
	struct transfer transfer;
	/* Only the kernel can serve it, once everything before it has gone that way too. */
	bool kernel_only;
	struct pin pin;
};

/* Returns a count, a negative errno or IO_KERNEL. A cancellation point. */
ssize_t io_start(struct tcp *tcp, struct io_call *call);
/* The kernel serves it in place, but it may use up the connection's error. */
ssize_t io_start_empty_send(struct tcp *tcp, struct io_call *call);
void io_finish(struct io_call *call, ssize_t result);

/* The same, for calls that move bytes between two descriptors. `offset` is the file's, or NULL. */
ssize_t io_start_sendfile(struct tcp *tcp, struct io_call *call, int file, off_t *offset,
			  size_t size);
ssize_t io_start_splice_out(struct tcp *tcp, struct io_call *call, int pipe, size_t size,
			    bool nonblocking);
