/* A managed stream's readiness, from the rings' cursors and what is known of the kernel socket. */
#include <errno.h>
#include <linux/sockios.h>

#include "base/sys.h"
#include "tcp/internal.h"
#include "tcp/loan.h"
#include "tcp/position.h"

/* The kernel socket's own business, whichever way the bytes go. */
#define STATE_EVENTS (POLL_ALWAYS | POLLRDHUP | POLLPRI)
/* How often to look at what gives no signal. */
#define BLIND_INTERVAL MILLISECOND

static void look_again_soon(struct poll_query *query)
{
	query->deadline = min_u64(query->deadline, clock_now() + BLIND_INTERVAL);
}

static size_t kernel_count(const struct stream *stream)
{
	const int count = sys_ioctl_count(stream_fd(stream), SIOCINQ);

	return count > 0 ? (size_t)count : 0;
}

/*
 * For more than one byte: the kernel signals by its own count, which knows nothing of the ring's.
 */
static bool has_enough(struct stream *stream, const struct rx_view *view, struct poll_query *query,
		       size_t needed)
{
	const size_t count = kernel_count(stream);

	if (count + (count >= view->before ? view->unread : 0) >= needed)
		return true;
	/* Nor will it signal when the last few bytes before the ring's have come. */
	if (view->unread && count < view->before)
		stream->side[RX].short_counts++;
	if (view->unread || query->low_water)
		look_again_soon(query);
	return false;
}

/* As after a spawn: the next bytes may open it again, since none has gone by the kernel. */
static bool is_paused(const struct ring_control *control, uint64_t tail)
{
	return tail & RING_WELCOME && ring_position(tail) &&
	       load_relaxed(&control->kernel_read) == load_relaxed(&control->kernel_start);
}

/* The next input may come through the kernel. */
static void suggest_polling(const struct stream *stream, uint64_t tail, struct poll_query *query)
{
	if (unlikely(stream->pollable.kernel_spin)) {
		pollable_suggest_polling(&stream->pollable, query,
					 !(tail & RING_WELCOME) ||
						 clock_coarse() < stream->side[RX].polled_until);
	} else if (stream_hurries(stream) && (stream->link || stream->offer)) {
		if (stream->link)
			stream_suggest_spin(stream, query);
		else
			query->spin = max_u64(query->spin, stream->policy.spin);
		query->polls |= POLLS_REACTOR;
	}
}

static bool is_readable(struct stream *stream, struct poll_query *query, uint32_t kernel)
{
	const size_t needed = query->low_water ? query->low_water : (size_t)stream->low_water;
	struct link *link = stream->link;
	struct rx_view view = { 0 };

	for (int turn = 0; link && turn < 4; turn++) {
		int changed = 0;

		view = rx_look(link);
		if (view.tail & RING_OPEN ? !view.before : is_paused(link->rx.control, view.tail))
			stream_suggest_spin(stream, query);
		if (view.corrupt || (!view.before && view.unread >= needed))
			return true;
		if (view.before || view.tail & RING_WELCOME)
			break;
		if (view.tail & RING_OPEN) {
			if (likely(!(kernel & KERNEL_INPUT)))
				return false;
			stream_yield_rx(stream);
			continue;
		}
		if (!view.unread && link->rx_unsettled) {
			changed = stream_settle_rx(stream);
			/* What the kernel had may have been only the link's own bytes. */
			kernel = socket_watch_events(&stream->watch, POLL_INPUT | STATE_EVENTS);
		} else if (!view.unread) {
			changed = stream_prepare_kernel_read(stream);
		}
		if (changed < 0)
			return changed != -EAGAIN;
		if (!changed)
			break;
	}
	if (!(view.tail & RING_OPEN) || view.before)
		suggest_polling(stream, view.tail, query);
	if (kernel & POLLRDHUP)
		return true;
	if (needed > 1 || (view.before && stream->low_water > 1))
		return has_enough(stream, &view, query, needed);
	return kernel & POLLIN;
}

