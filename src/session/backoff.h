/* Keeps RDMA away from a host for a while after it failed, and longer each time it fails again. */
#pragma once

#include "base/endpoint.h"

void backoff_record(const struct endpoint *remote, uint64_t now);
bool backoff_applies(const struct endpoint *remote, uint64_t now);
