/*
 * Collects an epoll set's events. Only hot items are looked at: those that were signalled or ready
 * within the last few passes. So a pass costs in proportion to the traffic, not to the set's size.
 * Those that a pass finds ready join a queue in the order of their arrivals, behind whatever the
 * kernel has, since it does not tell when that came.
 */
#include <errno.h>

#include "base/clock.h"
#include "base/sys.h"
#include "base/user_memory.h"
#include "stats/stats.h"
#include "transport/pace.h"
#include "wait/epoll_item.h"
#include "wait/spin.h"

/* Passes before a wait is set up. Few and short, since they hold the lock. */
#define QUICK_TURNS 24
#define QUICK_ITEMS 2
/* An arrival below this is no time, and so is the kernel's. */
#define EARLIEST_STAMP (UINT64_C(1) << 56)
/* The most events that the kernel gives in a row while fast ones wait for room. */
#define LONGEST_LAP 65536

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

static struct epoll_item *item_at(struct list *node)
{
	return container_of(node, struct epoll_item, hot_node);
}

static void move_to(struct list *list, struct list *node)
{
	list_remove(node);
	list_append(list, node);
}

/* Polling a ring is quicker than being told of it, but every hot item lengthens the pass. */
static uint32_t patience(const struct epoll_set *set)
{
	if (set->hot_count <= 2)
		return UINT32_MAX;
	return set->hot_count <= 8 ? 2048 : 32;
}

static void take_incoming(struct epoll_set *set)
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

void item_date(struct epoll_item *item, uint32_t events)
{
	struct poll_query query = { .events = POLLIN,
				    .ordered = true,
				    .edge_triggered = events & EPOLLET,
				    .deadline = FOREVER };

	if (item->dated || !(events & POLL_INPUT) || !item->target->poll(item->target, &query))
		return;
	/* Input that the set was not waiting for counts from now. */
	item->arrival =
		item->event.events & POLL_INPUT && !item->disabled ? query.arrival : clock_wall();
	item->dated = true;
}

static bool kernel_shows_input(const struct epoll_item *item)
{
	return sys_poll_one(item->target->fd, POLLIN) & POLLIN;
}

bool item_hides_input(const struct epoll_item *item)
{
	struct poll_query query = { .events = item->event.events & POLL_INPUT,
				    .deadline = FOREVER };

	return item->target->poll(item->target, &query) & POLL_INPUT && !kernel_shows_input(item);
}

/* Of what was found for a published item, leaves to the kernel all that it can see. */
static NOINLINE void defer_to_kernel(struct epoll_item *item, struct poll_query *query)
{
	if (!item->found)
		return;
	item->set->kernel_busy = true;
	if (item->found & POLL_INPUT && !kernel_shows_input(item))
		return;
	/* It stays hot, since no signal comes when only the ring's bytes are left. */
	query->arm &= !(item->found & POLL_INPUT);
	item->found = 0;
}

