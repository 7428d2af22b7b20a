/*
 * Each change of members brings a new ring and a new mark. So a newcomer's first fast datagram is
 * the first whose copy it filters out, and a ring holds nothing from before its members came or
 * from long after they went. Members that stay pass from ring to ring without the kernel.
 */
#include <errno.h>

#include "base/ownfd.h"
#include "base/sys.h"
#include "transport/shm/publisher.h"

/* A member that takes longer to accept goes back to the kernel, so as not to hold up a newcomer. */
#define OFFER_LIFETIME SECOND

#define members_for_each(member, publisher)                                                   \
	list_for_each_safe(node, &(publisher)->members)                                       \
		for (struct member *member = container_of(node, struct member, node); member; \
		     member = NULL)

static _Atomic uint64_t last_id;

static void end_generation(struct generation **generation)
{
	if (!*generation)
		return;
	group_ring_close(&(*generation)->ring);
	group_ring_unmap(&(*generation)->ring);
	ownfd_close(&(*generation)->copy.fd);
	*generation = NULL;
}

static void withdraw(struct publisher *publisher)
{
	publisher->is_stale |= publisher->next != NULL;
	end_generation(&publisher->next);
	members_for_each(member, publisher)
		member->has_next = false;
}

/* The one on offer takes the current one's place, or none does. */
static void turn(struct publisher *publisher)
{
	end_generation(&publisher->current);
	publisher->current = publisher->next;
	publisher->next = NULL;
	publisher->omits_copy = false;
	publisher->reader_count = 0;
	members_for_each(member, publisher) {
		member->has_current = member->has_next;
		member->has_next = false;
		if (!member->has_current)
			continue;
		publisher->pages[publisher->reader_count] = member->page;
		publisher->readers[publisher->reader_count++] = member;
	}
}

void generations_stop(struct publisher *publisher)
{
	withdraw(publisher);
	turn(publisher);
	publisher->has_news = true;
}

static bool is_candidate(const struct member *member)
{
	return member->page && load_acquire(&member->page->capacity) && !member->is_passed_over;
}

/* Members that have gone stay listed for as long as they have the current ring. */
static void note_departures(struct publisher *publisher)
{
	members_for_each(member, publisher) {
		const uint32_t flags = member->page ? load_acquire(&member->page->flags) : 0;

		member->is_passed_over |=
			flags & (MEMBER_LEAVING | MEMBER_CLOSED) || member->is_gone;
		if (flags & MEMBER_LEAVING && member->has_current)
			generations_stop(publisher);
		if (member->is_passed_over && member->has_next)
			withdraw(publisher);
	}
}

static void collect_answers(struct publisher *publisher, uint64_t now)
{
	const bool has_expired = now >= publisher->offer_expires;
	bool is_accepted = true;

	members_for_each(member, publisher) {
		if (!member->has_next ||
		    load_acquire(&member->page->accepted) == publisher->next->id)
			continue;
		is_accepted = false;
		member->is_passed_over |= has_expired;
	}
	if (is_accepted)
		turn(publisher);
	/* Its mark is never used, since a late member may yet put it in its filter. */
	else if (has_expired)
		withdraw(publisher);
}

static enum reason offer(struct publisher *publisher, uint32_t size, uint64_t now)
{
	struct generation *next =
		&publisher->generations[publisher->current == publisher->generations];
	const int error = kernel_copy_open(&next->copy, &publisher->request);
	const int memory_fd = error ? error : group_ring_create(&next->ring, size);

	if (memory_fd < 0) {
		ownfd_close(&next->copy.fd);
		if (memory_fd == -EADDRINUSE)
			return REASON_PORT_SHARED;
		if (memory_fd == -EOPNOTSUPP || memory_fd == -EINVAL)
			return error ? REASON_NO_COPY_MARK : REASON_NO_WRITE_SEAL;
		return reason_of_shortage(memory_fd);
	}
	next->id = ++last_id;
	next->flags_read_at = 0;
	publisher->next = next;
	publisher->is_stale = false;
	publisher->offer_expires = now + OFFER_LIFETIME;
	members_for_each(member, publisher) {
		member->has_next = is_candidate(member);
		if (member->has_next && !member_offer(member, next, memory_fd))
			publisher->has_news = member->is_passed_over = true;
	}
	sys_close(memory_fd);
	return REASON_NONE;
}

/* The size of the ring that the members need, or 0 if there are none. */
static uint32_t weigh_members(struct publisher *publisher)
{
	uint32_t size = 0;

	members_for_each(member, publisher) {
		const bool stays = is_candidate(member);

		publisher->is_stale |= stays != member->has_current;
		if (stays)
			size = (uint32_t)max_u64(
				size, group_ring_size_for(load_relaxed(&member->page->capacity)));
	}
	publisher->is_stale |= publisher->current && publisher->current->ring.size < size;
	return size;
}

void generations_review(struct publisher *publisher, uint64_t now)
{
	note_departures(publisher);
	if (publisher->next)
		collect_answers(publisher, now);
	if (!publisher->next) {
		const uint32_t size = weigh_members(publisher);

		if (!size)
			turn(publisher);
		else if (publisher->is_stale)
			publisher->outcome = offer(publisher, size, now);
	}
	members_for_each(member, publisher)
		if (member->is_passed_over && !member->has_current && !member->has_next)
			member_dismiss(member);
}
