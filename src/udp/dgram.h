/*
 * A UDP socket, whose datagrams go through the kernel or a transport (see transport/datagram.h).
 * The kernel socket stays bound and keeps serving every peer that has no fast path. Nothing here
 * waits for a peer's application: the wait layer does that.
 *
 * Each direction has a lock; taking both, receive first, guards the rest. Only receiving and
 * transmit stamps make the socket managed, since a fast send never waits. Sockets live in a pool,
 * so a stale pointer may still take a lock.
 */
#pragma once

#include "base/clock.h"
#include "base/send_room.h"
#include "base/thread.h"
#include "capture/tap.h"
#include "reactor/pollable.h"
#include "reactor/timer.h"
#include "reactor/watch.h"
#include "socket/eligibility.h"
#include "socket/error_queue.h"
#include "stats/stats.h"
#include "udp/options.h"
#include "udp/queue.h"

#define HEARD_SOURCES 256
#define ROUTE_SETS 128
#define INTERFACE_UNKNOWN (-1)

struct dgram_side {
	alignas(CACHE_LINE) struct lock lock;
	uint32_t blockers; /* all that it has acted on for this direction */
	enum path path;
	/* Through the kernel, while the socket has no record. */
	uint32_t calls;
	uint64_t bytes;
};

enum rx_channel_kind {
	CHANNEL_LOCAL,
	CHANNEL_FABRIC,
	CHANNEL_GROUPS,
	CHANNEL_KINDS
};

enum choice {
	CHOICE_NONE,
	CHOICE_QUEUE,
	CHOICE_KERNEL
};

/* See shared_port.c. */
struct shared_port {
	int listener;
	bool listens;
	struct reactor_fd entry;
	/* For sink.admits: a later bind would go unnoticed, and when a sender last minded that. */
	_Atomic bool is_exposed;
	uint64_t wanted_until;
};

/* See copies.c. */
struct copies {
	/* A bit for each that RDMA has brought datagrams from, and for each that it has not. */
	uint64_t sources, plain_sources;
	uint64_t last_fast, plain_until;
	uint64_t waiting_since; /* 0 unless the kernel's input is being left to wait */
	uint64_t charge;	/* what they take of its buffer, roughly */
	/* See weigh_repeat(): how many more datagrams are held against the kernel's next. */
	uint32_t checks_left;
	bool has_matched; /* one has, since RDMA's last duplicate */
};

/* See local_groups.c. */
struct local_groups {
	uint64_t false_stamp; /* see dgram_kernel_time() */
	uint64_t stamps_asked_at;
	bool has_stamps;      /* a sample that came after that had one */
	uint64_t released_at; /* what was queued before then may have successors in the kernel */
	struct subscriber *subscriber;
	bool has_joined, may_have_joined;
	bool is_flagged; /* see groups_flag() */
	bool has_heard;	 /* since the last review, from a source that is worth a sample */
	bool has_sample;
	uint32_t samples_left;
	uint64_t next_look, pause;
	struct arrival sample;
	struct flow last_flow;
	/* Kernel copies that were filtered out: as of the last release, and before a fork. */
	uint32_t known_copies, inherited_copies;
};

/* Reads from the kernel with no fast one between them, while a fast path is open. See status.c. */
struct kernel_run {
	uint64_t since;	     /* on the coarse clock, or 0 */
	uint64_t fast_calls; /* as the record had them then */
	enum reason verdict; /* once the socket counts as on the kernel for it */
};

struct dgram_receiver {
	/* Where the next datagram is. A peek or a poll settles it for the read that follows. */
	enum choice choice;
	struct queued next;
	/* How much of the kernel's queue must be read before the rings, in its own units. */
	uint32_t kernel_owed;
	bool kernel_turn;
	uint64_t kernel_time;  /* no later than its next datagram came, or 0 */
	uint32_t since_kernel; /* datagrams from the queue */
	bool asks_times;       /* by ioctl, or for epoll's order */
	/* Of the datagram last read, if it came by a fast path. FOREVER if none was taken. */
	uint64_t last_time;
	uint64_t timed_since; /* while reads are timed: before then senders used the coarse clock */
	uint64_t last_empty;
	uint64_t spin, kernel_spin;
	uint64_t polled_until; /* on the coarse clock: see POLLING_MEMORY */
	uint32_t kernel_drops;
	bool drops_are_stale; /* the kernel's queue has had datagrams since they were counted */
	struct dup_filter *dup_filter;
	struct copies copies;
	uint64_t chosen_hash; /* of the chosen datagram */
	uint64_t filter_id;   /* for struct inflow: no other socket has had it */

