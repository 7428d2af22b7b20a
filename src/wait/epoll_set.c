/* An epoll set's life: its making, its move to another number, a fork and its close. */
#include "wait/epoll_item.h"

void epoll_set_init(struct epoll_set *set, int fd, target_finder *find_target, bool adopted)
{
	lock_take(&set->lock);
	set->find_target = find_target;
	set->reread_due = adopted;
	set->hand_backs = epoll_hand_backs;
	pollable_init(&set->pollable, fd, set_poll);
	list_init(&set->items);
	list_init(&set->spare_items);
	list_init(&set->hot);
	list_init(&set->ready);
	list_init(&set->incoming);
	lock_drop(&set->lock);
}

static void move(struct epoll_set *set, int fd)
{
	if (set->watched) {
		lock_take(&reactor_lock);
		reactor_remove(&set->watch);
		lock_drop(&reactor_lock);
	}
	set->watched = false;
	set->pollable.fd = fd;
	wait_queue_wake(&set->pollable.waiters);
}

void epoll_set_move(struct epoll_set *set, int fd)
{
	lock_take(&set->lock);
	move(set, fd);
	lock_drop(&set->lock);
}

void epoll_set_close(struct epoll_set *set)
{
	lock_take(&set->lock);
	set_free_items(set);
	set_forget_kick(set);
	set_leave_family(set);
	move(set, -1);
	lock_drop(&set->lock);
}

void epoll_set_inherit(struct epoll_set *set)
{
	lock_reset(&set->lock);
	lock_reset(&set->incoming_lock);
	/* Another thread may have had items on a list of its own. */
	list_init(&set->hot);
	list_init(&set->ready);
	list_init(&set->incoming);
	set->kernel_node = (struct list){ 0 };
	set->hot_count = 0;
	set->watched = false;
	set->kicked_until = set->kernel_looked = 0;
	set_join_family(set);
	list_for_each(node, &set->items) {
		struct epoll_item *item = container_of(node, struct epoll_item, set_node);

		item->hot_node = item->incoming_node = (struct list){ 0 };
		wait_queue_add(&item->target->waiters, &item->watcher);
		/* The parent goes on judging such an item by itself. */
		item->stranded |= !item_is_in_kernel(item);
		if (item->managed)
			item_heat(item);
		if (item_is_in_kernel(item))
			item->pin = pollable_pin(item->target, item->event.events);
	}
}
