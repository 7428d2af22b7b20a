#include "wait/wait.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>

#include "base/clock.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "base/thread.h"
#include "config/config.h"
#include "reactor/reactor.h"
#include "stats/stats.h"
#include "wait/crowding.h"
#include "wait/yield.h"

/*
 * A thread that spins has nothing better to do, so it looks at the kernel sooner than a busy one.
 */
#define SPIN_KERNEL_INTERVAL (8 * MICROSECOND)
/* All that the kernel can tell a transfer on an open ring is that the peer is dead. */
#define TRANSFER_KERNEL_INTERVAL (5 * MILLISECOND)
#define TURNS_PER_CLOCK_READ 16
/* In so long a thread may have learnt of a peer's death in another way, as by waitpid. */
#define PAUSE (20 * MICROSECOND)
/* Interrupts and preemption make pauses too: seldom, but under a hypervisor by the dozen. */
#define PAUSE_COST 16
#define MAX_CREDIT (256 * PAUSE_COST)

THREAD_LOCAL uint64_t last_refresh;

/* How steadily this thread has been looking and finding nothing. */
static THREAD_LOCAL struct {
	uint64_t last_look;
	unsigned int credit;
} polling;

static void refresh(uint64_t now, bool may_rely_on_control)
{
	const bool relies =
		may_rely_on_control && control_watches(now) && !this_thread.touched_kernel;

	last_refresh = now;
	/* Readers have yet to hear of it. */
	thread_kernel_epoch();
	this_thread.touched_kernel = false;
	if (unlikely(relies))
		return;
	reactor_poll();
	/* Or a slow call, as under a tracer, would count as a pause and cause the next. */
	if (control_watches(now))
		polling.last_look = clock_now();
}

static void yield_if_lock_is_wanted(void)
{
	if (unlikely(load_relaxed(&lock_is_wanted)))
		sys_call(SYS_sched_yield);
}

bool wait_will_come_back(uint64_t now)
{
	if (likely(!control_watches(now)))
		return false;
	yield_if_lock_is_wanted();
	if (now - polling.last_look < PAUSE)
		polling.credit += polling.credit < MAX_CREDIT;
	else
		polling.credit -= (unsigned int)min_u64(polling.credit, PAUSE_COST);
	polling.last_look = now;
	return polling.credit;
}

bool wait_is_stale(uint64_t now)
{
	return this_thread.touched_kernel || now - last_refresh >= config.wait.kernel_interval;
}

bool wait_refresh(void)
{
	const uint64_t now = clock_now();
	const bool will_come_back = wait_will_come_back(now);

	if (now - last_refresh < config.wait.kernel_interval)
		return false;
	refresh(now, will_come_back);
	return true;
}

static void wake_waiter(struct watcher *watcher)
{
	sleeper_wake(&container_of(watcher, struct wait_watch, watcher)->waiter->sleeper);
}

void wait_watch(struct waiter *waiter, struct wait_watch *watch, struct wait_queue *waiters)
{
	if (watch->waiter)
		return;
	*watch = (struct wait_watch){ .watcher = { .notify = wake_waiter,
						   .exclusive = waiter->exclusive },
				      .waiter = waiter };
	wait_queue_add(waiters, &watch->watcher);
}

void wait_unwatch(struct wait_watch *watch, struct wait_queue *waiters)
{
	if (watch->waiter)
		wait_queue_remove(waiters, &watch->watcher);
	watch->waiter = NULL;
}

bool wait_deliver_masked(const sigset_t *mask)
{
	struct timespec zero = { 0 };

	return mask && sys_call(SYS_ppoll, NULL, 0, &zero, mask, SYS_SIGSET_SIZE) == -EINTR;
}

static bool is_interrupted(const struct waiter *waiter)
{
	uint64_t blocked = 0;

	if (likely(!thread_has_signal()))
		return false;
	if (waiter->mask)
		memcpy(&blocked, waiter->mask, sizeof(blocked));
	return load_relaxed(&this_thread.deferred) & ~blocked;
}

