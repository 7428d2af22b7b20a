/*
 * Multicast: joining through the connection manager, sending to a group, and hearing its senders.
 */
#include <string.h>

#include "session/proof.h"
#include "transport/rdma/ud/ud.h"

/* Beyond this the one that has been silent longest is forgotten, and with it only its gaps. */
#define MAX_SPEAKERS 4096
#define JOIN_TIME (3 * SECOND)

/* A sender that has been heard in a group. */
struct speaker {
	struct token_entry entry;
	struct list node;
	const struct ud_port *ud_port;
	struct ud_group group;
	struct flow flow;
	struct numbering numbering;
};

static struct pool speaker_pool = POOL_INIT(struct speaker);

bool group_is_address(const struct endpoint *endpoint)
{
	return endpoint_is_ipv4(endpoint) ? endpoint->address[12] >> 4 == 0xe
					  : endpoint->address[0] == 0xff;
}

bool group_join(struct rdma_cm_id *id, const struct endpoint *group, uint32_t flags)
{
	struct sockaddr_storage address = fabric_address(group, 0, 0);
	struct rdma_cm_join_mc_attr_ex request = { .comp_mask = RDMA_CM_JOIN_MC_ATTR_ADDRESS |
								RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
						   .join_flags = flags,
						   .addr = (struct sockaddr *)&address };

	/* Linux has no IPv6 groups for RoCE v2, so the packet format has no room for them. */
	return endpoint_is_ipv4(group) && !cm.join_multicast_ex(id, &request, NULL);
}

void group_leave(struct rdma_cm_id *id, const struct endpoint *group)
{
	struct sockaddr_storage address = fabric_address(group, 0, 0);

	cm.leave_multicast(id, (struct sockaddr *)&address);
}

/* Some subnet managers know only full members. Unattached, we hear nothing as one either. */
static enum reason join_as_sender(struct ud_tx *tx)
{
	const struct tx_channel_request *request = &tx->request;

	if (tx->joined)
		group_leave(tx->id, &request->flow.remote);
	tx->joined = tx->attempts < 2 &&
		     group_join(tx->id, &request->flow.remote,
				tx->attempts ? RDMA_MC_JOIN_FLAG_FULLMEMBER
					     : RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);
	tx->attempts++;
	return tx->joined ? REASON_NONE : REASON_JOIN_FAILED;
}

enum reason group_tx_step(struct ud_tx *tx)
{
	const struct tx_channel_request *request = &tx->request;
	enum reason reason;

	/* The job runs a second time only at the deadline. */
	if (tx->id)
		return REASON_JOIN_FAILED;
	reason = ud_port_bind(&tx->user, &tx->client, &request->flow.local, request->interface,
			      &tx->id);
	if (reason)
		return reason;
	worker_post(&tx->setup.job, clock_now() + JOIN_TIME);
	return join_as_sender(tx);
}

/* bnxt_re and erdma cannot attach, and members whose devices are like ours could not follow. */
static bool can_attach(struct ud_port *ud_port, const struct ibv_ah_attr *address,
		       const struct endpoint *group)
{
	if (!ud_port->can_attach &&
	    !verbs.attach_mcast(ud_port->qp.handle, &address->grh.dgid, address->dlid)) {
		verbs.detach_mcast(ud_port->qp.handle, &address->grh.dgid, address->dlid);
		ud_share_drain(ud_port->share);
		group_drop_senders(ud_port, group);
		ud_port->can_attach = true;
	}
	return ud_port->can_attach;
}

enum reason group_tx_event(struct ud_tx *tx, const struct fabric_event *event)
{
	const struct flow *flow = &tx->request.flow;
	struct ud_group *group = &tx->front.group;
	enum reason reason;

