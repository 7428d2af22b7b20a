#include "base/user_memory.h"

#include <errno.h>
#include <string.h>

#include "base/signals.h"
#include "base/sys.h"
#include "base/thread.h"

#define FAULTS (SIGNAL_BIT(SIGSEGV) | SIGNAL_BIT(SIGBUS))

THREAD_LOCAL struct user_guard user_guard;

void user_guard_prepare(void)
{
	const uint64_t faults = FAULTS;
	uint64_t mask = 0;

	/* A vfork child has handlers and a mask of its own, but its parent's memory. */
	if (process_is_sandboxed || process_is_vfork_child())
		return;
	signals_catch(FAULTS);
	sys_call(SYS_rt_sigprocmask, SIG_UNBLOCK, &faults, &mask, SYS_SIGSET_SIZE);
	user_guard.blocked |= (uint16_t)(mask & FAULTS);
	user_guard.ready = true;
}

static _Noreturn void land(void)
{
	user_landing *landing = user_guard.landing;

	user_guard.landing = NULL;
	USER_LONGJMP(*landing);
}

/* The handler returns, rather than jumps, so that the kernel restores the mask and the stack. */
bool user_guard_recover(int number, const siginfo_t *info, ucontext_t *context)
{
	if ((!user_guard.landing && !user_guard.resume) || !(SIGNAL_BIT(number) & FAULTS) ||
	    info->si_code <= 0)
		return false;
#if defined(__x86_64__)
	if (user_guard.resume) {
		context->uc_mcontext.gregs[REG_RIP] = (greg_t)user_guard.resume;
		user_guard.resume = 0;
		return true;
	}
	/* As a call would leave it. */
	context->uc_mcontext.gregs[REG_RSP] = (context->uc_mcontext.gregs[REG_RSP] & -16) - 8;
	context->uc_mcontext.gregs[REG_RIP] = (greg_t)land;
#else
	context->uc_mcontext.pc = (uintptr_t)land;
#endif
	return true;
}

__attribute__((no_sanitize("nonnull-attribute"))) NOINLINE bool
user_copy_any(void *to, const void *from, size_t size)
{
	USER_ACCESS(memcpy(to, from, size));
}

/* A sanitizer would take these for the application's own accesses. */
__attribute__((no_sanitize("address", "thread", "undefined"))) static inline void
touch_pages(volatile char *memory, size_t size, bool writes)
{
	for (size_t at = 0; at < size;
	     at += SMALLEST_PAGE - ((uintptr_t)memory + at) % SMALLEST_PAGE) {
		const char byte = memory[at];

		if (writes)
			memory[at] = byte;
	}
}

NOINLINE bool user_touch_pages(const void *memory, size_t size, bool writes)
{
	USER_ACCESS(touch_pages((char *)memory, size, writes));
}

static uint64_t *first_word(sigset_t *set)
{
	return (uint64_t *)(void *)set;
}

int user_guard_set_mask(int (*set_mask)(int, const sigset_t *, sigset_t *), int how,
			const sigset_t *set, sigset_t *old)
{
	const uint16_t before = user_guard.blocked;
	uint16_t named = 0;
	sigset_t allowed;
	int result;

	if (set) {
		allowed = *set;
		named = (uint16_t)(*first_word(&allowed) & FAULTS);
		if (user_guard.ready && how != SIG_UNBLOCK)
			*first_word(&allowed) &= ~FAULTS;
	}
	result = set_mask(how, set ? &allowed : NULL, old);
	if (result)
		return result;
	if (old)
		*first_word(old) |= before;
	if (set)
		user_guard.blocked =
			(uint16_t)((how == SIG_SETMASK ? 0 : before & ~named) |
				   (user_guard.ready && how != SIG_UNBLOCK ? named : 0));
	return 0;
}
