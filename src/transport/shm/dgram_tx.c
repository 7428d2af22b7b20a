/* The sending end of datagrams over shared memory. All but the ring is guarded by reactor_lock. */
#include <errno.h>
#include <sched.h>
#include <sys/epoll.h>

#include "base/at_fork.h"
#include "base/envelope.h"
#include "base/netlink.h"
#include "base/ownfd.h"
#include "base/pool.h"
#include "base/sys.h"
#include "base/unix.h"
#include "ring/memory.h"
#include "ring/throttle.h"
#include "session/liveness.h"
#include "transport/shm/datagram.h"
#include "transport/shm/group.h"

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
/* The coarse clock may lag by a tick or two. */
#define RENEW_INTERVAL (DATAGRAM_LEASE - 20 * MILLISECOND)
/* Further channels are renewed by their sends. */
#define LEASES_PER_BEAT 64
#define REQUEUE_NAP (50 * MICROSECOND)
/* However a reader moves the head, it holds up no send for longer. */
#define REQUEUE_LIMIT SECOND

struct shm_tx {
	struct tx_channel tx;
	struct dgram_ring *ring;
	_Atomic uint64_t renewed; /* by the wall clock, which each datagram needs anyway */
	const _Atomic uint32_t *liveness;
	uint32_t told_epoch, known_doubts;
	struct session *session;
	struct session_client client;
	struct throttle throttle;
	struct socket_stats *const *stats;
	uint64_t stalled; /* time spent waiting since the reader last took anything */
	uint64_t next_yield, next_look;
	uint64_t run_start; /* where the first datagram after the kernel's lies */
	int source_fd;

	struct list node;
	struct flow flow;
	int interface; /* that has the destination */
	uint8_t hop_limit;
	struct handshake handshake;
	struct reactor_fd entry;
	bool admitted;
	uint64_t expires;
	_Atomic enum reason outcome;
};

static struct pool tx_pool = POOL_INIT(struct shm_tx);
static struct list tx_channels = LIST_INIT(tx_channels);
static uint32_t pending_count;

static struct shm_tx *shm_of(struct tx_channel *tx)
{
	return container_of(tx, struct shm_tx, tx);
}

static void woken(struct session_client *client)
{
	(void)client;
}

static void orphaned(struct session_client *client)
{
	dgram_ring_close(container_of(client, struct shm_tx, client)->ring);
}

static int attach(struct handshake *handshake, struct session *session, enum shm_side side,
		  int memory_fd, uint32_t size)
{
	struct shm_tx *tx = container_of(handshake, struct shm_tx, handshake);

	(void)side;
	tx->ring = dgram_ring_memory_size(size) <= memory_allowance()
			   ? dgram_ring_create(memory_fd, size)
			   : NULL;
	if (!tx->ring)
		return -ENOMEM;
	store_relaxed(&tx->ring->control->source_fd, tx->source_fd);
	tx->session = session;
	tx->client = (struct session_client){ .woken = woken, .orphaned = orphaned };
	session_join(session, &tx->client);
	return 0;
}

static const struct handshake_kind handshake_for_tx = { dgram_ring_memory_size, attach,
							DGRAM_RING_MAX_SIZE };

static enum reason hear_verdict(struct shm_tx *tx)
{
	static const enum reason reasons[] = {
		[SHM_ADMITTED] = REASON_NONE,	       [SHM_NOT_YET] = REASON_NO_ANSWER,
		[SHM_REFUSED] = REASON_PEER_SEALED,    [SHM_UNVERIFIED] = REASON_PEER_UNVERIFIED,
		[SHM_CROWDED] = REASON_TOO_MANY_PEERS,
	};
	uint32_t verdict = 0;
	int liveness = -1;
	struct unix_message message = { &verdict, sizeof(verdict), &liveness, 1, false, NULL };
	const long size = unix_receive(tx->handshake.connection, &message);

