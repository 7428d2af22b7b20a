#include "reactor/timer.h"

#include "base/at_fork.h"
#include "base/lock.h"

/* So that the call which runs them is not held up for long. */
#define TIMERS_PER_RUN 4

static struct lock lock;
static struct list timers = LIST_INIT(timers);
static _Atomic uint64_t next_due = FOREVER;

static struct timer *first_timer(void)
{
	return container_of(timers.next, struct timer, node);
}

static void note_next(void)
{
	store_relaxed(&next_due, list_is_empty(&timers) ? FOREVER : first_timer()->due);
}

static void dequeue(struct timer *timer)
{
	list_remove(&timer->node);
	store_relaxed(&timer->due, 0);
	note_next();
}

void timer_start(struct timer *timer, void (*expire)(struct timer *timer))
{
	if (load_relaxed(&timer->due))
		return;
	lock_take(&lock);
	if (!list_is_linked(&timer->node)) {
		timer->expire = expire;
		store_relaxed(&timer->due, clock_coarse() + TIMER_PERIOD);
		list_append(&timers, &timer->node);
		note_next();
	}
	lock_drop(&lock);
}

void timer_stop(struct timer *timer)
{
	if (!load_relaxed(&timer->due))
		return;
	lock_take(&lock);
	dequeue(timer);
	lock_drop(&lock);
}

uint64_t timers_next(void)
{
	return load_relaxed(&next_due);
}

void timers_run(uint64_t now)
{
	for (int count = 0; count < TIMERS_PER_RUN && now >= timers_next(); count++) {
		void (*expire)(struct timer *) = NULL;
		struct timer *timer;

		lock_take(&lock);
		timer = first_timer();
		if (now >= timers_next()) {
			expire = timer->expire;
			dequeue(timer);
		}
		lock_drop(&lock);
		if (expire)
			expire(timer);
	}
}

/* Their owners clear the timers themselves. */
static void reset_in_child(void)
{
	lock_reset(&lock);
	list_init(&timers);
	next_due = FOREVER;
}
AT_FORK(reset_in_child);
