#include "base/unix.h"

#include <string.h>

#include "base/sys.h"

union rights {
	struct cmsghdr header;
	char space[CMSG_SPACE(sizeof(int[UNIX_MAX_FDS])) + CMSG_SPACE(sizeof(struct ucred))];
};

static int close_on_error(int fd, long error)
{
	if (!error)
		return fd;
	sys_close(fd);
	return (int)error;
}

int unix_socket(void)
{
	return (int)sys_call(SYS_socket, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

int unix_bind(const struct name *name)
{
	const int fd = unix_socket();

	return fd < 0 ? fd : close_on_error(fd, sys_call(SYS_bind, fd, &name->address, name->size));
}

int unix_listen(const struct name *name, int backlog)
{
	const int fd = unix_bind(name);

	return fd < 0 ? fd : close_on_error(fd, sys_call(SYS_listen, fd, backlog));
}

int unix_connect(int fd, const struct name *name)
{
	return close_on_error(fd, sys_call(SYS_connect, fd, &name->address, name->size));
}

static void add_control(struct msghdr *envelope, int type, const void *value, size_t size)
{
	char *next = (char *)envelope->msg_control + envelope->msg_controllen;

	memcpy(next, &(struct cmsghdr){ CMSG_LEN(size), SOL_SOCKET, type }, sizeof(struct cmsghdr));
	memcpy(next + CMSG_LEN(0), value, size);
	envelope->msg_controllen += CMSG_SPACE(size);
}

long unix_send(int fd, const struct unix_message *message)
{
	const size_t fds_size = message->fd_count * sizeof(int);
	union rights rights = { 0 };
	struct iovec part = { message->bytes, message->size };
	struct msghdr envelope = { .msg_iov = &part, .msg_iovlen = 1, .msg_control = &rights };

	if (message->sender)
		add_control(&envelope, SCM_CREDENTIALS, message->sender, sizeof(*message->sender));
	if (fds_size)
		add_control(&envelope, SCM_RIGHTS, message->fds, fds_size);
	return sys_call(SYS_sendmsg, fd, &envelope, MSG_DONTWAIT | MSG_NOSIGNAL);
}

long unix_receive(int fd, struct unix_message *message)
{
	const size_t fds_size = message->fd_count * sizeof(int);
	union rights rights = { 0 };
	struct iovec part = { message->bytes, message->size };
	/* The length leaves out the padding, in which the kernel would put one descriptor more. */
	struct msghdr envelope = {
		.msg_iov = &part,
		.msg_iovlen = 1,
		.msg_control = &rights,
		.msg_controllen = (message->sender ? CMSG_SPACE(sizeof(*message->sender)) : 0) +
				  (fds_size ? CMSG_LEN(fds_size) : 0),
	};
	const long size = sys_call(SYS_recvmsg, fd, &envelope, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);

	for (struct cmsghdr *header = size > 0 ? CMSG_FIRSTHDR(&envelope) : NULL; header;
	     header = CMSG_NXTHDR(&envelope, header)) {
		if (header->cmsg_type == SCM_RIGHTS)
			memcpy(message->fds, CMSG_DATA(header),
			       min_size(header->cmsg_len - CMSG_LEN(0), fds_size));
		else if (header->cmsg_type == SCM_CREDENTIALS && message->sender)
			memcpy(message->sender, CMSG_DATA(header), sizeof(*message->sender));
	}
	message->truncated = envelope.msg_flags & MSG_CTRUNC;
	return size;
}
