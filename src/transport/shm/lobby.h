/*
 * Where offers wait without a descriptor, once the process has as many pending as it may. Each is
 * posted on the boards of the peers that we already have, and a peer that holds the other end comes
 * in by one door that serves them all. So thousands of connections between two processes upgrade at
 * the pace of their traffic, however far apart the two ends get to them. Everything here needs
 * reactor_lock.
 */
#pragma once

#include "base/endpoint.h"

struct lobby_entry {
	struct lobby_entry *next;
	const struct flow *flow;
	uint64_t hash;
	/* Takes over the connection of a guest that names this flow. The entry has left by then. */
	void (*admit)(struct lobby_entry *entry, int connection);
};

/* False if there is no peer to tell, or no door could be opened. */
bool lobby_enter(struct lobby_entry *entry);
/* Harmless if the entry is not in the lobby. */
void lobby_leave(struct lobby_entry *entry);

/*
 * If some peer has posted the flow, returns a connection to its door. Otherwise a negative errno.
 */
int lobby_knock(const struct flow *flow);
