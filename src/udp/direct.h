/*
 * A reader that polls the device itself, with nothing queued, has the next datagram copied straight
 * from the packet to its buffer. Whatever is unusual goes through the queue.
 */
#pragma once

#include <errno.h>

#include "base/thread.h"
#include "base/user_memory.h"
#include "udp/dup_filter.h"
#include "udp/internal.h"

struct direct_read {
	struct dgram *dgram;
	/* The tail of the queue's only ring, and what it was while that was empty. */
	const _Atomic uint64_t *tail;
	uint64_t empty_tail;
	struct iovec part;
	struct msghdr *named;	       /* or NULL, if no address is wanted */
	struct dup_deferred *deferred; /* or NULL, if no mirrored datagram is to be taken */
	ssize_t size;		       /* the datagram's, or -EAGAIN until it has come */
};

/* The one that this thread is polling for, with its socket's receive lock. */
extern THREAD_LOCAL struct direct_read *direct_read;

/* Another thread may deliver a datagram at any time. */
static ALWAYS_INLINE bool direct_read_is_first(const struct direct_read *read)
{
	return load_acquire(read->tail) == read->empty_tail;
}

/* False if the datagram is to be queued instead. */
static ALWAYS_INLINE bool direct_read_take(struct direct_read *read, const struct arrival *arrival,
					   const void *bytes, size_t size, bool is_mirrored)
{
	struct dup_deferred *deferred = read->deferred;

	if (unlikely((is_mirrored && !deferred) || size > read->part.iov_len ||
		     !direct_read_is_first(read) || !user_copy(read->part.iov_base, bytes, size) ||
		     (read->named && !describe_source(read->dgram, read->named, arrival))))
		return false;
	read->size = (ssize_t)size;
	direct_read = NULL;
	if (tap_is_on())
		dgram_tap_direct_read(read->dgram, arrival, &read->part, size);
	if (is_mirrored) {
		deferred->source = arrival->flow.remote;
		deferred->size = size;
		memcpy(deferred->payload, bytes, size);
	}
	return true;
}

/* While RDMA owes none, none that it brings can be a duplicate. */
static inline bool takes_mirrored(const struct dgram_receiver *receiver)
{
	return receiver->dup_filter && !receiver->ignores_mirrored &&
	       !receiver->copies.checks_left && !dup_filter_owed(receiver->dup_filter, false);
}

/*
 * For a message with one part. False unless RDMA alone fills the queue, which is empty, and the
 * kernel is thought to be so too, apart from copies.
 */
static ALWAYS_INLINE bool direct_read_begin(struct direct_read *read, struct dgram *dgram,
					    struct msghdr *message)
{
	const struct dgram_receiver *receiver = &dgram->receiver;
	struct dup_filter *dup_filter = receiver->dup_filter;
	const struct dgram_ring *ring;

	if (!dgram_has_device(dgram))
		return false;
	if (load_acquire(&dgram->queue.count) != 1 || receiver->choice || receiver->kernel_owed ||
	    receiver->asks_times || load_relaxed(&receiver->kernel_came_first) ||
	    load_relaxed(&dgram->kept_error) || !dgram->watch.active ||
	    socket_watch_suspects(&dgram->watch, POLLRDHUP | POLL_ALWAYS))
		return false;
	if (dup_filter ? !copies_allow_direct_read(dgram)
		       : socket_watch_suspects(&dgram->watch, POLLIN))
		return false;
	ring = dgram->queue.rings[0];
	*read = (struct direct_read){ .dgram = dgram,
				      .tail = &ring->control->tail,
				      .empty_tail = load_acquire(&ring->control->tail),
				      .part = *message->msg_iov,
				      .named = message->msg_name ? message : NULL,
				      .deferred = takes_mirrored(receiver) ? &dup_filter->deferred
									   : NULL,
				      .size = -EAGAIN };
	/* After a closed one, the next datagram would be queued in another. */
	return ring->prefix_size && dgram_ring_is_open(ring) && !ring->inherited &&
	       dgram_ring_is_empty(ring);
}

/* Polls once. Returns whether the read has its datagram. */
static ALWAYS_INLINE bool direct_read_poll(struct direct_read *read)
{
	direct_read = read;
	dgram_progress(read->dgram);
	direct_read = NULL;
	return read->size >= 0;
}