	if (size <= 0)
		return size == -EAGAIN ? REASON_OFFERED : REASON_NO_ANSWER;
	tx->liveness = liveness_map(liveness);
	if (liveness >= 0)
		sys_close(liveness);
	if (size != sizeof(verdict) || verdict >= ARRAY_SIZE(reasons))
		return REASON_PROTOCOL;
	if (message.truncated || !tx->liveness)
		return message.truncated ? REASON_NO_DESCRIPTORS : REASON_NO_MEMORY;
	tx->admitted = verdict == SHM_ADMITTED;
	return reasons[verdict];
}

static void conclude(struct shm_tx *tx, enum reason outcome)
{
	if (outcome == REASON_OFFERED || tx->outcome != REASON_OFFERED)
		return;
	reactor_remove(&tx->entry);
	ownfd_close(&tx->handshake.connection);
	pending_count--;
	tx->outcome = outcome;
}

static void advance(struct reactor_fd *entry, uint32_t events)
{
	struct shm_tx *tx = container_of(entry, struct shm_tx, entry);
	enum reason reason;

	(void)events;
	if (tx->outcome != REASON_OFFERED)
		return;
	reason = tx->admitted ? REASON_NONE : hear_verdict(tx);
	conclude(tx, reason ? reason : handshake_finish(&tx->handshake));
}

static bool reaches_receiver(const struct shm_tx *tx)
{
	struct owner owner;

	return !owner_find_receiver(&owner, &tx->flow.local, &tx->flow.remote, tx->interface) &&
	       owner.cookie == tx->handshake.owner.cookie;
}

static bool has_hung_up(const struct shm_tx *tx)
{
	return sys_poll_one(tx->session->wake_socket, POLLRDHUP);
}

/*
 * Finds a receiver that has lost the flow. Its liveness word may be marked for just one thread's
 * end, so that only has each send come here.
 */
static void renew_lease(struct shm_tx *tx)
{
	const uint64_t now = clock_read(CLOCK_REALTIME_COARSE);

	if (!reaches_receiver(tx) || has_hung_up(tx))
		dgram_ring_close(tx->ring);
	store_relaxed(&tx->renewed, now);
}

static NOINLINE void renew(struct shm_tx *tx)
{
	tx->known_doubts = load_acquire(&tx->ring->control->doubts);
	renew_lease(tx);
}

void shm_renew_leases(void)
{
	int left = LEASES_PER_BEAT;

	lock_take(&reactor_lock);
	list_for_each(node, &tx_channels) {
		struct shm_tx *tx = container_of(node, struct shm_tx, node);

		if (!tx->outcome && dgram_ring_is_open(tx->ring) && left-- > 0)
			renew_lease(tx);
	}
	lock_drop(&reactor_lock);
}

/* Lets the receiver finish moving the ring to the kernel, for as long as it gets on with it. */
static void await_requeue(const struct shm_tx *tx)
{
	const struct dgram_ring *ring = tx->ring;
	uint64_t head = 0, waited = 0, moved = 0;

	while (atomic_load(&ring->control->requeuing) &&
	       !(liveness_is_lost(tx->liveness) && has_hung_up(tx)) &&
	       waited - moved < READER_PATIENCE && waited < REQUEUE_LIMIT) {
		if (head != load_relaxed(&ring->control->head))
			moved = waited;
		head = load_relaxed(&ring->control->head);
		sys_sleep(REQUEUE_NAP);
		waited += REQUEUE_NAP;
	}
}

static enum reason state(struct tx_channel *base)
{
	struct shm_tx *tx = shm_of(base);
	struct dgram_ring_control *control;

	if (tx->outcome == REASON_OFFERED) {
		/* Answers are taken in their order, since a later one may rely on an earlier. */
		reactor_poll();
		lock_take(&reactor_lock);
		if (clock_coarse() >= tx->expires)
			conclude(tx, REASON_NO_ANSWER);
		lock_drop(&reactor_lock);
	}
	if (tx->outcome)
		return tx->outcome;
	if (!dgram_ring_is_open(tx->ring)) {
		await_requeue(tx);
		return REASON_PEER_LEFT;
	}
	control = tx->ring->control;
	/* Until then the reader could not tell which came first. */
	if (load_relaxed(&control->bypassed) && !dgram_ring_is_empty(tx->ring))
		return REASON_OFFERED;
	store_relaxed(&control->bypassed, 0);
	return REASON_NONE;
}

