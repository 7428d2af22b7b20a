/*
 * What a UDP socket needs from shared memory or RDMA: an rx channel, through which whole datagrams
 * reach it, and a tx channel for each destination that it sends to.
 *
 * The socket decides who may use a fast path, queues what arrives, and orders it against what the
 * kernel brings. A transport finds the other end, proves who that is, keeps leases, and fragments
 * and reassembles.
 *
 * The socket makes its calls inside thread_enter(), under its receive lock for an rx channel and
 * its send lock for a tx channel; both come before reactor_lock. No call is a cancellation point,
 * allocates with malloc or waits long for the peer's application. After a fork the child makes no
 * call on the parent's rx channels and tx channels, which the transport drops. All are closed
 * before transport.suspend, and tx channels before exec and exit.
 */
#pragma once

#include "base/clock.h"
#include "config/config.h"
#include "reactor/wait_queue.h"
#include "ring/datagram.h"
#include "stats/stats.h"

#define DATAGRAM_MAX_BATCH 64
/* No tx channel sends for longer than this to a socket that is gone or no longer admits it. */
#define DATAGRAM_LEASE (200 * MILLISECOND)
/* A NIC is quicker than two kernels, so the last datagram on the kernel gets a head start. */
#define HEAD_START (200 * MICROSECOND)

struct dgram_ring;

/* For bytes that a writer on this host may overwrite: a copy is good if `oldest` has not passed. */
struct overwrite_check {
	const _Atomic uint64_t *oldest;
	uint64_t position;
	uint32_t writer_cpu;
};

/* What a transport keeps of each sender, so that a socket's filters judge it only once. */
struct inflow {
	struct arrival arrival;
	uint64_t
		filter_id; /* of those that have let it in; 0 after its flow or interface changes */
};

/*
 * The socket, as its rx channels see it. Any thread may call these, with any transport lock held,
 * until the rx channel's close returns. They take only the sink's own lock and the wait queue's.
 */
struct sink {
	/*
	 * Whether the kernel has been delivering this unicast flow to the socket and would do so
	 * now. Returns REASON_NONE, or why not; REASON_YOUNG is worth another try soon. Ask before
	 * granting or renewing a lease. Costs a few system calls.
	 */
	enum reason (*admits)(struct sink *sink, const struct flow *flow);
	/*
	 * Copies a whole datagram into the socket's queue and wakes its readers, or drops it if the
	 * queue is full or the socket's port, peer or source filters rule it out. False only if it
	 * failed the check, which may be NULL.
	 */
	bool (*deliver)(struct sink *sink, const struct arrival *arrival,
			const struct datagram *datagram, const struct overwrite_check *check);
	/*
	 * In its place, for a datagram with no flag that bears on its order: gives it to a read
	 * that this thread is polling for. False if it is to be delivered after all.
	 */
	bool (*hand_over)(struct sink *sink, struct inflow *inflow, const void *bytes, size_t size,
			  bool is_mirrored);
	/* How many more of that size deliver may be given before their reader counts as lagging. */
	uint32_t (*room)(struct sink *sink, size_t size);
	/* Counts datagrams that the transport had no room for. */
	void (*overflowed)(struct sink *sink, uint32_t count);
	/*
	 * A sender has gone on through the kernel, so what was delivered comes first. May be NULL.
	 */
	void (*bypassed)(struct sink *sink);
	/*
	 * In place of deliver, for a sender that fills a queue itself; the socket frees the ring.
	 * False if there are too many. With NULL it only asks.
	 */
	bool (*attach)(struct sink *sink, struct dgram_ring *ring);
	/* Only within a subscriber's tend: whether it has joined that group on that interface. */
	bool (*is_member)(struct sink *sink, const struct arrival *arrival);
	/* Has a subscriber's tend called soon. */
	void (*needs_attention)(struct sink *sink);
	struct wait_queue *waiters;
	/* SO_RCVBUF as the kernel reports it. It may change. */
	_Atomic uint32_t capacity;
};

struct membership {
	struct endpoint group; /* with the socket's port */
	int interface;	       /* never 0 */
	struct endpoint local; /* an address of that interface, in the group's family; port 0 */
};

struct rx_channel;

/*
 * An rx channel delivers by way of the reactor or its own thread, whether or not progress is
 * called, so that a sleeping reader wakes and an absent one loses only what exceeds its capacity.
 */
struct rx_channel_ops {
	/* Delivers what has arrived. Called in every turn of a spin. May be NULL. */
	void (*progress)(struct rx_channel *rx);
	/* Has arrivals carry the device's time from now on, if it has a clock. May be NULL. */
	void (*want_device_times)(struct rx_channel *rx);
	/* REASON_OFFERED while it opens, REASON_NONE while it works, then why it ended for good. */
	enum reason (*state)(struct rx_channel *rx);
	/*
	 * Returns REASON_NONE once the group's datagrams are being delivered, or why not. It may
	 * wait for the device to open, and then for the fabric for up to rdma.timeout. NULL where
	 * there is no multicast.
	 */
	enum reason (*join)(struct rx_channel *rx, const struct membership *membership);
	void (*leave)(struct rx_channel *rx, const struct membership *membership);
	/*
	 * Sends the present unicast senders back to the kernel, from where they may ask again. What
	 * they have already sent is still delivered.
	 */
	void (*revoke)(struct rx_channel *rx);
	/*
	 * At each upkeep. Moves to the queues of that home, or with 0 to those of the thread that
	 * reads, if others are in its way. Returns the rx channel to use from now on. May be NULL.
	 */
	struct rx_channel *(*follow)(struct rx_channel *rx, uint32_t home);
	/* Revokes, leaves every group and frees the rx channel. The port can be listened on at
	 * once. */
	void (*close)(struct rx_channel *rx);
};

