/* Whether the process has never started a thread, as libc itself knows it. */
#pragma once

#include "base/compiler.h"

/* NOLINTNEXTLINE(bugprone-reserved-identifier): libc's, from version 2.32 on. */
extern char __libc_single_threaded __attribute__((weak));

static inline bool is_single_threaded(void)
{
	int multiple_threads = true;

	if (likely(&__libc_single_threaded))
		return __libc_single_threaded;
#if defined(__x86_64__)
	/* Older versions keep it in the thread control block, for their own locks. */
	__asm__ volatile("movl %%fs:0x18, %0" : "=r"(multiple_threads));
#endif
	return !multiple_threads;
}
