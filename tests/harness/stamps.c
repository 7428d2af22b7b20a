#include <errno.h>
#include <netinet/in.h>
#include <poll.h>
#include <string.h>

#include "harness/harness.h"

uint64_t stamp_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

uint64_t stamp_of_message(struct msghdr *message)
{
	struct cmsghdr *header = CMSG_FIRSTHDR(message);
	struct timespec time;

	if (!header || header->cmsg_level != SOL_SOCKET)
		return 0;
	memcpy(&time, CMSG_DATA(header), sizeof(time));
	if (header->cmsg_type == SO_TIMESTAMP_OLD || header->cmsg_type == SO_TIMESTAMP_NEW)
		time.tv_nsec = time.tv_nsec * 1000 + 999;
	return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

const struct stamp *stamp_try_read(int fd)
{
	static struct stamp stamp;
	_Alignas(struct cmsghdr) char control[512];
	struct sockaddr_storage name;
	struct iovec part = { stamp.packet, sizeof(stamp.packet) };
	struct msghdr message = { &name, sizeof(name), &part, 1, control, sizeof(control), 0 };
	const ssize_t size = recvmsg(fd, &message, MSG_ERRQUEUE);
	struct cmsghdr *last = CMSG_FIRSTHDR(&message);
	struct sock_extended_err error;

	if (size < 0) {
		CHECK_EQ(errno, EAGAIN);
		return NULL;
	}
	CHECK_EQ(message.msg_flags, MSG_ERRQUEUE);
	CHECK_EQ(message.msg_namelen, 0);
	while (CMSG_NXTHDR(&message, last))
		last = CMSG_NXTHDR(&message, last);
	CHECK_EQ(last->cmsg_type, last->cmsg_level == SOL_IP ? IP_RECVERR : IPV6_RECVERR);
	CHECK_EQ(last->cmsg_len, CMSG_LEN(sizeof(error) + (last->cmsg_level == SOL_IP ? 16 : 28)));
	memcpy(&error, CMSG_DATA(last), sizeof(error));
	CHECK_EQ(error.ee_errno, ENOMSG);
	CHECK_EQ(error.ee_origin, SO_EE_ORIGIN_TIMESTAMPING);
	stamp.time = stamp_of_message(&message);
	stamp.type = error.ee_info;
	stamp.key = error.ee_data;
	stamp.level = last->cmsg_level;
	stamp.size = (size_t)size;
	return &stamp;
}

const struct stamp *stamp_read(int fd, uint32_t type, uint32_t key)
{
	const struct stamp *stamp;

	CHECK_EQ(net_await(fd, 0), POLLERR);
	stamp = stamp_try_read(fd);
	CHECK(stamp);
	CHECK_EQ(stamp->type, type);
	CHECK_EQ(stamp->key, key);
	return stamp;
}
