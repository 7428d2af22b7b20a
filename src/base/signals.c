#include "base/signals.h"

#include <errno.h>

#include "base/fatal_signals.h"
#include "base/real.h"
#include "base/sys.h"
#include "base/thread.h"
#include "base/user_memory.h"

typedef void (*info_handler)(int, siginfo_t *, void *);

static struct {
	_Atomic(info_handler) function;
	_Atomic bool wants_info, runs_once;
} handlers[NSIG];

/* The signals that come to Shunt even where the application has no handler. */
static _Atomic uint64_t caught;

/* In si_errno, which a real-time signal leaves zero: this one was put off and queued again. */
#define REQUEUED 0x5348

/*
 * A real-time signal that is put off goes to the back of its queue. To keep their order, each one
 * that arrives until it is back changes places with the one before.
 */
static THREAD_LOCAL struct {
	siginfo_t info;
	/* Its thread, or 0. A forked child inherits this memory but no pending signal. */
	int thread;
} overtaken;

static void trampoline(int number, siginfo_t *info, void *context);
static void take_over(int number);

static void keep_place(int number, siginfo_t *info, const ucontext_t *context)
{
	if (number < SIGRTMIN || overtaken.thread || sigismember(&context->uc_sigmask, number))
		return;
	overtaken.info = *info;
	overtaken.thread = (int)sys_call(SYS_gettid);
	info->si_errno = REQUEUED;
}

static void restore_order(siginfo_t *info)
{
	const siginfo_t arrived = *info;
	const bool own = overtaken.thread == sys_call(SYS_gettid);

	if (own) {
		*info = overtaken.info;
		overtaken.info = arrived;
	}
	if (!own || arrived.si_errno == REQUEUED)
		overtaken.thread = 0;
}

/* For a signal that the handler is not going to get, or not yet. Returns the handler's flags. */
static int spare_handler(int number)
{
	struct sigaction action = { 0 };

	REAL(sigaction)(number, NULL, &action);
	/* The kernel has used up a one-time handler. */
	if ((unsigned int)action.sa_flags & SA_RESETHAND && action.sa_handler == SIG_DFL) {
		action.sa_sigaction = trampoline;
		REAL(sigaction)(number, &action, NULL);
	}
	return action.sa_flags;
}

/*
 * A fault cannot wait, since its instruction would only run again, and nor can abort(). But their
 * signals can also come from another process, or from another thread while this one sleeps.
 */
static bool can_be_deferred(int number, const siginfo_t *info)
{
	if (number != SIGSEGV && number != SIGBUS && number != SIGFPE && number != SIGILL &&
	    number != SIGTRAP && number != SIGSYS && number != SIGABRT)
		return true;
	return info->si_code <= 0 &&
	       (info->si_code != SI_TKILL || info->si_pid != sys_getpid() || this_thread.wake);
}

static bool defer(int number, siginfo_t *info, void *context)
{
	bool restarts;

	if ((!thread_is_inside() && !thread_has_signal()) || process_is_sandboxed ||
	    !can_be_deferred(number, info))
		return false;
	restarts = spare_handler(number) & SA_RESTART;
	keep_place(number, info, context);
	return thread_defer_signal(number, info, context, restarts);
}

static bool is_from_driver(int number, const siginfo_t *info)
{
	return number == SIGPIPE && this_thread.drops_sigpipe && info->si_pid == sys_getpid();
}

static void trampoline(int number, siginfo_t *info, void *context)
{
	const struct user_guard guard = user_guard;
	const bool was_handling = this_thread.is_handling;
	const int saved_errno = errno;

	if (user_guard_recover(number, info, context) || is_from_driver(number, info)) {
		spare_handler(number);
		return;
	}
	if (defer(number, info, context)) {
		errno = saved_errno;
		return;
	}
	if (unlikely(overtaken.thread) && overtaken.info.si_signo == number)
		restore_order(info);
	if (unlikely(handlers[number].runs_once) && caught & SIGNAL_BIT(number))
		take_over(number);
	/* The handler has a mask of its own, its faults are its own, and it may never return. */
	user_guard = (struct user_guard){ .blocked = guard.blocked };
	this_thread.is_handling = true;
	/* The kernel passes all three arguments to either kind of handler, too. */
	load_relaxed (&handlers[number].function)(number, info, context);
	this_thread.is_handling = was_handling;
	user_guard = guard;
	if (number == SIGABRT && info->si_code == SI_TKILL)
		fatal_signals_expect_abort();
}

