/*
 * The libraries open and close their descriptors in the descriptor thread's table. A lasting one is
 * copied: it gets a copy in the program's table, as one of Shunt's own, and the same number in
 * both.
 *
 * The copy arrives at the lowest free number, so a thread of the program takes it in, at a moment
 * when it is inside Shunt. Only if none comes does the worker do it.
 */
#pragma once

#include "base/compiler.h"

/* Starts the descriptor thread. For a thread of the program, since it opens descriptors. It may
 * fail. */
void fd_copies_start(void);

/* Threads of the program that are waiting for the worker, which then does not wait for them. */
extern _Atomic unsigned int fd_copy_hurriers;
extern _Atomic uint32_t fd_copy_is_waiting;

void fd_copy_take_in(void);

/* For a wrapper that is about to make, replace or close a descriptor. */
static inline void fd_copy_settle(void)
{
	if (unlikely(load_relaxed(&fd_copy_is_waiting)))
		fd_copy_take_in();
}

/* The rest are for the worker. Without a descriptor thread they act as their namesakes in
 * base/ownfd.h. */

/*
 * Copies the descriptor in *slot, unless that is done. Until it succeeds, the number means nothing
 * outside the descriptor thread.
 */
int fd_copy_adopt(int *slot);
/* Closes the copy, before a library closes the original. Harmless if there is none. */
void fd_copy_release(int *slot);
/* Closes both, and sets *slot to -1. */
void fd_copy_close(int *slot);

/* On the descriptor thread, before a library's call: takes up the numbers that dup2 has made Shunt
 * move to. */
void fd_copies_follow(void);

/* Ends the descriptor thread. */
void fd_copies_stop(void);
