/* One socket's membership of one group, as the packets of its senders find it. */
#pragma once

#include "transport/rdma/ud/ud.h"

struct member {
	struct ud_request setup;
	struct membership membership;
	/* The join has gone to the fabric. */
	_Atomic bool asked;
	/* Under the receive lock. It is in the table while it is attached. */
	struct ud_rx *rx; /* NULL while it serves nobody */
	/* A successor's rx channel, until it has taken over. */
	struct ud_rx *awaited;
	struct list node;
	struct token_entry entry;
	/* For the worker. */
	struct ud_port_user user;
	struct fabric_client client;
	struct rdma_cm_id *id;
	bool joined;
	union ibv_gid gid;
	uint16_t lid;
};

static inline uint64_t member_key(const struct endpoint *group)
{
	uint32_t address;

	memcpy(&address, group->address + 12, sizeof(address));
	return address;
}

static inline bool member_hears(const struct member *member, const struct ud_port *ud_port,
				const struct endpoint *group)
{
	return member->entry.key == member_key(group) && member->rx &&
	       member->user.ud_port == ud_port && member->membership.group.port == group->port;
}
