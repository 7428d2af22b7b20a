/* Gives the application one datagram, from the queue or from the kernel socket. */
#include <errno.h>
#include <sched.h>

#include "base/sys.h"
#include "base/user_memory.h"
#include "socket/polling.h"
#include "udp/direct.h"
#include "udp/dup_filter.h"

/* Datagrams of a backlog between two looks at the kernel. */
#define KERNEL_LOOK_GAP 64
#define MAX_RACES 64

static ALWAYS_INLINE bool copy_part(const struct dgram_ring *ring, uint64_t position, char *to,
				    size_t size)
{
	const size_t offset = dgram_ring_offset(ring, position);
	const size_t first = min_size(size, ring->size - offset);

	return user_copy(to, ring->data + offset, first) &&
	       (likely(first == size) || user_copy_any(to + first, ring->data, size - first));
}

/* Returns how much the buffers took from that offset on, or -EFAULT. */
static ALWAYS_INLINE ssize_t copy_out(const struct queued *queued, const struct msghdr *message,
				      size_t offset)
{
	const size_t size = queued->record.size;
	size_t done = 0;

	for (size_t i = 0; i < message->msg_iovlen && done < size; i++) {
		const struct iovec *part = &message->msg_iov[i];
		const size_t skip = min_size(offset, part->iov_len);
		const size_t run = min_size(part->iov_len - skip, size - done);

		offset -= skip;
		if (unlikely(!run))
			continue;
		if (unlikely(!copy_part(queued->ring, queued_payload(queued) + done,
					(char *)part->iov_base + skip, run)))
			return -EFAULT;
		done += run;
	}
	return (ssize_t)done;
}

/*
 * For UDP_GRO: copies the segments that follow the first too, and has it end where they do. Returns
 * the size of them all.
 */
static NOINLINE size_t copy_batch(struct queued *first, const struct msghdr *message,
				  ssize_t *copied)
{
	size_t size = first->record.size;
	struct queued next = *first;

	for (int count = 1;
	     count < DATAGRAM_MAX_BATCH && next.record.size == first->record.size &&
	     queued_find_joined(first, &next) && size + next.record.size <= DATAGRAM_MAX_SIZE;
	     count++) {
		const ssize_t more = *copied < 0 ? 0 : copy_out(&next, message, size);

		*copied = more < 0 ? more : *copied + more;
		size += next.record.size;
		first->end = next.end;
	}
	return size;
}

static ALWAYS_INLINE void count_fast(const struct dgram *dgram, size_t size)
{
	struct direction_stats *stats = &dgram->stats->direction[RX];

	stats_add(&stats->fast_calls, 1);
	stats_add(&stats->fast_bytes, size);
}

/* After a datagram that did not come straight from the kernel. */
static ALWAYS_INLINE void note_turn(struct dgram *dgram)
{
	this_thread.has_sent = false;
	dgram->receiver.kernel_turn = true;
	dgram->receiver.since_kernel++;
	if (unlikely(!dgram->side[RX].path))
		dgram_want_upkeep(dgram);
}

static ALWAYS_INLINE void note_taken(struct dgram *dgram, const struct queued *queued, size_t size)
{
	struct dgram_receiver *receiver = &dgram->receiver;

	if (unlikely(queued->record.flags & DATAGRAM_FROM_KERNEL))
		dgram_count_kernel(dgram, RX, 1, size);
	else
		count_fast(dgram, size);
	note_turn(dgram);
	if (unlikely(receiver->dup_filter) &&
	    queued->record.flags & (DATAGRAM_MIRRORED | DATAGRAM_FROM_KERNEL))
		dup_filter_note(receiver->dup_filter, receiver->chosen_hash,
				queued->record.flags & DATAGRAM_FROM_KERNEL);
	if (unlikely(queued->record.flags & DATAGRAM_AFTER_KERNEL)) {
		sink_heard_since_move(dgram, queued, true);
		receiver->polled_until = 0;
	}
	/* A reader that never has to wait would not hear of the kernel's datagrams. */
	if (unlikely(receiver->since_kernel % KERNEL_LOOK_GAP == 0) &&
	    queued->ring->known_end != load_relaxed(&queued->ring->control->head))
		socket_watch_doubt(&dgram->watch, POLLIN);
}

