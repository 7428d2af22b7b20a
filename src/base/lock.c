#include "base/lock.h"

#include <linux/futex.h>

#include "base/clock.h"
#include "base/sys.h"

/* Locks are held for a copy or a system call, so a short spin usually outlasts the holder. */
#define SPINS_BEFORE_SLEEP 200

void (*lock_on_long_wait)(void);

void lock_wait(struct lock *lock)
{
	uint64_t patience = MILLISECOND;

	for (int spin = 0; spin < SPINS_BEFORE_SLEEP; spin++) {
		if (load_relaxed(&lock->state) == LOCK_FREE && lock_try(lock))
			return;
		cpu_relax();
	}
	while (atomic_exchange_explicit(&lock->state, LOCK_CONTENDED, memory_order_acquire) !=
	       LOCK_FREE) {
		const struct timespec timeout = clock_to_timespec(patience);

		if (sys_call(SYS_futex, &lock->state, FUTEX_WAIT_PRIVATE, LOCK_CONTENDED,
			     &timeout) &&
		    lock_on_long_wait)
			lock_on_long_wait();
		/* A seccomp filter that is installed meanwhile may forbid the call that wakes us.
		 */
		patience = min_u64(patience + patience / 4, SECOND);
	}
}

void lock_wake(struct lock *lock)
{
	sys_call(SYS_futex, &lock->state, FUTEX_WAKE_PRIVATE, 1);
}
