/* The sending end of datagrams over shared memory. All but the lane is guarded by hub_lock. */
#include <errno.h>
#include <sched.h>
#include <sys/epoll.h>

#include "base/ownfd.h"
#include "base/pool.h"
#include "base/sys.h"
#include "base/unix.h"
#include "transport/shm/datagram.h"
#include "transport/shm/liveness.h"
#include "transport/throttle.h"

/* The receiver answers during its next calls on the socket. */
#define LOOKUP_LIFETIME (2 * SECOND)
/* A reader that has taken nothing for this long is not waited for. */
#define READER_PATIENCE (50 * MILLISECOND)
/* A flood that looked at the reader's line for every datagram would slow it down severalfold. */
#define LOOK_INTERVAL (2 * MICROSECOND)
/* The same, while the reader is well behind but reading. */
#define FLOOD_LOOK_INTERVAL (8 * MICROSECOND)
/* After giving the reader this CPU did not let it catch up. */
#define YIELD_PAUSE (10 * MILLISECOND)
#define REQUEUE_NAP (50 * MICROSECOND)
/* However a reader moves the head, it holds up no send for longer. */
#define REQUEUE_LIMIT SECOND

struct shm_outlet {
	struct outlet outlet;
	struct lane *lane;
	uint64_t renewed; /* by the wall clock, which each datagram needs anyway */
	const _Atomic uint32_t *liveness;
	uint32_t told_epoch;
	struct peer *peer;
	struct peer_client client;
	struct throttle throttle;
	uint64_t stalled; /* time spent waiting since the reader last took anything */
	uint64_t next_yield, next_look;
	uint64_t run_start; /* where the first datagram after the kernel's lies */
	int source_fd;

	struct list node;
	struct flow flow;
	struct handshake handshake;
	struct hub_fd entry;
	bool admitted;
	uint64_t expires;
	_Atomic enum reason outcome;
};

static struct pool outlet_pool = POOL_INIT(struct shm_outlet);
static struct list outlets = LIST_INIT(outlets);
static uint32_t pending_count;

static struct shm_outlet *shm_of(struct outlet *outlet)
{
	return container_of(outlet, struct shm_outlet, outlet);
}

static void woken(struct peer_client *client)
{
	(void)client;
}

static void orphaned(struct peer_client *client)
{
	lane_close(container_of(client, struct shm_outlet, client)->lane);
}

static int attach(struct handshake *handshake, struct peer *peer, enum shm_side side, int memory_fd,
		  uint32_t size)
{
	struct shm_outlet *outlet = container_of(handshake, struct shm_outlet, handshake);

	(void)side;
	outlet->lane = lane_create(memory_fd, size);
	if (!outlet->lane)
		return -ENOMEM;
	store_relaxed(&outlet->lane->control->source_fd, outlet->source_fd);
	outlet->peer = peer;
	outlet->client = (struct peer_client){ .woken = woken, .orphaned = orphaned };
	peer_join(peer, &outlet->client);
	return 0;
}

static const struct handshake_kind handshake_for_outlet = { lane_memory_size, attach };

static enum reason hear_verdict(struct shm_outlet *outlet)
{
	static const enum reason reasons[] = {
		[SHM_ADMITTED] = REASON_NONE,	       [SHM_NOT_YET] = REASON_NO_ANSWER,
		[SHM_REFUSED] = REASON_PEER_SEALED,    [SHM_UNVERIFIED] = REASON_PEER_UNVERIFIED,
		[SHM_CROWDED] = REASON_TOO_MANY_PEERS,
	};
	uint32_t verdict = 0;
	int liveness = -1;
	struct unix_message message = { &verdict, sizeof(verdict), &liveness, 1, false };
	const long size = unix_receive(outlet->handshake.connection, &message);

	if (size <= 0)
		return size == -EAGAIN ? REASON_OFFERED : REASON_NO_ANSWER;
	outlet->liveness = liveness_map(liveness);
	if (liveness >= 0)
		sys_close(liveness);
	if (size != sizeof(verdict) || verdict >= ARRAY_SIZE(reasons))
		return REASON_PROTOCOL;
	if (message.truncated || !outlet->liveness)
		return message.truncated ? REASON_NO_DESCRIPTORS : REASON_NO_MEMORY;
	outlet->admitted = verdict == SHM_ADMITTED;
	return reasons[verdict];
}

