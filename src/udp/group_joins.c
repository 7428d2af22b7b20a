/* Joins a socket's groups on the fabric, where a rule asks for that, and says when it cannot. */
#include "base/log.h"
#include "udp/dup_filter.h"
#include "udp/group_entry.h"

/* A join that fails may have held up the application for a while. */
#define FIRST_REJOIN (250 * MILLISECOND)
#define LAST_REJOIN (30 * SECOND)

/* Nothing else would tell the member, so this is logged at any level. */
void group_report_silence(const struct dgram *dgram, struct group *group, enum reason reason)
{
	char text[ENDPOINT_TEXT_SIZE], cause[SOCKET_OPTION_CAUSE_SIZE];
	struct policy policy;
	struct flow flow;

	if (reason == group->reported || !group_find_flow(dgram, group, &flow))
		return;
	group->reported = reason;
	if (reason && dgram_group_policy(dgram, ROLE_SERVER, &flow, &policy) && !policy.mirror)
		log_write(LOG_LEVEL_ERROR,
			  "fd %d cannot hear the group %s, whose rule has mirror = false: %s (%s)",
			  dgram_fd(dgram), endpoint_format(&flow.local, text), reason_name(reason),
			  socket_option_cause(reason, dgram_blamed_option(dgram), cause));
}

void groups_report_silence(const struct dgram *dgram, enum reason reason)
{
	struct groups *groups = dgram->receiver.groups;

	for (size_t i = 0; groups && i < groups->count; i++)
		group_report_silence(dgram, &groups->items[i], reason);
}

static enum reason prepare_to_join(struct dgram *dgram, const struct group *group)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	const enum reason reason = eligibility_of_devices();
	bool has_ring;

	if (reason == REASON_NOT_RDMA_PEER)
		return reason;
	if (!receiver->dup_filter)
		receiver->dup_filter = dup_filter_create(load_relaxed(&dgram->sink.capacity));
	if (reason)
		return reason;
	/* Two holders that both joined would each read every datagram. */
	if (group->foreign && dgram->eligibility.barred)
		return blockers_reason(dgram->eligibility.barred);
	lock_take(&dgram->sink_lock);
	/* Made now, so that a child that is forked later can follow it. */
	has_ring = sink_own_ring(dgram);
	receiver->kernel_came_first = true;
	lock_drop(&dgram->sink_lock);
	if (!receiver->dup_filter || !has_ring)
		return REASON_NO_MEMORY;
	return receiver->rx_channels[CHANNEL_GROUPS] ? REASON_NONE
						     : rx_channel_open(dgram, CHANNEL_GROUPS);
}

/* See review_mirrored(). */
static enum reason why_shunned(struct dgram *dgram)
{
	return dgram->options.value[DGRAM_GRO]
		       ? dgram_blame(dgram, SOCKET_OPTION_ID(SOL_UDP, UDP_GRO))
		       : REASON_DISABLED;
}

/* Returns false if it is worth another try. */
static bool join(struct dgram *dgram, struct group *group)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct policy policy = config.policy;
	struct flow flow;
	enum reason reason;
	bool over_fabric;

	if (!group_find_flow(dgram, group, &flow))
		return true;
	over_fabric = dgram_group_policy(dgram, ROLE_SERVER, &flow, &policy);
	dgram_note_policy(dgram, &policy);
	if (!over_fabric)
		return true;
	group->has_mirror = policy.mirror;
	if (policy.mirror && receiver->shuns_mirrored) {
		dgram_refuse(dgram, why_shunned(dgram), &flow, &policy);
		return true;
	}
	reason = prepare_to_join(dgram, group);
	if (!reason) {
		struct rx_channel *rx = receiver->rx_channels[CHANNEL_GROUPS];

		lock_take(&dgram->sink_lock);
		group->membership.group = flow.local;
		lock_drop(&dgram->sink_lock);
		reason = rx->ops->join(rx, &group->membership);
	}
	group->joined = !reason;
	group_report_silence(dgram, group, reason);
	receiver->spin = policy.spin;
	if (reason)
		dgram_refuse(dgram,
			     eligibility_explain(reason, dgram->reason, &policy, &flow.local,
						 group->membership.interface),
			     &flow, &policy);
	return !reason || reason == REASON_NOT_RDMA_PEER || reason == REASON_NO_RDMA_LIBRARY;
}

/* A forked child reads what its parent receives, for as long as the parent holds the socket. */
static bool follows_parent(const struct dgram *dgram)
{
	bool follows = false;

	queue_for_each(ring, &dgram->queue) {
		if (ring->inherited && !dgram->eligibility.barred)
			dgram_ring_close(ring);
		follows |= ring->inherited && dgram_ring_is_open(ring);
	}
	return follows;
}

