/* Sending to one destination, and keeping its lease. */
#include "base/sys.h"
#include "transport/rdma/backoff.h"
#include "transport/rdma/ud/ud.h"

/* Three renewals in a row can be lost before the lease lapses. */
#define RENEW_INTERVAL (DATAGRAM_LEASE / 5)
#define IDLE_TIME (10 * SECOND)
/* A NIC is quicker than two kernels, so the last datagram on the kernel gets a head start. */
#define HEAD_START (200 * MICROSECOND)

static struct pool outlet_pool = POOL_INIT(struct ud_outlet);
static struct token_table outlets;
static _Atomic uint32_t outlet_count;

static struct ud_outlet *outlet_of(struct outlet *outlet)
{
	return container_of(outlet, struct ud_outlet, outlet);
}

/* Needs ud_send_lock, as the next three do. */
static bool may_send(const struct ud_outlet *outlet, uint64_t now)
{
	return now < outlet->lease_until && !errand_has_ended(&outlet->errand) &&
	       !load_acquire(&outlet->user.station->failed);
}

static void tell(const struct ud_outlet *outlet, enum ud_kind kind)
{
	struct ud_header header = ud_header_for(kind, outlet->token);

	header.sequence = outlet->sequence;
	header.stamp = outlet->ask_time;
	/* So the first lease proves that the whole path carries packets of the full size. */
	station_tell(outlet->user.station, &outlet->target, &header,
		     kind == UD_RENEW && !outlet->lease_until);
}

static void release(struct ud_outlet *outlet, enum reason reason)
{
	if (outlet->target.ah && !outlet->multicast && !errand_has_ended(&outlet->errand))
		tell(outlet, UD_RELEASE);
	errand_end(&outlet->errand, reason);
}

/* The next datagram goes through the kernel, and must not overtake on the link or in the socket. */
static void give_way(struct ud_outlet *outlet)
{
	if (outlet->flowing && outlet->target.ah) {
		if (!outlet->multicast && !errand_has_ended(&outlet->errand))
			tell(outlet, UD_PAUSE);
		station_flush(outlet->user.station);
	}
	outlet->flowing = false;
	outlet->kernel_time = clock_now();
}

static enum reason outlet_state(struct outlet *base)
{
	struct ud_outlet *outlet = outlet_of(base);
	const uint64_t now = clock_now();
	bool works;

	lock_take(&ud_send_lock);
	works = may_send(outlet, now);
	if (!works)
		give_way(outlet);
	lock_drop(&ud_send_lock);
	if (works)
		return REASON_NONE;
	return errand_has_ended(&outlet->errand) ? errand_state(&outlet->errand) : REASON_OFFERED;
}

/* Needs ud_send_lock. Returns how many were posted whole. */
static size_t post(struct ud_outlet *outlet, const struct datagram *datagrams, size_t count)
{
	struct ud_header header =
		ud_header_for(outlet->multicast ? UD_GROUP_DATA : UD_DATA, outlet->token);
	struct station *station = outlet->user.station;
	uint64_t ends[DATAGRAM_MAX_BATCH];
	size_t taken = 0;

	for (; taken < count; taken++) {
		header.sequence = outlet->sequence + (uint32_t)taken;
		if (!station_queue(station, &outlet->target, header,
				   outlet->multicast ? &outlet->group : NULL, &datagrams[taken]))
			break;
		ends[taken] = station->queued;
	}
	station_push(station);
	while (taken && ends[taken - 1] > station->posted)
		taken--;
	outlet->sequence += (uint32_t)taken;
	return taken;
}

static size_t send_some(struct ud_outlet *outlet, const struct datagram *datagrams, size_t count)
{
	uint64_t now = clock_now();
	size_t taken = 0;

	/* Only the socket's own calls write kernel_time, and they come one at a time. */
	if (count && datagrams->flags & DATAGRAM_AFTER_KERNEL)
		for (; now < outlet->kernel_time + HEAD_START; now = clock_now())
			cpu_relax();
	lock_take(&ud_send_lock);
	if (may_send(outlet, now)) {
		taken = post(outlet, datagrams, count);
		outlet->send_time = now;
	}
	outlet->flowing |= taken != 0;
	if (taken < count)
		give_way(outlet);
	lock_drop(&ud_send_lock);
	return taken;
}

