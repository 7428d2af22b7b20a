/*
 * The last resort when a socket with unread ring bytes goes to a program that may not run Shunt.
 *
 * That program, the borrower, gets a stand-in: one end of a new TCP connection on this host. A
 * small process holds the other end and the real socket, and passes bytes both ways. While other
 * processes hold the real socket it only lends: it shows the borrower a copy, and takes out of the
 * stream just what the borrower has read. So a helper that inherits a socket and ignores it costs
 * its parent nothing. Further borrowers get the same stand-in for as long as it is lent, since
 * only one socket can keep the order of their reads and writes.
 */
#pragma once

#include <netinet/in.h>

#include "tcp/stream.h"

/* The most sockets that one relay serves. Each request of a holder has it look at them all. */
#define RELAY_SOCKETS 128

struct relay_setup {
	struct stream *stream;
	int near, stand_in; /* the relay's end of the new connection, and the borrower's */
};

/* The sockets for one relay. It starts as zeros. */
struct relay_batch {
	struct relay_setup setups[RELAY_SOCKETS];
	size_t count, room;
	int listener; /* for their stand-ins: open while address_size is not 0 */
	struct sockaddr_in6 address;
	socklen_t address_size;
};

/*
 * Needs the stream's locks, with both rings sealed. The claim announces the borrower. Returns the
 * stand-in, close-on-exec; -ENOENT if the real socket will do; or -EAGAIN, -EMFILE or -ENOMEM.
 */
int relay_get_stand_in(struct stream *stream, struct claim claim);
/*
 * The same in two steps, so that one process can serve several sockets. The first never waits, and
 * is false unless a new relay is just what the stream needs. The second must then follow, with the
 * locks still held, and leaves each result in `stand_in`.
 */
bool relay_prepare(struct relay_batch *batch, struct stream *stream, struct claim claim);
void relay_start(struct relay_batch *batch);
bool relay_is_full(struct relay_batch *batch);

/* For a stand-in that takes the real socket's place in this process for good. */
void relay_move_settings(int real, int stand_in, bool is_shared);

/* Whether a relay was started for this socket as its stand-in. */
bool relay_is_stand_in(int fd);
/* One of the addresses of the socket that it stands in for. Returns its size, or 0. */
socklen_t relay_real_address(int stand_in, bool remote, struct sockaddr_in6 *address);
