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
	wait_queue_wake(&set->pollable.waiters);
}

static struct epoll_item *item_of(struct list *node)
{
	struct watcher *watcher = container_of(node, struct watcher, node);

	return watcher->notify == notify ? container_of(watcher, struct epoll_item, watcher) : NULL;
}

struct epoll_item *item_find(const struct epoll_set *set, struct pollable *target, int fd)
{
	struct epoll_item *found = NULL;

	lock_take(&target->waiters.lock);
	list_for_each(node, &target->waiters.watchers) {
		struct epoll_item *item = item_of(node);

		if (item && item->set == set && item->fd == fd)
			found = item;
	}
	lock_drop(&target->waiters.lock);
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

struct epoll_item *item_create(struct epoll_set *set, struct pollable *target, int fd)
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
	/* Field by field, since zeroing it all takes longer than the rest of an epoll_ctl. */
	item->target = target;
	item->set = set;
	item->fd = fd;
	item->watcher.notify = notify;
	item->event.events = 0;
	item->reported_edge = 0;
	item->writer_epoch = load_relaxed(&target->writer_epoch);
	item->listens = load_relaxed(&target->listens);
	item->dated = item->fresh = item->disabled = item->stranded = false;
	store_relaxed(&item->managed, false);
	set->item_count++;
	set->listener_count += item->listens;
	list_append(&set->items, &item->set_node);
	wait_queue_add(&target->waiters, &item->watcher);
	return item;
}

void item_destroy(struct epoll_item *item)
{
	struct epoll_set *set = item->set;

	wait_queue_remove(&item->target->waiters, &item->watcher);
	lock_take(&set->incoming_lock);
	list_remove(&item->incoming_node);
	lock_drop(&set->incoming_lock);
	item_cool(item);
	pollable_unpin(&item->pin);
	item_set_published(item, false);
	if (unlikely(item->polled))
		item_set_polled(item, 0);
	set->item_count--;
	set->listener_count -= item->listens;
	set->managed_count -= item->managed;
	list_remove(&item->set_node);
	list_append(&set->spare_items, &item->set_node);
}

