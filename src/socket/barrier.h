/* What keeps a whole process off the fast paths. The socket layer sets these. */
#pragma once

#include "stats/reason.h"

struct pollable;

enum barrier_scope {
	BARRIER_PROCESS,
	BARRIER_RDMA
};

/* Each cause adds its own barrier, and may remove only that. */
void barrier_add(enum barrier_scope scope, enum reason reason);
void barrier_remove(enum barrier_scope scope, enum reason reason);

/* One of the barriers that keep every socket on the kernel, from its next upkeep on. */
extern _Atomic enum reason barrier_for_process;
/* One of those that keep offers and lookups off RDMA. */
extern _Atomic enum reason barrier_for_rdma;

/*
 * Looks for a way in which the process could use or wait for the socket unseen. With NULL, it looks
 * only for what concerns every socket. It takes no lock, and costs some tens of system calls.
 */
extern enum reason (*barrier_vet_socket)(struct pollable *socket);

static inline enum reason barrier_vet_process(void)
{
	return barrier_vet_socket(NULL);
}
