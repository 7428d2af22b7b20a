/* A ConnectX's clock, and polling with stamps. A completion is stamped when it is polled. */
#include <errno.h>
#include <time.h>

#include "transport/model/internal.h"

#define POLLS_PER_CLOCK_UPDATE 50

static uint64_t read_clock(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

uint64_t clock_counter(void)
{
	return read_clock(CLOCK_MONOTONIC) / 1000 * MODEL_KILOHERTZ / 1000;
}

/* mlx5_query_rt_values() in providers/mlx5/verbs.c gives the counter as nanoseconds. */
int clock_query(struct ibv_context *context, struct ibv_values_ex *values)
{
	(void)context;
	values->raw_clock = (struct timespec){ 0, (long)clock_counter() };
	return 0;
}

static int next_poll(struct ibv_cq_ex *cq)
{
	struct object *object = object_of(cq);

	if (ibv_poll_cq(ibv_cq_ex_to_cq(cq), 1, &object->current) < 1)
		return ENOENT;
	cq->status = object->current.status;
	cq->wr_id = object->current.wr_id;
	object->current_stamp = clock_counter();
	return 0;
}

/* Up to rdma-core 64, mlx5_start_poll() has taken the completion when it finds the page changing.
 */
static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attributes)
{
	struct object *object = object_of(cq);
	const bool reads_page =
		object->stamp_flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK &&
		(object->stamp_flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP ||
		 !(model.profile->clocks & CLOCK_REAL_TIME));
	const int error = next_poll(cq);

	(void)attributes;
	return !error && reads_page && ++object->polls % POLLS_PER_CLOCK_UPDATE == 0 ? EBUSY
										     : error;
}

static void end_poll(struct ibv_cq_ex *cq)
{
	(void)cq;
}

#define READER(type, name, field)                     \
	static type read_##name(struct ibv_cq_ex *cq) \
	{                                             \
		return (type)object_of(cq)->field;    \
	}

READER(enum ibv_wc_opcode, opcode, current.opcode)
READER(uint32_t, byte_len, current.byte_len)
READER(__be32, imm_data, current.imm_data)
READER(uint32_t, src_qp, current.src_qp)
READER(unsigned int, wc_flags, current.wc_flags)
READER(uint32_t, slid, current.slid)
READER(uint8_t, sl, current.sl)
READER(uint8_t, dlid_path_bits, current.dlid_path_bits)
READER(uint64_t, completion_ts, current_stamp)

static uint64_t read_wall_clock(struct ibv_cq_ex *cq)
{
	(void)cq;
	return read_clock(CLOCK_REALTIME) + MODEL_PTP_OFFSET;
}

void clock_extend_cq(struct ibv_cq_ex *cq)
{
	cq->start_poll = start_poll;
	cq->next_poll = next_poll;
	cq->end_poll = end_poll;
	cq->read_opcode = read_opcode;
	cq->read_byte_len = read_byte_len;
	cq->read_imm_data = read_imm_data;
	cq->read_src_qp = read_src_qp;
	cq->read_wc_flags = read_wc_flags;
	cq->read_slid = read_slid;
	cq->read_sl = read_sl;
	cq->read_dlid_path_bits = read_dlid_path_bits;
	cq->read_completion_ts = read_completion_ts;
	cq->read_completion_wallclock_ns = read_wall_clock;
}
