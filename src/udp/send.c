/* Sends datagrams through the tx channel of their destination, where it has one that is ready. */
#include <errno.h>
#include <limits.h>

#include "base/envelope.h"
#include "base/scratch.h"
#include "base/sys.h"
#include "base/user_memory.h"
#include "udp/route.h"

/* Flags that make no difference to a send that never waits. */
#define PLAIN_FLAGS (MSG_DONTWAIT | MSG_NOSIGNAL | MSG_CONFIRM | MSG_EOR | MSG_BATCH)
/*
 * How many milliseconds the kernel's copy of a mirrored datagram waits for room. The waits are
 * counted, since by the clock a thread that was kept from its processor would not even try.
 */
#define COPY_WAITS 5000

/* False for whatever the kernel might refuse, or read in a way of its own. */
static ALWAYS_INLINE bool find_destination(const struct dgram *dgram, const struct msghdr *message,
					   struct endpoint *destination)
{
	const struct sockaddr *name = message->msg_name;

	if (!name || !message->msg_namelen) {
		*destination = dgram->options.flow.remote;
		return destination->port;
	}
	if (message->msg_namelen > sizeof(struct sockaddr_storage) ||
	    !user_can_read(name, message->msg_namelen) ||
	    !endpoint_from_sockaddr(destination, name, message->msg_namelen))
		return false;
	return destination->port && (name->sa_family == AF_INET || dgram->options.ipv6);
}

/* The kernel may accept such an address, and then it could mean any of the routes. */
static bool is_unusual_name(const struct msghdr *message)
{
	const struct sockaddr *name = message->msg_name;
	const socklen_t size = message->msg_namelen;

	if (!name || size < sizeof(name->sa_family) ||
	    !user_can_read(name, sizeof(name->sa_family)))
		return false;
	return name->sa_family == AF_UNSPEC || size > sizeof(struct sockaddr_storage) ||
	       (name->sa_family == AF_INET6 &&
		size >= offsetof(struct sockaddr_in6, sin6_scope_id) &&
		size < sizeof(struct sockaddr_in6));
}

static ALWAYS_INLINE struct route *route_of(struct dgram *dgram, const struct msghdr *message)
{
	struct dgram_sender *sender = &dgram->sender;
	struct endpoint destination;

	if (unlikely(!find_destination(dgram, message, &destination))) {
		if (is_unusual_name(message))
			routes_bypass(dgram);
		return NULL;
	}
	if (unlikely(!sender->last || !endpoint_equal(&sender->last->flow.remote, &destination)))
		sender->last = route_find(dgram, &destination);
	return sender->last;
}

/* A message on its way to a tx channel. With segments, the datagram has the bytes of them all. */
struct plan {
	struct datagram datagram;
	struct outgoing outgoing;
};

/* An IPv6 group within one interface or link, for which an address's scope id names the way. */
static ALWAYS_INLINE bool needs_scope(const struct endpoint *group)
{
	return group->address[0] == 0xff && (group->address[1] & 0xf) - 1U < 2;
}

static ALWAYS_INLINE bool read_outgoing(const struct dgram *dgram, const struct route *route,
					const struct msghdr *message, struct outgoing *outgoing)
{
	const bool ipv4 = endpoint_is_ipv4(&route->flow.remote);

	*outgoing = outgoing_by_options(&dgram->options, ipv4);
	if (unlikely(needs_scope(&route->flow.remote)) && message->msg_name &&
	    message->msg_namelen) {
		memcpy(&outgoing->origin.interface,
		       (const char *)message->msg_name +
			       offsetof(struct sockaddr_in6, sin6_scope_id),
		       sizeof(outgoing->origin.interface));
		if (outgoing->origin.interface)
			return !message->msg_controllen;
	}
	return likely(!message->msg_controllen) ||
	       outgoing_overlay(outgoing, &dgram->options, message, ipv4);
}

