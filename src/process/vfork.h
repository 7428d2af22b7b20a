/*
 * A vfork child runs in its parent's memory, with descriptors of its own. The table is no guide to
 * those and must stay as the parent needs it, so the child asks the kernel what each one is. A
 * socket that it uses is handed off to it, as to another program.
 */
#pragma once

#include "base/compiler.h"

struct file;

/* From a call of vfork until this thread next finds that it is the parent. */
extern THREAD_LOCAL bool vfork_is_suspected;

/* Before vfork, or a clone with CLONE_VM and CLONE_VFORK. */
void vfork_prepare(void);
/* After it, in the parent. */
void vfork_finish(void);
bool vfork_confirm(void);

/* Unlike process_is_vfork_child(), it seldom makes a system call, and misses an unseen vfork. */
static inline bool vfork_is_child(void)
{
	return unlikely(vfork_is_suspected) && vfork_confirm();
}

/* The child has put a copy of something on that number. */
void vfork_note_copy(int fd, int copy);

/* These are for a thread that is inside. They see the table as a vfork child does, or as it is. */
int vfork_table_end(bool in_child);
/* Needs files_lock, and takes no reference. */
struct file *vfork_file_at(bool in_child, int fd);
