/*
 * A set that other processes may use. All that they can see is the kernel's set, so a managed item
 * is published there while another process may hold its socket, or be the one that waits on the
 * set. The kernel's registration is then the true one, and Shunt reports only input that is still
 * in a ring.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/lines.h"
#include "base/sys.h"
#include "tcp/internal.h"
#include "tcp/loan.h"
#include "udp/internal.h"
#include "wait/epoll_family.h"
#include "wait/epoll_item.h"

_Atomic uint32_t epoll_hand_backs;

static bool is_shared(struct pollable *target)
{
	struct stream *stream = container_of(target, struct stream, pollable);
	struct dgram *dgram = container_of(target, struct dgram, pollable);

	if (target->poll == stream_poll)
		return stream->eligibility.holders.shared;
	if (target->poll == dgram_poll)
		return dgram->eligibility.holders.shared;
	return load_relaxed(&container_of(target, struct epoll_set, pollable)->family) != NULL;
}

bool target_outlives_its_holders(struct pollable *target)
{
	struct stream *stream = container_of(target, struct stream, pollable);
	bool outlives;

	if (target->poll != stream_poll)
		return false;
	lock_take(&stream->side[RX].lock);
	/* A link may fail in the close itself, and leave the socket to a courier or the keeper. */
	outlives = loan_is_shared(stream) ? !holders_include_shunt(target->fd)
					  : stream->link && !holders_have_lock(target->fd);
	lock_drop(&stream->side[RX].lock);
	return outlives;
}

static void seal(struct pollable *target)
{
	struct dgram *dgram = container_of(target, struct dgram, pollable);

	if (target->poll == stream_poll) {
		stream_hold(container_of(target, struct stream, pollable), BOTH_DIRECTIONS,
			    BLOCKER_SHARED, 0);
	} else if (target->poll == dgram_poll) {
		dgram_lock(dgram);
		dgram_bar(dgram, BLOCKER_SHARED);
		dgram_unlock(dgram);
	}
}

static bool has_news(const struct epoll_set *set)
{
	const struct epoll_family *family = load_relaxed(&set->family);

	return family && (!set->user || family->changes != set->changes);
}

bool item_must_publish(const struct epoll_item *item)
{
	return item->set->pins_items || has_news(item->set) || is_shared(item->target);
}

void set_note_change(struct epoll_set *set)
{
	struct epoll_family *family = load_relaxed(&set->family);

	if (family && family->changes++ == set->changes)
		set->changes++;
}

void item_set_published(struct epoll_item *item, bool published)
{
	item->set->published_count += (size_t)(published - item->published);
	item->published = published;
}

static void publish(struct epoll_item *item)
{
	struct epoll_set *set = item->set;

	/* The kernel cannot be given a one-shot item that has fired. Its next change will do. */
	if (item_is_in_kernel(item) || item->stranded || item->disabled ||
	    set_tell_kernel(set, EPOLL_CTL_ADD, item->fd, &item->event))
		return;
	item->harvests = set->harvests;
	item_set_published(item, true);
	item_heat(item);
	set->kernel_busy = true;
	set_note_change(set);
}

void item_review_pin(struct epoll_item *item)
{
	if (!item->managed)
		return;
	pollable_unpin(&item->pin);
	item_heat(item);
	if (!item->set->pins_items && !(item->stranded && item->published))
		return;
	item->pin = pollable_pin(item->target, item->event.events);
	seal(item->target);
	publish(item);
}

struct registration {
	int fd;
	struct epoll_event event;
	uint64_t inode;
};

struct listing {
	void (*visit)(const struct registration *registration, void *context);
	void *context;
	bool is_read;
};

static uint64_t read_field(const char *line, const char *name, int base)
{
	const char *at = strstr(line, name);

	return at ? strtoull(at + strlen(name), NULL, base) : 0;
}

static void read_line(const char *line, void *context)
{
	struct listing *listing = context;
	const struct registration registration = {
		.fd = (int)read_field(line, "tfd:", 10),
		.event = { (uint32_t)read_field(line, "events:", 16),
			   { .u64 = read_field(line, "data:", 16) } },
		.inode = read_field(line, " ino:", 16),
	};

	listing->is_read = true;
	if (!strncmp(line, "tfd:", 4))
		listing->visit(&registration, listing->context);
}