/* How many more datagrams may go without a wait. A group's members give no credit. */
static size_t credit_left(struct ud_outlet *outlet)
{
	const uint32_t credit = load_relaxed(&outlet->credit);

	if (outlet->multicast)
		return DATAGRAM_MAX_BATCH;
	throttle_earn(&outlet->throttle, credit - outlet->known_credit);
	outlet->known_credit = credit;
	return (int32_t)(credit - outlet->sequence) > 0 ? credit - outlet->sequence : 0;
}

static NOINLINE void hold_back(struct ud_outlet *outlet, size_t size)
{
	const uint64_t start = clock_now();
	uint64_t waited;

	do {
		stations_try_drain();
		waited = clock_now() - start;
	} while (!credit_left(outlet) && throttle_holds(&outlet->throttle, size, waited));
	throttle_charge(&outlet->throttle, size, waited);
}

static size_t outlet_send(struct outlet *base, const struct datagram *datagrams, size_t count)
{
	struct ud_outlet *outlet = outlet_of(base);
	size_t taken = 0;

	while (taken < count) {
		const size_t run = min_size(count - taken, max_u64(credit_left(outlet), 1));
		const size_t sent = send_some(outlet, datagrams + taken, run);

		taken += sent;
		if (sent < run)
			break;
		if (!credit_left(outlet))
			hold_back(outlet, datagrams[taken - 1].size);
	}
	return taken;
}

static void outlet_bypass(struct outlet *base)
{
	struct ud_outlet *outlet = outlet_of(base);

	lock_take(&ud_send_lock);
	give_way(outlet);
	lock_drop(&ud_send_lock);
}

static void outlet_close(struct outlet *base)
{
	struct ud_outlet *outlet = outlet_of(base);

	lock_take(&ud_send_lock);
	release(outlet, REASON_SHUTDOWN);
	if (outlet->target.ah)
		station_flush(outlet->user.station);
	lock_drop(&ud_send_lock);
	errand_close(&outlet->errand);
}

static const struct outlet_ops outlet_ops = {
	.state = outlet_state, .send = outlet_send, .bypass = outlet_bypass, .close = outlet_close
};

bool outlet_receive(const struct receipt *receipt)
{
	const struct ud_header *header = &receipt->packet.header;
	struct token_entry *entry = token_find(&outlets, header->token);
	struct ud_outlet *outlet;
	bool genuine;

	if (!entry)
		return ud_token_is_retired(header->token);
	outlet = container_of(entry, struct ud_outlet, entry);
	lock_take(&ud_send_lock);
	genuine = receipt->station == outlet->user.station &&
		  receipt->completion.src_qp == outlet->target.qp_num &&
		  receipt_is_from(receipt, &outlet->request.flow.remote) &&
		  header->stamp <= outlet->ask_time;
	if (genuine && header->kind == UD_REVOKE) {
		release(outlet, REASON_PEER_LEFT);
	} else if (genuine && header->kind == UD_CREDIT) {
		if ((int32_t)(header->sequence - load_relaxed(&outlet->credit)) > 0)
			store_relaxed(&outlet->credit, header->sequence);
	} else if (genuine) {
		/* Counted from the question, so that no delay can stretch it. */
		outlet->lease_until = max_u64(outlet->lease_until, header->stamp + DATAGRAM_LEASE);
		outlet->heard_time = clock_now();
	}
	lock_drop(&ud_send_lock);
	return genuine;
}

static void retire(struct ud_outlet *outlet, enum reason reason)
{
	struct ibv_ah *ah = outlet->target.ah;

	lock_take(&ud_receive_lock);
	if (token_remove(&outlets, &outlet->entry))
		ud_retire_token(outlet->token);
	lock_drop(&ud_receive_lock);
	lock_take(&ud_send_lock);
	release(outlet, reason);
	if (ah)
		station_flush(outlet->user.station);
	outlet->target.ah = NULL;
	lock_drop(&ud_send_lock);
	if (ah)
		verbs.destroy_ah(ah);
	if (outlet->joined)
		group_leave(outlet->id, &outlet->request.flow.remote);
	fabric_destroy_id(&outlet->id);
	station_leave(&outlet->user);
	outlet_count--;
	errand_retire(&outlet->errand, reason);
}

static void station_lost(struct station_user *user, enum reason reason)
{
	retire(container_of(user, struct ud_outlet, user), reason);
}

