/* Captures running processes. */
#pragma once

#include "convert.h"

/*
 * With no pids, all that may be traced. Starts the converter, and returns at a signal, when the
 * output has ended, or when every process named has.
 */
void live_capture(struct converter *converter, const int *pids, size_t count, uint32_t ring_size);
