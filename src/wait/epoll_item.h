/* One registration in an epoll set. Everything here needs the set's lock. */
#pragma once

#include "wait/epoll.h"

/*
 * Input in the kernel costs a system call to find. After a socket there has been active, this many
 * reports of fast input pay for one, so that idle connections do not slow a busy one for good.
 */
#define VIGIL_REPORTS 1024

struct epoll_item {
	struct list hot_node; /* in the set's hot or ready list */
	struct pollable *target;
	struct epoll_event event;
	uint64_t edge; /* the target's, when it was last looked at */
	uint32_t idle_passes;
	/* What the set's pass of that number found. */
	uint32_t pass, found;
	uint64_t found_edge;
	uint64_t arrival; /* as a query's, if it is `dated` */
	uint32_t writer_epoch;
	bool dated;
	bool listens;
	bool fresh;    /* just registered, so reported whatever its edge */
	bool disabled; /* a one-shot item that has fired */
	bool stranded; /* the kernel cannot be told of it again, until the next epoll_ctl */
	_Atomic bool managed;

	struct epoll_set *set;
	int fd;
	struct watcher watcher; /* on the target's beacon, which is how its items are found */
	struct list set_node, incoming_node;
	/* While the kernel has the item. */
	struct pin pin;
	uint32_t harvests;	/* the set's, when it was last armed */
	uint64_t reported_edge; /* what an outer set has seen of it */
};

void item_heat(struct epoll_item *item);
void item_cool(struct epoll_item *item);
/*
 * Gives a managed item whose target is no longer managed back to the kernel, if that can be done.
 */
bool item_give_back(struct epoll_item *item);

/* Leaves the set to the real epoll_wait, which would not end a kick but spin on it. */
static inline void set_review_managed(struct epoll_set *set)
{
	if (unlikely(!set->managed_count) && !set->kicked_until)
		store_relaxed(&set->pollable.managed, false);
}

/* epoll_kick.c */
/* Gets threads out of the real epoll_wait, which would not tell them of managed items. */
void set_kick(struct epoll_set *set);
void set_end_kick(struct epoll_set *set);
void set_forget_kick(struct epoll_set *set);

/* epoll_wait.c */
/* Before a managed item gets these events: sees to it that its place in the order is known. */
void item_date(struct epoll_item *item, uint32_t events);
uint32_t set_poll(struct pollable *pollable, struct poll_query *query);
