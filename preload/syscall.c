/*
 * syscall(). A call that concerns Shunt goes to the wrapper of libc's function, with whatever it
 * takes to behave as the system call does. Any other goes on as it came.
 */
#include "wrap.h"

#include <linux/seccomp.h>
#include <stdarg.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "base/ownfd.h"
#include "base/sys.h"
#include "base/user_memory.h"
#include "process/adopt.h"
#include "process/descriptor.h"
#include "process/fork.h"
#include "process/process.h"
#include "process/sandbox.h"
#include "raw.h"
#include "rebind.h"

union argument {
	long number;
	int fd;
	unsigned int flags;
	size_t size;
	void *pointer;
};

/* Every one of these takes its arguments in integer registers, as the system call does. */
typedef long (*long_function)(long, long, long, long, long, long);
typedef int (*int_function)(long, long, long, long, long, long);

enum trait {
	RETURNS_LONG = 1,
	/* It concerns Shunt only if its first argument is one of Shunt's sockets. */
	ON_SOCKET = 2,
	/* libc's function is a cancellation point, which no system call is. */
	MAY_WAIT = 4,
};

struct route {
	any_function function;
	unsigned int traits;
};

#define ROUTE(number, function, traits) [SYS_##number] = { (any_function)(function), traits }

static long call_real(long number, const union argument *a)
{
	return REAL(syscall)(number, a[0].number, a[1].number, a[2].number, a[3].number,
			     a[4].number, a[5].number);
}

static long raw_preadv2(int fd, const struct iovec *parts, int count, off_t offset, long high,
			int flags)
{
	(void)high;
	return preadv2(fd, parts, count, offset, flags);
}

static long raw_pwritev2(int fd, const struct iovec *parts, int count, off_t offset, long high,
			 int flags)
{
	(void)high;
	return pwritev2(fd, parts, count, offset, flags);
}

#ifdef SYS_poll
static int raw_poll(struct pollfd *fds, unsigned int count, int milliseconds)
{
	return poll(fds, count, milliseconds);
}
#endif

/* libc's functions work on a copy of the timeout, where the kernel says what is left of it. */
#define COUNTING_DOWN(time, call)                                                             \
	__extension__({                                                                       \
		const uint64_t deadline = deadline_of(time);                                  \
		const int result = (call);                                                    \
		if (deadline != FOREVER) {                                                    \
			const struct timespec left =                                          \
				clock_to_timespec(deadline - min_u64(deadline, clock_now())); \
			user_copy(time, &left, sizeof(left));                                 \
		}                                                                             \
		result;                                                                       \
	})

static uint64_t deadline_of(const struct timespec *time)
{
	return time && clock_is_valid(time) && (time->tv_sec || time->tv_nsec)
		       ? clock_add(clock_now(), clock_from_timespec(time))
		       : FOREVER;
}

/* The kernel's masks are shorter than libc's. */
static const sigset_t *widen(sigset_t *wide, const void *mask)
{
	return mask ? memcpy(wide, mask, SYS_SIGSET_SIZE) : NULL;
}
#define WIDENED(mask) widen(&(sigset_t){ 0 }, mask)

static int raw_epoll_pwait(int fd, struct epoll_event *events, int room, int milliseconds,
			   const void *mask)
{
	return epoll_pwait(fd, events, room, milliseconds, WIDENED(mask));
}

static int raw_epoll_pwait2(int fd, struct epoll_event *events, int room,
			    const struct timespec *time, const void *mask)
{
	return epoll_pwait2(fd, events, room, time, WIDENED(mask));
}

static int raw_ppoll(struct pollfd *fds, unsigned int count, struct timespec *time,
		     const void *mask)
{
	return COUNTING_DOWN(time, ppoll(fds, count, time, WIDENED(mask)));
}

struct sized_mask {
	const void *mask;
	size_t size;
};

static int raw_pselect(int end, fd_set *readable, fd_set *writable, fd_set *exceptional,
		       struct timespec *time, const struct sized_mask *sized)
{
	return COUNTING_DOWN(time, pselect(end, readable, writable, exceptional, time,
					   WIDENED(sized ? sized->mask : NULL)));
}

