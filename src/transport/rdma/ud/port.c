#include "transport/rdma/ud/port.h"

#include <string.h>

#include "base/log.h"
#include "base/pool.h"
#include "base/sys.h"
#include "ring/placement.h"
#include "transport/rdma/device/pinned.h"
#include "transport/rdma/ud/ud.h"

/* Fewer would drop a burst that comes between two of the worker's looks. */
#define LEAST_RECEIVES 255
/* Of what may still be pinned, so that TCP's rings have the rest. */
#define LIMIT_SHARE 4
#define SLOT_ALIGNMENT 64

static struct pool ud_port_pool = POOL_INIT(struct ud_port);

static int query_port(struct ud_port *ud_port, uint8_t number)
{
	struct ibv_port_attr port;
	const int error = device_query_port(ud_port->device, number, &port);

	if (error)
		return error;
	if (port.state != IBV_PORT_ACTIVE)
		return -ENETDOWN;
	ud_port->ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
	ud_port->mtu = (uint32_t)UD_MIN_MTU << (port.active_mtu - IBV_MTU_256);
	/* A packet that does not fit its buffer would be the end of the queue pair. */
	ud_port->slot_size = (uint32_t)max_u64(ud_port->mtu, UD_GROUP_MTU) + SLOT_ALIGNMENT;
	return 0;
}

static uint32_t most_receives(const struct ud_port *ud_port)
{
	const struct ibv_device_attr *limits = &ud_port->device->limits;

	return (uint32_t)min_u64(min_u64((uint64_t)limits->max_qp_wr, (uint64_t)limits->max_cqe),
				 config.rdma.datagram_depth);
}

static bool add_memory(struct ud_port *ud_port)
{
	const uint32_t most = most_receives(ud_port);
	const uint64_t affordable = pinned_room() / LIMIT_SHARE / ud_port->slot_size;
	const uint32_t least = (uint32_t)min_u64(most, LEAST_RECEIVES);
	uint32_t depth = (uint32_t)max_u64(min_u64(most, affordable), least);

	/* Devices add one to the size of a CQ, and round that up to a power of two. */
	for (depth -= is_power_of_two(depth); depth + 1 >= least; depth /= 2) {
		const size_t size = (size_t)(UD_PORT_SEND_DEPTH + depth) * ud_port->slot_size;
		uint8_t *memory = sys_map(size, -1);

		if (!memory)
			continue;
		sys_call(SYS_madvise, memory, size, MADV_DONTFORK);
		memory_tune(memory, size);
		ud_port->mr = verbs.reg_mr(ud_port->qp.pd, memory, size, IBV_ACCESS_LOCAL_WRITE);
		if (ud_port->mr) {
			ud_port->memory = memory;
			ud_port->memory_size = size;
			ud_port->receive_depth = depth;
			return true;
		}
		sys_unmap(memory, size);
	}
	return false;
}

static int create_qp(struct ud_port *ud_port)
{
	const struct device *device = ud_port->device;
	struct ibv_qp_init_attr attributes = { .qp_context = &ud_port->user,
					       .send_cq = ud_port->send_cq,
					       .cap = { .max_send_wr = UD_PORT_SEND_DEPTH - 1,
							.max_recv_wr = ud_port->receive_depth,
							.max_send_sge = 1,
							.max_recv_sge = 1 },
					       .qp_type = IBV_QPT_UD };

	ud_port->timed_cq = device_clock_create_cq(&device->clock, ud_port->receive_depth, NULL,
						   ud_port->channel);
	attributes.recv_cq = ud_port->receive_cq =
		ud_port->timed_cq ? ibv_cq_ex_to_cq(ud_port->timed_cq)
				  : verbs.create_cq(device->context, (int)ud_port->receive_depth,
						    NULL, ud_port->channel, 0);
	return attributes.recv_cq ? qp_create(&ud_port->qp, ud_port->device, &attributes) : -errno;
}

static int create_queues(struct ud_port *ud_port)
{
	struct device *device = ud_port->device;
	int error;

	ud_port->send_cq = verbs.create_cq(device->context, UD_PORT_SEND_DEPTH - 1, NULL, NULL, 0);
	if (!ud_port->send_cq)
		return -errno;
	error = create_qp(ud_port);
	if (error != -EOPNOTSUPP || !ud_port->timed_cq)
		return error;
	/* Only now does mlx5 say that its stamps cannot have that format. */
	device->clock.mask = 0;
	verbs.destroy_cq(ud_port->receive_cq);
	return create_qp(ud_port);
}

static int start_qp(const struct ud_port *ud_port, struct ibv_qp_attr *initial, int mask)
{
	struct ibv_qp_attr receiving = { .qp_state = IBV_QPS_RTR };
	struct ibv_qp_attr sending = { .qp_state = IBV_QPS_RTS };
	int error = verbs.modify_qp(ud_port->qp.handle, initial, mask);

	if (!error)
		error = verbs.modify_qp(ud_port->qp.handle, &receiving, IBV_QP_STATE);
	return error ? error
		     : verbs.modify_qp(ud_port->qp.handle, &sending, IBV_QP_STATE | IBV_QP_SQ_PSN);
}

static enum reason build(struct ud_port *ud_port, struct ibv_qp_attr *initial, int mask)
{
	int error;

