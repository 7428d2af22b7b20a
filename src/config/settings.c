#include "config/settings.h"

#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "config/key.h"
#include "config/rule.h"
#include "config/value.h"

#define PREFIX "SHUNT_"

void settings_complain(struct settings *settings, const char *format, ...)
{
	struct message message = { 0 };
	va_list arguments;

	va_start(arguments, format);
	message_add_list(&message, format, arguments);
	va_end(arguments);
	for (char *letter = message.text; *letter; letter++)
		if ((unsigned char)*letter < ' ' || *letter == '\x7f')
			*letter = '?';
	settings->mistakes++;
	if (settings->report)
		settings->report(settings, message.text);
}

void settings_set(struct settings *settings, const struct option_spec *option, const char *text,
		  enum source source, const char *label)
{
	struct origin *origin = settings_origin(settings, option);
	struct message why = { 0 };

	if (origin->source > source)
		return;
	*origin = (struct origin){ .source = source };
	value_clear(option, &settings->values);
	if (!value_parse(option, &settings->values, text, NULL, &why)) {
		value_clear(option, &settings->values);
		settings_complain(settings, "%s: %s", label, why.text);
	}
}

static void complain_of_variable(struct settings *settings, const char *name)
{
	struct nearest nearest = { .wanted = name + strlen(PREFIX) };
	const struct option_spec *option;
	char valid[OPTION_NAME_SIZE];

	nearest_consider(&nearest, option_nearest(&config_options, nearest.wanted));
	nearest_consider(&nearest, "config");
	option = option_find(&config_options, nearest.best);
	settings_complain(settings, "%s: unknown variable; the nearest is %s", name,
			  option ? option_variable(option, valid) : CONFIG_VARIABLE);
}

static bool is_not_an_option(const char *name)
{
	static const char test_prefix[] = PREFIX "TEST_";

	return strcmp(name, CONFIG_VARIABLE) == 0 || strcmp(name, REPORTED_VARIABLE) == 0 ||
	       strncmp(name, test_prefix, strlen(test_prefix)) == 0;
}

static void read_variable(struct settings *settings, const char *name)
{
	const struct option_spec *option = option_find(&config_options, name + strlen(PREFIX));
	const char *text = secure_getenv(name);

	if (!option)
		complain_of_variable(settings, name);
	/* An empty variable empties a list or a name, and otherwise counts as unset. */
	else if (text && (*text || !option->initial))
		settings_set(settings, option, text, SOURCE_VARIABLE, name);
}

void settings_read_variables(struct settings *settings)
{
	if (getauxval(AT_SECURE))
		return;
	for (char **entry = environ; entry && *entry; entry++) {
		char name[OPTION_NAME_SIZE] = "";

		if (strncmp(*entry, PREFIX, strlen(PREFIX)) != 0)
			continue;
		memcpy(name, *entry, min_size(strcspn(*entry, "="), sizeof(name) - 1));
		if (!is_not_an_option(name))
			read_variable(settings, name);
	}
}

static void read_key(struct settings *settings)
{
	const struct option_spec *option = option_find(&config_options, "rdma.key_file");
	const struct origin *origin = settings_origin(settings, option);
	struct message why = { 0 };
	char name[OPTION_NAME_SIZE];

	if (key_read(settings->values.rdma.key_file, settings->values.key, &why))
		return;
	if (origin->source == SOURCE_FILE)
		settings_complain(settings, "%s:%u: %s: %s", settings->file, origin->line,
				  option->name, why.text);
	else
		settings_complain(settings, "%s: %s",
				  origin->source == SOURCE_FLAG ? option->name
								: option_variable(option, name),
				  why.text);
}

static void check_recording(struct settings *settings)
{
	struct config *values = &settings->values;
	bool is_asked = values->records = values->records_datagrams = values->policy.record;

	for (size_t i = 0; i < values->rule_count; i++) {
		const struct rule *rule = &values->rules[i];

		is_asked |= rule->policy.record;
		values->records |= rule->policy.record && rule->is_for_this_program;
		values->records_datagrams |= rule->policy.record && rule->is_for_this_program &&
					     rule->when.protocol != RULE_TCP;
	}
	if (is_asked && !values->capture.directory)
		settings_complain(settings, "record needs capture.directory");
}

void settings_finish(struct settings *settings)
{
	struct config *values = &settings->values;

	for (size_t i = 0; i < config_options.count; i++) {
		const struct option_spec *option = &config_options.rows[i];
		const char *text = option_default(option, values->profile);

		if (text)
			settings_set(settings, option, text,
				     text == option->initial ? SOURCE_DEFAULT : SOURCE_PROFILE,
				     option->name);
	}
	/* Only a rule can turn it off. */
	values->policy.mirror = true;
	values->policy.kernel_spin = values->profile == PROFILE_LATENCY ? values->policy.spin : 0;
	for (size_t i = 0; i < values->rule_count; i++) {
		rule_complete(&values->rules[i], &values->policy);
		values->rules_set_polling |=
			values->rules[i].policy.kernel_spin != values->policy.kernel_spin;
		values->rules_name_local_address |= values->rules[i].when.local_address.count != 0;
	}
	check_recording(settings);
	if (values->rdma.key_file)
		read_key(settings);
	values->valid = !settings->mistakes;
}

void settings_free(struct settings *settings)
{
	struct config *values = &settings->values;

	for (size_t i = 0; i < config_options.count; i++)
		value_clear(&config_options.rows[i], values);
	for (size_t i = 0; i < values->rule_count; i++)
		rule_free(&values->rules[i]);
	free(values->rules);
	free(settings->file);
	*settings = (struct settings){ 0 };
}
