/* UDP sockets under libshunt.so, with the receiver in guest a and the sender in guest b. */
#include "transport/rdma/hosts/hosts.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "transport/rdma/stopped_clock.h"

#define CLIENT_ADDRESS "192.0.2.2"
#define SETTINGS_FILE "/run/shunt-groups.conf"
#define GROUP "239.192.1.1"
#define OTHER_GROUP "239.192.1.2"
#define PORT 5100
#define SIZE 1316
#define SMALL_CAPACITY (64 << 10)
#define LEASE_BOUND_US 250000

/* The number of the next datagram, the same in both guests. */
static uint64_t number;

static struct sockaddr_in address_of(const char *text)
{
	return (struct sockaddr_in){ .sin_family = AF_INET,
				     .sin_port = htons(PORT),
				     .sin_addr.s_addr = inet_addr(text) };
}

static int open_receiver(void)
{
	const struct sockaddr_in any = address_of("0.0.0.0");
	const int fd = net_socket(NET_IPV4, SOCK_DGRAM);

	net_set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, 4 << 20);
	net_set_option(fd, IPPROTO_IP, IP_MULTICAST_ALL, 0);
	MUST(bind(fd, (const struct sockaddr *)&any, sizeof(any)));
	return fd;
}

static int begin(void)
{
	int fd;

	hosts_begin();
	fd = is_server ? open_receiver() : net_socket(NET_IPV4, SOCK_DGRAM);
	hosts_meet();
	return fd;
}

static void send_next(int fd, const char *destination)
{
	const struct sockaddr_in to = address_of(destination);
	uint8_t bytes[SIZE];

	pattern_fill(bytes, SIZE, number, 0);
	memcpy(bytes, &number, sizeof(number));
	CHECK_EQ(sendto(fd, bytes, SIZE, 0, (const struct sockaddr *)&to, sizeof(to)), SIZE);
	number++;
}

static void expect_number(int fd, uint64_t wanted)
{
	struct sockaddr_in from = { 0 };
	socklen_t from_size = sizeof(from);
	uint8_t bytes[SIZE + 1];
	uint64_t found;

	CHECK_EQ(recvfrom(fd, bytes, sizeof(bytes), 0, (struct sockaddr *)&from, &from_size), SIZE);
	CHECK_EQ(from.sin_addr.s_addr, inet_addr(CLIENT_ADDRESS));
	memcpy(&found, bytes, sizeof(found));
	CHECK_EQ(found, wanted);
	pattern_check(bytes + sizeof(found), SIZE - sizeof(found), wanted, sizeof(found));
}

static void step(int fd, const char *destination)
{
	if (is_server)
		expect_number(fd, number++);
	else
		send_next(fd, destination);
}

static uint64_t fast_bytes(int fd)
{
	const struct shunt_status status = status_of(fd);

	return status.fast_bytes_received + status.fast_bytes_sent;
}

/* Sends until both ends say that a datagram went by RDMA. None may be lost or late on the way. */
static void make_fast(int fd, const char *destination)
{
	bool fast;

	do {
		const uint64_t before = fast_bytes(fd);

		step(fd, destination);
		fast = fast_bytes(fd) != before;
		fast &= hosts_trade(fast);
		usleep(10000);
	} while (!fast);
}

/* Each of these two does nothing in the other guest. */
static void send_burst(int fd, int count, useconds_t pause)
{
	for (int i = 0; !is_server && i < count; i++) {
		send_next(fd, SERVER_ADDRESS);
		usleep(pause);
	}
}

static void receive_burst(int fd, int count)
{
	for (int i = 0; is_server && i < count; i++)
		expect_number(fd, number++);
}

TEST_IN_C(UdHosts, AStoppedReceiverAndASealedSenderKeepTheOrder)
{
	const int fd = begin();

	make_fast(fd, SERVER_ADDRESS);
	if (is_server)
		shell_start("kill -STOP %d; sleep 2; kill -CONT %d", getpid(), getpid());
	send_burst(fd, 100, 10000);
	hosts_meet();
	receive_burst(fd, 100);
	if (is_server)
		shell_finish();

	make_fast(fd, SERVER_ADDRESS);
	send_burst(fd, 10, 0);
	if (!is_server)
		MUST(shunt_seal(fd));
	send_burst(fd, 10, 0);
	hosts_meet();
	receive_burst(fd, 20);
	hosts_end();
}

TEST_IN_C(UdHosts, AForkInMidStreamLosesNothing)
{
	const int fd = begin();

	make_fast(fd, SERVER_ADDRESS);
	send_burst(fd, 300, 1000);
	receive_burst(fd, 20);
	if (is_server) {
		const pid_t child = MUST(fork());

		if (!child) {
			receive_burst(fd, 280);
			_exit(0);
		}
		CHECK_EQ(child_wait(child), 0);
		number += 280;
	}
	hosts_meet();
	make_fast(fd, SERVER_ADDRESS);
	hosts_end();
}

