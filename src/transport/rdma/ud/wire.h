/*
 * Everything that travels for UDP over UD: docs/rdma.md explains the protocol. Fields are
 * little-endian, apart from addresses and ports. Whatever arrives is untrusted.
 */
#pragma once

#include <string.h>

#include "session/proof.h"
#include "transport/datagram.h"

#define UD_VERSION 6
#define UD_QUESTION_MAGIC UINT32_C(0x4c746853) /* "ShtL" */
#define UD_ANSWER_MAGIC UINT32_C(0x41746853)   /* "ShtA" */
#define UD_PACKET_MAGIC UINT16_C(0x5553)       /* "SU" */
#define UD_NONCE_SIZE 16
#define UD_PORT_CHOICES 2

#define UD_MAX_IPV4_DATAGRAM 65507
#define UD_MIN_MTU 256
#define UD_MAX_MTU 4096
/* A group's sender cannot ask its members, so each has room for this: any Ethernet datagram. */
#define UD_GROUP_MTU 1536
#define UD_MAX_FRAGMENTS 384

enum ud_refusal {
	UD_ACCEPTED,
	UD_NOT_HERE,
	UD_OTHER_VERSION,
	UD_OTHER_KEY,
	UD_SHORTAGE,
	UD_DECLINED
};

/* The private data of a lookup, and of its answer. The first three fields are in every version. */
struct ud_greeting {
	uint32_t magic;
	uint8_t version;
	uint8_t refusal; /* enum ud_refusal */
	uint8_t keyed;
	uint8_t service_level; /* in a question: what its route has */
	struct endpoint source, destination;
	uint32_t qp_num;
	uint32_t mtu;
	uint32_t cookie; /* in a question: tells apart the sockets that have this source */
	uint8_t nonce[UD_NONCE_SIZE];
	uint8_t proof[PROOF_SIZE];
};

/* Each proof covers all that comes before it here. */
struct ud_lookup {
	/* The lookup's own ports, so that a squatter cannot relay it. */
	uint16_t asker_cm_port, listener_cm_port;
	struct ud_greeting question, answer;
};

enum ud_kind {
	UD_DATA = 1,
	UD_GROUP_DATA, /* a ud_group lies between the header and the bytes */
	UD_RENEW,      /* sender: asks for a lease */
	UD_GRANT,      /* receiver: gives it */
	UD_REVOKE,     /* receiver: send no more */
	UD_RELEASE,    /* sender: nothing follows */
	UD_PAUSE,      /* sender: the next datagram goes through the kernel */
	UD_CREDIT,     /* receiver: it keeps up, so the datagrams before `sequence` need not wait */
	UD_FLUSH,      /* sender to a group: as PAUSE */
	UD_KIND_END
};

/* In a GRANT's flags: the receiver has another queue pair now. In a RELEASE's or a FLUSH's: a new
 * route goes on.
 */
#define UD_MOVED 1

struct ud_header {
	uint16_t magic;
	uint8_t version;
	uint8_t kind;
	/* Of this datagram. In the sender's other packets, of the next. */
	uint32_t sequence;
	/* Names the route, and shows that the packet comes from one of its ends. */
	uint64_t token;
	union {
		/* The packet has up to `stride` of the datagram's bytes, from index * stride on. */
		struct {
			uint16_t size, stride, index;
			uint16_t gap; /* this and the fields below as in struct datagram */
		};
		/* RENEW and GRANT: when the sender asked, by its own clock. */
		uint64_t stamp;
	};
	uint8_t flags, traffic_class;
	uint8_t hop_limit; /* the sending socket's */
	uint8_t unused[5];
};

struct ud_group {
	uint32_t group, source;
	uint16_t group_port, source_port;
	/* Tells apart the sockets that have had this source, one after the other or at once. */
	uint32_t nonce;
};

struct ud_packet {
	struct ud_header header;
	struct ud_group group;
	const uint8_t *bytes;
	size_t size;
};

/* Where the receiver of a UDP port listens. Both are in network byte order. */
uint16_t ud_lookup_port(uint16_t udp_port, unsigned int choice);

/* Without a nonce or a proof. */
struct ud_greeting ud_greeting_for(uint32_t magic, const struct endpoint *source,
				   const struct endpoint *destination);
void ud_sign_question(struct ud_lookup *lookup);
void ud_sign_answer(struct ud_lookup *lookup);
enum ud_refusal ud_check_question(const struct ud_lookup *lookup);
/* Judges an answer, given the QP that the connection manager names. */
enum reason ud_check_answer(const struct ud_lookup *lookup, uint32_t qp_num);
/* REASON_NO_ANSWER if another port may do better. */
enum reason ud_check_refusal(const struct ud_greeting *answer);

/* With a key, only its holders can work these out. */
uint64_t ud_route_token(const struct ud_lookup *lookup);
uint64_t ud_group_token(const struct ud_group *group);

static inline struct ud_header ud_header_for(enum ud_kind kind, uint64_t token)
{
	return (struct ud_header){ .magic = UD_PACKET_MAGIC,
				   .version = UD_VERSION,
				   .kind = (uint8_t)kind,
				   .token = token };
}

/* An empty datagram takes one too. */
static inline uint32_t ud_fragment_count(const struct ud_header *header)
{
	return header->size ? ((uint32_t)header->size + header->stride - 1) / header->stride : 1;
}

static ALWAYS_INLINE bool ud_is_whole_fragment(const struct ud_header *header, size_t size)
{
	if (unlikely(!header->stride || header->flags & ~DATAGRAM_ALL_FLAGS ||
		     header->size > DATAGRAM_MAX_SIZE))
		return false;
	if (likely(header->size <= header->stride))
		return !header->index && size == header->size;
	return ud_fragment_count(header) <= UD_MAX_FRAGMENTS &&
	       header->index < ud_fragment_count(header) &&
	       size == min_size(header->stride,
				header->size - (size_t)header->index * header->stride);
}

/* False if it is malformed. Otherwise the bytes are exactly those that the header describes. */
static ALWAYS_INLINE bool ud_parse(struct ud_packet *packet, const uint8_t *data, size_t size)
{
	const struct ud_header *header = &packet->header;
	size_t start = sizeof(*header);

	if (unlikely(size < start))
		return false;
	memcpy(&packet->header, data, sizeof(*header));
	if (unlikely(header->magic != UD_PACKET_MAGIC || header->version != UD_VERSION ||
		     !header->kind || header->kind >= UD_KIND_END))
		return false;
	if (header->kind == UD_GROUP_DATA) {
		start += sizeof(packet->group);
		if (size < start || header->size > UD_MAX_IPV4_DATAGRAM)
			return false;
		memcpy(&packet->group, data + sizeof(*header), sizeof(packet->group));
	}
	packet->bytes = data + start;
	packet->size = size - start;
	/* The others may be padded. */
	return header->kind > UD_GROUP_DATA || ud_is_whole_fragment(header, packet->size);
}
