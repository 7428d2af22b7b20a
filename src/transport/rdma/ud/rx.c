#include "base/at_fork.h"
#include "base/sys.h"
#include "transport/rdma/ud/ud.h"

/* The last owner of the port may be another process, whose worker has yet to let go. */
#define BUSY_TIME SECOND
#define BUSY_PAUSE (50 * MILLISECOND)
#define REVOKE_NAP (100 * MICROSECOND)
#define REVOKE_REPEAT (20 * MILLISECOND)
/* For groups that were joined during a move, or whose successors failed. */
#define SUCCESSION_PAUSE SECOND

static struct pool rx_pool = POOL_INIT(struct ud_rx);
/* The worker's list of those that it has not retired. */
static struct list rx_channels = LIST_INIT(rx_channels);
/* Comes before the receive lock, which is too busy to hold across system calls. */
static struct lock admit_lock;

static struct ud_rx *rx_of(struct rx_channel *rx)
{
	return container_of(rx, struct ud_rx, rx);
}

void rx_channel_enqueue(const struct ud_rx *rx, struct arrival *arrival,
			const struct receipt *receipt, const uint8_t *bytes, uint32_t lost)
{
	const struct ud_header *header = &receipt->packet.header;
	const struct iovec part = { (void *)bytes, header->size };
	const struct datagram datagram = { .parts = &part,
					   .size = header->size,
					   .flags = header->flags,
					   .traffic_class = header->traffic_class,
					   .gap = header->gap };

	arrival->device_time = receipt->device_time;
	arrival->hop_limit = receipt_hop_limit(receipt);
	if (lost)
		rx->sink->overflowed(rx->sink, lost);
	rx->sink->deliver(rx->sink, arrival, &datagram, NULL);
}

enum reason rx_channel_admits(struct ud_rx *rx, const struct flow *flow)
{
	enum reason reason = REASON_PEER_LEFT;

	lock_take(&admit_lock);
	if (rx->sink && !ud_request_has_ended(&rx->setup))
		reason = rx->sink->admits(rx->sink, flow);
	lock_drop(&admit_lock);
	return reason;
}

enum reason rx_channel_find(const struct flow *flow, struct ud_rx **rx)
{
	enum reason result = REASON_NO_ANSWER;

	list_for_each(node, &rx_channels) {
		enum reason reason;

		*rx = container_of(node, struct ud_rx, node);
		if (!(*rx)->listener || (*rx)->has_moved || (*rx)->local.port != flow->local.port)
			continue;
		reason = rx_channel_admits(*rx, flow);
		if (!reason)
			return reason;
		if (result != REASON_YOUNG)
			result = reason;
	}
	return result;
}

static void retire(struct ud_rx *rx, enum reason reason)
{
	if (rx->listener)
		listener_put(rx->listener);
	rx->listener = NULL;
	list_remove(&rx->node);
	ud_request_retire(&rx->setup, reason);
}

void rx_channels_end(const struct listener *listener, enum reason reason)
{
	list_for_each_safe(node, &rx_channels) {
		struct ud_rx *rx = container_of(node, struct ud_rx, node);

		if (!listener || rx->listener == listener)
			retire(rx, reason);
	}
}

static void fabric_closing(void)
{
	rx_channels_end(NULL, REASON_DEVICE_LOST);
}

static void succeed(struct ud_rx *rx)
{
	lock_take(&rx->share->receive_lock);
	if (rx->former)
		rx->former->has_moved = true;
	lock_drop(&rx->share->receive_lock);
	ud_request_succeed(&rx->setup);
}

static void run(struct job *job)
{
	struct ud_rx *rx = container_of(job, struct ud_rx, setup.job);
	enum reason reason = ud_request_state(&rx->setup);

	if (reason == REASON_OFFERED)
		reason = ud_request_prepare();
	if (!reason && !rx->deadline) {
		fabric_on_close(fabric_closing);
		list_append(&rx_channels, &rx->node);
		rx->deadline = clock_now() + BUSY_TIME;
	}
	if (!reason && rx->unicast && !rx->listener)
		reason = listener_get(&rx->local, rx->ipv6_only, &rx->listener);
	if (reason == REASON_RENDEZVOUS_BUSY && clock_now() < rx->deadline)
		worker_post(job, clock_now() + BUSY_PAUSE);
	else if (reason)
		retire(rx, reason);
	else
		succeed(rx);
}

static ALWAYS_INLINE void poll_share(struct ud_share *share)
{
	poller_note_use(&share->poller);
	ud_share_drain(share);
}

static void rx_channel_progress(struct rx_channel *base)
{
	struct ud_rx *rx = rx_of(base);

	if (unlikely(rx->former))
		poll_share(rx->former->share);
	rx->reader_home = own_home;
	poll_share(rx->share);
}

static void rx_channel_want_device_times(struct rx_channel *base)
{
	for (struct ud_rx *rx = rx_of(base); rx; rx = rx->former) {
		lock_take(&rx->share->receive_lock);
		rx->wants_times = rx->share->reads_times = true;
		lock_drop(&rx->share->receive_lock);
	}
}

static enum reason rx_channel_state(struct rx_channel *base)
{
	const struct ud_rx *rx = rx_of(base);

	return ud_request_state(rx->former && !ud_request_has_ended(&rx->setup) ? &rx->former->setup
										: &rx->setup);
}

/* A share that is new may have no port, and no means to make one. */
static enum reason rx_channel_join(struct rx_channel *base, const struct membership *membership)
{
	struct ud_rx *rx = rx_of(base);

