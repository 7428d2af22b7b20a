/* Receivers with SO_REUSEADDR or SO_REUSEPORT, whose flows a later bind can take. */
#include <linux/filter.h>
#include <signal.h>

#include "udp/pair.h"

#define GROUP_SIZE 4

static int bind_reusing(const struct net_address *address, int option)
{
	const int fd = net_socket(NET_IPV4, SOCK_DGRAM | SOCK_CLOEXEC);

	net_set_option(fd, SOL_SOCKET, option, 1);
	MUST(bind(fd, &address->any, address->size));
	return fd;
}

/* The option comes after the bind, lest the kernel pick a port that another case has. */
static struct pair pair_to_shared(int option)
{
	const struct net_address any = address_any(NET_IPV4, 0);
	struct pair pair = { .sender = net_socket(NET_IPV4, SOCK_DGRAM | SOCK_CLOEXEC),
			     .receiver = net_socket(NET_IPV4, SOCK_DGRAM | SOCK_CLOEXEC) };

	MUST(bind(pair.receiver, &any.any, any.size));
	net_set_option(pair.receiver, SOL_SOCKET, option, 1);
	pair.to = net_address_for(NET_IPV4, net_port(pair.receiver));
	return pair;
}

TEST_IN_C(SharedPort, ALaterAndMoreSpecificBindTakesTheNextDatagram)
{
	struct pair pair = pair_to_shared(SO_REUSEADDR), earlier;

	pair_make_fast(&pair);
	pair_send(&pair, SMALL);
	await_arrivals();
	earlier = pair;
	pair.receiver = bind_reusing(&pair.to, SO_REUSEADDR);
	pair.received++;
	pair_exchange(&pair, SMALL);
	pair_make_fast(&pair);
	pair_receive(&earlier, SMALL);
	check_is_empty(earlier.receiver);
	/* And the flow comes back. */
	close(pair.receiver);
	pair.receiver = earlier.receiver;
	pair_exchange(&pair, SMALL);
	pair_make_fast(&pair);
}

TEST_IN_C(SharedPort, ABindThatTakesNothingLeavesTheFlowFast)
{
	struct pair pair = pair_open(NET_IPV4);
	const struct net_address any = address_any(NET_IPV4, net_port(pair.receiver));
	int wildcard;

	pair_make_fast(&pair);
	net_set_option(pair.receiver, SOL_SOCKET, SO_REUSEADDR, 1);
	wildcard = bind_reusing(&any, SO_REUSEADDR);
	if (test_path() == SHUNT_PATH_RDMA)
		pair_make_fast(&pair);
	pair_exchange_fast(&pair, SMALL);
	check_is_empty(wildcard);
}

TEST_IN_C(SharedPort, ALaterConnectTakesTheNextDatagram)
{
	struct pair pair = pair_open(NET_IPV4);
	struct net_address peer;
	int later;

	net_set_option(pair.receiver, SOL_SOCKET, SO_REUSEADDR, 1);
	later = pair.receiver;
	pair.receiver = bind_reusing(&pair.to, SO_REUSEADDR);
	pair_make_fast(&pair);
	peer = net_address_for(NET_IPV4, net_port(pair.sender));
	MUST(connect(later, &peer.any, peer.size));
	pair.receiver = later;
	pair_exchange(&pair, SMALL);
}

/* The receiver is a process of its own, which reads until the flow is fast and then stops. */
static void check_bind_beside(bool is_stopped)
{
	struct pair pair = pair_to_shared(SO_REUSEADDR);
	struct stage *stage = stage_new();
	const pid_t receiver = MUST(fork());
	char bytes[SMALL];

	if (!receiver) {
		close(pair.sender);
		stage_reach(stage, 1);
		for (;;)
			MUST(recv(pair.receiver, bytes, SMALL, 0));
	}
	close(pair.receiver);
	stage_await(stage, 1);
	do {
		pair_send(&pair, SMALL);
		pause_for_upgrade();
	} while (status_of(pair.sender).send_path != test_path());
	await_arrivals();
	if (is_stopped)
		child_stop(receiver);
	pair.receiver = bind_reusing(&pair.to, SO_REUSEADDR);
	pair.received = pair.sent;
	pair_exchange(&pair, SMALL);
	MUST(kill(receiver, SIGKILL));
	CHECK_EQ(child_wait(receiver), -SIGKILL);
}

