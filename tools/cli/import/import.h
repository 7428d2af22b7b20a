/* shunt config import: the settings of VMA or XLIO in Shunt's form. */
#pragma once

#include <stdio.h>

#include "config/file.h"

struct import_file {
	const char *path;
	struct file_contents contents;
};

/* Prints the result for these files and the environment. Returns the exit status. */
int import_vma(char *const *paths);
/* The same for files in memory. Mistakes go to stderr, and leave `out` untouched. */
int import_vma_files(FILE *out, const struct import_file *files, size_t count,
		     char *const *environment);
/* The table of variables in docs/vma.md. */
void import_describe_variables(void);
