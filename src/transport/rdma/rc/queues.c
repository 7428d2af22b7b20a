#include <unistd.h>

#include "base/at_fork.h"
#include "base/pool.h"
#include "base/sys.h"
#include "ring/memory.h"
#include "ring/placement.h"
#include "transport/rdma/device/pinned.h"
#include "transport/rdma/rc/rc.h"

/* A new link takes at most this share of what may still be pinned, so that over 100 fit in 8 MiB.
 */
#define LIMIT_SHARE 48
/* With its share of the other queues, on most devices. */
#define PINNED_PER_SEND 512

struct link_size {
	uint32_t ring, sends, receives;
	uint32_t most_links; /* that the process may have already */
};

/* What is automatic starts at the first of these that fits. A busy ring grows: see growth.c. */
static const struct link_size sizes[] = {
	{ 256 * 1024, 256, 512, 64 },	   { 64 * 1024, 64, 128, UINT32_MAX },
	{ 32 * 1024, 64, 64, UINT32_MAX }, { 16 * 1024, 32, 64, UINT32_MAX },
	{ 8 * 1024, 32, 32, UINT32_MAX },
};

static struct pool rc_pool = POOL_INIT(struct rc);
static uint32_t qp_count;

static size_t round_to_pages(size_t size)
{
	const size_t page = (size_t)getpagesize();

	return (size + page - 1) / page * page;
}

static const struct link_size *choose_size(void)
{
	const size_t room = pinned_room() / LIMIT_SHARE;
	const struct link_size *size = sizes;

	while (size < sizes + ARRAY_SIZE(sizes) - 1 &&
	       (qp_count >= size->most_links ||
		2 * (size_t)size->ring + (size_t)size->sends * PINNED_PER_SEND > room))
		size++;
	return size;
}

uint8_t rc_ring_shift(const struct rc *rc)
{
	return (uint8_t)__builtin_ctz(rc->queues.ring_size);
}

/* Both depths are powers of two, so that a count gives a place in the queue. */
static uint32_t fit_depth(uint32_t wanted, const struct ibv_device_attr *limits)
{
	while (wanted > (uint32_t)limits->max_qp_wr || wanted > (uint32_t)limits->max_cqe)
		wanted /= 2;
	return wanted;
}

static int create_qp(struct rc *rc)
{
	struct rc_queues *queues = &rc->queues;
	struct ibv_qp_init_attr attributes = { .qp_context = &rc->user,
					       .send_cq = queues->send_cq,
					       .cap = { .max_send_wr = queues->send_depth - 1,
							.max_recv_wr = queues->receive_depth,
							.max_send_sge = 1,
							.max_recv_sge = 1 },
					       .qp_type = IBV_QPT_RC };

	queues->receive_cq =
		shared_cq_reserve(&queues->device->completions, queues->receive_depth, rc->home);
	if (!queues->receive_cq)
		return -errno;
	attributes.recv_cq = shared_cq_handle(queues->receive_cq);
	return qp_create(&queues->qp, queues->device, &attributes);
}

static int create_queues(struct rc *rc, struct device *device, const struct link_size *size)
{
	struct rc_queues *queues = &rc->queues;
	const uint32_t sends = config.rdma.send_depth, receives = config.rdma.receive_depth;
	int error;

	queues->device = device;
	queues->iwarp = device->iwarp;
	queues->send_depth = fit_depth(sends ? sends : size->sends, &device->limits);
	queues->receive_depth = fit_depth(receives ? receives : size->receives, &device->limits);
	/* A domain of its own is what keeps a peer out of other connections' memory. */
	error = qp_make_domains(&queues->qp, device);
	if (error)
		return error;
	/* One less is ever in flight, since devices add one and round that up to a power of two. */
	queues->send_cq = verbs.create_cq(device->context, (int)queues->send_depth - 1, &rc->job,
					  device->worker_channel, 0);
	if (!queues->send_cq)
		return -errno;
	error = create_qp(rc);
	if (error != -EOPNOTSUPP || !queues->receive_cq || !shared_cq_has_clock(queues->receive_cq))
		return error;
	/* Only now does mlx5 say that its stamps cannot have that format. */
	device->clock.mask = 0;
	shared_cq_release(queues->receive_cq, queues->receive_depth);
	return create_qp(rc);
}

