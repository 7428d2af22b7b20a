#include <sys/epoll.h>

#include "stats/stats.h"
#include "transport/rdma/ud/ud.h"

#define POLL_BATCH 16
/* How often the worker empties the queue while datagrams flow, in case the application is away. */
#define SHORTEST_INTERVAL MILLISECOND
#define LONGEST_INTERVAL (8 * MILLISECOND)
#define QUIET_TIME (50 * MILLISECOND)
#define LINGER (5 * SECOND)

static NOINLINE bool dispatch_control(const struct receipt *receipt)
{
	receipt->ud_port->saw_data |= receipt->packet.header.kind == UD_CREDIT;
	switch (receipt->packet.header.kind) {
	case UD_GRANT:
	case UD_REVOKE:
	case UD_CREDIT:
		return tx_channel_receive(receipt);
	case UD_FLUSH:
		group_note_flush(receipt);
		return true;
	default:
		return peer_receive(receipt);
	}
}

static ALWAYS_INLINE bool dispatch(struct receipt *receipt)
{
	const uint32_t size = receipt->completion->byte_len;

	if (size < GRH_SIZE ||
	    !ud_parse(&receipt->packet, receipt->grh + GRH_SIZE, size - GRH_SIZE))
		return false;
	if (unlikely(receipt->packet.header.kind > UD_GROUP_DATA))
		return dispatch_control(receipt);
	receipt->ud_port->saw_data = true;
	return receipt->packet.header.kind == UD_DATA ? peer_receive(receipt)
						      : group_receive(receipt);
}

/* Posts the slots that have been read. */
static NOINLINE int repost(struct ud_port *ud_port)
{
	const uint32_t count = ud_port->spare_count;
	struct ibv_recv_wr requests[UD_PORT_RECEIVE_BATCH], *refused;
	struct ibv_sge pieces[UD_PORT_RECEIVE_BATCH];
	int error;

	if (!count)
		return 0;
	for (uint32_t i = 0; i < count; i++) {
		const uint64_t index = ud_port->spare_slots[i];

		pieces[i] = (struct ibv_sge){ (uintptr_t)ud_port_slot(ud_port, index),
					      ud_port->slot_size, ud_port->mr->lkey };
		requests[i] = (struct ibv_recv_wr){ index, i + 1 < count ? &requests[i + 1] : NULL,
						    &pieces[i], 1 };
	}
	ud_port->spare_count = 0;
	/* In a thread domain the provider has no lock of its own. */
	lock_take(&ud_port->share->send_lock);
	error = ibv_post_recv(ud_port->qp.handle, requests, &refused);
	lock_drop(&ud_port->share->send_lock);
	return error;
}

static int give_back(struct ud_port *ud_port, uint64_t index)
{
	ud_port->spare_slots[ud_port->spare_count++] = (uint32_t)index;
	return likely(ud_port->spare_count < ud_port->spare_limit) ? 0 : repost(ud_port);
}

/* This and the next three need the receive lock. */
static ALWAYS_INLINE void deliver(struct ud_port *ud_port, const struct ibv_wc *entry,
				  uint64_t device_time)
{
	struct receipt receipt;
	int error;

	if (unlikely(entry->status)) {
		ud_port_fail(ud_port, "a receive ended with status", (int)entry->status);
		return;
	}
	receipt.ud_port = ud_port;
	receipt.completion = entry;
	receipt.grh = ud_port_slot(ud_port, entry->wr_id);
	receipt.device_time = device_time;
	if (unlikely(!dispatch(&receipt)))
		stats_count_rejected();
	error = give_back(ud_port, entry->wr_id);
	if (unlikely(error))
		ud_port_fail(ud_port, "posting gave error", error);
}

static ALWAYS_INLINE bool reads_times(const struct ud_port *ud_port)
{
	return unlikely(ud_port->share->reads_times) && ud_port->timed_cq;
}

/*
 * Goes on from a poll that gave `count` entries, or from none if it reads times. Bounded, since
 * senders can keep the queue from ever being empty.
 */
