/* Keeps a stream's path and reason where `shunt stat`, the log and the API can see them. */
#include <stdio.h>

#include "base/log.h"
#include "tcp/internal.h"

/* Whether an operator who asked for a fast path would call this a fallback. */
static bool is_fallback(const struct stream *stream, enum reason reason)
{
	return reason == REASON_RULE ? stream->policy.path != ALLOW_KERNEL
				     : reason_is_fallback(reason);
}

#define NAME_SIZE (2 * ENDPOINT_TEXT_SIZE + 24)

static const char *name_of(const struct stream *stream, char name[NAME_SIZE])
{
	char local[ENDPOINT_TEXT_SIZE], remote[ENDPOINT_TEXT_SIZE];
	struct flow flow = { 0 };

	flow_of_socket(&flow, stream_fd(stream));
	snprintf(name, NAME_SIZE, "fd %d %s -> %s", stream_fd(stream),
		 endpoint_format(&flow.local, local), endpoint_format(&flow.remote, remote));
	return name;
}

static NOINLINE void log_fallback(const struct stream *stream, enum reason reason)
{
	char name[NAME_SIZE], cause[SOCKET_OPTION_CAUSE_SIZE];

	log_write(stream->policy.on_fallback == FALLBACK_QUIET ? LOG_LEVEL_INFO : LOG_LEVEL_ERROR,
		  "%s: on the kernel: %s (%s)", name_of(stream, name), reason_name(reason),
		  socket_option_cause(reason, stream->eligibility.option, cause));
}

static NOINLINE void log_upgrade(const struct stream *stream)
{
	char name[NAME_SIZE];

	log_info("%s: upgraded to %s", name_of(stream, name), path_name(stream->link->path));
}

static void publish_reason(const struct stream *stream)
{
	const struct direction_stats *sides = stream->stats->direction;
	const bool fast = load_relaxed(&sides[RX].path) || load_relaxed(&sides[TX].path);

	store_relaxed(&stream->stats->option, stream->eligibility.option);
	stats_set_reason(stream->stats, fast ? REASON_NONE : stream->reason);
}

void stream_set_reason(struct stream *stream, enum reason reason)
{
	if (atomic_exchange(&stream->reason, reason) != reason && is_fallback(stream, reason)) {
		if (log_threshold >= LOG_LEVEL_INFO || stream->policy.on_fallback != FALLBACK_QUIET)
			log_fallback(stream, reason);
		if (stream->policy.on_fallback == FALLBACK_FAIL && !reason_is_passing(reason))
			stream->failed = true;
	}
	publish_reason(stream);
}

void stream_list_late(struct stream *stream)
{
	stream->stats = stats_try_open(stream_fd(stream), IPPROTO_TCP, stream->port);
	for (enum direction direction = RX; direction <= TX; direction++)
		if (stream->side[direction].open)
			stats_set_path(stream->stats, direction, stream->link->path, REASON_NONE);
	publish_reason(stream);
}

void stream_label_late(struct stream *stream, const struct flow *flow)
{
	/* Of a socket from another program, the lower port is the likelier to be the server's. */
	const bool is_server = stream->role == ROLE_UNKNOWN
				       ? ntohs(flow->local.port) < ntohs(flow->remote.port)
				       : stream->role == ROLE_SERVER;

	stream->port = is_server ? flow->local.port : flow->remote.port;
	stats_relabel(stream->stats,
		      &(struct stats_label){ .port = stream->port, .protocol = IPPROTO_TCP });
}

static void change_path(struct stream *stream, enum direction direction, bool open,
			enum reason cause)
{
	stream->side[direction].open = open;
	stream->side[direction].direct = false;
	stats_set_path(stream->stats, direction, open ? stream->link->path : PATH_KERNEL, cause);
	if (direction == RX)
		store_relaxed(&stream->pollable.input_line,
			      open ? &stream->link->rx.control->tail : NULL);
	if (direction == TX && !open)
		stamps_leave_ring(stream);
	if (open) {
		window_aim(stream, direction);
		stream->stats->upgrades++;
		/* What a seal will mean, unless this end names another cause for it. */
		stream->reason = REASON_PEER_SEALED;
		if (!load_relaxed(&stream->stats->direction[!direction].path))
			log_upgrade(stream);
	}
	publish_reason(stream);
}

void stream_set_closed(struct stream *stream, enum direction direction, enum reason cause)
{
	struct link *link = stream->link;

	if (!stream->side[direction].open)
		return;
	if (!cause && link)
		cause = link->ops->why_closed && !link->ended
				? link->ops->why_closed(link, direction)
				: link->ended;
	change_path(stream, direction, false, cause ? cause : REASON_PEER_SEALED);
}

void stream_set_open(struct stream *stream, enum direction direction, bool open)
{
	if (stream->side[direction].open == open)
		return;
	if (open)
		change_path(stream, direction, true, REASON_NONE);
	else
		stream_set_closed(stream, direction, REASON_NONE);
}

bool stream_may_switch(struct stream *stream, enum direction direction)
{
	return eligibility_allows(&stream->eligibility, direction) && !stream->link->ended &&
	       !pollable_is_pinned(&stream->pollable, direction);
}

bool stream_saw_every_byte(struct stream *stream, enum direction direction, uint64_t position)
{
	struct stream_side *side = &stream->side[direction];
	const uint64_t other_bytes = position - load_relaxed(&side->kernel_bytes);

	if (!side->recount && other_bytes != side->other_bytes) {
		stream->eligibility.kept[direction] |= BLOCKER_UNSEEN_CALLS;
		stream_set_reason(stream, REASON_UNSEEN_CALLS);
		return false;
	}
	side->other_bytes = other_bytes;
	side->recount = false;
	return true;
}

void stream_count_kernel(struct stream *stream, enum direction direction,
			 const struct transfer *transfer, size_t size)
{
	struct direction_stats *stats = &stream->stats->direction[direction];
	struct stream_side *side = &stream->side[direction];

	store_relaxed(&side->calls, load_relaxed(&side->calls) + 1);
	stats_add(&side->kernel_bytes, size);
	stats_add(&stats->kernel_calls, 1);
	stats_add(&stats->kernel_bytes, size);
	if (tap_is_on())
		stream_tap_transfer(stream, direction, false, transfer, size);
}

void stream_refresh_paths(struct stream *stream)
{
	struct link *link;

	stream_lock(stream);
	link = stream->link;
	if (link) {
		link_progress(link);
		stream_set_open(stream, RX, load_acquire(&link->rx.control->tail) & RING_OPEN);
		if (!(load_acquire(&link->tx.control->tail) & RING_OPEN))
			stream_set_open(stream, TX, false);
	}
	stream_unlock(stream);
}
