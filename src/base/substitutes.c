#include "base/substitutes.h"

#include <dirent.h>
#include <limits.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "base/sys.h"

/* Those that are one system call with the same arguments. */
/* clang-format off */
#define PLAIN_CALLS(X) \
	X(execveat) X(pidfd_open) X(pidfd_getfd) X(fsopen) X(fsmount) X(fspick) X(open_tree)
/* clang-format on */

static long with_errno(long result)
{
	if (result >= 0)
		return result;
	errno = (int)-result;
	return -1;
}

#define X(name)                                                               \
	static long substitute_##name(long a, long b, long c, long d, long e) \
	{                                                                     \
		return with_errno(sys_call6(SYS_##name, a, b, c, d, e, 0));   \
	}
PLAIN_CALLS(X)
#undef X

static int substitute_epoll_pwait2(long fd, long events, long room, long time, long mask)
{
	long result;
	int type;

	/* A cancellation point, as libc makes one. */
	REAL(pthread_setcanceltype)(PTHREAD_CANCEL_ASYNCHRONOUS, &type);
	result = sys_call6(SYS_epoll_pwait2, fd, events, room, time, mask, SYS_SIGSET_SIZE);
	REAL(pthread_setcanceltype)(type, NULL);
	return (int)with_errno(result);
}

static bool close_listed(int first)
{
	const int folder =
		(int)sys_call(SYS_openat, AT_FDCWD, "/proc/self/fd", O_DIRECTORY | O_CLOEXEC);
	alignas(struct dirent64) char entries[1024];
	long size;

	if (folder < 0)
		return false;
	while ((size = sys_call(SYS_getdents64, folder, entries, sizeof(entries))) > 0) {
		for (long offset = 0; offset < size;) {
			const struct dirent64 *entry = (void *)(entries + offset);
			const int fd = (int)strtol(entry->d_name, NULL, 10);

			if (entry->d_name[0] != '.' && fd >= first && fd != folder)
				sys_close(fd);
			offset += entry->d_reclen;
		}
	}
	sys_close(folder);
	return !size;
}

static void substitute_closefrom(int first)
{
	struct rlimit limit = { 0 };

	if (!sys_call(SYS_close_range, first, UINT_MAX, 0) || close_listed(first))
		return;
	sys_call(SYS_prlimit64, 0, RLIMIT_NOFILE, NULL, &limit);
	for (int fd = first; (rlim_t)fd < min_u64(limit.rlim_max, INT_MAX); fd++)
		sys_close(fd);
}

/* For a child that has been reaped already, as with SIGCHLD ignored: any other such will do. */
static int open_reaped_process(void)
{
	int fd = -1;
	const long pid = sys_call(SYS_clone, CLONE_PIDFD, NULL, &fd);

	if (!pid)
		sys_call(SYS_exit_group, 0);
	if (pid < 0)
		return (int)pid;
	while (sys_call(SYS_wait4, pid, NULL, __WCLONE, NULL) == -EINTR)
		continue;
	return fd;
}

static int spawn_with_pidfd(__typeof__(&posix_spawn) spawn, int *pidfd, const char *path,
			    const posix_spawn_file_actions_t *actions,
			    const posix_spawnattr_t *attributes, char *const arguments[],
			    char *const environment[])
{
	/* Nothing may start unless the kernel has pidfds, and a number is free. */
	int fd = (int)sys_call(SYS_pidfd_open, sys_getpid(), 0), error;
	pid_t child;

	if (fd < 0)
		return -fd;
	sys_close(fd);
	error = spawn(&child, path, actions, attributes, arguments, environment);
	if (error || !pidfd)
		return error;
	fd = (int)sys_call(SYS_pidfd_open, child, 0);
	if (fd == -ESRCH) {
		fd = open_reaped_process();
	} else if (fd < 0) {
		sys_call(SYS_kill, child, SIGKILL);
		sys_call(SYS_wait4, child, NULL, 0, NULL);
	}
	if (fd < 0)
		return -fd;
	*pidfd = fd;
	return 0;
}

#define SPAWN(name, spawn)                                                                         \
	static int substitute_##name(int *pidfd, const char *path,                                 \
				     const posix_spawn_file_actions_t *actions,                    \
				     const posix_spawnattr_t *attributes, char *const arguments[], \
				     char *const environment[])                                    \
	{                                                                                          \
		return spawn_with_pidfd(REAL(spawn), pidfd, path, actions, attributes, arguments,  \
					environment);                                              \
	}
SPAWN(pidfd_spawn, posix_spawn)
SPAWN(pidfd_spawnp, posix_spawnp)

static long unavailable(void)
{
	return with_errno(-ENOSYS);
}

any_function substitute_for(enum real_function function)
{
	switch (function) {
#define X(name)           \
	case REAL_##name: \
		return (any_function)substitute_##name;
		PLAIN_CALLS(X)
		X(epoll_pwait2)
		X(closefrom)
		X(pidfd_spawn)
		X(pidfd_spawnp)
#undef X
	case REAL__Fork:
		/* Only libc can set up the child's thread. So its fork handlers run, too. */
		return (any_function)fork;
	default:
		return (any_function)unavailable;
	}
}
