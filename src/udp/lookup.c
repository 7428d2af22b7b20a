/* Works out how the kernel would send to a destination, and asks a transport to do the same. */
#include "base/netlink.h"
#include "base/sys.h"
#include "udp/route.h"

#define MAX_SIZE_IPV4 65507
#define HEADERS_IPV4 28
#define HEADERS_IPV6 48

/* What fits in one packet, for a socket that forbids fragments. */
static uint32_t unfragmented_size(const struct route *route, int interface)
{
	const bool ipv4 = endpoint_is_ipv4(&route->flow.remote);
	const int level = ipv4 ? SOL_IP : SOL_IPV6, headers = ipv4 ? HEADERS_IPV4 : HEADERS_IPV6;
	const int fd =
		(int)sys_call(SYS_socket, ipv4 ? AF_INET : AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	struct sockaddr_storage address;
	const socklen_t size = endpoint_to_sockaddr(&route->flow.remote, &address);
	int mtu = 0;

	if (fd < 0)
		return 0;
	if (interface)
		sys_setsockopt(fd, SOL_SOCKET, SO_BINDTOIFINDEX, &interface, sizeof(interface));
	if (!sys_call(SYS_connect, fd, &address, size))
		mtu = sys_socket_option(fd, level, ipv4 ? IP_MTU : IPV6_MTU);
	sys_close(fd);
	return mtu > headers ? (uint32_t)(mtu - headers) : 0;
}

/* Anything larger is the kernel's to refuse. */
static uint32_t find_max_size(const struct dgram *dgram, const struct route *route, int interface)
{
	const int *option = dgram->options.value;
	const bool ipv4 = endpoint_is_ipv4(&route->flow.remote);
	const int discover = option[ipv4 ? DGRAM_MTU_DISCOVER : DGRAM_MTU_DISCOVER6];
	const uint32_t limit = ipv4 ? MAX_SIZE_IPV4 : DATAGRAM_MAX_SIZE;

	if ((discover >= IP_PMTUDISC_DO && discover != IP_PMTUDISC_OMIT) ||
	    (!ipv4 && option[DGRAM_DONTFRAG]))
		return (uint32_t)min_u64(limit, unfragmented_size(route, interface));
	return limit;
}

static enum reason plan_group(const struct dgram *dgram, struct route *route,
			      struct tx_channel_request *request)
{
	const int *option = dgram->options.value;
	const bool ipv4 = endpoint_is_ipv4(&route->flow.remote);
	struct hop hop;
	int interface = ipv4 ? dgram->sender.group_interface : option[DGRAM_GROUP_INTERFACE6];

	if (interface == INTERFACE_UNKNOWN) {
		if (!option[DGRAM_GROUP_SOURCE])
			return config.rule_count ? REASON_SOCKET_OPTION : REASON_MULTICAST;
		interface = 0;
	}
	if (ipv4 && option[DGRAM_GROUP_SOURCE]) {
		struct endpoint named = route->flow.local;

		endpoint_set_address(&named, &option[DGRAM_GROUP_SOURCE], sizeof(struct in_addr));
		if (!interface)
			interface = interface_of_address(&named);
		if (endpoint_is_wildcard(&route->flow.local))
			route->flow.local = named;
	}
	if (!config.rule_count || hop_find(&hop, &route->flow, interface))
		return REASON_MULTICAST;
	route->flow.local = hop.source;
	request->interface = hop.interface;
	request->hop_limit = (uint8_t)option[ipv4 ? DGRAM_GROUP_HOPS : DGRAM_GROUP_HOPS6];
	if (!config_group_policy(ROLE_CLIENT, &route->flow, &route->policy) || !request->hop_limit)
		return REASON_MULTICAST;
	route->flags = (route->policy.mirror ? DATAGRAM_MIRRORED : 0) |
		       (option[ipv4 ? DGRAM_GROUP_LOOP : DGRAM_GROUP_LOOP6] ? 0 : DATAGRAM_NO_LOOP);
	return eligibility_of_devices();
}

static enum reason plan_unicast(struct route *route, const struct transport **transport)
{
	struct hop hop;

	if (endpoint_is_link_local(&route->flow.remote))
		return REASON_LINK_LOCAL;
	if (endpoint_is_wildcard(&route->flow.remote) || hop_find(&hop, &route->flow, 0))
		return REASON_NO_ROUTE;
	if (hop.kind == HOP_MANY)
		return REASON_MULTICAST;
	route->flow.local = hop.source;
	route->policy = config_policy(IPPROTO_UDP, ROLE_CLIENT, &route->flow);
	return dgram_choose_transport(&route->policy, &route->flow.remote, hop.kind == HOP_LOCAL,
				      transport);
}

enum reason route_look_up(struct dgram *dgram, struct route *route)
{
	const struct dgram_options *options = &dgram->options;
	const bool ipv4 = endpoint_is_ipv4(&route->flow.remote);
	struct tx_channel_request request = {
		.fd = dgram_fd(dgram),
		.cookie = options->cookie,
		.hop_limit = (uint8_t)options->value[ipv4 ? DGRAM_HOPS : DGRAM_HOPS6],
		.traffic_class = (uint8_t)options->value[ipv4 ? DGRAM_TOS : DGRAM_TCLASS],
	};
	const struct transport *transport = transport_find(true);
	enum reason reason;

	route->policy = config.policy;
	route->flow.local = options->flow.local;
	/* Its first send binds it. */
	if (!route->flow.local.port) {
		dgram_want_upkeep(dgram);
		return REASON_YOUNG;
	}
	if (endpoint_is_multicast(&route->flow.local))
		memset(route->flow.local.address, 0, sizeof(route->flow.local.address));
	if ((ipv4 && options->value[DGRAM_V6ONLY]) ||
	    (!endpoint_is_wildcard(&route->flow.local) &&
	     ipv4 != endpoint_is_ipv4(&route->flow.local)))
		return REASON_NO_ROUTE;
	reason = endpoint_is_multicast(&route->flow.remote) ? plan_group(dgram, route, &request)
							    : plan_unicast(route, &transport);
	if (!reason)
		reason = eligibility_vet(&dgram->eligibility, NULL);
	if (reason)
		return reason;
	request.flow = route->flow;
	route->max_size = find_max_size(dgram, route, request.interface);
	route->transport = transport;
	return transport->look_up(&request, &route->tx);
}