static NOINLINE uint32_t deliver_many(struct ud_port *ud_port, struct ibv_wc *entries, int count)
{
	const bool is_timed = reads_times(ud_port);
	uint32_t total = 0;
	uint64_t time = 0;

	for (bool has_more = true; has_more;) {
		if (is_timed)
			count = device_clock_poll(&ud_port->device->clock, ud_port->timed_cq,
						  entries, &time);
		else if (total)
			count = ibv_poll_cq(ud_port->receive_cq, POLL_BATCH, entries);
		if (count < 0)
			ud_port_fail(ud_port, "polling gave", count);
		for (int i = 0; i < count; i++, total++)
			deliver(ud_port, &entries[i], time);
		has_more = count == (is_timed ? 1 : POLL_BATCH) && total < ud_port->receive_depth;
	}
	return total;
}

/* Returns the number of packets. */
static ALWAYS_INLINE uint32_t deliver_all(struct ud_port *ud_port)
{
	struct ibv_wc entries[POLL_BATCH];
	int count;

	if (reads_times(ud_port))
		return deliver_many(ud_port, entries, 0);
	count = ibv_poll_cq(ud_port->receive_cq, POLL_BATCH, entries);
	if (unlikely(count != 1))
		return count ? deliver_many(ud_port, entries, count) : 0;
	deliver(ud_port, entries, 0);
	return 1;
}

static NOINLINE void drain_and_unlock(struct ud_share *share)
{
	list_for_each(node, &share->ports)
		deliver_all(container_of(node, struct ud_port, node));
	lock_drop_shared(&share->receive_lock);
}

static NOINLINE uint32_t deliver_from(struct ud_port *ud_port)
{
	return deliver_all(ud_port);
}

void ud_share_deliver(struct ud_share *share)
{
	list_for_each(node, &share->ports)
		deliver_from(container_of(node, struct ud_port, node));
}

void ud_share_drain(struct ud_share *share)
{
	lock_take(&share->receive_lock);
	drain_and_unlock(share);
}

bool ud_share_try_drain(struct ud_share *share)
{
	if (!lock_try(&share->receive_lock))
		return false;
	drain_and_unlock(share);
	return true;
}

/* Needs reactor_lock. Returns whether there was an event, after which the queue may be unarmed. */
static bool take_event(struct ud_port *ud_port)
{
	const struct verbs_guard guard = verbs_enter();
	struct ibv_cq *cq;
	void *context;
	const bool found = !verbs.get_cq_event(ud_port->channel, &cq, &context);

	if (found)
		verbs.ack_cq_events(cq, 1);
	verbs_leave(guard);
	if (found)
		reactor_source_woke(&ud_port->source.reactor);
	return found;
}

static void read_channel(struct reactor_fd *entry, uint32_t events)
{
	struct ud_port *ud_port = container_of(entry, struct ud_port, reactor_fd);

	/* The worker was waiting for that same event. */
	if (take_event(ud_port) && atomic_load(&ud_port->quiet))
		worker_post(&ud_port->job, 0);
	/* The channel of a dead device stays ready for ever. */
	if (events & (EPOLLERR | EPOLLHUP))
		reactor_remove(entry);
}

static void set_quiet(struct ud_port *ud_port, bool quiet)
{
	if (quiet == atomic_exchange(&ud_port->quiet, quiet))
		return;
	if (!quiet)
		worker_unwatch(ud_port->channel->fd, &ud_port->job);
	else if (worker_watch(ud_port->channel->fd, &ud_port->job))
		atomic_store(&ud_port->quiet, false);
}

/* Returns how many packets the application had left in the queue. */
static uint32_t look(struct ud_port *ud_port, uint64_t now)
{
	uint32_t count;

	lock_take(&ud_port->share->receive_lock);
	count = deliver_from(ud_port);
	if (ud_port->saw_data)
		ud_port->last_data_time = now;
	ud_port->saw_data = false;
	lock_drop(&ud_port->share->receive_lock);
	return count;
}

