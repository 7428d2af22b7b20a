/* Another process's statistics, mapped here. That process may have written anything in them. */
#pragma once

#include "proc.h"
#include "stats/layout.h"

struct published {
	struct stats_header *header;
	const struct stats_slot *slots;
	size_t slot_count, mapped_size;
};

/* -ENODATA if the process has none, and -EPROTO if they are of another version. */
int published_open(struct published *published, int pid, const struct descriptors *descriptors,
		   bool writable);
void published_close(struct published *published);

/* Explains an error from descriptors_read() or published_open() on stderr. */
void published_explain(int pid, int error);

/* toggle.c: sets a switch in the processes that the words name, and returns the exit status. */
int toggle_processes(char **words, int count, enum stats_switch which, bool is_on);
