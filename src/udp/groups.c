/*
 * The multicast groups that a socket has joined and that may have a fast path. The kernel keeps its
 * own memberships, and is asked for each one's source filter whenever an option names it.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/lines.h"
#include "base/log.h"
#include "base/netlink.h"
#include "base/sys.h"
#include "udp/dup_filter.h"
#include "udp/internal.h"

/* A join that fails may have held up the application for a while. */
#define FIRST_REJOIN (250 * MILLISECOND)
#define LAST_REJOIN (30 * SECOND)
/* Above the kernel's default limits. A group with more sources stays on the kernel. */
#define MAX_SOURCES 64

struct group {
	struct membership membership;
	bool joined, excludes; /* the first says so of RDMA */
	bool has_mirror;       /* by the rule that it was joined under */
	bool is_shown;	       /* its presence is, if its rule needs that */
	struct presence *presence;
	bool foreign;	      /* another holder of the socket joined it, and may be hearing it */
	enum reason reported; /* why it cannot be heard, as last logged */
	uint32_t source_count;
	struct in6_addr sources[MAX_SOURCES];
};

struct groups {
	size_t count, room;
	struct group items[];
};

struct source_filter {
	struct group_filter head;
	struct sockaddr_storage more[MAX_SOURCES - 1];
};

static size_t groups_size(size_t room)
{
	return sizeof(struct groups) + room * sizeof(struct group);
}

bool option_is_membership(int level, int name)
{
	if (name >= MCAST_JOIN_GROUP && name <= MCAST_MSFILTER)
		return level == SOL_IP || level == SOL_IPV6;
	if (level == SOL_IP)
		return name >= IP_ADD_MEMBERSHIP && name <= IP_MSFILTER;
	return level == SOL_IPV6 && (name == IPV6_JOIN_GROUP || name == IPV6_LEAVE_GROUP);
}

/* Finds which group and interface an option that succeeded was about. The interface may be 0. */
static bool parse(struct membership *named, int level, int name, const void *value, socklen_t size)
{
	union {
		struct ip_mreqn ipv4;
		struct ipv6_mreq ipv6;
		struct group_req any;
	} request = { 0 };
	struct endpoint address = { 0 };

	memcpy(&request, value, min_size(size, sizeof(request)));
	if (name >= MCAST_JOIN_GROUP) {
		named->interface = (int)request.any.gr_interface;
		return endpoint_from_sockaddr(&named->group,
					      (struct sockaddr *)&request.any.gr_group,
					      sizeof(request.any.gr_group));
	}
	if (level == SOL_IPV6) {
		named->interface = (int)request.ipv6.ipv6mr_interface;
		endpoint_set_address(&named->group, &request.ipv6.ipv6mr_multiaddr, 16);
		return true;
	}
	/* Every IPv4 form starts with the group and an interface's address. */
	endpoint_set_address(&named->group, &request.ipv4.imr_multiaddr, 4);
	endpoint_set_address(&address, &request.ipv4.imr_address, 4);
	if (name <= IP_DROP_MEMBERSHIP && size >= sizeof(request.ipv4))
		named->interface = request.ipv4.imr_ifindex;
	if (!named->interface)
		named->interface = interface_of_address(&address);
	return true;
}

/* False if the socket's address rules out the group's datagrams. */
static bool find_flow(const struct dgram *dgram, const struct group *group, struct flow *flow)
{
	const struct endpoint *bound = &dgram->options.flow.local;
	const int device = dgram->options.value[DGRAM_DEVICE];

	*flow = (struct flow){ group->membership.group, dgram->options.flow.remote };
	flow->local.port = bound->port;
	return bound->port && (!device || device == group->membership.interface) &&
	       (endpoint_is_wildcard(bound) || endpoint_same_address(bound, &flow->local));
}

/* Nothing else would tell the member, so this is logged at any level. */
static void report_silence(const struct dgram *dgram, struct group *group, enum reason reason)
{
	char text[ENDPOINT_TEXT_SIZE];
	struct policy policy;
	struct flow flow;

	if (reason == group->reported || !find_flow(dgram, group, &flow))
		return;
	group->reported = reason;
	if (reason && config_group_policy(ROLE_SERVER, &flow, &policy) && !policy.mirror)
		log_write(LOG_LEVEL_ERROR,
			  "fd %d cannot hear the group %s, whose rule has mirror = false: %s (%s)",
			  dgram_fd(dgram), endpoint_format(&flow.local, text), reason_name(reason),
			  reason_cause(reason));
}