	struct rx_channel *rx_channels[CHANNEL_KINDS];
	uint64_t next_open[CHANNEL_KINDS];
	struct endpoint rx_channel_address[CHANNEL_KINDS];
	/* A source that has sent enough to be worth an rx channel. */
	struct endpoint candidate;
	struct endpoint awaited; /* the last for which one was opened */
	/* The path that is open. The side's is the kernel if the datagrams do not take that. */
	enum path open_path;
	struct kernel_run kernel_run;
	enum reason loss; /* see dgram_lose_input() */
	bool revoked;	  /* the rx channels have been told of the refusal */
	bool fails;	  /* on_fallback = "fail" took effect */
	bool expects_groups;
	bool shuns_mirrored; /* as of the last review: groups with a mirror stay off RDMA */
	_Atomic bool groups_are_missing;
	uint64_t rejoin_pause;
	struct groups *groups; /* changed under the sink lock too */
	struct local_groups local;
	struct shared_port port;
	struct flow next_flow;	      /* for the tap: of the kernel's next datagram, or zeroes */
	_Atomic bool needs_attention; /* see dgram_attend() */

	/* The rest needs the sink lock. */
	struct flow flow;
	/* The last that a sender asked to move, which tells a wildcard its local address. */
	struct flow claim;
	int device;
	uint64_t cookie;
	enum reason refusal; /* of unicast senders */
	bool ignores_mirrored;
	_Atomic bool kernel_came_first;
	uint64_t managed_until, fabric_until;
	struct dgram_ring *own_ring;
	/* A hash of each source that the kernel has delivered from, above a count. */
	uint64_t heard[HEARD_SOURCES];
	/* And how many it has delivered since that source last came back to a fast path. */
	uint16_t heard_since_move[HEARD_SOURCES];
};

struct dgram_sender {
	struct route *last, *routes;
	uint64_t used_sets[ROUTE_SETS / 64];
	bool may_be_full;	    /* the kernel socket */
	struct send_room copy_room; /* there, for the copies of mirrored datagrams */
	uint16_t room_edges;
	bool is_watched;     /* some route is */
	bool corked;	     /* the kernel holds the start of a datagram */
	int group_interface; /* IP_MULTICAST_IF by index, which cannot be read back */
	uint32_t tx_channel_count, ready_count;
	uint64_t next_sweep;
	/* See stamps.c. */
	bool has_keys, makes_stamps;
	bool is_caught_up; /* it has taken over the kernel's stamps since the last send that way */
	uint32_t kernel_keys, fast_keys; /* how many have been given out */
};

/* The addresses that a socket has had in one role. See label.c. */
struct tally {
	struct endpoint first;
	bool is_used, has_group, has_other_address, has_other_port;
};

struct dgram_label {
	struct tally joined, destinations;
	_Atomic uint8_t first_use; /* one more than a direction, or 0 */
	struct stats_label given;  /* to the record */
};

enum dgram_state {
	DGRAM_YOUNG, /* too little traffic to have read its options */
	DGRAM_MATURE,
	DGRAM_CLOSED
};

struct dgram {
	struct dgram_side side[2];
	struct pollable pollable;
	/* Taken by transports, and so after their locks and the two above. */
	struct lock sink_lock;

	/* What comes before this must outlive the socket in its pool. */
	alignas(CACHE_LINE) struct socket_stats *stats;
	_Atomic uint64_t next_upkeep; /* on the coarse clock */
	enum dgram_state state;
	bool listed;
	_Atomic enum reason reason;   /* why it last left or missed a fast path */
	_Atomic enum reason logged;   /* the last that on_fallback has had logged */
	_Atomic uint32_t flow_option; /* the last that kept just one flow or group on the kernel */
	_Atomic int kept_error;	      /* see dgram_keep_error() */
	struct socket_watch watch;
	struct timer idle_timer;
	struct sink sink;
	struct dgram_sender sender;
	struct queue queue;
	struct dgram_options options;
	struct dgram_receiver receiver;
	struct eligibility eligibility;
	struct error_queue errors;
	struct tap taps[2];
	uint64_t birth; /* on the wall clock, or 0 if it was made before any capture */
	struct dgram_label label;
};

