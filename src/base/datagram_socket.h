/* Non-blocking sockets for the UDP datagrams that Shunt itself sends or looks for. */
#pragma once

#include "base/endpoint.h"

/* In that address's family. `type` is SOCK_DGRAM or SOCK_RAW. */
int datagram_socket_open(const struct endpoint *address, int type);
/* SYS_bind or SYS_connect. A link-local address needs the interface. */
int datagram_socket_aim(long call, int fd, const struct endpoint *address, int interface);
/*
 * Binds it to the source's port, beside the socket that has that port, if `holder` is not negative.
 * It gets no datagram there and stands in nobody's way.
 */
int datagram_socket_share_port(int fd, const struct endpoint *source, int holder);
