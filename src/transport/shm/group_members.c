/* Who may read what a publisher sends. */
#include <errno.h>

#include "base/datagram_socket.h"
#include "base/ownfd.h"
#include "base/pool.h"
#include "base/sys.h"
#include "base/unix.h"
#include "transport/shm/publisher.h"

#define MAX_CALLERS 16
#define MAX_PROBE_READS 64
/* Another processor may be the one to deliver it. */
#define PROBE_WAIT (200 * MICROSECOND)
#define CALL_LIFETIME (2 * SECOND)
/* A member could close its socket and keep the ring. */
#define VERIFY_INTERVAL SECOND

static struct pool member_pool = POOL_INIT(struct member);

static void woken(struct session_client *client)
{
	container_of(client, struct member, client)->publisher->has_news = true;
}

static void orphaned(struct session_client *client)
{
	container_of(client, struct member, client)->is_gone = true;
	woken(client);
}

void member_wake(const struct member *member)
{
	session_wake(member->session, load_relaxed(&member->page->member_slot));
}

static void hang_up(struct member *member)
{
	member->publisher->caller_count -= member->handshake.connection >= 0;
	ownfd_close(&member->handshake.connection);
}

void member_dismiss(struct member *member)
{
	hang_up(member);
	if (member->page) {
		store_release(&member->page->is_dismissed, 1);
		member_wake(member);
		lock_take(&reactor_lock);
		session_leave(member->session, &member->client);
		lock_drop(&reactor_lock);
		member_page_unmap(member->page);
	}
	member->publisher->member_count--;
	list_remove(&member->node);
	pool_free(&member_pool, member);
}

bool member_offer(struct member *member, const struct generation *generation, int memory_fd)
{
	const struct shm_mail mail = { .kind = MAIL_GENERATION,
				       .slot = (uint16_t)load_relaxed(&member->page->member_slot),
				       .ring_size = generation->ring.size,
				       .cookie = generation->id,
				       .block = generation->copy.mark };
	int error;

	store_release(&member->page->offered, generation->id);
	lock_take(&reactor_lock);
	error = session_send(member->session, &mail, memory_fd);
	lock_drop(&reactor_lock);
	return !error;
}

static int attach(struct handshake *handshake, struct session *session, enum shm_side side,
		  int memory_fd, uint32_t size)
{
	struct member *member = container_of(handshake, struct member, handshake);

	(void)side, (void)size;
	member->page = member_page_map(memory_fd, handshake->owner.cookie);
	if (!member->page)
		return -ENOMEM;
	member->session = session;
	member->client = (struct session_client){ .woken = woken, .orphaned = orphaned };
	session_join(session, &member->client);
	store_relaxed(&member->page->publisher_slot, member->client.slot);
	return 0;
}

static const struct handshake_kind handshake_for_publisher = { member_page_size, attach,
							       SHM_MAX_RING };

/* Whoever has such a socket can join the group with it at any time, so that is not asked. */
static bool would_be_reached(struct member *member, uint64_t cookie)
{
	const struct tx_channel_request *request = &member->publisher->request;
	struct port_user user;

	if (owner_find_port_user(&user, request->flow.remote.port, cookie))
		return false;
	member->handshake.owner = user.owner;
	return port_user_admits(&user, &request->flow, request->interface);
}

bool members_begin_probe(struct publisher *publisher)
{
	const struct tx_channel_request *request = &publisher->request;
	const struct endpoint *group = &request->flow.remote;

	if (!publisher->wants_probe)
		return false;
	if (publisher->probe < 0 &&
	    !ownfd_open(&publisher->probe, datagram_socket_open(group, SOCK_DGRAM))) {
		sys_set_socket_option(ownfd_number(&publisher->probe), SOL_SOCKET, SO_REUSEADDR, 1);
		if (datagram_socket_aim(SYS_bind, ownfd_number(&publisher->probe), group,
					request->interface))
			ownfd_close(&publisher->probe);
	}
	return true;
}

static bool probe_hears(const struct publisher *publisher)
{
	struct pollfd probe = { .fd = ownfd_number(&publisher->probe), .events = POLLIN };
	struct timespec wait = clock_to_timespec(PROBE_WAIT);

	/* The kernel counts the wait down. */
	for (int turn = 0; turn < MAX_PROBE_READS && probe.fd >= 0 &&
			   sys_call(SYS_ppoll, &probe, 1, &wait, NULL, SYS_SIGSET_SIZE) > 0;
	     turn++) {
		struct sockaddr_storage name;
		socklen_t size = sizeof(name);
		struct endpoint source;

		if (sys_call(SYS_recvfrom, probe.fd, NULL, 0, 0, &name, &size) >= 0 &&
		    endpoint_from_sockaddr(&source, (const struct sockaddr *)&name, size) &&
		    endpoint_equal(&source, &publisher->request.flow.local))
			return true;
	}
	return false;
}

