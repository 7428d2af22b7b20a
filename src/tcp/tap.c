/* Shows a stream's bytes and its end to the tap. */
#include <linux/sockios.h>

#include "base/hash.h"
#include "base/scratch.h"
#include "base/sys.h"
#include "session/owner.h"
#include "tcp/internal.h"
#include "tcp/position.h"

/* How often the kernel is asked whether it has moved bytes that the tap did not see. */
#define COUNT_INTERVAL SECOND

/* Unlike getpeername, this works during a connect and after a reset. */
int stream_find_flow(const struct stream *stream, struct flow *flow)
{
	struct sockaddr_storage peer = { 0 };
	const socklen_t size = sizeof(struct sockaddr_in6);
	const int fd = stream_fd(stream);

	if (endpoint_of_socket(&flow->local, fd, SYS_getsockname) ||
	    (sys_getsockopt(fd, SOL_SOCKET, SO_PEERNAME, &peer, size) &&
	     sys_getsockopt(fd, SOL_SOCKET, SO_PEERNAME, &peer, sizeof(struct sockaddr_in))))
		return -ENOTCONN;
	return endpoint_from_sockaddr(&flow->remote, (const struct sockaddr *)&peer, size)
		       ? 0
		       : -ENOTCONN;
}

/* A socket from another program may have either role. */
static bool is_recorded(enum role role, const struct flow *flow)
{
	if (!config.records)
		return false;
	if (role != ROLE_UNKNOWN)
		return config_policy(IPPROTO_TCP, role, flow, true).record;
	return config_policy(IPPROTO_TCP, ROLE_CLIENT, flow, true).record ||
	       config_policy(IPPROTO_TCP, ROLE_SERVER, flow, true).record;
}

/* Only a client sends before it is connected. */
static enum role role_of(const struct stream *stream)
{
	return stream->state == STREAM_UNCONNECTED ? ROLE_CLIENT : stream->role;
}

/* What this process and its ancestors have moved. A read from the ring is yet to be counted. */
static ALWAYS_INLINE uint64_t bytes_moved(const struct stream *stream, enum direction direction)
{
	const struct stream_side *side = &stream->side[direction];
	const uint64_t moved = load_relaxed(&side->kernel_bytes) + side->earlier_bytes;

	if (direction == TX)
		return moved + side->position;
	return moved + (stream->link ? load_relaxed(&stream->link->rx.control->head) : 0);
}

/* A recording may be converted in parts, each of which has either end, or both. */
static uint32_t number_connection(const struct tap *tap)
{
	const struct flow *flow = &tap->flow;
	struct owner peer = { 0 };

	if (tap->is_recorded && (endpoint_is_loopback(&flow->remote) ||
				 endpoint_same_address(&flow->local, &flow->remote)))
		owner_find_once(&peer, flow);
	return (uint32_t)(hash_word(0, tap->socket) + hash_word(0, peer.cookie));
}

static NOINLINE void aim(struct stream *stream, enum direction direction, uint64_t offset)
{
	const enum role role = role_of(stream);
	const struct stream_side *other = &stream->side[!direction];
	struct tap *tap = &stream->taps[direction];
	struct flow flow = { 0 };

	stream_find_flow(stream, &flow);
	tap_aim(tap, stream_fd(stream), &flow, is_recorded(role, &flow));
	tap->connection = number_connection(tap);
	tap->offset = offset;
	if (role == ROLE_UNKNOWN || offset)
		return;
	tap->flags = CAPTURE_FROM_START | (role == ROLE_SERVER ? CAPTURE_SERVER : 0);
	/* Of the other direction, only the counters can be read without its lock. */
	if (!load_relaxed(&other->kernel_bytes) &&
	    !load_relaxed(&stream->stats->direction[!direction].fast_bytes))
		tap->flags |= CAPTURE_OPENING;
}

/* `counted` bytes are in the stream's counts already, and yet to be shown. */
static ALWAYS_INLINE struct tap *find_tap(struct stream *stream, enum direction direction,
					  size_t counted)
{
	struct tap *tap = &stream->taps[direction];
	const uint64_t moved = bytes_moved(stream, direction);
	const uint64_t offset = moved - min_u64(moved, counted);

	if (unlikely(tap->is_ignored || !tap_takes_bytes()))
		return NULL;
	if (unlikely(!tap->socket))
		aim(stream, direction, offset);
	if (unlikely(!tap_is_wanted(tap))) {
		tap->flags = 0;
		return NULL;
	}
	/* Other holders move the ring's head too, and tell of that themselves. */
	if (likely(!stream->eligibility.holders.shared))
		tap->offset = max_u64(tap->offset, offset);
	return tap;
}