/* False where there is no /proc. */
static bool list_registrations(const struct epoll_set *set,
			       void (*visit)(const struct registration *, void *), void *context)
{
	struct listing listing = { .visit = visit, .context = context };
	char path[48];

	snprintf(path, sizeof(path), "/proc/thread-self/fdinfo/%d", set->pollable.fd);
	lines_visit(path, read_line, &listing);
	return listing.is_read;
}

/* The kernel clears all of a one-shot item's events, even those that are always set. */
static bool has_fired(const struct registration *registration)
{
	return !(registration->event.events & ~EPOLL_MODES) ||
	       registration->event.data.u64 == EPOLL_OWN_DATA;
}

static struct epoll_item *follow(struct epoll_set *set, struct pollable *target,
				 const struct registration *registration)
{
	struct epoll_item *item = item_create(set, target, registration->fd);

	if (!item)
		return NULL;
	/* A close takes the target from the table before it looks for its items. */
	if (set->find_target(item->fd) != target) {
		item_destroy(item);
		return NULL;
	}
	return item;
}

static void learn(const struct registration *registration, void *context)
{
	struct epoll_set *set = context;
	struct pollable *target = set->find_target(registration->fd);
	struct epoll_item *item;

	if (!target || sys_inode(registration->fd, "") != registration->inode)
		return;
	item = item_find(set, target, registration->fd);
	if (!item)
		item = follow(set, target, registration);
	if (!item)
		return;
	item->listed = true;
	item->fresh |=
		item->disabled || (item->event.events | POLL_ALWAYS) != registration->event.events;
	item->event = registration->event;
	/* So that a one-shot item stays in the kernel's set until its next change. */
	item->harvests = set->harvests - 1;
	if (!item->managed) {
		struct pin old = item->pin;

		item->pin = pollable_pin(target, item->event.events);
		pollable_unpin(&old);
		if (!target->managed)
			return;
		item_manage(item, item->event);
	}
	item_set_published(item, true);
	item->disabled = has_fired(registration);
	if (item->disabled)
		item_cool(item);
	item_review_pin(item);
}

/* Takes in what other processes have done to the kernel's set. */
static void reread(struct epoll_set *set)
{
	set->reread_due = false;
	if (!list_registrations(set, learn, set))
		return;
	list_for_each_safe(node, &set->items) {
		struct epoll_item *item = container_of(node, struct epoll_item, set_node);
		const bool listed = item->listed;

		item->listed = false;
		if (!listed && item_is_in_kernel(item) && !item->stranded)
			item_destroy(item);
	}
}

/* The program that was handed a socket has let go of it, but may have changed the set first. */
static bool is_handed_back(struct epoll_set *set)
{
	list_for_each(node, &set->hot) {
		const struct epoll_item *item = container_of(node, struct epoll_item, hot_node);

		if (item->published && !is_shared(item->target))
			return true;
	}
	return false;
}

static void review_pins(struct epoll_set *set)
{
	if (set->pins_items == (set->contested || set->unattended))
		return;
	set->pins_items = !set->pins_items;
	list_for_each(node, &set->items)
		item_review_pin(container_of(node, struct epoll_item, set_node));
}

void set_review_attendance(struct epoll_set *set, bool waits)
{
	if (load_relaxed(&set->unattended) &&
	    (waits || !family_may_have_other_holder(set->family, set->holder)))
		store_relaxed(&set->unattended, false);
	review_pins(set);
}

void set_follow_others(struct epoll_set *set, bool waits)
{
	struct epoll_family *family = load_relaxed(&set->family);
	const bool was_contested = set->contested;
	const uint32_t hand_backs = epoll_hand_backs;

	if (has_news(set) || was_contested) {
		uint64_t changes;

		if (!set->user) {
			set->user = family_enrol(family, &family->users);
			set_note_change(set);
		}
		changes = family->changes;
		set->contested = family_has_other(family, &family->users, set->user);
		/* The last user may have used up one-shot items, which counts as no change. */
		set->reread_due |= changes != set->changes || was_contested > set->contested;
		set->changes = changes;
	}
	if (set->handed_off && set->published_count && is_handed_back(set)) {
		set->handed_off = false;
		set->reread_due = true;
	}
	set->reread_due |= load_relaxed(&set->hand_backs) != hand_backs;
	store_relaxed(&set->hand_backs, hand_backs);
	if (set->reread_due)
		reread(set);
	set_review_attendance(set, waits);
}