static void conclude(struct shm_outlet *outlet, enum reason outcome)
{
	if (outcome == REASON_OFFERED || outlet->outcome != REASON_OFFERED)
		return;
	hub_remove(&outlet->entry);
	ownfd_close(&outlet->handshake.connection);
	pending_count--;
	outlet->outcome = outcome;
}

static void advance(struct hub_fd *entry, uint32_t events)
{
	struct shm_outlet *outlet = container_of(entry, struct shm_outlet, entry);
	enum reason reason;

	(void)events;
	if (outlet->outcome != REASON_OFFERED)
		return;
	reason = outlet->admitted ? REASON_NONE : hear_verdict(outlet);
	conclude(outlet, reason ? reason : handshake_finish(&outlet->handshake));
}

static bool reaches_receiver(const struct shm_outlet *outlet)
{
	struct owner owner;

	return !owner_find_receiver(&owner, &outlet->flow.local, &outlet->flow.remote) &&
	       owner.cookie == outlet->handshake.owner.cookie;
}

/* A receiver that closes or dies shows it at once. This finds one that has lost the flow. */
static NOINLINE void renew(struct shm_outlet *outlet)
{
	outlet->renewed = clock_read(CLOCK_REALTIME_COARSE);
	if (liveness_is_lost(outlet->liveness) || !reaches_receiver(outlet) ||
	    sys_poll_one(outlet->peer->bell, POLLRDHUP))
		lane_close(outlet->lane);
}

/* Lets the receiver finish moving the lane to the kernel, for as long as it gets on with it. */
static void await_requeue(const struct shm_outlet *outlet)
{
	const struct lane *lane = outlet->lane;
	uint64_t head = 0, waited = 0, moved = 0;

	while (atomic_load(&lane->control->requeuing) && !liveness_is_lost(outlet->liveness) &&
	       waited - moved < READER_PATIENCE && waited < REQUEUE_LIMIT) {
		if (head != load_relaxed(&lane->control->head))
			moved = waited;
		head = load_relaxed(&lane->control->head);
		sys_sleep(REQUEUE_NAP);
		waited += REQUEUE_NAP;
	}
}

static enum reason state(struct outlet *base)
{
	struct shm_outlet *outlet = shm_of(base);
	struct lane_control *control;

	if (outlet->outcome == REASON_OFFERED) {
		/* Answers are taken in their order, since a later one may rely on an earlier. */
		hub_poll();
		lock_take(&hub_lock);
		if (clock_coarse() >= outlet->expires)
			conclude(outlet, REASON_NO_ANSWER);
		lock_drop(&hub_lock);
	}
	if (outlet->outcome)
		return outlet->outcome;
	if (!lane_is_open(outlet->lane)) {
		await_requeue(outlet);
		return REASON_PEER_LEFT;
	}
	control = outlet->lane->control;
	/* Until then the reader could not tell which came first. */
	if (load_relaxed(&control->bypassed) && !lane_is_empty(outlet->lane))
		return REASON_OFFERED;
	store_relaxed(&control->bypassed, 0);
	return REASON_NONE;
}

/* Going by the last look. One datagram may always be queued, so that the two ends copy at once. */
static ALWAYS_INLINE bool reader_lags(const struct lane *lane, size_t size)
{
	const uint64_t queued = lane->position - lane->known_head;

	return unlikely(queued > load_relaxed(&lane->control->lag)) &&
	       queued > lane_record_size(lane, size);
}

static bool reader_still_lags(struct shm_outlet *outlet, size_t size)
{
	struct lane *lane = outlet->lane;
	const uint64_t head = load_acquire(&lane->control->head);
	const uint32_t record_size = lane_record_size(lane, size);

	if (head != lane->known_head) {
		throttle_earn(&outlet->throttle, (head - lane->known_head) / record_size);
		outlet->stalled = 0;
		lane->known_head = head;
	}
	return reader_lags(lane, size);
}

static uint64_t spin_until(uint64_t end)
{
	uint64_t now;

	while ((now = clock_now()) < end)
		cpu_relax();
	return now;
}

