/*
 * Another process on this host: one wake socket (a Unix socket) and one board (a shared bitmap) serve all
 * the links to it. Everything but session_wake() needs reactor_lock.
 */
#pragma once

#include "base/list.h"
#include "reactor/reactor.h"
#include "transport/shm/format.h"

/* What a peer wakes: a link, here. */
struct session_client {
	void (*woken)(struct session_client *client);
	/* The peer process died, exec'd or let go of its last link. */
	void (*orphaned)(struct session_client *client);
	uint32_t slot;
};

struct session_identity {
	uint64_t process;
	uint32_t uid;
	uint64_t shared;
	enum shm_side side; /* ours */
};

struct session {
	/* These two mappings outlive the peer and serve the next, since spinners read the board. */
	struct session_memory *shared;
	struct session_client **clients;

	struct list node;
	struct session_identity identity;
	int wake_socket;
	struct reactor_fd wake_entry;
	struct reactor_source source;
	uint32_t client_count, next_slot, slot_end;
	int unread_wake_ups, wake_ups_per_drain;
	bool gone;
};

/*
 * A living peer of that process and uid with a free slot; on that board and side, if one is named.
 */
struct session *session_find(const struct session_identity *identity);

/* The next older living peer; with NULL, the newest. */
const struct session *session_older(const struct session *session);

/* Keeps a copy of the wake socket's descriptor. The peer lasts until its last client leaves. */
int session_create(struct session **session, const struct session_identity *identity, int wake_socket, int shared_fd);

void session_join(struct session *session, struct session_client *client);
/* With a NULL client, frees a peer that nobody joined. */
void session_leave(struct session *session, const struct session_client *client);

/* Makes the peer process look at its client in that slot. */
void session_wake(struct session *session, uint32_t slot);
