/* A process finishes its work before it dies of a signal, and nothing else shows. */
#include "base/fatal_signals.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/signals.h"
#include "base/thread.h"
#include "harness/harness.h"

static int *finished;

static void finish(void)
{
	*finished = thread_is_inside() ? -1 : 1;
}

/* Returns how a child that catches fatal signals ended. */
static int end_of(void (*body)(int), int number, uint64_t patience)
{
	pid_t child;

	finished = shared_alloc(sizeof(*finished));
	process_limit(RLIMIT_CORE, 0);
	child = MUST(fork());
	if (!child) {
		signal(number, SIG_DFL);
		fatal_signals_at_death(finish);
		fatal_signals_catch(patience);
		body(number);
		_exit(0);
	}
	return child_wait(child);
}

static void check_finishes(void (*body)(int), int number)
{
	CHECK_EQ(end_of(body, number, 60 * SECOND), -number);
	CHECK_EQ(*finished, 1);
}

static void send_to_self(int number)
{
	kill(getpid(), number);
}

TEST_IN_C(FatalSignals, EndTheProcessOnceItHasFinished)
{
	const int numbers[] = { SIGHUP, SIGINT, SIGPIPE, SIGTERM, SIGABRT, SIGSEGV, SIGRTMAX };

	for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
		check_finishes(send_to_self, numbers[i]);
}

static void send_from_inside(int number)
{
	thread_enter();
	send_to_self(number);
	thread_leave();
}

TEST_IN_C(FatalSignals, WaitUntilTheThreadLeaves)
{
	check_finishes(send_from_inside, SIGTERM);
}

static void admit_in_a_wait(int number)
{
	sigset_t mask;

	sigfillset(&mask);
	sigprocmask(SIG_SETMASK, &mask, NULL);
	send_to_self(number);
	sigemptyset(&mask);
	ppoll(NULL, 0, NULL, &mask);
}

TEST_IN_C(FatalSignals, ComeInThroughAWaitsMask)
{
	check_finishes(admit_in_a_wait, SIGTERM);
}

static void do_nothing(int number)
{
	(void)number;
}

static void abort_past_a_handler(int number)
{
	signals_set_handler(signal, number, do_nothing);
	abort();
}

static void use_up_a_handler(int number)
{
	signals_set_handler(sysv_signal, number, do_nothing);
	send_to_self(number);
	send_to_self(number);
}

static void restore_the_default(int number)
{
	CHECK(signals_set_handler(signal, number, do_nothing) == SIG_DFL);
	CHECK(signals_set_handler(signal, number, SIG_DFL) == do_nothing);
	send_to_self(number);
}

TEST_IN_C(FatalSignals, AreCaughtAgainAfterAHandler)
{
	check_finishes(abort_past_a_handler, SIGABRT);
	check_finishes(use_up_a_handler, SIGTERM);
	check_finishes(restore_the_default, SIGTERM);
}

static void never_leave(int number)
{
	thread_enter();
	send_to_self(number);
	for (;;)
		pause();
}

TEST_IN_C(FatalSignals, KillAProcessThatCannotFinish)
{
	CHECK_EQ(end_of(never_leave, SIGTERM, MILLISECOND), -SIGKILL);
}

static void release_first(int number)
{
	fatal_signals_release();
	CHECK(signal(number, SIG_DFL) == SIG_DFL);
	send_to_self(number);
}

TEST_IN_C(FatalSignals, AreLeftAloneOnceReleased)
{
	CHECK_EQ(end_of(release_first, SIGTERM, SECOND), -SIGTERM);
	CHECK_EQ(*finished, 0);
}
