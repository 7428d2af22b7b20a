#include "udp/route.h"

#include "base/hash.h"
#include "base/sys.h"
#include "session/owner.h"

#define ROUTE_COUNT 1024
#define ROUTE_WAYS 8
#define ROUTES_SIZE (ROUTE_COUNT * sizeof(struct route))

/* A receiver that is about to listen is found within a few datagrams. */
#define FIRST_RETRY (250 * MICROSECOND)
#define LAST_RETRY (500 * MILLISECOND)
/* A lookup across the fabric costs far more than one on this host. */
#define LAST_FABRIC_RETRY (30 * SECOND)
/* For what only a change of routes or devices can mend. */
#define SLOW_RETRY (10 * SECOND)
/* For this long, a receiver that does not answer may just not have read enough yet. */
#define ANSWER_PATIENCE SECOND
#define POLL_INTERVAL (50 * MICROSECOND)
/* A route stays on the kernel this long after a datagram that needs it, as more tend to follow. */
#define KERNEL_CALL_HOLD (100 * MILLISECOND)
#define SWEEP_INTERVAL (100 * MILLISECOND)
#define IDLE_LIMIT (30 * SECOND)

/* It passes over the sets that were never used, whose pages are not there yet. */
#define routes_for_each(route, sender)                           \
	for (struct route *route = next_route(sender, 0); route; \
	     route = next_route(sender, (size_t)(route - (sender)->routes) + 1))

_Static_assert(ROUTE_COUNT == ROUTE_WAYS * ROUTE_SETS, "a bit for each set");

static struct route *next_route(const struct dgram_sender *sender, size_t index)
{
	for (size_t set = index / ROUTE_WAYS; set < ROUTE_SETS; set = (set | 63) + 1) {
		const uint64_t rest = sender->used_sets[set / 64] >> set % 64;

		if (rest)
			return &sender->routes[max_u64(
				index, (set + (size_t)__builtin_ctzll(rest)) * ROUTE_WAYS)];
	}
	return NULL;
}

struct route *route_find(struct dgram *dgram, const struct endpoint *destination)
{
	struct dgram_sender *sender = &dgram->sender;
	const size_t number = (hash_endpoint(destination) & (ROUTE_COUNT - 1)) / ROUTE_WAYS;
	struct route *set, *weakest = NULL;

	if (!sender->routes)
		sender->routes = sys_map(ROUTES_SIZE, -1);
	if (!sender->routes) {
		dgram_set_reason(dgram, REASON_NO_MEMORY, NULL, NULL);
		return NULL;
	}
	sender->used_sets[number / 64] |= UINT64_C(1) << number % 64;
	set = &sender->routes[number * ROUTE_WAYS];
	for (struct route *route = set; route < set + ROUTE_WAYS; route++) {
		if (endpoint_equal(&route->flow.remote, destination))
			return route;
		if (!route->tx && (!weakest || route->sent < weakest->sent))
			weakest = route;
	}
	if (!weakest) {
		dgram_set_reason(dgram, REASON_TOO_MANY_PEERS, NULL, NULL);
		return NULL;
	}
	label_note_destination(dgram, destination);
	/* Only of a connected socket is it known where the datagrams so far went. */
	*weakest =
		(struct route){ .flow.remote = *destination,
				.sent = dgram->options.flow.remote.port ? config.upgrade.after_calls
									: 0,
				.gap = GAP_UNKNOWN,
				.after_kernel = true };
	return weakest;
}

/* `cause` is why it is not ready, for the history. */
static void set_state(struct dgram *dgram, struct route *route, enum route_state state,
		      enum reason cause)
{
	struct dgram_sender *sender = &dgram->sender;
	const bool was_ready = route->state == ROUTE_READY, ready = state == ROUTE_READY;

	sender->tx_channel_count +=
		(uint32_t)(state != ROUTE_KERNEL) - (route->state != ROUTE_KERNEL);
	sender->ready_count += (uint32_t)ready - was_ready;
	route->state = state;
	/* It starts the timer that gives the ring's pages back. */
	if (ready && !was_ready)
		dgram_want_upkeep(dgram);
	if (ready != was_ready && (ready || !sender->ready_count))
		dgram_set_path(dgram, TX, ready ? route->transport->path : PATH_KERNEL, cause);
}

