#include "transport/rdma/rc/wire.h"

#include <arpa/inet.h>

/* Above Linux's ephemeral ports, because iWARP may share the port space of TCP. */
#define FIRST_PORT 61000
#define PORT_COUNT (65536 - FIRST_PORT)

#define PROVEN_SIZE(message) offsetof(struct wire_transcript, message.proof)

_Static_assert(sizeof(struct wire_request) == 48 && sizeof(struct wire_reply) == 64 &&
		       sizeof(struct wire_hello) == 40 && sizeof(struct wire_transcript) == 192 &&
		       sizeof(struct wire_note) == 136,
	       "a change of layout needs a new WIRE_VERSION");

bool wire_listens(const struct flow *flow)
{
	if (flow->local.port != flow->remote.port)
		return ntohs(flow->local.port) > ntohs(flow->remote.port);
	return endpoint_compare(&flow->local, &flow->remote) > 0;
}

struct wire_transcript wire_transcript_for(const struct flow *flow)
{
	const bool listens = wire_listens(flow);

	return (struct wire_transcript){ .dialler = listens ? flow->remote : flow->local,
					 .listener = listens ? flow->local : flow->remote };
}

uint16_t wire_rendezvous_port(const struct wire_transcript *transcript, unsigned int choice)
{
	const uint64_t sum =
		checksum(transcript, offsetof(struct wire_transcript, dialler_cm_port));
	const uint64_t step = 1 + (sum >> 32) % (PORT_COUNT - 1);

	return htons((uint16_t)(FIRST_PORT + (sum % PORT_COUNT + choice * step) % PORT_COUNT));
}

struct wire_prefix wire_prefix_for(const struct wire_transcript *transcript, uint32_t magic)
{
	return (struct wire_prefix){ .magic = magic,
				     .dialler_port = transcript->dialler.port,
				     .listener_port = transcript->listener.port,
				     .version = WIRE_VERSION,
				     .keyed = proof_is_keyed() };
}

static uint64_t hello_checksum(const struct wire_hello *hello)
{
	return checksum(hello, offsetof(struct wire_hello, checksum));
}

void wire_sign_request(struct wire_transcript *transcript)
{
	proof_make(transcript, PROVEN_SIZE(request), transcript->request.proof);
}

void wire_sign_reply(struct wire_transcript *transcript)
{
	proof_make(transcript, PROVEN_SIZE(reply), transcript->reply.proof);
}

void wire_sign_hello(struct wire_transcript *transcript)
{
	proof_make(transcript, PROVEN_SIZE(hello), transcript->hello.proof);
	transcript->hello.checksum = hello_checksum(&transcript->hello);
}

static bool is_meant_for(const struct wire_transcript *transcript, const struct wire_prefix *prefix,
			 uint32_t magic)
{
	return prefix->magic == magic && prefix->dialler_port == transcript->dialler.port &&
	       prefix->listener_port == transcript->listener.port;
}

static enum reason check_prefix(const struct wire_transcript *transcript,
				const struct wire_prefix *prefix, uint32_t magic, uint32_t qp_num)
{
	if (!is_meant_for(transcript, prefix, magic))
		return REASON_NO_ANSWER;
	if (prefix->version != WIRE_VERSION)
		return REASON_VERSION;
	if (prefix->keyed != proof_is_keyed())
		return REASON_KEY_MISMATCH;
	if (prefix->qp_num != qp_num)
		return REASON_PEER_UNVERIFIED;
	if (prefix->refusal || prefix->ring_shift < WIRE_MIN_RING_SHIFT ||
	    prefix->ring_shift > WIRE_MAX_RING_SHIFT)
		return REASON_PROTOCOL;
	return REASON_NONE;
}

static enum reason check_proof(const struct wire_transcript *transcript, size_t proven_size)
{
	if (proof_check(transcript, proven_size, (const uint8_t *)transcript + proven_size))
		return REASON_NONE;
	return proof_is_keyed() ? REASON_KEY_MISMATCH : REASON_PEER_UNVERIFIED;
}

enum reason wire_check_request(const struct wire_transcript *transcript, uint32_t qp_num)
{
	const enum reason reason =
		check_prefix(transcript, &transcript->request.prefix, WIRE_REQUEST_MAGIC, qp_num);

	return reason ? reason : check_proof(transcript, PROVEN_SIZE(request));
}

enum reason wire_check_reply(const struct wire_transcript *transcript, uint32_t qp_num)
{
	const struct wire_prefix *prefix = &transcript->reply.prefix;
	const enum reason reason = check_prefix(transcript, prefix, WIRE_REPLY_MAGIC, qp_num);

	if (reason)
		return reason;
	if (prefix->ring_shift > transcript->request.prefix.ring_shift)
		return REASON_PROTOCOL;
	return check_proof(transcript, PROVEN_SIZE(reply));
}

enum reason wire_check_hello(const struct wire_transcript *transcript)
{
	if (transcript->hello.checksum != hello_checksum(&transcript->hello))
		return REASON_NO_ANSWER;
	return check_proof(transcript, PROVEN_SIZE(hello));
}

enum reason wire_check_rejection(const struct wire_transcript *transcript)
{
	const struct wire_prefix *prefix = &transcript->reply.prefix;

	if (!is_meant_for(transcript, prefix, WIRE_REPLY_MAGIC))
		return REASON_NO_ANSWER;
	if (prefix->version != WIRE_VERSION)
		return REASON_VERSION;
	switch (prefix->refusal) {
	case WIRE_OTHER_VERSION:
		return REASON_VERSION;
	case WIRE_OTHER_KEY:
		return REASON_KEY_MISMATCH;
	case WIRE_SHORTAGE:
		return REASON_PEER_SHORTAGE;
	default:
		return REASON_NO_ANSWER;
	}
}
