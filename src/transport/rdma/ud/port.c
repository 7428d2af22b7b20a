#include "transport/rdma/ud/port.h"

#include <string.h>
#include <sys/resource.h>

#include "base/at_fork.h"
#include "base/log.h"
#include "base/pool.h"
#include "base/sys.h"
#include "ring/placement.h"
#include "transport/rdma/ud/ud.h"

#define LEAST_RECEIVES 16
/* Of the limit on locked memory, so that TCP's rings have the rest. */
#define LIMIT_SHARE 4
#define SLOT_ALIGNMENT 64

struct lock ud_receive_lock, ud_send_lock;
struct list ud_ports = LIST_INIT(ud_ports);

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

static uint32_t choose_depth(const struct ud_port *ud_port)
{
	const struct ibv_device_attr *limits = &ud_port->device->limits;
	uint64_t depth = min_u64(config.rdma.datagram_depth,
				 min_u64((uint64_t)limits->max_qp_wr, (uint64_t)limits->max_cqe));
	struct rlimit limit = { 0 };

	if (sys_call(SYS_geteuid) && !sys_call(SYS_prlimit64, 0, RLIMIT_MEMLOCK, NULL, &limit))
		depth = min_u64(depth, limit.rlim_cur / LIMIT_SHARE / ud_port->slot_size);
	return (uint32_t)max_u64(depth, LEAST_RECEIVES);
}

static bool add_memory(struct ud_port *ud_port)
{
	for (uint32_t depth = choose_depth(ud_port); depth >= LEAST_RECEIVES; depth /= 2) {
		const size_t size = (size_t)(UD_PORT_SEND_DEPTH + depth) * ud_port->slot_size;
		uint8_t *memory = sys_map(size, -1);

		if (!memory)
			continue;
		sys_call(SYS_madvise, memory, size, MADV_DONTFORK);
		memory_tune(memory, size);
		ud_port->mr = verbs.reg_mr(ud_port->pd, memory, size, IBV_ACCESS_LOCAL_WRITE);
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

static bool has_clock(struct ibv_context *context)
{
	const struct verbs_context *calls = verbs_get_ctx_op(context, query_device_ex);
	struct ibv_device_attr_ex device = { 0 };

	return calls && !calls->query_device_ex(context, NULL, &device, sizeof(device)) &&
	       device.completion_timestamp_mask;
}

static bool create_cqs(struct ud_port *ud_port)
{
	struct ibv_context *context = ud_port->device->context;
	struct ibv_cq_init_attr_ex timed = {
		.cqe = ud_port->receive_depth,
		.channel = ud_port->channel,
		.wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_SRC_QP | IBV_WC_EX_WITH_SLID |
			    IBV_WC_EX_WITH_SL | IBV_WC_EX_WITH_DLID_PATH_BITS |
			    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK
	};

	if (has_clock(context))
		ud_port->timed_cq = ibv_create_cq_ex(context, &timed);
	ud_port->receive_cq = ud_port->timed_cq ? ibv_cq_ex_to_cq(ud_port->timed_cq)
						: verbs.create_cq(context, (int)timed.cqe, NULL,
								  ud_port->channel, 0);
	ud_port->send_cq = verbs.create_cq(context, UD_PORT_SEND_DEPTH, NULL, NULL, 0);
	return ud_port->receive_cq && ud_port->send_cq;
}

static bool create_qp(struct ud_port *ud_port)
{
	const struct ibv_qp_init_attr attributes = { .qp_context = &ud_port->user,
						     .send_cq = ud_port->send_cq,
						     .recv_cq = ud_port->receive_cq,
						     .cap = { .max_send_wr = UD_PORT_SEND_DEPTH,
							      .max_recv_wr = ud_port->receive_depth,
							      .max_send_sge = 1,
							      .max_recv_sge = 1 },
						     .qp_type = IBV_QPT_UD };

	ud_port->qp = device_create_qp(ud_port->pd, &attributes, &ud_port->inline_size);
	return ud_port->qp != NULL;
}

static int start_qp(const struct ud_port *ud_port, struct ibv_qp_attr *initial, int mask)
{
	struct ibv_qp_attr receiving = { .qp_state = IBV_QPS_RTR };
	struct ibv_qp_attr sending = { .qp_state = IBV_QPS_RTS };
	int error = verbs.modify_qp(ud_port->qp, initial, mask);

	if (!error)
		error = verbs.modify_qp(ud_port->qp, &receiving, IBV_QP_STATE);
	return error ? error : verbs.modify_qp(ud_port->qp, &sending, IBV_QP_STATE | IBV_QP_SQ_PSN);
}

static enum reason build(struct ud_port *ud_port, struct ibv_qp_attr *initial, int mask)
{
	int error;

	if (query_port(ud_port, initial->port_num))
		return REASON_NO_DEVICE;
	error = channel_open(ud_port->device->context, &ud_port->channel);
	if (error)
		return reason_of_shortage(error);
	ud_port->pd = verbs.alloc_pd(ud_port->device->context);
	if (!ud_port->pd)
		return REASON_NO_QUEUE_PAIRS;
	if (!add_memory(ud_port))
		return REASON_NO_LOCKED_MEMORY;
	if (!create_cqs(ud_port) || !create_qp(ud_port) || start_qp(ud_port, initial, mask))
		return REASON_NO_QUEUE_PAIRS;
	error = ud_port_start_receiving(ud_port);
	return error ? reason_of_shortage(error) : REASON_NONE;
}

void ud_port_close(struct ud_port *ud_port, enum reason reason)
{
	struct ibv_qp_attr stopped = { .qp_state = IBV_QPS_ERR };

	/* What has arrived is good, and what has not left may be going through the kernel. */
	ud_ports_drain();
	store_release(&ud_port->failed, true);
	if (ud_port->qp)
		verbs.modify_qp(ud_port->qp, &stopped, IBV_QP_STATE);
	ud_port_stop_receiving(ud_port);
	while (!list_is_empty(&ud_port->users)) {
		struct ud_port_user *user =
			container_of(ud_port->users.next, struct ud_port_user, node);

		user->lost(user, reason);
	}
	if (ud_port->qp)
		device_destroy_qp(ud_port->qp);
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
	if (ud_port->pd)
		verbs.dealloc_pd(ud_port->pd);
	worker_cancel(&ud_port->job);
	list_remove(&ud_port->user.node);
	pool_free(&ud_port_pool, ud_port);
}

static void device_lost(struct device_user *user)
{
	ud_port_close(container_of(user, struct ud_port, user), REASON_DEVICE_LOST);
}

static enum reason ud_port_get(struct rdma_cm_id *id, struct ud_port **result)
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
	list_for_each(node, &ud_ports) {
		*result = ud_port = container_of(node, struct ud_port, node);
		if (ud_port->device == device && ud_port->user.port == initial.port_num &&
		    ud_port->pkey_index == initial.pkey_index)
			return load_acquire(&ud_port->failed) ? REASON_LINK_FAILED : REASON_NONE;
	}
	*result = ud_port = pool_alloc(&ud_port_pool);
	if (!ud_port)
		return REASON_NO_MEMORY;
	ud_port->device = device;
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
	const enum reason reason = ud_port_get(id, &ud_port);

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

static void reset_in_child(void)
{
	list_init(&ud_ports);
	lock_reset(&ud_receive_lock);
	lock_reset(&ud_send_lock);
}
AT_FORK(reset_in_child);
