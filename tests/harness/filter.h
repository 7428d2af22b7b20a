/* seccomp filters, to build sandboxes and to count or fail system calls. */
#pragma once

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdint.h>

#define FILTER_MOST_CALLS 64

struct call_filter {
	struct sock_fprog program;
	struct sock_filter code[2 * FILTER_MOST_CALLS + 2];
};

/* The listed system calls get one SECCOMP_RET_* action, and all the others get another. */
void call_filter_init(struct call_filter *filter, const long *calls, size_t count, uint32_t listed,
		      uint32_t others);

/*
 * Installs the filter unseen by Shunt. Each call that it gives SECCOMP_RET_USER_NOTIF then fails
 * with the errno that verdict() returns, or goes ahead for 0. That runs on another thread, and must
 * use no library.
 */
void call_supervise(const struct call_filter *filter, int (*verdict)(const struct seccomp_data *));

/*
 * This thread's calls of that number stop as they enter the kernel, before it has looked their
 * descriptor up, as if the thread had lost its CPU there. They go on after call_resume().
 */
void call_stop_at(long number);
void call_await_stopped(void);
void call_resume(void);

/*
 * Counts this thread's system calls from now on, unseen by Shunt. Reading the clock or the CPU
 * number does not count, since that needs no system call on most machines.
 */
void call_count_start(void);
uint64_t call_count(void);
/* Leaves out the threads that it has started, such as the control thread. */
uint64_t call_count_own(void);
