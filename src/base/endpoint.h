/* Addresses in one form, so that IPv4 and v4-mapped IPv6 compare equal. Also a wire format. */
#pragma once

#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>

#include "base/compiler.h"

struct endpoint {
	uint8_t address[16]; /* IPv4 in its v4-mapped form */
	uint16_t port;	     /* network byte order */
};

/* A connection, as one of its ends sees it. */
struct flow {
	struct endpoint local, remote;
};

/* Holds "[address]:port". */
#define ENDPOINT_TEXT_SIZE (INET6_ADDRSTRLEN + 8)

/* False for a family other than AF_INET and AF_INET6, or a short address. */
bool endpoint_from_sockaddr(struct endpoint *endpoint, const struct sockaddr *address,
			    socklen_t size);
/* Gives a sockaddr_in for IPv4, else a sockaddr_in6. Returns its size. */
socklen_t endpoint_to_sockaddr(const struct endpoint *endpoint, struct sockaddr_storage *address);
bool endpoint_is_loopback(const struct endpoint *endpoint);
/* An IPv6 unicast address that means nothing without an interface. */
bool endpoint_is_link_local(const struct endpoint *endpoint);
/* From the 4 bytes of an IPv4 address or the 16 of an IPv6 one. Leaves the port. */
void endpoint_set_address(struct endpoint *endpoint, const void *address, size_t size);
/* A total order, the same on every host. */
int endpoint_compare(const struct endpoint *a, const struct endpoint *b);
const char *endpoint_format(const struct endpoint *endpoint, char text[ENDPOINT_TEXT_SIZE]);

/* By words, since gcc would build a constant to compare with on the stack each time. */
static inline bool endpoint_has_prefix(const struct endpoint *endpoint, uint32_t third_word)
{
	uint64_t start;
	uint32_t third;

	memcpy(&start, endpoint->address, sizeof(start));
	memcpy(&third, endpoint->address + sizeof(start), sizeof(third));
	return !start && third == third_word;
}

static inline bool endpoint_is_ipv4(const struct endpoint *endpoint)
{
	return endpoint_has_prefix(endpoint, htonl(0xffff));
}

/* 0.0.0.0 or ::. */
static inline bool endpoint_is_wildcard(const struct endpoint *endpoint)
{
	uint32_t last;

	memcpy(&last, endpoint->address + 12, sizeof(last));
	return !last && (endpoint_is_ipv4(endpoint) || endpoint_has_prefix(endpoint, 0));
}

static inline bool endpoint_is_multicast(const struct endpoint *endpoint)
{
	return endpoint_is_ipv4(endpoint) ? (endpoint->address[12] & 0xf0) == 0xe0
					  : endpoint->address[0] == 0xff;
}

static inline bool endpoint_same_address(const struct endpoint *a, const struct endpoint *b)
{
	return !memcmp(a->address, b->address, sizeof(a->address));
}

static inline bool endpoint_equal(const struct endpoint *a, const struct endpoint *b)
{
	return a->port == b->port && endpoint_same_address(a, b);
}

/* `call` is SYS_getsockname or SYS_getpeername. */
int endpoint_of_socket(struct endpoint *endpoint, int fd, long call);
/* The two ends of a connected socket. */
int flow_of_socket(struct flow *flow, int fd);
