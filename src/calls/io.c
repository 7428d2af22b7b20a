#include "calls/io.h"

#include <errno.h>
#include <linux/sockios.h>

#include "base/sys.h"
#include "calls/polled.h"
#include "calls/quick.h"
#include "wait/epoll.h"
#include "wait/wait.h"

/* A direction stays on the kernel this long after a call that needs it, as more tend to follow. */
#define KERNEL_CALL_HOLD (100 * MILLISECOND)
/* A program that reads an empty socket so often in a row is polling it, and waits in no other way.
 */
#define POLLING_READS 4
/* A socket that is read so often with no send in between cannot leave its upkeep to the next. */
#define UNANSWERED_READS 4
/* A larger call takes long enough itself, and may be the only one. */
#define SMALL_CALL (16 * KIB)
/* The call is to start again, after the signal handlers that it put off. */
#define IO_RESTART (IO_KERNEL - 1)

struct io_wait {
	struct waiter waiter;
	struct tcp *tcp;
	struct wait_watch watch;
	/* A receive that the spin itself may finish, sparing the bytes the way out and in again. */
	struct transfer *quick;
};

static ALWAYS_INLINE int receive_in_spin(struct waiter *waiter)
{
	const struct io_wait *wait = container_of(waiter, struct io_wait, waiter);
	struct stream *stream = &wait->tcp->stream;
	struct transfer *transfer = wait->quick;
	size_t size;
	bool is_quiet;

	if (!transfer)
		return -1;
	lock_take(&stream->side[RX].lock);
	size = stream_receive_quickly(stream, transfer->parts->iov_base, transfer->size,
				      transfer->flags & MSG_WAITALL);
	if (likely(size)) {
		stream->side[RX].last_active = waiter->spin.now;
		stats_add(&stream->stats->direction[RX].spins, 1);
		lock_drop(&stream->side[RX].lock);
		transfer->done = size;
		return 1;
	}
	is_quiet = stream_is_quiet(stream, &waiter->query);
	lock_drop(&stream->side[RX].lock);
	return is_quiet ? 0 : -1;
}

static int look(struct waiter *waiter, enum look kind)
{
	struct io_wait *wait = container_of(waiter, struct io_wait, waiter);
	struct pollable *pollable = &wait->tcp->stream.pollable;

	if (kind == LOOK_ARM)
		wait_watch(waiter, &wait->watch, &pollable->waiters);
	/* The socket was closed under the call, with no descriptor to spare for keeping it. */
	if (unlikely(pollable->fd < 0))
		return -EBADF;
	return (int)pollable->poll(pollable, &waiter->query);
}

static int look_for_room(struct waiter *waiter, enum look kind)
{
	struct io_wait *wait = container_of(waiter, struct io_wait, waiter);

	if (kind == LOOK_ARM)
		wait_watch(waiter, &wait->watch, &wait->tcp->stream.pollable.waiters);
	return stream_poll_room(&wait->tcp->stream, &waiter->query, false);
}

static void unwatch(struct waiter *waiter)
{
	struct io_wait *wait = container_of(waiter, struct io_wait, waiter);

	wait_unwatch(&wait->watch, &wait->tcp->stream.pollable.waiters);
}

static void abandon(struct waiter *waiter)
{
	file_put(&container_of(waiter, struct io_wait, waiter)->tcp->file);
}

/* The kernel would have taken the bytes by now, so no signal, timeout or cancellation ends the
 * call. */
static NOINLINE void await_reader(struct tcp *tcp, const struct transfer *transfer)
{
	struct io_wait wait = { .waiter = { .look = look_for_room,
					    .unwatch = unwatch,
					    .timeout = FOREVER,
					    .is_transfer = true },
				.tcp = tcp };
	int cancel_state;

	stream_await_turn(&tcp->stream, transfer);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	if (wait_run(&wait.waiter) <= 0)
		stream_poll_room(&tcp->stream, &wait.waiter.query, true);
	pthread_setcancelstate(cancel_state, NULL);
}

/* Like the kernel's, a receive with no room still waits for something to be there. */
static int receive_nothing(struct stream *stream)
{
	char byte;
	const struct iovec part = { &byte, 1 };
	struct transfer peek = transfer_of_parts(&part, 1, MSG_PEEK);
	const int result = stream_receive(stream, &peek);

	/* An urgent byte counts, although a peek steps over it. */
	if (result == -EAGAIN && sys_ioctl_count(stream->pollable.fd, SIOCATMARK) > 0)
		return 0;
	return result;
}

