/* Where a capture goes: one file, a numbered series, or stdout. Each ends with a whole block. */
#pragma once

#include <signal.h>

#include "base/compiler.h"

/* A signal has asked for the end. The second says that a write has made no progress since. */
extern volatile sig_atomic_t savefile_is_ending, savefile_has_stalled;
#define SAVEFILE_PATIENCE_SECONDS 5

struct savefile {
	const char *name; /* or "-" */
	bool is_series;
	bool is_sole_copy; /* it replaces no file, and is on the disk once it has closed */
	uint32_t keep;	   /* the most files of a series to leave, or 0 for all */

	int fd;
	char *path;
	char **earlier; /* the series's files that are still there */
	size_t earlier_count;
	uint32_t number;
	uint64_t size; /* of the file, with what is buffered */
	uint8_t *buffer;
	size_t buffered;
	/* Nothing more can be written. That is no failure if the reader of a pipe has left. */
	bool has_ended, has_failed;
};

/* Opens the first file, or closes one and opens the next. */
void savefile_next(struct savefile *file);
/* Room for a block, which starts with its type and length and is at most 128 KiB. */
uint8_t *savefile_add(struct savefile *file, size_t size);
void savefile_flush(struct savefile *file);
void savefile_close(struct savefile *file);