/* The kernel's struct sigaction. */
struct raw_action {
	sighandler_t handler;
	unsigned long flags;
	void (*restorer)(void);
	uint64_t mask;
};

#define RAW_SA_RESTORER 0x04000000UL

/* libc has put in its own way back from the handler. */
static void keep_restorer(int number, const struct raw_action *wanted)
{
	struct raw_action action = { 0 };

	if (sys_call(SYS_rt_sigaction, number, NULL, &action, SYS_SIGSET_SIZE) ||
	    (!(wanted->flags & RAW_SA_RESTORER) && action.handler != wanted->handler))
		return;
	action.flags = (action.flags & ~RAW_SA_RESTORER) | (wanted->flags & RAW_SA_RESTORER);
	action.restorer = wanted->restorer;
	sys_call(SYS_rt_sigaction, number, &action, NULL, SYS_SIGSET_SIZE);
}

static int raw_sigaction(int number, const struct raw_action *given, struct raw_action *old)
{
	const struct raw_action wanted = given ? *given : (struct raw_action){ 0 };
	struct sigaction action = { .sa_handler = wanted.handler, .sa_flags = (int)wanted.flags };
	struct raw_action replaced;
	struct sigaction before;

	memcpy(&action.sa_mask, &wanted.mask, sizeof(wanted.mask));
	if (sigaction(number, given ? &action : NULL, &before))
		return -1;
	if (given)
		keep_restorer(number, &wanted);
	replaced = (struct raw_action){ before.sa_handler, (unsigned int)before.sa_flags,
					before.sa_restorer, 0 };
	memcpy(&replaced.mask, &before.sa_mask, sizeof(replaced.mask));
	return !old || user_copy(old, &replaced, sizeof(replaced)) ? 0 : (int)with_errno(-EFAULT);
}

/* libc's would keep its own signals from being blocked. */
static int set_raw_mask(int how, const sigset_t *set, sigset_t *old)
{
	return (int)with_errno(
		sys_call6(SYS_rt_sigprocmask, how, (long)set, (long)old, SYS_SIGSET_SIZE, 0, 0));
}

static int raw_sigprocmask(int how, const void *given, void *old)
{
	sigset_t before;

	if (user_guard_set_mask(set_raw_mask, how, WIDENED(given), &before))
		return -1;
	return !old || user_copy(old, &before, SYS_SIGSET_SIZE) ? 0 : (int)with_errno(-EFAULT);
}

