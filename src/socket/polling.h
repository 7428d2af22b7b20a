/* Whether a wait for a socket on the kernel polls it, in place of sleeping. */
#pragma once

#include "base/clock.h"
#include "reactor/pollable.h"
#include "stats/stats.h"

/* A managed socket's kernel input is asked for at every turn, until it has paused for so long. */
#define POLLING_MEMORY SECOND

/* Puts the policy's kernel_spin in force, unless `barred` rules it out. True if that is news. */
bool polling_set(struct pollable *socket, struct socket_stats *stats, uint64_t spin,
		 uint32_t barred);
