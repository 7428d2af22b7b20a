/* The application's side of one send or receive call, and how far the call has got. */
#pragma once

#include <string.h>
#include <sys/types.h>
#include <sys/uio.h>

#include "base/user_memory.h"
#include "socket/stamping.h"

/* The most that Linux moves in one call. */
#define TRANSFER_MAX ((size_t)0x7ffff000)
#define TRANSFER_SLICE_PARTS 32

struct cursor {
	const struct iovec *part;
	size_t skip;
};

/* Among a transfer's stamps: they take the place of the socket's. */
#define TRANSFER_OWN_STAMPS (1U << 31)

/* When the last byte of a receive came, and how the socket wants to be told. */
struct receipt_stamp {
	struct arrival_time time;
	struct stamping stamping;
};

struct transfer {
	const struct iovec *parts;
	struct cursor next;
	size_t size, done;
	int flags; /* MSG_* */
	/* For sendfile, which has no parts. Otherwise -1. */
	int file;
	off_t file_offset;
	/* A receive that may leave the bytes in the ring stores their address here. */
	const void **in_place;
	struct receipt_stamp *receipt; /* or NULL */
	uint32_t stamps;	       /* from a send's control data */
	/* The key of its last byte and when that went, while a stamp is owed for it; else 0. */
	uint32_t key;
	uint64_t sent_at;
};

static inline struct transfer transfer_of_parts(const struct iovec *parts, size_t size, int flags)
{
	return (struct transfer){ .parts = parts,
				  .next = { parts, 0 },
				  .size = min_size(size, TRANSFER_MAX),
				  .flags = flags,
				  .file = -1 };
}

static inline size_t transfer_left(const struct transfer *transfer)
{
	return transfer->size - transfer->done;
}

static inline void transfer_rewind(struct transfer *transfer)
{
	transfer->next = (struct cursor){ transfer->parts, 0 };
	transfer->done = 0;
}

/* Steps over the next run of at most *size bytes, and shortens *size to its length. */
static inline char *cursor_take(struct cursor *cursor, size_t *size)
{
	char *start;

	while (unlikely(cursor->skip == cursor->part->iov_len)) {
		cursor->part++;
		cursor->skip = 0;
	}
	start = (char *)cursor->part->iov_base + cursor->skip;
	*size = min_size(*size, cursor->part->iov_len - cursor->skip);
	cursor->skip += *size;
	return start;
}

/* These two are false at a bad buffer, and leave the cursor anywhere. */
static inline bool cursor_read(struct cursor *cursor, uint8_t *to, size_t size)
{
	for (size_t run; (run = size) != 0; to += run, size -= run) {
		const char *from = cursor_take(cursor, &run);

		if (unlikely(!user_copy(to, from, run)))
			return false;
	}
	return true;
}

static inline bool cursor_write(struct cursor *cursor, const uint8_t *from, size_t size)
{
	for (size_t run; (run = size) != 0; from += run, size -= run) {
		char *to = cursor_take(cursor, &run);

		if (unlikely(!user_copy(to, from, run)))
			return false;
	}
	return true;
}

static inline bool cursor_can_write(struct cursor cursor, size_t size)
{
	for (size_t run; (run = size) != 0; size -= run) {
		char *to = cursor_take(&cursor, &run);

		if (!user_can_write(to, run))
			return false;
	}
	return true;
}

static inline void transfer_advance(struct transfer *transfer, size_t size)
{
	transfer->done += size;
	for (size_t run; transfer->parts && (run = size) != 0; size -= run)
		cursor_take(&transfer->next, &run);
}

/* Describes up to *size bytes from the cursor on, and shortens *size to what fitted. */
static inline size_t cursor_slice(struct cursor cursor, size_t *size,
				  struct iovec slice[TRANSFER_SLICE_PARTS])
{
	size_t count = 0, left = *size;

	for (; left && count < TRANSFER_SLICE_PARTS; left -= slice[count++].iov_len) {
		slice[count].iov_len = left;
		slice[count].iov_base = cursor_take(&cursor, &slice[count].iov_len);
	}
	*size -= left;
	return count;
}
