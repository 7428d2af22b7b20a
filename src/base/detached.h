/* Processes of Shunt's own: bare copies of the application, which may outlive it. */
#pragma once

#include "base/compiler.h"

/*
 * Runs the function in a grandchild whose parent ends without a signal, so that the application's
 * wait() and SIGCHLD handler meet neither. It has a session of its own, and its signals stay
 * blocked: those that end the application must not take its work along. By the time that this
 * returns, it has only the given descriptors, and of the files that are mapped shared, only Shunt's
 * memory files and anonymous ones. Returns 0 or a negative errno.
 */
int detached_start(const char *name, void (*run)(void *context), void *context, const int *fds,
		   size_t count);
