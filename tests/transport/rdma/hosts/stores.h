/* Finds the cache lines that a function writes to, by making each of its stores fault. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct stores {
	size_t count;
	uintptr_t lines[256];
	uintptr_t writers[256]; /* the first instruction that wrote to each */
};

/*
 * Leaves out the thread's own stack and variables. For the main thread, with `stores` on its stack,
 * and no other threads but Shunt's, which are held still meanwhile.
 */
void stores_record(struct stores *stores, void (*function)(int), int argument);
bool stores_include(const struct stores *stores, uintptr_t line);
