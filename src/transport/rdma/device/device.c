#include "transport/rdma/device/device.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/at_fork.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/ownfd.h"
#include "base/pool.h"
#include "base/sys.h"
#include "config/config.h"
#include "reactor/fd_copy.h"

#define MAX_CM_CONTEXTS 64
#define REMOVAL_INTERVAL (250 * MILLISECOND)
#define SYSFS_CLASS "/sys/class/infiniband_verbs"
#define ACK_TIMEOUT_UNIT UINT64_C(4096)
#define LOSSES_SURVIVED 3

_Atomic uint64_t rdma_automatic_timeout = 750 * MILLISECOND;

static struct pool device_pool = POOL_INIT(struct device);
static struct list devices = LIST_INIT(devices);
/* The contexts that librdmacm has opened for us, with their descriptors adopted. */
static struct ibv_context *cm_contexts[MAX_CM_CONTEXTS];
static struct job removal_job;

static int adopt_context(struct ibv_context *context)
{
	const int error = fd_copy_adopt(&context->cmd_fd);

	return error ? error : fd_copy_adopt(&context->async_fd);
}

static void close_context(struct ibv_context *context)
{
	fd_copy_release(&context->cmd_fd);
	fd_copy_release(&context->async_fd);
	verbs.close_device(context);
}

static struct ibv_context **find_cm_context(const struct ibv_context *context)
{
	for (size_t i = 0; i < MAX_CM_CONTEXTS; i++)
		if (cm_contexts[i] == context)
			return &cm_contexts[i];
	return NULL;
}

static int adopt_cm_context(struct ibv_context *context)
{
	struct ibv_context **slot = find_cm_context(context);

	if (library_is_shared())
		return 0;
	if (!slot)
		slot = find_cm_context(NULL);
	if (!slot)
		return -EMFILE;
	*slot = context;
	return adopt_context(context);
}

static void lose_users(struct device *device, uint8_t port)
{
	list_for_each_safe(node, &device->users) {
		struct device_user *user = container_of(node, struct device_user, node);

		if (!port || user->port == port)
			user->lost(user);
	}
}

static void device_close(struct device *device)
{
	lose_users(device, 0);
	completions_close(&device->completions);
	if (device->worker_channel) {
		worker_unwatch(device->worker_channel->fd, &device->channel_job);
		channel_close(device->worker_channel);
	}
	if (device->context) {
		worker_unwatch(device->context->async_fd, &device->event_job);
		close_context(device->context);
	}
	list_remove(&device->node);
	pool_free(&device_pool, device);
}

static void read_channel(struct job *job)
{
	const struct device *device = container_of(job, struct device, channel_job);
	struct ibv_cq *cq;
	void *context;

	while (!verbs.get_cq_event(device->worker_channel, &cq, &context)) {
		verbs.ack_cq_events(cq, 1);
		if (context)
			worker_post(context, 0);
	}
}

static void read_events(struct job *job)
{
	struct device *device = container_of(job, struct device, event_job);
	struct ibv_async_event event;
	struct device_user *user;

	while (!verbs.get_async_event(device->context, &event)) {
		/* First, since destroying the object that it names would wait for it. */
		verbs.ack_async_event(&event);
		log_debug("%s: event %d", device->context->device->name, event.event_type);
		switch (event.event_type) {
		case IBV_EVENT_QP_FATAL:
		case IBV_EVENT_QP_REQ_ERR:
		case IBV_EVENT_QP_ACCESS_ERR:
			user = event.element.qp->qp_context;
			if (user)
				user->lost(user);
			break;
		case IBV_EVENT_PORT_ERR:
			lose_users(device, (uint8_t)event.element.port_num);
			break;
		case IBV_EVENT_CQ_ERR:
			device_close(device);
			return;
		case IBV_EVENT_DEVICE_FATAL:
			device_removed(device->cm_context);
			return;
		default:
			break;
		}
	}
}

static struct device *device_find(const struct ibv_context *cm_context)
{
	list_for_each(node, &devices) {
		struct device *device = container_of(node, struct device, node);

		if (device->cm_context == cm_context)
			return device;
	}
	return NULL;
}

static bool path_exists(const char *path)
{
	return sys_call(SYS_faccessat, AT_FDCWD, path, F_OK) != -ENOENT;
}

/* A container's device nodes stay, and a chroot has no /sys, so look at both. */
static bool is_being_removed(const struct ibv_context *context)
{
	struct statx node = { .stx_nlink = 1 };

	if (ownfd_is(context->cmd_fd))
		sys_call(SYS_statx, context->cmd_fd, "", AT_EMPTY_PATH, STATX_NLINK, &node);
	return !node.stx_nlink ||
	       (!path_exists(context->device->dev_path) && path_exists(SYSFS_CLASS));
}

/*
 * Depending on the order in which its modules were loaded, the kernel may wait for our descriptors
 * before it sends any event.
 */
static void look_for_removals(struct job *job)
{
	list_for_each_safe(node, &devices) {
		const struct device *device = container_of(node, struct device, node);

		if (is_being_removed(device->context))
			device_removed(device->cm_context);
	}
	for (size_t i = 0; i < MAX_CM_CONTEXTS; i++)
		if (cm_contexts[i] && !device_find(cm_contexts[i]) &&
		    is_being_removed(cm_contexts[i]))
			device_removed(cm_contexts[i]);
	worker_post(job, clock_now() + REMOVAL_INTERVAL);
}

