/* Writes a stream: into the ring while that is open, and otherwise to the kernel. */
#include <errno.h>
#include <linux/tcp.h>

#include "base/scratch.h"
#include "base/sys.h"
#include "base/thread.h"
#include "tcp/options.h"
#include "tcp/position.h"
#include "tcp/ring_io.h"

/* While a switch is near, the kernel gets little at a time, or its buffers would take megabytes. */
#define KERNEL_STEP ((size_t)64 * 1024)
/* How long sending stays on the kernel once it has outgrown its backlog limit. */
#define BACKLOG_HOLD (100 * MILLISECOND)
/* The kernel seldom takes only a part of so little. */
#define SMALL_SEND ((size_t)4096)
/* In one call: a peer can close and welcome the ring again before each commit. */
#define MAX_OPENINGS 16

/* About what a send through the kernel takes with cold caches. */
#define WELCOME_PATIENCE (25 * MICROSECOND)

/* A step returns this to be followed by another; any other value ends stream_send(). */
#define NEXT_STEP 3

/* MSG_MORE, a cork or Nagle's algorithm may hold bytes back for more, which will now never come. */
static void push_kernel(int fd)
{
	const int on = 1, was = sys_socket_option(fd, IPPROTO_TCP, TCP_NODELAY);

	if (was >= 0 && !sys_setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) && !was)
		sys_setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &was, sizeof(was));
}

static void set_capacity(struct stream *stream)
{
	struct stream_side *side = &stream->side[TX];

	side->capacity = min_size(stream->link->tx.size,
				  side->backlog_limit ? side->backlog_limit : SIZE_MAX);
}

void stream_read_backlog_limit(struct stream *stream)
{
	struct stream_side *side = &stream->side[TX];

	side->backlog_limit = options_backlog_limit(stream_fd(stream), stream->chose_send_buffer);
	if (side->open)
		set_capacity(stream);
}

void stream_limit_backlog(struct stream *stream, bool chose_send_buffer)
{
	stream_lock(stream);
	stream->chose_send_buffer |= chose_send_buffer;
	if (stream->options_known)
		stream_read_backlog_limit(stream);
	stream_unlock(stream);
}

bool stream_open_tx(struct stream *stream)
{
	struct stream_side *side = &stream->side[TX];
	struct link *link = stream->link;
	uint64_t start, tail;
	int has_unsent;

	if (!link || side->window.lent || !stream_may_switch(stream, TX))
		return false;
	link_progress(link);
	if (!(load_acquire(&link->tx.control->tail) & RING_WELCOME))
		return false;
	link->tx_is_growing = false;
	has_unsent = position_written(stream_fd(stream), stream->role, &start);
	if (has_unsent < 0 && has_unsent != -EAGAIN)
		stream->eligibility.kept[TX] |= BLOCKER_SHUTDOWN;
	if (has_unsent < 0 || !stream_saw_every_byte(stream, TX, start) ||
	    !link->ops->open(link, start))
		return false;
	tail = ring_position(load_acquire(&link->tx.control->tail));
	/* A new link counts from 0 again. */
	side->earlier_bytes += side->position - tail;
	side->stall.run_start -= side->position - tail;
	/* A welcome ring is empty, whatever news of its head is still on the way. */
	side->position = side->known_head = tail;
	side->origin = load_relaxed(&link->tx.control->origin);
	if (link->is_pageable)
		tx_rewind(stream);
	set_capacity(stream);
	side->stall.since = 0;
	stall_end_run_if_caught_up(stream);
	side->bypassed = false;
	if (has_unsent)
		push_kernel(stream_fd(stream));
	stream_set_open(stream, TX, true);
	tx_update_direct(side);
	wait_queue_wake(&stream->pollable.waiters);
	return true;
}

size_t stream_room(struct stream *stream)
{
	struct stream_side *side = &stream->side[TX];
	const struct ring *ring = &stream->link->tx;
	const uint64_t head = load_acquire(&ring->control->head);

	/* Only a head between the last one and the tail is believed. */
	if (head - side->known_head <= side->position - side->known_head)
		side->known_head = head;
	/* A reader may empty the ring while a send waits for it, and still be the slower. */
	if (unlikely(side->stall.last_full) && head == side->position &&
	    head != side->stall.full_position)
		stall_end_run_if_caught_up(stream);
	return ring->size - (size_t)(side->position - side->known_head);
}

