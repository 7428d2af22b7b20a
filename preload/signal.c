/* The calls that install signal handlers and block signals. */
#include "wrap.h"

#include "base/fatal_signals.h"
#include "base/signals.h"
#include "base/user_memory.h"
#include "process/process.h"

__attribute__((constructor)) static void register_death(void)
{
	fatal_signals_at_death(process_exiting);
}

EXPORT int sigprocmask(int how, const sigset_t *set, sigset_t *old)
{
	return user_guard_set_mask(REAL(sigprocmask), how, set, old);
}

EXPORT int pthread_sigmask(int how, const sigset_t *set, sigset_t *old)
{
	return user_guard_set_mask(REAL(pthread_sigmask), how, set, old);
}

/* Cancellation is a signal too, but libc's own, which no trampoline can stand in front of. */
EXPORT int pthread_setcanceltype(int type, int *old)
{
	const bool is_outside = !thread_is_inside();
	int error;

	if (is_outside && type == PTHREAD_CANCEL_ASYNCHRONOUS)
		this_thread.cancels_at_once = true;
	error = REAL(pthread_setcanceltype)(type, old);
	if (is_outside && type == PTHREAD_CANCEL_DEFERRED)
		this_thread.cancels_at_once = false;
	return error;
}

EXPORT int sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	return signals_set_action(number, action, old);
}
ALSO_KNOWN_AS(sigaction, __sigaction);

EXPORT sighandler_t signal(int number, sighandler_t handler)
{
	return signals_set_handler(REAL(signal), number, handler);
}
ALSO_KNOWN_AS(signal, bsd_signal);
ALSO_KNOWN_AS(signal, ssignal);

EXPORT sighandler_t sysv_signal(int number, sighandler_t handler)
{
	return signals_set_handler(REAL(sysv_signal), number, handler);
}
ALSO_KNOWN_AS(sysv_signal, __sysv_signal);

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
EXPORT sighandler_t sigset(int number, sighandler_t handler)
{
	return signals_set_handler(REAL(sigset), number, handler);
}
