/*
 * What RLIMIT_MEMLOCK lets the process pin. A NIC's queues count too, and differ in size from one
 * device to the next. Both give SIZE_MAX for a process that has no limit.
 */
#pragma once

#include <stddef.h>

/* A CQ's entry takes this much on most devices. */
#define PINNED_CQ_ENTRY 64

size_t pinned_limit(void);
/* The worker must hold no lock. */
size_t pinned_room(void);