void set_free_items(struct epoll_set *set)
{
	list_for_each_safe(node, &set->items)
		item_destroy(container_of(node, struct epoll_item, set_node));
	list_for_each_safe(node, &set->spare_items)
		pool_free(&item_pool, container_of(node, struct epoll_item, set_node));
	/* A set that is closed under a call, or during a fork, is closed again after it. */
	list_init(&set->spare_items);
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

void item_manage(struct epoll_item *item, struct epoll_event event)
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
	if (unlikely(item->polled))
		item_set_polled(item, 0);
	if (!load_relaxed(&set->pollable.managed))
		atomic_store(&set->pollable.managed, true);
	item->fresh = true;
	item->disabled = false;
	item_heat(item);
	wait_queue_wake(&set->pollable.waiters);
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

static ALWAYS_INLINE void unmanage(struct epoll_item *item, const struct pin *pin)
{
	struct epoll_set *set = item->set;

	item_cool(item);
	pollable_unpin(&item->pin);
	item_set_published(item, false);
	set->managed_count -= item->managed;
	store_relaxed(&item->managed, false);
	item->disabled = item->dated = false;
	item->pin = *pin;
	item_review_polling(item);
}

static ALWAYS_INLINE int register_in_kernel(struct epoll_item *item, int operation,
					    const struct epoll_event *event)
{
	struct epoll_set *set = item->set;
	const uint32_t harvests = set->harvests;
	const int error = set_tell_kernel(set, operation, item->fd, event);

	if (error)
		return error;
	set->kernel_busy = true;
	if (!item->listens)
		set->vigil = VIGIL_REPORTS;
	item->harvests = harvests;
	if (unlikely(load_relaxed(&set->family)))
		set_note_change(set);
	return 0;
}

static ALWAYS_INLINE int leave_to_kernel(struct epoll_item *item, int operation,
					 const struct epoll_event *event, struct pin *pin)
{
	const int error = register_in_kernel(item, operation, event);

	if (error) {
		pollable_unpin(pin);
		return error;
	}
	unmanage(item, pin);
	item->event = *event;
	return 0;
}

bool item_give_back(struct epoll_item *item)
{
	struct pin pin;

	if (!item->published && (item->stranded || item->disabled))
		return false;
	if (!pin_target(item, item->event.events, &pin))
		return false;
	if (!item->published)
		return !leave_to_kernel(item, EPOLL_CTL_ADD, &item->event, &pin);
	unmanage(item, &pin);
	return true;
}

void item_manage_published(struct epoll_item *item, struct epoll_event event)
{
	item_manage(item, event);
	item_set_published(item, true);
	item_review_pin(item);
}

bool item_is_stuck_in_kernel(const struct epoll_item *item)
{
	struct epoll_set *set = item->set;

	/* Whether a one-shot item has fired is dear to ask; its next EPOLL_CTL_MOD settles it. */
	return item->stranded || (item->event.events & EPOLLONESHOT &&
				  (item->disabled || pollable_is_pinned(&set->pollable, RX) ||
				   item->harvests != set->harvests));
}

bool item_take_from_kernel(struct epoll_item *item)
{
	/* Another process that shares the set may have removed it. */
	if (set_tell_kernel(item->set, EPOLL_CTL_DEL, item->fd, NULL) == -ENOENT) {
		item_destroy(item);
		return false;
	}
	set_note_change(item->set);
	item_set_published(item, false);
	item_manage(item, item->event);
	return true;
}

bool item_withdraw(struct epoll_item *item)
{
	return item->set->handed_off || item_is_stuck_in_kernel(item) || item_must_publish(item) ||
	       item_take_from_kernel(item);
}

/* The kernel cannot see a loop that runs through managed items. */
static bool is_within(struct pollable *inner, const struct pollable *outer, int depth)
{
	bool found = inner == outer || depth > MAX_NESTING;

	if (found)
		return true;
	lock_take(&inner->waiters.lock);
	list_for_each(node, &inner->waiters.watchers) {
		const struct epoll_item *item = item_of(node);

		found = found || (item && is_within(&item->set->pollable, outer, depth + 1));
	}
	lock_drop(&inner->waiters.lock);
	return found;
}

static NOINLINE int register_published(struct epoll_item *item, int operation,
				       const struct epoll_event *event)
{
	const int error = register_in_kernel(item, operation, event);

	if (error)
		return error;
	item_manage_published(item, *event);
	if (item->set->contested && item_hides_input(item))
		set_nudge(item->set);
	return 0;
}

/* `in_kernel` is whether the kernel's set has the item now. */
static ALWAYS_INLINE int change(struct epoll_item *item, const struct epoll_event *event,
				bool in_kernel)
{
	const int operation = in_kernel ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
	struct pin pin;

	if (pin_target(item, event->events, &pin))
		return leave_to_kernel(item, operation, event, &pin);
	if (unlikely(item_must_publish(item)))
		return register_published(item, operation, event);
	if (unlikely(in_kernel)) {
		const int error = set_tell_kernel(item->set, EPOLL_CTL_DEL, item->fd, NULL);

		if (error)
			return error;
		set_note_change(item->set);
		item_set_published(item, false);
	}
	item_manage(item, *event);
	return 0;
}

/* A socket that has no item may yet be in the kernel's set, by another process's doing. */
static int control_new(struct epoll_set *set, int operation, int fd, struct pollable *target,
		       const struct epoll_event *event)
{
	struct epoll_item *item = item_create(set, target, fd);
	int error = -ENOENT;

	if (!item)
		return -ENOMEM;
	if (operation == EPOLL_CTL_ADD || !target->managed || item_must_publish(item))
		error = operation == EPOLL_CTL_DEL
				? set_tell_kernel(set, operation, fd, NULL)
				: change(item, event, operation == EPOLL_CTL_MOD);
	if (error || operation == EPOLL_CTL_DEL)
		item_destroy(item);
	return error;
}

static int control(struct epoll_set *set, int operation, int fd, struct pollable *target,
		   const struct epoll_event *event)
{
	struct epoll_item *item = item_find(set, target, fd);
	int error = 0;

	if (!item)
		return control_new(set, operation, fd, target, event);
	item->stranded = false;
	if (operation == EPOLL_CTL_ADD) {
		/* The kernel says EEXIST, unless another process has removed it. */
		error = item_is_in_kernel(item) ? set_tell_kernel(set, operation, fd, event)
						: -EEXIST;
		if (error)
			return error;
	}
	if (operation != EPOLL_CTL_DEL) {
		error = item->event.events & EPOLLEXCLUSIVE
				? -EINVAL
				: change(item, event, item_is_in_kernel(item));
		if (error != -ENOENT)
			return error;
	} else if (item_is_in_kernel(item)) {
		error = set_tell_kernel(set, operation, fd, NULL);
		set_note_change(set);
	}
	item_destroy(item);
	return error;
}

static int check_request(struct epoll_set *set, int operation, const struct pollable *target,
			 const struct epoll_event *event)
{
	const bool nested = target->poll == set_poll;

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
static ALWAYS_INLINE int unlock_and_announce(struct epoll_set *set, bool was_managed)
{
	const bool turned = !was_managed && load_relaxed(&set->pollable.managed);
	const bool has_new_spin = set->has_new_spin;
	int error;

	set->has_new_spin = false;
	lock_drop(&set->lock);
	if (unlikely(turned || has_new_spin))
		epoll_review(&set->pollable);
	if (likely(!turned))
		return 0;
	lock_take(&set->lock);
	error = set->pollable.fd >= 0 ? set_kick(set) : 0;
	lock_drop(&set->lock);
	return error;
}

/* Waiters would never hear of the new member. The kernel refuses one for the same shortages. */
static NOINLINE void undo_add(struct epoll_set *set, int fd, struct pollable *target)
{
	lock_take(&set->lock);
	control(set, EPOLL_CTL_DEL, fd, target, NULL);
	set_review_managed(set);
	lock_drop(&set->lock);
}

void epoll_set_note_wait(struct epoll_set *set)
{
	bool was_managed;

	if (likely(!set_may_have_changed(set)))
		return;
	lock_take(&set->lock);
	was_managed = load_relaxed(&set->pollable.managed);
	set_catch_up(set, true);
	unlock_and_announce(set, was_managed);
}

/* As one function, since an event loop may make several of these calls for each message. */
__attribute__((flatten)) int epoll_set_control(struct epoll_set *set, int operation, int fd,
					       struct pollable *target,
					       const struct epoll_event *event)
{
	int error = check_request(set, operation, target, event), kick_error;
	bool was_managed;

	if (error)
		return error;
	lock_take(&set->lock);
	was_managed = load_relaxed(&set->pollable.managed);
	set_catch_up(set, false);
	error = control(set, operation, fd, target, event);
	if (!error && operation != EPOLL_CTL_DEL && event->events & POLL_INPUT) {
		pollable_note_wait(target);
		store_relaxed(&target->home, load_relaxed(&set->pollable.home));
	}
	if (unlikely(set->pins_items) && !error && operation == EPOLL_CTL_ADD)
		target_hand_off(target, false);
	kick_error = unlock_and_announce(set, was_managed);
	if (likely(!kick_error) || error || operation == EPOLL_CTL_DEL)
		return error;
	if (operation == EPOLL_CTL_ADD)
		undo_add(set, fd, target);
	return kick_error;
}

/* A set's lock comes before the wait queue's, so each item is noted first and found again under it.
 */
void target_for_each_item(struct pollable *target, void (*visit)(struct epoll_item *, int), int fd)
{
	for (uintptr_t last = 0;;) {
		struct epoll_item *next = NULL;
		struct epoll_set *set = NULL;
		bool was_managed;
		int next_fd = -1;

		lock_take(&target->waiters.lock);
		list_for_each(node, &target->waiters.watchers) {
			struct epoll_item *item = item_of(node);

			if ((uintptr_t)item > last &&
			    (!next || (uintptr_t)item < (uintptr_t)next)) {
				next = item;
				set = item->set;
				next_fd = item->fd;
			}
		}
		lock_drop(&target->waiters.lock);
		if (!set)
			return;
		last = (uintptr_t)next;
		lock_take(&set->lock);
		was_managed = load_relaxed(&set->pollable.managed);
		next = item_find(set, target, next_fd);
		if (next)
			visit(next, fd);
		unlock_and_announce(set, was_managed);
	}
}
