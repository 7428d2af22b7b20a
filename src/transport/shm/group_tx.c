/* Sends a group's datagrams to its members on this host, and then through the kernel. */
#include <errno.h>
#include <sched.h>
#include <sys/epoll.h>

#include "base/at_fork.h"
#include "base/ownfd.h"
#include "base/pool.h"
#include "base/sys.h"
#include "base/unix.h"
#include "ring/memory.h"
#include "transport/shm/publisher.h"
#include "transport/shm/route_news.h"

#define BACKLOG 512
#define REVIEW_INTERVAL SECOND
/* While it waits to omit the kernel's copy. */
#define CENSUS_INTERVAL (100 * MILLISECOND)

static struct pool publisher_pool = POOL_INIT(struct publisher);
static struct list publishers = LIST_INIT(publishers); /* under reactor_lock */

static struct publisher *publisher_of(struct tx_channel *tx)
{
	return container_of(tx, struct publisher, tx);
}

static bool is_reader(uint64_t cookie, void *context)
{
	const struct publisher *publisher = context;

	for (uint32_t i = 0; i < publisher->reader_count; i++)
		if (publisher->readers[i]->handshake.owner.cookie == cookie)
			return !publisher->readers[i]->is_passed_over;
	return false;
}

static NOINLINE void review(struct publisher *publisher)
{
	const uint64_t now = clock_coarse();
	const bool has_news = atomic_exchange(&publisher->has_news, false);
	const bool is_due = now >= publisher->next_review;
	bool may_omit;

	if (!has_news && !is_due && !publisher->caller_count &&
	    !(publisher->next && now >= publisher->offer_expires))
		return;
	if (has_news)
		publisher->omits_copy = false;
	members_admit(publisher, now);
	generations_review(publisher, now);
	if (publisher->outcome)
		generations_stop(publisher);
	if (publisher->current && is_due)
		kernel_copy_follow(&publisher->current->copy, &publisher->request);
	may_omit = publisher->request.may_omit_copy && publisher->current;
	if (may_omit && !publisher->omits_copy && !publisher->next && !publisher->caller_count)
		publisher->omits_copy =
			presence_is_covered(&publisher->request, is_reader, publisher);
	publisher->next_review =
		now + (may_omit && !publisher->omits_copy ? CENSUS_INTERVAL : REVIEW_INTERVAL);
}

static NOINLINE void check_route(struct publisher *publisher)
{
	const struct tx_channel_request *request = &publisher->request;

	publisher->route_news = route_news_count;
	if (request->is_current && !request->is_current(request))
		publisher->outcome = REASON_NO_ROUTE;
}

/* Returns whether it was time to. */
static ALWAYS_INLINE bool look(struct publisher *publisher, uint64_t now, uint64_t interval)
{
	if (likely(now - publisher->last_look < interval))
		return false;
	publisher->last_look = now;
	reactor_poll();
	if (unlikely(publisher->route_news != load_relaxed(&route_news_count)))
		check_route(publisher);
	return true;
}

static enum reason state(struct tx_channel *tx)
{
	struct publisher *publisher = publisher_of(tx);

	if (!publisher->outcome &&
	    (look(publisher, clock_wall(), PUBLISHER_LOOK_INTERVAL) || publisher->has_news))
		review(publisher);
	if (publisher->outcome)
		return publisher->outcome;
	return publisher->current ? REASON_NONE : REASON_OFFERED;
}

static NOINLINE void wake_readers(const struct publisher *publisher)
{
	for (uint32_t i = 0; i < publisher->reader_count; i++) {
		_Atomic uint32_t *flags = &publisher->pages[i]->flags;

		if (load_relaxed(flags) & MEMBER_ARMED) {
			atomic_fetch_and(flags, ~(uint32_t)MEMBER_ARMED);
			member_wake(publisher->readers[i]);
		}
	}
}

