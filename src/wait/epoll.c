/* An epoll set's registrations, and their moves between the kernel and Shunt. */
#include <errno.h>

#include "base/pool.h"
#include "base/sys.h"
#include "wait/epoll_item.h"

#define EXCLUSIVE_EVENTS \
	(EPOLLIN | EPOLLOUT | EPOLLERR | EPOLLHUP | EPOLLWAKEUP | EPOLLET | EPOLLEXCLUSIVE)
/* The kernel's limit on sets within sets. */
#define MAX_NESTING 4

static struct pool item_pool = POOL_INIT(struct epoll_item);

static void notify(struct watcher *watcher)
{
	struct epoll_item *item = container_of(watcher, struct epoll_item, watcher);
	struct epoll_set *set = item->set;

	if (!item->managed)
		return;
	lock_take(&set->incoming_lock);
	if (!list_is_linked(&item->incoming_node))
		list_append(&set->incoming, &item->incoming_node);
	store_release(&set->has_incoming, true);
	lock_drop(&set->incoming_lock);
	beacon_signal(&set->pollable.beacon);
}

static struct epoll_item *item_of(struct list *node)
{
	struct watcher *watcher = container_of(node, struct watcher, node);

	return watcher->notify == notify ? container_of(watcher, struct epoll_item, watcher) : NULL;
}

static struct epoll_item *find_item(const struct epoll_set *set, struct pollable *target, int fd)
{
	struct epoll_item *found = NULL;

	lock_take(&target->beacon.lock);
	list_for_each(node, &target->beacon.watchers) {
		struct epoll_item *item = item_of(node);

		if (item && item->set == set && item->fd == fd)
			found = item;
	}
	lock_drop(&target->beacon.lock);
	return found;
}

void item_heat(struct epoll_item *item)
{
	item->idle_passes = 0;
	if (list_is_linked(&item->hot_node) || !item->managed || item->disabled)
		return;
	list_append(&item->set->hot, &item->hot_node);
	item->set->hot_count++;
}

void item_cool(struct epoll_item *item)
{
	item->set->hot_count -= list_is_linked(&item->hot_node);
	list_remove(&item->hot_node);
}

static struct epoll_item *create_item(struct epoll_set *set, struct pollable *target, int fd)
{
	struct epoll_item *item;

	if (list_is_empty(&set->spare_items)) {
		item = pool_alloc(&item_pool);
		if (!item)
			return NULL;
	} else {
		item = container_of(set->spare_items.next, struct epoll_item, set_node);
		list_remove(&item->set_node);
	}
	*item = (struct epoll_item){
		.target = target,
		.set = set,
		.fd = fd,
		.watcher.notify = notify,
		.listens = load_relaxed(&target->listens),
	};
	set->item_count++;
	set->listener_count += item->listens;
	list_append(&set->items, &item->set_node);
	beacon_watch(&target->beacon, &item->watcher);
	return item;
}

static void destroy_item(struct epoll_item *item)
{
	struct epoll_set *set = item->set;

	beacon_unwatch(&item->target->beacon, &item->watcher);
	lock_take(&set->incoming_lock);
	list_remove(&item->incoming_node);
	lock_drop(&set->incoming_lock);
	item_cool(item);
	pollable_unpin(&item->pin);
	set->item_count--;
	set->listener_count -= item->listens;
	set->managed_count -= item->managed;
	list_remove(&item->set_node);
	list_append(&set->spare_items, &item->set_node);
}

/* Inline, with its callers, since each frame around a system call shows in a plain epoll_ctl. */
static ALWAYS_INLINE int tell_kernel(const struct epoll_set *set, int operation, int fd,
				     const struct epoll_event *event)
{
	return (int)sys_call(SYS_epoll_ctl, set->pollable.fd, operation, fd, event);
}

static NOINLINE void start_ordering(struct epoll_set *set)
{
	set->ordered = true;
	list_for_each(node, &set->items) {
		struct epoll_item *item = container_of(node, struct epoll_item, set_node);

		if (item->managed && !item->disabled)
			item_date(item, item->event.events);
	}
}

/* From here on the item is judged afresh, as after EPOLL_CTL_MOD. */
static void manage(struct epoll_item *item, struct epoll_event event)
{
	struct epoll_set *set = item->set;

	set->managed_count += !item->managed;
	if (unlikely(!set->ordered && set->managed_count > 1))
		start_ordering(set);
	pollable_unpin(&item->pin);
	if (set->ordered)
		item_date(item, event.events);
	item->event = event;
	store_relaxed(&item->managed, true);
	if (!load_relaxed(&set->pollable.managed))
		atomic_store(&set->pollable.managed, true);
	item->fresh = true;
	item->disabled = false;
	item_heat(item);
	beacon_signal(&set->pollable.beacon);
}

