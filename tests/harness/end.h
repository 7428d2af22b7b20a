/* The ends of a TCP connection that carries a known pattern, so that every byte is checked. */
#pragma once

#include <stddef.h>
#include <sys/types.h>

#include "harness/net.h"

/* One direction. It lives in shared memory: forked processes see each other's progress. */
struct sequence {
	uint64_t seed, written, read;
};

struct end {
	int fd;
	struct sequence *in, *out;
};

/* Gives two ends their sequences, and no descriptors yet. */
void ends_init(struct end *a, struct end *b);
/* Connects two ends in this process, over IPv4. The connection is still on the kernel. */
void ends_connect(struct end *client, struct end *server);
/* Plays ping-pong, outside the pattern, until both directions are proven to be on the path. */
void ends_make_fast(const struct end *a, const struct end *b);
/* The same for ends in different threads or processes. Exactly one of them leads. */
void end_make_fast(const struct end *end, bool leads);

/* For calls made by the case itself: the next bytes to send, and how many were taken. */
void end_prepare(const struct end *end, void *buffer, size_t size);
void end_sent(const struct end *end, size_t size);
/* Checks bytes that the case has read, and counts them. */
void end_received(const struct end *end, const void *buffer, size_t size);
/* Sent by the peer and not read yet. */
size_t end_unread(const struct end *end);

/* One call of send or recv, whose result they return. */
ssize_t end_try_send(const struct end *end, size_t size, int flags);
ssize_t end_try_receive(const struct end *end, size_t size, int flags);

/* These move exactly `size` bytes, and wait if they have to. */
void end_send(const struct end *end, size_t size);
void end_receive(const struct end *end, size_t size);
/* Also proves the path. The size must fit in a ring, unless the peer is reading. */
void end_send_fast(const struct end *end, size_t size);
/* As end_send_fast(), and then waits until the bytes have arrived at the other end. */
void end_deliver(const struct end *from, const struct end *to, size_t size);
/* Sends and receives a few bytes each way, and proves their path. */
void ends_check_fast(const struct end *a, const struct end *b);

/* The bytes that a connection takes before anyone reads, which the kernel's settings decide. */
size_t kernel_capacity(void);
/* Sends until the socket stays unwritable, and returns how much it took. */
size_t end_fill(const struct end *end);
/* Reads all that the peer has sent, and then a clean end of the stream. */
void end_receive_to_eof(const struct end *end);
void end_close(struct end *end);

/* Sends and receives a few bytes each way, on any path. `b` is NULL if the peer is an echo. */
void ends_exchange(const struct end *a, const struct end *b);
/* Keeps the connection busy until `a` is on the kernel for this reason, and proves that it is. */
void ends_settle_on_kernel(const struct end *a, const struct end *b, const char *reason);