/* Going by the last look. One send may always be queued, so that the two ends copy at once. */
static ALWAYS_INLINE bool reader_lags(const struct dgram_ring *ring, size_t size)
{
	const uint64_t queued = ring->position - ring->known_head;

	return unlikely(queued > load_relaxed(&ring->control->lag)) &&
	       queued > dgram_ring_record_size(ring, size + size / 8);
}

static bool reader_still_lags(struct shm_tx *tx, size_t size)
{
	struct dgram_ring *ring = tx->ring;
	const uint64_t head = load_acquire(&ring->control->head);
	const uint32_t record_size = dgram_ring_record_size(ring, size);

	if (head != ring->known_head) {
		throttle_earn(&tx->throttle, (head - ring->known_head) / record_size);
		tx->stalled = 0;
		ring->known_head = head;
	}
	return reader_lags(ring, size);
}

static uint64_t spin_until(uint64_t end)
{
	uint64_t now;

	while ((now = clock_now()) < end)
		cpu_relax();
	return now;
}

static bool lags_after_look(struct shm_tx *tx, size_t size)
{
	const struct dgram_ring *ring = tx->ring;
	const uint64_t head = ring->known_head, now = spin_until(tx->next_look);
	const bool lags = reader_still_lags(tx, size);

	/* With so much queued the reader cannot run dry meanwhile. */
	if (ring->known_head != head &&
	    ring->position - ring->known_head > load_relaxed(&ring->control->lag) / 2)
		tx->next_look = now + FLOOD_LOOK_INTERVAL;
	return lags;
}

static void count_stall(const struct shm_tx *tx, uint64_t duration)
{
	if (tx->stats)
		stats_count_stall(*tx->stats, duration);
}

static NOINLINE void hold_back(struct shm_tx *tx, size_t size, uint32_t cpu)
{
	uint64_t start, now;

	if (!lags_after_look(tx, size) || tx->stalled >= READER_PATIENCE)
		return;
	now = start = clock_now();
	/* A reader that waits by yielding gets no wake-up that would put it ahead of this thread.
	 */
	if (load_relaxed(&tx->ring->control->reader_cpu) == cpu && start >= tx->next_yield) {
		sys_call(SYS_sched_yield);
		if (!reader_still_lags(tx, size)) {
			count_stall(tx, clock_now() - start);
			return;
		}
		tx->next_yield = clock_now() + YIELD_PAUSE;
	}
	do {
		now = spin_until(now + LOOK_INTERVAL);
		/* Not by the clock, which also runs while neither end has a CPU. */
		tx->stalled += LOOK_INTERVAL;
	} while (reader_still_lags(tx, size) && throttle_holds(&tx->throttle, size, now - start));
	throttle_charge(&tx->throttle, size, now - start);
	count_stall(tx, now - start);
}

