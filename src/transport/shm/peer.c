#include "transport/shm/peer.h"

#include <errno.h>
#include <sys/epoll.h>

#include "base/clock.h"
#include "base/ownfd.h"
#include "base/pool.h"
#include "base/sys.h"
#include "base/thread.h"

/* The bell is edge-triggered, so its bytes need only be read often enough to leave it room. */
#define MAX_RINGS_PER_DRAIN 64
/* More than one byte takes of a Unix socket's buffer. */
#define RING_FOOTPRINT 2048
#define RING_ATTEMPTS 1000
#define RING_RETRY_INTERVAL MILLISECOND

static struct pool peer_pool = { .object_size = sizeof(struct peer),
				 .kept_size = offsetof(struct peer, node) };
static struct list peers = LIST_INIT(peers);

static struct shm_inbox *own_inbox(const struct peer *peer)
{
	return &peer->board->inbox[peer->identity.side];
}

static void collect_word(const struct peer *peer, _Atomic uint64_t *word, uint32_t first_slot)
{
	uint64_t bits = atomic_load(word) ? atomic_exchange(word, 0) : 0;

	for (; bits; bits &= bits - 1) {
		const uint32_t slot = first_slot + (uint32_t)__builtin_ctzll(bits);
		struct peer_client *client = slot < peer->slot_end ? peer->clients[slot] : NULL;

		if (client)
			client->woken(client);
	}
}

static void collect(struct hub_source *source)
{
	const struct peer *peer = container_of(source, struct peer, source);
	struct shm_inbox *inbox = own_inbox(peer);
	uint64_t groups = atomic_load(&inbox->groups) ? atomic_exchange(&inbox->groups, 0) : 0;

	for (; groups; groups &= groups - 1) {
		const uint32_t group = (uint32_t)__builtin_ctzll(groups);

		for (uint32_t word = 0; word < BOARD_GROUP_WORDS; word++)
			collect_word(peer, &inbox->slots[group][word],
				     (group * BOARD_GROUP_WORDS + word) * 64);
	}
}

static void arm(struct hub_source *source)
{
	/*
	 * Sequentially consistent, like peer_wake(): it sees this, or the next collect sees its
	 * bit.
	 */
	atomic_store(&own_inbox(container_of(source, struct peer, source))->asleep, 1);
}

/* False if the peer may sleep on. The kernel too would have the writer wait for memory. */
static bool ring_bell(const struct peer *peer)
{
	for (int attempt = 0; attempt < RING_ATTEMPTS; attempt++) {
		const int bell = ownfd_number(&peer->bell);
		const long sent =
			sys_call(SYS_sendto, bell, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);

		if (sent == -ENOMEM || sent == -ENOBUFS)
			sys_sleep(RING_RETRY_INTERVAL);
		else if (likely(sent > 0) || bell == ownfd_number(&peer->bell))
			return sent > 0 || sent == -EPIPE;
	}
	return false;
}

void peer_wake(struct peer *peer, uint32_t slot)
{
	struct shm_inbox *inbox = &peer->board->inbox[!peer->identity.side];
	const uint32_t word = slot % BOARD_SLOTS / 64;
	const uint32_t group = word / BOARD_GROUP_WORDS;

	atomic_fetch_or(&inbox->slots[group][word % BOARD_GROUP_WORDS], UINT64_C(1) << slot % 64);
	atomic_fetch_or(&inbox->groups, UINT64_C(1) << group);
	if (!atomic_load(&inbox->asleep) || !atomic_exchange(&inbox->asleep, 0))
		return;
	this_thread.has_woken = true;
	/* Then the next wake-up tries again. */
	if (unlikely(!ring_bell(peer)))
		atomic_store(&inbox->asleep, 1);
}

static void stop_listening(struct peer *peer)
{
	peer->gone = true;
	hub_remove(&peer->bell_entry);
	hub_source_remove(&peer->source);
}

