/*
 * Which path traffic took, by two witnesses: Shunt's own report, and the kernel's byte counts for
 * the socket. In the reference run the same checks demand that the kernel carried every byte.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "shunt.h"

struct traffic {
	uint64_t kernel_sent, kernel_received, fast_sent, fast_received;
};

/* A system call that no preloaded library sees. Returns a negative errno on failure. */
long kernel_call6(long number, long a, long b, long c, long d, long e, long f);
/* Keeps the number out of the code, where Shunt would take it as a warning for every case. */
extern const volatile long kernel_call_zero;
#define KERNEL_CALL_PAD(number, a, b, c, d, e, f, ...)                                        \
	kernel_call6(kernel_call_zero + (number), (long)(a), (long)(b), (long)(c), (long)(d), \
		     (long)(e), (long)(f))
#define KERNEL_CALL(...) KERNEL_CALL_PAD(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)

/* Totals for the socket so far. */
struct traffic traffic_of(int fd);

/* Exactly `size` bytes were sent since `before`, all of them on the path of this run. */
void traffic_check_sent(int fd, const struct traffic *before, uint64_t size);
/* Some bytes moved since `before`, and none that the kernel should not have seen. */
void traffic_check_path(int fd, const struct traffic *before);

struct shunt_status status_of(int fd);
/* Whether Shunt puts both directions on the path of this run. */
bool status_is_fast(int fd);
/* The socket is on the kernel for the reason so named. */
void status_check_reason(int fd, const char *reason);
/* It may be on any path, but not on the kernel for that reason. */
void status_check_reason_is_not(int fd, const char *reason);

/* Of the rings in shared memory that this process maps: how many bytes of their files exist, */
size_t rings_resident(void);
/* and whether the text is in any. */
bool rings_contain(const char *text);
