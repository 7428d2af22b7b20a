#include "base/thread.h"

#include <sys/stat.h>

#include "base/at_fork.h"
#include "base/held_signals.h"
#include "base/real.h"
#include "base/sys.h"

/* A few come back on any kernel: what a nested handler blocks lasts until the outer one ends. */
#define MAX_COMEBACKS 32

THREAD_LOCAL struct thread_state this_thread;
int process_id;
_Atomic unsigned int own_threads;
_Atomic bool process_is_sandboxed;

/*
 * The signal is queued again while blocked, so that the kernel delivers it later with a true
 * context, on the right stack and under the handler's own mask.
 */
static void queue_blocked(int number, uint64_t bit, siginfo_t *info, ucontext_t *context)
{
	/* With SA_NODEFER it is not blocked yet, and would come straight back. */
	sys_call(SYS_rt_sigprocmask, SIG_BLOCK, &bit, NULL, SYS_SIGSET_SIZE);
	sys_call(SYS_rt_tgsigqueueinfo, sys_getpid(), sys_call(SYS_gettid), number, info);
	if (!sigismember(&context->uc_sigmask, number)) {
		sigaddset(&context->uc_sigmask, number);
		atomic_fetch_or(&this_thread.masked, bit);
	}
}

static bool keeps_coming_back(int number, uint64_t bit, const ucontext_t *context)
{
	if (!(load_relaxed(&this_thread.masked) & bit) || sigismember(&context->uc_sigmask, number))
		return false;
	if (this_thread.comebacks >= MAX_COMEBACKS)
		return true;
	this_thread.comebacks++;
	return false;
}

bool thread_defer_signal(int number, siginfo_t *info, ucontext_t *context, bool restarts)
{
	const uint64_t bit = UINT64_C(1) << (number - 1);
	void (*const wake)(void) = this_thread.wake;

	if (!keeps_coming_back(number, bit, context))
		queue_blocked(number, bit, info, context);
	else if (!held_signals_add(info))
		return false;
	if (!restarts)
		this_thread.interrupted = true;
	atomic_fetch_or(&this_thread.deferred, bit);
	if (wake)
		wake();
	return true;
}

static void deliver_signals(void)
{
	uint64_t masked = atomic_exchange(&this_thread.masked, 0);

	/*
	 * Handlers are put off until this store: one that delivered these would block them again.
	 */
	atomic_store(&this_thread.deferred, 0);
	masked |= atomic_exchange(&this_thread.masked, 0);
	this_thread.interrupted = false;
	this_thread.comebacks = 0;
	if (unlikely(held_signals_exist()))
		held_signals_release(masked);
	else
		sys_call(SYS_rt_sigprocmask, SIG_UNBLOCK, &masked, NULL, SYS_SIGSET_SIZE);
}

void thread_defer_cancellation(void)
{
	REAL(pthread_setcanceltype)(PTHREAD_CANCEL_DEFERRED, NULL);
}

void thread_catch_up(void)
{
	if (thread_has_signal())
		deliver_signals();
	if (this_thread.cancels_at_once)
		REAL(pthread_setcanceltype)(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
}

bool process_is_vfork_child(void)
{
	return process_id && !process_is_sandboxed && sys_getpid() != process_id;
}

unsigned int process_count_threads(void)
{
	struct statx tasks = { .stx_nlink = 2 };

	sys_call(SYS_statx, AT_FDCWD, "/proc/self/task", 0, STATX_NLINK, &tasks);
	/* A folder has two links, and one more for each folder in it. */
	return tasks.stx_nlink - 2;
}

bool process_has_one_thread(void)
{
	return process_count_threads() == own_threads + 1;
}

bool process_has_only_own_threads(void)
{
	char target;

	/* The dead leader still counts. */
	return sys_call(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", &target, 1) == -ENOENT &&
	       process_has_one_thread();
}

static void reset_in_child(void)
{
	own_threads = 0;
}
AT_FORK(reset_in_child);
