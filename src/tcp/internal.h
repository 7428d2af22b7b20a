/* What the files of the stream layer share. */
#pragma once

#include <sched.h>

#include "socket/polling.h"
#include "tcp/stream.h"

/* Events that mean that a read of the kernel socket would not block. */
#define KERNEL_INPUT (POLL_INPUT | POLLRDHUP | POLL_ALWAYS)

/*
 * Where the reader stands. The next bytes are `before` from the kernel, then `unread` from the
 * ring.
 */
struct rx_view {
	uint64_t tail, head;
	uint64_t before;
	size_t unread;
	bool corrupt;
};

static inline int stream_fd(const struct stream *stream)
{
	return stream->pollable.fd;
}

static inline const struct ring *stream_ring(const struct stream *stream, enum direction direction)
{
	return direction == RX ? &stream->link->rx : &stream->link->tx;
}

static inline void link_progress(struct link *link)
{
	if (link->ops->progress)
		link->ops->progress(link);
}

static inline void link_publish_cpu(const struct link *link)
{
	const uint32_t cpu = link->own_cpu ? (uint32_t)sched_getcpu() : 0;

	if (link->own_cpu && unlikely(load_relaxed(link->own_cpu) != cpu))
		store_relaxed(link->own_cpu, cpu);
}

static inline void stream_suggest_spin(const struct stream *stream, struct poll_query *query)
{
	const struct link *link = stream->link;
	uint64_t spin = stream->policy.spin;

	link_publish_cpu(link);
	if (link->own_cpu && unlikely(load_relaxed(link->peer_cpu) == load_relaxed(link->own_cpu)))
		spin = min_u64(spin, SPIN_BY_YIELDING);
	query->spin = max_u64(query->spin, spin);
}

static inline bool stream_hurries(const struct stream *stream)
{
	return unlikely(stream->hurries_until) && clock_coarse() < stream->hurries_until;
}

static inline struct rx_view rx_look(const struct link *link)
{
	const struct ring_control *control = link->rx.control;
	struct rx_view view = { .tail = load_acquire(&control->tail),
				.head = load_relaxed(&control->head) };

	view.unread = ring_position(view.tail) - view.head;
	view.corrupt = view.unread > link->rx.size;
	if (view.unread || view.tail & RING_OPEN || load_relaxed(&link->rx_unsettled)) {
		const uint64_t start = load_relaxed(&control->kernel_start);
		const uint64_t read = load_relaxed(&control->kernel_read);

		view.before = start > read ? start - read : 0;
	}
	return view;
}

/* Brings the reader's copies of an open ring's words up to date. False if it has closed. */
static inline bool rx_refresh(struct stream *stream)
{
	struct stream_side *side = &stream->side[RX];
	const struct ring *ring = &stream->link->rx;
	const uint8_t *next = side->data + ((side->position - side->origin) & (ring->size - 1));
	uint64_t tail;

	link_progress(stream->link);
	/* The next bytes then come along with the tail, instead of after it. */
	__builtin_prefetch(next);
	tail = load_acquire(&ring->control->tail);
	side->position = ring_position(tail);
	side->origin = load_relaxed(&ring->control->origin);
	if (likely(tail & RING_OPEN))
		return true;
	side->direct = false;
	return false;
}

static inline void tx_update_direct(struct stream_side *side)
{
	side->direct = side->open && !side->unfinished && !side->window.lent && !side->stamps;
}

/* For another connection, of which no byte is known to have been moved. */
static inline void stream_restart_count(struct stream_side *side)
{
	side->other_bytes = -side->kernel_bytes;
	side->recount = true;
}

/* stream.c, with both locks. Returns whether the kernel_spin has changed. */
bool stream_review_polling(struct stream *stream);

/* status.c */
void stream_set_open(struct stream *stream, enum direction direction, bool open);
/* As with `open` false, where this end may know why. If not, `cause` is REASON_NONE. */
void stream_set_closed(struct stream *stream, enum direction direction, enum reason cause);
void stream_set_reason(struct stream *stream, enum reason reason);
/* With both locks: tries for a record again, after a fork or a shortage. */
void stream_list_late(struct stream *stream);
/* With both locks, for one that started with no port. */
void stream_label_late(struct stream *stream, const struct flow *flow);
/* Whether a direction may leave the kernel now. Needs its lock. */
bool stream_may_switch(struct stream *stream, enum direction direction);
/* Given the kernel's count: whether it has moved only what Shunt knows of. If not, it keeps it. */
bool stream_saw_every_byte(struct stream *stream, enum direction direction, uint64_t position);

/* seal.c, with that direction's lock. */
/* `cause` is for the history, as in stream_set_closed(). */
void stream_seal_rx(struct stream *stream, enum reason cause);
void stream_seal_tx(struct stream *stream, enum reason cause);
/* The kernel socket has something although the ring was to come first. */
void stream_yield_rx(struct stream *stream);
/* Returns -EAGAIN while earlier bytes must still reach the kernel socket. */
int stream_settle_tx(struct stream *stream);
/* With both locks. */
void stream_withdraw_offer(struct stream *stream);
void stream_drop_link(struct stream *stream);
bool stream_link_is_spent(struct stream *stream);

