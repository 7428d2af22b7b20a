/* A stream's offsets, as the kernel's counters give them. */
#include "tcp/position.h"

#include <netinet/tcp.h>

#include "harness/harness.h"

/* A retransmission that finds no memory lowers the count of bytes sent in the same way. */
TEST_IN_C(Position, IsRefusedWhereTheCountOfBytesSentRunsLow)
{
	uint64_t position;
	int fd;

	net_enter_namespace();
	fd = net_connect(NET_IPV4, net_port(net_listen(NET_IPV4)));
	MUST(send(fd, "sent", 4, 0));
	CHECK_EQ(position_written(fd, ROLE_CLIENT, &position), 0);
	CHECK_EQ(position, 4);
	net_set_option(fd, IPPROTO_TCP, TCP_REPAIR, 1);
	net_set_option(fd, IPPROTO_TCP, TCP_REPAIR_QUEUE, TCP_SEND_QUEUE);
	MUST(send(fd, "taken for sent", 14, 0));
	CHECK_EQ(position_written(fd, ROLE_CLIENT, &position), -ENOTCONN);
	CHECK_EQ(position_written(fd, ROLE_UNKNOWN, &position), -ENOTCONN);
}
