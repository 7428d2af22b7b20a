/* Which socket gets a datagram, and in what order, as sockets come, go and change paths. */
#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include "udp/pair.h"

static int bind_reusing(const struct net_address *address, int option)
{
	const int fd = MUST(socket(address->any.sa_family, SOCK_DGRAM, 0));

	if (option)
		net_set_option(fd, SOL_SOCKET, option, 1);
	MUST(bind(fd, &address->any, address->size));
	return fd;
}

/* A sender of one family, and a receiver on the wildcard address of another. */
static struct pair pair_to_wildcard(enum net_family from, enum net_family to, int option)
{
	const struct net_address any = address_any(to, 0);
	struct pair pair = { .sender = net_socket(from, SOCK_DGRAM),
			     .receiver = bind_reusing(&any, option),
			     .family = from };

	pair.to = net_address_for(from, net_port(pair.receiver));
	return pair;
}

static void check_source(struct pair *pair, enum net_family seen_as)
{
	const struct net_address expected = net_address_for(seen_as, net_port(pair->sender));
	struct net_address source = { .size = sizeof(source.storage) };
	uint8_t bytes[SMALL];

	pair_send(pair, SMALL);
	CHECK_EQ(recvfrom(pair->receiver, bytes, SMALL, 0, &source.any, &source.size), SMALL);
	pair->received++;
	CHECK_EQ(source.size, expected.size);
	CHECK(!memcmp(&source.storage, &expected.storage, expected.size));
}

TEST_IN_C(Delivery, ADualStackWildcardHearsBothFamiliesWithTheirSources)
{
	struct pair v4 = pair_to_wildcard(NET_IPV4, NET_IPV6, 0);
	struct pair v6 = { .sender = net_socket(NET_IPV6, SOCK_DGRAM),
			   .receiver = v4.receiver,
			   .to = net_address_for(NET_IPV6, net_port(v4.receiver)) };

	pair_make_fast(&v4);
	pair_make_fast(&v6);
	check_source(&v4, NET_MAPPED);
	check_source(&v6, NET_IPV6);
}

TEST_IN_C(Delivery, TwoFamiliesOnOnePortEachGetTheirOwn)
{
	struct pair v4 = pair_to_wildcard(NET_IPV4, NET_IPV4, 0);
	const uint16_t port = net_port(v4.receiver);
	const struct net_address any = address_any(NET_IPV6, port);
	struct pair v6 = { .sender = net_socket(NET_IPV6, SOCK_DGRAM),
			   .receiver = net_socket(NET_IPV6, SOCK_DGRAM),
			   .to = net_address_for(NET_IPV6, port) };

	net_set_option(v6.receiver, SOL_IPV6, IPV6_V6ONLY, 1);
	MUST(bind(v6.receiver, &any.any, any.size));
	pair_make_fast(&v6);
	pair_make_fast(&v4);
	pair_exchange_fast(&v6, SMALL);
	check_source(&v4, NET_IPV4);
}

enum {
	SENDERS = 12,
	BURST = 10
};

static bool is_plain_sender(size_t index)
{
	return index && index % 3 == 0;
}

/* A datagram's size tells its sender. Returns whether every fast sender stayed so. */
static bool send_bursts(struct pair *pairs)
{
	struct shunt_status before[SENDERS];
	bool steady = true;

	for (size_t i = 0; i < SENDERS; i++)
		before[i] = status_of(pairs[i].sender);
	for (int turn = 0; turn < BURST; turn++)
		for (size_t i = 0; i < SENDERS; i++)
			(is_plain_sender(i) ? pair_send_plainly : pair_send)(&pairs[i], 1 + i);
	for (size_t i = 0; i < SENDERS; i++)
		if (!is_plain_sender(i) && lease_lapsed(&pairs[i], &before[i], BURST * (1 + i)))
			steady = false;
	return steady;
}

TEST_IN_C(Delivery, ManySendersFastAndPlainReachOneSocketEachInOrder)
{
	struct pair pairs[SENDERS] = { pair_fast(NET_IPV4) };
	uint8_t bytes[SMALL];
	bool steady;

	for (size_t i = 1; i < SENDERS; i++)
		pairs[i] = pair_beside(pairs);
	do {
		for (size_t i = 0; i < SENDERS; i++)
			if (!is_plain_sender(i))
				pair_make_fast(&pairs[i]);
		/* Several moves under a receiver that is not reading lose nothing but the order. */
		steady = send_bursts(pairs);
		for (int i = 0; i < SENDERS * BURST; i++) {
			const size_t size = (size_t)MUST(recv(pairs->receiver, bytes, SMALL, 0));

			CHECK(size >= 1 && size <= SENDERS);
			if (steady)
				pattern_check(bytes, size, pairs[size - 1].received, 0);
			CHECK(pairs[size - 1].received++ < pairs[size - 1].sent);
		}
	} while (!steady);
	check_is_empty(pairs->receiver);
	pair_exchange_fast(&pairs[11], SMALL);
}

