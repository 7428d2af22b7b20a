/* The transport facing a queue pair that is not its own: what it accepts, and what it sends. */
#include <arpa/inet.h>
#include <netinet/ip.h>
#include <string.h>
#include <unistd.h>

#include "stats/stats.h"
#include "transport/ud/stranger.h"

#define SIZE 100

struct unicast_packet {
	struct ud_header header;
	uint8_t bytes[SIZE];
};

struct group_packet {
	struct ud_header header;
	struct ud_group group;
	uint8_t bytes[SIZE];
};

#define UNICAST_SIZE (sizeof(struct ud_header) + SIZE)
#define GROUP_SIZE (UNICAST_SIZE + sizeof(struct ud_group))

static struct unicast_packet packet_for(uint64_t token, uint32_t number)
{
	struct unicast_packet packet = { ud_header_for(UD_DATA, token), { 0 } };

	packet.header.sequence = number;
	packet.header.size = packet.header.stride = SIZE;
	pattern_fill(packet.bytes, SIZE, MAILBOX_SEED + number, 0);
	return packet;
}

static struct group_packet group_packet_for(struct flow flow, uint32_t number)
{
	const struct unicast_packet plain = packet_for(0, number);
	struct group_packet packet = { .header = plain.header,
				       .group = { .group_port = flow.remote.port,
						  .source_port = flow.local.port } };

	memcpy(&packet.group.group, flow.remote.address + 12, 4);
	memcpy(&packet.group.source, flow.local.address + 12, 4);
	memcpy(packet.bytes, plain.bytes, SIZE);
	packet.header.kind = UD_GROUP_DATA;
	packet.header.token = ud_group_token(&packet.group);
	return packet;
}

static void expect_rejected(struct stranger *stranger, const void *packet, size_t size)
{
	const uint64_t before = stats_rejected();

	stranger_send(stranger, packet, size);
	AWAIT(stats_rejected() != before);
	CHECK_EQ(stats_rejected(), before + 1);
}

TEST_IN_C(UdForgery, BadPacketsAreDroppedAndCounted)
{
	/* A byte each of the magic, version, kind, token, size, index and flags. */
	static const size_t offsets[] = { 0, 2, 3, 8, 15, 16, 20, 24 };
	struct stranger *stranger = stranger_new(), *other = stranger_new();
	struct mailbox *mailbox = mailbox_listen(endpoint_here(NET_IPV4));
	struct unicast_packet good;

	CHECK_EQ(stranger_ask(stranger, endpoint_here(NET_IPV4), NULL), REASON_NONE);
	good = packet_for(stranger->token, 0);
	/* It has no lease yet. */
	expect_rejected(stranger, &good, UNICAST_SIZE);
	stranger_lease(stranger, 0);
	for (size_t i = 0; i < ARRAY_SIZE(offsets); i++) {
		struct unicast_packet bad = good;

		((uint8_t *)&bad)[offsets[i]] ^= offsets[i] == 24 ? 0x80 : 0x40;
		expect_rejected(stranger, &bad, UNICAST_SIZE);
	}
	expect_rejected(stranger, &good, 0);
	expect_rejected(stranger, &good, sizeof(good.header) - 1);
	expect_rejected(stranger, &good, UNICAST_SIZE - 1);
	expect_rejected(stranger, &good, UNICAST_SIZE + 1);
	/* The right token from another queue pair. */
	other->target = stranger->target;
	expect_rejected(other, &good, UNICAST_SIZE);
	CHECK_EQ(mailbox->count, 0);
	stranger_send(stranger, &good, UNICAST_SIZE);
	mailbox_expect(mailbox, 0, SIZE);
}

TEST_IN_C(UdForgery, MissingDatagramsAndFragmentsAreCounted)
{
	struct stranger *stranger = stranger_new();
	struct mailbox *mailbox = mailbox_listen(endpoint_here(NET_IPV4));
	struct unicast_packet packet;

	CHECK_EQ(stranger_ask(stranger, endpoint_here(NET_IPV4), NULL), REASON_NONE);
	stranger_lease(stranger, 0);
	packet = packet_for(stranger->token, 1);
	packet.header.size = 2 * SIZE;
	stranger_send(stranger, &packet, UNICAST_SIZE);
	packet = packet_for(stranger->token, 2);
	stranger_send(stranger, &packet, UNICAST_SIZE);
	mailbox_expect(mailbox, 2, SIZE);
	CHECK_EQ(mailbox->lost, 2);
	/* Only the next renewal can tell of a loss at the end. */
	stranger_lease(stranger, 8);
	CHECK_EQ(mailbox->lost, 7);
	CHECK_EQ(mailbox->count, 1);
}

