#include "reactor/control.h"

#include <limits.h>
#include <linux/futex.h>

#include "base/at_fork.h"
#include "base/lock.h"
#include "base/ownfd.h"
#include "base/sys.h"

#define FIRST_PAUSE (50 * MICROSECOND)
/* By then an offer has expired. Further traffic brings the job back. */
#define LAST_PAUSE SECOND
/* So that a burst of connections does not cost the square of their number. */
#define JOBS_PER_EVENT 64
/* So that the thread lets closes in between. */
#define WORK_SLICE MILLISECOND
/* The thread may need a lock of libc's that the waiting one holds, as in a signal handler. */
#define MAX_NAPS 1000

struct control_state control_state = { .eventfd = -1 };

struct lock control_jobs_lock;
static struct list jobs = LIST_INIT(jobs);

static _Atomic uint32_t is_working, excluders;

void control_wake(void)
{
	const uint64_t one = 1;

	lock_take(&ownfd_lock);
	if (control_state.eventfd >= 0)
		sys_call(SYS_write, control_state.eventfd, &one, sizeof(one));
	lock_drop(&ownfd_lock);
}

void control_post(struct control_job *job, bool is_urgent)
{
	bool wakes;

	lock_take(&control_jobs_lock);
	wakes = is_urgent && (!list_is_linked(&job->node) || job->pause == LAST_PAUSE);
	if (wakes || !list_is_linked(&job->node)) {
		job->due = 0;
		job->pause = is_urgent ? FIRST_PAUSE : LAST_PAUSE;
		list_remove(&job->node);
		list_append(&jobs, &job->node);
	}
	lock_drop(&control_jobs_lock);
	if (wakes && !this_thread.is_control)
		control_wake();
}

static void take_due(struct list *due, bool after_event, uint64_t now)
{
	int left = after_event ? JOBS_PER_EVENT : 0;

	for (struct list *node = jobs.previous, *before; node != &jobs; node = before) {
		before = node->previous;
		if (left-- > 0 || container_of(node, struct control_job, node)->due <= now)
			list_move_to(due->next, node);
	}
}

/* Needs the lock, and lets go of it meanwhile. */
static void run(struct control_job *job, uint64_t now)
{
	const uint64_t pause = job->due <= now ? job->pause + job->pause / 2 : job->pause;
	bool again;

	list_remove(&job->node);
	lock_drop(&control_jobs_lock);
	again = job->run(job);
	lock_take(&control_jobs_lock);
	if (!again || pause >= LAST_PAUSE || list_is_linked(&job->node))
		return;
	job->pause = pause;
	job->due = now + pause;
	list_append(&jobs, &job->node);
}

uint64_t control_run_jobs(bool after_event)
{
	const uint64_t now = clock_now();
	struct list due = LIST_INIT(due);
	uint64_t next = FOREVER;

	lock_take(&control_jobs_lock);
	take_due(&due, after_event, now);
	while (!list_is_empty(&due) && clock_now() - now < WORK_SLICE)
		run(container_of(due.next, struct control_job, node), now);
	while (!list_is_empty(&due)) {
		container_of(due.previous, struct control_job, node)->due = 0;
		list_move_to(jobs.next, due.previous);
	}
	list_for_each(node, &jobs)
		next = min_u64(next, container_of(node, struct control_job, node)->due);
	lock_drop(&control_jobs_lock);
	return next;
}

bool control_begin_work(void)
{
	/* Sequentially consistent, like control_exclude(): one of the two sees the other. */
	is_working = true;
	if (!excluders)
		return true;
	control_end_work();
	return false;
}

void control_end_work(void)
{
	is_working = false;
	sys_call(SYS_futex, &is_working, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void control_await_rest(void)
{
	const struct timespec nap = clock_to_timespec(MILLISECOND);

	for (int naps = 0; naps < MAX_NAPS && is_working; naps++)
		sys_call(SYS_futex, &is_working, FUTEX_WAIT_PRIVATE, true, &nap);
}

void control_exclude(void)
{
	excluders++;
	if (is_working && !this_thread.is_control)
		control_await_rest();
}

void control_admit(void)
{
	excluders--;
}

static void reset_in_child(void)
{
	control_state = (struct control_state){ .eventfd = -1 };
	lock_reset(&control_jobs_lock);
	while (!list_is_empty(&jobs))
		list_remove(jobs.next);
	is_working = excluders = 0;
	lock_is_wanted = false;
}
AT_FORK(reset_in_child);
