#include <sys/resource.h>
#include <unistd.h>

#include "base/at_fork.h"
#include "base/pool.h"
#include "base/sys.h"
#include "ring/memory.h"
#include "ring/placement.h"
#include "transport/rdma/rc/rc.h"

/* An automatic ring is at most 256 KiB; and 64 KiB once a process has many. */
#define LARGE_RING_SHIFT 18
#define MEDIUM_RING_SHIFT 16
#define SMALL_RING_SHIFT 14
#define MANY_LINKS 64
/* Two rings for each of 128 links fit the limit on locked memory, before the queues' own share. */
#define RINGS_PER_LIMIT 256

static struct pool rc_pool = POOL_INIT(struct rc);
static uint32_t qp_count;

uint8_t rc_choose_ring_shift(uint32_t ring_size)
{
	uint8_t shift = qp_count < MANY_LINKS ? LARGE_RING_SHIFT : MEDIUM_RING_SHIFT;
	struct rlimit limit = { 0 };

	if (ring_size)
		return (uint8_t)__builtin_ctz(ring_size);
	/* Root is usually exempt. Where it is not, the handshake tries again with less. */
	if (!sys_call(SYS_geteuid) || sys_call(SYS_prlimit64, 0, RLIMIT_MEMLOCK, NULL, &limit))
		return shift;
	while (shift > SMALL_RING_SHIFT && (rlim_t)RINGS_PER_LIMIT << shift > limit.rlim_cur)
		shift--;
	return shift;
}

/* Both depths are powers of two, so that a count gives a place in the queue. */
static uint32_t fit_depth(uint32_t wanted, const struct ibv_device_attr *limits)
{
	while (wanted > (uint32_t)limits->max_qp_wr || wanted > (uint32_t)limits->max_cqe)
		wanted /= 2;
	return wanted;
}

static bool create_qp(struct rc *rc)
{
	struct rc_queues *queues = &rc->queues;
	const struct ibv_qp_init_attr attributes = { .qp_context = &rc->user,
						     .send_cq = queues->send_cq,
						     .recv_cq =
							     shared_cq_handle(queues->receive_cq),
						     .cap = { .max_send_wr = queues->send_depth,
							      .max_recv_wr = queues->receive_depth,
							      .max_send_sge = 1,
							      .max_recv_sge = 1 },
						     .qp_type = IBV_QPT_RC };

	queues->qp = device_create_qp(queues->pd, &attributes, &queues->inline_size);
	return queues->qp != NULL;
}

static bool create_queues(struct rc *rc, struct device *device)
{
	struct rc_queues *queues = &rc->queues;

	queues->device = device;
	queues->iwarp = device->iwarp;
	queues->send_depth = fit_depth(config.rdma.send_depth, &device->limits);
	queues->receive_depth = fit_depth(config.rdma.receive_depth, &device->limits);
	/* A domain of its own is what keeps a peer out of other connections' memory. */
	queues->pd = verbs.alloc_pd(device->context);
	if (!queues->pd)
		return false;
	queues->send_cq = verbs.create_cq(device->context, (int)queues->send_depth, &rc->job,
					  device->worker_channel, 0);
	if (!queues->send_cq)
		return false;
	queues->receive_cq = shared_cq_reserve(&device->completions, queues->receive_depth);
	return queues->receive_cq && create_qp(rc);
}

enum reason rc_create(struct device *device, struct job *handshake, struct rc **result)
{
	struct rc *rc;

	if (qp_count >= config.rdma.max_links)
		return REASON_NO_QUEUE_PAIRS;
	rc = pool_alloc(&rc_pool);
	if (!rc)
		return REASON_NO_MEMORY;
	rc_init(rc);
	rc->handshake = handshake;
	qp_count++;
	if (!create_queues(rc, device)) {
		rc_release(rc);
		rc_free(rc);
		return REASON_NO_QUEUE_PAIRS;
	}
	*result = rc;
	return REASON_NONE;
}

static size_t round_to_pages(size_t size)
{
	const size_t page = (size_t)getpagesize();

	return (size + page - 1) / page * page;
}

static void lay_out(struct rc *rc, uint8_t *memory, uint32_t ring_size, size_t registered_size)
{
	struct rc_controls *controls = (void *)(memory + registered_size);
	struct rc_queues *queues = &rc->queues;

	rc->link.rx = (struct ring){ &controls->rx, memory, ring_size };
	rc->link.tx = (struct ring){ &controls->tx, memory + ring_size, ring_size };
	queues->scratch = (void *)(memory + 2 * (size_t)ring_size);
	queues->slots = (void *)(queues->scratch + 1);
	queues->imms = (void *)(queues->slots + queues->send_depth);
}

