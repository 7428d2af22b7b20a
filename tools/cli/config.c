/* shunt config: check, show, import, and the generated texts. */
#include <limits.h>
#include <string.h>

#include "cli.h"
#include "config/address.h"
#include "describe.h"
#include "import/import.h"
#include "output.h"

static bool has_conditions(const struct rule *rule)
{
	/* A role or a protocol may be given as "any". */
	option_for_each(option, rule_options)
		if (rule_option_is_condition(option) && rule_gives(rule, option) &&
		    option->kind != OPTION_CHOICE)
			return true;
	return rule->when.role != ROLE_UNKNOWN || rule->when.protocol != RULE_ANY_PROTOCOL;
}

static void warn_of_dead_rules(const struct settings *settings)
{
	const struct rule *rules = settings->values.rules;

	for (size_t i = 1; i < settings->values.rule_count; i++) {
		if (!has_conditions(&rules[i - 1])) {
			cli_warn("%s:%u: warning: no socket gets this far, since the rule on line "
				 "%u matches all",
				 settings->file, rules[i].line, rules[i - 1].line);
			return;
		}
	}
}

static bool are_all_groups(const struct value_list *subnets)
{
	const struct subnet *items = subnets->items;

	for (size_t i = 0; i < subnets->count; i++)
		if (!endpoint_is_multicast(&items[i].base))
			return false;
	return subnets->count != 0;
}

static bool allows_shm(const struct policy *policy)
{
	return policy->path == ALLOW_AUTO || policy->path == ALLOW_SHM;
}

/* For a group shm is the same as auto, so it matters only against a stricter path further on. */
static bool gives_group_shm_in_vain(const struct config *values, const struct rule *rule)
{
	if (rule->policy.path != ALLOW_SHM ||
	    !rule_gives(rule, option_find(&rule_options, "path")) ||
	    !(are_all_groups(&rule->when.address) || are_all_groups(&rule->when.local_address) ||
	      are_all_groups(&rule->when.remote_address)))
		return false;
	while (++rule < values->rules + values->rule_count)
		if (!allows_shm(&rule->policy) && rule->when.protocol != RULE_TCP)
			return false;
	return allows_shm(&values->policy);
}

/* Only a connected member knows its sender when it joins. */
static bool joins_by_sender(const struct rule *rule)
{
	return rule_asks_for_rdma(rule) && are_all_groups(&rule->when.local_address) &&
	       (rule->when.remote_address.count || rule->when.remote_port.count) &&
	       !rule->when.connected;
}

static void warn_of_idle_paths(const struct settings *settings)
{
	for (size_t i = 0; i < settings->values.rule_count; i++) {
		const struct rule *rule = &settings->values.rules[i];

		if (gives_group_shm_in_vain(&settings->values, rule))
			cli_warn("%s:%u: warning: path = \"shm\" changes nothing for a multicast "
				 "group: "
				 "members on this host get it by shared memory without a rule%s",
				 settings->file, rule->line,
				 rule->policy.mirror
					 ? ", and the kernel's copy still goes to all others. "
					   "mirror = false omits that copy"
					 : "");
		else if (joins_by_sender(rule))
			cli_warn("%s:%u: warning: path = \"rdma\" does nothing for a member that "
				 "is not "
				 "connected, since it joins before it knows any sender; leave out "
				 "remote_address and remote_port",
				 settings->file, rule->line);
	}
}

static int check(char *const *file)
{
	if (*file) {
		settings_read_file(&cli_settings, *file);
		settings_finish(&cli_settings);
	} else {
		cli_settings_load();
	}
	if (cli_settings.mistakes)
		return EXIT_USAGE;
	warn_of_dead_rules(&cli_settings);
	warn_of_idle_paths(&cli_settings);
	print_plain(stdout, cli_settings.file ? cli_settings.file : "no file");
	printf(": ok, with %zu rule%s\n", cli_settings.values.rule_count,
	       cli_settings.values.rule_count == 1 ? "" : "s");
	return EXIT_OK;
}

static int show(char *const *file)
{
	if (*file)
		cli_settings_flag('c', *file);
	if (!cli_settings_load())
		return EXIT_USAGE;
	describe_settings(&cli_settings);
	return EXIT_OK;
}

static int sample(char *const *none)
{
	(void)none;
	describe_sample();
	return EXIT_OK;
}

static int reference(char *const *topic)
{
	if (!*topic)
		describe_reference();
	else if (strcmp(*topic, "vma") == 0)
		import_describe_variables();
	else
		cli_usage_error("unexpected \"%s\"", *topic);
	return EXIT_OK;
}

static int config_main(int argc, char **argv)
{
	static const struct option flags[] = { SETTINGS_FLAGS, HELP_FLAG, { 0 } };
	static const struct {
		const char *name;
		int (*run)(char *const *operands);
		int max_operands;
	} actions[] = {
		{ "check", check, 1 },
		{ "show", show, 1 },
		{ "import", import_vma, INT_MAX },
		{ "sample", sample, 0 },
		{ "reference", reference, 1 },
	};
	struct nearest nearest = { 0 };
	int flag;

	while ((flag = cli_next_flag(argc, argv, flags, false)) != -1)
		cli_settings_flag(flag, optarg);
	if (optind == argc)
		cli_usage_error("name an action: check, show, import, sample or reference");
	nearest.wanted = argv[optind++];
	for (size_t i = 0; i < ARRAY_SIZE(actions); i++) {
		const int operands = actions[i].max_operands;

		nearest_consider(&nearest, actions[i].name);
		if (strcmp(actions[i].name, nearest.wanted) != 0)
			continue;
		if (argc - optind > operands)
			cli_usage_error("unexpected \"%s\"", argv[optind + operands]);
		return actions[i].run(argv + optind);
	}
	cli_usage_error("unknown action \"%s\"; the nearest is \"%s\"", nearest.wanted,
			nearest.best);
}

const struct command config_command = {
	.name = "config",
	.summary = "check or show the settings, or import VMA's",
	.main = config_main,
	.help = "Usage: shunt config check [FILE]   find the mistakes in one file, or in the\n"
		"                                   file and variables now in force\n"
		"       shunt config show [FILE]    print each value and where it came from\n"
		"       shunt config import FILE... convert the settings of VMA or XLIO: those\n"
		"                                   in libvma.conf, scripts and systemd units,\n"
		"                                   and the variables now set\n"
		"       shunt config sample         print an annotated configuration file\n"
		"       shunt config reference [vma]\n"
		"                                   print the options, or the variables that\n"
		"                                   are imported, as Markdown\n\n"
		"Flags override variables, which override the file, which overrides the profile.\n"
		"The file is the first of --config, $SHUNT_CONFIG, "
		"~/.config/shunt/shunt.conf,\n" SYSCONFDIR
		"/shunt.conf and /etc/shunt.conf.\n\n" SETTINGS_FLAGS_HELP
		"\nThe exit status is 2 if there is a mistake.\n",
	.more_help = describe_help,
};
