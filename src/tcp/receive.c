/*
 * Reads a stream in order: the kernel up to where the ring opened, the ring, then the kernel again.
 */
#include <errno.h>
#include <linux/sockios.h>

#include "base/sys.h"
#include "base/thread.h"
#include "tcp/loan.h"
#include "tcp/position.h"
#include "tcp/ring_io.h"

/* A step returns this to be followed by another; any other value ends stream_receive(). */
#define NEXT_STEP STREAM_CONTINUE

static long call_kernel_for_stamp(const struct stream *stream, struct receipt_stamp *receipt,
				  const struct msghdr *request, int flags)
{
	alignas(struct cmsghdr) char control[256];
	struct msghdr message = *request;
	long got;

	message.msg_control = control;
	message.msg_controllen = sizeof(control);
	got = sys_call(SYS_recvmsg, stream_fd(stream), &message, flags);
	if (got > 0)
		arrival_time_read(&receipt->time, &message);
	return got;
}

static long call_kernel(const struct stream *stream, const struct transfer *transfer,
			struct iovec *parts, size_t count)
{
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = count };
	const int flags = MSG_DONTWAIT | (transfer->flags & (MSG_PEEK | MSG_TRUNC));

	if (transfer->receipt && sys_may_call(SYS_recvmsg))
		return call_kernel_for_stamp(stream, transfer->receipt, &message, flags);
	/* A filter allows some way to read a socket that the application goes on reading. */
	if (sys_may_call(SYS_recvmsg) || !count)
		return sys_call(SYS_recvmsg, stream_fd(stream), &message, flags);
	if (sys_may_call(SYS_recvfrom))
		return sys_call(SYS_recvfrom, stream_fd(stream), parts->iov_base, parts->iov_len,
				flags, NULL, NULL);
	return sys_call(SYS_read, stream_fd(stream), parts->iov_base, parts->iov_len);
}

/* The kernel resets a connection whose process dies with bytes unread, but it never had these. */
static bool take_own_reset(struct stream *stream)
{
	struct link *link = stream->link;
	const bool owed = atomic_exchange(&stream->reset_owed, false);

	return (link && link->abandoned && !atomic_exchange(&link->reset_given, true)) || owed;
}

bool stream_take_reset(struct stream *stream)
{
	return take_own_reset(stream) && holders_claim_reset(stream_fd(stream));
}

/* The kernel socket has ended. */
static void judge_end(struct stream *stream)
{
	struct link *link = stream->link;

	if (link && !link->reset_given && link->ops->kernel_readable)
		link->ops->kernel_readable(link, stream_fd(stream));
}

static bool take_reset(struct stream *stream)
{
	judge_end(stream);
	return stream_take_reset(stream);
}

void stream_keep_reset(struct stream *stream)
{
	/* With an error of its own, the kernel tells of the reset. */
	if (stream->link && socket_watch_suspects(&stream->watch, POLLRDHUP) &&
	    (stream_poll_kernel(stream, POLLRDHUP) & (POLLRDHUP | POLLERR)) == POLLRDHUP) {
		judge_end(stream);
		stream->reset_owed = take_own_reset(stream);
	}
}

int stream_take_error(struct stream *stream, int error)
{
	bool owed = false;

	lock_take(&stream->side[RX].lock);
	stream_note_error(stream, error);
	if ((stream->link || stream->reset_owed) && stream_poll_kernel(stream, POLLRDHUP))
		owed = take_reset(stream);
	lock_drop(&stream->side[RX].lock);
	/* A resend to the dead peer draws a reset after its FIN, which the kernel calls EPIPE. */
	return owed && (!error || error == -EPIPE) ? -ECONNRESET : error;
}

static int end_or_reset(struct stream *stream, int result)
{
	if (result == -EAGAIN || result == -EFAULT)
		return result;
	stream_note_error(stream, result);
	if (take_reset(stream) && !result)
		result = -ECONNRESET;
	if (tap_is_on())
		stream_tap_end(stream, RX, result);
	return result;
}