/* Pins the target for the kernel's sake, unless it turns out to be managed. */
static bool pin_target(const struct epoll_item *item, uint32_t events, struct pin *pin)
{
	if (!item->target->managed) {
		*pin = pollable_pin(item->target, events);
		if (!item->target->managed)
			return true;
		pollable_unpin(pin);
	}
	return false;
}

static ALWAYS_INLINE int leave_to_kernel(struct epoll_item *item, int operation,
					 const struct epoll_event *event, struct pin *pin)
{
	struct epoll_set *set = item->set;
	const uint32_t harvests = set->harvests;
	const int error = tell_kernel(set, operation, item->fd, event);

	if (error) {
		pollable_unpin(pin);
		return error;
	}
	item_cool(item);
	pollable_unpin(&item->pin);
	set->managed_count -= item->managed;
	set->kernel_busy = true;
	if (!item->listens)
		set->vigil = VIGIL_REPORTS;
	item->managed = item->disabled = item->dated = false;
	item->event = *event;
	item->pin = *pin;
	item->harvests = harvests;
	return 0;
}

bool item_give_back(struct epoll_item *item)
{
	struct pin pin;

	return !item->stranded && !item->disabled && pin_target(item, item->event.events, &pin) &&
	       !leave_to_kernel(item, EPOLL_CTL_ADD, &item->event, &pin);
}

static void take_from_kernel(struct epoll_item *item)
{
	struct epoll_set *set = item->set;

	/* Whether a one-shot item has fired cannot be asked; its next EPOLL_CTL_MOD settles it. */
	if (item->stranded ||
	    (item->event.events & EPOLLONESHOT &&
	     (pollable_is_pinned(&set->pollable, RX) || item->harvests != set->harvests)))
		return;
	/* Another process that shares the set may have removed it. */
	if (tell_kernel(set, EPOLL_CTL_DEL, item->fd, NULL))
		destroy_item(item);
	else
		manage(item, item->event);
}

/* The kernel cannot see a loop that runs through managed items. */
static bool is_within(struct pollable *inner, const struct pollable *outer, int depth)
{
	bool found = inner == outer || depth > MAX_NESTING;

	if (found)
		return true;
	lock_take(&inner->beacon.lock);
	list_for_each(node, &inner->beacon.watchers) {
		const struct epoll_item *item = item_of(node);

		found = found || (item && is_within(&item->set->pollable, outer, depth + 1));
	}
	lock_drop(&inner->beacon.lock);
	return found;
}

static int add(struct epoll_set *set, struct pollable *target, int fd,
	       const struct epoll_event *event)
{
	struct epoll_item *item = create_item(set, target, fd);
	struct pin pin;
	int error;

	if (!item)
		return -ENOMEM;
	if (!pin_target(item, event->events, &pin)) {
		manage(item, *event);
		return 0;
	}
	error = leave_to_kernel(item, EPOLL_CTL_ADD, event, &pin);
	if (error)
		destroy_item(item);
	return error;
}

static ALWAYS_INLINE int modify(struct epoll_item *item, const struct epoll_event *event)
{
	struct pin pin;
	int error = 0;

	if (item->event.events & EPOLLEXCLUSIVE)
		return -EINVAL;
	if (pin_target(item, event->events, &pin))
		return leave_to_kernel(item, item->managed ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, event,
				       &pin);
	if (!item->managed)
		error = tell_kernel(item->set, EPOLL_CTL_DEL, item->fd, NULL);
	if (error)
		return error;
	manage(item, *event);
	return 0;
}

static int control(struct epoll_set *set, int operation, int fd, struct pollable *target,
		   const struct epoll_event *event)
{
	struct epoll_item *item = find_item(set, target, fd);
	int error = 0;

	if (item)
		item->stranded = false;
	if (operation == EPOLL_CTL_ADD && item && item->managed)
		return -EEXIST;
	if (operation == EPOLL_CTL_ADD && item) {
		/* The kernel says EEXIST, unless another process has removed it. */
		error = tell_kernel(set, operation, fd, event);
		return error ? error : modify(item, event);
	}
	if (operation == EPOLL_CTL_ADD)
		return add(set, target, fd, event);
	if (!item)
		return target->managed ? -ENOENT : tell_kernel(set, operation, fd, event);
	if (operation == EPOLL_CTL_MOD)
		return modify(item, event);
	if (!item->managed)
		error = tell_kernel(set, operation, fd, NULL);
	destroy_item(item);
	return error;
}

