/*
 * The two messages that turn a Unix connection into a link or a ring: the guest's hello, and the
 * host's answer with the memory. Everything here needs reactor_lock.
 */
#pragma once

#include "session/owner.h"
#include "transport/shm/link.h"

struct handshake;

/* What the memory is for. */
struct handshake_kind {
	size_t (*memory_size)(uint32_t ring_size);
	/* Maps the memory and joins the peer. */
	int (*attach)(struct handshake *handshake, struct session *session, enum shm_side side,
		      int memory_fd, uint32_t ring_size);
};

extern const struct handshake_kind handshake_for_link;

struct handshake {
	const struct handshake_kind *kind;
	int connection;
	struct owner owner; /* of the socket at the other end */
	uint64_t own_cookie;
	uint32_t ring_size; /* a wish, or 0 */
	/* For a link. */
	struct wait_queue *waiters;
	struct link *link;
};

/* Each returns REASON_OFFERED while there is more to wait for, and REASON_NONE once attached. */
enum reason handshake_greet(struct handshake *handshake);
enum reason handshake_answer(struct handshake *handshake);
enum reason handshake_finish(struct handshake *handshake);

/* What peers know this process by, once it has any. */
uint64_t handshake_own_name(void);
