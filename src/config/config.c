#include "config/config.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "config/address.h"
#include "config/rule.h"
#include "config/settings.h"
#include "config/value.h"

struct config config;

/*
 * Sets a variable for the programs that this one starts. Not with setenv, which shells replace
 * with one of their own that does not work before main.
 */
static void pass_on(const char *name, const char *value)
{
	const size_t length = strlen(name);
	/* Static, so that leak checkers find them when the program has replaced environ. */
	static char *entries[MAX_OPTIONS + 2], **grown;
	static size_t entry_count;
	size_t count = 0;
	char *entry;

	if (!environ || entry_count == ARRAY_SIZE(entries) ||
	    asprintf(&entry, "%s=%s", name, value) < 0)
		return;
	entries[entry_count++] = entry;
	for (; environ[count]; count++) {
		if (strncmp(environ[count], entry, length + 1) == 0) {
			environ[count] = entry;
			return;
		}
	}
	grown = calloc(count + 2, sizeof(*grown));
	if (!grown)
		return;
	memcpy(grown, environ, count * sizeof(*grown));
	grown[count] = entry;
	environ = grown;
}

static void pass_on_if_relative(const char *name, const char *absolute)
{
	const char *given = secure_getenv(name);

	if (absolute && given && given[0] && given[0] != '/')
		pass_on(name, absolute);
}

/* A child may start in another directory. */
static void pass_on_file_names(const struct settings *settings)
{
	pass_on_if_relative(CONFIG_VARIABLE, settings->file);
	for (size_t i = 0; i < config_options.count; i++) {
		const struct option_spec *option = &config_options.rows[i];
		char name[OPTION_NAME_SIZE];
		struct message unused;

		if (option->kind == OPTION_FILE && settings->origins[i].source == SOURCE_VARIABLE)
			pass_on_if_relative(option_variable(option, name),
					    value_item(option, &settings->values, 0, &unused));
	}
}

static struct message first_mistake;

static void keep_first_mistake(const struct settings *settings, const char *mistake)
{
	if (settings->mistakes == 1)
		message_add(&first_mistake, "%s", mistake);
}

static void report_once(const char *mistake)
{
	const char *reported = secure_getenv(REPORTED_VARIABLE);

	if (reported && strcmp(reported, mistake) == 0)
		return;
	log_to_stderr("shunt: %s. Every socket stays on the kernel.", mistake);
	pass_on(REPORTED_VARIABLE, mistake);
}

void config_load(void)
{
	static struct settings settings = { .report = keep_first_mistake };
	const int saved_errno = errno;

	settings_read_file(&settings, NULL);
	settings_read_variables(&settings);
	settings_finish(&settings);
	pass_on_file_names(&settings);
	if (settings.mistakes) {
		report_once(first_mistake.text);
		settings_free(&settings);
		settings_finish(&settings);
		settings.values.valid = false;
	}
	config = settings.values;
	log_configure((enum log_level)config.log.level, config.log.file);
	log_debug("%s starts with the %s profile, file %s and %zu rules",
		  program_invocation_short_name, profile_name(config.profile),
		  settings.file ? settings.file : "none", config.rule_count);
	errno = saved_errno;
}

struct policy config_policy(int protocol, enum role role, const struct flow *flow,
			    bool is_connected)
{
	for (size_t i = 0; i < config.rule_count; i++) {
		const struct rule *rule = &config.rules[i];
		char local[ENDPOINT_TEXT_SIZE], remote[ENDPOINT_TEXT_SIZE];

		if (rule_matches(rule, protocol, role, flow, is_connected)) {
			log_debug("%s -> %s: matches the rule on line %u",
				  endpoint_format(&flow->local, local),
				  endpoint_format(&flow->remote, remote), rule->line);
			return rule->policy;
		}
	}
	return config.policy;
}

static bool matches_at_some_address(const struct rule *rule, struct flow flow)
{
	const struct subnet *subnets = rule->when.local_address.items;

	for (size_t i = 0; i < rule->when.local_address.count; i++) {
		memcpy(flow.local.address, subnets[i].base.address, sizeof(flow.local.address));
		if (!endpoint_is_multicast(&flow.local) &&
		    rule_matches(rule, IPPROTO_UDP, ROLE_SERVER, &flow, false))
			return true;
	}
	return false;
}

enum allowed_path config_wildcard_path(const struct flow *flow)
{
	for (size_t i = 0; i < config.rule_count; i++) {
		const struct rule *rule = &config.rules[i];

		if (rule->when.local_address.count
			    ? rule->policy.path != ALLOW_KERNEL &&
				      matches_at_some_address(rule, *flow)
			    : rule_matches(rule, IPPROTO_UDP, ROLE_SERVER, flow, false))
			return rule->policy.path;
	}
	return config.policy.path;
}

bool config_may_record(const struct flow *flow, bool is_connected)
{
	for (size_t i = 0; i < config.rule_count; i++) {
		struct rule rule = config.rules[i];

		rule.when.address.count = rule.when.local_address.count = 0;
		if (rule.policy.record &&
		    rule_matches(&rule, IPPROTO_UDP, ROLE_SERVER, flow, is_connected))
			return true;
	}
	return false;
}

bool config_group_policy(enum role role, const struct flow *flow, bool is_connected,
			 struct policy *policy)
{
	const struct endpoint *group = role == ROLE_CLIENT ? &flow->remote : &flow->local;

	for (size_t i = 0; i < config.rule_count; i++) {
		const struct rule *rule = &config.rules[i];

		if (rule_matches(rule, IPPROTO_UDP, role, flow, is_connected)) {
			const struct value_list *its_end = role == ROLE_CLIENT
								   ? &rule->when.remote_address
								   : &rule->when.local_address;

			*policy = rule->policy;
			return rule_asks_for_rdma(rule) &&
			       (subnets_contain(&rule->when.address, group) ||
				subnets_contain(its_end, group));
		}
	}
	return false;
}

bool config_has_groups_at(const struct endpoint *local, bool only_rdma)
{
	for (size_t i = 0; i < config.rule_count; i++) {
		const struct rule *rule = &config.rules[i];
		const bool names_group = subnets_have_group(&rule->when.address) ||
					 subnets_have_group(&rule->when.local_address);

		if (rule->is_for_this_program &&
		    ((rule_asks_for_rdma(rule) && names_group) ||
		     (!only_rdma && !rule->policy.mirror)) &&
		    (!rule->when.port.count || ports_contain(&rule->when.port, local)) &&
		    (!rule->when.local_port.count || ports_contain(&rule->when.local_port, local)))
			return true;
	}
	return false;
}

bool config_is_rdma_peer(const struct endpoint *remote)
{
	if (config.rdma.peers.count)
		return subnets_contain(&config.rdma.peers, remote);
	return config.rdma.key_file && !endpoint_is_loopback(remote) && address_is_on_link(remote);
}