static void default_trampoline(int number, siginfo_t *info, void *context)
{
	const int saved_errno = errno;

	if (user_guard_recover(number, info, context) || is_from_driver(number, info))
		return;
	fatal_signals_expect_death();
	if (!defer(number, info, context)) {
		fatal_signals_finish();
		fatal_signals_resend(number, info, context);
	}
	errno = saved_errno;
}

static bool is_catchable(int number)
{
	return number > 0 && number < NSIG && number != SIGKILL && number != SIGSTOP;
}

static bool needs_trampoline(int number, const struct sigaction *action)
{
	if (!action || action->sa_handler == SIG_IGN || action->sa_sigaction == trampoline ||
	    action->sa_sigaction == default_trampoline ||
	    (action->sa_handler == SIG_DFL && !(caught & SIGNAL_BIT(number))))
		return false;
	/* A vfork child has handlers of its own, but would record them in its parent's memory. */
	return !process_is_vfork_child() &&
	       (action->sa_handler != SIG_DFL || !process_is_sandboxed);
}

int signals_set_action(int number, const struct sigaction *action, struct sigaction *old)
{
	static const struct sigaction by_default = { .sa_sigaction = default_trampoline,
						     .sa_flags =
							     SA_SIGINFO | SA_RESTART | SA_ONSTACK };
	info_handler old_function;
	struct sigaction wrapped;
	bool old_wants_info;

	if (!is_catchable(number))
		return REAL(sigaction)(number, action, old);
	old_function = handlers[number].function;
	old_wants_info = handlers[number].wants_info;
	if (!needs_trampoline(number, action)) {
		/* The kernel gets it as it is. */
	} else if (action->sa_handler == SIG_DFL) {
		action = &by_default;
	} else {
		old_function = atomic_exchange(&handlers[number].function, action->sa_sigaction);
		handlers[number].wants_info = action->sa_flags & SA_SIGINFO;
		handlers[number].runs_once = (unsigned int)action->sa_flags & SA_RESETHAND;
		wrapped = *action;
		wrapped.sa_sigaction = trampoline;
		wrapped.sa_flags |= SA_SIGINFO;
		action = &wrapped;
	}
	if (REAL(sigaction)(number, action, old))
		return -1;
	if (!old)
		return 0;
	if (old_function && !old_wants_info &&
	    (old->sa_sigaction == trampoline ||
	     (old->sa_handler == SIG_DFL && (unsigned int)old->sa_flags & SA_RESETHAND)))
		old->sa_flags &= ~SA_SIGINFO;
	if (old->sa_sigaction == trampoline)
		old->sa_sigaction = old_function;
	else if (old->sa_sigaction == default_trampoline)
		*old = (struct sigaction){ .sa_handler = SIG_DFL };
	return 0;
}

/* Sets an action again, for the sake of its trampoline, unless another thread sets one first. */
static void renew(int number, struct sigaction action)
{
	struct sigaction replaced;

	if (!signals_set_action(number, &action, &replaced) &&
	    replaced.sa_handler != action.sa_handler)
		signals_set_action(number, &replaced, NULL);
}

static void take_over(int number)
{
	const int saved_errno = errno;
	struct sigaction current;

	if (!REAL(sigaction)(number, NULL, &current) && needs_trampoline(number, &current))
		renew(number, current);
	errno = saved_errno;
}

sighandler_t signals_set_handler(sighandler_t (*set)(int, sighandler_t), int number,
				 sighandler_t handler)
{
	struct sigaction old = { .sa_handler = set(number, handler) };

	if (old.sa_handler == SIG_ERR)
		return SIG_ERR;
	if (old.sa_sigaction == trampoline)
		old.sa_sigaction = handlers[number].function;
	else if (old.sa_sigaction == default_trampoline)
		old.sa_handler = SIG_DFL;
	if (handler != SIG_IGN)
		take_over(number);
	return old.sa_handler;
}

void signals_catch(uint64_t signals)
{
	if (!sys_may_call(SYS_rt_sigaction))
		return;
	for (signals &= ~atomic_fetch_or(&caught, signals); signals; signals &= signals - 1)
		take_over(__builtin_ctzll(signals) + 1);
}

void signals_release(uint64_t signals)
{
	const int saved_errno = errno;

	if (!sys_may_call(SYS_rt_sigaction))
		return;
	for (signals &= atomic_fetch_and(&caught, ~signals); signals; signals &= signals - 1) {
		const int number = __builtin_ctzll(signals) + 1;
		struct sigaction current;

		if (!REAL(sigaction)(number, NULL, &current) &&
		    current.sa_sigaction == default_trampoline)
			renew(number, (struct sigaction){ .sa_handler = SIG_DFL });
	}
	errno = saved_errno;
}
