/* A process finishes its work before it dies of a signal, and nothing else shows. */
#include "base/fatal_signals.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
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

static void prepare(void)
{
	*finished = 2;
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
		fatal_signals_at_abort(prepare);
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
	check_finishes(use_up_a_handler, SIGTERM);
	check_finishes(restore_the_default, SIGTERM);
}

static void hang(void)
{
	for (;;)
		pause();
}

static void never_leave(int number)
{
	thread_enter();
	send_to_self(number);
	hang();
}

static void abort_and_hang(int number)
{
	fatal_signals_at_abort(hang);
	abort_past_a_handler(number);
}

TEST_IN_C(FatalSignals, KillAProcessThatCannotFinish)
{
	CHECK_EQ(end_of(abort_and_hang, SIGABRT, MILLISECOND), -SIGKILL);
	CHECK_EQ(end_of(never_leave, SIGTERM, MILLISECOND), -SIGKILL);
}

static void survive_a_handler(int number)
{
	struct itimerspec time;

	signals_set_handler(signal, number, do_nothing);
	raise(number);
	CHECK_EQ(KERNEL_CALL(SYS_timer_gettime, 0, &time), -EINVAL);
}

TEST_IN_C(FatalSignals, SigabrtThatIsHandledNeedNotBeTheEnd)
{
	CHECK_EQ(end_of(survive_a_handler, SIGABRT, 60 * SECOND), 0);
	CHECK_EQ(*finished, 2);
	CHECK_EQ(end_of(abort_past_a_handler, SIGABRT, 60 * SECOND), -SIGABRT);
	CHECK_EQ(*finished, 2);
}

#define SMALL_STACK ((size_t)32 * 1024)

static void finish_on_much_stack(void)
{
	volatile char room[2 * SMALL_STACK];

	for (size_t i = sizeof(room); i-- > 0;)
		room[i] = 0;
	finish();
}

static void send_with_a_small_stack(int number)
{
	char *memory = mmap(NULL, 4 * SMALL_STACK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	const stack_t stack = { .ss_sp = memory + 2 * SMALL_STACK, .ss_size = SMALL_STACK };

	MUST(mprotect(stack.ss_sp, stack.ss_size, PROT_READ | PROT_WRITE));
	MUST(sigaltstack(&stack, NULL));
	fatal_signals_at_death(finish_on_much_stack);
	send_to_self(number);
}

TEST_IN_C(FatalSignals, NeedLittleOfTheProgramsAlternateStack)
{
	check_finishes(send_with_a_small_stack, SIGTERM);
	check_finishes(send_with_a_small_stack, SIGSEGV);
}

static void check_not_caught(int number)
{
	struct sigaction action;

	MUST(sigaction(number, NULL, &action));
	CHECK(action.sa_handler == SIG_DFL);
}

TEST_IN_C(FatalSignals, AreLeftAloneInTheFirstProcessOfANamespace)
{
	if (unshare(CLONE_NEWPID) && unshare(CLONE_NEWUSER | CLONE_NEWPID))
		case_skip("no permission to make a pid namespace");
	CHECK_EQ(end_of(check_not_caught, SIGTERM, 60 * SECOND), 0);
	/* A leak checker could start no task at exit, now that the namespace has ended. */
	_exit(0);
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
