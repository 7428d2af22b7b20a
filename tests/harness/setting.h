/* What tests/run tells a test program, through the SHUNT_TEST_* variables. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "shunt.h"

/* The path that connections must take in this run: SHUNT_TEST_PATH. */
enum shunt_path test_path(void);

/* False in the reference run, where nothing is preloaded. */
bool test_has_shunt(void);

/* Whether this is a guest of the lab with Soft-iWARP for its fabric. */
bool test_has_soft_iwarp(void);

/* Divides a size or count by SHUNT_TEST_SLOWDOWN, for emulated machines. Never gives 0. */
size_t test_scaled(size_t amount);

/* The value of a numeric variable, or the fallback if it is not set. */
unsigned long test_number(const char *variable, unsigned long fallback);

/* The path of a file in the build's tests/ folder. Valid until the next call. */
const char *test_file(const char *name);

/* Whether a sanitizer is built in, which keeps freed memory and makes system calls of its own. */
bool test_is_sanitized(void);
