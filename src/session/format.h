/* What two processes on one host exchange and share. Any change needs a new SHM_VERSION. */
#pragma once

#include "base/endpoint.h"
#include "ring/ring.h"

#define SHM_MAGIC UINT32_C(0x544e4853) /* "SHNT" */
#define SHM_VERSION 5

/* The host bound the rendezvous name and makes the memory; the guest came second. */
enum shm_side {
	SHM_HOST,
	SHM_GUEST
};

/* The guest's hello and the host's answer. Every version starts with magic and version. */
struct shm_message {
	uint32_t magic;
	uint32_t version;
	uint64_t cookie;       /* of the sender's TCP socket */
	uint64_t process;      /* random, the same in all that one process sends */
	uint64_t session;      /* answer: the session that serves the link */
	uint32_t session_side; /* answer: the guest's side of that session */
	uint32_t ring_size;    /* hello: a wish, or 0. Answer: the size */
};

enum mail_kind {
	MAIL_NONE, /* a byte of this alone is a wake-up */
	MAIL_OFFER,
	MAIL_ANSWER,
	/* For the client in `slot`: a group's ring, with its id as cookie and its mark as block. */
	MAIL_GENERATION
};

/* What takes the place of those two once there is a session. It comes with SCM_CREDENTIALS. */
struct shm_mail {
	uint8_t kind;
	/* Slots to spare in a new block: the most that an offer allows, or what an answer brings.
	 */
	uint8_t spares;
	uint16_t slot;
	uint32_t ring_size; /* as in a hello and its answer */
	uint64_t cookie;    /* of the sender's TCP socket */
	/* Answer: where the slot is. Offer: one that the sender does not have, or 0. */
	uint32_t block;
	struct flow flow; /* as the sender sees it */
};

enum shm_presence {
	SHM_ABSENT,
	SHM_PRESENT,
	SHM_LEFT
};

/* The start of a link's memory. The two rings' bytes follow, the host's first. */
struct shm_link_header {
	struct ring_control written_by[2];
	struct {
		alignas(CACHE_LINE) _Atomic uint32_t cpu;
		_Atomic uint32_t slot; /* the bit in the ready set that wakes this end */
		_Atomic uint32_t presence;
	} end[2];
};

#define BLOCK_SLOTS 256

/* One memfd is a block: the memory of that many links in a row. This lies in the first's header. */
struct shm_block_header {
	struct shm_link_header link;
	_Atomic uint32_t retired; /* it takes no further link */
	/* A bit for each side that may still use the slot. With neither, it is all zeroes. */
	_Atomic uint8_t users[BLOCK_SLOTS];
};

#define SHM_HEADER_SIZE ((size_t)4096)
#define SHM_DEFAULT_RING ((uint32_t)1 << 20)
#define SHM_MIN_RING ((uint32_t)4096)
#define SHM_MAX_RING ((uint32_t)64 << 20)

#define READY_GROUPS 64
#define READY_GROUP_WORDS 8
#define READY_SLOTS (READY_GROUPS * READY_GROUP_WORDS * 64)

/* Which of its links one process of a session has to look at. */
struct ready_set {
	alignas(CACHE_LINE) _Atomic uint64_t groups; /* a bit for each group with a bit set */
	_Atomic uint32_t asleep;     /* whoever clears this writes to the wake socket */
	_Atomic uint32_t mail_count; /* what the other has sent, or is about to */
	alignas(CACHE_LINE) _Atomic uint64_t slots[READY_GROUPS][READY_GROUP_WORDS];
};

struct session_memory {
	struct ready_set ready[2];
};

_Static_assert(sizeof(struct shm_block_header) <= SHM_HEADER_SIZE, "the header outgrew its page");
_Static_assert(sizeof(struct shm_message) == 40, "the message has padding");
_Static_assert(sizeof(struct shm_mail) == 56, "the mail has padding");
