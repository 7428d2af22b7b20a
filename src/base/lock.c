#include "base/lock.h"

#include <linux/futex.h>

#include "base/clock.h"
#include "base/sys.h"
#include "base/thread.h"

/* Locks are held for a copy or a system call, so a short spin usually outlasts the holder. */
#define SPINS_BEFORE_SLEEP 200
#define YIELDS_BEFORE_SLEEP 1000

void (*lock_on_long_wait)(void);
_Atomic bool lock_is_wanted;

static bool spin_for(struct lock *lock)
{
	for (int spin = 0; spin < SPINS_BEFORE_SLEEP; spin++) {
		if (!lock_is_held(lock) && lock_try(lock))
			return true;
		cpu_relax();
	}
	return false;
}

/* By the time that a sleeper had woken, a spinning holder would have the lock again. */
static bool ask_for(struct lock *lock)
{
	bool has_it = false;

	store_relaxed(&lock_is_wanted, true);
	for (int turn = 0; turn < YIELDS_BEFORE_SLEEP && !has_it; turn++) {
		sys_call(SYS_sched_yield);
		has_it = spin_for(lock);
	}
	store_relaxed(&lock_is_wanted, false);
	return has_it;
}

void lock_wait(struct lock *lock)
{
	uint64_t patience = MILLISECOND;

	if (spin_for(lock) || (this_thread.is_control && ask_for(lock)))
		return;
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