/* With no lock held. */

void dgram_init(struct dgram *dgram, int fd, vet_function vet);
void dgram_close(struct dgram *dgram);
void dgram_move(struct dgram *dgram, int fd);
/* Sees to what is due. Returns whether its epoll sets need a review. */
bool dgram_upkeep(struct dgram *dgram);
/* Whether a further upkeep may bring it nearer to a fast path, with no traffic in between. */
bool dgram_is_settling(struct dgram *dgram);
/* The part of that which peers wait for. It leaves the socket managed. */
void dgram_attend(struct dgram *dgram);
/* After a bind or connect: returns once that port's fast senders will notice. */
void shared_port_announce(const struct endpoint *local, void (*attend)(void));
/* Has the next upkeep bring the statistics and the paths up to date. */
void dgram_refresh(struct dgram *dgram);
void dgram_lock(struct dgram *dgram);
void dgram_unlock(struct dgram *dgram);

/* With both locks. Each makes an upkeep due. */

/* After bind, or connect to `remote`. */
void dgram_addresses_changed(struct dgram *dgram, const struct endpoint *remote);
/* For a socket that comes from another program. */
void dgram_adopted(struct dgram *dgram);
/* Before an option for which dgram_minds_option() holds is read or set. */
void dgram_expect_option(struct dgram *dgram);
/* After setsockopt succeeded. */
void dgram_option_set(struct dgram *dgram, int level, int name, const void *value, socklen_t size);
/* Keeps directions (POLLIN, POLLOUT) on the kernel for good. */
void dgram_hold(struct dgram *dgram, uint32_t directions, enum blocker blocker);
void dgram_hold_for_option(struct dgram *dgram, uint32_t directions, uint32_t option);
void dgram_count_stdio(struct dgram *dgram, uint32_t directions, int change);
/* Sends unicast in both directions back to the kernel, until the next upkeep says otherwise. */
void dgram_bar(struct dgram *dgram, uint32_t blockers);
/*
 * The same before another program gets the socket, with what is queued. A vfork child has its own
 * `fd` for it, and must close none of its parent's descriptors.
 */
void dgram_hand_off(struct dgram *dgram, int fd, bool in_vfork_child);
/* The same before a fork. */
void dgram_expect_fork(struct dgram *dgram);
/* Before a vfork, whose child cannot do this: what it sends must come after what has been sent. */
void dgram_expect_other_sender(struct dgram *dgram);
/* Closes the rx channels and tx channels, or only RDMA's. What is queued stays. */
void dgram_retire(struct dgram *dgram, uint32_t blockers, bool only_devices);
/* In a forked child: keeps only the right to read what is queued. */
void dgram_inherit(struct dgram *dgram);

/* With either lock: the id of the option that the reason SOCKET_OPTION would mean. */
uint32_t dgram_blamed_option(const struct dgram *dgram);

/* With the receive lock. */

/*
 * Takes or peeks at one datagram of a managed socket, as a non-blocking recvmsg does. With
 * `continues` it leaves a pending error for the next call.
 */
ssize_t dgram_receive(struct dgram *dgram, struct msghdr *message, int flags, bool continues);
/*
 * The same with no flags, if the queue has the next datagram; otherwise -EAGAIN. `lingers` allows a
 * moment's spin for it, and then says whether the datagram came in one, with no upkeep due.
 */
ssize_t dgram_receive_quickly(struct dgram *dgram, const struct iovec *part, struct sockaddr *name,
			      socklen_t *name_size, bool *lingers);
/*
 * Polls the device once, for a message of one part and no flags. Returns -EAGAIN if nothing has
 * come, -EBUSY if it takes dgram_receive() to tell, and -ENODEV if it always will.
 */
