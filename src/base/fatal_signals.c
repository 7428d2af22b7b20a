#include "base/fatal_signals.h"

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

static void (*at_death)(void);
/* 0 while nothing is caught. */
static _Atomic uint64_t time_to_finish;

void fatal_signals_at_death(void (*finish)(void))
{
	at_death = finish;
}

void fatal_signals_catch(uint64_t patience)
{
	time_to_finish = patience;
	signals_catch(~NOT_FATAL);
}

void fatal_signals_release(void)
{
	signals_release(~FAULTS);
	time_to_finish = 0;
}

/* The first process of a pid namespace ignores a signal that has no handler. */
static bool has_work(void)
{
	return time_to_finish && at_death && !process_is_sandboxed && sys_getpid() != 1;
}

void fatal_signals_expect_death(void)
{
	struct sigevent kill = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL };
	const struct itimerspec time = { .it_value = clock_to_timespec(time_to_finish) };
	int timer = 0;

	/* The signal may have stopped the thread in malloc, which another needs to get on. */
	if (has_work() && !sys_call(SYS_timer_create, CLOCK_MONOTONIC, &kill, &timer))
		sys_call(SYS_timer_settime, timer, 0, &time, NULL);
}

void fatal_signals_finish(void)
{
	if (has_work())
		at_death();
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
