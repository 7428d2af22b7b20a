/*
 * The socket as transports see it: who may send to it, and the way into its queue.
 *
 * A flow is admitted only after the kernel itself has delivered from its source, so a firewall or
 * an address translation that stands between the two ends is not stepped around.
 */
#include <errno.h>

#include "base/hash.h"
#include "base/netlink.h"
#include "session/owner.h"
#include "udp/direct.h"

#define HEARD_WAYS 4
#define HEARD_COUNT UINT64_C(0x7f)
/* It has been a candidate for an rx channel. */
#define HEARD_CONSIDERED UINT64_C(0x80)
#define HEARD_WATCHED UINT64_C(0x100)
#define HEARD_HASH (~(HEARD_COUNT | HEARD_CONSIDERED | HEARD_WATCHED))

THREAD_LOCAL struct direct_read *direct_read;

static struct dgram *dgram_of(struct sink *sink)
{
	return container_of(sink, struct dgram, sink);
}

/* The source's entry, or else the one to give up for it. */
static uint64_t *find_heard(struct dgram_receiver *receiver, uint64_t hash)
{
	uint64_t *set = &receiver->heard[hash & (HEARD_SOURCES - HEARD_WAYS)], *weakest = set;

	for (uint64_t *entry = set; entry < set + HEARD_WAYS; entry++) {
		if (!((*entry ^ hash) & HEARD_HASH))
			return entry;
		if ((*entry & HEARD_COUNT) < (*weakest & HEARD_COUNT))
			weakest = entry;
	}
	return weakest;
}

void sink_hear(struct dgram *dgram, const struct endpoint *source)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	const uint64_t hash = hash_endpoint(source);
	uint16_t *since_move;
	uint64_t *entry;

	lock_take(&dgram->sink_lock);
	entry = find_heard(receiver, hash);
	since_move = &receiver->heard_since_move[entry - receiver->heard];
	if ((*entry ^ hash) & HEARD_HASH) {
		*entry = hash & HEARD_HASH;
		*since_move = 0;
	}
	receiver->local.has_heard |= (*entry & HEARD_WATCHED) != 0;
	if (*since_move < UINT16_MAX)
		++*since_move;
	if ((*entry & HEARD_COUNT) < HEARD_COUNT)
		++*entry;
	if ((*entry & HEARD_COUNT) >= min_u64(config.upgrade.after_calls, HEARD_COUNT) &&
	    !(*entry & HEARD_CONSIDERED) && !receiver->candidate.port) {
		*entry |= HEARD_CONSIDERED;
		receiver->candidate = *source;
		if (dgram->state != DGRAM_YOUNG)
			dgram_want_upkeep(dgram);
	}
	lock_drop(&dgram->sink_lock);
}

uint32_t sink_heard_since_move(struct dgram *dgram, const struct queued *queued, bool moves)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct dgram_ring_prefix storage;
	const uint64_t hash = hash_endpoint(&queued_prefix(queued, &storage)->arrival.flow.remote);
	const uint64_t *entry;
	uint32_t count = 0;

	lock_take(&dgram->sink_lock);
	entry = find_heard(receiver, hash);
	if (!((*entry ^ hash) & HEARD_HASH)) {
		count = receiver->heard_since_move[entry - receiver->heard];
		if (moves)
			receiver->heard_since_move[entry - receiver->heard] = 0;
	}
	lock_drop(&dgram->sink_lock);
	return count;
}

void sink_watch_for(struct dgram *dgram, const struct endpoint *source)
{
	lock_take(&dgram->sink_lock);
	*find_heard(&dgram->receiver, hash_endpoint(source)) |= HEARD_WATCHED;
	lock_drop(&dgram->sink_lock);
}

void sink_reconsider(struct dgram *dgram)
{
	lock_take(&dgram->sink_lock);
	for (size_t i = 0; i < HEARD_SOURCES; i++)
		dgram->receiver.heard[i] &= ~HEARD_CONSIDERED;
	lock_drop(&dgram->sink_lock);
}