TEST_IN_C(Delivery, APlainSenderIsHeardWhileAFastOneNeverPauses)
{
	struct pair fast = pair_fast(NET_IPV4), plain = pair_beside(&fast);
	uint8_t bytes[SMALL];

	pair_send(&fast, SMALL);
	pair_send(&fast, SMALL);
	pair_send_plainly(&plain, 1);
	while (MUST(recv(fast.receiver, bytes, SMALL, 0)) != 1)
		pair_send(&fast, SMALL);
}

TEST_IN_C(Delivery, OneSenderReachesManySockets)
{
	struct pair pairs[10];

	for (size_t i = 0; i < 10; i++) {
		pairs[i] = pair_open(NET_IPV4);
		pairs[i].sender = pairs->sender;
		pair_make_fast(&pairs[i]);
	}
	for (size_t i = 0; i < 20; i++)
		pair_exchange_fast(&pairs[i % 10], SMALL + i);
}

TEST_IN_C(ShmDelivery, SendersBeyondTheLimitStayOnTheKernel)
{
	struct pair first = pair_fast(NET_IPV4), other;

	for (int i = 1; i < 64; i++) {
		other = pair_beside(&first);
		pair_make_fast(&other);
	}
	other = pair_beside(&first);
	pair_await_reason(&other, other.sender, "too_many_peers");
	close(first.sender);
	pair_make_fast(&other);
}

/* False if it moved more than once, after which no order is promised. */
static bool send_across_the_move(struct pair *pair)
{
	struct shunt_status before;

	for (int i = 0; i < 100; i++)
		pair_send(pair, SMALL);
	do {
		before = status_of(pair->sender);
		pair_exchange(pair, SMALL);
		pause_for_upgrade();
	} while (test_has_shunt() && !status_of(pair->sender).fast_bytes_sent);
	for (int i = 0; i < 50; i++)
		pair_send(pair, SMALL);
	return !lease_lapsed(pair, &before, (size_t)51 * SMALL);
}

TEST_IN_C(Delivery, TheMoveToTheFastPathKeepsOrderBehindABacklog)
{
	struct pair pair;

	do
		pair = pair_open(NET_IPV4);
	while (!send_across_the_move(&pair));
	while (pair.received < pair.sent)
		pair_receive(&pair, SMALL);
	check_is_empty(pair.receiver);
	pair_exchange_fast(&pair, SMALL);
}

TEST_IN_C(ShmDelivery, OrderHoldsAcrossTwoMovesUnderAReaderThatIsBehind)
{
	struct pair pair = pair_open(NET_IPV4);
	char text[SMALL];

	CHECK(send_across_the_move(&pair));
	CHECK_EQ(sendto(pair.sender, "a", 1, MSG_MORE, &pair.to.any, pair.to.size), 1);
	CHECK_EQ(sendto(pair.sender, "b", 1, 0, &pair.to.any, pair.to.size), 1);
	while (pair.received < pair.sent)
		pair_receive(&pair, SMALL);
	CHECK_EQ(recv(pair.receiver, text, sizeof(text), 0), 2);
}

TEST_IN_C(ShmDelivery, OrderHoldsWhenAReaderThatIsBehindLeavesTheFastPath)
{
	struct pair pair = pair_open(NET_IPV4);

	CHECK(send_across_the_move(&pair));
	net_set_option(pair.receiver, SOL_IP, IP_RECVTTL, 1);
	pair_send(&pair, SMALL);
	while (pair.received < pair.sent)
		pair_receive(&pair, SMALL);
}

/* On RDMA each stop of the receiver lets the lease lapse, and the sender comes back after it. */
TEST_IN_C(Delivery, OrderHoldsAcrossRepeatedStopsOfAReceiverThatDoesNotRead)
{
	struct pair pair = pair_open(NET_IPV4);
	_Atomic uint64_t *counts = shared_alloc(2 * sizeof(*counts));
	const pid_t child = MUST(fork());

	close(child ? pair.receiver : pair.sender);
	if (!child) {
		for (;; counts[1]++) {
			AWAIT(counts[0] > pair.received);
			pair_receive(&pair, SMALL);
		}
	}
	do {
		pair_send(&pair, SMALL);
		counts[0] = pair.sent;
		AWAIT(counts[1] == pair.sent);
		pause_for_upgrade();
	} while (test_has_shunt() && !status_of(pair.sender).fast_bytes_sent);
	for (int stop = 0; stop < 3; stop++) {
		child_stop(child);
		await_arrivals();
		pair_send(&pair, SMALL);
		pair_send(&pair, SMALL);
		kill(child, SIGCONT);
		await_arrivals();
		pair_send(&pair, SMALL);
		pair_send(&pair, SMALL);
	}
	counts[0] = pair.sent;
	AWAIT(counts[1] == pair.sent);
}

