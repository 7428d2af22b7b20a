/* UDP_SEGMENT and UDP_GRO. */
#include <netinet/udp.h>

#include "udp/pair.h"

#define SEGMENT 1400
#define BATCH (10 * SEGMENT + 300)

static struct parcel parcel;

static void prepare_batch(struct pair *pair, size_t size, uint16_t segment)
{
	parcel_init(&parcel, pair, size);
	parcel_add(&parcel, SOL_UDP, UDP_SEGMENT, &segment, sizeof(segment));
}

/* The next `size` bytes come in pieces of any whole number of segments, or of one each. */
static void receive_batch(struct pair *pair, size_t size, size_t segment, bool in_one)
{
	for (size_t done = 0; done < size;) {
		const size_t got = (size_t)MUST(parcel_receive(&parcel, pair->receiver, 0));

		pattern_check(parcel.bytes, got, pair->received, done);
		done += got;
		CHECK(done == size || (in_one ? test_path() == SHUNT_PATH_RDMA : got == segment));
		if (got > segment)
			CHECK_EQ(parcel_number(&parcel, SOL_UDP, UDP_GRO), segment);
		else
			CHECK(!control_find(&parcel.message, SOL_UDP, UDP_GRO));
	}
	pair->received++;
}

TEST_IN_C(Segments, AReceiverWithoutGroGetsEachByItself)
{
	for (enum net_family family = NET_IPV4; family <= NET_IPV6; family++) {
		struct pair pair = pair_fast(family);

		prepare_batch(&pair, BATCH, SEGMENT);
		parcel_send(&parcel, &pair);
		receive_batch(&pair, BATCH, SEGMENT, false);
		net_set_option(pair.sender, SOL_UDP, UDP_SEGMENT, 1000);
		parcel_init(&parcel, &pair, 3000);
		parcel_send(&parcel, &pair);
		receive_batch(&pair, 3000, 1000, false);
		pair_exchange_fast(&pair, 1000);
		pair_exchange_fast(&pair, 0);
	}
}

TEST_IN_C(Segments, AreCutAcrossTheParts)
{
	struct pair pair = pair_fast(NET_IPV4);
	struct iovec parts[] = { { parcel.bytes, 10 },
				 { NULL, 0 },
				 { parcel.bytes + 10, 2790 },
				 { parcel.bytes + 2800, BATCH - 2800 } };

	prepare_batch(&pair, BATCH, SEGMENT);
	parcel.message.msg_iov = parts;
	parcel.message.msg_iovlen = 4;
	parcel_send(&parcel, &pair);
	receive_batch(&pair, BATCH, SEGMENT, false);
}

TEST_IN_C(Segments, AReceiverWithGroGetsEachSendWhole)
{
	struct pair pair = pair_open(NET_IPV4);

	net_set_option(pair.receiver, SOL_UDP, UDP_GRO, 1);
	pair_make_fast(&pair);
	for (int i = 0; i < 2; i++) {
		prepare_batch(&pair, 4 * SEGMENT, SEGMENT);
		parcel_send(&parcel, &pair);
	}
	pair_send(&pair, SEGMENT);
	prepare_batch(&pair, BATCH, SEGMENT);
	parcel_send(&parcel, &pair);
	await_arrivals();
	CHECK_EQ(net_count(pair.receiver, FIONREAD), 4 * SEGMENT);
	CHECK_EQ(parcel_receive(&parcel, pair.receiver, MSG_PEEK), 4 * SEGMENT);
	receive_batch(&pair, 4 * SEGMENT, SEGMENT, true);
	/* What does not fit is lost, as of one datagram. */
	CHECK_EQ(recv(pair.receiver, parcel.bytes, 2000, MSG_TRUNC), 4 * SEGMENT);
	pattern_check(parcel.bytes, 2000, pair.received++, 0);
	receive_batch(&pair, SEGMENT, SEGMENT, true);
	receive_batch(&pair, BATCH, SEGMENT, true);
	check_is_empty(pair.receiver);
}

TEST_IN_C(Segments, WhatTheKernelRefusesIsRefused)
{
	struct pair pair = pair_fast(NET_IPV4);

	prepare_batch(&pair, 20000, 100);
	CHECK_FAILS(sendmsg(pair.sender, &parcel.message, 0), EINVAL);
	prepare_batch(&pair, LARGEST + 1, SEGMENT);
	CHECK_FAILS(sendmsg(pair.sender, &parcel.message, 0), EMSGSIZE);
	pair.received = pair.sent;
	net_set_option(pair.sender, SOL_SOCKET, SO_NO_CHECK, 1);
	pair_make_fast(&pair);
	prepare_batch(&pair, BATCH, SEGMENT);
	CHECK_FAILS(sendmsg(pair.sender, &parcel.message, 0), EINVAL);
	check_is_empty(pair.receiver);
}

TEST_IN_C(Segments, KeepTheirPlaceInABatchOfMessages)
{
	static struct parcel parcels[3];
	struct pair pair = pair_fast(NET_IPV4);
	struct mmsghdr messages[3];

	for (int i = 0; i < 3; i++) {
		parcel_init(&parcels[i], &pair, 3000);
		if (i == 1)
			parcel_add(&parcels[i], SOL_UDP, UDP_SEGMENT, &(uint16_t){ 1000 }, 2);
		messages[i].msg_hdr = parcels[i].message;
	}
	CHECK_EQ(sendmmsg(pair.sender, messages, 3, 0), 3);
	for (int i = 0; i < 3; i++) {
		CHECK_EQ(messages[i].msg_len, 3000);
		receive_batch(&pair, 3000, i == 1 ? 1000 : 3000, false);
	}
	pair_exchange_fast(&pair, SMALL);
}
