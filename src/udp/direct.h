/*
 * A reader that polls the device itself, with nothing queued, has the next datagram copied straight
 * from the packet to its buffer. Whatever is unusual goes through the queue.
 */
#pragma once

#include "base/thread.h"
#include "base/user_memory.h"
#include "udp/internal.h"

struct direct_read {
	struct dgram *dgram;
	const struct dgram_ring *ring; /* the queue's only one */
	struct msghdr *message;	       /* with one part */
	ssize_t size;		       /* the datagram's, or -EAGAIN until it has come */
};

/* The one that this thread is polling for, with its socket's receive lock. */
extern THREAD_LOCAL struct direct_read *direct_read;

/* False if the datagram is to be queued instead. */
static ALWAYS_INLINE bool direct_read_take(struct direct_read *read, const struct arrival *arrival,
					   const void *bytes, size_t size)
{
	struct msghdr *message = read->message;

	/* Another thread may have delivered an earlier one since this one last looked. */
	if (unlikely(size > message->msg_iov->iov_len || !dgram_ring_is_empty(read->ring) ||
		     !user_copy(message->msg_iov->iov_base, bytes, size) ||
		     (message->msg_name && !describe_source(read->dgram, message, arrival))))
		return false;
	read->size = (ssize_t)size;
	direct_read = NULL;
	return true;
}

/* NULL unless RDMA alone fills the queue, which is empty, and the kernel is thought to be so too.
 */
static ALWAYS_INLINE struct dgram_ring *direct_read_ring(const struct dgram *dgram)
{
	const struct dgram_receiver *receiver = &dgram->receiver;
	struct dgram_ring *ring;

	if (!dgram_has_device(dgram))
		return NULL;
	if (load_acquire(&dgram->queue.count) != 1 || receiver->choice || receiver->kernel_owed ||
	    receiver->asks_times || load_relaxed(&receiver->kernel_came_first) ||
	    load_relaxed(&dgram->kept_error) || !dgram->watch.active ||
	    socket_watch_suspects(&dgram->watch, POLLIN | POLLRDHUP | POLL_ALWAYS))
		return NULL;
	ring = dgram->queue.rings[0];
	/* After a closed one, the next datagram would be queued in another. */
	return ring->prefix_size && dgram_ring_is_open(ring) && !ring->inherited &&
			       dgram_ring_is_empty(ring)
		       ? ring
		       : NULL;
}

/* Polls once. Returns whether the read has its datagram. */
static ALWAYS_INLINE bool direct_read_poll(struct direct_read *read)
{
	direct_read = read;
	dgram_progress(read->dgram);
	direct_read = NULL;
	return read->size >= 0;
}
