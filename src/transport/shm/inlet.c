/* The receiving end of datagrams over shared memory. Its state is guarded by hub_lock. */
#include <errno.h>
#include <sys/epoll.h>

#include "base/netlink.h"
#include "base/ownfd.h"
#include "base/pool.h"
#include "base/sys.h"
#include "base/unix.h"
#include "transport/shm/datagram.h"
#include "transport/shm/liveness.h"

/* Callers that have not said everything yet. The oldest makes way for a new one. */
#define MAX_CALLERS 16
#define BACKLOG 128
/* A sender could give up its port and go on writing in that port's name. */
#define VERIFY_INTERVAL SECOND

struct shm_inlet {
	struct inlet inlet;
	struct sink *sink;
	uint64_t cookie;
	int listener;
	struct hub_fd entry;
	struct list callers, senders;
	uint32_t caller_count;
	enum reason ended;
};

/* A caller until it has a lane. */
struct sender {
	struct list node;
	struct shm_inlet *inlet;
	struct handshake handshake;
	struct hub_fd entry;
	struct flow flow;
	bool admitted;
	uint64_t verified;
	struct lane *lane;
	struct peer *peer;
	struct peer_client client;
};

static struct pool inlet_pool = POOL_INIT(struct shm_inlet);
static struct pool sender_pool = POOL_INIT(struct sender);

static struct shm_inlet *shm_of(struct inlet *inlet)
{
	return container_of(inlet, struct shm_inlet, inlet);
}

static void hang_up(struct sender *sender)
{
	if (sender->handshake.connection < 0)
		return;
	hub_remove(&sender->entry);
	ownfd_close(&sender->handshake.connection);
	sender->inlet->caller_count--;
}

/* The lane stays with the socket, which reads what is left in it. */
static void dismiss(struct sender *sender)
{
	hang_up(sender);
	if (sender->lane) {
		lane_close(sender->lane);
		sender->lane->release = NULL;
		peer_leave(sender->peer, &sender->client);
	}
	list_remove(&sender->node);
	pool_free(&sender_pool, sender);
}

static void release_lane(struct lane *lane)
{
	lock_take(&hub_lock);
	dismiss(lane->owner);
	lock_drop(&hub_lock);
}

static void woken(struct peer_client *client)
{
	beacon_signal(container_of(client, struct sender, client)->inlet->sink->beacon);
}

static void orphaned(struct peer_client *client)
{
	lane_close(container_of(client, struct sender, client)->lane);
	woken(client);
}

static void close_earlier_lanes(const struct shm_inlet *inlet, const struct flow *flow)
{
	list_for_each(node, &inlet->senders) {
		const struct sender *sender = container_of(node, struct sender, node);

		if (!memcmp(&sender->flow, flow, sizeof(*flow)))
			lane_close(sender->lane);
	}
}

static int attach(struct handshake *handshake, struct peer *peer, enum shm_side side, int memory_fd,
		  uint32_t size)
{
	struct sender *sender = container_of(handshake, struct sender, handshake);
	struct shm_inlet *inlet = sender->inlet;
	struct lane *lane = lane_create(memory_fd, size);
	struct ucred writer = { 0 };

	(void)side;
	if (!lane)
		return -ENOMEM;
	lane->prefix.answerer = sender->flow.local;
	lane->prefix.arrival.flow = sender->flow;
	lane->prefix.arrival.interface = interface_of_address(&sender->flow.local);
	sys_getsockopt(handshake->connection, SOL_SOCKET, SO_PEERCRED, &writer, sizeof(writer));
	lane->source_pid = writer.pid;
	lane->source_cookie = handshake->owner.cookie;
	lane->release = release_lane;
	lane->owner = sender;
	lane_open(lane, load_relaxed(&inlet->sink->capacity));
	if (!inlet->sink->attach(inlet->sink, lane)) {
		lane->release = NULL;
		lane_free(lane);
		return -ENOMEM;
	}
	close_earlier_lanes(inlet, &sender->flow);
	sender->lane = lane;
	sender->peer = peer;
	sender->client = (struct peer_client){ .woken = woken, .orphaned = orphaned };
	peer_join(peer, &sender->client);
	store_relaxed(&lane->control->slot, sender->client.slot);
	list_remove(&sender->node);
	list_append(&inlet->senders, &sender->node);
	return 0;
}

static const struct handshake_kind handshake_for_inlet = { lane_memory_size, attach };

/* The socket that has the flow's source is the one that a reply would reach. */
static bool find_source(struct owner *owner, const struct flow *flow)
{
	return endpoint_is_ipv4(&flow->local) == endpoint_is_ipv4(&flow->remote) &&
	       interface_of_address(&flow->local) && interface_of_address(&flow->remote) &&
	       !owner_find_receiver(owner, &flow->local, &flow->remote);
}

static enum shm_verdict judge(struct sender *sender)
{
	struct handshake *handshake = &sender->handshake;
	struct sink *sink = sender->inlet->sink;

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
	verdict = judge(sender);
	liveness = verdict == SHM_ADMITTED ? liveness_hold() : -EOPNOTSUPP;
	if (liveness < 0 && liveness != -EOPNOTSUPP)
		verdict = SHM_REFUSED;
	unix_send(handshake->connection, &(struct unix_message){ &verdict, sizeof(verdict),
								 &liveness, liveness >= 0, false });
	sender->admitted = verdict == SHM_ADMITTED;
	sender->verified = clock_coarse();
	return sender->admitted ? REASON_NONE : REASON_PEER_UNVERIFIED;
}

