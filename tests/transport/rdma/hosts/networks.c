/* TCP and UDP on other networks than a plain interface: each case builds its own over eth0. */
#include <arpa/inet.h>
#include <stdio.h>
#include <unistd.h>

#include "transport/rdma/hosts/flows.h"

#define PLAIN_NETWORK "192.0.2"
#define NETWORK "198.51.100"
#define DATAGRAM_SIZE 5000

static int host_number(void)
{
	return is_server ? 1 : 2;
}

static void take_apart(void)
{
	shell("if [ -e /sys/class/infiniband/rxe1 ]; then rdma link delete rxe1; fi; "
	      "for name in extra tunnel1 tunnel2; do "
	      "if [ -e /sys/class/net/$name ]; then ip link delete $name; fi; done");
}

static void begin(void)
{
	case_restart_with(flow_rule_for_group(),
			  "SHUNT_RDMA_PEERS=" PLAIN_NETWORK ".0/24," NETWORK ".0/24", NULL);
	hosts_begin();
	if (fabric_is_iwarp())
		case_skip("these networks are built for Soft-RoCE");
	take_apart();
}

static void end(void)
{
	hosts_end();
	take_apart();
}

/* A second link between the guests. */
static void add_tunnel(const char *name, int id, int mtu)
{
	shell("ip link add %s mtu %d type vxlan id %d remote " PLAIN_NETWORK ".%d dstport 4789",
	      name, mtu, id, 3 - host_number());
}

static void bring_up(bool with_device)
{
	shell("ip address add " NETWORK ".%d/24 dev extra && ip link set extra up && "
	      "ip route add " GROUP " dev extra",
	      host_number());
	if (with_device)
		shell("rdma link add rxe1 type rxe netdev extra");
	hosts_meet();
}

static struct sockaddr_in address_of(const char *text, uint16_t port)
{
	return (struct sockaddr_in){ .sin_family = AF_INET,
				     .sin_port = htons(port),
				     .sin_addr.s_addr = inet_addr(text) };
}

/* The server's socket, on all its addresses, or the client's, connected to one. */
static int open_socket(int type, const char *server)
{
	/* Below the client's, so that the client is the end that listens for a link. */
	static uint16_t port = 5200;
	const int fd = net_socket(NET_IPV4, type);
	const struct sockaddr_in address = address_of(is_server ? "0.0.0.0" : server, port++);

	if (is_server && type == SOCK_STREAM)
		net_set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	if (is_server)
		MUST(bind(fd, (const struct sockaddr *)&address, sizeof(address)));
	if (is_server && type == SOCK_STREAM)
		MUST(listen(fd, 1));
	hosts_meet();
	if (!is_server)
		MUST(connect(fd, (const struct sockaddr *)&address, sizeof(address)));
	return fd;
}

static struct end connect_fast(const char *server)
{
	const int fd = open_socket(SOCK_STREAM, server);
	struct end ends[2], *own = &ends[is_server];

	ends_init(&ends[0], &ends[1]);
	own->fd = is_server ? net_accept(fd) : fd;
	end_make_fast(own, !is_server);
	return *own;
}

/* Messages of several packets each, every byte of them over RDMA. */
static void check_stream(const struct end *end)
{
	const struct traffic before = traffic_of(end->fd);

	for (int i = 0; i < 5; i++)
		hosts_ping(end, 10000);
	traffic_check_path(end->fd, &before);
}

/* Until both ends say that one went by RDMA. None may be lost on the way. */
static void check_datagrams(const char *destination)
{
	const int fd = open_socket(SOCK_DGRAM, destination);
	const struct ip_mreq membership = { .imr_multiaddr.s_addr = inet_addr(destination) };
	uint8_t bytes[DATAGRAM_SIZE];
	bool fast = false;

	if (is_server && IN_MULTICAST(ntohl(membership.imr_multiaddr.s_addr)))
		MUST(setsockopt(fd, IPPROTO_IP, IP_ADD_MEMBERSHIP, &membership,
				sizeof(membership)));
	hosts_meet();
	for (uint64_t number = 0; !fast; number++) {
		if (is_server) {
			CHECK_EQ(recv(fd, bytes, sizeof(bytes), 0), sizeof(bytes));
			pattern_check(bytes, sizeof(bytes), number, 0);
		} else {
			pattern_fill(bytes, sizeof(bytes), number, 0);
			CHECK_EQ(send(fd, bytes, sizeof(bytes), 0), sizeof(bytes));
		}
		fast = status_of(fd).fast_bytes_received + status_of(fd).fast_bytes_sent;
		fast &= hosts_trade(fast);
		usleep(10000);
	}
}

static uint64_t packets_received(const char *device)
{
	return shell("cat /sys/class/infiniband/%s/ports/1/hw_counters/rcvd_pkts", device);
}

TEST_IN_C(Networks, VlanCarriesTheRdmaPacketsOfItsAddresses)
{
	struct end stream;

	begin();
	shell("ip link add link eth0 name extra type vlan id 7");
	bring_up(false);
	packets_rule("iifname != extra drop");
	hosts_meet();
	stream = connect_fast(NETWORK ".1");
	check_stream(&stream);
	check_datagrams(NETWORK ".1");
	check_datagrams(GROUP);
	end();
}

TEST_IN_C(Networks, TwoDevicesServeOneProcessAndOneOutlivesTheOther)
{
	struct end first, second;

	begin();
	add_tunnel("extra", 1, 1500);
	bring_up(true);
	first = connect_fast(PLAIN_NETWORK ".1");
	second = connect_fast(NETWORK ".1");
	check_stream(&first);
	check_stream(&second);
	CHECK(packets_received("rxe1") >= 50);
	check_datagrams(PLAIN_NETWORK ".1");
	check_datagrams(NETWORK ".1");
	check_datagrams(GROUP);
	hosts_meet();
	shell("rdma link delete rxe1");
	hosts_meet();
	hosts_exchange(&second, 64 * KIB);
	CHECK(!status_is_fast(second.fd));
	check_stream(&first);
	CHECK_EQ(status_of(first.fd).upgrades, 2);
	end();
}

TEST_IN_C(Networks, BondFailsOverWithNoByteLostAndIsFastAgain)
{
	struct end stream;

	begin();
	add_tunnel("tunnel1", 1, 1500);
	add_tunnel("tunnel2", 2, 1500);
	shell("ip link add extra type bond mode active-backup all_slaves_active 1 && "
	      "ip link set tunnel1 master extra && ip link set tunnel2 master extra");
	bring_up(true);
	stream = connect_fast(NETWORK ".1");
	check_stream(&stream);
	check_datagrams(NETWORK ".1");
	shell_start("ip link set extra type bond active_slave tunnel2 && ip link set tunnel1 down");
	hosts_exchange(&stream, 512 * KIB);
	shell_finish();
	hosts_meet();
	hosts_ping(&stream, 100);
	end_make_fast(&stream, !is_server);
	check_stream(&stream);
	check_datagrams(NETWORK ".1");
	end();
}

static void check_mtus(int server_mtu, int client_mtu)
{
	struct end stream;

	begin();
	add_tunnel("extra", 1, is_server ? server_mtu : client_mtu);
	bring_up(true);
	stream = connect_fast(NETWORK ".1");
	check_stream(&stream);
	check_datagrams(NETWORK ".1");
	end();
}

TEST_IN_C(Networks, ListenerMayHaveTheSmallerMtu)
{
	check_mtus(4000, 1500);
}

TEST_IN_C(Networks, DiallerMayHaveTheSmallerMtu)
{
	check_mtus(1500, 4000);
}
