/*
 * Reports an epoll set's events. The items that a pass finds ready join a queue in the order of
 * their arrivals, behind whatever the kernel has, since it does not tell when that came.
 */
#include <errno.h>

#include "base/clock.h"
#include "base/sys.h"
#include "base/user_memory.h"
#include "ring/pace.h"
#include "stats/stats.h"
#include "wait/epoll_scan.h"
#include "wait/spin.h"

/* Passes before a wait is set up. Few and short, since they hold the lock. */
#define QUICK_TURNS 24
#define QUICK_ITEMS 2
/* An arrival below this is no time, and so is the kernel's. */
#define EARLIEST_STAMP (UINT64_C(1) << 56)
/* The most events that the kernel gives in a row while fast ones wait for room. */
#define LONGEST_LAP 65536

static size_t count_kernel_items(const struct epoll_set *set)
{
	return set->item_count - set->managed_count + set->published_count;
}

static size_t count_kernel_members(const struct epoll_set *set)
{
	return count_kernel_items(set) + load_relaxed(&set->other_count);
}

/* Whether to ask the kernel although no writer has said so. */
static ALWAYS_INLINE bool is_vigilant(struct epoll_set *set, bool has_spun)
{
	/* A spin that was preempted has not looked at the kernel for all that time. */
	const uint64_t now = has_spun ? clock_coarse() : set->asked_at;

	if (likely(!set->vigil && set->asked_at == now))
		return false;
	set->vigil -= set->vigil != 0;
	set->asked_at = now;
	return true;
}

/* Whether the control thread would have said so, if a set of mere listeners had an event. */
static bool kernel_is_known_quiet(struct epoll_set *set)
{
	if (count_kernel_members(set) > set->listener_count || set->kernel_busy ||
	    !control_watches(last_refresh))
		return false;
	if (!set->watched)
		set_watch_kernel(set, true);
	return set->watched && !atomic_exchange(&set->kernel_changed, false);
}

static NOINLINE int harvest_kernel(struct epoll_set *set, struct epoll_event *events, int room)
{
	int count;

	set_end_kick(set);
	if (unlikely(load_relaxed(&control_state.exists)) && kernel_is_known_quiet(set)) {
		set->kernel_looked = last_refresh;
		return 0;
	}
	count = (int)sys_call(SYS_epoll_pwait, set->pollable.fd, events, room, 0, NULL,
			      SYS_SIGSET_SIZE);
	count = epoll_set_sift(set, events, count);
	set->kernel_looked = last_refresh;
	/* A level-triggered descriptor that was ready may well be ready again. */
	set->kernel_busy = count > 0;
	if (count > 0 && count_kernel_items(set) > set->listener_count)
		set->vigil = VIGIL_REPORTS;
	return count;
}

/*
 * The kernel filled the caller's room, and keeps its turn while it may have more that came before
 * the fast items. Level-triggered ones come round again, which Brent's method notices.
 */
static bool continues_lap(struct epoll_set *set, const struct epoll_event *events, int count)
{
	for (int i = 0; i < count; i++) {
		if (set->lap_count && events[i].data.u64 == set->lap_mark)
			return false;
		if (!(set->lap_count & (set->lap_count + 1)))
			set->lap_mark = events[i].data.u64;
		set->lap_count++;
	}
	return set->lap_count < min_size(count_kernel_members(set), LONGEST_LAP);
}

static int report_kernel(struct epoll_set *set, struct epoll_event *events, int room)
{
	const int count = harvest_kernel(set, events, room);

	if (count < room || !continues_lap(set, events, count)) {
		list_remove(&set->kernel_node);
		set->lap_count = 0;
	}
	return count;
}

/* False if the kernel has just reported the item too, or has used it up. */
static NOINLINE bool is_news(struct epoll_item *item, struct epoll_event *events, int count)
{
	for (int i = 0; i < count; i++) {
		if (events[i].data.u64 == item->event.data.u64 &&
		    !(events[i].events & POLL_INPUT)) {
			events[i].events |= item->found;
			return false;
		}
	}
	return !(item->event.events & EPOLLONESHOT) || item_claim_shot(item);
}

/* The end of the event's page, or 0 if it cannot be written. */
static ALWAYS_INLINE uintptr_t find_writable_end(struct epoll_event *event)
{
	if (!user_can_write(event, sizeof(*event)))
		return 0;
	return ((uintptr_t)(event + 1) + SMALLEST_PAGE - 1) & -SMALLEST_PAGE;
}

/* Returns how many events it has added to the `count` that there are. */
static ALWAYS_INLINE int report_item(struct epoll_item *item, struct harvest *harvest,
				     struct epoll_event *events, int count)
{
	struct epoll_set *set = item->set;
	bool adds;

