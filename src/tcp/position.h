/*
 * How many bytes have passed through a TCP socket, by the kernel's count, so that bytes moved by
 * other processes or behind the wrappers are included. Each returns -ENOTCONN once a FIN or reset
 * spoils the count, and -EAGAIN when it would not hold still.
 */
#pragma once

#include "base/direction.h"
#include "config/config.h"

/* Returns 1 if some of them are still to be sent, and otherwise 0. */
int position_written(int fd, enum role role, uint64_t *position);
int position_read(int fd, uint64_t *position);
/* Given a count that have been read: whether no more have come, and neither end has shut down. */
bool position_is_settled(int fd, uint64_t read);

/* Bytes read or written, in any state of the connection. False if it cannot be told. */
bool position_at_least(int fd, enum direction direction, enum role role, uint64_t *position);

/* How many bytes have arrived, read or not, counting a FIN as one. 0 if that cannot be told. */
uint64_t position_arrived(int fd);

/* One of TCP_ESTABLISHED and its kin, or a negative errno. */
int tcp_state(int fd);

/* The states of <netinet/tcp.h>, which cannot be included beside the kernel's full tcp_info. */
enum {
	STATE_ESTABLISHED = 1,
	STATE_SYN_SENT = 2,
	STATE_SYN_RECV = 3,
	STATE_FIN_WAIT1 = 4,
	STATE_FIN_WAIT2 = 5,
	STATE_CLOSE = 7,
	STATE_CLOSE_WAIT = 8,
	STATE_LAST_ACK = 9,
	STATE_LISTEN = 10,
	STATE_CLOSING = 11,
};
