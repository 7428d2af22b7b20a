/*
 * How the two ends of a connection on one host find each other: at an abstract Unix address named
 * after the 4-tuple. The first to come binds it and the second connects.
 */
#include <errno.h>
#include <sys/epoll.h>

#include "base/at_fork.h"
#include "base/name.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "base/unix.h"
#include "transport/shm/offer.h"

#define CONNECT_ATTEMPTS 3

static struct list pending = LIST_INIT(pending);
static _Atomic uint32_t pending_count;

/* Its block gets the same name at both ends, and none that mail will give. */
static int attach(struct handshake *handshake, struct session *session, enum shm_side side,
		  int memory_fd, uint32_t ring_size)
{
	const uint64_t cookie = side == SHM_HOST ? handshake->own_cookie : handshake->owner.cookie;
	struct ring_slot slot = { .block_id = (uint32_t)cookie | UINT32_C(1) << 31,
				  .ring_size = ring_size };

	return ring_pool_add(&session->rings, &slot, memory_fd, 0) &&
			       mail_attach(container_of(handshake, struct shm_offer, handshake),
					   session, &slot, side)
		       ? 0
		       : -ENOMEM;
}

const struct handshake_kind handshake_for_link = { ring_slot_size, attach, SHM_MAX_RING };

bool rendezvous_is_crowded(void)
{
	return pending_count >= config.upgrade.max_offers;
}

void rendezvous_end(struct shm_offer *offer)
{
	reactor_remove(&offer->entry);
	ownfd_close(&offer->handshake.connection);
	pending_count -= list_is_linked(&offer->node);
	list_remove(&offer->node);
}

static void connection_ready(struct reactor_fd *entry, uint32_t events)
{
	(void)events;
	rendezvous_advance(container_of(entry, struct shm_offer, entry));
}

static enum reason await(struct shm_offer *offer, enum offer_state state, long fd)
{
	int error = ownfd_open(&offer->handshake.connection, fd);

	offer->entry =
		(struct reactor_fd){ &offer->handshake.connection, EPOLLIN, connection_ready };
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
	int error;

	/* The name was met in the thread's present namespace. */
	owner_close();
	error = owner_find(&handshake->owner, &offer->key.flow);
	if (error && owner_lacks_diag(IPPROTO_TCP))
		return REASON_NO_TCP_DIAG;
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
	rendezvous_end(offer);
	return host(offer, fd);
}

void rendezvous_advance(struct shm_offer *offer)
{
	if (offer->state == LISTENING)
		offer_conclude(offer, admit_guest(offer));
	else if (offer->state == AWAITING_HELLO)
		offer_conclude(offer, handshake_answer(&offer->handshake));
	else
		offer_conclude(offer, handshake_finish(&offer->handshake));
}

void rendezvous_expire(uint64_t now)
{
	while (!list_is_empty(&pending)) {
		struct shm_offer *oldest = container_of(pending.next, struct shm_offer, node);

		if (now < oldest->expires)
			return;
		/* The peer may have come while nobody here was looking. */
		rendezvous_advance(oldest);
		if (now >= oldest->expires)
			offer_conclude(oldest, REASON_NO_ANSWER);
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

enum reason rendezvous_start(struct shm_offer *offer)
{
	int fd, state;

	/* Visiting gets room beyond the cap, or two ends with full lists would never meet. */
	if (pending_count / 2 >= config.upgrade.max_offers)
		return REASON_NO_ANSWER;
	fd = unix_socket();
	state = fd < 0 ? fd
		       : meet(fd, &offer->key.flow, !offer->only_look && !rendezvous_is_crowded());
	if (state >= 0)
		return state == LISTENING ? await(offer, LISTENING, fd) : visit(offer, fd);
	if (fd >= 0)
		sys_close(fd);
	return state == -ECONNREFUSED || state == -EAGAIN ? REASON_NO_ANSWER
							  : reason_of_shortage(state);
}

static void reset_in_child(void)
{
	list_init(&pending);
	pending_count = 0;
}
AT_FORK(reset_in_child);
