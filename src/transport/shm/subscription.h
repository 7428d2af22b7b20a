/* One socket's hearing of one publisher. */
#pragma once

#include "transport/shm/group.h"

struct generation_view {
	struct group_ring ring;
	uint64_t id;
	uint32_t mark; /* 0 if there is none */
};

struct subscription {
	/* Under the socket's receive lock. */
	struct list node;
	struct generation_view current, next;
	/* The current ring's next record, while there is one to deliver. */
	struct dgram_ring_record record;
	bool has_record;
	bool is_open;	 /* the current ring was, at the last look */
	bool is_flowing; /* its last datagram came this way, and the next may */
	bool has_flowed;
	uint32_t last_mark; /* of the generation before, whose last copies may be on their way */
	uint64_t ended_at;  /* 0 until it has */
	bool is_member;	    /* the socket is, on the publisher's interface */
	/* Complete once there is a page. */
	struct arrival arrival;
	struct sending_socket sender;

	/* Under reactor_lock. */
	struct sink *sink;
	struct handshake handshake;
	struct reactor_fd entry;
	bool is_admitted;
	struct session *session;
	struct session_client client;
	struct generation_view offered;
	_Atomic(struct member_page *) page;
	_Atomic bool is_gone; /* the publisher is, or would not have it */
};

/* Calls the publisher. Each takes reactor_lock itself. */
enum reason subscription_start(struct subscription *subscription, uint64_t cookie);
void subscription_finish(struct subscription *subscription);
/* Sets flags in its page, and has the publisher look at that. */
void subscription_tell(const struct subscription *subscription, uint32_t flags);
