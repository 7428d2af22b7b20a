/*
 * Whether a managed socket's next datagram is the kernel's or the queue's. The two take turns,
 * except where one sender's order is at stake: what it sent through the kernel before it moved to a
 * ring comes first, and so does what it left in its ring before it moved back.
 */
#include <errno.h>
#include <linux/sock_diag.h>

#include "base/sys.h"
#include "udp/dup_filter.h"
#include "udp/internal.h"

/* So that a flood of duplicates or a ring that keeps changing cannot hold a call for ever. */
#define MAX_TURNS 4096

static bool follows_kernel(const struct queued *queued)
{
	return queued->record.flags & DATAGRAM_AFTER_KERNEL &&
	       queued->position >= queued->ring->settled;
}

static bool is_mirrored(const struct dgram *dgram, const struct queued *queued)
{
	return queued->record.flags & (DATAGRAM_MIRRORED | DATAGRAM_FROM_KERNEL) &&
	       dgram->receiver.dup_filter;
}

/* Needs a datagram queued. False while the socket's groups have no mirror, or have been silent. */
static bool kernel_has_copies(const struct dgram *dgram)
{
	const struct dgram_receiver *receiver = &dgram->receiver;

	return receiver->dup_filter &&
	       (receiver->copies.sources || is_mirrored(dgram, &receiver->next));
}

static bool peek_queue(struct dgram *dgram)
{
	return queue_peek(&dgram->queue, load_relaxed(&dgram->sink.capacity),
			  &dgram->receiver.next);
}

/* More may be there, which no arrival would tell a sleeper of. */
static void give_up(struct dgram *dgram)
{
	wait_queue_wake(&dgram->pollable.waiters);
}

/* Drops the queue's next datagram if the other path has brought it already. */
static bool drop_queued_duplicate(struct dgram *dgram)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	const struct queued *next = &receiver->next;

	if (!copies_is_second(dgram, next))
		return false;
	if (queued_pop(next))
		dup_filter_note(receiver->dup_filter, receiver->chosen_hash,
				next->record.flags & DATAGRAM_FROM_KERNEL);
	if (!(next->record.flags & DATAGRAM_FROM_KERNEL)) {
		receiver->copies.checks_left = MAX_TURNS;
		receiver->copies.has_matched = false;
	}
	return true;
}

/*
 * A duplicate of RDMA's may really have been a repeat of what only the kernel carried. Then the
 * kernel's copy of it has to keep its place, so the kernel's order holds until that queue is empty.
 */
static NOINLINE enum choice weigh_repeat(struct dgram *dgram)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	const uint64_t hash = receiver->chosen_hash;
	struct pollfd input = { .fd = dgram_fd(dgram), .events = POLLIN };
	struct timespec patience = clock_to_timespec(HEAD_START);

	if (receiver->next.record.flags & DATAGRAM_FROM_KERNEL)
		return CHOICE_QUEUE;
	/* It, or else this one's copy, may still be on its way. */
	if (!receiver->copies.has_matched)
		sys_call(SYS_ppoll, &input, 1, &patience, NULL, SYS_SIGSET_SIZE);
	if (!--receiver->copies.checks_left || !copies_purge(dgram)) {
		receiver->copies.checks_left = 0;
		receiver->chosen_hash = hash;
		return CHOICE_QUEUE;
	}
	socket_watch_doubt(&dgram->watch, POLLIN);
	if (receiver->chosen_hash != hash)
		return CHOICE_KERNEL;
	receiver->copies.has_matched = true;
	return CHOICE_QUEUE;
}

long dgram_keep_error(struct dgram *dgram, long result)
{
	if (result >= 0 || result == -EAGAIN)
		return result;
	dgram->kept_error = (int)-result;
	dgram->errors.edges++;
	socket_watch_doubt(&dgram->watch, POLLIN);
	wait_queue_wake(&dgram->pollable.waiters);
	return result;
}