void epoll_set_hand_off(struct epoll_set *set, bool in_vfork_child)
{
	lock_take(&set->lock);
	set->unattended = true;
	set->given_away = true;
	if (set->family)
		set->family->heirs++;
	if (!in_vfork_child)
		review_pins(set);
	list_for_each(node, &set->items)
		target_hand_off(container_of(node, struct epoll_item, set_node)->target,
				in_vfork_child);
	lock_drop(&set->lock);
}

void epoll_set_finish_hand_off(struct epoll_set *set)
{
	if (!load_relaxed(&set->unattended))
		return;
	lock_take(&set->lock);
	review_pins(set);
	lock_drop(&set->lock);
}

void target_hand_off(struct pollable *target, bool in_vfork_child)
{
	if (target->poll == set_poll)
		epoll_set_hand_off(container_of(target, struct epoll_set, pollable),
				   in_vfork_child);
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

void item_defer_to_kernel(struct epoll_item *item, struct poll_query *query)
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

struct armed_search {
	const struct epoll_item *item;
	bool is_armed;
};

static void note_if_armed(const struct registration *registration, void *context)
{
	struct armed_search *search = context;

	search->is_armed |= registration->fd == search->item->fd && !has_fired(registration) &&
			    registration->event.data.u64 == search->item->event.data.u64;
}

bool item_claim_shot(struct epoll_item *item)
{
	/* The kernel arms it for errors all the same. */
	const struct epoll_event spent = { EPOLLONESHOT, { .u64 = EPOLL_OWN_DATA } };
	struct armed_search search = { .item = item };

	item->harvests = item->set->harvests - 1;
	if (list_registrations(item->set, note_if_armed, &search) && !search.is_armed)
		return false;
	set_tell_kernel(item->set, EPOLL_CTL_MOD, item->fd, &spent);
	set_note_change(item->set);
	return true;
}

void epoll_set_prepare_fork(struct epoll_set *set)
{
	/* As review_pins(), but the fork has the sockets' locks, and seals them itself. */
	set->unattended = true;
	set->pins_items = true;
	list_for_each(node, &set->items) {
		struct epoll_item *item = container_of(node, struct epoll_item, set_node);

		publish(item);
		if (item->published && !pin_is_valid(&item->pin))
			item->pin = pollable_pin(item->target, item->event.events);
	}
	if (!set->family)
		set->family = family_create(set->given_away, &set->holder);
	if (set->family)
		set->family->heirs++;
}

void set_join_family(struct epoll_set *set)
{
	struct epoll_family *family = process_is_sandboxed ? NULL : load_relaxed(&set->family);

	set->user = NULL;
	set->contested = false;
	set->holder = family ? family_enrol(family, &family->holders) : NULL;
	if (set->holder)
		family->listed_heirs++;
}

void set_leave_family(struct epoll_set *set)
{
	struct epoll_family *family = atomic_exchange(&set->family, NULL);

	if (set->user)
		*set->user = 0;
	if (set->holder)
		*set->holder = 0;
	if (family)
		sys_unmap(family, sizeof(*family));
	set->user = set->holder = NULL;
	set->contested = set->pins_items = set->given_away = false;
	set->unattended = false;
}

static void share_item(struct epoll_item *item, int fd)
{
	item->set->handed_off = true;
	item->target->left_unregistered = false;
	if (fd < 0 || fd == item->fd)
		publish(item);
}

void epoll_share(struct pollable *target, int only_fd)
{
	target->left_unregistered = true;
	target_for_each_item(target, share_item, only_fd);
}

void target_note_hand_back(struct pollable *target)
{
	if (likely(!load_relaxed(&target->left_unregistered)) || is_shared(target))
		return;
	target->left_unregistered = false;
	epoll_hand_backs++;
}

static void share_stand_in(struct epoll_item *item, int unused)
{
	(void)unused;
	if (!item->stranded && !item->disabled)
		set_tell_kernel(item->set, EPOLL_CTL_ADD, item->fd, &item->event);
}

void epoll_share_stand_in(struct pollable *target)
{
	target_for_each_item(target, share_stand_in, -1);
}
