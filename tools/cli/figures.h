/* What the rounds of a benchmark come to, and how its figures are written. */
#pragma once

#include "config/text.h"

/* 0 for none. */
double figures_median(const double *figures, size_t count);
/* A machine's speed drifts, so this is the median of each round's own ratio. Zeroes are left out.
 */
double figures_ratio(const double *above, const double *below, size_t count);

/* These give three significant digits. */
struct message format_number(double number);
/* The units are "ns", "B", and rates such as "/s" and "bit/s". */
struct message format_amount(double amount, const char *unit);
