/* TCP over RC queue pairs, and UDP over UD. */
#pragma once

#include "transport/transport.h"

extern const struct transport rdma_transport;