/* How much more it may send is then for the kernel to say, which knows the peer's buffer too. */
static NOINLINE bool outgrows_backlog_limit(struct stream *stream, size_t size)
{
	struct stream_side *side = &stream->side[TX];

	stream_room(stream);
	if (side->position - side->known_head + size <= side->backlog_limit)
		return false;
	eligibility_hold(&stream->eligibility, POLLOUT, BLOCKER_KERNEL_CALL, BACKLOG_HOLD);
	return true;
}

static long read_file(const struct transfer *transfer, void *to, size_t size)
{
	return sys_call(SYS_pread64, transfer->file, to, size,
			transfer->file_offset + (off_t)transfer->done);
}

static ALWAYS_INLINE bool fill_piece(struct stream *stream, struct cursor *cursor, size_t offset,
				     size_t size)
{
	uint8_t *to = stream->link->tx.data + offset;

	if (size >= BULK_SIZE && stream->link->own_cpu)
		return bulk_copy(&stream->side[TX].bulk, cursor, to, size);
	return cursor_read(cursor, to, size);
}

/* Returns how much it put in place: 0 at the end of a file, or an error. */
static ALWAYS_INLINE long fill_ring(struct stream *stream, size_t offset, struct cursor *cursor,
				    const struct transfer *transfer, size_t size)
{
	const struct ring *ring = &stream->link->tx;
	const size_t first = min_size(size, ring->size - offset);

	if (unlikely(transfer->file >= 0))
		return read_file(transfer, ring->data + offset, first);
	if (unlikely(!fill_piece(stream, cursor, offset, first)) ||
	    (unlikely(first < size) && !fill_piece(stream, cursor, 0, size - first)))
		return -EFAULT;
	return (long)size;
}

static ALWAYS_INLINE uint32_t stamps_of(const struct stream *stream,
					const struct transfer *transfer)
{
	return unlikely(transfer->stamps) ? transfer->stamps & ~TRANSFER_OWN_STAMPS
					  : stream->side[TX].stamps;
}

static ALWAYS_INLINE int write_ring(struct stream *stream, struct transfer *transfer)
{
	struct stream_side *side = &stream->side[TX];
	size_t size = min_size(transfer_left(transfer), RING_STEP);
	struct cursor cursor = transfer->next;
	uint64_t now;
	long filled;

	if (unlikely(socket_watch_suspects(&stream->watch, POLL_ALWAYS)) &&
	    socket_watch_events(&stream->watch, POLL_ALWAYS) & POLL_ALWAYS) {
		stream->eligibility.kept[TX] |= BLOCKER_SHUTDOWN;
		stream_seal_tx(stream, REASON_SHUTDOWN);
		return NEXT_STEP;
	}
	/* In the first case the next bytes of the ring are the application's to fill. */
	if (unlikely(side->window.lent) ||
	    (unlikely(side->backlog_limit) &&
	     outgrows_backlog_limit(stream, transfer_left(transfer)))) {
		stream_seal_tx(stream, REASON_KERNEL_CALL);
		stream_set_reason(stream, REASON_KERNEL_CALL);
		return NEXT_STEP;
	}
	if (unlikely(!tx_is_known_to_fit(stream, size))) {
		size = min_size(size, stream_room(stream));
		if (!size) {
			const int result = stall_meet_full_ring(stream);

			return result ? result : NEXT_STEP;
		}
	}
	filled = fill_ring(stream, tx_place(stream, size), &cursor, transfer, size);
	/* The peer may have closed the ring, and the kernel's error for that comes first. */
	if (unlikely(filled == -EFAULT) &&
	    !(load_acquire(&stream->link->tx.control->tail) & RING_OPEN)) {
		stream_seal_tx(stream, REASON_NONE);
		return NEXT_STEP;
	}
	if (unlikely(filled <= 0))
		return (int)filled;
	now = unlikely(stamps_of(stream, transfer)) ? clock_wall() : 0;
	if (likely(tx_commit(stream, (size_t)filled, !transfer->done))) {
		if (tap_is_on())
			stream_tap_transfer(stream, TX, true, transfer, (size_t)filled);
		transfer->sent_at = now;
		transfer->next = cursor;
		transfer->done += (size_t)filled;
	}
	return NEXT_STEP;
}