uint32_t dgram_kernel_memory(int fd, int entry, uint32_t unknown)
{
	uint32_t memory[SK_MEMINFO_VARS] = { 0 };

	return sys_getsockopt(fd, SOL_SOCKET, SO_MEMINFO, memory, sizeof(memory)) ? unknown
										  : memory[entry];
}

void dgram_note_drops(struct dgram *dgram, uint32_t count)
{
	count -= local_groups_copies(dgram);
	if ((int32_t)(count - dgram->receiver.kernel_drops) > 0)
		dgram->receiver.kernel_drops = count;
}

void dgram_ask_for_drops(struct dgram *dgram)
{
	dgram_note_drops(dgram, dgram_kernel_memory(dgram_fd(dgram), SK_MEMINFO_DROPS, 0));
}

/*
 * A group's sender cannot wait for each member to catch up between two moves, so its datagrams are
 * held against the kernel's by their times. CHOICE_NONE leaves the choice to the usual rules.
 */
static enum choice weigh_times(struct dgram *dgram)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct queued first;
	bool is_next;

	if (!queue_peek_timed(&dgram->queue, &first))
		return CHOICE_NONE;
	is_next = first.ring == receiver->next.ring;
	if (first.record.time >= receiver->kernel_time)
		receiver->kernel_time = dgram_kernel_time(dgram);
	if (receiver->kernel_time ? first.record.time >= receiver->kernel_time
				  : receiver->kernel_owed || follows_kernel(&first))
		return is_next ? CHOICE_KERNEL : CHOICE_NONE;
	if (is_next)
		receiver->kernel_owed = 0;
	first.ring->settled = first.end;
	receiver->next = first;
	return CHOICE_QUEUE;
}

static bool kernel_goes_first(struct dgram *dgram)
{
	const struct dgram_receiver *receiver = &dgram->receiver;

	if (receiver->kernel_owed)
		return true;
	/* A copy that RDMA is about to bring would get ahead of those before it. */
	return receiver->kernel_turn && !kernel_has_copies(dgram) &&
	       !queue_precedes_kernel(&dgram->queue);
}

/*
 * Whether all that its sender sent before it has been read. Anything more from there came later.
 */
static bool gap_is_closed(struct dgram *dgram, const struct queued *queued)
{
	struct dgram_ring_prefix storage;
	const uint32_t gap = queued_prefix(queued, &storage)->gap;

	if (!gap || sink_heard_since_move(dgram, queued, false) < gap)
		return false;
	dgram->receiver.kernel_turn = false;
	return true;
}

/* The kernel is asked first, so that the rings then show all that came before what it has. */
static NOINLINE enum choice weigh_kernel(struct dgram *dgram, bool queued)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	enum choice choice;
	bool waiting;

	if (queued && follows_kernel(&receiver->next)) {
		receiver->next.ring->settled = receiver->next.position + 1;
		receiver->kernel_owed = dgram_kernel_memory(dgram_fd(dgram), SK_MEMINFO_RMEM_ALLOC,
							    load_relaxed(&dgram->sink.capacity));
	}
	if (receiver->kernel_owed && queued && gap_is_closed(dgram, &receiver->next))
		receiver->kernel_owed = 0;
	if (receiver->dup_filter && copies_settle(dgram, queued))
		return queued || peek_queue(dgram) ? CHOICE_QUEUE : CHOICE_NONE;
	if (receiver->kernel_owed)
		socket_watch_doubt(&dgram->watch, POLLIN);
	waiting = socket_watch_events(&dgram->watch, POLLIN) & POLLIN;
	if (waiting && receiver->dup_filter)
		waiting = copies_purge(dgram);
	receiver->since_kernel = 0;
	/* No datagram tells of the drops that came after the last one in the queue. */
	if (!waiting && receiver->drops_are_stale)
		dgram_ask_for_drops(dgram);
	receiver->drops_are_stale =
		waiting && dgram->options.value[DGRAM_RXQ_OVFL] && !receiver->dup_filter;
	if (!waiting) {
		if (receiver->copies.has_matched)
			receiver->copies.checks_left = 0;
		receiver->kernel_time = receiver->kernel_owed = 0;
		return queued ? CHOICE_QUEUE : CHOICE_NONE;
	}
	dgram_progress(dgram);
	if (!queued && !peek_queue(dgram))
		return CHOICE_KERNEL;
	choice = weigh_times(dgram);
	if (choice)
		return choice;
	/* What the kernel owes to one sender may include what another sent after its ring. */
	if (receiver->kernel_owed && queue_peek_preceding(&dgram->queue, &receiver->next))
		return CHOICE_QUEUE;
	return kernel_goes_first(dgram) ? CHOICE_KERNEL : CHOICE_QUEUE;
}

