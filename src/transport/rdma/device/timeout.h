#pragma once

#include "config/config.h"

/* What "auto" stands for: the longest that any device which was opened needs. */
extern _Atomic uint64_t rdma_automatic_timeout;

static inline uint64_t rdma_timeout(void)
{
	return config.rdma.timeout ? config.rdma.timeout : load_relaxed(&rdma_automatic_timeout);
}
