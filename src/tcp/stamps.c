/* Timestamps for bytes that go through a ring, and their keys among the kernel's. */
#include <linux/sockios.h>

#include "base/sys.h"
#include "tcp/internal.h"
#include "tcp/position.h"

/* A stamp brings back the last packet of its send. */
#define LAST_PACKET ((size_t)32 * 1024)
#define NO_BASE INT64_MIN

static bool has_keys(const struct stream_stamps *stamps)
{
	return stamps->stamping.flags & SOF_TIMESTAMPING_OPT_ID && stamps->has_base;
}

static uint64_t fast_bytes(const struct stream *stream)
{
	return stream->side[TX].earlier_bytes + stream->side[TX].position;
}

/* Exact while the ring is open, and until the next write to the kernel. */
static uint64_t kernel_bytes(const struct stream *stream)
{
	return stream->side[TX].kernel_bytes + stream->side[TX].other_bytes;
}

static struct key_shift shift_at(const struct stream *stream, uint64_t kernel_position)
{
	return (struct key_shift){
		.from = (uint32_t)(kernel_position - (uint64_t)stream->stamps.kernel_base),
		.offset = (uint32_t)(fast_bytes(stream) - stream->stamps.fast_base),
	};
}

void stamps_ask_writer(const struct stream *stream)
{
	struct link *link = stream->link;
	const bool wants_marks = stamping_is_on(&stream->stamps.stamping) || tap_times_reads();

	if (!link)
		return;
	if (load_relaxed(&link->rx.control->wants_marks) != wants_marks)
		store_relaxed(&link->rx.control->wants_marks, wants_marks);
	if (link->device_marks && stream->stamps.stamping.flags & SOF_TIMESTAMPING_RAW_HARDWARE)
		link->ops->want_device_times(link);
}

void stamps_read(struct stream *stream, int name)
{
	struct stream_stamps *stamps = &stream->stamps;
	struct stream_side *side = &stream->side[TX];

	stamping_read(&stamps->stamping, stream_fd(stream), name);
	stamps->are_on = stamping_is_on(&stamps->stamping);
	stamps->has_base &= (stamps->stamping.flags & SOF_TIMESTAMPING_OPT_ID) != 0;
	if (stamps->stamping.flags)
		error_queue_use(&stamps->errors, stream_fd(stream));
	side->stamps = stamps->stamping.flags & STAMPING_TX_SOFTWARE;
	tx_update_direct(side);
	stamps_ask_writer(stream);
}

void stamps_check(struct stream *stream)
{
	const int flags = sys_socket_option(stream_fd(stream), SOL_SOCKET, SO_TIMESTAMPING_OLD);

	if (flags >= 0 && (uint32_t)flags != stream->stamps.stamping.flags)
		stamps_read(stream, 0);
}

bool stamps_need_kernel(const struct stream *stream, bool on_device)
{
	const struct stamping *stamping = &stream->stamps.stamping;
	const uint32_t beyond_device = !stream->link || stream->link->device_marks
					       ? SOF_TIMESTAMPING_TX_HARDWARE
					       : STAMPING_HARDWARE;

	return stamping_needs_kernel(stamping) || (on_device && stamping->flags & beyond_device) ||
	       (stamping->flags & SOF_TIMESTAMPING_OPT_ID && !stream->stamps.has_base);
}

/* Keys count from the first byte that is unacknowledged, or else unwritten. The SYN is one. */
static int64_t find_base(const struct stream *stream, bool from_unwritten)
{
	const int fd = stream_fd(stream);
	uint64_t written;

	if (tcp_state(fd) == STATE_SYN_SENT)
		return from_unwritten ? 0 : -1;
	if (position_written(fd, stream->role, &written) < 0)
		return NO_BASE;
	return (int64_t)written - (from_unwritten ? 0 : sys_ioctl_count(fd, SIOCOUTQ));
}

void stream_expect_stamping(struct stream *stream)
{
	struct stream_stamps *stamps = &stream->stamps;

	stream_lock(stream);
	stamps_read(stream, 0);
	if (!(stamps->stamping.flags & SOF_TIMESTAMPING_OPT_ID))
		stamps->kernel_base = find_base(stream, false);
	else if (stream->pollable.managed)
		error_queue_absorb(&stamps->errors, stream_fd(stream));
	stream_unlock(stream);
}

static void start_keys(struct stream *stream)
{
	struct stream_stamps *stamps = &stream->stamps;
	const bool from_unwritten = stamps->stamping.flags & STAMPING_ID_TCP;
	const int64_t base = find_base(stream, from_unwritten);

	/* An acknowledgement may have come during the call. */
	stamps->has_base = base != NO_BASE && (from_unwritten || base == stamps->kernel_base);
	stamps->kernel_base = base;
	stamps->fast_base = fast_bytes(stream);
	if (!stamps->has_base || !(stream->side[TX].open || stream->side[RX].open))
		return;
	/* The kernel may still await an acknowledgement that the rings' traffic would have brought.
	 */
	stamps->fast_base += (uint64_t)(find_base(stream, true) - base);
	error_queue_shift_keys(&stamps->errors, shift_at(stream, (uint64_t)base));
}

