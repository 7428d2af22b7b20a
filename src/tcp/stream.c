/* A stream's start, and what it keeps when its process or its descriptor changes. */
#include "base/sys.h"
#include "tcp/courier.h"
#include "tcp/internal.h"
#include "tcp/position.h"

/* More than a tick of the coarse clock. */
#define HURRY (12 * MILLISECOND)

void stream_lock(struct stream *stream)
{
	lock_take(&stream->side[RX].lock);
	lock_take(&stream->side[TX].lock);
}

void stream_unlock(struct stream *stream)
{
	lock_drop(&stream->side[TX].lock);
	lock_drop(&stream->side[RX].lock);
}

static void reset_side(struct stream_side *side)
{
	const size_t kept = offsetof(struct stream_side, open);

	memset((char *)side + kept, 0, sizeof(*side) - kept);
}

static uint32_t poll_kernel(struct pollable *pollable, uint32_t events)
{
	return stream_poll_kernel(container_of(pollable, struct stream, pollable), events);
}

void stream_init(struct stream *stream, int fd, vet_function vet)
{
	stream_lock(stream);
	reset_side(&stream->side[RX]);
	reset_side(&stream->side[TX]);
	pollable_init(&stream->pollable, fd, stream_poll);
	socket_watch_init(&stream->watch, &stream->pollable, KERNEL_INPUT | POLL_OUTPUT | POLLPRI);
	stream->watch.poll = poll_kernel;
	stream->stats = &stats_unlisted;
	stream->next_upkeep = FOREVER;
	stream->policy = config.policy;
	stream->failed = stream->linger_replaced = false;
	stream->reset_owed = false;
	stream->state = STREAM_UNCONNECTED;
	stream->reason = REASON_NOT_ESTABLISHED;
	stream->low_water = 1;
	stream->eligibility = (struct eligibility){ .vet = vet };
	stream_unlock(stream);
}

bool stream_review_polling(struct stream *stream)
{
	const bool is_news =
		polling_set(&stream->pollable, stream->stats, stream->policy.kernel_spin,
			    stream->eligibility.barred | process_blockers());

	if (is_news && stream->pollable.kernel_spin)
		stream_update_low_water(stream);
	return is_news;
}

/* Its first wait is to poll already. */
static void find_kernel_spin(struct stream *stream)
{
	struct flow flow;

	if (stream_find_flow(stream, &flow))
		return;
	stream->policy.kernel_spin =
		config_policy(IPPROTO_TCP, stream->role, &flow, true).kernel_spin;
}

bool stream_start(struct stream *stream, enum role role, uint16_t port)
{
	bool is_news = false;

	stream_lock(stream);
	if (stream_advance(stream, EVENT_CONNECT)) {
		const uint32_t kept = stream->eligibility.kept[RX];

		stream->role = role;
		stream->port = port;
		stream->young_calls = youth_calls();
		stream->hurries_until = config.upgrade.after_calls && !stream->young_calls
						? clock_coarse() + HURRY
						: 0;
		stream->peer_is_remote = false;
		stream->next_upkeep = stream->next_offer = stream->failed_offers =
			stream->sends_at_fin = 0;
		stream->stats = stats_open(stream_fd(stream), IPPROTO_TCP, port);
		stream->reason = kept ? blockers_reason(kept) : REASON_YOUNG;
		if (kept)
			stream_set_reason(stream, stream->reason);
		if (unlikely(config.rules_set_polling))
			find_kernel_spin(stream);
		is_news = stream_review_polling(stream);
	}
	stream_unlock(stream);
	return is_news;
}

/* A peer that is killed with bytes unread owes a child the reset too. */
static bool child_needs_link(struct stream *stream)
{
	return !stream_link_is_spent(stream) || link_has_unread(stream->link);
}

void stream_share(struct stream *stream)
{
	courier_cancel_close(stream);
	if (stream->link || stream->offer)
		stream_bar(stream, BLOCKER_SHARED);
	stream_keep_reset(stream);
	stream->spent_tail =
		stream->link && !child_needs_link(stream) ? rx_look(stream->link).tail : 0;
}

/* A look at the ring would cost the child a page table, so the parent has looked. */
static void inherit_link(struct stream *stream)
{
	struct ring_control copy = { .tail = stream->spent_tail,
				     .head = ring_position(stream->spent_tail) };

	remnant_inherit(stream);
	if (stream->spent_tail && !process_is_sandboxed && !stream->link->rx_unsettled)
		stream->link->rx.control = &copy;
	if (stream->link->rx.control == &copy || !child_needs_link(stream))
		stream_drop_link(stream);
}

void stream_inherit(struct stream *stream)
{
	for (enum direction direction = RX; direction <= TX; direction++) {
		lock_reset(&stream->side[direction].lock);
		stream->side[direction].open = stream->side[direction].settling = false;
		stream->side[direction].direct = false;
		window_lose_link(&stream->side[direction].window);
	}
	error_queue_free(&stream->stamps.errors);
	stream->side[TX].unfinished = NULL;
	lock_reset(&stream->side[TX].turn);
	stream->stats = &stats_unlisted;
	stream->offer = NULL;
	stream->idle_timer = (struct timer){ 0 };
	stream->watch.active = false;
	stream->next_offer = stream->failed_offers = 0;
	if (stream->link) {
		inherit_link(stream);
	} else {
		stream_advance(stream, EVENT_LAPSE);
		stream_advance(stream, EVENT_RECONSIDER);
	}
	store_relaxed(&stream->pollable.managed, stream->link || stream->reset_owed);
}

/* A new watch reports what is already there, which is no edge unless something came meanwhile. */
static void stream_renumber(struct stream *stream, int fd)
{
	struct socket_watch *watch = &stream->watch;
	const uint64_t arrived = watch->active && fd >= 0 ? position_arrived(fd) : 0;
	uint32_t edges;

	if (watch->active)
		reactor_poll();
	edges = socket_watch_input_edges(watch);
	socket_watch_move(watch, fd);
	if (!watch->active)
		return;
	reactor_poll();
	edges = socket_watch_input_edges(watch) - edges;
	if (edges && position_arrived(fd) == arrived)
		watch->word -= (uint64_t)edges << WATCH_EDGE_SHIFT;
}

void stream_move(struct stream *stream, int fd)
{
	stream_lock(stream);
	stream_renumber(stream, fd);
	store_relaxed(&stream->stats->fd, fd);
	stream_unlock(stream);
}
