#include "base/detached.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "base/lines.h"
#include "base/sys.h"

static void close_others(const int *keep, size_t count)
{
	unsigned int first = 0;

	for (size_t round = 0; round <= count; round++) {
		unsigned int next = UINT_MAX;

		for (size_t i = 0; i < count; i++)
			if ((unsigned int)keep[i] >= first && (unsigned int)keep[i] < next)
				next = (unsigned int)keep[i];
		if (first < next && sys_call(SYS_close_range, first, next - 1, 0))
			for (unsigned int fd = first; fd < next && fd < UINT16_MAX; fd++)
				sys_close((int)fd);
		first = next + 1;
	}
}

static bool starts_with(const char *text, const char *start)
{
	return !strncmp(text, start, strlen(start));
}

/*
 * A mapping keeps its file open, and with it the application's flock(). Zeroes take its place, so
 * that Shunt's counters can still be written. Private ones stay, since libraries are among them.
 */
static void drop_if_shared_file(const char *line, void *context)
{
	const char *path = strchr(line, '/');
	char *rest;
	const uintptr_t start = strtoull(line, &rest, 16), end = strtoull(rest + 1, &rest, 16);

	(void)context;
	if (!path || rest[sizeof(" rwx") - 1] != 's' || starts_with(path, "/dev/zero") ||
	    starts_with(path, "/memfd:shunt"))
		return;
	sys_call(SYS_mmap, start, end - start, PROT_READ | PROT_WRITE,
		 MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

int detached_start(const char *name, void (*run)(void *context), void *context, const int *fds,
		   size_t count)
{
	const uint64_t all = UINT64_MAX;
	uint64_t mask = 0;
	int status = -1;
	long pid;

	sys_call(SYS_rt_sigprocmask, SIG_SETMASK, &all, &mask, SYS_SIGSET_SIZE);
	pid = sys_call(SYS_clone, 0);
	if (!pid) {
		close_others(fds, count);
		lines_visit("/proc/self/maps", drop_if_shared_file, NULL);
		pid = sys_call(SYS_clone, SIGCHLD);
		if (!pid) {
			sys_call(SYS_setsid);
			sys_call(SYS_prctl, PR_SET_NAME, name);
			run(context);
		}
		sys_call(SYS_exit_group, pid < 0);
	}
	if (pid > 0)
		sys_call(SYS_wait4, pid, &status, __WCLONE, NULL);
	sys_call(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, SYS_SIGSET_SIZE);
	if (pid < 0)
		return (int)pid;
	/* Another thread may have reaped the child with __WALL, and then nothing is known. */
	return status > 0 ? -EAGAIN : 0;
}
