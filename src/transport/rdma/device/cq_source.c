#include "transport/rdma/device/cq_source.h"

#include "base/clock.h"

#define RETRY_INTERVAL MILLISECOND

void cq_source_arm(struct cq_source *source)
{
	const struct verbs_guard guard = verbs_enter();

	/* Software devices make a system call for this, which can fail for want of memory. */
	if (ibv_req_notify_cq(source->cq, 0))
		worker_post(&source->retry, clock_now() + RETRY_INTERVAL);
	verbs_leave(guard);
}

static void arm(struct reactor_source *reactor)
{
	cq_source_arm(container_of(reactor, struct cq_source, reactor));
}

static void collect(struct reactor_source *reactor)
{
	reactor->poller->poll(reactor->poller, true);
}

static void retry(struct job *job)
{
	struct cq_source *source = container_of(job, struct cq_source, retry);

	lock_take(&reactor_lock);
	cq_source_arm(source);
	collect(&source->reactor);
	lock_drop(&reactor_lock);
}

void cq_source_init(struct cq_source *source, struct ibv_cq *cq, struct poller *poller)
{
	*source =
		(struct cq_source){ .reactor = { .poller = poller, .collect = collect, .arm = arm },
				    .cq = cq,
				    .retry.run = retry };
}

void cq_source_remove(struct cq_source *source)
{
	reactor_source_remove(&source->reactor);
	worker_cancel(&source->retry);
}
