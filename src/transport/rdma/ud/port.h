/*
 * A process's one UD queue pair on a port of a device, with its buffers. All sockets share it, so
 * that locked memory does not grow with their number.
 */
#pragma once

#include "transport/rdma/device/cq_source.h"
#include "transport/rdma/device/fabric.h"
#include "transport/rdma/ud/assembly.h"

#define UD_PORT_SEND_DEPTH 128
#define UD_PORT_RECEIVE_BATCH 16
/* Every receive begins with the packet's network header. */
#define GRH_SIZE 40

/* In this order, after reactor_lock. Each serves all UD ports. */
extern struct lock ud_receive_lock, ud_send_lock;

struct ud_port {
	struct list node, users;
	struct device_user user;
	struct device *device;
	uint16_t pkey_index;
	bool ethernet;
	uint32_t mtu, slot_size, receive_depth, inline_size;
	struct ibv_pd *pd;
	struct ibv_qp *qp;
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
	/* Under ud_receive_lock: a datagram has come since the worker last looked. */
	bool saw_data;
	/* Under ud_receive_lock: receive slots that have been read, and are not posted yet. */
	uint32_t spare_count, spare_slots[UD_PORT_RECEIVE_BATCH];

	/* Under ud_send_lock: counts of work requests. Those from posted to queued are chained. */
	uint64_t queued, posted, completed;
	struct ibv_send_wr requests[UD_PORT_SEND_DEPTH];
	struct ibv_sge pieces[UD_PORT_SEND_DEPTH];
};

/* Whoever has ids, address handles or groups on a UD port. */
struct ud_port_user {
	struct list node;
	struct ud_port *ud_port;
	/* Must destroy those, and call ud_port_leave(). */
	void (*lost)(struct ud_port_user *user, enum reason reason);
};

struct target {
	struct ibv_ah *ah;
	uint32_t qp_num, mtu;
};

/* A well-formed packet, and where it came from. It lasts while ud_receive_lock is held. */
struct receipt {
	struct ud_port *ud_port;
	struct ibv_wc completion;
	const uint8_t *grh;
	uint64_t device_time;
	struct ud_packet packet;
};

static inline uint8_t *ud_port_slot(const struct ud_port *ud_port, uint64_t index)
{
	return ud_port->memory + index * ud_port->slot_size;
}

/* port.c: for the worker, unless marked. */

/* Changed under ud_receive_lock. */
extern struct list ud_ports;

/* Finds or opens the UD port for an id that is bound to a device, unless the user has it. */
enum reason ud_port_use(struct ud_port_user *user, struct rdma_cm_id *id);
/* The same, for a new id with that local address and any port. */
enum reason ud_port_bind(struct ud_port_user *user, struct fabric_client *client,
			 const struct endpoint *local, int interface, struct rdma_cm_id **id);
void ud_port_leave(struct ud_port_user *user);
void ud_port_close(struct ud_port *ud_port, enum reason reason);
/* Any thread, under either lock: nothing more is posted, and the worker closes it. */
void ud_port_fail(struct ud_port *ud_port, const char *what, int code);

/* post.c: these need ud_send_lock. */

/*
 * Chains a datagram's fragments. The header needs no stride or index. False if the UD port failed.
 */
bool ud_port_queue(struct ud_port *ud_port, const struct target *target, struct ud_header header,
		   const struct ud_group *group, const struct datagram *datagram);
/* Posts what is chained. */
void ud_port_push(struct ud_port *ud_port);
/* Posts a message that is only a header, or a header and zeroes up to the target's MTU. */
void ud_port_tell(struct ud_port *ud_port, const struct target *target,
		  const struct ud_header *header, bool padded);
/* Waits until all that was posted has left. */
void ud_port_flush(struct ud_port *ud_port);

/* receive.c */

/* For the worker: posts the receives, and has the reactor and the worker serve them. */
int ud_port_start_receiving(struct ud_port *ud_port);
void ud_port_stop_receiving(struct ud_port *ud_port);
/* Delivers all that has arrived at any UD port. */
void ud_ports_drain(void);
/* The same, unless another thread is at it. */
void ud_ports_try_drain(void);
/* Whether the packet's network header names the group that it claims to be for. */
bool receipt_is_to_group(const struct receipt *receipt);
/* What the kernel's copy of the datagram would have left. */
uint8_t receipt_hop_limit(const struct receipt *receipt);
/* Where the fabric shows a packet's source address, whether it is this one. */
bool receipt_is_from(const struct receipt *receipt, const struct endpoint *source);