TEST_IN_C(SharedPort, ABindInAnotherProcessTakesTheNextDatagram)
{
	check_bind_beside(false);
}

TEST_IN_C(SharedPort, ItDoesSoWhileTheReceiverIsStopped)
{
	check_bind_beside(true);
}

TEST_IN_C(SharedPort, ABindWithoutShuntIsFollowedWithinALeaseAndNothingIsLost)
{
	struct pair pair = pair_to_shared(SO_REUSEADDR);
	const int plain = (int)KERNEL_CALL(SYS_socket, AF_INET, SOCK_DGRAM, 0), on = 1;
	uint8_t bytes[SMALL];
	uint64_t lapsed, began;

	pair_make_fast(&pair);
	CHECK_EQ(KERNEL_CALL(SYS_setsockopt, plain, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)), 0);
	CHECK_EQ(KERNEL_CALL(SYS_bind, plain, &pair.to.any, pair.to.size), 0);
	lapsed = time_now_ms() + 201;
	for (;;) {
		struct pollfd either[] = { { pair.receiver, POLLIN, 0 }, { plain, POLLIN, 0 } };

		began = time_now_ms();
		pair_send(&pair, SMALL);
		CHECK_EQ(poll(either, 2, -1), 1);
		if (either[1].revents)
			break;
		CHECK(began < lapsed);
		pair_receive(&pair, SMALL);
		usleep(2000);
	}
	CHECK_EQ(KERNEL_CALL(SYS_read, plain, bytes, SMALL), SMALL);
	pattern_check(bytes, SMALL, pair.received, 0);
}

/* Sends one by the kernel alone, and returns the socket that gets it. */
static int ask_kernel(struct pair *pair, const int *group)
{
	struct pollfd all[GROUP_SIZE];

	for (int i = 0; i < GROUP_SIZE; i++)
		all[i] = (struct pollfd){ group[i], POLLIN, 0 };
	pair_send_plainly(pair, SMALL);
	CHECK_EQ(poll(all, GROUP_SIZE, -1), 1);
	for (int i = 0; i < GROUP_SIZE; i++)
		if (all[i].revents)
			pair->receiver = group[i];
	pair_receive(pair, SMALL);
	return pair->receiver;
}

TEST_IN_C(SharedPort, EachFlowGoesToTheSocketOfAGroupThatTheKernelChooses)
{
	const struct pair first = pair_to_shared(SO_REUSEPORT);
	const struct net_address any = address_any(NET_IPV4, net_port(first.receiver));
	int group[GROUP_SIZE] = { first.receiver };

	for (int i = 1; i < GROUP_SIZE; i++)
		group[i] = bind_reusing(&any, SO_REUSEPORT);
	for (size_t flow = 0; flow < 2 + test_scaled(14); flow++) {
		struct pair pair = pair_beside(&first);

		ask_kernel(&pair, group);
		pair_make_fast(&pair);
	}
	for (int i = 0; i < GROUP_SIZE; i++)
		check_is_empty(group[i]);
}

TEST_IN_C(SharedPort, AGroupThatAProgramSteersStaysOnTheKernel)
{
	struct sock_filter to_first = BPF_STMT(BPF_RET | BPF_K, 0);
	const struct sock_fprog program = { 1, &to_first };
	struct pair pair = pair_open(NET_IPV4);

	close(pair.receiver);
	pair.receiver = bind_reusing(&pair.to, SO_REUSEPORT);
	MUST(setsockopt(bind_reusing(&pair.to, SO_REUSEPORT), SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF,
			&program, sizeof(program)));
	pair_exchange_slow(&pair);
	status_check_reason(pair.receiver, "port_shared");
}