static bool lags_after_look(struct shm_outlet *outlet, size_t size)
{
	const struct lane *lane = outlet->lane;
	const uint64_t head = lane->known_head, now = spin_until(outlet->next_look);
	const bool lags = reader_still_lags(outlet, size);

	/* With so much queued the reader cannot run dry meanwhile. */
	if (lane->known_head != head &&
	    lane->position - lane->known_head > load_relaxed(&lane->control->lag) / 2)
		outlet->next_look = now + FLOOD_LOOK_INTERVAL;
	return lags;
}

static NOINLINE void hold_back(struct shm_outlet *outlet, size_t size, uint32_t cpu)
{
	uint64_t start, now;

	if (!lags_after_look(outlet, size) || outlet->stalled >= READER_PATIENCE)
		return;
	now = start = clock_now();
	/* A reader that waits by yielding gets no wake-up that would put it ahead of this thread.
	 */
	if (load_relaxed(&outlet->lane->control->reader_cpu) == cpu &&
	    start >= outlet->next_yield) {
		sys_call(SYS_sched_yield);
		if (!reader_still_lags(outlet, size))
			return;
		outlet->next_yield = clock_now() + YIELD_PAUSE;
	}
	do {
		now = spin_until(now + LOOK_INTERVAL);
		/* Not by the clock, which also runs while neither end has a CPU. */
		outlet->stalled += LOOK_INTERVAL;
	} while (reader_still_lags(outlet, size) &&
		 throttle_holds(&outlet->throttle, size, now - start));
	throttle_charge(&outlet->throttle, size, now - start);
}

static size_t send_datagrams(struct outlet *base, const struct datagram *datagrams, size_t count)
{
	struct shm_outlet *outlet = shm_of(base);
	struct lane *lane = outlet->lane;
	const uint64_t now = clock_read(
		load_relaxed(&lane->control->wants_times) ? CLOCK_REALTIME : CLOCK_REALTIME_COARSE);
	const uint32_t cpu = (uint32_t)sched_getcpu();

	/* Publishing needs this line; fetching it now overlaps that with the copy. */
	prefetch_for_write(&lane->control->tail);
	if (unlikely(now - outlet->renewed >= DATAGRAM_LEASE || liveness_is_lost(outlet->liveness)))
		renew(outlet);
	if (unlikely(load_relaxed(&lane->control->writer_cpu) != cpu))
		store_relaxed(&lane->control->writer_cpu, cpu);
	if (unlikely(datagrams->flags & DATAGRAM_AFTER_KERNEL))
		outlet->run_start = lane->position;
	for (size_t put = 0, taken = 0; put < count;) {
		const size_t size = datagrams[put].size;
		int must_wake;

		lane_put(lane, NULL, &datagrams[put++], now);
		if (put < count && !reader_lags(lane, size))
			continue;
		ring_tell_epoch(&lane->control->writer_epoch, &outlet->told_epoch);
		must_wake = lane_publish(lane);
		if (unlikely(must_wake < 0))
			return taken;
		if (unlikely(must_wake))
			peer_wake(outlet->peer, load_relaxed(&lane->control->slot));
		if (reader_lags(lane, size))
			hold_back(outlet, size, cpu);
		taken = put;
	}
	if (this_thread.has_sent && datagrams->size <= SMALL_WRITE) {
		/* With its header, even the smallest record is likely to reach into two lines. */
		prefetch_for_write(lane->data + lane_offset(lane, lane->position + WRITE_AHEAD));
		prefetch_for_write(lane->data +
				   lane_offset(lane, lane->position + WRITE_AHEAD + 64));
	}
	this_thread.has_sent = true;
	return count;
}

static void bypass(struct outlet *base)
{
	const struct shm_outlet *outlet = shm_of(base);

	if (outlet->outcome)
		return;
	atomic_store(&outlet->lane->control->bypassed, 1);
	await_requeue(outlet);
}

static void recall(struct outlet *base, int fd)
{
	struct shm_outlet *outlet = shm_of(base);
	struct lane *lane = outlet->lane;
	uint64_t position = outlet->run_start;

	if (outlet->outcome || lane->published - position - 1 >= lane->size ||
	    !lane_is_open(lane) || load_relaxed(&lane->control->head) != position ||
	    !reaches_receiver(outlet) ||
	    !atomic_compare_exchange_strong(&lane->control->head, &position, lane->published))
		return;
	while (position < lane->published) {
		struct lane_record record;
		struct iovec parts[2];

		lane_read(lane, position, &record, sizeof(record));
		lane_locate(lane, position + sizeof(record), record.size, parts);
		datagram_send_as(fd, &outlet->flow.local, &outlet->flow.remote, parts, 2);
		position += lane_record_size(lane, record.size);
	}
}