	if (event->type == RDMA_CM_EVENT_MULTICAST_ERROR)
		return tx->target.ah ? REASON_JOIN_FAILED : join_as_sender(tx);
	if (event->type != RDMA_CM_EVENT_MULTICAST_JOIN || tx->target.ah)
		return REASON_DEVICE_LOST;
	/* RoCE v1 has other addresses for groups, which no member's socket has joined. */
	if ((tx->user.ud_port->ethernet &&
	     memcmp(&event->address.grh.dgid, flow->remote.address, sizeof(union ibv_gid))) ||
	    !can_attach(tx->user.ud_port, &event->address, &flow->remote))
		return REASON_JOIN_FAILED;
	memcpy(&group->group, flow->remote.address + 12, sizeof(group->group));
	memcpy(&group->source, flow->local.address + 12, sizeof(group->source));
	group->group_port = flow->remote.port;
	group->source_port = flow->local.port;
	reason = proof_make_nonce(&group->nonce, sizeof(group->nonce));
	return reason ? reason : tx_channel_connect(tx, event, UD_GROUP_MTU, ud_group_token(group));
}

static struct endpoint endpoint_of(uint32_t address, uint16_t port)
{
	const struct sockaddr_in ipv4 = { .sin_family = AF_INET,
					  .sin_port = port,
					  .sin_addr.s_addr = address };
	struct endpoint endpoint;

	endpoint_from_sockaddr(&endpoint, (const struct sockaddr *)&ipv4, sizeof(ipv4));
	return endpoint;
}

static void drop_speaker(struct speaker *speaker)
{
	struct ud_share *share = speaker->ud_port->share;

	assembly_drop(&share->assembly, &speaker->numbering);
	token_remove(&share->speakers, &speaker->entry);
	list_remove(&speaker->node);
	pool_free(&speaker_pool, speaker);
	share->speaker_count--;
}

static struct speaker *add_speaker(const struct receipt *receipt)
{
	const struct ud_group *group = &receipt->packet.group;
	const struct flow flow = { endpoint_of(group->group, group->group_port),
				   endpoint_of(group->source, group->source_port) };
	struct speaker *speaker;

	if (!group_is_address(&flow.local) || !receipt_is_from(receipt, &flow.remote) ||
	    ud_group_token(group) != receipt->packet.header.token)
		return NULL;
	if (receipt->ud_port->share->speaker_count == MAX_SPEAKERS)
		drop_speaker(container_of(receipt->ud_port->share->speakers_by_age.next,
					  struct speaker, node));
	speaker = pool_alloc(&speaker_pool);
	if (!speaker)
		return NULL;
	*speaker = (struct speaker){ .ud_port = receipt->ud_port, .group = *group, .flow = flow };
	token_add(&receipt->ud_port->share->speakers, &speaker->entry,
		  receipt->packet.header.token);
	receipt->ud_port->share->speaker_count++;
	return speaker;
}

/* NULL for a forgery. */
static struct speaker *find_speaker(const struct receipt *receipt)
{
	token_for_each(entry, &receipt->ud_port->share->speakers, receipt->packet.header.token) {
		struct speaker *speaker = container_of(entry, struct speaker, entry);

		if (speaker->ud_port == receipt->ud_port &&
		    !memcmp(&speaker->group, &receipt->packet.group, sizeof(speaker->group)))
			return receipt_is_from(receipt, &speaker->flow.remote) ? speaker : NULL;
	}
	return add_speaker(receipt);
}

bool group_receive(const struct receipt *receipt)
{
	struct speaker *speaker;
	const uint8_t *bytes;

	if (!receipt_is_to_group(receipt))
		return false;
	speaker = find_speaker(receipt);
	if (!speaker)
		return false;
	list_remove(&speaker->node);
	list_append(&receipt->ud_port->share->speakers_by_age, &speaker->node);
	bytes = receipt_assemble(receipt, &speaker->numbering);
	if (bytes)
		members_deliver(
			receipt, &speaker->flow, bytes,
			numbering_take(&speaker->numbering, receipt->packet.header.sequence));
	return true;
}

void group_drop_senders(const struct ud_port *ud_port, const struct endpoint *group)
{
	lock_take(&ud_port->share->receive_lock);
	list_for_each_safe(node, &ud_port->share->speakers_by_age) {
		struct speaker *speaker = container_of(node, struct speaker, node);

		if (speaker->ud_port == ud_port &&
		    !memcmp(speaker->flow.local.address, group->address, sizeof(group->address)))
			drop_speaker(speaker);
	}
	lock_drop(&ud_port->share->receive_lock);
}
