/* A receiver's record of one admitted sender, and the leases that it grants it. */
#include <ifaddrs.h>
#include <net/if.h>
#include <string.h>

#include "base/at_fork.h"
#include "base/fd_thread.h"
#include "base/sys.h"
#include "session/proof.h"
#include "transport/rdma/ud/ud.h"

/* A sender that has not asked for a lease for this long, and for rdma.timeout, is gone. */
#define SILENCE (2 * SECOND)
/* The senders together get this share of the UD port's receives, but each this many packets. */
#define CREDIT_SHARE 4
#define LEAST_CREDIT 16
/* How long a route waits for the RELEASE of the one before it, which may have been lost. */
#define HANDOVER_TIME (20 * MILLISECOND)

enum stage {
	STAGE_ASKING, /* it has sent nothing but RENEW */
	STAGE_SENDING,
	STAGE_OVERTAKEN /* by its sender's next route */
};

/* Those of two threads lie side by side in the pool. */
struct peer {
	alignas(CACHE_LINE) struct ud_port_user user;
	struct job job;
	struct inflow inflow;
	uint32_t cookie;
	uint8_t service_level;

	/* The rest is under the receive lock. */
	struct token_entry entry;
	struct list node;
	struct ud_rx *rx; /* NULL once that is closed */
	struct numbering numbering;
	/* The address handle is made from the sender's first packet. */
	struct target target;
	struct ibv_wc completion;
	struct ibv_grh grh;
	uint64_t stamp, heard_time, lease_until;
	uint32_t credit, next_credit; /* sequence numbers: as last given, and when to give more */
	bool asking, revoked, released;
	enum stage stage;
};

static struct pool peer_pool = POOL_INIT(struct peer);
static _Atomic uint32_t peer_count;

/* Needs the receive lock. */
static void tell(const struct peer *peer, enum ud_kind kind, uint64_t stamp)
{
	struct ud_header header = ud_header_for(kind, peer->entry.key);

	if (!peer->target.ah)
		return;
	header.sequence = peer->credit;
	header.stamp = stamp;
	header.flags = peer->rx && peer->rx->has_moved ? UD_MOVED : 0;
	lock_take(&peer->user.share->send_lock);
	ud_port_tell(peer->user.ud_port, &peer->target, &header, false);
	lock_drop(&peer->user.share->send_lock);
}

static void destroy(struct peer *peer)
{
	lock_take(&peer->user.share->receive_lock);
	if (!peer->released)
		rx_channel_note_bypass(peer->rx);
	token_remove(&peer->user.share->peers, &peer->entry);
	ud_retire_token(peer->user.share, peer->entry.key);
	assembly_drop(&peer->user.share->assembly, &peer->numbering);
	list_remove(&peer->node);
	lock_drop(&peer->user.share->receive_lock);
	if (peer->target.ah) {
		lock_take(&peer->user.share->send_lock);
		ud_port_flush(peer->user.ud_port);
		lock_drop(&peer->user.share->send_lock);
		verbs.destroy_ah(peer->target.ah);
	}
	worker_cancel(&peer->job);
	ud_port_leave(&peer->user);
	pool_free(&peer_pool, peer);
	peer_count--;
}

static void ud_port_lost(struct ud_port_user *user, enum reason reason)
{
	(void)reason;
	destroy(container_of(user, struct peer, user));
}

/* The way back, with the traffic class that the sender's packet came with. */
static struct ibv_ah *make_address(struct peer *peer)
{
	const struct ud_port *ud_port = peer->user.ud_port;
	struct ibv_wc completion = peer->completion;

	/* There, devices put the kind of packet in its place. */
	if (ud_port->ethernet)
		completion.sl = peer->service_level;
	if (config.rdma.service_level >= 0)
		completion.sl = (uint8_t)config.rdma.service_level;
	return verbs.create_ah_from_wc(ud_port->qp.pd, &completion, &peer->grh, ud_port->user.port);
}

static void grant(struct peer *peer, struct ud_rx *rx)
{
	struct ibv_ah *ah = peer->target.ah;
	const bool admitted = rx && !rx_channel_admits(rx, &peer->inflow.arrival.flow);

	if (!ah)
		ah = make_address(peer);
	lock_take(&peer->user.share->receive_lock);
	peer->target.ah = ah;
	peer->asking = false;
	peer->revoked |= !admitted;
	if (!peer->revoked)
		peer->lease_until = clock_now() + DATAGRAM_LEASE;
	tell(peer, peer->revoked ? UD_REVOKE : UD_GRANT, peer->stamp);
	lock_drop(&peer->user.share->receive_lock);
}

