/* A socket's path, for the application that owns it. */
#pragma once

#define SHUNT_BUILDING_LIBRARY
#include "base/compiler.h"
#include "shunt.h"

/* False if the descriptor is no socket that Shunt serves. */
bool status_read(int fd, struct shunt_status *status);

/* Returns 0 once TCP's next send will be fast, or a negative errno. A cancellation point. */
int status_await_fast(int fd, uint64_t timeout);