/* A program may wait where Shunt cannot see, as in an epoll_wait by inline assembly. */
static NOINLINE int receive_watching(struct stream *stream, struct transfer *transfer)
{
	const struct blocking_cache *blocking = &container_of(stream, struct tcp, stream)->blocking;
	_Atomic uint32_t *empty_reads = &stream->side[RX].empty_reads;
	int result;

	if (*empty_reads >= POLLING_READS ||
	    !(transfer->flags & MSG_DONTWAIT ||
	      (blocking->known ? blocking->copy.nonblocking
			       : sys_fcntl(stream->pollable.fd, F_GETFL, 0) & O_NONBLOCK)))
		pollable_note_wait(&stream->pollable);
	result = stream_receive(stream, transfer);
	if (transfer->done)
		*empty_reads = 0;
	return result;
}

static ALWAYS_INLINE int attempt(struct stream *stream, struct io_call *call)
{
	if (unlikely(!call->transfer.size))
		return receive_nothing(stream);
	if (call->direction == RX && unlikely(!pollable_wait_is_known(&stream->pollable)))
		return receive_watching(stream, &call->transfer);
	return call->direction == RX ? stream_receive(stream, &call->transfer)
				     : stream_send(stream, &call->transfer);
}

static ALWAYS_INLINE bool is_over(const struct tcp *tcp, const struct io_call *call, int result)
{
	if (result == -EAGAIN)
		return call->transfer.done && call->transfer.done >= io_target(tcp, call);
	return result != STREAM_CONTINUE && result != STREAM_DRAINING;
}

static ssize_t outcome(const struct io_call *call, int result)
{
	return call->transfer.done ? (ssize_t)call->transfer.done : result;
}

static ssize_t pass_to_kernel(struct tcp *tcp, struct io_call *call)
{
	call->pin = pollable_pin(&tcp->stream.pollable,
				 direction_events(call->direction) | PIN_TRANSFER);
	pins_entrust(&call->pin, 1);
	return IO_KERNEL;
}

/* Each of these would spend its whole length in one real call, with no chance to switch. */
static bool is_long_call(struct tcp *tcp, const struct io_call *call)
{
	return call->transfer.size >= config.upgrade.after_bytes &&
	       (call->direction == TX || call->transfer.flags & MSG_WAITALL) &&
	       !(call->transfer.flags & MSG_DONTWAIT) && !tcp_blocking(tcp).nonblocking;
}

static size_t size_to_send(const struct io_call *call)
{
	return call->direction == TX || call->transfer.flags & MSG_WAITALL ? call->transfer.size
									   : 0;
}

/* The first bytes of a ring, at the end of a wait, should no more wait for an upkeep than later
 * ones. */
static bool ring_has_opened(const struct stream *stream, enum direction direction)
{
	return direction == RX && stream->link && !stream->side[RX].open &&
	       !stream->eligibility.barred &&
	       load_relaxed(&stream->link->rx.control->tail) & RING_OPEN;
}

/* Returns as attempt() does, or IO_KERNEL. */
static ssize_t attempt_after_upkeep(struct tcp *tcp, struct io_call *call)
{
	struct stream *stream = &tcp->stream;
	struct lock *lock = &stream->side[call->direction].lock;
	ssize_t result;

	lock_take(lock);
	if (unlikely(stream_is_due(stream, size_to_send(call))) &&
	    !ring_has_opened(stream, call->direction)) {
		lock_drop(lock);
		tcp_upkeep(tcp);
		if (is_long_call(tcp, call) && stream_manage_offer(stream))
			epoll_review(&stream->pollable);
		lock_take(lock);
	}
	if (unlikely(stream->failed)) {
		result = -ENOLINK;
		stream_end_turn(stream, &call->transfer);
	} else if (load_relaxed(&stream->pollable.managed) || call->transfer.done ||
		   stream->side[call->direction].unfinished || !file_is_at(&tcp->file, call->fd)) {
		result = attempt(stream, call);
	} else {
		result = pass_to_kernel(tcp, call);
	}
	if (call->transfer.done)
		stream->side[call->direction].last_active = clock_coarse();
	lock_drop(lock);
	if (likely(result != STREAM_DRAINING))
		return result;
	await_reader(tcp, &call->transfer);
	return STREAM_CONTINUE;
}