static const struct route routes[] = {
	ROUTE(read, read, RETURNS_LONG | ON_SOCKET | MAY_WAIT),
	ROUTE(write, write, RETURNS_LONG | ON_SOCKET | MAY_WAIT),
	ROUTE(readv, readv, RETURNS_LONG | ON_SOCKET | MAY_WAIT),
	ROUTE(writev, writev, RETURNS_LONG | ON_SOCKET | MAY_WAIT),
	ROUTE(preadv2, raw_preadv2, RETURNS_LONG | ON_SOCKET | MAY_WAIT),
	ROUTE(pwritev2, raw_pwritev2, RETURNS_LONG | ON_SOCKET | MAY_WAIT),
	ROUTE(recvfrom, recvfrom, RETURNS_LONG | ON_SOCKET | MAY_WAIT),
	ROUTE(sendto, sendto, RETURNS_LONG | ON_SOCKET | MAY_WAIT),
	ROUTE(recvmsg, recvmsg, RETURNS_LONG | MAY_WAIT),
	ROUTE(sendmsg, sendmsg, RETURNS_LONG | MAY_WAIT),
	ROUTE(sendfile, sendfile, RETURNS_LONG | MAY_WAIT),
	ROUTE(splice, splice, RETURNS_LONG | MAY_WAIT),
	ROUTE(recvmmsg, recvmmsg, MAY_WAIT),
	ROUTE(sendmmsg, sendmmsg, MAY_WAIT),
	ROUTE(socket, socket, 0),
	ROUTE(bind, bind, ON_SOCKET),
	ROUTE(listen, listen, ON_SOCKET),
	ROUTE(accept, accept, MAY_WAIT),
	ROUTE(accept4, accept4, MAY_WAIT),
	ROUTE(connect, connect, ON_SOCKET | MAY_WAIT),
	ROUTE(shutdown, shutdown, ON_SOCKET),
	ROUTE(getsockopt, getsockopt, ON_SOCKET),
	ROUTE(setsockopt, setsockopt, ON_SOCKET),
	ROUTE(fcntl, fcntl, MAY_WAIT),
	ROUTE(ioctl, ioctl, ON_SOCKET),
	ROUTE(close, close, MAY_WAIT),
	ROUTE(close_range, close_range, 0),
	ROUTE(dup, dup, 0),
	ROUTE(dup3, dup3, 0),
	ROUTE(ppoll, raw_ppoll, MAY_WAIT),
	ROUTE(pselect6, raw_pselect, MAY_WAIT),
	ROUTE(epoll_create1, epoll_create1, 0),
	ROUTE(epoll_ctl, epoll_ctl, 0),
	ROUTE(epoll_pwait, raw_epoll_pwait, MAY_WAIT),
	ROUTE(epoll_pwait2, raw_epoll_pwait2, MAY_WAIT),
	ROUTE(execve, execve, 0),
	ROUTE(execveat, execveat, 0),
	ROUTE(rt_sigaction, raw_sigaction, 0),
	ROUTE(rt_sigprocmask, raw_sigprocmask, 0),
	ROUTE(prctl, prctl, 0),
	ROUTE(setfsuid, setfsuid, 0),
	ROUTE(setfsgid, setfsgid, 0),
	ROUTE(unshare, unshare, 0),
	ROUTE(setns, setns, 0),
	ROUTE(chroot, chroot, 0),
#ifdef SYS_poll
	ROUTE(poll, raw_poll, MAY_WAIT),
	ROUTE(select, select, MAY_WAIT),
	ROUTE(dup2, dup2, 0),
	ROUTE(epoll_create, epoll_create, 0),
	ROUTE(epoll_wait, epoll_wait, MAY_WAIT),
#endif
};

static bool is_null_or_readable(const void *pointer, size_t size)
{
	return !pointer || user_can_read(pointer, size);
}

static bool is_good_mask(const void *mask, size_t size)
{
	return !mask || (size == SYS_SIGSET_SIZE && user_can_read(mask, size));
}

static bool is_good_time(const void *time)
{
	return is_null_or_readable(time, sizeof(struct timespec));
}

/* False for what the kernel refuses at once, and for what libc's function would answer otherwise.
 */
static bool suits_wrapper(long number, const union argument *a)
{
	const struct sized_mask *sized = a[5].pointer;

	switch (number) {
	case SYS_ppoll:
		return is_good_time(a[2].pointer) && is_good_mask(a[3].pointer, a[4].size);
	case SYS_pselect6:
		return is_good_time(a[4].pointer) &&
		       (!sized || (user_can_read(sized, sizeof(*sized)) &&
				   is_good_mask(sized->mask, sized->size)));
#ifdef SYS_select
	case SYS_select:
		return is_good_time(a[4].pointer);
#endif
	case SYS_epoll_pwait:
		return is_good_mask(a[4].pointer, a[5].size);
	case SYS_epoll_pwait2:
		return is_good_time(a[3].pointer) && is_good_mask(a[4].pointer, a[5].size);
	case SYS_rt_sigaction:
		/* libc keeps the first real-time signals to itself. */
		return a[3].size == SYS_SIGSET_SIZE && (a[0].fd < 32 || a[0].fd >= SIGRTMIN) &&
		       is_null_or_readable(a[1].pointer, sizeof(struct raw_action));
	case SYS_rt_sigprocmask:
		/* With another `how`, unwinders ask whether an address can be read. */
		return (user_guard.ready || user_guard.blocked) && a[0].flags <= SIG_SETMASK &&
		       a[3].size == SYS_SIGSET_SIZE && is_good_mask(a[1].pointer, a[3].size);
	case SYS_fcntl:
		return a[1].fd != F_GETOWN || ownfd_is(a[0].fd);
	case SYS_prctl:
		return a[0].fd != PR_GET_TIMERSLACK;
	default:
		return true;
	}
}

