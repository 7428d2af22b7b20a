/* The headers that a packet would have had on loopback, for bytes that went by a fast path. */
#pragma once

#include "base/endpoint.h"
#include "ring/datagram.h"

struct frame {
	uint8_t headers[80];
	size_t size;
};

/* Ethernet, IP, and TCP or UDP. Checksums and sequence numbers are 0. */
void frame_init(struct frame *frame, const struct flow *flow, int protocol,
		const struct datagram *payload);
