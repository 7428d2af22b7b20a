/* Two private network namespaces with a veth pair between them, which go when this process does. */
#pragma once

#include <netinet/in.h>

#include "base/compiler.h"

/* Descriptors. */
struct veth {
	int networks[2]; /* the client's and the server's */
	int users;	 /* that owns them */
};

/* Returns 0 or a negative errno. */
int veth_make(struct veth *veth);
struct sockaddr_in veth_address(bool of_server);
/* For a process with one thread. Returns -1 with errno on failure. */
int veth_enter(const struct veth *veth, bool as_server);
