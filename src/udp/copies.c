/*
 * The kernel's copies of datagrams that RDMA brings too. While RDMA flows they are left to gather,
 * and then read in one call at a moment when nothing waits to be delivered.
 */
#include <errno.h>

#include "base/hash.h"
#include "base/sys.h"
#include "udp/dup_filter.h"
#include "udp/internal.h"

#define COPIES_PER_CALL 48
/* What only the kernel has brought waits this long once RDMA is silent, and so long at most. */
#define SILENCE (10 * MILLISECOND)
#define LONGEST_DELAY (100 * MILLISECOND)
/* After a datagram from a plain sender, nothing is left to wait. */
#define PLAIN_SENDER_MEMORY (10 * SECOND)
/* So that a flood of copies cannot hold a call for ever. */
#define MAX_TURNS 4096

static uint64_t source_bit(const struct endpoint *source)
{
	return UINT64_C(1) << hash_endpoint(source) % 64;
}

static void note_fast(struct copies *copies, const struct endpoint *source, size_t size,
		      uint64_t time)
{
	const uint64_t bit = source_bit(source);

	copies->sources |= bit;
	/* Every sender's first datagrams come through the kernel alone. */
	copies->plain_sources &= ~bit;
	if (!copies->plain_sources)
		copies->plain_until = 0;
	copies->last_fast = time;
	copies->charge += kernel_charge(size);
}

void copies_note_deferred(struct dgram *dgram)
{
	struct dup_filter *dup_filter = dgram->receiver.dup_filter;
	struct dup_deferred *deferred = &dup_filter->deferred;

	if (!deferred->source.port)
		return;
	note_fast(&dgram->receiver.copies, &deferred->source, deferred->size, deferred->time);
	dup_filter_note(dup_filter,
			dup_filter_hash(&deferred->source, deferred->payload, deferred->size),
			false);
	deferred->source.port = 0;
}

bool copies_is_second(struct dgram *dgram, const struct queued *next)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct dup_filter *dup_filter = receiver->dup_filter;
	struct dgram_ring_prefix storage;
	const struct endpoint *source = &queued_prefix(next, &storage)->arrival.flow.remote;
	const bool from_kernel = next->record.flags & DATAGRAM_FROM_KERNEL;

	dgram_ring_read(next->ring, queued_payload(next), dup_filter->slots->payload,
			next->record.size);
	receiver->chosen_hash =
		dup_filter_hash(source, dup_filter->slots->payload, next->record.size);
	if (!from_kernel)
		note_fast(&receiver->copies, source, next->record.size, clock_coarse());
	return dup_filter_is_second(dup_filter, receiver->chosen_hash, from_kernel);
}

static void note_source(struct copies *copies, const struct endpoint *source)
{
	if (copies->sources & source_bit(source))
		return;
	copies->plain_sources |= source_bit(source);
	copies->plain_until = clock_coarse() + PLAIN_SENDER_MEMORY;
}

bool copies_purge(struct dgram *dgram)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct dup_filter *dup_filter = receiver->dup_filter;
	struct dup_slot *slot = dup_filter->slots;

	copies_note_deferred(dgram);
	for (int turn = 0; turn < MAX_TURNS; turn++) {
		socklen_t name_size = sizeof(slot->name);
		struct endpoint source = { 0 };
		const long size = sys_call(SYS_recvfrom, dgram_fd(dgram), slot->payload,
					   sizeof(slot->payload), MSG_PEEK | MSG_DONTWAIT,
					   &slot->name, &name_size);

		if (dgram_keep_error(dgram, size) == -EAGAIN)
			return false;
		if (size < 0)
			continue;
		endpoint_from_sockaddr(&source, (const struct sockaddr *)&slot->name, name_size);
		receiver->chosen_hash = dup_filter_hash(&source, slot->payload, (size_t)size);
		if (!dup_filter_is_second(dup_filter, receiver->chosen_hash, true)) {
			note_source(&receiver->copies, &source);
			return true;
		}
		if (dgram_keep_error(dgram, sys_call(SYS_recvfrom, dgram_fd(dgram), NULL, 0,
						     MSG_DONTWAIT, NULL, NULL)) < 0)
			continue;
		dup_filter_note(dup_filter, receiver->chosen_hash, true);
		/* Batches wait for the samples, and nothing but copies may ever come. */
		receiver->local.samples_left -= receiver->local.samples_left != 0;
	}
	/* More may be there, which no arrival would tell a sleeper of. */
	wait_queue_wake(&dgram->pollable.waiters);
	return false;
}

