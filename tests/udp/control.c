/* Control messages and device bindings that a fast path honours. */
#include <arpa/inet.h>
#include <net/if.h>

#include "udp/pair.h"

static struct parcel parcel;

static const char *interface_name(void)
{
	return test_path() == SHUNT_PATH_RDMA ? "eth0" : "lo";
}

static void check_marking(struct pair *pair, int traffic_class, int hop_limit)
{
	const bool ipv6 = pair->family == NET_IPV6;
	const int level = ipv6 ? SOL_IPV6 : SOL_IP;

	CHECK_EQ(parcel_receive(&parcel, pair->receiver, 0), SMALL);
	pattern_check(parcel.bytes, SMALL, pair->received++, 0);
	CHECK_EQ(parcel_number(&parcel, level, ipv6 ? IPV6_TCLASS : IP_TOS), traffic_class);
	CHECK_EQ(parcel_number(&parcel, level, ipv6 ? IPV6_HOPLIMIT : IP_TTL), hop_limit);
}

static struct pair marked_pair(enum net_family family)
{
	struct pair pair = pair_open(family);
	const bool ipv6 = family == NET_IPV6;
	const int level = ipv6 ? SOL_IPV6 : SOL_IP;

	net_set_option(pair.receiver, level, ipv6 ? IPV6_RECVTCLASS : IP_RECVTOS, 1);
	net_set_option(pair.receiver, level, ipv6 ? IPV6_RECVHOPLIMIT : IP_RECVTTL, 1);
	net_set_option(pair.sender, level, ipv6 ? IPV6_TCLASS : IP_TOS, 0xb8);
	net_set_option(pair.sender, level, ipv6 ? IPV6_UNICAST_HOPS : IP_TTL, 200);
	pair_make_fast(&pair);
	return pair;
}

TEST_IN_C(DatagramControl, TheClassAndHopLimitAreTheSendersOrTheMessages)
{
	for (enum net_family family = NET_IPV4; family <= NET_MAPPED; family++) {
		struct pair pair = marked_pair(family);
		const bool ipv6 = family == NET_IPV6;

		parcel_init(&parcel, &pair, SMALL);
		parcel_add(&parcel, SOL_IP, IP_TOS, &(uint8_t){ 0x22 }, 1);
		parcel_add(&parcel, SOL_IPV6, IPV6_TCLASS, &(int){ 0x41 }, sizeof(int));
		parcel_send(&parcel, &pair);
		pair_send(&pair, SMALL);
		check_marking(&pair, ipv6 ? 0x41 : 0x22, 200);
		check_marking(&pair, 0xb8, 200);
		pair_exchange_fast(&pair, SMALL);
	}
}

TEST_IN_C(DatagramControl, TheMarkingSurvivesAMoveToTheKernel)
{
	struct pair pair = marked_pair(NET_IPV4);
	pid_t child;

	parcel_init(&parcel, &pair, SMALL);
	parcel_add(&parcel, SOL_IP, IP_TOS, &(int){ 0x22 }, sizeof(int));
	parcel_send(&parcel, &pair);
	await_arrivals();
	child = MUST(fork());
	if (!child) {
		check_marking(&pair, 0x22, 200);
		_exit(0);
	}
	CHECK_EQ(child_wait(child), 0);
}

TEST_IN_C(DatagramControl, WhatTheKernelRefusesIsRefused)
{
	struct pair pair = pair_fast(NET_IPV4);
	const struct in_pktinfo foreign = { .ipi_spec_dst.s_addr = inet_addr("198.51.100.1") };

	parcel_init(&parcel, &pair, SMALL);
	parcel_add(&parcel, SOL_IP, IP_TOS, &(int){ 256 }, sizeof(int));
	CHECK_FAILS(sendmsg(pair.sender, &parcel.message, 0), EINVAL);
	parcel.message.msg_controllen = 0;
	parcel_add(&parcel, SOL_IP, IP_PKTINFO, &foreign, sizeof(foreign));
	for (int i = 0; i < 30; i++)
		CHECK_FAILS(sendmsg(pair.sender, &parcel.message, 0), ENETUNREACH);
	parcel.message.msg_control = (void *)8;
	CHECK_FAILS(sendmsg(pair.sender, &parcel.message, 0), EFAULT);
	check_is_empty(pair.receiver);
	pair.received++;
	pair_make_fast(&pair);
}