TEST_IN_C(ShmDelivery, AnotherSendersMoveLetsNothingOvertake)
{
	struct pair first = pair_fast(NET_IPV4), second = pair_beside(&first);
	uint8_t bytes[SMALL];

	pair_send(&second, 1);
	while (test_has_shunt() && !status_of(second.sender).fast_bytes_sent) {
		pair_receive(&second, 1);
		pause_for_upgrade();
		pair_send(&second, 1);
	}
	pair_send(&first, SMALL);
	CHECK_EQ(sendto(first.sender, "a", 1, MSG_MORE, &first.to.any, first.to.size), 1);
	CHECK_EQ(sendto(first.sender, "b", 1, 0, &first.to.any, first.to.size), 1);
	for (int size = 1; size != SMALL;) {
		size = MUST(recv(first.receiver, bytes, SMALL, 0));
		CHECK(size != 2);
	}
}

static uint64_t nanoseconds_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* How much a receiver loses depends on the scheduler, but a sender that is never early does not. */
TEST_IN_C(ShmDelivery, ASenderIsNoQuickerThanTheKernelsOnceItsReceiverLags)
{
	static const uint8_t packet[1400];
	struct pair pair = pair_fast(NET_IPV4);
	uint64_t quickest = UINT64_MAX;

	/* The first round touches the memory. */
	for (int round = 0; round < 8; round++) {
		const uint64_t start = nanoseconds_now();
		uint64_t time;

		for (int i = 0; i < 500; i++)
			MUST(sendto(pair.sender, packet, sizeof(packet), 0, &pair.to.any,
				    pair.to.size));
		time = nanoseconds_now() - start;
		quickest = time < quickest ? time : quickest;
		while (recv(pair.receiver, &time, 1, MSG_DONTWAIT) > 0)
			continue;
	}
	CHECK(!test_has_shunt() || quickest >= UINT64_C(400) * 2000);
	pair_exchange_fast(&pair, SMALL);
}

/* Its readiness comes from a system call that Shunt does not see. */
TEST_IN_C(Delivery, AReaderWhoseWaitIsUnseenStaysOnTheKernelUntilItShowsOne)
{
	struct pair pair = pair_open(NET_IPV4);

	net_set_blocking(pair.receiver, false);
	for (int i = 0; i < 100; i++) {
		pair_send(&pair, SMALL);
		AWAIT(kernel_has_input(pair.receiver));
		pair_receive(&pair, SMALL);
		check_is_empty(pair.receiver);
		usleep(200);
	}
	for (int i = 0; i < 4; i++)
		check_is_empty(pair.receiver);
	do {
		uint8_t byte;

		pair_send(&pair, 1);
		AWAIT(recv(pair.receiver, &byte, 1, 0) == 1);
		pause_for_upgrade();
	} while (status_of(pair.sender).send_path != test_path());
}

TEST_IN_C(Delivery, AFeedBetweenProcessesMovesWithNoGapOrRepeat)
{
	const uint64_t total = test_scaled(100000);
	_Atomic uint64_t *progress = shared_alloc(2 * sizeof(*progress));
	struct pair pair = pair_open(NET_IPV4);
	const pid_t child = MUST(fork());

	close(child ? pair.sender : pair.receiver);
	if (!child) {
		while (pair.sent < total || status_of(pair.sender).send_path != test_path()) {
			AWAIT(pair.sent - progress[0] < 64);
			pair_send(&pair, SMALL);
		}
		progress[1] = pair.sent + 1;
		pair_send(&pair, SMALL);
		_exit(0);
	}
	while (!progress[1] || pair.received < progress[1]) {
		pair_receive(&pair, SMALL);
		progress[0] = pair.received;
	}
	CHECK_EQ(child_wait(child), 0);
	check_is_empty(pair.receiver);
	CHECK_EQ(status_of(pair.receiver).fast_bytes_received > 0, test_has_shunt());
}

TEST_IN_C(Delivery, WhatASenderSentBeforeItClosedIsStillRead)
{
	struct pair pair = pair_fast(NET_IPV4);

	for (int i = 0; i < 20; i++)
		pair_send(&pair, SMALL);
	close(pair.sender);
	for (int i = 0; i < 20; i++)
		pair_receive(&pair, SMALL);
	check_is_empty(pair.receiver);
}

