/*
 * A further mapping of a ring, through which the application reads or fills it in place. It shows
 * the ring twice in a row, so that no piece wraps, and stays valid whatever becomes of the link.
 */
#pragma once

#include "base/compiler.h"

struct window {
	uint8_t *memory;
	size_t size;
	/* It shows a ring of the stream's present link, and where that lies. */
	bool current;
	const uint8_t *shows;
	/* It could not be mapped for this link. */
	bool failed;
	/* The application's piece of it, or NULL. */
	uint8_t *lent;
	size_t lent_size;
	/* Receiving only: the piece still takes up its room in the ring. */
	bool in_ring;
	/* Receiving only: its room was given back with no copy made. */
	bool exposed;
};
