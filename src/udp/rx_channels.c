/* When a socket listens on a fast path, and for how long it needs to be managed. */
#include "base/netlink.h"
#include "session/owner.h"
#include "udp/internal.h"

#define REOPEN_INTERVAL SECOND

static bool has_publishers(const struct dgram *dgram)
{
	return dgram->receiver.local.subscriber && dgram->receiver.local.subscriber->count;
}

enum reason rx_channel_open(struct dgram *dgram, enum rx_channel_kind kind)
{
	const struct transport *transport = transport_find(kind != CHANNEL_LOCAL);
	const struct rx_channel_request request = {
		.sink = &dgram->sink,
		.local = dgram->options.flow.local,
		.ipv6_only = dgram->options.value[DGRAM_V6ONLY],
		.cookie = dgram->options.cookie,
		.home = pollable_home(&dgram->pollable),
		.unicast = kind != CHANNEL_GROUPS,
	};
	enum reason reason = eligibility_vet(&dgram->eligibility, &dgram->pollable);

	if (reason)
		return reason;
	dgram->receiver.rx_channel_address[kind] = request.local;
	reason = transport->listen(&request, &dgram->receiver.rx_channels[kind]);
	rx_channels_follow_options(dgram);
	return reason == REASON_OFFERED ? REASON_NONE : reason;
}

void rx_channels_follow_options(const struct dgram *dgram)
{
	if (!(dgram->options.stamping.flags & SOF_TIMESTAMPING_RAW_HARDWARE))
		return;
	for (enum rx_channel_kind kind = CHANNEL_LOCAL; kind < CHANNEL_KINDS; kind++) {
		struct rx_channel *rx = dgram->receiver.rx_channels[kind];

		if (rx && rx->ops->want_device_times)
			rx->ops->want_device_times(rx);
	}
}

void rx_channel_close(struct dgram *dgram, enum rx_channel_kind kind)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct rx_channel *rx = receiver->rx_channels[kind];

	if (!rx)
		return;
	rx->ops->close(rx);
	receiver->rx_channels[kind] = NULL;
	if (kind == CHANNEL_GROUPS)
		groups_forget_joins(dgram);
	else
		sink_reconsider(dgram);
	lock_take(&dgram->sink_lock);
	if (kind == CHANNEL_FABRIC)
		receiver->fabric_until = 0;
	if (receiver->own_ring && !receiver->rx_channels[CHANNEL_FABRIC] &&
	    !receiver->rx_channels[CHANNEL_GROUPS] && !has_publishers(dgram))
		dgram_ring_close(receiver->own_ring);
	lock_drop(&dgram->sink_lock);
}

void rx_channels_revoke(struct dgram *dgram, enum reason reason)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	const enum reason refusal = reason ? reason : options_refuse_unicast(&dgram->options);
	const bool revoked = receiver->revoked;
	const bool moved = sink_set_refusal(dgram, refusal);

	receiver->revoked = refusal;
	if (moved || revoked != receiver->revoked)
		sink_reconsider(dgram);
	if (moved || (revoked && !refusal))
		receiver->fails = false;
	if (!moved && (revoked || !refusal))
		return;
	dgram_keep_order(dgram);
	for (enum rx_channel_kind kind = CHANNEL_LOCAL; kind <= CHANNEL_FABRIC; kind++) {
		if (!receiver->rx_channels[kind])
			continue;
		receiver->rx_channels[kind]->ops->revoke(receiver->rx_channels[kind]);
		if (refusal)
			dgram_lose_input(dgram, refusal, NULL);
	}
	lock_take(&dgram->sink_lock);
	receiver->fabric_until = 0;
	if (refusal)
		receiver->managed_until = 0;
	/* What its senders send next comes through the kernel, and so after it. */
	if (receiver->own_ring && !receiver->rx_channels[CHANNEL_GROUPS])
		dgram_ring_close(receiver->own_ring);
	lock_drop(&dgram->sink_lock);
}

/* A sender that is heard there is admitted only if the kernel can say which socket it reaches. */
static enum reason open_for(struct dgram *dgram, enum rx_channel_kind kind, const struct flow *flow)
{
	struct owner owner;

	if (owner_find_receiver(&owner, &flow->remote, &flow->local, 0) &&
	    owner_lacks_diag(IPPROTO_UDP))
		return REASON_NO_UDP_DIAG;
	return rx_channel_open(dgram, kind);
}

/* For a socket that is bound to a group. Its join, or a sample, has the reason in other cases. */
static void consider_group_source(struct dgram *dgram, const struct flow *flow)
{
	struct policy policy = config.policy;

	if (!dgram_group_policy(dgram, ROLE_SERVER, flow, &policy) &&
	    !address_is_local(&flow->remote, 0))
		dgram_set_reason(dgram,
				 eligibility_explain(group_refusal(&policy), dgram->reason, &policy,
						     &flow->remote, 0),
				 flow, &policy);
}

