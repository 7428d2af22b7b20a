#include "process/sandbox.h"

#include <linux/futex.h>
#include <linux/sockios.h>
#include <linux/tcp.h>

#include "base/confinement.h"
#include "base/log.h"
#include "base/sys.h"
#include "base/user_memory.h"
#include "capture/tap.h"
#include "process/hand_off.h"
#include "process/process.h"
#include "tcp/stream.h"

/* Arguments are given where filters commonly look at them. */
struct needed_call {
	long number;
	long arguments[SECCOMP_ARGUMENTS];
};

/* A link cannot do without these. Whatever only an upgrade needs may fail, and names its reason. */
static const struct needed_call link_calls[] = {
	{ SYS_read, { 3 } },
	{ SYS_write, { 3 } },
	{ SYS_close, { 3 } },
	{ SYS_sendto, { 3 } },
	{ SYS_sendmsg, { 3 } },
	{ SYS_recvfrom, { 3 } },
	{ SYS_recvmsg, { 3 } },
	{ SYS_ppoll, { 0 } },
	{ SYS_epoll_pwait, { 3 } },
	{ SYS_epoll_ctl, { 3 } },
	{ SYS_ioctl, { 3, SIOCINQ } },
	{ SYS_getsockopt, { 3, IPPROTO_TCP, TCP_INFO } },
	{ SYS_setsockopt, { 3, SOL_SOCKET, SO_LINGER } },
	{ SYS_fcntl, { 3, F_GETFL } },
	{ SYS_fcntl, { 3, F_SETLK } },
	{ SYS_pread64, { 3 } },
	{ SYS_lseek, { 3 } },
	{ SYS_mmap, { 0, 0, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE } },
	{ SYS_futex, { 0, FUTEX_WAIT_PRIVATE } },
	{ SYS_futex, { 0, FUTEX_WAIT_BITSET_PRIVATE } },
	{ SYS_futex, { 0, FUTEX_WAKE_PRIVATE } },
	{ SYS_getpid, { 0 } },
	{ SYS_gettid, { 0 } },
	{ SYS_rt_sigaction, { 0 } },
	{ SYS_rt_sigprocmask, { 0 } },
	{ SYS_rt_sigreturn, { 0 } },
	{ SYS_rt_tgsigqueueinfo, { 0 } },
};

/* The verbs libraries and the RDMA thread make their calls through libc, past our guard. */
static const struct needed_call rdma_calls[] = {
	{ SYS_clone, { 0 } },
	{ SYS_openat, { AT_FDCWD, 0, O_RDWR } },
	{ SYS_ioctl, { 3 } },
	{ SYS_socket, { AF_NETLINK, SOCK_RAW } },
	{ SYS_mmap, { 0, 0, PROT_READ | PROT_EXEC, MAP_PRIVATE } },
	{ SYS_mprotect, { 0, 0, PROT_READ | PROT_WRITE } },
	{ SYS_munmap, { 0 } },
	{ SYS_madvise, { 0 } },
	{ SYS_getdents64, { 3 } },
	{ SYS_prlimit64, { 0 } },
	{ SYS_exit, { 0 } },
};

/* What the bracket that is open has to undo. */
static THREAD_LOCAL struct {
	struct seccomp_copy *copy;
	bool ended_control, ended_rdma, ended_links;
} pending;

static bool allows(const struct seccomp_copy *copy, const struct needed_call *calls, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (!seccomp_would_allow(copy, calls[i].number, calls[i].arguments))
			return false;
	return true;
}

static bool is_readable(const struct sock_fprog *program)
{
	return user_can_read(program, sizeof(*program)) && program->filter &&
	       program->len <= BPF_MAXINSNS &&
	       user_can_read(program->filter, program->len * sizeof(*program->filter));
}

void sandbox_start(void)
{
	if (config.sandbox.trust_inherited ||
	    !confinement_exceeds_init("/proc/self/status", "/proc/1/status"))
		return;
	blocker_add(SCOPE_SOCKETS, BLOCKER_SANDBOX);
	process_is_sandboxed = true;
	tap_note_blindness(REASON_SANDBOX);
	log_info("on the kernel: %s (%s)", reason_name(REASON_SANDBOX),
		 reason_cause(REASON_SANDBOX));
}

void sandbox_before_filter(const struct sock_fprog *program)
{
	bool keeps_links, keeps_rdma;

	pending.copy = NULL;
	pending.ended_control = pending.ended_rdma = pending.ended_links = false;
	if (thread_is_inside() || (program && !is_readable(program)))
		return;
	process_start();
	if (process_is_vfork_child())
		return;
	process_suspend_control();
	pending.ended_control = true;
	/* Leaving takes calls that the filter may forbid, so at first it is only consulted. */
	pending.copy = seccomp_copy(program);
	keeps_links = pending.copy && allows(pending.copy, link_calls, ARRAY_SIZE(link_calls));
	keeps_rdma = keeps_links && allows(pending.copy, rdma_calls, ARRAY_SIZE(rdma_calls));
	pending.ended_rdma = !keeps_rdma;
	pending.ended_links = !keeps_links && !process_is_sandboxed;
	if (pending.ended_rdma)
		process_suspend_devices(BLOCKER_SANDBOX);
	if (pending.ended_links) {
		hand_off_to_sandbox();
		process_bar(BLOCKER_SANDBOX);
		process_is_sandboxed = true;
	}
	if (pending.copy)
		seccomp_add(pending.copy);
}

void sandbox_after_filter(bool installed)
{
	if (installed)
		return;
	if (pending.copy)
		seccomp_remove(pending.copy);
	if (pending.ended_links) {
		process_is_sandboxed = false;
		blocker_remove(SCOPE_SOCKETS, BLOCKER_SANDBOX);
	}
	if (pending.ended_rdma)
		process_resume_devices(BLOCKER_SANDBOX);
	if (pending.ended_control)
		process_resume_control();
}
