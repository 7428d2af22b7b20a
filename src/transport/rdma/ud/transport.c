#include "transport/rdma/ud/ud.h"

void ud_forget(void)
{
	assembly_clear(&ud_assembly);
	ud_requests_forget();
	groups_forget();
	rx_channels_forget();
	listeners_forget();
	members_forget();
	tx_channels_forget();
	peers_forget();
	ud_ports_forget();
}

const struct datagram_transport rdma_datagram_transport = { ud_listen, ud_look_up };
