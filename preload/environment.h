/* The environment that a wrapper gives to another program. */
#pragma once

#include <alloca.h>

#include "capture/live.h"

/* It lasts until the calling function returns. */
#define PASSING_CAPTURE(environment)                                                           \
	__extension__({                                                                        \
		char *const *given = (environment);                                            \
		const size_t places = live_environment_size(given);                            \
		char **const copy = unlikely(places)                                           \
					    ? alloca(places * sizeof(*copy) + LIVE_ENTRY_SIZE) \
					    : NULL;                                            \
		copy ? live_pass_on(given, copy, places) : given;                              \
	})
