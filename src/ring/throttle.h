/*
 * Holds back a sender of datagrams whose receiver lags. A send through the kernel takes
 * microseconds, and programs rely on that: a receiver that keeps up there would lose most of a
 * burst from a sender that is many times faster. So while the receiver lags, each datagram takes
 * about as long as the kernel's would. A receiver that has been reading earns a longer wait.
 */
#pragma once

#include "base/clock.h"

/* So that a receiver that stops reading has soon used up what it earned. */
#define THROTTLE_MAX_CREDIT 2048

struct throttle {
	uint32_t credit; /* longer waits */
};

static inline void throttle_earn(struct throttle *throttle, uint64_t datagrams_read)
{
	throttle->credit =
		(uint32_t)min_u64(throttle->credit + datagrams_read, THROTTLE_MAX_CREDIT);
}

/* Whether to go on waiting after a datagram of that size. */
static inline bool throttle_holds(const struct throttle *throttle, size_t size, uint64_t waited)
{
	const uint64_t kernel_time = 2 * MICROSECOND + size / 4;

	return waited < (throttle->credit ? 5 : 1) * kernel_time;
}

/* Ends a wait. */
static inline void throttle_charge(struct throttle *throttle, size_t size, uint64_t waited)
{
	if (throttle->credit && !throttle_holds(&(struct throttle){ 0 }, size, waited))
		throttle->credit--;
}
