/*
 * A long spin is meant for a core of the thread's own. Gaps in its readings of the clock show that
 * it has none, and then it gives way for a while: it waits as under the default profile.
 */
#pragma once

#include "base/clock.h"

/* A spin of this length does no harm, since it ends well within a time slice. */
#define CROWDED_SPIN (50 * MICROSECOND)

/* Takes two successive readings of a spin. Returns true if the thread is to give way from now. */
bool crowding_note(uint64_t before, uint64_t now);
/* Whether it is giving way. If so, *resume is when even a wait under way should spin again, or 0.
 */
bool crowding_holds(uint64_t now, uint64_t *resume);
