#include "session/backoff.h"
#include "transport/rdma/rc/offer.h"
#include "transport/rdma/ud/ud.h"

static void forget(void)
{
	rc_offers_forget();
	rc_health_forget();
	rc_queues_forget();
	ud_forget();
	backoff_forget();
	fabric_forget();
}

/* The next offer starts a new worker, which opens the devices under the new credentials. */
static void resume(void)
{
	fabric_reconsider();
	worker_resume();
}

const struct transport rdma_transport = { .offer = rc_offer,
					  .collect = rc_collect,
					  .withdraw = rc_withdraw,
					  .forget = forget,
					  .suspend = worker_suspend,
					  .resume = resume };
