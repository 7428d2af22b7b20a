/* Shunt's life in a process: start-up, fork, exit, and changes to what the process may do. */
#pragma once

#include "base/thread.h"
#include "socket/blocker.h"

extern _Atomic bool process_is_started;

/* Runs once, from the constructor or the first socket, whichever comes first. */
void process_start(void);

/* Whether unseen descriptors may be looked at. */
static inline bool process_is_tracking(void)
{
	return load_acquire(&process_is_started) && !process_is_sandboxed;
}

/* The process is about to end. */
void process_exiting(void);

/* Moves every socket to the kernel, now and for the rest of the process's life. */
void process_bar(enum blocker blocker);
/* The same for a process that may read unseen: the kernel also gets the input that is waiting. */
void process_yield_to_kernel(enum blocker blocker);

/* Bracket a change, as of credentials, that RDMA's open handles would not survive. */
void process_suspend_devices(enum blocker blocker);
void process_resume_devices(enum blocker blocker);

/* The program was given a number near its limit: closes what Shunt can of its own. */
void process_yield_descriptors(int fd);

/* Before unshare or setns, with the CLONE_NEW* that may change. */
void process_expect_namespaces(int kinds);
/* Before a chroot, which may hide /proc, and after a change of namespace. */
void process_review_surroundings(void);
/* Bracket a call that takes something from the calling thread, which Shunt's must lose too. */
void process_suspend_control(void);
void process_resume_control(void);
