/* One lane's records, from a ring or a file. Its writer is not trusted. */
#pragma once

#include "convert.h"

struct lane_reader {
	/* Of the next record, or of the first if `load` has yet to bring any. */
	uint64_t time;
	struct process *process;
	const uint8_t *data;
	size_t size;
	uint64_t head, tail;
	bool is_damaged;
	/* When it has no record left: brings more, and returns whether it has. May be NULL. */
	bool (*load)(struct converter *converter, struct lane_reader *reader);

	bool has_next;
	struct event next;
};

/* NULL, or what is wrong with it. `room` is what follows the header. */
const char *header_check(const struct capture_header *header, uint64_t room);
/* Converts the readers' records in the order of their times, for as long as those are no later. */
void readers_merge(struct converter *converter, struct lane_reader **readers, size_t count,
		   uint64_t until);
/* Finds the next record and its time, if there is one. */
bool reader_peek(struct lane_reader *reader);
