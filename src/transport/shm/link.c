#include "transport/shm/link.h"

#include <errno.h>
#include <netinet/tcp.h>

#include "base/clock.h"
#include "base/pool.h"
#include "base/sys.h"
#include "base/thread.h"
#include "ring/resident.h"

/* How long the host keeps a link that its guest has not mapped. */
#define GUEST_TIMEOUT SECOND
/* The peer can keep changing a tail word, which must not hold a thread for ever. */
#define SWAP_ATTEMPTS 64

struct shm_link {
	struct link link;
	struct session *session;
	uint32_t told_epoch;
	bool stamped_last;
	bool paused; /* this end made the ring welcome, which the reader may not have seen */
	struct session_client client;
	struct ring_slot slot;
	enum shm_side side;
	uint64_t created;
};

static struct pool link_pool = POOL_INIT(struct shm_link);

static struct shm_link *shm_of(struct link *link)
{
	return container_of(link, struct shm_link, link);
}

static struct shm_link_header *header_of(const struct link *link)
{
	return link->mapping;
}

static void wake_peer(struct link *link)
{
	struct shm_link *shm = shm_of(link);

	session_wake(shm->session, load_relaxed(&header_of(link)->end[!shm->side].slot));
}

static void wake_writer(struct link *link)
{
	_Atomic uint32_t *armed = &link->rx.control->writer_armed;

	if (atomic_load(armed) && atomic_exchange(armed, 0))
		wake_peer(link);
}

static void welcome(struct link *link)
{
	atomic_fetch_or(&link->rx.control->tail, RING_WELCOME);
}

static void consumed(struct link *link, uint64_t old_head)
{
	const struct ring *ring = &link->rx;
	const struct ring_control *control = ring->control;

	(void)old_head;
	/* The writer sees the new head, or this sees that it has armed. */
	atomic_thread_fence(memory_order_seq_cst);
	if (load_relaxed(&control->writer_armed) &&
	    ring_position(load_relaxed(&control->tail)) - load_relaxed(&control->head) <=
		    ring->size - ring_wake_room(ring))
		wake_writer(link);
}

static void seal_rx(struct link *link)
{
	if (ring_close(&link->rx) & RING_OPEN)
		wake_writer(link);
}

static ssize_t settle_rx(struct link *link, int fd)
{
	(void)fd;
	link->rx_unsettled = false;
	return 0;
}

static void seal_tx(struct link *link)
{
	const uint64_t tail = load_relaxed(&link->tx.control->tail);

	if (tail & RING_OPEN)
		ring_stamp(link->tx.control, ring_position(tail), 0);
	if (ring_close(&link->tx) & RING_ARMED)
		wake_peer(link);
}

static void pause_tx(struct link *link)
{
	struct ring_control *control = link->tx.control;
	uint64_t tail = atomic_load(&control->tail);

	shm_of(link)->paused = tail & RING_OPEN &&
			       ring_position(tail) == atomic_load(&control->head) &&
			       atomic_compare_exchange_strong(&control->tail, &tail,
							      (tail & ~RING_OPEN) | RING_WELCOME);
	if (!shm_of(link)->paused)
		seal_tx(link);
}

static bool open_tx(struct link *link, uint64_t kernel_start)
{
	struct ring_control *control = link->tx.control;
	uint64_t tail = load_acquire(&control->tail);
	const bool was_paused = shm_of(link)->paused;

	shm_of(link)->paused = false;
	/* Such a reader would go on with the ring, past what the kernel has carried meanwhile. */
	if (was_paused && kernel_start != load_relaxed(&control->kernel_start)) {
		seal_tx(link);
		return false;
	}
	/* While the ring is welcome the reader has no use for the last round's value. */
	if (!(tail & RING_WELCOME))
		return false;
	store_relaxed(&control->kernel_start, kernel_start);
	for (int attempt = 0; attempt < SWAP_ATTEMPTS && tail & RING_WELCOME; attempt++)
		if (atomic_compare_exchange_strong(&control->tail, &tail,
						   (tail & ~RING_WELCOME) | RING_OPEN))
			return true;
	return false;
}

static int commit(struct link *link, size_t size)
{
	struct shm_link *shm = shm_of(link);
	/* While the tail's line is on its way. Afterwards the reader could take it back meanwhile.
	 */
	const uint64_t now = unlikely(shm->stamped_last) ? clock_wall() : 0;
	_Atomic uint64_t *word = &link->tx.control->tail;
	uint64_t tail = load_relaxed(word);
	const bool is_marked = ring_mark(link->tx.control, ring_position(tail) + size);

	shm->stamped_last = ring_stamp(link->tx.control, ring_position(tail), now);
	ring_tell_epoch(&link->tx.control->writer_epoch, &shm->told_epoch);
	for (int attempt = 0; attempt < SWAP_ATTEMPTS && likely(tail & RING_OPEN); attempt++) {
		/* Publishes the bytes, and learns in the same step whether the reader sleeps. */
		if (likely(atomic_compare_exchange_strong(
			    word, &tail, ring_advance(tail, size) & ~RING_ARMED))) {
			if (unlikely(tail & RING_ARMED))
				wake_peer(link);
			return 0;
		}
	}
	link->tx.control->mark_count -= is_marked;
	if (tail & RING_OPEN)
		seal_tx(link);
	return -EPIPE;
}

static uint8_t state_of(int fd)
{
	uint8_t state = TCP_ESTABLISHED;

	sys_getsockopt(fd, IPPROTO_TCP, TCP_INFO, &state, sizeof(state));
	return state;
}

/*
 * The reader vanished without sealing. What it left unread goes to the kernel, which then resets
 * the connection as usual, or delivers it if another program has the socket now.
 */