/* Returns NEXT_STEP after reading all that was asked, -EAGAIN after less, and 0 at the end. */
static int read_kernel(struct stream *stream, struct transfer *transfer, uint64_t limit)
{
	size_t size = (size_t)min_u64(transfer_left(transfer), limit);
	struct iovec slice[TRANSFER_SLICE_PARTS];
	const size_t count = cursor_slice(transfer->next, &size, slice);
	const long got = call_kernel(stream, transfer, slice, count);

	if (got <= 0)
		return end_or_reset(stream, (int)got);
	if (!(transfer->flags & MSG_PEEK))
		stream_count_kernel(stream, RX, transfer, (size_t)got);
	transfer_advance(transfer, (size_t)got);
	if (transfer->flags & MSG_PEEK)
		return transfer_left(transfer) ? -EAGAIN : 0;
	if (stream->link) {
		stats_add(&stream->link->rx.control->kernel_read, (uint64_t)got);
		stream->side[RX].polled_until = clock_coarse() + POLLING_MEMORY;
	}
	return (size_t)got == size || !transfer_left(transfer) ? NEXT_STEP : -EAGAIN;
}

/* Bytes in the kernel socket; 0 if a read would meet the end, an error or the urgent mark. */
static int kernel_available(struct stream *stream)
{
	int count = sys_ioctl_count(stream_fd(stream), SIOCINQ);

	if (count > 0)
		return count;
	if (!stream_poll_kernel(stream, KERNEL_INPUT | POLLPRI))
		return -EAGAIN;
	count = sys_ioctl_count(stream_fd(stream), SIOCINQ);
	return count > 0 ? count : 0;
}

static bool is_at_urgent_mark(const struct stream *stream)
{
	return sys_ioctl_count(stream_fd(stream), SIOCATMARK) > 0;
}

/* A call that already has bytes leaves the kernel's error or urgent mark for the next one. */
static int read_kernel_sparing_error(struct stream *stream, struct transfer *transfer,
				     uint64_t limit)
{
	int available = 1;

	/* With no way to ask, only a call that has to wait for more goes on. */
	if (transfer->done)
		available = process_is_sandboxed ? transfer->flags & MSG_WAITALL
						 : kernel_available(stream);
	if (available <= 0)
		return available;
	return transfer->done && is_at_urgent_mark(stream) ? 0
							   : read_kernel(stream, transfer, limit);
}

static void discard_ring(struct stream *stream)
{
	struct ring_control *control = stream->link->rx.control;

	stream_seal_rx(stream, REASON_NONE);
	store_release(&control->head, ring_position(load_acquire(&control->tail)));
}

/* The kernel had none of the bytes that were to come before the ring. */
static int mind_the_gap(struct stream *stream, int result)
{
	struct ring_control *control = stream->link->rx.control;
	const uint64_t start = load_relaxed(&control->kernel_start);
	const int fd = stream_fd(stream);
	uint64_t position;

	/* They may have been read behind the wrappers. */
	if (result == -EAGAIN) {
		if (position_read(fd, &position) || position <= load_relaxed(&control->kernel_read))
			return result;
		store_relaxed(&control->kernel_read, position);
		return NEXT_STEP;
	}
	if (!result && position_arrived(fd) > start) {
		store_relaxed(&control->kernel_read, start);
		return NEXT_STEP;
	}
	/* A reset took them, so what follows them must not be delivered. */
	if (result != -EFAULT && tcp_state(fd) == STATE_CLOSE)
		discard_ring(stream);
	return result;
}

static int read_before_ring(struct stream *stream, struct transfer *transfer,
			    const struct rx_view *view)
{
	const size_t done = transfer->done;
	const int result = read_kernel_sparing_error(stream, transfer, view->before);

	if (transfer->done == done)
		return done ? result : mind_the_gap(stream, result);
	if (!(transfer->flags & MSG_PEEK))
		stream->link->ops->consumed(stream->link, view->head);
	return result;
}

NOINLINE void rx_note_arrival(const struct link *link, uint64_t end, struct arrival_time *time)
{
	const int mark = ring_find_mark(link->rx.control, end);

	if (mark >= 0)
		*time = (struct arrival_time){ load_relaxed(&link->rx.control->marks[mark].time),
					       link->device_marks
						       ? load_relaxed(&link->device_marks[mark])
						       : 0 };
}

NOINLINE bool rx_read_tapped(struct stream *stream, uint64_t head, size_t offset,
			     struct transfer *transfer, size_t size)
{
	const struct transfer before = *transfer;

