/* What the flags of shunt stat ask for, and the pace of its samples. */
#pragma once

#include "base/compiler.h"

enum format {
	FORMAT_TABLE,
	FORMAT_JSON,
	FORMAT_PROMETHEUS
};

struct sampling {
	enum format format;
	bool repeats, shows_history;
	uint64_t interval, count; /* a count of 0 has no end */
	uint64_t taken, due;
};

/* Flushes the output and sleeps until the next sample is due. False after the last. */
bool sampling_wait(struct sampling *sampling);

/* shunt stat --fabric */
int fabric_sample(struct sampling *sampling);
