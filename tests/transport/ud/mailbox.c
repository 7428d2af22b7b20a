#include "transport/ud/mailbox.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "transport/rdma/transport.h"

static struct mailbox *mailbox_of(struct sink *sink)
{
	return container_of(sink, struct mailbox, sink);
}

/* Forked children share it. */
static uint16_t case_port(void)
{
	return (uint16_t)(20000 + getpgrp() % 10000);
}

struct endpoint endpoint_here(enum net_family family)
{
	const struct net_address address = net_address_for(family, case_port());
	struct endpoint endpoint;

	settings_load_once();
	CHECK(endpoint_from_sockaddr(&endpoint, &address.any, address.size));
	return endpoint;
}

struct endpoint endpoint_any(enum net_family family)
{
	struct endpoint endpoint = endpoint_here(family);
	const size_t start = family == NET_IPV6 ? 0 : 12;

	memset(endpoint.address + start, 0, sizeof(endpoint.address) - start);
	return endpoint;
}

/* No other case has it, in this guest or the other. */
struct endpoint endpoint_group(uint8_t number)
{
	struct endpoint group = endpoint_here(NET_IPV4);
	const uint8_t address[] = { 239, (uint8_t)(group.address[15] * 32 + number),
				    (uint8_t)(case_port() >> 8), (uint8_t)case_port() };
	const char *model = getenv("SHUNT_TEST_DEVICE");

	if (model && !strcmp(model, "bnxt_re"))
		case_skip("bnxt_re has no multicast");
	memcpy(group.address + 12, address, sizeof(address));
	return group;
}

int interface_here(void)
{
	return (int)if_nametoindex("eth0");
}

static enum reason admits(struct sink *sink, const struct flow *flow)
{
	struct mailbox *mailbox = mailbox_of(sink);

	mailbox->questions++;
	if (mailbox->only_port && ntohs(flow->remote.port) != mailbox->only_port)
		return REASON_PEER_UNVERIFIED;
	return mailbox->verdict;
}

static bool hand_over(struct sink *sink, struct inflow *inflow, const void *bytes, size_t size,
		      bool is_mirrored)
{
	(void)sink, (void)inflow, (void)bytes, (void)size, (void)is_mirrored;
	return false;
}

static bool deliver(struct sink *sink, const struct arrival *arrival,
		    const struct datagram *datagram, const struct overwrite_check *check)
{
	struct mailbox *mailbox = mailbox_of(sink);
	uint8_t *bytes = malloc(datagram->size + 1);

	CHECK(bytes && !check && mailbox->count < MAILBOX_SIZE);
	memcpy(bytes, datagram->parts->iov_base, datagram->size);
	mailbox->letters[mailbox->count] =
		(struct letter){ *arrival, datagram->size, datagram->flags, bytes };
	mailbox->count++;
	return true;
}

static uint32_t room(struct sink *sink, size_t size)
{
	(void)size;
	return mailbox_of(sink)->lags ? 0 : MAILBOX_SIZE;
}

static void overflowed(struct sink *sink, uint32_t count)
{
	mailbox_of(sink)->lost += count;
}

static void bypassed(struct sink *sink)
{
	mailbox_of(sink)->count_at_bypass = mailbox_of(sink)->count;
}

struct mailbox *mailbox_new(void)
{
	struct mailbox *mailbox = calloc(1, sizeof(*mailbox));

	CHECK(mailbox);
	wait_queue_init(&mailbox->waiters);
	mailbox->sink = (struct sink){ .admits = admits,
				       .deliver = deliver,
				       .hand_over = hand_over,
				       .room = room,
				       .overflowed = overflowed,
				       .bypassed = bypassed,
				       .waiters = &mailbox->waiters };
	return mailbox;
}

enum reason mailbox_try_listen(struct mailbox *mailbox, struct rx_channel_request request)
{
	enum reason reason;

	request.sink = &mailbox->sink;
	reason = rdma_transport.listen(&request, &mailbox->rx);
	AWAIT(reason != REASON_OFFERED ||
	      (reason = mailbox->rx->ops->state(mailbox->rx)) != REASON_OFFERED);
	return reason;
}

struct mailbox *mailbox_listen(struct endpoint local)
{
	struct mailbox *mailbox = mailbox_new();
	const struct rx_channel_request request = { .local = local, .unicast = true };

