/* A completion queue as a source of the reactor's: polled in memory, or armed for a sleeper. */
#pragma once

#include "reactor/reactor.h"
#include "transport/rdma/device/library.h"
#include "transport/rdma/device/worker.h"

struct cq_source {
	struct reactor_source reactor;
	struct ibv_cq *cq;
	struct job retry;
};

void cq_source_init(struct cq_source *source, struct ibv_cq *cq, struct poller *poller);
/* Needs reactor_lock. While the device refuses, the worker collects in the event's place. */
void cq_source_arm(struct cq_source *source);
/* For the worker, with reactor_lock. */
void cq_source_remove(struct cq_source *source);
