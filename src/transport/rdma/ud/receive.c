#include <arpa/inet.h>
#include <string.h>
#include <sys/epoll.h>

#include "stats/stats.h"
#include "transport/rdma/ud/ud.h"

#define POLL_BATCH 16
/* How often the worker empties the queue while datagrams flow, in case the application is away. */
#define SHORTEST_INTERVAL MILLISECOND
#define LONGEST_INTERVAL (8 * MILLISECOND)
#define QUIET_TIME (50 * MILLISECOND)
#define LINGER (5 * SECOND)
/* A packet may overtake the end of its route, and is no forgery for that. */
#define RETIRED_TOKENS 256
/* RoCE v2 puts an IPv4 header in the second half of the space for a GRH. */
#define IPV4_HEADER_OFFSET 20
#define IPV4_TTL_OFFSET 28
#define IPV4_SOURCE_OFFSET 32
#define IPV4_FIRST_BYTE 0x45
/* The bits of an IPv4 group that its InfiniBand GID keeps. */
#define INFINIBAND_GROUP_MASK UINT32_C(0x0fffffff)

struct assembly ud_assembly;

static uint64_t retired_tokens[RETIRED_TOKENS];
static size_t retired_count;

void ud_retire_token(uint64_t token)
{
	retired_tokens[retired_count++ % RETIRED_TOKENS] = token;
}

bool ud_token_is_retired(uint64_t token)
{
	for (size_t i = 0; i < min_size(retired_count, RETIRED_TOKENS); i++)
		if (retired_tokens[i] == token)
			return true;
	return false;
}

bool receipt_is_from(const struct receipt *receipt, const struct endpoint *source)
{
	const uint8_t *grh = receipt->grh;

	if (!receipt->ud_port->ethernet)
		return true;
	if (endpoint_is_ipv4(source) && grh[IPV4_HEADER_OFFSET] == IPV4_FIRST_BYTE &&
	    !memcmp(grh + IPV4_SOURCE_OFFSET, source->address + 12, 4))
		return true;
	return !memcmp(grh + offsetof(struct ibv_grh, sgid), source->address, 16);
}

uint8_t receipt_hop_limit(const struct receipt *receipt)
{
	const uint8_t *grh = receipt->grh, sent = receipt->packet.header.hop_limit;
	const bool is_ipv4 = grh[IPV4_HEADER_OFFSET] == IPV4_FIRST_BYTE &&
			     grh[IPV4_TTL_OFFSET + 1] == IPPROTO_UDP;
	const uint8_t left = grh[is_ipv4 ? IPV4_TTL_OFFSET : offsetof(struct ibv_grh, hop_limit)];
	/* For unicast Linux starts from the route's limit instead, whose usual values lie far
	 * apart. */
	const int hops = (left <= 64 ? 64 : left <= 128 ? 128 : 255) - left;

	if (!receipt->ud_port->ethernet || !left || left == sent)
		return sent;
	if (receipt_is_to_group(receipt))
		return left;
	return hops < sent ? (uint8_t)(sent - hops) : 1;
}

/* Every kind of header ends with the destination, and a group's GID with its IPv4 address. */
bool receipt_is_to_group(const struct receipt *receipt)
{
	const uint32_t mask =
		htonl(receipt->ud_port->ethernet ? UINT32_MAX : INFINIBAND_GROUP_MASK);
	uint32_t destination;

	memcpy(&destination, receipt->grh + GRH_SIZE - sizeof(destination), sizeof(destination));
	return receipt->completion.wc_flags & IBV_WC_GRH &&
	       !((destination ^ receipt->packet.group.group) & mask);
}

static bool dispatch(struct receipt *receipt)
{
	const uint32_t size = receipt->completion.byte_len;

	if (size < GRH_SIZE ||
	    !ud_parse(&receipt->packet, receipt->grh + GRH_SIZE, size - GRH_SIZE))
		return false;
	receipt->ud_port->saw_data |= receipt->packet.header.kind <= UD_GROUP_DATA ||
				      receipt->packet.header.kind == UD_CREDIT;
	switch (receipt->packet.header.kind) {
	case UD_GROUP_DATA:
		return group_receive(receipt);
	case UD_GRANT:
	case UD_REVOKE:
	case UD_CREDIT:
		return tx_channel_receive(receipt);
	default:
		return peer_receive(receipt);
	}
}