static void bell_rang(struct hub_fd *entry, uint32_t events)
{
	struct peer *peer = container_of(entry, struct peer, bell_entry);
	char rings[4 * MAX_RINGS_PER_DRAIN];

	if (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) {
		/*
		 * The descriptor stays open until the last client leaves: they use it without a
		 * lock.
		 */
		stop_listening(peer);
		for (uint32_t slot = 0; slot < peer->slot_end; slot++)
			if (peer->clients[slot])
				peer->clients[slot]->orphaned(peer->clients[slot]);
		return;
	}
	if (++peer->unread_rings >= peer->rings_per_drain) {
		peer->unread_rings = 0;
		sys_call(SYS_recvfrom, peer->bell, rings, sizeof(rings), MSG_DONTWAIT, NULL, NULL);
	}
	hub_source_woke(&peer->source);
}

struct peer *peer_find(const struct peer_identity *identity)
{
	list_for_each(node, &peers) {
		struct peer *peer = container_of(node, struct peer, node);
		const struct peer_identity *known = &peer->identity;

		if (peer->gone || peer->client_count == BOARD_SLOTS ||
		    known->process != identity->process || known->uid != identity->uid)
			continue;
		if (!identity->board ||
		    (known->board == identity->board && known->side == identity->side))
			return peer;
	}
	return NULL;
}

const struct peer *peer_older(const struct peer *peer)
{
	for (struct list *node = peer ? peer->node.previous : peers.previous; node != &peers;
	     node = node->previous)
		if (!container_of(node, struct peer, node)->gone)
			return container_of(node, struct peer, node);
	return NULL;
}

static void destroy(struct peer *peer)
{
	stop_listening(peer);
	ownfd_close(&peer->bell);
	list_remove(&peer->node);
	if (peer->board)
		sys_remap(peer->board, sizeof(*peer->board), -1);
	pool_free(&peer_pool, peer);
}

static int set_up(struct peer *peer, int bell, int board_fd)
{
	int error;

	if (!peer->clients)
		peer->clients = sys_map(BOARD_SLOTS * sizeof(struct peer_client *), -1);
	if (!peer->board)
		peer->board = sys_map(sizeof(*peer->board), -1);
	if (!peer->clients || !peer->board)
		return -ENOMEM;
	error = sys_remap(peer->board, sizeof(*peer->board), board_fd);
	if (!error)
		error = ownfd_open(&peer->bell, sys_fcntl(bell, F_DUPFD_CLOEXEC, 0));
	if (error)
		return error;
	/* The peer's end has the same default. */
	peer->rings_per_drain = sys_socket_option(bell, SOL_SOCKET, SO_SNDBUF) / RING_FOOTPRINT;
	if (peer->rings_per_drain > MAX_RINGS_PER_DRAIN)
		peer->rings_per_drain = MAX_RINGS_PER_DRAIN;
	peer->source = (struct hub_source){ .pending = &own_inbox(peer)->groups,
					    .collect = collect,
					    .arm = arm };
	peer->bell_entry =
		(struct hub_fd){ &peer->bell, EPOLLIN | EPOLLRDHUP | EPOLLET, bell_rang };
	return hub_add(&peer->bell_entry);
}

int peer_create(struct peer **result, const struct peer_identity *identity, int bell, int board_fd)
{
	struct peer *peer = pool_alloc(&peer_pool);
	int error;

	if (!peer)
		return -ENOMEM;
	peer->identity = *identity;
	peer->bell = -1;
	error = set_up(peer, bell, board_fd);
	if (error) {
		destroy(peer);
		return error;
	}
	list_append(&peers, &peer->node);
	hub_source_woke(&peer->source);
	*result = peer;
	return 0;
}

void peer_join(struct peer *peer, struct peer_client *client)
{
	while (peer->clients[peer->next_slot])
		peer->next_slot++;
	client->slot = peer->next_slot;
	peer->clients[client->slot] = client;
	peer->client_count++;
	if (peer->slot_end <= client->slot)
		peer->slot_end = client->slot + 1;
}

void peer_leave(struct peer *peer, const struct peer_client *client)
{
	if (client) {
		peer->clients[client->slot] = NULL;
		peer->client_count--;
		if (peer->next_slot > client->slot)
			peer->next_slot = client->slot;
	}
	if (!peer->client_count)
		destroy(peer);
}

void peer_forget_all(void)
{
	list_for_each_safe(node, &peers) {
		struct peer *peer = container_of(node, struct peer, node);

		sys_remap(peer->clients, BOARD_SLOTS * sizeof(struct peer_client *), -1);
		destroy(peer);
	}
}
