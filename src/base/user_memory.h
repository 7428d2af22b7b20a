/*
 * Reads and writes through the application's pointers, which may be bad. A fault there ends the
 * access, so that the call can give EFAULT as the kernel does. None makes a system call, except a
 * thread's first, and none touches errno.
 */
#pragma once

#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>

#include "base/compiler.h"

/* The builtins save three words, where libc's take several times as long as a small copy. */
#if defined(__x86_64__)
typedef void *user_landing[5];
#define USER_SETJMP(landing) __builtin_setjmp(landing)
#define USER_LONGJMP(landing) __builtin_longjmp(landing, 1)
#else
typedef jmp_buf user_landing;
#define USER_SETJMP(landing) _setjmp(landing)
#define USER_LONGJMP(landing) _longjmp(landing, 1)
#endif

struct user_guard {
	/* Where a fault leads: during USER_ACCESS, and during USER_INSTRUCTIONS. */
	user_landing *landing;
	uintptr_t resume;
	/* Faults are caught, and this thread does not block them. */
	bool ready;
	/* The fault signals that the application has blocked and Shunt keeps unblocked. */
	uint16_t blocked;
};

extern THREAD_LOCAL struct user_guard user_guard;

__attribute__((cold)) void user_guard_prepare(void);

/* The whole body of a NOINLINE function that returns whether the statement met no fault. */
#define USER_ACCESS(statement)                             \
	do {                                               \
		user_landing landing;                      \
		if (unlikely(!user_guard.ready))           \
			user_guard_prepare();              \
		if (USER_SETJMP(landing))                  \
			return false;                      \
		user_guard.landing = &landing;             \
		atomic_signal_fence(memory_order_seq_cst); \
		statement;                                 \
		atomic_signal_fence(memory_order_seq_cst); \
		user_guard.landing = NULL;                 \
		return true;                               \
	} while (0)

bool user_copy_any(void *to, const void *from, size_t size);
bool user_touch_pages(const void *memory, size_t size, bool writes);

#if defined(__x86_64__)
/* A landing costs more than a small access does, so these only say where their label "fault" is. */
#define USER_INSTRUCTIONS(text, ...)                                         \
	__asm__ goto("leaq %l[fault](%%rip), %%r11\n"                        \
		     "movq %%r11, %[resume]\n" text "movq $0, %[resume]\n"   \
		     :                                                       \
		     : __VA_ARGS__, [resume] "m"(user_guard.resume)          \
		     : "r11", "xmm0", "xmm1", "xmm2", "xmm3", "cc", "memory" \
		     : fault)

#define COPY_ENDS(move, step, first, second)                                                    \
	USER_INSTRUCTIONS(move " (%1), " first "\n" move " -" step "(%1,%2), " second "\n" move \
			       " " first ", (%0)\n" move " " second ", -" step "(%0,%2)\n",     \
			  "r"(to), "r"(from), "r"(size))

/* From 4 to 64 bytes, as two halves that may overlap. */
static ALWAYS_INLINE bool user_copy_ends(void *to, const void *from, size_t size)
{
	if (size > 32)
		USER_INSTRUCTIONS("movups (%1), %%xmm0\n"
				  "movups 16(%1), %%xmm1\n"
				  "movups -32(%1,%2), %%xmm2\n"
				  "movups -16(%1,%2), %%xmm3\n"
				  "movups %%xmm0, (%0)\n"
				  "movups %%xmm1, 16(%0)\n"
				  "movups %%xmm2, -32(%0,%2)\n"
				  "movups %%xmm3, -16(%0,%2)\n",
				  "r"(to), "r"(from), "r"(size));
	else if (size >= 16)
		COPY_ENDS("movups", "16", "%%xmm0", "%%xmm1");
	else if (size >= 8)
		COPY_ENDS("movq", "8", "%%xmm0", "%%xmm1");
	else
		COPY_ENDS("movd", "4", "%%xmm0", "%%xmm1");
	return true;
fault:
	return false;
}

#define TOUCH_ENDS(operation, step)                                                    \
	USER_INSTRUCTIONS(operation " $0, (%0)\n" operation " $0, -" step "(%0,%1)\n", \
			  "r"(memory), "r"(size))

/* A load is held up by an earlier store that covers only a part of it. */
static ALWAYS_INLINE bool user_touch_ends(const void *memory, size_t size, bool writes)
{
	if (!writes)
		TOUCH_ENDS("cmpb", "1");
	else if (size >= 16)
		TOUCH_ENDS("orq", "8");
	else if (size >= 4)
		TOUCH_ENDS("orl", "4");
	else
		TOUCH_ENDS("orb", "1");
	return true;
fault:
	return false;
}
#endif

/* False after a fault, with some of the bytes copied. */
static ALWAYS_INLINE bool user_copy(void *to, const void *from, size_t size)
{
#if defined(__x86_64__)
	if (likely(size >= 4 && size <= 64 && user_guard.ready))
		return user_copy_ends(to, from, size);
#endif
	return user_copy_any(to, from, size);
}

static ALWAYS_INLINE bool user_touch(const void *memory, size_t size, bool writes)
{
#if defined(__x86_64__)
	if (likely(size && size <= SMALLEST_PAGE && user_guard.ready))
		return user_touch_ends(memory, size, writes);
#endif
	return user_touch_pages(memory, size, writes);
}

/* For arguments that are then used in place, such as a message header. Neither changes a byte. */
static ALWAYS_INLINE bool user_can_read(const void *memory, size_t size)
{
	return user_touch(memory, size, false);
}

static ALWAYS_INLINE bool user_can_write(void *memory, size_t size)
{
	return user_touch(memory, size, true);
}

/* For a signal handler. If the signal is a fault in an access, its return will end that access. */
bool user_guard_recover(int number, const siginfo_t *info, ucontext_t *context);

/*
 * Calls a function like sigprocmask(). The kernel kills a thread that faults with the signal
 * blocked, so a thread that has made an access only seems to block SIGSEGV and SIGBUS.
 */
int user_guard_set_mask(int (*set_mask)(int, const sigset_t *, sigset_t *), int how,
			const sigset_t *set, sigset_t *old);
