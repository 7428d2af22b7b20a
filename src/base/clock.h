/* The kernel's time, in nanoseconds. It is monotonic unless it says otherwise. */
#pragma once

#include <time.h>

#include "base/compiler.h"

#define MICROSECOND UINT64_C(1000)
#define MILLISECOND UINT64_C(1000000)
#define SECOND UINT64_C(1000000000)
#define FOREVER UINT64_MAX

static inline uint64_t clock_from_timespec(const struct timespec *time)
{
	if ((uint64_t)time->tv_sec >= FOREVER / SECOND - 1)
		return FOREVER;
	return (uint64_t)time->tv_sec * SECOND + (uint64_t)time->tv_nsec;
}

static inline bool clock_is_valid(const struct timespec *time)
{
	return time->tv_sec >= 0 && (uint64_t)time->tv_nsec < SECOND;
}

/* A negative timeout means none. */
static inline uint64_t clock_from_milliseconds(int milliseconds)
{
	return milliseconds < 0 ? FOREVER : (uint64_t)milliseconds * MILLISECOND;
}

static inline struct timespec clock_to_timespec(uint64_t time)
{
	return (struct timespec){ (time_t)(time / SECOND), (long)(time % SECOND) };
}

typedef int clock_function(clockid_t clock, struct timespec *time);

/* The vDSO's, since a library such as libfaketime may stand in front of libc's. */
extern _Atomic(clock_function *) clock_reader;

/* The time of day that such a library shows the program, or 0 if it sees the true one. */
uint64_t clock_faked(void);

static inline uint64_t clock_read(clockid_t clock)
{
	struct timespec now;
	clock_function *const read = load_relaxed(&clock_reader);

	read(clock, &now);
	return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static inline uint64_t clock_now(void)
{
	return clock_read(CLOCK_MONOTONIC);
}

/* A few times cheaper than clock_now(), and up to a scheduler tick behind it. */
static inline uint64_t clock_coarse(void)
{
	return clock_read(CLOCK_MONOTONIC_COARSE);
}

/* Unlike the others, it is the same in every time namespace, so processes can compare it. */
static inline uint64_t clock_wall(void)
{
	return clock_read(CLOCK_REALTIME);
}

/* Saturates at FOREVER. */
static inline uint64_t clock_add(uint64_t time, uint64_t duration)
{
	return duration > FOREVER - time ? FOREVER : time + duration;
}
