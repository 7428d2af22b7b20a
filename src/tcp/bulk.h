/*
 * Copies large pieces into a ring that another core reads. Where the two share a cache, ordinary
 * stores are the quickest. Where they do not, each store first has to take its line from the
 * reader, and stores that go straight to memory are several times quicker. Threads move, so the
 * writer keeps timing both.
 */
#pragma once

#include "tcp/transfer.h"

#define BULK_SIZE ((size_t)16 * 1024)

struct bulk {
	/* Nanoseconds for BULK_SIZE bytes, through the cache and past it. 0 until tried. */
	uint32_t cost[2];
	uint32_t copies;
};

/* As cursor_read(). */
bool bulk_copy(struct bulk *bulk, struct cursor *cursor, uint8_t *to, size_t size);