static int check_request(struct epoll_set *set, int operation, const struct pollable *target,
			 const struct epoll_event *event)
{
	const bool nested = target->poll == set_poll;

	if (operation != EPOLL_CTL_DEL && !event)
		return -EFAULT;
	if (target == &set->pollable || (operation != EPOLL_CTL_ADD && operation != EPOLL_CTL_MOD &&
					 operation != EPOLL_CTL_DEL))
		return -EINVAL;
	if (operation != EPOLL_CTL_DEL && event->events & EPOLLEXCLUSIVE &&
	    (operation == EPOLL_CTL_MOD || nested || event->events & ~(uint32_t)EXCLUSIVE_EVENTS))
		return -EINVAL;
	return operation == EPOLL_CTL_ADD && nested && is_within(&set->pollable, target, 0) ? -ELOOP
											    : 0;
}

/* Drops the lock, and then tells those who rely on the kernel if the set has turned managed. */
static void unlock_and_announce(struct epoll_set *set, bool was_managed)
{
	const bool turned = !was_managed && load_relaxed(&set->pollable.managed);

	lock_drop(&set->lock);
	if (likely(!turned))
		return;
	epoll_review(&set->pollable);
	lock_take(&set->lock);
	if (set->pollable.fd >= 0)
		set_kick(set);
	lock_drop(&set->lock);
}

int epoll_set_control(struct epoll_set *set, int operation, int fd, struct pollable *target,
		      const struct epoll_event *event)
{
	int error = check_request(set, operation, target, event);
	bool was_managed;

	if (error)
		return error;
	lock_take(&set->lock);
	was_managed = load_relaxed(&set->pollable.managed);
	error = control(set, operation, fd, target, event);
	if (!error && operation != EPOLL_CTL_DEL && event->events & POLL_INPUT)
		pollable_note_wait(target);
	unlock_and_announce(set, was_managed);
	return error;
}

/* A set's lock comes before the beacon's, so each item is noted first and found again under it. */
static void for_each_item(struct pollable *target, void (*visit)(struct epoll_item *, int), int fd)
{
	for (uintptr_t last = 0;;) {
		struct epoll_item *next = NULL;
		struct epoll_set *set = NULL;
		bool was_managed;
		int next_fd = -1;

		lock_take(&target->beacon.lock);
		list_for_each(node, &target->beacon.watchers) {
			struct epoll_item *item = item_of(node);

			if ((uintptr_t)item > last &&
			    (!next || (uintptr_t)item < (uintptr_t)next)) {
				next = item;
				set = item->set;
				next_fd = item->fd;
			}
		}
		lock_drop(&target->beacon.lock);
		if (!set)
			return;
		last = (uintptr_t)next;
		lock_take(&set->lock);
		was_managed = load_relaxed(&set->pollable.managed);
		next = find_item(set, target, next_fd);
		if (next)
			visit(next, fd);
		unlock_and_announce(set, was_managed);
	}
}

static void review_item(struct epoll_item *item, int unused)
{
	(void)unused;
	if (item->managed)
		item_give_back(item);
	else if (item->target->managed)
		take_from_kernel(item);
	set_review_managed(item->set);
}

static void strand_item(struct epoll_item *item, int fd)
{
	item->stranded |= item->fd == fd;
}

static void forget_item(struct epoll_item *item, int unused)
{
	(void)unused;
	destroy_item(item);
}

void epoll_review(struct pollable *target)
{
	for_each_item(target, review_item, -1);
}

void epoll_strand(struct pollable *target, int fd)
{
	for_each_item(target, strand_item, fd);
}

void epoll_forget(struct pollable *target)
{
	for_each_item(target, forget_item, -1);
}

void epoll_set_init(struct epoll_set *set, int fd)
{
	lock_take(&set->lock);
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
		lock_take(&hub_lock);
		hub_remove(&set->watch);
		lock_drop(&hub_lock);
	}
	set->watched = false;
	set->pollable.fd = fd;
	beacon_signal(&set->pollable.beacon);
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
	list_for_each_safe(node, &set->items)
		destroy_item(container_of(node, struct epoll_item, set_node));
	list_for_each_safe(node, &set->spare_items)
		pool_free(&item_pool, container_of(node, struct epoll_item, set_node));
	/* A set that is closed under a call, or during a fork, is closed again after it. */
	list_init(&set->spare_items);
	set_forget_kick(set);
	move(set, -1);
	lock_drop(&set->lock);
}

void epoll_set_inherit(struct epoll_set *set)
{
	lock_reset(&set->lock);
	lock_reset(&set->incoming_lock);
	list_init(&set->incoming);
	set->watched = false;
	set->kicked_until = set->kernel_looked = 0;
	list_for_each(node, &set->items) {
		struct epoll_item *item = container_of(node, struct epoll_item, set_node);

		item->incoming_node = (struct list){ 0 };
		beacon_watch(&item->target->beacon, &item->watcher);
		/*
		 * The kernel's set is the parent's too, which still judges the managed items
		 * itself.
		 */
		item->stranded |= item->managed;
		if (item->managed)
			item_heat(item);
		else
			item->pin = pollable_pin(item->target, item->event.events);
	}
}
