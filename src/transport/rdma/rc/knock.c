#include "transport/rdma/rc/knock.h"

#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "base/fd_thread.h"
#include "base/sys.h"

struct knock_call {
	const struct sockaddr_storage *from, *to;
	int result;
};

/*
 * The kernel then counts the answer as a drop. One that has the highest TTL gets through, and so
 * the last ACK is put off as well, until the reset has gone in its place.
 */
static int avoid_connecting(int fd, bool is_ipv6)
{
	const int highest = UINT8_MAX, on = 1;

	sys_setsockopt(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &on, sizeof(on));
	sys_reset_at_close(fd);
	return sys_setsockopt(fd, is_ipv6 ? IPPROTO_IPV6 : IPPROTO_IP,
			      is_ipv6 ? IPV6_MINHOPCOUNT : IP_MINTTL, &highest, sizeof(highest));
}

static void begin(void *argument)
{
	struct knock_call *call = argument;
	const int fd = (int)sys_call(SYS_socket, call->to->ss_family,
				     SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	long error = fd < 0 ? fd : sys_call(SYS_bind, fd, call->from, sizeof(*call->from));

	if (!error)
		error = avoid_connecting(fd, call->to->ss_family == AF_INET6);
	if (!error)
		error = sys_call(SYS_connect, fd, call->to, sizeof(*call->to));
	call->result = !error || error == -EINPROGRESS ? fd : (int)error;
	if (fd >= 0 && call->result < 0)
		sys_close(fd);
}

int knock_begin(const struct sockaddr_storage *from, const struct sockaddr_storage *to)
{
	struct knock_call call = { from, to, 0 };

	fd_thread_run(begin, &call);
	return call.result;
}

/* The descriptor is replaced by the result. */
static void check(void *argument)
{
	int *fd = argument;
	const uint32_t events = sys_poll_one(*fd, POLLOUT);
	uint32_t memory[SK_MEMINFO_VARS] = { 0 };

	sys_getsockopt(*fd, SOL_SOCKET, SO_MEMINFO, memory, sizeof(memory));
	if (events & (POLLERR | POLLHUP))
		*fd = -ECONNREFUSED;
	else
		*fd = events || memory[SK_MEMINFO_DROPS] ? 0 : -EINPROGRESS;
}

int knock_check(int knock)
{
	fd_thread_run(check, &knock);
	return knock;
}

static void end(void *fd)
{
	sys_close(*(int *)fd);
}

void knock_end(int *knock)
{
	if (*knock >= 0)
		fd_thread_run(end, knock);
	*knock = -1;
}