static ssize_t interrupted(const struct io_call *call, uint64_t timeout)
{
	/* A socket with a timeout is never restarted, whatever the handler's flags. */
	return call->transfer.done || this_thread.interrupted || timeout != FOREVER
		       ? outcome(call, -EINTR)
		       : IO_RESTART;
}

static bool is_quick_receive(const struct io_call *call)
{
	const struct transfer *transfer = &call->transfer;

	return call->direction == RX && transfer->size && !transfer->done && !transfer->in_place &&
	       !transfer->receipt && !(transfer->flags & ~QUICK_RECEIVE_FLAGS) &&
	       transfer->parts->iov_len == transfer->size;
}

static ALWAYS_INLINE ssize_t block(struct tcp *tcp, struct io_call *call, uint64_t timeout)
{
	struct direction_stats *stats;
	struct io_wait wait = {
		.waiter = { .look = look,
			    .unwatch = unwatch,
			    .abandon = abandon,
			    .timeout = timeout,
			    .exclusive =
				    call->direction == RX && !(call->transfer.flags & MSG_PEEK),
			    .is_transfer = true,
			    .query = { .events =
					       call->direction == RX ? POLLIN | POLLRDHUP : POLLOUT,
				       .low_water = call->transfer.flags & MSG_PEEK
							    ? max_u64(io_target(tcp, call), 1)
							    : 1,
				       .is_transfer = true } },
		.tcp = tcp,
	};
	ssize_t result;
	int events;

	do {
		wait.waiter.slept = false;
		wait.quick = is_quick_receive(call) ? &call->transfer : NULL;
		events = wait_to_receive(&wait.waiter, receive_in_spin);
		if (likely(events == WAIT_RECEIVED))
			return (ssize_t)call->transfer.done;
		/*
		 * The kernel's receive with no room waits once, and then succeeds however that
		 * ended.
		 */
		if (unlikely(!call->transfer.size) && (!events || events == -EINTR))
			return 0;
		if (unlikely(events <= 0))
			return events == -EINTR ? interrupted(call, timeout)
						: outcome(call, events ? events : -EAGAIN);
		stats = &tcp->stream.stats->direction[call->direction];
		stats_add(wait.waiter.slept ? &stats->sleeps : &stats->spins, 1);
		do
			result = attempt_after_upkeep(tcp, call);
		while (result == STREAM_CONTINUE);
		/* A peek can never get its fill once the stream has ended. */
		if (call->transfer.done && call->transfer.flags & MSG_PEEK && events & ~POLLIN)
			break;
		if (unlikely(thread_has_signal()) && !is_over(tcp, call, (int)result))
			return interrupted(call, timeout);
	} while (!is_over(tcp, call, (int)result));
	return outcome(call, (int)result);
}

/* `result` is that of an attempt already made, or STREAM_CONTINUE. */
static ALWAYS_INLINE ssize_t go_on(struct tcp *tcp, struct io_call *call, ssize_t result)
{
	struct blocking blocking;

	while (result == STREAM_CONTINUE || result == STREAM_DRAINING)
		result = attempt_after_upkeep(tcp, call);
	if (is_over(tcp, call, (int)result))
		return outcome(call, (int)result);
	blocking = blocking_resume(tcp_blocking(tcp), call->rest);
	if (!blocking.nonblocking && !(call->transfer.flags & MSG_DONTWAIT))
		return block(tcp, call, blocking.timeout[call->direction]);
	/* A caller that polls with such calls must still hear of the peer's death. */
	if (!call->transfer.done && wait_refresh())
		do
			result = attempt_after_upkeep(tcp, call);
		while (result == STREAM_CONTINUE);
	if (call->direction == RX && !call->transfer.done &&
	    !pollable_wait_is_known(&tcp->stream.pollable))
		tcp->stream.side[RX].empty_reads++;
	return outcome(call, (int)result);
}

/* Needs that direction's lock. */
static ALWAYS_INLINE bool may_poll(const struct tcp *tcp, const struct io_call *call)
{
	const struct stream *stream = &tcp->stream;

	return unlikely(load_relaxed(&stream->pollable.kernel_spin)) && call->direction == RX &&
	       !load_relaxed(&stream->pollable.managed) && call->transfer.parts &&
	       call->transfer.size && !call->transfer.in_place && !process_is_sandboxed &&
	       !stream->failed && blocking_may_wait(&tcp->blocking, call->transfer.flags);
}

