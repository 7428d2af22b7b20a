/*
 * Everything that the two ends of an RC link exchange: docs/rdma.md explains the protocol. Fields
 * are little-endian, apart from ports. Whatever comes from the peer is untrusted.
 */
#pragma once

#include "base/endpoint.h"
#include "session/proof.h"
#include "stats/reason.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "fields are sent as they lie in memory");

#define WIRE_VERSION 3
#define WIRE_REQUEST_MAGIC UINT32_C(0x51746853) /* "ShtQ" */
#define WIRE_REPLY_MAGIC UINT32_C(0x50746853)	/* "ShtP" */
#define WIRE_NONCE_SIZE 16
#define WIRE_MIN_RING_SHIFT 12
#define WIRE_MAX_RING_SHIFT 26
#define WIRE_PORT_CHOICES 2

enum wire_refusal {
	WIRE_ACCEPTED,
	WIRE_TRY_AGAIN,
	WIRE_OTHER_VERSION,
	WIRE_OTHER_KEY,
	WIRE_SHORTAGE
};

/* The same in every version. */
struct wire_prefix {
	uint32_t magic;
	/* The ports of the TCP connection. Its addresses are those of the RDMA connection. */
	uint16_t dialler_port, listener_port;
	uint8_t version;
	uint8_t refusal; /* enum wire_refusal */
	uint8_t keyed;
	uint8_t ring_shift;
	uint32_t qp_num; /* 0 on iWARP */
};

/* The sender's registered memory: its rx ring, its tx ring, then a wire_control. */
struct wire_region {
	uint64_t address;
	uint32_t key;
	uint16_t receives; /* how many it has posted */
	uint8_t mtu;	   /* in a reply: the port's, as an enum ibv_mtu */
	uint8_t unused;
};

/* The private data of the connection request, which holds 56 bytes at most. */
struct wire_request {
	struct wire_prefix prefix;
	uint8_t nonce[WIRE_NONCE_SIZE];
	uint8_t proof[PROOF_SIZE];
};

/* The private data of the acceptance. A rejection carries only the prefix. */
struct wire_reply {
	struct wire_prefix prefix;
	uint8_t nonce[WIRE_NONCE_SIZE];
	struct wire_region region;
	uint8_t proof[PROOF_SIZE];
};

/* The dialler's first write. Only this proof covers the listener's nonce, and defeats a replay. */
struct wire_hello {
	struct wire_region region;
	uint8_t proof[PROOF_SIZE];
	uint64_t checksum;
};

/* Each proof covers all that comes before it here. */
struct wire_transcript {
	struct endpoint dialler, listener;
	/* The RDMA connection's own ports, so that a squatter cannot relay between two of them. */
	uint16_t dialler_cm_port, listener_cm_port;
	struct wire_request request;
	struct wire_reply reply;
	struct wire_hello hello;
};

enum wire_phase {
	WIRE_CLOSED,
	WIRE_OPEN,   /* from the reader: welcome */
	WIRE_CLOSING /* the reader's SEAL, or the writer's END */
};

/* A ring that has grown out of the wire_region. There is none while the size is 0. */
struct wire_ring {
	uint64_t address;
	uint32_t key, size;
};

/*
 * All of one end's state. Each note overwrites the last. The three `quiet` totals count what no
 * immediate has told of, so that a total plus the sum of any immediates heard is never more than
 * the truth.
 */
struct wire_note {
	uint64_t sequence;
	uint64_t quiet_tail, quiet_head, quiet_receives;
	uint64_t kernel_read;
	uint64_t reader_round, reader_end;
	uint64_t writer_round, writer_end, kernel_start;
	uint32_t reader_phase, writer_phase;
	/* What the reader has for this round, and what the writer offers for the next ones. */
	struct wire_ring reader_ring, writer_ring;
	/* See wire_control. */
	uint32_t backlogs_ended;
	/* A FIN on the TCP connection comes from shutdown(), and not from this process's death. */
	uint16_t shut_down;
	/* The reader has let go of this round, so the link may end with bytes still to be read. */
	uint16_t sealed;
	/* A write is not atomic, and a note that is half in place must not be believed. */
	uint64_t checksum;
};

/* What a probe reads. The first is scrambled, so that a torn value is far out of range. */
struct wire_probe_area {
	uint64_t intent; /* the tail that the writer has committed, or is about to */
	uint64_t gone;	 /* not zero once this end has given the link up */
};

struct wire_control {
	alignas(CACHE_LINE) struct wire_note note;
	/*
	 * While this differs from the note's count, committed bytes may be waiting for the writer's
	 * process. It is one byte and no part of the note, so that it can be sent at any time.
	 */
	uint8_t backlogs_begun;
	/* The target of a write that is only for its immediate. */
	uint8_t ignored;
	alignas(CACHE_LINE) struct wire_probe_area probe_area;
	struct wire_hello hello;
};

/* The part of an immediate that is immediate data. Where there is none, an immediate is a small
 * send. */
#define IMM_HEAD_MASK UINT32_C(0x3fffff) /* bytes read from the ring since the last word of it */
#define IMM_RECEIVES_SHIFT 22		 /* receives posted since then */
#define IMM_RECEIVES_MASK UINT32_C(0x1ff)
#define IMM_NO_BYTES (UINT32_C(1) << 31) /* it follows a note or nothing, and not ring bytes */

struct wire_imm {
	uint32_t word, size;
};

/* Sent on the TCP connection after a failure, followed by the ring bytes from start to end. */
struct wire_resume {
	uint8_t nonce[WIRE_NONCE_SIZE];
	uint64_t start, end;
};

/* Multiplication by an odd number, and by its inverse modulo 2^64. */
static inline uint64_t wire_scramble(uint64_t value)
{
	return value * UINT64_C(0x9e3779b97f4a7c15);
}

static inline uint64_t wire_unscramble(uint64_t value)
{
	return value * UINT64_C(0xf1de83e19937733d);
}

/* The end with the higher port listens. That is usually the client, which has few connections. */
bool wire_listens(const struct flow *flow);
/* A transcript that names the connection and holds nothing else. */
struct wire_transcript wire_transcript_for(const struct flow *flow);
/* Where the listener waits, in network byte order. */
uint16_t wire_rendezvous_port(const struct wire_transcript *transcript, unsigned int choice);
struct wire_prefix wire_prefix_for(const struct wire_transcript *transcript, uint32_t magic);

/* Each of these fills in the proof of a message that is otherwise complete. */
void wire_sign_request(struct wire_transcript *transcript);
void wire_sign_reply(struct wire_transcript *transcript);
void wire_sign_hello(struct wire_transcript *transcript);

/*
 * Each judges the message last put in the transcript, given the QP that the connection manager
 * names. REASON_NO_ANSWER means that it is not meant for this connection, or has not arrived.
 */
enum reason wire_check_request(const struct wire_transcript *transcript, uint32_t qp_num);
enum reason wire_check_reply(const struct wire_transcript *transcript, uint32_t qp_num);
enum reason wire_check_hello(const struct wire_transcript *transcript);
/* Why the listener refused for good, or REASON_NO_ANSWER to try again. */
enum reason wire_check_rejection(const struct wire_transcript *transcript);

static inline uint64_t wire_note_checksum(const struct wire_note *note)
{
	return checksum(note, offsetof(struct wire_note, checksum));
}