/* False if only the kernel can send it, or say what is wrong with it. */
static ALWAYS_INLINE bool describe(const struct dgram *dgram, struct route *route,
				   const struct msghdr *message, struct plan *plan)
{
	size_t size = 0;

	if (unlikely(message->msg_iovlen > IOV_MAX ||
		     !user_can_read(message->msg_iov, message->msg_iovlen * sizeof(struct iovec))))
		return false;
	for (size_t i = 0; i < message->msg_iovlen; i++) {
		const struct iovec *part = &message->msg_iov[i];

		if (unlikely(part->iov_len > DATAGRAM_MAX_SIZE ||
			     !user_can_read(part->iov_base, part->iov_len)))
			return false;
		size += part->iov_len;
	}
	plan->datagram = (struct datagram){ .parts = message->msg_iov,
					    .size = size,
					    .flags = route->flags,
					    .traffic_class = plan->outgoing.traffic_class };
	return unlikely(plan->outgoing.segment)
		       ? route_takes_segments(dgram, route, size, plan->outgoing.segment)
		       : size <= route->max_size;
}

/* Where the kernel's copy might have to wait, the program's own call is the one to. */
static ALWAYS_INLINE bool reserve_copy(struct dgram *dgram, const struct route *route, size_t size)
{
	struct send_room *room = &dgram->sender.copy_room;

	if (likely(!(route->flags & DATAGRAM_MIRRORED)))
		return true;
	if (!send_room_find(room, dgram_fd(dgram), -1))
		return false;
	send_room_charge(room, size);
	return true;
}

/* Returns the route if its tx channel is to have the message. Otherwise the kernel is. */
static ALWAYS_INLINE struct route *make_plan(struct dgram *dgram, const struct msghdr *message,
					     int flags, struct plan *plan)
{
	struct route *route = route_of(dgram, message);
	bool is_plain;

	if (unlikely(!route))
		return NULL;
	is_plain = !(flags & ~PLAIN_FLAGS) && !dgram->sender.corked &&
		   read_outgoing(dgram, route, message, &plan->outgoing);
	if (is_plain && unlikely(route->state != ROUTE_READY || !route->is_usual ||
				 message->msg_controllen || plan->outgoing.origin.interface))
		route_aim(dgram, route, &plan->outgoing);
	if (likely(is_plain &&
		   (likely(route->state == ROUTE_READY) || route_advance(dgram, route))) &&
	    (likely(!plan->outgoing.stamps.flags) ||
	     stamps_allow_fast_send(dgram, route, &plan->outgoing.stamps))) {
		const bool is_valid = describe(dgram, route, message, plan);

		if (likely(is_valid && reserve_copy(dgram, route, plan->datagram.size)))
			return route;
		/* The kernel will refuse it, which leaves the route as it is. */
		if (!is_valid && !plan->outgoing.segment)
			return NULL;
	}
	if (!is_plain) {
		route_bypass(dgram, route, REASON_KERNEL_CALL);
		dgram_set_reason(dgram, REASON_KERNEL_CALL, &route->flow, &route->policy);
	}
	route->sent++;
	route_give_way(dgram, route);
	/* Its channel may have to be emptied before it can take the next one in order. */
	if (route->state == ROUTE_READY)
		route_fell_short(dgram, route);
	/* Other calls may make any number of datagrams. */
	route->gap = is_plain && !plan->outgoing.segment && route->gap < GAP_UNKNOWN
			     ? route->gap + 1
			     : GAP_UNKNOWN;
	return NULL;
}

/* The fast copy has gone, so the call has succeeded whatever becomes of this one. */
static NOINLINE void mirror(struct dgram *dgram, struct mmsghdr *messages, size_t count)
{
	struct pollfd room = { .fd = dgram_fd(dgram), .events = POLLOUT };

	for (unsigned int waits = 0; count && waits < COPY_WAITS;) {
		const long sent = sys_call(SYS_sendmmsg, room.fd, messages, count,
					   MSG_DONTWAIT | MSG_NOSIGNAL);
		struct timespec pause = clock_to_timespec(MILLISECOND);

		if (sent == -EAGAIN) {
			sys_call(SYS_ppoll, &room, 1, &pause, NULL, SYS_SIGSET_SIZE);
			waits++;
			continue;
		}
		stamps_note_kernel_sends(dgram, messages, sent > 0 ? (size_t)sent : 0, 0);
		messages += sent > 0 ? sent : 1;
		count -= sent > 0 ? (size_t)sent : 1;
	}
	dgram->sender.may_be_full = true;
	send_room_find(&dgram->sender.copy_room, room.fd, -1);
}