	if (!rx_copy(stream->link, head, offset, transfer, size))
		return false;
	stream_tap_transfer(stream, RX, true, &before, size);
	return true;
}

/* Goes by the reader's copies of the ring's words. False at a bad buffer. */
static ALWAYS_INLINE bool read_ring(struct stream *stream, struct transfer *transfer, uint64_t head)
{
	const struct stream_side *side = &stream->side[RX];
	const struct ring *ring = &stream->link->rx;
	const size_t size =
		min_size(min_size(side->position - head, transfer_left(transfer)), RING_STEP);
	const bool starts_call = !transfer->done;

	if (!rx_read(stream, head, (head - side->origin) & (ring->size - 1), transfer, size))
		return false;
	rx_consume(stream, size, starts_call);
	return true;
}

/*
 * The kernel shows its bytes from the start again, so those before the ring land where they were.
 */
static void peek_after_ring(struct stream *stream, struct transfer *transfer, size_t before)
{
	struct iovec parts[2 * TRANSFER_SLICE_PARTS];
	size_t covered = before, size = transfer_left(transfer);
	size_t count = cursor_slice((struct cursor){ transfer->parts, 0 }, &covered, parts);
	long got;

	if (covered < before || sys_ioctl_count(stream_fd(stream), SIOCINQ) <= (long)before ||
	    is_at_urgent_mark(stream))
		return;
	count += cursor_slice(transfer->next, &size, parts + count);
	got = call_kernel(stream, transfer, parts, count);
	if (got > (long)before)
		transfer_advance(transfer, (size_t)got - before);
}

static int peek_across_ring(struct stream *stream, struct transfer *transfer,
			    const struct rx_view *view)
{
	if (view->before) {
		const int result = read_before_ring(stream, transfer, view);

		if (transfer->done < view->before)
			return result;
	}
	if (!rx_copy(stream->link, view->head, ring_offset(&stream->link->rx, view->head), transfer,
		     min_size(view->unread, transfer_left(transfer))))
		return -EFAULT;
	if (transfer_left(transfer) && !(view->tail & RING_OPEN) && !stream->link->rx_unsettled)
		peek_after_ring(stream, transfer, view->before);
	return transfer_left(transfer) ? -EAGAIN : 0;
}

static bool ring_moved(struct link *link, const struct rx_view *view)
{
	link_progress(link);
	return (load_acquire(&link->rx.control->tail) ^ view->tail) & ~RING_ARMED;
}

static int await_open_ring(struct stream *stream, const struct rx_view *view)
{
	const uint32_t events = socket_watch_events(&stream->watch, KERNEL_INPUT);

	if (ring_moved(stream->link, view))
		return NEXT_STEP;
	if (likely(!(events & KERNEL_INPUT)))
		return -EAGAIN;
	stream_yield_rx(stream);
	return NEXT_STEP;
}

/*
 * The writer may open the ring, fill it, seal it and go on with the kernel at any moment. So take
 * only bytes that were in the kernel while the ring had not opened.
 */
static int read_while_welcome(struct stream *stream, struct transfer *transfer,
			      const struct rx_view *view)
{
	const int available = kernel_available(stream);

	if (ring_moved(stream->link, view))
		return NEXT_STEP;
	if (available > 0)
		return read_kernel(stream, transfer, (uint64_t)available);
	if (available < 0)
		return available;
	stream_yield_rx(stream);
	return NEXT_STEP;
}

/* False if the kernel's count of bytes read cannot be had, or is no use. */
static bool find_position(struct stream *stream, uint64_t *position)
{
	const int error = position_read(stream_fd(stream), position);
	uint32_t events;

	if (error == -EAGAIN)
		return false;
	/* Urgent data skews the count, and after SHUT_RD the ring would be sealed at once. */
	events = stream_poll_kernel(stream, POLLPRI | POLLRDHUP);
	if (error || events)
		stream->eligibility.kept[RX] |=
			events & POLLPRI ? BLOCKER_URGENT_DATA : BLOCKER_SHUTDOWN;
	return !error && !events;
}