bool stream_note_stamping(struct stream *stream, int name)
{
	struct stream_stamps *stamps = &stream->stamps;
	bool had_keys, needs_kernel;

	stream_lock(stream);
	had_keys = stamps->stamping.flags & SOF_TIMESTAMPING_OPT_ID;
	stamps_read(stream, name);
	if (had_keys == !(stamps->stamping.flags & SOF_TIMESTAMPING_OPT_ID))
		error_queue_restart_keys(&stamps->errors);
	if (!had_keys && stamps->stamping.flags & SOF_TIMESTAMPING_OPT_ID)
		start_keys(stream);
	needs_kernel = stamps_need_kernel(stream, stream_uses_device(stream));
	stream_unlock(stream);
	return needs_kernel;
}

void stamps_leave_ring(struct stream *stream)
{
	if (has_keys(&stream->stamps))
		error_queue_shift_keys(&stream->stamps.errors,
				       shift_at(stream, kernel_bytes(stream)));
}

void stamps_follow_resend(struct stream *stream, bool is_over)
{
	struct stream_stamps *stamps = &stream->stamps;
	uint64_t position = kernel_bytes(stream);
	struct key_shift shift;

	if (!has_keys(stamps) || stamps->is_resending != is_over)
		return;
	stamps->is_resending = !is_over;
	/* The kernel has counted again what it sent for the ring. */
	if (is_over && position_written(stream_fd(stream), stream->role, &position) >= 0)
		stamps->fast_base += position - kernel_bytes(stream);
	shift = shift_at(stream, position);
	shift.hides = !is_over;
	error_queue_shift_keys(&stamps->errors, shift);
}

void stamps_begin_send(struct stream *stream)
{
	struct error_queue *errors = &stream->stamps.errors;

	if (!error_queue_is_used(errors))
		error_queue_use(errors, stream_fd(stream));
	if (!stream->link || !pollable_is_awaited(&stream->pollable))
		return;
	/* A thread that waits in the kernel would not hear of the stamp. */
	eligibility_hold(&stream->eligibility, POLLOUT, BLOCKER_KERNEL_CALL, MILLISECOND);
	stream_seal_tx(stream, REASON_KERNEL_CALL);
	stream_set_reason(stream, REASON_KERNEL_CALL);
}

/* Once for each run of sends through the ring. */
static void catch_up_with_kernel(struct stream *stream)
{
	struct stream_stamps *stamps = &stream->stamps;

	if (stamps->caught_up_at == kernel_bytes(stream) + 1)
		return;
	stamps->caught_up_at = kernel_bytes(stream) + 1;
	stamps->ipv6 = sys_socket_option(stream_fd(stream), SOL_SOCKET, SO_DOMAIN) == AF_INET6;
	flow_of_socket(&stamps->flow, stream_fd(stream));
	error_queue_absorb(&stamps->errors, stream_fd(stream));
}

uint32_t stamps_last_key(const struct stream *stream)
{
	const struct key_shift shift = shift_at(stream, kernel_bytes(stream));

	return shift.from + shift.offset - 1;
}

void stamps_finish_send(struct stream *stream, struct transfer *transfer, uint32_t flags)
{
	struct stream_stamps *stamps = &stream->stamps;
	struct link *link = stream->link;
	struct stamped_send send = {
		.stamping = &stamps->stamping,
		.flow = &stamps->flow,
		.payload = { .parts = transfer->parts,
			     .size = transfer->parts ? transfer->done : 0 },
		.protocol = IPPROTO_TCP,
		.key = transfer->key,
	};

	catch_up_with_kernel(stream);
	send.ipv6 = stamps->ipv6;
	datagram_take(&send.payload, NULL,
		      send.payload.size - min_size(send.payload.size, LAST_PACKET));
	if (flags & SOF_TIMESTAMPING_TX_SCHED)
		error_queue_stamp(&stamps->errors, &send, SCM_TSTAMP_SCHED, transfer->sent_at);
	if (flags & SOF_TIMESTAMPING_TX_SOFTWARE)
		error_queue_stamp(&stamps->errors, &send, SCM_TSTAMP_SND, transfer->sent_at);
	if (flags & SOF_TIMESTAMPING_TX_ACK &&
	    (!link || !link->ops->confirm || link->ops->confirm(link)))
		error_queue_stamp(&stamps->errors, &send, SCM_TSTAMP_ACK, clock_wall());
	transfer->sent_at = 0;
	wait_queue_wake(&stream->pollable.waiters);
}

uint32_t stream_poll_kernel(struct stream *stream, uint32_t events)
{
	return error_queue_poll(&stream->stamps.errors, stream_fd(stream), events);
}
