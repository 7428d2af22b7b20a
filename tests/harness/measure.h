/* For the benchmarks. Times are in seconds. */
#pragma once

#include <stddef.h>
#include <sys/types.h>

double measure_now(void);
/* The processor time of a process, or with 0 of this one. */
double measure_cpu(pid_t pid);
/* Sorts them. */
double measure_median(double *values, size_t count);
