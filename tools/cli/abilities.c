#include "abilities.h"

#ifdef HAVE_RDMA
#include <dlfcn.h>

#define VERBS_CALLS(X)      \
	X(get_device_list)  \
	X(free_device_list) \
	X(open_device)      \
	X(close_device)     \
	X(query_device)     \
	X(alloc_pd)         \
	X(dealloc_pd)       \
	X(create_cq) X(destroy_cq) X(create_qp) X(destroy_qp) X(attach_mcast) X(detach_mcast)

static struct {
#define MEMBER(name) __typeof__(&ibv_##name) name;
	VERBS_CALLS(MEMBER)
	int (*query_port)(struct ibv_context *context, uint8_t port,
			  struct ibv_port_attr *attributes);
} verbs;

const char *abilities_load_libraries(void)
{
	void *library = dlopen("libibverbs.so.1", RTLD_NOW);
	void *manager = library ? dlopen("librdmacm.so.1", RTLD_NOW) : NULL;

	if (!manager)
		return dlerror();
	/* In a forked child, Shunt has to be able to load it afresh. */
	dlclose(manager);
#define FIND(name) *(void **)&verbs.name = dlsym(library, "ibv_" #name);
	VERBS_CALLS(FIND)
	FIND(query_port)
	return NULL;
}

/* Attaching alone joins nothing on the fabric. Each process has a group of its own. */
static bool attaches(struct ibv_qp *qp)
{
	const uint16_t self = (uint16_t)getpid();
	const union ibv_gid group = { .raw = { 0xff, 0x12, [14] = (uint8_t)(self >> 8),
					       (uint8_t)self } };
	const uint16_t first_multicast_lid = 0xc000;

	return !verbs.attach_mcast(qp, &group, first_multicast_lid) &&
	       !verbs.detach_mcast(qp, &group, first_multicast_lid);
}

/* A shortage says nothing against the device. */
static bool makes_qp(struct abilities *abilities, struct ibv_pd *pd, struct ibv_cq *cq,
		     enum ibv_qp_type type)
{
	struct ibv_qp_init_attr wanted = {
		.send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = type
	};
	struct ibv_qp *qp = pd && cq ? verbs.create_qp(pd, &wanted) : NULL;

	if (!qp)
		return !pd || !cq || errno == ENOMEM;
	if (type == IBV_QPT_UD)
		abilities->can_attach = attaches(qp);
	verbs.destroy_qp(qp);
	return true;
}

static void try_queue_pairs(struct abilities *abilities, struct ibv_context *context)
{
	struct ibv_pd *pd = verbs.alloc_pd(context);
	struct ibv_cq *cq = verbs.create_cq(context, 2, NULL, NULL, 0);

	abilities->can_attach = true;
	abilities->has_rc = makes_qp(abilities, pd, cq, IBV_QPT_RC);
	abilities->has_ud = context->device->transport_type != IBV_TRANSPORT_IWARP &&
			    makes_qp(abilities, pd, cq, IBV_QPT_UD);
	abilities->can_attach &= abilities->has_ud;
	if (cq)
		verbs.destroy_cq(cq);
	if (pd)
		verbs.dealloc_pd(pd);
}

static int examine(struct abilities *abilities, struct ibv_device *device, unsigned int port)
{
	struct ibv_context *context = verbs.open_device(device);
	int error;

	if (!context)
		return errno ? errno : EIO;
	error = verbs.query_device(context, &abilities->device);
	if (!error)
		error = verbs.query_port(context, (uint8_t)port, &abilities->port);
	if (!error)
		try_queue_pairs(abilities, context);
	verbs.close_device(context);
	return error;
}

int abilities_find(struct abilities *abilities, const struct port *port)
{
	struct ibv_device **devices =
		abilities_load_libraries() ? NULL : verbs.get_device_list(NULL);
	int error = ENODEV;

	*abilities = (struct abilities){ 0 };
	for (struct ibv_device **device = devices; device && *device; device++)
		if (!strcmp((*device)->name, port->device))
			error = examine(abilities, *device, port->number);
	if (devices)
		verbs.free_device_list(devices);
	return error;
}
#endif