/* A link that fails sends bytes of its own through the kernel. */
static bool kernel_has_only_program_bytes(const struct stream *stream)
{
	return !stream_uses_device(stream) && !stream->side[TX].courier &&
	       !(stream->link && (stream->link->rx_unsettled || stream->link->tx_unsettled));
}

/* The kernel's count, or UINT64_MAX. It says whether the process has seen every byte. */
static NOINLINE uint64_t ask_kernel(struct stream *stream, enum direction direction, uint64_t now)
{
	struct tap *tap = &stream->taps[direction];
	uint64_t count;

	tap->next_look = now + COUNT_INTERVAL;
	if (!position_at_least(stream_fd(stream), direction, stream->role, &count))
		return UINT64_MAX;
	tap->is_contradicted = count != load_relaxed(&stream->side[direction].kernel_bytes);
	return count;
}

static NOINLINE void show_count(struct stream *stream, enum direction direction, uint64_t count,
				uint8_t flags)
{
	struct tap *tap = &stream->taps[direction];
	const struct iovec part = { &count, sizeof(count) };
	struct capture_record record = { .kind = CAPTURE_COUNT,
					 .flags = flags |
						  (stream->role == ROLE_UNKNOWN ? CAPTURE_CUT : 0),
					 .direction = (uint8_t)direction,
					 .size = sizeof(count),
					 .time = clock_wall(),
					 .offset = tap->offset };

	if (count != UINT64_MAX && kernel_has_only_program_bytes(stream))
		tap_write(tap, &record, &(struct datagram){ .parts = &part, .size = part.iov_len });
}

/*
 * CAPTURE_EXACT or 0. A ring opens only after a comparison with the kernel's count. While others
 * hold the socket, a comparison is good for the moment alone.
 */
static ALWAYS_INLINE uint8_t exactness(const struct stream *stream, enum direction direction,
				       bool has_compared)
{
	const struct tap *tap = &stream->taps[direction];

	return role_of(stream) != ROLE_UNKNOWN && !tap->is_contradicted &&
			       !stream->side[direction].other_bytes &&
			       (has_compared || !stream->eligibility.holders.shared)
		       ? CAPTURE_EXACT
		       : 0;
}

static ALWAYS_INLINE void show(struct stream *stream, enum direction direction, bool by_ring,
			       struct datagram *bytes, uint8_t flags)
{
	struct tap *tap = &stream->taps[direction];
	const uint64_t time = clock_wall();
	const uint64_t count = unlikely(!by_ring) && time >= tap->next_look
				       ? ask_kernel(stream, direction, time)
				       : UINT64_MAX;
	const uint8_t exact = exactness(stream, direction, count != UINT64_MAX);

	for (;;) {
		const uint16_t length = (uint16_t)min_size(bytes->size, CAPTURE_MAX_SEGMENT);
		const struct capture_record record = {
			.kind = CAPTURE_STREAM,
			.flags = flags | exact,
			.direction = (uint8_t)direction,
			.path = (uint8_t)(by_ring ? stream->link->path : PATH_KERNEL),
			.size = flags & CAPTURE_HIDDEN ? 0 : length,
			.time = time,
			.offset = tap->offset,
			.length = length,
		};

		tap_show(tap, &record, bytes);
		tap->offset += length;
		if (likely(length == bytes->size))
			break;
		if (flags & CAPTURE_HIDDEN)
			bytes->size -= length;
		else
			datagram_take(bytes, NULL, length);
	}
	if (unlikely(count != UINT64_MAX))
		show_count(stream, direction, count, exact);
}

/* The relay has shown the bytes that came back with the socket. */
static bool is_transplanted(const struct stream *stream)
{
	return stream->link == &stream->remnant && !stream->remnant.former_ops;
}

static ALWAYS_INLINE bool wants(struct stream *stream, enum direction direction, bool by_ring,
				size_t counted)
{
	return !(by_ring && is_transplanted(stream)) && find_tap(stream, direction, counted);
}

void stream_tap_buffer(struct stream *stream, enum direction direction, bool by_ring,
		       const void *bytes, size_t size)
{
	const struct iovec part = { (void *)bytes, size };

	if (direction == RX && tap_times_reads())
		stream_time_read(stream, by_ring, size);
	if (size && wants(stream, direction, by_ring, by_ring && direction == TX ? size : 0))
		show(stream, direction, by_ring, &(struct datagram){ .parts = &part, .size = size },
		     0);
}