static NOINLINE void show_taken(struct dgram *dgram, const struct queued *queued,
				const struct arrival *arrival, const struct datagram *copy,
				size_t size)
{
	const uint64_t since = dgram->receiver.timed_since;
	const uint8_t flags = queued->record.flags;
	const bool is_local =
		!queued->ring->prefix_size || flags & DATAGRAM_TIMED || !config_wants_rdma();

	if (tap_times_reads())
		stats_count_delay(dgram->stats,
				  since && queued->record.time > since ? queued->record.time : 0);
	dgram_tap_fast_read(dgram, arrival,
			    flags & DATAGRAM_FROM_KERNEL ? PATH_KERNEL
			    : is_local			 ? PATH_SHM
							 : PATH_RDMA,
			    copy, size, size > queued->record.size ? queued->record.size : 0);
}

/* -EAGAIN if another process took it first. Bad memory costs the datagram, unless `will_retry`. */
static ALWAYS_INLINE ssize_t read_queue(struct dgram *dgram, struct msghdr *message, int flags,
					bool will_retry)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct queued taken = receiver->next, *queued = &taken;
	struct dgram_ring_prefix storage;
	const struct dgram_ring_prefix *prefix = queued_prefix(queued, &storage);
	const socklen_t name_room = message->msg_namelen;
	ssize_t copied = copy_out(queued, message, 0);
	const size_t size = unlikely(dgram->options.value[DGRAM_GRO])
				    ? copy_batch(queued, message, &copied)
				    : queued->record.size;

	if (likely(copied >= 0) && message->msg_name &&
	    unlikely(!describe_source(dgram, message, &prefix->arrival)))
		copied = -EFAULT;
	if (unlikely(copied < 0) && will_retry)
		return copied;
	if (unlikely(flags & MSG_PEEK ? !queued_is_current(queued) : !queued_pop(queued))) {
		message->msg_namelen = name_room;
		return -EAGAIN;
	}
	if (likely(!(flags & MSG_PEEK))) {
		receiver->choice = CHOICE_NONE;
		note_taken(dgram, queued, size);
		if (tap_is_on() && copied >= 0)
			show_taken(dgram, queued, &prefix->arrival,
				   &(struct datagram){ .parts = message->msg_iov,
						       .size = (size_t)copied },
				   size);
	}
	if (unlikely(copied < 0))
		return copied;
	receiver->last_time = queued->record.time;
	message->msg_flags = (flags & MSG_CMSG_CLOEXEC) | ((size_t)copied < size ? MSG_TRUNC : 0);
	if (unlikely(dgram->options.wants_control))
		describe_arrival(dgram, message, prefix, &queued->record,
				 queue_drops_before(&dgram->queue, queued) + receiver->kernel_drops,
				 size > queued->record.size);
	else
		message->msg_controllen = 0;
	return flags & MSG_TRUNC ? (ssize_t)size : copied;
}

bool kernel_read_finish(const struct kernel_read *read, struct msghdr *message)
{
	message->msg_controllen = read->message.msg_controllen;
	message->msg_flags = read->message.msg_flags;
	return message_set_name(message, &read->source, read->message.msg_namelen);
}

/* The kernel keeps the last datagram's time for the asking, unless the program gets it anyway. */
static NOINLINE void time_kernel_read(struct dgram *dgram, struct msghdr *message)
{
	struct arrival_time time = { 0 };
	struct timespec stamp;

	if (dgram->options.wants_times)
		arrival_time_read(&time, message);
	else if (!sys_call(SYS_ioctl, dgram_fd(dgram), SIOCGSTAMPNS_OLD, &stamp))
		time.software = clock_from_timespec(&stamp);
	stats_count_delay(dgram->stats, time.software);
}

void dgram_received(struct dgram *dgram, struct msghdr *message, size_t room, size_t size,
		    int flags)
{
	struct endpoint source = dgram->options.flow.remote;

	dgram->receiver.last_time = 0;
	if (dgram->options.value[DGRAM_RXQ_OVFL])
		describe_drops(dgram, message, room);
	if (flags & MSG_PEEK)
		return;
	dgram_count_kernel(dgram, RX, 1, size);
	/* After SHUT_RD a read of nothing has no source. */
	if (!size && message->msg_name && !message->msg_namelen)
		return;
	if (tap_times_reads())
		time_kernel_read(dgram, message);
	if (dgram_tap_is_on())
		dgram_tap_kernel_read(dgram, message, size);
	if (message->msg_name)
		endpoint_from_sockaddr(&source, message->msg_name, message->msg_namelen);
	if (source.port)
		sink_hear(dgram, &source);
}