struct rx_channel {
	const struct rx_channel_ops *ops;
};

struct rx_channel_request {
	struct sink *sink;
	/*
	 * As bound: 0.0.0.0 in its mapped form takes any IPv4 address, and :: any address at all.
	 */
	struct endpoint local;
	bool ipv6_only;	 /* but with this, :: takes no IPv4 */
	uint64_t cookie; /* SO_COOKIE */
	uint32_t home;
	/*
	 * Whether senders can look it up. Otherwise it serves only the groups that it joins, and
	 * several such rx channels may have one port, in one process or many.
	 */
	bool unicast;
};

/* Where a sender on this host says that its socket is. */
struct sending_socket {
	int pid; /* or 0 */
	int fd;
	uint64_t cookie;
};

/* A socket's hearing of the senders to its groups on this host. It needs the receive lock. */
struct subscriber {
	const struct subscriber_ops *ops;
	uint32_t count;	 /* of senders, including those that are coming or going */
	bool is_flowing; /* as of the last tend */
	bool has_filter; /* the socket's filter is the subscriber's */
};

struct subscriber_ops {
	/* Delivers what has been sent. Nothing else does. */
	void (*progress)(struct subscriber *subscriber);
	/* Has the sink's waiters woken for the next datagram. False if that is not certain. */
	bool (*arm)(struct subscriber *subscriber);
	/*
	 * Calls the sender of a datagram that the kernel has brought, whose interface may be 0.
	 * Returns REASON_OFFERED, or why not.
	 */
	enum reason (*follow)(struct subscriber *subscriber, const struct arrival *arrival);
	/*
	 * Lets senders begin, if it `may_accept`, and forgets those that have gone. Returns whether
	 * one has, which may come back.
	 */
	bool (*tend)(struct subscriber *subscriber, int fd, bool may_accept);
	/*
	 * Delivers what has been sent to that group, or with NULL to any, and has the kernel bring
	 * all that follows. It closes no descriptor, so a vfork child may call it.
	 */
	void (*release)(struct subscriber *subscriber, int fd, const struct membership *membership);
	struct sending_socket (*find_sender)(struct subscriber *subscriber,
					     const struct flow *flow);
	/* No fewer than the filter has dropped. */
	uint32_t (*count_copies)(struct subscriber *subscriber);
	/* For a socket that is closing. */
	void (*close)(struct subscriber *subscriber);
};

/* Makes a member known to senders on this host that omit the kernel's copy. */
struct presence;

struct tx_channel;

struct tx_channel_ops {
	/*
	 * REASON_OFFERED while the lookup runs or a lease has lapsed, REASON_NONE when send would
	 * work, and otherwise why it ended for good. Never waits. Called before the first send,
	 * and after one that fell short.
	 */
	enum reason (*state)(struct tx_channel *tx);
	/*
	 * Takes datagrams in order, at most DATAGRAM_MAX_BATCH, and returns how many. One that the
	 * receiver has no room for counts as taken. The rest go to the kernel, so it falls short
	 * only when the tx channel has stopped working: on a full send queue it waits for the
	 * device, and for a receiver that lags as ring/throttle.h says.
	 */
	size_t (*send)(struct tx_channel *tx, const struct datagram *datagrams, size_t count);
	/* The socket is about to send on this flow through the kernel. May be NULL. */
	void (*bypass)(struct tx_channel *tx);
	/* Just before such a send, and just after it if the first returns true. May be NULL. */
	bool (*begin_watch)(struct tx_channel *tx);
	void (*end_watch)(struct tx_channel *tx);
	/*
	 * Before a move to the kernel: if the receiver has taken nothing since the last move from
	 * there, it could not tell the kernel's earlier datagrams from the later ones. So what is
	 * queued is taken back, and sent through the socket. May be NULL.
	 */
	void (*recall)(struct tx_channel *tx, int fd);
	/* As an rx channel's follow, for the thread that sends. May be NULL. */
	struct tx_channel *(*follow)(struct tx_channel *tx);
	/* As dgram_ring_trim(). May be NULL. */
	bool (*trim)(struct tx_channel *tx);
	/* Waits until what it took has left this host, and frees the tx channel. */
	void (*close)(struct tx_channel *tx);
};

struct tx_channel {
	const struct tx_channel_ops *ops;
};

struct tx_channel_request {
	/* local is the source that the kernel gives these datagrams. remote may be a group. */
	struct flow flow;
	const int *fd;			   /* where the socket's number is kept */
	struct socket_stats *const *stats; /* and its record, for stalls. May be NULL */
	uint64_t cookie;		   /* SO_COOKIE */
	int interface;			   /* to send by, or 0; for a group, never 0 */
	uint8_t hop_limit;		   /* the socket's; on a fabric, never 0 */
	uint8_t traffic_class;		   /* IP_TOS or IPV6_TCLASS */
	/* With the send lock: whether the kernel would still send this way. May be NULL. */
	bool (*is_current)(const struct tx_channel_request *request);
	bool may_omit_copy; /* for a group on this host: mirror = false */
};
