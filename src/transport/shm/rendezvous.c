/*
 * How the two ends of a connection on one host find each other: at an abstract Unix address named
 * after the 4-tuple. The first to come binds it and the second connects.
 */
#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/clock.h"
#include "base/name.h"
#include "base/ownfd.h"
#include "base/pool.h"
#include "base/sys.h"
#include "base/unix.h"
#include "transport/shm/datagram.h"
#include "transport/shm/lobby.h"
#include "base/at_fork.h"
#include "transport/shm/transport.h"

#define OFFER_LIFETIME SECOND
#define CONNECT_ATTEMPTS 3

enum offer_state {
	IN_LOBBY,
	LISTENING,
	AWAITING_HELLO,
	AWAITING_ANSWER
};

struct shm_offer {
	struct list node; /* in `pending` while it holds a descriptor */
	struct lobby_entry lobby;
	struct flow flow;
	struct handshake handshake;
	struct reactor_fd entry;
	enum offer_state state;
	uint64_t expires;
	enum reason outcome;
};

/* Guarded by reactor_lock, like the offers themselves. */
static struct pool offer_pool = POOL_INIT(struct shm_offer);
static struct list pending = LIST_INIT(pending);
static _Atomic uint32_t pending_count;

static void hang_up(struct shm_offer *offer)
{
	reactor_remove(&offer->entry);
	ownfd_close(&offer->handshake.connection);
	pending_count -= list_is_linked(&offer->node);
	list_remove(&offer->node);
}

static void conclude(struct shm_offer *offer, enum reason outcome)
{
	if (outcome == REASON_OFFERED || offer->outcome != REASON_OFFERED)
		return;
	hang_up(offer);
	lobby_leave(&offer->lobby);
	offer->outcome = outcome;
	if (outcome != REASON_NONE && offer->handshake.link) {
		shm_link_destroy(offer->handshake.link);
		offer->handshake.link = NULL;
	}
	wait_queue_wake(offer->handshake.waiters);
}

static enum reason await(struct shm_offer *offer, enum offer_state state, long fd)
{
	int error = ownfd_open(&offer->handshake.connection, fd);

	offer->state = state;
	offer->expires = clock_coarse() + OFFER_LIFETIME;
	list_append(&pending, &offer->node);
	pending_count++;
	if (!error)
		error = reactor_add(&offer->entry);
	return error ? reason_of_shortage(error) : REASON_OFFERED;
}

static enum reason verify(struct shm_offer *offer)
{
	struct handshake *handshake = &offer->handshake;
	const int error = owner_find(&handshake->owner, &offer->flow);

	if (error && error != -ENOENT)
		return reason_of_shortage(error);
	return !error && owner_is_behind(&handshake->owner, handshake->connection)
		       ? REASON_OFFERED
		       : REASON_PEER_UNVERIFIED;
}

static enum reason host(struct shm_offer *offer, long connection)
{
	enum reason reason = await(offer, AWAITING_HELLO, connection);

	if (reason == REASON_OFFERED)
		reason = verify(offer);
	return reason == REASON_OFFERED ? handshake_answer(&offer->handshake) : reason;
}

static enum reason visit(struct shm_offer *offer, int connection)
{
	enum reason reason = await(offer, AWAITING_ANSWER, connection);

	if (reason == REASON_OFFERED)
		reason = verify(offer);
	return reason == REASON_OFFERED ? handshake_greet(&offer->handshake) : reason;
}

static enum reason admit_guest(struct shm_offer *offer)
{
	const long fd = sys_call(SYS_accept4, offer->handshake.connection, NULL, NULL,
				 SOCK_CLOEXEC | SOCK_NONBLOCK);

	if (fd == -EAGAIN)
		return REASON_OFFERED;
	hang_up(offer);
	return host(offer, fd);
}

static void admit_from_lobby(struct lobby_entry *entry, int connection)
{
	struct shm_offer *offer = container_of(entry, struct shm_offer, lobby);

	conclude(offer, host(offer, connection));
}

static void advance(struct reactor_fd *entry, uint32_t events)
{
	struct shm_offer *offer = container_of(entry, struct shm_offer, entry);

	(void)events;
	if (offer->state == LISTENING)
		conclude(offer, admit_guest(offer));
	else if (offer->state == AWAITING_HELLO)
		conclude(offer, handshake_answer(&offer->handshake));
	else
		conclude(offer, handshake_finish(&offer->handshake));
}

static void expire(uint64_t now)
{
	while (!list_is_empty(&pending)) {
		struct shm_offer *oldest = container_of(pending.next, struct shm_offer, node);

		if (now < oldest->expires)
			return;
		/* The peer may have come while nobody here was looking. */
		advance(&oldest->entry, 0);
		if (now >= oldest->expires)
			conclude(oldest, REASON_NO_ANSWER);
	}
}

/* Returns the state that the socket is now in, or a negative errno. */
static int meet(int fd, const struct flow *flow, bool may_listen)
{
	const struct name name = name_of_flow("shunt/tcp", flow);
	long error = may_listen ? sys_call(SYS_bind, fd, &name.address, name.size) : -EADDRINUSE;

	if (!error) {
		error = sys_call(SYS_listen, fd, 1);
		return error ? (int)error : LISTENING;
	}
	/* The peer may be between its bind and its listen. */
	for (int attempt = 1; error == -EADDRINUSE || error == -ECONNREFUSED; attempt++) {
		error = sys_call(SYS_connect, fd, &name.address, name.size);
		if (error != -ECONNREFUSED || !may_listen || attempt == CONNECT_ATTEMPTS)
			break;
		sys_call(SYS_sched_yield);
	}
	return error ? (int)error : AWAITING_ANSWER;
}