void rx_channels_consider(struct dgram *dgram, const struct endpoint *source, uint64_t now)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	const struct flow flow = { dgram->options.flow.local, *source };
	struct policy policy = dgram_policy(dgram, ROLE_SERVER, &flow);
	enum reason reason = receiver->refusal;
	enum rx_channel_kind kind;
	const struct transport *transport = NULL;

	dgram_note_policy(dgram, &policy);
	if (dgram->side[RX].blockers)
		groups_refuse(dgram, reason);
	/* A socket that is bound to a group refuses unicast, but may yet be fast. */
	if (reason == REASON_MULTICAST) {
		consider_group_source(dgram, &flow);
		return;
	}
	if (reason) {
		dgram_refuse(dgram, reason, &flow, &policy);
		return;
	}
	/* It listens if any of its addresses may go fast, and judges each sender by its own. */
	if (policy.path == ALLOW_KERNEL && endpoint_is_wildcard(&flow.local))
		policy.path = config_wildcard_path(&flow);
	reason = dgram_choose_transport(&policy, source, interface_of_address(source), &transport);
	kind = transport && !transport->uses_device ? CHANNEL_LOCAL : CHANNEL_FABRIC;
	if (!reason && (receiver->rx_channels[kind] || receiver->next_open[kind]))
		return;
	receiver->awaited = *source;
	if (!reason)
		reason = open_for(dgram, kind, &flow);
	dgram_set_reason(dgram,
			 reason ? eligibility_explain(reason, dgram->reason, &policy, source, 0)
				: REASON_OFFERED,
			 &flow, &policy);
	if (reason) {
		if (transport && (reason_is_passing(reason) || reason == REASON_NO_DESCRIPTORS ||
				  reason == REASON_NO_MEMORY || reason == REASON_NO_UDP_DIAG))
			receiver->next_open[kind] = now + REOPEN_INTERVAL;
		return;
	}
	receiver->spin = policy.spin;
	lock_take(&dgram->sink_lock);
	receiver->managed_until = now + MANAGED_GRACE;
	lock_drop(&dgram->sink_lock);
}

static void follow_claim(struct dgram *dgram)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct policy policy;
	struct flow flow;

	lock_take(&dgram->sink_lock);
	flow = receiver->claim;
	receiver->claim.local.port = 0;
	lock_drop(&dgram->sink_lock);
	if (!flow.local.port)
		return;
	policy = dgram_policy(dgram, ROLE_SERVER, &flow);
	dgram_note_policy(dgram, &policy);
	if (policy.path == ALLOW_KERNEL)
		dgram_set_reason(dgram, REASON_RULE, &flow, &policy);
	else
		receiver->spin = policy.spin;
}

static void check_rx(struct dgram *dgram, enum rx_channel_kind kind, uint64_t now)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct rx_channel *rx = receiver->rx_channels[kind];
	const enum reason reason = rx ? rx->ops->state(rx) : REASON_NONE;

	if (receiver->next_open[kind] && now >= receiver->next_open[kind]) {
		receiver->next_open[kind] = 0;
		sink_reconsider(dgram);
	}
	if (reason && reason != REASON_OFFERED) {
		rx_channel_close(dgram, kind);
		receiver->next_open[kind] = now + REOPEN_INTERVAL;
		dgram_lose_input(dgram,
				 eligibility_explain(reason, dgram->reason, &config.policy,
						     &receiver->awaited, 0),
				 NULL);
	} else if (!endpoint_equal(&receiver->rx_channel_address[kind],
				   &dgram->options.flow.local)) {
		rx_channel_close(dgram, kind);
	}
}

static void follow_home(struct dgram *dgram)
{
	for (enum rx_channel_kind kind = CHANNEL_LOCAL; kind < CHANNEL_KINDS; kind++) {
		struct rx_channel **rx = &dgram->receiver.rx_channels[kind];

		if (*rx && (*rx)->ops->follow)
			*rx = (*rx)->ops->follow(*rx, load_relaxed(&dgram->pollable.home));
	}
}

