#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "harness/harness.h"

/* After this many turns a wait is worth a line in the output of a case that hangs. */
#define AWAIT_TURNS_BEFORE_NOTE 1000

/* Every program that is made with the harness has this file. */
__attribute__((constructor)) static void start(void)
{
	libc_check();
}

void case_fail_at(const char *file, int line, const char *format, ...)
{
	va_list arguments;
	char text[1024];

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	fprintf(stderr, "%s:%d: Failure in process %d\n%s\n", file, line, getpid(), text);
	case_abandon();
}

void case_skip(const char *why)
{
	fprintf(stderr, "%s\n", why);
	_exit(CASE_SKIPPED);
}

void check_equal(long long actual, long long expected, const char *text, const char *file, int line)
{
	if (actual != expected)
		case_fail_at(file, line, "%s is %lld, not %lld (errno: %s)", text, actual, expected,
			     strerror(errno));
}

int check_call(long result, const char *text, const char *file, int line)
{
	if (result < 0)
		case_fail_at(file, line, "%s: %s", text, strerror(errno));
	return (int)result;
}

void await_pause(unsigned int turn, const char *text, const char *file, int line)
{
	if (turn == AWAIT_TURNS_BEFORE_NOTE)
		fprintf(stderr, "%s:%d: still waiting for %s\n", file, line, text);
	usleep(turn < 10 ? 100 : 2000);
}
