/* Multicast: joining through the connection manager, and sending to a group. */
#include <string.h>

#include "session/proof.h"
#include "transport/rdma/ud/ud.h"

#define JOIN_TIME (3 * SECOND)
#define MULTICAST_QP UINT32_C(0xffffff)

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

static enum reason connect_sender(struct ud_tx *tx, const struct ibv_ah_attr *address)
{
	const struct flow *flow = &tx->request.flow;
	struct ud_group *group = &tx->front.group;
	enum reason reason;

	if (!can_attach(tx->user.ud_port, address, &flow->remote))
		return REASON_JOIN_FAILED;
	memcpy(&group->group, flow->remote.address + 12, sizeof(group->group));
	memcpy(&group->source, flow->local.address + 12, sizeof(group->source));
	group->group_port = flow->remote.port;
	group->source_port = flow->local.port;
	reason = proof_make_nonce(&group->nonce, sizeof(group->nonce));
	return reason ? reason
		      : tx_channel_connect(tx, address, MULTICAST_QP, UD_GROUP_MTU,
					   ud_group_token(group));
}

/*
 * Ethernet needs no join to send, and before Linux 5.15 the end of one could take the host out of
 * the group. So the address is made as for an answer to a RoCE v2 packet from the group.
 */
static enum reason connect_on_ethernet(struct ud_tx *tx)
{
	const struct ud_port *ud_port = tx->user.ud_port;
	const struct flow *flow = &tx->request.flow;
	struct ibv_wc completion = { .wc_flags = IBV_WC_GRH };
	struct ibv_grh grh = { 0 };
	uint8_t *header = (uint8_t *)&grh;
	struct ibv_ah_attr address;

	header[IPV4_HEADER_OFFSET] = IPV4_FIRST_BYTE;
	memcpy(header + IPV4_SOURCE_OFFSET, flow->remote.address + 12, sizeof(struct in_addr));
	memcpy(header + IPV4_DESTINATION_OFFSET, flow->local.address + 12, sizeof(struct in_addr));
	if (!endpoint_is_ipv4(&flow->remote) ||
	    verbs.init_ah_from_wc(ud_port->device->context, ud_port->user.port, &completion, &grh,
				  &address))
		return REASON_JOIN_FAILED;
	return connect_sender(tx, &address);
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
	if (tx->user.ud_port->ethernet)
		return connect_on_ethernet(tx);
	worker_post(&tx->setup.job, clock_now() + JOIN_TIME);
	return join_as_sender(tx);
}

enum reason group_tx_event(struct ud_tx *tx, const struct fabric_event *event)
{
	if (event->type == RDMA_CM_EVENT_MULTICAST_ERROR)
		return tx->target.ah ? REASON_JOIN_FAILED : join_as_sender(tx);
	if (event->type != RDMA_CM_EVENT_MULTICAST_JOIN || tx->target.ah)
		return REASON_DEVICE_LOST;
	return connect_sender(tx, &event->address);
}
