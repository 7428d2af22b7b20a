/* Reads and extends posix_spawn's file actions, for which libc has no calls. */
#pragma once

#include <spawn.h>

#include "base/scratch.h"

/* In the child, `fd` is to be a copy of `by` from the start. */
struct spawn_swap {
	int fd, by;
};

/* Whether an action makes a copy of the descriptor. Both take NULL for no actions. */
bool spawn_actions_copy(const posix_spawn_file_actions_t *actions, int fd);
/* The result lives in `memory`, and must not be destroyed. Returns 0 or -ENOMEM. */
int spawn_actions_extend(posix_spawn_file_actions_t *result, struct scratch *memory,
			 const posix_spawn_file_actions_t *actions, const struct spawn_swap *swaps,
			 size_t count);
