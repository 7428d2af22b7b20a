#include "transport/rdma/ud/wire.h"

#include <arpa/inet.h>
#include <string.h>

/* Above the usual ephemeral range, from which the connection manager takes its own ports. */
#define FIRST_SPARE_PORT 61000U
#define SPARE_PORTS (65536U - FIRST_SPARE_PORT)
#define FIRST_UNPRIVILEGED_PORT 1024
#define QP_NUM_LIMIT (UINT32_C(1) << 24)

_Static_assert(sizeof(struct ud_greeting) == 88, "no padding, and within the 136 bytes of a reply");
_Static_assert(sizeof(struct ud_header) == 32 && sizeof(struct ud_group) == 16, "no padding");
_Static_assert((UD_MIN_MTU - sizeof(struct ud_header) - sizeof(struct ud_group)) *
			       UD_MAX_FRAGMENTS >=
		       DATAGRAM_MAX_SIZE,
	       "the largest datagram fits at the smallest MTU");

uint16_t ud_lookup_port(uint16_t udp_port, unsigned int choice)
{
	const uint16_t seed[] = { udp_port, (uint16_t)choice };

	if (!choice && ntohs(udp_port) >= FIRST_UNPRIVILEGED_PORT)
		return udp_port;
	return htons((uint16_t)(FIRST_SPARE_PORT + checksum(seed, sizeof(seed)) % SPARE_PORTS));
}

struct ud_greeting ud_greeting_for(uint32_t magic, const struct endpoint *source,
				   const struct endpoint *destination)
{
	return (struct ud_greeting){ .magic = magic,
				     .version = UD_VERSION,
				     .keyed = proof_is_keyed(),
				     .source = *source,
				     .destination = *destination };
}

void ud_sign_question(struct ud_lookup *lookup)
{
	proof_make(lookup, offsetof(struct ud_lookup, question.proof), lookup->question.proof);
}

void ud_sign_answer(struct ud_lookup *lookup)
{
	proof_make(lookup, offsetof(struct ud_lookup, answer.proof), lookup->answer.proof);
}

static bool is_sane(const struct ud_greeting *greeting)
{
	return !greeting->refusal && greeting->qp_num && greeting->qp_num < QP_NUM_LIMIT - 1 &&
	       greeting->mtu >= UD_MIN_MTU && greeting->mtu <= UD_MAX_MTU &&
	       greeting->source.port &&
	       endpoint_is_ipv4(&greeting->source) == endpoint_is_ipv4(&greeting->destination);
}

enum ud_refusal ud_check_question(const struct ud_lookup *lookup)
{
	const struct ud_greeting *question = &lookup->question;

	if (question->magic != UD_QUESTION_MAGIC)
		return UD_NOT_HERE;
	if (question->version != UD_VERSION)
		return UD_OTHER_VERSION;
	if (question->keyed != proof_is_keyed())
		return UD_OTHER_KEY;
	if (!proof_check(lookup, offsetof(struct ud_lookup, question.proof), question->proof))
		return proof_is_keyed() ? UD_OTHER_KEY : UD_NOT_HERE;
	return is_sane(question) ? UD_ACCEPTED : UD_NOT_HERE;
}

enum reason ud_check_answer(const struct ud_lookup *lookup, uint32_t qp_num)
{
	const struct ud_greeting *answer = &lookup->answer;

	if (answer->magic != UD_ANSWER_MAGIC)
		return REASON_PEER_UNVERIFIED;
	if (answer->version != UD_VERSION)
		return REASON_VERSION;
	if (answer->keyed != proof_is_keyed())
		return REASON_KEY_MISMATCH;
	if (!proof_check(lookup, offsetof(struct ud_lookup, answer.proof), answer->proof))
		return proof_is_keyed() ? REASON_KEY_MISMATCH : REASON_PEER_UNVERIFIED;
	if (!is_sane(answer) || answer->qp_num != qp_num ||
	    endpoint_compare(&answer->source, &lookup->question.source) ||
	    endpoint_compare(&answer->destination, &lookup->question.destination))
		return REASON_PROTOCOL;
	return REASON_NONE;
}

enum reason ud_check_refusal(const struct ud_greeting *answer)
{
	if (answer->magic != UD_ANSWER_MAGIC)
		return REASON_NO_ANSWER;
	switch (answer->refusal) {
	case UD_OTHER_VERSION:
		return REASON_VERSION;
	case UD_OTHER_KEY:
		return REASON_KEY_MISMATCH;
	case UD_SHORTAGE:
		return REASON_PEER_SHORTAGE;
	case UD_DECLINED:
		return REASON_PEER_SEALED;
	default:
		return REASON_NO_ANSWER;
	}
}

static uint64_t token_of(const void *message, size_t size)
{
	uint8_t proof[PROOF_SIZE];
	uint64_t token;

	proof_make(message, size, proof);
	memcpy(&token, proof, sizeof(token));
	return token;
}

/* No message carries a proof of this length, so one who replays a question cannot learn it. */
uint64_t ud_route_token(const struct ud_lookup *lookup)
{
	return token_of(lookup, sizeof(*lookup));
}

uint64_t ud_group_token(const struct ud_group *group)
{
	return token_of(group, sizeof(*group));
}
