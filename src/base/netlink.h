/* Questions to the kernel about routes and sockets. Nothing here allocates. */
#pragma once

#include "base/endpoint.h"

/* Sends one request and takes the first reply, cut to `room`. Returns its size. */
long netlink_ask(int protocol, const void *request, size_t size, void *reply, size_t room);
/* Its two halves, for a socket that is kept. */
int netlink_open(int protocol);
long netlink_exchange(int fd, const void *request, size_t size, void *reply, size_t room);
/* Sends a request for a dump, and visits each reply. Only for a thread of the program's. */
int netlink_dump(int protocol, const void *request, size_t size,
		 void (*visit)(const void *payload, size_t size, void *context), void *context);
/* The message starts with its nlmsghdr, and must have room for it. */
void netlink_add_attribute(void *message, uint16_t type, const void *value, size_t size);

/*
 * Whether the kernel is known not to answer sock_diag for that protocol, even after trying to load
 * its module. To a question about one socket it then says only that there is none.
 */
bool netlink_lacks_diag(uint8_t protocol);

enum hop_kind {
	HOP_LOCAL,
	HOP_UNICAST,
	HOP_MANY /* broadcast, multicast or anycast */
};

/* How the kernel would send a packet. */
struct hop {
	enum hop_kind kind;
	int interface;
	struct endpoint source; /* with the flow's local port */
};

/* The flow's local address may be a wildcard, and `interface` 0. */
int hop_find(struct hop *hop, const struct flow *flow, int interface);

/* The interface that has the address, or 0 if it is not one of this host's. */
int interface_of_address(const struct endpoint *endpoint);
/* Whether a datagram that came by that interface, if known, from that source was sent on this host.
 */
bool address_is_local(const struct endpoint *source, int interface);
