#include "udp.h"

#include <limits.h>

#include "base/user_memory.h"

/* Otherwise the kernel refuses the call at first sight. */
static bool is_vector(const struct iovec *parts, size_t count)
{
	return count <= IOV_MAX && user_can_read(parts, count * sizeof(*parts));
}

ssize_t udp_recvmsg(int fd, struct msghdr *message, int flags)
{
	struct mmsghdr one = { 0 };
	int count;

	if (!user_copy(&one.msg_hdr, message, sizeof(*message)) ||
	    !is_vector(one.msg_hdr.msg_iov, one.msg_hdr.msg_iovlen))
		return UDP_KERNEL;
	count = udp_receive_one(fd, &one, flags);
	if (count > 0) {
		if (!user_can_write(message, sizeof(*message)))
			return -EFAULT;
		message->msg_namelen = one.msg_hdr.msg_namelen;
		message->msg_controllen = one.msg_hdr.msg_controllen;
		message->msg_flags = one.msg_hdr.msg_flags;
	}
	return message_result(&one, count);
}

/* Unlike recv and send, a vector of nothing does not reach the socket. */
static bool has_bytes(const struct iovec *parts, int count)
{
	if (!is_vector(parts, (size_t)count))
		return false;
	for (int i = 0; i < count; i++)
		if (parts[i].iov_len)
			return true;
	return false;
}

static struct mmsghdr message_of(const struct iovec *parts, int count)
{
	return (struct mmsghdr){ .msg_hdr = { .msg_iov = (struct iovec *)parts,
					      .msg_iovlen = (size_t)count } };
}

ssize_t udp_readv(int fd, const struct iovec *parts, int count, int flags)
{
	struct mmsghdr one = message_of(parts, count);

	return has_bytes(parts, count) ? message_result(&one, udp_receive_one(fd, &one, flags))
				       : UDP_KERNEL;
}

ssize_t udp_sendmsg(int fd, const struct msghdr *message, int flags)
{
	struct mmsghdr one = { 0 };

	if (!user_copy(&one.msg_hdr, message, sizeof(*message)))
		return UDP_KERNEL;
	return message_result(&one, udp_send_one(fd, &one, flags));
}

ssize_t udp_sendto(int fd, const void *buffer, size_t size, int flags,
		   const struct sockaddr *address, socklen_t address_size)
{
	const struct iovec part = { (void *)buffer, min_size(size, BUFFER_MAX) };
	struct mmsghdr one = message_of(&part, 1);

	/* Sizes that sendmsg would put right, and sendto does not. */
	if (address && (!address_size || address_size > sizeof(struct sockaddr_storage)))
		return UDP_KERNEL;
	one.msg_hdr.msg_name = (void *)address;
	one.msg_hdr.msg_namelen = address ? address_size : 0;
	return message_result(&one, udp_send_one(fd, &one, flags));
}

ssize_t udp_writev(int fd, const struct iovec *parts, int count, int flags)
{
	struct mmsghdr one = message_of(parts, count);

	return has_bytes(parts, count) ? message_result(&one, udp_send_one(fd, &one, flags))
				       : UDP_KERNEL;
}
