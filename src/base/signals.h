/*
 * Puts a trampoline in front of the application's signal handlers. It runs them at once, unless the
 * thread is inside Shunt: then they wait until it leaves, and a spin or sleep ends as a system call
 * would.
 */
#pragma once

#include <signal.h>
#include <stdint.h>

#define SIGNAL_BIT(number) (UINT64_C(1) << ((number)-1))

/* As sigaction(), with errno. The application never sees the trampoline. */
int signals_set_action(int number, const struct sigaction *action, struct sigaction *old);

/* Calls one of libc's signal() forms, which bypass sigaction(), and takes over its handler. */
sighandler_t signals_set_handler(sighandler_t (*set)(int, sighandler_t), int number,
				 sighandler_t handler);

/*
 * These signals, a bit each, get a trampoline in place of their default action too, which must be
 * to end the process. See user_memory.h and fatal_signals.h for what it does.
 */
void signals_catch(uint64_t signals);
void signals_release(uint64_t signals);
