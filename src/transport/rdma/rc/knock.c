#include "transport/rdma/rc/knock.h"

#include "base/annex.h"
#include "base/sys.h"

struct knock_call {
	const struct sockaddr_storage *from, *to;
	int result;
};

static void begin(void *argument)
{
	struct knock_call *call = argument;
	const int fd = (int)sys_call(SYS_socket, call->to->ss_family,
				     SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	long error = fd < 0 ? fd : sys_call(SYS_bind, fd, call->from, sizeof(*call->from));

	if (!error)
		error = sys_call(SYS_connect, fd, call->to, sizeof(*call->to));
	call->result = !error || error == -EINPROGRESS ? fd : (int)error;
	if (fd >= 0 && call->result < 0)
		sys_close(fd);
}

int knock_begin(const struct sockaddr_storage *from, const struct sockaddr_storage *to)
{
	struct knock_call call = { from, to, 0 };

	annex_run(begin, &call);
	return call.result;
}

/* The descriptor is replaced by the result. */
static void check(void *argument)
{
	int *fd = argument;
	const uint32_t events = sys_poll_one(*fd, POLLOUT);

	*fd = !events ? -EINPROGRESS : events & (POLLERR | POLLHUP) ? -ECONNREFUSED : 0;
}

int knock_check(int knock)
{
	annex_run(check, &knock);
	return knock;
}

static void end(void *fd)
{
	sys_close(*(int *)fd);
}

void knock_end(int *knock)
{
	if (*knock >= 0)
		annex_run(end, knock);
	*knock = -1;
}
