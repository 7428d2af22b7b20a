#include "udp/outgoing.h"

static bool set_origin(struct outgoing *outgoing, const struct dgram_options *options,
		       const void *address, size_t size, int interface)
{
	struct endpoint source = { 0 };

	endpoint_set_address(&source, address, size);
	outgoing->origin = (struct origin){ .interface = interface };
	if (!endpoint_is_wildcard(&source))
		memcpy(outgoing->origin.address, source.address, sizeof(source.address));
	/* Over IPv4 even an empty address replaces the one that the socket is bound to. */
	return endpoint_is_wildcard(&options->flow.local) ||
	       endpoint_same_address(&source, &options->flow.local) ||
	       (endpoint_is_wildcard(&source) && size == sizeof(struct in6_addr));
}

static bool set_class(struct outgoing *outgoing, int value)
{
	outgoing->traffic_class = (uint8_t)value;
	return value == outgoing->traffic_class;
}

static bool take_ipv4(struct outgoing *outgoing, const struct dgram_options *options,
		      const struct control_item *item)
{
	/* Programs with one socket for both families send both forms. */
	if (item->level == SOL_IPV6 && item->type == IPV6_PKTINFO && options->ipv6)
		return item->size >= sizeof(item->v6) &&
		       IN6_IS_ADDR_V4MAPPED(&item->v6.ipi6_addr) &&
		       set_origin(outgoing, options, item->v6.ipi6_addr.s6_addr + 12,
				  sizeof(struct in_addr), (int)item->v6.ipi6_ifindex);
	if (item->level != SOL_IP)
		return item->level == SOL_IPV6;
	if (item->type == IP_PKTINFO && item->size == sizeof(item->v4))
		return set_origin(outgoing, options, &item->v4.ipi_spec_dst, sizeof(struct in_addr),
				  item->v4.ipi_ifindex);
	if (item->type == IP_TOS && item->size == sizeof(item->byte))
		return set_class(outgoing, item->byte);
	return item->type == IP_TOS && item->size == sizeof(int) &&
	       set_class(outgoing, item->number);
}

static bool take_ipv6(struct outgoing *outgoing, const struct dgram_options *options,
		      const struct control_item *item)
{
	if (item->level != SOL_IPV6)
		return item->level == SOL_IP;
	if (item->type == IPV6_PKTINFO && item->size >= sizeof(item->v6))
		return !IN6_IS_ADDR_V4MAPPED(&item->v6.ipi6_addr) &&
		       set_origin(outgoing, options, &item->v6.ipi6_addr, sizeof(struct in6_addr),
				  (int)item->v6.ipi6_ifindex);
	if (item->type != IPV6_TCLASS || item->size != sizeof(int))
		return false;
	return set_class(outgoing,
			 item->number == -1 ? options->value[DGRAM_TCLASS] : item->number);
}

bool outgoing_overlay(struct outgoing *outgoing, const struct dgram_options *options,
		      const struct msghdr *message, bool ipv4)
{
	struct control_item item;
	size_t offset = 0;
	int result;

	while ((result = control_next(message, &offset, &item)) > 0) {
		if (item.level == SOL_UDP && item.type == UDP_SEGMENT &&
		    item.size == sizeof(item.half))
			outgoing->segment = item.half;
		else if (!stamp_request_take(&outgoing->stamps, &item) &&
			 !(ipv4 ? take_ipv4 : take_ipv6)(outgoing, options, &item))
			return false;
	}
	outgoing->stamps.flags &= STAMPING_TX_DATAGRAM;
	return !result &&
	       (!outgoing->stamps.names_key ||
		(outgoing->stamps.flags && options->stamping.flags & SOF_TIMESTAMPING_OPT_ID));
}
