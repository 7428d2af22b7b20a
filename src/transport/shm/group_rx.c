/* Copies what this host's publishers send into a member's queue, and keeps its filter in step. */
#include "base/at_fork.h"
#include "base/pool.h"
#include "base/sys.h"
#include "transport/shm/kernel_copy.h"
#include "transport/shm/subscription.h"

#define MAX_SUBSCRIPTIONS 32
/* The kernel may deliver a copy some time after its send has returned. */
#define MARK_LINGER (20 * MILLISECOND)
/* For a publisher that is in the middle of a send. */
#define SEND_PATIENCE (500 * MILLISECOND)
#define SEND_NAP (20 * MICROSECOND)
#define PUBLISH_SPINS 200

#define subscriptions_for_each(subscription, member)                        \
	list_for_each_safe(node, &(member)->subscriptions)                  \
		for (struct subscription *subscription =                    \
			     container_of(node, struct subscription, node); \
		     subscription; subscription = NULL)

struct shm_subscriber {
	struct subscriber base;
	struct list subscriptions;
	struct sink *sink;
	uint64_t cookie;
	uint32_t past_copies; /* of generations that have ended */
	struct list node;     /* under reactor_lock */
};

static struct pool subscriber_pool = POOL_INIT(struct shm_subscriber);
static struct pool subscription_pool = POOL_INIT(struct subscription);
static struct list subscribers = LIST_INIT(subscribers);

static struct shm_subscriber *member_of(struct subscriber *subscriber)
{
	return container_of(subscriber, struct shm_subscriber, base);
}

static void drop_generation(struct shm_subscriber *member, struct generation_view *view)
{
	if (view->ring.header)
		member->past_copies += load_relaxed(&view->ring.header->copies);
	group_ring_unmap(&view->ring);
	view->mark = 0;
}

static NOINLINE void pass_on(struct shm_subscriber *member, struct subscription *subscription)
{
	if (subscription->current.ring.number)
		subscription->last_mark = subscription->current.mark;
	drop_generation(member, &subscription->current);
	subscription->current = subscription->next;
	subscription->next = (struct generation_view){ 0 };
	subscription->is_flowing &= subscription->current.ring.header != NULL;
	member->sink->needs_attention(member->sink);
}

/* Whether it is gone is asked first, since what it wrote before that has to be read. */
static ALWAYS_INLINE void look(struct subscription *subscription)
{
	const bool is_gone = load_acquire(&subscription->is_gone);

	subscription->is_open = group_ring_look(&subscription->current.ring) && !is_gone;
}

static ALWAYS_INLINE void find_record(struct shm_subscriber *member,
				      struct subscription *subscription)
{
	struct group_ring *ring = &subscription->current.ring;
	int found;

	while (!(found = group_ring_peek(ring, &subscription->record)) &&
	       unlikely(!subscription->is_open)) {
		pass_on(member, subscription);
		if (!ring->header)
			break;
		look(subscription);
	}
	subscription->has_record = found > 0;
	if (unlikely(found < 0)) {
		subscription->is_gone = true;
		drop_generation(member, &subscription->next);
		pass_on(member, subscription);
	}
}

static ALWAYS_INLINE void deliver(struct sink *sink, struct subscription *subscription)
{
	struct group_ring *ring = &subscription->current.ring;
	const struct dgram_ring_record *record = &subscription->record;
	const struct overwrite_check check = { &ring->header->oldest, ring->position,
					       load_relaxed(&ring->header->writer_cpu) };
	struct iovec parts[2];
	const struct datagram datagram = {
		.parts = parts,
		.size = record->size,
		.flags = (record->flags & (DATAGRAM_AFTER_KERNEL | DATAGRAM_JOINED)) |
			 DATAGRAM_TIMED | (subscription->is_flowing ? 0 : DATAGRAM_AFTER_KERNEL),
		.traffic_class = record->traffic_class,
	};

	if (unlikely(record->drops != ring->number))
		sink->overflowed(sink, record->drops - ring->number);
	ring->number = record->drops;
	group_ring_locate(ring, record->size, parts);
	subscription->arrival.time = record->time;
	if (unlikely(!sink->deliver(sink, &subscription->arrival, &datagram, &check))) {
		/* The next look passes over what else was overwritten. */
		ring->position =
			max_u64(load_relaxed(check.oldest), ring->position + sizeof(*record));
		return;
	}
	group_ring_pop(ring, record);
	subscription->is_flowing = subscription->has_flowed = true;
}

