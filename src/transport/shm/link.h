/* A link whose two rings lie in memory that both processes map. */
#pragma once

#include "session/session.h"
#include "transport/transport.h"

static inline size_t shm_link_memory_size(uint32_t ring_size)
{
	return SHM_HEADER_SIZE + 2 * (size_t)ring_size;
}

/* Maps the memory and joins the peer. Returns 0 or a negative errno. Needs reactor_lock. */
int shm_link_create(struct link **link, struct session *session, enum shm_side side, int memory_fd,
		    uint32_t ring_size, struct wait_queue *waiters);

/* Seals, tells the peer and frees. Needs reactor_lock. */
void shm_link_destroy(struct link *link);
