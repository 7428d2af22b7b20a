#include "transport/rdma/rc/offer.h"

#include <string.h>

#include "base/at_fork.h"
#include "base/clock.h"
#include "base/pool.h"
#include "base/sys.h"
#include "session/backoff.h"
#include "transport/rdma/rc/knock.h"

/* The ends offer up to a second apart, and each may have its libraries to load first. */
#define LIFETIME (2 * SECOND + offer_answer_time())
#define HANDSHAKE_TIME (2 * offer_answer_time())
/* However many handshakes a stranger begins. */
#define LONGEST_LIFETIME (3 * LIFETIME)
/* A listener that only looks stays longer than a dialler pauses. Such a dialler tries once. */
#define GLANCE (500 * MILLISECOND)
#define GLANCE_INTERVAL (50 * MILLISECOND)
#define GLANCE_BURST 16
#define MAX_EVICTIONS 4
#define SHRUNK_RING_SHIFT 14

static struct pool offer_pool = POOL_INIT(struct rc_offer);
/* Those that dial, and those that listen: one kind must not crowd out its own other ends. */
static _Atomic uint32_t pending_offers[2];

/* How long the last rings took to make, which is a guess at how long the peer's take. */
static uint64_t memory_time;

uint64_t offer_answer_time(void)
{
	return rdma_timeout() + 250 * MILLISECOND + 2 * memory_time;
}

struct sockaddr_storage offer_address(const struct rc_offer *offer, const struct endpoint *endpoint,
				      uint16_t port)
{
	return fabric_address(endpoint, port, offer->scope);
}

enum reason offer_bind(struct rc_offer *offer, uint16_t port, struct rdma_cm_id **id)
{
	struct sockaddr_storage address = offer_address(offer, &offer->flow.local, port);
	struct device *device;
	const enum reason reason = fabric_bind(&offer->client, RDMA_PS_TCP, &address, id, &device);

	if (reason)
		return reason;
	if (!offer->device) {
		offer->device = device;
		device_use(device, &offer->user, (*id)->port_num);
	}
	fabric_set_traffic_class(*id, offer->traffic_class);
	return offer->device == device ? REASON_NONE : REASON_DEVICE_LOST;
}

enum reason offer_create_link(struct rc_offer *offer)
{
	return rc_create(offer->device, &offer->request, &offer->job, &offer->rc);
}

enum reason offer_add_memory(struct rc_offer *offer, uint8_t shift, struct wire_region *region)
{
	const uint64_t start = clock_now();
	const enum reason reason = rc_add_memory(offer->rc, shift, region);

	memory_time = clock_now() - start;
	if (reason && !offer->request.ring_size && shift > SHRUNK_RING_SHIFT) {
		offer->request.ring_size = UINT32_C(1) << SHRUNK_RING_SHIFT;
		offer->shrunk = true;
	}
	return reason;
}

bool offer_make_room(struct rc_offer *offer)
{
	if (offer->shrunk) {
		offer->shrunk = false;
		return true;
	}
	return (offer->evictions++ < MAX_EVICTIONS &&
		rc_evict_one(offer->hindrance == REASON_NO_LOCKED_MEMORY)) ||
	       rc_is_evicting();
}

void offer_extend(struct rc_offer *offer)
{
	offer->deadline = min_u64(max_u64(offer->deadline, clock_now() + HANDSHAKE_TIME),
				  offer->start_time + LONGEST_LIFETIME);
}

void offer_engage(struct rc_offer *offer)
{
	rc_open_receives(offer->rc);
	offer->attempt_time = clock_now();
	offer_extend(offer);
}

void offer_connect(struct rc_offer *offer, const struct wire_region *peer)
{
	const struct wire_transcript *transcript = &offer->transcript;
	const bool listens = offer->role == &listen_role;
	const uint8_t *request = transcript->request.nonce, *reply = transcript->reply.nonce;

	rc_connect(offer->rc, &offer->flow.remote, peer, listens ? reply : request,
		   listens ? request : reply);
}