static bool welcome(struct stream *stream)
{
	const int fd = stream_fd(stream);
	struct link *link = stream->link;
	const struct rx_view view = rx_look(link);
	uint64_t position = stream->side[RX].kernel_bytes + stream->side[RX].other_bytes;
	bool is_settled;

	if (!stream_may_switch(stream, RX))
		return false;
	if (!pollable_wait_is_known(&stream->pollable)) {
		stream_set_reason(stream, REASON_UNKNOWN_WAIT);
		return false;
	}
	if (stream->reason == REASON_UNKNOWN_WAIT)
		stream_set_reason(stream, REASON_SWITCHING);
	is_settled = !socket_watch_suspects(&stream->watch, POLLRDHUP) &&
		     position_is_settled(fd, position);
	if ((!is_settled && !find_position(stream, &position)) ||
	    !stream_saw_every_byte(stream, RX, position))
		return false;
	stream_set_open(stream, RX, false);
	store_relaxed(&link->rx.control->kernel_read, position);
	atomic_fetch_and(&link->rx.control->reader_state, RING_READER_HALF_CLOSED);
	if (!is_settled && tcp_state(fd) != STATE_ESTABLISHED)
		atomic_fetch_or(&link->rx.control->reader_state, RING_READER_HALF_CLOSED);
	stamps_ask_writer(stream);
	link->ops->welcome(link);
	/* Now, since a later ring may come to lie where the one before was. */
	window_aim(stream, RX);
	/* A link that is about to end declines, and the kernel's bytes must not wait for that. */
	if (!ring_moved(link, &view) && !link->rx_unsettled)
		return false;
	/* A seal disarmed the ring, so those who wait on it have to arm it again. */
	wait_queue_wake(&stream->pollable.waiters);
	return true;
}

int stream_settle_rx(struct stream *stream)
{
	struct link *link = stream->link;
	const ssize_t taken = link->ops->settle_rx(link, stream_fd(stream));

	if (taken > 0)
		stats_add(&link->rx.control->kernel_read, (uint64_t)taken);
	if (rx_look(link).unread)
		return 1;
	if (taken < 0)
		return (int)taken;
	return link->rx_unsettled ? -EAGAIN : 0;
}

int stream_prepare_kernel_read(struct stream *stream)
{
	return stream->link->rx_unsettled ? stream_settle_rx(stream) : welcome(stream);
}

static int refuse_corrupt_ring(struct stream *stream)
{
	stream->link->ended = REASON_PROTOCOL;
	stream_seal_rx(stream, REASON_PROTOCOL);
	stream_set_reason(stream, REASON_PROTOCOL);
	return -ECONNRESET;
}

static NOINLINE int unusual_step(struct stream *stream, struct transfer *transfer,
				 const struct rx_view *view)
{
	int result;

	if (view->corrupt)
		return refuse_corrupt_ring(stream);
	if (transfer->flags & MSG_PEEK && (view->before || view->unread))
		return peek_across_ring(stream, transfer, view);
	if (view->before)
		return read_before_ring(stream, transfer, view);
	if (view->tail & RING_WELCOME)
		return read_while_welcome(stream, transfer, view);
	result = stream_prepare_kernel_read(stream);
	return result ? result : read_kernel_sparing_error(stream, transfer, UINT64_MAX);
}

static ALWAYS_INLINE int step(struct stream *stream, struct transfer *transfer)
{
	const struct rx_view view = rx_look(stream->link);
	const bool open = view.tail & RING_OPEN;

	if (unlikely(open != stream->side[RX].open))
		stream_set_open(stream, RX, open);
	if (likely(!view.before && !view.corrupt)) {
		struct stream_side *side = &stream->side[RX];

		side->direct = open;
		side->position = ring_position(view.tail);
		side->origin = load_relaxed(&stream->link->rx.control->origin);
		if (view.unread && likely(!(transfer->flags & MSG_PEEK)))
			return read_ring(stream, transfer, view.head) ? NEXT_STEP : -EFAULT;
		if (!view.unread && open)
			return await_open_ring(stream, &view);
	}
	return unusual_step(stream, transfer, &view);
}

