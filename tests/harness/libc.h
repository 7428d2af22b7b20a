/* Lets the tests be built with glibc 2.28, and run with that or any later version. */
#pragma once

#include <sys/syscall.h>

#include "base/libc_compat.h"

/*
 * As a program probes for them: they bind to the wrappers, or else to libc's if it has them.
 * Without either, the reference run makes the system call.
 */
#if !__GLIBC_PREREQ(2, 34)
#pragma weak _Fork
#pragma weak close_range
#pragma weak closefrom
#pragma weak execveat
#define _Fork() (_Fork ? _Fork() : fork())
#define close_range(...) \
	(close_range ? close_range(__VA_ARGS__) : (int)syscall(SYS_close_range, __VA_ARGS__))
#define closefrom(first) \
	(closefrom ? closefrom(first) : (void)syscall(SYS_close_range, first, ~0U, 0))
#define execveat(...) (execveat ? execveat(__VA_ARGS__) : (int)syscall(SYS_execveat, __VA_ARGS__))
#endif

#if !__GLIBC_PREREQ(2, 35)
#pragma weak epoll_pwait2
#define epoll_pwait2(...)                         \
	(epoll_pwait2 ? epoll_pwait2(__VA_ARGS__) \
		      : (int)syscall(SYS_epoll_pwait2, __VA_ARGS__, _NSIG / 8))
#endif

#if !__GLIBC_PREREQ(2, 39)
#pragma weak pidfd_spawn
#pragma weak pidfd_spawnp
#endif

#if !__GLIBC_PREREQ(2, 30)
#define gettid() ((pid_t)syscall(SYS_gettid))
#define tgkill(...) ((int)syscall(SYS_tgkill, __VA_ARGS__))
#endif

/* Skips the case if neither libc nor Shunt has the function. */
void *libc_require(const char *function);
/* With SHUNT_TEST_LIBC set: that version of glibc must be running, from SHUNT_TEST_LIBC_FOLDER. */
void libc_check(void);
