#include "transport/rdma/device/device_clock.h"

#include <dlfcn.h>
#include <infiniband/mlx5dv.h>

#include "base/clock.h"
#include "base/fd_thread.h"

/* The kernel holds that page for a few instructions, unless it is preempted. */
#define PTP_INFO_ATTEMPTS 1000

/* The provider is that library, so it is loaded already and stays. */
static void find_ptp_info(void *argument)
{
	struct device_clock *clock = argument;
	void *provider = dlopen("libmlx5.so.1", RTLD_LAZY | RTLD_NOLOAD);

	if (provider)
		*(void **)&clock->get_ptp_info = dlsym(provider, "mlx5dv_get_clock_info");
}

void device_clock_init(struct device_clock *clock, struct ibv_context *context, bool is_mlx5)
{
	const struct verbs_context *calls = verbs_get_ctx_op(context, query_device_ex);
	struct ibv_device_attr_ex device = { 0 };
	struct mlx5dv_clock_info info;

	if (!calls || calls->query_device_ex(context, NULL, &device, sizeof(device)) ||
	    !device.hca_core_clock)
		return;
	*clock = (struct device_clock){ context, device.completion_timestamp_mask,
					device.hca_core_clock, NULL };
	if (is_mlx5)
		fd_thread_run(find_ptp_info, clock);
	if (clock->get_ptp_info && clock->get_ptp_info(context, &info) == EINVAL)
		clock->get_ptp_info = NULL;
}

/*
 * Raw stamps. For wall-clock ones mlx5 reads its clock page inside the poll, and up to rdma-core 64
 * it keeps the CQ locked or loses the completion if the page is changing.
 */
struct ibv_cq_ex *device_clock_create_cq(const struct device_clock *clock, uint32_t entries,
					 void *context, struct ibv_comp_channel *channel)
{
	struct ibv_cq_init_attr_ex attributes = {
		.cqe = entries,
		.cq_context = context,
		.channel = channel,
		.wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_SRC_QP |
			    IBV_WC_EX_WITH_SLID | IBV_WC_EX_WITH_SL |
			    IBV_WC_EX_WITH_DLID_PATH_BITS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP
	};

	return clock->mask ? ibv_create_cq_ex(clock->context, &attributes) : NULL;
}

static uint64_t to_ptp_time(const struct device_clock *clock, uint64_t stamp)
{
	struct mlx5dv_clock_info info;

	for (int attempt = 0; attempt < PTP_INFO_ATTEMPTS; attempt++)
		if (!clock->get_ptp_info(clock->context, &info))
			return mlx5dv_ts_to_ns(&info, stamp);
	return 0;
}

/* Verbs tell only what the counter reads now, which gives the stamp's age. */
static uint64_t to_wall_time(const struct device_clock *clock, uint64_t stamp)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
	uint64_t age;

	if (ibv_query_rt_values_ex(clock->context, &values))
		return 0;
	age = (clock_from_timespec(&values.raw_clock) - stamp) & clock->mask;
	return clock_wall() - age / clock->kilohertz * MILLISECOND -
	       age % clock->kilohertz * MILLISECOND / clock->kilohertz;
}

int device_clock_poll(const struct device_clock *clock, struct ibv_cq_ex *cq, struct ibv_wc *entry,
		      uint64_t *time)
{
	struct ibv_poll_cq_attr attributes = { 0 };
	const int error = ibv_start_poll(cq, &attributes);
	uint64_t stamp = 0;

	if (error)
		return error == ENOENT ? 0 : -error;
	*entry = (struct ibv_wc){ .wr_id = cq->wr_id, .status = cq->status };
	if (!cq->status) {
		entry->opcode = ibv_wc_read_opcode(cq);
		entry->byte_len = ibv_wc_read_byte_len(cq);
		entry->imm_data = ibv_wc_read_imm_data(cq);
		entry->src_qp = ibv_wc_read_src_qp(cq);
		entry->wc_flags = ibv_wc_read_wc_flags(cq);
		entry->slid = (uint16_t)ibv_wc_read_slid(cq);
		entry->sl = ibv_wc_read_sl(cq);
		entry->dlid_path_bits = ibv_wc_read_dlid_path_bits(cq);
		stamp = ibv_wc_read_completion_ts(cq);
	}
	ibv_end_poll(cq);
	*time = !stamp ? 0 : (clock->get_ptp_info ? to_ptp_time : to_wall_time)(clock, stamp);
	return 1;
}