void groups_report_silence(const struct dgram *dgram, enum reason reason)
{
	struct groups *groups = dgram->receiver.groups;

	for (size_t i = 0; groups && i < groups->count; i++)
		report_silence(dgram, &groups->items[i], reason);
}

/* -EADDRNOTAVAIL if the socket is no member. */
static int read_filter(int fd, struct group *group)
{
	const struct membership *membership = &group->membership;
	/* Not on the stack, which may be a signal handler's. */
	struct source_filter *filter = sys_map(sizeof(*filter), -1);
	const struct sockaddr_storage *sources;
	int error;

	if (!filter)
		return -ENOMEM;
	sources = (const void *)((char *)filter + offsetof(struct group_filter, gf_slist));
	filter->head.gf_interface = (uint32_t)membership->interface;
	filter->head.gf_numsrc = MAX_SOURCES;
	endpoint_to_sockaddr(&membership->group, &filter->head.gf_group);
	error = sys_getsockopt(fd, endpoint_is_ipv4(&membership->group) ? SOL_IP : SOL_IPV6,
			       MCAST_MSFILTER, filter, sizeof(*filter));
	if (!error && filter->head.gf_numsrc > MAX_SOURCES)
		error = -ENOBUFS;
	group->excludes = filter->head.gf_fmode == MCAST_EXCLUDE;
	group->source_count = error ? 0 : filter->head.gf_numsrc;
	for (uint32_t i = 0; i < group->source_count; i++) {
		struct endpoint source = { 0 };

		endpoint_from_sockaddr(&source, (const struct sockaddr *)&sources[i],
				       sizeof(sources[i]));
		memcpy(&group->sources[i], source.address, sizeof(source.address));
	}
	sys_unmap(filter, sizeof(*filter));
	return error;
}

static const struct group *find_group(const struct groups *groups, const struct arrival *arrival)
{
	for (size_t i = 0; groups && i < groups->count; i++)
		if (groups->items[i].membership.interface == arrival->interface &&
		    endpoint_same_address(&groups->items[i].membership.group, &arrival->flow.local))
			return &groups->items[i];
	return NULL;
}

const struct membership *groups_admit(const struct groups *groups, const struct arrival *arrival)
{
	const struct group *group = find_group(groups, arrival);
	bool listed = false;

	for (uint32_t i = 0; group && i < group->source_count && !listed; i++)
		listed = !memcmp(&group->sources[i], arrival->flow.remote.address, 16);
	return group && listed != group->excludes ? &group->membership : NULL;
}

static bool add_group(struct dgram *dgram, const struct group *group)
{
	struct groups *old = dgram->receiver.groups, *groups = old;

	if (!old || old->count == old->room) {
		const size_t room = old ? 2 * old->room : 3;

		groups = sys_map(groups_size(room), -1);
		if (!groups)
			return false;
		if (old)
			memcpy(groups, old, groups_size(old->count));
		groups->room = room;
	}
	lock_take(&dgram->sink_lock);
	groups->items[groups->count++] = *group;
	dgram->receiver.groups = groups;
	lock_drop(&dgram->sink_lock);
	if (old && old != groups)
		sys_unmap(old, groups_size(old->room));
	return true;
}

/* False if the socket is no member, or none that can be followed. */
static bool refresh_filter(const struct dgram *dgram, struct group *group)
{
	const int error = read_filter(dgram_fd(dgram), group);

	if (error && error != -EADDRNOTAVAIL && error != -EINVAL)
		report_silence(dgram, group,
			       error == -ENOBUFS ? REASON_SOCKET_OPTION
						 : reason_of_shortage(error));
	return !error;
}

static void end_presence(const struct group *group)
{
	if (group->presence)
		transport_find(false)->end_presence(group->presence);
}

/* Brings one entry into line with the kernel. Returns false if it is gone. */
static bool update_group(struct dgram *dgram, struct group *group)
{
	struct groups *groups = dgram->receiver.groups;
	struct rx_channel *rx = dgram->receiver.rx_channels[CHANNEL_GROUPS];
	struct group fresh = *group;
	const bool stays = refresh_filter(dgram, &fresh);

	/* What has reached this host came while the old filter stood. */
	dgram_progress(dgram);
	if (!stays && group->joined)
		rx->ops->leave(rx, &group->membership);
	if (!stays) {
		local_groups_release(dgram, dgram_fd(dgram), &group->membership);
		end_presence(group);
	}
	lock_take(&dgram->sink_lock);
	*group = stays ? fresh : groups->items[--groups->count];
	lock_drop(&dgram->sink_lock);
	return stays;
}

