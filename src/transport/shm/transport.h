/* TCP and UDP between two processes on one host. */
#pragma once

#include "transport/transport.h"

extern const struct transport shm_transport;
