/* Stands in for the RDMA transport in a build without it. No offer is ever made. */
#include "transport/datagram.h"
#include "transport/transport.h"

static enum reason refuse(const struct offer_request *request, struct offer **offer)
{
	(void)request;
	(void)offer;
	return REASON_NO_RDMA_LIBRARY;
}

static void forget(void)
{
}

const struct transport rdma_transport = { .offer = refuse, .forget = forget };

static enum reason refuse_rx(const struct rx_channel_request *request, struct rx_channel **rx)
{
	(void)request;
	(void)rx;
	return REASON_NO_RDMA_LIBRARY;
}

static enum reason refuse_tx(const struct tx_channel_request *request, struct tx_channel **tx)
{
	(void)request;
	(void)tx;
	return REASON_NO_RDMA_LIBRARY;
}

const struct datagram_transport rdma_datagram_transport = { refuse_rx, refuse_tx };
