/* A queue pair with a protection domain of its own. Worker only. */
#pragma once

#include "transport/rdma/device/device.h"

struct qp {
	struct ibv_qp *handle;
	struct ibv_pd *pd;
	/* With these the provider takes no lock for a post, and shares no doorbell. */
	struct ibv_td *thread_domain;
	struct ibv_pd *parent_domain;
	uint32_t inline_size;
};

/* These two return 0 or a negative errno. No two threads may post to the QP at once. */
int qp_make_domains(struct qp *qp, struct device *device);
int qp_create(struct qp *qp, struct device *device, const struct ibv_qp_init_attr *wanted);
/* False if the kernel refused, and completions may still come. No event reaches its user again. */
bool qp_destroy(struct qp *qp);
/* Once its memory regions and address handles are gone. */
void qp_free_domains(struct qp *qp, struct device *device);
/* For a queue that could not be made. */
enum reason qp_shortage(int error);
