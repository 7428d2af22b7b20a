/*
 * Which senders on this host a member hears through shared memory: those whose datagrams to the
 * group the kernel itself has brought, so that no firewall is stepped around. A read does not say
 * where a datagram was sent to, so now and then a few are peeked at first.
 */
#include <linux/sockios.h>

#include "base/netlink.h"
#include "base/sys.h"
#include "session/owner.h"
#include "udp/internal.h"

#define SAMPLES 32
#define FIRST_PAUSE (2 * MILLISECOND)
#define LAST_PAUSE (4 * SECOND)

/* The start of the kernel's next datagram, with whatever control data the socket asks for. */
struct glimpse {
	struct msghdr message;
	struct sockaddr_in6 source;
	alignas(struct cmsghdr) char control[320];
};

static long glimpse_at(const struct dgram *dgram, struct glimpse *glimpse)
{
	glimpse->message = (struct msghdr){ .msg_name = &glimpse->source,
					    .msg_namelen = sizeof(glimpse->source),
					    .msg_control = glimpse->control,
					    .msg_controllen = sizeof(glimpse->control) };
	return sys_call(SYS_recvmsg, dgram_fd(dgram), &glimpse->message, MSG_PEEK | MSG_DONTWAIT);
}

/* A peek would take a pending error, which only this process could then be given. */
static bool may_peek(const struct dgram *dgram)
{
	return !socket_watch_suspects(&dgram->watch, POLLERR);
}

/* After a peek that began at `asked` and gave that time, or 0. Returns 0 if it was not stamped. */
static uint64_t true_stamp(struct dgram *dgram, uint64_t time, uint64_t asked)
{
	uint64_t *false_stamp = &dgram->receiver.local.false_stamp;
	struct timespec stamp = { 0 };

	if (!time && !sys_call(SYS_ioctl, dgram_fd(dgram), SIOCGSTAMPNS_OLD, &stamp))
		time = clock_from_timespec(&stamp);
	/*
	 * The kernel gives the present time for one that it has not stamped, and may keep that.
	 * SO_TIMESTAMP rounds it down.
	 */
	if (time >= asked || time == asked - asked % MICROSECOND)
		*false_stamp = time;
	return time == *false_stamp ? 0 : time;
}

uint64_t dgram_kernel_time(struct dgram *dgram)
{
	const uint64_t asked = clock_wall();
	struct arrival arrival = { 0 };
	struct glimpse glimpse;

	if (!may_peek(dgram) || dgram_keep_error(dgram, glimpse_at(dgram, &glimpse)) < 0)
		return 0;
	arrival_read(&arrival, NULL, &glimpse.message);
	return true_stamp(dgram, arrival.time, asked);
}

int dgram_peek_arrival(const struct dgram *dgram, struct arrival *arrival)
{
	const bool ipv6 = dgram->options.ipv6;
	const int fd = dgram_fd(dgram), level = ipv6 ? SOL_IPV6 : SOL_IP;
	const int name = ipv6 ? IPV6_RECVPKTINFO : IP_PKTINFO;
	const bool is_on = dgram->options.value[ipv6 ? DGRAM_PKTINFO6 : DGRAM_PKTINFO];
	struct glimpse glimpse;
	long result;

	if (!is_on)
		sys_set_socket_option(fd, level, name, 1);
	result = glimpse_at(dgram, &glimpse);
	if (!is_on)
		sys_set_socket_option(fd, level, name, 0);
	if (result < 0)
		return (int)result;
	arrival_read(arrival, NULL, &glimpse.message);
	return 0;
}

void local_groups_sample(struct dgram *dgram)
{
	struct local_groups *local = &dgram->receiver.local;
	const uint64_t asked = clock_wall();

	/* A thread that reads in the kernel would get a control message that it did not ask for. */
	if (local->has_sample || !may_peek(dgram) || pollable_is_pinned(&dgram->pollable, RX))
		return;
	local->sample = (struct arrival){ .flow.local = dgram->options.flow.local };
	local->has_sample = !dgram_keep_error(dgram, dgram_peek_arrival(dgram, &local->sample));
	if (local->has_sample && local->subscriber && !local->has_stamps)
		local->has_stamps =
			true_stamp(dgram, local->sample.time, asked) > local->stamps_asked_at;
	local->samples_left--;
	dgram_want_upkeep(dgram);
}

static enum reason subscribe(struct dgram *dgram, const struct arrival *sample)
{
	struct local_groups *local = &dgram->receiver.local;
	const enum reason reason = local->subscriber && local->subscriber->count
					   ? REASON_NONE
					   : eligibility_vet(&dgram->eligibility, &dgram->pollable);
	struct timespec unused;

	if (reason)
		return reason;
	if (owner_lacks_diag(IPPROTO_UDP))
		return REASON_NO_UDP_DIAG;
	if (!local->subscriber) {
		/* This has the kernel stamp its datagrams, for dgram_kernel_time(). */
		sys_call(SYS_ioctl, dgram_fd(dgram), SIOCGSTAMPNS_OLD, &unused);
		local->stamps_asked_at = clock_wall();
		local->subscriber =
			transport_find(false)->subscribe(&dgram->sink, dgram->options.cookie);
	}
	return local->subscriber ? local->subscriber->ops->follow(local->subscriber, sample)
				 : REASON_NO_MEMORY;
}

static bool is_new_sample(const struct local_groups *local)
{
	return memcmp(&local->sample.flow, &local->last_flow, sizeof(local->last_flow)) != 0;
}

