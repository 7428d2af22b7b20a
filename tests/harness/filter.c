#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "harness/harness.h"

static int notifications = -1;
static int (*judge)(const struct seccomp_data *call);
static bool supervisor_has_started;
static uint64_t calls_seen, own_calls_seen;
static uint32_t supervised_thread;
static bool has_stopped, may_resume;

void call_filter_init(struct call_filter *filter, const long *calls, size_t count, uint32_t listed,
		      uint32_t others)
{
	struct sock_filter *next = filter->code;

	CHECK(count <= FILTER_MOST_CALLS);
	*next++ = (struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS,
					       offsetof(struct seccomp_data, nr));
	for (size_t i = 0; i < count; i++) {
		*next++ = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, (uint32_t)calls[i], 0, 1);
		*next++ = (struct sock_filter)BPF_STMT(BPF_RET, listed);
	}
	*next++ = (struct sock_filter)BPF_STMT(BPF_RET, others);
	filter->program =
		(struct sock_fprog){ (unsigned short)(next - filter->code), filter->code };
}

/*
 * A supervised thread waits for this one in every call, whatever locks it holds. So this one must
 * be past its start, which allocates, and from then on uses no library.
 */
static void *supervise(void *unused)
{
	const struct timespec nap = { .tv_nsec = 100000 };

	__atomic_store_n(&supervisor_has_started, true, __ATOMIC_RELEASE);
	while (__atomic_load_n(&notifications, __ATOMIC_ACQUIRE) < 0)
		KERNEL_CALL(SYS_nanosleep, &nap);
	for (;;) {
		struct seccomp_notif call = { 0 };
		struct seccomp_notif_resp reply = { 0 };

		if (KERNEL_CALL(SYS_ioctl, notifications, SECCOMP_IOCTL_NOTIF_RECV, &call))
			continue;
		__atomic_fetch_add(&own_calls_seen, call.pid == supervised_thread,
				   __ATOMIC_RELAXED);
		reply.id = call.id;
		reply.error = -judge(&call.data);
		if (!reply.error)
			reply.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
		KERNEL_CALL(SYS_ioctl, notifications, SECCOMP_IOCTL_NOTIF_SEND, &reply);
	}
	return unused;
}

void call_supervise(const struct call_filter *filter, int (*verdict)(const struct seccomp_data *))
{
	pthread_t supervisor;
	long fd;

	judge = verdict;
	supervised_thread = (uint32_t)KERNEL_CALL(SYS_gettid, 0);
	CHECK_EQ(pthread_create(&supervisor, NULL, supervise, NULL), 0);
	pthread_detach(supervisor);
	AWAIT(__atomic_load_n(&supervisor_has_started, __ATOMIC_ACQUIRE));
	CHECK_EQ(KERNEL_CALL(SYS_prctl, PR_SET_NO_NEW_PRIVS, 1), 0);
	fd = KERNEL_CALL(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER,
			 &filter->program);
	if (fd < 0)
		case_skip("this kernel cannot report system calls through seccomp");
	__atomic_store_n(&notifications, (int)fd, __ATOMIC_RELEASE);
}

static int stop_call(const struct seccomp_data *call)
{
	const struct timespec nap = { .tv_nsec = 1000000 };

	(void)call;
	__atomic_store_n(&has_stopped, true, __ATOMIC_RELEASE);
	while (!__atomic_load_n(&may_resume, __ATOMIC_ACQUIRE))
		KERNEL_CALL(SYS_nanosleep, &nap);
	return 0;
}

void call_stop_at(long number)
{
	struct call_filter filter;

	call_filter_init(&filter, &number, 1, SECCOMP_RET_USER_NOTIF, SECCOMP_RET_ALLOW);
	call_supervise(&filter, stop_call);
}

void call_await_stopped(void)
{
	AWAIT(__atomic_load_n(&has_stopped, __ATOMIC_ACQUIRE));
}

void call_resume(void)
{
	__atomic_store_n(&may_resume, true, __ATOMIC_RELEASE);
}

static int count_call(const struct seccomp_data *call)
{
	(void)call;
	__atomic_fetch_add(&calls_seen, 1, __ATOMIC_RELAXED);
	return 0;
}

void call_count_start(void)
{
	static const long uncounted[] = { SYS_clock_gettime, SYS_getcpu };
	struct call_filter filter;

	call_filter_init(&filter, uncounted, 2, SECCOMP_RET_ALLOW, SECCOMP_RET_USER_NOTIF);
	call_supervise(&filter, count_call);
}

uint64_t call_count(void)
{
	return __atomic_load_n(&calls_seen, __ATOMIC_RELAXED);
}

uint64_t call_count_own(void)
{
	return __atomic_load_n(&own_calls_seen, __ATOMIC_RELAXED);
}
