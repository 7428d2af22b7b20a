/* A link whose two rings lie in memory that both processes map. All need reactor_lock. */
#pragma once

#include "session/session.h"
#include "transport/transport.h"

/* Takes over the slot and joins the session. NULL if memory is short. */
struct link *shm_link_create(struct session *session, const struct ring_slot *slot,
			     enum shm_side side, struct wait_queue *waiters);
/* In place of that, for a slot that the peer counts on. */
void shm_link_decline(const struct ring_slot *slot, enum shm_side side);
/* Seals, tells the peer and frees. */
void shm_link_destroy(struct link *link);