/* In the order of their times, so that the two lines of a feed stay side by side. */
static NOINLINE void deliver_until(struct shm_subscriber *member, uint64_t horizon)
{
	for (;;) {
		struct subscription *oldest = NULL;

		subscriptions_for_each(subscription, member)
			if (subscription->has_record &&
			    (!oldest || subscription->record.time < oldest->record.time))
				oldest = subscription;
		/* A time that is still to come shows that the clock was set back. */
		if (!oldest ||
		    (oldest->record.time > horizon && oldest->record.time <= clock_wall()))
			return;
		deliver(member->sink, oldest);
		find_record(member, oldest);
		if (!oldest->has_record && oldest->current.ring.header)
			store_release(
				&oldest->page->head,
				member_head(oldest->current.id, oldest->current.ring.position));
	}
}

static ALWAYS_INLINE bool find_records(struct shm_subscriber *member)
{
	bool has_any = false;

	subscriptions_for_each(subscription, member) {
		if (!subscription->current.ring.header)
			continue;
		look(subscription);
		find_record(member, subscription);
		has_any |= subscription->has_record;
	}
	return has_any;
}

static void progress(struct subscriber *subscriber)
{
	struct shm_subscriber *member = member_of(subscriber);
	uint64_t horizon = FOREVER;

	if (!find_records(member))
		return;
	/* A look after that time shows all that a sender put in its other rings before. */
	if (subscriber->count > 1) {
		horizon = clock_wall();
		find_records(member);
	}
	deliver_until(member, horizon);
}

/* A publisher may be passing from one ring to the next. */
static uint32_t phases(const struct subscription *subscription)
{
	const struct group_ring_header *current = subscription->current.ring.header,
				       *next = subscription->next.ring.header;

	if (subscription->is_gone)
		return 0;
	return (current ? atomic_load(&current->phase) : 0) |
	       (next ? atomic_load(&next->phase) : 0);
}

/* From then on, a send that has not seen a flag which was set before shows in its ring's phase. */
static void let_flags_be_read(void)
{
	for (const uint64_t end = clock_now() + MEMBER_FLAGS_INTERVAL; clock_now() <= end;)
		cpu_relax();
}

static bool arm(struct subscriber *subscriber)
{
	uint32_t were_all = MEMBER_ARMED;
	bool is_armed = true;

	subscriptions_for_each(subscription, member_of(subscriber))
		if (subscription->current.ring.header)
			were_all &= atomic_fetch_or(&subscription->page->flags, MEMBER_ARMED);
	if (!were_all)
		let_flags_be_read();
	subscriptions_for_each(subscription, member_of(subscriber)) {
		int spins = 0;

		while (phases(subscription) & GROUP_RING_PUBLISHING && ++spins < PUBLISH_SPINS)
			cpu_relax();
		is_armed &= spins < PUBLISH_SPINS;
	}
	return is_armed;
}

static int set_filter(struct shm_subscriber *member, int fd)
{
	struct marked_flow flows[4 * MAX_SUBSCRIPTIONS];
	size_t count = 0;
	int error;

	subscriptions_for_each(subscription, member) {
		const uint32_t marks[] = { subscription->current.mark, subscription->next.mark,
					   subscription->last_mark };

		for (size_t i = 0; i < ARRAY_SIZE(marks); i++)
			if (marks[i])
				flows[count++] =
					(struct marked_flow){ &subscription->arrival, marks[i] };
	}
	error = count || member->base.has_filter ? kernel_copy_filter(fd, flows, count) : 0;
	if (!error || !count)
		member->base.has_filter = count;
	return error;
}

