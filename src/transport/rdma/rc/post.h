/* The making of one work request: inline, since a small send is little more. Needs the lock. */
#pragma once

#include <arpa/inet.h>

#include "transport/rdma/rc/rc.h"

#define BYTES_PER_SIGNAL ((uint32_t)64 * 1024)

void rc_post_failed(struct rc *rc, int error);

static ALWAYS_INLINE bool rc_signal_is_due(const struct rc *rc)
{
	const struct rc_sending *sending = &rc->sending;

	return sending->signal_next ||
	       sending->posted + 1 - sending->last_signalled >= rc->queues.send_depth / 4 ||
	       sending->unsignalled_bytes >= BYTES_PER_SIGNAL;
}

/* The request lacks only its id and flags. The caller has decided whether it is signalled. */
static ALWAYS_INLINE void rc_post(struct rc *rc, struct ibv_send_wr *request, unsigned int flags,
				  uint32_t size, uint64_t told)
{
	struct rc_sending *sending = &rc->sending;
	int error;

	/* A completion tells how many requests, and how much of the ring, are done. */
	request->wr_id = told << 32 | ++sending->posted;
	request->send_flags = flags;
	error = verbs_post_send(rc->queues.qp.handle, request, &sending->refused);
	sending->ready_size = 0;
	sending->unsignalled_bytes += size;
	if (unlikely(request->send_flags & IBV_SEND_SIGNALED)) {
		sending->last_signalled = sending->posted;
		sending->unsignalled_bytes = 0;
		sending->signal_next = false;
	}
	if (unlikely(error))
		rc_post_failed(rc, error);
}

static ALWAYS_INLINE unsigned int rc_inline_flag(const struct rc *rc, uint32_t size)
{
	return size <= rc->queues.qp.inline_size ? IBV_SEND_INLINE : 0;
}

/* Points the request for ring bytes at those that lie at that offset. */
static ALWAYS_INLINE struct ibv_send_wr *rc_aim(struct rc *rc, uint64_t offset, uint32_t size)
{
	struct rc_sending *sending = &rc->sending;

	sending->piece.addr = (uintptr_t)rc->link.tx.data + offset;
	sending->piece.length = size;
	sending->request.wr.rdma.remote_addr = sending->remote_ring + offset;
	return &sending->request;
}

/* Takes a credit, and returns an immediate's word with what the peer has not been told yet. */
static ALWAYS_INLINE uint32_t rc_make_imm(struct rc *rc, uint64_t head)
{
	const uint64_t announced = load_relaxed(&rc->rx.announced_head);
	const uint64_t bytes = min_u64(head - announced, IMM_HEAD_MASK);
	uint32_t word = (uint32_t)bytes;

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
 * Readies the request for the next commit, in the usual case: it may commit, no bytes wait, and
 * there is a credit. This is done beforehand, so that it adds nothing to that message's latency.
 */
static ALWAYS_INLINE void rc_ready_post(struct rc *rc)
{
	struct rc_sending *sending = &rc->sending;
	const uint64_t offset = rc->tx.committed & (rc->link.tx.size - 1);

	sending->ready_size = 0;
	if (unlikely(!rc_may_commit(rc) || rc->tx.told != rc->tx.committed || rc->queues.iwarp ||
		     !rc_credits(rc) || rc_send_queue_is_half_full(rc)))
		return;
	rc_aim(rc, offset, 0)->opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
	sending->ready_flags = rc_signal_is_due(rc) ? IBV_SEND_SIGNALED : 0;
	sending->ready_size = (uint32_t)min_u64(rc->link.tx.size - offset, BYTES_PER_SIGNAL - 1);
}

/* Posts the bytes up to that tail, which are no more than ready_size. */
static ALWAYS_INLINE void rc_post_ready(struct rc *rc, uint32_t size, uint64_t tail)
{
	struct rc_sending *sending = &rc->sending;

	sending->piece.length = size;
	sending->request.imm_data =
		htonl(rc_make_imm(rc, load_acquire(&rc->link.rx.control->head)));
	rc->tx.told = rc->tx.sent = tail;
	rc_post(rc, &sending->request, sending->ready_flags | rc_inline_flag(rc, size), size, tail);
}
