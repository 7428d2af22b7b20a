/* Receiving on a UDP socket: chooses between the kernel and Shunt's queue, and waits for that. */
#include "calls/udp_receive.h"

#include <errno.h>

#include "calls/errors.h"
#include "calls/quick.h"
#include "wait/wait.h"

/* A loop of non-blocking reads asks the kernel this often. No send through it is as quick. */
#define EMPTY_INTERVAL MICROSECOND

struct receive_wait {
	struct waiter waiter;
	struct udp *udp;
	struct wait_watch watch;
	bool saw_error;
	uint64_t error_edge;
	/* A message that the spin itself may fill. */
	struct mmsghdr *quick;
};

static ALWAYS_INLINE int receive_in_spin(struct waiter *waiter)
{
	struct receive_wait *wait = container_of(waiter, struct receive_wait, waiter);
	struct dgram *dgram = &wait->udp->dgram;
	ssize_t size;

	if (!wait->quick)
		return -1;
	lock_take(&dgram->side[RX].lock);
	size = dgram_receive_directly(dgram, &wait->quick->msg_hdr);
	if (likely(size >= 0)) {
		stats_add(&dgram->stats->direction[RX].spins, 1);
		lock_drop(&dgram->side[RX].lock);
		wait->quick->msg_len = (unsigned int)size;
		return 1;
	}
	if (size == -EAGAIN)
		dgram_suggest_waiting(dgram, &waiter->query);
	lock_drop(&dgram->side[RX].lock);
	if (size == -ENODEV)
		wait->quick = NULL;
	return size == -EAGAIN ? 0 : -1;
}

static int look(struct waiter *waiter, enum look kind)
{
	struct receive_wait *wait = container_of(waiter, struct receive_wait, waiter);
	struct pollable *pollable = &wait->udp->dgram.pollable;
	uint32_t events;

	if (kind == LOOK_ARM)
		wait_watch(waiter, &wait->watch, &pollable->waiters);
	if (unlikely(pollable->fd < 0))
		return -EBADF;
	events = pollable->poll(pollable, &waiter->query);
	if (likely(events != POLLERR))
		return (int)events;
	/* It stays set while the error queue has entries, which do not end a read. */
	if (wait->saw_error && wait->error_edge == waiter->query.edge)
		return 0;
	wait->saw_error = true;
	wait->error_edge = waiter->query.edge;
	return POLLERR;
}

static void unwatch(struct waiter *waiter)
{
	struct receive_wait *wait = container_of(waiter, struct receive_wait, waiter);

	wait_unwatch(&wait->watch, &wait->udp->dgram.pollable.waiters);
}

static void abandon(struct waiter *waiter)
{
	file_put(&container_of(waiter, struct receive_wait, waiter)->udp->file);
}

/* As dgram_ask_kernel(), unless the control thread will tell of a new sender there. */
static bool ask_kernel(struct dgram *dgram, uint64_t interval)
{
	if (unlikely(load_relaxed(&control_state.exists)) && dgram->pollable.kernel_spin &&
	    dgram->watch.active && !this_thread.touched_kernel && !dgram_expects_kernel(dgram) &&
	    wait_will_come_back(clock_now()))
		return false;
	return dgram_ask_kernel(dgram, interval);
}

static NOINLINE int take_more(struct dgram *dgram, struct receive_call *call)
{
	unsigned int done = 1;

	while (done < call->count && is_valid(call, &call->messages[done])) {
		struct mmsghdr *message = &call->messages[done];
		ssize_t size = dgram_receive(dgram, &message->msg_hdr, call->flags, true);

		if (size == -EAGAIN && ask_kernel(dgram, config.wait.kernel_interval))
			size = dgram_receive(dgram, &message->msg_hdr, call->flags, true);
		call->drained = size < 0;
		if (size < 0)
			break;
		message->msg_len = (unsigned int)size;
		done++;
	}
	return (int)done;
}

static bool is_quick(const struct receive_call *call)
{
	return call->count == 1 && call->messages->msg_hdr.msg_iovlen == 1 &&
	       !(call->flags & ~QUICK_RECEIVE_FLAGS);
}

