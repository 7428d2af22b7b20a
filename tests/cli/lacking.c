/*
 * lacking FEATURE PROGRAM...: becomes the program, for which the feature seems to be missing until
 * the file `restored` exists. A seccomp supervisor fails or rewrites its calls, so the host is left
 * as it is.
 *
 *   tcp_diag, udp_diag   the kernel is asked about a protocol that no module serves instead
 *   tcp_counts           TCP_INFO is as short as before Linux 4.19
 *   write_seal           F_SEAL_FUTURE_WRITE is unknown
 *   entropy              getrandom is as before Linux 5.6, early in a boot
 *   version              its handshakes on this host name another version of Shunt
 */
#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/kernel_compat.h"
#include "harness/harness.h"
#include "session/format.h"

/* RFC 3692 keeps it for experiments. */
#define NO_PROTOCOL 253

static bool peek(const struct seccomp_notif *call, uint64_t address, void *bytes, size_t size)
{
	return process_vm_readv((pid_t)call->pid, &(struct iovec){ bytes, size }, 1,
				&(struct iovec){ (void *)address, size }, 1, 0) == (ssize_t)size;
}

static void poke(const struct seccomp_notif *call, uint64_t address, void *bytes, size_t size)
{
	process_vm_writev((pid_t)call->pid, &(struct iovec){ bytes, size }, 1,
			  &(struct iovec){ (void *)address, size }, 1, 0);
}

static int hide_diag(const struct seccomp_notif *call, uint8_t protocol)
{
	struct {
		struct nlmsghdr header;
		struct inet_diag_req_v2 query;
	} request;

	if (call->data.args[2] == sizeof(request) &&
	    peek(call, call->data.args[1], &request, sizeof(request)) &&
	    request.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
	    request.query.sdiag_protocol == protocol) {
		request.query.sdiag_protocol = NO_PROTOCOL;
		poke(call, call->data.args[1], &request, sizeof(request));
	}
	return 0;
}

static int hide_tcp_diag(const struct seccomp_notif *call)
{
	return hide_diag(call, IPPROTO_TCP);
}

static int hide_udp_diag(const struct seccomp_notif *call)
{
	return hide_diag(call, IPPROTO_UDP);
}

static int hide_tcp_counts(const struct seccomp_notif *call)
{
	socklen_t size = offsetof(struct tcp_info, tcpi_bytes_sent);

	if (call->data.args[1] == IPPROTO_TCP && call->data.args[2] == TCP_INFO)
		poke(call, call->data.args[4], &size, sizeof(size));
	return 0;
}

static int hide_write_seal(const struct seccomp_notif *call)
{
	return call->data.args[1] == F_ADD_SEALS && call->data.args[2] & F_SEAL_FUTURE_WRITE
		       ? EINVAL
		       : 0;
}

static int hide_entropy(const struct seccomp_notif *call)
{
	return call->data.args[2] & GRND_INSECURE ? EINVAL : EAGAIN;
}

static int hide_version(const struct seccomp_notif *call)
{
	struct shm_message message;
	struct msghdr header;
	struct iovec part;

	if (peek(call, call->data.args[1], &header, sizeof(header)) &&
	    peek(call, (uintptr_t)header.msg_iov, &part, sizeof(part)) &&
	    part.iov_len == sizeof(message) &&
	    peek(call, (uintptr_t)part.iov_base, &message, sizeof(message)) &&
	    message.magic == SHM_MAGIC) {
		message.version++;
		poke(call, (uintptr_t)part.iov_base, &message, sizeof(message));
	}
	return 0;
}

static const struct feature {
	const char *name;
	long call;
	/* Returns the call's errno, or 0 to let it go ahead. */
	int (*hide)(const struct seccomp_notif *call);
} features[] = {
	{ "tcp_diag", SYS_sendto, hide_tcp_diag },
	{ "udp_diag", SYS_sendto, hide_udp_diag },
	{ "tcp_counts", SYS_getsockopt, hide_tcp_counts },
	{ "write_seal", SYS_fcntl, hide_write_seal },
	{ "entropy", SYS_getrandom, hide_entropy },
	{ "version", SYS_sendmsg, hide_version },
};

/* It is under the filter too, and makes none of those calls. */
static void supervise(int notifications, const struct feature *feature, pid_t program)
{
	MUST(prctl(PR_SET_PDEATHSIG, SIGKILL));
	while (getppid() == program) {
		struct seccomp_notif call = { 0 };
		struct seccomp_notif_resp reply = { 0 };

		if (ioctl(notifications, SECCOMP_IOCTL_NOTIF_RECV, &call))
			continue;
		reply.id = call.id;
		reply.error = access("restored", F_OK) ? -feature->hide(&call) : 0;
		if (!reply.error)
			reply.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
		ioctl(notifications, SECCOMP_IOCTL_NOTIF_SEND, &reply);
	}
	_exit(EXIT_SUCCESS);
}

int main(int argc, char **argv)
{
	const struct feature *feature = features;
	const pid_t program = getpid();
	struct call_filter filter;
	int notifications;

	CHECK(argc > 2);
	while (strcmp(feature->name, argv[1]) != 0)
		CHECK(++feature < features + ARRAY_SIZE(features));
	MUST(setenv("SHUNT_SANDBOX_TRUST_INHERITED", "true", 1));
	call_filter_init(&filter, &feature->call, 1, SECCOMP_RET_USER_NOTIF, SECCOMP_RET_ALLOW);
	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	notifications = MUST(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER,
				     SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter.program));
	if (!MUST(fork()))
		supervise(notifications, feature, program);
	return MUST(execvp(argv[2], argv + 2));
}
