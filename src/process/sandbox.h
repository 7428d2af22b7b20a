/*
 * What a seccomp filter means for the fast paths. They go on under one that allows the calls that
 * they live by. Under any other, every socket moves to the kernel before the filter is in place.
 */
#pragma once

#include "base/seccomp.h"

/* At start-up: looks for a filter from before the exec, which cannot be read. */
void sandbox_start(void);

/* Bracket the installation of a filter, or of strict mode if it is NULL. */
void sandbox_before_filter(const struct sock_fprog *program);
void sandbox_after_filter(bool installed);
