#include "transport/rdma/device/completions.h"

#include <sys/epoll.h>

#include "base/pool.h"
#include "base/sys.h"
#include "reactor/fd_copy.h"
#include "transport/rdma/device/cq_source.h"
#include "transport/rdma/device/pinned.h"

/* Only one queue keeps its clients' order, so it has room for many if memory may be pinned. */
#define LIMIT_SHARE 24
#define MOST_ENTRIES UINT32_C(16384)
#define POLL_BATCH 16

struct shared_cq {
	alignas(CACHE_LINE) struct lock lock;
	bool reads_times;
	struct ibv_cq *cq; /* NULL while the object is free */
	struct poller poller;
	uint32_t capacity, reserved, home;
	/* The same queue, where the device has a clock. */
	struct ibv_cq_ex *timed_cq;
	const struct device_clock *clock;
	struct cq_source source;
	struct list node;
};

static struct pool queue_pool = { .object_size = sizeof(struct shared_cq),
				  .kept_size = offsetof(struct shared_cq, capacity) };

int channel_open(struct ibv_context *context, struct ibv_comp_channel **result)
{
	struct ibv_comp_channel *channel = verbs.create_comp_channel(context);
	int error;

	if (!channel)
		return -errno;
	error = fd_copy_adopt(&channel->fd);
	if (!error)
		error = sys_fcntl(channel->fd, F_SETFL, O_NONBLOCK);
	if (error)
		channel_close(channel);
	else
		*result = channel;
	return error;
}

void channel_close(struct ibv_comp_channel *channel)
{
	fd_copy_release(&channel->fd);
	verbs.destroy_comp_channel(channel);
}

static struct cq_client *client_of(const struct ibv_wc *entry)
{
	return (struct cq_client *)(uintptr_t)entry->wr_id;
}

static int poll_batch(const struct shared_cq *queue, struct ibv_wc *entries)
{
	return ibv_poll_cq(queue->cq, POLL_BATCH, entries);
}

static NOINLINE void deliver_with_times(const struct shared_cq *queue)
{
	struct ibv_wc entry;
	uint64_t time;

	for (uint32_t done = 0; done < MOST_ENTRIES &&
				device_clock_poll(queue->clock, queue->timed_cq, &entry, &time) > 0;
	     done++) {
		struct cq_client *client = client_of(&entry);

		store_relaxed(&client->device_time, time);
		client->received(client, &entry, 1);
		store_relaxed(&client->device_time, 0);
	}
}

/* Goes on from a batch. Bounded, since a peer can keep the queue from ever being empty. */
static NOINLINE void deliver_many(const struct shared_cq *queue, struct ibv_wc *entries, int count)
{
	for (uint32_t done = POLL_BATCH;; done += POLL_BATCH) {
		for (int first = 0, end; first < count; first = end) {
			struct cq_client *client = client_of(&entries[first]);

			for (end = first + 1; end < count && client_of(&entries[end]) == client;)
				end++;
			client->received(client, &entries[first], end - first);
		}
		if (count < POLL_BATCH || done >= MOST_ENTRIES)
			return;
		count = poll_batch(queue, entries);
	}
}

/* Needs the lock. */
static ALWAYS_INLINE void deliver_all(const struct shared_cq *queue)
{
	struct ibv_wc entries[POLL_BATCH];
	int count;

	if (unlikely(!queue->cq))
		return;
	if (unlikely(queue->reads_times)) {
		deliver_with_times(queue);
		return;
	}
	count = poll_batch(queue, entries);
	if (likely(count == 1))
		client_of(entries)->received(client_of(entries), entries, 1);
	else if (count > 0)
		deliver_many(queue, entries, count);
}

void shared_cq_poll(struct shared_cq *queue)
{
	poller_note_use(&queue->poller);
	if (!lock_try_shared(&queue->lock))
		return;
	deliver_all(queue);
	lock_drop_shared(&queue->lock);
}

void shared_cq_drain(struct shared_cq *queue)
{
	lock_take(&queue->lock);
	deliver_all(queue);
	lock_drop(&queue->lock);
}

static void poll_queue(struct poller *poller, bool waits)
{
	(waits ? shared_cq_drain : shared_cq_poll)(container_of(poller, struct shared_cq, poller));
}

static void read_channel(struct reactor_fd *entry, uint32_t events)
{
	struct completions *set = container_of(entry, struct completions, reactor_fd);
	const struct verbs_guard guard = verbs_enter();
	struct ibv_cq *cq;
	void *queue;

	/* With one queue this is one read. Whatever is left keeps the descriptor ready. */
	for (uint32_t i = 0; i < set->queue_count; i++) {
		if (verbs.get_cq_event(set->channel, &cq, &queue))
			break;
		verbs.ack_cq_events(cq, 1);
		reactor_source_woke(&((struct shared_cq *)queue)->source.reactor);
	}
	/* The channel of a dead device stays ready for ever. */
	if (events & (EPOLLERR | EPOLLHUP))
		reactor_remove(entry);
	verbs_leave(guard);
}