static void add_origin(struct pair *pair, const struct net_address *source, int interface)
{
	struct in6_pktinfo v6 = { .ipi6_ifindex = (unsigned int)interface };
	struct in_pktinfo v4 = { .ipi_ifindex = interface };

	parcel_init(&parcel, pair, SMALL);
	if (pair->family == NET_IPV4) {
		v4.ipi_spec_dst = ((const struct sockaddr_in *)&source->storage)->sin_addr;
		parcel_add(&parcel, SOL_IP, IP_PKTINFO, &v4, sizeof(v4));
	} else {
		v6.ipi6_addr = ((const struct sockaddr_in6 *)&source->storage)->sin6_addr;
		parcel_add(&parcel, SOL_IPV6, IPV6_PKTINFO, &v6, sizeof(v6));
	}
}

/* As a server answers from the address that it was asked at. */
TEST_IN_C(DatagramControl, NamingTheUsualSourceChangesNothing)
{
	for (enum net_family family = NET_IPV4; family <= NET_MAPPED; family++) {
		struct pair pair = pair_fast(family);

		for (int round = 0; round < 4; round++) {
			add_origin(&pair, &pair.to,
				   round % 2 ? (int)if_nametoindex(interface_name()) : 0);
			parcel_send(&parcel, &pair);
			pair_receive(&pair, SMALL);
			pair_exchange_fast(&pair, SMALL);
		}
	}
}

static in_addr_t receive_source(struct pair *pair)
{
	CHECK_EQ(parcel_receive(&parcel, pair->receiver, 0), SMALL);
	pattern_check(parcel.bytes, SMALL, pair->received++, 0);
	return ((const struct sockaddr_in *)&parcel.name)->sin_addr.s_addr;
}

TEST_IN_C(ShmDatagramControl, AnotherSourceGetsAFastPathOfItsOwn)
{
	struct pair pair = pair_fast(NET_IPV4);
	struct net_address other = pair.to;
	uint64_t before = status_of(pair.sender).fast_bytes_sent;

	((struct sockaddr_in *)&other.storage)->sin_addr.s_addr = inet_addr("127.0.0.9");
	do {
		add_origin(&pair, &other, 0);
		MUST(sendmsg(pair.sender, &parcel.message, 0));
		CHECK_EQ(receive_source(&pair), inet_addr("127.0.0.9"));
		usleep(1000);
	} while (test_has_shunt() && status_of(pair.sender).fast_bytes_sent == before);
	pair_send(&pair, SMALL);
	CHECK_EQ(receive_source(&pair), inet_addr("127.0.0.1"));
	pair_make_fast(&pair);
}

static void bind_to_device(int fd, const char *name)
{
	MUST(setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, name, (socklen_t)strlen(name)));
}

TEST_IN_C(DatagramControl, EndsThatAreBoundToTheirDeviceGoFast)
{
	for (enum net_family family = NET_IPV4; family <= NET_IPV6; family++) {
		struct pair pair = pair_open(family);

		bind_to_device(pair.sender, interface_name());
		bind_to_device(pair.receiver, interface_name());
		pair_make_fast(&pair);
	}
}

TEST_IN_C(ShmDatagramControl, AReceiverThatIsBoundToAnotherDeviceHearsNoMore)
{
	struct pair pair;

	net_enter_namespace();
	net_add_interface();
	pair = pair_fast(NET_IPV4);
	bind_to_device(pair.receiver, NET_INTERFACE);
	for (int i = 0; i < 50; i++, usleep(200))
		pair_send(&pair, SMALL);
	check_is_empty(pair.receiver);
}

TEST_IN_C(DatagramControl, TheNewFormsOfTimestampsHaveTheirOwnNames)
{
	static const int names[] = { SO_TIMESTAMP_NEW, SO_TIMESTAMPNS_NEW, SO_TIMESTAMPING_NEW };

	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++) {
		struct pair pair = pair_open(NET_IPV4);

		/* SOF_TIMESTAMPING_RX_SOFTWARE and SOF_TIMESTAMPING_SOFTWARE. */
		net_set_option(pair.receiver, SOL_SOCKET, names[i], 0x18);
		pair_make_fast(&pair);
		/* The kernel begins to stamp a moment later. */
		usleep(20000);
		parcel_init(&parcel, &pair, SMALL);
		parcel_send(&parcel, &pair);
		CHECK_EQ(parcel_receive(&parcel, pair.receiver, 0), SMALL);
		CHECK(control_find(&parcel.message, SOL_SOCKET, names[i]));
	}
}
