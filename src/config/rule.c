#include "config/rule.h"

#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <string.h>
#include <sys/auxv.h>

#include "base/sys.h"
#include "config/address.h"
#include "config/value.h"

static bool program_matches(const char *pattern)
{
	/* For a script this is the script's name, while argv[0] is the interpreter's. */
	const char *started = (const char *)getauxval(AT_EXECFN);
	char path[PATH_MAX] = "";

	if (strchr(pattern, '/')) {
		sys_call(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", path, sizeof(path) - 1);
		return !fnmatch(pattern, path, 0) || (started && !fnmatch(pattern, started, 0));
	}
	return !fnmatch(pattern, program_invocation_short_name, 0) ||
	       (started && !fnmatch(pattern, basename(started), 0));
}

static bool gives_field(const struct rule *rule, size_t offset)
{
	for (size_t i = 0; i < rule_options.count; i++)
		if (rule_options.rows[i].offset == offset)
			return rule_gives(rule, &rule_options.rows[i]);
	return false;
}

void rule_complete(struct rule *rule, const struct policy *general)
{
	char *const *patterns = rule->when.program.items;

	for (size_t i = 0; i < rule_options.count; i++) {
		const struct option_spec *option = &rule_options.rows[i];

		if (!rule_option_is_condition(option) && !rule_gives(rule, option))
			memcpy((char *)rule + option->offset,
			       (const char *)general +
				       (option->offset - offsetof(struct rule, policy)),
			       option->size);
	}
	rule->policy.kernel_spin = gives_field(rule, offsetof(struct rule, policy.spin))
					   ? rule->policy.spin
					   : general->kernel_spin;
	rule->is_for_this_program = !rule->when.program.count;
	for (size_t i = 0; i < rule->when.program.count; i++)
		rule->is_for_this_program |= program_matches(patterns[i]);
}

void rule_free(struct rule *rule)
{
	for (size_t i = 0; i < rule_options.count; i++)
		value_clear(&rule_options.rows[i], rule);
}

bool rule_asks_for_rdma(const struct rule *rule)
{
	return rule->policy.path == ALLOW_RDMA &&
	       gives_field(rule, offsetof(struct rule, policy.path));
}

static bool end_matches(const struct value_list *subnets, const struct value_list *ports,
			const struct endpoint *end)
{
	return (!subnets->count || subnets_contain(subnets, end)) &&
	       (!ports->count || ports_contain(ports, end));
}

static bool address_matches(const struct value_list *subnets, const struct flow *flow)
{
	return !subnets->count || subnets_contain(subnets, &flow->remote) ||
	       subnets_contain(subnets, &flow->local);
}

static bool port_matches(const struct value_list *ports, enum role role, const struct flow *flow)
{
	return !ports->count || (role != ROLE_SERVER && ports_contain(ports, &flow->remote)) ||
	       (role != ROLE_CLIENT && ports_contain(ports, &flow->local));
}

bool rule_matches(const struct rule *rule, int protocol, enum role role, const struct flow *flow,
		  bool is_connected)
{
	const enum rule_protocol kind = protocol == IPPROTO_UDP ? RULE_UDP : RULE_TCP;

	return rule->is_for_this_program &&
	       (rule->when.role == ROLE_UNKNOWN || rule->when.role == role) &&
	       (rule->when.protocol == RULE_ANY_PROTOCOL || rule->when.protocol == kind) &&
	       address_matches(&rule->when.address, flow) &&
	       port_matches(&rule->when.port, role, flow) &&
	       end_matches(&rule->when.local_address, &rule->when.local_port, &flow->local) &&
	       end_matches(&rule->when.remote_address, &rule->when.remote_port, &flow->remote) &&
	       (rule->when.connected == is_connected ||
		!gives_field(rule, offsetof(struct rule, when.connected)));
}
