#include "session/session.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/at_fork.h"
#include "base/clock.h"
#include "base/ownfd.h"
#include "base/pool.h"
#include "base/sys.h"
#include "base/thread.h"
#include "base/unix.h"
#include "session/owner.h"

/* The wake socket is edge-triggered, so its bytes need only be read often enough to leave it room.
 */
#define MAX_WAKE_UPS_PER_DRAIN 64
/* More than one byte takes of a Unix socket's buffer. */
#define WAKE_UP_FOOTPRINT 2048
/* A peer can keep sending, which must not hold a thread for ever. More than the socket holds. */
#define MAX_READS 4096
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
		struct session_client *client =
			slot < session->slot_end ? session->clients[slot] : NULL;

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
		const long sent = sys_call(SYS_sendto, wake_socket, "", 1,
					   MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);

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

static void destroy(struct session *session)
{
	stop_listening(session);
	ownfd_close(&session->wake_socket);
	list_remove(&session->node);
	ring_pool_clear(&session->rings);
	timer_stop(&session->idle_timer);
	session->deliver = NULL;
	if (list_is_empty(&sessions))
		owner_close();
	if (session->shared)
		sys_remap(session->shared, sizeof(*session->shared), -1);
	pool_free(&session_pool, session);
}

static void trim(struct timer *timer);

static void end_if_unused(struct session *session)
{
	if (session->is_delivering)
		return;
	if (!session->client_count && (session->gone || list_is_empty(&session->rings.blocks)))
		destroy(session);
	else if (session->deliver)
		timer_start(&session->idle_timer, trim);
}

static void trim(struct timer *timer)
{
	struct session *session = container_of(timer, struct session, idle_timer);

	lock_take(&reactor_lock);
	if (session->deliver && (ring_pool_trim(&session->rings) || !session->client_count))
		end_if_unused(session);
	lock_drop(&reactor_lock);
}

/* Returns how many bytes came. Wake-ups are zeroes, and leave the mail's kind so. */
static long read_mail(struct session *session, struct mail *mail)
{
	char *bytes = (char *)&mail->content;
	struct ucred sender = { .uid = (uid_t)-1 };
	struct unix_message message = {
		bytes, sizeof(mail->content), &mail->fd, 1, false, &sender
	};
	const long size = unix_receive(session->wake_socket, &message);
	size_t start = 0, have;

	while ((long)start < size && !bytes[start])
		start++;
	if ((long)start >= size)
		return size;
	session->mail_count++;
	have = (size_t)size - start;
	memmove(bytes, bytes + start, have);
	mail->uid = sender.uid;
	/* It was one write, so the rest is there. Its descriptor came with its first byte. */
	message = (struct unix_message){ bytes + have, sizeof(mail->content) - have, NULL, 0, false,
					 &sender };
	if (message.size && (unix_receive(session->wake_socket, &message) != (long)message.size ||
			     sender.uid != mail->uid))
		mail->content.kind = MAIL_NONE;
	return size;
}

static bool expects_mail(const struct session *session)
{
	return load_relaxed(&own_ready_set(session)->mail_count) != session->mail_count;
}

static void deliver(const struct session *session, const struct mail *mail)
{
	const uint32_t slot = mail->content.slot;
	struct session_client *client = slot < session->slot_end ? session->clients[slot] : NULL;

	if (mail->content.kind != MAIL_GENERATION) {
		if (mail->content.kind && session->deliver)
			session->deliver(mail);
	} else if (client && client->mailed) {
		client->mailed(client, mail);
	}
}

static void drain(struct session *session)
{
	long size = 1;

	session->unread_wake_ups = 0;
	session->is_delivering = true;
	for (int turn = 0; turn < MAX_READS && size > 0; turn++) {
		struct mail mail = { .session = session, .fd = -1 };

		size = read_mail(session, &mail);
		deliver(session, &mail);
		if (mail.fd >= 0)
			sys_close(mail.fd);
		if (!expects_mail(session) &&
		    (mail.content.kind || size < (long)sizeof(mail.content)))
			break;
	}
	session->is_delivering = false;
}