int completions_open(struct completions *set, struct ibv_context *context,
		     const struct device_clock *clock, uint32_t max_entries)
{
	int error = channel_open(context, &set->channel);

	if (error)
		return error;
	set->context = context;
	set->clock = clock;
	set->max_entries = max_entries;
	set->reactor_fd = (struct reactor_fd){ &set->channel->fd, EPOLLIN, read_channel };
	list_init(&set->queues);
	lock_take(&reactor_lock);
	error = reactor_add(&set->reactor_fd);
	lock_drop(&reactor_lock);
	return error;
}

void completions_close(struct completions *set)
{
	if (!set->channel)
		return;
	lock_take(&reactor_lock);
	reactor_remove(&set->reactor_fd);
	list_for_each(node, &set->queues)
		cq_source_remove(&container_of(node, struct shared_cq, node)->source);
	lock_drop(&reactor_lock);
	list_for_each_safe(node, &set->queues) {
		struct shared_cq *queue = container_of(node, struct shared_cq, node);

		lock_take(&queue->lock);
		verbs.destroy_cq(queue->cq);
		queue->cq = NULL;
		queue->reads_times = false;
		lock_drop(&queue->lock);
		pool_free(&queue_pool, queue);
	}
	channel_close(set->channel);
}

/* One less than a power of two: mlx5 and others add one, and round that up. */
static uint32_t choose_capacity(const struct completions *set, uint32_t entries)
{
	/* Further homes are likely to have one thread's few connections each. */
	const uint32_t most = set->queue_count ? MOST_ENTRIES / 4 : MOST_ENTRIES;
	const uint64_t wanted = min_u64(pinned_room() / LIMIT_SHARE / PINNED_CQ_ENTRY, most);
	uint32_t size = 1;

	while (size <= entries || 2 * (uint64_t)size <= wanted)
		size *= 2;
	return (uint32_t)min_u64(size - 1, set->max_entries);
}

static struct shared_cq *add_queue(struct completions *set, uint32_t entries, uint32_t home)
{
	const uint32_t capacity = choose_capacity(set, entries);
	struct shared_cq *queue = pool_alloc(&queue_pool);
	struct ibv_cq *cq;

	if (!queue) {
		errno = ENOMEM;
		return NULL;
	}
	queue->timed_cq = device_clock_create_cq(set->clock, capacity, queue, set->channel);
	cq = queue->timed_cq ? ibv_cq_ex_to_cq(queue->timed_cq)
			     : verbs.create_cq(set->context, (int)capacity, queue, set->channel, 0);
	if (!cq) {
		pool_free(&queue_pool, queue);
		return NULL;
	}
	lock_take(&queue->lock);
	queue->cq = cq;
	lock_drop(&queue->lock);
	queue->poller.poll = poll_queue;
	queue->poller.homes = queue->home = home;
	queue->clock = set->clock;
	queue->capacity = capacity;
	cq_source_init(&queue->source, cq, &queue->poller);
	list_append(&set->queues, &queue->node);
	lock_take(&reactor_lock);
	set->queue_count++;
	reactor_source_woke(&queue->source.reactor);
	lock_drop(&reactor_lock);
	return queue;
}

static struct shared_cq *find_room(const struct completions *set, uint32_t entries, uint32_t homes)
{
	list_for_each(node, &set->queues) {
		struct shared_cq *queue = container_of(node, struct shared_cq, node);

		if (queue->home & homes && queue->capacity - queue->reserved >= entries &&
		    (!queue->timed_cq || set->clock->mask))
			return queue;
	}
	return NULL;
}

struct shared_cq *shared_cq_reserve(struct completions *set, uint32_t entries, uint32_t home)
{
	struct shared_cq *queue = find_room(set, entries, home);

	if (!queue)
		queue = add_queue(set, entries, home);
	/* A shared lock is better than the kernel. */
	if (!queue)
		queue = find_room(set, entries, UINT32_MAX);
	if (queue)
		queue->reserved += entries;
	return queue;
}

void shared_cq_release(struct shared_cq *queue, uint32_t entries)
{
	shared_cq_drain(queue);
	queue->reserved -= entries;
}

static void ignore(struct cq_client *client, const struct ibv_wc *entries, int count)
{
	(void)client, (void)entries, (void)count;
}

void shared_cq_ignore(struct shared_cq *queue, struct cq_client *client)
{
	lock_take(&queue->lock);
	client->received = ignore;
	lock_drop(&queue->lock);
}

struct ibv_cq *shared_cq_handle(const struct shared_cq *queue)
{
	return queue->cq;
}

bool shared_cq_has_clock(const struct shared_cq *queue)
{
	return queue->timed_cq;
}

void shared_cq_want_times(struct shared_cq *queue)
{
	lock_take(&queue->lock);
	queue->reads_times = queue->cq && queue->timed_cq;
	lock_drop(&queue->lock);
}

bool shared_cq_is_crowded(struct shared_cq *queue, struct crowding *crowding, uint32_t home)
{
	return poller_is_crowded(&queue->poller, crowding, home);
}