void rx_channels_free_rings(struct dgram *dgram, bool all)
{
	struct dgram_receiver *receiver = &dgram->receiver;

	while (load_relaxed(&dgram->queue.count)) {
		struct dgram_ring *ring;

		lock_take(&dgram->sink_lock);
		ring = queue_remove_spent(&dgram->queue, all);
		if (ring && ring == receiver->own_ring)
			receiver->own_ring = NULL;
		lock_drop(&dgram->sink_lock);
		if (!ring)
			break;
		if (receiver->choice == CHOICE_QUEUE && receiver->next.ring == ring)
			receiver->choice = CHOICE_NONE;
		if (ring->broken)
			dgram_lose_input(dgram, REASON_PROTOCOL, &ring->prefix.arrival.flow);
		dgram_ring_free(ring);
	}
	stats_add(&dgram->stats->direction[RX].stalls, queue_take_drops(&dgram->queue));
}

/* Needs the sink lock. */
static bool must_be_managed(const struct dgram *dgram, uint64_t now)
{
	const struct dgram_receiver *receiver = &dgram->receiver;

	queue_for_each(ring, &dgram->queue)
		if (ring != receiver->own_ring || !dgram_ring_is_empty(ring))
			return true;
	if (has_publishers(dgram) || error_queue_has_entries(&dgram->errors) ||
	    (dgram->sender.makes_stamps && dgram->sender.tx_channel_count))
		return true;
	if (process_blockers())
		return false;
	return now < receiver->managed_until || receiver->local.samples_left || dgram->kept_error ||
	       receiver->dup_filter || (receiver->expects_groups && !dgram->eligibility.kept[RX]);
}

/* Needs the sink lock. */
static enum path find_path(const struct dgram *dgram, uint64_t now)
{
	if (has_publishers(dgram) && dgram->receiver.local.subscriber->is_flowing)
		return transport_find(false)->path;
	queue_for_each(ring, &dgram->queue)
		if (!ring->prefix_size && dgram_ring_is_open(ring) && dgram_ring_end(ring))
			return transport_find(false)->path;
	return groups_are_joined(dgram) ||
			       (dgram->receiver.own_ring && now < dgram->receiver.fabric_until)
		       ? transport_find(true)->path
		       : PATH_KERNEL;
}

static void review_managing(struct dgram *dgram, uint64_t now)
{
	const bool times_reads = tap_follow_stats();
	enum path path;
	bool managed;

	lock_take(&dgram->sink_lock);
	managed = must_be_managed(dgram, now);
	if (managed != dgram->pollable.managed)
		atomic_store(&dgram->pollable.managed, managed);
	path = find_path(dgram, now);
	queue_advise(&dgram->queue, load_relaxed(&dgram->sink.capacity),
		     dgram->options.wants_times || dgram->receiver.asks_times || times_reads);
	lock_drop(&dgram->sink_lock);
	if (!times_reads || !dgram->receiver.timed_since)
		dgram->receiver.timed_since = times_reads ? clock_wall() : 0;
	dgram_set_open_path(dgram, path);
	if (managed) {
		/* Without a watch, each look asks the kernel. */
		if (!dgram->watch.active && !process_blockers())
			socket_watch_start(&dgram->watch);
		return;
	}
	socket_watch_stop(&dgram->watch);
	dgram->receiver.choice = CHOICE_NONE;
	if (dgram->reason == REASON_OFFERED && !dgram->sender.routes)
		dgram_set_reason(dgram, dgram_explain_silence(dgram, &dgram->receiver.awaited),
				 NULL, NULL);
}

void rx_channels_review(struct dgram *dgram, uint64_t now)
{
	struct dgram_receiver *receiver = &dgram->receiver;

	check_rx(dgram, CHANNEL_LOCAL, now);
	check_rx(dgram, CHANNEL_FABRIC, now);
	follow_home(dgram);
	if (config.rules_name_local_address)
		follow_claim(dgram);
	/* A reader that waits where Shunt cannot see it would sleep through a fast datagram. */
	if (receiver->candidate.port &&
	    (receiver->refusal || (pollable_wait_is_known(&dgram->pollable) &&
				   !control_defers(&dgram->pollable.job, true)))) {
		if (dgram->side[RX].blockers || !local_groups_consider(dgram, &receiver->candidate))
			rx_channels_consider(dgram, &receiver->candidate, now);
		receiver->candidate.port = 0;
	}
	local_groups_review(dgram, now);
	rx_channels_free_rings(dgram, false);
	review_managing(dgram, now);
	/* No datagram of the kernel's may follow to tell of its drops. Its duplicates are no loss.
	 */
	if (dgram->options.value[DGRAM_RXQ_OVFL] && dgram->pollable.managed &&
	    !receiver->dup_filter && !dgram_choose(dgram))
		dgram_ask_for_drops(dgram);
	/* A socket that is never idle waits nowhere, and so would hear of no other sender. */
	if ((receiver->rx_channels[CHANNEL_LOCAL] || dgram_has_device(dgram) ||
	     has_publishers(dgram)) &&
	    !control_watches(now))
		reactor_poll();
}