/* One entry to a batch: Soft-RoCE, where this code can be tried, fails after ibv_next_poll(). */
static int poll_timed(struct ibv_cq_ex *cq, struct ibv_wc *entries, uint64_t *times)
{
	for (int count = 0; count < POLL_BATCH; count++) {
		struct ibv_poll_cq_attr attributes = { 0 };
		const int error = ibv_start_poll(cq, &attributes);
		struct ibv_wc *entry = &entries[count];

		if (error)
			return count || error == ENOENT ? count : -EIO;
		*entry = (struct ibv_wc){ .wr_id = cq->wr_id, .status = cq->status };
		if (!cq->status) {
			entry->byte_len = ibv_wc_read_byte_len(cq);
			entry->src_qp = ibv_wc_read_src_qp(cq);
			entry->wc_flags = ibv_wc_read_wc_flags(cq);
			entry->slid = (uint16_t)ibv_wc_read_slid(cq);
			entry->sl = ibv_wc_read_sl(cq);
			entry->dlid_path_bits = ibv_wc_read_dlid_path_bits(cq);
			times[count] = ibv_wc_read_completion_wallclock_ns(cq);
		}
		ibv_end_poll(cq);
	}
	return POLL_BATCH;
}

/* Posts the slots that have been read. */
static int repost(struct ud_port *ud_port)
{
	const uint32_t count = ud_port->spare_count;
	struct ibv_recv_wr requests[UD_PORT_RECEIVE_BATCH], *refused;
	struct ibv_sge pieces[UD_PORT_RECEIVE_BATCH];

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
	return ibv_post_recv(ud_port->qp, requests, &refused);
}

/* A slot waits for others, but no more than a small share of them stay away from the device. */
static int give_back(struct ud_port *ud_port, uint64_t index)
{
	const uint64_t batch = min_u64(ud_port->receive_depth / 32, UD_PORT_RECEIVE_BATCH);

	ud_port->spare_slots[ud_port->spare_count++] = (uint32_t)index;
	return ud_port->spare_count < batch ? 0 : repost(ud_port);
}

/* Needs ud_receive_lock. Returns the number of packets. */
static int deliver_batch(struct ud_port *ud_port)
{
	struct ibv_wc entries[POLL_BATCH];
	uint64_t times[POLL_BATCH] = { 0 };
	const int count = ud_port->timed_cq ? poll_timed(ud_port->timed_cq, entries, times)
					    : ibv_poll_cq(ud_port->receive_cq, POLL_BATCH, entries);

	if (count < 0)
		ud_port_fail(ud_port, "polling gave", count);
	for (int i = 0; i < count; i++) {
		struct receipt receipt = { .ud_port = ud_port, .completion = entries[i] };
		int error;

		if (entries[i].status) {
			ud_port_fail(ud_port, "a receive ended with status",
				     (int)entries[i].status);
			continue;
		}
		receipt.grh = ud_port_slot(ud_port, entries[i].wr_id);
		receipt.device_time = times[i];
		if (!dispatch(&receipt))
			stats_count_rejected();
		error = give_back(ud_port, entries[i].wr_id);
		if (error)
			ud_port_fail(ud_port, "posting gave error", error);
	}
	return count > 0 ? count : 0;
}

/* Needs ud_receive_lock. Bounded, since senders can keep the queue from ever being empty. */
static uint32_t deliver_all(struct ud_port *ud_port)
{
	uint32_t total = 0;
	int count;

	do {
		count = deliver_batch(ud_port);
		total += (uint32_t)count;
	} while (count == POLL_BATCH && total < ud_port->receive_depth);
	return total;
}

static void drain_and_unlock(void)
{
	list_for_each(node, &ud_ports)
		deliver_all(container_of(node, struct ud_port, node));
	lock_drop(&ud_receive_lock);
}

void ud_ports_drain(void)
{
	lock_take(&ud_receive_lock);
	drain_and_unlock();
}

void ud_ports_try_drain(void)
{
	if (lock_try(&ud_receive_lock))
		drain_and_unlock();
}

static void collect(struct reactor_source *source)
{
	lock_take(&ud_receive_lock);
	deliver_all(container_of(source, struct ud_port, source.reactor));
	lock_drop(&ud_receive_lock);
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

	lock_take(&ud_receive_lock);
	count = deliver_all(ud_port);
	if (ud_port->saw_data)
		ud_port->last_data_time = now;
	ud_port->saw_data = false;
	lock_drop(&ud_receive_lock);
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

	lock_take(&ud_receive_lock);
	error = assembly_reserve(&ud_assembly) ? 0 : -ENOMEM;
	lock_drop(&ud_receive_lock);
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
	cq_source_init(&ud_port->source, ud_port->receive_cq, collect);
	lock_take(&reactor_lock);
	error = reactor_add(&ud_port->reactor_fd);
	if (!error)
		reactor_source_woke(&ud_port->source.reactor);
	lock_drop(&reactor_lock);
	if (error)
		return error;
	lock_take(&ud_receive_lock);
	list_append(&ud_ports, &ud_port->node);
	lock_drop(&ud_receive_lock);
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
	lock_take(&ud_receive_lock);
	list_remove(&ud_port->node);
	if (list_is_empty(&ud_ports))
		assembly_clear(&ud_assembly);
	lock_drop(&ud_receive_lock);
}