static NOINLINE void show_piece(struct stream *stream, enum direction direction, bool by_ring,
				struct datagram bytes, uint8_t flags)
{
	show(stream, direction, by_ring, &bytes, flags);
}

/* Returns how much of it is left. */
static size_t show_file(struct stream *stream, bool by_ring, const struct transfer *transfer,
			size_t size)
{
	struct scratch scratch;
	void *buffer = scratch_take(&scratch, min_size(size, CAPTURE_MAX_SEGMENT));
	off_t offset = transfer->file_offset + (off_t)transfer->done;

	for (long got = 1; buffer && size && got > 0;) {
		got = sys_call(SYS_pread64, transfer->file, buffer,
			       min_size(size, CAPTURE_MAX_SEGMENT), offset);
		if (got > 0) {
			const struct iovec part = { buffer, (size_t)got };

			show_piece(stream, TX, by_ring,
				   (struct datagram){ .parts = &part, .size = part.iov_len }, 0);
			size -= (size_t)got;
			offset += got;
		}
	}
	scratch_drop(&scratch);
	return size;
}

void stream_tap_transfer(struct stream *stream, enum direction direction, bool by_ring,
			 const struct transfer *transfer, size_t size)
{
	const bool is_hidden = !transfer->parts || (direction == RX && transfer->flags & MSG_TRUNC);

	if (direction == RX && tap_times_reads() && !transfer->done)
		stream_time_read(stream, by_ring, size);
	if (!wants(stream, direction, by_ring, by_ring && direction == RX ? 0 : size))
		return;
	if (!transfer->parts && direction == TX && transfer->size && transfer->file >= 0)
		size = show_file(stream, by_ring, transfer, size);
	if (size)
		show_piece(stream, direction, by_ring,
			   (struct datagram){ .parts = transfer->next.part,
					      .offset = transfer->next.skip,
					      .size = size },
			   is_hidden ? CAPTURE_HIDDEN : 0);
}

void stream_tap_end(struct stream *stream, enum direction direction, int error)
{
	const bool is_reset = error == -ECONNRESET;
	struct tap *tap = error && !is_reset ? NULL : find_tap(stream, direction, 0);

	/* A read also ends after this end's SHUT_RD. */
	if (tap && (is_reset || direction == TX || sys_has_fin(stream_fd(stream), true)))
		tap_note(tap, is_reset ? CAPTURE_RESET : CAPTURE_FIN, direction,
			 exactness(stream, direction, false));
}

void stream_tap_counts(struct stream *stream)
{
	for (enum direction direction = RX; direction <= TX; direction++) {
		const bool is_new = !stream->taps[direction].socket;
		struct tap *tap = stream->state == STREAM_UNCONNECTED || (is_new && !config.records)
					  ? NULL
					  : find_tap(stream, direction, 0);
		const uint64_t count =
			tap ? ask_kernel(stream, direction, clock_wall()) : UINT64_MAX;

		show_count(stream, direction, count, exactness(stream, direction, true));
	}
}

static bool close_resets(const struct stream *stream)
{
	struct linger linger = { 0 };

	sys_getsockopt(stream_fd(stream), SOL_SOCKET, SO_LINGER, &linger, sizeof(linger));
	return (linger.l_onoff && !linger.l_linger) || stream_ring_unread(stream) ||
	       (kernel_has_only_program_bytes(stream) &&
		sys_ioctl_count(stream_fd(stream), SIOCINQ) > 0);
}

void stream_tap_close(struct stream *stream, bool is_last_holder)
{
	const bool was_used = stream->taps[RX].socket || stream->taps[TX].socket;
	struct tap *tap;

	/* The parent of a server's child has nothing to tell. */
	if (!was_used && !(is_last_holder && config.records))
		return;
	stream_tap_counts(stream);
	tap = find_tap(stream, TX, 0);
	if (!tap)
		return;
	if (is_last_holder && stream_fd(stream) >= 0)
		tap_note(tap, close_resets(stream) ? CAPTURE_RESET : CAPTURE_FIN, TX,
			 exactness(stream, TX, false));
	tap_note(tap, CAPTURE_CLOSE, TX, is_last_holder ? CAPTURE_LAST : 0);
}

void stream_reset_taps(struct stream *stream, bool is_stand_in)
{
	stream->taps[RX] = stream->taps[TX] = (struct tap){ .is_ignored = is_stand_in };
}