/* The new socket must hear the first datagram that is sent 250 ms after the old one went. */
static void hear_again(int fd)
{
	hosts_meet();
	usleep(LEASE_BOUND_US);
	step(fd, SERVER_ADDRESS);
	make_fast(fd, SERVER_ADDRESS);
}

TEST_IN_C(UdHosts, AReceiverHearsAgainAfterACloseAndAfterAKill)
{
	int fd = begin();

	make_fast(fd, SERVER_ADDRESS);
	if (is_server) {
		uint64_t *count = shared_alloc(sizeof(*count));
		pid_t child;

		close(fd);
		child = MUST(fork());
		if (!child) {
			hear_again(open_receiver());
			*count = number;
			kill(getpid(), SIGKILL);
		}
		CHECK_EQ(child_wait(child), -SIGKILL);
		number = *count;
		fd = open_receiver();
	} else {
		hear_again(fd);
	}
	hear_again(fd);
	hosts_end();
}

TEST_IN_C(UdHosts, ABlackHoleSendsTheFlowToTheKernelUntilItHeals)
{
	const int fd = begin();

	make_fast(fd, SERVER_ADDRESS);
	if (is_server)
		packets_rule("drop");
	hosts_meet();
	usleep(LEASE_BOUND_US);
	for (int i = 0; i < 20; i++)
		step(fd, SERVER_ADDRESS);
	hosts_meet();
	packets_heal();
	make_fast(fd, SERVER_ADDRESS);
	hosts_end();
}

static int begin_with_groups(void)
{
	FILE *file = fopen(SETTINGS_FILE, "we");

	CHECK(file);
	fputs("rules = ({ address = \"239.192.1.0/24\"; path = \"rdma\"; mirror = false; });\n",
	      file);
	CHECK_EQ(fclose(file), 0);
	case_restart_with("SHUNT_CONFIG=" SETTINGS_FILE, NULL);
	return begin();
}

/* With no source it is an option about the whole group. */
static void set_membership(int fd, int name, const char *group, const char *source)
{
	const struct ip_mreq_source request = { .imr_multiaddr.s_addr = inet_addr(group),
						.imr_sourceaddr.s_addr =
							source ? inet_addr(source) : 0 };

	MUST(setsockopt(fd, IPPROTO_IP, name, &request,
			source ? sizeof(request) : sizeof(struct ip_mreq)));
}

/* Sends one datagram to GROUP and one to OTHER_GROUP, which the receiver is always in. */
static void expect_group_heard(int fd, bool heard)
{
	const uint64_t before = fast_bytes(fd);

	hosts_meet();
	if (is_server && !heard)
		number++;
	else
		step(fd, GROUP);
	step(fd, OTHER_GROUP);
	CHECK_EQ(fast_bytes(fd) - before, is_server && !heard ? SIZE : 2 * SIZE);
	hosts_meet();
}

TEST_IN_C(UdHosts, MembershipOptionsDecideWhatAGroupDelivers)
{
	static const struct {
		int name;
		bool heard;
		const char *source;
	} changes[] = { { IP_BLOCK_SOURCE, false, CLIENT_ADDRESS },
			{ IP_UNBLOCK_SOURCE, true, CLIENT_ADDRESS },
			{ IP_DROP_MEMBERSHIP, false, NULL },
			{ IP_ADD_SOURCE_MEMBERSHIP, false, "192.0.2.9" },
			{ IP_ADD_SOURCE_MEMBERSHIP, true, CLIENT_ADDRESS },
			{ IP_DROP_SOURCE_MEMBERSHIP, false, CLIENT_ADDRESS } };
	const int fd = begin_with_groups();

	if (is_server) {
		set_membership(fd, IP_ADD_MEMBERSHIP, GROUP, NULL);
		set_membership(fd, IP_ADD_MEMBERSHIP, OTHER_GROUP, NULL);
	}
	hosts_meet();
	make_fast(fd, GROUP);
	make_fast(fd, OTHER_GROUP);
	for (size_t i = 0; i < sizeof(changes) / sizeof(changes[0]); i++) {
		if (is_server)
			set_membership(fd, changes[i].name, GROUP, changes[i].source);
		expect_group_heard(fd, changes[i].heard);
	}
	hosts_end();
}

TEST_IN_C(UdHosts, TheSendersInterfaceAndLoopOptionsHold)
{
	const struct ip_mreqn interface = { .imr_ifindex = (int)if_nametoindex("eth0") };
	const struct in_addr loopback = { htonl(INADDR_LOOPBACK) };
	const int fd = begin_with_groups(), member = is_server ? fd : open_receiver();
	uint64_t first;

	set_membership(member, IP_ADD_MEMBERSHIP, GROUP, NULL);
	MUST(setsockopt(fd, IPPROTO_IP, IP_MULTICAST_IF, &interface, sizeof(interface)));
	net_set_option(fd, IPPROTO_IP, IP_MULTICAST_LOOP, 0);
	hosts_meet();
	make_fast(fd, GROUP);

	first = number;
	net_set_option(fd, IPPROTO_IP, IP_MULTICAST_LOOP, 1);
	make_fast(fd, GROUP);
	for (uint64_t wanted = first; !is_server && wanted < number; wanted++)
		expect_number(member, wanted);
	CHECK(fast_bytes(member));

	/* Nobody is a member on that interface. */
	MUST(setsockopt(fd, IPPROTO_IP, IP_MULTICAST_IF, &loopback, sizeof(loopback)));
	if (is_server)
		number++;
	else
		send_next(fd, GROUP);
	MUST(setsockopt(fd, IPPROTO_IP, IP_MULTICAST_IF, &interface, sizeof(interface)));
	make_fast(fd, GROUP);
	hosts_end();
}

