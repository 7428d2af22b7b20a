/*
 * What a stream needs from shared memory or RDMA: an asynchronous offer that yields a link, and a
 * link that carries two rings. All calls are made inside thread_enter(). None is a cancellation
 * point, and none waits for the peer's application.
 */
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include "base/sys.h"
#include "config/config.h"
#include "reactor/wait_queue.h"
#include "ring/ring.h"
#include "stats/reason.h"
#include "transport/datagram.h"

struct link;
struct ring_block;

/*
 * The stream holds its receive lock for the first group of calls and its send lock for the second.
 */
struct link_ops {
	/*
	 * Brings rx and tx up to date with what the peer has done, under either lock. Called
	 * before the stream concludes that a ring is empty, full or closed, and so in every turn of
	 * a spin. NULL where the peer writes to them directly.
	 */
	void (*progress)(struct link *link);

	/*
	 * Sets RING_WELCOME on the closed, empty rx ring, and tells the writer. It may change the
	 * ring's memory and size, as `open` may those of tx.
	 */
	void (*welcome)(struct link *link);
	/*
	 * rx's head moved on from old_head, or its kernel_read did while the ring waits its turn.
	 * The writer must hear of it by the time that it could be waiting for room.
	 */
	void (*consumed)(struct link *link, uint64_t old_head);
	/*
	 * The kernel socket has input although rx is open, and seal_rx follows; or its stream has
	 * ended, whatever the rings' state. May set `abandoned`. May be NULL.
	 */
	void (*kernel_readable)(struct link *link, int fd);
	/*
	 * Closes rx. On return its tail is final: whatever else the peer sends comes through the
	 * kernel, even if this process execs or exits at once. May be called in a vfork child.
	 */
	void (*seal_rx)(struct link *link);
	/*
	 * Called while rx_unsettled is set, once the reader has reached the end of a closed ring
	 * and before it reads the kernel socket. Returns how many of the link's own bytes it took
	 * from the socket, -EAGAIN until it knows, or -ECONNRESET if part of the stream is lost.
	 * It may append to the ring. It uses only rx and the mapping, and so serves a forked child
	 * too.
	 */
	ssize_t (*settle_rx)(struct link *link, int fd);

	/* Turns tx from WELCOME to OPEN at that kernel offset. False if it was not welcome. */
	bool (*open)(struct link *link, uint64_t kernel_start);
	/*
	 * Publishes the next `size` bytes of tx, which the stream has put in place; they may wrap.
	 * Returns 0, or -EPIPE if tx is now closed and none of them was published.
	 */
	int (*commit)(struct link *link, size_t size);
	/*
	 * Returns true once every committed byte is in the reader's memory, or false if the link
	 * ends. NULL where a commit sees to that.
	 */
	bool (*confirm)(struct link *link);
	/*
	 * Closes tx. On return every committed byte is in the reader's memory, or tx_unsettled is
	 * set. May be called in a vfork child.
	 */
	void (*seal_tx)(struct link *link);
	/* As seal_tx, but it leaves an empty ring welcome, so that it can open at once. May be
	 * NULL. */
	void (*pause_tx)(struct link *link);
	/* The socket's sending side is shut down, or about to be. It may close tx. May be NULL. */
	void (*shut_down)(struct link *link);
	/*
	 * Called while tx_unsettled is set, before anything else is written to the kernel socket:
	 * sends it the committed bytes that the link could not deliver. Returns 0, or -EAGAIN when
	 * the socket is full.
	 */
	int (*settle_tx)(struct link *link, int fd);

	/*
	 * For a ring that has closed while the link has not `ended`: why, or REASON_NONE if that is
	 * the peer's affair. May be NULL.
	 */
	enum reason (*why_closed)(struct link *link, enum direction direction);
	/* Has `device_marks` filled from now on. Only for a link that has them. */
	void (*want_device_times)(struct link *link);
	/*
	 * Called every few milliseconds while the stream is in use, and for needs_attention. May
	 * be NULL.
	 */
	void (*tend)(struct link *link, int fd);
	/*
	 * Frees the link, with both rings sealed and both locks held. The peer's end turns `ended`,
	 * and keeps what it has not read. The wait queue is not signalled after this returns.
	 */
	void (*close)(struct link *link);
};

