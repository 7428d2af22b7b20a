/* One socket's membership of one group. The UD port is attached while any member needs it. */
#include <string.h>

#include "base/sys.h"
#include "transport/rdma/ud/member.h"

#define JOIN_NAP (200 * MICROSECOND)
/* On top of rdma.timeout: the first join loads the libraries and opens the device. */
#define START_TIME (20 * SECOND)
/* Time during which this process did not run is not held against the fabric. */
#define LONGEST_COUNTED_TURN (20 * MILLISECOND)
#define TAKEOVER_PAUSE (5 * MILLISECOND)

static struct pool member_pool = POOL_INIT(struct member);

/* Whether a member in the table has the same group. Only the worker changes the table. */
static bool has_company(const struct member *member)
{
	token_for_each(entry, &member->user.share->members, member_key(&member->membership.group)) {
		if (container_of(entry, struct member, entry)->user.ud_port == member->user.ud_port)
			return true;
	}
	return false;
}

static void retire(struct member *member, enum reason reason)
{
	bool attached;

	lock_take(&member->user.share->receive_lock);
	attached = token_remove(&member->user.share->members, &member->entry);
	/* The socket has been told that the group works, and must hear otherwise. */
	if (attached && member->rx) {
		ud_request_end(&member->rx->setup, reason);
		wait_queue_wake(member->rx->sink->waiters);
	}
	lock_drop(&member->user.share->receive_lock);
	if (attached && !has_company(member)) {
		verbs.detach_mcast(member->user.ud_port->qp.handle, &member->gid, member->lid);
		ud_share_drain(member->user.share);
		group_drop_senders(member->user.ud_port, &member->membership.group);
	}
	if (member->joined)
		group_leave(member->id, &member->membership.group);
	fabric_destroy_id(&member->id);
	ud_port_leave(&member->user);
	ud_request_retire(&member->setup, reason);
}

static void ud_port_lost(struct ud_port_user *user, enum reason reason)
{
	retire(container_of(user, struct member, user), reason);
}

static bool attach(struct member *member, const struct ibv_ah_attr *address)
{
	member->gid = address->grh.dgid;
	member->lid = address->dlid;
	if (!has_company(member) &&
	    verbs.attach_mcast(member->user.ud_port->qp.handle, &member->gid, member->lid))
		return false;
	/* So no sender's probe will detach it. */
	member->user.ud_port->can_attach = true;
	/* What came for other members before the join is not for this one. */
	ud_share_drain(member->user.share);
	lock_take(&member->user.share->receive_lock);
	token_add(&member->user.share->members, &member->entry,
		  member_key(&member->membership.group));
	if (member->awaited)
		worker_post(&member->setup.job, clock_now() + TAKEOVER_PAUSE);
	lock_drop(&member->user.share->receive_lock);
	return true;
}

static void take_event(struct fabric_client *client, const struct fabric_event *event)
{
	struct member *member = container_of(client, struct member, client);

	if (event->type == RDMA_CM_EVENT_MULTICAST_JOIN &&
	    ud_request_state(&member->setup) == REASON_OFFERED && attach(member, &event->address))
		ud_request_succeed(&member->setup);
	else
		retire(member, event->type == RDMA_CM_EVENT_ADDR_CHANGE ? REASON_DEVICE_LOST
									: REASON_JOIN_FAILED);
}

static enum reason begin(struct member *member)
{
	const struct membership *membership = &member->membership;
	enum reason reason = ud_request_prepare();

	if (!reason)
		reason = ud_port_bind(&member->user, &member->client, &membership->local,
				      membership->interface, &member->id);
	if (reason)
		return reason;
	/*
	 * On Ethernet the socket's own membership brings the packets. A join would ask for every
	 * source, which can stop a routed source-specific feed for the whole interface.
	 */
	if (member->user.ud_port->ethernet) {
		struct ibv_ah_attr address = { 0 };

		memcpy(&address.grh.dgid, membership->group.address, sizeof(address.grh.dgid));
		if (!attach(member, &address))
			return REASON_JOIN_FAILED;
		ud_request_succeed(&member->setup);
		return REASON_NONE;
	}
	store_release(&member->asked, true);
	member->joined = group_join(member->id, &membership->group, RDMA_MC_JOIN_FLAG_FULLMEMBER);
	return member->joined ? REASON_NONE : REASON_JOIN_FAILED;
}

static bool is_same(const struct membership *a, const struct membership *b)
{
	return !endpoint_compare(&a->group, &b->group) && a->interface == b->interface;
}

/* Needs the receive lock. The one that serves it, or any for NULL. */
static struct member *find_serving(const struct ud_rx *rx, const struct membership *membership)
{
	list_for_each(node, &rx->members) {
		struct member *member = container_of(node, struct member, node);

		if (member->rx && (!membership || is_same(&member->membership, membership)))
			return member;
	}
	return NULL;
}

bool members_are_serving(const struct ud_rx *rx)
{
	return find_serving(rx, NULL);
}

/*
 * Needs the receive lock. Both queue pairs get the group's packets, so a moment at which they have
 * taken the same ones loses none and repeats none.
 */
