/* One line of the table that tools/compare prints. */
#pragma once

#include <string.h>

#include "../cli/figures.h"

enum side {
	SIDE_BASE,
	SIDE_SHUNT
};

struct line {
	/* As in tools/lib/compare-rows.sh. */
	const char *row, *title, *unit, *against, *rule;
	double target;
	double *figures[2];
	size_t rounds[2];
	/* Shunt's, unless it was on the kernel in some round. */
	const char *path;
	double medians[2], ratio;
};

static inline bool line_is_rate(const struct line *line)
{
	return strstr(line->unit, "/s");
}

/* Draws, as SVG, the lines in which Shunt on a fast path is meant to beat the kernel. */
void chart_write(const char *path, const struct line *lines, size_t count);
