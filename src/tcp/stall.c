/*
 * A ring holds less than the kernel's buffers, so a full one must not refuse bytes. A send waits
 * for a reader that is draining it quickly, and otherwise seals it and goes on with the kernel.
 */
#include <errno.h>

#include "base/sys.h"
#include "tcp/internal.h"

/* Sends that find the ring full at shorter intervals belong to one run. */
#define RUN_GAP (10 * MILLISECOND)
/* Once the kernel would be full too, the reader may be slow, or away for this long. */
#define SATURATED_PATIENCE (20 * MILLISECOND)
/* A reader may have had another cause to close a ring that was about to grow. */
#define LONGEST_GROWTH_PATIENCE SECOND
/* A writer that is held back for longer brings its statistics up to date this often. */
#define LOOK_INTERVAL (100 * MILLISECOND)
/* No less than a receiver's buffer grows to by itself. */
#define RECEIVE_BUFFER ((uint64_t)6 << 20)

static uint64_t patience(const struct stream *stream)
{
	return clock_add(config.stream.stall, stream->link->patience);
}

static uint64_t reader_mark(const struct stream *stream)
{
	return stream->side[TX].known_head + load_relaxed(&stream->link->tx.control->kernel_read);
}

static void renew(struct stream *stream, uint64_t now)
{
	stream->side[TX].stall.mark = reader_mark(stream);
	stream->side[TX].stall.since = now;
}

static bool is_in_run(const struct stream *stream, uint64_t now)
{
	const struct stream_side *side = &stream->side[TX];
	/* Then the reader cannot have emptied it meanwhile. */
	const bool stayed_behind =
		side->position - side->stall.full_position < stream->link->tx.size;

	return side->stall.last_full &&
	       now - side->stall.last_full <=
		       clock_add(stayed_behind ? RUN_GAP + 2 * SATURATED_PATIENCE : RUN_GAP,
				 patience(stream));
}

void stall_end_run_if_caught_up(struct stream *stream)
{
	const struct ring_control *control = stream->link->tx.control;

	if (load_relaxed(&control->kernel_read) >= load_relaxed(&control->kernel_start))
		stream->side[TX].stall.last_full = 0;
}

void stall_note_full_kernel(struct stream *stream)
{
	struct stream_side *side = &stream->side[TX];

	side->stall.kernel_full_at = side->kernel_bytes + side->other_bytes;
	/* From here on it is the kernel that holds it back. */
	stall_end(stream, false);
}

void stall_watch_reader(struct stream *stream)
{
	struct stall *stall = &stream->side[TX].stall;

	if (stream_room(stream) == stream->link->tx.size)
		stall->since = 0;
	else if (!stall->since || stall->mark != reader_mark(stream))
		renew(stream, clock_now());
}

static bool has_run_long(const struct stream_side *side)
{
	return side->position - side->stall.run_start >= side->stall.saturating_run;
}

/* An event loop needs to hear of this, or it would never get on with its other work. */
bool stall_is_saturated(const struct stream *stream)
{
	return has_run_long(&stream->side[TX]) && is_in_run(stream, clock_now());
}

static void start_run(struct stream *stream)
{
	struct stream_side *side = &stream->side[TX];
	const int send_buffer = sys_socket_option(stream_fd(stream), SOL_SOCKET, SO_SNDBUF);

	side->stall.run_start = side->position;
	side->stall.saturating_run = RECEIVE_BUFFER + (send_buffer > 0 ? (uint64_t)send_buffer : 0);
}

/* However often the writer looks, it is one stall until a byte has moved. Returns the next look. */
static uint64_t hold_back(struct stream *stream, uint64_t now, uint64_t deadline)
{
	const struct stream_side *side = &stream->side[TX];
	struct stall_timing *stall = &stream->stall_timing;

	if (!stall->began || stall->position != side->position) {
		stall->began = now;
		stall->position = side->position;
		stats_add(&stream->stats->direction[TX].stalls, 1);
	}
	stats_time_stall(stream->stats, now - stall->began);
	stall->next_look = min_u64(max_u64(deadline, now), now + LOOK_INTERVAL);
	return stall->next_look;
}

void stall_end(struct stream *stream, bool has_waited)
{
	const struct stream_side *side = &stream->side[TX];
	struct stall_timing *stall = &stream->stall_timing;

	/* A writer that comes later than it was told to has been busy elsewhere. */
	if (stall->began && stall->position == side->position)
		stats_time_stall(stream->stats,
				 min_u64(clock_now(), has_waited ? FOREVER : stall->next_look) -
					 stall->began);
	stall->began = 0;
}

uint64_t stall_check(struct stream *stream)
{
	struct stream_side *side = &stream->side[TX];
	struct stall *stall = &side->stall;
	const uint64_t now = clock_now();
	const bool in_run = is_in_run(stream, now);
	uint64_t deadline;
	bool saturated;

	if (!in_run)
		start_run(stream);
	/* The kernel's buffers were full, and the reader has yet to get through what they held. */
	if (load_relaxed(&stream->link->tx.control->kernel_read) < stall->kernel_full_at)
		stall->saturating_run = 0;
	stall->last_full = now;
	stall->full_position = side->position;
	saturated = has_run_long(side);
	/* Before the run the reader may have had little to read. */
	if (!stall->since || reader_mark(stream) - stall->mark >=
				     (in_run && !saturated ? ring_wake_room(&stream->link->tx) : 1))
		renew(stream, now);
	deadline = clock_add(stall->since + (saturated ? SATURATED_PATIENCE : 0), patience(stream));
	deadline = hold_back(stream, now, deadline);
	if (now < deadline)
		return deadline;
	stall_hand_over(stream);
	return 0;
}

uint64_t stall_check_growth(struct stream *stream)
{
	struct stall *stall = &stream->side[TX].stall;
	struct link *link = stream->link;
	const uint64_t now = clock_now();
	uint64_t deadline = 0;

	if (!link->ended && stream_may_switch(stream, TX)) {
		link_progress(link);
		stream_room(stream);
		if (!stall->since || reader_mark(stream) - stall->mark >= ring_wake_room(&link->tx))
			renew(stream, now);
		deadline = stall->since + min_u64(patience(stream), LONGEST_GROWTH_PATIENCE);
	}
	if (now < deadline)
		return hold_back(stream, now, deadline);
	link->tx_is_growing = false;
	return 0;
}

void stall_hand_over(struct stream *stream)
{
	stall_end(stream, true);
	stream_seal_tx(stream, REASON_READER_AWAY);
	stream->link->tx_is_growing = false;
	stream_set_reason(stream, REASON_READER_AWAY);
}

int stall_meet_full_ring(struct stream *stream)
{
	struct link *link = stream->link;

	link_progress(link);
	if (!(load_acquire(&link->tx.control->tail) & RING_OPEN)) {
		stream_set_open(stream, TX, false);
		return 0;
	}
	if (stream_room(stream))
		return 0;
	if (!stall_check(stream))
		return 0;
	/* A kernel socket that is full of earlier bytes would not have taken these either. */
	return stall_is_saturated(stream) || !stream_poll_kernel(stream, POLLOUT) ? -EAGAIN
										  : STREAM_DRAINING;
}