static void destroy(struct shm_outlet *outlet)
{
	/* An answer that is already here is taken, so that the receiver sees us leave. */
	advance(&outlet->entry, 0);
	conclude(outlet, REASON_PEER_LEFT);
	if (outlet->lane) {
		if (lane_close(outlet->lane) & RING_ARMED)
			peer_wake(outlet->peer, load_relaxed(&outlet->lane->control->slot));
		peer_leave(outlet->peer, &outlet->client);
		lane_free(outlet->lane);
	}
	liveness_unmap(outlet->liveness);
	list_remove(&outlet->node);
	pool_free(&outlet_pool, outlet);
}

static void close_outlet(struct outlet *base)
{
	lock_take(&hub_lock);
	destroy(shm_of(base));
	lock_drop(&hub_lock);
}

static const struct outlet_ops shm_outlet_ops = {
	.state = state,
	.send = send_datagrams,
	.bypass = bypass,
	.recall = recall,
	.close = close_outlet,
};

static enum reason call(struct shm_outlet *outlet)
{
	const struct shm_claim claim = { outlet->flow.local, outlet->flow.remote };
	struct handshake *handshake = &outlet->handshake;
	const struct name name = name_of_inlet(handshake->owner.cookie);
	const int fd = unix_socket();
	int error;

	if (fd >= 0 && unix_connect(fd, &name) < 0)
		return REASON_NO_ANSWER;
	error = ownfd_open(&handshake->connection, fd);
	if (!error)
		error = hub_add(&outlet->entry);
	if (error)
		return reason_of_shortage(error);
	if (!owner_is_behind(&handshake->owner, handshake->connection))
		return REASON_PEER_UNVERIFIED;
	if (sys_call(SYS_sendto, handshake->connection, &claim, sizeof(claim),
		     MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0) < 0)
		return REASON_NO_ANSWER;
	return handshake_greet(handshake);
}

static enum reason add_outlet(const struct outlet_request *request, const struct owner *receiver,
			      struct outlet **result)
{
	struct shm_outlet *outlet;
	enum reason reason;

	if (pending_count >= config.upgrade.max_offers)
		return REASON_TOO_MANY_OFFERS;
	outlet = pool_alloc(&outlet_pool);
	if (!outlet)
		return REASON_NO_MEMORY;
	*outlet = (struct shm_outlet){
		.outlet = { &shm_outlet_ops, PATH_SHM },
		.source_fd = request->fd,
		.flow = request->flow,
		.handshake = { .kind = &handshake_for_outlet,
			       .connection = -1,
			       .owner = *receiver,
			       .own_cookie = request->cookie },
		.entry = { &outlet->handshake.connection, EPOLLIN, advance },
		.expires = clock_coarse() + LOOKUP_LIFETIME,
		.outcome = REASON_OFFERED,
	};
	list_append(&outlets, &outlet->node);
	pending_count++;
	reason = call(outlet);
	if (reason == REASON_OFFERED) {
		*result = &outlet->outlet;
	} else {
		conclude(outlet, reason);
		destroy(outlet);
	}
	return reason;
}

static enum reason look_up(const struct outlet_request *request, struct outlet **result)
{
	struct owner receiver;
	const int error =
		owner_find_receiver(&receiver, &request->flow.local, &request->flow.remote);
	enum reason reason;

	if (error)
		return error == -ENOENT ? REASON_NO_ANSWER : reason_of_shortage(error);
	lock_take(&hub_lock);
	reason = add_outlet(request, &receiver, result);
	lock_drop(&hub_lock);
	return reason;
}

void shm_outlets_forget(void)
{
	list_for_each_safe(node, &outlets) {
		struct shm_outlet *outlet = container_of(node, struct shm_outlet, node);

		if (outlet->lane)
			lane_free(outlet->lane);
		liveness_unmap(outlet->liveness);
		pool_free(&outlet_pool, outlet);
	}
	list_init(&outlets);
	pending_count = 0;
}

const struct datagram_transport shm_datagram_transport = { shm_inlet_open, look_up };