static void weigh_sample(struct dgram *dgram, uint64_t now)
{
	struct local_groups *local = &dgram->receiver.local;
	const struct flow *flow = &local->sample.flow;
	struct policy policy = config.policy;
	enum reason reason;

	if (!is_new_sample(local))
		return;
	local->last_flow = *flow;
	if (!endpoint_is_multicast(&flow->local)) {
		rx_channels_consider(dgram, &flow->remote, now);
		return;
	}
	/* That is RDMA's, even from this host. */
	if (dgram_group_policy(dgram, ROLE_SERVER, flow, &policy))
		return;
	if (policy.path == ALLOW_KERNEL) {
		dgram_set_reason(dgram, REASON_RULE, flow, &policy);
		return;
	}
	if (policy.path == ALLOW_RDMA ||
	    !address_is_local(&flow->remote, local->sample.interface)) {
		dgram_refuse(dgram,
			     eligibility_explain(group_refusal(&policy), dgram->reason, &policy,
						 &flow->remote, local->sample.interface),
			     flow, &policy);
		return;
	}
	reason = subscribe(dgram, &local->sample);
	if (reason == REASON_NO_ANSWER)
		reason = dgram->receiver.kernel_run.verdict == REASON_NO_FAST_SENDER
				 ? REASON_NO_FAST_SENDER
				 : dgram_explain_silence(dgram, &flow->remote);
	if (reason == REASON_OFFERED) {
		dgram->receiver.spin = policy.spin;
		dgram->receiver.awaited = flow->remote;
	}
	/* No plain sender can make its reads fail. */
	dgram_set_reason(dgram, reason, flow, &policy);
}

static void look_soon(struct local_groups *local)
{
	local->pause = local->next_look = 0;
}

bool local_groups_consider(struct dgram *dgram, const struct endpoint *source)
{
	struct local_groups *local = &dgram->receiver.local;
	const struct endpoint *bound = &dgram->options.flow.local;

	if (!local->may_have_joined ||
	    (!endpoint_is_wildcard(bound) && !endpoint_is_multicast(bound)) ||
	    !(endpoint_is_wildcard(source) || endpoint_is_link_local(source) ||
	      interface_of_address(source) || config_is_rdma_peer(source)))
		return false;
	sink_watch_for(dgram, source);
	look_soon(local);
	local->has_heard = true;
	return local->has_joined;
}

static bool may_accept(struct dgram *dgram)
{
	bool has_ring;

	/* Stamps order the two paths, and the kernel begins them a while after it is asked. */
	if (!dgram->receiver.local.has_stamps)
		return false;
	/* A call that relies on the kernel alone would hear nothing more. */
	if (dgram->side[RX].blockers || !dgram->pollable.managed ||
	    pollable_is_pinned(&dgram->pollable, RX))
		return false;
	lock_take(&dgram->sink_lock);
	has_ring = sink_own_ring(dgram);
	lock_drop(&dgram->sink_lock);
	return has_ring;
}

void local_groups_attend(struct dgram *dgram)
{
	struct local_groups *local = &dgram->receiver.local;
	struct subscriber *subscriber = local->subscriber;

	if (!subscriber || !subscriber->count)
		return;
	if (subscriber->ops->tend(subscriber, dgram_fd(dgram), may_accept(dgram)))
		look_soon(local);
	dgram->options.has_own_filter = subscriber->has_filter;
}

void local_groups_review(struct dgram *dgram, uint64_t now)
{
	struct local_groups *local = &dgram->receiver.local;

	if (dgram->side[RX].blockers) {
		local->samples_left = 0;
		look_soon(local);
	} else if (local->has_sample) {
		if (is_new_sample(local) && control_defers(&dgram->pollable.job, true))
			return;
		weigh_sample(dgram, now);
	}
	if (local->has_heard && !dgram->side[RX].blockers && now >= local->next_look &&
	    !copies_explain_all(dgram) && pollable_wait_is_known(&dgram->pollable)) {
		local->samples_left = SAMPLES;
		local->last_flow = (struct flow){ 0 };
		local->pause = min_u64(2 * local->pause + FIRST_PAUSE, LAST_PAUSE);
		local->next_look = now + local->pause;
	}
	local->has_sample = local->has_heard = false;
	local_groups_attend(dgram);
}

void local_groups_release(struct dgram *dgram, int fd, const struct membership *membership)
{
	struct local_groups *local = &dgram->receiver.local;
	struct subscriber *subscriber = local->subscriber;

	local->samples_left = 0;
	if (subscriber && subscriber->count)
		subscriber->ops->release(subscriber, fd, membership);
	local->released_at = clock_wall();
	if (!subscriber || !subscriber->count)
		return;
	dgram->options.has_own_filter = subscriber->has_filter;
	local->known_copies = local_groups_copies(dgram);
	look_soon(local);
	dgram_want_upkeep(dgram);
}

uint32_t local_groups_copies(const struct dgram *dgram)
{
	const struct local_groups *local = &dgram->receiver.local;

	return local->inherited_copies +
	       (local->subscriber ? local->subscriber->ops->count_copies(local->subscriber) : 0);
}

void local_groups_close(struct dgram *dgram)
{
	struct subscriber *subscriber = dgram->receiver.local.subscriber;

	if (subscriber)
		subscriber->ops->close(subscriber);
	dgram->receiver.local.subscriber = NULL;
}

void local_groups_forget(struct dgram *dgram)
{
	struct local_groups *local = &dgram->receiver.local;

	local->subscriber = NULL;
	local->inherited_copies = local->known_copies;
}
