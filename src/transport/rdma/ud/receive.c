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

	if (!receipt->station->ethernet)
		return true;
	if (endpoint_is_ipv4(source) && grh[IPV4_HEADER_OFFSET] == IPV4_FIRST_BYTE &&
	    !memcmp(grh + IPV4_SOURCE_OFFSET, source->address + 12, 4))
		return true;
	return !memcmp(grh + offsetof(struct ibv_grh, sgid), source->address, 16);
}

/* Every kind of header ends with the destination, and a group's GID with its IPv4 address. */
bool receipt_is_to_group(const struct receipt *receipt)
{
	const uint32_t mask =
		htonl(receipt->station->ethernet ? UINT32_MAX : INFINIBAND_GROUP_MASK);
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
	receipt->station->saw_data |= receipt->packet.header.kind <= UD_GROUP_DATA ||
				      receipt->packet.header.kind == UD_CREDIT;
	switch (receipt->packet.header.kind) {
	case UD_GROUP_DATA:
		return group_receive(receipt);
	case UD_GRANT:
	case UD_REVOKE:
	case UD_CREDIT:
		return outlet_receive(receipt);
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
static int repost(struct station *station)
{
	const uint32_t count = station->spare_count;
	struct ibv_recv_wr requests[STATION_RECEIVE_BATCH], *refused;
	struct ibv_sge pieces[STATION_RECEIVE_BATCH];

	if (!count)
		return 0;
	for (uint32_t i = 0; i < count; i++) {
		const uint64_t index = station->spare_slots[i];

		pieces[i] = (struct ibv_sge){ (uintptr_t)station_slot(station, index),
					      station->slot_size, station->mr->lkey };
		requests[i] = (struct ibv_recv_wr){ index, i + 1 < count ? &requests[i + 1] : NULL,
						    &pieces[i], 1 };
	}
	station->spare_count = 0;
	return ibv_post_recv(station->qp, requests, &refused);
}

/* A slot waits for others, but no more than a small share of them stay away from the device. */
static int give_back(struct station *station, uint64_t index)
{
	const uint64_t batch = min_u64(station->receive_depth / 32, STATION_RECEIVE_BATCH);

	station->spare_slots[station->spare_count++] = (uint32_t)index;
	return station->spare_count < batch ? 0 : repost(station);
}

/* Needs ud_receive_lock. Returns the number of packets. */
static int deliver_batch(struct station *station)
{
	struct ibv_wc entries[POLL_BATCH];
	uint64_t times[POLL_BATCH] = { 0 };
	const int count = station->timed_cq ? poll_timed(station->timed_cq, entries, times)
					    : ibv_poll_cq(station->receive_cq, POLL_BATCH, entries);

	if (count < 0)
		station_fail(station, "polling gave", count);
	for (int i = 0; i < count; i++) {
		struct receipt receipt = { .station = station, .completion = entries[i] };
		int error;

		if (entries[i].status) {
			station_fail(station, "a receive ended with status",
				     (int)entries[i].status);
			continue;
		}
		receipt.grh = station_slot(station, entries[i].wr_id);
		receipt.device_time = times[i];
		if (!dispatch(&receipt))
			stats_count_rejected();
		error = give_back(station, entries[i].wr_id);
		if (error)
			station_fail(station, "posting gave error", error);
	}
	return count > 0 ? count : 0;
}

/* Needs ud_receive_lock. Bounded, since senders can keep the queue from ever being empty. */
static uint32_t deliver_all(struct station *station)
{
	uint32_t total = 0;
	int count;

	do {
		count = deliver_batch(station);
		total += (uint32_t)count;
	} while (count == POLL_BATCH && total < station->receive_depth);
	return total;
}

static void drain_and_unlock(void)
{
	list_for_each(node, &stations)
		deliver_all(container_of(node, struct station, node));
	lock_drop(&ud_receive_lock);
}

void stations_drain(void)
{
	lock_take(&ud_receive_lock);
	drain_and_unlock();
}

void stations_try_drain(void)
{
	if (lock_try(&ud_receive_lock))
		drain_and_unlock();
}

static void collect(struct hub_source *source)
{
	lock_take(&ud_receive_lock);
	deliver_all(container_of(source, struct station, source.hub));
	lock_drop(&ud_receive_lock);
}

/* Needs hub_lock. Returns whether there was an event, after which the queue may be unarmed. */
static bool take_event(struct station *station)
{
	const struct verbs_guard guard = verbs_enter();
	struct ibv_cq *cq;
	void *context;
	const bool found = !verbs.get_cq_event(station->channel, &cq, &context);

	if (found)
		verbs.ack_cq_events(cq, 1);
	verbs_leave(guard);
	if (found)
		hub_source_woke(&station->source.hub);
	return found;
}

static void read_channel(struct hub_fd *entry, uint32_t events)
{
	struct station *station = container_of(entry, struct station, hub_fd);

	/* The worker was waiting for that same event. */
	if (take_event(station) && atomic_load(&station->quiet))
		worker_post(&station->job, 0);
	/* The channel of a dead device stays ready for ever. */
	if (events & (EPOLLERR | EPOLLHUP))
		hub_remove(entry);
}

static void set_quiet(struct station *station, bool quiet)
{
	if (quiet == atomic_exchange(&station->quiet, quiet))
		return;
	if (!quiet)
		worker_unwatch(station->channel->fd, &station->job);
	else if (worker_watch(station->channel->fd, &station->job))
		atomic_store(&station->quiet, false);
}

/* Returns how many packets the application had left in the queue. */
static uint32_t look(struct station *station, uint64_t now)
{
	uint32_t count;

	lock_take(&ud_receive_lock);
	count = deliver_all(station);
	if (station->saw_data)
		station->last_data_time = now;
	station->saw_data = false;
	lock_drop(&ud_receive_lock);
	return count;
}

/*
 * The worker's share of receiving. Were it woken for each packet it would compete with the reader,
 * so while datagrams flow it looks at intervals, and sleeps on the channel only when they stop.
 */
static void tend(struct job *job)
{
	struct station *station = container_of(job, struct station, job);
	const uint64_t now = clock_now();
	uint32_t backlog;

	if (load_acquire(&station->failed) ||
	    (list_is_empty(&station->users) && now >= station->idle_since + LINGER)) {
		station_close(station, REASON_LINK_FAILED);
		return;
	}
	backlog = look(station, now);
	set_quiet(station, now - station->last_data_time >= QUIET_TIME);
	if (load_relaxed(&station->quiet)) {
		lock_take(&hub_lock);
		while (take_event(station))
			continue;
		cq_source_arm(&station->source);
		lock_drop(&hub_lock);
		look(station, now);
		station->interval = SHORTEST_INTERVAL;
		worker_post(job,
			    now + (station->last_data_time == now ? SHORTEST_INTERVAL : LINGER));
	} else {
		station->interval = backlog > station->receive_depth / 16
					    ? SHORTEST_INTERVAL
					    : min_u64(2 * station->interval, LONGEST_INTERVAL);
		worker_post(job,
			    backlog > station->receive_depth / 2 ? 0 : now + station->interval);
	}
	/* Leaving the quiet state cancels the job, with any failure that had posted it. */
	if (load_acquire(&station->failed))
		worker_post(job, 0);
}

int station_start_receiving(struct station *station)
{
	int error;

	lock_take(&ud_receive_lock);
	error = assembly_reserve(&ud_assembly) ? 0 : -ENOMEM;
	lock_drop(&ud_receive_lock);
	station->job.run = tend;
	station->interval = SHORTEST_INTERVAL;
	station->idle_since = clock_now();
	for (uint64_t i = 0; !error && i < station->receive_depth; i++)
		error = -give_back(station, STATION_SEND_DEPTH + i);
	if (!error)
		error = -repost(station);
	if (error)
		return error;
	station->hub_fd = (struct hub_fd){ &station->channel->fd, EPOLLIN, read_channel };
	cq_source_init(&station->source, station->receive_cq, collect);
	lock_take(&hub_lock);
	error = hub_add(&station->hub_fd);
	if (!error)
		hub_source_woke(&station->source.hub);
	lock_drop(&hub_lock);
	if (error)
		return error;
	lock_take(&ud_receive_lock);
	list_append(&stations, &station->node);
	lock_drop(&ud_receive_lock);
	worker_post(&station->job, 0);
	return 0;
}

void station_stop_receiving(struct station *station)
{
	lock_take(&hub_lock);
	hub_remove(&station->hub_fd);
	cq_source_remove(&station->source);
	lock_drop(&hub_lock);
	set_quiet(station, false);
	lock_take(&ud_receive_lock);
	list_remove(&station->node);
	if (list_is_empty(&stations))
		assembly_clear(&ud_assembly);
	lock_drop(&ud_receive_lock);
}
