#include "udp/rdma_group.h"

#include <sys/mman.h>

#define RULES_FD 200

static const char rules[] =
	"rules = ({ address = \"239.77.0.0/16\"; path = \"rdma\"; mirror = false; },\n"
	"         { address = \"239.78.0.0/16\"; path = \"rdma\"; });\n";

bool is_fast_run(void)
{
	return test_path() == SHUNT_PATH_RDMA;
}

void load_rules(void)
{
	const int fd = MUST(memfd_create("rules", 0));

	CHECK_EQ(write(fd, rules, strlen(rules)), strlen(rules));
	MUST(dup2(fd, RULES_FD));
	close(fd);
	case_restart_with("SHUNT_CONFIG=/proc/self/fd/200", NULL);
}

struct in_addr own_address(void)
{
	const struct net_address address = net_address_for(NET_IPV4, 0);

	return ((const struct sockaddr_in *)&address.storage)->sin_addr;
}

struct in_addr group_of(enum group_kind kind, uint32_t number)
{
	const uint32_t host = ntohl(own_address().s_addr) & 0xff;

	return (struct in_addr){ htonl(239U << 24 | (uint32_t)kind << 16 | host << 8 | number) };
}

void set_membership(int fd, int name, struct in_addr group)
{
	const struct ip_mreq request = { group, own_address() };

	MUST(setsockopt(fd, SOL_IP, name, &request, sizeof(request)));
}

int bind_any(uint16_t port)
{
	const struct net_address any = address_any(NET_IPV4, port);
	const int fd = net_socket(NET_IPV4, SOCK_DGRAM);

	/* Only afterwards, lest the kernel pick a port that another case has. */
	net_set_option(fd, SOL_SOCKET, SO_REUSEADDR, port != 0);
	net_set_option(fd, SOL_IP, IP_MULTICAST_ALL, 0);
	MUST(bind(fd, &any.any, any.size));
	net_set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	return fd;
}

int member_of(struct in_addr group, uint16_t port)
{
	const int fd = bind_any(port);

	set_membership(fd, IP_ADD_MEMBERSHIP, group);
	return fd;
}

struct pair pair_for(struct in_addr group, int receiver)
{
	const struct in_addr interface = own_address();
	struct pair pair = { .sender = net_socket(NET_IPV4, SOCK_DGRAM),
			     .receiver = receiver,
			     .to = address_any(NET_IPV4, net_port(receiver)) };

	((struct sockaddr_in *)&pair.to.storage)->sin_addr = group;
	MUST(setsockopt(pair.sender, SOL_IP, IP_MULTICAST_IF, &interface, sizeof(interface)));
	return pair;
}

void make_sender_fast(struct pair *pair)
{
	do {
		pair_exchange(pair, SMALL);
		usleep(1000);
	} while (is_fast_run() && status_of(pair->sender).send_path != SHUNT_PATH_RDMA);
}

struct pair feed_of(enum group_kind kind)
{
	const struct in_addr group = group_of(kind, 1);
	struct pair pair;

	load_rules();
	pair = pair_for(group, member_of(group, 0));
	make_sender_fast(&pair);
	return pair;
}

struct pair another_member(const struct pair *feed, enum group_kind kind)
{
	struct pair member = *feed;

	member.receiver = member_of(group_of(kind, 1), net_port(feed->receiver));
	member.received = feed->sent;
	return member;
}

void receive_fast(struct pair *member, size_t size)
{
	pair_receive_by(member, size, is_fast_run());
}

void check_silence(int fd)
{
	await_arrivals();
	CHECK_EQ(net_readiness(fd), POLLOUT);
	check_is_empty(fd);
}