static void try_taking_over(struct member *member, const struct ud_rx *former)
{
	struct member *predecessor;

	ud_share_deliver(member->user.share);
	lock_take(&former->share->receive_lock);
	ud_share_deliver(former->share);
	predecessor = find_serving(former, &member->membership);
	if (predecessor && predecessor->user.ud_port &&
	    group_is_level(predecessor->user.ud_port, member->user.ud_port,
			   &member->membership.group)) {
		member->rx = member->awaited;
		member->awaited = predecessor->rx = NULL;
		ud_request_end(&predecessor->setup, REASON_SHUTDOWN);
	} else {
		worker_post(&member->setup.job, clock_now() + TAKEOVER_PAUSE);
	}
	lock_drop(&former->share->receive_lock);
}

static void run(struct job *job)
{
	struct member *member = container_of(job, struct member, setup.job);
	enum reason reason = ud_request_state(&member->setup);

	if (reason == REASON_OFFERED) {
		reason = begin(member);
	} else if (!reason) {
		lock_take(&member->user.share->receive_lock);
		if (member->awaited && member->awaited->former)
			try_taking_over(member, member->awaited->former);
		lock_drop(&member->user.share->receive_lock);
	}
	if (reason)
		retire(member, reason);
}

/* Returns REASON_OFFERED and sets *result, or why not. */
static enum reason start(struct ud_rx *rx, const struct membership *membership, bool succeeds,
			 struct member **result)
{
	struct member *member = *result = pool_alloc(&member_pool);

	if (!member)
		return REASON_NO_MEMORY;
	*member = (struct member){ .membership = *membership,
				   .rx = succeeds ? NULL : rx,
				   .awaited = succeeds ? rx : NULL,
				   .user = { .share = rx->share, .lost = ud_port_lost },
				   .client.event = take_event };
	return ud_request_start(&member->setup, &member_pool, member, run);
}

/* Needs the receive lock. */
static void close_member(struct member *member)
{
	member->rx = member->awaited = NULL;
	list_remove(&member->node);
	ud_request_close(&member->setup);
}

/* Only the socket's own calls change the lists, so they can read them without the lock. */
static bool has_member(const struct ud_rx *rx, const struct membership *membership)
{
	list_for_each(node, &rx->members)
		if (is_same(&container_of(node, struct member, node)->membership, membership))
			return true;
	return false;
}

void members_succeed(struct ud_rx *rx)
{
	lock_take(&rx->share->receive_lock);
	list_for_each_safe(node, &rx->members) {
		struct member *member = container_of(node, struct member, node);

		if (member->awaited && ud_request_has_ended(&member->setup))
			close_member(member);
	}
	lock_drop(&rx->share->receive_lock);
	list_for_each(node, &rx->former->members) {
		const struct membership *membership =
			&container_of(node, struct member, node)->membership;
		struct member *successor;

		if (has_member(rx, membership) ||
		    start(rx, membership, true, &successor) != REASON_OFFERED)
			continue;
		lock_take(&rx->share->receive_lock);
		list_append(&rx->members, &successor->node);
		lock_drop(&rx->share->receive_lock);
	}
}

static enum reason await_join(const struct member *member)
{
	uint64_t last_turn = clock_now(), waited = 0;
	bool was_asked = false;
	enum reason reason;

	while ((reason = ud_request_state(&member->setup)) == REASON_OFFERED) {
		const bool asked = load_acquire(&member->asked);
		/* A fork stops the worker, and may be waiting for this very socket. */
		const uint64_t start_time = asked || worker_awaits_fork() ? 0 : START_TIME;
		const uint64_t now = clock_now();

		waited = asked == was_asked
				 ? waited + min_u64(now - last_turn, LONGEST_COUNTED_TURN)
				 : 0;
		if (waited >= start_time + rdma_timeout())
			return REASON_JOIN_FAILED;
		was_asked = asked;
		last_turn = now;
		sys_sleep(JOIN_NAP);
	}
	return reason;
}

enum reason member_join(struct ud_rx *rx, const struct membership *membership)
{
	struct member *member;
	enum reason reason;

	if (!endpoint_is_ipv4(&membership->group))
		return REASON_JOIN_FAILED;
	if (endpoint_is_loopback(&membership->local))
		return REASON_NO_DEVICE;
	reason = start(rx, membership, false, &member);
	if (reason != REASON_OFFERED)
		return reason;
	reason = await_join(member);
	lock_take(&rx->share->receive_lock);
	if (reason)
		close_member(member);
	else
		list_append(&rx->members, &member->node);
	lock_drop(&rx->share->receive_lock);
	return reason;
}

void member_leave(struct ud_rx *rx, const struct membership *membership)
{
	/* What arrived before the leave is the socket's. */
	ud_share_drain(rx->share);
	lock_take(&rx->share->receive_lock);
	list_for_each_safe(node, &rx->members) {
		struct member *member = container_of(node, struct member, node);

		if (!membership || is_same(&member->membership, membership))
			close_member(member);
	}
	lock_drop(&rx->share->receive_lock);
}
