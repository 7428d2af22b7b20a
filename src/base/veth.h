/* Whether traffic goes into another network namespace of this host, as to or from a container. */
#pragma once

#include "base/endpoint.h"

/*
 * True if the kernel would send there by a veth or netkit device whose other end is in another
 * namespace, itself or as a bridge's port. `interface` may be 0. False in doubt.
 */
bool veth_leads_to(const struct endpoint *remote, int interface);