void sink_filters_changed(struct dgram *dgram)
{
	static _Atomic uint64_t last_id;

	dgram->receiver.filter_id = ++last_id;
}

bool sink_set_refusal(struct dgram *dgram, enum reason refusal)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	const int device = dgram->options.value[DGRAM_DEVICE];
	const bool moved = receiver->device != device ||
			   memcmp(&receiver->flow, &dgram->options.flow, sizeof(receiver->flow));

	lock_take(&dgram->sink_lock);
	receiver->flow = dgram->options.flow;
	receiver->device = device;
	receiver->cookie = dgram->options.cookie;
	receiver->refusal = refusal;
	/* Whichever holder reads the kernel's copy would repeat one that was read here. */
	receiver->ignores_mirrored = dgram->eligibility.barred;
	lock_drop(&dgram->sink_lock);
	if (moved)
		sink_filters_changed(dgram);
	return moved;
}

static struct policy policy_of_claim(struct dgram *dgram, const struct flow *flow)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	bool is_connected;

	lock_take(&dgram->sink_lock);
	is_connected = receiver->flow.remote.port != 0;
	if (config.rules_name_local_address && endpoint_is_wildcard(&receiver->flow.local)) {
		receiver->claim = *flow;
		dgram_want_upkeep(dgram);
	}
	lock_drop(&dgram->sink_lock);
	return config_policy(IPPROTO_UDP, ROLE_SERVER, flow, is_connected);
}

static enum reason check_policy(struct dgram *dgram, const struct flow *flow, bool *over_fabric)
{
	const struct policy policy = policy_of_claim(dgram, flow);
	const struct transport *transport;
	const enum reason reason = dgram_choose_transport(
		&policy, &flow->remote, interface_of_address(&flow->remote), &transport);

	*over_fabric = transport && transport->uses_device;
	return reason;
}

/* Needs the sink lock. */
static enum reason check_state(struct dgram *dgram, const struct flow *flow, uint64_t cookie)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	const uint64_t hash = hash_endpoint(&flow->remote);
	uint64_t *heard = find_heard(receiver, hash);

	if (receiver->refusal)
		return receiver->refusal;
	if (!pollable_wait_is_known(&dgram->pollable))
		return REASON_YOUNG;
	if (cookie != receiver->cookie)
		return REASON_PEER_UNVERIFIED;
	if ((*heard ^ hash) & HEARD_HASH)
		return REASON_YOUNG;
	*heard |= HEARD_COUNT;
	receiver->managed_until = clock_coarse() + MANAGED_GRACE;
	receiver->port.wanted_until = receiver->managed_until;
	if (!dgram->pollable.managed || receiver->port.is_exposed)
		dgram_want_upkeep(dgram);
	if (receiver->port.is_exposed)
		return REASON_YOUNG;
	/* A call that relies on the kernel alone would not hear the fast path. */
	return dgram->pollable.managed && !pollable_is_pinned(&dgram->pollable, RX) ? REASON_NONE
										    : REASON_YOUNG;
}

static enum reason admits(struct sink *sink, const struct flow *flow)
{
	struct dgram *dgram = dgram_of(sink);
	struct owner owner = { 0 };
	bool over_fabric;
	enum reason reason = check_policy(dgram, flow, &over_fabric);
	const int error = reason ? 0
				 : owner_find_receiver(&owner, &flow->remote, &flow->local,
						       interface_of_address(&flow->local));

	if (reason)
		return reason;
	if (error)
		return error == -ENOENT ? REASON_PEER_UNVERIFIED : reason_of_shortage(error);
	lock_take(&dgram->sink_lock);
	reason = check_state(dgram, flow, owner.cookie);
	/* A lease without a place for its datagrams would lose them all. */
	if (!reason && over_fabric && !sink_own_ring(dgram))
		reason = REASON_NO_MEMORY;
	if (!reason && over_fabric)
		dgram->receiver.fabric_until = dgram->receiver.managed_until;
	lock_drop(&dgram->sink_lock);
	return reason;
}