enum reason rc_add_memory(struct rc *rc, uint8_t ring_shift, struct wire_region *region)
{
	struct rc_queues *queues = &rc->queues;
	const uint32_t ring_size = UINT32_C(1) << ring_shift;
	const size_t registered_size =
		round_to_pages(2 * (size_t)ring_size + sizeof(struct rc_scratch) +
			       queues->send_depth * sizeof(*queues->slots) +
			       queues->receive_depth * sizeof(*queues->imms));
	/* The control words that the stream trusts lie beyond the peer's reach. */
	const size_t size = registered_size + round_to_pages(sizeof(struct rc_controls));
	uint8_t *memory = memory_map(size, -1);

	if (!memory)
		return REASON_NO_MEMORY;
	/* Until a stream has the link, a forked child would not know to unmap it. */
	madvise(memory, size, MADV_DONTFORK);
	memory_tune(memory, size);
	queues->mr = verbs.reg_mr(queues->pd, memory, registered_size,
				  IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
					  IBV_ACCESS_REMOTE_READ);
	if (!queues->mr) {
		memory_unmap(memory, size);
		return REASON_NO_LOCKED_MEMORY;
	}
	rc->link.mapping = memory;
	rc->link.mapping_size = size;
	lay_out(rc, memory, ring_size, registered_size);
	*region = (struct wire_region){ .address = (uintptr_t)memory,
					.key = queues->mr->rkey,
					.receives = (uint16_t)queues->receive_depth };
	return REASON_NONE;
}

static void tune(const struct rc *rc, struct ibv_qp_attr *attributes, int mask, int traffic_class)
{
	/* On RoCE the route's MTU is only what the dialler's own interface can take. */
	if (rc->queues.mtu_limit && attributes->path_mtu > rc->queues.mtu_limit)
		attributes->path_mtu = rc->queues.mtu_limit;
	/* The peer's request suggests these, but each end's own settings govern what it sends. */
	if (mask & IBV_QP_AV)
		fabric_mark(&attributes->ah_attr, traffic_class);
	attributes->timeout = (uint8_t)config.rdma.ack_timeout;
	attributes->retry_cnt = (uint8_t)config.rdma.retries;
	/* Credits ensure that a receive is ready, so a peer without one is at fault. */
	attributes->rnr_retry = 0;
	attributes->max_rd_atomic = attributes->max_dest_rd_atomic = 1;
	attributes->qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
}

int rc_bring_to(struct rc *rc, struct rdma_cm_id *id, enum ibv_qp_state state, int traffic_class)
{
	static const enum ibv_qp_state steps[] = { IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS };

	for (size_t i = 0; i < ARRAY_SIZE(steps) && steps[i] <= state; i++) {
		struct ibv_qp_attr attributes = { .qp_state = steps[i] };
		int mask = 0, error;

		if (cm.init_qp_attr(id, &attributes, &mask))
			return -errno;
		attributes.qp_state = steps[i];
		tune(rc, &attributes, mask, traffic_class);
		error = verbs.modify_qp(rc->queues.qp, &attributes, mask);
		if (error)
			return -error;
	}
	return 0;
}

void rc_release(struct rc *rc)
{
	struct rc_queues *queues = &rc->queues;

	/* The id comes first, because on iWARP it holds the QP. */
	fabric_destroy_id(&queues->id);
	queues->has_stray_qp = queues->qp && !device_destroy_qp(queues->qp);
	if (queues->has_stray_qp)
		shared_cq_ignore(queues->receive_cq, &rc->cq_client);
	else if (queues->receive_cq)
		shared_cq_release(queues->receive_cq, queues->receive_depth);
	/* One that stays must not post the job again. */
	if (queues->send_cq && verbs.destroy_cq(queues->send_cq))
		queues->send_cq->cq_context = NULL;
	if (queues->mr)
		verbs.dereg_mr(queues->mr);
	if (queues->pd)
		verbs.dealloc_pd(queues->pd);
	worker_cancel(&rc->job);
	qp_count--;
}

void rc_free(struct rc *rc)
{
	if (rc->link.mapping)
		memory_unmap(rc->link.mapping, rc->link.mapping_size);
	if (!rc->queues.has_stray_qp)
		pool_free(&rc_pool, rc);
}

static void reset_in_child(void)
{
	qp_count = 0;
}
AT_FORK(reset_in_child);
