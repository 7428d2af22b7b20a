#include "transport/rdma/device/fabric.h"

#include <string.h>
#include <sys/resource.h>

#include "base/at_fork.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "config/config.h"
#include "reactor/fd_copy.h"

/* Looking for libraries and devices is slow, so a failure is remembered for this long. */
#define OBSTACLE_LIFETIME (2 * SECOND)
/* No connection fits in less, and libibverbs would print a warning. */
#define LEAST_LOCKED_MEMORY ((rlim_t)64 * 1024)
/* Requests from anyone on the network must not keep the worker from its other jobs. */
#define EVENT_BATCH 2
#define ECN_MASK 3
#define ECN_CAPABLE 2

static struct rdma_event_channel *channel;
static struct job channel_job;
static void (*close_hook)(void);
static _Atomic uint64_t obstacle_until;
static _Atomic uint8_t obstacle;

static void dispatch(struct rdma_cm_event *original)
{
	const struct rdma_conn_param *parameters = &original->param.conn;
	struct fabric_event event = { .type = original->event,
				      .id = original->id,
				      .qp_num = parameters->qp_num };
	struct fabric_client *client = original->id->context;

	if (original->id->qp_type == IBV_QPT_UD) {
		event.qp_num = original->param.ud.qp_num;
		event.address = original->param.ud.ah_attr;
	}
	/* The private data lies at the same place in both kinds of parameters. */
	if (parameters->private_data)
		memcpy(event.data, parameters->private_data, parameters->private_data_len);
	log_debug("connection event %d, status %d", original->event, original->status);
	cm.ack_cm_event(original);
	if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL)
		device_removed(event.id->verbs);
	else if (client)
		client->event(client, &event);
}

static void read_channel(struct job *job)
{
	struct rdma_cm_event *event;

	for (int i = 0; i < EVENT_BATCH; i++) {
		if (cm.get_cm_event(channel, &event))
			return;
		dispatch(event);
	}
	worker_post(job, 0);
}

static void fabric_close(void)
{
	if (close_hook)
		close_hook();
	devices_close();
	if (channel) {
		worker_unwatch(channel->fd, &channel_job);
		fd_copy_release(&channel->fd);
		cm.destroy_event_channel(channel);
		channel = NULL;
	}
	if (library_unload())
		devices_close_cm_contexts();
}

static bool may_lock_memory(void)
{
	struct rlimit limit = { 0 };

	return sys_call(SYS_prlimit64, 0, RLIMIT_MEMLOCK, NULL, &limit) ||
	       limit.rlim_cur >= LEAST_LOCKED_MEMORY || !sys_call(SYS_geteuid);
}

static enum reason open_channel(void)
{
	int error;

	if (!may_lock_memory())
		return REASON_NO_LOCKED_MEMORY;
	if (!library_load())
		return REASON_NO_RDMA_LIBRARY;
	channel = cm.create_event_channel();
	if (!channel)
		return errno == EMFILE ? REASON_NO_DESCRIPTORS : REASON_NO_DEVICE;
	channel_job.run = read_channel;
	error = library_is_shared() ? ownfd_adopt(&channel->fd) : fd_copy_adopt(&channel->fd);
	if (!error)
		error = sys_fcntl(channel->fd, F_SETFL, O_NONBLOCK);
	if (!error)
		error = worker_watch(channel->fd, &channel_job);
	return error ? reason_of_shortage(error) : REASON_NONE;
}

enum reason fabric_known_obstacle(void)
{
	return clock_coarse() < load_acquire(&obstacle_until) ? load_relaxed(&obstacle)
							      : REASON_NONE;
}

enum reason fabric_open(void)
{
	enum reason reason;

	if (channel)
		return REASON_NONE;
	reason = fabric_known_obstacle();
	if (reason)
		return reason;
	reason = open_channel();
	if (!reason) {
		worker_on_exit(fabric_close);
		return REASON_NONE;
	}
	fabric_close();
	store_relaxed(&obstacle, (uint8_t)reason);
	store_release(&obstacle_until, clock_coarse() + OBSTACLE_LIFETIME);
	return reason;
}

struct sockaddr_storage fabric_address(const struct endpoint *endpoint, uint16_t port,
				       uint32_t scope)
{
	struct sockaddr_storage address = { 0 };
	struct endpoint moved = *endpoint;

	moved.port = port;
	endpoint_to_sockaddr(&moved, &address);
	if (address.ss_family == AF_INET6)
		((struct sockaddr_in6 *)&address)->sin6_scope_id = scope;
	return address;
}

enum reason fabric_create_id(struct fabric_client *client, enum rdma_port_space space,
			     struct rdma_cm_id **id)
{
	return cm.create_id(channel, id, client, space) ? reason_of_shortage(-errno) : REASON_NONE;
}

enum reason fabric_bind(struct fabric_client *client, enum rdma_port_space space,
			struct sockaddr_storage *address, struct rdma_cm_id **id,
			struct device **device)
{
	enum reason reason = fabric_create_id(client, space, id);

	if (reason)
		return reason;
	if (cm.bind_addr(*id, (struct sockaddr *)address))
		reason = errno == EADDRINUSE ? REASON_RENDEZVOUS_BUSY : REASON_NO_DEVICE;
	else
		reason = device_get(*id, device);
	if (reason)
		fabric_destroy_id(id);
	return reason;
}

void fabric_destroy_id(struct rdma_cm_id **id)
{
	if (*id)
		cm.destroy_id(*id);
	*id = NULL;
}

int fabric_traffic_class(int socket_tos)
{
	int tos = socket_tos > 0 ? socket_tos & ~ECN_MASK : 0;

	if (!tos && config.rdma.dscp < 0 && !config.rdma.ecn)
		return -1;
	if (!tos && config.rdma.dscp >= 0)
		tos = config.rdma.dscp << 2;
	return config.rdma.ecn ? tos | ECN_CAPABLE : tos;
}

void fabric_set_traffic_class(struct rdma_cm_id *id, int traffic_class)
{
	uint8_t tos = (uint8_t)traffic_class;

	if (traffic_class >= 0)
		cm.set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof(tos));
}

void fabric_mark(struct ibv_ah_attr *address, int traffic_class)
{
	if (traffic_class >= 0)
		address->grh.traffic_class = (uint8_t)traffic_class;
	if (config.rdma.service_level >= 0)
		address->sl = (uint8_t)config.rdma.service_level;
}

void fabric_on_close(void (*hook)(void))
{
	close_hook = hook;
}

void fabric_reconsider(void)
{
	store_relaxed(&obstacle_until, 0);
}

static void reset_in_child(void)
{
	channel = NULL;
	channel_job = (struct job){ 0 };
}
AT_FORK(reset_in_child);
