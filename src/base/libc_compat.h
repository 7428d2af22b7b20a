/* What glibc has added since 2.28, for a build with older headers. */
#pragma once

#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#if !__GLIBC_PREREQ(2, 32)
/* Newer versions keep the table for binaries that were built with it. */
static inline const char *strerrordesc_np(int error)
{
	return error >= 0 && error < _sys_nerr ? _sys_errlist[error] : NULL;
}
#endif

/* The library defines these whatever libc has, and reaches libc's through REAL(). */
#if !__GLIBC_PREREQ(2, 34)
/* NOLINTNEXTLINE(bugprone-reserved-identifier): libc's. */
pid_t _Fork(void);
int close_range(unsigned int first, unsigned int last, int flags);
void closefrom(int first);
int execveat(int folder, const char *path, char *const arguments[], char *const environment[],
	     int flags);
#endif

#if !__GLIBC_PREREQ(2, 35)
int epoll_pwait2(int fd, struct epoll_event *events, int room, const struct timespec *time,
		 const sigset_t *mask);
#endif

#if !__GLIBC_PREREQ(2, 39)
__typeof__(posix_spawn) pidfd_spawn, pidfd_spawnp;
#endif