	if (set->hot.previous != &item->hot_node)
		list_move_to(&set->hot, &item->hot_node);
	if (item->pass != set->pass && !item_examine(item, harvest))
		return 0;
	if ((uintptr_t)(events + count + 1) > harvest->writable_end)
		harvest->writable_end = find_writable_end(events + count);
	if (unlikely(!harvest->writable_end))
		return -EFAULT;
	events[count] = (struct epoll_event){ item->found, item->event.data };
	adds = likely(!item->published) || is_news(item, events, count);
	if (unlikely(item->arrival - 1 < EARLIEST_STAMP) && set->ordered)
		set->vigil = VIGIL_REPORTS;
	item->edge = item->found_edge;
	item->fresh = item->dated = false;
	item->idle_passes = 0;
	item->disabled = item->event.events & EPOLLONESHOT;
	if (item->disabled)
		item_cool(item);
	return adds;
}

static ALWAYS_INLINE int report(struct harvest *harvest, struct epoll_event *events, int room)
{
	struct epoll_set *set = harvest->set;
	int count = 0;

	while (count < room && !list_is_empty(&set->ready)) {
		const int more =
			set->ready.next == &set->kernel_node
				? report_kernel(set, events + count, room - count)
				: report_item(item_at(set->ready.next), harvest, events, count);

		if (unlikely(more < 0))
			return count ? count : more;
		count += more;
	}
	return count;
}

static bool is_kernel_due(const struct epoll_set *set, enum look kind)
{
	return kind == LOOK_KERNEL || set->kernel_busy || set->kernel_looked < last_refresh;
}

static ALWAYS_INLINE void suggest_polling(const struct epoll_set *set, struct poll_query *query)
{
	if (likely(!set->polled_count))
		return;
	query->spin = max_u64(query->spin, load_relaxed(&set->pollable.kernel_spin));
	query->polls |= POLLS_KERNEL;
}

/* A quick pass, which is no part of a wait, has probed the events as far as `writable_end`. */
static ALWAYS_INLINE int harvest_set(struct epoll_set *set, struct epoll_event *events, int room,
				     struct poll_query *query, bool kernel_due, bool is_quick,
				     uintptr_t writable_end)
{
	struct harvest harvest = { .set = set,
				   .query = query,
				   .undated = LIST_INIT(harvest.undated),
				   .found = LIST_INIT(harvest.found),
				   .writable_end = writable_end };
	bool is_in_order = false;

	set->pass++;
	set_take_incoming(set);
	set_catch_up(set, true);
	/* With every item armed, what the last of them said of spinning still goes. */
	if (list_is_empty(&set->hot)) {
		query->spin = set->managed_count ? set->spin : 0;
		query->polls = set->managed_count ? set->polls : 0;
	} else {
		is_in_order = set->hot_count > QUICK_ITEMS && scan_to_the_present(&harvest);
		if (!is_in_order)
			scan(&harvest, FOREVER, true);
		set->spin = query->spin;
		set->polls = query->polls;
	}
	suggest_polling(set, query);
	if (harvest.runs || !list_is_empty(&harvest.undated)) {
		harvest.after_kernel |= is_vigilant(set, !is_quick);
		if (set->ordered && (!is_in_order || harvest.after_kernel))
			scan_for_earlier(&harvest);
		kernel_due |= harvest.after_kernel && count_kernel_members(set);
	}
	if ((kernel_due || set->kernel_busy) && !list_is_linked(&set->kernel_node))
		list_append(&set->ready, &set->kernel_node);
	if (!list_is_empty(&harvest.undated))
		list_splice_up_to(&set->ready, &harvest.undated, harvest.undated.previous);
	if (harvest.runs == 1)
		list_splice_up_to(&set->ready, &harvest.found, harvest.found.previous);
	else if (harvest.runs)
		items_sort(&set->ready, &harvest.found, harvest.runs);
	return report(&harvest, events, room);
}

static NOINLINE int harvest_without_wait(struct epoll_set *set, struct epoll_event *events,
					 int room, struct poll_query *query, bool kernel_due,
					 uintptr_t writable_end)
{
	return harvest_set(set, events, room, query, kernel_due, true, writable_end);
}

static int look(struct waiter *waiter, enum look kind)
{
	struct epoll_wait *wait = container_of(waiter, struct epoll_wait, waiter);
	struct epoll_set *set = wait->set;
	int count;

	if (kind == LOOK_ARM) {
		wait_watch(waiter, &wait->watch, &set->pollable.waiters);
		/* The kernel would wake every thread that polls its set. */
		waiter->fd_count =
			wait_queue_is_first(&set->pollable.waiters, &wait->watch.watcher);
	}
	lock_take(&set->lock);
	count = harvest_set(set, wait->events, wait->room, &waiter->query, is_kernel_due(set, kind),
			    false, 0);
	set_review_managed(set);
	wait->fds[0] = (struct pollfd){ .fd = set->pollable.fd, .events = POLLIN };
	lock_drop(&set->lock);
	return count;
}

