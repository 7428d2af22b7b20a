#include "config/address.h"

#include <arpa/inet.h>
#include <linux/rtnetlink.h>
#include <string.h>

#include "base/fd_thread.h"
#include "base/sys.h"

#define MAPPED_PREFIX_BITS 96
/* No message of a dump is larger, unless the reader has offered more room before. */
#define DUMP_BUFFER_SIZE 8192

static void clear_host_bits(uint8_t address[16], unsigned int bits)
{
	for (unsigned int i = bits / 8; i < 16; i++)
		address[i] &= (uint8_t)(i == bits / 8 ? 0xff00U >> (bits % 8) : 0);
}

struct subnet subnet_make(int family, const void *address, unsigned int bits)
{
	struct subnet subnet = { .base.address = { [10] = 0xff, [11] = 0xff } };

	if (family == AF_INET) {
		memcpy(subnet.base.address + MAPPED_PREFIX_BITS / 8, address, 4);
		bits += MAPPED_PREFIX_BITS;
	} else {
		memcpy(subnet.base.address, address, sizeof(subnet.base.address));
	}
	subnet.bits = (uint8_t)min_size(bits, 128);
	clear_host_bits(subnet.base.address, subnet.bits);
	return subnet;
}

/* Reads digits and moves past them. Returns -1 if there are none, or they exceed max. */
static long read_decimal(const char **text, long max)
{
	long value = 0;

	if (!text_is_digit(**text))
		return -1;
	for (; text_is_digit(**text) && value <= max; ++*text)
		value = value * 10 + (**text - '0');
	return value <= max ? value : -1;
}

bool subnet_parse(struct subnet *subnet, const char *text, struct message *why)
{
	const size_t length = strcspn(text, "/");
	const int family = strchr(text, ':') ? AF_INET6 : AF_INET;
	const long max_bits = family == AF_INET ? 32 : 128;
	const char *rest = text + length;
	char address_text[INET6_ADDRSTRLEN] = "";
	struct in6_addr address;
	long bits = max_bits;

	if (length < sizeof(address_text))
		memcpy(address_text, text, length);
	if (inet_pton(family, address_text, &address) != 1)
		return message_add(
			why, "\"%.60s\" is not an address or a subnet such as 10.1.0.0/16", text);
	if (*rest++) {
		bits = read_decimal(&rest, max_bits);
		if (bits < 0 || *rest)
			return message_add(why, "the prefix length in \"%.60s\" must be 0 to %ld",
					   text, max_bits);
	}
	*subnet = subnet_make(family, &address, (unsigned int)bits);
	return true;
}

void subnet_format(const struct subnet *subnet, struct message *text)
{
	const bool ipv4 = endpoint_is_ipv4(&subnet->base);
	const int skipped = ipv4 ? MAPPED_PREFIX_BITS : 0;
	char address[INET6_ADDRSTRLEN] = "";

	inet_ntop(ipv4 ? AF_INET : AF_INET6, subnet->base.address + skipped / 8, address,
		  sizeof(address));
	message_add(text, "%s", address);
	if (subnet->bits < 128)
		message_add(text, "/%d", subnet->bits - skipped);
}

bool subnet_contains(const struct subnet *subnet, const struct endpoint *endpoint)
{
	struct endpoint masked = *endpoint;

	clear_host_bits(masked.address, subnet->bits);
	return endpoint_is_ipv4(endpoint) == endpoint_is_ipv4(&subnet->base) &&
	       memcmp(masked.address, subnet->base.address, sizeof(masked.address)) == 0;
}

bool subnets_contain(const struct value_list *subnets, const struct endpoint *endpoint)
{
	const struct subnet *items = subnets->items;

	for (size_t i = 0; i < subnets->count; i++)
		if (subnet_contains(&items[i], endpoint))
			return true;
	return false;
}

