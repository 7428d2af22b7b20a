/* Shows a stream's bytes and its end to the tap. */
#include <linux/sockios.h>

#include "base/scratch.h"
#include "base/sys.h"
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

/* `size` is that of the bytes which have just been counted, and are yet to be shown. */
static NOINLINE void aim(struct stream *stream, enum direction direction, size_t size)
{
	const struct stream_side *side = &stream->side[direction];
	struct tap *tap = &stream->taps[direction];
	struct flow flow = { 0 };
	const uint64_t moved = load_relaxed(&side->kernel_bytes) + side->earlier_bytes +
			       (stream->link ? side->position : 0);

	stream_find_flow(stream, &flow);
	tap_aim(tap, stream_fd(stream), &flow,
		config.records && config_policy(IPPROTO_TCP, stream->role, &flow, true).record);
	/* A reader's position is the ring's tail, and so may be ahead of it. */
	if (stream->role != ROLE_UNKNOWN &&
	    (moved <= size || (!side->kernel_bytes && !side->earlier_bytes && direction == RX &&
			       load_relaxed(&stream->link->rx.control->head) <= size)))
		tap->flags =
			CAPTURE_FROM_START | (stream->role == ROLE_SERVER ? CAPTURE_SERVER : 0);
}

static ALWAYS_INLINE struct tap *find_tap(struct stream *stream, enum direction direction,
					  size_t size)
{
	struct tap *tap = &stream->taps[direction];

	if (unlikely(tap->is_ignored))
		return NULL;
	if (unlikely(!tap->socket))
		aim(stream, direction, size);
	if (likely(tap_is_wanted(tap)))
		return tap;
	tap->flags = 0;
	return NULL;
}

/* A link that fails sends bytes of its own through the kernel. */
static bool kernel_has_only_program_bytes(const struct stream *stream)
{
	return !stream_uses_device(stream) && !stream->side[TX].courier &&
	       !(stream->link && (stream->link->rx_unsettled || stream->link->tx_unsettled));
}

static NOINLINE void show_count(struct stream *stream, struct tap *tap, enum direction direction)
{
	uint64_t count;
	const struct iovec part = { &count, sizeof(count) };
	struct capture_record record = { .kind = CAPTURE_COUNT,
					 .direction = (uint8_t)direction,
					 .size = sizeof(count),
					 .time = clock_wall(),
					 .offset = tap->offset };

	tap->next_look = record.time + COUNT_INTERVAL;
	if (kernel_has_only_program_bytes(stream) &&
	    position_at_least(stream_fd(stream), direction, stream->role, &count))
		tap_write(tap, &record, &(struct datagram){ .parts = &part, .size = part.iov_len });
}

static ALWAYS_INLINE void show(struct stream *stream, enum direction direction, enum path path,
			       struct datagram *bytes, uint8_t flags)
{
	struct tap *tap = find_tap(stream, direction, bytes->size);
	const uint64_t time = tap ? clock_wall() : 0;

	while (tap) {
		const uint32_t length = (uint32_t)min_size(bytes->size, CAPTURE_MAX_SEGMENT);
		struct capture_record record;

		record.kind = CAPTURE_STREAM;
		record.flags = flags;
		record.direction = (uint8_t)direction;
		record.path = (uint8_t)path;
		record.size = flags & CAPTURE_HIDDEN ? 0 : length;
		record.time = time;
		record.offset = tap->offset;
		record.length = length;
		tap_write(tap, &record, bytes);
		tap->offset += length;
		if (likely(length == bytes->size))
			break;
		if (flags & CAPTURE_HIDDEN)
			bytes->size -= length;
		else
			datagram_take(bytes, NULL, length);
	}
	if (tap && path == PATH_KERNEL && time >= tap->next_look)
		show_count(stream, tap, direction);
}

/* The relay has shown the bytes that came back with the socket. */
static bool is_transplanted(const struct stream *stream)
{
	return stream->link == &stream->remnant && !stream->remnant.former_ops;
}

void stream_tap_buffer(struct stream *stream, enum direction direction, bool by_ring,
		       const void *bytes, size_t size)
{
	const struct iovec part = { (void *)bytes, size };

	if (size && !(by_ring && is_transplanted(stream)))
		show(stream, direction, by_ring ? stream->link->path : PATH_KERNEL,
		     &(struct datagram){ .parts = &part, .size = size }, 0);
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
			stream_tap_buffer(stream, TX, by_ring, buffer, (size_t)got);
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

	if ((by_ring && is_transplanted(stream)) || !find_tap(stream, direction, size))
		return;
	if (!transfer->parts && direction == TX && transfer->size && transfer->file >= 0)
		size = show_file(stream, by_ring, transfer, size);
	if (size)
		show(stream, direction, by_ring ? stream->link->path : PATH_KERNEL,
		     &(struct datagram){ .parts = transfer->next.part,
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
		tap_note(tap, is_reset ? CAPTURE_RESET : CAPTURE_FIN, direction, 0);
}

void stream_tap_counts(struct stream *stream)
{
	for (enum direction direction = RX; direction <= TX; direction++) {
		const bool is_new = !stream->taps[direction].socket;
		struct tap *tap = stream->state == STREAM_UNCONNECTED || (is_new && !config.records)
					  ? NULL
					  : find_tap(stream, direction, 0);

		if (tap)
			show_count(stream, tap, direction);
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
		tap_note(tap, close_resets(stream) ? CAPTURE_RESET : CAPTURE_FIN, TX, 0);
	tap_note(tap, CAPTURE_CLOSE, TX, is_last_holder ? CAPTURE_LAST : 0);
}

void stream_reset_taps(struct stream *stream, bool is_stand_in)
{
	stream->taps[RX] = stream->taps[TX] = (struct tap){ .is_ignored = is_stand_in };
}
