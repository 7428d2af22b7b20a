/* The calls that start another program. Inside libc they bypass one another, so each is wrapped. */
#include "wrap.h"

#include <stdarg.h>

#include "environment.h"
#include "process/descriptor.h"
#include "process/hand_off.h"

/* Makes the real call once the sockets that it passes on are fit for that; else gives `failure`. */
#define HANDING_OFF(begin, real_call, failure)                        \
	__extension__({                                               \
		struct hand_off hand_off;                             \
		int error;                                            \
		KEEPING_ERRNO(error = (begin));                       \
		__auto_type result = error ? (failure) : (real_call); \
		KEEPING_ERRNO(hand_off_end(&hand_off));               \
		result;                                               \
	})
#define EXECUTING(real_call) \
	HANDING_OFF(hand_off_begin_exec(&hand_off), real_call, (int)with_errno(error))

EXPORT int execve(const char *path, char *const arguments[], char *const environment[])
{
	return EXECUTING(REAL(execve)(path, arguments, PASSING_CAPTURE(environment)));
}

EXPORT int execveat(int folder, const char *path, char *const arguments[],
		    char *const environment[], int flags)
{
	return EXECUTING(
		REAL(execveat)(folder, path, arguments, PASSING_CAPTURE(environment), flags));
}

EXPORT int fexecve(int fd, char *const arguments[], char *const environment[])
{
	return EXECUTING(REAL(fexecve)(fd, arguments, PASSING_CAPTURE(environment)));
}

EXPORT int execvpe(const char *name, char *const arguments[], char *const environment[])
{
	return EXECUTING(REAL(execvpe)(name, arguments, PASSING_CAPTURE(environment)));
}

EXPORT int execv(const char *path, char *const arguments[])
{
	return execve(path, arguments, environ);
}

EXPORT int execvp(const char *name, char *const arguments[])
{
	return execvpe(name, arguments, environ);
}

/* The array is on the stack, because a vfork child must not allocate. */
static int exec_list(int (*exec)(const char *, char *const[], char *const[]), const char *path,
		     const char *first, va_list rest, bool has_environment)
{
	size_t count = 1;
	const char **arguments;
	va_list counting;

	va_copy(counting, rest);
	for (const char *argument = first; argument; argument = va_arg(counting, const char *))
		count++;
	va_end(counting);
	arguments = alloca(count * sizeof(*arguments));
	arguments[0] = first;
	for (size_t i = 1; i < count; i++)
		arguments[i] = va_arg(rest, const char *);
	return exec(path, (char *const *)arguments,
		    has_environment ? va_arg(rest, char *const *) : environ);
}

#define EXEC_LIST(name, exec, has_environment)                                            \
	EXPORT int name(const char *path, const char *first, ...)                         \
	{                                                                                 \
		va_list rest;                                                             \
		int result;                                                               \
		va_start(rest, first);                                                    \
		result = exec_list(exec, path, MAYBE_NULL(first), rest, has_environment); \
		va_end(rest);                                                             \
		return result;                                                            \
	}

EXEC_LIST(execl, execve, false)
EXEC_LIST(execle, execve, true)
EXEC_LIST(execlp, execvpe, false)

#define SPAWN(name, gives_pidfd)                                                                 \
	EXPORT int name(int *child, const char *path, const posix_spawn_file_actions_t *actions, \
			const posix_spawnattr_t *attributes, char *const arguments[],            \
			char *const environment[])                                               \
	{                                                                                        \
		const int failure =                                                              \
			HANDING_OFF(hand_off_begin_spawn(&hand_off, actions),                    \
				    REAL(name)(child, path, hand_off.actions, attributes,        \
					       arguments, PASSING_CAPTURE(environment)),         \
				    -error);                                                     \
		if ((gives_pidfd) && !failure && MAYBE_NULL(child))                              \
			descriptor_opened(*child);                                               \
		return failure;                                                                  \
	}

SPAWN(posix_spawn, false)
SPAWN(posix_spawnp, false)
SPAWN(pidfd_spawn, true)
SPAWN(pidfd_spawnp, true)
