/* Subnets and ranges of ports. */
#pragma once

#include "base/endpoint.h"
#include "config/option.h"
#include "config/text.h"

struct subnet {
	struct endpoint base; /* with its host bits clear */
	uint8_t bits;	      /* counted in the 128-bit form */
};

struct port_range {
	uint16_t first, last;
};

/* An address, or address/bits. IPv4 subnets hold only IPv4 addresses, and IPv6 ones only IPv6. */
bool subnet_parse(struct subnet *subnet, const char *text, struct message *why);
void subnet_format(const struct subnet *subnet, struct message *text);
bool subnet_contains(const struct subnet *subnet, const struct endpoint *endpoint);
bool subnets_contain(const struct value_list *subnets, const struct endpoint *endpoint);
/* Whether one of them is a range of multicast addresses. */
bool subnets_have_group(const struct value_list *subnets);
/* From an address of AF_INET or AF_INET6 as the kernel gives it, and its prefix length. */
struct subnet subnet_make(int family, const void *address, unsigned int bits);

/* Whether some interface's subnet holds the address. Does not allocate. */
bool address_is_on_link(const struct endpoint *endpoint);

/* A port, or first-last. */
bool port_range_parse(struct port_range *range, const char *text, struct message *why);
void port_range_format(const struct port_range *range, struct message *text);
bool ports_contain(const struct value_list *ranges, const struct endpoint *endpoint);