static NOINLINE void rewind_if_all_read(const struct publisher *publisher)
{
	struct group_ring *ring = &publisher->current->ring;
	const uint64_t end = member_head(publisher->current->id, ring->position);

	for (uint32_t i = 0; i < publisher->reader_count; i++)
		if (load_acquire(&publisher->pages[i]->head) != end)
			return;
	group_ring_rewind(ring);
}

static ALWAYS_INLINE void publish(const struct publisher *publisher,
				  const struct datagram *datagrams, size_t count, uint64_t now)
{
	struct group_ring *ring = &publisher->current->ring;
	const uint64_t end = ring->position + group_ring_record_size(datagrams->size);
	const uint32_t cpu = (uint32_t)sched_getcpu();

	if (unlikely(load_relaxed(&ring->header->writer_cpu) != cpu))
		store_relaxed(&ring->header->writer_cpu, cpu);
	if (unlikely((ring->position ^ end) >> RESIDENT_SHIFT))
		rewind_if_all_read(publisher);
	for (size_t i = 0; i < count; i++) {
		group_ring_put(ring, &datagrams[i], now);
		if (i + 1 == count || !(datagrams[i + 1].flags & DATAGRAM_JOINED))
			group_ring_publish(ring);
	}
	/* Members have these lines from the last lap, and the next sends would wait for them. */
	for (size_t line = 0; datagrams->size <= SMALL_WRITE && line < CACHE_LINE;
	     line += CACHE_LINE / 2)
		prefetch_for_write(ring->data +
				   ((ring->position + WRITE_AHEAD + line) & (ring->size - 1)));
}

/* Returns how many. The program's own socket sends the rest by the new way, or gets the error. */
static NOINLINE size_t send_copies(struct publisher *publisher, const struct datagram *datagrams,
				   size_t count)
{
	struct generation *current = publisher->current;
	_Atomic uint32_t *copies = &current->ring.header->copies;
	const uint32_t before = load_relaxed(copies);
	const bool probes = unlikely(publisher->wants_probe) && members_begin_probe(publisher);
	size_t sent = 0;

	store_relaxed(copies, before + (uint32_t)count);
	if (!publisher->outcome)
		sent = kernel_copy_send(&current->copy, &publisher->request, datagrams, count);
	if (unlikely(probes))
		members_end_probe(publisher);
	if (sent < count) {
		store_relaxed(copies, before + (uint32_t)sent);
		publisher->outcome = REASON_NO_ROUTE;
	}
	return sent;
}

static size_t send_datagrams(struct tx_channel *tx, const struct datagram *datagrams, size_t count)
{
	struct publisher *publisher = publisher_of(tx);
	struct generation *current = publisher->current;
	struct group_ring_header *header;
	uint32_t flags = 0;
	uint64_t now;
	bool has_looked;

	if (unlikely(!current))
		return 0;
	if (!publisher->omits_copy)
		count = kernel_copy_reserve(&current->copy, &publisher->request, datagrams, count);
	if (unlikely(!count))
		return 0;
	header = current->ring.header;
	prefetch_for_write(&header->tail);
	/* Sequentially consistent: a member that sets a flag sees this, or this sees the flag. */
	atomic_store(&header->phase, GROUP_RING_PUBLISHING);
	now = clock_wall();
	/* After a pause the route may have changed, and what is published cannot be taken back. */
	has_looked = look(publisher, now, PUBLISHER_LOOK_INTERVAL);
	if (now - current->flags_read_at >= MEMBER_FLAGS_INTERVAL) {
		current->flags_read_at = now;
		for (uint32_t i = 0; i < publisher->reader_count; i++)
			flags |= atomic_load(&publisher->pages[i]->flags);
	}
	if (unlikely(flags & MEMBER_LEAVING || publisher->outcome)) {
		store_release(&header->phase, GROUP_RING_IDLE);
		generations_stop(publisher);
		return 0;
	}
	publish(publisher, datagrams, count, now);
	store_release(&header->phase, GROUP_RING_COPYING);
	if (unlikely(flags & MEMBER_ARMED))
		wake_readers(publisher);
	/* Early, so that a busy sender never has to look first. */
	has_looked |= look(publisher, now, PUBLISHER_LOOK_INTERVAL / 2);
	if (!publisher->omits_copy || unlikely(load_relaxed(&publisher->has_news)))
		count = send_copies(publisher, datagrams, count);
	store_release(&header->phase, GROUP_RING_IDLE);
	if (unlikely(publisher->outcome))
		generations_stop(publisher);
	else if (unlikely(has_looked))
		review(publisher);
	return count;
}

