/* Lends the application a piece of a ring, to read or to fill in place. */
#include <unistd.h>

#include "base/sys.h"
#include "tcp/ring_io.h"

void window_close(struct window *window)
{
	if (window->memory)
		sys_unmap(window->memory, window->size);
	*window = (struct window){ 0 };
}

void window_lose_link(struct window *window)
{
	window->current = false;
	if (!window->lent)
		window_close(window);
}

void window_aim(struct stream *stream, enum direction direction)
{
	struct stream_side *side = &stream->side[direction];
	const struct ring *ring = stream_ring(stream, direction);

	if (side->window.current && side->window.shows != ring->data)
		window_lose_link(&side->window);
	side->data = side->window.current ? side->window.memory : ring->data;
	side->span = side->window.current ? side->window.size : ring->size;
}

static NOINLINE bool open_window(struct stream *stream, enum direction direction)
{
	struct window *window = &stream->side[direction].window;
	const struct ring *ring = stream_ring(stream, direction);

	if (direction == TX) {
		/* A reader that has closed the ring may be trimming it, and has missed this. */
		atomic_store(&ring->control->writer_reserves, 1);
		if (!(atomic_load(&ring->control->tail) & RING_OPEN))
			return false;
	}
	window->size = 2 * (size_t)ring->size;
	window->memory = sys_map(window->size, -1);
	if (!window->memory || sys_map_onto(ring->data, ring->size, window->memory, true) ||
	    sys_map_onto(ring->data, ring->size, window->memory + ring->size, true)) {
		window_close(window);
		window->failed = true;
		return false;
	}
	window->current = true;
	window->shows = ring->data;
	window_aim(stream, direction);
	return true;
}

static bool may_lend(struct stream *stream, enum direction direction)
{
	const struct stream_side *side = &stream->side[direction];

	if (unlikely(!side->direct || side->window.lent))
		return false;
	return likely(side->window.current) ||
	       (!side->window.failed && open_window(stream, direction));
}

static void lend(struct stream_side *side, const uint8_t *piece, size_t size)
{
	side->window.lent = (uint8_t *)piece;
	side->window.lent_size = size;
	/* Every other call now takes the long way, which knows of the loan. */
	side->direct = false;
}

static void take_back(struct window *window)
{
	window->lent = NULL;
	if (unlikely(!window->current))
		window_close(window);
}

size_t stream_lend(struct stream *stream, const void **lent, size_t size, bool whole, bool lingers)
{
	struct stream_side *side = &stream->side[RX];
	const size_t wanted = whole ? size : min_size(size, RING_STEP);
	const bool capped = wanted < size;
	const uint8_t *bytes;

	if ((capped && (size_t)load_relaxed(&stream->low_water) > wanted) || !may_lend(stream, RX))
		return 0;
	/* The reactor may have reported bytes that were read long since. */
	if (unlikely(socket_watch_suspects(&stream->watch, KERNEL_INPUT)))
		socket_watch_events(&stream->watch, KERNEL_INPUT);
	size = wanted;
	bytes = rx_find_bytes(stream, &size, whole);
	if (!bytes && lingers) {
		const uint64_t head = side->position;

		size = wanted;
		bytes = rx_linger(stream) ? rx_locate(stream, head, &size, whole) : NULL;
	}
	if (!bytes)
		return 0;
	lend(side, bytes, size);
	side->window.in_ring = true;
	*lent = side->window.lent;
	if (tap_is_on())
		stream_tap_buffer(stream, RX, true, bytes, size);
	rx_keep_pace(stream);
	/* An edge-triggered caller takes a short count for all that there is. */
	if (capped && size == wanted) {
		side->short_counts++;
		wait_queue_wake(&stream->pollable.waiters);
	}
	return size;
}

/* Puts a private copy behind the same addresses, in one step for a thread that is reading them. */
static bool make_private(const struct window *window)
{
	const size_t page = (size_t)getpagesize(), lead = (uintptr_t)window->lent % page;
	const size_t size = (lead + window->lent_size + page - 1) / page * page;
	uint8_t *copy = sys_map(size, -1);

	if (!copy)
		return false;
	memcpy(copy + lead, window->lent, window->lent_size);
	if (!sys_map_onto(copy, size, window->lent - lead, false))
		return true;
	sys_unmap(copy, size);
	return false;
}

void window_leave_ring(struct stream *stream)
{
	struct window *window = &stream->side[RX].window;

	window->exposed = !make_private(window);
	window->current = window->in_ring = false;
	window_aim(stream, RX);
	/* A vfork child cannot use the device. It is here to seal, which tells the writer. */
	if (process_is_vfork_child())
		rx_advance(stream, window->lent_size, true);
	else
		rx_consume(stream, window->lent_size, true);
}

int stream_release(struct stream *stream, const void *bytes)
{
	struct stream_side *side = &stream->side[RX];
	struct window *window = &side->window;
	const bool exposed = window->exposed;

	if (!bytes || bytes != window->lent)
		return 0;
	if (likely(window->in_ring)) {
		window->in_ring = false;
		side->direct = side->open;
		rx_consume(stream, window->lent_size, true);
	}
	take_back(window);
	return exposed ? -ENOMEM : 0;
}

void *stream_reserve(struct stream *stream, size_t size)
{
	uint8_t *room = may_lend(stream, TX) ? tx_find_room(stream, size, RING_STEP) : NULL;

	if (room)
		lend(&stream->side[TX], room, size);
	return room;
}

int stream_commit(struct stream *stream, const void *bytes, size_t size, void *spare, bool to_spare)
{
	struct stream_side *side = &stream->side[TX];
	struct window *window = &side->window;
	int result = size <= window->lent_size ? 0 : -EINVAL;

	if (!bytes || bytes != window->lent)
		return -EINVAL;
	/* A ring that closed meanwhile has not opened again. */
	side->direct = side->open && !side->unfinished && !side->stamps;
	if (size && !result &&
	    (to_spare || !side->direct || stream->failed ||
	     socket_watch_suspects(&stream->watch, POLL_ALWAYS) ||
	     !tx_commit(stream, size, true))) {
		memcpy(spare, bytes, size);
		result = STREAM_CONTINUE;
	}
	if (tap_is_on() && !result)
		stream_tap_buffer(stream, TX, true, bytes, size);
	take_back(window);
	return result;
}