/* Needs the sink lock. What is no copy goes on to the queue. Returns its source, if so. */
static struct endpoint sort_out(struct dgram *dgram, struct mmsghdr *entry, struct dup_slot *slot)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct dgram_ring_prefix prefix = groups_guess_prefix(dgram);
	struct datagram datagram = { .parts = &slot->part,
				     .size = entry->msg_len,
				     .flags = DATAGRAM_FROM_KERNEL };
	struct dgram_ring *ring;
	uint64_t hash;

	arrival_read(&prefix.arrival, &datagram, &entry->msg_hdr);
	hash = dup_filter_hash(&prefix.arrival.flow.remote, slot->payload, entry->msg_len);
	if (dup_filter_is_second(receiver->dup_filter, hash, true)) {
		dup_filter_note(receiver->dup_filter, hash, true);
		return (struct endpoint){ 0 };
	}
	note_source(&receiver->copies, &prefix.arrival.flow.remote);
	if (!endpoint_is_multicast(&prefix.arrival.flow.local))
		prefix.answerer = prefix.arrival.flow.local;
	ring = sink_own_ring(dgram);
	while (ring) {
		dgram_ring_put(ring, &prefix, &datagram,
			       prefix.arrival.time ? prefix.arrival.time
						   : clock_read(CLOCK_REALTIME));
		if (dgram_ring_publish(ring) != -EAGAIN)
			break;
	}
	return prefix.arrival.flow.remote;
}

/* Under the sink lock, so that what RDMA brings meanwhile is queued behind what the kernel had. */
static void read_batch(struct dgram *dgram, bool has_backlog)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct dup_filter *dup_filter = receiver->dup_filter;
	const uint64_t mark = socket_watch_mark(&dgram->watch);
	struct endpoint stranger = { 0 };
	long wanted = DUP_SLOTS, count = 0;

	/* The copies of a backlog stay where another holder of the socket would find them. */
	if (has_backlog)
		wanted = (long)min_u64(dup_filter_owed(dup_filter, true), DUP_SLOTS);
	for (long i = 0; i < wanted; i++) {
		struct dup_slot *slot = &dup_filter->slots[i];

		slot->part = (struct iovec){ slot->payload, sizeof(slot->payload) };
		dup_filter->entries[i].msg_hdr = (struct msghdr){ &slot->name,
								  sizeof(slot->name),
								  &slot->part,
								  1,
								  slot->control,
								  sizeof(slot->control),
								  0 };
	}
	lock_take(&dgram->sink_lock);
	if (sink_own_ring(dgram))
		count = sys_call(SYS_recvmmsg, dgram_fd(dgram), dup_filter->entries, wanted,
				 MSG_DONTWAIT, NULL);
	for (long i = 0; i < count; i++) {
		const struct endpoint source =
			sort_out(dgram, &dup_filter->entries[i], &dup_filter->slots[i]);

		stranger = source.port ? source : stranger;
	}
	lock_drop(&dgram->sink_lock);
	if (dgram_keep_error(dgram, count) == -EAGAIN || (count > 0 && count < wanted))
		socket_watch_clear(&dgram->watch, mark, POLLIN);
	if (stranger.port)
		sink_hear(dgram, &stranger);
	receiver->copies.charge = receiver->copies.waiting_since = receiver->since_kernel = 0;
}