/* Needs the receive lock. */
static ALWAYS_INLINE int take(struct dgram *dgram, struct receive_call *call)
{
	struct msghdr *message = &call->messages->msg_hdr;
	ssize_t size = is_quick(call) ? dgram_receive_directly(dgram, message) : -EBUSY;

	if (size == -EBUSY || size == -ENODEV)
		size = dgram_receive(dgram, message, call->flags, call->continues);
	if (size < 0)
		return (int)size;
	call->messages->msg_len = (unsigned int)size;
	/* The kernel looks at the timeout after each datagram. */
	if (likely(call->count == 1) || (call->timeout && !clock_from_timespec(call->timeout)))
		return 1;
	return take_more(dgram, call);
}

static int attempt(struct udp *udp, struct receive_call *call, bool asks_kernel)
{
	struct dgram *dgram = &udp->dgram;
	int result = -EAGAIN;

	lock_take(&dgram->side[RX].lock);
	if (!load_relaxed(&dgram->pollable.managed) && file_is_at(&udp->file, call->fd))
		result = pass_to_kernel(udp, call);
	else if (!asks_kernel || ask_kernel(dgram, EMPTY_INTERVAL))
		result = take(dgram, call);
	lock_drop(&dgram->side[RX].lock);
	return result;
}

static int end_of_input(struct receive_call *call)
{
	call->messages->msg_len = 0;
	call->messages->msg_hdr.msg_controllen = 0;
	call->messages->msg_hdr.msg_flags = call->flags & MSG_CMSG_CLOEXEC;
	return 1;
}

static ALWAYS_INLINE int block(struct udp *udp, struct receive_call *call, uint64_t timeout)
{
	struct receive_wait wait = {
		.waiter = { .look = look,
			    .unwatch = unwatch,
			    .abandon = abandon,
			    .timeout = timeout,
			    .is_transfer = true,
			    .expects_kernel = true,
			    .exclusive = true,
			    .query = { .events = POLLIN | POLLRDHUP, .is_transfer = true } },
		.udp = udp,
		.quick = is_quick(call) ? call->messages : NULL,
	};

	for (;;) {
		const int events = wait_to_receive(&wait.waiter, receive_in_spin);
		struct direction_stats *stats = &udp->dgram.stats->direction[RX];
		int result;

		if (likely(events == WAIT_RECEIVED))
			return 1;
		if (events <= 0)
			return failure_of_wait(events, timeout);
		stats_add(wait.waiter.slept ? &stats->sleeps : &stats->spins, 1);
		wait.waiter.slept = false;
		result = attempt(udp, call, false);
		if (likely(result != -EAGAIN) || (call->continues && events & POLLERR &&
						  (load_relaxed(&udp->dgram.kept_error) ||
						   !dgram_may_queue_errors(&udp->dgram))))
			return result;
		if (events & POLLRDHUP)
			return end_of_input(call);
	}
}

/* A call that waits for a whole batch is left to the kernel, which keeps an error for the next. */
static bool may_poll(const struct udp *udp, const struct receive_call *call)
{
	return unlikely(load_relaxed(&udp->dgram.pollable.kernel_spin)) && !call->continues &&
	       (call->count == 1 || call->batch_flags) && !process_is_sandboxed &&
	       !(udp->dgram.side[RX].blockers & BLOCKER_SHUTDOWN) &&
	       blocking_may_wait(&udp->blocking, call->flags);
}

/* The socket is not managed, or has nothing just now. */
static ALWAYS_INLINE int go_on(struct udp *udp, struct receive_call *call, bool polls)
{
	struct dgram *dgram = &udp->dgram;
	struct blocking blocking = { .nonblocking = true };
	int result;

	if (dgram_is_due(dgram)) {
		note_blocking_read(udp, call->flags);
		udp_upkeep(udp);
	}
	if (unlikely(polls) && udp_receive_polling(udp, call, &result))
		return result;
	if (!load_relaxed(&dgram->pollable.managed)) {
		result = attempt(udp, call, false);
		if (result != -EAGAIN)
			return result;
	}
	if (!(call->flags & MSG_DONTWAIT))
		blocking = blocking_resume(udp_blocking(udp), call->rest);
	if (!blocking.nonblocking) {
		pollable_note_wait(&dgram->pollable);
		return block(udp, call, blocking.timeout[RX]);
	}
	result = attempt(udp, call, true);
	if (result != UDP_KERNEL)
		count_empty_reads(udp, result);
	if (result == -EAGAIN)
		wait_refresh();
	return result;
}

