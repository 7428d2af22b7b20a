#include "base/single_threaded.h"

/* NOLINTNEXTLINE(bugprone-reserved-identifier): libc's, from version 2.32 on. */
extern char __libc_single_threaded __attribute__((weak));

const volatile char *thread_flag = "";
char thread_flag_if_single = true;

static __attribute__((constructor(101))) void find_thread_flag(void)
{
	if (&__libc_single_threaded) {
		thread_flag = &__libc_single_threaded;
		return;
	}
#if defined(__x86_64__)
	/* Older versions have multiple_threads in the first thread's control block. */
	const char *block;

	__asm__("movq %%fs:0, %0" : "=r"(block));
	if (!block[0x18]) {
		thread_flag = block + 0x18;
		thread_flag_if_single = false;
	}
#endif
}
