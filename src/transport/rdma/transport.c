#include "transport/rdma/transport.h"

#include "transport/rdma/rc/offer.h"
#include "transport/rdma/ud/ud.h"

/* The next offer starts a new worker, which opens the devices under the new credentials. */
static void resume(void)
{
	fabric_reconsider();
	worker_resume();
}

const struct transport rdma_transport = {
	.path = PATH_RDMA,
	.uses_device = true,
	.offer = rc_offer,
	.collect = rc_collect,
	.withdraw = rc_withdraw,
	.listen = ud_listen,
	.look_up = ud_look_up,
	.suspend = worker_suspend,
	.resume = resume,
};
