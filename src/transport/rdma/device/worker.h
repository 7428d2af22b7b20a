/*
 * The one thread that RDMA needs: it loads the libraries, handles connection events, makes and
 * destroys queues, and keeps deadlines while the application is away. It runs while somebody holds
 * it and a little longer. It has every signal blocked, and a fork waits until it is between jobs.
 */
#pragma once

#include "base/list.h"
#include "stats/reason.h"

struct job {
	struct list node;
	uint64_t due;
	void (*run)(struct job *job);
};

/* Starts the thread if need be. Returns REASON_NONE, or why it cannot run. */
enum reason worker_hold(void);
void worker_release(void);

/* Has the job run once, at `due` (0: now) or at the earlier time that it already waits for. */
void worker_post(struct job *job, uint64_t due);

/* Ends the thread, and refuses holds until the matching worker_resume(). */
void worker_suspend(void);
void worker_resume(void);
/* Whether a fork is keeping the thread from its jobs. */
bool worker_awaits_fork(void);

/* The rest are for the thread itself. */

/* Whether a hold would now keep a process from ending, or from changing its credentials. */
bool worker_must_end(void);
void worker_cancel(struct job *job);
/* Posts the job whenever the descriptor gets new input. The job must read all of it. */
int worker_watch(int fd, struct job *job);
void worker_unwatch(int fd, struct job *job);
/* Called last, to give back whatever the thread has opened. It must end every hold. */
void worker_on_exit(void (*cleanup)(void));
/* Bracket a call that may wait, and holds nothing that a forked child would miss. */
void worker_allow_fork(void);
void worker_forbid_fork(void);