static void close_tx(struct dgram *dgram, struct route *route, enum reason cause)
{
	if (!route->tx)
		return;
	set_state(dgram, route, ROUTE_KERNEL, cause);
	route->tx->ops->close(route->tx);
	route->tx = NULL;
	route->is_answered = false;
	route->after_kernel = true;
	route->gap = GAP_UNKNOWN;
}

static void set_reason(struct dgram *dgram, struct route *route, enum reason reason)
{
	if (route->reason != reason)
		dgram_set_reason(dgram, reason, &route->flow, &route->policy);
	route->reason = reason;
}

static bool is_early(const struct route *route, uint64_t now)
{
	return !route->first_try || now - route->first_try < ANSWER_PATIENCE;
}

static bool is_lasting(enum reason reason)
{
	return reason == REASON_RULE || reason == REASON_NOT_RDMA_PEER ||
	       reason == REASON_MULTICAST || reason == REASON_BROADCAST ||
	       reason == REASON_NO_WRITE_SEAL || reason == REASON_NO_COPY_MARK ||
	       reason == REASON_LINK_LOCAL || reason == REASON_SOCKET_OPTION ||
	       reason == REASON_NO_RDMA_LIBRARY || reason == REASON_IO_URING;
}

static enum reason explain(const struct route *route, enum reason reason)
{
	return eligibility_explain(reason, route->reason, &route->policy, &route->flow.remote,
				   route->interface);
}

static void note_failure(struct dgram *dgram, struct route *route, enum reason reason, uint64_t now)
{
	const bool over_fabric = route->tx && route->transport->uses_device;
	const uint64_t pause = min_u64(FIRST_RETRY << min_u64(route->failures++, 20), LAST_RETRY);
	const bool early = is_early(route, now);

	close_tx(dgram, route, reason);
	route->next_try = now + (is_lasting(reason) ? SLOW_RETRY : pause);
	/* In proportion to how long it has been failing. */
	if (over_fabric && !early)
		route->next_try = now + min_u64((now - route->first_try) / 2, LAST_FABRIC_RETRY);
	if (reason == REASON_NO_ANSWER || reason == REASON_YOUNG)
		reason = early ? REASON_OFFERED : REASON_NO_ANSWER;
	else if (reason == REASON_NO_RECEIVER && early)
		reason = REASON_OFFERED;
	set_reason(dgram, route, explain(route, reason));
	/* A receiver that leaves may bind again, and must then hear from the kernel. */
	route->failed = reason_fails(reason, &route->policy) && (is_lasting(reason) || !early);
}

/* It asks the kernel only when the reason is first given. */
static bool has_local_member(const struct route *route)
{
	struct owner member;

	if (route->reason && route->reason != REASON_OFFERED)
		return route->reason == REASON_NO_ANSWER;
	return !owner_find_receiver(&member, &route->flow.local, &route->flow.remote,
				    route->interface);
}

/* A publisher goes on listening. With RDMA on, the members may be on other hosts. */
static void note_no_member(struct dgram *dgram, struct route *route, uint64_t now)
{
	enum reason reason = REASON_NO_ANSWER;

	if (is_early(route, now))
		reason = REASON_OFFERED;
	else if (owner_lacks_diag(IPPROTO_UDP))
		reason = REASON_NO_UDP_DIAG;
	else if (config_wants_rdma() && route->policy.path != ALLOW_SHM && !has_local_member(route))
		reason = explain(route, REASON_MULTICAST);
	set_reason(dgram, route, reason);
	route->failed = reason_fails(reason, &route->policy);
}

