#include "wait/sleep.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/eventfd.h>

#include "base/at_fork.h"
#include "base/clock.h"
#include "base/ownfd.h"
#include "base/pool.h"
#include "base/real.h"
#include "base/sys.h"
#include "base/thread.h"
#include "reactor/control.h"
#include "reactor/reactor.h"
#include "reactor/timer.h"

/* How long a thread sleeps at a time when it is short of the descriptors that would wake it. */
#define BLIND_SLEEP MILLISECOND
#define MAX_SPARE_WAKERS 8
/* A debugger may have stopped a sleeper. */
#define LONGEST_WAKING (5 * SECOND)

enum {
	AWAKE,
	WOKEN,
	ASLEEP_ON_FUTEX,
	ASLEEP_IN_POLL
};

struct waker {
	int fd;
	struct waker *next;
};

static struct pool waker_pool = POOL_INIT(struct waker);
static THREAD_LOCAL struct sleeper *own_sleeper;

static struct lock sleepers_lock;
/* The first one leads. */
static struct list sleepers = LIST_INIT(sleepers);
static _Atomic(struct sleeper *) leader;
static struct waker *spare_wakers;
static unsigned int spare_count;

void sleeper_wake(struct sleeper *sleeper)
{
	const int state = atomic_exchange(&sleeper->state, WOKEN);
	const uint64_t one = 1;

	if (state == ASLEEP_ON_FUTEX)
		sys_call(SYS_futex, &sleeper->state, FUTEX_WAKE_PRIVATE, 1);
	else if (state == ASLEEP_IN_POLL && sleeper->waker)
		sys_call(SYS_write, ownfd_number(&sleeper->waker->fd), &one, sizeof(one));
}

static void wake_self(void)
{
	sleeper_wake(own_sleeper);
}

void sleeper_join(struct sleeper *sleeper)
{
	*sleeper = (struct sleeper){ .joined = true };
	lock_take(&sleepers_lock);
	if (list_is_empty(&sleepers))
		leader = sleeper;
	list_append(&sleepers, &sleeper->node);
	lock_drop(&sleepers_lock);
	own_sleeper = sleeper;
	this_thread.wake = wake_self;
}

static void leave_reactor(struct sleeper *sleeper)
{
	if (sleeper->in_reactor)
		reactor_sleep_end();
	sleeper->in_reactor = false;
}

/* Nobody may be in sleeper_wake() but under the lock: a waker can close here. */
void sleeper_leave(struct sleeper *sleeper)
{
	struct waker *waker = sleeper->waker;

	this_thread.wake = NULL;
	sleeper->joined = false;
	/* It may have been cancelled there. */
	sleeper->poll_steps = 0;
	leave_reactor(sleeper);
	lock_take(&sleepers_lock);
	list_remove(&sleeper->node);
	if (leader == sleeper) {
		leader = list_is_empty(&sleepers)
				 ? NULL
				 : container_of(sleepers.next, struct sleeper, node);
		if (leader)
			sleeper_wake(leader);
	}
	if (waker && spare_count < MAX_SPARE_WAKERS && !ownfd_is_short()) {
		waker->next = spare_wakers;
		spare_wakers = waker;
		spare_count++;
		waker = NULL;
	}
	lock_drop(&sleepers_lock);
	if (waker) {
		ownfd_close(&waker->fd);
		pool_free(&waker_pool, waker);
	}
}

static struct waker *take_waker(void)
{
	struct waker *waker;

	lock_take(&sleepers_lock);
	waker = spare_wakers;
	if (waker) {
		spare_wakers = waker->next;
		spare_count--;
	}
	lock_drop(&sleepers_lock);
	if (waker || ownfd_is_short())
		return waker;
	waker = pool_alloc(&waker_pool);
	if (!waker ||
	    !ownfd_open(&waker->fd, sys_call(SYS_eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK)))
		return waker;
	pool_free(&waker_pool, waker);
	return NULL;
}

void sleeper_prepare(struct sleeper *sleeper)
{
	atomic_store(&sleeper->state, AWAKE);
}

static bool fall_asleep(struct sleeper *sleeper, int state)
{
	int awake = AWAKE;

	return atomic_compare_exchange_strong(&sleeper->state, &awake, state);
}

/* A system call that is a cancellation point, as libc makes one. */
static int call_cancellably(long number, const void *a, long b, long c, const void *d, long e,
			    long f)
{
	int type, result;

	/* NOLINTNEXTLINE(cert-pos47-c,concurrency-thread-canceltype-asynchronous) */
	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &type);
	result = (int)sys_call(number, a, b, c, d, e, f);
	pthread_setcanceltype(type, NULL);
	return result;
}

static int sleep_on_futex(struct sleeper *sleeper, uint64_t deadline)
{
	const struct timespec time = clock_to_timespec(min_u64(deadline, INT32_MAX * SECOND));
	int result;

	if (!fall_asleep(sleeper, ASLEEP_ON_FUTEX))
		return 0;
	result = call_cancellably(SYS_futex, &sleeper->state, FUTEX_WAIT_BITSET_PRIVATE,
				  ASLEEP_ON_FUTEX, &time, 0, FUTEX_BITSET_MATCH_ANY);
	return result == -EINTR ? result : 0;
}