static int look(struct waiter *waiter, enum look kind)
{
	waiter->query.arm = kind == LOOK_ARM;
	waiter->query.polls = 0;
	waiter->query.spin = 0;
	waiter->query.deadline = FOREVER;
	if (kind == LOOK_MEMORY && !waiter->is_transfer && !waiter->is_plain)
		reactor_collect();
	return waiter->look(waiter, kind);
}

static int look_at_kernel(struct waiter *waiter, uint64_t now)
{
	refresh(now, now < waiter->deadline || wait_will_come_back(now));
	return look(waiter, LOOK_KERNEL);
}

static NOINLINE int look_by_polling(struct waiter *waiter)
{
	if (waiter->query.polls & POLLS_REACTOR) {
		reactor_note_use(REACTOR_IS_POLLED);
		reactor_try_poll();
	}
	return look(waiter, waiter->query.polls & POLLS_KERNEL ? LOOK_KERNEL : LOOK_MEMORY);
}

/* A pending signal that the wait's mask lets through only arrives inside such a call. */
static int admit_signals(const struct waiter *waiter)
{
	wait_deliver_masked(waiter->mask);
	return is_interrupted(waiter) ? -EINTR : 0;
}

static bool clock_may_scale(const struct waiter *waiter)
{
	return waiter->deadline != FOREVER && !waiter->is_transfer && clock_faked();
}

static uint64_t sleep_end(const struct waiter *waiter)
{
	return waiter->spin.resume ? waiter->spin.resume : waiter->deadline;
}

static int sleep_once(struct waiter *waiter)
{
	int result;

	sleeper_prepare(&waiter->sleeper);
	result = look(waiter, LOOK_ARM);
	if (result)
		return result;
	if (is_interrupted(waiter))
		return -EINTR;
	result = sleeper_sleep(&waiter->sleeper, waiter->fds, waiter->fd_count,
			       min_u64(sleep_end(waiter), waiter->query.deadline), waiter->mask);
	if (result != -EINTR)
		return look(waiter, result ? LOOK_KERNEL : LOOK_MEMORY);
	/* Otherwise it was one of libc's own signals, all of which restart a transfer. */
	return is_interrupted(waiter) || !waiter->is_transfer ? -EINTR : 0;
}

static void stop_sleeping(struct waiter *waiter)
{
	if (!waiter->sleeper.joined)
		return;
	waiter->unwatch(waiter);
	sleeper_leave(&waiter->sleeper);
}

/* Its descriptor can close only while nobody could be writing to it. */
static void give_up_waker_if_short(struct waiter *waiter)
{
	const bool faked = waiter->sleeper.faked;

	if (likely(!waiter->sleeper.waker) || !ownfd_is_short())
		return;
	stop_sleeping(waiter);
	sleeper_join(&waiter->sleeper);
	waiter->sleeper.faked = faked;
}

/* A faked clock that runs at another rate does so for the timeouts of poll and its kin too. */
static NOINLINE int sleep_by_faked_clock(struct waiter *waiter, uint64_t start, uint64_t shown)
{
	uint64_t now = clock_now();
	int result;

	/* By a slow clock the spin took less than it seemed to, and no timeout may end early. */
	waiter->deadline = clock_add(waiter->deadline, now - start);
	do {
		const uint64_t before = now, shown_before = shown;
		uint64_t left = waiter->deadline - min_u64(waiter->deadline, now);

		waiter->sleeper.scaled_deadline = waiter->deadline;
		result = sleep_once(waiter);
		now = clock_now();
		shown = clock_faked();
		/* A sleep that was scaled down may also have been rounded down. */
		if (waiter->sleeper.expired && now - before >= left)
			left = 0;
		left -= min_u64(left, shown > shown_before ? shown - shown_before : now - before);
		waiter->deadline = now + left;
	} while (!result && now < waiter->deadline);
	return result;
}

