#include "base/own_thread.h"

#include <signal.h>

#include "base/clock.h"
#include "base/real.h"
#include "base/sys.h"

#define STACK_SIZE ((size_t)512 * 1024)

int own_thread_start(pthread_t *thread, void *(*function)(void *))
{
	pthread_attr_t attributes;
	sigset_t all, mask;
	int error;

	sigfillset(&all);
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, STACK_SIZE);
	/* The thread inherits the mask. libc leaves out its own signals, which setuid() needs. */
	error = REAL(pthread_sigmask)(SIG_BLOCK, &all, &mask);
	if (!error) {
		error = pthread_create(thread, &attributes, function, NULL);
		REAL(pthread_sigmask)(SIG_SETMASK, &mask, NULL);
	}
	pthread_attr_destroy(&attributes);
	return -error;
}

void own_thread_join(pthread_t thread)
{
	int state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	pthread_join(thread, NULL);
	pthread_setcancelstate(state, NULL);
}

static void *outlive(void *predecessor)
{
	sigset_t none;

	own_thread_join((pthread_t)predecessor);
	sigemptyset(&none);
	REAL(pthread_sigmask)(SIG_SETMASK, &none, NULL);
	return NULL;
}

bool own_thread_leave_heir(void)
{
	pthread_t heir;

	/* NOLINTNEXTLINE(performance-no-int-to-ptr): a pthread_t is libc's pointer. */
	return !pthread_create(&heir, NULL, outlive, (void *)pthread_self());
}

void own_thread_await_gone(int task)
{
	const struct timespec nap = clock_to_timespec(50 * MICROSECOND);

	for (int turn = 0; turn < 1000 && !sys_call(SYS_tgkill, sys_getpid(), task, 0); turn++)
		sys_call(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &nap, NULL);
}
