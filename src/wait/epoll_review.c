/* What becomes of a target's items when it turns fast, goes back to the kernel or is closed. */
#include "wait/epoll_item.h"

/*
 * Whether all that an edge-triggered item has is room, of which the kernel has told already. The
 * edge is read first, so that whatever comes later makes another.
 */
static bool has_only_old_room(const struct epoll_item *item, uint64_t *edge)
{
	struct poll_query query = { .events = item->event.events & ~EPOLL_MODES,
				    .deadline = FOREVER };
	uint32_t found;

	if (!(item->event.events & EPOLLET) || !(item->event.events & POLL_OUTPUT) ||
	    pollable_is_sending(item->target))
		return false;
	found = item->target->poll(item->target, &query);
	*edge = query.edge;
	return found && !(found & ~POLL_OUTPUT) && set_kernel_is_empty(item->set);
}

static void take_over(struct epoll_item *item)
{
	uint64_t edge = 0;
	bool is_told;

	if (item->set->handed_off || item_must_publish(item)) {
		item_manage_published(item, item->event);
		return;
	}
	is_told = has_only_old_room(item, &edge);
	if (set_recall_waiters(item->set) && item_take_from_kernel(item) && is_told) {
		item->edge = edge;
		item->fresh = false;
	}
}

static void review_item(struct epoll_item *item, int unused)
{
	(void)unused;
	set_review_attendance(item->set, false);
	item_review_polling(item);
	if (item->managed)
		item_give_back(item);
	else if (item->target->managed && !item_is_stuck_in_kernel(item))
		take_over(item);
	set_review_managed(item->set);
}

static void strand_item(struct epoll_item *item, int fd)
{
	item->stranded |= item->fd == fd;
	if (item->published)
		item_review_pin(item);
}

static void forget_item(struct epoll_item *item, int unused)
{
	(void)unused;
	if (item_is_in_kernel(item) && !item->stranded && item->fd == item->target->fd &&
	    target_outlives_its_holders(item->target)) {
		set_tell_kernel(item->set, EPOLL_CTL_DEL, item->fd, NULL);
		set_note_change(item->set);
	}
	item_destroy(item);
}

void epoll_review(struct pollable *target)
{
	target_note_hand_back(target);
	target_for_each_item(target, review_item, -1);
}

void epoll_strand(struct pollable *target, int fd)
{
	target_for_each_item(target, strand_item, fd);
}

void epoll_forget(struct pollable *target)
{
	target_for_each_item(target, forget_item, -1);
}
