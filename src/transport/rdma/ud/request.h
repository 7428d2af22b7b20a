/*
 * The life of an object that a socket asks for and the worker builds and takes apart. Neither waits
 * for the other, and whichever lets go last frees it.
 */
#pragma once

#include "base/pool.h"
#include "transport/rdma/device/worker.h"

struct ud_request {
	struct job job;
	/* REASON_OFFERED, then REASON_NONE once it works, then why it ended. */
	_Atomic uint8_t state;
	bool closed, retired;
	struct pool *pool;
	void *object;
};

/* Holds the worker and posts the job. Returns REASON_OFFERED, or frees the object and says why. */
enum reason ud_request_start(struct ud_request *setup, struct pool *pool, void *object,
			     void (*run)(struct job *job));
/* Has the job run, so that it retires the request. The first reason stands. */
void ud_request_end(struct ud_request *setup, enum reason reason);
/* The socket lets go. */
void ud_request_close(struct ud_request *setup);

/* These are for the worker. */

/* Loads what every request needs. Returns REASON_NONE or why not. */
enum reason ud_request_prepare(void);
void ud_request_succeed(struct ud_request *setup);
/* The worker lets go. */
void ud_request_retire(struct ud_request *setup, enum reason reason);

static inline enum reason ud_request_state(const struct ud_request *setup)
{
	return load_acquire(&setup->state);
}

static inline bool ud_request_has_ended(const struct ud_request *setup)
{
	const enum reason state = ud_request_state(setup);

	return state != REASON_NONE && state != REASON_OFFERED;
}
