/*
 * A mutex that is free when zeroed, and costs no atomic instruction in a single-threaded process.
 * Take it only between thread_enter() and thread_leave(), which keep signal handlers out.
 */
#pragma once

#include "base/single_threaded.h"

enum {
	LOCK_FREE,
	LOCK_HELD,
	LOCK_CONTENDED
};

struct lock {
	_Atomic uint32_t state;
};

/* Called now and then by a thread that waits for a lock. */
extern void (*lock_on_long_wait)(void);

/* The control thread waits for a lock. A spin that takes one at every turn should yield. */
extern _Atomic bool lock_is_wanted;

void lock_wait(struct lock *lock);
void lock_wake(struct lock *lock);

/* This and lock_drop_shared() spare a look, where the process is known to have threads. */
static inline bool lock_try_shared(struct lock *lock)
{
	uint32_t expected = LOCK_FREE;

	return atomic_compare_exchange_strong_explicit(&lock->state, &expected, LOCK_HELD,
						       memory_order_acquire, memory_order_relaxed);
}

static inline void lock_drop_shared(struct lock *lock)
{
	if (unlikely(atomic_exchange_explicit(&lock->state, LOCK_FREE, memory_order_release) ==
		     LOCK_CONTENDED))
		lock_wake(lock);
}

static inline bool lock_try(struct lock *lock)
{
	if (is_single_threaded() && load_relaxed(&lock->state) == LOCK_FREE) {
		store_relaxed(&lock->state, LOCK_HELD);
		return true;
	}
	return lock_try_shared(lock);
}

static inline void lock_take(struct lock *lock)
{
	if (unlikely(!lock_try(lock)))
		lock_wait(lock);
}

static inline void lock_drop(struct lock *lock)
{
	if (is_single_threaded())
		store_relaxed(&lock->state, LOCK_FREE);
	else
		lock_drop_shared(lock);
}

static inline bool lock_is_held(const struct lock *lock)
{
	return load_relaxed(&lock->state) != LOCK_FREE;
}

/* For a forked child, where the thread that held the lock does not exist. */
static inline void lock_reset(struct lock *lock)
{
	store_relaxed(&lock->state, LOCK_FREE);
}
