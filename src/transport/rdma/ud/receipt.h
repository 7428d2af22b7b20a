/* A packet that has arrived, and what its completion and its network header tell of it. */
#pragma once

#include "transport/rdma/ud/port.h"

/* RoCE v2 puts an IPv4 header in the second half of the space for a GRH. */
#define IPV4_HEADER_OFFSET 20
#define IPV4_TTL_OFFSET 28
#define IPV4_SOURCE_OFFSET 32
#define IPV4_DESTINATION_OFFSET 36
#define IPV4_FIRST_BYTE 0x45
/* The bits of an IPv4 group that its InfiniBand GID keeps. */
#define INFINIBAND_GROUP_MASK UINT32_C(0x0fffffff)

/* A well-formed packet, and where it came from. It lasts while the receive lock is held. */
struct receipt {
	struct ud_port *ud_port;
	const struct ibv_wc *completion;
	const uint8_t *grh;
	uint64_t device_time;
	struct ud_packet packet;
};

/* bnxt_re garbles the upper bits of a completion's source QP. */
static inline bool receipt_is_from_qp(const struct receipt *receipt, uint32_t qp_num)
{
	return (uint16_t)receipt->completion->src_qp == (uint16_t)qp_num;
}

/* Where the fabric shows a packet's source address, whether it is this one. */
static ALWAYS_INLINE bool receipt_is_from(const struct receipt *receipt,
					  const struct endpoint *source)
{
	const uint8_t *grh = receipt->grh;

	if (!receipt->ud_port->ethernet)
		return true;
	if (endpoint_is_ipv4(source) && grh[IPV4_HEADER_OFFSET] == IPV4_FIRST_BYTE &&
	    !memcmp(grh + IPV4_SOURCE_OFFSET, source->address + 12, 4))
		return true;
	return !memcmp(grh + offsetof(struct ibv_grh, sgid), source->address, 16);
}

/*
 * Whether the header names the group that the packet claims to be for. Every kind of header ends
 * with the destination, and a group's GID with its IPv4 address.
 */
static inline bool receipt_is_to_group(const struct receipt *receipt)
{
	const uint32_t mask =
		htonl(receipt->ud_port->ethernet ? UINT32_MAX : INFINIBAND_GROUP_MASK);
	uint32_t destination;

	memcpy(&destination, receipt->grh + GRH_SIZE - sizeof(destination), sizeof(destination));
	return receipt->completion->wc_flags & IBV_WC_GRH &&
	       !((destination ^ receipt->packet.group.group) & mask);
}

/* What the kernel's copy of the datagram would have left. */
static ALWAYS_INLINE uint8_t receipt_hop_limit(const struct receipt *receipt)
{
	const uint8_t *grh = receipt->grh, sent = receipt->packet.header.hop_limit;
	const bool is_ipv4 = grh[IPV4_HEADER_OFFSET] == IPV4_FIRST_BYTE &&
			     grh[IPV4_TTL_OFFSET + 1] == IPPROTO_UDP;
	const uint8_t left = grh[is_ipv4 ? IPV4_TTL_OFFSET : offsetof(struct ibv_grh, hop_limit)];
	int hops;

	if (likely(left == sent) || !receipt->ud_port->ethernet || !left)
		return sent;
	if (receipt->packet.header.kind == UD_GROUP_DATA)
		return left;
	/* For unicast Linux starts from the route's limit, whose usual values lie far apart. */
	hops = (left <= 64 ? 64 : left <= 128 ? 128 : 255) - left;
	return hops < sent ? (uint8_t)(sent - hops) : 1;
}