enum reason rc_create(struct device *device, const struct rc_request *request,
		      struct job *handshake, struct rc **result)
{
	const struct link_size *size = choose_size();
	struct rc *rc;
	int error;

	if (qp_count >= config.rdma.max_links)
		return REASON_NO_QUEUE_PAIRS;
	rc = pool_alloc(&rc_pool);
	if (!rc)
		return REASON_NO_MEMORY;
	rc_init(rc);
	rc->handshake = handshake;
	rc->home = request->home ? request->home : home_of_thread();
	rc->may_grow = request->may_grow;
	rc->queues.ring_size = request->ring_size ? request->ring_size : size->ring;
	qp_count++;
	error = create_queues(rc, device, size);
	if (error) {
		rc_release(rc);
		rc_free(rc);
		return qp_shortage(error);
	}
	*result = rc;
	return REASON_NONE;
}

static void lay_out(struct rc *rc, uint8_t *memory, uint32_t ring_size, size_t registered_size)
{
	struct rc_controls *controls = (void *)(memory + registered_size);
	struct rc_queues *queues = &rc->queues;

	rc->link.rx = (struct ring){ &controls->rx, memory, ring_size };
	rc->link.tx = (struct ring){ &controls->tx, memory + ring_size, ring_size };
	queues->scratch = (void *)(memory + 2 * (size_t)ring_size);
	queues->sent_imms = (void *)(queues->scratch + 1);
	queues->imms = queues->sent_imms + queues->send_depth;
	queues->ring_size = ring_size;
	if (shared_cq_has_clock(queues->receive_cq))
		rc->link.device_marks = controls->device_marks;
}

enum reason rc_add_memory(struct rc *rc, uint8_t ring_shift, struct wire_region *region)
{
	struct rc_queues *queues = &rc->queues;
	const uint32_t ring_size = UINT32_C(1) << ring_shift;
	const size_t registered_size = round_to_pages(
		2 * (size_t)ring_size + sizeof(struct rc_scratch) +
		(queues->send_depth + queues->receive_depth) * sizeof(struct wire_imm));
	/* The control words that the stream trusts lie beyond the peer's reach. */
	const size_t size = registered_size + round_to_pages(sizeof(struct rc_controls));
	uint8_t *memory = memory_map(size, -1);

	if (!memory)
		return REASON_NO_MEMORY;
	/* Until a stream has the link, a forked child would not know to unmap it. */
	madvise(memory, size, MADV_DONTFORK);
	memory_tune(memory, size);
	queues->mr = verbs.reg_mr(queues->qp.pd, memory, registered_size,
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
		error = verbs.modify_qp(rc->queues.qp.handle, &attributes, mask);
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
	queues->has_stray_qp = !qp_destroy(&queues->qp);
	if (queues->has_stray_qp)
		shared_cq_ignore(queues->receive_cq, &rc->cq_client);
	else if (queues->receive_cq)
		shared_cq_release(queues->receive_cq, queues->receive_depth);
	/* One that stays must not post the job again. */
	if (queues->send_cq && verbs.destroy_cq(queues->send_cq))
		queues->send_cq->cq_context = NULL;
	if (queues->mr)
		verbs.dereg_mr(queues->mr);
	rc_release_large_rings(rc);
	qp_free_domains(&queues->qp, queues->device);
	worker_cancel(&rc->job);
	qp_count--;
}

void rc_free(struct rc *rc)
{
	if (rc->link.mapping)
		memory_unmap(rc->link.mapping, rc->link.mapping_size);
	if (rc->rx.large.data)
		memory_unmap(rc->rx.large.data, rc->rx.large.size);
	if (rc->tx.large.data)
		memory_unmap(rc->tx.large.data, rc->tx.large.size);
	if (!rc->queues.has_stray_qp)
		pool_free(&rc_pool, rc);
}

static void reset_in_child(void)
{
	qp_count = 0;
}
AT_FORK(reset_in_child);
