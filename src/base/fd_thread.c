#include "base/fd_thread.h"

#include <limits.h>
#include <linux/futex.h>
#include <linux/prctl.h>

#include "base/at_fork.h"
#include "base/clock.h"
#include "base/own_thread.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "base/thread.h"

/* Counted in naps, so that time in which the machine stood still is not held against the descriptor
 * thread. */
#define START_NAPS 500

_Atomic uint32_t fd_thread_state;
THREAD_LOCAL bool is_fd_thread;

static THREAD_LOCAL bool attached;

static struct fd_thread {
	const int *socket_slot;
	pthread_t thread;
	bool joinable;
	int task;
	/* The descriptor thread's while it is asked. No function means the end. */
	void (*function)(void *);
	void *argument;
	int saved_errno;
} fd_thread;

static void change_state(enum fd_thread_state state)
{
	store_release(&fd_thread_state, state);
	sys_call(SYS_futex, &fd_thread_state, FUTEX_WAKE_PRIVATE, INT_MAX);
}

static void wait_while(enum fd_thread_state state)
{
	while (load_acquire(&fd_thread_state) == state)
		sys_call(SYS_futex, &fd_thread_state, FUTEX_WAIT_PRIVATE, state, NULL);
}

/* POSIX locks belong to a table, so closing the copies leaves the program's alone. */
static bool take_table(void)
{
	int kept;
	bool taken;

	lock_take(&ownfd_lock);
	kept = *fd_thread.socket_slot;
	taken = kept > FD_THREAD_SOCKET &&
		!sys_call(SYS_close_range, kept + 1, UINT_MAX, CLOSE_RANGE_UNSHARE);
	lock_drop(&ownfd_lock);
	if (!taken || sys_call(SYS_close_range, 0, kept - 1, 0))
		return false;
	/* A library's warning must not be written to a device. */
	for (int fd = 0; fd < FD_THREAD_SOCKET; fd++)
		if (sys_call(SYS_openat, AT_FDCWD, "/dev/null", O_RDWR) != fd)
			return false;
	return sys_fcntl(kept, F_DUPFD_CLOEXEC, 0) == FD_THREAD_SOCKET && !sys_close(kept);
}

static void serve(void)
{
	for (;;) {
		change_state(FD_THREAD_IDLE);
		wait_while(FD_THREAD_IDLE);
		if (!fd_thread.function)
			return;
		errno = fd_thread.saved_errno;
		fd_thread.function(fd_thread.argument);
		fd_thread.saved_errno = errno;
	}
}

/* It never leaves Shunt: its numbers must not be taken for the program's. */
static void *live(void *unused)
{
	thread_enter();
	own_threads++;
	is_fd_thread = true;
	fd_thread.task = (int)sys_call(SYS_gettid);
	sys_call(SYS_prctl, PR_SET_NAME, "shunt-annex");
	if (take_table())
		serve();
	own_threads--;
	change_state(FD_THREAD_ABSENT);
	return unused;
}

void fd_thread_start(const int *socket_slot)
{
	fd_thread.socket_slot = socket_slot;
	store_relaxed(&fd_thread_state, FD_THREAD_STARTING);
	fd_thread.joinable = !own_thread_start(&fd_thread.thread, live);
	if (!fd_thread.joinable)
		change_state(FD_THREAD_ABSENT);
}

void fd_thread_await_table(void)
{
	const struct timespec nap = clock_to_timespec(MILLISECOND);

	/* A thread that is inside may hold what the descriptor thread needs, and a child has no
	 * descriptor thread. */
	if (thread_is_inside() || process_is_vfork_child())
		return;
	/* So may any other: a new thread needs the allocator, and a signal handler may close. */
	for (int i = 0; i < START_NAPS && load_acquire(&fd_thread_state) == FD_THREAD_STARTING; i++)
		sys_call(SYS_futex, &fd_thread_state, FUTEX_WAIT_PRIVATE, FD_THREAD_STARTING, &nap);
}

void fd_thread_attach(void)
{
	wait_while(FD_THREAD_STARTING);
	attached = load_relaxed(&fd_thread_state) == FD_THREAD_IDLE;
}

bool fd_thread_is_attached(void)
{
	return attached;
}

void fd_thread_run(void (*function)(void *), void *argument)
{
	if (!attached) {
		function(argument);
		return;
	}
	fd_thread.function = function;
	fd_thread.argument = argument;
	fd_thread.saved_errno = errno;
	change_state(FD_THREAD_ASKED);
	wait_while(FD_THREAD_ASKED);
	errno = fd_thread.saved_errno;
}

void fd_thread_stop(void)
{
	fd_thread.function = NULL;
	if (attached)
		change_state(FD_THREAD_ASKED);
	attached = false;
	if (fd_thread.joinable) {
		own_thread_join(fd_thread.thread);
		own_thread_await_gone(fd_thread.task);
	}
	fd_thread.joinable = false;
}

static void reset_in_child(void)
{
	fd_thread = (struct fd_thread){ 0 };
	store_relaxed(&fd_thread_state, FD_THREAD_ABSENT);
}
AT_FORK(reset_in_child);