/* When the reactor had no room. Shifted, so that it cannot be taken for the reactor's count. */
static NOINLINE uint64_t unwatched_edges(const struct stream *stream)
{
	return (position_arrived(stream_fd(stream)) + 1) << 24;
}

static ALWAYS_INLINE uint64_t kernel_edge(const struct stream *stream)
{
	return stream->side[RX].short_counts + (likely(stream->watch.active)
							? socket_watch_input_edges(&stream->watch)
							: unwatched_edges(stream));
}

/* Returns the tail's position. Whatever comes after it is signalled, if the query arms. */
static uint64_t ring_edge(struct link *link, const struct poll_query *query)
{
	_Atomic uint64_t *word = &link->rx.control->tail;
	uint64_t tail;

	link_progress(link);
	tail = load_acquire(word);
	if (query->arm && tail & (RING_OPEN | RING_WELCOME) && !(tail & RING_ARMED))
		tail = atomic_fetch_or(word, RING_ARMED);
	return ring_position(tail);
}

/* Tells of the ring's input up to `end`, and asks for a stamp on what follows. */
static ALWAYS_INLINE void describe_ring(struct ring_control *control, uint64_t end,
					struct poll_query *query)
{
	query->writer_epoch = load_relaxed(&control->writer_epoch);
	if (!query->ordered)
		return;
	if (query->edge_triggered ||
	    load_relaxed(&control->head) >= load_relaxed(&control->stamp_position))
		query->arrival = load_relaxed(&control->stamp);
	if (load_relaxed(&control->stamp_wanted) != end)
		store_relaxed(&control->stamp_wanted, end);
}

static void describe_input(struct stream *stream, uint32_t events, struct poll_query *query)
{
	if (stream->link) {
		struct ring_control *control = stream->link->rx.control;
		const struct rx_view view = rx_look(stream->link);
		const uint64_t end = ring_position(view.tail);
		/* A close seals the ring just before the FIN. */
		const bool is_sealed_end =
			events & POLLRDHUP && load_relaxed(&control->stamp_position) == end;

		/* Bytes that came since the look keep their stamp for the next one. */
		describe_ring(control, events & POLL_INPUT ? end : view.head, query);
		if (!view.before && (view.unread || is_sealed_end))
			return;
	}
	query->arrival = events ? load_relaxed(&stream->watch.input_report) : 0;
}

static NOINLINE void follow_other_holders(struct stream *stream)
{
	if (stream->eligibility.holders.shared)
		stream_update_low_water(stream);
	/* A relay keeps the turn while bytes are lent, and the borrower may have read them by now.
	 */
	if (loan_is_shared(stream) &&
	    socket_lock(stream_fd(stream), F_GETLK, F_WRLCK, SOCKET_LOCK_TURN) > 0)
		loan_refresh(stream_fd(stream));
}

static uint32_t poll_rx(struct stream *stream, struct poll_query *query)
{
	const bool for_input = query->events & POLL_INPUT;
	const uint32_t wanted = for_input ? POLL_INPUT | STATE_EVENTS : STATE_EVENTS;
	uint32_t kernel, events;

	lock_take(&stream->side[RX].lock);
	if (for_input)
		rx_skip_lent(stream);
	if (unlikely(stream->eligibility.barred) && for_input)
		follow_other_holders(stream);
	/*
	 * Each count is taken before its look: bytes that the look misses must make another edge.
	 */
	if (for_input)
		query->edge += kernel_edge(stream);
	kernel = socket_watch_events(&stream->watch, wanted);
	events = kernel & STATE_EVENTS;
	if (for_input) {
		if (stream->link)
			query->edge += ring_edge(stream->link, query);
		if (is_readable(stream, query, kernel))
			events |= POLL_INPUT;
		describe_input(stream, events, query);
	}
	lock_drop(&stream->side[RX].lock);
	return events;
}

static bool ring_has_room(struct stream *stream)
{
	const struct stream_side *side = &stream->side[TX];
	const struct ring *ring = &stream->link->tx;

	return ring->size - (side->position - side->known_head) >= ring_wake_room(ring) ||
	       stream_room(stream) >= ring_wake_room(ring);
}

