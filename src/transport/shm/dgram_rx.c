/* The receiving end of datagrams over shared memory. Its state is guarded by reactor_lock. */
#include <errno.h>
#include <sys/epoll.h>

#include "base/netlink.h"
#include "base/ownfd.h"
#include "base/pool.h"
#include "base/sys.h"
#include "base/unix.h"
#include "ring/memory.h"
#include "session/liveness.h"
#include "transport/shm/datagram.h"

/* Callers that have not said everything yet. The oldest makes way for a new one. */
#define MAX_CALLERS 16
#define BACKLOG 128
/* A sender could give up its port and go on writing in that port's name. */
#define VERIFY_INTERVAL SECOND

struct shm_rx {
	struct rx_channel rx;
	struct sink *sink;
	uint64_t cookie;
	int listener;
	struct reactor_fd entry;
	struct list callers, senders;
	uint32_t caller_count;
	enum reason ended;
};

/* A caller until it has a ring. */
struct sender {
	struct list node;
	struct shm_rx *rx;
	struct handshake handshake;
	struct reactor_fd entry;
	struct flow flow;
	uint8_t hop_limit;
	bool admitted;
	uint64_t verified;
	struct dgram_ring *ring;
	struct session *session;
	struct session_client client;
};

static struct pool rx_pool = POOL_INIT(struct shm_rx);
static struct pool sender_pool = POOL_INIT(struct sender);

static struct shm_rx *shm_of(struct rx_channel *rx)
{
	return container_of(rx, struct shm_rx, rx);
}

static void hang_up(struct sender *sender)
{
	if (sender->handshake.connection < 0)
		return;
	reactor_remove(&sender->entry);
	ownfd_close(&sender->handshake.connection);
	sender->rx->caller_count--;
}

/* The ring stays with the socket, which reads what is left in it. */
static void dismiss(struct sender *sender)
{
	hang_up(sender);
	if (sender->ring) {
		dgram_ring_close(sender->ring);
		sender->ring->release = NULL;
		session_leave(sender->session, &sender->client);
	}
	list_remove(&sender->node);
	pool_free(&sender_pool, sender);
}

static void release_ring(struct dgram_ring *ring)
{
	lock_take(&reactor_lock);
	dismiss(ring->owner);
	lock_drop(&reactor_lock);
}

static void woken(struct session_client *client)
{
	wait_queue_wake(container_of(client, struct sender, client)->rx->sink->waiters);
}

static void orphaned(struct session_client *client)
{
	dgram_ring_close(container_of(client, struct sender, client)->ring);
	woken(client);
}

static void close_earlier_rings(const struct shm_rx *rx, const struct flow *flow)
{
	list_for_each(node, &rx->senders) {
		const struct sender *sender = container_of(node, struct sender, node);

		if (!memcmp(&sender->flow, flow, sizeof(*flow)))
			dgram_ring_close(sender->ring);
	}
}

static int attach(struct handshake *handshake, struct session *session, enum shm_side side,
		  int memory_fd, uint32_t size)
{
	struct sender *sender = container_of(handshake, struct sender, handshake);
	struct shm_rx *rx = sender->rx;
	struct dgram_ring *ring = dgram_ring_memory_size(size) <= memory_allowance()
					  ? dgram_ring_create(memory_fd, size)
					  : NULL;
	struct ucred writer = { 0 };

	(void)side;
	if (!ring)
		return -ENOMEM;
	ring->prefix.answerer = sender->flow.local;
	ring->prefix.arrival.flow = sender->flow;
	ring->prefix.arrival.interface = interface_of_address(&sender->flow.local);
	ring->prefix.arrival.hop_limit = sender->hop_limit;
	sys_getsockopt(handshake->connection, SOL_SOCKET, SO_PEERCRED, &writer, sizeof(writer));
	ring->source_pid = writer.pid;
	ring->source_cookie = handshake->owner.cookie;
	ring->release = release_ring;
	ring->owner = sender;
	dgram_ring_open(ring, load_relaxed(&rx->sink->capacity));
	if (!rx->sink->attach(rx->sink, ring)) {
		ring->release = NULL;
		dgram_ring_free(ring);
		return -ENOMEM;
	}
	close_earlier_rings(rx, &sender->flow);
	sender->ring = ring;
	sender->session = session;
	sender->client = (struct session_client){ .woken = woken, .orphaned = orphaned };
	session_join(session, &sender->client);
	store_relaxed(&ring->control->slot, sender->client.slot);
	list_remove(&sender->node);
	list_append(&rx->senders, &sender->node);
	return 0;
}

