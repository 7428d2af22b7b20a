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

bool route_takes_segments(const struct dgram *dgram, struct route *route, size_t size,
			  size_t segment)
{
	if (!route->max_segment)
		route->max_segment = unfragmented_size(route, route->interface);
	/* Later kernels take more than DATAGRAM_MAX_BATCH. */
	return min_size(size, segment) <= route->max_segment &&
	       size <= segment * DATAGRAM_MAX_BATCH &&
	       size <= (endpoint_is_ipv4(&route->flow.remote) ? MAX_SIZE_IPV4
							      : DATAGRAM_MAX_SIZE) &&
	       !dgram->options.value[DGRAM_NO_CHECKSUM];
}

/* The interface and source that the socket's options give a group, unless the send names its own.
 */
static enum reason apply_group_options(const struct dgram *dgram, struct flow *flow, int *interface)
{
	const int *option = dgram->options.value;
	const bool ipv4 = endpoint_is_ipv4(&flow->remote);
	const int named = ipv4 ? dgram->sender.group_interface : option[DGRAM_GROUP_INTERFACE6];
	struct endpoint source = flow->local;

	if (ipv4)
		endpoint_set_address(&source, &option[DGRAM_GROUP_SOURCE], sizeof(struct in_addr));
	if (ipv4 && endpoint_is_wildcard(&flow->local))
		flow->local = source;
	if (*interface)
		return REASON_NONE;
	if (named == INTERFACE_UNKNOWN && !option[DGRAM_GROUP_SOURCE])
		return REASON_SOCKET_OPTION;
	*interface = named > 0 || !ipv4 ? named : interface_of_address(&source);
	return REASON_NONE;
}

enum reason dgram_find_hop(const struct dgram *dgram, const struct endpoint *remote,
			   const struct origin *origin, struct hop *hop)
{
	const int device = dgram->options.value[DGRAM_DEVICE];
	const bool is_group = endpoint_is_multicast(remote);
	const bool ipv4 = endpoint_is_ipv4(remote);
	struct flow flow = { dgram->options.flow.local, *remote };
	struct endpoint named = flow.local;
	int interface = origin->interface ? origin->interface : device;
	enum reason reason;

	memcpy(named.address, origin->address, sizeof(named.address));
	if (endpoint_is_multicast(&flow.local) || !endpoint_is_wildcard(&named))
		flow.local = named;
	if ((ipv4 && dgram->options.value[DGRAM_V6ONLY]) || (device && interface != device) ||
	    (!endpoint_is_wildcard(&flow.local) && ipv4 != endpoint_is_ipv4(&flow.local)) ||
	    (!endpoint_is_wildcard(&named) && !interface_of_address(&named)) ||
	    endpoint_is_wildcard(&flow.remote))
		return REASON_NO_ROUTE;
	reason = is_group ? apply_group_options(dgram, &flow, &interface) : REASON_NONE;
	if (reason)
		return reason;
	if (hop_find(hop, &flow, interface))
		return REASON_NO_ROUTE;
	/* The route names loopback, where a receiver is told of the address's own interface. */
	if (hop->kind == HOP_LOCAL && !is_group)
		hop->interface = interface_of_address(&flow.remote);
	return interface && interface != hop->interface ? REASON_NO_ROUTE : REASON_NONE;
}

static enum reason plan_group(struct dgram *dgram, struct route *route,
			      struct tx_channel_request *request)
{
	const int *option = dgram->options.value;
	const bool ipv4 = endpoint_is_ipv4(&route->flow.remote);
	const bool loops = option[ipv4 ? DGRAM_GROUP_LOOP : DGRAM_GROUP_LOOP6];
	const bool over_fabric =
		dgram_group_policy(dgram, ROLE_CLIENT, &route->flow, &route->policy);

