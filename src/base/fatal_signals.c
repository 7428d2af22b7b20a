#include "base/fatal_signals.h"

#include <ucontext.h>

#include "base/clock.h"
#include "base/real.h"
#include "base/signals.h"
#include "base/sys.h"
#include "base/thread.h"

/* Those that cannot be caught, or whose default action leaves the process alive. */
#define NOT_FATAL                                                                                \
	(SIGNAL_BIT(SIGKILL) | SIGNAL_BIT(SIGSTOP) | SIGNAL_BIT(SIGTSTP) | SIGNAL_BIT(SIGTTIN) | \
	 SIGNAL_BIT(SIGTTOU) | SIGNAL_BIT(SIGCONT) | SIGNAL_BIT(SIGCHLD) | SIGNAL_BIT(SIGURG) |  \
	 SIGNAL_BIT(SIGWINCH))
/* These stay caught for the sake of bad buffers. */
#define FAULTS (SIGNAL_BIT(SIGSEGV) | SIGNAL_BIT(SIGBUS))

struct own_stack {
	char room[256 * 1024];
	ucontext_t work, back;
};

static void (*at_death)(void), (*at_abort)(void);
/* 0 while nothing is caught. */
static _Atomic uint64_t time_to_finish;

void fatal_signals_at_death(void (*finish)(void))
{
	at_death = finish;
}

void fatal_signals_at_abort(void (*prepare)(void))
{
	at_abort = prepare;
}

void fatal_signals_catch(uint64_t patience)
{
	/* The first process of a pid namespace ignores them, and the timer's SIGKILL too. */
	if (sys_getpid() == 1)
		return;
	time_to_finish = patience;
	signals_catch(~NOT_FATAL);
}

void fatal_signals_release(void)
{
	signals_release(~FAULTS);
	time_to_finish = 0;
}

static bool has_work(void (*work)(void))
{
	return time_to_finish && work && !process_is_sandboxed;
}

/* The signal may have stopped the thread in malloc, which another needs to get on. */
static int start_kill_timer(void)
{
	struct sigevent kill = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL };
	const struct itimerspec time = { .it_value = clock_to_timespec(time_to_finish) };
	int timer = -1;

	if (!sys_call(SYS_timer_create, CLOCK_MONOTONIC, &kill, &timer))
		sys_call(SYS_timer_settime, timer, 0, &time, NULL);
	return timer;
}

/* An alternate stack or a coroutine's may have room for little more than the signal's frame. */
static void run_on_own_stack(void (*work)(void))
{
	struct own_stack *stack = sys_map(sizeof(*stack), -1);

	if (!stack) {
		work();
		return;
	}
	getcontext(&stack->work);
	stack->work.uc_stack = (stack_t){ .ss_sp = stack->room, .ss_size = sizeof(stack->room) };
	stack->work.uc_link = &stack->back;
	/* Another handler would start from the top of the alternate stack, which is in use. */
	sigfillset(&stack->work.uc_sigmask);
	makecontext(&stack->work, work, 0);
	swapcontext(&stack->back, &stack->work);
	sys_unmap(stack, sizeof(*stack));
}

void fatal_signals_expect_death(void)
{
	if (has_work(at_death))
		start_kill_timer();
}

void fatal_signals_finish(void)
{
	if (has_work(at_death))
		run_on_own_stack(at_death);
}

void fatal_signals_expect_abort(void)
{
	const int saved_errno = errno;
	int timer;

	if (!has_work(at_abort))
		return;
	timer = start_kill_timer();
	run_on_own_stack(at_abort);
	if (timer >= 0)
		sys_call(SYS_timer_delete, timer);
	errno = saved_errno;
}

void fatal_signals_resend(int number, siginfo_t *info, ucontext_t *context)
{
	const struct sigaction by_default = { .sa_handler = SIG_DFL };

	/* A fault that comes again while it is blocked is fatal too, with no system call. */
	if (process_is_sandboxed || !sys_may_call(SYS_rt_sigaction)) {
		sigaddset(&context->uc_sigmask, number);
		return;
	}
	REAL(sigaction)(number, &by_default, NULL);
	sys_call(SYS_rt_tgsigqueueinfo, sys_getpid(), sys_call(SYS_gettid), number, info);
	/* It may have come in through the mask of a call like ppoll. */
	sigdelset(&context->uc_sigmask, number);
}
