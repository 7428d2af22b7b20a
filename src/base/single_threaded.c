#include "base/single_threaded.h"

/* NOLINTNEXTLINE(bugprone-reserved-identifier): libc's, from version 2.32 on. */
extern char __libc_single_threaded __attribute__((weak));

const volatile char *thread_flag = "";

static __attribute__((constructor(101))) void find_thread_flag(void)
{
	if (&__libc_single_threaded)
		thread_flag = &__libc_single_threaded;
#if defined(__x86_64__)
	else
		thread_flag = "\1";
#endif
}