static void spoil_proof(struct ud_greeting *question, bool is_signed)
{
	question->proof[PROOF_SIZE - 1] ^= is_signed;
}

static void claim_other_source(struct ud_greeting *question, bool is_signed)
{
	if (!is_signed)
		question->source.address[15] = 77;
}

static void claim_other_version(struct ud_greeting *question, bool is_signed)
{
	(void)is_signed;
	question->version = UD_VERSION + 1;
}

static void claim_no_key(struct ud_greeting *question, bool is_signed)
{
	(void)is_signed;
	question->keyed = false;
}

TEST_IN_C(UdForgery, AQuestionMustProveItsKeyAndItsSource)
{
	const struct endpoint here = endpoint_here(NET_IPV4);
	struct stranger *stranger = stranger_new();
	struct mailbox *mailbox;

	settings_use_key();
	mailbox = mailbox_listen(here);
	CHECK_EQ(stranger_ask(stranger, here, spoil_proof), REASON_KEY_MISMATCH);
	CHECK_EQ(stranger_ask(stranger, here, claim_no_key), REASON_KEY_MISMATCH);
	CHECK_EQ(stranger_ask(stranger, here, claim_other_source), REASON_NO_ANSWER);
	CHECK_EQ(stranger_ask(stranger, here, claim_other_version), REASON_VERSION);
	CHECK_EQ(stats_rejected(), 3);
	CHECK_EQ(mailbox->questions, 0);
	tx_channel_send(tx_channel_open(here), 0, 10, 0);
	mailbox_expect(mailbox, 0, 10);
}

TEST_IN_C(UdForgery, ASquatterWithoutTheKeyGetsNothing)
{
	const struct endpoint here = endpoint_here(NET_IPV4);
	struct stranger *squatter = stranger_new();
	struct mailbox *mailbox;
	struct tx_channel *tx;

	settings_use_key();
	stranger_listen(squatter, here, 0);
	tx = tx_channel_start(request_to(here, SOURCE_PORT));
	stranger_answer(squatter, false);
	CHECK_EQ(tx_channel_settle(tx), REASON_KEY_MISMATCH);

	mailbox = mailbox_listen(here);
	tx = tx_channel_start(request_to(here, SOURCE_PORT));
	stranger_answer(squatter, false);
	tx_channel_send(tx, 0, 10, 0);
	mailbox_expect(mailbox, 0, 10);
}

static void grant_next(struct stranger *receiver)
{
	struct ud_header header;

	stranger_receive(receiver, UD_RENEW, &header);
	header.kind = UD_GRANT;
	stranger_send(receiver, &header, sizeof(header));
}

static uint8_t tos_of(const uint8_t *grh)
{
	return grh[GRH_SIZE - sizeof(struct iphdr) + offsetof(struct iphdr, tos)];
}

TEST_IN_C(UdForgery, OnlyAnAnswerToARenewalGivesALease)
{
	const struct endpoint here = endpoint_here(NET_IPV4);
	struct stranger *receiver = stranger_new(), *other = stranger_new();
	struct ud_header header;
	struct tx_channel *tx;

	config.rdma.dscp = 26;
	stranger_listen(receiver, here, 0);
	tx = tx_channel_start(request_to(here, SOURCE_PORT));
	stranger_answer(receiver, true);
	CHECK_EQ(tos_of(stranger_receive(receiver, UD_RENEW, &header)), 26 << 2);
	CHECK_EQ(receiver->completion.byte_len, GRH_SIZE + UD_MIN_MTU);
	stranger_turn_back(receiver);
	other->target = receiver->target;
	header.kind = UD_GRANT;
	expect_rejected(other, &header, sizeof(header));
	header.stamp += 3600 * SECOND;
	expect_rejected(receiver, &header, sizeof(header));
	CHECK(!tx_channel_try_send(tx, 0, 10, 0));

	while (!tx_channel_try_send(tx, 0, 2 * UD_MIN_MTU, 0))
		grant_next(receiver);
	for (uint16_t index = 0; index < 3; index++) {
		stranger_receive(receiver, UD_DATA, &header);
		CHECK_EQ(header.index, index);
		CHECK(receiver->completion.byte_len <= GRH_SIZE + UD_MIN_MTU);
	}
	tx->ops->close(tx);
	stranger_receive(receiver, UD_RELEASE, &header);
	CHECK_EQ(header.sequence, 1);
}

