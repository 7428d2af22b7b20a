/*
 * Paths are those of rdma-core 65, or of Linux where they begin with drivers/. A fact that has no
 * source is the model's own choice of a typical card.
 */
#include <string.h>

#include "transport/model/internal.h"

#define PAGE 4096

static size_t align_to(size_t size, size_t unit)
{
	return (size + unit - 1) / unit * unit;
}

static size_t power_of_two(size_t least)
{
	size_t size = 1;

	while (size < least)
		size *= 2;
	return size;
}

/* providers/mlx5/verbs.c: _sq_overhead(), mlx5_calc_sq_size() and mlx5_calc_rq_size(). */
static size_t mlx5_qp(struct ibv_qp_cap *cap, enum ibv_qp_type type, bool names_operations)
{
	/* Unless told otherwise, it leaves room for binding a memory window. */
	const size_t header = type == IBV_QPT_UD ? 64 : names_operations ? 32 : 192;
	const size_t entry = align_to(header + align_to(4 + cap->max_inline_data, 16), 64);

	cap->max_inline_data = (uint32_t)(entry - header - 4);
	return entry > 1024 ? 0
			    : power_of_two(cap->max_send_wr * entry) +
				      16 * power_of_two(cap->max_recv_wr);
}

/* providers/mlx5/verbs.c: create_cq(). */
static size_t mlx5_cq(uint32_t *entries)
{
	*entries = (uint32_t)power_of_two(*entries + 1);
	return (size_t)*entries * 64;
}

/*
 * providers/irdma/uk.c: irdma_get_wqe_shift() and irdma_get_sqdepth(); uverbs.c:
 * irdma_vmapped_qp(). The limit is ICRDMA_MAX_INLINE_DATA_SIZE in
 * drivers/infiniband/hw/irdma/icrdma_hw.h.
 */
static size_t irdma_qp(struct ibv_qp_cap *cap, enum ibv_qp_type type, bool names_operations)
{
	const uint32_t size = cap->max_inline_data, quanta = size <= 8 ? 1 : size <= 39 ? 2 : 4;

	(void)type, (void)names_operations;
	return size > 101 ? 0
			  : 32 * power_of_two(cap->max_send_wr * quanta + 258) +
				    align_to(32 * power_of_two(cap->max_recv_wr + 1), PAGE) + 64;
}

/* providers/irdma/uverbs.c: get_cq_size() and ucreate_cq(). */
static size_t irdma_cq(uint32_t *entries)
{
	++*entries;
	return align_to((size_t)*entries * 2 * 32, PAGE) + 64;
}

/* providers/bnxt_re/verbs.c: bnxt_re_get_sqmem_size() and bnxt_re_get_sq_slots(), fixed entries. */
static size_t bnxt_re_qp(struct ibv_qp_cap *cap, enum ibv_qp_type type, bool names_operations)
{
	(void)type, (void)names_operations;
	return cap->max_inline_data > 96 ? 0
					 : align_to((size_t)(cap->max_send_wr + 129) * 144, PAGE) +
						   (size_t)(cap->max_recv_wr + 1) * 128;
}

/* providers/bnxt_re/verbs.c: bnxt_re_create_cq(). */
static size_t bnxt_re_cq(uint32_t *entries)
{
	*entries = (uint32_t)power_of_two(*entries + 1);
	return (size_t)*entries * 32;
}

/*
 * drivers/infiniband/hw/cxgb4/qp.c: c4iw_create_qp(), with T4_MAX_SEND_INLINE of
 * providers/cxgb4/t4.h. The kernel allocates its queues, so they count against no limit.
 */
static size_t cxgb4_qp(struct ibv_qp_cap *cap, enum ibv_qp_type type, bool names_operations)
{
	(void)type, (void)names_operations;
	return cap->max_inline_data <= 280;
}

static size_t cxgb4_cq(uint32_t *entries)
{
	++*entries;
	return 1;
}

/*
 * providers/erdma/erdma_verbs.c: erdma_alloc_qp_buf_and_db(). The limit is checked by
 * erdma_qp_validate_cap() in drivers/infiniband/hw/erdma/erdma_verbs.c.
 */
