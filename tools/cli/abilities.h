/* What an RDMA port can do, as libibverbs tells and as trying shows. */
#pragma once

#include "build-config.h"
#include "device.h"

#ifdef HAVE_RDMA
#include <infiniband/verbs.h>

struct abilities {
	struct ibv_device_attr device;
	struct ibv_port_attr port;
	bool has_rc, has_ud, can_attach;
};

/* NULL, or the loader's message. */
const char *abilities_load_libraries(void);
/* Returns 0, ENODEV if no provider knows the device, or another errno. */
int abilities_find(struct abilities *abilities, const struct port *port);
#endif
