#include "transport/rdma/device/qp.h"

#include "config/config.h"
#include "transport/rdma/device/pinned.h"

/* Each takes a doorbell register, of which a device has some thousands for all processes. */
#define MAX_THREAD_DOMAINS 256
#define NO_INLINE_LIMIT UINT32_MAX

static void add_thread_domain(struct qp *qp, struct device *device)
{
	struct ibv_parent_domain_init_attr parent = { .pd = qp->pd };

	if (device->thread_domains == MAX_THREAD_DOMAINS)
		return;
	parent.td = qp->thread_domain =
		ibv_alloc_td(device->context, &(struct ibv_td_init_attr){ 0 });
	if (!parent.td)
		return;
	device->thread_domains++;
	qp->parent_domain = ibv_alloc_parent_domain(device->context, &parent);
}

int qp_make_domains(struct qp *qp, struct device *device)
{
	qp->pd = verbs.alloc_pd(device->context);
	if (!qp->pd)
		return -errno;
	add_thread_domain(qp, device);
	return 0;
}

/* Told which operations will be posted, mlx5 halves the size of a send queue's entries. */
static struct ibv_qp *create_for_operations(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
	const struct verbs_context *calls = verbs_get_ctx_op(pd->context, create_qp_ex);
	struct ibv_qp_init_attr_ex attributes = {
		.qp_context = wanted->qp_context,
		.send_cq = wanted->send_cq,
		.recv_cq = wanted->recv_cq,
		.cap = wanted->cap,
		.qp_type = wanted->qp_type,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = pd,
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
				  IBV_QP_EX_WITH_RDMA_READ
	};
	struct ibv_qp *handle = calls ? calls->create_qp_ex(pd->context, &attributes) : NULL;

	wanted->cap = attributes.cap;
	return handle;
}

static int try_create(struct qp *qp, const struct device *device,
		      const struct ibv_qp_init_attr *wanted, uint32_t inline_size)
{
	struct ibv_pd *pd = qp->parent_domain ? qp->parent_domain : qp->pd;
	struct ibv_qp_init_attr attributes = *wanted;

	attributes.cap.max_inline_data = inline_size;
	/* Some providers fail without setting it. */
	errno = EINVAL;
	qp->handle = device_is_mlx5(device) && wanted->qp_type == IBV_QPT_RC
			     ? create_for_operations(pd, &attributes)
			     : verbs.create_qp(pd, &attributes);
	qp->inline_size = inline_size ? attributes.cap.max_inline_data : 0;
	return qp->handle ? 0 : -errno;
}

/* No call gives a device's limit on inline data, so it is searched for, once. */
static int find_inline_limit(struct qp *qp, struct device *device,
			     const struct ibv_qp_init_attr *wanted, uint32_t refused)
{
	uint32_t accepted = 0;
	const int error = try_create(qp, device, wanted, 0);

	if (error)
		return error;
	for (qp_destroy(qp); refused - accepted > 1; qp_destroy(qp)) {
		const uint32_t size = accepted + (refused - accepted) / 2;

		*(try_create(qp, device, wanted, size) ? &refused : &accepted) = size;
	}
	device->refused_inline_size[wanted->qp_type == IBV_QPT_UD] = refused;
	return try_create(qp, device, wanted, accepted);
}

int qp_create(struct qp *qp, struct device *device, const struct ibv_qp_init_attr *wanted)
{
	const uint32_t refused = device->refused_inline_size[wanted->qp_type == IBV_QPT_UD];
	const uint32_t size =
		(uint32_t)min_u64(config.rdma.inline_size, refused ? refused - 1 : NO_INLINE_LIMIT);
	const int error = try_create(qp, device, wanted, size);

	return error && error != -ENOMEM && size ? find_inline_limit(qp, device, wanted, size)
						 : error;
}

bool qp_destroy(struct qp *qp)
{
	const int error = qp->handle ? verbs.destroy_qp(qp->handle) : 0;

	if (error)
		qp->handle->qp_context = NULL;
	qp->handle = NULL;
	/* A device that was torn from its users has destroyed it already. */
	return !error || error == EIO;
}

void qp_free_domains(struct qp *qp, struct device *device)
{
	if (qp->parent_domain)
		verbs.dealloc_pd(qp->parent_domain);
	if (qp->thread_domain) {
		ibv_dealloc_td(qp->thread_domain);
		device->thread_domains--;
	}
	if (qp->pd)
		verbs.dealloc_pd(qp->pd);
}

enum reason qp_shortage(int error)
{
	return error == -ENOMEM && pinned_limit() != SIZE_MAX ? REASON_NO_LOCKED_MEMORY
							      : REASON_NO_QUEUE_PAIRS;
}
