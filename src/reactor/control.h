/*
 * What the program's threads know of the control thread (process/control_thread.c). It only spares
 * them work. They rely on it while it keeps showing that it runs, and otherwise do that themselves.
 */
#pragma once

#include "base/clock.h"
#include "base/list.h"
#include "base/lock.h"
#include "base/thread.h"

/* A socket's claim on the thread. Its memory must keep its type for good. */
struct control_job {
	struct list node;
	uint64_t due, pause;
	/* Returns whether to run again after a pause, or at the reactor's next event. */
	bool (*run)(struct control_job *job);
};

struct control_state {
	/* On the monotonic clock: until when it takes jobs, and runs the reactor too. */
	alignas(CACHE_LINE) _Atomic uint64_t alive_until;
	_Atomic uint64_t watches_until;
	_Atomic bool exists;
	int eventfd;
};

extern struct control_state control_state;
extern struct lock control_jobs_lock;

static inline bool control_is_alive(uint64_t now)
{
	return unlikely(now < load_relaxed(&control_state.alive_until));
}

static inline bool control_watches(uint64_t now)
{
	return unlikely(now < load_relaxed(&control_state.watches_until)) &&
	       !this_thread.is_control;
}

static inline bool control_takes_over(void)
{
	return unlikely(load_relaxed(&control_state.exists)) && !this_thread.is_control &&
	       !this_thread.does_control && control_is_alive(clock_coarse());
}

/* With any lock held. Unless it `is_urgent` it waits for the thread's next beat, at no system call.
 */
void control_post(struct control_job *job, bool is_urgent);
void control_wake(void);

/* Before work that only makes a socket faster. If true, the socket's job will do it instead. */
static inline bool control_defers(struct control_job *job, bool is_urgent)
{
	if (likely(!control_takes_over()))
		return false;
	control_post(job, is_urgent);
	return true;
}

/*
 * Bracket a call that closes or replaces a descriptor, forks or starts a program, with no lock
 * held. While the thread works it has references to sockets, descriptors on numbers that the
 * program knows to be free, and at moments a lifted RLIMIT_NOFILE.
 */
void control_exclude(void);
void control_admit(void);
/* Before a call that gives out the lowest free number. */
void control_await_rest(void);

static inline void control_settle(void)
{
	if (unlikely(load_relaxed(&control_state.exists)) && !thread_is_inside())
		control_await_rest();
}

/* The rest are for the thread itself. */

/* Bracket its work. The first is false while it is excluded. */
bool control_begin_work(void);
void control_end_work(void);
/* Runs the jobs that are due, and `after_event` the latest too. Returns when the next is due. */
uint64_t control_run_jobs(bool after_event);
