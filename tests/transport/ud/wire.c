#include "transport/rdma/ud/wire.h"

#include <arpa/inet.h>
#include <string.h>

#include "harness/harness.h"

#define QP_NUM 17

static struct ud_lookup look_up(void)
{
	const struct endpoint source = { { 0x20, 1, [15] = 1 }, htons(4000) };
	const struct endpoint destination = { { 0x20, 1, [15] = 2 }, htons(5000) };
	struct ud_lookup lookup = { 1, 2, ud_greeting_for(UD_QUESTION_MAGIC, &source, &destination),
				    ud_greeting_for(UD_ANSWER_MAGIC, &source, &destination) };

	lookup.question.qp_num = lookup.answer.qp_num = QP_NUM;
	lookup.question.mtu = lookup.answer.mtu = 1024;
	ud_sign_question(&lookup);
	ud_sign_answer(&lookup);
	CHECK_EQ(ud_check_question(&lookup), UD_ACCEPTED);
	CHECK_EQ(ud_check_answer(&lookup, QP_NUM), REASON_NONE);
	return lookup;
}

static void check_every_byte_is_covered(void)
{
	for (size_t i = 0; i < sizeof(struct ud_lookup); i++) {
		struct ud_lookup lookup = look_up();
		const uint64_t token = ud_route_token(&lookup);

		((uint8_t *)&lookup)[i] ^= 1;
		CHECK(ud_check_answer(&lookup, QP_NUM) != REASON_NONE);
		CHECK(i >= offsetof(struct ud_lookup, answer) || ud_check_question(&lookup));
		CHECK(ud_route_token(&lookup) != token);
	}
}

TEST_IN_C(UdWire, TheProofsCoverEveryByteWithAKeyOrWithout)
{
	struct ud_lookup plain = look_up(), keyed;

	check_every_byte_is_covered();
	config.rdma.key_file = "in memory";
	CHECK_EQ(proof_prepare(), REASON_NONE);
	check_every_byte_is_covered();
	keyed = look_up();
	config.key[0] ^= 1;
	CHECK_EQ(ud_check_question(&keyed), UD_OTHER_KEY);
	CHECK_EQ(ud_check_answer(&keyed, QP_NUM), REASON_KEY_MISMATCH);
	CHECK_EQ(ud_check_question(&plain), UD_OTHER_KEY);
}

TEST_IN_C(UdWire, AnAnswerMustMakeSenseAndCannotBeAnEcho)
{
	struct ud_lookup lookup = look_up();

	CHECK_EQ(ud_check_answer(&lookup, QP_NUM + 1), REASON_PROTOCOL);
	lookup.answer.mtu = sizeof(struct ud_header);
	ud_sign_answer(&lookup);
	CHECK_EQ(ud_check_answer(&lookup, QP_NUM), REASON_PROTOCOL);
	lookup.answer.version++;
	CHECK_EQ(ud_check_answer(&lookup, QP_NUM), REASON_VERSION);
	lookup.answer = lookup.question;
	CHECK_EQ(ud_check_answer(&lookup, QP_NUM), REASON_PEER_UNVERIFIED);
}

TEST_IN_C(UdWire, NoLookupPortNeedsPrivileges)
{
	for (uint32_t port = 1; port <= UINT16_MAX; port++)
		for (unsigned int choice = 0; choice < UD_PORT_CHOICES; choice++)
			CHECK(ntohs(ud_lookup_port(htons((uint16_t)port), choice)) >= 1024);
}

/* Hosts that run different releases depend on these bytes. */
TEST_IN_C(UdWire, VersionSixKeepsItsLayout)
{
	static const uint8_t bytes[] = { 'S', 'U', 6,  UD_DATA, 9,  0, 0, 0, 1,	  2,  3, 4,
					 5,   6,   7,  8,	12, 0, 5, 0, 2,	  0,  7, 0,
					 1,   184, 64, 0,	0,  0, 0, 0, 'h', 'i' };
	struct ud_packet packet;

	CHECK(ud_parse(&packet, bytes, sizeof(bytes)));
	CHECK_EQ(packet.header.sequence, 9);
	CHECK_EQ(packet.header.token, 0x0807060504030201);
	CHECK_EQ(ud_fragment_count(&packet.header), 3);
	CHECK_EQ(packet.header.flags, DATAGRAM_AFTER_KERNEL);
	CHECK(packet.header.gap == 7 && packet.header.traffic_class == 184 &&
	      packet.header.hop_limit == 64);
	CHECK(packet.size == 2 && !memcmp(packet.bytes, "hi", 2));
	for (size_t size = 0; size < sizeof(bytes); size++)
		CHECK(!ud_parse(&packet, bytes, size));
}