static NOINLINE ssize_t read_kernel(struct dgram *dgram, struct msghdr *message, int flags)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct kernel_read read;
	ssize_t size, result;

	if (unlikely(receiver->local.samples_left))
		local_groups_sample(dgram);
	kernel_read_init(&read, message);
	size = tap_is_on() && dgram_tap_needs_destination(dgram)
		       ? dgram_tap_find_destination(dgram, 0)
		       : 0;
	if (likely(!size))
		size = sys_call(SYS_recvmsg, dgram_fd(dgram), &read.message, flags | MSG_DONTWAIT);
	if (size < 0 || !(flags & MSG_PEEK))
		receiver->choice = CHOICE_NONE;
	if (size < 0)
		return size;
	dgram_received(dgram, &read.message, message->msg_controllen, (size_t)size, flags);
	result = kernel_read_finish(&read, message) ? size : -EFAULT;
	if (flags & MSG_PEEK)
		return result;
	receiver->kernel_turn = false;
	if (unlikely(dgram->pollable.kernel_spin))
		receiver->polled_until = clock_coarse() + POLLING_MEMORY;
	receiver->kernel_owed -=
		(uint32_t)min_u64(receiver->kernel_owed, (size_t)size + KERNEL_OVERHEAD);
	if (receiver->dup_filter)
		dup_filter_note(receiver->dup_filter, receiver->chosen_hash, true);
	return result;
}

static ALWAYS_INLINE bool may_have_error(const struct dgram *dgram)
{
	return unlikely(socket_watch_suspects(&dgram->watch, POLLERR) ||
			load_relaxed(&dgram->kept_error));
}

/* Like the kernel, reports a pending error before any datagram. */
static NOINLINE int take_error(struct dgram *dgram, bool continues)
{
	int error;

	if (!dgram->kept_error && !(socket_watch_events(&dgram->watch, POLLERR) & POLLERR))
		return 0;
	if (continues && !dgram_may_queue_errors(dgram))
		return -EAGAIN;
	error = dgram_take_error(dgram, sys_socket_option(dgram_fd(dgram), SOL_SOCKET, SO_ERROR));
	if (!continues || !error)
		return -error;
	dgram_keep_error(dgram, -error);
	return -EAGAIN;
}

ssize_t dgram_receive(struct dgram *dgram, struct msghdr *message, int flags, bool continues)
{
	ssize_t result = -EAGAIN;

	for (int turn = 0; turn < MAX_RACES && result == -EAGAIN; turn++) {
		const enum choice choice = dgram_choose(dgram);

		if (may_have_error(dgram)) {
			const int error = take_error(dgram, continues);

			if (error)
				return error;
		}
		if (choice == CHOICE_NONE)
			break;
		result = likely(choice == CHOICE_QUEUE) ? read_queue(dgram, message, flags, false)
							: read_kernel(dgram, message, flags);
	}
	/* With the last of the queue read, nothing else may be keeping it from the kernel. */
	if (unlikely(dgram->side[RX].blockers) && result == -EAGAIN && !dgram->receiver.dup_filter)
		dgram_want_upkeep(dgram);
	return result;
}

static ALWAYS_INLINE bool may_linger(const struct dgram *dgram, const struct dgram_ring *ring)
{
	return dgram->receiver.spin >= LINGER_TIME &&
	       load_relaxed(&ring->control->writer_cpu) != (uint32_t)sched_getcpu() &&
	       !dgram_is_due(dgram);
}

/* Spins for a moment on the socket's only ring, if that is empty and its writer may be running. */
static ALWAYS_INLINE bool linger(struct dgram *dgram)
{
	struct dgram_ring *ring =
		load_acquire(&dgram->queue.count) == 1 ? dgram->queue.rings[0] : NULL;
	uint64_t head;

	if (!ring || !may_linger(dgram, ring))
		return false;
	head = load_relaxed(&ring->control->head);
	for (int turn = 0; turn < LINGER_TURNS; turn++) {
		cpu_relax();
		dgram_progress(dgram);
		dgram_ring_prefetch(ring, head);
		if (dgram_ring_end(ring) != head) {
			stats_add(&dgram->stats->direction[RX].spins, 1);
			return true;
		}
	}
	return false;
}

static ALWAYS_INLINE ssize_t note_direct_read(struct dgram *dgram, const struct direct_read *read)
{
	dgram->receiver.last_time = FOREVER;
	count_fast(dgram, (size_t)read->size);
	note_turn(dgram);
	return read->size;
}

