/*
 * A mirrored datagram comes twice, over RDMA and through the kernel, and the kernel's copy bears no
 * mark. So the two are matched by source and content, and whichever is read second is dropped.
 * Datagrams with equal content are counted, so repeats by the sender survive; a copy that one path
 * loses is made up for by the other.
 *
 * A lost copy must not be awaited for ever, or a later datagram with the same content would be
 * taken for it. A slow reader may come to a copy long after it arrived, so the wait is counted in
 * epochs, each of which ends only when the path that owes the copy is found empty.
 */
#pragma once

#include "transport/datagram.h"

struct dup_entry {
	uint64_t hash;
	uint32_t age, epoch;
	/* Copies that one path owes, since that epoch and since the one before. */
	uint32_t recent, old;
	bool kernel_owes;
};

struct dup_filter_epoch {
	uint32_t number, last_owed;
	uint32_t recent, old; /* as in an entry, for them all */
	uint64_t end;	      /* at the earliest, on the coarse clock */
};

#define DUP_SLOTS 64

/* Room for a datagram that is to be compared. Only what is used of it takes memory. */
struct dup_slot {
	struct sockaddr_in6 name;
	struct iovec part;
	alignas(struct cmsghdr) char control[320];
	uint8_t payload[DATAGRAM_MAX_SIZE + 1];
};

/* One that RDMA has brought straight to a read. It is hashed later, so as not to delay that. */
struct dup_deferred {
	struct endpoint source; /* with no port while there is none */
	size_t size;
	uint64_t time; /* on the coarse clock */
	uint8_t payload[DATAGRAM_MAX_SIZE];
};

struct dup_filter {
	size_t mapping_size, mask;
	uint32_t clock;
	struct dup_filter_epoch epochs[2]; /* RDMA's, then the kernel's */
	struct dup_deferred deferred;
	struct mmsghdr entries[DUP_SLOTS];
	struct dup_slot slots[DUP_SLOTS];
	struct dup_entry table[];
};

/* Sized for as many datagrams as a socket of that capacity holds. NULL when out of memory. */
struct dup_filter *dup_filter_create(uint32_t capacity);
void dup_filter_free(struct dup_filter *filter);

uint64_t dup_filter_hash(const struct endpoint *source, const void *payload, size_t size);
/* Whether the other path has already brought it. */
bool dup_filter_is_second(struct dup_filter *filter, uint64_t hash, bool from_kernel);
/* Notes a datagram that was given to the application, or dropped for being the second. */
void dup_filter_note(struct dup_filter *filter, uint64_t hash, bool from_kernel);
/* When it will be worth finding that path empty, or FOREVER if it owes nothing. */
uint64_t dup_filter_next_expiry(const struct dup_filter *filter, bool kernel);
/* The path had nothing to read at `now` or later. */
void dup_filter_found_empty(struct dup_filter *filter, bool kernel, uint64_t now);

/* How many copies that path owes. */
static inline uint32_t dup_filter_owed(const struct dup_filter *filter, bool kernel)
{
	return filter->epochs[kernel].recent + filter->epochs[kernel].old;
}
