/*
 * Multicast: joining through the connection manager, sending to a group, and hearing its senders.
 */
#include <string.h>

#include "base/at_fork.h"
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

/* All under ud_receive_lock. */
static struct pool speaker_pool = POOL_INIT(struct speaker);
static struct token_table speakers;
static struct list speakers_by_age = LIST_INIT(speakers_by_age);
static uint32_t speaker_count;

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

enum reason group_tx_event(struct ud_tx *tx, const struct fabric_event *event)
{
	const struct flow *flow = &tx->request.flow;
	struct ud_group *group = &tx->group;
	enum reason reason;

	if (event->type == RDMA_CM_EVENT_MULTICAST_ERROR)
		return tx->target.ah ? REASON_JOIN_FAILED : join_as_sender(tx);
	if (event->type != RDMA_CM_EVENT_MULTICAST_JOIN || tx->target.ah)
		return REASON_DEVICE_LOST;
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
	assembly_drop(&ud_assembly, &speaker->numbering);
	token_remove(&speakers, &speaker->entry);
	list_remove(&speaker->node);
	pool_free(&speaker_pool, speaker);
	speaker_count--;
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
	if (speaker_count == MAX_SPEAKERS)
		drop_speaker(container_of(speakers_by_age.next, struct speaker, node));
	speaker = pool_alloc(&speaker_pool);
	if (!speaker)
		return NULL;
	*speaker = (struct speaker){ .ud_port = receipt->ud_port, .group = *group, .flow = flow };
	token_add(&speakers, &speaker->entry, receipt->packet.header.token);
	speaker_count++;
	return speaker;
}

/* NULL for a forgery. */
static struct speaker *find_speaker(const struct receipt *receipt)
{
	token_for_each(entry, &speakers, receipt->packet.header.token) {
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
	list_append(&speakers_by_age, &speaker->node);
	bytes = assembly_add(&ud_assembly, &speaker->numbering, &receipt->packet, clock_coarse());
	if (bytes)
		members_deliver(
			receipt, &speaker->flow, bytes,
			numbering_take(&speaker->numbering, receipt->packet.header.sequence));
	return true;
}

void group_drop_senders(const struct ud_port *ud_port, const struct endpoint *group)
{
	lock_take(&ud_receive_lock);
	list_for_each_safe(node, &speakers_by_age) {
		struct speaker *speaker = container_of(node, struct speaker, node);

		if (speaker->ud_port == ud_port &&
		    !memcmp(speaker->flow.local.address, group->address, sizeof(group->address)))
			drop_speaker(speaker);
	}
	lock_drop(&ud_receive_lock);
}

static void reset_in_child(void)
{
	speakers = (struct token_table){ 0 };
	list_init(&speakers_by_age);
	speaker_count = 0;
}
AT_FORK(reset_in_child);
