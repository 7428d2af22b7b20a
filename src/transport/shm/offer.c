/* The life of an offer, and the transport's entry in the table. */
#include "transport/shm/offer.h"

#include "base/pool.h"
#include "base/sys.h"
#include "ring/memory.h"
#include "transport/shm/datagram.h"
#include "transport/shm/group.h"
#include "transport/shm/transport.h"

/* Mail takes a few calls on the connection, each of which looks twice. */
#define LOOKS_FOR_MAIL 12
/* A waiter that spins makes as many looks while the peer is still waking. */
#define TIME_FOR_MAIL (200 * MICROSECOND)

static struct pool offer_pool = POOL_INIT(struct shm_offer);

void offer_conclude(struct shm_offer *offer, enum reason outcome)
{
	if (outcome == REASON_OFFERED || offer->outcome != REASON_OFFERED)
		return;
	rendezvous_end(offer);
	mail_end(offer);
	offer->outcome = outcome;
	if (outcome != REASON_NONE && offer->link) {
		shm_link_destroy(offer->link);
		offer->link = NULL;
	}
	if (!session_older(NULL))
		owner_close();
	wait_queue_wake(offer->waiters);
}

/* Under a limit on address space, rings beyond a small share of it are no larger than idle ones. */
static uint32_t choose_ring_size(uint32_t wish)
{
	const size_t allowance = memory_allowance();

	if (ring_slot_size(wish ? wish : SHM_MAX_RING) <= allowance)
		return wish;
	if (!wish && ring_slot_size(SHM_DEFAULT_RING) <= allowance)
		return SHM_DEFAULT_RING;
	return (uint32_t)min_size(wish ? wish : RESIDENT_SIZE, RESIDENT_SIZE);
}

/* Mail may still come if the peer is not at the name. */
static void go_to_name(struct shm_offer *offer)
{
	const enum reason reason = rendezvous_start(offer);
	const bool is_crowded = !offer->only_look && rendezvous_is_crowded();

	if (reason != REASON_NO_ANSWER || offer->state != AWAITING_MAIL)
		offer_conclude(offer, reason);
	else if (!session_older(NULL) || (offer->only_look && !offer->has_mailed))
		offer_conclude(offer, is_crowded ? REASON_TOO_MANY_OFFERS : reason);
}

static void start(struct shm_offer *offer, const struct offer_request *request,
		  bool has_done_enough)
{
	const uint64_t now = clock_coarse();

	rendezvous_expire(now);
	*offer = (struct shm_offer){
		.key.flow = request->flow,
		.handshake = { .kind = &handshake_for_link,
			       .connection = -1,
			       .ring_size = choose_ring_size(request->policy.ring_size) },
		.only_look = request->only_look,
		.counts_from = request->is_expected ? clock_now() + TIME_FOR_MAIL : 0,
		.expires = now + OFFER_LIFETIME,
		.outcome = REASON_OFFERED,
		.waiters = request->waiters,
	};
	offer->handshake.own_cookie = sys_socket_cookie(request->fd, SO_COOKIE);
	/* A server may have thousands of peers, and its client few. */
	mail_start(offer, request->role != ROLE_SERVER);
	if (has_done_enough)
		offer->looks = LOOKS_FOR_MAIL - 1;
	else if (offer->outcome == REASON_OFFERED &&
		 (!session_older(NULL) || request->only_look || !config.upgrade.after_calls))
		go_to_name(offer);
}

static enum reason shm_offer(const struct offer_request *request, struct offer **result)
{
	struct shm_offer *offer = pool_alloc(&offer_pool);
	bool has_done_enough;
	enum reason outcome;

	if (!offer)
		return REASON_NO_MEMORY;
	/* A process's first offer is spread over two upkeeps, so that no message waits for it all.
	 */
	has_done_enough = config.upgrade.after_calls && !request->only_look && reactor_prepare();
	/* In a burst of offers, answers that nobody took would stop further ones. */
	if (mail_is_awaited() || (request->is_expected && request->role == ROLE_SERVER) ||
	    (request->only_look && session_older(NULL)))
		reactor_poll();
	lock_take(&reactor_lock);
	start(offer, request, has_done_enough);
	outcome = offer->outcome;
	lock_drop(&reactor_lock);
	if (outcome && outcome != REASON_OFFERED) {
		pool_free(&offer_pool, offer);
		return outcome;
	}
	*result = (struct offer *)offer;
	return REASON_OFFERED;
}

/* It holds nothing scarce, so it lasts for as long as its socket lies idle. */
static void await_mail(struct shm_offer *offer, uint64_t now)
{
	if (offer->is_held_up)
		mail_ask(offer);
	if (offer->counts_from && clock_now() < offer->counts_from)
		return;
	if (++offer->looks % LOOKS_FOR_MAIL == 0 || now >= offer->expires)
		go_to_name(offer);
	if (offer->state == AWAITING_MAIL && now >= offer->expires &&
	    offer->looks >= LOOKS_FOR_MAIL)
		offer_conclude(offer, REASON_NO_ANSWER);
}

static enum reason shm_collect(struct offer *base, struct link **link)
{
	struct shm_offer *offer = (struct shm_offer *)base;
	const uint64_t now = clock_coarse();
	enum reason outcome;

	lock_take(&reactor_lock);
	rendezvous_expire(now);
	if (offer->outcome == REASON_OFFERED && offer->state == AWAITING_MAIL)
		await_mail(offer, now);
	outcome = offer->outcome;
	lock_drop(&reactor_lock);
	if (outcome != REASON_OFFERED) {
		*link = offer->link;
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
		rendezvous_advance(offer);
	offer_conclude(offer, REASON_PEER_LEFT);
	if (offer->link)
		shm_link_destroy(offer->link);
	lock_drop(&reactor_lock);
	pool_free(&offer_pool, offer);
}

const struct transport shm_transport = {
	.path = PATH_SHM,
	.offer = shm_offer,
	.collect = shm_collect,
	.withdraw = shm_withdraw,
	.listen = shm_listen,
	.look_up = shm_look_up,
	.subscribe = shm_subscribe,
	.show_presence = shm_show_presence,
	.end_presence = shm_end_presence,
	.beat = shm_renew_leases,
};