TEST_IN_C(Delivery, AReceiverThatClosesAndRebindsHearsTheNextDatagram)
{
	struct pair pair = pair_fast(NET_IPV4);

	close(pair.receiver);
	pair.receiver = bind_reusing(&pair.to, 0);
	pair_exchange(&pair, SMALL);
	pair_make_fast(&pair);
}

TEST_IN_C(Delivery, AReceiverThatReplacesAKilledOneHearsWithinALease)
{
	struct pair pair = pair_open(NET_IPV4);
	_Atomic uint64_t *received = shared_alloc(sizeof(*received));
	const pid_t child = MUST(fork());

	close(child ? pair.receiver : pair.sender);
	if (!child)
		for (;; ++*received)
			pair_receive(&pair, SMALL);
	do {
		pair_send(&pair, SMALL);
		AWAIT(*received == pair.sent);
	} while (status_of(pair.sender).send_path != test_path());
	kill(child, SIGKILL);
	CHECK_EQ(child_wait(child), -SIGKILL);
	pair.receiver = bind_reusing(&pair.to, 0);
	pair.received = pair.sent;
	usleep(250000);
	pair_exchange(&pair, SMALL);
}

TEST_IN_C(Delivery, AConnectedSenderLearnsThatThePortIsClosed)
{
	struct pair pair = pair_open(NET_IPV4), back;
	char byte;

	MUST(connect(pair.sender, &pair.to.any, pair.to.size));
	pair_make_fast(&pair);
	back = pair_reversed(&pair);
	pair_make_fast(&back);
	pair_send(&back, SMALL);
	close(pair.receiver);
	await_arrivals();
	CHECK_EQ(send(pair.sender, "x", 1, 0), 1);
	CHECK_FAILS(send(pair.sender, "x", 1, 0), ECONNREFUSED);
	CHECK_EQ(send(pair.sender, "x", 1, 0), 1);
	CHECK_EQ(net_readiness(pair.sender), POLLIN | POLLOUT | POLLERR);
	/* The error comes before what is queued. */
	CHECK_FAILS(recv(pair.sender, &byte, 1, 0), ECONNREFUSED);
	pair_receive(&back, SMALL);
	check_is_empty(pair.sender);
}

TEST_IN_C(Delivery, AReceiverThatConnectsHearsOnlyThatPeerFromThenOn)
{
	struct pair chosen = pair_fast(NET_IPV4), other = pair_beside(&chosen);
	const struct net_address peer = net_address_for(NET_IPV4, net_port(chosen.sender));

	pair_make_fast(&other);
	pair_send(&other, 10);
	await_arrivals();
	MUST(connect(chosen.receiver, &peer.any, peer.size));
	pair_send(&other, 11);
	pair_receive(&other, 10);
	pair_make_fast(&chosen);
	for (int i = 0; i < 40; i++) {
		pair_send(&other, 11);
		pair_exchange(&chosen, SMALL);
	}
	check_is_empty(chosen.receiver);
}

TEST_IN_C(Delivery, ASenderThatConnectsElsewhereFollows)
{
	struct pair first = pair_open(NET_IPV4), second = pair_open(NET_IPV4);
	char byte;

	MUST(connect(first.sender, &first.to.any, first.to.size));
	pair_make_fast(&first);
	MUST(connect(first.sender, &second.to.any, second.to.size));
	CHECK_EQ(write(first.sender, "x", 1), 1);
	CHECK_EQ(read(second.receiver, &byte, 1), 1);
	check_is_empty(first.receiver);
	MUST(connect(first.sender, &(struct sockaddr){ AF_UNSPEC, "" }, sizeof(struct sockaddr)));
	CHECK_FAILS(write(first.sender, "x", 1), EDESTADDRREQ);
	pair_make_fast(&first);
	check_source(&first, NET_IPV4);
}

/* As iperf3's server does. */
TEST_IN_C(Delivery, ConnectedSocketsOnOnePortEachGetTheirOwnPeer)
{
	struct pair pairs[2] = { pair_to_wildcard(NET_IPV4, NET_IPV4, SO_REUSEADDR) };
	const struct net_address any = address_any(NET_IPV4, net_port(pairs->receiver));

	pairs[1] = pair_beside(pairs);
	for (int i = 0; i < 2; i++) {
		struct net_address peer;

		if (i)
			pairs[i].receiver = bind_reusing(&any, SO_REUSEADDR);
		pair_exchange(&pairs[i], SMALL);
		peer = net_address_for(NET_IPV4, net_port(pairs[i].sender));
		MUST(connect(pairs[i].receiver, &peer.any, peer.size));
		pair_make_fast(&pairs[i]);
	}
	pair_exchange_fast(&pairs[0], SMALL);
	pair_exchange_fast(&pairs[1], SMALL);
}
