#include "transport/rdma/ud/request.h"

#include "base/at_fork.h"
#include "session/proof.h"
#include "transport/rdma/device/fabric.h"

/* Guards changes to every request. Only the worker's own lock is taken under it. */
static struct lock lock;

enum reason ud_request_start(struct ud_request *setup, struct pool *pool, void *object,
			     void (*run)(struct job *job))
{
	enum reason reason = fabric_known_obstacle();

	if (!reason)
		reason = worker_hold();
	if (reason) {
		pool_free(pool, object);
		return reason;
	}
	*setup = (struct ud_request){
		.job.run = run, .state = REASON_OFFERED, .pool = pool, .object = object
	};
	worker_post(&setup->job, 0);
	return REASON_OFFERED;
}

/* Needs the lock. A retired request has always ended, so its job is never posted again. */
static void end(struct ud_request *setup, enum reason reason)
{
	if (ud_request_has_ended(setup))
		return;
	store_release(&setup->state, (uint8_t)reason);
	worker_post(&setup->job, 0);
}

void ud_request_end(struct ud_request *setup, enum reason reason)
{
	lock_take(&lock);
	end(setup, reason);
	lock_drop(&lock);
}

void ud_request_close(struct ud_request *setup)
{
	bool last;

	lock_take(&lock);
	end(setup, REASON_SHUTDOWN);
	setup->closed = true;
	last = setup->retired;
	lock_drop(&lock);
	if (last)
		pool_free(setup->pool, setup->object);
}

enum reason ud_request_prepare(void)
{
	const enum reason reason = fabric_open();

	return reason ? reason : proof_prepare();
}

void ud_request_succeed(struct ud_request *setup)
{
	lock_take(&lock);
	if (!ud_request_has_ended(setup))
		store_release(&setup->state, REASON_NONE);
	lock_drop(&lock);
}

void ud_request_retire(struct ud_request *setup, enum reason reason)
{
	bool last;

	lock_take(&lock);
	end(setup, reason);
	worker_cancel(&setup->job);
	setup->retired = true;
	last = setup->closed;
	lock_drop(&lock);
	if (last)
		pool_free(setup->pool, setup->object);
	worker_release();
}

static void reset_in_child(void)
{
	lock_reset(&lock);
}
AT_FORK(reset_in_child);
