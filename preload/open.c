/*
 * The calls that give out a descriptor of some other kind. If the table still has a socket on that
 * number, it was closed unseen, and must not get the new file's bytes.
 */
#include "wrap.h"

#include <dirent.h>

#include "process/adopt.h"
#include "process/descriptor.h"

union word {
	long number;
	int fd, *fds;
	FILE *stream;
	DIR *folder;
};

/* All of them take at most five arguments, in integer registers, so one type serves. */
typedef long (*opener)(long, long, long, long, long);

static void note_standard_replaced(bool replaced)
{
	for (int fd = STDIN_FILENO; replaced && fd <= STDERR_FILENO; fd++)
		descriptor_opened(fd);
}

static NOINLINE long open_with(long a, long b, long c, long d, long e, enum real_function function)
{
	const union word first = { a }, second = { b }, fourth = { d };
	union word result;

	control_settle();
	result.number = ((opener)real_get(function))(a, b, c, d, e);
	switch (function) {
#define X(name) case REAL_##name:
		STREAM_OPENERS(X)
#undef X
		if (result.stream)
			descriptor_opened(result.stream->_fileno);
		break;
	case REAL_opendir:
		if (result.folder)
			descriptor_reused(dirfd(result.folder));
		break;
	/* NOLINTBEGIN(clang-analyzer-core.NullDereference): the real call has written there. */
	case REAL_pipe:
	case REAL_pipe2:
	case REAL_socketpair:
		for (int i = 0; i < 2 && !result.fd; i++)
			descriptor_opened((function == REAL_socketpair ? fourth : first).fds[i]);
		break;
	case REAL_openpty:
		for (int i = 0; i < 2 && !result.fd; i++)
			descriptor_opened(*(i ? second : first).fds);
		break;
	case REAL_forkpty:
		if (result.fd > 0)
			descriptor_opened(*first.fds);
		note_standard_replaced(!result.fd);
		break;
	/* NOLINTEND(clang-analyzer-core.NullDereference) */
	case REAL_pidfd_getfd:
		KEEPING_ERRNO(adopt_descriptor(result.fd));
		break;
	case REAL_login_tty:
	case REAL_daemon:
		note_standard_replaced(!result.fd && (function == REAL_login_tty || !second.fd));
		break;
	default:
		descriptor_opened(result.fd);
	}
	return result.number;
}

#define X(name)                                                                         \
	EXPORT long wrap_##name(long a, long b, long c, long d, long e) __asm__(#name); \
	EXPORT long wrap_##name(long a, long b, long c, long d, long e)                 \
	{                                                                               \
		return open_with(a, b, c, d, e, REAL_##name);                           \
	}
OPENERS(X)
