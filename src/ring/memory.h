/* The address space and the pages that rings take. */
#pragma once

#include "base/compiler.h"

/* What an idle ring keeps resident: as much as light traffic goes round in. */
#define RESIDENT_SHIFT 13
#define RESIDENT_SIZE ((size_t)1 << RESIDENT_SHIFT)

/*
 * Maps a ring's memory, shared, where huge pages can back it if they are wanted. It is anonymous if
 * fd is negative. NULL on failure; undo it with memory_unmap().
 */
void *memory_map(size_t size, int fd);
void *memory_map_to_read(size_t size, int fd);
void *memory_map_again(void *memory, size_t size);
void memory_unmap(void *memory, size_t size);
/* How much more rings may map, so that the program does not run into `ulimit -v` for their sake. */
size_t memory_allowance(void);

/* Whether a ring has pages beyond RESIDENT_SIZE that it should give back when it is idle. */
bool memory_has_surplus(void *data, size_t size);
/* Frees the pages that lie wholly within these bytes, in every process. They read as zeroes then.
 */
bool memory_discard(void *data, size_t size);

/* mlockall(), which spares the rings unless memory.prefault is set. Returns 0 or a negative errno.
 */
int memory_lock_all(int flags);
