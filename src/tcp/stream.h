/*
 * One end of a TCP connection, whose bytes go through the kernel or a link's rings (see
 * ring/ring.h). Nothing here waits for the peer's application: the wait layer does that.
 *
 * Each direction has a lock; taking both, receive first, guards the rest. Streams live in a pool,
 * so a stale pointer may still take a lock.
 */
#pragma once

#include <errno.h>

#include "base/clock.h"
#include "capture/tap.h"
#include "reactor/pollable.h"
#include "reactor/timer.h"
#include "reactor/watch.h"
#include "ring/pace.h"
#include "socket/eligibility.h"
#include "socket/error_queue.h"
#include "stats/stats.h"
#include "tcp/bulk.h"
#include "tcp/state.h"
#include "tcp/transfer.h"
#include "tcp/window.h"
#include "transport/transport.h"

/* The transfer is unfinished and need not wait: see to the stream's upkeep and call again. */
#define STREAM_CONTINUE 1
/* The same, after stream_await_turn() and stream_poll_room(), however the call is meant to block.
 */
#define STREAM_DRAINING 2

/* What a writer knows of its reader's progress: see stall.c. */
struct stall {
	uint64_t mark, since; /* how far the reader had got, and when; 0 with nothing to read */
	uint64_t last_full, full_position, run_start;
	uint64_t kernel_full_at; /* how much the kernel had taken when it last had no room */
	uint64_t saturating_run; /* after so many bytes the kernel's buffers would be full too */
};

/* The stall that is being timed. It needs the send lock. */
struct stall_timing {
	uint64_t began; /* or 0 */
	uint64_t position, next_look;
};

/* See stamps.c. */
struct stream_stamps {
	struct stamping stamping;
	_Atomic bool are_on;
	/* Where keys count from, among the kernel's bytes and the rings', if that is known. */
	bool has_base, is_resending;
	int64_t kernel_base;
	uint64_t fast_base;
	uint64_t caught_up_at; /* one more than the kernel had taken when the rest was read */
	bool ipv6;
	struct flow flow;
	struct error_queue errors;
};

struct tcp_info;

struct stream_side {
	alignas(CACHE_LINE) struct lock lock;
	bool open; /* the ring was open when last seen */
	/* It was, and nothing in the kernel or in the window comes before its next bytes. */
	bool direct;
	_Atomic uint32_t calls;
	/* What the wrappers have moved through the kernel, and how much more the kernel may count.
	 */
	_Atomic uint64_t kernel_bytes;
	uint64_t other_bytes;
	/* Shunt has let others use the kernel socket since it last compared the two. */
	bool recount;
	/* What the rings have carried, less the present position; and when, on the coarse clock. */
	uint64_t earlier_bytes, last_active;

	/* Copies of the ring's words, whose cache line is the busiest. Valid while it is open. */
	uint64_t position, origin;
	/*
	 * Its bytes, and how many lie in a row there. Some caches are slow with two addresses for
	 * one.
	 */
	uint8_t *data;
	size_t span;

	struct window window;
	/* The ring's position at trim.c's last look, and when it last had no pages to spare. */
	uint64_t reviewed_at, trimmed_at;

	/* Receiving only. */
	uint32_t short_counts; /* times that a count of bytes had to leave out some in the ring */
	bool has_keeper;       /* by courier_expect_close() */
	_Atomic uint32_t empty_reads; /* in a row, until it is known how the program waits */
	uint64_t reported_bytes;
	uint64_t polled_until; /* on the coarse clock: see POLLING_MEMORY */
	struct pace pace;

	/* Sending only. */
	uint64_t known_head;
	size_t capacity;	/* the open ring's size, or backlog_limit */
	uint32_t backlog_limit; /* see options_backlog_limit() */
	uint32_t stamps;	/* the SOF_TIMESTAMPING_TX_* that each send asks for */
	struct bulk bulk;
	struct stall stall;
	uint32_t room_edges; /* times it turned writable again */
	bool blocked;	     /* a send or a poll found no room */
	bool has_awaited_welcome;
	bool settling; /* settle_tx has more to send */
	bool bypassed; /* splice, stdio or the like may write, until the ring opens again */
	uint64_t bypass_reports;
	struct courier *courier; /* see courier.h */
	/* A send that has let go of the lock halfway. It holds `turn`, for which the others wait.
	 */
	_Atomic(const struct transfer *) unfinished;
	struct lock turn;
};