/* False if the call is to go on in the usual way. */
static NOINLINE bool receive_polling(struct tcp *tcp, struct io_call *call, bool is_due,
				     ssize_t *result)
{
	struct blocking blocking;
	int error, ending;

	if (is_due)
		tcp_upkeep(tcp);
	blocking = tcp_blocking(tcp);
	if (blocking.nonblocking || blocking.is_unknown || tcp->stream.failed)
		return false;
	ending = io_receive_polling(tcp, call, blocking.timeout[RX], &error);
	if (ending == POLLED_DONE)
		*result = outcome(call, error);
	else if (ending == -EINTR)
		*result = interrupted(call, blocking.timeout[RX]);
	else if (ending <= 0)
		*result = outcome(call, ending ? ending : -EAGAIN);
	else if (!tcp->stream.pollable.managed)
		blocking_forget(&tcp->blocking);
	return ending != POLLED_NO_MORE;
}

static NOINLINE ssize_t start_kernel_only(struct tcp *tcp, struct io_call *call)
{
	struct stream *stream = &tcp->stream;

	if (call->direction == TX && stream->pollable.managed && !process_is_sandboxed &&
	    (call->transfer.flags & MSG_DONTWAIT || tcp_blocking(tcp).nonblocking) &&
	    !stream_admits_kernel_send(stream))
		return -EAGAIN;
	/* The urgent byte leaves the stream at the reader, so the kernel's counts are off for good.
	 */
	if (call->direction == TX && call->transfer.flags & MSG_OOB)
		stream_hold(stream, POLLOUT, BLOCKER_URGENT_DATA, FOREVER);
	pass_to_kernel(tcp, call);
	if (!stream->pollable.managed || process_is_sandboxed)
		return IO_KERNEL;
	stream_hold(stream, direction_events(call->direction), BLOCKER_KERNEL_CALL,
		    KERNEL_CALL_HOLD);
	if (call->direction == TX)
		stream_await_turn(stream, &call->transfer);
	return IO_KERNEL;
}

/* As stream_receive_if_quiet(), for any call. */
static ALWAYS_INLINE ssize_t attempt_quickly(struct stream *stream, const struct io_call *call)
{
	const struct transfer *transfer = &call->transfer;

	return is_quick_receive(call)
		       ? stream_receive_if_quiet(stream, transfer->parts->iov_base, transfer->size,
						 transfer->flags & MSG_WAITALL)
		       : 0;
}

/*
 * For a socket that is not managed. Steps of an upgrade delay nothing just after a send, while the
 * message is on its way, or in a socket that only reads.
 */
static ALWAYS_INLINE bool upkeep_goes_first(struct stream *stream, struct io_call *call)
{
	const size_t size = size_to_send(call);
	const uint8_t reads = load_relaxed(&stream->unanswered_reads);

	if (size < min_u64(config.upgrade.after_bytes, SMALL_CALL)) {
		if (call->direction == TX) {
			store_relaxed(&stream->unanswered_reads, 0);
			call->defers_upkeep = true;
			return false;
		}
		if (reads < UNANSWERED_READS) {
			store_relaxed(&stream->unanswered_reads, reads + 1);
			return false;
		}
	}
	return stream_is_due(stream, size);
}

