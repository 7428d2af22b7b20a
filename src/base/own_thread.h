/* The threads that Shunt starts for itself. They have every signal blocked. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

/* Returns 0 or a negative errno. */
int own_thread_start(pthread_t *thread, void *(*function)(void *));

/* No cancellation point. */
void own_thread_join(pthread_t thread);

/* A joined thread still counts for a moment, and unshare and setns refuse a threaded process. */
void own_thread_await_gone(int task);
/*
 * For such a thread that is the process's last. The program's exit handlers then run on one with
 * the usual stack and no signal blocked, which joins it. False if there is none.
 */
bool own_thread_leave_heir(void);
