/* Sending to one destination, and keeping its lease. */
#include "base/at_fork.h"
#include "base/sys.h"
#include "session/backoff.h"
#include "transport/rdma/ud/ud.h"

/* Three renewals in a row can be lost before the lease lapses. */
#define RENEW_INTERVAL (DATAGRAM_LEASE / 5)
#define IDLE_TIME (10 * SECOND)

static struct pool tx_pool = POOL_INIT(struct ud_tx);
static _Atomic uint32_t tx_channel_count;

static struct ud_tx *tx_of(struct tx_channel *tx)
{
	return container_of(tx, struct ud_tx, tx);
}

/* Needs the send lock, as the next three do. */
static bool may_send(const struct ud_tx *tx, uint64_t now)
{
	return now < tx->lease_until && !ud_request_has_ended(&tx->setup) &&
	       !load_acquire(&tx->user.ud_port->failed);
}

static void tell(const struct ud_tx *tx, enum ud_kind kind)
{
	struct ud_header header = ud_header_for(kind, tx->front.header.token);

	header.sequence = tx->front.header.sequence;
	header.stamp = tx->ask_time;
	header.flags = tx->is_succeeded ? UD_MOVED : 0;
	/* So the first lease proves that the whole path carries packets of the full size. */
	ud_port_tell(tx->user.ud_port, &tx->target, &header, kind == UD_RENEW && !tx->lease_until);
}

static void release(struct ud_tx *tx, enum reason reason)
{
	if (tx->target.ah && !tx->is_released && (tx->flowing || !tx->multicast))
		tell(tx, tx->multicast ? UD_FLUSH : UD_RELEASE);
	tx->is_released = true;
	ud_request_end(&tx->setup, reason);
}

/* The next datagram goes through the kernel, and must not overtake on the link or in the socket. */
static void give_way(struct ud_tx *tx)
{
	if (tx->flowing && tx->target.ah) {
		if (!tx->is_released)
			tell(tx, tx->multicast ? UD_FLUSH : UD_PAUSE);
		ud_port_flush(tx->user.ud_port);
	}
	tx->flowing = false;
	tx->kernel_time = clock_now();
}

static enum reason tx_channel_state(struct tx_channel *base)
{
	struct ud_tx *tx = tx_of(base);
	const uint64_t now = clock_now();
	bool works;

	lock_take(&tx->user.share->send_lock);
	works = may_send(tx, now);
	if (!works)
		give_way(tx);
	lock_drop(&tx->user.share->send_lock);
	if (works)
		return REASON_NONE;
	return ud_request_has_ended(&tx->setup) ? ud_request_state(&tx->setup) : REASON_OFFERED;
}

/* Needs the send lock. Returns how many were posted whole. */
static NOINLINE size_t post_batch(struct ud_tx *tx, const struct datagram *datagrams, size_t count)
{
	struct ud_port *ud_port = tx->user.ud_port;
	struct ud_front front = tx->front;
	uint64_t ends[DATAGRAM_MAX_BATCH];
	size_t taken = 0;

	for (; taken < count && ud_port_queue(ud_port, &tx->target, &front, &datagrams[taken]);
	     front.header.sequence++)
		ends[taken++] = ud_port->queued;
	ud_port_push(ud_port);
	while (taken && ends[taken - 1] > ud_port->posted)
		taken--;
	return taken;
}

static ALWAYS_INLINE size_t send_some(struct ud_tx *tx, const struct datagram *datagrams,
				      size_t count)
{
	uint64_t now = clock_now();
	size_t taken = 0;

	/* Only the socket's own calls write kernel_time, and they come one at a time. */
	if (unlikely(datagrams->flags & DATAGRAM_AFTER_KERNEL))
		for (; now < tx->kernel_time + HEAD_START; now = clock_now())
			cpu_relax();
	lock_take(&tx->user.share->send_lock);
	if (may_send(tx, now)) {
		taken = likely(count == 1)
				? ud_port_send(tx->user.ud_port, &tx->target, &tx->front, datagrams)
				: post_batch(tx, datagrams, count);
		tx->front.header.sequence += (uint32_t)taken;
		tx->send_time = now;
	}
	tx->flowing |= taken != 0;
	if (taken < count)
		give_way(tx);
	lock_drop(&tx->user.share->send_lock);
	if (unlikely(now >= tx->next_look))
		tx_channel_look_around(tx, now);
	return taken;
}

/* How many more datagrams may go without a wait. A group's members give no credit. */
static size_t credit_left(struct ud_tx *tx)
{
	const uint32_t credit = load_relaxed(&tx->credit), next = tx->front.header.sequence;

	if (tx->multicast)
		return DATAGRAM_MAX_BATCH;
	throttle_earn(&tx->throttle, credit - tx->known_credit);
	tx->known_credit = credit;
	return (int32_t)(credit - next) > 0 ? credit - next : 0;
}

