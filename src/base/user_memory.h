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

/* False after a fault, with some of the bytes copied. */
bool user_copy(void *to, const void *from, size_t size);

/* For arguments that are then used in place, such as a message header. Neither changes a byte. */
bool user_can_read(const void *memory, size_t size);
bool user_can_write(void *memory, size_t size);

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
	/* Where a fault leads, during an access. */
	user_landing *landing;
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

/* For a signal handler. If the signal is a fault in an access, its return will end that access. */
bool user_guard_recover(int number, const siginfo_t *info, ucontext_t *context);

/*
 * Calls a function like sigprocmask(). The kernel kills a thread that faults with the signal
 * blocked, so a thread that has made an access only seems to block SIGSEGV and SIGBUS.
 */
int user_guard_set_mask(int (*set_mask)(int, const sigset_t *, sigset_t *), int how,
			const sigset_t *set, sigset_t *old);