static void unwatch(struct waiter *waiter)
{
	struct epoll_wait *wait = container_of(waiter, struct epoll_wait, waiter);

	wait_unwatch(&wait->watch, &wait->set->pollable.waiters);
}

int epoll_wait_with(struct epoll_wait *wait, int (*look_at_set)(struct waiter *, enum look))
{
	wait->waiter.look = look_at_set;
	wait->waiter.unwatch = unwatch;
	wait->waiter.fds = wait->fds;
	return wait_run(&wait->waiter);
}

int epoll_wait_run(struct epoll_wait *wait)
{
	wait->waiter.exclusive = true;
	return epoll_wait_with(wait, look);
}

static ALWAYS_INLINE bool has_lone_item(const struct epoll_set *set)
{
	return set->hot_count == 1 && !set->ordered && list_is_empty(&set->ready) &&
	       !load_acquire(&set->has_incoming) && set_is_up_to_date(set) && !set->vigil &&
	       !set->published_count;
}

/* One item has no order to keep, unless its writer has used the kernel too. */
static ALWAYS_INLINE int harvest_lone_item(struct epoll_set *set, struct epoll_event *events,
					   int room, struct poll_query *query,
					   uintptr_t writable_end)
{
	struct harvest harvest = { .set = set, .query = query, .writable_end = writable_end };
	struct epoll_item *item = item_at(set->hot.next);
	const bool is_ready = item_examine(item, &harvest);

	set->spin = query->spin;
	if (!is_ready)
		return 0;
	if (likely(!harvest.after_kernel || !count_kernel_members(set)))
		return report_item(item, &harvest, events, 0);
	return harvest_without_wait(set, events, room, query, true, writable_end);
}

int epoll_set_harvest_quickly(struct epoll_set *set, struct epoll_event *events, int room,
			      bool waits)
{
	const int turns = waits && spin_is_paying() && !set->polled_count ? QUICK_TURNS : 0;
	/* Before the spin, so that what ends it does not wait for this. */
	const uintptr_t writable_end = find_writable_end(events);
	int count;

	if (is_kernel_due(set, LOOK_MEMORY) || wait_is_stale(clock_now()))
		return 0;
	for (int turn = 0;; turn++) {
		struct poll_query query = { .deadline = FOREVER };

		reactor_collect();
		count = has_lone_item(set)
				? harvest_lone_item(set, events, room, &query, writable_end)
				: harvest_without_wait(set, events, room, &query, false,
						       writable_end);
		if (count > 0 && turn)
			stats_count_wait(false);
		if (count || turn == turns || query.spin < LINGER_TIME || query.polls ||
		    set->hot_count > QUICK_ITEMS)
			break;
		cpu_relax();
	}
	set_review_managed(set);
	return count;
}

static void examine_in_place(struct harvest *harvest, struct list *list)
{
	struct epoll_set *set = harvest->set;
	struct poll_query *query = harvest->query;

	list_for_each_safe(node, list) {
		struct epoll_item *item = item_at(node);

		if (node == &set->kernel_node || !item_examine(item, harvest))
			continue;
		query->arrival =
			harvest->runs++ ? min_u64(query->arrival, item->arrival) : item->arrival;
		set->edges += item->reported_edge != item->found_edge + 1;
		item->reported_edge = item->found_edge + 1;
	}
}

/* For a set inside another or in a poll: whether it has events, which stay where they are. */
uint32_t set_poll(struct pollable *pollable, struct poll_query *query)
{
	struct epoll_set *set = container_of(pollable, struct epoll_set, pollable);
	struct harvest harvest = { .set = set, .query = query };
	bool ready;

	lock_take(&set->lock);
	if (!set_watch_kernel(set, false))
		query->deadline = min_u64(query->deadline, clock_now() + MILLISECOND);
	set_take_incoming(set);
	set_catch_up(set, true);
	examine_in_place(&harvest, &set->ready);
	examine_in_place(&harvest, &set->hot);
	/* The wait that follows will not see these writers' news again. */
	set->vigil += harvest.after_kernel && !set->vigil;
	query->writer_epoch += harvest.after_kernel;
	set_end_kick(set);
	suggest_polling(set, query);
	query->edge = set->edges;
	ready = harvest.runs || sys_poll_one(pollable->fd, POLLIN) & POLLIN;
	lock_drop(&set->lock);
	return ready ? query->events & POLL_INPUT : 0;
}
