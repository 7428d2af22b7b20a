/* What the files of the UD transport share. docs/rdma.md explains how it works. */
#pragma once

#include "ring/throttle.h"
#include "transport/rdma/ud/receipt.h"
#include "transport/rdma/ud/request.h"
#include "transport/rdma/ud/table.h"

struct listener;

struct ud_rx {
	struct rx_channel rx;
	struct ud_request setup;
	struct ud_share *share;
	struct endpoint local;
	bool ipv6_only, unicast;
	/* NULL once closed. Either the receive lock or the lock for admitting keeps it as it is. */
	struct sink *sink;
	/* Under the receive lock. */
	struct list peers, members;
	/* In a move: the one that it takes over from. Only its socket's calls set it. */
	struct ud_rx *former;
	/* Its successor is listening, so senders are to look again. */
	_Atomic bool has_moved;
	/* For the socket's own calls. */
	uint32_t reader_home;
	struct crowding crowding;
	uint64_t next_succession;
	bool wants_times;
	/* For the worker. */
	struct list node;
	struct listener *listener;
	uint64_t deadline;
};

struct ud_tx {
	struct tx_channel tx;
	struct ud_request setup;
	struct tx_channel_request request;
	bool multicast;
	/* Under the receive lock. */
	struct token_entry entry;

	/* Under the send lock. There is an address handle from the answer to the end. */
	struct target target;
	struct ud_front front;
	/* The last datagram went over RDMA. */
	bool flowing;
	bool is_released, is_succeeded;
	_Atomic bool is_redirected; /* the receiver has moved */
	uint64_t lease_until, ask_time, heard_time, send_time, kernel_time;
	/* The receiver's last CREDIT. */
	_Atomic uint32_t credit;

	/* For the socket's own calls, which come one at a time. */
	uint32_t known_credit;
	struct throttle throttle;
	/* It is made beside this one, and takes over once it works. */
	struct ud_tx *successor;
	uint64_t next_look, next_move;
	struct crowding crowding;
	bool is_crowded;

	/* For the worker. */
	struct ud_port_user user;
	struct fabric_client client;
	struct rdma_cm_id *id;
	bool joined;
	struct ud_lookup lookup;
	uint64_t deadline, next_attempt;
	unsigned int attempts;
	/* What to report if the deadline passes. */
	enum reason hindrance;
};

/* Each of these takes a packet under the receive lock, and returns false if it is forged. */
bool peer_receive(const struct receipt *receipt);
bool tx_channel_receive(const struct receipt *receipt);
bool group_receive(const struct receipt *receipt);
/* A FLUSH may be the first that is heard of its sender, so none counts as forged. */
void group_note_flush(const struct receipt *receipt);

/* Needs the receive lock. The datagram's bytes if it is whole now, as from assembly_add(). */
static ALWAYS_INLINE const uint8_t *receipt_assemble(const struct receipt *receipt,
						     const struct numbering *owner)
{
	const struct ud_packet *packet = &receipt->packet;

	return likely(packet->size == packet->header.size)
		       ? packet->bytes
		       : assembly_add(&receipt->ud_port->share->assembly, owner, packet,
				      clock_coarse());
}

/* rx.c */
enum reason ud_listen(const struct rx_channel_request *request, struct rx_channel **rx);
/* As rx_channel_deliver(), always by way of the socket's queue. */
void rx_channel_enqueue(const struct ud_rx *rx, struct arrival *arrival,
			const struct receipt *receipt, const uint8_t *bytes, uint32_t lost);

/* Needs the receive lock. Hands over a whole datagram, after counting those lost before it. */
static ALWAYS_INLINE void rx_channel_deliver(const struct ud_rx *rx, struct inflow *inflow,
					     const struct receipt *receipt, const uint8_t *bytes,
					     uint32_t lost)
{
	const struct ud_header *header = &receipt->packet.header;

	if (unlikely(lost || header->flags & DATAGRAM_AFTER_KERNEL) ||
	    !rx->sink->hand_over(rx->sink, inflow, bytes, header->size,
				 header->flags & DATAGRAM_MIRRORED))
		rx_channel_enqueue(rx, &inflow->arrival, receipt, bytes, lost);
}

/* Needs the receive lock. */
static inline void rx_channel_note_bypass(const struct ud_rx *rx)
{
	if (rx && rx->sink->bypassed)
		rx->sink->bypassed(rx->sink);
}

/* The rest are for the worker. */
enum reason rx_channel_admits(struct ud_rx *rx, const struct flow *flow);
/* The rx channel that the kernel would give a flow to. REASON_NO_ANSWER if none has that port. */
enum reason rx_channel_find(const struct flow *flow, struct ud_rx **rx);
/* Retires the rx channels of a listener, or all of them for NULL. */
void rx_channels_end(const struct listener *listener, enum reason reason);

/* listener.c: for the worker. */
enum reason listener_get(const struct endpoint *local, bool ipv6_only, struct listener **listener);
void listener_put(struct listener *listener);

/* peer.c: the senders that an rx channel has admitted. */
/* For the worker: completes the answer to a question that was proved. Returns why not. */
enum reason peer_admit(struct ud_rx *rx, struct rdma_cm_id *id, struct ud_lookup *lookup);
/* These need the receive lock. Returns until when one of them may still send, or 0. */
uint64_t peers_revoke(struct ud_rx *rx, bool again);
void peers_detach(struct ud_rx *rx);

/* tx.c */
enum reason ud_look_up(const struct tx_channel_request *request, struct tx_channel **tx);
/* Returns REASON_OFFERED and sets *tx, or why not. */
enum reason tx_channel_create(const struct tx_channel_request *request, struct ud_share *share,
			      struct ud_tx **tx);
/* For the worker: the lookup or join has given an address. Returns REASON_NONE or why not. */
enum reason tx_channel_connect(struct ud_tx *tx, const struct ibv_ah_attr *path, uint32_t qp_num,
			       uint32_t mtu, uint64_t token);

/* tx_move.c: for the socket's own calls. */
/* Now and then, in the thread that sends: notes whether others use its share. */
void tx_channel_look_around(struct ud_tx *tx, uint64_t now);
struct tx_channel *tx_channel_follow(struct tx_channel *base);

/* lookup.c: for the worker. Each returns REASON_NONE, or why the tx channel has to end. */
enum reason lookup_step(struct ud_tx *tx);
enum reason lookup_event(struct ud_tx *tx, const struct fabric_event *event);

/* member.c */
enum reason member_join(struct ud_rx *rx, const struct membership *membership);
/* Starts a successor for each member of the former rx channel that has none. */
void members_succeed(struct ud_rx *rx);
/* Needs the receive lock. Whether some group still reaches the socket through this rx channel. */
bool members_are_serving(const struct ud_rx *rx);
/* Leaves every group for NULL. */
void member_leave(struct ud_rx *rx, const struct membership *membership);

/* group.c: for the worker, apart from the first. */
bool group_is_address(const struct endpoint *endpoint);
bool group_join(struct rdma_cm_id *id, const struct endpoint *group, uint32_t flags);
void group_leave(struct rdma_cm_id *id, const struct endpoint *group);
enum reason group_tx_step(struct ud_tx *tx);
enum reason group_tx_event(struct ud_tx *tx, const struct fabric_event *event);

/* speaker.c: for the worker. */
/* Forgets the senders to a group that the UD port no longer hears. */
void group_drop_senders(const struct ud_port *ud_port, const struct endpoint *group);
/* Needs both receive locks. Whether two UD ports are equally far with a group's senders. */
bool group_is_level(const struct ud_port *former, const struct ud_port *later,
		    const struct endpoint *group);
