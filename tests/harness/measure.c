#include "harness/measure.h"

#include <stdlib.h>
#include <time.h>

#include "harness/harness.h"

static double seconds_of(clockid_t clock)
{
	struct timespec time;

	MUST(clock_gettime(clock, &time));
	return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

double measure_now(void)
{
	return seconds_of(CLOCK_MONOTONIC);
}

double measure_cpu(pid_t pid)
{
	clockid_t clock;

	CHECK_EQ(clock_getcpuclockid(pid, &clock), 0);
	return seconds_of(clock);
}

static int compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

double measure_median(double *values, size_t count)
{
	qsort(values, count, sizeof(values[0]), compare);
	return values[count / 2];
}
