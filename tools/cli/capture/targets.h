/*
 * The processes of a capture. Their children take the request along, and need no help. A look at
 * /proc now and then finds those that have lost it, and tells when the last has ended.
 */
#pragma once

#include "convert.h"
#include "listeners.h"

struct targets {
	struct listeners *listeners;
	bool takes_all;
	/* Every process there is, by ascending pid. */
	struct target *items;
	size_t count;
	size_t captured; /* as of the last look */
	uint64_t looks, last_living_look;
};

/* Exits, with no process changed, unless each of those named can be captured. */
void targets_choose(struct targets *targets, const int *pids, size_t count);
/* The first look switches them on. */
void targets_look(struct targets *targets, struct converter *converter);
/* Those that were named, and their children. */
bool targets_have_ended(const struct targets *targets);
void targets_finish(struct targets *targets, struct converter *converter);
