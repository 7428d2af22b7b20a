#include "transport/rdma/device/detours.h"

#include "base/fd_thread.h"
#include "reactor/fd_copy.h"
#include "transport/rdma/device/library.h"

/* Every argument and result here is an integer or a pointer, and so travels in one register. */
struct call {
	long (*function)(long, long, long, long, long);
	long arguments[5], result;
};

static struct verbs_calls direct_verbs;
static struct cm_calls direct_cm;

static void make_call(void *argument)
{
	struct call *call = argument;
	const long *a = call->arguments;

	fd_copies_follow();
	call->result = call->function(a[0], a[1], a[2], a[3], a[4]);
}

static long take_detour(void (*function)(void), long a, long b, long c, long d, long e)
{
	struct call call = { (__typeof__(call.function))function, { a, b, c, d, e }, 0 };

	fd_thread_run(make_call, &call);
	return call.result;
}

#define PADDED(function, a, b, c, d, e, ...)                                                \
	take_detour((void (*)(void))(function), (long)(a), (long)(b), (long)(c), (long)(d), \
		    (long)(e))
/* DETOUR(function, arguments...) has the type of that call. */
#define DETOUR(function, ...) \
	((__typeof__((function)(__VA_ARGS__)))PADDED(function, __VA_ARGS__, 0, 0, 0, 0, 0))

/* NOLINTBEGIN(performance-no-int-to-ptr): those results were pointers before. */

static struct ibv_device **get_device_list(int *count)
{
	return DETOUR(direct_verbs.get_device_list, count);
}

static struct ibv_context *open_device(struct ibv_device *device)
{
	return DETOUR(direct_verbs.open_device, device);
}

static int close_device(struct ibv_context *context)
{
	return DETOUR(direct_verbs.close_device, context);
}

/* Some providers read sysfs for this. */
static int query_device(struct ibv_context *context, struct ibv_device_attr *limits)
{
	return DETOUR(direct_verbs.query_device, context, limits);
}

static struct ibv_comp_channel *create_comp_channel(struct ibv_context *context)
{
	return DETOUR(direct_verbs.create_comp_channel, context);
}

static int destroy_comp_channel(struct ibv_comp_channel *channel)
{
	return DETOUR(direct_verbs.destroy_comp_channel, channel);
}

/* Some providers ask netlink for the neighbour. */
static struct ibv_ah *create_ah(struct ibv_pd *pd, struct ibv_ah_attr *address)
{
	return DETOUR(direct_verbs.create_ah, pd, address);
}

static struct ibv_ah *create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *completion,
					struct ibv_grh *grh, uint8_t port)
{
	return DETOUR(direct_verbs.create_ah_from_wc, pd, completion, grh, port);
}

/* It may read the table of GIDs from sysfs. */
static int init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *completion,
			   struct ibv_grh *grh, struct ibv_ah_attr *address)
{
	return DETOUR(direct_verbs.init_ah_from_wc, context, port, completion, grh, address);
}

static struct rdma_event_channel *create_event_channel(void)
{
	return (struct rdma_event_channel *)PADDED(direct_cm.create_event_channel, 0, 0, 0, 0, 0,
						   0);
}

/* NOLINTEND(performance-no-int-to-ptr) */

static void destroy_event_channel(struct rdma_event_channel *channel)
{
	DETOUR(direct_cm.destroy_event_channel, channel);
}

/* It looks for devices while it knows none. */
static int create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
		     enum rdma_port_space space)
{
	return DETOUR(direct_cm.create_id, channel, id, context, space);
}

/* A device that is gone is closed with its last id. */
static int destroy_id(struct rdma_cm_id *id)
{
	return DETOUR(direct_cm.destroy_id, id);
}

/* This and the next open the device that an id is the first to meet. */
static int bind_addr(struct rdma_cm_id *id, struct sockaddr *address)
{
	return DETOUR(direct_cm.bind_addr, id, address);
}

static int get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	return DETOUR(direct_cm.get_cm_event, channel, event);
}

/* The first call looks for ibacm. */
static int resolve_route(struct rdma_cm_id *id, int timeout)
{
	return DETOUR(direct_cm.resolve_route, id, timeout);
}

void detours_install(void)
{
	/* libibverbs is loaded only once. */
	if (!direct_verbs.open_device) {
		direct_verbs = verbs;
		verbs.get_device_list = get_device_list;
		verbs.open_device = open_device;
		verbs.close_device = close_device;
		verbs.query_device = query_device;
		verbs.create_comp_channel = create_comp_channel;
		verbs.destroy_comp_channel = destroy_comp_channel;
		verbs.create_ah = create_ah;
		verbs.create_ah_from_wc = create_ah_from_wc;
		verbs.init_ah_from_wc = init_ah_from_wc;
	}
	/* The program's own calls need librdmacm's contexts in the program's table. */
	if (library_is_shared())
		return;
	direct_cm = cm;
	cm.create_event_channel = create_event_channel;
	cm.destroy_event_channel = destroy_event_channel;
	cm.create_id = create_id;
	cm.destroy_id = destroy_id;
	cm.bind_addr = bind_addr;
	cm.get_cm_event = get_cm_event;
	cm.resolve_route = resolve_route;
}