static bool attach(struct sink *sink, struct dgram_ring *ring)
{
	struct dgram *dgram = dgram_of(sink);
	bool added;

	lock_take(&dgram->sink_lock);
	added = queue_add(&dgram->queue, ring, QUEUE_MAX_SENDERS);
	queue_advise(&dgram->queue, load_relaxed(&dgram->sink.capacity), true);
	lock_drop(&dgram->sink_lock);
	if (added && ring) {
		dgram_want_upkeep(dgram);
		wait_queue_wake(sink->waiters);
	}
	return added;
}

struct dgram_ring *sink_own_ring(struct dgram *dgram)
{
	const uint32_t capacity = load_relaxed(&dgram->sink.capacity);
	struct dgram_ring *ring = dgram->receiver.own_ring;

	if (likely(ring && dgram_ring_is_open(ring)))
		return ring;
	ring = queue_add(&dgram->queue, NULL, QUEUE_MAX_RINGS)
		       ? dgram_ring_create(-1, dgram_ring_size_for(capacity))
		       : NULL;
	if (ring) {
		ring->prefix_size = sizeof(struct dgram_ring_prefix);
		dgram_ring_open(ring, capacity);
		/* Waiters that went to sleep before it was there could not arm it. */
		atomic_fetch_or(&ring->control->tail, RING_ARMED);
		queue_add(&dgram->queue, ring, QUEUE_MAX_RINGS);
		queue_advise(&dgram->queue, load_relaxed(&dgram->sink.capacity), true);
		dgram_want_upkeep(dgram);
	}
	dgram->receiver.own_ring = ring;
	return ring;
}

/* Needs the sink lock or the receive lock. Gives the address that a reply would come from. */
static ALWAYS_INLINE const struct endpoint *let_in(const struct dgram_receiver *receiver,
						   const struct arrival *arrival, uint32_t flags)
{
	const struct flow *own = &receiver->flow, *flow = &arrival->flow;
	const struct membership *membership;

	if (flow->local.port != own->local.port ||
	    (!endpoint_same_address(&own->local, &flow->local) &&
	     !endpoint_is_wildcard(&own->local)) ||
	    (own->remote.port && !endpoint_equal(&own->remote, &flow->remote)))
		return NULL;
	if (!endpoint_is_multicast(&flow->local))
		return &flow->local;
	if (flags & DATAGRAM_MIRRORED && receiver->ignores_mirrored)
		return NULL;
	membership = groups_admit(receiver->groups, arrival);
	if (!membership)
		return NULL;
	return flags & DATAGRAM_TIMED ? &flow->remote : &membership->local;
}

static bool passes(const struct overwrite_check *check, const struct dgram_ring *ring)
{
	if (!check)
		return true;
	if (unlikely(load_relaxed(&ring->control->writer_cpu) != check->writer_cpu))
		store_relaxed(&ring->control->writer_cpu, check->writer_cpu);
	atomic_thread_fence(memory_order_acquire);
	return load_relaxed(check->oldest) <= check->position;
}