static size_t erdma_qp(struct ibv_qp_cap *cap, enum ibv_qp_type type, bool names_operations)
{
	(void)type, (void)names_operations;
	return cap->max_inline_data > 96
		       ? 0
		       : align_to(32 * power_of_two((size_t)cap->max_send_wr * 4), PAGE) +
				 32 * power_of_two(cap->max_recv_wr);
}

/* providers/erdma/erdma_verbs.c: erdma_create_cq(). */
static size_t erdma_cq(uint32_t *entries)
{
	*entries = (uint32_t)power_of_two(*entries < 64 ? 64 : *entries);
	return (size_t)*entries * 32;
}

/*
 * Doorbells: mlx5_get_qp_uar() and mlx5_alloc_td() in providers/mlx5/verbs.c. The packet type:
 * mlx5_parse_cqe() in providers/mlx5/cq.c takes it for the level, where
 * drivers/infiniband/hw/mlx5/cq.c shows it to be 2 for RoCE v2 on IPv4. The ACK timeout is
 * firmware's, as users and NVIDIA's forum report it. Clocks: get_qp_ts_format() in
 * drivers/infiniband/hw/mlx5/qp.c.
 */
#define CONNECTX(profile_name, formats)                                                            \
	{                                                                                          \
		.name = (profile_name), .vendor = 0x02c9, .part = 0x101d, .speed = 32, .width = 2, \
		.size_qp = mlx5_qp, .size_cq = mlx5_cq, .has_thread_domains = true,                \
		.has_extended_qps = true, .own_doorbells = 4, .least_ack_timeout = 16,             \
		.clocks = (formats), .packet_type = 2                                              \
	}

static const struct model_profile profiles[] = {
	CONNECTX("mlx5", CLOCK_FREE_RUNNING),
	CONNECTX("mlx5-real-time", CLOCK_FREE_RUNNING | CLOCK_REAL_TIME),
	CONNECTX("mlx5-only-real-time", CLOCK_REAL_TIME),
	/* An E810 in RoCE mode. */
	{ .name = "irdma",
	  .vendor = 0x8086,
	  .part = 0x1592,
	  .speed = 32,
	  .width = 2,
	  .size_qp = irdma_qp,
	  .size_cq = irdma_cq },
	/* providers/bnxt_re/main.c has no attach_mcast. The rest: bnxt_re_fill_ud_cqe(). */
	{ .name = "bnxt_re",
	  .vendor = 0x14e4,
	  .part = 0x1750,
	  .speed = 32,
	  .width = 2,
	  .size_qp = bnxt_re_qp,
	  .size_cq = bnxt_re_cq,
	  .lacks_multicast = true,
	  .garbles_source_qp = true,
	  .packet_type = 2 },
	/* c4iw_post_send() in providers/cxgb4/qp.c looks for a fence only on a send. */
	{ .name = "cxgb4",
	  .iwarp = true,
	  .vendor = 0x1425,
	  .part = 0x6408,
	  .speed = 32,
	  .width = 2,
	  .size_qp = cxgb4_qp,
	  .size_cq = cxgb4_cq,
	  .ignores_fence_on_write = true },
	/* providers/erdma/erdma.c has no attach_mcast. */
	{ .name = "erdma",
	  .iwarp = true,
	  .vendor = 0x1ded,
	  .part = 0x107f,
	  .speed = 32,
	  .width = 1,
	  .size_qp = erdma_qp,
	  .size_cq = erdma_cq,
	  .lacks_multicast = true },
	/* providers/efa/verbs.c takes only UD and its own kind of QP. The sizes are not EFA's. */
	{ .name = "efa",
	  .vendor = 0x1d0f,
	  .part = 0xefa1,
	  .speed = 32,
	  .width = 2,
	  .size_qp = cxgb4_qp,
	  .size_cq = cxgb4_cq,
	  .lacks_rc = true,
	  .lacks_multicast = true },
};

const struct model_profile *profile_find(const char *name)
{
	for (size_t i = 0; name && i < sizeof(profiles) / sizeof(*profiles); i++)
		if (!strcmp(profiles[i].name, name))
			return &profiles[i];
	return NULL;
}
