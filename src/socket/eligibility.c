#include "socket/eligibility.h"

#include "base/ownfd.h"
#include "base/veth.h"
#include "stats/stats.h"
#include "transport/table.h"

void eligibility_hold(struct eligibility *eligibility, uint32_t directions, enum blocker blocker,
		      uint64_t duration)
{
	for (enum direction direction = RX; direction <= TX; direction++) {
		uint64_t *not_before = &eligibility->not_before[direction];

		if (!(directions & direction_events(direction)))
			continue;
		if (duration == FOREVER)
			eligibility->kept[direction] |= blocker;
		else
			*not_before = max_u64(*not_before, clock_coarse() + duration);
	}
}

void eligibility_blame(struct eligibility *eligibility, uint32_t option)
{
	if (!(eligibility->kept[RX] & BLOCKER_SOCKET_OPTION))
		eligibility->option = option;
}

void eligibility_count_stdio(struct eligibility *eligibility, uint32_t directions, int change)
{
	for (enum direction direction = RX; direction <= TX; direction++)
		if (directions & direction_events(direction))
			eligibility->stdio_users[direction] += (uint32_t)change;
}

uint32_t eligibility_review(struct eligibility *eligibility, struct pollable *socket, uint64_t now)
{
	const uint32_t blockers = process_blockers() | (config.valid ? 0 : BLOCKER_BAD_CONFIG) |
				  (stats_is_switched(STATS_DISABLED) ? BLOCKER_DISABLED : 0) |
				  (ownfd_is_short() ? BLOCKER_NO_DESCRIPTORS : 0);
	struct holders *holders = &eligibility->holders;

	/* Asking about holders takes system calls, which a sandbox may forbid. */
	if (blockers)
		return blockers;
	if (holders_are_due(holders, now) &&
	    !control_defers(&socket->job, holders_may_leave_soon(holders)))
		holders_check(holders, socket->fd, now);
	return holders_blocker(holders);
}

enum reason eligibility_of_devices(void)
{
	if (!config_wants_rdma())
		return REASON_NOT_RDMA_PEER;
	if (device_blockers())
		return blockers_reason(device_blockers());
	return transport_find(true) ? REASON_NONE : REASON_NO_RDMA_LIBRARY;
}

enum reason eligibility_choose(const struct policy *policy, const struct endpoint *remote,
			       bool is_local, const struct transport **transport)
{
	const bool needs_device = !is_local || policy->path == ALLOW_RDMA;

	*transport = transport_find(needs_device);
	if (policy->path == ALLOW_KERNEL || (policy->path == ALLOW_SHM && needs_device))
		return REASON_RULE;
	if (!needs_device)
		return REASON_NONE;
	/* No device has such an address, so only another path would help. */
	if (endpoint_is_loopback(remote))
		return REASON_RULE;
	return config_is_rdma_peer(remote) ? eligibility_of_devices() : REASON_NOT_RDMA_PEER;
}

static bool points_to_rdma(enum reason reason, const struct policy *policy)
{
	return reason == REASON_NOT_RDMA_PEER || reason == REASON_NO_RDMA_LIBRARY ||
	       reason == REASON_NO_DEVICE || reason == REASON_MULTICAST ||
	       (reason == REASON_RULE && policy->path == ALLOW_SHM);
}

enum reason eligibility_explain(enum reason reason, enum reason last, const struct policy *policy,
				const struct endpoint *remote, int interface)
{
	if (reason == last || !points_to_rdma(reason, policy))
		return reason;
	return last == REASON_OTHER_NAMESPACE || veth_leads_to(remote, interface)
		       ? REASON_OTHER_NAMESPACE
		       : reason;
}