static void wake_socket_ready(struct reactor_fd *entry, uint32_t events)
{
	struct session *session = container_of(entry, struct session, wake_entry);

	if (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) {
		/* The descriptor stays open until the last client leaves: they use it without a
		 * lock. */
		stop_listening(session);
		for (uint32_t slot = 0; slot < session->slot_end; slot++)
			if (session->clients[slot])
				session->clients[slot]->orphaned(session->clients[slot]);
	} else {
		if (++session->unread_wake_ups >= session->wake_ups_per_drain ||
		    expects_mail(session))
			drain(session);
		reactor_source_woke(&session->source);
	}
	if (!session->client_count)
		end_if_unused(session);
}

int session_send(struct session *session, const struct shm_mail *mail, int fd)
{
	_Atomic uint32_t *count = &session->shared->ready[!session->identity.side].mail_count;
	struct ucred self = { sys_getpid(), (uid_t)sys_call(SYS_geteuid),
			      (gid_t)sys_call(SYS_getegid) };
	long sent;

	++*count;
	sent = unix_send(
		session->wake_socket,
		&(struct unix_message){ (void *)mail, sizeof(*mail), &fd, fd >= 0, false, &self });
	if (sent < 0)
		--*count;
	return sent < 0 ? (int)sent : 0;
}

struct session *session_find(const struct session_identity *identity)
{
	list_for_each(node, &sessions) {
		struct session *session = container_of(node, struct session, node);
		const struct session_identity *known = &session->identity;

		if (session->gone || session->client_count == READY_SLOTS ||
		    known->process != identity->process || known->uid != identity->uid)
			continue;
		if (!identity->name ||
		    (known->name == identity->name && known->side == identity->side))
			return session;
	}
	return NULL;
}

struct session *session_older(const struct session *session)
{
	for (struct list *node = session ? session->node.previous : sessions.previous;
	     node != &sessions; node = node->previous)
		if (!container_of(node, struct session, node)->gone)
			return container_of(node, struct session, node);
	return NULL;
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
		error = ownfd_open(&session->wake_socket,
				   sys_fcntl(wake_socket, F_DUPFD_CLOEXEC, 0));
	if (!error)
		error = sys_setsockopt(wake_socket, SOL_SOCKET, SO_PASSCRED, &(int){ 1 },
				       sizeof(int));
	if (error)
		return error;
	/* The peer's end has the same default. */
	session->wake_ups_per_drain =
		sys_socket_option(wake_socket, SOL_SOCKET, SO_SNDBUF) / WAKE_UP_FOOTPRINT;
	if (session->wake_ups_per_drain > MAX_WAKE_UPS_PER_DRAIN)
		session->wake_ups_per_drain = MAX_WAKE_UPS_PER_DRAIN;
	session->source = (struct reactor_source){ .pending = &own_ready_set(session)->groups,
						   .collect = collect,
						   .arm = arm };
	session->wake_entry =
		(struct reactor_fd){ &session->wake_socket, EPOLLIN | EPOLLRDHUP | EPOLLET,
				     wake_socket_ready };
	return reactor_add(&session->wake_entry);
}

int session_create(struct session **result, const struct session_identity *identity,
		   int wake_socket, int shared_fd)
{
	struct session *session = pool_alloc(&session_pool);
	int error;

	if (!session)
		return -ENOMEM;
	session->identity = *identity;
	session->wake_socket = -1;
	list_init(&session->rings.blocks);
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
	end_if_unused(session);
}

void sessions_retire_rings(void)
{
	list_for_each_safe(node, &sessions) {
		struct session *session = container_of(node, struct session, node);

		ring_pool_retire(&session->rings, 0);
		if (!session->client_count)
			destroy(session);
	}
}

void sessions_close_idle(void)
{
	lock_take(&reactor_lock);
	sessions_retire_rings();
	if (list_is_empty(&sessions))
		owner_close();
	lock_drop(&reactor_lock);
}

static void reset_in_child(void)
{
	list_for_each_safe(node, &sessions) {
		struct session *session = container_of(node, struct session, node);

		session->idle_timer = (struct timer){ 0 };
		sys_remap(session->clients, READY_SLOTS * sizeof(struct session_client *), -1);
		destroy(session);
	}
}
AT_FORK(reset_in_child);