/* Nobody can free the pages of a sealed ring, so an idle one is replaced. */
static bool trim(struct tx_channel *tx)
{
	struct publisher *publisher = publisher_of(tx);
	const struct group_ring *ring = publisher->current ? &publisher->current->ring : NULL;
	const bool has_moved = ring && ring->position != publisher->reviewed_at;

	if (publisher->outcome)
		return true;
	if (ring)
		publisher->reviewed_at = ring->position;
	if (ring && !has_moved && !publisher->next && memory_has_surplus(ring->data, ring->size))
		publisher->has_news = publisher->is_stale = true;
	state(tx);
	return !has_moved && !publisher->next;
}

static void close_tx(struct tx_channel *tx)
{
	struct publisher *publisher = publisher_of(tx);

	generations_stop(publisher);
	list_for_each_safe(node, &publisher->members)
		member_dismiss(container_of(node, struct member, node));
	lock_take(&reactor_lock);
	reactor_remove(&publisher->entry);
	ownfd_close(&publisher->listener);
	ownfd_close(&publisher->probe);
	list_remove(&publisher->node);
	if (list_is_empty(&publishers))
		route_news_stop();
	lock_drop(&reactor_lock);
	pool_free(&publisher_pool, publisher);
}

static bool begin_watch(struct tx_channel *tx)
{
	return members_begin_probe(publisher_of(tx));
}

static void end_watch(struct tx_channel *tx)
{
	members_end_probe(publisher_of(tx));
}

static const struct tx_channel_ops publisher_ops = {
	.state = state,
	.send = send_datagrams,
	.begin_watch = begin_watch,
	.end_watch = end_watch,
	.trim = trim,
	.close = close_tx,
};

static void note_caller(struct reactor_fd *entry, uint32_t events)
{
	(void)events;
	container_of(entry, struct publisher, entry)->has_news = true;
}

enum reason shm_publish(const struct tx_channel_request *request, struct tx_channel **tx)
{
	const struct name name = name_of_publisher(&request->flow.remote, &request->flow.local);
	struct publisher *publisher = pool_alloc(&publisher_pool);
	int error;

	if (!publisher)
		return REASON_NO_MEMORY;
	publisher->tx.ops = &publisher_ops;
	publisher->request = *request;
	publisher->probe = -1;
	publisher->entry =
		(struct reactor_fd){ &publisher->listener, EPOLLIN | EPOLLET, note_caller };
	list_init(&publisher->members);
	error = ownfd_open(&publisher->listener, unix_listen(&name, BACKLOG));
	lock_take(&reactor_lock);
	list_append(&publishers, &publisher->node);
	if (!error)
		error = reactor_add(&publisher->entry);
	if (!error)
		error = route_news_start();
	/* The route may have changed since it was looked up. */
	publisher->route_news = route_news_count - 1;
	lock_drop(&reactor_lock);
	if (error) {
		close_tx(&publisher->tx);
		return error == -EADDRINUSE ? REASON_PORT_SHARED : reason_of_shortage(error);
	}
	*tx = &publisher->tx;
	return REASON_OFFERED;
}

static void reset_in_child(void)
{
	list_for_each_safe(node, &publishers) {
		struct publisher *publisher = container_of(node, struct publisher, node);

		members_forget(publisher);
		for (size_t i = 0; i < ARRAY_SIZE(publisher->generations); i++)
			group_ring_unmap(&publisher->generations[i].ring);
		pool_free(&publisher_pool, publisher);
	}
	list_init(&publishers);
}
AT_FORK(reset_in_child);