struct link {
	const struct link_ops *ops;
	/* In a ring that has outlived its transport: what `ops` was. */
	const struct link_ops *former_ops;
	struct ring rx, tx;
	/* tx's control words, if the peer uses the very same. They lie in `mapping`. */
	struct ring_control *shared_tx;
	enum path path;
	/*
	 * Signalled when rx moves or closes while RING_ARMED, when tx gains ring_wake_room() or
	 * closes while writer_armed, and when `ended` is set. Only needs to happen by way of the
	 * reactor.
	 */
	struct wait_queue *waiters;
	/* enum reason. Once set, both rings are closed for good. */
	_Atomic uint8_t ended;
	/* Set before the ring closes, when it closes in doubt. Cleared by the settle calls. */
	_Atomic bool rx_unsettled, tx_unsettled;
	/* The peer died with bytes of tx unread, so the end of the stream counts as a reset. */
	_Atomic bool abandoned;
	/*
	 * The reader is closing tx only to enlarge it, and welcomes it again once it is empty. That
	 * signals `waiters` while writer_armed. The stream clears this.
	 */
	_Atomic bool tx_is_growing;
	_Atomic bool reset_given; /* the stream's: some call has reported a reset */
	/* It has ended, but a process without it may yet read what is in tx, or die instead. */
	bool awaits_reader;
	/* consumed() may be left out while fewer bytes than this were known to be in rx, */
	uint32_t quiet_backlog;
	/* or while rx was known to end before this position. consumed() itself may move it on. */
	uint64_t quiet_end;
	/* Its pages come as they are touched and can be given back, so the writer moves tx's
	 * origin. */
	bool is_pageable;
	bool is_resident; /* see ring/resident.h */
	/* Added to the time that a full ring waits for its reader, in ns. */
	uint64_t patience;
	/* Where each end last ran, or NULL when the peer is on another host. */
	_Atomic uint32_t *own_cpu;
	const _Atomic uint32_t *peer_cpu;
	/*
	 * The MAP_SHARED memory that holds rx and its control words. A forked child reads what is
	 * left there, and unmaps it.
	 */
	void *mapping;
	size_t mapping_size;
	/* For each direction: the mapping that has the ring's bytes, if it is another. */
	struct iovec apart[2];
	/* Beside rx's marks: when the device received those bytes. NULL if it has no clock. */
	const _Atomic uint64_t *device_marks;
	/* The stream's: pollable_home() at its last upkeep. */
	uint32_t home;
	/* If `mapping` is part of a session's block, a reference to this keeps it instead. */
	struct ring_block *block;
	/* The stream's: that memory may be in use after the link has closed. */
	bool is_outlived;
};

static inline bool link_has_unread(const struct link *link)
{
	return link->shared_tx && ring_awaits_reader(link->shared_tx);
}

/* A peer that closes with bytes unread resets the connection itself, unless it is killed. */
static inline void link_judge_fin(struct link *link, int fd)
{
	if (link_has_unread(link) &&
	    sys_has_fin(fd, link->rx.control->reader_state & RING_READER_HALF_CLOSED) &&
	    link_has_unread(link))
		link->abandoned = true;
}

struct offer_request {
	int fd; /* the TCP socket; valid only during the call */
	struct flow flow;
	struct policy policy;
	enum role role;
	uint32_t home;
	/* Signalled when the offer has an outcome. The link takes it over. */
	struct wait_queue *waiters;
	/* Earlier offers went unanswered: look for one of the peer's, and spend little on it. */
	bool only_look;
	/* The peer is likely to make its own at this moment, and the waiter spins for the answer.
	 */
	bool is_expected;
	/*
	 * For a transport's own thread, with none of its locks held: has the stream call tend
	 * while the application is away, unless it is busy. Harmless if the stream has gone.
	 */
	void (*needs_attention)(struct wait_queue *waiters);
};

/* Each transport has its own. */
struct offer;

/*
 * The two ends offer independently, up to a second apart, and offer again after a failure. An offer
 * expires by itself, and holds nothing scarce after that even if it is never collected.
 */
struct transport {
	enum path path;
	/* It works through a device, and so reaches other hosts. */
	bool uses_device;

	/* Returns REASON_OFFERED and sets *offer, or returns why not. */
	enum reason (*offer)(const struct offer_request *request, struct offer **offer);
	/*
	 * Returns REASON_OFFERED while there is no outcome. Otherwise frees the offer, and returns
	 * REASON_NONE with *link set or why it failed. Never waits.
	 */
	enum reason (*collect)(struct offer *offer, struct link **link);
	/* Frees an offer, and its link if it has one. */
	void (*withdraw)(struct offer *offer);

	/* Neither waits. Each returns REASON_OFFERED and sets its result, or returns why not. */
	enum reason (*listen)(const struct rx_channel_request *request, struct rx_channel **rx);
	/* The socket tries again after a failure, at growing intervals. */
	enum reason (*look_up)(const struct tx_channel_request *request, struct tx_channel **tx);
	/* For groups, where there is no device. The first two give NULL in a shortage. */
	struct subscriber *(*subscribe)(struct sink *sink, uint64_t cookie);
	struct presence *(*show_presence)(const struct endpoint *group, uint64_t cookie);
	void (*end_presence)(struct presence *presence);

	/*
	 * Brackets a change of credentials, after which open handles may be useless. Before the
	 * first call the streams have closed this transport's links and withdrawn its offers. May
	 * be NULL.
	 */
	void (*suspend)(void);
	void (*resume)(void);
	/* At each beat of the control thread: does ahead of time what a send would. May be NULL. */
	void (*beat)(void);
};
