/* Locks, wait queues, and signals that are put off. */
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "base/thread.h"
#include "harness/harness.h"
#include "reactor/wait_queue.h"

#define INCREMENTS 50000

static struct lock lock;
static long counter;

static void *increment(void *unused)
{
	for (int i = 0; i < INCREMENTS; i++) {
		long value;

		lock_take(&lock);
		value = counter;
		/* Makes the others outlast their spin, and sleep. */
		if (i % 5000 == 0)
			usleep(200);
		counter = value + 1;
		lock_drop(&lock);
	}
	return unused;
}

TEST_IN_C(Lock, TakenWithOneThreadExcludesThreadsStartedLater)
{
	pthread_t threads[4];

	lock_take(&lock);
	CHECK(!lock_try(&lock));
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		CHECK_EQ(pthread_create(&threads[i], NULL, increment, NULL), 0);
	AWAIT(load_relaxed(&lock.state) == LOCK_CONTENDED);
	CHECK_EQ(counter, 0);
	lock_drop(&lock);
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		pthread_join(threads[i], NULL);
	CHECK_EQ(counter, ARRAY_SIZE(threads) * INCREMENTS);
}

struct listener {
	struct watcher watcher;
	int notices;
};

static void take_notice(struct watcher *watcher)
{
	container_of(watcher, struct listener, watcher)->notices++;
}

TEST_IN_C(WaitQueue, WakesThoseWhoWatchIt)
{
	struct listener first = { .watcher.notify = take_notice }, second = first;
	struct wait_queue waiters;

	wait_queue_init(&waiters);
	wait_queue_remove(&waiters, &first.watcher);
	wait_queue_add(&waiters, &first.watcher);
	wait_queue_add(&waiters, &second.watcher);
	wait_queue_wake(&waiters);
	wait_queue_remove(&waiters, &first.watcher);
	wait_queue_wake(&waiters);
	CHECK_EQ(first.notices, 1);
	CHECK_EQ(second.notices, 2);
}

static volatile sig_atomic_t delivered_value, wakes;

static void trampoline(int number, siginfo_t *info, void *context)
{
	if (thread_is_inside())
		thread_defer_signal(number, info, context, number == SIGUSR2);
	else
		delivered_value = info->si_value.sival_int;
}

static void count_wake(void)
{
	wakes++;
}

static void check_deferral(int number, int flags)
{
	const struct sigaction action = { .sa_sigaction = trampoline,
					  .sa_flags = SA_SIGINFO | flags };
	sigset_t mask;

	MUST(sigaction(number, &action, NULL));
	this_thread.wake = count_wake;
	thread_enter();
	thread_enter();
	CHECK_EQ(pthread_sigqueue(pthread_self(), number, (union sigval){ .sival_int = 42 }), 0);
	CHECK(thread_has_signal());
	CHECK_EQ(this_thread.interrupted, number != SIGUSR2);
	CHECK_EQ(wakes, 1);
	thread_leave();
	CHECK_EQ(delivered_value, 0);
	thread_leave();
	CHECK_EQ(delivered_value, 42);
	CHECK(!thread_has_signal() && !this_thread.interrupted);
	sigprocmask(SIG_BLOCK, NULL, &mask);
	CHECK(!sigismember(&mask, number));
}

TEST_IN_C(Deferral, SignalArrivesWithItsValueAtTheOutermostLeave)
{
	check_deferral(SIGUSR1, 0);
}

TEST_IN_C(Deferral, RestartingSignalWithNodeferDoesNotLoop)
{
	check_deferral(SIGUSR2, SA_NODEFER);
}

static int arrivals[8];
static volatile size_t arrival_count;

/* As under Valgrind and ThreadSanitizer, what it writes into the context has no effect. */
static void trampoline_with_copy(int number, siginfo_t *info, void *context)
{
	ucontext_t copy = { 0 };

	memcpy(&copy.uc_sigmask, &((ucontext_t *)context)->uc_sigmask, sizeof(uint64_t));
	if (thread_is_inside())
		CHECK(thread_defer_signal(number, info, &copy, false));
	else if (arrival_count < ARRAY_SIZE(arrivals))
		arrivals[arrival_count++] = info->si_value.sival_int;
}

static void queue_with_copy(int number, int value)
{
	struct sigaction action = { .sa_sigaction = trampoline_with_copy, .sa_flags = SA_SIGINFO };

	sigfillset(&action.sa_mask);
	MUST(sigaction(number, &action, NULL));
	CHECK_EQ(pthread_sigqueue(pthread_self(), number, (union sigval){ .sival_int = value }), 0);
}

TEST_IN_C(Deferral, SignalsThatCannotStayBlockedWaitInMemory)
{
	for (int round = 0; round < 2; round++) {
		arrival_count = 0;
		thread_enter();
		queue_with_copy(SIGUSR1, 1);
		queue_with_copy(SIGUSR1, -1);
		for (int value = 2; value <= 4; value++)
			queue_with_copy(SIGRTMIN, value);
		CHECK(thread_has_signal());
		CHECK_EQ(arrival_count, 0);
		thread_leave();
		CHECK_EQ(arrival_count, 4);
		for (int i = 0; i < 4; i++)
			CHECK_EQ(arrivals[i], i + 1);
	}
}

TEST_IN_C(Deferral, ForkedChildInheritsNoSignalThatWaitsInMemory)
{
	pid_t child;

	thread_enter();
	queue_with_copy(SIGUSR1, 1);
	child = MUST(fork());
	thread_leave();
	if (!child)
		_exit((int)arrival_count);
	CHECK_EQ(child_wait(child), 0);
	CHECK_EQ(arrival_count, 1);
}

TEST_IN_C(Process, KnowsAVforkChild)
{
	pid_t child;

	process_id = getpid();
	CHECK(!process_is_vfork_child());
	child = vfork();
	if (!child)
		_exit(process_is_vfork_child());
	CHECK_EQ(child_wait(child), 1);
}

static void *note_single_threaded(void *result)
{
	*(bool *)result = is_single_threaded();
	return NULL;
}

TEST_IN_C(Thread, ProcessIsSingleThreadedUntilItStartsOne)
{
	bool in_thread = true;
	pthread_t thread;

#if defined(__x86_64__) || __GLIBC_PREREQ(2, 32)
	CHECK(is_single_threaded());
#endif
	CHECK_EQ(pthread_create(&thread, NULL, note_single_threaded, &in_thread), 0);
	CHECK(!is_single_threaded());
	CHECK_EQ(pthread_join(thread, NULL), 0);
	CHECK(!in_thread);
}
