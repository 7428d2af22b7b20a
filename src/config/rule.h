/* A rule: conditions on a socket, and the part of the policy that it sets where they all hold. */
#pragma once

#include "config/config.h"

#define MAX_RULES 1024

enum rule_protocol {
	RULE_ANY_PROTOCOL,
	RULE_TCP,
	RULE_UDP
};

/* Rows as in options.h. */
#define RULE_CONDITIONS(X)                                                                        \
	X(when, program, PATTERNS,                                                                \
	  .help = "The name that the program was started by, with the shell's wildcards. A "      \
		  "pattern with a slash is matched against the executable's full path.")          \
	X(when, role, CHOICE, CHOICES("any", "client", "server"),                                 \
	  .help = "Whether the socket connected or was accepted. For UDP, the client sends and "  \
		  "the server receives.")                                                         \
	X(when, protocol, CHOICE, CHOICES("any", "tcp", "udp"), .help = "The socket's protocol.") \
	X(when, address, SUBNETS, .help = "The address of either end.")                           \
	X(when, port, PORTS,                                                                      \
	  .help = "The server's port, so that one rule serves both ends. Where the role is not "  \
		  "known, the port of either end.")                                               \
	X(when, local_address, SUBNETS,                                                           \
	  .help = "The address of this end. For a member of a multicast group, the group.")       \
	X(when, local_port, PORTS, .help = "The port of this end.")                               \
	X(when, remote_address, SUBNETS,                                                          \
	  .help = "The address of the other end. For a sender to a multicast group, the group.")  \
	X(when, remote_port, PORTS, .help = "The port of the other end.")                         \
	X(when, connected, FLAG,                                                                  \
	  .help = "Whether the socket has one fixed peer: always for TCP, and for UDP after "     \
		  "connect.")

#define RULE_ONLY_OPTIONS(X)                                                                 \
	X(policy, mirror, FLAG,                                                              \
	  .help = "For multicast: send the kernel's copy too. It does unless the rule says " \
		  "false, which silences every member that no fast path reaches.")

struct rule {
	/* An empty list, like "any", matches every socket. */
	struct {
		struct value_list program, address, port;
		struct value_list local_address, local_port, remote_address, remote_port;
		bool connected; /* counts only if it is given */
		enum role role;
		enum rule_protocol protocol;
	} when;
	/* Whole: what the rule does not set is copied from the general policy. */
	struct policy policy;
	uint32_t given; /* a bit for each row of rule_options */
	unsigned int line;
	bool is_for_this_program;
};

static inline bool rule_gives(const struct rule *rule, const struct option_spec *option)
{
	return rule->given & (1U << (option - rule_options.rows));
}

static inline bool rule_option_is_condition(const struct option_spec *option)
{
	return option->offset < offsetof(struct rule, policy);
}

/* Fills in the rest of the policy, and matches the program once and for all. */
void rule_complete(struct rule *rule, const struct policy *general);
void rule_free(struct rule *rule);
/* Whether the rule itself says path = "rdma". */
bool rule_asks_for_rdma(const struct rule *rule);
bool rule_matches(const struct rule *rule, int protocol, enum role role, const struct flow *flow,
		  bool is_connected);