static ALWAYS_INLINE ssize_t serve(struct tcp *tcp, struct io_call *call)
{
	struct stream *stream = &tcp->stream;
	struct lock *lock = &stream->side[call->direction].lock;
	ssize_t result = STREAM_CONTINUE;
	bool over = false, polls = false, due = false;

	/*
	 * The lock keeps the socket alive once the table agrees, so a quick call needs no
	 * reference.
	 */
	lock_take(lock);
	if (unlikely(!file_is_at(&tcp->file, call->fd))) {
		lock_drop(lock);
		return IO_RESTART;
	}
	if (unlikely(stream->failed | call->kernel_only)) {
		/* Neither is tried here. */
	} else if (may_poll(tcp, call)) {
		polls = true;
		due = stream_is_due(stream, size_to_send(call));
	} else if (unlikely(stream->eligibility.barred) && stream_is_due(stream, 0)) {
		/* The upkeep goes first, since it may let these very bytes go fast. */
	} else if (likely(load_relaxed(&stream->pollable.managed))) {
		const bool was_open = stream->side[call->direction].open;

		result = attempt_quickly(stream, call);
		if (result > 0) {
			lock_drop(lock);
			return result;
		}
		if (!result)
			result = attempt(stream, call);
		over = is_over(tcp, call, (int)result);
		/* After the bytes, so that the peer does not wait for the clock to be read. */
		due = call->transfer.done ? stream_is_due_after(stream, call->direction)
					  : stream_is_due(stream, 0);
		/* A first send is followed by a first read, for which the peer may be waiting. */
		if (likely(over && !due) ||
		    (over && !was_open && stream->side[call->direction].open)) {
			lock_drop(lock);
			return outcome(call, (int)result);
		}
		/*
		 * And before a wait, so that the bytes which end it need not wait for the upkeep.
		 */
		if (unlikely(due) && !over)
			result = STREAM_CONTINUE;
	} else if (!stream->side[call->direction].unfinished && !upkeep_goes_first(stream, call)) {
		result = pass_to_kernel(tcp, call);
		lock_drop(lock);
		return result;
	}
	if (unlikely(!file_try_hold(&tcp->file))) {
		stream_end_turn(stream, &call->transfer);
		lock_drop(lock);
		return over || call->transfer.done ? outcome(call, (int)result) : -EBADF;
	}
	lock_drop(lock);
	if (over) {
		tcp_upkeep(tcp);
		result = outcome(call, (int)result);
	} else if (likely(!polls) || !receive_polling(tcp, call, due, &result)) {
		result =
			call->kernel_only ? start_kernel_only(tcp, call) : go_on(tcp, call, result);
	}
	if (unlikely(call->transfer.sent_at))
		stream_end_short_send(stream, &call->transfer);
	file_put(&tcp->file);
	return result;
}

ssize_t io_start(struct tcp *tcp, struct io_call *call)
{
	/* All that is left to serve under such a filter is what the ring still holds. */
	if (unlikely(load_relaxed(&process_is_sandboxed)) && call->direction == TX)
		call->kernel_only = true;
	for (;;) {
		ssize_t result;

		thread_allow_cancel();
		thread_enter();
		result = serve(tcp, call);
		thread_leave();
		if (likely(result != IO_RESTART))
			return result;
		/* The handler, or another thread, may have given the number to something else. */
		tcp = tcp_of(file_peek(call->fd));
		if (!tcp)
			return IO_KERNEL;
	}
}

ssize_t io_start_empty_send(struct tcp *tcp, struct io_call *call)
{
	struct lock *lock = &tcp->stream.side[TX].lock;

	if (file_enter(&tcp->file, call->fd, lock)) {
		pass_to_kernel(tcp, call);
		lock_drop(lock);
		thread_leave();
	}
	return IO_KERNEL;
}

void io_finish(struct io_call *call, ssize_t result)
{
	struct stream *stream;
	bool is_due;

	this_thread.touched_kernel = true;
	if (!call->pin.pollable)
		return;
	pins_reclaim();
	stream = container_of(call->pin.pollable, struct stream, pollable);
	thread_enter();
	lock_take(&stream->side[call->direction].lock);
	if (result > 0 && pin_is_valid(&call->pin) && !(call->transfer.flags & MSG_PEEK))
		stream_count_kernel(stream, call->direction, &call->transfer, (size_t)result);
	if (result <= 0 && tap_is_on() && call->direction == RX && pin_is_valid(&call->pin))
		stream_tap_end(stream, RX, result ? -errno : 0);
	if (result < 0 && pin_is_valid(&call->pin))
		stream_note_error(stream, -errno);
	is_due = call->defers_upkeep && pin_is_valid(&call->pin) && stream_is_due(stream, 0);
	pollable_unpin(&call->pin);
	if (unlikely(is_due))
		quick_unlock_for_upkeep(container_of(stream, struct tcp, stream), call->direction);
	else
		lock_drop(&stream->side[call->direction].lock);
	thread_leave();
	if (unlikely(call->transfer.flags & MSG_FASTOPEN) && call->direction == TX &&
	    (result >= 0 || errno == EINPROGRESS || errno == EINTR))
		tcp_connected(call->fd, NULL);
}