void members_end_probe(struct publisher *publisher)
{
	enum reason verdict;

	if (!publisher->wants_probe)
		return;
	verdict = probe_hears(publisher) ? REASON_NONE : REASON_PEER_UNVERIFIED;
	ownfd_close(&publisher->probe);
	publisher->wants_probe = false;
	list_for_each(node, &publisher->members) {
		struct member *member = container_of(node, struct member, node);

		if (member->firewall == REASON_OFFERED)
			member->firewall = verdict;
	}
}

static enum reason hear_greeting(struct member *member)
{
	const int connection = ownfd_number(&member->handshake.connection);
	const struct owner *owner = &member->handshake.owner;
	struct group_greeting greeting;
	const long size = sys_call(SYS_recvfrom, connection, &greeting, sizeof(greeting),
				   MSG_DONTWAIT, NULL, NULL);

	if (size != sizeof(greeting))
		return size == -EAGAIN ? REASON_OFFERED : REASON_PROTOCOL;
	if (!would_be_reached(member, greeting.cookie) || !owner_is_behind(owner, connection))
		return REASON_PEER_UNVERIFIED;
	member->is_identified = true;
	if (!owner_is_user(owner, 0) && !owner_is_user(owner, (uint32_t)sys_call(SYS_geteuid))) {
		member->firewall = REASON_OFFERED;
		member->publisher->wants_probe = true;
	}
	return REASON_NONE;
}

static enum reason admit(struct member *member)
{
	const struct tx_channel_request *request = &member->publisher->request;
	const struct group_greeting greeting = { request->cookie, *request->fd, request->interface,
						 request->hop_limit };
	enum reason reason = member->is_identified ? REASON_NONE : hear_greeting(member);

	if (!reason)
		reason = member->firewall;
	if (reason)
		return reason;
	sys_call(SYS_sendto, ownfd_number(&member->handshake.connection), &greeting,
		 sizeof(greeting), MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
	member->is_admitted = true;
	return REASON_NONE;
}

static void advance(struct member *member, uint64_t now)
{
	enum reason reason = member->is_admitted ? REASON_NONE : admit(member);

	if (!reason) {
		lock_take(&reactor_lock);
		reason = handshake_answer(&member->handshake);
		lock_drop(&reactor_lock);
	}
	if (!reason)
		hang_up(member);
	else if (reason != REASON_OFFERED || now - member->verified >= CALL_LIFETIME)
		member_dismiss(member);
}

/* Returns false when nobody is left in the backlog. */
static bool take_caller(struct publisher *publisher, uint64_t now)
{
	const long fd = sys_call(SYS_accept4, ownfd_number(&publisher->listener), NULL, NULL,
				 SOCK_CLOEXEC | SOCK_NONBLOCK);
	struct member *member = fd >= 0 && publisher->member_count < MAX_MEMBERS &&
						publisher->caller_count < MAX_CALLERS
					? pool_alloc(&member_pool)
					: NULL;

	if (!member) {
		if (fd >= 0)
			sys_close((int)fd);
		return fd != -EAGAIN;
	}
	*member = (struct member){ .publisher = publisher,
				   .handshake = { .kind = &handshake_for_publisher,
						  .own_cookie = publisher->request.cookie },
				   .verified = now };
	list_append(&publisher->members, &member->node);
	publisher->member_count++;
	if (ownfd_open(&member->handshake.connection, fd)) {
		member_dismiss(member);
		return true;
	}
	publisher->caller_count++;
	advance(member, now);
	return true;
}

void members_admit(struct publisher *publisher, uint64_t now)
{
	bool may_verify = true, has_more = true;

	list_for_each_safe(node, &publisher->members) {
		struct member *member = container_of(node, struct member, node);

		if (!member->page) {
			advance(member, now);
		} else if (may_verify &&
			   now - member->verified >= VERIFY_INTERVAL * publisher->member_count) {
			/* One at a time, to keep the pause short. */
			may_verify = false;
			member->verified = now;
			member->is_passed_over |=
				!would_be_reached(member, member->handshake.owner.cookie);
		}
	}
	for (int turn = 0; turn < MAX_CALLERS && has_more; turn++)
		has_more = take_caller(publisher, now);
	if (has_more)
		publisher->has_news = true;
}

void members_forget(struct publisher *publisher)
{
	list_for_each_safe(node, &publisher->members) {
		struct member *member = container_of(node, struct member, node);

		if (member->page)
			member_page_unmap(member->page);
		pool_free(&member_pool, member);
	}
}
