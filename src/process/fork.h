/*
 * A fork gives every socket a second holder, so all are sealed first. The parent keeps its links
 * and reopens them once it is alone again; the child keeps only what is left to read.
 */
#pragma once

#include "base/compiler.h"

void fork_register(void);

/* Whether clone with these flags makes a process with its own memory and descriptors. */
bool fork_is_like(uint64_t clone_flags);

/* Bracket a fork that bypasses libc's handlers. */
void fork_prepare(void);
void fork_finish(bool in_child);
/* The same for a fork that leaves libc's locks as they were, so that no thread can be started. */
void fork_finish_bare(bool in_child);

/*
 * For a thread that is inside. If that is only because of a fork, this is a call by an older fork
 * handler, and the thread leaves so that the call can be served. Returns whether it did.
 */
__attribute__((cold)) bool fork_catch_up(void);
