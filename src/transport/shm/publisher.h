/*
 * One socket's sending to one group on this host. It needs the socket's send lock, and reactor_lock
 * too for what concerns a session. Handlers only leave word that there is news.
 */
#pragma once

#include "transport/shm/group.h"
#include "transport/shm/kernel_copy.h"

#define MAX_MEMBERS 256

struct generation {
	struct group_ring ring;
	struct kernel_copy copy;
	uint64_t id;
	uint64_t flags_read_at; /* by the wall clock */
};

/* A caller until it has a page. */
struct member {
	struct list node;
	struct publisher *publisher;
	struct handshake handshake;
	struct member_page *page;
	struct session *session;
	struct session_client client;
	uint64_t verified;    /* when its socket was last seen, or when it called */
	enum reason firewall; /* REASON_OFFERED until a probe has told */
	bool is_identified, is_admitted;
	bool has_current, has_next; /* it was offered that generation */
	bool is_passed_over;	    /* it will be offered no other */
	_Atomic bool is_gone;
};

struct publisher {
	struct tx_channel tx;
	struct generation *current, *next; /* that one is on offer */
	_Atomic bool has_news;
	bool omits_copy, wants_probe;
	uint32_t route_news; /* the count that it has acted on */
	uint64_t last_look;  /* by the wall clock, which each datagram needs anyway */
	/* The current generation's members. */
	uint32_t reader_count;
	struct member_page *pages[MAX_MEMBERS];
	struct member *readers[MAX_MEMBERS];

	struct list node, members;
	struct tx_channel_request request;
	struct generation generations[2];
	int listener, probe;
	struct reactor_fd entry;
	uint32_t member_count, caller_count;
	bool is_stale; /* the current generation is to be replaced */
	uint64_t offer_expires, next_review, reviewed_at;
	enum reason outcome;
};

/* group_members.c: these take reactor_lock themselves. */
/* Takes callers, and checks on one member's socket. */
void members_admit(struct publisher *publisher, uint64_t now);
/*
 * Another user's word does not show that the firewall lets the flow in. So these bracket a send
 * through the kernel, for which a socket beside theirs waits. The first returns whether one is to.
 */
bool members_begin_probe(struct publisher *publisher);
void members_end_probe(struct publisher *publisher);
void member_dismiss(struct member *member);
void member_wake(const struct member *member);
bool member_offer(struct member *member, const struct generation *generation, int memory_fd);
void members_forget(struct publisher *publisher);

/* generation.c */
/* Follows the members as they come and go. */
void generations_review(struct publisher *publisher, uint64_t now);
/* What is sent next goes through the kernel, for everybody. */
void generations_stop(struct publisher *publisher);