static void run(struct job *job)
{
	struct peer *peer = container_of(job, struct peer, job);
	const uint64_t now = clock_now();
	struct ud_rx *rx;
	uint64_t expiry;
	bool asking;

	/* If this process was stopped, the sender has not been silent. */
	ud_share_drain(peer->user.share);
	lock_take(&peer->user.share->receive_lock);
	expiry = peer->released ? 0 : peer->heard_time + SILENCE + rdma_timeout();
	asking = peer->asking;
	/* One that has not ended is not freed before this thread retires it. */
	rx = peer->rx && !ud_request_has_ended(&peer->rx->setup) ? peer->rx : NULL;
	lock_drop(&peer->user.share->receive_lock);
	if (now >= expiry) {
		destroy(peer);
		return;
	}
	worker_post(job, expiry);
	if (asking)
		grant(peer, rx);
}

/* Notes the index of the interface that has an arrival's local address, or 0. */
static void find_interface(void *argument)
{
	struct arrival *arrival = argument;
	const struct endpoint *local = &arrival->flow.local;
	struct ifaddrs *all;
	int index = 0;

	if (getifaddrs(&all))
		return;
	for (const struct ifaddrs *one = all; one && !index; one = one->ifa_next) {
		struct endpoint found;

		if (one->ifa_addr &&
		    endpoint_from_sockaddr(&found, one->ifa_addr, sizeof(struct sockaddr_in6)) &&
		    !memcmp(found.address, local->address, sizeof(found.address)))
			index = (int)if_nametoindex(one->ifa_name);
	}
	freeifaddrs(all);
	arrival->interface = index;
}

enum reason peer_admit(struct ud_rx *rx, struct rdma_cm_id *id, struct ud_lookup *lookup)
{
	const struct ud_greeting *question = &lookup->question;
	struct ud_greeting *answer = &lookup->answer;
	struct peer *peer;
	enum reason reason = proof_make_nonce(answer->nonce, sizeof(answer->nonce));

	if (reason)
		return reason;
	peer = peer_count < config.rdma.max_links ? pool_alloc(&peer_pool) : NULL;
	if (!peer)
		return REASON_NO_MEMORY;
	*peer = (struct peer){ .user = { .share = rx->share, .lost = ud_port_lost },
			       .service_level = question->service_level % 16,
			       .cookie = question->cookie,
			       .job.run = run,
			       .inflow.arrival.flow = { question->destination, question->source },
			       .numbering.known = true,
			       .target.qp_num = question->qp_num };
	fd_thread_run(find_interface, &peer->inflow.arrival);
	reason = ud_port_use(&peer->user, id);
	if (reason) {
		pool_free(&peer_pool, peer);
		return reason;
	}
	peer_count++;
	answer->qp_num = peer->user.ud_port->qp.handle->qp_num;
	answer->mtu = peer->user.ud_port->mtu;
	ud_sign_answer(lookup);
	peer->heard_time = clock_now();
	lock_take(&peer->user.share->receive_lock);
	token_add(&peer->user.share->peers, &peer->entry, ud_route_token(lookup));
	if (rx->sink) {
		peer->rx = rx;
		list_append(&rx->peers, &peer->node);
	}
	lock_drop(&peer->user.share->receive_lock);
	worker_post(&peer->job, peer->heard_time + SILENCE);
	return REASON_NONE;
}

/* Lets the sender go on at full speed, unless the socket's reader lags. */
static NOINLINE void give_credit(struct peer *peer, const struct ud_header *header)
{
	struct sink *sink = peer->rx->sink;
	const uint32_t senders = (uint32_t)max_u64(peer_count, 1), next = header->sequence + 1;
	const uint32_t fragments = ud_fragment_count(header);
	const uint32_t room = sink->room(sink, header->size);
	const uint64_t share =
		min_u64(room, peer->user.ud_port->receive_depth / CREDIT_SHARE / fragments) /
		senders;
	const uint32_t window = (uint32_t)max_u64(share, LEAST_CREDIT / fragments + 1);

	if (!room)
		return;
	peer->credit = next + window;
	peer->next_credit = next + (window - 1) / 2;
	tell(peer, UD_CREDIT, 0);
}

static void take_data(struct peer *peer, const struct receipt *receipt)
{
	const struct ud_header *header = &receipt->packet.header;
	const uint8_t *bytes = receipt_assemble(receipt, &peer->numbering);

	if (!bytes)
		return;
	rx_channel_deliver(peer->rx, &peer->inflow, receipt, bytes,
			   numbering_take(&peer->numbering, header->sequence));
	if ((int32_t)(header->sequence - peer->next_credit) >= 0)
		give_credit(peer, header);
}