/* False too if the ring turns out to be closed. */
static bool ring_is_writable(struct stream *stream, struct poll_query *query)
{
	struct link *link = stream->link;
	uint64_t deadline;

	if (!ring_has_room(stream)) {
		/*
		 * Sequentially consistent: the reader sees this, or the looks below see its
		 * progress.
		 */
		if (query->arm)
			atomic_exchange(&link->tx.control->writer_armed, 1);
		atomic_thread_fence(memory_order_seq_cst);
		link_progress(link);
	}
	if (!(load_acquire(&link->tx.control->tail) & RING_OPEN)) {
		stream_set_open(stream, TX, false);
		return false;
	}
	stream_suggest_spin(stream, query);
	if (ring_has_room(stream))
		return true;
	deadline = stall_check(stream);
	if (deadline)
		query->deadline = min_u64(query->deadline, deadline);
	return false;
}

/* Whether a send is to go on, in the larger ring or else through the kernel. */
static bool growth_is_over(struct stream *stream, struct poll_query *query)
{
	uint64_t deadline;

	if (!tx_is_growing(stream))
		return true;
	if (query->arm)
		atomic_exchange(&stream->link->tx.control->writer_armed, 1);
	deadline = stall_check_growth(stream);
	if (!deadline || stream_open_tx(stream) || !tx_is_growing(stream))
		return true;
	stream_suggest_spin(stream, query);
	query->deadline = min_u64(query->deadline, deadline);
	return false;
}

bool stream_poll_room(struct stream *stream, struct poll_query *query, bool gives_up)
{
	struct stream_side *side = &stream->side[TX];
	bool ready;

	lock_take(&side->lock);
	if (gives_up && (side->open || tx_is_growing(stream)))
		stall_hand_over(stream);
	ready = (side->open && ring_is_writable(stream, query)) ||
		(!side->open && growth_is_over(stream, query));
	if (ready)
		stall_end(stream, true);
	lock_drop(&side->lock);
	return ready;
}

/* Such a peer, as an echo, is about to wait for this end, which a send would keep from reading. */
static bool peer_is_far_ahead(const struct stream *stream)
{
	const struct ring *ring = &stream->link->rx;

	return ring_position(load_relaxed(&ring->control->tail)) -
		       load_relaxed(&ring->control->head) >
	       ring_wake_room(ring);
}

/* A send that finds the ring full waits for room or goes to the kernel, so it fails only with that.
 */
static bool send_would_succeed(struct stream *stream, struct poll_query *query)
{
	/* The tail's line is the busiest, so it is left to the send to find that the ring has
	 * closed. */
	if (ring_has_room(stream) && stream->side[TX].direct) {
		stream_suggest_spin(stream, query);
		return true;
	}
	return (!ring_has_room(stream) && !stall_is_saturated(stream) &&
		!peer_is_far_ahead(stream) &&
		socket_watch_events(&stream->watch, POLL_OUTPUT) & POLLOUT) ||
	       ring_is_writable(stream, query);
}

/* Nobody saw whether a write that bypassed the stream found room, so the kernel's edges count. */
static void follow_bypass(struct stream *stream)
{
	struct stream_side *side = &stream->side[TX];
	const uint64_t reports = socket_watch_reports(&stream->watch);

	side->blocked |= reports != side->bypass_reports;
	side->bypass_reports = reports;
}