	CHECK_EQ(mailbox_try_listen(mailbox, request), REASON_NONE);
	return mailbox;
}

/* The kernel has joined by the time that a socket asks the transport, and on RoCE that counts. */
static void join_in_kernel(const struct endpoint *group)
{
	static int fds[2];
	struct group_req request = { .gr_interface = (uint32_t)interface_here() };
	const socklen_t size = endpoint_to_sockaddr(group, &request.gr_group);
	const bool is_ipv4 = size == sizeof(struct sockaddr_in);

	if (!fds[is_ipv4])
		fds[is_ipv4] = MUST(socket(request.gr_group.ss_family, SOCK_DGRAM, 0));
	CHECK(!setsockopt(fds[is_ipv4], is_ipv4 ? SOL_IP : SOL_IPV6, MCAST_JOIN_GROUP, &request,
			  sizeof(request)) ||
	      errno == EADDRINUSE);
}

struct membership membership_of(struct endpoint group)
{
	struct membership membership = { group, interface_here(), endpoint_here(NET_IPV4) };

	join_in_kernel(&group);
	membership.local.port = 0;
	return membership;
}

struct mailbox *mailbox_join(struct endpoint group)
{
	const struct membership membership = membership_of(group);
	const struct rx_channel_request request = { .local = endpoint_any(NET_IPV4) };
	struct mailbox *mailbox = mailbox_new();

	CHECK_EQ(mailbox_try_listen(mailbox, request), REASON_NONE);
	CHECK_EQ(mailbox->rx->ops->join(mailbox->rx, &membership), REASON_NONE);
	return mailbox;
}

const struct letter *mailbox_expect(struct mailbox *mailbox, uint64_t number, size_t size)
{
	const struct letter *letter = &mailbox->letters[mailbox->taken];

	AWAIT((mailbox->rx->ops->progress(mailbox->rx), mailbox->count > mailbox->taken));
	mailbox->taken++;
	CHECK_EQ(letter->size, size);
	pattern_check(letter->bytes, size, MAILBOX_SEED + number, 0);
	return letter;
}

struct tx_channel_request request_to(struct endpoint destination, uint16_t source_port)
{
	struct tx_channel_request request = {
		.flow = { endpoint_here(endpoint_is_ipv4(&destination) ? NET_IPV4 : NET_IPV6),
			  destination },
		.interface = group_is_address(&destination) ? interface_here() : 0,
		.hop_limit = 1
	};

	request.flow.local.port = htons(source_port);
	return request;
}

struct tx_channel *tx_channel_start(struct tx_channel_request request)
{
	struct tx_channel *tx;

	CHECK_EQ(rdma_transport.look_up(&request, &tx), REASON_OFFERED);
	return tx;
}

enum reason tx_channel_settle(struct tx_channel *tx)
{
	enum reason reason;

	AWAIT((reason = tx->ops->state(tx)) != REASON_OFFERED);
	return reason;
}

enum reason tx_channel_await_end(struct tx_channel *tx)
{
	enum reason reason;

	AWAIT((reason = tx_channel_settle(tx)) != REASON_NONE);
	return reason;
}

struct tx_channel *tx_channel_open(struct endpoint destination)
{
	struct tx_channel *tx = tx_channel_start(request_to(destination, SOURCE_PORT));

	CHECK_EQ(tx_channel_settle(tx), REASON_NONE);
	return tx;
}

bool tx_channel_try_send(struct tx_channel *tx, uint64_t number, size_t size, uint32_t flags)
{
	static uint8_t bytes[DATAGRAM_MAX_SIZE];
	const size_t cut = size / 3;
	const struct iovec parts[] = {
		{ NULL, 0 }, { bytes, cut }, { NULL, 0 }, { bytes + cut, size - cut }
	};
	const struct datagram datagram = { .parts = parts, .size = size, .flags = (uint8_t)flags };

	pattern_fill(bytes, size, MAILBOX_SEED + number, 0);
	return tx->ops->send(tx, &datagram, 1);
}

void tx_channel_send(struct tx_channel *tx, uint64_t number, size_t size, uint32_t flags)
{
	while (!tx_channel_try_send(tx, number, size, flags))
		CHECK_EQ(tx_channel_settle(tx), REASON_NONE);
}
