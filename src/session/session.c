#include "session/session.h"

#include <errno.h>
#include <sys/epoll.h>

#include "base/clock.h"
#include "base/ownfd.h"
#include "base/pool.h"
#include "base/sys.h"
#include "base/thread.h"
#include "base/at_fork.h"

/* The wake socket is edge-triggered, so its bytes need only be read often enough to leave it room. */
#define MAX_WAKE_UPS_PER_DRAIN 64
/* More than one byte takes of a Unix socket's buffer. */
#define WAKE_UP_FOOTPRINT 2048
#define WAKE_ATTEMPTS 1000
#define WAKE_RETRY_INTERVAL MILLISECOND

static struct pool session_pool = { .object_size = sizeof(struct session),
				 .kept_size = offsetof(struct session, node) };
static struct list sessions = LIST_INIT(sessions);

static struct ready_set *own_ready_set(const struct session *session)
{
	return &session->shared->ready[session->identity.side];
}

static void collect_word(const struct session *session, _Atomic uint64_t *word, uint32_t first_slot)
{
	uint64_t bits = atomic_load(word) ? atomic_exchange(word, 0) : 0;

	for (; bits; bits &= bits - 1) {
		const uint32_t slot = first_slot + (uint32_t)__builtin_ctzll(bits);
		struct session_client *client = slot < session->slot_end ? session->clients[slot] : NULL;

		if (client)
			client->woken(client);
	}
}

static void collect(struct reactor_source *source)
{
	const struct session *session = container_of(source, struct session, source);
	struct ready_set *ready = own_ready_set(session);
	uint64_t groups = atomic_load(&ready->groups) ? atomic_exchange(&ready->groups, 0) : 0;

	for (; groups; groups &= groups - 1) {
		const uint32_t group = (uint32_t)__builtin_ctzll(groups);

		for (uint32_t word = 0; word < READY_GROUP_WORDS; word++)
			collect_word(session, &ready->slots[group][word],
				     (group * READY_GROUP_WORDS + word) * 64);
	}
}

static void arm(struct reactor_source *source)
{
	/*
	 * Sequentially consistent, like session_wake(): it sees this, or the next collect sees its
	 * bit.
	 */
	atomic_store(&own_ready_set(container_of(source, struct session, source))->asleep, 1);
}

/* False if the peer may sleep on. The kernel too would have the writer wait for memory. */
static bool send_wake_up(const struct session *session)
{
	for (int attempt = 0; attempt < WAKE_ATTEMPTS; attempt++) {
		const int wake_socket = ownfd_number(&session->wake_socket);
		const long sent =
			sys_call(SYS_sendto, wake_socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);

		if (sent == -ENOMEM || sent == -ENOBUFS)
			sys_sleep(WAKE_RETRY_INTERVAL);
		else if (likely(sent > 0) || wake_socket == ownfd_number(&session->wake_socket))
			return sent > 0 || sent == -EPIPE;
	}
	return false;
}

void session_wake(struct session *session, uint32_t slot)
{
	struct ready_set *ready = &session->shared->ready[!session->identity.side];
	const uint32_t word = slot % READY_SLOTS / 64;
	const uint32_t group = word / READY_GROUP_WORDS;

	atomic_fetch_or(&ready->slots[group][word % READY_GROUP_WORDS], UINT64_C(1) << slot % 64);
	atomic_fetch_or(&ready->groups, UINT64_C(1) << group);
	if (!atomic_load(&ready->asleep) || !atomic_exchange(&ready->asleep, 0))
		return;
	this_thread.has_woken = true;
	/* Then the next wake-up tries again. */
	if (unlikely(!send_wake_up(session)))
		atomic_store(&ready->asleep, 1);
}

static void stop_listening(struct session *session)
{
	session->gone = true;
	reactor_remove(&session->wake_entry);
	reactor_source_remove(&session->source);
}