static ALWAYS_INLINE int serve(struct udp *udp, struct receive_call *call)
{
	struct dgram *dgram = &udp->dgram;
	struct lock *lock = &dgram->side[RX].lock;
	int result = -EAGAIN;
	bool held, polls = false;

	/* The lock keeps the socket alive once the table agrees. */
	lock_take(lock);
	if (unlikely(!file_is_at(&udp->file, call->fd)))
		result = UDP_RESTART;
	else if (dgram_receive_fails(dgram) && !dgram_is_due(dgram))
		result = -ENOLINK;
	else if (load_relaxed(&dgram->pollable.managed))
		result = take(dgram, call);
	else if (dgram_must_mature(dgram))
		polls = may_poll(udp, call);
	else if (may_poll(udp, call))
		polls = true;
	else if (!dgram_is_due(dgram))
		result = pass_to_kernel(udp, call);
	if (result > 0)
		count_empty_reads(udp, result);
	held = (result == -EAGAIN || (result > 0 && dgram_is_due(dgram))) &&
	       file_try_hold(&udp->file);
	lock_drop(lock);
	if (!held)
		return result == -EAGAIN ? -EBADF : result;
	if (result == -EAGAIN) {
		result = go_on(udp, call, polls);
	} else {
		note_blocking_read(udp, call->flags);
		udp_upkeep(udp);
	}
	file_put(&udp->file);
	return result;
}

/* Gets at least one datagram, as a single recvmsg would. */
static ALWAYS_INLINE int receive_some(struct receive_call *call)
{
	for (;;) {
		struct udp *udp = udp_of(file_peek(call->fd));
		int result;

		/* A handler, or another thread, may have given the number to something else. */
		if (unlikely(!udp || !is_valid(call, call->messages)))
			return UDP_KERNEL;
		/* All that is left to serve under such a filter is what the queue still holds. */
		if (unlikely(process_is_sandboxed) && !udp->dgram.pollable.managed)
			return UDP_KERNEL;
		thread_allow_cancel();
		thread_enter();
		result = serve(udp, call);
		thread_leave();
		if (result == UDP_KERNEL && unlikely(process_is_sandboxed)) {
			udp_receive_unseen(udp, call);
			return result;
		}
		if (result == UDP_KERNEL)
			return udp_receive_plainly(udp, call);
		if (likely(result != UDP_RESTART) || call->continues)
			return result;
	}
}

static NOINLINE int receive_batch(struct receive_call *call)
{
	const uint64_t deadline =
		call->timeout ? clock_add(clock_now(), clock_from_timespec(call->timeout))
			      : FOREVER;
	int done = 0;

	do {
		const int count = receive_some(call);

		if (count < 0)
			return done ? done : count;
		done += count;
		call->messages += count;
		call->count -= (unsigned int)count;
		call->continues = true;
		if (call->batch_flags)
			call->flags |= MSG_DONTWAIT;
		if (call->timeout)
			*call->timeout =
				clock_to_timespec(deadline - min_u64(clock_now(), deadline));
	} while (call->count && !(call->drained && call->flags & MSG_DONTWAIT) &&
		 !(call->timeout && !clock_from_timespec(call->timeout)));
	return done;
}

int udp_receive(int fd, struct mmsghdr *messages, unsigned int count, int flags,
		struct timespec *timeout)
{
	struct receive_call call = { .fd = fd,
				     .flags = flags & ~MSG_WAITFORONE,
				     .batch_flags = flags & MSG_WAITFORONE,
				     .messages = messages,
				     .count = count,
				     .timeout = timeout };
	const int saved_errno = errno;
	int result;

	if (unlikely(!count || flags & MSG_ERRQUEUE ||
		     (timeout &&
		      (!user_can_write(timeout, sizeof(*timeout)) || !clock_is_valid(timeout)))))
		return UDP_KERNEL;
	result = receive_batch(&call);
	errno = saved_errno;
	return result;
}

int udp_receive_one(int fd, struct mmsghdr *message, int flags)
{
	struct receive_call call = { .fd = fd,
				     .flags = flags & ~MSG_WAITFORONE,
				     .messages = message,
				     .count = 1,
				     .trusted = true };
	const int saved_errno = errno;
	const int result = unlikely(flags & MSG_ERRQUEUE) ? errors_receive(fd, message, flags)
							  : receive_some(&call);

	errno = saved_errno;
	return result;
}