static const struct handshake_kind handshake_for_rx = { dgram_ring_memory_size, attach,
							DGRAM_RING_MAX_SIZE };

/* The socket that has the flow's source is the one that a reply would reach. */
static bool find_source(struct owner *owner, const struct flow *flow)
{
	const int interface = interface_of_address(&flow->remote);

	return endpoint_is_ipv4(&flow->local) == endpoint_is_ipv4(&flow->remote) && interface &&
	       interface_of_address(&flow->local) &&
	       !owner_find_receiver(owner, &flow->local, &flow->remote, interface);
}

static enum shm_verdict judge(struct sender *sender)
{
	struct handshake *handshake = &sender->handshake;
	struct sink *sink = sender->rx->sink;

	if (!find_source(&handshake->owner, &sender->flow) ||
	    !owner_is_behind(&handshake->owner, handshake->connection))
		return SHM_UNVERIFIED;
	if (!sink->attach(sink, NULL))
		return SHM_CROWDED;
	switch (sink->admits(sink, &sender->flow)) {
	case REASON_NONE:
		return SHM_ADMITTED;
	case REASON_YOUNG:
		return SHM_NOT_YET;
	default:
		return SHM_REFUSED;
	}
}

static enum reason hear_claim(struct sender *sender)
{
	struct handshake *handshake = &sender->handshake;
	struct shm_claim claim;
	const long size = sys_call(SYS_recvfrom, handshake->connection, &claim, sizeof(claim),
				   MSG_DONTWAIT, NULL, NULL);
	uint32_t verdict;
	int liveness;

	if (size != sizeof(claim))
		return size == -EAGAIN ? REASON_OFFERED : REASON_PROTOCOL;
	sender->flow = (struct flow){ claim.destination, claim.source };
	sender->hop_limit = (uint8_t)claim.hop_limit;
	verdict = judge(sender);
	liveness = verdict == SHM_ADMITTED ? liveness_hold() : -EOPNOTSUPP;
	if (liveness < 0 && liveness != -EOPNOTSUPP)
		verdict = SHM_REFUSED;
	unix_send(handshake->connection,
		  &(struct unix_message){ &verdict, sizeof(verdict), &liveness, liveness >= 0,
					  false, NULL });
	sender->admitted = verdict == SHM_ADMITTED;
	sender->verified = clock_coarse();
	return sender->admitted ? REASON_NONE : REASON_PEER_UNVERIFIED;
}

static void advance(struct reactor_fd *entry, uint32_t events)
{
	struct sender *sender = container_of(entry, struct sender, entry);
	struct sink *sink = sender->rx->sink;
	enum reason reason = sender->admitted ? REASON_NONE : hear_claim(sender);

	(void)events;
	sender->handshake.ring_size = dgram_ring_size_for(load_relaxed(&sink->capacity));
	if (!reason)
		reason = handshake_answer(&sender->handshake);
	if (reason == REASON_OFFERED)
		return;
	if (!sender->ring) {
		dismiss(sender);
		return;
	}
	hang_up(sender);
	if (reason)
		dgram_ring_close(sender->ring);
}

static void add_caller(struct shm_rx *rx, long fd)
{
	struct sender *sender;

	if (rx->caller_count == MAX_CALLERS)
		dismiss(container_of(rx->callers.next, struct sender, node));
	sender = pool_alloc(&sender_pool);
	if (!sender) {
		sys_close((int)fd);
		return;
	}
	*sender = (struct sender){
		.rx = rx,
		.handshake = { .kind = &handshake_for_rx, .own_cookie = rx->cookie },
		.entry = { &sender->handshake.connection, EPOLLIN, advance },
	};
	list_append(&rx->callers, &sender->node);
	if (!ownfd_open(&sender->handshake.connection, fd))
		rx->caller_count++;
	if (sender->handshake.connection < 0 || reactor_add(&sender->entry))
		dismiss(sender);
	else
		advance(&sender->entry, 0);
}