/* Asks the kernel about a group, of which the socket may or may not be a member. */
static void look_into(struct dgram *dgram, struct group *named)
{
	struct groups *groups = dgram->receiver.groups;
	struct membership *membership = &named->membership;
	struct hop hop;
	bool known = false;

	if (!hop_find(&hop, &(struct flow){ .remote = membership->group }, membership->interface)) {
		membership->interface = hop.interface;
		membership->local = hop.source;
	}
	/* Leaving may name no interface, and then means whichever the group was joined on. */
	for (size_t i = groups ? groups->count : 0; i-- > 0;) {
		struct group *group = &groups->items[i];
		const bool is_named = group->membership.interface == membership->interface;

		if (endpoint_same_address(&group->membership.group, &membership->group))
			known |= update_group(dgram, group) && is_named;
	}
	if (!known && membership->interface && refresh_filter(dgram, named) &&
	    !add_group(dgram, named)) {
		dgram_set_reason(dgram, REASON_NO_MEMORY, NULL, NULL);
		report_silence(dgram, named, REASON_NO_MEMORY);
	}
	dgram->receiver.next_open[CHANNEL_GROUPS] = 0;
	dgram->receiver.groups_are_missing = true;
	dgram_want_upkeep(dgram);
}

void groups_note_option(struct dgram *dgram, int level, int name, const void *value, socklen_t size)
{
	struct group named = { 0 };

	dgram->receiver.local.has_joined = dgram->receiver.local.may_have_joined = true;
	/* Without a rule a group is looked into only once a sender on this host is heard in it. */
	if ((!config.rule_count && !dgram->receiver.groups) ||
	    !parse(&named.membership, level, name, value, size) ||
	    !endpoint_is_multicast(&named.membership.group))
		return;
	named.membership.group.port = 0;
	look_into(dgram, &named);
}

bool groups_include(struct dgram *dgram, const struct arrival *arrival)
{
	struct group named = { .membership = {
				       arrival->flow.local, arrival->interface, { { 0 }, 0 } } };

	if (!find_group(dgram->receiver.groups, arrival) && refresh_filter(dgram, &named))
		add_group(dgram, &named);
	return groups_admit(dgram->receiver.groups, arrival);
}

struct search {
	struct dgram *dgram;
	int interface;
};

/* Each interface has a line that starts with its index, and then an indented one for each group. */
static void visit_igmp_line(const char *line, void *context)
{
	struct search *search = context;
	struct group named = { .membership.interface = search->interface, .foreign = true };
	const uint32_t address = (uint32_t)strtoul(line, NULL, 16);

	if (*line != '\t') {
		search->interface = (int)strtol(line, NULL, 10);
		return;
	}
	endpoint_set_address(&named.membership.group, &address, sizeof(address));
	if (read_filter(dgram_fd(search->dgram), &named) != -EADDRNOTAVAIL)
		look_into(search->dgram, &named);
}

/* Each line has an interface's index and name, and then a group. */
static void visit_igmp6_line(const char *line, void *context)
{
	struct group named = { .foreign = true };
	char digits[33] = "";

	named.membership.interface = (int)strtol(line, NULL, 10);
	sscanf(line, "%*s %*s %32s", digits);
	for (size_t i = sizeof(named.membership.group.address); i-- > 0; digits[2 * i] = '\0')
		named.membership.group.address[i] = (uint8_t)strtoul(digits + 2 * i, NULL, 16);
	if (read_filter(dgram_fd(context), &named) != -EADDRNOTAVAIL)
		look_into(context, &named);
}

/* The kernel lists no socket's groups, so it is asked about each of the host's. */
void groups_discover(struct dgram *dgram)
{
	struct groups *groups = dgram->receiver.groups;

	for (size_t i = groups ? groups->count : 0; i-- > 0;)
		update_group(dgram, &groups->items[i]);
	if (!config_has_groups_at(&dgram->options.flow.local, false))
		return;
	lines_visit("/proc/net/igmp", visit_igmp_line, &(struct search){ .dgram = dgram });
	if (dgram->options.ipv6)
		lines_visit("/proc/net/igmp6", visit_igmp6_line, dgram);
}