static int sleep_until_done(struct waiter *waiter, uint64_t start)
{
	const uint64_t shown = waiter->deadline == FOREVER ? 0 : clock_faked();
	int result;

	waiter->slept = true;
	sleeper_join(&waiter->sleeper);
	waiter->sleeper.faked = shown;
	if (unlikely(shown) && !waiter->is_transfer)
		result = sleep_by_faked_clock(waiter, start, shown);
	else
		do {
			give_up_waker_if_short(waiter);
			result = sleep_once(waiter);
		} while (!result &&
			 (sleep_end(waiter) == FOREVER || clock_now() < sleep_end(waiter)));
	stop_sleeping(waiter);
	return result;
}

static int yield(struct waiter *waiter, uint64_t start)
{
	uint64_t now = start;
	int result = 0;

	for (int turn = 0; !result && turn < YIELDS_PER_WAIT && now < waiter->deadline &&
			   now - start < LONGEST_TURN;
	     turn++) {
		sys_call(SYS_sched_yield);
		now = clock_now();
		result = look(waiter, LOOK_MEMORY);
	}
	yield_note(now, now - start, result != 0);
	return result;
}

/* The spin was in vain, or would have been. */
static int yield_then_sleep(struct waiter *waiter)
{
	const uint64_t start = waiter->spin.start, limit = waiter->spin.limit;
	const uint64_t now = limit ? clock_now() : start;
	const bool spun = limit > SPIN_BY_YIELDING && !yield_is_paying();
	int result = limit && yield_is_worth_trying(now) ? yield(waiter, now) : 0;

	if (result)
		return result;
	result = sleep_until_done(waiter, start);
	if (spun)
		spin_missed(limit, start, result > 0);
	if (limit)
		yield_note_sleep(result > 0 ? clock_now() - now : FOREVER);
	return result;
}

static void cancelled(void *argument)
{
	struct waiter *waiter = argument;

	stop_sleeping(waiter);
	waiter->abandon(waiter);
	thread_leave();
}

static NOINLINE int run_cancellably(struct waiter *waiter, int (*step)(struct waiter *))
{
	int result;

	pthread_cleanup_push(cancelled, waiter);
	result = step(waiter);
	pthread_cleanup_pop(false);
	return result;
}

static uint64_t kernel_interval(const struct waiter *waiter)
{
	return (waiter->is_transfer && !waiter->expects_kernel) ||
			       (waiter->is_plain && !waiter->mask)
		       ? TRANSFER_KERNEL_INTERVAL
		       : min_u64(SPIN_KERNEL_INTERVAL, config.wait.kernel_interval);
}

static int look_up_from_spin(struct waiter *waiter)
{
	int result;

	waiter->spin.next_kernel_look = waiter->spin.now + kernel_interval(waiter);
	pthread_testcancel();
	last_refresh = waiter->spin.now;
	if (!control_watches(waiter->spin.now))
		reactor_try_poll();
	result = look(waiter, LOOK_KERNEL);
	return result ? result : admit_signals(waiter);
}

static void start_spin(struct waiter *waiter, uint64_t now)
{
	uint64_t limit = waiter->query.spin, budget, resume = 0;

	if (unlikely(limit > CROWDED_SPIN) && crowding_holds(now, &resume))
		limit = waiter->is_plain || waiter->query.polls ? 0 : CROWDED_SPIN;
	budget = limit == FOREVER || (limit > SPIN_BY_YIELDING && likely(!yield_is_paying()))
			 ? spin_budget(limit)
			 : 0;
	waiter->spin = (struct spin){
		.is_on = budget != 0,
		/* Many rings make each look slow, and a run of looks would overrun a short spin. */
		.clock_mask = budget > SHORTEST_SPIN ? TURNS_PER_CLOCK_READ - 1 : 0,
		.limit = limit,
		.start = now,
		.now = now,
		.end = min_u64(waiter->deadline, clock_add(now, budget)),
		.next_kernel_look = now + kernel_interval(waiter),
		.resume = resume && resume < waiter->deadline && !clock_may_scale(waiter) &&
					  resume - now < waiter->query.spin
				  ? resume
				  : 0,
	};
}