/* Visiting gets room beyond the cap, or two ends with full lists would never meet. */
static bool may_visit(void)
{
	return pending_count / 2 < config.upgrade.max_offers;
}

/* Returns REASON_NO_ANSWER if the peer is not at the flow's name and we may not wait there. */
static enum reason go_to_name(struct shm_offer *offer, bool may_listen)
{
	const int fd = unix_socket();
	const int state = fd < 0 ? fd : meet(fd, &offer->flow, may_listen);

	if (state >= 0)
		return state == LISTENING ? await(offer, LISTENING, fd) : visit(offer, fd);
	if (fd >= 0)
		sys_close(fd);
	return state == -ECONNREFUSED || state == -EAGAIN ? REASON_NO_ANSWER
							  : reason_of_shortage(state);
}

static enum reason start(struct shm_offer *offer, bool only_look)
{
	const bool crowded = pending_count >= config.upgrade.max_offers;
	enum reason reason = REASON_NO_ANSWER;

	if (may_visit()) {
		const int connection = lobby_knock(&offer->flow);

		reason = connection >= 0 ? visit(offer, connection)
					 : go_to_name(offer, !only_look && !crowded);
	}
	if (reason != REASON_NO_ANSWER || only_look || !crowded || list_is_linked(&offer->node))
		return reason;
	return lobby_enter(&offer->lobby) ? REASON_OFFERED : REASON_TOO_MANY_OFFERS;
}

/* An offer in the lobby holds nothing scarce, so it lasts for as long as its socket lies idle. */
static void look_from_lobby(struct shm_offer *offer, uint64_t now)
{
	const int connection = may_visit() ? lobby_knock(&offer->flow) : -EAGAIN;

	if (connection >= 0) {
		lobby_leave(&offer->lobby);
		conclude(offer, visit(offer, connection));
	} else if (now >= offer->expires) {
		conclude(offer, REASON_NO_ANSWER);
	}
}

static enum reason add_offer(const struct offer_request *request, struct offer **result)
{
	const uint64_t now = clock_coarse();
	struct shm_offer *offer;
	enum reason reason;

	expire(now);
	offer = pool_alloc(&offer_pool);
	if (!offer)
		return REASON_NO_MEMORY;
	*offer = (struct shm_offer){
		.lobby = { .flow = &offer->flow, .admit = admit_from_lobby },
		.flow = request->flow,
		.handshake = { .kind = &handshake_for_link,
			       .connection = -1,
			       .ring_size = request->policy.ring_size,
			       .waiters = request->waiters },
		.entry = { &offer->handshake.connection, EPOLLIN, advance },
		.expires = now + OFFER_LIFETIME,
		.outcome = REASON_OFFERED,
	};
	sys_getsockopt(request->fd, SOL_SOCKET, SO_COOKIE, &offer->handshake.own_cookie,
		       sizeof(offer->handshake.own_cookie));
	reason = start(offer, request->only_look);
	if (reason != REASON_OFFERED) {
		hang_up(offer);
		pool_free(&offer_pool, offer);
		return reason;
	}
	*result = (struct offer *)offer;
	return REASON_OFFERED;
}

static enum reason shm_offer(const struct offer_request *request, struct offer **result)
{
	enum reason reason;

	if (pending_count >= config.upgrade.max_offers / 2)
		reactor_poll();
	lock_take(&reactor_lock);
	reason = add_offer(request, result);
	lock_drop(&reactor_lock);
	return reason;
}

static enum reason shm_collect(struct offer *base, struct link **link)
{
	struct shm_offer *offer = (struct shm_offer *)base;
	const uint64_t now = clock_coarse();
	enum reason outcome;

	lock_take(&reactor_lock);
	expire(now);
	if (offer->outcome == REASON_OFFERED && offer->state == IN_LOBBY)
		look_from_lobby(offer, now);
	outcome = offer->outcome;
	lock_drop(&reactor_lock);
	if (outcome != REASON_OFFERED) {
		*link = offer->handshake.link;
		pool_free(&offer_pool, offer);
	}
	return outcome;
}

static void shm_withdraw(struct offer *base)
{
	struct shm_offer *offer = (struct shm_offer *)base;

	lock_take(&reactor_lock);
	/* An answer that is already here is taken, so that the host sees us leave. */
	if (offer->outcome == REASON_OFFERED && offer->state == AWAITING_ANSWER)
		advance(&offer->entry, 0);
	conclude(offer, REASON_PEER_LEFT);
	if (offer->handshake.link)
		shm_link_destroy(offer->handshake.link);
	lock_drop(&reactor_lock);
	pool_free(&offer_pool, offer);
}

static void reset_in_child(void)
{
	list_init(&pending);
	pending_count = 0;
}
AT_FORK(reset_in_child);

const struct transport shm_transport = {
	.path = PATH_SHM,
	.offer = shm_offer,
	.collect = shm_collect,
	.withdraw = shm_withdraw,
	.listen = shm_listen,
	.look_up = shm_look_up,
};