	return member_join(rx->former && !rx->share->has_port ? rx->former : rx, membership);
}

/* The successor first, so that it cannot take over in between. */
static void rx_channel_leave(struct rx_channel *base, const struct membership *membership)
{
	for (struct ud_rx *rx = rx_of(base); rx; rx = rx->former)
		member_leave(rx, membership);
}

/* Needs nothing of the worker, which a fork may have stopped. */
static void rx_channel_revoke(struct rx_channel *base)
{
	const uint64_t deadline = clock_now() + DATAGRAM_LEASE;
	uint64_t next_repeat = 0;

	for (;;) {
		const uint64_t now = clock_now();
		uint64_t until = 0;

		for (struct ud_rx *rx = rx_of(base); rx; rx = rx->former) {
			ud_share_drain(rx->share);
			lock_take(&rx->share->receive_lock);
			until = max_u64(until, peers_revoke(rx, now >= next_repeat));
			lock_drop(&rx->share->receive_lock);
		}
		if (now >= min_u64(until, deadline))
			return;
		if (now >= next_repeat)
			next_repeat = now + REVOKE_REPEAT;
		sys_sleep(REVOKE_NAP);
	}
}

static void close_one(struct ud_rx *rx)
{
	member_leave(rx, NULL);
	lock_take(&admit_lock);
	lock_take(&rx->share->receive_lock);
	peers_detach(rx);
	rx->sink = NULL;
	lock_drop(&rx->share->receive_lock);
	lock_drop(&admit_lock);
	ud_request_close(&rx->setup);
}

static void close_former(struct ud_rx *rx)
{
	struct ud_rx *former = rx->former;

	lock_take(&rx->share->receive_lock);
	rx->former = NULL;
	lock_drop(&rx->share->receive_lock);
	ud_share_end_move(former->share, rx->share);
	close_one(former);
}

static void rx_channel_close(struct rx_channel *base)
{
	struct ud_rx *rx = rx_of(base);

	if (rx->former)
		close_former(rx);
	close_one(rx);
}

static const struct rx_channel_ops rx_channel_ops;

/* Returns REASON_OFFERED and sets *result, or why not. */
static enum reason create(const struct rx_channel_request *request, struct ud_share *share,
			  struct ud_rx *former, struct rx_channel **result)
{
	struct ud_rx *rx = share ? pool_alloc(&rx_pool) : NULL;
	enum reason reason;

	if (!rx)
		return REASON_NO_MEMORY;
	*rx = (struct ud_rx){ .rx = { &rx_channel_ops },
			      .share = share,
			      .local = request->local,
			      .ipv6_only = request->ipv6_only,
			      .unicast = request->unicast,
			      .sink = request->sink,
			      .former = former };
	list_init(&rx->peers);
	list_init(&rx->members);
	reason = ud_request_start(&rx->setup, &rx_pool, rx, run);
	if (reason == REASON_OFFERED)
		*result = &rx->rx;
	return reason;
}

static bool is_deserted(struct ud_rx *rx)
{
	bool deserted;

	lock_take(&rx->share->receive_lock);
	deserted = rx->has_moved && list_is_empty(&rx->peers) && !members_are_serving(rx);
	lock_drop(&rx->share->receive_lock);
	return deserted;
}

/* Returns the rx channel to use from now on. */
static struct rx_channel *begin_move(struct ud_rx *rx, struct ud_share *share)
{
	const struct rx_channel_request request = { .sink = rx->sink,
						    .local = rx->local,
						    .ipv6_only = rx->ipv6_only,
						    .unicast = rx->unicast };
	struct rx_channel *result = &rx->rx;

	if (!ud_share_begin_move(rx->share, share))
		return result;
	if (create(&request, share, rx, &result) != REASON_OFFERED)
		ud_share_end_move(rx->share, share);
	else if (rx->wants_times)
		rx_channel_want_device_times(result);
	return result;
}

/* The former rx channel serves each sender and group until that has passed to the successor. */
static struct rx_channel *rx_channel_follow(struct rx_channel *base, uint32_t home)
{
	struct ud_rx *rx = rx_of(base);
	struct ud_share *share;

	if (rx->former && is_deserted(rx->former))
		close_former(rx);
	if (rx->former && clock_coarse() >= rx->next_succession) {
		rx->next_succession = clock_coarse() + SUCCESSION_PAUSE;
		members_succeed(rx);
	}
	home = home ? home : rx->reader_home;
	if (!home || !poller_is_crowded(&rx->share->poller, &rx->crowding, home) || rx->former ||
	    ud_request_state(&rx->setup))
		return base;
	share = ud_share_of(home);
	return share ? begin_move(rx, share) : base;
}

static const struct rx_channel_ops rx_channel_ops = { .progress = rx_channel_progress,
						      .want_device_times =
							      rx_channel_want_device_times,
						      .state = rx_channel_state,
						      .join = rx_channel_join,
						      .leave = rx_channel_leave,
						      .revoke = rx_channel_revoke,
						      .follow = rx_channel_follow,
						      .close = rx_channel_close };

enum reason ud_listen(const struct rx_channel_request *request, struct rx_channel **result)
{
	if (endpoint_is_loopback(&request->local))
		return REASON_NO_DEVICE;
	return create(request, ud_share_of(request->home ? request->home : home_of_thread()), NULL,
		      result);
}

static void reset_in_child(void)
{
	list_init(&rx_channels);
	lock_reset(&admit_lock);
}
AT_FORK(reset_in_child);
