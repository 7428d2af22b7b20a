#include "base/endpoint.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/sys.h"

static const uint8_t mapped_prefix[12] = { [10] = 0xff, [11] = 0xff };

bool endpoint_from_sockaddr(struct endpoint *endpoint, const struct sockaddr *address,
			    socklen_t size)
{
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;

	if (size >= sizeof(v4) && address->sa_family == AF_INET) {
		memcpy(&v4, address, sizeof(v4));
		memcpy(endpoint->address, mapped_prefix, sizeof(mapped_prefix));
		memcpy(endpoint->address + sizeof(mapped_prefix), &v4.sin_addr, 4);
		endpoint->port = v4.sin_port;
		return true;
	}
	if (size >= sizeof(v6) && address->sa_family == AF_INET6) {
		memcpy(&v6, address, sizeof(v6));
		memcpy(endpoint->address, &v6.sin6_addr, sizeof(endpoint->address));
		endpoint->port = v6.sin6_port;
		return true;
	}
	return false;
}

socklen_t endpoint_to_sockaddr(const struct endpoint *endpoint, struct sockaddr_storage *address)
{
	struct sockaddr_in v4 = { .sin_family = AF_INET, .sin_port = endpoint->port };
	struct sockaddr_in6 v6 = { .sin6_family = AF_INET6, .sin6_port = endpoint->port };

	if (endpoint_is_ipv4(endpoint)) {
		memcpy(&v4.sin_addr, endpoint->address + sizeof(mapped_prefix), 4);
		memcpy(address, &v4, sizeof(v4));
		return sizeof(v4);
	}
	memcpy(&v6.sin6_addr, endpoint->address, sizeof(endpoint->address));
	memcpy(address, &v6, sizeof(v6));
	return sizeof(v6);
}

bool endpoint_is_loopback(const struct endpoint *endpoint)
{
	if (endpoint_is_ipv4(endpoint))
		return endpoint->address[sizeof(mapped_prefix)] == IN_LOOPBACKNET;
	return memcmp(endpoint->address, &in6addr_loopback, sizeof(endpoint->address)) == 0;
}

bool endpoint_is_link_local(const struct endpoint *endpoint)
{
	return endpoint->address[0] == 0xfe && (endpoint->address[1] & 0xc0) == 0x80;
}

void endpoint_set_address(struct endpoint *endpoint, const void *address, size_t size)
{
	memcpy(endpoint->address, mapped_prefix, sizeof(mapped_prefix));
	memcpy(endpoint->address + sizeof(endpoint->address) - size, address, size);
}

int endpoint_compare(const struct endpoint *a, const struct endpoint *b)
{
	const int order = memcmp(a->address, b->address, sizeof(a->address));

	return order ? order : ntohs(a->port) - ntohs(b->port);
}

const char *endpoint_format(const struct endpoint *endpoint, char text[ENDPOINT_TEXT_SIZE])
{
	const bool ipv4 = endpoint_is_ipv4(endpoint);
	char address[INET6_ADDRSTRLEN] = "";

	inet_ntop(ipv4 ? AF_INET : AF_INET6, endpoint->address + (ipv4 ? sizeof(mapped_prefix) : 0),
		  address, sizeof(address));
	snprintf(text, ENDPOINT_TEXT_SIZE, ipv4 ? "%s:%u" : "[%s]:%u", address,
		 ntohs(endpoint->port));
	return text;
}

int endpoint_of_socket(struct endpoint *endpoint, int fd, long call)
{
	struct sockaddr_storage address = { 0 };
	socklen_t size = sizeof(address);
	const int error = (int)sys_call(call, fd, &address, &size);

	if (error)
		return error;
	if (!endpoint_from_sockaddr(endpoint, (const struct sockaddr *)&address, size))
		return -EAFNOSUPPORT;
	return 0;
}

int flow_of_socket(struct flow *flow, int fd)
{
	const int error = endpoint_of_socket(&flow->remote, fd, SYS_getpeername);

	return error ? error : endpoint_of_socket(&flow->local, fd, SYS_getsockname);
}
