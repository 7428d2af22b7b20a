/* The times at which a device received packets, where it has a clock. */
#pragma once

#include "transport/rdma/device/library.h"

struct mlx5dv_clock_info;

struct device_clock {
	struct ibv_context *context;
	uint64_t mask; /* the bits that a stamp has; 0 without a clock */
	uint64_t kilohertz;
	/* mlx5 publishes how its counter relates to the PTP clock that the kernel's stamps show. */
	int (*get_ptp_info)(struct ibv_context *context, struct mlx5dv_clock_info *info);
};

/* These two are for the worker. */
void device_clock_init(struct device_clock *clock, struct ibv_context *context, bool is_mlx5);
/* NULL if the device has no such queue. ibv_poll_cq() works on it too, and reads no stamp. */
struct ibv_cq_ex *device_clock_create_cq(const struct device_clock *clock, uint32_t entries,
					 void *context, struct ibv_comp_channel *channel);

/* As ibv_poll_cq() for one entry. Its time is in ns, or 0 if that cannot be told. */
int device_clock_poll(const struct device_clock *clock, struct ibv_cq_ex *cq, struct ibv_wc *entry,
		      uint64_t *time);
