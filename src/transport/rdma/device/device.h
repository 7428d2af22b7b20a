/* An open RDMA device, shared by every connection that runs over it. Worker only. */
#pragma once

#include "transport/rdma/device/completions.h"
#include "transport/rdma/device/timeout.h"
#include "transport/rdma/device/worker.h"

struct device {
	struct list node;
	/* librdmacm's context only names the device. All queues live in our own. */
	struct ibv_context *cm_context, *context;
	struct ibv_device_attr limits;
	/* No immediate data, and a completed send has only reached the local TCP stack. */
	bool iwarp;
	struct device_clock clock;
	struct completions completions;
	/* For qp.c. The least that RC and UD are known to refuse, or 0. */
	uint32_t refused_inline_size[2], thread_domains;
	/* For queues that the worker follows. Their context must be a job, which an event posts. */
	struct ibv_comp_channel *worker_channel;
	struct job channel_job, event_job;
	struct list users;
};

/* Whoever has objects on a device. A QP's context must be its user. */
struct device_user {
	struct list node;
	uint8_t port;
	/* Must destroy those objects, connection ids included, and leave the list. */
	void (*lost)(struct device_user *user);
};

/* Finds or opens the device that an id is bound to. Returns REASON_NONE or why not. */
enum reason device_get(const struct rdma_cm_id *id, struct device **device);

static inline void device_use(struct device *device, struct device_user *user, uint8_t port)
{
	user->port = port;
	list_append(&device->users, &user->node);
}

int device_query_port(const struct device *device, uint8_t number, struct ibv_port_attr *port);
/* As an enum ibv_mtu; 0 if the device does not say. */
uint8_t device_port_mtu(const struct device *device, uint8_t number);

/* In bits a second; 0 if the device does not say. */
uint64_t device_port_speed(const struct device *device, uint8_t number);

/* Lets go of a device that is being removed: the kernel waits for its last descriptor. */
void device_removed(struct ibv_context *cm_context);

void devices_close(void);
/* Closes the contexts that librdmacm left behind when it was unloaded. */
void devices_close_cm_contexts(void);

static inline bool device_is_connectx(const struct device *device)
{
	return device->limits.vendor_id == 0x02c9;
}

/* From Connect-IB on. Earlier ones are mlx4's. */
static inline bool device_is_mlx5(const struct device *device)
{
	return device_is_connectx(device) && device->limits.vendor_part_id > 0x1010 &&
	       (device->limits.vendor_part_id < 0x6000 || device->limits.vendor_part_id > 0xa000);
}

static inline bool device_is_soft_iwarp(const struct device *device)
{
	return device->limits.vendor_id == 0x626d74;
}