NOINLINE int rx_take_steps(struct stream *stream, struct transfer *transfer)
{
	/* Steps that move nothing are few, unless a peer keeps changing the ring's words. */
	for (int idle_steps = 0; idle_steps < 32; idle_steps++) {
		const size_t done = transfer->done;
		const int result =
			likely(stream->link)
				? step(stream, transfer)
				: read_kernel_sparing_error(stream, transfer, UINT64_MAX);

		if (!transfer_left(transfer))
			return 0;
		if (result != NEXT_STEP)
			return result == -EAGAIN || !transfer->done ? result : 0;
		if (transfer->done != done)
			idle_steps = 0;
	}
	return -EAGAIN;
}

/* Finishes the call, however little it gets. */
static bool lend(struct stream *stream, struct transfer *transfer)
{
	transfer->done = stream_lend(stream, transfer->in_place, transfer->size,
				     transfer->flags & MSG_WAITALL, false);
	if (transfer->done)
		transfer->size = transfer->done;
	return transfer->done;
}

static ALWAYS_INLINE int receive_direct(struct stream *stream, struct transfer *transfer)
{
	struct stream_side *side = &stream->side[RX];
	const struct link *link = stream->link;
	const uint64_t head = load_relaxed(&link->rx.control->head);
	const size_t left = transfer_left(transfer);
	size_t unread;

	if (unlikely(transfer->in_place) && !transfer->done && lend(stream, transfer))
		return 0;
	if (unlikely(!side->direct || !rx_look_ahead(stream, head, left)))
		return NEXT_STEP;
	unread = side->position - head;
	if (!unread) {
		pace_reset(&side->pace);
		return socket_watch_suspects(&stream->watch, KERNEL_INPUT) ? NEXT_STEP : -EAGAIN;
	}
	if (unlikely(unread > link->rx.size || min_size(unread, left) > RING_STEP))
		return NEXT_STEP;
	if (unlikely(!read_ring(stream, transfer, head)))
		return transfer->done ? 0 : -EFAULT;
	rx_keep_pace(stream);
	if (unread >= left)
		return 0;
	/* A short read tells an edge-triggered caller that the kernel has nothing either. */
	return socket_watch_suspects(&stream->watch, KERNEL_INPUT) ? NEXT_STEP : -EAGAIN;
}

int stream_receive(struct stream *stream, struct transfer *transfer)
{
	if (unlikely(transfer->receipt))
		transfer->receipt->stamping = stream->stamps.stamping;
	if (likely(stream->side[RX].direct && !(transfer->flags & MSG_PEEK))) {
		const int result = receive_direct(stream, transfer);

		if (likely(result != NEXT_STEP))
			return result;
	}
	rx_skip_lent(stream);
	if (unlikely(transfer->flags & MSG_PEEK))
		transfer_rewind(transfer);
	if (unlikely(stream->eligibility.barred) && stream->link &&
	    stream->eligibility.holders.shared)
		return rx_receive_shared(stream, transfer);
	return rx_take_steps(stream, transfer);
}

size_t stream_ring_unread(const struct stream *stream)
{
	const struct rx_view view = stream->link ? rx_look(stream->link) : (struct rx_view){ 0 };
	const struct window *window = &stream->side[RX].window;
	const size_t lent = window->in_ring ? window->lent_size : 0;

	return view.corrupt || view.unread < lent ? 0 : view.unread - lent;
}

int stream_unread(struct stream *stream)
{
	struct link *link;
	int count;

	lock_take(&stream->side[RX].lock);
	link = stream->link;
	if (link) {
		rx_skip_lent(stream);
		loan_settle(stream);
		link_progress(link);
		if (link->rx_unsettled && !rx_look(link).before && !rx_look(link).unread)
			stream_prepare_kernel_read(stream);
	}
	count = link && link->rx_unsettled && !rx_look(link).before
			? 0
			: sys_ioctl_count(stream_fd(stream), SIOCINQ);
	if (link && count >= 0 && (uint64_t)count >= rx_look(link).before) {
		count += (int)stream_ring_unread(stream);
	} else if (stream_ring_unread(stream)) {
		/*
		 * To the caller these arrive later, so they are owed an edge. The kernel's own is
		 * dropped if the bytes before them are read first.
		 */
		stream->side[RX].short_counts++;
		wait_queue_wake(&stream->pollable.waiters);
	}
	lock_drop(&stream->side[RX].lock);
	return count;
}
