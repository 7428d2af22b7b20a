/* What two processes on one host exchange and share. Any change needs a new SHM_VERSION. */
#pragma once

#include "base/endpoint.h"
#include "ring/ring.h"

#define SHM_MAGIC UINT32_C(0x544e4853) /* "SHNT" */
#define SHM_VERSION 2

/* The host bound the rendezvous name and makes the memory; the guest came second. */
enum shm_side {
	SHM_HOST,
	SHM_GUEST
};

/* The guest's hello and the host's answer. Every version starts with magic and version. */
struct shm_message {
	uint32_t magic;
	uint32_t version;
	uint64_t cookie;     /* of the sender's TCP socket */
	uint64_t process;    /* random, the same in all that one process sends */
	uint64_t shared;	     /* answer: the board that serves the link */
	uint32_t session_side; /* answer: the guest's side of that board */
	uint32_t ring_size;  /* hello: a wish, or 0. Answer: the size */
};

enum shm_presence {
	SHM_ABSENT,
	SHM_PRESENT,
	SHM_LEFT
};

/* The first page of a link's memory. The two rings' bytes follow, the host's first. */
struct shm_link_header {
	struct ring_control written_by[2];
	struct {
		alignas(CACHE_LINE) _Atomic uint32_t cpu;
		_Atomic uint32_t slot; /* the bit in the ready set that wakes this end */
		_Atomic uint32_t presence;
	} end[2];
};

#define SHM_HEADER_SIZE ((size_t)4096)
#define SHM_MIN_RING ((uint32_t)4096)
#define SHM_MAX_RING ((uint32_t)64 << 20)

#define READY_GROUPS 64
#define READY_GROUP_WORDS 8
#define READY_SLOTS (READY_GROUPS * READY_GROUP_WORDS * 64)

/* One process's half of the board that two processes share: which of its links to look at. */
struct ready_set {
	alignas(CACHE_LINE) _Atomic uint64_t groups; /* a bit for each group with a bit set */
	_Atomic uint32_t asleep;		     /* whoever clears this writes to the wake socket */
	_Atomic uint32_t has_notices;		     /* this side has posted some */
	alignas(CACHE_LINE) _Atomic uint64_t slots[READY_GROUPS][READY_GROUP_WORDS];
};

#define NOTICE_ROWS 4096
#define NOTICE_COLUMNS 16

struct session_memory {
	struct ready_set ready[2];
	/* The connections that each side has waiting in its lobby, as a hash table of marks. */
	_Atomic uint16_t notices[2][NOTICE_ROWS][NOTICE_COLUMNS];
};

_Static_assert(sizeof(struct shm_link_header) <= SHM_HEADER_SIZE, "the header outgrew its page");
_Static_assert(sizeof(struct shm_message) == 40, "the message has padding");