void offer_drop_link(struct rc_offer *offer)
{
	struct rc *rc = offer->rc;

	if (offer->calling && worker_hold() == REASON_NONE) {
		rc_discard_at_next_event(rc, offer->id);
		offer->id = NULL;
	} else {
		fabric_destroy_id(&offer->id);
		if (rc)
			rc_discard(rc);
	}
	offer->calling = false;
	offer->rc = NULL;
}

struct rdma_conn_param offer_parameters(const struct rc_offer *offer, const void *data, size_t size)
{
	return (struct rdma_conn_param){ .private_data = data,
					 .private_data_len = (uint8_t)size,
					 .responder_resources = 1,
					 .initiator_depth = 1,
					 .retry_count = (uint8_t)config.rdma.retries,
					 .qp_num = rc_progress(offer->rc).qp_num };
}

uint32_t offer_qp_num(const struct rc_offer *offer)
{
	return offer->device->iwarp ? 0 : rc_progress(offer->rc).qp_num;
}

static void discard(struct rc_offer *offer)
{
	if (offer->link)
		rc_close(offer->link);
	pool_free(&offer_pool, offer);
}

static void conclude(struct rc_offer *offer, enum reason outcome, struct rc *link)
{
	bool withdrawn;

	pending_offers[offer->role == &listen_role]--;
	fabric_destroy_id(&offer->listener);
	knock_end(&offer->knock);
	list_remove(&offer->user.node);
	lock_take(&offer->lock);
	worker_cancel(&offer->job);
	offer->link = link;
	store_release(&offer->outcome, (uint8_t)outcome);
	withdrawn = offer->withdrawn;
	if (!withdrawn)
		wait_queue_wake(offer->waiters);
	lock_drop(&offer->lock);
	if (withdrawn)
		discard(offer);
}

void offer_fail(struct rc_offer *offer, enum reason reason)
{
	offer_drop_link(offer);
	conclude(offer, reason, NULL);
	worker_release();
}

void offer_succeed(struct rc_offer *offer)
{
	struct rc *rc = offer->rc;

	rc_start(rc, offer->id, offer->needs_attention);
	conclude(offer, REASON_NONE, rc);
}

static bool is_withdrawn(struct rc_offer *offer)
{
	bool withdrawn;

	lock_take(&offer->lock);
	withdrawn = offer->withdrawn;
	lock_drop(&offer->lock);
	return withdrawn;
}

static enum reason begin(struct rc_offer *offer)
{
	const bool listens = offer->role == &listen_role;
	enum reason reason = fabric_open();

	if (!reason)
		reason = proof_prepare();
	if (reason)
		return reason;
	offer->start_time = clock_now();
	offer->deadline = offer->start_time + (offer->only_look && listens ? GLANCE : LIFETIME);
	return REASON_NONE;
}

static void run(struct job *job)
{
	struct rc_offer *offer = container_of(job, struct rc_offer, job);
	enum reason reason = is_withdrawn(offer) ? REASON_PEER_LEFT : REASON_NONE;

	if (!reason && !offer->deadline)
		reason = begin(offer);
	else if (!reason && clock_now() >= offer->deadline)
		reason = offer->hindrance;
	if (reason) {
		offer_fail(offer, reason);
		return;
	}
	worker_post(job, offer->deadline);
	offer->role->step(offer);
}

static void connection_event(struct fabric_client *client, const struct fabric_event *event)
{
	struct rc_offer *offer = container_of(client, struct rc_offer, client);

	offer->calling = false;
	offer->role->event(offer, event);
}

static void device_lost(struct device_user *user)
{
	struct rc_offer *offer = container_of(user, struct rc_offer, user);

	offer->calling = false;
	offer_fail(offer, REASON_DEVICE_LOST);
}