static void check_tx(struct dgram *dgram, struct route *route, uint64_t now)
{
	const enum reason reason = route->tx->ops->state(route->tx);

	if (route->state == ROUTE_READY && reason) {
		route->first_try = now;
		route->failures = 0;
	}
	if (!reason) {
		route->reason = REASON_NONE;
		route->failed = false;
		route->is_answered = true;
		set_state(dgram, route, ROUTE_READY, REASON_NONE);
	} else if (reason == REASON_OFFERED) {
		set_state(dgram, route, ROUTE_PENDING, REASON_OFFERED);
		route->next_try = now + POLL_INTERVAL;
		if (endpoint_is_multicast(&route->flow.remote) && !route->transport->uses_device)
			note_no_member(dgram, route, now);
	} else {
		note_failure(dgram, route, reason, now);
	}
}

static bool has_origin(const struct route *route, const struct origin *origin)
{
	static const struct origin any;

	if (!memcmp(origin, &route->model.origin, sizeof(*origin)))
		return true;
	return route->is_usual && (!origin->interface || origin->interface == route->interface) &&
	       (!memcmp(origin->address, any.address, sizeof(any.address)) ||
		!memcmp(origin->address, route->flow.local.address, sizeof(any.address)));
}

void route_aim(struct dgram *dgram, struct route *route, const struct outgoing *outgoing)
{
	if (route->tx && has_origin(route, &outgoing->origin))
		return;
	if (route->tx) {
		route_give_way(dgram, route);
		route_bypass(dgram, route, REASON_KERNEL_CALL);
		close_tx(dgram, route, REASON_KERNEL_CALL);
	}
	route->model = *outgoing;
}

bool route_advance(struct dgram *dgram, struct route *route)
{
	enum reason reason;
	uint64_t now;

	if (route->sent < config.upgrade.after_calls && !endpoint_is_multicast(&route->flow.remote))
		return false;
	now = clock_now();
	if (now < route->next_try)
		return false;
	/* A channel that was only set aside is taken up again without a system call. */
	route->is_wanted =
		!route->is_answered && control_defers(&dgram->pollable.job, is_early(route, now));
	if (route->is_wanted)
		return false;
	if (route->tx) {
		check_tx(dgram, route, now);
		return route->state == ROUTE_READY;
	}
	if (!route->first_try)
		route->first_try = now;
	route->last_used = now;
	reason = route_look_up(dgram, route);
	if (reason != REASON_OFFERED) {
		note_failure(dgram, route, reason, now);
		return false;
	}
	set_state(dgram, route, ROUTE_PENDING, REASON_OFFERED);
	if (!route->failures)
		set_reason(dgram, route, REASON_OFFERED);
	return false;
}

void route_note_blockers(struct dgram *dgram, struct route *route)
{
	const enum reason reason = blockers_reason(dgram->side[TX].blockers);

	if (route->reason == reason)
		return;
	route->flow.local = dgram->options.flow.local;
	route->policy = dgram_policy(dgram, ROLE_CLIENT, &route->flow);
	set_reason(dgram, route, reason);
	route->failed = reason_fails(reason, &route->policy);
}

void route_fell_short(struct dgram *dgram, struct route *route)
{
	check_tx(dgram, route, clock_now());
}

void route_bypass(struct dgram *dgram, struct route *route, enum reason reason)
{
	if (!route->tx)
		return;
	set_state(dgram, route, ROUTE_PENDING, reason);
	route->next_try = clock_now() + KERNEL_CALL_HOLD;
	set_reason(dgram, route, reason);
}

void routes_bypass(struct dgram *dgram)
{
	routes_for_each(route, &dgram->sender) {
		if (!route->flow.remote.port)
			continue;
		route_bypass(dgram, route, REASON_KERNEL_CALL);
		route_give_way(dgram, route);
		route->gap = GAP_UNKNOWN;
	}
}

void route_recall(const struct dgram *dgram, const struct route *route)
{
	/* With a cork or such an option, they would not leave as they were sent. */
	if (route->tx && route->tx->ops->recall && !dgram->sender.corked &&
	    !dgram->options.keeps[TX])
		route->tx->ops->recall(route->tx, dgram_fd(dgram));
}