static void stop_listening(struct shm_rx *rx)
{
	reactor_remove(&rx->entry);
	ownfd_close(&rx->listener);
}

static void take_callers(struct reactor_fd *entry, uint32_t events)
{
	struct shm_rx *rx = container_of(entry, struct shm_rx, entry);

	(void)events;
	for (int turn = 0; turn < MAX_CALLERS; turn++) {
		const long fd = sys_call(SYS_accept4, rx->listener, NULL, NULL,
					 SOCK_CLOEXEC | SOCK_NONBLOCK);

		if (fd >= 0) {
			add_caller(rx, fd);
			continue;
		}
		/* A caller that cannot be taken would keep the listener ready for ever. */
		if (fd != -EAGAIN && fd != -ECONNABORTED) {
			rx->ended = reason_of_shortage((int)fd);
			stop_listening(rx);
		}
		return;
	}
}

static void verify(struct sender *sender)
{
	struct owner owner;

	if (!find_source(&owner, &sender->flow) || owner.cookie != sender->handshake.owner.cookie)
		dgram_ring_close(sender->ring);
}

static enum reason state(struct rx_channel *base)
{
	struct shm_rx *rx = shm_of(base);
	const uint64_t now = clock_coarse();
	enum reason ended;

	lock_take(&reactor_lock);
	liveness_take_over();
	/* One at a time, to keep the pause short. */
	list_for_each(node, &rx->senders) {
		struct sender *sender = container_of(node, struct sender, node);

		if (now - sender->verified >= VERIFY_INTERVAL) {
			sender->verified = now;
			verify(sender);
			break;
		}
	}
	ended = rx->ended;
	lock_drop(&reactor_lock);
	return ended;
}

static void dismiss_all(struct shm_rx *rx)
{
	list_for_each_safe(node, &rx->callers)
		dismiss(container_of(node, struct sender, node));
	list_for_each_safe(node, &rx->senders)
		dismiss(container_of(node, struct sender, node));
}

static void revoke_senders(struct rx_channel *base)
{
	lock_take(&reactor_lock);
	dismiss_all(shm_of(base));
	lock_drop(&reactor_lock);
}

static void close_rx(struct rx_channel *base)
{
	struct shm_rx *rx = shm_of(base);

	lock_take(&reactor_lock);
	dismiss_all(rx);
	stop_listening(rx);
	lock_drop(&reactor_lock);
	pool_free(&rx_pool, rx);
}

static const struct rx_channel_ops shm_rx_ops = {
	.state = state,
	.revoke = revoke_senders,
	.close = close_rx,
};

static int start_listening(struct shm_rx *rx)
{
	const struct name name = name_of_rx(rx->cookie);
	int error = ownfd_open(&rx->listener, unix_listen(&name, BACKLOG));

	if (error)
		return error;
	lock_take(&reactor_lock);
	error = reactor_add(&rx->entry);
	lock_drop(&reactor_lock);
	return error;
}

enum reason shm_listen(const struct rx_channel_request *request, struct rx_channel **result)
{
	struct shm_rx *rx = pool_alloc(&rx_pool);
	int error;

	if (!rx)
		return REASON_NO_MEMORY;
	*rx = (struct shm_rx){
		.rx = { &shm_rx_ops },
		.sink = request->sink,
		.cookie = request->cookie,
		.entry = { &rx->listener, EPOLLIN, take_callers },
		.callers = LIST_INIT(rx->callers),
		.senders = LIST_INIT(rx->senders),
	};
	error = start_listening(rx);
	if (error) {
		close_rx(&rx->rx);
		return error == -EADDRINUSE ? REASON_PEER_UNVERIFIED : reason_of_shortage(error);
	}
	*result = &rx->rx;
	return REASON_OFFERED;
}
