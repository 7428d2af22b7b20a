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
	/* It and the one before it were one send with UDP_SEGMENT. */
	DATAGRAM_JOINED = 1 << 3,
	DATAGRAM_ALL_FLAGS = (1 << 4) - 1,
	/* Set by a receiver: it was sent on this host, at a time to hold against the kernel's
	 * stamps. */
	DATAGRAM_TIMED = 1 << 4,
	/* The same: it was taken from the kernel among copies. */
	DATAGRAM_FROM_KERNEL = 1 << 5
};

struct datagram {
	/* It has `size` bytes, perhaps none, from `offset` in the first part on. */
	const struct iovec *parts;
	size_t offset, size;
	uint8_t flags;
	uint8_t traffic_class; /* IP_TOS or IPV6_TCLASS */
	/* With DATAGRAM_AFTER_KERNEL: how many went that way since the last such one, or 0. */
	uint16_t gap;
};

struct arrival {
	/* local is the address that it was sent to, or the group; remote is its source. */
	struct flow flow;
	int interface;	      /* the index of the network interface that it came in by */
	uint8_t hop_limit;    /* what was left of it */
	uint64_t time;	      /* CLOCK_REALTIME in ns, or 0 for now */
	uint64_t device_time; /* by the device's clock in ns, or 0 if it reports none */
};

/* Copies a datagram's next bytes, unless `to` is NULL, and leaves it describing the rest. */
static ALWAYS_INLINE void datagram_take(struct datagram *datagram, uint8_t *to, size_t size)
{
	datagram->size -= size;
	while (size) {
		const size_t run = min_size(size, datagram->parts->iov_len - datagram->offset);

		if (likely(run) && to) {
			memcpy(to, (const uint8_t *)datagram->parts->iov_base + datagram->offset,
			       run);
			to += run;
		}
		size -= run;
		datagram->offset += run;
		if (size) {
			datagram->parts++;
			datagram->offset = 0;
		}
	}
}

/* Copies it all into a ring whose size is a power of two, across the end if need be. */
static ALWAYS_INLINE void datagram_write(const struct datagram *datagram, uint8_t *ring,
					 size_t ring_size, uint64_t position)
{
	const size_t offset = (size_t)(position & (ring_size - 1));
	struct datagram rest = *datagram;

	datagram_take(&rest, ring + offset, min_size(rest.size, ring_size - offset));
	if (unlikely(rest.size))
		datagram_take(&rest, ring, rest.size);
}
