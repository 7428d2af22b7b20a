/* Gives effect to the memory.* options. */
#pragma once

#include <stddef.h>

/*
 * Maps a ring's memory, shared, where huge pages can back it if they are wanted. It is anonymous if
 * fd is negative. NULL on failure; undo it with sys_unmap().
 */
void *memory_map(size_t size, int fd);

/*
 * Call it on each fresh, page-aligned mapping of a ring, before touching or registering it. It
 * keeps the contents, never fails, and makes no system call when the options have their defaults.
 */
void memory_tune(void *memory, size_t size);
