/* libibverbs and librdmacm, loaded on first need so that other processes pay nothing for them. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>

#include "base/thread.h"

#define VERBS_CALLS(X)          \
	X(ack_async_event)      \
	X(ack_cq_events)        \
	X(alloc_pd)             \
	X(attach_mcast)         \
	X(close_device)         \
	X(create_ah)            \
	X(create_ah_from_wc)    \
	X(create_comp_channel)  \
	X(create_cq)            \
	X(create_qp)            \
	X(dealloc_pd)           \
	X(dereg_mr)             \
	X(destroy_ah)           \
	X(destroy_comp_channel) \
	X(destroy_cq)           \
	X(destroy_qp)           \
	X(detach_mcast)         \
	X(free_device_list)     \
	X(get_async_event)      \
	X(get_cq_event)         \
	X(get_device_list)      \
	X(init_ah_from_wc)      \
	X(modify_qp)            \
	X(open_device)          \
	X(query_device)         \
	X(reg_mr)               \
	X(wc_status_str)

#define CM_CALLS(X)              \
	X(accept)                \
	X(ack_cm_event)          \
	X(bind_addr)             \
	X(connect)               \
	X(create_event_channel)  \
	X(create_id)             \
	X(destroy_event_channel) \
	X(destroy_id)            \
	X(establish)             \
	X(get_cm_event)          \
	X(init_qp_attr)          \
	X(join_multicast_ex)     \
	X(leave_multicast)       \
	X(listen)                \
	X(reject)                \
	X(resolve_addr)          \
	X(resolve_route)         \
	X(set_option)

/* verbs.open_device is ibv_open_device. The data path's calls are inline in the header. */
extern struct verbs_calls {
#define X(name) __typeof__(ibv_##name) *name;
	VERBS_CALLS(X)
#undef X
} verbs;

/* cm.connect is rdma_connect. */
extern struct cm_calls {
#define X(name) __typeof__(rdma_##name) *name;
	CM_CALLS(X)
#undef X
} cm;

/*
 * librdmacm caches a context for each device, which is useless after a fork or a change of
 * credentials, and has no call to drop it. Loading the library afresh does. Worker only.
 */
bool library_load(void);
/* False if the library stays, because the application holds it too. */
bool library_unload(void);

/* The application loaded librdmacm before we did, so the cached contexts are its own too. */
bool library_is_shared(void);

/* Software devices enter the kernel through libc's write(), which may cancel and sets errno. */
struct verbs_guard {
	int saved_errno, cancel_state;
	bool dropped_sigpipe;
};

static inline bool verbs_drop_sigpipe(void)
{
	const bool dropped = this_thread.drops_sigpipe;

	this_thread.drops_sigpipe = true;
	return dropped;
}

static inline void verbs_restore_sigpipe(bool dropped)
{
	this_thread.drops_sigpipe = dropped;
}

static inline struct verbs_guard verbs_enter(void)
{
	struct verbs_guard guard = { .saved_errno = errno,
				     .dropped_sigpipe = verbs_drop_sigpipe() };

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &guard.cancel_state);
	return guard;
}

static inline void verbs_leave(struct verbs_guard guard)
{
	pthread_setcancelstate(guard.cancel_state, NULL);
	verbs_restore_sigpipe(guard.dropped_sigpipe);
	errno = guard.saved_errno;
}

/* With half the guard: inside Shunt, the wrapper of write() is no cancellation point. */
static ALWAYS_INLINE int verbs_post_send(struct ibv_qp *qp, struct ibv_send_wr *first,
					 struct ibv_send_wr **refused)
{
	const int saved_errno = errno;
	const int error = ibv_post_send(qp, first, refused);

	errno = saved_errno;
	return error;
}
