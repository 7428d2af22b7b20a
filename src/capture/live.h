/* How a capture follows a process into the programs that it starts. */
#pragma once

#include "base/compiler.h"

#define LIVE_ENTRY_SIZE 96

/* The places that a copy of the environment needs, or 0 if it can be passed on as it is. */
size_t live_environment_size(char *const *environment);
/* Makes that copy. The capture's request takes LIVE_ENTRY_SIZE bytes after its places. */
char *const *live_pass_on(char *const *environment, char **copy, size_t places);
