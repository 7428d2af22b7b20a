/* The read and write families on a UDP socket, as forms of recvmmsg and sendmmsg. */
#pragma once

#include <limits.h>

#include "base/user_memory.h"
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

/* The most that Linux takes in one buffer. */
#define BUFFER_MAX ((size_t)INT_MAX)

static inline ssize_t message_result(const struct mmsghdr *message, int count)
{
	return count < 0 ? count : (ssize_t)message->msg_len;
}

/* Each returns a size, a negative errno or UDP_KERNEL. */
static ALWAYS_INLINE ssize_t udp_recvfrom(int fd, void *buffer, size_t size, int flags,
					  struct sockaddr *address, socklen_t *address_size)
{
	struct iovec part = { buffer, min_size(size, BUFFER_MAX) };
	const bool has_size = address && user_can_write(address_size, sizeof(*address_size));
	const bool has_room = has_size && *address_size <= INT_MAX;
	struct mmsghdr one = { .msg_hdr = { .msg_name = has_room ? address : NULL,
					    .msg_namelen = has_room ? *address_size : 0,
					    .msg_iov = &part,
					    .msg_iovlen = 1 } };
	struct udp *udp = udp_of(file_peek(fd));
	ssize_t result = udp ? udp_receive_from_kernel(udp, fd, &one.msg_hdr, flags) : UDP_KERNEL;

	if (result == UDP_KERNEL)
		result = message_result(&one, udp_receive_one(fd, &one, flags));
	if (result >= 0 && has_room)
		*address_size = one.msg_hdr.msg_namelen;
	/* The kernel finds these only when the datagram is gone. */
	else if (result >= 0 && address)
		return has_size ? -EINVAL : -EFAULT;
	return result;
}

ssize_t udp_recvmsg(int fd, struct msghdr *message, int flags);
ssize_t udp_readv(int fd, const struct iovec *parts, int count, int flags);
ssize_t udp_sendmsg(int fd, const struct msghdr *message, int flags);
ssize_t udp_sendto(int fd, const void *buffer, size_t size, int flags,
		   const struct sockaddr *address, socklen_t address_size);
ssize_t udp_writev(int fd, const struct iovec *parts, int count, int flags);