static void wake_socket_ready(struct reactor_fd *entry, uint32_t events)
{
	struct session *session = container_of(entry, struct session, wake_entry);
	char rings[4 * MAX_WAKE_UPS_PER_DRAIN];

	if (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) {
		/*
		 * The descriptor stays open until the last client leaves: they use it without a
		 * lock.
		 */
		stop_listening(session);
		for (uint32_t slot = 0; slot < session->slot_end; slot++)
			if (session->clients[slot])
				session->clients[slot]->orphaned(session->clients[slot]);
		return;
	}
	if (++session->unread_wake_ups >= session->wake_ups_per_drain) {
		session->unread_wake_ups = 0;
		sys_call(SYS_recvfrom, session->wake_socket, rings, sizeof(rings), MSG_DONTWAIT, NULL, NULL);
	}
	reactor_source_woke(&session->source);
}

struct session *session_find(const struct session_identity *identity)
{
	list_for_each(node, &sessions) {
		struct session *session = container_of(node, struct session, node);
		const struct session_identity *known = &session->identity;

		if (session->gone || session->client_count == READY_SLOTS ||
		    known->process != identity->process || known->uid != identity->uid)
			continue;
		if (!identity->shared ||
		    (known->shared == identity->shared && known->side == identity->side))
			return session;
	}
	return NULL;
}

const struct session *session_older(const struct session *session)
{
	for (struct list *node = session ? session->node.previous : sessions.previous; node != &sessions;
	     node = node->previous)
		if (!container_of(node, struct session, node)->gone)
			return container_of(node, struct session, node);
	return NULL;
}

static void destroy(struct session *session)
{
	stop_listening(session);
	ownfd_close(&session->wake_socket);
	list_remove(&session->node);
	if (session->shared)
		sys_remap(session->shared, sizeof(*session->shared), -1);
	pool_free(&session_pool, session);
}

static int set_up(struct session *session, int wake_socket, int shared_fd)
{
	int error;

	if (!session->clients)
		session->clients = sys_map(READY_SLOTS * sizeof(struct session_client *), -1);
	if (!session->shared)
		session->shared = sys_map(sizeof(*session->shared), -1);
	if (!session->clients || !session->shared)
		return -ENOMEM;
	error = sys_remap(session->shared, sizeof(*session->shared), shared_fd);
	if (!error)
		error = ownfd_open(&session->wake_socket, sys_fcntl(wake_socket, F_DUPFD_CLOEXEC, 0));
	if (error)
		return error;
	/* The peer's end has the same default. */
	session->wake_ups_per_drain = sys_socket_option(wake_socket, SOL_SOCKET, SO_SNDBUF) / WAKE_UP_FOOTPRINT;
	if (session->wake_ups_per_drain > MAX_WAKE_UPS_PER_DRAIN)
		session->wake_ups_per_drain = MAX_WAKE_UPS_PER_DRAIN;
	session->source = (struct reactor_source){ .pending = &own_ready_set(session)->groups,
					    .collect = collect,
					    .arm = arm };
	session->wake_entry =
		(struct reactor_fd){ &session->wake_socket, EPOLLIN | EPOLLRDHUP | EPOLLET, wake_socket_ready };
	return reactor_add(&session->wake_entry);
}

int session_create(struct session **result, const struct session_identity *identity, int wake_socket, int shared_fd)
{
	struct session *session = pool_alloc(&session_pool);
	int error;

	if (!session)
		return -ENOMEM;
	session->identity = *identity;
	session->wake_socket = -1;
	error = set_up(session, wake_socket, shared_fd);
	if (error) {
		destroy(session);
		return error;
	}
	list_append(&sessions, &session->node);
	reactor_source_woke(&session->source);
	*result = session;
	return 0;
}

void session_join(struct session *session, struct session_client *client)
{
	while (session->clients[session->next_slot])
		session->next_slot++;
	client->slot = session->next_slot;
	session->clients[client->slot] = client;
	session->client_count++;
	if (session->slot_end <= client->slot)
		session->slot_end = client->slot + 1;
}

void session_leave(struct session *session, const struct session_client *client)
{
	if (client) {
		session->clients[client->slot] = NULL;
		session->client_count--;
		if (session->next_slot > client->slot)
			session->next_slot = client->slot;
	}
	if (!session->client_count)
		destroy(session);
}

static void reset_in_child(void)
{
	list_for_each_safe(node, &sessions) {
		struct session *session = container_of(node, struct session, node);

		sys_remap(session->clients, READY_SLOTS * sizeof(struct session_client *), -1);
		destroy(session);
	}
}
AT_FORK(reset_in_child);