/* The count is no use where datagrams may have been recalled, or come as two copies. */
static void mark_return(const struct route *route, struct datagram *datagram)
{
	datagram->flags |= DATAGRAM_AFTER_KERNEL;
	if (route->gap < GAP_UNKNOWN && !route->tx->ops->recall &&
	    !endpoint_is_multicast(&route->flow.remote))
		datagram->gap = (uint16_t)route->gap;
}

static ALWAYS_INLINE size_t transmit(struct dgram *dgram, struct route *route,
				     struct datagram *batch, size_t count)
{
	struct direction_stats *stats = &dgram->stats->direction[TX];
	size_t taken, bytes = 0;

	if (unlikely(route->after_kernel))
		mark_return(route, batch);
	taken = route->tx->ops->send(route->tx, batch, count);
	for (size_t i = 0; i < taken; i++)
		bytes += batch[i].size;
	if (unlikely(route->after_kernel) && taken) {
		route->after_kernel = false;
		route->gap = 0;
	}
	route->sent += (uint32_t)taken;
	stats_add(&stats->fast_calls, taken);
	stats_add(&stats->fast_bytes, bytes);
	for (size_t i = 0; tap_is_on() && i < taken; i++)
		dgram_tap_fast_send(dgram, route, &batch[i]);
	return taken;
}

/* The tx channel stopped within one send, which has succeeded by now. */
static NOINLINE void finish_segments(struct dgram *dgram, struct route *route,
				     const struct plan *plan, struct datagram rest)
{
	const struct envelope envelope = { .flow = route->flow,
					   .segment = plan->outgoing.segment,
					   .traffic_class = rest.traffic_class };
	struct scratch scratch;
	struct iovec whole = { scratch_take(&scratch, rest.size), rest.size };

	route_fell_short(dgram, route);
	route_give_way(dgram, route);
	route->gap = GAP_UNKNOWN;
	if (tap_is_on())
		dgram_tap_segments(dgram, route, &rest, plan->outgoing.segment);
	if (whole.iov_base && !(route->flags & DATAGRAM_MIRRORED)) {
		datagram_take(&rest, whole.iov_base, rest.size);
		envelope_send(&envelope, dgram_fd(dgram), &whole, 1);
	}
	scratch_drop(&scratch);
}

/* Returns 1 if the message is sent, and otherwise 0. */
static NOINLINE size_t transmit_segments(struct dgram *dgram, struct route *route,
					 const struct plan *plan)
{
	const size_t segment = plan->outgoing.segment;
	struct datagram batch[DATAGRAM_MAX_BATCH], rest = plan->datagram;
	size_t count = 0, taken;

	do {
		batch[count] = rest;
		batch[count].size = min_size(rest.size, segment);
		datagram_take(&rest, NULL, batch[count++].size);
		rest.flags |= DATAGRAM_JOINED;
	} while (rest.size);
	taken = transmit(dgram, route, batch, count);
	if (taken && taken < count) {
		batch[taken].size = plan->datagram.size - taken * segment;
		finish_segments(dgram, route, plan, batch[taken]);
	}
	return taken != 0;
}