ssize_t dgram_receive_directly(struct dgram *dgram, struct msghdr *message);
/* Whether it has no fast path, or a sender that is staying on the kernel. */
bool dgram_expects_kernel(const struct dgram *dgram);
/* Sets how long a wait for it is to spin. */
void dgram_suggest_waiting(const struct dgram *dgram, struct poll_query *query);
/* Before "nothing there" is said: asks the kernel, unless that was done within the interval. */
bool dgram_ask_kernel(struct dgram *dgram, uint64_t interval);
/* When the datagram last read arrived, or 0 if the kernel knows. Later times are exact. */
uint64_t dgram_last_arrival(struct dgram *dgram);
/* FIONREAD's answer, or a negative number if the kernel's own is right. */
int dgram_next_size(struct dgram *dgram);

/* A recvmsg on the kernel socket that shows the source whether or not the caller asked for it. */
struct kernel_read {
	struct msghdr message;
	struct sockaddr_in6 source;
};

static inline void kernel_read_init(struct kernel_read *read, const struct msghdr *message)
{
	read->message = *message;
	read->message.msg_name = &read->source;
	read->message.msg_namelen = sizeof(read->source);
}

/* Gives the caller's message the results of one that succeeded, or faults. Needs no lock. */
bool kernel_read_finish(const struct kernel_read *read, struct msghdr *message);
/* Notes a datagram that the kernel gave. `room` is what msg_controllen was before the call. */
void dgram_received(struct dgram *dgram, struct msghdr *message, size_t room, size_t size,
		    int flags);
/*
 * For the tap: a read does not say where a datagram was sent to, so the second function has to
 * peek first. `own_reads` is how many pins the caller has. Returns the socket's error, if any.
 */
bool dgram_tap_needs_destination(const struct dgram *dgram);
int dgram_tap_find_destination(struct dgram *dgram, unsigned int own_reads);

/* With the send lock. */

/*
 * Sends leading messages by a fast path and returns how many, or a negative errno. After 0, the
 * first *plain of them are to go through the kernel, and dgram_sent() is due.
 */
int dgram_send(struct dgram *dgram, struct mmsghdr *messages, unsigned int count, int flags,
	       unsigned int *plain);
/* Sends one buffer the way that the last datagram went, or else nothing. */
bool dgram_send_quickly(struct dgram *dgram, const struct iovec *part, int flags,
			const struct sockaddr *name, socklen_t name_size);
void dgram_sent(struct dgram *dgram, const struct mmsghdr *messages, unsigned int count, int flags);

static inline bool dgram_receive_fails(const struct dgram *dgram)
{
	return unlikely(dgram->receiver.fails) && !dgram->receiver.open_path;
}

/* The pending errno or 0, given the kernel's, which would have replaced it. Needs no lock. */
static inline int dgram_take_error(struct dgram *dgram, int newer)
{
	const int kept = atomic_exchange(&dgram->kept_error, 0);

	return newer > 0 ? newer : kept;
}

static inline bool dgram_is_due(const struct dgram *dgram)
{
	return clock_coarse() >= load_relaxed(&dgram->next_upkeep);
}

/* Whether a peek shows what the next read gets, and nobody else's read is in the way. */
static inline bool dgram_may_peek(const struct dgram *dgram)
{
	return dgram->state == DGRAM_MATURE && dgram->options.value[DGRAM_PEEK_OFF] < 0 &&
	       !dgram->eligibility.holders.shared;
}

/* Whether POLLERR may mean entries in the error queue, which end no read. */
static inline bool dgram_may_queue_errors(const struct dgram *dgram)
{
	return dgram->options.queues_errors || dgram->options.stamping.flags;
}

/* A rule that records TCP alone costs UDP no system call. */
static ALWAYS_INLINE bool dgram_tap_is_on(void)
{
	return tap_is_on() && (config.records_datagrams || load_relaxed(&capture_switch.is_live));
}

/* With both locks, after sendfile or splice has moved that much. */
void dgram_tap_splice(struct dgram *dgram, enum direction direction, size_t size);

/* The tap needs the options that a young socket has yet to read. If true, an upkeep is due. */
static inline bool dgram_must_mature(struct dgram *dgram)
{
	if (!dgram_tap_is_on() || dgram->state != DGRAM_YOUNG)
		return false;
	store_relaxed(&dgram->next_upkeep, 0);
	return true;
}

/* Whether dgram_option_set() has any use for it. */
bool dgram_follows_option(int level, int name);
bool dgram_minds_option(int level, int name, bool sets);