static size_t send_datagrams(struct tx_channel *base, const struct datagram *datagrams,
			     size_t count)
{
	struct shm_tx *tx = shm_of(base);
	struct dgram_ring *ring = tx->ring;
	const uint64_t now = clock_read(
		load_relaxed(&ring->control->wants_times) ? CLOCK_REALTIME : CLOCK_REALTIME_COARSE);
	const uint32_t cpu = (uint32_t)sched_getcpu();
	bool has_repeated = false;

	/* Publishing needs this line; fetching it now overlaps that with the copy. */
	prefetch_for_write(&ring->control->tail);
	if (unlikely(now - load_relaxed(&tx->renewed) >= RENEW_INTERVAL ||
		     liveness_is_lost(tx->liveness) ||
		     load_relaxed(&ring->control->doubts) != tx->known_doubts))
		renew(tx);
	if (unlikely(load_relaxed(&ring->control->writer_cpu) != cpu))
		store_relaxed(&ring->control->writer_cpu, cpu);
	for (size_t put = 0, taken = 0, size = 0; put < count;) {
		int must_wake;

		/* Segments are published together, and held back as the one send that they were. */
		size = datagrams[put].size + (datagrams[put].flags & DATAGRAM_JOINED ? size : 0);
		dgram_ring_put(ring, NULL, &datagrams[put++], now);
		if (unlikely(datagrams->flags & DATAGRAM_AFTER_KERNEL) && put == 1)
			tx->run_start = ring->published;
		if (put < count &&
		    (datagrams[put].flags & DATAGRAM_JOINED || !reader_lags(ring, size)))
			continue;
		ring_tell_epoch(&ring->control->writer_epoch, &tx->told_epoch);
		must_wake = dgram_ring_publish(ring);
		/* Only once, since the reader could keep asking for that. */
		if (unlikely(must_wake == -EAGAIN) && !has_repeated) {
			has_repeated = true;
			put = taken;
			continue;
		}
		if (unlikely(must_wake < 0))
			return taken;
		if (unlikely(must_wake))
			session_wake(tx->session, load_relaxed(&ring->control->slot));
		if (reader_lags(ring, size))
			hold_back(tx, size, cpu);
		taken = put;
	}
	if (this_thread.has_sent && datagrams->size <= SMALL_WRITE) {
		/* With its header, even the smallest record is likely to reach into two lines. */
		prefetch_for_write(ring->data +
				   dgram_ring_offset(ring, ring->position + WRITE_AHEAD));
		prefetch_for_write(ring->data +
				   dgram_ring_offset(ring, ring->position + WRITE_AHEAD + 64));
	}
	this_thread.has_sent = true;
	return count;
}

static void bypass(struct tx_channel *base)
{
	const struct shm_tx *tx = shm_of(base);

	if (tx->outcome)
		return;
	atomic_store(&tx->ring->control->bypassed, 1);
	await_requeue(tx);
}

static void recall(struct tx_channel *base, int fd)
{
	struct shm_tx *tx = shm_of(base);
	struct dgram_ring *ring = tx->ring;
	uint64_t position = tx->run_start;

	if (tx->outcome || ring->published - position - 1 >= ring->size ||
	    !dgram_ring_is_open(ring) || load_relaxed(&ring->control->head) != position ||
	    !reaches_receiver(tx))
		return;
	/* The ring will look empty while it is still read, and nobody trims one with this mark. */
	atomic_fetch_or(&ring->control->tail, DGRAM_RING_TRIMMED);
	if (!atomic_compare_exchange_strong(&ring->control->head, &position, ring->published))
		return;
	while (position < ring->published) {
		struct dgram_ring_record record;
		struct iovec parts[2];

		dgram_ring_read(ring, position, &record, sizeof(record));
		dgram_ring_locate(ring, position + sizeof(record), record.size, parts);
		envelope_send(&(struct envelope){ .flow = tx->flow,
						  .traffic_class = record.traffic_class,
						  .hop_limit = tx->hop_limit },
			      fd, parts, 2);
		position += dgram_ring_record_size(ring, record.size);
	}
}

static bool trim(struct tx_channel *base)
{
	const struct shm_tx *tx = shm_of(base);

	return tx->outcome || dgram_ring_trim(tx->ring);
}

static void destroy(struct shm_tx *tx)
{
	/* An answer that is already here is taken, so that the receiver sees us leave. */
	advance(&tx->entry, 0);
	conclude(tx, REASON_PEER_LEFT);
	if (tx->ring) {
		if (dgram_ring_close(tx->ring) & RING_ARMED)
			session_wake(tx->session, load_relaxed(&tx->ring->control->slot));
		session_leave(tx->session, &tx->client);
		dgram_ring_free(tx->ring);
	}
	liveness_unmap(tx->liveness);
	list_remove(&tx->node);
	pool_free(&tx_pool, tx);
}

