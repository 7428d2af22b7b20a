/* The making of one work request: inline, since a small send is little more. Needs the lock. */
#pragma once

#include <arpa/inet.h>

#include "transport/rdma/rc/rc.h"

#define BYTES_PER_SIGNAL ((uint32_t)64 * 1024)

void rc_post_failed(struct rc *rc, int error);

/* `flags` need not say whether it is inline, nor ask for the completions that free the queue. */
static ALWAYS_INLINE void rc_post(struct rc *rc, enum ibv_wr_opcode opcode, unsigned int flags,
				  const void *local, uint32_t size, uint64_t remote)
{
	struct rc_sending *sending = &rc->sending;
	const struct rc_queues *queues = &rc->queues;
	struct ibv_send_wr *request = &sending->request;
	const uint32_t number = ++sending->posted;
	int error;

	sending->unsignalled_bytes += size;
	if (unlikely(flags & IBV_SEND_SIGNALED || sending->signal_next ||
		     number - sending->last_signalled >= queues->send_depth / 4 ||
		     sending->unsignalled_bytes >= BYTES_PER_SIGNAL)) {
		flags |= IBV_SEND_SIGNALED;
		sending->last_signalled = number;
		sending->unsignalled_bytes = 0;
		sending->signal_next = false;
		/* A completion tells how many requests, and how much of the ring, are done. */
		request->wr_id = rc->tx.told << 32 | number;
	}
	if (opcode != IBV_WR_RDMA_READ && size <= queues->inline_size)
		flags |= IBV_SEND_INLINE;
	sending->piece.addr = (uintptr_t)local;
	sending->piece.length = size;
	request->opcode = opcode;
	request->send_flags = flags;
	request->wr.rdma.remote_addr = remote;
	error = verbs_post_send(queues->qp, request, &sending->refused);
	if (unlikely(error))
		rc_post_failed(rc, error);
}

static inline uint64_t rc_credits(const struct rc *rc)
{
	return rc->sending.granted + rc->peer.quiet_receives - rc->sending.rung;
}

/* Takes a credit, and returns an immediate's word with what the peer has not been told yet. */
static ALWAYS_INLINE uint32_t rc_make_imm(struct rc *rc, uint64_t head)
{
	const uint64_t announced = load_relaxed(&rc->rx.announced_head);
	const uint64_t bytes = min_u64(head - announced, IMM_HEAD_MASK);
	uint32_t word = (uint32_t)bytes | (rc_credits(rc) == 1 ? IMM_LAST : 0);

	rc->sending.rung++;
	store_relaxed(&rc->rx.announced_head, announced + bytes);
	if (unlikely(rc->rx.reposted != rc->rx.announced_receives)) {
		const uint64_t receives =
			min_u64(rc->rx.reposted - rc->rx.announced_receives, IMM_RECEIVES_MASK);

		rc->rx.announced_receives += receives;
		word |= (uint32_t)receives << IMM_RECEIVES_SHIFT;
	}
	return word;
}

/*
 * Posts the bytes that were just committed, in the usual case: there are some, none wait before
 * them, they lie together, and a credit is left over. Otherwise does nothing and returns false.
 */
static ALWAYS_INLINE bool rc_post_at_once(struct rc *rc, uint64_t start, size_t size)
{
	const struct ring *ring = &rc->link.tx;
	const uint64_t offset = start & (ring->size - 1);
	const uint64_t head = load_acquire(&rc->link.rx.control->head);

	if (unlikely(rc->tx.told != start || size - 1 >= BYTES_PER_SIGNAL ||
		     offset + size > ring->size || rc->queues.iwarp || rc_credits(rc) <= 1 ||
		     rc_send_queue_is_half_full(rc)))
		return false;
	rc->tx.told = rc->tx.sent = start + size;
	rc->sending.request.imm_data = htonl(rc_make_imm(rc, head));
	rc_post(rc, IBV_WR_RDMA_WRITE_WITH_IMM, 0, ring->data + offset, (uint32_t)size,
		rc->queues.peer.address + offset);
	return true;
}
