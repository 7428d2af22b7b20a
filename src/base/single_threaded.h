/* Whether the process has never started a thread, as libc itself knows it. */
#pragma once

#include "base/compiler.h"

/* 1 unless libc has a flag for the process and has cleared it. 0 until start-up. */
extern const volatile char *thread_flag;

static inline bool is_single_threaded(void)
{
#if defined(__x86_64__)
	bool is_single;

	/*
	 * Before glibc 2.32 only multiple_threads in a thread's control block tells. It must be
	 * the caller's, since the first thread sets its own only after the second has started.
	 */
	__asm__ volatile("cmpb %%fs:0x18, %1" : "=@cca"(is_single) : "q"(*thread_flag));
	return is_single;
#else
	return *thread_flag;
#endif
}