/* No datagram before that number is to come any more. */
static void count_lost(struct peer *peer, uint32_t number)
{
	const uint32_t lost = numbering_reach(&peer->numbering, number);

	if (lost && peer->rx)
		peer->rx->sink->overflowed(peer->rx->sink, lost);
}

static NOINLINE void take_request(struct peer *peer, const struct receipt *receipt)
{
	const struct ud_header *header = &receipt->packet.header;

	count_lost(peer, header->sequence);
	if (header->kind != UD_RENEW && !(header->flags & UD_MOVED))
		rx_channel_note_bypass(peer->rx);
	if (header->kind == UD_PAUSE)
		return;
	if (header->kind == UD_RELEASE) {
		peer->released = true;
	} else {
		/* The worker reads these without the lock, while it is asked. */
		if (!peer->asking) {
			peer->completion = *receipt->completion;
			memcpy(&peer->grh, receipt->grh, sizeof(peer->grh));
		}
		peer->asking = true;
		peer->stamp = header->stamp;
		peer->heard_time = clock_now();
	}
	worker_post(&peer->job, 0);
}

/* Needs the receive lock. Whether its sender still has a route there, which it `overtakes`. */
static bool has_route(const struct peer *later, const struct ud_rx *rx, bool overtakes)
{
	const struct flow *flow = &later->inflow.arrival.flow;
	bool has = false;

	list_for_each(node, &rx->peers) {
		struct peer *peer = container_of(node, struct peer, node);

		if (peer->released || peer->cookie != later->cookie ||
		    memcmp(&peer->inflow.arrival.flow, flow, sizeof(*flow)))
			continue;
		if (overtakes)
			peer->stage = STAGE_OVERTAKEN;
		has = true;
	}
	return has;
}

/* What its sender sent to the former queue pair comes first, unless this route was never used. */
static void begin(struct peer *peer, bool is_ending)
{
	const struct ud_rx *former = peer->rx ? peer->rx->former : NULL;
	const uint64_t deadline = clock_now() + HANDOVER_TIME;

	peer->stage = STAGE_SENDING;
	for (bool waits = former; waits;) {
		const bool is_late = clock_now() >= deadline;

		lock_take(&former->share->receive_lock);
		ud_share_deliver(former->share);
		waits = !is_ending && has_route(peer, former, is_late) && !is_late;
		lock_drop(&former->share->receive_lock);
		if (waits)
			sys_call(SYS_sched_yield);
	}
}

/* Returns false for a datagram that would be out of order, and counts that as lost. */
static NOINLINE bool mind_the_order(struct peer *peer, const struct ud_header *header)
{
	if (peer->stage == STAGE_ASKING && header->kind != UD_RENEW)
		begin(peer, header->kind == UD_RELEASE);
	if (peer->stage != STAGE_OVERTAKEN || header->kind != UD_DATA)
		return true;
	count_lost(peer, header->sequence + 1);
	return false;
}

bool peer_receive(const struct receipt *receipt)
{
	const struct ud_header *header = &receipt->packet.header;
	struct token_entry *entry = token_find(&receipt->ud_port->share->peers, header->token);
	struct peer *peer;

	if (!entry)
		return ud_token_is_retired(receipt->ud_port->share, header->token);
	peer = container_of(entry, struct peer, entry);
	if (receipt->ud_port != peer->user.ud_port ||
	    !receipt_is_from_qp(receipt, peer->target.qp_num) ||
	    !receipt_is_from(receipt, &peer->inflow.arrival.flow.remote))
		return false;
	if (unlikely(peer->stage != STAGE_SENDING) && !mind_the_order(peer, header))
		return true;
	if (header->kind != UD_DATA) {
		take_request(peer, receipt);
		return true;
	}
	if (!peer->lease_until || (header->size > UD_MAX_IPV4_DATAGRAM &&
				   endpoint_is_ipv4(&peer->inflow.arrival.flow.remote)))
		return false;
	if (peer->rx)
		take_data(peer, receipt);
	return true;
}

uint64_t peers_revoke(struct ud_rx *rx, bool again)
{
	uint64_t until = 0;

	list_for_each(node, &rx->peers) {
		struct peer *peer = container_of(node, struct peer, node);

		if (peer->released)
			continue;
		if (again || !peer->revoked)
			tell(peer, UD_REVOKE, 0);
		peer->revoked = true;
		until = max_u64(until, peer->lease_until);
	}
	return until;
}

void peers_detach(struct ud_rx *rx)
{
	peers_revoke(rx, false);
	list_for_each_safe(node, &rx->peers) {
		container_of(node, struct peer, node)->rx = NULL;
		list_remove(node);
	}
}

static void reset_in_child(void)
{
	peer_count = 0;
}
AT_FORK(reset_in_child);