	if (query_port(ud_port, initial->port_num))
		return REASON_NO_DEVICE;
	error = channel_open(ud_port->device->context, &ud_port->channel);
	if (error)
		return reason_of_shortage(error);
	if (qp_make_domains(&ud_port->qp, ud_port->device))
		return REASON_NO_QUEUE_PAIRS;
	if (!add_memory(ud_port))
		return REASON_NO_LOCKED_MEMORY;
	ud_port_prepare_sends(ud_port);
	error = create_queues(ud_port);
	if (error)
		return qp_shortage(error);
	if (start_qp(ud_port, initial, mask))
		return REASON_NO_QUEUE_PAIRS;
	error = ud_port_start_receiving(ud_port);
	return error ? reason_of_shortage(error) : REASON_NONE;
}

void ud_port_close(struct ud_port *ud_port, enum reason reason)
{
	struct ibv_qp_attr stopped = { .qp_state = IBV_QPS_ERR };

	/* What has arrived is good, and what has not left may be going through the kernel. */
	ud_share_drain(ud_port->share);
	store_release(&ud_port->failed, true);
	if (ud_port->qp.handle)
		verbs.modify_qp(ud_port->qp.handle, &stopped, IBV_QP_STATE);
	ud_port_stop_receiving(ud_port);
	while (!list_is_empty(&ud_port->users)) {
		struct ud_port_user *user =
			container_of(ud_port->users.next, struct ud_port_user, node);

		user->lost(user, reason);
	}
	qp_destroy(&ud_port->qp);
	if (ud_port->send_cq)
		verbs.destroy_cq(ud_port->send_cq);
	if (ud_port->receive_cq)
		verbs.destroy_cq(ud_port->receive_cq);
	if (ud_port->channel)
		channel_close(ud_port->channel);
	if (ud_port->mr) {
		verbs.dereg_mr(ud_port->mr);
		sys_unmap(ud_port->memory, ud_port->memory_size);
	}
	qp_free_domains(&ud_port->qp, ud_port->device);
	worker_cancel(&ud_port->job);
	list_remove(&ud_port->user.node);
	pool_free(&ud_port_pool, ud_port);
}

static void device_lost(struct device_user *user)
{
	ud_port_close(container_of(user, struct ud_port, user), REASON_DEVICE_LOST);
}

static enum reason ud_port_get(struct ud_share *share, struct rdma_cm_id *id,
			       struct ud_port **result)
{
	struct ibv_qp_attr initial = { .qp_state = IBV_QPS_INIT };
	struct ud_port *ud_port;
	struct device *device;
	enum reason reason = device_get(id, &device);
	int mask = 0;

	if (reason)
		return reason;
	if (device->iwarp)
		return REASON_NO_UD;
	if (cm.init_qp_attr(id, &initial, &mask))
		return REASON_NO_DEVICE;
	initial.qp_state = IBV_QPS_INIT;
	list_for_each(node, &share->ports) {
		*result = ud_port = container_of(node, struct ud_port, node);
		if (ud_port->device == device && ud_port->user.port == initial.port_num &&
		    ud_port->pkey_index == initial.pkey_index)
			return load_acquire(&ud_port->failed) ? REASON_LINK_FAILED : REASON_NONE;
	}
	*result = ud_port = pool_alloc(&ud_port_pool);
	if (!ud_port)
		return REASON_NO_MEMORY;
	ud_port->device = device;
	ud_port->share = share;
	ud_port->pkey_index = initial.pkey_index;
	ud_port->user.lost = device_lost;
	list_init(&ud_port->users);
	device_use(device, &ud_port->user, initial.port_num);
	reason = build(ud_port, &initial, mask);
	if (reason)
		ud_port_close(ud_port, reason);
	return reason;
}

enum reason ud_port_use(struct ud_port_user *user, struct rdma_cm_id *id)
{
	struct ud_port *ud_port;
	const enum reason reason = ud_port_get(user->share, id, &ud_port);

	if (reason)
		return reason;
	if (user->ud_port)
		return user->ud_port == ud_port ? REASON_NONE : REASON_DEVICE_LOST;
	user->ud_port = ud_port;
	list_append(&ud_port->users, &user->node);
	return REASON_NONE;
}

enum reason ud_port_bind(struct ud_port_user *user, struct fabric_client *client,
			 const struct endpoint *local, int interface, struct rdma_cm_id **id)
{
	struct sockaddr_storage address = fabric_address(local, 0, (uint32_t)interface);
	struct device *device;
	enum reason reason = fabric_bind(client, RDMA_PS_UDP, &address, id, &device);

	if (!reason)
		reason = ud_port_use(user, *id);
	if (reason)
		fabric_destroy_id(id);
	return reason;
}

void ud_port_leave(struct ud_port_user *user)
{
	if (user->ud_port)
		user->ud_port->idle_since = clock_now();
	list_remove(&user->node);
	user->ud_port = NULL;
}

void ud_port_fail(struct ud_port *ud_port, const char *what, int code)
{
	if (atomic_exchange(&ud_port->failed, true))
		return;
	log_info("%s: datagrams go back to the kernel: %s %d",
		 ud_port->device->context->device->name, what, code);
	worker_post(&ud_port->job, 0);
}