/* ConnectX raises a QP's ACK timeout to its own delay, and then waits twice as long. */
static void allow_for_resends(const struct device *device)
{
	const uint8_t floor = device->limits.local_ca_ack_delay % 32;
	const uint64_t resend_time = device_is_connectx(device)
					     ? 2 * ACK_TIMEOUT_UNIT
						       << max_u64(config.rdma.ack_timeout, floor)
					     : ACK_TIMEOUT_UNIT << config.rdma.ack_timeout;

	if (!device->iwarp)
		rdma_automatic_timeout =
			max_u64(rdma_automatic_timeout, (LOSSES_SURVIVED + 1) * resend_time);
}

static int device_open(struct device *device, const struct rdma_cm_id *id)
{
	int error;

	device->context = verbs.open_device(id->verbs->device);
	if (!device->context)
		return -errno;
	device->iwarp = id->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
	error = adopt_context(device->context);
	if (!error)
		error = -verbs.query_device(device->context, &device->limits);
	if (!error)
		error = sys_fcntl(device->context->async_fd, F_SETFL, O_NONBLOCK);
	if (!error)
		error = worker_watch(device->context->async_fd, &device->event_job);
	if (!error)
		error = channel_open(device->context, &device->worker_channel);
	if (!error)
		error = worker_watch(device->worker_channel->fd, &device->channel_job);
	if (!error)
		error = completions_open(&device->completions, device->context, &device->clock,
					 (uint32_t)device->limits.max_cqe);
	if (error)
		return error;
	device_clock_init(&device->clock, device->context, device_is_mlx5(device));
	allow_for_resends(device);
	return 0;
}

enum reason device_get(const struct rdma_cm_id *id, struct device **result)
{
	struct device *device;
	int error;

	if (!id->verbs)
		return REASON_NO_DEVICE;
	*result = device_find(id->verbs);
	if (*result)
		return REASON_NONE;
	removal_job.run = look_for_removals;
	worker_post(&removal_job, clock_now() + REMOVAL_INTERVAL);
	error = adopt_cm_context(id->verbs);
	if (error)
		return reason_of_shortage(error);
	if (config.rdma.device && strcmp(config.rdma.device, id->verbs->device->name))
		return REASON_OTHER_DEVICE;
	device = pool_alloc(&device_pool);
	if (!device)
		return REASON_NO_MEMORY;
	device->cm_context = id->verbs;
	device->channel_job.run = read_channel;
	device->event_job.run = read_events;
	list_init(&device->users);
	error = device_open(device, id);
	if (error) {
		log_info("cannot open %s: %s", id->verbs->device->name, strerrordesc_np(-error));
		device_close(device);
		return error == -EMFILE || error == -ENOMEM ? reason_of_shortage(error)
							    : REASON_NO_DEVICE;
	}
	list_append(&devices, &device->node);
	*result = device;
	return REASON_NONE;
}

int device_query_port(const struct device *device, uint8_t number, struct ibv_port_attr *port)
{
	/* The inline ibv_query_port would need the library at link time. */
	const struct verbs_context *calls = verbs_get_ctx_op(device->context, query_port);

	*port = (struct ibv_port_attr){ 0 };
	return calls ? -calls->query_port(device->context, number, port, sizeof(*port)) : -ENOSYS;
}

uint8_t device_port_mtu(const struct device *device, uint8_t number)
{
	struct ibv_port_attr port;

	return device_query_port(device, number, &port) ? 0 : (uint8_t)port.active_mtu;
}

uint64_t device_port_speed(const struct device *device, uint8_t number)
{
	/* Each is given as one bit. A lane's speed is in Mbit/s. */
	static const uint32_t speeds[] = { 2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000 };
	static const uint8_t lanes[] = { 1, 4, 8, 12, 2, 0, 0, 0 };
	struct ibv_port_attr port;

	if (device_query_port(device, number, &port) || !port.active_speed || !port.active_width)
		return 0;
	return UINT64_C(1000000) * speeds[__builtin_ctz(port.active_speed)] *
	       lanes[__builtin_ctz(port.active_width)];
}

void device_removed(struct ibv_context *cm_context)
{
	struct ibv_context **slot = find_cm_context(cm_context);
	struct device *device = device_find(cm_context);

	if (device) {
		log_info("%s was removed", device->context->device->name);
		device_close(device);
	}
	/* librdmacm would close them only when it next looks for a new device. */
	if (cm_context && slot) {
		fd_copy_close(&cm_context->cmd_fd);
		fd_copy_close(&cm_context->async_fd);
		*slot = NULL;
	}
}

void devices_close(void)
{
	worker_cancel(&removal_job);
	while (!list_is_empty(&devices))
		device_close(container_of(devices.next, struct device, node));
}

void devices_close_cm_contexts(void)
{
	for (size_t i = 0; i < MAX_CM_CONTEXTS; i++) {
		if (cm_contexts[i])
			close_context(cm_contexts[i]);
		cm_contexts[i] = NULL;
	}
}

static void reset_in_child(void)
{
	list_init(&devices);
	removal_job = (struct job){ 0 };
	memset(cm_contexts, 0, sizeof(cm_contexts));
}
AT_FORK(reset_in_child);
