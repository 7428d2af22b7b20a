/* The settings in force in this process. */
#pragma once

#include "base/endpoint.h"
#include "config/option.h"
#include "config/options.h"

enum role {
	ROLE_UNKNOWN,
	ROLE_CLIENT,
	ROLE_SERVER
};
enum allowed_path {
	ALLOW_AUTO,
	ALLOW_KERNEL,
	ALLOW_SHM,
	ALLOW_RDMA
};
enum on_fallback {
	FALLBACK_QUIET,
	FALLBACK_LOG,
	FALLBACK_FAIL
};
enum profile {
	PROFILE_DEFAULT,
	PROFILE_LATENCY,
	PROFILE_THROUGHPUT,
	PROFILE_EFFICIENT,
	PROFILE_COUNT
};

#define MAX_OPTIONS 64
#define KEY_SIZE 32

/* What a rule can set for one socket. */
struct policy {
	enum allowed_path path;
	enum on_fallback on_fallback;
	uint64_t spin; /* the longest spin before a sleep, in ns; may be FOREVER */
	/* The same while the kernel serves the socket: `spin` if that was asked for, or else 0. */
	uint64_t kernel_spin;
	uint32_t ring_size; /* bytes in each direction, a power of two; 0 for automatic */
	bool mirror;	    /* multicast: also send the kernel's copy */
	bool record;
};

#define OPTION_FIELD(group, name, kind, ...) OPTION_TYPE_##kind name;
#define OPTION_GROUP(group, ROWS)  \
	struct {                   \
		ROWS(OPTION_FIELD) \
	} group;

struct config {
	/* False when the settings were bad: every socket then stays on the kernel. */
	bool valid;
	enum profile profile;
	struct policy policy;
	/* config.upgrade.after_calls and so on: a member for each row of options.h. */
	OPTION_GROUPS(OPTION_GROUP)
	/* What rdma.key_file holds, if it is set. Read at start-up, before any setuid or chroot. */
	uint8_t key[KEY_SIZE];
	struct rule *rules;
	size_t rule_count;
	bool rules_set_polling; /* one of them has a kernel_spin of its own */
	bool records;		/* some socket of this program may be recorded */
	bool records_datagrams; /* some UDP socket may */
	bool rules_name_local_address;
};

/* Written once, by config_load(). */
extern struct config config;

/* Reads the profile, the file and the environment. Reports a mistake once, on stderr. */
void config_load(void);

/* The first matching rule, laid over config.policy. Takes no lock and does not allocate. */
struct policy config_policy(int protocol, enum role role, const struct flow *flow,
			    bool is_connected);
/*
 * For a UDP receiver on the wildcard address, which does not know where a flow was sent: the first
 * fast path that a rule gives it at some local_address, or else the path that it has at any.
 */
enum allowed_path config_wildcard_path(const struct flow *flow);

/* Whether a rule would record a UDP flow at some local address, for one whose own is not known. */
bool config_may_record(const struct flow *flow, bool is_connected);

/*
 * Whether a rule sends a multicast group over RDMA: the first that matches must name the group's
 * address and give path = "rdma" itself. The group is the flow's remote end for a client and its
 * local end for a server.
 */
bool config_group_policy(enum role role, const struct flow *flow, bool is_connected,
			 struct policy *policy);
/*
 * Whether such a rule could apply to a group that a socket on this port joins; or unless
 * `only_rdma`, one with mirror = false.
 */
bool config_has_groups_at(const struct endpoint *local, bool only_rdma);

/* Whether the operator asked for RDMA at all. */
static inline bool config_enables_rdma(const struct config *values)
{
	return values->rdma.peers.count || values->rdma.key_file;
}

static inline bool config_wants_rdma(void)
{
	return config_enables_rdma(&config);
}

/*
 * Whether rdma.peers covers the address or, with only a key set, whether it is on a directly
 * connected subnet (which costs a few system calls).
 */
bool config_is_rdma_peer(const struct endpoint *remote);
