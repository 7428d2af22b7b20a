#include "transport/rdma/rc/knock.h"

#include <linux/filter.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>

#include "base/fd_thread.h"
#include "base/sys.h"

struct knock_call {
	const struct sockaddr_storage *from, *to;
	int result;
};

/* The kernel then counts the answer of a listener as a drop, and never completes the handshake. */
static int admit_only_resets(int fd)
{
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_B | BPF_ABS, offsetof(struct tcphdr, th_flags)),
		BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, TH_RST, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
		BPF_STMT(BPF_RET | BPF_K, 0),
	};
	const struct sock_fprog filter = { ARRAY_SIZE(steps), steps };

	return sys_setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter));
}

static void begin(void *argument)
{
	struct knock_call *call = argument;
	const int fd = (int)sys_call(SYS_socket, call->to->ss_family,
				     SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	long error = fd < 0 ? fd : sys_call(SYS_bind, fd, call->from, sizeof(*call->from));

	if (!error)
		error = admit_only_resets(fd);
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
	uint32_t memory[SK_MEMINFO_VARS] = { 0 };

	sys_getsockopt(*fd, SOL_SOCKET, SO_MEMINFO, memory, sizeof(memory));
	if (sys_poll_one(*fd, 0))
		*fd = -ECONNREFUSED;
	else
		*fd = memory[SK_MEMINFO_DROPS] ? 0 : -EINPROGRESS;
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