/*
 * A library between Shunt and libc may do a function's work with syscall(), which then comes from
 * the very wrapper that it would be sent to.
 */
static THREAD_LOCAL struct routed_call {
	const struct route *route;
	int first_argument;
} in_progress;

static long follow(const struct route *route, const union argument *a)
{
	/* A thread that may be cancelled at any instruction may be cancelled in a system call too.
	 */
	const bool shields =
		!is_single_threaded() && route->traits & MAY_WAIT && !this_thread.cancels_at_once;
	const struct routed_call outer = in_progress;
	int cancel_state;
	long result;

	if (shields)
		pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	if (real_is_interposed)
		in_progress = (struct routed_call){ route, a[0].fd };
	if (route->traits & RETURNS_LONG)
		result = ((long_function)route->function)(a[0].number, a[1].number, a[2].number,
							  a[3].number, a[4].number, a[5].number);
	else
		result = ((int_function)route->function)(a[0].number, a[1].number, a[2].number,
							 a[3].number, a[4].number, a[5].number);
	if (real_is_interposed)
		in_progress = outer;
	if (shields)
		pthread_setcancelstate(cancel_state, NULL);
	return result;
}

static long call_by_route(long number, const union argument *a)
{
	const struct route *route = &routes[number];

	if (in_progress.route == route && in_progress.first_argument == a[0].fd) {
		in_progress.route = NULL;
		return call_real(number, a);
	}
	if (route->traits & ON_SOCKET && !file_peek(a[0].fd)) {
		this_thread.touched_kernel = true;
		return call_real(number, a);
	}
	return suits_wrapper(number, a) ? follow(route, a) : call_real(number, a);
}

static long call_forking(long number, const union argument *a)
{
	long pid;

	fork_prepare();
	pid = call_real(number, a);
	KEEPING_ERRNO(fork_finish_bare(pid == 0));
	return pid;
}

static long call_changing_credentials(long number, const union argument *a)
{
	long result;

	KEEPING_ERRNO(process_suspend_devices(BLOCKER_CREDENTIALS));
	result = call_real(number, a);
	KEEPING_ERRNO(process_resume_devices(BLOCKER_CREDENTIALS));
	return result;
}

static long call_confining(long number, const union argument *a)
{
	long result;

	KEEPING_ERRNO(process_suspend_control());
	result = call_real(number, a);
	KEEPING_ERRNO(process_resume_control());
	return result;
}

static bool installs_filter(const union argument *a)
{
	/* Programs find out what the kernel supports with flags or filters that it must refuse. */
	return a[0].flags == SECCOMP_SET_MODE_STRICT
		       ? !a[1].flags
		       : a[0].flags == SECCOMP_SET_MODE_FILTER && a[2].pointer;
}

static long install_filter(const union argument *a)
{
	long result;

	KEEPING_ERRNO(
		sandbox_before_filter(a[0].flags == SECCOMP_SET_MODE_STRICT ? NULL : a[2].pointer));
	result = call_real(SYS_seccomp, a);
	/* A positive result is a listener, or else the thread that could not be synchronised. */
	KEEPING_ERRNO(sandbox_after_filter(
		!result || (result > 0 && a[1].flags & SECCOMP_FILTER_FLAG_NEW_LISTENER)));
	return result;
}

static bool is_fork(long number, const union argument *a)
{
	/* The first version of struct clone_args, which older headers lack. */
	struct {
		uint64_t flags, pidfd, child_tid, parent_tid, exit_signal, stack, stack_size, tls;
	} clone3;

#ifdef SYS_fork
	if (number == SYS_fork)
		return true;
#endif
	if (number == SYS_clone3)
		return a[1].size >= sizeof(clone3) && a[0].pointer &&
		       user_copy(&clone3, a[0].pointer, sizeof(clone3)) && !clone3.stack &&
		       fork_is_like(clone3.flags);
	return number == SYS_clone && !a[1].pointer && fork_is_like(a[0].size);
}

