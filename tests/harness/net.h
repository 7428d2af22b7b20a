/* Sockets on this run's address: loopback, or SHUNT_TEST_ADDRESS and SHUNT_TEST_ADDRESS6. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

enum net_family {
	NET_IPV4,
	NET_IPV6,
	NET_MAPPED /* IPv4 through an IPv6 socket */
};

struct net_address {
	union {
		struct sockaddr any;
		struct sockaddr_storage storage;
	};
	socklen_t size;
};

struct net_address net_address_for(enum net_family family, uint16_t port);
int net_socket(enum net_family family, int type);
/* Binds to the port, or to a free one if it is 0, and returns the port. */
uint16_t net_bind(int fd, enum net_family family, uint16_t port);
uint16_t net_port(int fd);
/* A blocking listener on a free port. */
int net_listen(enum net_family family);
/* A blocking connection. Like net_accept(), it sets TCP_NODELAY so that no byte is held back. */
int net_connect(enum net_family family, uint16_t port);
int net_accept(int listener);

void net_set_option(int fd, int level, int name, int value);
int net_option(int fd, int level, int name);
/* Sets SO_RCVTIMEO or SO_SNDTIMEO. */
void net_set_timeout(int fd, int name, long microseconds);
void net_set_blocking(int fd, bool blocking);
/* The result of an ioctl such as FIONREAD. */
int net_count(int fd, unsigned long request);

/* What poll reports now, of POLLIN, POLLPRI, POLLOUT and POLLRDHUP. */
int net_readiness(int fd);
/* Blocks in poll for the events, and returns what it reports. */
int net_await(int fd, int events);

/* SCM_RIGHTS over a Unix socket. */
void net_send_descriptor(int channel, int fd);
int net_receive_descriptor(int channel);

/* Moves the process to a new network namespace with loopback up, or skips the case. */
void net_enter_namespace(void);
/* There, adds an Ethernet interface that leads nowhere, and takes all multicast. */
void net_add_interface(void);
#define NET_INTERFACE "side0"
#define NET_INTERFACE_IPV4 "198.51.100.1"
#define NET_INTERFACE_IPV6 "2001:db8:1::1"
