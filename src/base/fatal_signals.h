/*
 * A signal's default action ends a process at once, and with it the sends that its RDMA device has
 * yet to make. While that can happen, Shunt catches those signals, finishes, and then dies of them.
 */
#pragma once

#include <signal.h>
#include <stdint.h>

/* Like atexit(), for one function. It is called from a signal handler, outside Shunt. */
void fatal_signals_at_death(void (*finish)(void));
/* The same for a process that is likely to die at once, but may go on as if nothing had happened.
 */
void fatal_signals_at_abort(void (*prepare)(void));

/* A process that has not finished within `patience` of such a signal is killed. */
void fatal_signals_catch(uint64_t patience);
void fatal_signals_release(void);

/* These are for the trampolines. */

/* The process is going to die, although the signal may have to wait until the thread leaves. */
void fatal_signals_expect_death(void);
void fatal_signals_finish(void);
/* A handler of SIGABRT has returned: to raise(), or to abort(), which ends the process unseen. */
void fatal_signals_expect_abort(void);
/* The default action follows the handler's return, in the context where the signal arrived. */
void fatal_signals_resend(int number, siginfo_t *info, ucontext_t *context);
