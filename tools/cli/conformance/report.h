/* What the conformance pass found, as a file to attach to a bug report. */
#pragma once

#include "check.h"

#define MAX_FACTS 160
#define MAX_CHECKS 8

enum ability {
	ABILITY_UD = 1 << 0,
	ABILITY_MULTICAST = 1 << 1
};

/* The ends exchange it. It names no host and no address, and has nothing of a key. */
struct host {
	uint8_t abilities; /* of any of its ports */
	uint8_t fact_count;
	struct fact {
		uint8_t port; /* from 1, or 0 for the host's own */
		uint8_t is_number;
		char name[30], value[96];
	} facts[MAX_FACTS];
};

struct report {
	struct host client, listener;
	size_t check_count;
	struct verdict_line {
		const char *name;
		struct outcome outcome;
	} checks[MAX_CHECKS];
};

void host_describe(struct host *host);
/* Makes one from the other end safe to print. */
void host_tidy(struct host *host);
void report_print(const struct report *report);
