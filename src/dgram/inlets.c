/* When a socket listens on a fast path, and for how long it needs to be managed. */
#include <linux/sock_diag.h>

#include "base/netlink.h"
#include "dgram/internal.h"

#define REOPEN_INTERVAL SECOND

enum reason inlet_open(struct dgram *dgram, enum inlet_kind kind)
{
	const struct datagram_transport *transport =
		kind == INLET_SHM ? &shm_datagram_transport : &rdma_datagram_transport;
	const struct inlet_request request = {
		.sink = &dgram->sink,
		.local = dgram->options.flow.local,
		.ipv6_only = dgram->options.value[DGRAM_V6ONLY],
		.cookie = dgram->options.cookie,
		.unicast = kind != INLET_GROUPS,
	};
	enum reason reason = barrier_vet_socket(&dgram->pollable);

	if (reason)
		return reason;
	dgram->receiver.inlet_address[kind] = request.local;
	reason = transport->listen(&request, &dgram->receiver.inlets[kind]);
	return reason == REASON_OFFERED ? REASON_NONE : reason;
}

void inlet_close(struct dgram *dgram, enum inlet_kind kind)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct inlet *inlet = receiver->inlets[kind];

	if (!inlet)
		return;
	inlet->ops->close(inlet);
	receiver->inlets[kind] = NULL;
	if (kind == INLET_GROUPS)
		groups_forget_joins(dgram);
	else
		sink_reconsider(dgram);
	lock_take(&dgram->sink_lock);
	if (kind == INLET_RDMA)
		receiver->rdma_until = 0;
	if (receiver->own_lane && !receiver->inlets[INLET_RDMA] && !receiver->inlets[INLET_GROUPS])
		lane_close(receiver->own_lane);
	lock_drop(&dgram->sink_lock);
}

void inlets_revoke(struct dgram *dgram, enum reason reason)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	const enum reason refusal = reason ? reason : options_share_port(&dgram->options);
	const bool revoked = receiver->revoked;
	const bool moved = sink_set_refusal(dgram, refusal);

	receiver->revoked = refusal;
	if (moved || (revoked && !refusal))
		sink_reconsider(dgram);
	if (!moved && (revoked || !refusal))
		return;
	dgram_keep_order(dgram);
	for (enum inlet_kind kind = INLET_SHM; kind <= INLET_RDMA; kind++) {
		if (!receiver->inlets[kind])
			continue;
		receiver->inlets[kind]->ops->revoke(receiver->inlets[kind]);
		if (refusal)
			dgram_set_reason(dgram, refusal, NULL, NULL);
	}
	lock_take(&dgram->sink_lock);
	receiver->rdma_until = 0;
	if (refusal)
		receiver->managed_until = 0;
	/* What its senders send next comes through the kernel, and so after it. */
	if (receiver->own_lane && !receiver->inlets[INLET_GROUPS])
		lane_close(receiver->own_lane);
	lock_drop(&dgram->sink_lock);
}

static void consider(struct dgram *dgram, const struct endpoint *source, uint64_t now)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	const struct flow flow = { dgram->options.flow.local, *source };
	const struct policy policy = config_policy(IPPROTO_UDP, ROLE_SERVER, &flow);
	enum reason reason = receiver->refusal;
	enum inlet_kind kind;
	enum path path = PATH_KERNEL;

	if (!reason)
		reason = dgram_choose_path(&policy, source, interface_of_address(source), &path);
	kind = path == PATH_SHM ? INLET_SHM : INLET_RDMA;
	if (!reason && (receiver->inlets[kind] || receiver->next_open[kind]))
		return;
	if (!reason)
		reason = inlet_open(dgram, kind);
	dgram_set_reason(dgram, reason ? reason : REASON_OFFERED, &flow, &policy);
	if (reason) {
		if (path && (reason_is_passing(reason) || reason == REASON_NO_DESCRIPTORS ||
			     reason == REASON_NO_MEMORY))
			receiver->next_open[kind] = now + REOPEN_INTERVAL;
		return;
	}
	receiver->spin = policy.spin;
	lock_take(&dgram->sink_lock);
	receiver->managed_until = now + MANAGED_GRACE;
	lock_drop(&dgram->sink_lock);
}

