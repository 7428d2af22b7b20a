/*
 * A UD queue pair on a port of a device, with its buffers. All the sockets of a home use one, so
 * that locked memory does not grow with their number.
 */
#pragma once

#include "transport/rdma/device/cq_source.h"
#include "transport/rdma/device/fabric.h"
#include "transport/rdma/device/qp.h"
#include "transport/rdma/ud/share.h"

#define UD_PORT_SEND_DEPTH 128
#define UD_PORT_RECEIVE_BATCH 16
/* Every receive begins with the packet's network header. */
#define GRH_SIZE 40

struct ud_port {
	struct list node, users;
	struct device_user user;
	struct device *device;
	struct ud_share *share;
	uint16_t pkey_index;
	bool ethernet, can_attach;
	uint32_t mtu, slot_size, receive_depth;
	struct qp qp;
	struct ibv_mr *mr;
	struct ibv_cq *send_cq, *receive_cq;
	/* The receive queue again, where the device has a clock. */
	struct ibv_cq_ex *timed_cq;
	struct ibv_comp_channel *channel;
	/* The send slots, then the receive slots. */
	uint8_t *memory;
	size_t memory_size;
	_Atomic bool failed;

	struct reactor_fd reactor_fd;
	struct cq_source source;
	struct job job;
	/* The worker sleeps on the channel, instead of looking at intervals. */
	_Atomic bool quiet;
	uint64_t interval, last_data_time, idle_since;
	/* Under the receive lock: a datagram has come since the worker last looked. */
	bool saw_data;
	/* Under the receive lock: receive slots that have been read, and are not posted yet. */
	uint32_t spare_count, spare_limit, spare_slots[UD_PORT_RECEIVE_BATCH];

	/* Under the send lock: counts of work requests. Those from posted to queued are chained. */
	alignas(CACHE_LINE) uint64_t queued;
	uint64_t posted, signalled, completed;
	struct ibv_send_wr requests[UD_PORT_SEND_DEPTH];
	struct ibv_sge pieces[UD_PORT_SEND_DEPTH];
};

/* Whoever has ids, address handles or groups on a UD port. */
struct ud_port_user {
	struct list node;
	struct ud_share *share;
	struct ud_port *ud_port;
	/* Must destroy those, and call ud_port_leave(). */
	void (*lost)(struct ud_port_user *user, enum reason reason);
};

/* What a sender's next datagram begins with, apart from the fields that describe it. */
struct ud_front {
	struct ud_header header;
	struct ud_group group; /* only in UD_GROUP_DATA */
};

struct target {
	struct ibv_ah *ah;
	uint32_t qp_num, mtu;
};

static inline uint8_t *ud_port_slot(const struct ud_port *ud_port, uint64_t index)
{
	return ud_port->memory + index * ud_port->slot_size;
}

/* port.c: for the worker, unless marked. */

/* Finds or opens the UD port for an id that is bound to a device, unless the user has it. */
enum reason ud_port_use(struct ud_port_user *user, struct rdma_cm_id *id);
/* The same, for a new id with that local address and any port. */
enum reason ud_port_bind(struct ud_port_user *user, struct fabric_client *client,
			 const struct endpoint *local, int interface, struct rdma_cm_id **id);
void ud_port_leave(struct ud_port_user *user);
void ud_port_close(struct ud_port *ud_port, enum reason reason);
/* Any thread, under either lock: nothing more is posted, and the worker closes it. */
void ud_port_fail(struct ud_port *ud_port, const char *what, int code);

/* post.c: these need the send lock, apart from the first. */

void ud_port_prepare_sends(struct ud_port *ud_port);
/* Chains a datagram's fragments. False if the UD port failed. */
bool ud_port_queue(struct ud_port *ud_port, const struct target *target,
		   const struct ud_front *front, const struct datagram *datagram);
/* Chains and posts them. */
bool ud_port_send(struct ud_port *ud_port, const struct target *target,
		  const struct ud_front *front, const struct datagram *datagram);
/* Posts what is chained. */
void ud_port_push(struct ud_port *ud_port);
/* Posts a message that is only a header, or a header and zeroes up to the target's MTU. */
void ud_port_tell(struct ud_port *ud_port, const struct target *target,
		  const struct ud_header *header, bool padded);
/* Waits until the last such message has left, and so all that was posted before it. */
void ud_port_flush(struct ud_port *ud_port);

/* receive.c */

/* For the worker: posts the receives, and has the reactor and the worker serve them. */
int ud_port_start_receiving(struct ud_port *ud_port);
void ud_port_stop_receiving(struct ud_port *ud_port);
