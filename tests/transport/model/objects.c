/* What the device says of itself, and what it takes to make its queues. */
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "transport/model/internal.h"

#undef ibv_reg_mr

#define TABLE_SIZE 65536
#define REMOVED ((const void *)1)
#define BOTH_STAMPS \
	(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK)

struct parent_domain {
	struct ibv_pd pd; /* with no handle */
	struct ibv_pd *real;
	bool has_thread_domain;
};

struct model model;

/* Read without a lock, as a provider finds its own part of an object. */
static struct {
	_Atomic(const void *) handle;
	struct object *object;
} table[TABLE_SIZE];
static struct verbs_context real_calls;
static _Atomic uint32_t doorbells_taken;

void model_fail(const char *what)
{
	fprintf(stderr, "the device model: %s\n", what);
	abort();
}

static void *real_library;

void *real_function(const char *name)
{
	return dlsym(real_library, name);
}

__attribute__((constructor)) static void start(void)
{
	real_library = dlopen("libibverbs-real.so", RTLD_NOW);
	model.profile = profile_find(getenv("SHUNT_TEST_DEVICE"));
	if (!model.profile)
		model_fail("SHUNT_TEST_DEVICE names no profile");
}

static size_t place_of(const void *handle, const void *other)
{
	size_t place = (uintptr_t)handle / 16 % TABLE_SIZE;

	while (table[place].handle && table[place].handle != other)
		place = (place + 1) % TABLE_SIZE;
	return place;
}

struct object *object_of(const void *handle)
{
	return table[place_of(handle, handle)].object;
}

static void object_free(struct object *object)
{
	if (object->mr) {
		struct ibv_pd *pd = object->mr->pd;

		REAL(ibv_dereg_mr)(object->mr);
		REAL(ibv_dealloc_pd)(pd);
	}
	if (object->memory)
		munmap(object->memory, object->size);
	free(object);
}

/* The kernel counts a queue as it does a memory region. NULL sets errno. */
static struct object *object_pinning(struct ibv_context *context, size_t size)
{
	struct object *object = calloc(1, sizeof(*object));
	struct ibv_pd *pd;

	if (!object || size <= 1)
		return object;
	object->size = size;
	object->memory =
		mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (object->memory == MAP_FAILED)
		object->memory = NULL;
	pd = object->memory ? REAL(ibv_alloc_pd)(context) : NULL;
	if (pd) {
		madvise(object->memory, size, MADV_DONTFORK);
		object->mr = REAL(ibv_reg_mr)(pd, object->memory, size, IBV_ACCESS_LOCAL_WRITE);
		if (object->mr)
			return object;
		REAL(ibv_dealloc_pd)(pd);
	}
	object_free(object);
	errno = ENOMEM;
	return NULL;
}

static void *object_attach(struct object *object, void *handle)
{
	const int saved_errno = errno;

	while (handle) {
		const size_t place = place_of(handle, REMOVED);
		const void *before = table[place].handle;

		if ((before && before != REMOVED) ||
		    !atomic_compare_exchange_strong(&table[place].handle, &before, handle))
			continue;
		table[place].object = object;
		return handle;
	}
	object_free(object);
	errno = saved_errno;
	return NULL;
}

static int object_detach(const void *handle, int error)
{
	const size_t place = place_of(handle, handle);

	if (!error) {
		object_free(table[place].object);
		table[place].handle = REMOVED;
	}
	return error;
}

static void *refuse(int error)
{
	errno = error;
	return NULL;
}

EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context,
				    struct ibv_comp_channel *channel, int vector)
{
	uint32_t made = (uint32_t)entries;
	struct object *object = object_pinning(context, model.profile->size_cq(&made));

	model.counts.cq_entries_asked += (uint32_t)entries;
	model.counts.cq_entries_made += made;
	return object ? object_attach(object, REAL(ibv_create_cq)(context, entries, cq_context,
								  channel, vector))
		      : NULL;
}