/* close.c: has a close reset the connection, as the kernel would for unread bytes. */
void stream_replace_linger(struct stream *stream);

/* remnant.c: what is left of a link whose rings are sealed. */
/* Closes the link and keeps its receive ring. False if memory is short. */
bool remnant_replace(struct stream *stream, enum reason reason);
/* In a forked child, where the link is the parent's and must not be closed. */
void remnant_inherit(struct stream *stream);
/* For a ring that no transport ever had. Its bytes follow the control words in one mapping. */
void remnant_create(struct stream *stream, struct ring_control *control, uint32_t size);

/* receive.c */
/*
 * On a closed and empty ring. Returns 1 if the ring changed, 0 if the kernel is next, or an error.
 */
int stream_prepare_kernel_read(struct stream *stream);
/* The same, for a link that is rx_unsettled. */
int stream_settle_rx(struct stream *stream);

/* send.c */
/* Returns whether the ring is now open. */
bool stream_open_tx(struct stream *stream);
size_t stream_room(struct stream *stream);
/* With the send lock, after an option may have changed. */
void stream_read_backlog_limit(struct stream *stream);

/* stall.c, with the send lock and an open ring. */
/* At each upkeep, so that a reader which has long been away is not waited for. */
void stall_watch_reader(struct stream *stream);
/* On an empty ring. If all before it is read too, the kernel's buffers would be empty as well. */
void stall_end_run_if_caught_up(struct stream *stream);
void stall_note_full_kernel(struct stream *stream);
/* Returns -EAGAIN, STREAM_DRAINING, or 0 if the ring has room again or is closed. */
int stall_meet_full_ring(struct stream *stream);
/* Whether the ring has been full for so long that a send may be refused. */
bool stall_is_saturated(const struct stream *stream);
/* On a ring without room: returns when to look again, or 0 after sealing it. */
uint64_t stall_check(struct stream *stream);
void stall_hand_over(struct stream *stream);
/* The writer may go on. `has_waited` if it is known to have done nothing else meanwhile. */
void stall_end(struct stream *stream, bool has_waited);

/* The kernel would take megabytes meanwhile, which would then stand before the new ring. */
static inline bool tx_is_growing(const struct stream *stream)
{
	return stream->link && load_relaxed(&stream->link->tx_is_growing);
}

/* On a closed ring that is growing: returns when to look again, or 0 if the kernel is to serve. */
uint64_t stall_check_growth(struct stream *stream);

/* stamps.c, with both locks. */
/* `name` is the option that was just set, or 0. */
void stamps_read(struct stream *stream, int name);
/* The same if another holder has changed SO_TIMESTAMPING. */
void stamps_check(struct stream *stream);
bool stamps_need_kernel(const struct stream *stream, bool on_device);
/* With the receive lock. */
void stamps_ask_writer(const struct stream *stream);
/* With the send lock. The first two bracket the steps of a send that asks for stamps. */
void stamps_begin_send(struct stream *stream);
void stamps_finish_send(struct stream *stream, struct transfer *transfer, uint32_t flags);
void stamps_leave_ring(struct stream *stream);
void stamps_follow_resend(struct stream *stream, bool is_over);
uint32_t stamps_last_key(const struct stream *stream);

/* tap.c */
int stream_find_flow(const struct stream *stream, struct flow *flow);
/* With both locks. */
void stream_tap_close(struct stream *stream, bool is_last_holder);

/* delay.c, with the receive lock: for the first bytes of a read, while a ring still has them. */
void stream_time_read(struct stream *stream, bool by_ring, size_t size);

/* trim.c, with both locks and a link. */
void stream_watch_idleness(struct stream *stream);

/* verdict.c, with both locks. */
void verdict_note_offer(struct stream *stream, uint64_t now);
/* The reason to report for an offer that has failed for this one. */
enum reason verdict_on_offer(struct stream *stream, enum reason reason, uint64_t now);

/* youth.c */
/* The calls after which a connection that begins now makes its first offer. */
uint32_t youth_calls(void);
void youth_note_end(const struct stream *stream);

/* info.c, with the receive lock: the bytes that have come by any ring. */
uint64_t stream_ring_arrivals(const struct stream *stream);

/* upgrade.c: the first with the receive lock, the second with none. */
void stream_update_low_water(struct stream *stream);
void stream_collect_answer(struct stream *stream);

/* window.c, with that direction's lock. */
/* Points the side at its open ring, through the window if it has one. */
void window_aim(struct stream *stream, enum direction direction);
void window_leave_ring(struct stream *stream);
void window_lose_link(struct window *window);
void window_close(struct window *window);

/* Before anything else looks at the receive ring: lent bytes have been read, as far as it knows. */
static inline void rx_skip_lent(struct stream *stream)
{
	if (unlikely(stream->side[RX].window.in_ring))
		window_leave_ring(stream);
}

/* poll.c */
uint32_t stream_poll(struct pollable *pollable, struct poll_query *query);