/* A batch is queued behind what fast paths have brought, and unicast may have to precede that. */
static bool may_batch(const struct dgram *dgram)
{
	const struct dgram_receiver *receiver = &dgram->receiver;

	return !dgram->side[RX].blockers && dgram->watch.active && !receiver->kernel_owed &&
	       !receiver->rx_channels[CHANNEL_LOCAL] && !receiver->rx_channels[CHANNEL_FABRIC] &&
	       !receiver->copies.checks_left && !receiver->local.samples_left &&
	       !dgram->options.value[DGRAM_GRO] &&
	       !(receiver->local.subscriber && receiver->local.subscriber->count);
}

bool copies_explain_all(const struct dgram *dgram)
{
	return dgram->receiver.copies.sources && !dgram->receiver.copies.plain_sources;
}

uint64_t copies_deadline(const struct dgram *dgram)
{
	const struct copies *copies = &dgram->receiver.copies;

	return copies->waiting_since
		       ? min_u64(max_u64(copies->waiting_since, copies->last_fast) + SILENCE,
				 copies->waiting_since + LONGEST_DELAY)
		       : FOREVER;
}

static bool crowd_kernel(const struct dgram *dgram)
{
	return dgram->receiver.copies.charge >= load_relaxed(&dgram->sink.capacity) / 4 * 3;
}

bool copies_are_urgent(const struct dgram *dgram)
{
	const struct dgram_receiver *receiver = &dgram->receiver;

	return crowd_kernel(dgram) || (receiver->since_kernel >= DUP_SLOTS &&
				       receiver->copies.plain_until > receiver->copies.last_fast);
}

static bool may_wait(struct dgram *dgram, uint64_t now)
{
	struct copies *copies = &dgram->receiver.copies;
	const struct dup_filter *dup_filter = dgram->receiver.dup_filter;

	if (!copies->waiting_since)
		copies->waiting_since = now;
	/* While RDMA owes a datagram, it may be losing more. */
	return dup_filter_owed(dup_filter, true) < COPIES_PER_CALL &&
	       !dup_filter_owed(dup_filter, false) && !crowd_kernel(dgram) &&
	       now < copies_deadline(dgram) && now < copies->last_fast + LONGEST_DELAY &&
	       now >= copies->plain_until;
}

static bool is_overdue(const struct dup_filter *dup_filter, bool kernel, uint64_t now)
{
	return dup_filter_owed(dup_filter, kernel) &&
	       now >= dup_filter_next_expiry(dup_filter, kernel);
}

bool copies_allow_direct_read(struct dgram *dgram)
{
	struct dup_filter *dup_filter = dgram->receiver.dup_filter;
	const uint64_t now = clock_coarse();

	copies_note_deferred(dgram);
	dup_filter->deferred.time = now;
	/* A reader that never has to wait would not hear of them. */
	if (copies_are_urgent(dgram))
		socket_watch_doubt(&dgram->watch, POLLIN);
	if (is_overdue(dup_filter, false, now) || is_overdue(dup_filter, true, now))
		return false;
	return !socket_watch_suspects(&dgram->watch, POLLIN) ||
	       (may_batch(dgram) && may_wait(dgram, now));
}

bool copies_settle(struct dgram *dgram, bool has_backlog)
{
	struct copies *copies = &dgram->receiver.copies;
	const uint64_t now = clock_coarse();

	for (int turn = 0; turn < MAX_TURNS && may_batch(dgram); turn++) {
		if (may_wait(dgram, now))
			return true;
		if (!dup_filter_owed(dgram->receiver.dup_filter, true))
			break;
		read_batch(dgram, has_backlog);
		if (!socket_watch_suspects(&dgram->watch, POLLIN) || !queue_is_empty(&dgram->queue))
			return true;
	}
	copies->charge = copies->waiting_since = 0;
	return false;
}