/* The member's clock then stands still, so that only its own reads poll the device. */
static int begin_as_lone_reader(void)
{
	const int fd = begin_with_groups();

	if (is_server) {
		net_set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, SMALL_CAPACITY);
		set_membership(fd, IP_ADD_MEMBERSHIP, GROUP, NULL);
	}
	hosts_meet();
	make_fast(fd, GROUP);
	if (is_server)
		clock_stop_for_all();
	hosts_meet();
	/* If shunt-rdma sleeps on the device, these make it wait for its timer instead. */
	for (int i = 0; i < 5; i++)
		make_fast(fd, GROUP);
	if (is_server)
		CHECK_EQ(recv(fd, NULL, 0, MSG_DONTWAIT), -1);
	hosts_meet();
	return fd;
}

/* The socket outgrows its ring, which stays until the first upkeep after it has been emptied. */
static void leave_closed_ring(int fd)
{
	if (is_server) {
		net_await(fd, POLLIN);
		net_set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, 4 << 20);
	}
	step(fd, GROUP);
	hosts_meet();
}

/* The first is too long for the buffer and so is queued, in a new ring. */
TEST_IN_C(UdHosts, ADirectReadPassesNothingAfterARingHasClosed)
{
	const struct sockaddr_in to = address_of(GROUP);
	const int fd = begin_as_lone_reader();
	uint64_t found;

	leave_closed_ring(fd);
	if (!is_server) {
		send_next(fd, GROUP);
		MUST(sendto(fd, &number, sizeof(number), 0, (const struct sockaddr *)&to,
			    sizeof(to)));
	}
	hosts_meet();
	/* So that one poll finds both. Nothing else shows that, and the order must hold anyway. */
	usleep(100000);
	for (int i = 0; is_server && i < 2; i++) {
		CHECK_EQ(recv(fd, &found, sizeof(found), 0), sizeof(found));
		CHECK_EQ(found, number++);
	}
	clock_restart();
	hosts_end();
}

/* A read that is never in vain for long asks the kernel nothing, so the upkeep has to. */
TEST_IN_C(UdHosts, AMemberThatIsNeverIdleHearsItsKernelSocket)
{
	const int fd = begin_as_lone_reader();
	struct pollfd entry = { .fd = fd, .events = POLLIN };

	if (is_server) {
		CHECK_EQ(KERNEL_CALL(SYS_ppoll, &entry, 1, NULL, NULL, 0), 1);
		/* This brings on an upkeep, as a few milliseconds of reading would. */
		net_set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, SMALL_CAPACITY);
		CHECK_EQ(recv(fd, NULL, 0, MSG_DONTWAIT), 0);
	} else {
		send_next(net_socket(NET_IPV4, SOCK_DGRAM), SERVER_ADDRESS);
	}
	clock_restart();
	hosts_end();
}

static int begin_with_fast_group(void)
{
	const int fd = begin_with_groups();

	if (is_server)
		set_membership(fd, IP_ADD_MEMBERSHIP, GROUP, NULL);
	hosts_meet();
	make_fast(fd, GROUP);
	hosts_meet();
	return fd;
}

TEST_IN_C(UdHosts, AMembersBacklogTakesTurnsWithItsKernelSocket)
{
	const struct sockaddr_in to = address_of(SERVER_ADDRESS);
	const int fd = begin_with_fast_group();
	char byte;

	if (!is_server)
		MUST(sendto(net_socket(NET_IPV4, SOCK_DGRAM), NULL, 0, 0,
			    (const struct sockaddr *)&to, sizeof(to)));
	for (int i = 0; !is_server && i < 200; i++)
		send_next(fd, GROUP);
	hosts_meet();
	/* The kernel would have given the empty one first. */
	for (int i = 0; is_server && MUST(recv(fd, &byte, 1, 0)); i++)
		CHECK(i < 100);
	hosts_end();
}

TEST_IN_C(UdHosts, AGroupsSenderThatTurnsToTheKernelKeepsItsOrder)
{
	const int fd = begin_with_fast_group();

	for (int i = 0; !is_server && i < 100; i++) {
		if (i == 90)
			MUST(shunt_seal(fd));
		send_next(fd, GROUP);
	}
	hosts_meet();
	receive_burst(fd, 100);
	hosts_end();
}
