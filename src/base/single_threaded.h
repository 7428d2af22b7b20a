/* Whether the process has never started a thread, as libc itself knows it. */
#pragma once

#include "base/compiler.h"

/* Where libc keeps that, and the value that means it. Until start-up they do not match. */
extern const volatile char *thread_flag;
extern char thread_flag_if_single;

static inline bool is_single_threaded(void)
{
	return *thread_flag == thread_flag_if_single;
}