static bool deliver(struct sink *sink, const struct arrival *arrival,
		    const struct datagram *original, const struct overwrite_check *check)
{
	struct dgram *dgram = dgram_of(sink);
	struct dgram_receiver *receiver = &dgram->receiver;
	struct datagram datagram = *original;
	const struct endpoint *answerer;
	struct dgram_ring *ring;
	bool is_intact = true;
	int wakes = 0;

	lock_take(&dgram->sink_lock);
	answerer = datagram.size <= DATAGRAM_MAX_SIZE ? let_in(receiver, arrival, datagram.flags)
						      : NULL;
	ring = answerer ? sink_own_ring(dgram) : NULL;
	if (ring) {
		const struct dgram_ring_prefix prefix = { *arrival, *answerer, datagram.gap };

		if (unlikely(load_relaxed(&receiver->kernel_came_first))) {
			datagram.flags |= DATAGRAM_AFTER_KERNEL;
			store_relaxed(&receiver->kernel_came_first, false);
		}
		if (load_relaxed(&ring->control->bypassed) && dgram_ring_is_empty(ring))
			store_relaxed(&ring->control->bypassed, 0);
		do {
			const uint32_t drops = ring->drops;

			dgram_ring_put(ring, &prefix, &datagram,
				       arrival->time ? arrival->time : clock_read(CLOCK_REALTIME));
			is_intact = drops != ring->drops || passes(check, ring);
			if (unlikely(!is_intact))
				ring->position = ring->published;
			wakes = dgram_ring_publish(ring);
		} while (unlikely(wakes == -EAGAIN));
	}
	lock_drop(&dgram->sink_lock);
	if (wakes)
		wait_queue_wake(sink->waiters);
	return is_intact;
}

static NOINLINE bool vet(const struct dgram_receiver *receiver, struct inflow *inflow)
{
	inflow->filter_id = let_in(receiver, &inflow->arrival, 0) ? receiver->filter_id : 0;
	return inflow->filter_id;
}

static bool hand_over(struct sink *sink, struct inflow *inflow, const void *bytes, size_t size,
		      bool is_mirrored)
{
	const struct dgram *dgram = dgram_of(sink);
	struct direct_read *read = direct_read;

	return read && read->dgram == dgram &&
	       (likely(inflow->filter_id == dgram->receiver.filter_id) ||
		vet(&dgram->receiver, inflow)) &&
	       direct_read_take(read, &inflow->arrival, bytes, size, is_mirrored);
}

static uint32_t room(struct sink *sink, size_t size)
{
	struct dgram *dgram = dgram_of(sink);
	const struct dgram_ring *ring;
	uint32_t count = 0;

	lock_take(&dgram->sink_lock);
	ring = dgram->receiver.own_ring;
	if (ring) {
		const uint64_t queued = ring->position - load_relaxed(&ring->control->head);
		const uint32_t record_size = dgram_ring_record_size(ring, size);
		const uint64_t lag = max_u64(load_relaxed(&ring->control->lag), record_size);

		if (queued <= lag)
			count = (uint32_t)(lag - queued) / record_size + 1;
	}
	lock_drop(&dgram->sink_lock);
	return count;
}

static void overflowed(struct sink *sink, uint32_t count)
{
	struct dgram *dgram = dgram_of(sink);
	struct dgram_ring *ring;

	lock_take(&dgram->sink_lock);
	ring = sink_own_ring(dgram);
	if (ring) {
		ring->drops += count;
		store_relaxed(&ring->control->drops, ring->drops);
	}
	lock_drop(&dgram->sink_lock);
}

static void bypassed(struct sink *sink)
{
	struct dgram *dgram = dgram_of(sink);

	lock_take(&dgram->sink_lock);
	if (dgram->receiver.own_ring)
		atomic_store(&dgram->receiver.own_ring->control->bypassed, 1);
	lock_drop(&dgram->sink_lock);
}

static bool is_member(struct sink *sink, const struct arrival *arrival)
{
	return groups_include(dgram_of(sink), arrival);
}

static void needs_attention(struct sink *sink)
{
	dgram_want_attention(dgram_of(sink));
}

void sink_init(struct dgram *dgram)
{
	sink_filters_changed(dgram);
	dgram->sink = (struct sink){ .admits = admits,
				     .deliver = deliver,
				     .hand_over = hand_over,
				     .room = room,
				     .overflowed = overflowed,
				     .bypassed = bypassed,
				     .attach = attach,
				     .is_member = is_member,
				     .needs_attention = needs_attention,
				     .waiters = &dgram->pollable.waiters };
}