static NOINLINE void hold_back(struct ud_tx *tx, size_t size)
{
	const uint64_t start = clock_now();
	uint64_t waited;

	do {
		ud_share_try_drain(tx->user.share);
		waited = clock_now() - start;
	} while (!credit_left(tx) && throttle_holds(&tx->throttle, size, waited));
	throttle_charge(&tx->throttle, size, waited);
	if (tx->request.stats)
		stats_count_stall(*tx->request.stats, waited);
}

static size_t tx_channel_send(struct tx_channel *base, const struct datagram *datagrams,
			      size_t count)
{
	struct ud_tx *tx = tx_of(base);
	size_t taken = 0;

	while (taken < count) {
		const size_t left = count - taken;
		const size_t run =
			likely(left == 1) ? 1 : min_size(left, max_u64(credit_left(tx), 1));
		const size_t sent = send_some(tx, datagrams + taken, run);

		taken += sent;
		if (sent < run)
			break;
		if (!credit_left(tx))
			hold_back(tx, datagrams[taken - 1].size);
	}
	return taken;
}

static void tx_channel_bypass(struct tx_channel *base)
{
	struct ud_tx *tx = tx_of(base);

	lock_take(&tx->user.share->send_lock);
	give_way(tx);
	lock_drop(&tx->user.share->send_lock);
}

static void close_one(struct ud_tx *tx)
{
	lock_take(&tx->user.share->send_lock);
	release(tx, REASON_SHUTDOWN);
	if (tx->target.ah)
		ud_port_flush(tx->user.ud_port);
	lock_drop(&tx->user.share->send_lock);
	ud_request_close(&tx->setup);
}

static void tx_channel_close(struct tx_channel *base)
{
	struct ud_tx *tx = tx_of(base), *successor = tx->successor;

	close_one(tx);
	if (successor)
		close_one(successor);
}

static const struct tx_channel_ops tx_channel_ops = { .state = tx_channel_state,
						      .send = tx_channel_send,
						      .bypass = tx_channel_bypass,
						      .follow = tx_channel_follow,
						      .close = tx_channel_close };

bool tx_channel_receive(const struct receipt *receipt)
{
	const struct ud_header *header = &receipt->packet.header;
	struct token_entry *entry =
		token_find(&receipt->ud_port->share->tx_channels, header->token);
	struct ud_tx *tx;
	bool genuine;

	if (!entry)
		return ud_token_is_retired(receipt->ud_port->share, header->token);
	tx = container_of(entry, struct ud_tx, entry);
	lock_take(&receipt->ud_port->share->send_lock);
	genuine = receipt->ud_port == tx->user.ud_port &&
		  receipt_is_from_qp(receipt, tx->target.qp_num) &&
		  receipt_is_from(receipt, &tx->request.flow.remote) &&
		  header->stamp <= tx->ask_time;
	if (genuine && header->kind == UD_REVOKE) {
		release(tx, REASON_PEER_LEFT);
	} else if (genuine && header->kind == UD_CREDIT) {
		if ((int32_t)(header->sequence - load_relaxed(&tx->credit)) > 0)
			store_relaxed(&tx->credit, header->sequence);
	} else if (genuine) {
		/* Counted from the question, so that no delay can stretch it. */
		tx->lease_until = max_u64(tx->lease_until, header->stamp + DATAGRAM_LEASE);
		tx->heard_time = clock_now();
		store_relaxed(&tx->is_redirected, header->flags & UD_MOVED);
	}
	lock_drop(&receipt->ud_port->share->send_lock);
	return genuine;
}

static void retire(struct ud_tx *tx, enum reason reason)
{
	struct ibv_ah *ah = tx->target.ah;

	lock_take(&tx->user.share->receive_lock);
	if (token_remove(&tx->user.share->tx_channels, &tx->entry))
		ud_retire_token(tx->user.share, tx->front.header.token);
	lock_drop(&tx->user.share->receive_lock);
	lock_take(&tx->user.share->send_lock);
	release(tx, reason);
	if (ah)
		ud_port_flush(tx->user.ud_port);
	tx->target.ah = NULL;
	lock_drop(&tx->user.share->send_lock);
	if (ah)
		verbs.destroy_ah(ah);
	if (tx->joined)
		group_leave(tx->id, &tx->request.flow.remote);
	fabric_destroy_id(&tx->id);
	ud_port_leave(&tx->user);
	tx_channel_count--;
	ud_request_retire(&tx->setup, reason);
}

static void ud_port_lost(struct ud_port_user *user, enum reason reason)
{
	retire(container_of(user, struct ud_tx, user), reason);
}