/* The provider of Soft-RoCE has room for the extension behind every CQ. */
static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context,
				      struct ibv_cq_init_attr_ex *wanted)
{
	struct ibv_cq *cq;

	if (!model.profile->clocks)
		return refuse(EOPNOTSUPP);
	cq = ibv_create_cq(context, (int)wanted->cqe, wanted->cq_context, wanted->channel, 0);
	if (cq) {
		object_of(cq)->stamp_flags = wanted->wc_flags & BOTH_STAMPS;
		clock_extend_cq((struct ibv_cq_ex *)cq);
	}
	return (struct ibv_cq_ex *)cq;
}

EXPORT int ibv_destroy_cq(struct ibv_cq *cq)
{
	return object_detach(cq, REAL(ibv_destroy_cq)(cq));
}

/* As get_ts_format() of the mlx5 driver. 0 is the default, and -1 a refusal. */
static int stamp_format(const struct ibv_cq *cq)
{
	const uint64_t flags = object_of(cq)->stamp_flags;
	const unsigned int clocks = model.profile->clocks;

	if (flags == IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK && clocks & CLOCK_REAL_TIME)
		return CLOCK_REAL_TIME;
	return clocks & CLOCK_FREE_RUNNING ? CLOCK_FREE_RUNNING : flags ? -1 : 0;
}

static struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted,
				bool names_operations)
{
	const struct parent_domain *parent = pd->handle == UINT32_MAX ? (void *)pd : NULL;
	const int sends = stamp_format(wanted->send_cq), receives = stamp_format(wanted->recv_cq);
	const uint32_t own_doorbells = model.profile->own_doorbells;
	struct ibv_qp_init_attr real = *wanted;
	struct object *object;
	size_t size;

	if ((model.profile->lacks_rc && wanted->qp_type == IBV_QPT_RC) || sends < 0 ||
	    receives < 0 || (sends && receives && sends != receives))
		return refuse(EOPNOTSUPP);
	size = model.profile->size_qp(&wanted->cap, wanted->qp_type, names_operations);
	if (!size)
		return refuse(EINVAL);
	object = object_pinning(pd->context, size);
	if (!object)
		return NULL;
	object->inline_size = wanted->cap.max_inline_data;
	object->in_thread_domain = parent && parent->has_thread_domain;
	object->shares_doorbell =
		own_doorbells && !object->in_thread_domain && ++doorbells_taken > own_doorbells;
	/* With room for the requests that stand for a write's being late. */
	real.cap.max_send_wr *= wanted->qp_type == IBV_QPT_RC ? 3 : 1;
	real.cap.max_inline_data = REAL_INLINE_SIZE;
	object->send_depth = wanted->cap.max_send_wr;
	object->qp = REAL(ibv_create_qp)(parent ? parent->real : pd, &real);
	if (object->qp)
		object_of(wanted->send_cq)->sender = object;
	return object_attach(object, object->qp);
}

EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
	return create_qp(pd, wanted, false);
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *wanted)
{
	(void)context;
	return create_qp(wanted->pd, (struct ibv_qp_init_attr *)wanted,
			 wanted->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
}

EXPORT int ibv_destroy_qp(struct ibv_qp *qp)
{
	struct object *cq = object_of(qp->send_cq);
	const int error = REAL(ibv_destroy_qp)(qp);

	if (!error)
		cq->sender = NULL;
	return object_detach(qp, error);
}

EXPORT int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask,
			struct ibv_qp_init_attr *initial)
{
	const int error = REAL(ibv_query_qp)(qp, attributes, mask, initial);

	attributes->cap.max_send_wr = object_of(qp)->send_depth;
	attributes->cap.max_inline_data = object_of(qp)->inline_size;
	if (model.profile->least_ack_timeout)
		attributes->timeout--;
	return error;
}

