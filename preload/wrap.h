/*
 * The wrappers are thin: they translate libc's arguments and errno, and leave decisions to
 * src/socket. Include this first.
 */
#pragma once

/* The fortified and 64-bit names are defined here as functions of their own. */
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS

#include <errno.h>

#include "base/clock.h"
#include "base/real.h"

/* Declares a function that libc's headers declare only under _FORTIFY_SOURCE, or not at all. */
#define WRAPPER(type, name, ...)       \
	EXPORT type name(__VA_ARGS__); \
	EXPORT type name(__VA_ARGS__)

/* Exports a wrapper under another of libc's names for the same function. */
#define ALSO_KNOWN_AS(name, other) \
	__asm__(".globl " #other "\n.type " #other ", %function\n.set " #other ", " #name)

/* NOLINTNEXTLINE(bugprone-reserved-identifier): libc's. */
_Noreturn void __chk_fail(void);

/* Turns a negative errno into libc's form. */
static inline long with_errno(long result)
{
	if (likely(result >= 0))
		return result;
	errno = (int)-result;
	return -1;
}

/* Runs a statement after a real call, whose errno must reach the application. */
#define KEEPING_ERRNO(statement)               \
	do {                                   \
		const int saved_errno = errno; \
		statement;                     \
		errno = saved_errno;           \
	} while (0)

/* Hides from the compiler that libc declares an argument never to be null: programs do pass it. */
#define MAYBE_NULL(pointer)                     \
	__extension__({                         \
		__auto_type hidden = (pointer); \
		__asm__("" : "+r"(hidden));     \
		hidden;                         \
	})

/* shell.c: before a stream closes. If this gives a child, the close ends by waiting for it. */
pid_t shell_forget_stream(const FILE *stream);
int shell_wait(pid_t child);