enum reason tx_channel_connect(struct ud_tx *tx, const struct ibv_ah_attr *path, uint32_t qp_num,
			       uint32_t mtu, uint64_t token)
{
	const int traffic_class = fabric_traffic_class(tx->request.traffic_class);
	struct ibv_ah_attr address = *path;
	struct ibv_ah *ah;

	fabric_mark(&address, traffic_class);
	/* On Ethernet it is the IP header's, which routers count down as they do the kernel's. */
	if (tx->multicast || (tx->user.ud_port->ethernet && tx->request.hop_limit))
		address.grh.hop_limit = tx->request.hop_limit;
	else if (tx->request.hop_limit && tx->request.hop_limit < address.grh.hop_limit)
		address.grh.hop_limit = tx->request.hop_limit;
	ah = verbs.create_ah(tx->user.ud_port->qp.pd, &address);
	if (!ah)
		return REASON_NO_ROUTE;
	lock_take(&tx->user.share->receive_lock);
	if (!tx->multicast)
		token_add(&tx->user.share->tx_channels, &tx->entry, token);
	lock_take(&tx->user.share->send_lock);
	tx->target = (struct target){ ah, qp_num, (uint32_t)min_u64(mtu, tx->user.ud_port->mtu) };
	tx->front.header = ud_header_for(tx->multicast ? UD_GROUP_DATA : UD_DATA, token);
	tx->front.header.hop_limit = tx->request.hop_limit;
	tx->front.header.stride =
		(uint16_t)(tx->target.mtu -
			   (tx->multicast ? sizeof(tx->front) : sizeof(struct ud_header)));
	tx->heard_time = tx->send_time = clock_now();
	tx->lease_until = tx->multicast ? FOREVER : 0;
	lock_drop(&tx->user.share->send_lock);
	lock_drop(&tx->user.share->receive_lock);
	worker_post(&tx->setup.job, 0);
	return REASON_NONE;
}

static enum reason renew(struct ud_tx *tx)
{
	enum reason reason = REASON_NONE;
	uint64_t now;

	ud_share_drain(tx->user.share);
	lock_take(&tx->user.share->send_lock);
	now = clock_now();
	/* Up to the last question, since a pause of this process is not the receiver's silence. */
	if (tx->ask_time > tx->heard_time + max_u64(rdma_timeout(), DATAGRAM_LEASE)) {
		reason = REASON_NO_ANSWER;
	} else if (now > tx->send_time + IDLE_TIME) {
		reason = REASON_IDLE;
	} else if (!ud_request_has_ended(&tx->setup)) {
		tx->ask_time = now;
		tell(tx, UD_RENEW);
	}
	lock_drop(&tx->user.share->send_lock);
	/* On a grid, so that one waking serves all tx channels. */
	worker_post(&tx->setup.job, now - now % RENEW_INTERVAL + RENEW_INTERVAL);
	return reason;
}

static enum reason step(struct ud_tx *tx)
{
	enum reason reason;

	if (ud_request_has_ended(&tx->setup))
		return ud_request_state(&tx->setup);
	if (tx->target.ah)
		return tx->multicast ? REASON_NONE : renew(tx);
	reason = ud_request_prepare();
	if (reason)
		return reason;
	return tx->multicast ? group_tx_step(tx) : lookup_step(tx);
}

static void run(struct job *job)
{
	struct ud_tx *tx = container_of(job, struct ud_tx, setup.job);
	const enum reason reason = step(tx);

	if (reason)
		retire(tx, reason);
}

static void take_event(struct fabric_client *client, const struct fabric_event *event)
{
	struct ud_tx *tx = container_of(client, struct ud_tx, client);
	const enum reason reason =
		tx->multicast ? group_tx_event(tx, event) : lookup_event(tx, event);

	if (reason)
		retire(tx, reason);
}

enum reason tx_channel_create(const struct tx_channel_request *request, struct ud_share *share,
			      struct ud_tx **result)
{
	struct ud_tx *tx;
	enum reason reason;

	if (load_relaxed(&tx_channel_count) >= config.rdma.max_links)
		return REASON_NO_QUEUE_PAIRS;
	tx = share ? pool_alloc(&tx_pool) : NULL;
	if (!tx)
		return REASON_NO_MEMORY;
	*tx = (struct ud_tx){ .tx = { &tx_channel_ops },
			      .request = *request,
			      .multicast = group_is_address(&request->flow.remote),
			      .user = { .share = share, .lost = ud_port_lost },
			      .client.event = take_event,
			      .hindrance = REASON_NO_ANSWER };
	tx_channel_count++;
	reason = ud_request_start(&tx->setup, &tx_pool, tx, run);
	if (reason == REASON_OFFERED)
		*result = tx;
	else
		tx_channel_count--;
	return reason;
}

enum reason ud_look_up(const struct tx_channel_request *request, struct tx_channel **result)
{
	struct ud_tx *tx = NULL;
	enum reason reason;

	if (endpoint_is_loopback(&request->flow.local))
		return REASON_NO_DEVICE;
	if (backoff_applies(&request->flow.remote, clock_now()))
		return REASON_LINK_FAILED;
	reason = tx_channel_create(request, ud_share_of(home_of_thread()), &tx);
	if (tx)
		*result = &tx->tx;
	return reason;
}

static void reset_in_child(void)
{
	tx_channel_count = 0;
}
AT_FORK(reset_in_child);
