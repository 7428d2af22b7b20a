#include "socket/frame.h"

#include <net/ethernet.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>

static void put(struct frame *frame, const void *header, size_t size)
{
	memcpy(frame->headers + frame->size, header, size);
	frame->size += size;
}

static void put_ip(struct frame *frame, const struct flow *flow, uint8_t protocol,
		   uint8_t traffic_class, size_t size)
{
	struct iphdr v4 = { .version = 4,
			    .ihl = sizeof(v4) / 4,
			    .tos = traffic_class,
			    .tot_len = htons((uint16_t)(sizeof(v4) + size)),
			    .ttl = IPDEFTTL,
			    .protocol = protocol };
	struct ip6_hdr v6 = { .ip6_flow = htonl(6U << 28 | (uint32_t)traffic_class << 20),
			      .ip6_plen = htons((uint16_t)size),
			      .ip6_nxt = protocol,
			      .ip6_hlim = IPDEFTTL };

	memcpy(&v4.saddr, flow->local.address + 12, sizeof(v4.saddr));
	memcpy(&v4.daddr, flow->remote.address + 12, sizeof(v4.daddr));
	memcpy(&v6.ip6_src, flow->local.address, sizeof(v6.ip6_src));
	memcpy(&v6.ip6_dst, flow->remote.address, sizeof(v6.ip6_dst));
	if (endpoint_is_ipv4(&flow->remote))
		put(frame, &v4, sizeof(v4));
	else
		put(frame, &v6, sizeof(v6));
}

void frame_init(struct frame *frame, const struct flow *flow, int protocol,
		const struct datagram *payload)
{
	const struct ether_header link = {
		.ether_type = htons(endpoint_is_ipv4(&flow->remote) ? ETHERTYPE_IP : ETHERTYPE_IPV6)
	};
	const struct tcphdr tcp = { .th_sport = flow->local.port,
				    .th_dport = flow->remote.port,
				    .th_off = sizeof(tcp) / 4,
				    .th_flags = TH_PUSH | TH_ACK };
	const struct udphdr udp = { .uh_sport = flow->local.port,
				    .uh_dport = flow->remote.port,
				    .uh_ulen = htons((uint16_t)(sizeof(udp) + payload->size)) };
	const size_t size = protocol == IPPROTO_TCP ? sizeof(tcp) : sizeof(udp);

	frame->size = 0;
	put(frame, &link, sizeof(link));
	put_ip(frame, flow, (uint8_t)protocol, payload->traffic_class, size + payload->size);
	put(frame, protocol == IPPROTO_TCP ? (const void *)&tcp : &udp, size);
}
