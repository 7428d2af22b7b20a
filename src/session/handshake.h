/*
 * The two messages that turn a Unix connection into a link or a datagram ring: the guest's hello,
 * and the host's answer with the memory. Everything here needs reactor_lock.
 */
#pragma once

#include "session/owner.h"
#include "session/session.h"
#include "stats/reason.h"

struct handshake;

/* What the memory is for. */
struct handshake_kind {
	size_t (*memory_size)(uint32_t ring_size);
	/* Maps the memory and joins the session. */
	int (*attach)(struct handshake *handshake, struct session *session, enum shm_side side,
		      int memory_fd, uint32_t ring_size);
	uint32_t max_ring;
};

struct handshake {
	const struct handshake_kind *kind;
	int connection;
	struct owner owner; /* of the socket at the other end */
	uint64_t own_cookie;
	uint32_t ring_size; /* a wish, or 0 */
};

/* Each returns REASON_OFFERED while there is more to wait for, and REASON_NONE once attached. */
enum reason handshake_greet(struct handshake *handshake);
enum reason handshake_answer(struct handshake *handshake);
enum reason handshake_finish(struct handshake *handshake);

bool is_ring_size(uint32_t size, uint32_t most);
/* Neither end can make the other map more than it has chosen to. 0 is no choice. */
uint32_t agree_on_ring_size(uint32_t most, uint32_t own, uint32_t peers);
/* Memory that could shrink, or huge pages that could run out, would let the peer raise SIGBUS here.
 */
bool is_safe_memory(int fd, size_t size, bool for_writing);
