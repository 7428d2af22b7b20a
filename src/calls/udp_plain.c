/* Reads a UDP socket that is not managed, by the kernel's own calls, and notes what they got. */
#include "base/real.h"
#include "calls/polled.h"
#include "calls/udp_receive.h"

/* A batch that has no room for addresses shows no source, so one in this many peeks first. */
#define BATCHES_PER_SAMPLE 8

/* The real call is a cancellation point, which a thread that polls must not meet. */
#define KERNEL_READ(name, ...)                                            \
	(unlikely(thread_is_inside()) ? sys_call(SYS_##name, __VA_ARGS__) \
				      : errno_result(REAL(name)(__VA_ARGS__)))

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
		!call->named && !call->continues && dgram_may_peek(&udp->dgram) &&
		(dgram_tap_is_on() || udp->nameless_batches++ % BATCHES_PER_SAMPLE == 0);
	long count = 0;

	if (samples || call->peeks_first) {
		const uint64_t end =
			call->timeout ? clock_add(clock_now(), clock_from_timespec(call->timeout))
				      : 0;

		count = peek(udp, call, &source, &source_size);
		if (call->timeout && !count)
			*call->timeout = clock_to_timespec(end - min_u64(clock_now(), end));
	}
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

int udp_receive_plainly(struct udp *udp, struct receive_call *call)
{
	if (call->count == 1)
		return receive_one_plainly(udp, call);
	call->named = count_named(udp, call);
	return splits_for_tap(udp, call) ? receive_one_plainly(udp, call)
					 : receive_whole_batch(udp, call);
}

void udp_receive_unseen(struct udp *udp, struct receive_call *call)
{
	note_kernel_call(udp, call, 0, NULL, 0);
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
	read->result = udp_receive_plainly(read->udp, &call);
	read->call->drained = call.drained;
	return read->result != -EAGAIN;
}

bool udp_receive_polling(struct udp *udp, struct receive_call *call, int *result)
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
