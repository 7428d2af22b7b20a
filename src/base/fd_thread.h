/*
 * A thread with a descriptor table of its own. A new descriptor always takes the lowest free
 * number, which a program may count on, replace or close at any time. So a thread that runs beside
 * the program has the descriptor thread make those calls for it.
 */
#pragma once

#include "base/compiler.h"

/* The descriptor thread's number for the one descriptor that it starts with. Those below are
 * /dev/null. */
#define FD_THREAD_SOCKET 3

enum fd_thread_state {
	FD_THREAD_ABSENT,
	FD_THREAD_STARTING,
	FD_THREAD_IDLE,
	FD_THREAD_ASKED
};

extern _Atomic uint32_t fd_thread_state;
extern THREAD_LOCAL bool is_fd_thread;

/* Starts the thread with a copy of an own descriptor, and does not wait for it. It may fail. */
void fd_thread_start(const int *socket_slot);

/* Makes the caller the one thread that the descriptor thread serves, if it has started. */
void fd_thread_attach(void);
bool fd_thread_is_attached(void);

/*
 * Runs the function on the descriptor thread and waits for it, or runs it here if the caller is not
 * attached. errno carries over. The function must not log, nor use a descriptor of the program's
 * table.
 */
void fd_thread_run(void (*function)(void *), void *argument);

/* Ends the thread, which closes all that it holds. For the caller of fd_thread_attach(). */
void fd_thread_stop(void);

void fd_thread_await_table(void);

/* The new table begins as a copy, which for that moment would keep a closed file open. */
static inline void fd_thread_before_close(void)
{
	if (unlikely(load_relaxed(&fd_thread_state) == FD_THREAD_STARTING))
		fd_thread_await_table();
}
