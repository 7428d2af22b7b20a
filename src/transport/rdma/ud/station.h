/*
 * A process's one UD queue pair on a port of a device, with its buffers. All sockets share it, so
 * that locked memory does not grow with their number.
 */
#pragma once

#include "transport/rdma/cq_source.h"
#include "transport/rdma/fabric.h"
#include "transport/rdma/ud/assembly.h"

#define STATION_SEND_DEPTH 128
#define STATION_RECEIVE_BATCH 16
/* Every receive begins with the packet's network header. */
#define GRH_SIZE 40

/* In this order, after hub_lock. Each serves all stations. */
extern struct lock ud_receive_lock, ud_send_lock;

struct station {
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

	struct hub_fd hub_fd;
	struct cq_source source;
	struct job job;
	/* The worker sleeps on the channel, instead of looking at intervals. */
	_Atomic bool quiet;
	uint64_t interval, last_data_time, idle_since;
	/* Under ud_receive_lock: a datagram has come since the worker last looked. */
	bool saw_data;
	/* Under ud_receive_lock: receive slots that have been read, and are not posted yet. */
	uint32_t spare_count, spare_slots[STATION_RECEIVE_BATCH];

	/* Under ud_send_lock: counts of work requests. Those from posted to queued are chained. */
	uint64_t queued, posted, completed;
	struct ibv_send_wr requests[STATION_SEND_DEPTH];
	struct ibv_sge pieces[STATION_SEND_DEPTH];
};

/* Whoever has ids, address handles or groups on a station. */
struct station_user {
	struct list node;
	struct station *station;
	/* Must destroy those, and call station_leave(). */
	void (*lost)(struct station_user *user, enum reason reason);
};

struct target {
	struct ibv_ah *ah;
	uint32_t qp_num, mtu;
};

/* A well-formed packet, and where it came from. It lasts while ud_receive_lock is held. */
struct receipt {
	struct station *station;
	struct ibv_wc completion;
	const uint8_t *grh;
	uint64_t device_time;
	struct ud_packet packet;
};

static inline uint8_t *station_slot(const struct station *station, uint64_t index)
{
	return station->memory + index * station->slot_size;
}

/* station.c: for the worker, unless marked. */

/* Changed under ud_receive_lock. */
extern struct list stations;

/* Finds or opens the station for an id that is bound to a device, unless the user has it. */
enum reason station_use(struct station_user *user, struct rdma_cm_id *id);
/* The same, for a new id with that local address and any port. */
enum reason station_bind(struct station_user *user, struct fabric_client *client,
			 const struct endpoint *local, int interface, struct rdma_cm_id **id);
void station_leave(struct station_user *user);
void station_close(struct station *station, enum reason reason);
/* Any thread, under either lock: nothing more is posted, and the worker closes it. */
void station_fail(struct station *station, const char *what, int code);
void stations_forget(void);

/* post.c: these need ud_send_lock. */

/*
 * Chains a datagram's fragments. The header needs no stride or index. False if the station failed.
 */
bool station_queue(struct station *station, const struct target *target, struct ud_header header,
		   const struct ud_group *group, const struct datagram *datagram);
/* Posts what is chained. */
void station_push(struct station *station);
/* Posts a message that is only a header, or a header and zeroes up to the target's MTU. */
void station_tell(struct station *station, const struct target *target,
		  const struct ud_header *header, bool padded);
/* Waits until all that was posted has left. */
void station_flush(struct station *station);

/* receive.c */

/* For the worker: posts the receives, and has the hub and the worker serve them. */
int station_start_receiving(struct station *station);
void station_stop_receiving(struct station *station);
/* Delivers all that has arrived at any station. */
void stations_drain(void);
/* The same, unless another thread is at it. */
void stations_try_drain(void);
/* Whether the packet's network header names the group that it claims to be for. */
bool receipt_is_to_group(const struct receipt *receipt);
/* Where the fabric shows a packet's source address, whether it is this one. */
bool receipt_is_from(const struct receipt *receipt, const struct endpoint *source);
