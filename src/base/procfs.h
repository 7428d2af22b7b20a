/* What /proc tells of processes, above all which of them hold a socket. */
#pragma once

#include "base/compiler.h"

enum procfs_verdict {
	PROCFS_FOUND,
	PROCFS_NONE,
	PROCFS_UNKNOWN, /* no /proc, too much to search, or a process that hides its descriptors */
	PROCFS_LATER,	/* searches are rationed: ask again */
};

struct procfs_query {
	uint64_t inode;
	/* A process that cannot be looked into may be a holder unless it started before this. */
	uint64_t since;
	/* And, with this, unless it cannot descend from the processes that had the socket then. */
	bool only_heirs;
	/* All that were given the socket started at or after this. */
	uint64_t shared_since;
	/* The earliest search that may answer, from 1 on. Set it to 0 to rule out all so far. */
	uint64_t first_search;
	/* An answer of PROCFS_UNKNOWN stands for longer each time. */
	uint64_t rest, rests_until;
};

/* Looks for a holder other than the calling process. */
enum procfs_verdict procfs_find_holder(struct procfs_query *query);
/* For the control thread, with no lock held: makes the search that its last questions put off. */
void procfs_catch_up(void);
/* No search so far may answer anything. */
void procfs_outdate(void);
bool procfs_is_outdated(void);
/* In a new process. */
void procfs_forget(void);
/* In a relay, while the process that started it is still there. */
void procfs_read_lineage(void);

/* Times are in ticks since boot, and 0 if unknown. */
#define PROCFS_TICKS_PER_SECOND 100
uint64_t procfs_now(void);
uint64_t procfs_start_time(int pid);

/* A thread's state, such as 'R' or 'S', or 0 if unknown. */
char procfs_state(int task);
