/*
 * One pass over an epoll set's hot items: those that were signalled or ready within the last few
 * passes. So it costs in proportion to the traffic, not to the set's size.
 */
#pragma once

#include "wait/epoll_item.h"

struct harvest {
	struct epoll_set *set;
	struct poll_query *query;
	/* Items with no arrival, as for output alone, come first and need no sorting. */
	struct list undated, found;
	size_t runs; /* in `found` */
	/* The caller's events can be written up to this address. */
	uintptr_t writable_end;
	/* The kernel may have events that came before those found. */
	bool after_kernel;
	bool has_later; /* a scan has left a ready item for the next */
};

static inline struct epoll_item *item_at(struct list *node)
{
	return container_of(node, struct epoll_item, hot_node);
}

/* Polling a ring is quicker than being told of it, but every hot item lengthens the pass. */
static inline uint32_t set_patience(const struct epoll_set *set)
{
	if (set->hot_count <= 2)
		return UINT32_MAX;
	return set->hot_count <= 8 ? 2048 : 32;
}

static inline void set_take_incoming(struct epoll_set *set)
{
	if (likely(!load_acquire(&set->has_incoming)))
		return;
	lock_take(&set->incoming_lock);
	store_relaxed(&set->has_incoming, false);
	list_for_each_safe(node, &set->incoming) {
		list_remove(node);
		item_heat(container_of(node, struct epoll_item, incoming_node));
	}
	lock_drop(&set->incoming_lock);
}

/* Returns whether the item has events to report, and notes them. Cools an item that stays idle. */
static ALWAYS_INLINE bool item_examine(struct epoll_item *item, struct harvest *harvest)
{
	struct poll_query *outer = harvest->query;
	struct poll_query query = {
		.events = item->event.events & ~EPOLL_MODES,
		.arm = outer->arm || item->idle_passes >= set_patience(item->set),
		.ordered = outer->ordered || item->set->ordered,
		.edge_triggered = item->event.events & EPOLLET,
		.deadline = FOREVER,
		.writer_epoch = item->writer_epoch,
	};

	if (unlikely(!load_relaxed(&item->target->managed)) && item_give_back(item))
		return false;
	if (unlikely(item->published) && !item_withdraw(item))
		return false;
	item->found = item->target->poll(item->target, &query);
	if (unlikely(item->published))
		item_defer_to_kernel(item, &query);
	outer->spin = max_u64(outer->spin, query.spin);
	outer->polls |= query.polls;
	outer->deadline = min_u64(outer->deadline, query.deadline);
	if (item->found && (!query.edge_triggered || item->fresh || item->edge != query.edge)) {
		item->pass = item->set->pass;
		item->found_edge = query.edge;
		if (!item->dated)
			item->arrival = query.arrival;
		item->dated = true;
		if (unlikely(item->writer_epoch != query.writer_epoch)) {
			harvest->after_kernel = true;
			item->writer_epoch = query.writer_epoch;
			store_relaxed(&item->target->writer_epoch, query.writer_epoch);
		}
		return true;
	}
	item->edge = query.edge;
	item->fresh = item->dated = false;
	item->idle_passes++;
	if (query.arm && query.deadline == FOREVER)
		item_cool(item);
	return false;
}

static inline bool item_is_earlier(struct list *node, struct list *other)
{
	return item_at(node)->arrival < item_at(other)->arrival;
}

/* Servers such as Redis answer in reverse, which still makes one run. */
static ALWAYS_INLINE void add_found(struct harvest *harvest, struct list *node)
{
	struct list *found = &harvest->found;

	if (harvest->runs && item_is_earlier(node, found->next)) {
		list_move_to(found->next, node);
		return;
	}
	harvest->runs += !harvest->runs || item_is_earlier(node, found->previous);
	list_move_to(found, node);
}

/*
 * Takes the hot items that are ready, unless they became so after the horizon. A pass's first scan
 * also takes those that the last pass left, since a stamp may lie in the future.
 */
static ALWAYS_INLINE void scan(struct harvest *harvest, uint64_t horizon, bool is_first)
{
	list_for_each_safe(node, &harvest->set->hot) {
		const bool was_left = is_first && item_at(node)->dated;

		if (!item_examine(item_at(node), harvest))
			continue;
		if (item_at(node)->arrival > horizon && !was_left) {
			harvest->has_later = true;
			continue;
		}
		if (!item_at(node)->arrival) {
			list_move_to(&harvest->undated, node);
			continue;
		}
		add_found(harvest, node);
	}
}

/* epoll_order.c */
/* Input may have reached an item just after its turn, and yet before that of one that was found. */
void scan_for_earlier(struct harvest *harvest);
/* Finds the ready items in one scan that needs no second. False if it could not. */
bool scan_to_the_present(struct harvest *harvest);
/* Merges that many runs, each in order, from the front of one list to the back of another. */
void items_sort(struct list *to, struct list *from, size_t runs);
