#include "base/netlink.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <string.h>

#include "base/fd_thread.h"
#include "base/ownfd.h"
#include "base/scratch.h"
#include "base/sys.h"

/* The kernel fills no more than this, unless it has seen a larger buffer. */
#define DUMP_SIZE 8192
/* In every network namespace. */
#define LOOPBACK_INDEX 1

struct route_message {
	struct nlmsghdr header;
	struct rtmsg route;
	uint8_t attributes[256];
};

struct question {
	int protocol;
	const void *request;
	void *reply;
	size_t size, room;
	long result;
};

int netlink_open(int protocol)
{
	return (int)sys_call(SYS_socket, AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, protocol);
}

long netlink_exchange(int fd, const void *request, size_t size, void *reply, size_t room)
{
	const long sent = sys_call(SYS_sendto, fd, request, size, 0, NULL, 0);

	/* The kernel answers before the send returns. */
	return sent < 0 ? sent : sys_call(SYS_recvfrom, fd, reply, room, MSG_DONTWAIT, NULL, NULL);
}

static void ask(void *argument)
{
	struct question *question = argument;
	const int fd = netlink_open(question->protocol);

	question->result = fd;
	if (fd < 0)
		return;
	question->result = netlink_exchange(fd, question->request, question->size, question->reply,
					    question->room);
	sys_close(fd);
}

long netlink_ask(int protocol, const void *request, size_t size, void *reply, size_t room)
{
	struct question question = { protocol, request, reply, size, room, 0 };

	fd_thread_run(ask, &question);
	return question.result;
}

/* A dump that fails, as for want of a module, still ends with NLMSG_DONE, which has the error. */
static int error_of(const struct nlmsghdr *reply)
{
	int error = 0;

	if (NLMSG_PAYLOAD(reply, 0) >= sizeof(error))
		memcpy(&error, NLMSG_DATA(reply), sizeof(error));
	return error < 0 ? error : 0;
}

bool netlink_lacks_diag(uint8_t protocol)
{
	/* With no state to match, it lists no socket. */
	const struct {
		struct nlmsghdr header;
		struct inet_diag_req_v2 query;
	} request = { { .nlmsg_len = sizeof(request),
			.nlmsg_type = SOCK_DIAG_BY_FAMILY,
			.nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP },
		      { .sdiag_family = AF_INET, .sdiag_protocol = protocol } };
	struct {
		struct nlmsghdr header;
		int error;
	} reply = { 0 };
	const long size =
		netlink_ask(NETLINK_SOCK_DIAG, &request, sizeof(request), &reply, sizeof(reply));

	if (size < 0)
		return size == -EPROTONOSUPPORT;
	return reply.header.nlmsg_type < NLMSG_MIN_TYPE && reply.error == -ENOENT;
}

/* Returns 1 if there is more to come. */
static int visit_replies(const struct nlmsghdr *reply, long left,
			 void (*visit)(const void *, size_t, void *), void *context)
{
	if (left < 0)
		return (int)left;
	for (; NLMSG_OK(reply, left); reply = NLMSG_NEXT(reply, left)) {
		if (reply->nlmsg_type < NLMSG_MIN_TYPE)
			return reply->nlmsg_type == NLMSG_DONE ? error_of(reply) : -ENOENT;
		visit(NLMSG_DATA(reply), NLMSG_PAYLOAD(reply, 0), context);
	}
	return 1;
}

int netlink_dump(int protocol, const void *request, size_t size,
		 void (*visit)(const void *payload, size_t size, void *context), void *context)
{
	struct scratch scratch;
	void *replies = scratch_take(&scratch, DUMP_SIZE);
	int fd = -1, result = replies ? ownfd_open(&fd, netlink_open(protocol)) : -ENOMEM;

	if (!result)
		result = (int)sys_call(SYS_sendto, ownfd_number(&fd), request, size, 0, NULL, 0);
	while (result > 0)
		result = visit_replies(replies,
				       sys_call(SYS_recvfrom, ownfd_number(&fd), replies, DUMP_SIZE,
						MSG_DONTWAIT, NULL, NULL),
				       visit, context);
	ownfd_close(&fd);
	scratch_drop(&scratch);
	return result;
}