static int poll_until(struct sleeper *sleeper, struct pollfd *fds, size_t count, uint64_t deadline,
		      const sigset_t *mask)
{
	const uint64_t now = deadline == FOREVER ? 0 : clock_now();
	struct timespec timeout = clock_to_timespec(deadline > now ? deadline - now : 0);
	int ready;

	if (!sys_may_call(SYS_ppoll))
		return count ? -EPERM : 0;
	if (unlikely(sleeper->faked) && deadline != sleeper->scaled_deadline)
		return call_cancellably(SYS_ppoll, fds, (long)count, (long)&timeout, mask,
					SYS_SIGSET_SIZE, 0);
	/* libfaketime scales ppoll's timeout only from a second on. */
	if (unlikely(sleeper->faked) && !mask && !timeout.tv_sec && !load_relaxed(&seccomp_copies))
		ready = REAL(poll)(
			fds, count,
			(int)(((uint64_t)timeout.tv_nsec + MILLISECOND - 1) / MILLISECOND));
	else
		ready = REAL(ppoll)(fds, count, deadline == FOREVER ? NULL : &timeout, mask);
	sleeper->expired = sleeper->faked && !ready;
	return ready < 0 ? -errno : ready;
}

static int sleep_in_poll(struct sleeper *sleeper, struct pollfd *fds, size_t count,
			 uint64_t deadline, const sigset_t *mask)
{
	struct pollfd *waker = &fds[count], *reactor = &fds[count + 1];
	uint64_t wakes;
	bool sleeps;
	int ready;

	if (!sleeper->waker)
		sleeper->waker = take_waker();
	*waker = (struct pollfd){ .fd = sleeper->waker ? ownfd_number(&sleeper->waker->fd) : -1,
				  .events = POLLIN };
	if (waker->fd < 0)
		deadline = min_u64(deadline, clock_now() + BLIND_SLEEP);
	sleeper->poll_steps++;
	sleeps = fall_asleep(sleeper, ASLEEP_IN_POLL);
	ready = sleeps ? poll_until(sleeper, fds, count + SLEEP_EXTRA_FDS, deadline, mask) : 0;
	sleeper->poll_steps++;
	if (!sleeps)
		return 0;
	/* Awake again, so that the reactor's handlers do not spend a system call on waking us. */
	atomic_store(&sleeper->state, WOKEN);
	if (ready < 0 && ready != -EINTR) {
		/* More entries than RLIMIT_NOFILE allows, or a filter forbids the call. */
		ready = poll_until(sleeper, NULL, 0, min_u64(deadline, clock_now() + BLIND_SLEEP),
				   mask);
		reactor->revents = POLLIN;
		return ready ? ready : 1;
	}
	if (waker->revents & POLLIN && sleeper->waker)
		sys_call(SYS_read, ownfd_number(&sleeper->waker->fd), &wakes, sizeof(wakes));
	return ready < 0 ? ready : ready > (waker->revents != 0) + (reactor->revents != 0);
}

int sleeper_sleep(struct sleeper *sleeper, struct pollfd *fds, size_t count, uint64_t deadline,
		  const sigset_t *mask)
{
	const int saved_errno = errno;
	const bool leads = leader == sleeper;
	const int reactor_fd = reactor_sleep_begin();
	struct pollfd own_fds[SLEEP_EXTRA_FDS];
	struct pollfd *all = count ? fds : own_fds;
	int result;

	/* A faked clock scales only the program's own timeout. */
	if (leads && !reactor_set_alarm() && !sleeper->faked)
		deadline = min_u64(deadline, timers_next());
	sleeper->in_reactor = true;
	all[count + 1] = (struct pollfd){ .fd = leads ? reactor_fd : -1, .events = POLLIN };
	if (reactor_fd < 0 || process_is_sandboxed)
		deadline = min_u64(deadline, clock_now() + BLIND_SLEEP);
	if (leads || count || mask || process_is_sandboxed || sleeper->scaled_deadline)
		result = sleep_in_poll(sleeper, all, count, deadline, mask);
	else
		result = sleep_on_futex(sleeper, deadline);
	leave_reactor(sleeper);
	if (all[count + 1].revents)
		reactor_poll();
	if (leads && timers_next() != FOREVER)
		timers_run(clock_now());
	errno = saved_errno;
	return result;
}

void sleepers_tend_timers(void)
{
	if (likely(timers_next() == FOREVER) || control_is_alive(clock_coarse()))
		return;
	timers_run(clock_coarse());
	if (!leader || reactor_set_alarm())
		return;
	lock_take(&sleepers_lock);
	if (leader)
		sleeper_wake(leader);
	lock_drop(&sleepers_lock);
}

void sleepers_close_spares(void)
{
	lock_take(&sleepers_lock);
	for (struct waker *waker; (waker = spare_wakers); spare_count--) {
		spare_wakers = waker->next;
		ownfd_close(&waker->fd);
		pool_free(&waker_pool, waker);
	}
	lock_drop(&sleepers_lock);
}

void sleepers_wake_all(void)
{
	const uint64_t deadline = clock_now() + LONGEST_WAKING;

	lock_take(&sleepers_lock);
	list_for_each(node, &sleepers)
		sleeper_wake(container_of(node, struct sleeper, node));
	list_for_each(node, &sleepers) {
		const struct sleeper *sleeper = container_of(node, struct sleeper, node);
		const uint32_t steps = sleeper->poll_steps;

		/* One that has gone back to sleep has the new numbers. */
		while (steps % 2 && sleeper->poll_steps == steps && sleeper->state == WOKEN &&
		       clock_now() < deadline)
			sys_sleep(20 * MICROSECOND);
	}
	lock_drop(&sleepers_lock);
}

static void reset_in_child(void)
{
	lock_reset(&sleepers_lock);
	list_init(&sleepers);
	leader = NULL;
	spare_wakers = NULL;
	spare_count = 0;
}
AT_FORK(reset_in_child);
