/* Compiler hints and the smallest helpers, shared by every layer. */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/kernel_compat.h"
#include "base/libc_compat.h"

#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define container_of(pointer, type, member) \
	((type *)(void *)((char *)(pointer)-offsetof(type, member)))

#define EXPORT __attribute__((visibility("default")))
#define NOINLINE __attribute__((noinline))
#define ALWAYS_INLINE inline __attribute__((always_inline))
/* Other TLS models allocate on first use, which a signal handler or an allocator cannot afford. */
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))

/* Two 64-byte lines, because processors prefetch them in pairs. */
#define CACHE_LINE 128
#define SMALLEST_PAGE ((size_t)4096)

#define load_relaxed(object) atomic_load_explicit(object, memory_order_relaxed)
#define load_acquire(object) atomic_load_explicit(object, memory_order_acquire)
#define store_relaxed(object, value) atomic_store_explicit(object, value, memory_order_relaxed)
#define store_release(object, value) atomic_store_explicit(object, value, memory_order_release)

static inline size_t min_size(size_t a, size_t b)
{
	return a < b ? a : b;
}

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
	return a > b ? a : b;
}

/* True of 0 too. */
static inline bool is_power_of_two(uint64_t number)
{
	return !(number & (number - 1));
}

/* Asks for a cache line in the state that a store needs. */
static inline void prefetch_for_write(const volatile void *address)
{
#if defined(__x86_64__)
	/* The builtin gives this only with -mprfchw, though every x86-64 accepts it. */
	__asm__ volatile("prefetchw %0" : : "m"(*(const volatile char *)address));
#else
	__builtin_prefetch((const void *)address, 1);
#endif
}

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("yield");
#endif
}