static void accept_offer(struct shm_subscriber *member, struct subscription *subscription, int fd)
{
	struct generation_view offered, *place;

	lock_take(&reactor_lock);
	offered = subscription->offered;
	subscription->offered.ring.header = NULL;
	lock_drop(&reactor_lock);
	if (!offered.ring.header)
		return;
	/* The one before it has either begun by now, and so becomes current, or never will. */
	progress(&member->base);
	drop_generation(member, &subscription->next);
	place = subscription->current.ring.header ? &subscription->next : &subscription->current;
	*place = offered;
	if (set_filter(member, fd)) {
		drop_generation(member, place);
		return;
	}
	store_release(&subscription->page->accepted, offered.id);
	subscription_tell(subscription, 0);
	/* A sleeper has to arm it. */
	wait_queue_wake(member->sink->waiters);
}

static void end(struct shm_subscriber *member, struct subscription *subscription)
{
	subscription_finish(subscription);
	drop_generation(member, &subscription->current);
	drop_generation(member, &subscription->next);
	list_remove(&subscription->node);
	pool_free(&subscription_pool, subscription);
	member->base.count--;
}

static void advance(struct shm_subscriber *member, struct subscription *subscription, int fd)
{
	const uint32_t capacity = load_relaxed(&member->sink->capacity);

	if (!subscription->page)
		return;
	if (!subscription->is_member &&
	    !member->sink->is_member(member->sink, &subscription->arrival)) {
		subscription->is_gone = true;
		return;
	}
	subscription->is_member = true;
	if (load_relaxed(&subscription->page->capacity) != capacity) {
		store_release(&subscription->page->capacity, capacity);
		subscription_tell(subscription, 0);
	}
	accept_offer(member, subscription, fd);
}

static bool tend(struct subscriber *subscriber, int fd, bool may_accept)
{
	struct shm_subscriber *member = member_of(subscriber);
	const uint64_t now = clock_coarse();
	bool has_lost_one = false;

	progress(subscriber);
	subscriber->is_flowing = false;
	subscriptions_for_each(subscription, member) {
		subscriber->is_flowing |= subscription->is_flowing;
		if (!subscription->is_gone && may_accept) {
			advance(member, subscription, fd);
		} else if (!subscription->is_gone || subscription->current.ring.header) {
			continue;
		} else if (!subscription->ended_at) {
			subscription->ended_at = now;
			has_lost_one |= subscription->has_flowed;
			subscription_finish(subscription);
		} else if (!subscription->last_mark ||
			   now - subscription->ended_at >= MARK_LINGER) {
			end(member, subscription);
		}
	}
	/* Until then a mark that is no longer used does no harm. */
	if (!subscriber->count)
		set_filter(member, fd);
	return has_lost_one;
}

static bool concerns(const struct subscription *subscription, const struct membership *membership)
{
	return !membership ||
	       (endpoint_same_address(&subscription->arrival.flow.local, &membership->group) &&
		(!subscription->is_member ||
		 subscription->arrival.interface == membership->interface));
}

static void await_send(const struct subscription *subscription)
{
	const uint64_t deadline = clock_now() + SEND_PATIENCE;

	let_flags_be_read();
	while (phases(subscription) && clock_now() < deadline)
		sys_sleep(SEND_NAP);
}

static void release(struct subscriber *subscriber, int fd, const struct membership *membership)
{
	struct shm_subscriber *member = member_of(subscriber);
	bool has_changed = false;

	subscriptions_for_each(subscription, member) {
		if (concerns(subscription, membership) && subscription->current.ring.header) {
			subscription_tell(subscription, MEMBER_LEAVING);
			await_send(subscription);
		}
	}
	progress(subscriber);
	subscriptions_for_each(subscription, member) {
		if (!concerns(subscription, membership))
			continue;
		has_changed |= subscription->current.mark || subscription->last_mark;
		drop_generation(member, &subscription->current);
		drop_generation(member, &subscription->next);
		subscription->has_record = false;
		subscription->last_mark = 0;
		subscription->is_flowing = false;
		subscription->is_gone = true;
	}
	if (has_changed || !membership)
		set_filter(member, fd);
}