struct stream {
	struct stream_side side[2];
	struct pollable pollable;

	/* What comes before this must outlive the stream in its pool. */
	alignas(CACHE_LINE) struct link *link;
	struct socket_stats *stats;
	uint64_t next_upkeep; /* on the coarse clock */
	struct policy policy;
	_Atomic enum stream_state state;
	uint32_t young_calls;
	/* Reads since the last send, while it is not managed. */
	_Atomic uint8_t unanswered_reads;
	/* On the coarse clock, or 0. After a prompt offer, its waits spin through the upgrade. */
	uint64_t hurries_until;
	_Atomic bool failed; /* on_fallback = "fail" took effect */
	_Atomic int low_water;
	bool options_known;   /* the kernel was asked about them all */
	bool options_doubted; /* another process could set one since the vital ones were read */
	uint8_t upkeeps_to_options;    /* after which the rest are read again, or 0 */
	_Atomic bool asks_for_reports; /* see stream_expect_reports() */
	bool chose_send_buffer;
	_Atomic bool reset_owed; /* an earlier link was abandoned, and no call has said so yet */
	struct socket_watch watch;
	_Atomic uint32_t last_state, state_edges;

	struct eligibility eligibility;
	_Atomic enum reason reason; /* why it last left or missed a fast path */
	enum role role;
	uint16_t port; /* that its record is labelled with, or 0 */

	struct offer *offer;
	const struct transport *transport; /* of the offer, and then of the link */
	uint64_t next_offer, offered_at;
	uint32_t offer_looks, failed_offers;
	uint32_t calls_at_offer;
	uint32_t sends_at_fin; /* one more than when the peer's FIN was first seen, or 0 */
	bool peer_is_remote, only_looked; /* the second as in the last offer_request */
	uint64_t last_upkeep, last_progress, last_kernel_look;
	struct timer idle_timer;
	struct stall_timing stall_timing;

	/* Stands in for a link that is gone while bytes are left in its ring. */
	struct link remnant;
	/* During a fork: the receive ring's tail word, if the child needs nothing of it; else 0. */
	uint64_t spent_tail;

	/* The application's SO_LINGER, while a zero one stands in for it. */
	struct linger linger;
	bool linger_replaced;

	struct stream_stamps stamps;
	struct tap taps[2];
};

/* With no lock held. */

/* Takes both locks, since a stale pointer may be holding one. */
void stream_init(struct stream *stream, int fd, vet_function vet);
/*
 * The socket connected, or is about to. `port` is the server's, or 0 if that is not at hand.
 * Returns whether its epoll sets need a review.
 */
bool stream_start(struct stream *stream, enum role role, uint16_t port);
/* Offers, collects and checks on what is due. Returns whether its epoll sets need a review. */
bool stream_upkeep(struct stream *stream);
/* Whether a further upkeep may bring it nearer to a fast path, with no traffic in between. */
bool stream_is_settling(struct stream *stream);
/* Manages a stream whose offer is pending, so that one long call can switch on its way. */
bool stream_manage_offer(struct stream *stream);
void stream_manage(struct stream *stream);
/* Has the next upkeep make an offer, however little traffic there was. */
void stream_offer_soon(struct stream *stream);
/*
 * Switches what can be switched without moving a byte. Returns 0 once sending is fast, -EAGAIN
 * while it may become so, and otherwise -ENOTCONN or -EOPNOTSUPP.
 */
int stream_switch_now(struct stream *stream);
/* Gives up the link and any offer, before the last descriptor closes. */
void stream_close(struct stream *stream);
/* As stream_close(), for a socket that may connect again. What is lent stays so. */
void stream_disconnect(struct stream *stream);
/* After SO_RCVLOWAT may have changed. */
void stream_read_low_water(struct stream *stream);
/*
 * Before the first peek, control buffer or MSG_ZEROCOPY, each of which shows options that plain
 * calls do not. From then on none is left to be read later. True if an upkeep should come first.
 */
