/*
 * The multicast groups that a socket has joined and that may have a fast path. The kernel keeps its
 * own memberships, and is asked for each one's source filter whenever an option names it.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/lines.h"
#include "base/netlink.h"
#include "base/sys.h"
#include "session/owner.h"
#include "udp/group_entry.h"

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

static bool option_leaves(int level, int name)
{
	return name == MCAST_LEAVE_GROUP ||
	       name == (level == SOL_IP ? IP_DROP_MEMBERSHIP : IPV6_LEAVE_GROUP);
}

/*
 * Finds which group an option that succeeded was about, and the index or the local address of its
 * interface. Either may be 0.
 */
static bool parse(struct membership *named, int level, int name, const void *value, socklen_t size)
{
	union {
		struct ip_mreqn ipv4;
		struct ipv6_mreq ipv6;
		struct group_req any;
	} request = { 0 };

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
	endpoint_set_address(&named->local, &request.ipv4.imr_address, 4);
	if (name <= IP_DROP_MEMBERSHIP && size >= sizeof(request.ipv4))
		named->interface = request.ipv4.imr_ifindex;
	return true;
}

bool group_find_flow(const struct dgram *dgram, const struct group *group, struct flow *flow)
{
	const struct endpoint *bound = &dgram->options.flow.local;
	const int device = dgram->options.value[DGRAM_DEVICE];

	*flow = (struct flow){ group->membership.group, dgram->options.flow.remote };
	flow->local.port = bound->port;
	return bound->port && (!device || device == group->membership.interface) &&
	       (endpoint_is_wildcard(bound) || endpoint_same_address(bound, &flow->local));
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
	/* Another program may have made the join. */
	label_note_membership(dgram, &group->membership.group, false);
	if (old && old != groups)
		sys_unmap(old, groups_size(old->room));
	return true;
}

/* False if the socket is no member, or none that can be followed. */
static bool refresh_filter(struct dgram *dgram, struct group *group)
{
	const int error = read_filter(dgram_fd(dgram), group);

	if (error && error != -EADDRNOTAVAIL && error != -EINVAL)
		group_report_silence(
			dgram, group,
			error == -ENOBUFS
				? dgram_blame(dgram, SOCKET_OPTION_ID(SOL_IP, MCAST_MSFILTER))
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
	sink_filters_changed(dgram);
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
		group_report_silence(dgram, named, REASON_NO_MEMORY);
	}
	dgram->receiver.next_open[CHANNEL_GROUPS] = 0;
	dgram->receiver.groups_are_missing = true;
	dgram_want_upkeep(dgram);
}

void groups_note_option(struct dgram *dgram, int level, int name, const void *value, socklen_t size)
{
	struct group named = { 0 };
	struct membership *membership = &named.membership;

	dgram->receiver.local.has_joined = dgram->receiver.local.may_have_joined = true;
	if (!parse(membership, level, name, value, size) ||
	    !endpoint_is_multicast(&membership->group))
		return;
	membership->group.port = 0;
	label_note_membership(dgram, &membership->group, option_leaves(level, name));
	/* Without a rule a group is looked into only once a sender on this host is heard in it. */
	if (!config.rule_count && !dgram->receiver.groups)
		return;
	if (!membership->interface)
		membership->interface = interface_of_address(&membership->local);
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

/* Whatever keeps the socket on the kernel, since that is when it needs the kernel's copy most. */
static bool show_presence(const struct dgram *dgram, struct group *group)
{
	struct policy policy = config.policy;
	struct flow flow;

	if (group->is_shown || !group_find_flow(dgram, group, &flow) || process_is_sandboxed)
		return true;
	group->is_shown = dgram_group_policy(dgram, ROLE_SERVER, &flow, &policy) || policy.mirror;
	if (!group->is_shown)
		group->presence =
			transport_find(false)->show_presence(&flow.local, dgram->options.cookie);
	group->is_shown |= group->presence != NULL;
	return group->is_shown;
}

void groups_flag(struct dgram *dgram, int fd)
{
	const struct groups *groups = dgram->receiver.groups;
	bool has_presence = false;

	for (size_t i = 0; groups && i < groups->count; i++)
		has_presence |= groups->items[i].presence != NULL;
	if (!has_presence || dgram->receiver.local.is_flagged || process_is_sandboxed)
		return;
	dgram->receiver.local.is_flagged = true;
	port_user_flag(fd, true);
}

void groups_show_presence(struct dgram *dgram)
{
	struct groups *groups = dgram->receiver.groups;
	bool is_shown = groups != NULL;

	for (size_t i = 0; groups && i < groups->count; i++)
		is_shown &= show_presence(dgram, &groups->items[i]);
	if (dgram->eligibility.barred) {
		groups_flag(dgram, dgram_fd(dgram));
	} else if (is_shown && dgram->receiver.local.is_flagged) {
		dgram->receiver.local.is_flagged = false;
		port_user_flag(dgram_fd(dgram), false);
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

void groups_refuse(struct dgram *dgram, enum reason reason)
{
	const struct groups *groups = dgram->receiver.groups;
	struct flow flow;

	for (size_t i = 0; groups && i < groups->count; i++) {
		if (group_find_flow(dgram, &groups->items[i], &flow)) {
			const struct policy policy = dgram_policy(dgram, ROLE_SERVER, &flow);

			dgram_refuse(dgram, reason, &flow, &policy);
		}
	}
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
