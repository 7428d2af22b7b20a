/* A managed UDP socket's readiness, from its queue and what is known of the kernel socket. */
#include <sched.h>

#include "base/sys.h"
#include "udp/dup_filter.h"
#include "udp/internal.h"

#define STATE_EVENTS (POLL_ALWAYS | POLLRDHUP)
#define OUTPUT_EVENTS (POLL_OUTPUT | POLLWRBAND)
/* How often to look at what gives no signal. */
#define BLIND_INTERVAL MILLISECOND
#define LONGEST_TICK (10 * MILLISECOND)
#define REJOIN_DELAY (10 * MILLISECOND)

static void look_again_soon(struct poll_query *query)
{
	query->deadline = min_u64(query->deadline, clock_now() + BLIND_INTERVAL);
}

bool dgram_expects_kernel(const struct dgram *dgram)
{
	const uint64_t until = dgram->receiver.polled_until;

	return !dgram->side[RX].path || (until && clock_coarse() < until);
}

void dgram_suggest_waiting(const struct dgram *dgram, struct poll_query *query)
{
	const uint32_t cpu = (uint32_t)sched_getcpu();

	queue_for_each(ring, &dgram->queue) {
		if (!dgram_ring_is_open(ring))
			continue;
		if (load_relaxed(&ring->control->reader_cpu) != cpu)
			store_relaxed(&ring->control->reader_cpu, cpu);
		query->spin =
			max_u64(query->spin, min_u64(dgram->receiver.spin,
						     load_relaxed(&ring->control->writer_cpu) == cpu
							     ? SPIN_BY_YIELDING
							     : FOREVER));
		if (unlikely(ring->inherited))
			look_again_soon(query);
	}
	if (unlikely(dgram->pollable.kernel_spin) && dgram_expects_kernel(dgram))
		pollable_suggest_polling(&dgram->pollable, query, true);
}

/* A sleeper has to witness that a lost copy does not come. The coarse clock lags by a tick. */
static void wake_for_expiry(const struct dgram *dgram, struct poll_query *query)
{
	const struct dup_filter *dup_filter = dgram->receiver.dup_filter;
	const uint64_t due = min_u64(dup_filter_next_expiry(dup_filter, false),
				     dup_filter_next_expiry(dup_filter, true));

	query->deadline = min_u64(query->deadline,
				  clock_add(min_u64(due, copies_deadline(dgram)), LONGEST_TICK));
}

static NOINLINE void ask_for_times(struct dgram *dgram)
{
	dgram->receiver.asks_times = true;
	lock_take(&dgram->sink_lock);
	queue_advise(&dgram->queue, load_relaxed(&dgram->sink.capacity), true);
	lock_drop(&dgram->sink_lock);
}

static void describe_input(const struct dgram *dgram, struct poll_query *query)
{
	const struct queued *next = &dgram->receiver.next;

	if (dgram->receiver.choice == CHOICE_KERNEL) {
		query->arrival = load_relaxed(&dgram->watch.input_report);
		return;
	}
	query->arrival = next->record.time;
	query->writer_epoch = load_relaxed(&next->ring->control->writer_epoch);
}

static bool is_readable(struct dgram *dgram, struct poll_query *query)
{
	struct subscriber *subscriber = dgram->receiver.local.subscriber;

	if (subscriber && query->arm && !subscriber->ops->arm(subscriber))
		look_again_soon(query);
	if (subscriber)
		subscriber->ops->progress(subscriber);
	if (query->arm)
		queue_arm(&dgram->queue);
	/* Taken first: a datagram that comes later must make another edge. */
	query->edge += queue_edges(&dgram->queue);
	/* Another holder may have taken it. */
	if (unlikely(dgram->receiver.choice == CHOICE_KERNEL) &&
	    !(socket_watch_events(&dgram->watch, POLLIN) & POLLIN))
		dgram->receiver.choice = CHOICE_NONE;
	dgram_suggest_waiting(dgram, query);
	if (query->ordered && unlikely(!dgram->receiver.asks_times))
		ask_for_times(dgram);
	if (dgram_choose(dgram)) {
		describe_input(dgram, query);
		return true;
	}
	if (unlikely(dgram->receiver.dup_filter))
		wake_for_expiry(dgram, query);
	return false;
}

static uint32_t poll_rx(struct dgram *dgram, struct poll_query *query)
{
	uint32_t events = 0;

	lock_take(&dgram->side[RX].lock);
	if (unlikely(!dgram->watch.active)) {
		if (socket_watch_start(&dgram->watch))
			look_again_soon(query);
		else
			reactor_poll();
	}
	query->edge = socket_watch_reports(&dgram->watch);
	if (query->events & POLL_INPUT && is_readable(dgram, query))
		events = POLL_INPUT;
	events |= socket_watch_events(&dgram->watch, STATE_EVENTS) & STATE_EVENTS;
	lock_drop(&dgram->side[RX].lock);
	return events & POLLRDHUP ? events | POLL_INPUT : events;
}

/* Only sends through the kernel can use up its room, and freeing it gives no signal here. */
static uint32_t poll_tx(struct dgram *dgram, struct poll_query *query)
{
	struct dgram_sender *sender = &dgram->sender;
	bool writable;

	lock_take(&dgram->side[TX].lock);
	if (sender->may_be_full || dgram->eligibility.barred)
		sender->may_be_full = !(sys_poll_one(dgram_fd(dgram), POLLOUT) & POLLOUT);
	writable = !sender->may_be_full;
	query->edge += (uint64_t)sender->room_edges << 48;
	lock_drop(&dgram->side[TX].lock);
	if (!writable)
		look_again_soon(query);
	return writable ? OUTPUT_EVENTS : 0;
}

static NOINLINE void attend_to_groups(struct dgram *dgram, struct poll_query *query)
{
	uint64_t due;

	lock_take(&dgram->side[RX].lock);
	due = groups_next_attempt(dgram);
	lock_drop(&dgram->side[RX].lock);
	if (due == FOREVER)
		return;
	dgram_upkeep(dgram);
	query->deadline = min_u64(query->deadline, max_u64(due, clock_now() + REJOIN_DELAY));
}

uint32_t dgram_poll(struct pollable *pollable, struct poll_query *query)
{
	struct dgram *dgram = container_of(pollable, struct dgram, pollable);
	uint32_t events;

	/* A member that only waits must still get its groups back. It stays managed meanwhile. */
	if (unlikely(dgram->receiver.dup_filter) &&
	    (query->arm || dgram->receiver.groups_are_missing))
		attend_to_groups(dgram, query);
	if (unlikely(load_relaxed(&dgram->receiver.needs_attention)))
		dgram_attend(dgram);
	events = poll_rx(dgram, query);
	if (query->events & OUTPUT_EVENTS)
		events |= poll_tx(dgram, query);
	query->edge += (uint64_t)load_relaxed(&dgram->errors.edges) << 48;
	if ((error_queue_has_entries(&dgram->errors) && !query->is_transfer) ||
	    unlikely(load_relaxed(&dgram->kept_error)))
		events |= POLLERR;
	if (unlikely(events & POLLERR) && dgram->options.value[DGRAM_SELECT_ERRORS])
		events |= POLLPRI;
	return events & (query->events | POLL_ALWAYS);
}
