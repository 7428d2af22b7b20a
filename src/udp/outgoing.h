/* What a send asks for: the socket's options, overlaid by the message's control data. */
#pragma once

#include "udp/options.h"

/* From IP_PKTINFO or IPV6_PKTINFO. All zeroes leave both choices to the kernel. */
struct origin {
	uint8_t address[16];
	int interface;
};

struct outgoing {
	struct origin origin;
	struct stamp_request stamps;
	uint16_t segment; /* UDP_SEGMENT, or 0 */
	uint8_t traffic_class;
};

/* Returns false if only the kernel can honour the control data, or say what is wrong with it. */
bool outgoing_overlay(struct outgoing *outgoing, const struct dgram_options *options,
		      const struct msghdr *message, bool ipv4);

static inline struct outgoing outgoing_by_options(const struct dgram_options *options, bool ipv4)
{
	return (struct outgoing){
		.stamps.flags = options->stamping.flags & STAMPING_TX_DATAGRAM,
		.segment = (uint16_t)options->value[DGRAM_SEGMENT],
		.traffic_class = (uint8_t)options->value[ipv4 ? DGRAM_TOS : DGRAM_TCLASS],
	};
}