/* As linger(), after a first look. -EAGAIN if nothing came, or the queue has it. */
static ALWAYS_INLINE ssize_t read_directly(struct direct_read *read, bool *lingers)
{
	struct dgram *dgram = read->dgram;
	const bool was_allowed = *lingers;

	*lingers = false;
	if (direct_read_poll(read))
		return note_direct_read(dgram, read);
	if (!was_allowed || !may_linger(dgram, dgram->queue.rings[0]))
		return -EAGAIN;
	for (int turn = 0; turn < LINGER_TURNS && direct_read_is_first(read); turn++) {
		cpu_relax();
		if (direct_read_poll(read)) {
			*lingers = true;
			stats_add(&dgram->stats->direction[RX].spins, 1);
			return note_direct_read(dgram, read);
		}
	}
	return -EAGAIN;
}

static ALWAYS_INLINE bool has_plain_reads(const struct dgram *dgram)
{
	return likely(!dgram->options.wants_control && !dgram->side[RX].blockers &&
		      !dgram->receiver.fails);
}

ssize_t dgram_receive_quickly(struct dgram *dgram, const struct iovec *part, struct sockaddr *name,
			      socklen_t *name_size, bool *lingers)
{
	struct msghdr message = { .msg_name = name,
				  .msg_namelen = name ? *name_size : 0,
				  .msg_iov = (struct iovec *)part,
				  .msg_iovlen = 1 };
	struct direct_read read;
	ssize_t size = -EAGAIN;
	bool is_direct;

	if (!has_plain_reads(dgram))
		return -EAGAIN;
	is_direct = direct_read_begin(&read, dgram, &message);
	if (is_direct)
		size = read_directly(&read, lingers);
	if (size < 0 && !(is_direct && direct_read_is_first(&read))) {
		enum choice choice = dgram_choose(dgram);

		*lingers = *lingers && choice == CHOICE_NONE && linger(dgram);
		if (*lingers)
			choice = dgram_choose(dgram);
		if (choice == CHOICE_QUEUE && !may_have_error(dgram))
			size = read_queue(dgram, &message, 0, true);
	}
	if (name && likely(size >= 0))
		*name_size = message.msg_namelen;
	return size;
}

/* Whether an empty queue still needs a look, for the sake of something else. */
static bool has_chores(const struct dgram_receiver *receiver)
{
	return receiver->local.subscriber || load_relaxed(&receiver->needs_attention) ||
	       load_relaxed(&receiver->groups_are_missing);
}

ssize_t dgram_receive_directly(struct dgram *dgram, struct msghdr *message)
{
	struct direct_read read;

	if (!dgram_has_device(dgram) || !has_plain_reads(dgram))
		return -ENODEV;
	if (!direct_read_begin(&read, dgram, message) || has_chores(&dgram->receiver))
		return -EBUSY;
	if (!direct_read_poll(&read))
		return direct_read_is_first(&read) ? -EAGAIN : -EBUSY;
	message->msg_flags = 0;
	message->msg_controllen = 0;
	return note_direct_read(dgram, &read);
}

bool dgram_ask_kernel(struct dgram *dgram, uint64_t interval)
{
	struct dgram_receiver *receiver = &dgram->receiver;

	if (!this_thread.touched_kernel && clock_now() - receiver->last_empty < interval)
		return false;
	socket_watch_doubt(&dgram->watch, POLLIN);
	socket_watch_events(&dgram->watch, POLLIN);
	receiver->last_empty = clock_now();
	return true;
}

uint64_t dgram_last_arrival(struct dgram *dgram)
{
	if (!dgram->receiver.asks_times && dgram->state != DGRAM_YOUNG)
		dgram_want_upkeep(dgram);
	dgram->receiver.asks_times = true;
	/* As the kernel does for one that it has not stamped. */
	if (dgram->receiver.last_time == FOREVER)
		dgram->receiver.last_time = clock_wall();
	return dgram->receiver.last_time;
}

int dgram_next_size(struct dgram *dgram)
{
	struct queued next;

	if (!dgram->pollable.managed)
		return -1;
	socket_watch_doubt(&dgram->watch, POLLIN);
	switch (dgram_choose(dgram)) {
	case CHOICE_QUEUE:
		next = dgram->receiver.next;
		return dgram->options.value[DGRAM_GRO]
			       ? (int)copy_batch(&next, &(struct msghdr){ 0 }, &(ssize_t){ 0 })
			       : next.record.size;
	case CHOICE_KERNEL:
		return -1;
	default:
		return 0;
	}
}
