/*
 * A home is a thread's share of a device's queues, so that threads do not meet at their locks. It
 * is one bit, which threads have in common only if there are more of them than bits.
 */
#pragma once

#include "base/compiler.h"

#define HOME_COUNT 32

/* 0 until the first call of home_of_thread(). */
extern THREAD_LOCAL uint32_t own_home;

uint32_t home_of_thread(void);
