/* Reads the files that a rule with `record` has left. */
#pragma once

#include "convert.h"

struct recording {
	struct segment *segments;
	size_t count;
	/* Leave out the files that are still being written, and any after them. */
	bool only_finished;
};

/* A file, or those of a folder. Exits if it cannot be listed. */
void recording_add(struct recording *recording, const char *path);
/* Whether that is one of its files. */
bool recording_has(const struct recording *recording, const char *path);
void recording_convert(struct recording *recording, struct converter *converter);
/* Deletes the files that were converted whole. Returns whether that went well. */
bool recording_delete(const struct recording *recording);
void recording_free(struct recording *recording);