bool subnets_have_group(const struct value_list *subnets)
{
	const struct subnet *items = subnets->items;

	for (size_t i = 0; i < subnets->count; i++)
		if (endpoint_is_multicast(&items[i].base))
			return true;
	return false;
}

static bool interface_subnet_contains(const struct nlmsghdr *message,
				      const struct endpoint *endpoint)
{
	const struct ifaddrmsg *header = NLMSG_DATA(message);
	long left = (long)IFA_PAYLOAD(message);

	for (const struct rtattr *attribute = IFA_RTA(header); RTA_OK(attribute, left);
	     attribute = RTA_NEXT(attribute, left)) {
		if (attribute->rta_type == IFA_ADDRESS) {
			const struct subnet subnet = subnet_make(
				header->ifa_family, RTA_DATA(attribute), header->ifa_prefixlen);

			return subnet_contains(&subnet, endpoint);
		}
	}
	return false;
}

static bool dump_contains(int fd, void *buffer, const struct endpoint *endpoint)
{
	for (;;) {
		long left = sys_call(SYS_recvfrom, fd, buffer, DUMP_BUFFER_SIZE, MSG_DONTWAIT);

		if (left <= 0)
			return false;
		for (const struct nlmsghdr *message = buffer; NLMSG_OK(message, left);
		     message = NLMSG_NEXT(message, left)) {
			if (message->nlmsg_type != RTM_NEWADDR)
				return false;
			if (interface_subnet_contains(message, endpoint))
				return true;
		}
	}
}

struct link_search {
	const struct endpoint *endpoint;
	bool found;
};

static void search_links(void *argument)
{
	struct link_search *search = argument;
	const struct endpoint *endpoint = search->endpoint;
	const struct {
		struct nlmsghdr header;
		struct ifaddrmsg filter;
	} request = { { .nlmsg_len = sizeof(request),
			.nlmsg_type = RTM_GETADDR,
			.nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP },
		      { .ifa_family = endpoint_is_ipv4(endpoint) ? AF_INET : AF_INET6 } };
	const int fd =
		(int)sys_call(SYS_socket, AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
	/* Not on the stack, which may be a signal handler's. */
	void *buffer = sys_map(DUMP_BUFFER_SIZE, -1);

	search->found = fd >= 0 && buffer &&
			sys_call(SYS_sendto, fd, &request, sizeof(request)) > 0 &&
			dump_contains(fd, buffer, endpoint);
	if (buffer)
		sys_unmap(buffer, DUMP_BUFFER_SIZE);
	if (fd >= 0)
		sys_close(fd);
}

bool address_is_on_link(const struct endpoint *endpoint)
{
	struct link_search search = { endpoint, false };

	fd_thread_run(search_links, &search);
	return search.found;
}

bool port_range_parse(struct port_range *range, const char *text, struct message *why)
{
	const char *rest = text;
	const long first = read_decimal(&rest, UINT16_MAX);
	long last = first;

	rest += strspn(rest, " ");
	if (*rest == '-') {
		rest += 1 + strspn(rest + 1, " ");
		last = read_decimal(&rest, UINT16_MAX);
	}
	if (first < 1 || last < 1 || *rest)
		return message_add(
			why, "\"%.60s\" is not a port from 1 to 65535 or a range such as 9000-9010",
			text);
	if (last < first)
		return message_add(why, "the range %ld-%ld runs backwards", first, last);
	*range = (struct port_range){ (uint16_t)first, (uint16_t)last };
	return true;
}

void port_range_format(const struct port_range *range, struct message *text)
{
	message_add(text, "%u", range->first);
	if (range->last != range->first)
		message_add(text, "-%u", range->last);
}

bool ports_contain(const struct value_list *ranges, const struct endpoint *endpoint)
{
	const struct port_range *items = ranges->items;
	const uint16_t port = ntohs(endpoint->port);

	for (size_t i = 0; i < ranges->count; i++)
		if (port >= items[i].first && port <= items[i].last)
			return true;
	return false;
}
