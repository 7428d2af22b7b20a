/*
 * All that this process shares with another on its host: a Unix socket for wake-ups and mail, a
 * ready set for each of them, and a pool of rings. Everything but session_wake() needs
 * reactor_lock.
 */
#pragma once

#include "base/list.h"
#include "reactor/reactor.h"
#include "reactor/timer.h"
#include "session/ring_pool.h"

struct mail;

/* What the peer wakes: a link, or a datagram ring. */
struct session_client {
	void (*woken)(struct session_client *client);
	/* The peer process died, exec'd or ended the session. */
	void (*orphaned)(struct session_client *client);
	void (*mailed)(struct session_client *client, const struct mail *mail); /* may be NULL */
	uint32_t slot;
};

struct session_identity {
	uint64_t process;
	uint32_t uid;
	uint64_t name;
	enum shm_side side; /* ours */
};

struct session;

struct mail {
	struct shm_mail content;
	struct session *session;
	uint32_t uid; /* the sender's when it sent this, which may have changed since the session
			 began */
	int fd;	      /* that came with it, or -1 */
};

struct session {
	/* These two mappings outlive the session and serve the next, since spinners read the first.
	 */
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

	struct ring_pool rings;
	struct timer idle_timer;
	/* NULL until it has had a link. It must not end the session. */
	void (*deliver)(const struct mail *mail);
	bool is_delivering;
	uint32_t mail_count;
	struct endpoint last_remote; /* of its links' connections */
};

/* A living one with that process and uid, and with a free slot; of that name and side, if any. */
struct session *session_find(const struct session_identity *identity);

/* The next older living one; with NULL, the newest. */
struct session *session_older(const struct session *session);

/* Keeps a copy of the wake socket's descriptor. It lasts while it has clients or rings. */
int session_create(struct session **session, const struct session_identity *identity,
		   int wake_socket, int shared_fd);

void session_join(struct session *session, struct session_client *client);
/* With a NULL client, frees a session that nobody joined. */
void session_leave(struct session *session, const struct session_client *client);

/* Makes the peer process look at its client in that slot. */
void session_wake(struct session *session, uint32_t slot);
/* `fd` may be -1. Returns 0 or a negative errno. */
int session_send(struct session *session, const struct shm_mail *mail, int fd);

/* Before a fork: the child has the present rings mapped, and must not see later connections. */
void sessions_retire_rings(void);
/* Ends those that have no client. This one takes reactor_lock itself. */
void sessions_close_idle(void);