	request->hop_limit = (uint8_t)option[ipv4 ? DGRAM_GROUP_HOPS : DGRAM_GROUP_HOPS6];
	request->may_omit_copy = !route->policy.mirror;
	route->transport = transport_find(over_fabric);
	route->flags = 0;
	if (route->policy.path == ALLOW_KERNEL)
		return REASON_RULE;
	if (!over_fabric)
		return loops && route->policy.path != ALLOW_RDMA ? REASON_NONE
								 : group_refusal(&route->policy);
	route->flags =
		(route->policy.mirror ? DATAGRAM_MIRRORED : 0) | (loops ? 0 : DATAGRAM_NO_LOOP);
	if (!request->hop_limit)
		return dgram_blame(dgram, ipv4 ? SOCKET_OPTION_ID(SOL_IP, IP_MULTICAST_TTL)
					       : SOCKET_OPTION_ID(SOL_IPV6, IPV6_MULTICAST_HOPS));
	return eligibility_of_devices();
}

static enum reason plan_unicast(const struct dgram *dgram, struct route *route,
				const struct hop *hop)
{
	if (hop->kind == HOP_MANY)
		return REASON_BROADCAST;
	route->policy = dgram_policy(dgram, ROLE_CLIENT, &route->flow);
	return dgram_choose_transport(&route->policy, &route->flow.remote, hop->kind == HOP_LOCAL,
				      &route->transport);
}

static bool is_usual(const struct dgram *dgram, const struct route *route)
{
	static const struct origin any;
	struct hop usual;

	return !memcmp(&route->model.origin, &any, sizeof(any)) ||
	       (!dgram_find_hop(dgram, &route->flow.remote, &any, &usual) &&
		usual.interface == route->interface &&
		endpoint_equal(&usual.source, &route->flow.local));
}

static bool is_current(const struct tx_channel_request *request)
{
	struct dgram *dgram = container_of((void *)request->fd, struct dgram, pollable.fd);
	struct route *route = route_find(dgram, &request->flow.remote);
	struct hop hop;

	if (!route || dgram_find_hop(dgram, &route->flow.remote, &route->model.origin, &hop))
		return false;
	route->max_segment = 0;
	return hop.interface == route->interface &&
	       endpoint_equal(&hop.source, &route->flow.local) &&
	       is_usual(dgram, route) == route->is_usual &&
	       find_max_size(dgram, route, request->interface) == route->max_size;
}

enum reason route_look_up(struct dgram *dgram, struct route *route)
{
	const struct dgram_options *options = &dgram->options;
	const bool ipv4 = endpoint_is_ipv4(&route->flow.remote);
	const bool is_group = endpoint_is_multicast(&route->flow.remote);
	struct tx_channel_request request = {
		.fd = pollable_fd_slot(&dgram->pollable),
		.stats = &dgram->stats,
		.cookie = options->cookie,
		.is_current = is_current,
		.hop_limit = (uint8_t)options->value[ipv4 ? DGRAM_HOPS : DGRAM_HOPS6],
		.traffic_class = route->model.traffic_class,
	};
	struct hop hop;
	enum reason reason;

	route->flow.local = options->flow.local;
	route->policy = dgram_policy(dgram, ROLE_CLIENT, &route->flow);
	/* Its first send binds it. */
	if (!route->flow.local.port) {
		dgram_want_upkeep(dgram);
		return REASON_YOUNG;
	}
	reason = endpoint_is_link_local(&route->flow.remote)
			 ? REASON_LINK_LOCAL
			 : dgram_find_hop(dgram, &route->flow.remote, &route->model.origin, &hop);
	if (reason == REASON_SOCKET_OPTION)
		return dgram_blame(dgram, SOCKET_OPTION_ID(SOL_IP, IP_MULTICAST_IF));
	if (reason)
		return reason;
	route->flow.local = hop.source;
	route->interface = hop.interface;
	route->policy = config.policy;
	reason = is_group ? plan_group(dgram, route, &request) : plan_unicast(dgram, route, &hop);
	if (!reason)
		reason = eligibility_vet(&dgram->eligibility, NULL);
	if (reason)
		return reason;
	request.flow = route->flow;
	request.interface =
		is_group || route->model.origin.interface || options->value[DGRAM_DEVICE] ? hop.interface : 0;
	route->is_usual = is_usual(dgram, route);
	route->traffic_class = outgoing_by_options(options, ipv4).traffic_class;
	route->max_size = find_max_size(dgram, route, request.interface);
	route->max_segment = 0;
	return route->transport->look_up(&request, &route->tx);
}
