/* What groups.c and group_joins.c know of each of a socket's multicast groups. */
#pragma once

#include "udp/internal.h"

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

/* False if the socket's address rules out the group's datagrams. */
bool group_find_flow(const struct dgram *dgram, const struct group *group, struct flow *flow);
void group_report_silence(const struct dgram *dgram, struct group *group, enum reason reason);