/* Unless it `is_last`, more of the same call follows, and the stamps are for that. */
static long send_parts(const struct stream *stream, const struct transfer *transfer,
		       struct iovec *parts, size_t count, bool is_last)
{
	const uint32_t stamps = stamps_of(stream, transfer), wanted = is_last ? stamps : 0;
	alignas(struct cmsghdr) char bytes[CMSG_SPACE(sizeof(wanted))] = { 0 };
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = count, .msg_control = bytes };
	struct control control = { &message, 0, sizeof(bytes) };
	/* Like the kernel, raise SIGPIPE only in a call that sent nothing. */
	const int flags = transfer->flags | MSG_DONTWAIT | (transfer->done ? MSG_NOSIGNAL : 0);

	if (transfer->stamps || wanted != stamps)
		control_put(&control, SOL_SOCKET, SO_TIMESTAMPING_OLD, &wanted, sizeof(wanted));
	message.msg_controllen = control.used;
	return sys_call(SYS_sendmsg, stream_fd(stream), &message, flags);
}

/* sendfile has no flag that stops it blocking, so a blocking socket is fed through a buffer. */
static long send_file(const struct stream *stream, const struct transfer *transfer, size_t *size)
{
	off_t offset = transfer->file_offset + (off_t)transfer->done;
	struct scratch scratch;
	struct iovec part;
	long result;

	if (sys_fcntl(stream_fd(stream), F_GETFL, 0) & O_NONBLOCK)
		return sys_call(SYS_sendfile, stream_fd(stream), transfer->file, &offset, *size);
	part.iov_base = scratch_take(&scratch, KERNEL_STEP);
	result = part.iov_base ? read_file(transfer, part.iov_base, min_size(*size, KERNEL_STEP))
			       : -ENOMEM;
	if (result > 0) {
		part.iov_len = *size = (size_t)result;
		result = send_parts(stream, transfer, &part, 1, true);
	}
	scratch_drop(&scratch);
	return result;
}

/* In one call, which the kernel keeps whole among processes too. */
static long send_whole(const struct stream *stream, const struct transfer *transfer)
{
	size_t count = 0;

	for (size_t size = 0; size < transfer->size; count++)
		size += transfer->parts[count].iov_len;
	return send_parts(stream, transfer, (struct iovec *)transfer->parts, count, true);
}

static bool switch_is_near(struct stream *stream)
{
	return stream->offer || (stream->link && stream_may_switch(stream, TX));
}

static bool may_block(const struct transfer *transfer, int fd)
{
	return !(transfer->flags & MSG_DONTWAIT) && !(sys_fcntl(fd, F_GETFL, 0) & O_NONBLOCK);
}

static int write_kernel(struct stream *stream, struct transfer *transfer)
{
	const size_t left = transfer_left(transfer);
	const bool has_stamps = stamps_of(stream, transfer);
	/* The kernel stamps where each write ends, so a call that may take several keeps a byte
	 * back. */
	const bool keeps_byte = has_stamps && transfer->file < 0 &&
				(left > SMALL_SEND || (left > 1 && transfer->done)) &&
				may_block(transfer, stream_fd(stream));
	const bool stepwise = switch_is_near(stream) && (keeps_byte || !has_stamps);
	size_t size = min_size(left - keeps_byte, stepwise ? KERNEL_STEP : SIZE_MAX);
	struct iovec slice[TRANSFER_SLICE_PARTS];
	long sent = stream_settle_tx(stream);

	if (sent)
		return (int)sent;
	/* A call that has sent something leaves the kernel's error for the next one. */
	if (transfer->done && stream_poll_kernel(stream, 0))
		return 0;
	if (!transfer->done && stream_take_reset(stream))
		return -ECONNRESET;
	this_thread.touched_kernel = true;
	if (transfer->file >= 0)
		sent = send_file(stream, transfer, &size);
	else if (size == transfer->size)
		sent = send_whole(stream, transfer);
	else
		sent = send_parts(stream, transfer, slice,
				  cursor_slice(transfer->next, &size, slice), !keeps_byte);
	if (sent <= 0) {
		stream_note_error(stream, (int)sent);
		return (int)sent;
	}
	stream_count_kernel(stream, TX, transfer, (size_t)sent);
	transfer_advance(transfer, (size_t)sent);
	transfer->sent_at = keeps_byte ? clock_wall() : 0;
	/* A short sendfile may mean the end of the file, which the next step tells apart. */
	if ((size_t)sent < size && transfer->file < 0)
		return -EAGAIN;
	return stream->offer ? STREAM_CONTINUE : NEXT_STEP;
}

