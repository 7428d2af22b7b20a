/*
 * The calls that run a shell. libc's take no file actions and no environment, so when a child
 * needs stand-ins or is to be captured, these do the same work with posix_spawn.
 */
#include "wrap.h"

#include <paths.h>
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <wordexp.h>

#include "environment.h"
#include "process/descriptor.h"
#include "process/hand_off.h"

struct pipe_stream {
	struct pipe_stream *next;
	FILE *stream;
	pid_t child; /* 0 if libc started it */
};

/* libc's own, since it is held around calls that may allocate and that run handlers. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(struct pipe_stream *) pipe_streams;
/* Calls of system() in progress, and whether one of them has been Shunt's own. */
static unsigned int waiting_callers;
static bool ignores_signals;
static struct sigaction old_interrupt, old_quit;

static void reset_lock(void)
{
	lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void start(void)
{
	pthread_atfork(NULL, NULL, reset_lock);
}

static int spawn_shell(pid_t *child, const char *command, const posix_spawn_file_actions_t *actions,
		       const posix_spawnattr_t *attributes)
{
	const char *const arguments[] = { "sh", "-c", "--", command, NULL };

	return REAL(posix_spawn)(child, _PATH_BSHELL, actions, attributes, (char *const *)arguments,
				 PASSING_CAPTURE(environ));
}

static int wait_for(pid_t child)
{
	int status = 0;

	while (waitpid(child, &status, 0) < 0)
		if (errno != EINTR)
			return -1;
	return status;
}

struct shell_call {
	struct hand_off hand_off;
	pid_t child;
	bool is_own;
	sigset_t mask;
};

/* libc counts only its own callers, and would take our ignoring for the program's. */
static void begin_system(struct shell_call *call)
{
	const struct sigaction ignore = { .sa_handler = SIG_IGN };

	pthread_mutex_lock(&lock);
	if (!waiting_callers++) {
		REAL(sigaction)(SIGINT, NULL, &old_interrupt);
		REAL(sigaction)(SIGQUIT, NULL, &old_quit);
	}
	call->is_own = ignores_signals |=
		call->hand_off.loan_count || live_environment_size(environ);
	if (call->is_own) {
		REAL(sigaction)(SIGINT, &ignore, NULL);
		REAL(sigaction)(SIGQUIT, &ignore, NULL);
	}
	pthread_mutex_unlock(&lock);
}

static void end_system(void *argument)
{
	struct shell_call *call = argument;

	/* The thread was cancelled. */
	if (call->child) {
		kill(call->child, SIGKILL);
		wait_for(call->child);
	}
	pthread_mutex_lock(&lock);
	if (!--waiting_callers && ignores_signals) {
		REAL(sigaction)(SIGINT, &old_interrupt, NULL);
		REAL(sigaction)(SIGQUIT, &old_quit, NULL);
		ignores_signals = false;
	}
	pthread_mutex_unlock(&lock);
	hand_off_end(&call->hand_off);
	if (call->is_own)
		pthread_sigmask(SIG_SETMASK, &call->mask, NULL);
}

static int own_system(struct shell_call *call, const char *command)
{
	posix_spawnattr_t attributes;
	sigset_t signals;
	int error, status;

	sigemptyset(&signals);
	sigaddset(&signals, SIGCHLD);
	pthread_sigmask(SIG_BLOCK, &signals, &call->mask);
	sigemptyset(&signals);
	if (old_interrupt.sa_handler != SIG_IGN)
		sigaddset(&signals, SIGINT);
	if (old_quit.sa_handler != SIG_IGN)
		sigaddset(&signals, SIGQUIT);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &call->mask);
	posix_spawnattr_setsigdefault(&attributes, &signals);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);
	error = spawn_shell(&call->child, command, call->hand_off.actions, &attributes);
	posix_spawnattr_destroy(&attributes);
	hand_off_end(&call->hand_off);
	status = error ? W_EXITCODE(127, 0) : wait_for(call->child);
	call->child = 0;
	if (error)
		errno = error;
	return status;
}

EXPORT int system(const char *command)
{
	struct shell_call call = { .child = 0 };
	int error, status;

	if (!command)
		return REAL(system)(command);
	KEEPING_ERRNO(error = hand_off_begin_spawn(&call.hand_off, NULL));
	if (error) {
		hand_off_end(&call.hand_off);
		return (int)with_errno(error);
	}
	begin_system(&call);
	pthread_cleanup_push(end_system, &call);
	status = call.is_own ? own_system(&call, command) : REAL(system)(command);
	pthread_cleanup_pop(false);
	KEEPING_ERRNO(end_system(&call));
	return status;
}

/* Needs the lock. No child may keep an earlier one's pipe open, and libc knows only its own. */
static bool has_own_pipe_stream(void)
{
	for (const struct pipe_stream *entry = pipe_streams; entry; entry = entry->next)
		if (entry->child)
			return true;
	return false;
}