TEST_IN_C(UdForgery, AGroupPacketMustProveItsKeySourceAndGroup)
{
	const struct flow flow = request_to(endpoint_group(0), SOURCE_PORT).flow;
	const struct membership second = membership_of(endpoint_group(1));
	struct stranger *stranger = stranger_new();
	struct flow elsewhere = flow;
	struct group_packet packet;
	struct mailbox *mailbox;

	packet = group_packet_for(flow, 0);
	settings_use_key();
	mailbox = mailbox_join(flow.remote);
	CHECK_EQ(mailbox->rx->ops->join(mailbox->rx, &second), REASON_NONE);
	stranger_join(stranger, flow.remote);
	expect_rejected(stranger, &packet, GROUP_SIZE);
	elsewhere.local.address[15] = 77;
	packet = group_packet_for(elsewhere, 0);
	expect_rejected(stranger, &packet, GROUP_SIZE);
	packet = group_packet_for((struct flow){ flow.local, second.group }, 0);
	expect_rejected(stranger, &packet, GROUP_SIZE);

	packet = group_packet_for(flow, 5);
	stranger_send(stranger, &packet, GROUP_SIZE);
	mailbox_expect(mailbox, 5, SIZE);
	/* The token of a sender that is known, with another port. */
	packet.group.source_port++;
	expect_rejected(stranger, &packet, GROUP_SIZE);
	CHECK_EQ(mailbox->count, 1);
	CHECK_EQ(mailbox->lost, 0);
}

static void speak(struct stranger *stranger, struct mailbox *mailbox, uint32_t nonce,
		  uint32_t number)
{
	struct group_packet packet =
		group_packet_for(request_to(endpoint_group(0), SOURCE_PORT).flow, number);

	packet.group.nonce = nonce;
	packet.header.token = ud_group_token(&packet.group);
	stranger_send(stranger, &packet, GROUP_SIZE);
	mailbox_expect(mailbox, number, SIZE);
}

TEST_IN_C(UdGroup, ACrowdOfSendersDisplacesOnlyTheSilent)
{
	const uint32_t silent = 1, busy = 2, remembered = 4096;
	struct stranger *stranger = stranger_new();
	struct mailbox *mailbox = mailbox_join(endpoint_group(0));
	uint32_t number = 0;

	stranger_join(stranger, endpoint_group(0));
	speak(stranger, mailbox, silent, 0);
	speak(stranger, mailbox, busy, number++);
	for (uint32_t nonce = busy + 1; nonce <= remembered + 1; nonce++)
		speak(stranger, mailbox, nonce, 0);
	speak(stranger, mailbox, busy, number++);
	speak(stranger, mailbox, remembered + 2, 0);
	CHECK_EQ(own_share()->speaker_count, remembered);
	speak(stranger, mailbox, busy, number + 3);
	CHECK_EQ(mailbox->lost, 3);
	speak(stranger, mailbox, silent, 9);
	CHECK_EQ(mailbox->lost, 3);
}

TEST_IN_C(UdGroup, PacketsCarryTheSocketsClassAndHopLimit)
{
	struct tx_channel_request request = request_to(endpoint_group(0), SOURCE_PORT);
	struct stranger *member = stranger_new();
	struct ud_header header;
	const uint8_t *grh;

	config.rdma.dscp = 26;
	request.traffic_class = 46 << 2;
	request.hop_limit = 9;
	stranger_join(member, request.flow.remote);
	tx_channel_send(tx_channel_start(request), 0, 1472, 0);
	grh = stranger_receive(member, UD_GROUP_DATA, &header);
	CHECK_EQ(tos_of(grh), 46 << 2);
	CHECK_EQ(grh[GRH_SIZE - sizeof(struct iphdr) + offsetof(struct iphdr, ttl)], 9);
	/* In one packet. */
	CHECK_EQ(member->completion.byte_len,
		 GRH_SIZE + sizeof(header) + sizeof(struct ud_group) + 1472);
}
