/*
 * A socket's error queue while some of its sends do not pass the kernel. It holds their transmit
 * stamps, behind what it has taken over from the kernel's own queue. Its lock is a leaf.
 */
#pragma once

#include "base/endpoint.h"
#include "base/lock.h"
#include "ring/datagram.h"
#include "socket/stamping.h"

/* The kernel's keys leave out what went by a fast path. From `from` on they lack `offset`. */
struct key_shift {
	uint32_t from, offset;
	bool hides; /* these are for bytes that Shunt sent */
};

struct error_queue {
	struct lock lock;
	_Atomic bool is_used; /* the socket has asked for stamps */
	_Atomic uint32_t count, edges;
	uint8_t *memory;
	size_t size, head, tail, limit;
	/* The newest first. Only a stamp that comes late needs an older one. */
	struct key_shift shifts[4];
	_Atomic uint32_t keys_seen;  /* one more than the kernel's highest */
	_Atomic bool has_named_keys; /* the kernel has taken SCM_TS_OPT_ID from the program */
};

/* A send that went by a fast path. */
struct stamped_send {
	const struct stamping *stamping;
	const struct flow *flow;
	struct datagram payload;
	int protocol;
	bool ipv6; /* the socket's family */
	uint32_t key;
};

void error_queue_use(struct error_queue *queue, int fd);
/* `type` is SCM_TSTAMP_SCHED, _SND or _ACK. As in the kernel, a full queue drops the stamp. */
void error_queue_stamp(struct error_queue *queue, const struct stamped_send *send, uint32_t type,
		       uint64_t time);
/* Takes over all that the kernel has queued. */
void error_queue_absorb(struct error_queue *queue, int fd);
/* As sys_poll_one(), but it absorbs first, so that POLLERR means an error. */
uint32_t error_queue_poll(struct error_queue *queue, int fd, uint32_t events);
/* As recvmsg with MSG_ERRQUEUE, for a header of Shunt's own with a readable vector. */
ssize_t error_queue_read(struct error_queue *queue, int fd, struct msghdr *message, int flags);

void error_queue_shift_keys(struct error_queue *queue, struct key_shift shift);
/* The kernel counts from 0 again. */
void error_queue_restart_keys(struct error_queue *queue);
/* Drops the entries, when no other thread can be using them. A forked child leaves them to its
 * parent. */
void error_queue_free(struct error_queue *queue);

static inline bool error_queue_is_used(const struct error_queue *queue)
{
	return unlikely(load_relaxed(&queue->is_used));
}

static inline bool error_queue_has_entries(const struct error_queue *queue)
{
	return unlikely(load_relaxed(&queue->count));
}
