/* Puts an epoll set's ready items in the order in which their input arrived. */
#include "base/clock.h"
#include "wait/epoll_scan.h"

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

/* So that their misses overlap. Only for reading, since a writer may be in the midst of a send. */
static NOINLINE void prefetch_input(struct epoll_set *set)
{
	list_for_each(node, &set->hot) {
		const volatile void *line = load_relaxed(&item_at(node)->target->input_line);

		if (line && item_at(node)->event.events & POLL_INPUT)
			__builtin_prefetch((const void *)line);
	}
}

/* Sockets mostly take the same turns as last time, so there are few runs. */
void items_sort(struct list *to, struct list *from, size_t runs)
{
	struct list early = LIST_INIT(early), late = LIST_INIT(late), *last = from->next;

	if (runs == 1) {
		while (last->next != from && !item_is_earlier(last->next, last))
			last = last->next;
		list_splice_up_to(to, from, last);
		return;
	}
	items_sort(&early, from, runs / 2);
	items_sort(&late, from, runs - runs / 2);
	while (!list_is_empty(&early) && !list_is_empty(&late))
		list_move_to(to, item_is_earlier(late.next, early.next) ? late.next : early.next);
	from = list_is_empty(&early) ? &late : &early;
	list_splice_up_to(to, from, from->previous);
}

static void scan_again(struct harvest *harvest, uint64_t horizon)
{
	if (!harvest->after_kernel) {
		reactor_catch_up();
		set_take_incoming(harvest->set);
		scan(harvest, horizon, false);
	}
	if (harvest->after_kernel) {
		reactor_poll();
		set_take_incoming(harvest->set);
		scan(harvest, horizon, false);
	}
}

void scan_for_earlier(struct harvest *harvest)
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
 * the present misses nothing that came before what it finds.
 */
bool scan_to_the_present(struct harvest *harvest)
{
	struct epoll_set *set = harvest->set;
	uint64_t now;

	prefetch_input(set);
	if (!set->ordered || set->published_count)
		return false;
	now = clock_wall();
	if (!reactor_is_quiet() || load_acquire(&set->has_incoming))
		return false;
	scan(harvest, now, true);
	return harvest->runs || !harvest->has_later;
}