/* Takes along the next messages that go the same way. */
static NOINLINE size_t transmit_batch(struct dgram *dgram, struct route *route,
				      const struct plan *first, struct mmsghdr *messages,
				      size_t count)
{
	struct datagram batch[DATAGRAM_MAX_BATCH];
	struct endpoint destination;
	struct plan plan;
	size_t size = 1;

	batch[0] = first->datagram;
	while (size < min_size(count, DATAGRAM_MAX_BATCH) &&
	       find_destination(dgram, &messages[size].msg_hdr, &destination) &&
	       endpoint_equal(&destination, &route->flow.remote) &&
	       read_outgoing(dgram, route, &messages[size].msg_hdr, &plan.outgoing) &&
	       !plan.outgoing.segment && !plan.outgoing.stamps.flags &&
	       !memcmp(&plan.outgoing.origin, &first->outgoing.origin, sizeof(struct origin)) &&
	       describe(dgram, route, &messages[size].msg_hdr, &plan) &&
	       (!(route->flags & DATAGRAM_MIRRORED) || dgram->sender.copy_room.left > 0) &&
	       reserve_copy(dgram, route, plan.datagram.size))
		batch[size++] = plan.datagram;
	size = transmit(dgram, route, batch, size);
	for (size_t i = 1; i < size; i++)
		messages[i].msg_len = (unsigned int)batch[i].size;
	return size;
}

static bool is_for_group(const struct msghdr *message)
{
	struct endpoint destination;

	return message->msg_name && message->msg_namelen <= sizeof(struct sockaddr_storage) &&
	       user_can_read(message->msg_name, message->msg_namelen) &&
	       endpoint_from_sockaddr(&destination, message->msg_name, message->msg_namelen) &&
	       endpoint_is_multicast(&destination);
}

/* Counts the messages after the first that the kernel is to have too, so that one call does. */
static NOINLINE int send_plain(struct dgram *dgram, const struct mmsghdr *messages,
			       unsigned int count, int flags, unsigned int *plain)
{
	const bool has_routes = dgram->state != DGRAM_YOUNG && !dgram->side[TX].blockers;
	struct route *route =
		dgram->state == DGRAM_MATURE && (config.rule_count || config.policy.on_fallback)
			? route_of(dgram, &messages->msg_hdr)
			: NULL;
	struct plan unused;

	if (route && !has_routes)
		route_note_blockers(dgram, route);
	if (route && route->failed)
		return -ENOLINK;
	/* A group's members do not answer, so there is no reason to wait for more traffic. */
	if (dgram->state == DGRAM_YOUNG && config.rule_count && is_for_group(&messages->msg_hdr))
		dgram_want_upkeep(dgram);
	*plain = has_routes ? 1 : count;
	while (*plain < count && !make_plan(dgram, &messages[*plain].msg_hdr, flags, &unused))
		++*plain;
	if (flags & MSG_MORE)
		dgram->sender.corked = true;
	route_begin_watch(dgram, dgram->sender.last);
	return 0;
}

int dgram_send(struct dgram *dgram, struct mmsghdr *messages, unsigned int count, int flags,
	       unsigned int *plain)
{
	struct plan first;
	const int error =
		unlikely(load_relaxed(&dgram->kept_error)) ? dgram_take_error(dgram, 0) : 0;
	struct route *route = NULL;

	if (unlikely(error))
		return -error;
	if (likely(dgram->state != DGRAM_YOUNG && !dgram->side[TX].blockers))
		route = make_plan(dgram, &messages->msg_hdr, flags, &first);
	if (likely(route)) {
		const uint64_t time = unlikely(first.outgoing.stamps.flags) ? clock_wall() : 0;
		size_t taken;

		if (unlikely(first.outgoing.segment))
			taken = transmit_segments(dgram, route, &first);
		else if (likely(count == 1) || time)
			taken = transmit(dgram, route, &first.datagram, 1);
		else
			taken = transmit_batch(dgram, route, &first, messages, count);
		if (likely(taken)) {
			messages->msg_len = (unsigned int)first.datagram.size;
			if (unlikely(route->flags & DATAGRAM_MIRRORED))
				mirror(dgram, messages, taken);
			else if (unlikely(time))
				stamps_note_fast_send(dgram, route, &first.datagram,
						      &first.outgoing.stamps, time);
			return (int)taken;
		}
		route_fell_short(dgram, route);
		route_give_way(dgram, route);
		route->gap = first.outgoing.segment ? GAP_UNKNOWN
						    : route->gap + (route->gap < GAP_UNKNOWN);
	}
	return send_plain(dgram, messages, count, flags, plain);
}

