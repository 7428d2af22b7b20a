#include "transport/table.h"

#include "build-config.h"
#include "transport/rdma/transport.h"
#include "transport/shm/transport.h"

static const struct transport *const transports[] = {
	&shm_transport,
#ifdef HAVE_RDMA
	&rdma_transport,
#endif
};

const struct transport *transport_find(bool uses_device)
{
	for (size_t i = 0; i < ARRAY_SIZE(transports); i++)
		if (transports[i]->uses_device == uses_device)
			return transports[i];
	return NULL;
}

void transports_suspend(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(transports); i++)
		if (transports[i]->suspend)
			transports[i]->suspend();
}

void transports_resume(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(transports); i++)
		if (transports[i]->resume)
			transports[i]->resume();
}

void transports_beat(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(transports); i++)
		if (transports[i]->beat)
			transports[i]->beat();
}