static enum reason prepare_to_join(struct dgram *dgram, const struct group *group)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	const enum reason reason = eligibility_of_devices();
	bool has_ring;

	if (reason == REASON_NOT_RDMA_PEER)
		return reason;
	if (!receiver->dup_filter)
		receiver->dup_filter = dup_filter_create(load_relaxed(&dgram->sink.capacity));
	if (reason)
		return reason;
	/* Two holders that both joined would each read every datagram. */
	if (group->foreign && dgram->eligibility.barred)
		return blockers_reason(dgram->eligibility.barred);
	lock_take(&dgram->sink_lock);
	/* Made now, so that a child that is forked later can follow it. */
	has_ring = sink_own_ring(dgram);
	receiver->kernel_came_first = true;
	lock_drop(&dgram->sink_lock);
	if (!receiver->dup_filter || !has_ring)
		return REASON_NO_MEMORY;
	return receiver->rx_channels[CHANNEL_GROUPS] ? REASON_NONE
						     : rx_channel_open(dgram, CHANNEL_GROUPS);
}

/* Returns false if it is worth another try. */
static bool join(struct dgram *dgram, struct group *group)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct policy policy = config.policy;
	struct flow flow;
	enum reason reason;

	if (!find_flow(dgram, group, &flow) || !config_group_policy(ROLE_SERVER, &flow, &policy))
		return true;
	group->has_mirror = policy.mirror;
	if (policy.mirror && receiver->shuns_mirrored) {
		dgram_refuse(dgram,
			     dgram->options.value[DGRAM_GRO] ? REASON_SOCKET_OPTION
							     : REASON_DISABLED,
			     &flow, &policy);
		return true;
	}
	reason = prepare_to_join(dgram, group);
	if (!reason) {
		struct rx_channel *rx = receiver->rx_channels[CHANNEL_GROUPS];

		lock_take(&dgram->sink_lock);
		group->membership.group = flow.local;
		lock_drop(&dgram->sink_lock);
		reason = rx->ops->join(rx, &group->membership);
	}
	group->joined = !reason;
	report_silence(dgram, group, reason);
	receiver->spin = policy.spin;
	if (reason)
		dgram_refuse(dgram, reason, &flow, &policy);
	return !reason || reason == REASON_NOT_RDMA_PEER || reason == REASON_NO_RDMA_LIBRARY;
}

/* A forked child reads what its parent receives, for as long as the parent holds the socket. */
static bool follows_parent(const struct dgram *dgram)
{
	bool follows = false;

	queue_for_each(ring, &dgram->queue) {
		if (ring->inherited && !dgram->eligibility.barred)
			dgram_ring_close(ring);
		follows |= ring->inherited && dgram_ring_is_open(ring);
	}
	return follows;
}

/* Without a mirror RDMA is a group's only way in, so a blocker that will pass does not end it. */
static bool is_barred(const struct dgram *dgram)
{
	return dgram->side[RX].blockers &
	       ~(BLOCKERS_HOLDERS | BLOCKER_KERNEL_CALL | BLOCKER_DISABLED);
}

static enum reason why_ended(struct rx_channel *rx)
{
	const enum reason state = rx ? rx->ops->state(rx) : REASON_NONE;

	return state == REASON_OFFERED ? REASON_NONE : state;
}

uint64_t groups_next_attempt(const struct dgram *dgram)
{
	const struct dgram_receiver *receiver = &dgram->receiver;

	if (why_ended(receiver->rx_channels[CHANNEL_GROUPS]))
		return 0;
	return receiver->groups_are_missing && !is_barred(dgram)
		       ? receiver->next_open[CHANNEL_GROUPS]
		       : FOREVER;
}

/*
 * Those with a mirror can do without RDMA. They have to under UDP_GRO, where the kernel would merge
 * its copies. The others are marked for `shunt disable`.
 */
static void review_mirrored(struct dgram *dgram)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	struct rx_channel *rx = receiver->rx_channels[CHANNEL_GROUPS];
	const bool shuns =
		dgram->side[RX].blockers & BLOCKER_DISABLED || dgram->options.value[DGRAM_GRO];
	bool needs_rdma = false;

	receiver->groups_are_missing |= shuns != receiver->shuns_mirrored;
	receiver->shuns_mirrored = shuns;
	for (size_t i = 0; receiver->groups && i < receiver->groups->count; i++) {
		struct group *group = &receiver->groups->items[i];

		if (group->joined && group->has_mirror && shuns) {
			rx->ops->leave(rx, &group->membership);
			group->joined = false;
		}
		needs_rdma |= group->joined && !group->has_mirror;
	}
	store_relaxed(&dgram->stats->has_no_mirror, needs_rdma);
}