void netlink_add_attribute(void *message, uint16_t type, const void *value, size_t size)
{
	uint32_t *length = &((struct nlmsghdr *)message)->nlmsg_len;
	const struct rtattr header = { (uint16_t)RTA_LENGTH(size), type };
	uint8_t *end = (uint8_t *)message + *length;

	memcpy(end, &header, sizeof(header));
	memcpy(end + sizeof(header), value, size);
	*length += (uint32_t)RTA_SPACE(size);
}

static void read_attributes(struct hop *hop, const struct route_message *reply, long left,
			    size_t address_size)
{
	for (const struct rtattr *attribute = RTM_RTA(&reply->route); RTA_OK(attribute, left);
	     attribute = RTA_NEXT(attribute, left)) {
		if (attribute->rta_type == RTA_OIF)
			memcpy(&hop->interface, RTA_DATA(attribute), sizeof(hop->interface));
		else if (attribute->rta_type == RTA_PREFSRC && endpoint_is_wildcard(&hop->source))
			endpoint_set_address(&hop->source, RTA_DATA(attribute), address_size);
	}
}

static int ask_route(struct hop *hop, const struct flow *flow, int interface, uint32_t flags)
{
	const size_t size = endpoint_is_ipv4(&flow->remote) ? 4 : 16;
	struct route_message message = {
		.header = { .nlmsg_len = offsetof(struct route_message, attributes),
			    .nlmsg_type = RTM_GETROUTE,
			    .nlmsg_flags = NLM_F_REQUEST },
		.route = { .rtm_family = size == 4 ? AF_INET : AF_INET6,
			   .rtm_dst_len = (uint8_t)(8 * size),
			   .rtm_flags = flags },
	};
	long length;

	netlink_add_attribute(&message, RTA_DST, flow->remote.address + 16 - size, size);
	if (!endpoint_is_wildcard(&flow->local)) {
		message.route.rtm_src_len = message.route.rtm_dst_len;
		netlink_add_attribute(&message, RTA_SRC, flow->local.address + 16 - size, size);
	}
	if (interface)
		netlink_add_attribute(&message, RTA_OIF, &interface, sizeof(interface));
	length = netlink_ask(NETLINK_ROUTE, &message, message.header.nlmsg_len, &message,
			     sizeof(message));
	if (length < 0)
		return (int)length;
	if (message.header.nlmsg_type != RTM_NEWROUTE)
		return -ENETUNREACH;
	*hop = (struct hop){ .kind = HOP_MANY, .source = flow->local };
	if (message.route.rtm_type == RTN_LOCAL)
		hop->kind = HOP_LOCAL;
	else if (message.route.rtm_type == RTN_UNICAST)
		hop->kind = HOP_UNICAST;
	read_attributes(hop, &message, length - (long)offsetof(struct route_message, attributes),
			size);
	return 0;
}

int hop_find(struct hop *hop, const struct flow *flow, int interface)
{
	const int error = ask_route(hop, flow, interface, 0);
	const bool ipv4 = endpoint_is_ipv4(&flow->remote);

	if (error)
		return error;
	/* IPv4 sends to a group from no address at all, as by a route through loopback. */
	if (endpoint_is_wildcard(&hop->source) && ipv4 && endpoint_is_multicast(&flow->remote)) {
		endpoint_set_address(&hop->source, &(struct in_addr){ INADDR_ANY },
				     sizeof(struct in_addr));
		return 0;
	}
	return endpoint_is_wildcard(&hop->source) || endpoint_is_ipv4(&hop->source) != ipv4
		       ? -ENETUNREACH
		       : 0;
}

int interface_of_address(const struct endpoint *endpoint)
{
	const struct flow flow = { .remote = *endpoint };
	struct hop hop;

	/* The table's entry names the address's own interface, where the route names loopback. */
	if (endpoint_is_wildcard(endpoint) || ask_route(&hop, &flow, 0, RTM_F_FIB_MATCH))
		return 0;
	return hop.kind == HOP_LOCAL ? hop.interface : 0;
}

bool address_is_local(const struct endpoint *source, int interface)
{
	struct hop hop;

	if (endpoint_is_wildcard(source))
		return interface <= LOOPBACK_INDEX;
	return !ask_route(&hop, &(struct flow){ .remote = *source },
			  endpoint_is_link_local(source) ? interface : 0, 0) &&
	       hop.kind == HOP_LOCAL;
}