bool stream_expect_reports(struct stream *stream);
/* Bracket the setting of a timestamp option. The second returns whether it needs the kernel. */
void stream_expect_stamping(struct stream *stream);
bool stream_note_stamping(struct stream *stream, int name);
/* As sys_poll_one() on the kernel socket, but no stamp counts as POLLERR. */
uint32_t stream_poll_kernel(struct stream *stream, uint32_t events);
/* After the application has set SO_SNDBUF, or else TCP_USER_TIMEOUT. */
void stream_limit_backlog(struct stream *stream, bool chose_send_buffer);
/* Adds the rings' traffic to the kernel's TCP_INFO. */
void stream_complete_info(struct stream *stream, struct tcp_info *info);
/* Given the kernel's SO_ERROR, negated: the socket's, which may be a reset that no call has given.
 */
int stream_take_error(struct stream *stream, int error);
/* For a send that returns with fewer bytes than it was given, and has a `sent_at`. */
void stream_end_short_send(struct stream *stream, struct transfer *transfer);
/* Waits until no send but this one is halfway. */
void stream_await_turn(struct stream *stream, const struct transfer *transfer);
/* Whether a send that gave STREAM_DRAINING can go on. `gives_up` hands over to the kernel. */
bool stream_poll_room(struct stream *stream, struct poll_query *query, bool gives_up);
/* Makes another descriptor of the same socket the one that the stream uses. */
void stream_move(struct stream *stream, int fd);
/* Seals directions (POLLIN, POLLOUT) and keeps them on the kernel for that long. */
void stream_hold(struct stream *stream, uint32_t directions, enum blocker blocker,
		 uint64_t duration);
/* The same in both directions and for good, for the option with that id. */
void stream_hold_for_option(struct stream *stream, uint32_t option);
/* For a send that may not wait: false if a hold would have to, since earlier bytes go first. */
bool stream_admits_kernel_send(struct stream *stream);
/* After a hold for shutdown: true if the FIN is seen to, as it must be when other bytes go first.
 */
bool stream_defer_fin(struct stream *stream);
/* Counts descriptors through which stdio may use those directions, out of the wrappers' sight. */
void stream_count_stdio(struct stream *stream, uint32_t directions, int change);
/* Bytes that a read would get now. */
int stream_unread(struct stream *stream);
void stream_refresh_paths(struct stream *stream);

void stream_lock(struct stream *stream);
void stream_unlock(struct stream *stream);

/* With both locks. */

/* As stream_hold(), but it waits for no earlier bytes. */
void stream_hold_locked(struct stream *stream, uint32_t directions, enum blocker blocker,
			uint64_t duration);
/* Seals both directions, withdraws the offer, and allows neither until the next upkeep says so. */
void stream_bar(struct stream *stream, uint32_t blockers);
/* As stream_bar(), and lets go of the link. */
void stream_retire(struct stream *stream, uint32_t blockers);
/* The descriptor is about to close unseen, at exit or exec. Further use undoes this. */
void stream_expect_close(struct stream *stream);
void stream_restore_linger(struct stream *stream);
/* Bytes in the receive ring, which only Shunt can read. */
size_t stream_ring_unread(const struct stream *stream);
/* Those, or a failed link's resumption: either way the kernel socket is not the stream. */
static inline bool stream_needs_wrappers(const struct stream *stream)
{
	return stream_ring_unread(stream) || (stream->link && stream->link->rx_unsettled);
}

static inline bool stream_uses_device(const struct stream *stream)
{
	return (stream->offer || (stream->link && stream->link->path)) &&
	       stream->transport->uses_device;
}

/* Managed and without a link, in this process alone, with nothing relying on the kernel socket. */
bool stream_is_idle(struct stream *stream);
/*
 * Bracket putting another connection behind an idle stream's descriptors. The first returns a
 * closed ring for bytes that come before that connection's own, or NULL and changes nothing.
 */
struct ring *stream_begin_transplant(struct stream *stream);
void stream_end_transplant(struct stream *stream);
/* Lets go of the link and the watch, before a relay's stand-in takes the socket's place for good.
 */
void stream_leave_to_relay(struct stream *stream);
/* Before a fork. */
void stream_share(struct stream *stream);
/* In a forked child: keeps only the right to read what is left in the ring. */
void stream_inherit(struct stream *stream);

/*
 * With that direction's lock. Each moves what it can and returns 0 when the call is over (the
 * transfer may be short), -EAGAIN when it would have to wait, STREAM_CONTINUE, STREAM_DRAINING, or,
 * only if nothing was moved, the kernel's error.
 */
