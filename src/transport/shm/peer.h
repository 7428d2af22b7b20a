/*
 * Another process on this host: one bell (a Unix socket) and one board (a shared bitmap) serve all
 * the links to it. Everything but peer_wake() needs hub_lock.
 */
#pragma once

#include "base/list.h"
#include "transport/hub.h"
#include "transport/shm/format.h"

/* What a peer wakes: a link, here. */
struct peer_client {
	void (*woken)(struct peer_client *client);
	/* The peer process died, exec'd or let go of its last link. */
	void (*orphaned)(struct peer_client *client);
	uint32_t slot;
};

struct peer_identity {
	uint64_t process;
	uint32_t uid;
	uint64_t board;
	enum shm_side side; /* ours */
};

struct peer {
	/* These two mappings outlive the peer and serve the next, since spinners read the board. */
	struct shm_board *board;
	struct peer_client **clients;

	struct list node;
	struct peer_identity identity;
	int bell;
	struct hub_fd bell_entry;
	struct hub_source source;
	uint32_t client_count, next_slot, slot_end;
	int unread_rings, rings_per_drain;
	bool gone;
};

/*
 * A living peer of that process and uid with a free slot; on that board and side, if one is named.
 */
struct peer *peer_find(const struct peer_identity *identity);

/* The next older living peer; with NULL, the newest. */
const struct peer *peer_older(const struct peer *peer);

/* Keeps a copy of the bell's descriptor. The peer lasts until its last client leaves. */
int peer_create(struct peer **peer, const struct peer_identity *identity, int bell, int board_fd);

void peer_join(struct peer *peer, struct peer_client *client);
/* With a NULL client, frees a peer that nobody joined. */
void peer_leave(struct peer *peer, const struct peer_client *client);

/* Makes the peer process look at its client in that slot. */
void peer_wake(struct peer *peer, uint32_t slot);

void peer_forget_all(void);