/* A result of 0 may leave the spin on again. */
static NOINLINE int stop_spinning(struct waiter *waiter)
{
	for (;;) {
		const int result = run_cancellably(waiter, yield_then_sleep);

		if (result || !waiter->spin.resume)
			return result;
		start_spin(waiter, clock_now());
		if (waiter->spin.is_on)
			return 0;
	}
}

static ALWAYS_INLINE int end_spin(struct waiter *waiter, int result)
{
	waiter->spin.is_on = false;
	spin_hit(result > 0);
	spin_history.is_watched = false;
	if (!result)
		result = stop_spinning(waiter);
	if (!waiter->is_transfer && !waiter->spin.is_on)
		stats_count_wait(waiter->slept);
	return result;
}

/* For a spin that is meant for a core of its own, and may find that it has none. */
static void mind_other_threads(struct waiter *waiter, uint64_t before)
{
	struct spin *spin = &waiter->spin;

	yield_if_lock_is_wanted();
	if (crowding_note(before, spin->now)) {
		start_spin(waiter, spin->now);
		return;
	}
	if (spin->now - spin->start < CROWDED_SPIN)
		return;
	spin_watch_for_gap(spin->now);
	/* A plain peer does not say when it needs this CPU, and the scheduler may let it wait. */
	if ((waiter->is_plain || waiter->query.polls) &&
	    before / CROWDED_SPIN != spin->now / CROWDED_SPIN)
		sys_call(SYS_sched_yield);
}

/* Ends the spin if its time is up. */
static NOINLINE int mind_the_clock(struct waiter *waiter)
{
	struct spin *spin = &waiter->spin;
	const uint64_t before = spin->now;

	if (is_interrupted(waiter))
		return -EINTR;
	spin->now = clock_now();
	if (spin->limit > CROWDED_SPIN)
		mind_other_threads(waiter, before);
	spin->is_on = spin->now < spin->end;
	if (!spin->is_on || spin->now < spin->next_kernel_look)
		return 0;
	/* Only a sleep can follow a faked clock's rate. */
	spin->is_on = spin->next_kernel_look != spin->start + kernel_interval(waiter) ||
		      !clock_may_scale(waiter);
	return spin->is_on ? run_cancellably(waiter, look_up_from_spin) : 0;
}

static ALWAYS_INLINE int take_turn(struct waiter *waiter, bool looks)
{
	struct spin *spin = &waiter->spin;
	int result = 0;

	if (looks)
		result = unlikely(waiter->query.polls) ? look_by_polling(waiter)
						       : look(waiter, LOOK_MEMORY);
	if (!result && !(++spin->turn & spin->clock_mask))
		result = mind_the_clock(waiter);
	return result || !spin->is_on || waiter->query.spin <= SPIN_BY_YIELDING
		       ? end_spin(waiter, result)
		       : 0;
}

static int take_first_turn(struct waiter *waiter, bool looks)
{
	const uint64_t now = waiter->spin.now;
	const bool stale = !waiter->is_transfer && !waiter->is_plain && wait_is_stale(now);
	int result = 0;

	if (!waiter->deadline)
		waiter->deadline = clock_add(now, waiter->timeout);
	if (looks)
		result = stale ? look_at_kernel(waiter, now) : look(waiter, LOOK_MEMORY);
	if (result)
		return result;
	/* "Nothing is ready" is never said from old news. */
	if (now >= waiter->deadline)
		return stale || waiter->is_plain ? 0 : look_at_kernel(waiter, now);
	start_spin(waiter, now);
	return waiter->spin.is_on ? 0 : end_spin(waiter, 0);
}

int wait_take_turn(struct waiter *waiter, bool looks)
{
	return waiter->spin.is_on ? take_turn(waiter, looks) : take_first_turn(waiter, looks);
}

int wait_run(struct waiter *waiter)
{
	int result;

	waiter->spin.is_on = false;
	waiter->spin.now = clock_now();
	result = take_first_turn(waiter, true);
	while (waiter->spin.is_on) {
		cpu_relax();
		result = take_turn(waiter, true);
	}
	return result;
}