/* Whatever keeps the socket on the kernel, since that is when it needs the kernel's copy most. */
static void show_presence(const struct dgram *dgram, struct group *group)
{
	struct policy policy = config.policy;
	struct flow flow;

	if (group->is_shown || !find_flow(dgram, group, &flow) || process_is_sandboxed)
		return;
	group->is_shown = config_group_policy(ROLE_SERVER, &flow, &policy) || policy.mirror;
	if (!group->is_shown)
		group->presence =
			transport_find(false)->show_presence(&flow.local, dgram->options.cookie);
	group->is_shown |= group->presence != NULL;
}

void groups_review(struct dgram *dgram, uint64_t now)
{
	struct dgram_receiver *receiver = &dgram->receiver;
	const enum reason ended = why_ended(receiver->rx_channels[CHANNEL_GROUPS]);
	const bool follows = follows_parent(dgram);
	bool complete = true;

	for (size_t i = 0; receiver->groups && i < receiver->groups->count; i++)
		show_presence(dgram, &receiver->groups->items[i]);
	review_mirrored(dgram);
	if (ended)
		dgram_set_reason(dgram, ended, NULL, NULL);
	if (ended || (is_barred(dgram) && !(dgram->side[RX].blockers & BLOCKERS_ENDING)))
		groups_report_silence(dgram,
				      ended ? ended : blockers_reason(dgram->side[RX].blockers));
	if (ended || is_barred(dgram) ||
	    !endpoint_equal(&receiver->rx_channel_address[CHANNEL_GROUPS],
			    &dgram->options.flow.local))
		rx_channel_close(dgram, CHANNEL_GROUPS);
	if (!receiver->groups_are_missing || follows || is_barred(dgram) ||
	    !dgram->options.flow.local.port || now < receiver->next_open[CHANNEL_GROUPS])
		return;
	for (size_t i = 0; receiver->groups && i < receiver->groups->count; i++)
		if (!receiver->groups->items[i].joined)
			complete &= join(dgram, &receiver->groups->items[i]);
	review_mirrored(dgram);
	receiver->groups_are_missing = !complete;
	receiver->rejoin_pause =
		complete || device_blockers()
			? 0
			: min_u64(2 * receiver->rejoin_pause + FIRST_REJOIN, LAST_REJOIN);
	receiver->next_open[CHANNEL_GROUPS] = clock_coarse() + receiver->rejoin_pause;
}

void groups_forget_joins(struct dgram *dgram)
{
	struct groups *groups = dgram->receiver.groups;

	for (size_t i = 0; groups && i < groups->count; i++) {
		groups->items[i].joined = false;
		dgram->receiver.groups_are_missing = true;
	}
}

void groups_forget(struct dgram *dgram)
{
	struct groups *groups = dgram->receiver.groups;

	groups_forget_joins(dgram);
	for (size_t i = 0; groups && i < groups->count; i++) {
		groups->items[i].presence = NULL;
		groups->items[i].is_shown = false;
	}
}

struct dgram_ring_prefix groups_guess_prefix(const struct dgram *dgram)
{
	const struct groups *groups = dgram->receiver.groups;
	struct dgram_ring_prefix prefix = { .arrival.flow.local = dgram->options.flow.local };

	for (size_t i = groups ? groups->count : 0; i-- > 0;) {
		if (!groups->items[i].joined)
			continue;
		prefix.arrival.flow.local = groups->items[i].membership.group;
		prefix.arrival.interface = groups->items[i].membership.interface;
		prefix.answerer = groups->items[i].membership.local;
	}
	return prefix;
}

void groups_refuse(struct dgram *dgram, enum reason reason)
{
	const struct groups *groups = dgram->receiver.groups;
	struct flow flow;

	for (size_t i = 0; groups && i < groups->count; i++) {
		if (find_flow(dgram, &groups->items[i], &flow)) {
			const struct policy policy = config_policy(IPPROTO_UDP, ROLE_SERVER, &flow);

			dgram_refuse(dgram, reason, &flow, &policy);
		}
	}
}

bool groups_are_joined(const struct dgram *dgram)
{
	const struct groups *groups = dgram->receiver.groups;

	for (size_t i = 0; groups && i < groups->count; i++)
		if (groups->items[i].joined)
			return true;
	return false;
}

void groups_free(struct dgram *dgram)
{
	struct groups *groups = dgram->receiver.groups;

	for (size_t i = 0; groups && i < groups->count; i++)
		end_presence(&groups->items[i]);
	if (groups)
		sys_unmap(groups, groups_size(groups->room));
	dgram->receiver.groups = NULL;
	dgram->receiver.groups_are_missing = false;
}
