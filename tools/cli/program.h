/* Tells whether a program will load the library and use it. */
#pragma once

#include <stdbool.h>

struct program {
	const char *obstacle; /* why it will stay on the kernel, or NULL */
};

/* Finds the program as execvp does. Of one that it cannot read, it assumes the best. */
struct program program_examine(const char *name);
