/*
 * An application's epoll set. Its descriptor is the real one and holds everything that the kernel
 * can judge alone. A registration whose target turns managed is taken out of it and judged here,
 * with the same level, edge and one-shot rules; it goes back when the target does.
 *
 * Lock order: an outer set, an inner set, a stream. Sets live in a pool, so a stale pointer may
 * still take the lock.
 */
#pragma once

#include <sys/epoll.h>

#include "reactor/reactor.h"
#include "wait/wait.h"

/* What a descriptor refers to now, with no reference, or NULL. */
typedef struct pollable *target_finder(int fd);

struct epoll_set {
	alignas(CACHE_LINE) struct lock lock;
	struct pollable pollable;

	/* What comes before this must outlive the set in its pool. */
	struct list items, spare_items;
	size_t item_count, listener_count, managed_count, published_count;
	/* At least as many as the kernel's set has of descriptors that are no sockets or sets. */
	_Atomic uint32_t other_count;
	/* Managed items that are looked at in every pass. */
	struct list hot;
	/* Those found ready and not reported yet, in order. All others are armed or disabled. */
	struct list ready;
	size_t hot_count; /* of both lists */
	uint32_t pass;
	/* It has had two managed items, so their writers stamp what they send. */
	bool ordered;
	uint64_t spin;
	uint8_t polls;

	/* See epoll_polled.c. */
	size_t polled_count;
	bool has_new_spin;	       /* which the sets that it is in have yet to hear of */
	_Atomic uint32_t polled_waits; /* since the last polled item came */
	_Atomic bool has_nic_queue, knows_nic_queue;

	/* Items whose wait queue was signalled. */
	struct lock incoming_lock;
	struct list incoming;
	_Atomic bool has_incoming;

	/*
	 * Times that the kernel's set gave events, any of which may have used up a one-shot item.
	 */
	_Atomic uint32_t harvests;
	uint64_t kernel_looked;
	bool kernel_busy;
	/* Stands for all the kernel's events among the ready items. */
	struct list kernel_node;
	/* What the kernel has given since that node came to the front, and one of those events. */
	size_t lap_count;
	uint64_t lap_mark;
	/* Reports of fast input that will each ask the kernel first. */
	uint32_t vigil;
	uint64_t asked_at; /* on the coarse clock */
	uint64_t kicked_until;

	/* From its first fork on, with this process's places in its rosters. */
	_Atomic(struct epoll_family *) family;
	_Atomic int *holder, *user;
	uint64_t changes; /* the family's, when they were last taken in */
	bool contested;	  /* another process uses it too */
	/* Another may hold it, and this one has not waited on it since that began. */
	_Atomic bool unattended;
	bool pins_items; /* for either cause, as last applied */
	bool given_away; /* to a program that no roster will list */
	bool handed_off; /* another program has got one of its sockets, and perhaps the set */
	bool reread_due;
	_Atomic uint32_t hand_backs; /* epoll_hand_backs, when it was last taken in */
	target_finder *find_target;

	/* For when this set is inside another or in a poll, or has the control thread's ear. */
	struct reactor_fd watch;
	_Atomic bool watched, kernel_changed;
	bool is_watched_once; /* changed with reactor_lock too */
	_Atomic uint32_t edges;
};

struct epoll_wait {
	struct waiter waiter;
	struct epoll_set *set;
	struct epoll_event *events;
	int room;
	struct wait_watch watch;
	struct pollfd fds[1 + SLEEP_EXTRA_FDS];
};

/* One that is `adopted` may have members already. */
void epoll_set_init(struct epoll_set *set, int fd, target_finder *find_target, bool adopted);
void epoll_set_close(struct epoll_set *set);
void epoll_set_move(struct epoll_set *set, int fd);
/* Once for each fork, with the set's lock, which is held until it is over. */
void epoll_set_prepare_fork(struct epoll_set *set);
/* In a forked child, after every wait queue was emptied and every pin voided. */
void epoll_set_inherit(struct epoll_set *set);

/* Another program gets the set. A vfork child may no longer have its sockets to publish. */
void epoll_set_hand_off(struct epoll_set *set, bool in_vfork_child);
/* In the parent of such a child, which has. */
void epoll_set_finish_hand_off(struct epoll_set *set);

/* Before a wait on the set that may be left to the kernel. */
void epoll_set_note_wait(struct epoll_set *set);
/* epoll_ctl for a target that is or may become managed. */
int epoll_set_control(struct epoll_set *set, int operation, int fd, struct pollable *target,
		      const struct epoll_event *event);
/*
 * With the set's lock: the events that memory shows now or, if it `waits`, within a moment. 0 says
 * nothing, and a wait has to follow.
 */
int epoll_set_harvest_quickly(struct epoll_set *set, struct epoll_event *events, int room,
			      bool waits);
/* Returns as wait_run() does. */
int epoll_wait_run(struct epoll_wait *wait);
/* In place of the real epoll_wait, for a set that has a kernel_spin. Returns as wait_run() does. */
int epoll_wait_polling(struct epoll_wait *wait);
/*
 * Takes in what the real epoll_wait returned. Returns how many of the events are the application's.
 */
int epoll_set_sift(struct epoll_set *set, struct epoll_event *events, int count);

/* These take no lock of the target's, and none may be held. */
/* The target turned managed or back, or another program let go of it: moves its registrations
 * accordingly. */
void epoll_review(struct pollable *target);
/*
 * Another program gets the target, and may get its sets too. A vfork child names the one descriptor
 * that it knows to be the target's; others pass -1.
 */
void epoll_share(struct pollable *target, int only_fd);
/* Before an exec: its descriptors now refer to a stand-in, which gets its registrations. */
void epoll_share_stand_in(struct pollable *target);
/* One of several descriptors of the target is closing. The kernel keeps its registrations. */
void epoll_strand(struct pollable *target, int fd);
/* The last one is closing. */
void epoll_forget(struct pollable *target);