/* Notes the numbers that a call has given out, as the wrappers in open.c do. */
static long note_opened(long number, const union argument *a, long result)
{
	const int *pair = number == SYS_socketpair ? a[3].pointer : a[0].pointer;

	switch (result < 0 ? -1 : number) {
#ifdef SYS_open
	case SYS_open:
	case SYS_creat:
	case SYS_eventfd:
	case SYS_signalfd:
	case SYS_inotify_init:
#endif
	case SYS_memfd_secret:
	case SYS_openat:
	case SYS_openat2:
	case SYS_open_by_handle_at:
	case SYS_mq_open:
	case SYS_memfd_create:
	case SYS_eventfd2:
	case SYS_timerfd_create:
	case SYS_signalfd4:
	case SYS_inotify_init1:
	case SYS_fanotify_init:
	case SYS_userfaultfd:
	case SYS_perf_event_open:
	case SYS_pidfd_open:
	case SYS_io_uring_setup:
	case SYS_open_tree:
	case SYS_fsopen:
	case SYS_fspick:
	case SYS_fsmount:
		descriptor_opened((int)result);
		break;
#ifdef SYS_pipe
	case SYS_pipe:
#endif
	case SYS_pipe2:
	case SYS_socketpair:
		descriptor_opened(pair[0]);
		descriptor_opened(pair[1]);
		break;
	default:
		break;
	}
	return result;
}

static bool is_last_thread(void)
{
	return is_single_threaded() || process_has_one_thread();
}

static long dispatch(long number, const union argument *a, uintptr_t caller)
{
	long result;

	if ((size_t)number < ARRAY_SIZE(routes) && routes[number].function)
		return call_by_route(number, a);
	switch (number) {
	case SYS_io_uring_setup:
		return note_opened(number, a,
				   with_errno(uring_set_up(a[0].number, a[1].pointer, caller)));
	case SYS_io_submit:
		return aio_submit(a[0].size, a[1].number, a[2].pointer);
	case SYS_seccomp:
		return installs_filter(a) ? install_filter(a) : call_real(number, a);
	case SYS_pidfd_getfd:
		result = call_real(number, a);
		KEEPING_ERRNO(adopt_descriptor((int)result));
		return result;
	case SYS_getrlimit:
	case SYS_setrlimit:
		return limit_call(number, a[0].fd, a[0].number, a[1].number, 0, 0);
	case SYS_prlimit64:
		return limit_call(number, a[1].fd, a[0].number, a[1].number, a[2].number,
				  a[3].number);
	case SYS_exit:
	case SYS_exit_group:
		if (number == SYS_exit && !is_last_thread())
			return call_real(number, a);
		process_exiting();
		/* Shunt's own threads would keep the process alive. */
		return call_real(own_threads ? SYS_exit_group : number, a);
	case SYS_setuid:
	case SYS_setgid:
	case SYS_setreuid:
	case SYS_setregid:
	case SYS_setresuid:
	case SYS_setresgid:
	case SYS_setgroups:
	case SYS_capset:
		return call_changing_credentials(number, a);
	case SYS_landlock_restrict_self:
		return call_confining(number, a);
	default:
		return is_fork(number, a) ? call_forking(number, a)
					  : note_opened(number, a, call_real(number, a));
	}
}

EXPORT long syscall(long number, ...)
{
	union argument arguments[6];
	va_list list;

	va_start(list, number);
	for (size_t i = 0; i < ARRAY_SIZE(arguments); i++)
		arguments[i].number = va_arg(list, long);
	va_end(list);
	/* Allocators and locks come this way, before start-up too. */
	if (number == SYS_futex || thread_is_inside())
		return call_real(number, arguments);
	/* The kernel looks only at the low half, which is all that a caller with an int has set. */
	number = (int)number;
	if (!load_acquire(&process_is_started) && number != SYS_io_uring_setup)
		return call_real(number, arguments);
	return dispatch(number, arguments, (uintptr_t)__builtin_return_address(0));
}