/* Returns whether the item has events to report, and notes them. Cools an item that stays idle. */
static ALWAYS_INLINE bool examine(struct epoll_item *item, struct harvest *harvest)
{
	struct poll_query *outer = harvest->query;
	struct poll_query query = {
		.events = item->event.events & ~EPOLL_MODES,
		.arm = outer->arm || item->idle_passes >= patience(item->set),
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
		defer_to_kernel(item, &query);
	outer->spin = max_u64(outer->spin, query.spin);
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

static bool is_earlier(struct list *node, struct list *other)
{
	return item_at(node)->arrival < item_at(other)->arrival;
}

/* So that their misses overlap. Only for reading, since a writer may be halfway through its send.
 */
static NOINLINE void prefetch_input(struct epoll_set *set)
{
	list_for_each(node, &set->hot) {
		const volatile void *line = load_relaxed(&item_at(node)->target->input_line);

		if (line && item_at(node)->event.events & POLL_INPUT)
			__builtin_prefetch((const void *)line);
	}
}

/* Servers such as Redis answer in reverse, which still makes one run. */
static ALWAYS_INLINE void add_found(struct harvest *harvest, struct list *node)
{
	struct list *found = &harvest->found;

	if (harvest->runs && is_earlier(node, found->next)) {
		move_to(found->next, node);
		return;
	}
	harvest->runs += !harvest->runs || is_earlier(node, found->previous);
	move_to(found, node);
}

/*
 * Takes the hot items that are ready, unless they became so after the horizon. A pass's first scan
 * also takes those that the last pass left, since a stamp may lie in the future.
 */
static ALWAYS_INLINE void scan(struct harvest *harvest, uint64_t horizon, bool is_first)
{
	list_for_each_safe(node, &harvest->set->hot) {
		const bool was_left = is_first && item_at(node)->dated;

		if (!examine(item_at(node), harvest))
			continue;
		if (item_at(node)->arrival > horizon && !was_left) {
			harvest->has_later = true;
			continue;
		}
		if (!item_at(node)->arrival) {
			move_to(&harvest->undated, node);
			continue;
		}
		add_found(harvest, node);
	}
}

/* Moves a list's nodes, as far as `last`, to the back of another. */
static void splice_up_to(struct list *to, struct list *from, struct list *last)
{
	struct list *first = from->next;

	from->next = last->next;
	from->next->previous = from;
	first->previous = to->previous;
	first->previous->next = first;
	last->next = to;
	to->previous = last;
}

/*
 * Merges that many runs, each already in order, from the front of one list to the back of another.
 * Sockets mostly take the same turns as last time, so there are few.
 */
static void sort(struct list *to, struct list *from, size_t runs)
{
	struct list early = LIST_INIT(early), late = LIST_INIT(late), *last = from->next;

	if (runs == 1) {
		while (last->next != from && !is_earlier(last->next, last))
			last = last->next;
		splice_up_to(to, from, last);
		return;
	}
	sort(&early, from, runs / 2);
	sort(&late, from, runs - runs / 2);
	while (!list_is_empty(&early) && !list_is_empty(&late))
		move_to(to, is_earlier(late.next, early.next) ? late.next : early.next);
	from = list_is_empty(&early) ? &late : &early;
	splice_up_to(to, from, from->previous);
}

static void scan_again(struct harvest *harvest, uint64_t horizon)
{
	if (!harvest->after_kernel) {
		hub_catch_up();
		take_incoming(harvest->set);
		scan(harvest, horizon, false);
	}
	if (harvest->after_kernel) {
		hub_poll();
		take_incoming(harvest->set);
		scan(harvest, horizon, false);
	}
}

/* Input may have reached an item just after its turn, and yet before that of one that was found. */
static NOINLINE void find_earlier(struct harvest *harvest)
{
	/* A lone item's stamp spares the clock, unless a later one turns up too. */
	if (harvest->found.next == harvest->found.previous) {
		scan_again(harvest, harvest->runs ? item_at(harvest->found.next)->arrival : 0);
		if (likely(!harvest->has_later))
			return;
	}
	scan_again(harvest, clock_wall());
}

/*
 * For many items a second scan is dearer than the clock. If no news is on its way, one scan up to
 * the present misses nothing that came before what it finds. False if a scan is still needed.
 */
static NOINLINE bool scan_to_the_present(struct harvest *harvest)
{
	struct epoll_set *set = harvest->set;
	uint64_t now;

	prefetch_input(set);
	if (!set->ordered || set->published_count)
		return false;
	now = clock_wall();
	if (!hub_is_quiet() || load_acquire(&set->has_incoming))
		return false;
	scan(harvest, now, true);
	return harvest->runs || !harvest->has_later;
}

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

static NOINLINE int harvest_kernel(struct epoll_set *set, struct epoll_event *events, int room)
{
	int count;

	set_end_kick(set);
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
		move_to(&set->hot, &item->hot_node);
	if (item->pass != set->pass && !examine(item, harvest))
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
	take_incoming(set);
	set_catch_up(set);
	/* With every item armed, what the last of them said of spinning still goes. */
	if (list_is_empty(&set->hot)) {
		query->spin = set->managed_count ? set->spin : 0;
	} else {
		is_in_order = set->hot_count > QUICK_ITEMS && scan_to_the_present(&harvest);
		if (!is_in_order)
			scan(&harvest, FOREVER, true);
		set->spin = query->spin;
	}
	if (harvest.runs || !list_is_empty(&harvest.undated)) {
		harvest.after_kernel |= is_vigilant(set, !is_quick);
		if (set->ordered && (!is_in_order || harvest.after_kernel))
			find_earlier(&harvest);
		kernel_due |= harvest.after_kernel && count_kernel_members(set);
	}
	if ((kernel_due || set->kernel_busy) && !list_is_linked(&set->kernel_node))
		list_append(&set->ready, &set->kernel_node);
	if (!list_is_empty(&harvest.undated))
		splice_up_to(&set->ready, &harvest.undated, harvest.undated.previous);
	if (harvest.runs == 1)
		splice_up_to(&set->ready, &harvest.found, harvest.found.previous);
	else if (harvest.runs)
		sort(&set->ready, &harvest.found, harvest.runs);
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

	if (kind == LOOK_ARM)
		wait_watch(waiter, &wait->watch, &set->pollable.beacon);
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

	wait_unwatch(&wait->watch, &wait->set->pollable.beacon);
}

int epoll_wait_run(struct epoll_wait *wait)
{
	wait->waiter.look = look;
	wait->waiter.unwatch = unwatch;
	wait->waiter.fds = wait->fds;
	wait->waiter.fd_count = 1;
	return wait_run(&wait->waiter);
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
	const bool is_ready = examine(item, &harvest);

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
	const int turns = waits && spin_is_paying() ? QUICK_TURNS : 0;
	/* Before the spin, so that what ends it does not wait for this. */
	const uintptr_t writable_end = find_writable_end(events);
	int count;

	if (is_kernel_due(set, LOOK_MEMORY) || wait_is_stale(clock_now()))
		return 0;
	for (int turn = 0;; turn++) {
		struct poll_query query = { .deadline = FOREVER };

		hub_collect();
		count = has_lone_item(set)
				? harvest_lone_item(set, events, room, &query, writable_end)
				: harvest_without_wait(set, events, room, &query, false,
						       writable_end);
		if (count > 0 && turn)
			stats_count_wait(false);
		if (count || turn == turns || query.spin < LINGER_TIME ||
		    set->hot_count > QUICK_ITEMS)
			break;
		cpu_relax();
	}
	set_review_managed(set);
	return count;
}

static void kernel_set_changed(struct hub_fd *entry, uint32_t events)
{
	struct epoll_set *set = container_of(entry, struct epoll_set, watch);

	(void)events;
	set->edges++;
	beacon_signal(&set->pollable.beacon);
}

static bool watch_kernel_set(struct epoll_set *set)
{
	if (!set->watched) {
		set->watch = (struct hub_fd){ pollable_fd_slot(&set->pollable), EPOLLIN | EPOLLET,
					      kernel_set_changed };
		lock_take(&hub_lock);
		set->watched = !hub_add(&set->watch);
		lock_drop(&hub_lock);
	}
	return set->watched;
}

static void examine_in_place(struct harvest *harvest, struct list *list)
{
	struct epoll_set *set = harvest->set;
	struct poll_query *query = harvest->query;

	list_for_each_safe(node, list) {
		struct epoll_item *item = item_at(node);

		if (node == &set->kernel_node || !examine(item, harvest))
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
	if (!watch_kernel_set(set))
		query->deadline = min_u64(query->deadline, clock_now() + MILLISECOND);
	take_incoming(set);
	set_catch_up(set);
	examine_in_place(&harvest, &set->ready);
	examine_in_place(&harvest, &set->hot);
	/* The wait that follows will not see these writers' news again. */
	set->vigil += harvest.after_kernel && !set->vigil;
	query->writer_epoch += harvest.after_kernel;
	set_end_kick(set);
	query->edge = set->edges;
	ready = harvest.runs || sys_poll_one(pollable->fd, POLLIN) & POLLIN;
	lock_drop(&set->lock);
	return ready ? query->events & POLL_INPUT : 0;
}
