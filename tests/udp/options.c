/* Every option is honoured on the fast path, or keeps the socket on the kernel. */
#include <netinet/udp.h>

#include "udp/pair.h"

TEST_IN_C(DatagramOptions, HarmlessAndRefusedOnesLeaveItFast)
{
	static const int harmless[][2] = {
		{ SOL_SOCKET, SO_BROADCAST }, { SOL_SOCKET, SO_SNDBUF },
		{ SOL_SOCKET, SO_PRIORITY },  { SOL_IP, IP_RECVERR },
		{ SOL_IP, IP_FREEBIND },      { SOL_IPV6, IPV6_RECVERR }
	};
	struct pair pair = pair_fast(NET_IPV6);
	const int on = 1;

	for (size_t i = 0; i < sizeof(harmless) / sizeof(*harmless); i++) {
		net_set_option(pair.sender, harmless[i][0], harmless[i][1], 1);
		net_set_option(pair.receiver, harmless[i][0], harmless[i][1], 1);
		pair_exchange_fast(&pair, SMALL);
	}
	CHECK_FAILS(setsockopt(pair.sender, SOL_UDP, 250, &on, sizeof(on)), ENOPROTOOPT);
	CHECK_FAILS(setsockopt(pair.sender, SOL_UDP, UDP_CORK, &on, 1), EINVAL);
	pair_exchange_fast(&pair, SMALL);
}

/* The receiver's kernel drops such datagrams. */
TEST_IN_C(DatagramOptions, OneThatAnotherHolderSetIsReadFromTheKernel)
{
	struct pair pair = pair_fast(NET_IPV6);
	const pid_t child = MUST(fork());

	if (!child) {
		net_set_option(pair.sender, SOL_UDP, UDP_NO_CHECK6_TX, 1);
		_exit(0);
	}
	CHECK_EQ(child_wait(child), 0);
	for (int i = 0; i < 100; i++) {
		pair_send(&pair, SMALL);
		usleep(500);
		check_is_empty(pair.receiver);
	}
	if (test_has_shunt())
		AWAIT(!strcmp(status_of(pair.sender).reason, "socket_option"));
}

TEST_IN_C(DatagramOptions, OneThatWasSetBeforeAdoptionIsReadFromTheKernel)
{
	struct pair pair = pair_open(NET_IPV6);
	const int temporary = 1; /* IPV6_PREFER_SRC_TMP */

	pair.sender = (int)KERNEL_CALL(SYS_socket, AF_INET6, SOCK_DGRAM, 0);
	CHECK_EQ(KERNEL_CALL(SYS_setsockopt, pair.sender, SOL_IPV6, IPV6_ADDR_PREFERENCES,
			     &temporary, sizeof(temporary)),
		 0);
	pair.sender = (int)KERNEL_CALL(SYS_dup3, pair.sender, 300, 0);
	pair_exchange_slow(&pair);
	status_check_reason(pair.sender, "socket_option");
}

TEST_IN_C(DatagramOptions, OneThatCannotBeReadBackKeepsItOnTheKernel)
{
	struct pair pair = pair_fast(NET_IPV6);

	net_set_option(pair.sender, SOL_IPV6, IPV6_MTU, 1280);
	pair_exchange_slow(&pair);
	status_check_reason(pair.sender, "socket_option");
}
