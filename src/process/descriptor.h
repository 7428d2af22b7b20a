/* Closing and copying descriptors. Each is for a thread that is not inside Shunt. */
#pragma once

#include "base/fd_thread.h"
#include "process/file.h"
#include "reactor/fd_copy.h"

/* Before any descriptor is closed or replaced, so that the RDMA threads have no hand in it. */
static inline void descriptor_prepare_close(void)
{
	fd_thread_before_close();
	fd_copy_settle();
}

/* Before a call that gives out a number, so that Shunt's threads have let go of the lowest. */
static inline void descriptor_prepare_open(void)
{
	fd_copy_settle();
	control_settle();
}

/* After any call that gives out a number. Keeps errno. */
void descriptor_mind_limit(int fd);
/* A call has given out this number, or failed, for a file that is not Shunt's. Keeps errno. */
void descriptor_opened(int fd);
/* The same for a file that may be closed unseen. */
void descriptor_reused(int fd);

/* Before a descriptor closes. If this is false, that needs nothing more. */
bool descriptor_close_concerns_shunt(int fd);
/* Whether the control thread may be using a number that the program closes without having it. */
bool descriptor_may_be_borrowed(void);
/* As close(), but no cancellation point. Returns 0 or a negative errno. */
int descriptor_close(int fd);

/* As close_range(), sparing Shunt's own descriptors. Returns 0 or a negative errno. */
int descriptor_close_range(unsigned int first, unsigned int last, int flags);

typedef int (*copy_function)(int fd, int first, int second);

/* Each makes the real call, and gives its result and errno. The first is for dup and F_DUPFD. */
int descriptor_copy(copy_function real_call, int fd, int command, int lowest);
int descriptor_replace(copy_function real_call, int fd, int to, int flags);

/* Stdio is about to use the descriptor in those directions (POLLIN, POLLOUT). */
void descriptor_use_stdio(int fd, uint32_t directions);

/*
 * For a thread that is inside, with files_lock: puts the socket `by` behind every descriptor of the
 * file. The table is left as it is.
 */
void descriptor_put_behind(const struct file *file, int by, bool in_vfork_child);
