/*
 * Marks the time that a thread spends inside Shunt. While inside, the wrappers pass its calls
 * straight to libc (so verbs and libconfig may make any), and the application's signal handlers are
 * put off until it leaves (so they may use sockets or longjmp).
 */
#pragma once

#include <pthread.h>
#include <signal.h>

#include "base/single_threaded.h"

/* In touched_kernel: it is still true, and kernel_epoch has moved for it. */
#define TOUCH_COUNTED 2

struct thread_state {
	volatile sig_atomic_t depth;
	/* The program has chosen asynchronous cancellation, which is put off inside too. */
	bool cancels_at_once;
	/* Signals that arrived inside, a bit each. They are pending and blocked until we leave. */
	_Atomic uint64_t deferred;
	/* The part of deferred that only Shunt keeps blocked. */
	_Atomic uint64_t masked;
	/* How often one of those has arrived again all the same. */
	volatile sig_atomic_t comebacks;
	/* One of the deferred signals has a handler without SA_RESTART. */
	volatile sig_atomic_t interrupted;
	/* Soft-iWARP writes to its TCP socket in the calling thread, without MSG_NOSIGNAL. */
	volatile bool drops_sigpipe;
	/* Set while the thread sleeps or is about to. Called from a signal handler. */
	void (*volatile wake)(void);
	/* The thread made a call that may have turned a kernel descriptor ready. */
	uint8_t touched_kernel; /* false, true or TOUCH_COUNTED */
	uint32_t kernel_epoch;
	/* It has written to a ring since it last found new bytes in one. */
	bool has_sent;
	/* It has woken a peer on this host since it last spun. */
	bool has_woken;
	/* It may be in a handler, or have left one by longjmp. */
	volatile bool is_handling;
	bool is_control; /* it is the control thread */
	/* It is in a call such as connect, which may as well do control work itself. */
	bool does_control;
};

extern THREAD_LOCAL struct thread_state this_thread;

__attribute__((cold)) void thread_defer_cancellation(void);
/* Lets through what was put off while the thread was inside. */
void thread_catch_up(void);

static inline bool thread_is_inside(void)
{
	return this_thread.depth != 0;
}

static inline bool thread_has_signal(void)
{
	return load_relaxed(&this_thread.deferred) != 0;
}

/* Differs from the last result if the thread has touched the kernel since. */
static inline uint32_t thread_kernel_epoch(void)
{
	if (unlikely(this_thread.touched_kernel == true)) {
		this_thread.touched_kernel = TOUCH_COUNTED;
		this_thread.kernel_epoch++;
	}
	return this_thread.kernel_epoch;
}

/* Makes the call a cancellation point. Only another thread could have asked for one. */
static inline void thread_allow_cancel(void)
{
	if (!is_single_threaded())
		pthread_testcancel();
}

static inline void thread_enter(void)
{
	if (unlikely(this_thread.cancels_at_once))
		thread_defer_cancellation();
	this_thread.depth++;
	atomic_signal_fence(memory_order_seq_cst);
}

/* Runs the handlers that were put off, and so may never return: hold nothing across it. */
static inline void thread_leave(void)
{
	atomic_signal_fence(memory_order_seq_cst);
	this_thread.depth--;
	atomic_signal_fence(memory_order_seq_cst);
	if (unlikely(thread_has_signal() || this_thread.cancels_at_once) && !thread_is_inside())
		thread_catch_up();
}

/* Called by a signal's trampoline when the thread is inside. False if the signal cannot wait. */
bool thread_defer_signal(int number, siginfo_t *info, ucontext_t *context, bool restarts);

/* The pid that owns this memory. It differs from getpid() in a vfork child. */
extern int process_id;

/* A seccomp filter forbids calls that the fast paths live by, or may for all we know. */
extern _Atomic bool process_is_sandboxed;

/* A vfork child shares the parent's memory but not its descriptors. Costs a system call. */
bool process_is_vfork_child(void);

/* Threads that Shunt has started for itself, and that have not ended. */
extern _Atomic unsigned int own_threads;

/* All of them, or 0 without /proc. */
unsigned int process_count_threads(void);
/* Whether /proc shows just one thread besides those. */
bool process_has_one_thread(void);
/* After pthread_exit() in main and the end of all others, the process waits for Shunt's own. */
bool process_has_only_own_threads(void);
