/* The read and write families on a UDP socket, as forms of recvmmsg and sendmmsg. */
#pragma once

#include "calls/udp.h"
#include "wrap.h"

#define SHUNT_OR_REAL(is_served, call, real_call)                                \
	__extension__({                                                          \
		const ssize_t udp_result = (is_served) ? (call) : UDP_KERNEL;    \
		udp_result == UDP_KERNEL ? (real_call) : with_errno(udp_result); \
	})
/* Gives libc's result for a call on a descriptor that is not TCP. */
#define UDP_OR_REAL(fd, udp_call, real_call) \
	SHUNT_OR_REAL(udp_of(file_peek(fd)), udp_call, real_call)

/* Each returns a size, a negative errno or UDP_KERNEL. */
ssize_t udp_recvmsg(int fd, struct msghdr *message, int flags);
ssize_t udp_recvfrom(int fd, void *buffer, size_t size, int flags, struct sockaddr *address,
		     socklen_t *address_size);
ssize_t udp_readv(int fd, const struct iovec *parts, int count, int flags);
ssize_t udp_sendmsg(int fd, const struct msghdr *message, int flags);
ssize_t udp_sendto(int fd, const void *buffer, size_t size, int flags,
		   const struct sockaddr *address, socklen_t address_size);
ssize_t udp_writev(int fd, const struct iovec *parts, int count, int flags);