/* Compares the fields where they lie, which is quicker than making an endpoint of them. */
static ALWAYS_INLINE bool leads_to(const struct dgram *dgram, const struct route *route,
				   const struct sockaddr *name, socklen_t name_size)
{
	const struct msghdr message = { .msg_name = (void *)name, .msg_namelen = name_size };
	const struct endpoint *remote = &route->flow.remote;
	struct endpoint destination;
	struct sockaddr_in v4;

	if (!name || name_size != sizeof(v4))
		return (!name || name_size) && !needs_scope(remote) &&
		       find_destination(dgram, &message, &destination) &&
		       endpoint_equal(remote, &destination);
	if (unlikely(!user_can_read(name, sizeof(v4))))
		return false;
	memcpy(&v4, name, sizeof(v4));
	return v4.sin_family == AF_INET && v4.sin_port == remote->port &&
	       endpoint_is_ipv4(remote) &&
	       !memcmp(&v4.sin_addr, remote->address + 12, sizeof(v4.sin_addr));
}

bool dgram_send_quickly(struct dgram *dgram, const struct iovec *part, int flags,
			const struct sockaddr *name, socklen_t name_size)
{
	struct route *route = dgram->sender.last;
	struct direction_stats *stats;

	if (unlikely(!route || dgram->state == DGRAM_YOUNG || dgram->side[TX].blockers ||
		     load_relaxed(&dgram->kept_error) || dgram->sender.corked ||
		     flags & ~PLAIN_FLAGS || route->state != ROUTE_READY || route->after_kernel ||
		     !route->is_usual || !dgram->options.has_plain_sends ||
		     part->iov_len > route->max_size || !leads_to(dgram, route, name, name_size) ||
		     !user_can_read(part->iov_base, part->iov_len) ||
		     !reserve_copy(dgram, route, part->iov_len)))
		return false;
	if (unlikely(!route->tx->ops->send(
		    route->tx,
		    &(struct datagram){ .parts = part,
					.size = part->iov_len,
					.flags = route->flags,
					.traffic_class = route->traffic_class },
		    1))) {
		route_fell_short(dgram, route);
		route_give_way(dgram, route);
		return false;
	}
	route->sent++;
	stats = &dgram->stats->direction[TX];
	stats_add(&stats->fast_calls, 1);
	stats_add(&stats->fast_bytes, part->iov_len);
	if (tap_is_on())
		dgram_tap_fast_send(dgram, route,
				    &(struct datagram){ .parts = part, .size = part->iov_len });
	if (unlikely(route->flags & DATAGRAM_MIRRORED))
		mirror(dgram,
		       &(struct mmsghdr){ .msg_hdr = { .msg_name = (void *)name,
						       .msg_namelen = name_size,
						       .msg_iov = (struct iovec *)part,
						       .msg_iovlen = 1 } },
		       1);
	return true;
}

void dgram_sent(struct dgram *dgram, const struct mmsghdr *messages, unsigned int count, int flags)
{
	struct dgram_sender *sender = &dgram->sender;
	size_t size = 0;

	for (unsigned int i = 0; i < count; i++)
		size += messages[i].msg_len;
	routes_end_watch(dgram);
	for (unsigned int i = 0; dgram_tap_is_on() && i < count; i++)
		dgram_tap_kernel_send(dgram, &messages[i], flags);
	if (!count && dgram_tap_is_on())
		dgram_tap_failed_send(dgram);
	stamps_note_kernel_sends(dgram, messages, count, flags);
	if (count && !(flags & MSG_MORE))
		sender->corked = false;
	/* The kernel wakes writers whenever a datagram has left, and after a refusal. */
	sender->may_be_full = true;
	sender->copy_room.left = 0;
	sender->room_edges++;
	dgram_count_kernel(dgram, TX, count, size);
	if (!dgram->pollable.managed)
		return;
	/* On one host the answer to a closed port is in by now. */
	socket_watch_doubt(&dgram->watch, POLLERR);
	wait_queue_wake(&dgram->pollable.waiters);
}
