/* Rings whose pages the control thread faults in and keeps, as far as a budget goes. */
#pragma once

#include "base/compiler.h"

/* For a fresh mapping. Does nothing without control.thread. */
void resident_add(void *memory, size_t size);
/* Before those addresses are unmapped or wiped. */
void resident_forget(void *memory, size_t size);
bool resident_covers(const void *address);
/* Faults in a few pages if it is time to. Returns when it will be again. */
uint64_t resident_fill(uint64_t now);
