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
	/* It is passed to the kernel, and any upkeep comes afterwards. */
	bool defers_upkeep;
	struct pin pin;
	/* recvmsg's own, if it has room for control data. Set to NULL if the kernel has filled it.
	 */
	struct msghdr *message;
	struct polled_rest rest;
};

/* The fewest bytes with which a blocking call may return. */
static inline size_t io_target(const struct tcp *tcp, const struct io_call *call)
{
	const struct transfer *transfer = &call->transfer;

	if (call->direction == TX || transfer->flags & MSG_WAITALL)
		return transfer->size;
	return min_size((size_t)tcp->stream.low_water, transfer->size);
}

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

/*
 * For io.c: a receive with that timeout, on a socket that has a kernel_spin and is not managed.
 * Returns as polled_read_run() does. After POLLED_DONE, *error is the call's if it got no byte.
 */
int io_receive_polling(struct tcp *tcp, struct io_call *call, uint64_t timeout, int *error);