/* Without a mirror RDMA is a group's only way in, so a blocker that will pass does not end it. */
static bool is_barred(const struct dgram *dgram)
{
	return dgram->side[RX].blockers &
	       ~(BLOCKERS_HOLDERS | BLOCKER_KERNEL_CALL | BLOCKER_DISABLED);
}

static enum reason why_ended(struct rx_channel *rx)
{
	const enum reason state = rx ? rx->ops->state(rx) : REASON_NONE;

	return state == REASON_OFFERED ? REASON_NONE : state;
}

uint64_t groups_next_attempt(const struct dgram *dgram)
{
	const struct dgram_receiver *receiver = &dgram->receiver;

	if (why_ended(receiver->rx_channels[CHANNEL_GROUPS]))
		return 0;
	return receiver->groups_are_missing && !is_barred(dgram)
		       ? receiver->next_open[CHANNEL_GROUPS]
		       : FOREVER;
}

/*
 * Those with a mirror can do without RDMA. They have to under UDP_GRO, where the kernel would merge
 * its copies. The others are marked for `shunt disable`.
 */
static void review_mirrored(struct dgram *dgram)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct rx_channel *rx = receiver->rx_channels[CHANNEL_GROUPS];
	const bool shuns =
		dgram->side[RX].blockers & BLOCKER_DISABLED || dgram->options.value[DGRAM_GRO];
	bool needs_rdma = false;

	receiver->groups_are_missing |= shuns != receiver->shuns_mirrored;
	receiver->shuns_mirrored = shuns;
	for (size_t i = 0; receiver->groups && i < receiver->groups->count; i++) {
		struct group *group = &receiver->groups->items[i];

		if (group->joined && group->has_mirror && shuns) {
			rx->ops->leave(rx, &group->membership);
			group->joined = false;
			receiver->loss = why_shunned(dgram);
		}
		needs_rdma |= group->joined && !group->has_mirror;
	}
	store_relaxed(&dgram->stats->has_no_mirror, needs_rdma);
}

void groups_review(struct dgram *dgram, uint64_t now)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	const enum reason ended = why_ended(receiver->rx_channels[CHANNEL_GROUPS]);
	const bool follows = follows_parent(dgram);
	bool complete = true;

	review_mirrored(dgram);
	if (ended)
		dgram_lose_input(dgram, ended, NULL);
	if (ended || (is_barred(dgram) && !(dgram->side[RX].blockers & BLOCKERS_ENDING)))
		groups_report_silence(dgram,
				      ended ? ended : blockers_reason(dgram->side[RX].blockers));
	if (ended || is_barred(dgram) ||
	    !endpoint_equal(&receiver->rx_channel_address[CHANNEL_GROUPS],
			    &dgram->options.flow.local))
		rx_channel_close(dgram, CHANNEL_GROUPS);
	if (!receiver->groups_are_missing || follows || is_barred(dgram) ||
	    !dgram->options.flow.local.port || now < receiver->next_open[CHANNEL_GROUPS])
		return;
	for (size_t i = 0; receiver->groups && i < receiver->groups->count; i++)
		if (!receiver->groups->items[i].joined)
			complete &= join(dgram, &receiver->groups->items[i]);
	review_mirrored(dgram);
	receiver->groups_are_missing = !complete;
	receiver->rejoin_pause =
		complete || device_blockers()
			? 0
			: min_u64(2 * receiver->rejoin_pause + FIRST_REJOIN, LAST_REJOIN);
	receiver->next_open[CHANNEL_GROUPS] = clock_coarse() + receiver->rejoin_pause;
}

void groups_forget_joins(struct dgram *dgram)
{
	struct groups *groups = dgram->receiver.groups;

	for (size_t i = 0; groups && i < groups->count; i++) {
		groups->items[i].joined = false;
		dgram->receiver.groups_are_missing = true;
	}
}

struct dgram_ring_prefix groups_guess_prefix(const struct dgram *dgram)
{
	const struct groups *groups = dgram->receiver.groups;
	struct dgram_ring_prefix prefix = { .arrival.flow.local = dgram->options.flow.local };

	for (size_t i = groups ? groups->count : 0; i-- > 0;) {
		if (!groups->items[i].joined)
			continue;
		prefix.arrival.flow.local = groups->items[i].membership.group;
		prefix.arrival.interface = groups->items[i].membership.interface;
		prefix.answerer = groups->items[i].membership.local;
	}
	return prefix;
}

bool groups_are_joined(const struct dgram *dgram)
{
	const struct groups *groups = dgram->receiver.groups;

	for (size_t i = 0; groups && i < groups->count; i++)
		if (groups->items[i].joined)
			return true;
	return false;
}
