#include <arpa/inet.h>
#include <fcntl.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/time.h>
#include <unistd.h>

#include "harness/harness.h"

static const char *address_text(const char *variable, const char *loopback)
{
	const char *text = getenv(variable);

	return text ? text : loopback;
}

struct net_address net_address_for(enum net_family family, uint16_t port)
{
	const char *ipv4 = address_text("SHUNT_TEST_ADDRESS", "127.0.0.1");
	struct sockaddr_in v4 = { .sin_family = AF_INET, .sin_port = htons(port) };
	struct sockaddr_in6 v6 = { .sin6_family = AF_INET6, .sin6_port = htons(port) };
	struct net_address address = { .size = family == NET_IPV4 ? sizeof(v4) : sizeof(v6) };
	char text[INET6_ADDRSTRLEN];

	if (family == NET_IPV4) {
		CHECK_EQ(inet_pton(AF_INET, ipv4, &v4.sin_addr), 1);
		memcpy(&address.storage, &v4, sizeof(v4));
		return address;
	}
	if (family == NET_MAPPED)
		snprintf(text, sizeof(text), "::ffff:%s", ipv4);
	else
		snprintf(text, sizeof(text), "%s", address_text("SHUNT_TEST_ADDRESS6", "::1"));
	CHECK_EQ(inet_pton(AF_INET6, text, &v6.sin6_addr), 1);
	memcpy(&address.storage, &v6, sizeof(v6));
	return address;
}

int net_socket(enum net_family family, int type)
{
	return MUST(socket(family == NET_IPV4 ? AF_INET : AF_INET6, type, 0));
}

uint16_t net_bind(int fd, enum net_family family, uint16_t port)
{
	const struct net_address address = net_address_for(family, port);

	MUST(bind(fd, &address.any, address.size));
	return net_port(fd);
}

uint16_t net_port(int fd)
{
	/* The port lies at the same place in both families. */
	struct sockaddr_in6 address = { 0 };
	socklen_t size = sizeof(address);

	MUST(getsockname(fd, (struct sockaddr *)&address, &size));
	return ntohs(address.sin6_port);
}

int net_listen(enum net_family family)
{
	const int fd = net_socket(family, SOCK_STREAM);

	net_bind(fd, family, 0);
	MUST(listen(fd, SOMAXCONN));
	return fd;
}

int net_connect(enum net_family family, uint16_t port)
{
	const struct net_address address = net_address_for(family, port);
	const int fd = net_socket(family, SOCK_STREAM);

	MUST(connect(fd, &address.any, address.size));
	net_set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	return fd;
}

int net_accept(int listener)
{
	const int fd = MUST(accept(listener, NULL, NULL));

	net_set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	return fd;
}

void net_set_option(int fd, int level, int name, int value)
{
	MUST(setsockopt(fd, level, name, &value, sizeof(value)));
}

int net_option(int fd, int level, int name)
{
	int value = -1;
	socklen_t size = sizeof(value);

	MUST(getsockopt(fd, level, name, &value, &size));
	return value;
}

void net_set_timeout(int fd, int name, long microseconds)
{
	const struct timeval timeout = { microseconds / 1000000, microseconds % 1000000 };

	MUST(setsockopt(fd, SOL_SOCKET, name, &timeout, sizeof(timeout)));
}

void net_set_blocking(int fd, bool blocking)
{
	const int flags = MUST(fcntl(fd, F_GETFL));

	MUST(fcntl(fd, F_SETFL, blocking ? flags & ~O_NONBLOCK : flags | O_NONBLOCK));
}

int net_count(int fd, unsigned long request)
{
	int count = -1;

	MUST(ioctl(fd, request, &count));
	return count;
}

static int poll_one(int fd, int events, int timeout)
{
	struct pollfd entry = { .fd = fd, .events = (short)events };
	const int ready = MUST(poll(&entry, 1, timeout));

	CHECK_EQ(ready, entry.revents != 0);
	return entry.revents;
}

int net_readiness(int fd)
{
	return poll_one(fd, POLLIN | POLLPRI | POLLOUT | POLLRDHUP, 0);
}

int net_await(int fd, int events)
{
	return poll_one(fd, events, -1);
}

struct descriptor_message {
	struct msghdr header;
	struct iovec vector;
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
	char byte;
};

static struct cmsghdr *message_init(struct descriptor_message *message)
{
	*message = (struct descriptor_message){
		.header = { .msg_iov = &message->vector,
			    .msg_iovlen = 1,
			    .msg_control = message->control,
			    .msg_controllen = sizeof(message->control) },
		.vector = { &message->byte, 1 },
	};
	return (struct cmsghdr *)(void *)message->control;
}

void net_send_descriptor(int channel, int fd)
{
	struct descriptor_message message;
	struct cmsghdr *control = message_init(&message);

	control->cmsg_len = CMSG_LEN(sizeof(fd));
	control->cmsg_level = SOL_SOCKET;
	control->cmsg_type = SCM_RIGHTS;
	memcpy(CMSG_DATA(control), &fd, sizeof(fd));
	CHECK_EQ(sendmsg(channel, &message.header, 0), 1);
}

int net_receive_descriptor(int channel)
{
	struct descriptor_message message;
	const struct cmsghdr *control = message_init(&message);
	int fd;

	CHECK_EQ(recvmsg(channel, &message.header, 0), 1);
	CHECK_EQ(control->cmsg_type, SCM_RIGHTS);
	memcpy(&fd, CMSG_DATA(control), sizeof(fd));
	return fd;
}

void net_enter_namespace(void)
{
	struct ifreq request = { .ifr_name = "lo" };
	int fd;

	if (unshare(CLONE_NEWNET))
		case_skip("no permission to make a network namespace");
	fd = net_socket(NET_IPV4, SOCK_DGRAM);
	MUST(ioctl(fd, SIOCGIFFLAGS, &request));
	request.ifr_flags |= IFF_UP;
	MUST(ioctl(fd, SIOCSIFFLAGS, &request));
	close(fd);
	unsetenv("SHUNT_TEST_ADDRESS");
	unsetenv("SHUNT_TEST_ADDRESS6");
}

void net_add_interface(void)
{
	CHECK_EQ(system("export LD_PRELOAD= PATH=$PATH:/usr/sbin:/sbin; exec ip -batch - <<END\n"
			"link add name " NET_INTERFACE " type veth peer name side1\n"
			"link set side1 addrgenmode none up\n"
			"link set " NET_INTERFACE " up\n"
			"address add " NET_INTERFACE_IPV4 "/24 dev " NET_INTERFACE "\n"
			"address add " NET_INTERFACE_IPV6 "/64 dev " NET_INTERFACE " nodad\n"
			"route add 224.0.0.0/4 dev " NET_INTERFACE "\n"
			"route add multicast ff00::/8 dev " NET_INTERFACE " table local metric 1\n"
			"END"),
		 0);
}
