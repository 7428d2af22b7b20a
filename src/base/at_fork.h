/* Each file resets its own state in a forked child. The linker gathers the functions. */
#pragma once

/*
 * Runs in the child, which has one thread, after Shunt's descriptors have closed and before its
 * files are inherited. The order is not defined. It must not touch what the parent still uses.
 */
#define AT_FORK(function) \
	static void (*function##_entry)(void) __attribute__((used, section("at_fork"))) = function

void at_fork_run(void);