static void close_tx(struct tx_channel *base)
{
	lock_take(&reactor_lock);
	destroy(shm_of(base));
	lock_drop(&reactor_lock);
}

static const struct tx_channel_ops shm_tx_ops = {
	.state = state,
	.send = send_datagrams,
	.bypass = bypass,
	.recall = recall,
	.trim = trim,
	.close = close_tx,
};

static enum reason call(struct shm_tx *tx)
{
	const struct shm_claim claim = { tx->flow.local, tx->flow.remote, tx->hop_limit };
	struct handshake *handshake = &tx->handshake;
	const struct name name = name_of_rx(handshake->owner.cookie);
	const int fd = unix_socket();
	int error;

	if (fd >= 0 && unix_connect(fd, &name) < 0)
		return REASON_NO_ANSWER;
	error = ownfd_open(&handshake->connection, fd);
	if (!error)
		error = reactor_add(&tx->entry);
	if (error)
		return reason_of_shortage(error);
	if (!owner_is_behind(&handshake->owner, handshake->connection))
		return REASON_PEER_UNVERIFIED;
	if (sys_call(SYS_sendto, handshake->connection, &claim, sizeof(claim),
		     MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0) < 0)
		return REASON_NO_ANSWER;
	return handshake_greet(handshake);
}

static enum reason add_tx(const struct tx_channel_request *request, const struct owner *receiver,
			  int interface, struct tx_channel **result)
{
	struct shm_tx *tx;
	enum reason reason;

	if (pending_count >= config.upgrade.max_offers)
		return REASON_TOO_MANY_OFFERS;
	tx = pool_alloc(&tx_pool);
	if (!tx)
		return REASON_NO_MEMORY;
	*tx = (struct shm_tx){
		.tx = { &shm_tx_ops },
		.source_fd = *request->fd,
		.stats = request->stats,
		.flow = request->flow,
		.interface = interface,
		.hop_limit = request->hop_limit,
		.handshake = { .kind = &handshake_for_tx,
			       .connection = -1,
			       .owner = *receiver,
			       .own_cookie = request->cookie },
		.entry = { &tx->handshake.connection, EPOLLIN, advance },
		.expires = clock_coarse() + LOOKUP_LIFETIME,
		.outcome = REASON_OFFERED,
	};
	list_append(&tx_channels, &tx->node);
	pending_count++;
	reason = call(tx);
	if (reason == REASON_OFFERED) {
		*result = &tx->tx;
	} else {
		conclude(tx, reason);
		destroy(tx);
	}
	return reason;
}

static enum reason look_up_unicast(const struct tx_channel_request *request,
				   struct tx_channel **result)
{
	const struct flow *flow = &request->flow;
	const int interface = interface_of_address(&flow->remote);
	struct owner receiver;
	const int error = owner_find_receiver(&receiver, &flow->local, &flow->remote, interface);
	enum reason reason;

	if (error && owner_lacks_diag(IPPROTO_UDP))
		return REASON_NO_UDP_DIAG;
	if (error)
		return error == -ENOENT ? REASON_NO_RECEIVER : reason_of_shortage(error);
	lock_take(&reactor_lock);
	reason = add_tx(request, &receiver, interface, result);
	lock_drop(&reactor_lock);
	return reason;
}

enum reason shm_look_up(const struct tx_channel_request *request, struct tx_channel **result)
{
	return endpoint_is_multicast(&request->flow.remote) ? shm_publish(request, result)
							    : look_up_unicast(request, result);
}

static void reset_in_child(void)
{
	list_for_each_safe(node, &tx_channels) {
		struct shm_tx *tx = container_of(node, struct shm_tx, node);

		if (tx->ring)
			dgram_ring_free(tx->ring);
		liveness_unmap(tx->liveness);
		pool_free(&tx_pool, tx);
	}
	list_init(&tx_channels);
	pending_count = 0;
}
AT_FORK(reset_in_child);
