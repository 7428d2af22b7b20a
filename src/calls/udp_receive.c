/* Receiving on a UDP socket: through the real call while it is not managed, else by Shunt. */
#include <errno.h>
#include <limits.h>

#include "base/real.h"
#include "base/user_memory.h"
#include "calls/errors.h"
#include "calls/polled.h"
#include "calls/quick.h"
#include "calls/udp.h"
#include "wait/wait.h"

/* The call is to start again, after the signal handlers that it put off. */
#define UDP_RESTART (UDP_KERNEL - 1)
/* A loop of non-blocking reads asks the kernel this often. No send through it is as quick. */
#define EMPTY_INTERVAL MICROSECOND
/* A batch that has no room for addresses shows no source, so one in this many peeks first. */
#define BATCHES_PER_SAMPLE 8
/* A program that finds nothing this often in a row polls by reading. */
#define POLLING_READS 4

/* The real call is a cancellation point, which a thread that polls must not meet. */
#define KERNEL_READ(name, ...)                                            \
	(unlikely(thread_is_inside()) ? sys_call(SYS_##name, __VA_ARGS__) \
				      : errno_result(REAL(name)(__VA_ARGS__)))

struct receive_call {
	int fd, flags;
	int batch_flags; /* MSG_WAITFORONE or 0 */
	struct mmsghdr *messages;
	unsigned int count;
	struct timespec *timeout;
	bool trusted;	    /* the message's header and vector are in good memory */
	bool continues;	    /* the application's call has got a datagram already */
	bool drained;	    /* a further look would find nothing */
	bool holds_lock;    /* until note_kernel_call() */
	bool peeks_first;   /* for the tap */
	unsigned int named; /* so many of a real batch have room for their source */
	struct pin pin;
	struct polled_rest rest;
};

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

/* False for a message that the kernel refuses before it looks for a datagram. */
static ALWAYS_INLINE bool is_valid(const struct receive_call *call, struct mmsghdr *entry)
{
	const struct msghdr *message = &entry->msg_hdr;

	if (!call->trusted && unlikely(!user_can_write(entry, sizeof(*entry))))
		return false;
	if (unlikely(message->msg_iovlen > IOV_MAX ||
		     (!call->trusted &&
		      !user_can_read(message->msg_iov,
				     message->msg_iovlen * sizeof(struct iovec))) ||
		     (message->msg_name && message->msg_namelen > INT_MAX)))
		return false;
	for (size_t i = 0; i < message->msg_iovlen; i++)
		if (unlikely(message->msg_iov[i].iov_len > SSIZE_MAX))
			return false;
	return true;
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

static int pass_to_kernel(struct udp *udp, struct receive_call *call)
{
	call->pin = pollable_pin(&udp->dgram.pollable, POLLIN | PIN_TRANSFER);
	pins_entrust(&call->pin, 1);
	call->peeks_first = tap_is_on() && dgram_tap_needs_destination(&udp->dgram) &&
			    !(call->flags & MSG_PEEK);
	return UDP_KERNEL;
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

/* A socket with a timeout is never restarted, whatever the handler's flags. */
static int failure_of_wait(int result, uint64_t timeout)
{
	if (result == -EINTR)
		return this_thread.interrupted || timeout != FOREVER ? -EINTR : UDP_RESTART;
	return result ? result : -EAGAIN;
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
		if (likely(result != -EAGAIN) || (call->continues && events & POLLERR))
			return result;
		if (events & POLLRDHUP)
			return end_of_input(call);
	}
}

static void count_empty_reads(struct udp *udp, int result)
{
	if (likely(pollable_wait_is_known(&udp->dgram.pollable)))
		return;
	if (result != -EAGAIN)
		udp->empty_reads = 0;
	else if (++udp->empty_reads >= POLLING_READS)
		pollable_note_wait(&udp->dgram.pollable);
}

/* Only with an upkeep, so that a socket with a single exchange is asked nothing. */
static void note_blocking_read(struct udp *udp, int flags)
{
	struct dgram *dgram = &udp->dgram;

	if (!pollable_wait_is_known(&dgram->pollable) && !(flags & MSG_DONTWAIT) &&
	    !udp_blocking(udp).nonblocking)
		pollable_note_wait(&dgram->pollable);
}

static long errno_result(long result)
{
	return result < 0 ? -errno : result;
}

/* `message` is the first as the kernel filled it, and `room` what it had for control data. */
static void note_kernel_call(struct udp *udp, struct receive_call *call, int count,
			     struct msghdr *message, size_t room)
{
	struct dgram *dgram = &udp->dgram;
	bool held = false;

	pins_reclaim();
	this_thread.touched_kernel = true;
	thread_enter();
	if (!call->holds_lock)
		lock_take(&dgram->side[RX].lock);
	if (pin_is_valid(&call->pin) && file_is_at(&udp->file, call->fd)) {
		for (int i = 0; i < count; i++) {
			struct msghdr later = call->messages[i].msg_hdr;

			/* Whatever room it had for its source has been overwritten. */
			if ((unsigned int)i >= call->named)
				later.msg_name = NULL;
			dgram_received(dgram, i ? &later : message, i ? later.msg_controllen : room,
				       call->messages[i].msg_len, call->flags);
		}
		count_empty_reads(udp, count);
		held = dgram_is_due(dgram) && file_try_hold(&udp->file);
	}
	pollable_unpin(&call->pin);
	lock_drop(&dgram->side[RX].lock);
	if (held) {
		note_blocking_read(udp, call->flags);
		udp_upkeep(udp);
		file_put(&udp->file);
	}
	thread_leave();
}

/* The wait is a real call's, so signals, timeouts and errors are the kernel's own. */
static NOINLINE long peek(struct udp *udp, const struct receive_call *call, void *source,
			  socklen_t *source_size)
{
	struct dgram *dgram = &udp->dgram;
	long result =
		KERNEL_READ(recvfrom, call->fd, NULL, 0, (call->flags & ~MSG_TRUNC) | MSG_PEEK,
			    (struct sockaddr *)source, source_size);

	if (result < 0 || !call->peeks_first)
		return result;
	thread_enter();
	if (!call->holds_lock)
		lock_take(&dgram->side[RX].lock);
	result = pin_is_valid(&call->pin) ? dgram_tap_find_destination(dgram, 1) : 0;
	if (!call->holds_lock)
		lock_drop(&dgram->side[RX].lock);
	thread_leave();
	return result;
}

static int receive_one_plainly(struct udp *udp, struct receive_call *call)
{
	struct msghdr *message = &call->messages->msg_hdr;
	struct kernel_read read;
	ssize_t size;

	kernel_read_init(&read, message);
	size = unlikely(call->peeks_first) ? peek(udp, call, NULL, NULL) : 0;
	if (likely(!size))
		size = KERNEL_READ(recvmsg, call->fd, &read.message, call->flags);
	if (size >= 0)
		call->messages->msg_len = (unsigned int)size;
	note_kernel_call(udp, call, size < 0 ? (int)size : 1, &read.message,
			 message->msg_controllen);
	if (size < 0)
		return (int)size;
	return kernel_read_finish(&read, message) ? 1 : -EFAULT;
}

/* How many messages have room for the whole address. Only the tap needs any after the first. */
static unsigned int count_named(const struct udp *udp, const struct receive_call *call)
{
	const unsigned int most = dgram_tap_is_on() ? call->count : 1;
	const socklen_t size =
		udp->dgram.options.ipv6 ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in);
	unsigned int count = 0;

	while (count < most && is_valid(call, &call->messages[count]) &&
	       call->messages[count].msg_hdr.msg_name &&
	       call->messages[count].msg_hdr.msg_namelen >= size)
		count++;
	return count;
}

/*
 * The tap learns more from one datagram at a time. A batch stays whole if a signal or an error may
 * end it, since only the kernel can keep that for the next call.
 */
static bool splits_for_tap(struct udp *udp, const struct receive_call *call)
{
	const struct dgram_options *options = &udp->dgram.options;
	bool is_nonblocking;

	if (!dgram_tap_is_on() || (!call->peeks_first && call->named == call->count) ||
	    options->flow.remote.port || options->queues_errors)
		return false;
	if (call->flags & MSG_DONTWAIT || call->batch_flags)
		return true;
	thread_enter();
	is_nonblocking = udp_blocking(udp).nonblocking;
	thread_leave();
	return is_nonblocking;
}

static int receive_whole_batch(struct udp *udp, struct receive_call *call)
{
	struct msghdr first = call->messages->msg_hdr;
	const size_t room = first.msg_controllen;
	struct sockaddr_in6 source;
	socklen_t source_size = sizeof(source);
	const bool samples =
		!call->named && !call->continues &&
		(dgram_tap_is_on() || udp->nameless_batches++ % BATCHES_PER_SAMPLE == 0);
	long count = samples || call->peeks_first ? peek(udp, call, &source, &source_size) : 0;

	if (!count)
		count = KERNEL_READ(recvmmsg, call->fd, call->messages, call->count,
				    call->flags | call->batch_flags, call->timeout);
	first = call->messages->msg_hdr;
	if (!call->named) {
		first.msg_name = samples ? &source : NULL;
		first.msg_namelen = source_size;
	}
	note_kernel_call(udp, call, (int)count, &first, room);
	call->messages->msg_hdr.msg_controllen = first.msg_controllen;
	call->timeout = NULL;
	call->drained = true;
	call->flags |= MSG_DONTWAIT;
	return (int)count;
}

static NOINLINE int receive_plainly(struct udp *udp, struct receive_call *call)
{
	if (call->count == 1)
		return receive_one_plainly(udp, call);
	call->named = count_named(udp, call);
	return splits_for_tap(udp, call) ? receive_one_plainly(udp, call)
					 : receive_whole_batch(udp, call);
}

struct udp_read {
	struct polled_read polled;
	struct udp *udp;
	struct receive_call *call;
	int result;
};

static bool attempt_polled(struct polled_read *polled)
{
	struct udp_read *read = container_of(polled, struct udp_read, polled);
	struct dgram *dgram = &read->udp->dgram;
	struct receive_call call = *read->call;

	call.flags |= MSG_DONTWAIT;
	if (call.timeout && clock_from_timespec(call.timeout))
		call.timeout = NULL;
	/* It keeps the socket on its number. */
	lock_take(&dgram->side[RX].lock);
	call.holds_lock = true;
	call.fd = dgram->pollable.fd;
	if (load_relaxed(&dgram->pollable.managed)) {
		lock_drop(&dgram->side[RX].lock);
		return false;
	}
	pass_to_kernel(read->udp, &call);
	read->result = receive_plainly(read->udp, &call);
	read->call->drained = call.drained;
	return read->result != -EAGAIN;
}

/* A call that waits for a whole batch is left to the kernel, which keeps an error for the next. */
static bool may_poll(const struct udp *udp, const struct receive_call *call)
{
	return unlikely(load_relaxed(&udp->dgram.pollable.kernel_spin)) && !call->continues &&
	       (call->count == 1 || call->batch_flags) && !process_is_sandboxed &&
	       !(udp->dgram.side[RX].blockers & BLOCKER_SHUTDOWN) &&
	       blocking_may_wait(&udp->blocking, call->flags);
}

/* False if the call is to go on in the usual way. */
static NOINLINE bool receive_polling(struct udp *udp, struct receive_call *call, int *result)
{
	const struct blocking blocking = udp_blocking(udp);
	struct udp_read read;
	int ending;

	if (blocking.nonblocking)
		return false;
	read.polled.file = &udp->file;
	read.polled.socket_watch = &udp->dgram.watch;
	read.polled.stats = &udp->dgram.stats;
	read.polled.attempt = attempt_polled;
	read.polled.events = POLLIN;
	read.udp = udp;
	read.call = call;
	ending = polled_read_run(&read.polled, blocking.timeout[RX], &call->rest);
	if (ending == POLLED_NO_MORE)
		blocking_forget(&udp->blocking);
	else
		*result = ending > 0 ? read.result : failure_of_wait(ending, blocking.timeout[RX]);
	return ending != POLLED_NO_MORE;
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
	if (unlikely(polls) && receive_polling(udp, call, &result))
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
			note_kernel_call(udp, call, 0, NULL, 0);
			return result;
		}
		if (result == UDP_KERNEL)
			return receive_plainly(udp, call);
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
