/* For cases that run on a model, with one end in each guest. They use Shunt only as a program can.
 */
#pragma once

#include "transport/model/model.h"
#include "transport/rdma/hosts/flows.h"

#define CLIENT_ADDRESS "192.0.2.2"

/* Once Shunt has loaded it. */
struct model *the_model(void);
/* Of the one that it will load. */
bool model_is(const char *name);
