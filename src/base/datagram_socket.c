#include "base/datagram_socket.h"

#include "base/sys.h"

int datagram_socket_open(const struct endpoint *address, int type)
{
	return (int)sys_call(SYS_socket, endpoint_is_ipv4(address) ? AF_INET : AF_INET6,
			     type | SOCK_CLOEXEC | SOCK_NONBLOCK, IPPROTO_UDP);
}

int datagram_socket_aim(long call, int fd, const struct endpoint *address, int interface)
{
	struct sockaddr_storage name;
	const socklen_t size = endpoint_to_sockaddr(address, &name);

	if (name.ss_family == AF_INET6)
		((struct sockaddr_in6 *)&name)->sin6_scope_id = (uint32_t)interface;
	return (int)sys_call(call, fd, &name, size);
}

int datagram_socket_share_port(int fd, const struct endpoint *source, int holder)
{
	static const struct endpoint reserved_groups[] = { { { 0xff, 0x0e }, 0 },
							   { { [10] = 0xff, 0xff, 224 }, 0 } };
	struct endpoint local = reserved_groups[endpoint_is_ipv4(source)];
	const bool objects = !sys_socket_option(holder, SOL_SOCKET, SO_REUSEADDR);
	int error;

	local.port = source->port;
	sys_set_socket_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	sys_set_socket_option(fd, SOL_SOCKET, SO_REUSEPORT, 1);
	if (objects)
		sys_set_socket_option(holder, SOL_SOCKET, SO_REUSEADDR, 1);
	error = datagram_socket_aim(SYS_bind, fd, &local, 0);
	if (objects)
		sys_set_socket_option(holder, SOL_SOCKET, SO_REUSEADDR, 0);
	return error;
}