static void advance(struct hub_fd *entry, uint32_t events)
{
	struct sender *sender = container_of(entry, struct sender, entry);
	struct sink *sink = sender->inlet->sink;
	enum reason reason = sender->admitted ? REASON_NONE : hear_claim(sender);

	(void)events;
	sender->handshake.ring_size = lane_size_for(load_relaxed(&sink->capacity));
	if (!reason)
		reason = handshake_answer(&sender->handshake);
	if (reason == REASON_OFFERED)
		return;
	if (!sender->lane) {
		dismiss(sender);
		return;
	}
	hang_up(sender);
	if (reason)
		lane_close(sender->lane);
}

static void add_caller(struct shm_inlet *inlet, long fd)
{
	struct sender *sender;

	if (inlet->caller_count == MAX_CALLERS)
		dismiss(container_of(inlet->callers.next, struct sender, node));
	sender = pool_alloc(&sender_pool);
	if (!sender) {
		sys_close((int)fd);
		return;
	}
	*sender = (struct sender){
		.inlet = inlet,
		.handshake = { .kind = &handshake_for_inlet, .own_cookie = inlet->cookie },
		.entry = { &sender->handshake.connection, EPOLLIN, advance },
	};
	list_append(&inlet->callers, &sender->node);
	if (!ownfd_open(&sender->handshake.connection, fd))
		inlet->caller_count++;
	if (sender->handshake.connection < 0 || hub_add(&sender->entry))
		dismiss(sender);
	else
		advance(&sender->entry, 0);
}

static void stop_listening(struct shm_inlet *inlet)
{
	hub_remove(&inlet->entry);
	ownfd_close(&inlet->listener);
}

static void take_callers(struct hub_fd *entry, uint32_t events)
{
	struct shm_inlet *inlet = container_of(entry, struct shm_inlet, entry);

	(void)events;
	for (int turn = 0; turn < MAX_CALLERS; turn++) {
		const long fd = sys_call(SYS_accept4, inlet->listener, NULL, NULL,
					 SOCK_CLOEXEC | SOCK_NONBLOCK);

		if (fd >= 0) {
			add_caller(inlet, fd);
			continue;
		}
		/* A caller that cannot be taken would keep the listener ready for ever. */
		if (fd != -EAGAIN && fd != -ECONNABORTED) {
			inlet->ended = reason_of_shortage((int)fd);
			stop_listening(inlet);
		}
		return;
	}
}

static void verify(struct sender *sender)
{
	struct owner owner;

	if (!find_source(&owner, &sender->flow) || owner.cookie != sender->handshake.owner.cookie)
		lane_close(sender->lane);
}

static enum reason state(struct inlet *base)
{
	struct shm_inlet *inlet = shm_of(base);
	const uint64_t now = clock_coarse();
	enum reason ended;

	lock_take(&hub_lock);
	/* One at a time, to keep the pause short. */
	list_for_each(node, &inlet->senders) {
		struct sender *sender = container_of(node, struct sender, node);

		if (now - sender->verified >= VERIFY_INTERVAL) {
			sender->verified = now;
			verify(sender);
			break;
		}
	}
	ended = inlet->ended;
	lock_drop(&hub_lock);
	return ended;
}

static void dismiss_all(struct shm_inlet *inlet)
{
	list_for_each_safe(node, &inlet->callers)
		dismiss(container_of(node, struct sender, node));
	list_for_each_safe(node, &inlet->senders)
		dismiss(container_of(node, struct sender, node));
}

static void revoke_senders(struct inlet *base)
{
	lock_take(&hub_lock);
	dismiss_all(shm_of(base));
	lock_drop(&hub_lock);
}

static void close_inlet(struct inlet *base)
{
	struct shm_inlet *inlet = shm_of(base);

	lock_take(&hub_lock);
	dismiss_all(inlet);
	stop_listening(inlet);
	lock_drop(&hub_lock);
	pool_free(&inlet_pool, inlet);
}

static const struct inlet_ops shm_inlet_ops = {
	.state = state,
	.revoke = revoke_senders,
	.close = close_inlet,
};

static int start_listening(struct shm_inlet *inlet)
{
	const struct name name = name_of_inlet(inlet->cookie);
	int error = ownfd_open(&inlet->listener, unix_listen(&name, BACKLOG));

	if (error)
		return error;
	lock_take(&hub_lock);
	error = hub_add(&inlet->entry);
	lock_drop(&hub_lock);
	return error;
}

enum reason shm_inlet_open(const struct inlet_request *request, struct inlet **result)
{
	struct shm_inlet *inlet = pool_alloc(&inlet_pool);
	int error;

	if (!inlet)
		return REASON_NO_MEMORY;
	*inlet = (struct shm_inlet){
		.inlet = { &shm_inlet_ops },
		.sink = request->sink,
		.cookie = request->cookie,
		.entry = { &inlet->listener, EPOLLIN, take_callers },
		.callers = LIST_INIT(inlet->callers),
		.senders = LIST_INIT(inlet->senders),
	};
	error = start_listening(inlet);
	if (error) {
		close_inlet(&inlet->inlet);
		return error == -EADDRINUSE ? REASON_PEER_UNVERIFIED : reason_of_shortage(error);
	}
	*result = &inlet->inlet;
	return REASON_OFFERED;
}