static uint32_t poll_tx(struct stream *stream, struct poll_query *query)
{
	struct stream_side *side = &stream->side[TX];
	uint32_t kernel;
	bool writable;

	lock_take(&side->lock);
	if (unlikely(side->bypassed))
		follow_bypass(stream);
	writable = side->open && send_would_succeed(stream, query);
	if (side->settling)
		stream_settle_tx(stream);
	if (unlikely(side->courier))
		look_again_soon(query);
	kernel = socket_watch_events(&stream->watch,
				     side->open ? STATE_EVENTS : STATE_EVENTS | POLL_OUTPUT);
	if (side->open ? kernel & POLLHUP : kernel & POLLOUT && !side->settling)
		writable = true;
	if (unlikely(!writable) && !side->open && !side->settling)
		stall_note_full_kernel(stream);
	if (writable && side->blocked) {
		side->room_edges++;
		stall_end(stream, query->is_transfer);
	}
	/* As after a send that found no room, which now would not tell the other waiters. */
	if (unlikely(!writable && !side->blocked))
		wait_queue_wake(&stream->pollable.waiters);
	side->blocked = !writable;
	query->edge += side->room_edges;
	lock_drop(&side->lock);
	return (kernel & STATE_EVENTS) | (writable ? POLL_OUTPUT : 0);
}

/* An event that comes is an edge. One that goes, as an error does when it is read, is not. */
static ALWAYS_INLINE uint32_t count_state_edges(struct stream *stream, uint32_t state)
{
	if (unlikely(load_relaxed(&stream->last_state) != state) &&
	    state & ~atomic_exchange(&stream->last_state, state))
		stream->state_edges++;
	/* A FIN or reset after a shutdown is an edge, although it may change no event. */
	return load_relaxed(&stream->state_edges) + load_relaxed(&stream->watch.hang_ups) +
	       load_relaxed(&stream->stamps.errors.edges);
}

static NOINLINE uint32_t poll_fully(struct stream *stream, struct poll_query *query)
{
	uint32_t events = 0;

	if (unlikely(load_relaxed(&stream->state) == STREAM_OFFERED))
		stream_collect_answer(stream);
	if (unlikely(!stream->watch.active)) {
		stream_lock(stream);
		/*
		 * The watch's first report is the edge for what came while there was none. A filter
		 * may allow starting one, but not running the reactor.
		 */
		if (stream->eligibility.barred & BLOCKER_SANDBOX ||
		    socket_watch_start(&stream->watch))
			look_again_soon(query);
		else
			reactor_poll();
		stream_unlock(stream);
	}
	query->edge = 0;
	if (query->events & POLL_OUTPUT)
		events |= poll_tx(stream, query);
	if (query->events & POLL_INPUT || !(query->events & POLL_OUTPUT))
		events |= poll_rx(stream, query);
	query->edge += (uint64_t)count_state_edges(stream, events & STATE_EVENTS) << 48;
	if (error_queue_has_entries(&stream->stamps.errors) && !query->is_transfer)
		events |= POLLERR;
	return events & (query->events | POLL_ALWAYS);
}

/* What a spin asks over and over: input alone, on an open ring with a quiet kernel socket. */
static ALWAYS_INLINE bool poll_direct(struct stream *stream, struct poll_query *query,
				      uint32_t *events)
{
	const struct stream_side *side = &stream->side[RX];

	if (!side->direct || stream->low_water > 1 || !stream->watch.active)
		return false;
	query->edge = kernel_edge(stream);
	if (socket_watch_suspects(&stream->watch, POLL_INPUT | STATE_EVENTS) || !rx_refresh(stream))
		return false;
	if (side->position != load_relaxed(&stream->link->rx.control->head))
		*events = query->events & POLL_INPUT;
	query->edge += side->position + ((uint64_t)count_state_edges(stream, 0) << 48);
	describe_ring(stream->link->rx.control, side->position, query);
	stream_suggest_spin(stream, query);
	return true;
}

uint32_t stream_poll(struct pollable *pollable, struct poll_query *query)
{
	struct stream *stream = container_of(pollable, struct stream, pollable);
	uint32_t events = 0;
	bool answered;

	if ((query->events & (POLLIN | POLL_OUTPUT)) != POLLIN || query->arm ||
	    query->low_water > 1 ||
	    (error_queue_has_entries(&stream->stamps.errors) && !query->is_transfer))
		return poll_fully(stream, query);
	lock_take(&stream->side[RX].lock);
	answered = poll_direct(stream, query, &events);
	lock_drop(&stream->side[RX].lock);
	return likely(answered) ? events : poll_fully(stream, query);
}
