/*
 * An offer to the other end of a connection on this host. It goes as mail to the processes that
 * this one has sessions with (mail.c), and failing that the ends meet at a name (rendezvous.c).
 * Everything here needs reactor_lock.
 */
#pragma once

#include "session/handshake.h"
#include "transport/shm/link.h"

#define OFFER_LIFETIME SECOND

enum offer_state {
	AWAITING_MAIL, /* in the others it holds a descriptor, and takes mail too */
	LISTENING,
	AWAITING_HELLO,
	AWAITING_ANSWER
};

/* In a table by its flow. */
struct flow_entry {
	struct flow_entry *next;
	struct flow flow;
};

struct shm_offer {
	struct flow_entry key;
	struct list node; /* among those that hold a descriptor */
	struct handshake handshake;
	struct reactor_fd entry;
	enum offer_state state;
	uint32_t looks;
	uint64_t counts_from; /* earlier looks do not count */
	bool only_look, has_mailed;
	bool is_held_up; /* a session had no room for its mail */
	uint8_t spares;	 /* the most that its mail allowed */
	uint64_t expires;
	enum reason outcome;
	struct wait_queue *waiters;
	struct link *link;
};

/* offer.c */
/* Does nothing with REASON_OFFERED, or a second time. */
void offer_conclude(struct shm_offer *offer, enum reason outcome);

/* rendezvous.c */
extern const struct handshake_kind handshake_for_link;
/* Whether upgrade.max_offers of them hold descriptors. */
bool rendezvous_is_crowded(void);
/* Returns REASON_NO_ANSWER if the peer is not at the flow's name and the offer may not wait there.
 */
enum reason rendezvous_start(struct shm_offer *offer);
/* Takes the step that the offer's descriptor is ready for, if any. */
void rendezvous_advance(struct shm_offer *offer);
void rendezvous_end(struct shm_offer *offer);
void rendezvous_expire(uint64_t now);

/* mail.c */
/* Takes up the peer's offer if that has come, and otherwise sends this one if it `asks`. */
void mail_start(struct shm_offer *offer, bool asks);
void mail_ask(struct shm_offer *offer);
/* Whether any offer is pending. This one needs no lock. */
bool mail_is_awaited(void);
void mail_end(struct shm_offer *offer);
/* Gives the offer its link, and has the session's mail come here. False if memory is short. */
bool mail_attach(struct shm_offer *offer, struct session *session, const struct ring_slot *slot,
		 enum shm_side side);
