/* A datagram on its way through a fast path. */
#pragma once

#include <sys/uio.h>

#include "base/endpoint.h"

/* The largest payload over IPv6. The socket leaves anything above its family's to the kernel. */
#define DATAGRAM_MAX_SIZE 65527

/* A transport carries these from the sender to the receiver unchanged. */
enum datagram_flag {
	/* The one before it went through the kernel, so the receiver looks there first. */
	DATAGRAM_AFTER_KERNEL = 1 << 0,
	/* Multicast: the kernel carries a copy too. */
	DATAGRAM_MIRRORED = 1 << 1,
	/* Multicast: the transport must not deliver it on the sender's own host. */
	DATAGRAM_NO_LOOP = 1 << 2,
	/* With the first: how many went through the kernel since the last such one, or 0 if
	 * unknown. */
	DATAGRAM_GAP_UNIT = 1 << 3,
	DATAGRAM_ALL_FLAGS = (1 << 15) - 1
};

struct datagram {
	const struct iovec *parts;
	size_t part_count;
	size_t size; /* of all the parts; may be 0 */
	uint32_t flags;
};

struct arrival {
	/* local is the address that it was sent to, or the group; remote is its source. */
	struct flow flow;
	int interface;	      /* the index of the network interface that it came in by */
	uint64_t time;	      /* CLOCK_REALTIME in ns, or 0 for now */
	uint64_t device_time; /* by the device's clock in ns, or 0 if it reports none */
};
