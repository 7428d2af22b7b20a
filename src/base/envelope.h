/* Addresses a datagram that Shunt sends through the kernel on the program's behalf. */
#pragma once

#include "base/endpoint.h"

struct envelope {
	struct flow flow; /* as the sender sees it */
	int interface;	  /* or 0 */
	uint16_t segment; /* UDP_SEGMENT, or 0 */
	uint8_t traffic_class;
	uint8_t hop_limit; /* or 0 for the socket's */
};

struct envelope_space {
	struct sockaddr_in6 name;
	alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct in6_pktinfo)) +
					     4 * CMSG_SPACE(sizeof(int))];
};

/* Sets a message's name and control data. Such a send makes no timestamp. */
void envelope_fill(const struct envelope *envelope, struct msghdr *message,
		   struct envelope_space *space);
/* Returns the size or a negative errno, and never waits. */
long envelope_send(const struct envelope *envelope, int fd, struct iovec *parts, size_t count);