/*
 * The worker's share of receiving. Were it woken for each packet it would compete with the reader,
 * so while datagrams flow it looks at intervals, and sleeps on the channel only when they stop.
 */
static void tend(struct job *job)
{
	struct ud_port *ud_port = container_of(job, struct ud_port, job);
	const uint64_t now = clock_now();
	uint32_t backlog;

	if (load_acquire(&ud_port->failed) ||
	    (list_is_empty(&ud_port->users) && now >= ud_port->idle_since + LINGER)) {
		ud_port_close(ud_port, REASON_LINK_FAILED);
		return;
	}
	backlog = look(ud_port, now);
	set_quiet(ud_port, now - ud_port->last_data_time >= QUIET_TIME);
	if (load_relaxed(&ud_port->quiet)) {
		lock_take(&reactor_lock);
		while (take_event(ud_port))
			continue;
		cq_source_arm(&ud_port->source);
		lock_drop(&reactor_lock);
		look(ud_port, now);
		ud_port->interval = SHORTEST_INTERVAL;
		worker_post(job,
			    now + (ud_port->last_data_time == now ? SHORTEST_INTERVAL : LINGER));
	} else {
		ud_port->interval = backlog > ud_port->receive_depth / 16
					    ? SHORTEST_INTERVAL
					    : min_u64(2 * ud_port->interval, LONGEST_INTERVAL);
		worker_post(job,
			    backlog > ud_port->receive_depth / 2 ? 0 : now + ud_port->interval);
	}
	/* Leaving the quiet state cancels the job, with any failure that had posted it. */
	if (load_acquire(&ud_port->failed))
		worker_post(job, 0);
}

int ud_port_start_receiving(struct ud_port *ud_port)
{
	int error;

	lock_take(&ud_port->share->receive_lock);
	error = assembly_reserve(&ud_port->share->assembly) ? 0 : -ENOMEM;
	lock_drop(&ud_port->share->receive_lock);
	/* A slot waits for others, but only a small share of them stay away from the device. */
	ud_port->spare_limit =
		(uint32_t)min_u64(ud_port->receive_depth / 32, UD_PORT_RECEIVE_BATCH);
	ud_port->job.run = tend;
	ud_port->interval = SHORTEST_INTERVAL;
	ud_port->idle_since = clock_now();
	for (uint64_t i = 0; !error && i < ud_port->receive_depth; i++)
		error = -give_back(ud_port, UD_PORT_SEND_DEPTH + i);
	if (!error)
		error = -repost(ud_port);
	if (error)
		return error;
	ud_port->reactor_fd = (struct reactor_fd){ &ud_port->channel->fd, EPOLLIN, read_channel };
	cq_source_init(&ud_port->source, ud_port->receive_cq, &ud_port->share->poller);
	lock_take(&reactor_lock);
	error = reactor_add(&ud_port->reactor_fd);
	if (!error)
		reactor_source_woke(&ud_port->source.reactor);
	lock_drop(&reactor_lock);
	if (error)
		return error;
	lock_take(&ud_port->share->receive_lock);
	list_append(&ud_port->share->ports, &ud_port->node);
	ud_port->share->has_port = true;
	lock_drop(&ud_port->share->receive_lock);
	worker_post(&ud_port->job, 0);
	return 0;
}

void ud_port_stop_receiving(struct ud_port *ud_port)
{
	lock_take(&reactor_lock);
	reactor_remove(&ud_port->reactor_fd);
	cq_source_remove(&ud_port->source);
	lock_drop(&reactor_lock);
	set_quiet(ud_port, false);
	lock_take(&ud_port->share->receive_lock);
	list_remove(&ud_port->node);
	ud_port->share->has_port = !list_is_empty(&ud_port->share->ports);
	if (!ud_port->share->has_port)
		assembly_clear(&ud_port->share->assembly);
	lock_drop(&ud_port->share->receive_lock);
}
