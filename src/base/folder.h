/* Reads a folder's names without malloc, which opendir would call. */
#pragma once

#include <dirent.h>

#include "base/compiler.h"

struct folder {
	int fd;
	long size, offset;
	alignas(struct dirent64) char entries[1024];
};

/* Returns the descriptor, which the caller closes, or a negative errno. */
int folder_open(struct folder *folder, const char *path);
/* NULL at the end, or after an error, which is then in `size`. */
const char *folder_next(struct folder *folder);