static int settle_tx(struct link *link, int fd)
{
	const struct ring *ring = &link->tx;
	const uint64_t end = ring_position(load_acquire(&ring->control->tail));
	uint64_t head = load_acquire(&ring->control->head);

	link_judge_fin(link, fd);
	/* After a reset a send would only use up the error, which is the application's. */
	while (end != head && end - head <= ring->size && state_of(fd) != TCP_CLOSE) {
		const size_t offset = ring_offset(ring, head);
		const long sent = sys_call(SYS_sendto, fd, ring->data + offset,
					   min_size(end - head, ring->size - offset),
					   MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);

		if (sent == -EAGAIN)
			return -EAGAIN;
		if (sent == -ECONNRESET)
			link->abandoned = true;
		if (sent <= 0)
			break;
		head += (uint64_t)sent;
		store_release(&ring->control->head, head);
	}
	link->tx_unsettled = false;
	return 0;
}

static void end_link(struct link *link, enum reason reason)
{
	ring_close(&link->rx);
	ring_close(&link->tx);
	link->ended = (uint8_t)reason;
	wait_queue_wake(link->waiters);
}

static void tend(struct link *link, int fd)
{
	const struct shm_link *shm = shm_of(link);
	_Atomic uint32_t *presence = &header_of(link)->end[!shm->side].presence;
	uint32_t seen = atomic_load(presence);

	if (link->tx_unsettled)
		settle_tx(link, fd);
	if (!link->ended && seen != SHM_PRESENT && seen != SHM_ABSENT)
		end_link(link, REASON_PEER_LEFT);
	else if (!link->ended && seen == SHM_ABSENT &&
		 clock_coarse() - shm->created > GUEST_TIMEOUT &&
		 atomic_compare_exchange_strong(presence, &seen, SHM_LEFT))
		end_link(link, REASON_PEER_SEALED);
	if (link->ended == REASON_PEER_LEFT)
		link_judge_fin(link, fd);
	link->awaits_reader =
		link->ended == REASON_PEER_LEFT && !link->abandoned && link_has_unread(link);
}

void shm_link_destroy(struct link *link)
{
	struct shm_link *shm = shm_of(link);

	seal_rx(link);
	seal_tx(link);
	atomic_store(&header_of(link)->end[shm->side].presence, SHM_LEFT);
	ring_slot_release(&shm->slot, shm->side, !link->is_outlived);
	session_leave(shm->session, &shm->client);
	pool_free(&link_pool, shm);
}

static void close_link(struct link *link)
{
	lock_take(&reactor_lock);
	shm_link_destroy(link);
	lock_drop(&reactor_lock);
}

static const struct link_ops shm_link_ops = {
	.welcome = welcome,
	.consumed = consumed,
	.seal_rx = seal_rx,
	.kernel_readable = link_judge_fin,
	.settle_rx = settle_rx,
	.open = open_tx,
	.commit = commit,
	.seal_tx = seal_tx,
	.pause_tx = pause_tx,
	.settle_tx = settle_tx,
	.tend = tend,
	.close = close_link,
};

static void woken(struct session_client *client)
{
	wait_queue_wake(container_of(client, struct shm_link, client)->link.waiters);
}

static void orphaned(struct session_client *client)
{
	struct link *link = &container_of(client, struct shm_link, client)->link;

	if (atomic_load(&link->tx.control->tail) & RING_OPEN)
		link->tx_unsettled = true;
	end_link(link, REASON_PEER_LEFT);
}

static struct ring ring_written_by(struct shm_link_header *header, enum shm_side side,
				   uint32_t size)
{
	return (struct ring){ &header->written_by[side],
			      (uint8_t *)header + SHM_HEADER_SIZE + (size_t)side * size, size };
}

void shm_link_decline(const struct ring_slot *slot, enum shm_side side)
{
	atomic_store(&slot->header->end[side].presence, SHM_LEFT);
	ring_slot_release(slot, side, true);
}

struct link *shm_link_create(struct session *session, const struct ring_slot *slot,
			     enum shm_side side, struct wait_queue *waiters)
{
	struct shm_link_header *header = slot->header;
	const uint32_t ring_size = slot->ring_size;
	struct shm_link *shm = pool_alloc(&link_pool);
	uint32_t absent = SHM_ABSENT;

	if (!shm) {
		shm_link_decline(slot, side);
		return NULL;
	}
	*shm = (struct shm_link){
		.link = { .ops = &shm_link_ops,
			  .rx = ring_written_by(header, !side, ring_size),
			  .tx = ring_written_by(header, side, ring_size),
			  .shared_tx = &header->written_by[side],
			  .path = PATH_SHM,
			  .waiters = waiters,
			  .is_pageable = true,
			  .is_resident = resident_covers(header),
			  .own_cpu = &header->end[side].cpu,
			  .peer_cpu = &header->end[!side].cpu,
			  .mapping = header,
			  .block = slot->block },
		.slot = *slot,
		.session = session,
		.client = { .woken = woken, .orphaned = orphaned },
		.side = side,
		.created = clock_coarse(),
	};
	/*
	 * A writer waits only on a ring that is nearly full. If it filled unseen, the reader has
	 * more to read and will call then.
	 */
	shm->link.quiet_backlog = ring_wake_room(&shm->link.rx);
	session_join(session, &shm->client);
	store_relaxed(&header->end[side].cpu, RING_NO_CPU);
	store_relaxed(&header->end[side].slot, shm->client.slot);
	if (!atomic_compare_exchange_strong(&header->end[side].presence, &absent, SHM_PRESENT))
		shm->link.ended = REASON_PEER_SEALED;
	return &shm->link;
}