static ALWAYS_INLINE bool kernel_matters(struct dgram *dgram, bool queued)
{
	struct dgram_receiver *receiver = &dgram->receiver;

	if (!queued)
		return socket_watch_suspects(&dgram->watch, POLLIN) || !dgram->watch.active;
	if (unlikely(follows_kernel(&receiver->next) || receiver->kernel_owed))
		return true;
	if (unlikely(kernel_has_copies(dgram)))
		return copies_are_urgent(dgram);
	return receiver->kernel_turn && socket_watch_suspects(&dgram->watch, POLLIN) &&
	       !(receiver->next.record.flags & DATAGRAM_TIMED &&
		 receiver->next.record.time < receiver->kernel_time);
}

static ALWAYS_INLINE enum choice choose_afresh(struct dgram *dgram)
{
	const struct queued *next = &dgram->receiver.next;

	dgram_progress(dgram);
	for (int turn = 0; turn < MAX_TURNS; turn++) {
		const bool queued = peek_queue(dgram);
		enum choice choice = queued ? CHOICE_QUEUE : CHOICE_NONE;

		if (unlikely(kernel_matters(dgram, queued))) {
			choice = weigh_kernel(dgram, queued);
			if (choice == CHOICE_QUEUE && follows_kernel(next))
				continue;
		}
		if (likely(choice != CHOICE_QUEUE || !is_mirrored(dgram, next)))
			return choice;
		if (!drop_queued_duplicate(dgram))
			return dgram->receiver.copies.checks_left ? weigh_repeat(dgram) : choice;
	}
	give_up(dgram);
	return CHOICE_NONE;
}

static bool copies_are_left(struct dgram *dgram)
{
	/* This has them read now. */
	dgram->receiver.copies.waiting_since = 1;
	socket_watch_doubt(&dgram->watch, POLLIN);
	copies_settle(dgram, false);
	return socket_watch_suspects(&dgram->watch, POLLIN) && copies_purge(dgram);
}

/* Only between two choices, since the chosen datagram has been judged already. */
static NOINLINE void expire_duplicates(struct dgram *dgram)
{
	struct dup_filter *dup_filter = dgram->receiver.dup_filter;
	const uint64_t now = clock_coarse();

	/* Not while a datagram waits, which these calls would hold up. */
	if (now >= dup_filter_next_expiry(dup_filter, true) && queue_is_empty(&dgram->queue) &&
	    !copies_are_left(dgram))
		dup_filter_found_empty(dup_filter, true, now);
	if (now < dup_filter_next_expiry(dup_filter, false))
		return;
	dgram_progress(dgram);
	if (queue_is_empty(&dgram->queue))
		dup_filter_found_empty(dup_filter, false, now);
}

enum choice dgram_choose(struct dgram *dgram)
{
	struct dgram_receiver *receiver = &dgram->receiver;

	if (unlikely(receiver->dup_filter) && !receiver->choice) {
		copies_note_deferred(dgram);
		expire_duplicates(dgram);
	}
	if (!receiver->choice ||
	    (receiver->choice == CHOICE_QUEUE && unlikely(!queued_is_current(&receiver->next))))
		receiver->choice = choose_afresh(dgram);
	return receiver->choice;
}