/* Needs the lock. Returns 0 or an errno. */
static int spawn_with_pipe(struct hand_off *hand_off, pid_t *child, const char *command, int end,
			   int to)
{
	/* Before glibc 2.29, a copy onto the same number would stay close-on-exec. */
	const int from = end == to ? fcntl(end, F_DUPFD_CLOEXEC, 0) : end;
	posix_spawn_file_actions_t actions;
	int error;

	if (from < 0)
		return errno;
	posix_spawn_file_actions_init(&actions);
	error = posix_spawn_file_actions_adddup2(&actions, from, to);
	for (const struct pipe_stream *entry = pipe_streams; entry && !error; entry = entry->next)
		if (entry->stream->_fileno != to)
			error = posix_spawn_file_actions_addclose(&actions, entry->stream->_fileno);
	if (!error)
		error = -hand_off_set_actions(hand_off, &actions);
	if (!error)
		error = spawn_shell(child, command, hand_off->actions, NULL);
	posix_spawn_file_actions_destroy(&actions);
	if (from != end)
		close(from);
	return error;
}

static FILE *own_popen(struct hand_off *hand_off, pid_t *child, const char *command,
		       const char *mode)
{
	const bool writes = strchr(mode, 'w');
	FILE *stream;
	int ends[2], error;

	if (mode[strspn(mode, "rwe")] || writes == (strchr(mode, 'r') != NULL))
		return errno = EINVAL, NULL;
	if (pipe2(ends, O_CLOEXEC))
		return NULL;
	stream = fdopen(ends[writes], writes ? "w" : "r");
	error = stream ? spawn_with_pipe(hand_off, child, command, ends[!writes], !writes) : errno;
	close(ends[!writes]);
	if (!error && !strchr(mode, 'e'))
		fcntl(ends[writes], F_SETFD, 0);
	if (!error)
		return stream;
	if (stream)
		REAL(fclose)(stream);
	else
		close(ends[writes]);
	return errno = error, NULL;
}

static FILE *open_pipe_stream(pid_t *child, const char *command, const char *mode)
{
	struct hand_off hand_off;
	const int error = hand_off_begin_spawn(&hand_off, NULL);
	FILE *stream = NULL;

	if (error)
		errno = -error;
	else if (hand_off.loan_count || live_environment_size(environ) || has_own_pipe_stream())
		stream = own_popen(&hand_off, child, command, mode);
	else
		stream = REAL(popen)(command, mode);
	KEEPING_ERRNO(hand_off_end(&hand_off));
	return stream;
}

EXPORT FILE *popen(const char *command, const char *mode)
{
	struct pipe_stream *entry = calloc(1, sizeof(*entry));
	FILE *stream;
	int state;

	if (!entry)
		return NULL;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	pthread_mutex_lock(&lock);
	stream = entry->stream = open_pipe_stream(&entry->child, command, mode);
	if (stream) {
		descriptor_opened(stream->_fileno);
		entry->next = pipe_streams;
		pipe_streams = entry;
	}
	pthread_mutex_unlock(&lock);
	pthread_setcancelstate(state, NULL);
	if (!stream)
		KEEPING_ERRNO(free(entry));
	return stream;
}

pid_t shell_forget_stream(const FILE *stream)
{
	struct pipe_stream *entry, *previous = NULL;
	pid_t child;

	if (!load_relaxed(&pipe_streams) || thread_is_inside())
		return 0;
	pthread_mutex_lock(&lock);
	for (entry = pipe_streams; entry && entry->stream != stream; entry = entry->next)
		previous = entry;
	if (entry && previous)
		previous->next = entry->next;
	else if (entry)
		pipe_streams = entry->next;
	/* Until it is closed, a child that another thread starts must not get it. */
	if (entry)
		fcntl(stream->_fileno, F_SETFD, FD_CLOEXEC);
	pthread_mutex_unlock(&lock);
	child = entry ? entry->child : 0;
	free(entry);
	return child;
}

int shell_wait(pid_t child)
{
	int state, status;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	status = wait_for(child);
	pthread_setcancelstate(state, NULL);
	return status;
}

/* As in libc, either call closes either kind of stream. */
EXPORT int pclose(FILE *stream)
{
	return fclose(stream);
}

static bool may_run_command(const char *words, int flags)
{
	return !(flags & WRDE_NOCMD) && (strchr(words, '`') || strstr(words, "$("));
}

EXPORT int wordexp(const char *words, wordexp_t *result, int flags)
{
	struct hand_off hand_off;
	int error;

	if (!may_run_command(words, flags))
		return REAL(wordexp)(words, result, flags);
	if (hand_off_begin_spawn(&hand_off, NULL) || hand_off_in_place(&hand_off))
		error = WRDE_NOSPACE;
	else
		error = REAL(wordexp)(words, result, flags);
	KEEPING_ERRNO(hand_off_end(&hand_off));
	return error;
}