void routes_recall(const struct dgram *dgram)
{
	routes_for_each(route, &dgram->sender)
		route_recall(dgram, route);
}

void route_give_way(const struct dgram *dgram, struct route *route)
{
	if (!route->after_kernel)
		route_recall(dgram, route);
	route->after_kernel = true;
	if (route->tx && route->tx->ops->bypass)
		route->tx->ops->bypass(route->tx);
}

void route_begin_watch(struct dgram *dgram, struct route *route)
{
	if (route && route->tx && route->tx->ops->begin_watch &&
	    route->tx->ops->begin_watch(route->tx))
		dgram->sender.is_watched = route->is_watched = true;
}

void routes_end_watch(struct dgram *dgram)
{
	if (likely(!dgram->sender.is_watched))
		return;
	dgram->sender.is_watched = false;
	routes_for_each(route, &dgram->sender) {
		if (route->is_watched && route->tx && route->tx->ops->end_watch)
			route->tx->ops->end_watch(route->tx);
		route->is_watched = false;
	}
}

void dgram_expect_other_sender(struct dgram *dgram)
{
	routes_for_each(route, &dgram->sender) {
		if (route->state != ROUTE_READY)
			continue;
		route_give_way(dgram, route);
		route->gap = GAP_UNKNOWN;
		set_state(dgram, route, ROUTE_PENDING, REASON_SHARED);
	}
}

/* The control thread's part. One datagram earns one lookup, whose answer it then awaits. */
static void advance_wanted(struct dgram *dgram)
{
	routes_for_each(route, &dgram->sender)
		if ((route->is_wanted || route->state == ROUTE_PENDING) &&
		    !dgram->side[TX].blockers)
			route_advance(dgram, route);
}

bool routes_are_settling(const struct dgram *dgram)
{
	routes_for_each(route, &dgram->sender)
		if (route->state == ROUTE_PENDING && !route->is_answered)
			return true;
	return false;
}

void routes_review(struct dgram *dgram, uint64_t now)
{
	struct dgram_sender *sender = &dgram->sender;

	if (this_thread.is_control)
		advance_wanted(dgram);
	if (!sender->tx_channel_count || now < sender->next_sweep)
		return;
	sender->next_sweep = now + SWEEP_INTERVAL;
	now = clock_now();
	routes_for_each(route, sender) {
		if (!route->tx)
			continue;
		if (route->state == ROUTE_READY && route->tx->ops->follow)
			route->tx = route->tx->ops->follow(route->tx);
		if (route->sent != route->swept)
			route->last_used = now;
		route->swept = route->sent;
		if (now - route->last_used >= IDLE_LIMIT)
			close_tx(dgram, route, REASON_YOUNG);
		else if (route->state == ROUTE_READY)
			check_tx(dgram, route, now);
		else
			route_advance(dgram, route);
	}
}

bool routes_trim(const struct dgram *dgram)
{
	bool idle = true;

	routes_for_each(route, &dgram->sender)
		if (route->tx && route->tx->ops->trim)
			idle &= route->tx->ops->trim(route->tx);
	return idle;
}

void routes_close(struct dgram *dgram, bool only_devices)
{
	routes_for_each(route, &dgram->sender) {
		if (!route->flow.remote.port ||
		    (only_devices && (!route->tx || !route->transport->uses_device)))
			continue;
		close_tx(dgram, route, only_devices ? REASON_CREDENTIALS : REASON_OFFERED);
		route->next_try = route->first_try = route->failures = 0;
		route->reason = REASON_NONE;
		route->failed = false;
	}
}

void routes_free(struct dgram *dgram)
{
	if (dgram->sender.tx_channel_count)
		routes_close(dgram, false);
	routes_forget(dgram);
}

void routes_forget(struct dgram *dgram)
{
	struct dgram_sender *sender = &dgram->sender;

	if (sender->routes)
		sys_unmap(sender->routes, ROUTES_SIZE);
	memset(sender->used_sets, 0, sizeof(sender->used_sets));
	sender->routes = sender->last = NULL;
	sender->tx_channel_count = sender->ready_count = 0;
}