/* The kernel lets another thread's bytes in only where a send has to wait for room. */
static void keep_turn(struct stream_side *side, const struct transfer *transfer)
{
	if (side->unfinished || !transfer->done)
		return;
	lock_take(&side->turn);
	side->unfinished = transfer;
	side->direct = false;
}

void stream_end_turn(struct stream *stream, const struct transfer *transfer)
{
	struct stream_side *side = &stream->side[TX];

	if (likely(side->unfinished != transfer))
		return;
	side->unfinished = NULL;
	tx_update_direct(side);
	lock_drop(&side->turn);
}

void stream_await_turn(struct stream *stream, const struct transfer *transfer)
{
	struct stream_side *side = &stream->side[TX];

	if (transfer == side->unfinished)
		return;
	lock_take(&side->turn);
	lock_drop(&side->turn);
}

/* A peer that has sent a first request is now entering its first read, which welcomes the ring. */
static bool await_first_welcome(struct stream *stream)
{
	struct stream_side *side = &stream->side[TX];
	const struct link *link = stream->link;
	struct poll_query query = { 0 };

	if (!link || !link->own_cpu || stream->young_calls || side->has_awaited_welcome ||
	    !(load_relaxed(&stream->side[RX].calls) || load_relaxed(&link->rx.control->head)))
		return false;
	side->has_awaited_welcome = true;
	stream_suggest_spin(stream, &query);
	if (query.spin < WELCOME_PATIENCE || side->position || !stream_may_switch(stream, TX))
		return false;
	for (const uint64_t end = clock_now() + WELCOME_PATIENCE; clock_now() < end; cpu_relax())
		if (load_acquire(&link->tx.control->tail) & RING_WELCOME)
			return true;
	return false;
}

static NOINLINE int write_without_ring(struct stream *stream, struct transfer *transfer,
				       bool may_open)
{
	if (may_open && await_first_welcome(stream))
		return NEXT_STEP;
	if (may_open && tx_is_growing(stream) && stall_check_growth(stream))
		return STREAM_DRAINING;
	return write_kernel(stream, transfer);
}

static ALWAYS_INLINE int send_steps(struct stream *stream, struct transfer *transfer)
{
	struct stream_side *side = &stream->side[TX];
	int result, openings = 0;

	do {
		if (unlikely(!side->open) && openings < MAX_OPENINGS)
			openings += stream_open_tx(stream);
		result = likely(side->open)
				 ? write_ring(stream, transfer)
				 : write_without_ring(stream, transfer, openings < MAX_OPENINGS);
		if (likely(!transfer_left(transfer)))
			return 0;
	} while (result == NEXT_STEP);
	if (result == -EAGAIN && !side->open && !side->settling)
		stall_note_full_kernel(stream);
	if (result == -EAGAIN && !side->blocked) {
		side->blocked = true;
		/* An edge-triggered waiter is owed an edge now, and has to arm for it. */
		wait_queue_wake(&stream->pollable.waiters);
	}
	return result < 0 && result != -EAGAIN && transfer->done ? 0 : result;
}

int stream_send(struct stream *stream, struct transfer *transfer)
{
	struct stream_side *side = &stream->side[TX];
	const size_t done = transfer->done;
	int result;

	if (unlikely(side->unfinished) && side->unfinished != transfer)
		return STREAM_DRAINING;
	if (unlikely(stamps_of(stream, transfer)))
		stamps_begin_send(stream);
	result = send_steps(stream, transfer);
	if (unlikely(transfer->sent_at) && transfer->done != done)
		transfer->key = stamps_last_key(stream);
	if (unlikely(transfer->sent_at) && !result)
		stamps_finish_send(stream, transfer, stamps_of(stream, transfer));
	if (unlikely(result == STREAM_CONTINUE || result == STREAM_DRAINING))
		keep_turn(side, transfer);
	else
		stream_end_turn(stream, transfer);
	return result;
}

void stream_end_short_send(struct stream *stream, struct transfer *transfer)
{
	lock_take(&stream->side[TX].lock);
	stamps_finish_send(stream, transfer, stamps_of(stream, transfer));
	lock_drop(&stream->side[TX].lock);
}
