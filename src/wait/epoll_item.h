/* One registration in an epoll set. Everything here needs the set's lock. */
#pragma once

#include "base/sys.h"
#include "wait/epoll.h"

#define EPOLL_MODES ((uint32_t)(EPOLLET | EPOLLONESHOT | EPOLLEXCLUSIVE | EPOLLWAKEUP))
/* Marks events that the application never sees. Neither an address nor a descriptor. */
#define EPOLL_OWN_DATA UINT64_C(0xfe5c3a9d7b214e68)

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
	bool published; /* managed, and in the kernel's set too: see epoll_share.c */
	bool polled;	/* the kernel judges it, and its target has a kernel_spin */
	bool listed;	/* while the kernel's set is read: it is there */

	struct epoll_set *set;
	int fd;
	struct watcher watcher; /* on the target's wait queue, which is how its items are found */
	struct list set_node, incoming_node;
	/* While the kernel has the item. */
	struct pin pin;
	uint32_t harvests;	/* the set's, when it was last armed */
	uint64_t reported_edge; /* what an outer set has seen of it */
};

struct epoll_item *item_find(const struct epoll_set *set, struct pollable *target, int fd);
struct epoll_item *item_create(struct epoll_set *set, struct pollable *target, int fd);
void item_destroy(struct epoll_item *item);
void set_free_items(struct epoll_set *set);
/* From here on the item is judged afresh, as after EPOLL_CTL_MOD. */
void item_manage(struct epoll_item *item, struct epoll_event event);
/* The same, for an item that the kernel keeps. */
void item_manage_published(struct epoll_item *item, struct epoll_event event);
void item_heat(struct epoll_item *item);
void item_cool(struct epoll_item *item);
/*
 * Gives a managed item whose target is no longer managed back to the kernel, if that can be done.
 */
bool item_give_back(struct epoll_item *item);

bool item_is_stuck_in_kernel(const struct epoll_item *item);
/* Has it managed instead. False if it turns out to be deleted. */
bool item_take_from_kernel(struct epoll_item *item);
/* Takes a published item out of the kernel's set if it may. False if it turns out to be deleted. */
bool item_withdraw(struct epoll_item *item);
/* With no lock held. Takes each set's for the visit. */
void target_for_each_item(struct pollable *target, void (*visit)(struct epoll_item *, int), int fd);

static inline bool item_is_in_kernel(const struct epoll_item *item)
{
	return !item->managed || item->published;
}

/* Inline, with its callers, since each frame around a system call shows in a plain epoll_ctl. */
static ALWAYS_INLINE int set_tell_kernel(const struct epoll_set *set, int operation, int fd,
					 const struct epoll_event *event)
{
	return (int)sys_call(SYS_epoll_ctl, set->pollable.fd, operation, fd, event);
}

/* Leaves the set to the real epoll_wait, which would not end a kick but spin on it. */
static inline void set_review_managed(struct epoll_set *set)
{
	if (unlikely(!set->managed_count) && !set->kicked_until)
		store_relaxed(&set->pollable.managed, false);
}

/* epoll_kick.c */
/* Gets threads out of the real epoll_wait, which would not tell them of managed items. */
int set_kick(struct epoll_set *set);
/* Before an item leaves the kernel's set. If false it must stay, since they would miss it. */
bool set_recall_waiters(struct epoll_set *set);
/* Wakes one waiter, even in another process. */
void set_nudge(struct epoll_set *set);
/* Whether the kernel's set has no event of the application's. */
bool set_kernel_is_empty(const struct epoll_set *set);
void set_end_kick(struct epoll_set *set);
void set_forget_kick(struct epoll_set *set);

/* epoll_polled.c */
void item_set_polled(struct epoll_item *item, uint64_t spin);

/* After an item has gone to the kernel, or its target's kernel_spin has changed. */
static inline void item_review_polling(struct epoll_item *item)
{
	const uint64_t spin = load_relaxed(&item->target->kernel_spin);

	if (unlikely(spin || item->polled))
		item_set_polled(item, item->managed ? 0 : spin);
}

/* epoll_share.c */
bool item_must_publish(const struct epoll_item *item);
void item_set_published(struct epoll_item *item, bool published);
/*
 * Keeps a managed item's socket on the kernel for as long as the item cannot leave the kernel's
 * set: while another process may be the one to wait on the set, or its descriptor is gone.
 */
void item_review_pin(struct epoll_item *item);
/* Whether its target has input that the kernel does not show. */
bool item_hides_input(const struct epoll_item *item);
/* Of what was found for a published item, leaves to the kernel all that it can see. */
void item_defer_to_kernel(struct epoll_item *item, struct poll_query *query);
/* Uses up a published one-shot item. False if the kernel or another process already has. */
bool item_claim_shot(struct epoll_item *item);
/* After a change to the kernel's set. */
void set_note_change(struct epoll_set *set);
void set_follow_others(struct epoll_set *set, bool waits);
/* Pins the items or lets them go, as it is or is not this process that will wait on the set. */
void set_review_attendance(struct epoll_set *set, bool waits);
/* epoll_set_hand_off(), if the target is a set. */
void target_hand_off(struct pollable *target, bool in_vfork_child);
/* In a forked child. */
void set_join_family(struct epoll_set *set);
void set_leave_family(struct epoll_set *set);

/* Whether only a relay will keep it open, and in the kernel's sets, once this process closes it. */
bool target_outlives_its_holders(struct pollable *target);
void target_note_hand_back(struct pollable *target);
/* Times that a socket has come back which another program may have put into any set. */
extern _Atomic uint32_t epoll_hand_backs;

static inline bool set_may_have_changed(const struct epoll_set *set)
{
	return load_relaxed(&set->family) || load_relaxed(&set->unattended) ||
	       load_relaxed(&set->hand_backs) != load_relaxed(&epoll_hand_backs);
}

static inline bool set_is_up_to_date(const struct epoll_set *set)
{
	return !set_may_have_changed(set) && !set->reread_due && !set->handed_off;
}

/* Before every use. It may add and destroy items. */
static inline void set_catch_up(struct epoll_set *set, bool waits)
{
	if (unlikely(!set_is_up_to_date(set)))
		set_follow_others(set, waits);
}

/* epoll_order.c */
/* Before a managed item gets these events: sees to it that its place in the order is known. */
void item_date(struct epoll_item *item, uint32_t events);

/* epoll_watch.c: has the kernel's events wake the set's waiters, from now on or `only_once`. */
bool set_watch_kernel(struct epoll_set *set, bool only_once);

/* epoll_wait.c */
int epoll_wait_with(struct epoll_wait *wait, int (*look_at_set)(struct waiter *, enum look));
uint32_t set_poll(struct pollable *pollable, struct poll_query *query);