static void check_inlet(struct dgram *dgram, enum inlet_kind kind, uint64_t now)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct inlet *inlet = receiver->inlets[kind];
	const enum reason reason = inlet ? inlet->ops->state(inlet) : REASON_NONE;

	if (receiver->next_open[kind] && now >= receiver->next_open[kind]) {
		receiver->next_open[kind] = 0;
		sink_reconsider(dgram);
	}
	if (reason && reason != REASON_OFFERED) {
		inlet_close(dgram, kind);
		receiver->next_open[kind] = now + REOPEN_INTERVAL;
		dgram_set_reason(dgram, reason, NULL, NULL);
	} else if (!endpoint_equal(&receiver->inlet_address[kind], &dgram->options.flow.local)) {
		inlet_close(dgram, kind);
	}
}

void inlets_free_lanes(struct dgram *dgram, bool all)
{
	struct dgram_receiver *receiver = &dgram->receiver;

	while (load_relaxed(&dgram->queue.count)) {
		struct lane *lane;

		lock_take(&dgram->sink_lock);
		lane = queue_remove_spent(&dgram->queue, all);
		if (lane && lane == receiver->own_lane)
			receiver->own_lane = NULL;
		lock_drop(&dgram->sink_lock);
		if (!lane)
			break;
		if (receiver->choice == CHOICE_QUEUE && receiver->next.lane == lane)
			receiver->choice = CHOICE_NONE;
		if (lane->broken)
			dgram_set_reason(dgram, REASON_PROTOCOL, &lane->prefix.arrival.flow, NULL);
		lane_free(lane);
	}
	stats_add(&dgram->stats->direction[RX].stalls, queue_take_drops(&dgram->queue));
}

/* Needs the sink lock. */
static bool must_be_managed(const struct dgram *dgram, uint64_t now)
{
	const struct dgram_receiver *receiver = &dgram->receiver;

	queue_for_each(lane, &dgram->queue)
		if (lane != receiver->own_lane || !lane_is_empty(lane))
			return true;
	if (barrier_for_process)
		return false;
	return now < receiver->managed_until || receiver->twins ||
	       (receiver->expects_groups && !dgram->side[RX].kept);
}

/* Needs the sink lock. */
static enum path find_path(const struct dgram *dgram, uint64_t now)
{
	queue_for_each(lane, &dgram->queue)
		if (!lane->prefix_size && lane_is_open(lane) && lane_end(lane))
			return PATH_SHM;
	return groups_are_joined(dgram) ||
			       (dgram->receiver.own_lane && now < dgram->receiver.rdma_until)
		       ? PATH_RDMA
		       : PATH_KERNEL;
}

static void review_managing(struct dgram *dgram, uint64_t now)
{
	enum path path;
	bool managed;

	lock_take(&dgram->sink_lock);
	managed = must_be_managed(dgram, now);
	if (managed != dgram->pollable.managed)
		atomic_store(&dgram->pollable.managed, managed);
	path = find_path(dgram, now);
	queue_advise(&dgram->queue, load_relaxed(&dgram->sink.capacity),
		     dgram->options.wants_times || dgram->receiver.asks_times);
	lock_drop(&dgram->sink_lock);
	dgram_set_path(dgram, RX, path);
	if (managed) {
		/* Without a watch, each look asks the kernel. */
		if (!dgram->watch.active && !barrier_for_process)
			socket_watch_start(&dgram->watch);
		return;
	}
	socket_watch_stop(&dgram->watch);
	dgram->receiver.choice = CHOICE_NONE;
	if (dgram->reason == REASON_OFFERED && !dgram->sender.routes)
		dgram_set_reason(dgram, REASON_NO_ANSWER, NULL, NULL);
}

void inlets_review(struct dgram *dgram, uint64_t now)
{
	struct dgram_receiver *receiver = &dgram->receiver;

	check_inlet(dgram, INLET_SHM, now);
	check_inlet(dgram, INLET_RDMA, now);
	/* A reader that waits where Shunt cannot see it would sleep through a fast datagram. */
	if (receiver->candidate.port &&
	    (receiver->refusal || pollable_wait_is_known(&dgram->pollable))) {
		consider(dgram, &receiver->candidate, now);
		receiver->candidate.port = 0;
	}
	inlets_free_lanes(dgram, false);
	review_managing(dgram, now);
	/* No datagram of the kernel's may follow to tell of its drops. Its twins are no loss. */
	if (dgram->options.value[DGRAM_RXQ_OVFL] && dgram->pollable.managed && !receiver->twins &&
	    !dgram_choose(dgram))
		receiver->kernel_drops = dgram_kernel_memory(dgram_fd(dgram), SK_MEMINFO_DROPS,
							     receiver->kernel_drops);
	/* A socket that is never idle waits nowhere, and so would answer no sender. */
	if (receiver->inlets[INLET_SHM] || receiver->inlets[INLET_RDMA])
		hub_poll();
}