enum reason outlet_connect(struct ud_outlet *outlet, const struct fabric_event *event, uint32_t mtu,
			   uint64_t token)
{
	const int traffic_class = fabric_traffic_class(outlet->request.traffic_class);
	struct ibv_ah_attr address = event->address;
	struct ibv_ah *ah;

	fabric_mark(&address, traffic_class);
	if (outlet->multicast)
		address.grh.hop_limit = outlet->request.hop_limit;
	else if (outlet->request.hop_limit && outlet->request.hop_limit < address.grh.hop_limit)
		address.grh.hop_limit = outlet->request.hop_limit;
	ah = verbs.create_ah(outlet->user.station->pd, &address);
	if (!ah)
		return REASON_NO_ROUTE;
	lock_take(&ud_receive_lock);
	if (!outlet->multicast)
		token_add(&outlets, &outlet->entry, token);
	lock_take(&ud_send_lock);
	outlet->target = (struct target){ ah, event->qp_num,
					  (uint32_t)min_u64(mtu, outlet->user.station->mtu) };
	outlet->token = token;
	outlet->heard_time = outlet->send_time = clock_now();
	outlet->lease_until = outlet->multicast ? FOREVER : 0;
	lock_drop(&ud_send_lock);
	lock_drop(&ud_receive_lock);
	worker_post(&outlet->errand.job, 0);
	return REASON_NONE;
}

static enum reason renew(struct ud_outlet *outlet)
{
	enum reason reason = REASON_NONE;
	uint64_t now;

	stations_drain();
	lock_take(&ud_send_lock);
	now = clock_now();
	/* Up to the last question, since a pause of this process is not the receiver's silence. */
	if (outlet->ask_time > outlet->heard_time + max_u64(config.rdma.timeout, DATAGRAM_LEASE)) {
		reason = REASON_NO_ANSWER;
	} else if (now > outlet->send_time + IDLE_TIME) {
		reason = REASON_IDLE;
	} else if (!errand_has_ended(&outlet->errand)) {
		outlet->ask_time = now;
		tell(outlet, UD_RENEW);
	}
	lock_drop(&ud_send_lock);
	/* On a grid, so that one waking serves all outlets. */
	worker_post(&outlet->errand.job, now - now % RENEW_INTERVAL + RENEW_INTERVAL);
	return reason;
}

static enum reason step(struct ud_outlet *outlet)
{
	enum reason reason;

	if (errand_has_ended(&outlet->errand))
		return errand_state(&outlet->errand);
	if (outlet->target.ah)
		return outlet->multicast ? REASON_NONE : renew(outlet);
	reason = errand_prepare();
	if (reason)
		return reason;
	return outlet->multicast ? group_outlet_step(outlet) : lookup_step(outlet);
}

static void run(struct job *job)
{
	struct ud_outlet *outlet = container_of(job, struct ud_outlet, errand.job);
	const enum reason reason = step(outlet);

	if (reason)
		retire(outlet, reason);
}

static void take_event(struct fabric_client *client, const struct fabric_event *event)
{
	struct ud_outlet *outlet = container_of(client, struct ud_outlet, client);
	const enum reason reason =
		outlet->multicast ? group_outlet_event(outlet, event) : lookup_event(outlet, event);

	if (reason)
		retire(outlet, reason);
}

enum reason ud_look_up(const struct outlet_request *request, struct outlet **result)
{
	struct ud_outlet *outlet;
	enum reason reason;

	if (endpoint_is_loopback(&request->flow.local))
		return REASON_NO_DEVICE;
	if (backoff_applies(&request->flow.remote, clock_now()))
		return REASON_LINK_FAILED;
	if (load_relaxed(&outlet_count) >= config.rdma.max_links)
		return REASON_NO_QUEUE_PAIRS;
	outlet = pool_alloc(&outlet_pool);
	if (!outlet)
		return REASON_NO_MEMORY;
	*outlet = (struct ud_outlet){ .outlet = { &outlet_ops, PATH_RDMA },
				      .request = *request,
				      .multicast = group_is_address(&request->flow.remote),
				      .user.lost = station_lost,
				      .client.event = take_event,
				      .hindrance = REASON_NO_ANSWER };
	outlet_count++;
	reason = errand_start(&outlet->errand, &outlet_pool, outlet, run);
	if (reason == REASON_OFFERED)
		*result = &outlet->outlet;
	else
		outlet_count--;
	return reason;
}

void outlets_forget(void)
{
	outlets = (struct token_table){ 0 };
	outlet_count = 0;
}