static enum reason follow(struct subscriber *subscriber, const struct arrival *arrival)
{
	struct shm_subscriber *member = member_of(subscriber);
	struct subscription *fresh;
	enum reason reason;

	subscriptions_for_each(subscription, member)
		if (!subscription->is_gone &&
		    !memcmp(&subscription->arrival.flow, &arrival->flow, sizeof(arrival->flow)))
			return REASON_OFFERED;
	if (subscriber->count == MAX_SUBSCRIPTIONS)
		return REASON_TOO_MANY_PEERS;
	fresh = pool_alloc(&subscription_pool);
	if (!fresh)
		return REASON_NO_MEMORY;
	fresh->sink = member->sink;
	fresh->arrival = *arrival;
	list_append(&member->subscriptions, &fresh->node);
	subscriber->count++;
	reason = subscription_start(fresh, member->cookie);
	if (reason != REASON_OFFERED)
		end(member, fresh);
	return reason;
}

static struct sending_socket find_sender(struct subscriber *subscriber, const struct flow *flow)
{
	struct sending_socket sender = { 0 };

	subscriptions_for_each(subscription, member_of(subscriber))
		if (subscription->has_flowed &&
		    !memcmp(&subscription->arrival.flow, flow, sizeof(*flow)))
			sender = subscription->sender;
	return sender;
}

static uint32_t count_copies(struct subscriber *subscriber)
{
	uint32_t copies = member_of(subscriber)->past_copies;

	subscriptions_for_each(subscription, member_of(subscriber)) {
		if (subscription->current.ring.header)
			copies += load_relaxed(&subscription->current.ring.header->copies);
		if (subscription->next.ring.header)
			copies += load_relaxed(&subscription->next.ring.header->copies);
	}
	return copies;
}

static void close_subscriber(struct subscriber *subscriber)
{
	struct shm_subscriber *member = member_of(subscriber);

	subscriptions_for_each(subscription, member)
		end(member, subscription);
	lock_take(&reactor_lock);
	list_remove(&member->node);
	lock_drop(&reactor_lock);
	pool_free(&subscriber_pool, member);
}

static const struct subscriber_ops shm_subscriber_ops = {
	.progress = progress,
	.arm = arm,
	.follow = follow,
	.tend = tend,
	.release = release,
	.find_sender = find_sender,
	.count_copies = count_copies,
	.close = close_subscriber,
};

struct subscriber *shm_subscribe(struct sink *sink, uint64_t cookie)
{
	struct shm_subscriber *member = pool_alloc(&subscriber_pool);

	if (!member)
		return NULL;
	*member = (struct shm_subscriber){ .base.ops = &shm_subscriber_ops,
					   .subscriptions = LIST_INIT(member->subscriptions),
					   .sink = sink,
					   .cookie = cookie };
	lock_take(&reactor_lock);
	list_append(&subscribers, &member->node);
	lock_drop(&reactor_lock);
	return &member->base;
}

static void forget(struct shm_subscriber *member)
{
	subscriptions_for_each(subscription, member) {
		if (subscription->page)
			member_page_unmap(subscription->page);
		group_ring_unmap(&subscription->current.ring);
		group_ring_unmap(&subscription->next.ring);
		group_ring_unmap(&subscription->offered.ring);
		pool_free(&subscription_pool, subscription);
	}
	pool_free(&subscriber_pool, member);
}

static void reset_in_child(void)
{
	list_for_each_safe(node, &subscribers)
		forget(container_of(node, struct shm_subscriber, node));
	list_init(&subscribers);
}
AT_FORK(reset_in_child);