/* What only the socket itself can tell. */
static void describe_socket(struct rc_offer *offer, int fd)
{
	struct sockaddr_in6 address = { 0 };
	socklen_t size = sizeof(address);

	if (endpoint_is_ipv4(&offer->flow.local)) {
		offer->traffic_class =
			fabric_traffic_class(sys_socket_option(fd, IPPROTO_IP, IP_TOS));
		return;
	}
	offer->traffic_class =
		fabric_traffic_class(sys_socket_option(fd, IPPROTO_IPV6, IPV6_TCLASS));
	if (!sys_call(SYS_getsockname, fd, &address, &size))
		offer->scope = address.sin6_scope_id;
}

/* Streams with plain peers keep looking, and each look by a dialler costs a QP and packets. */
static bool may_glance(void)
{
	static _Atomic uint64_t paid_until;
	const uint64_t now = clock_coarse(), until = max_u64(load_relaxed(&paid_until), now);

	if (until - now > GLANCE_BURST * GLANCE_INTERVAL)
		return false;
	store_relaxed(&paid_until, until + GLANCE_INTERVAL);
	return true;
}

enum reason rc_offer(const struct offer_request *request, struct offer **result)
{
	const bool listens = wire_listens(&request->flow);
	enum reason reason = fabric_known_obstacle();
	struct rc_offer *offer;

	if (reason)
		return reason;
	if (endpoint_is_loopback(&request->flow.local))
		return REASON_NO_DEVICE;
	if (backoff_applies(&request->flow.remote, clock_now()))
		return REASON_LINK_FAILED;
	if (load_relaxed(&pending_offers[listens]) >= config.upgrade.max_offers)
		return REASON_TOO_MANY_OFFERS;
	if (request->only_look && !listens && !may_glance())
		return REASON_NO_ANSWER;
	offer = pool_alloc(&offer_pool);
	if (!offer)
		return REASON_NO_MEMORY;
	reason = worker_hold();
	if (reason) {
		pool_free(&offer_pool, offer);
		return reason;
	}
	*offer = (struct rc_offer){ .waiters = request->waiters,
				    .outcome = REASON_OFFERED,
				    .role = listens ? &listen_role : &dial_role,
				    .needs_attention = request->needs_attention,
				    .flow = request->flow,
				    .request = { request->policy.ring_size, request->home,
						 !request->policy.ring_size },
				    .only_look = request->only_look,
				    .job.run = run,
				    .knock = -1,
				    .client.event = connection_event,
				    .user.lost = device_lost,
				    .hindrance = REASON_NO_ANSWER,
				    .transcript = wire_transcript_for(&request->flow) };
	describe_socket(offer, request->fd);
	pending_offers[listens]++;
	*result = (struct offer *)offer;
	worker_post(&offer->job, 0);
	return REASON_OFFERED;
}

enum reason rc_collect(struct offer *base, struct link **link)
{
	struct rc_offer *offer = (struct rc_offer *)base;
	enum reason reason = load_acquire(&offer->outcome);

	if (reason == REASON_OFFERED)
		return reason;
	/* The worker may still be signalling. */
	lock_take(&offer->lock);
	lock_drop(&offer->lock);
	if (!reason)
		reason = rc_hand_over(offer->link, offer->waiters, link);
	if (!reason)
		offer->link = NULL;
	discard(offer);
	return reason;
}

void rc_withdraw(struct offer *base)
{
	struct rc_offer *offer = (struct rc_offer *)base;
	bool concluded;

	lock_take(&offer->lock);
	offer->withdrawn = true;
	concluded = load_relaxed(&offer->outcome) != REASON_OFFERED;
	if (!concluded)
		worker_post(&offer->job, 0);
	lock_drop(&offer->lock);
	if (concluded)
		discard(offer);
}

static void reset_in_child(void)
{
	pending_offers[0] = pending_offers[1] = 0;
}
AT_FORK(reset_in_child);
