#include "packet.h"

#include <net/ethernet.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>

#define HOP_LIMIT 64

/* The largest segment and scale, so that Wireshark never takes the window for full. */
static const uint8_t syn_options[] = {
	TCPOPT_MAXSEG, TCPOLEN_MAXSEG, CAPTURE_MAX_SEGMENT >> 8, CAPTURE_MAX_SEGMENT & 0xff,
	TCPOPT_NOP,    TCPOPT_WINDOW,  TCPOLEN_WINDOW,		 TCP_MAX_WINSHIFT
};

/* RFC 1071, whose sum does not depend on the byte order. */
static uint64_t add_words(uint64_t sum, const void *bytes, size_t size)
{
	const uint8_t *next = bytes;
	uint32_t word;

	for (; size >= sizeof(word); next += sizeof(word), size -= sizeof(word)) {
		memcpy(&word, next, sizeof(word));
		sum += word;
	}
	word = 0;
	memcpy(&word, next, size);
	return sum + word;
}

static uint16_t fold(uint64_t sum)
{
	while (sum >> 16)
		sum = (sum & UINT16_MAX) + (sum >> 16);
	return (uint16_t)~sum;
}

static uint16_t length_field(size_t length)
{
	return htons((uint16_t)min_size(length, UINT16_MAX));
}

/* An address that is not known is all zeroes, in either family. */
static bool is_ipv4(const struct packet *packet)
{
	const struct endpoint *source = packet->source, *destination = packet->destination;

	if (endpoint_is_wildcard(source) != endpoint_is_wildcard(destination))
		return endpoint_is_ipv4(endpoint_is_wildcard(source) ? destination : source);
	return endpoint_is_ipv4(source) && endpoint_is_ipv4(destination);
}

/* As on loopback the addresses are zeroes, but for a group's, which filters look at. */
static size_t put_ethernet(const struct packet *packet, uint8_t *to, bool ipv4)
{
	const uint8_t *group = packet->destination->address;
	struct ether_header header = { .ether_type = htons(ipv4 ? ETHERTYPE_IP : ETHERTYPE_IPV6) };

	if (endpoint_is_multicast(packet->destination))
		memcpy(header.ether_dhost,
		       ipv4 ? (const uint8_t[]){ 0x01, 0x00, 0x5e, group[13] & 0x7f, group[14],
						 group[15] }
			    : (const uint8_t[]){ 0x33, 0x33, group[12], group[13], group[14],
						 group[15] },
		       ETH_ALEN);
	memcpy(to, &header, sizeof(header));
	return sizeof(header);
}

/* Each returns its size, and adds the addresses to the pseudo-header's sum. */
static size_t put_ipv4(const struct packet *packet, uint8_t *to, size_t rest, uint64_t *sum)
{
	struct iphdr header = { .version = 4,
				.ihl = sizeof(header) / 4,
				.tot_len = length_field(sizeof(header) + rest),
				.frag_off = htons(IP_DF),
				.ttl = HOP_LIMIT,
				.protocol = (uint8_t)packet->protocol };

	memcpy(&header.saddr, packet->source->address + 12, sizeof(header.saddr));
	memcpy(&header.daddr, packet->destination->address + 12, sizeof(header.daddr));
	header.check = fold(add_words(0, &header, sizeof(header)));
	*sum += (uint64_t)header.saddr + header.daddr;
	memcpy(to, &header, sizeof(header));
	return sizeof(header);
}

static size_t put_ipv6(const struct packet *packet, uint8_t *to, size_t rest, uint64_t *sum)
{
	struct ip6_hdr header = { .ip6_flow = htonl(6U << 28),
				  .ip6_plen = length_field(rest),
				  .ip6_nxt = (uint8_t)packet->protocol,
				  .ip6_hlim = HOP_LIMIT };

	memcpy(&header.ip6_src, packet->source->address, sizeof(header.ip6_src));
	memcpy(&header.ip6_dst, packet->destination->address, sizeof(header.ip6_dst));
	*sum = add_words(add_words(*sum, &header.ip6_src, sizeof(header.ip6_src)), &header.ip6_dst,
			 sizeof(header.ip6_dst));
	memcpy(to, &header, sizeof(header));
	return sizeof(header);
}

/* Each returns where its checksum goes. */
static size_t put_tcp(const struct packet *packet, uint8_t *to, size_t size)
{
	const struct tcphdr header = {
		.th_sport = packet->source->port,
		.th_dport = packet->destination->port,
		.th_seq = htonl(packet->sequence),
		.th_ack = packet->tcp_flags & TH_ACK ? htonl(packet->acknowledgement) : 0,
		.th_off = size / 4 & 0xf,
		.th_flags = packet->tcp_flags,
		.th_win = UINT16_MAX,
	};

	memcpy(to, &header, sizeof(header));
	memcpy(to + sizeof(header), syn_options, size - sizeof(header));
	return offsetof(struct tcphdr, th_sum);
}

static size_t put_udp(const struct packet *packet, uint8_t *to)
{
	const struct udphdr header = { .uh_sport = packet->source->port,
				       .uh_dport = packet->destination->port,
				       .uh_ulen = length_field(sizeof(header) + packet->length) };

	memcpy(to, &header, sizeof(header));
	return offsetof(struct udphdr, uh_sum);
}

size_t packet_build(const struct packet *packet, uint8_t bytes[PACKET_MAX_SIZE])
{
	const bool is_tcp = packet->protocol == IPPROTO_TCP;
	const size_t inner =
		!is_tcp ? sizeof(struct udphdr)
			: sizeof(struct tcphdr) +
				  (packet->tcp_flags & TH_SYN ? sizeof(syn_options) : 0);
	uint64_t sum =
		(uint64_t)htons((uint16_t)packet->protocol) + length_field(inner + packet->length);
	const bool ipv4 = is_ipv4(packet);
	const size_t link = put_ethernet(packet, bytes, ipv4);
	const size_t outer = link + (ipv4 ? put_ipv4 : put_ipv6)(packet, bytes + link,
								 inner + packet->length, &sum);
	uint8_t *const start = bytes + outer;
	const size_t field = is_tcp ? put_tcp(packet, start, inner) : put_udp(packet, start);
	uint16_t checksum;

	if (packet->size)
		memcpy(start + inner, packet->payload, packet->size);
	checksum = fold(add_words(sum, start, inner + packet->size));
	/* To UDP, 0 means that there is none. */
	if (!checksum && !is_tcp)
		checksum = UINT16_MAX;
	if (packet->size == packet->length)
		memcpy(start + field, &checksum, sizeof(checksum));
	return outer + inner;
}