int stream_receive(struct stream *stream, struct transfer *transfer);
int stream_send(struct stream *stream, struct transfer *transfer);
/* For a send that was to go on, and will not. */
void stream_end_turn(struct stream *stream, const struct transfer *transfer);

/* The same, if the ring can serve the call at once. Otherwise they move nothing. */
size_t stream_receive_quickly(struct stream *stream, void *buffer, size_t size, bool whole);
bool stream_send_quickly(struct stream *stream, const void *buffer, size_t size);
/*
 * After a quick receive found nothing: spins for a moment, unless upkeep is due, and tries again.
 */
size_t stream_receive_lingering(struct stream *stream, void *buffer, size_t size, bool whole);
/* After a quick receive found nothing: whether a poll could say no more than how long to spin. */
bool stream_is_quiet(struct stream *stream, struct poll_query *query);
/* One look of a quiet stream. Returns a size, -EAGAIN, or 0 if it takes stream_receive() to tell.
 */
ssize_t stream_receive_if_quiet(struct stream *stream, void *buffer, size_t size, bool whole);
/* Goes through a quick send of that size, and publishes nothing. */
void stream_warm(struct stream *stream, size_t size);

/* As the quick receives, but leaves the bytes in the ring. */
size_t stream_lend(struct stream *stream, const void **lent, size_t size, bool whole, bool lingers);
/* Ends a receive in place. -ENOMEM if the bytes may have changed under the application. */
int stream_release(struct stream *stream, const void *bytes);
/* Room in the ring for the application to fill, or NULL. */
void *stream_reserve(struct stream *stream, size_t size);
/* Ends a reservation. STREAM_CONTINUE means that its bytes are in `spare`, and still to be sent. */
int stream_commit(struct stream *stream, const void *bytes, size_t size, void *spare,
		  bool to_spare);

/*
 * With that direction's lock: counts a call that moved the transfer's next bytes through the kernel
 * socket, before its cursor moves past them.
 */
void stream_count_kernel(struct stream *stream, enum direction direction,
			 const struct transfer *transfer, size_t size);

/*
 * tap.c, while tap_is_on() and with that direction's lock. The first two show bytes that have just
 * been moved and counted, but a ring's before they leave it. Those of a transfer start at its
 * cursor. A relay counts nothing.
 */
void stream_tap_buffer(struct stream *stream, enum direction direction, bool by_ring,
		       const void *bytes, size_t size);
void stream_tap_transfer(struct stream *stream, enum direction direction, bool by_ring,
			 const struct transfer *transfer, size_t size);
/* After a read that got nothing, with its result, or before a shutdown. */
void stream_tap_end(struct stream *stream, enum direction direction, int error);
/* With both locks, before the process ends. */
void stream_tap_counts(struct stream *stream);
/* With both locks, for another connection. A stand-in's bytes are for its relay to show. */
void stream_reset_taps(struct stream *stream, bool is_stand_in);

/* True once, if the peer died with bytes unread in its ring. Needs either lock. */
bool stream_take_reset(struct stream *stream);
/* Before a fork: only the link can tell of such a death, and the child has none. */
void stream_keep_reset(struct stream *stream);

/* A call on the kernel socket failed. A connection is reset only once. Needs either lock. */
static inline void stream_note_error(const struct stream *stream, int error)
{
	if (error == -ECONNRESET && stream->link &&
	    !atomic_exchange(&stream->link->reset_given, true))
		holders_claim_reset(stream->pollable.fd);
}

/* Whether stream_upkeep() has work, given a call about to send that much. Needs either lock. */
static inline bool stream_is_due(const struct stream *stream, size_t size)
{
	const struct stream_side *rx = &stream->side[RX], *tx = &stream->side[TX];

	if (likely(load_relaxed(&stream->state) != STREAM_YOUNG))
		return clock_coarse() >= stream->next_upkeep;
	return load_relaxed(&rx->calls) + load_relaxed(&tx->calls) >= stream->young_calls ||
	       load_relaxed(&rx->kernel_bytes) + load_relaxed(&tx->kernel_bytes) + size >=
		       config.upgrade.after_bytes;
}

/* The same after a call that has moved bytes, with the lock of its direction. */
static inline bool stream_is_due_after(struct stream *stream, enum direction direction)
{
	const uint64_t now = clock_coarse();

	stream->side[direction].last_active = now;
	return now >= stream->next_upkeep;
}
