/* The process's start and end, forks that bypass libc's handlers, and changes to what it may do. */
#include "wrap.h"

#include <linux/seccomp.h>
#include <stdarg.h>

#include "process/fork.h"
#include "process/process.h"
#include "process/sandbox.h"
#include "process/vfork.h"
#include "rebind.h"

__attribute__((constructor)) static void start(void)
{
	process_start();
	KEEPING_ERRNO(loader_start());
	at_quick_exit(process_exiting);
}

__attribute__((destructor)) static void stop(void)
{
	KEEPING_ERRNO(process_exiting());
}

EXPORT void _exit(int status)
{
	process_exiting();
	REAL(_exit)(status);
	__builtin_unreachable();
}
ALSO_KNOWN_AS(_exit, _Exit);

EXPORT pid_t _Fork(void)
{
	pid_t pid;

	fork_prepare();
	pid = REAL(_Fork)();
	KEEPING_ERRNO(fork_finish_bare(pid == 0));
	return pid;
}

struct clone_start {
	int (*function)(void *);
	void *argument;
};

static int start_clone(void *argument)
{
	const struct clone_start *start = argument;
	int status;

	fork_finish_bare(true);
	status = start->function(start->argument);
	process_exiting();
	return status;
}

EXPORT int clone(int (*function)(void *), void *stack, int flags, void *argument, ...)
{
	struct clone_start start = { function, argument };
	pid_t *parent_tid, *child_tid;
	va_list arguments;
	void *tls;
	int pid;

	va_start(arguments, argument);
	parent_tid = va_arg(arguments, pid_t *);
	tls = va_arg(arguments, void *);
	child_tid = va_arg(arguments, pid_t *);
	va_end(arguments);
	if (flags & CLONE_VM && flags & CLONE_VFORK) {
		KEEPING_ERRNO(vfork_prepare());
		pid = REAL(clone)(function, stack, flags, argument, parent_tid, tls, child_tid);
		KEEPING_ERRNO(vfork_finish());
		return pid;
	}
	if (!fork_is_like((unsigned int)flags) || !function)
		return REAL(clone)(function, stack, flags, argument, parent_tid, tls, child_tid);
	fork_prepare();
	pid = REAL(clone)(start_clone, stack, flags, &start, parent_tid, tls, child_tid);
	KEEPING_ERRNO(fork_finish(false));
	return pid;
}

/* libc has it, but in none of its headers. */
int capset(void *header, const void *data);

#define WITHOUT_RDMA(name, parameters, arguments, first, afterwards)                    \
	EXPORT int name parameters                                                      \
	{                                                                               \
		int result;                                                             \
		KEEPING_ERRNO(first; process_suspend_devices(BLOCKER_CREDENTIALS));     \
		result = REAL(name) arguments;                                          \
		KEEPING_ERRNO(process_resume_devices(BLOCKER_CREDENTIALS); afterwards); \
		return result;                                                          \
	}
#define CHANGING_CREDENTIALS(...) WITHOUT_RDMA(__VA_ARGS__, (void)0, (void)0)
/* Entering a user namespace also needs the process to have one thread. */
#define CHANGING_NAMESPACE(kinds, ...) \
	WITHOUT_RDMA(__VA_ARGS__, process_expect_namespaces(kinds), process_review_surroundings())

CHANGING_CREDENTIALS(setuid, (uid_t uid), (uid))
CHANGING_CREDENTIALS(seteuid, (uid_t uid), (uid))
CHANGING_CREDENTIALS(setfsuid, (uid_t uid), (uid))
CHANGING_CREDENTIALS(setreuid, (uid_t real, uid_t effective), (real, effective))
CHANGING_CREDENTIALS(setresuid, (uid_t real, uid_t effective, uid_t saved),
		     (real, effective, saved))
CHANGING_CREDENTIALS(setgid, (gid_t gid), (gid))
CHANGING_CREDENTIALS(setegid, (gid_t gid), (gid))
CHANGING_CREDENTIALS(setfsgid, (gid_t gid), (gid))
CHANGING_CREDENTIALS(setregid, (gid_t real, gid_t effective), (real, effective))
CHANGING_CREDENTIALS(setresgid, (gid_t real, gid_t effective, gid_t saved),
		     (real, effective, saved))
CHANGING_CREDENTIALS(setgroups, (size_t count, const gid_t *groups), (count, groups))
CHANGING_CREDENTIALS(initgroups, (const char *user, gid_t group), (user, group))
CHANGING_CREDENTIALS(capset, (void *header, const void *data), (header, data))
CHANGING_NAMESPACE(flags, unshare, (int flags), (flags))
CHANGING_NAMESPACE(type ? type : ~0, setns, (int fd, int type), (fd, type))

EXPORT int chroot(const char *path)
{
	int result;

	KEEPING_ERRNO(process_review_surroundings(); process_suspend_control());
	result = REAL(chroot)(path);
	KEEPING_ERRNO(process_resume_control());
	return result;
}

static bool changes_credentials(int option)
{
	return option == PR_SET_KEEPCAPS || option == PR_SET_SECUREBITS ||
	       option == PR_CAPBSET_DROP || option == PR_CAP_AMBIENT;
}

EXPORT int prctl(int option, ...)
{
	unsigned long values[4];
	bool strict, filters;
	va_list arguments;
	int result;

	va_start(arguments, option);
	for (size_t i = 0; i < ARRAY_SIZE(values); i++)
		values[i] = va_arg(arguments, unsigned long);
	va_end(arguments);
	/* A null filter only asks whether the kernel has seccomp. */
	strict = values[0] == SECCOMP_MODE_STRICT;
	filters = option == PR_SET_SECCOMP && (strict || values[1]);
	if (filters) /* NOLINTNEXTLINE(performance-no-int-to-ptr): prctl passes it so. */
		KEEPING_ERRNO(sandbox_before_filter(strict ? NULL : (void *)values[1]));
	if (changes_credentials(option))
		KEEPING_ERRNO(process_suspend_devices(BLOCKER_CREDENTIALS));
	if (option == PR_SET_NO_NEW_PRIVS)
		KEEPING_ERRNO(process_suspend_control());
	result = REAL(prctl)(option, values[0], values[1], values[2], values[3]);
	if (option == PR_SET_NO_NEW_PRIVS)
		KEEPING_ERRNO(process_resume_control());
	if (changes_credentials(option))
		KEEPING_ERRNO(process_resume_devices(BLOCKER_CREDENTIALS));
	if (filters)
		KEEPING_ERRNO(sandbox_after_filter(!result));
	return result;
}
