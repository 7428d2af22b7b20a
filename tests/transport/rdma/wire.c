/* The handshake's checks and the back-off table, which need no device. */
#include <arpa/inet.h>
#include <string.h>

#include "base/clock.h"
#include "config/config.h"
#include "harness/harness.h"
#include "session/backoff.h"
#include "transport/rdma/rc/wire.h"

#define QP_NUM 17

static struct endpoint host(uint8_t number, uint16_t port)
{
	return (struct endpoint){ { [10] = 0xff, 0xff, 192, 0, 2, number }, htons(port) };
}

static void use_key(uint8_t filler)
{
	config.rdma.key_file = "in memory";
	memset(config.key, filler, sizeof(config.key));
	CHECK_EQ(proof_prepare(), REASON_NONE);
}

static struct wire_transcript shake_hands(void)
{
	const struct flow flow = { host(1, 80), host(2, 40000) };
	struct wire_transcript transcript = wire_transcript_for(&flow);

	transcript.request.prefix = wire_prefix_for(&transcript, WIRE_REQUEST_MAGIC);
	transcript.reply.prefix = wire_prefix_for(&transcript, WIRE_REPLY_MAGIC);
	transcript.request.prefix.ring_shift = transcript.reply.prefix.ring_shift = 16;
	transcript.request.prefix.qp_num = transcript.reply.prefix.qp_num = QP_NUM;
	wire_sign_request(&transcript);
	wire_sign_reply(&transcript);
	wire_sign_hello(&transcript);
	CHECK_EQ(wire_check_request(&transcript, QP_NUM), REASON_NONE);
	CHECK_EQ(wire_check_reply(&transcript, QP_NUM), REASON_NONE);
	CHECK_EQ(wire_check_hello(&transcript), REASON_NONE);
	return transcript;
}

TEST_IN_C(RcWire, EndsAgreeOnWhoListensAndWhere)
{
	for (uint16_t port = 1; port < 3000; port++) {
		const struct flow here = { host(1, 2000), host(2, port) };
		const struct flow there = { here.remote, here.local };
		const struct wire_transcript a = wire_transcript_for(&here);
		const struct wire_transcript b = wire_transcript_for(&there);

		CHECK(wire_listens(&here) != wire_listens(&there));
		CHECK_EQ(wire_rendezvous_port(&a, 0), wire_rendezvous_port(&b, 0));
		CHECK(wire_rendezvous_port(&a, 0) != wire_rendezvous_port(&a, 1));
		CHECK(ntohs(wire_rendezvous_port(&a, 0)) >= 61000);
		CHECK(ntohs(wire_rendezvous_port(&a, 1)) >= 61000);
	}
}

/* RFC 4231, test case 2. HMAC pads a short key with zeroes. */
TEST_IN_C(RcWire, ProofIsHmacSha256)
{
	static const char message[] = "what do ya want for nothing?";

	use_key(0);
	memcpy(config.key, "Jefe", 4);
	CHECK(proof_check(message, strlen(message),
			  (const uint8_t *)"\x5b\xdc\xc1\x46\xbf\x60\x75\x4e"
					   "\x6a\x04\x24\x26\x08\x95\x75\xc7"));
}

/* That covers addresses changed by NAT, a relay through other ports, and a replayed hello. */
TEST_IN_C(RcWire, EveryByteOfTheHandshakeIsCovered)
{
	for (int keyed = 0; keyed < 2; keyed++) {
		for (size_t i = 0; i < sizeof(struct wire_transcript); i++) {
			struct wire_transcript transcript = shake_hands();

			((uint8_t *)&transcript)[i] ^= 1;
			if (i < offsetof(struct wire_transcript, reply))
				CHECK(wire_check_request(&transcript, QP_NUM));
			if (i < offsetof(struct wire_transcript, hello))
				CHECK(wire_check_reply(&transcript, QP_NUM));
			CHECK(wire_check_hello(&transcript));
		}
		use_key(1);
	}
}

TEST_IN_C(RcWire, KeysMustBeTheSame)
{
	struct wire_transcript transcript = shake_hands();

	use_key(1);
	CHECK_EQ(wire_check_request(&transcript, QP_NUM), REASON_KEY_MISMATCH);
	transcript = shake_hands();
	use_key(2);
	CHECK_EQ(wire_check_request(&transcript, QP_NUM), REASON_KEY_MISMATCH);
	CHECK_EQ(wire_check_reply(&transcript, QP_NUM), REASON_KEY_MISMATCH);
	CHECK_EQ(wire_check_hello(&transcript), REASON_KEY_MISMATCH);
	config.rdma.key_file = NULL;
	CHECK_EQ(wire_check_reply(&transcript, QP_NUM), REASON_KEY_MISMATCH);
}

TEST_IN_C(RcWire, SignedMessagesMustStillMakeSense)
{
	struct wire_transcript transcript = shake_hands();

	CHECK_EQ(wire_check_request(&transcript, QP_NUM + 1), REASON_PEER_UNVERIFIED);
	transcript.reply.prefix.ring_shift++;
	wire_sign_reply(&transcript);
	CHECK_EQ(wire_check_reply(&transcript, QP_NUM), REASON_PROTOCOL);
	transcript.request.prefix.ring_shift = 40;
	wire_sign_request(&transcript);
	CHECK_EQ(wire_check_request(&transcript, QP_NUM), REASON_PROTOCOL);
	CHECK_EQ(wire_unscramble(wire_scramble(123456789)), 123456789);
}

TEST_IN_C(RdmaBackoff, GrowsWhileAHostKeepsFailingAndThenIsForgotten)
{
	static const uint64_t pauses[] = { 1, 4, 16, 64, 256, 600, 600 };
	const struct endpoint failing = host(1, 80), other = host(2, 80), same = host(1, 81);
	uint64_t now = SECOND;

	for (size_t i = 0; i < ARRAY_SIZE(pauses); i++) {
		backoff_record(&failing, now);
		/* A second connection that meets the same outage. */
		backoff_record(&failing, now + 1);
		now += pauses[i] * SECOND;
		CHECK(backoff_applies(&same, now - 1) && !backoff_applies(&other, now - 1));
		CHECK(!backoff_applies(&failing, now));
	}
	now += 120 * SECOND;
	backoff_record(&failing, now);
	CHECK(!backoff_applies(&failing, now + SECOND));
}