/* A timer that is doubled has the next exponent. */
EXPORT int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask)
{
	const uint8_t least = model.profile->least_ack_timeout;
	struct ibv_qp_attr real = *wanted;

	if (least)
		real.timeout = (uint8_t)((real.timeout > least ? real.timeout : least) + 1);
	return REAL(ibv_modify_qp)(qp, &real, mask);
}

static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attributes)
{
	struct ibv_td *td = calloc(1, sizeof(*td));

	(void)attributes;
	if (td)
		td->context = context;
	return td;
}

static int dealloc_td(struct ibv_td *td)
{
	free(td);
	return 0;
}

static struct ibv_pd *alloc_parent_domain(struct ibv_context *context,
					  struct ibv_parent_domain_init_attr *attributes)
{
	struct parent_domain *parent = malloc(sizeof(*parent));

	if (parent)
		*parent = (struct parent_domain){ { context, UINT32_MAX },
						  attributes->pd,
						  attributes->td != NULL };
	return (struct ibv_pd *)parent;
}

EXPORT int ibv_dealloc_pd(struct ibv_pd *pd)
{
	if (pd->handle != UINT32_MAX)
		return REAL(ibv_dealloc_pd)(pd);
	free(pd);
	return 0;
}

EXPORT int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	return model.profile->lacks_multicast ? EOPNOTSUPP : REAL(ibv_attach_mcast)(qp, gid, lid);
}

EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *address)
{
	model.counts.service_levels |= 1U << address->sl;
	return REAL(ibv_create_ah)(pd, address);
}

EXPORT struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *completion,
					    struct ibv_grh *grh, uint8_t port)
{
	model.counts.service_levels |= 1U << completion->sl;
	return REAL(ibv_create_ah_from_wc)(pd, completion, grh, port);
}

static void describe(struct ibv_device_attr *device)
{
	device->vendor_id = model.profile->vendor;
	device->vendor_part_id = model.profile->part;
	if (model.profile->least_ack_timeout)
		device->local_ca_ack_delay = model.profile->least_ack_timeout;
}

EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device)
{
	const int error = REAL(ibv_query_device)(context, device);

	describe(device);
	return error;
}

static int query_device_ex(struct ibv_context *context,
			   const struct ibv_query_device_ex_input *input,
			   struct ibv_device_attr_ex *device, size_t size)
{
	const int error = real_calls.query_device_ex(context, input, device, size);

	describe(&device->orig_attr);
	if (model.profile->clocks && size > sizeof(device->orig_attr)) {
		device->completion_timestamp_mask = INT64_MAX;
		device->hca_core_clock = MODEL_KILOHERTZ;
	}
	return error;
}

static int query_port(struct ibv_context *context, uint8_t number, struct ibv_port_attr *port,
		      size_t size)
{
	const int error = real_calls.query_port(context, number, port, size);

	port->active_speed = model.profile->speed;
	port->active_width = model.profile->width;
	return error;
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = REAL(ibv_open_device)(device);
	struct verbs_context *calls = context ? verbs_get_ctx(context) : NULL;
	const struct model_profile *profile = model.profile;

	if (!context)
		return NULL;
	if (profile->iwarp != (device->transport_type == IBV_TRANSPORT_IWARP))
		model_fail("this profile needs the lab's other fabric");
	real_calls = *calls;
	calls->query_device_ex = query_device_ex;
	calls->query_port = query_port;
	calls->query_rt_values = profile->clocks ? clock_query : NULL;
	calls->create_cq_ex = create_cq_ex;
	calls->create_qp_ex = profile->has_extended_qps ? create_qp_ex : NULL;
	calls->alloc_td = profile->has_thread_domains ? alloc_td : NULL;
	calls->dealloc_td = dealloc_td;
	calls->alloc_parent_domain = profile->has_thread_domains ? alloc_parent_domain : NULL;
	requests_take_over(context);
	return context;
}
