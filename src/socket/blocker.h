/* The causes that keep a socket, or one direction of it, on the kernel. */
#pragma once

#include "stats/reason.h"

/* X(blocker, the reason that reports it). Of several, the first is reported. */
#define BLOCKERS(X)                       \
	X(BAD_CONFIG, BAD_CONFIG)         \
	X(SANDBOX, SANDBOX)               \
	X(SANITIZER, SANITIZER)           \
	X(UNSEEN_CALLS, UNSEEN_CALLS)     \
	X(IO_URING, IO_URING)             \
	X(EXIT, SHUTDOWN)                 \
	X(NO_DESCRIPTORS, NO_DESCRIPTORS) \
	X(STDIO, STDIO)                   \
	X(SOCKET_OPTION, SOCKET_OPTION)   \
	X(NO_MEMORY, NO_MEMORY)           \
	X(URGENT_DATA, URGENT_DATA)       \
	X(KERNEL_CALL, KERNEL_CALL)       \
	X(SHUTDOWN, SHUTDOWN)             \
	X(DISABLED, DISABLED)             \
	X(CREDENTIALS, CREDENTIALS)       \
	X(HANDED_OFF, HANDED_OFF)         \
	X(SHARED, SHARED)                 \
	X(REQUESTED, REQUESTED)

enum {
#define X(blocker, reason) BLOCKER_BIT_##blocker,
	BLOCKERS(X)
#undef X
	BLOCKER_COUNT
};

/* A set of them is a uint32_t. */
enum blocker {
	BLOCKER_NONE,
#define X(blocker, reason) BLOCKER_##blocker = 1 << BLOCKER_BIT_##blocker,
	BLOCKERS(X)
#undef X
};

/* Another process holds the socket, or may. */
#define BLOCKERS_HOLDERS ((uint32_t)(BLOCKER_HANDED_OFF | BLOCKER_SHARED))
#define BLOCKERS_ENDING ((uint32_t)(BLOCKER_EXIT | BLOCKER_SHUTDOWN))

/* REASON_NONE for an empty set. */
enum reason blockers_reason(uint32_t blockers);

/* What concerns a whole process. */
enum blocker_scope {
	SCOPE_SOCKETS, /* every socket, from its next review on */
	SCOPE_DEVICES, /* only the transports that use a device */
	SCOPE_COUNT
};

extern _Atomic uint32_t scope_blockers[SCOPE_COUNT];

/* Each cause adds its own, and may remove only that. Safe in a signal handler. */
void blocker_add(enum blocker_scope scope, enum blocker blocker);
void blocker_remove(enum blocker_scope scope, enum blocker blocker);

static inline uint32_t process_blockers(void)
{
	return scope_blockers[SCOPE_SOCKETS];
}

static inline uint32_t device_blockers(void)
{
	return scope_blockers[SCOPE_DEVICES];
}
