#include "base/veth.h"

#include <linux/if_ether.h>
#include <linux/rtnetlink.h>

#include "base/clock.h"
#include "base/netlink.h"
#include "base/scratch.h"

/* Holds what comes before a link's kind, whose attributes are many. */
#define REPLY_SIZE 4096
#define PLAIN_MEMORY_SECONDS 2

enum link_kind {
	LINK_PLAIN,
	LINK_OUT, /* its other end is in another namespace */
	LINK_BRIDGE
};

struct request {
	struct nlmsghdr header;
	union {
		struct ifinfomsg link;
		struct ndmsg neighbour;
	};
	uint8_t attributes[64];
};

struct attributes {
	const struct rtattr *first;
	long size;
};

static const struct rtattr *find(struct attributes list, uint16_t type)
{
	for (; RTA_OK(list.first, list.size); list.first = RTA_NEXT(list.first, list.size))
		if ((list.first->rta_type & NLA_TYPE_MASK) == type)
			return list.first;
	return NULL;
}

/* The attributes behind a fixed part of that size. There is no first if the answer is an error. */
static struct attributes ask(const struct request *request, size_t fixed_size,
			     struct nlmsghdr *reply)
{
	const long start = (long)NLMSG_SPACE(fixed_size);
	const long size =
		netlink_ask(NETLINK_ROUTE, request, request->header.nlmsg_len, reply, REPLY_SIZE);

	if (size < start || reply->nlmsg_type < NLMSG_MIN_TYPE)
		return (struct attributes){ 0 };
	return (struct attributes){ (const void *)((char *)reply + start), size - start };
}

static struct request request_for(uint16_t type, size_t fixed_size)
{
	return (struct request){ .header = { .nlmsg_len = (uint32_t)NLMSG_SPACE(fixed_size),
					     .nlmsg_type = type,
					     .nlmsg_flags = NLM_F_REQUEST } };
}

static bool is_text(const struct rtattr *attribute, const char *text)
{
	return attribute && !strncmp(RTA_DATA(attribute), text, RTA_PAYLOAD(attribute));
}

static enum link_kind kind_of(int interface, struct nlmsghdr *reply)
{
	struct request request = request_for(RTM_GETLINK, sizeof(request.link));
	const struct rtattr *info, *kind = NULL;
	struct attributes list;

	request.link.ifi_index = interface;
	list = ask(&request, sizeof(request.link), reply);
	info = find(list, IFLA_LINKINFO);
	if (info)
		kind = find((struct attributes){ RTA_DATA(info), (long)RTA_PAYLOAD(info) },
			    IFLA_INFO_KIND);
	if (is_text(kind, "bridge"))
		return LINK_BRIDGE;
	/* A macvlan names a namespace too, but its neighbours may be other hosts. */
	return (is_text(kind, "veth") || is_text(kind, "netkit")) && find(list, IFLA_LINK_NETNSID)
		       ? LINK_OUT
		       : LINK_PLAIN;
}

/* The port behind which the bridge has seen that neighbour, or 0. Linux answers from 5.0 on. */
static int port_of(int bridge, const struct endpoint *remote, struct nlmsghdr *reply)
{
	const size_t size = endpoint_is_ipv4(remote) ? 4 : 16;
	struct request request = request_for(RTM_GETNEIGH, sizeof(request.neighbour));
	const struct rtattr *address;

	request.neighbour.ndm_family = size == 4 ? AF_INET : AF_INET6;
	request.neighbour.ndm_ifindex = bridge;
	netlink_add_attribute(&request, NDA_DST, remote->address + 16 - size, size);
	address = find(ask(&request, sizeof(request.neighbour), reply), NDA_LLADDR);
	if (!address || RTA_PAYLOAD(address) != ETH_ALEN)
		return 0;
	request = request_for(RTM_GETNEIGH, sizeof(request.neighbour));
	request.neighbour.ndm_family = AF_BRIDGE;
	netlink_add_attribute(&request, NDA_LLADDR, RTA_DATA(address), ETH_ALEN);
	netlink_add_attribute(&request, NDA_MASTER, &bridge, sizeof(bridge));
	if (!ask(&request, sizeof(request.neighbour), reply).first)
		return 0;
	return ((const struct ndmsg *)NLMSG_DATA(reply))->ndm_ifindex;
}

bool veth_leads_to(const struct endpoint *remote, int interface)
{
	/* An interface and a time, so that a busy server does not ask about its card each time. */
	static _Atomic uint64_t last_plain;
	struct scratch scratch;
	struct nlmsghdr *reply;
	enum link_kind kind = LINK_PLAIN;
	struct hop hop;
	uint64_t mark;

	if (hop_find(&hop, &(struct flow){ .remote = *remote }, interface) || hop.kind == HOP_LOCAL)
		return false;
	mark = (uint64_t)hop.interface << 32 |
	       (uint32_t)(clock_coarse() / (PLAIN_MEMORY_SECONDS * SECOND));
	if (load_relaxed(&last_plain) == mark)
		return false;
	reply = scratch_take(&scratch, REPLY_SIZE);
	if (reply)
		kind = kind_of(hop.interface, reply);
	if (kind == LINK_PLAIN)
		store_relaxed(&last_plain, mark);
	if (kind == LINK_BRIDGE) {
		const int port = port_of(hop.interface, remote, reply);

		kind = port ? kind_of(port, reply) : LINK_PLAIN;
	}
	scratch_drop(&scratch);
	return kind == LINK_OUT;
}
