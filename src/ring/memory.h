/* The address space and the pages that rings take. */
#pragma once

#include <stddef.h>

/*
 * Maps a ring's memory, shared, where huge pages can back it if they are wanted. It is anonymous if
 * fd is negative. NULL on failure; undo it with sys_unmap().
 */
void *memory_map(size_t size, int fd);
