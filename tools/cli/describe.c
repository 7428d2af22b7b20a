#include "describe.h"

#include <stdlib.h>
#include <string.h>

#include "cli.h"
#include "config/value.h"
#include "output.h"

#define COMMENT_COLUMN 40

static const char *short_name(const struct option_spec *option)
{
	const char *dot = strchr(option->name, '.');

	return dot ? dot + 1 : option->name;
}

/* Closes and opens braces between two neighbouring options. Either may be NULL. */
static void change_group(const struct option_spec *from, const struct option_spec *to,
			 const char *prefix, const char *gap)
{
	const int old_length = from ? (int)(short_name(from) - from->name) : 0;
	const int length = to ? (int)(short_name(to) - to->name) : 0;
	const bool same = length == old_length &&
			  (!length || memcmp(from->name, to->name, (size_t)length) == 0);

	if (old_length && !same)
		printf("%s};\n", prefix);
	fputs(to ? gap : "", stdout);
	if (length && !same)
		printf("%s%.*s = {\n", prefix, length - 1, to->name);
}

void describe_item(FILE *stream, const struct option_spec *option, const char *text)
{
	const bool is_number = text_is_digit(*text) && !text[strspn(text, "0123456789")];

	if (option->kind == OPTION_FLAG ||
	    (is_number && option->kind != OPTION_TEXT && option->kind != OPTION_PATTERNS))
		fputs(text, stream);
	else
		print_config_string(stream, text);
}

static void print_setting(FILE *stream, const struct option_spec *option, const void *owner,
			  bool always_a_list)
{
	const size_t count = value_count(option, owner);
	const bool list = option_is_list(option) && (count != 1 || always_a_list);

	fprintf(stream, "%s = %s", short_name(option), list ? "[" : count ? "" : "\"\"");
	for (size_t i = 0; i < count; i++) {
		struct message buffer;
		const char *text = value_item(option, owner, i, &buffer);

		fputs(i ? ", " : "", stream);
		/* In libconfig an array's items are all of one type. */
		if (list)
			print_config_string(stream, text);
		else
			describe_item(stream, option, text);
	}
	fputs(list ? "];" : ";", stream);
}

void describe_rule(FILE *stream, const struct rule *rule)
{
	fputs("{ ", stream);
	option_for_each(option, rule_options) {
		if (rule_gives(rule, option)) {
			print_setting(stream, option, rule, false);
			fputc(' ', stream);
		}
	}
	fputc('}', stream);
}

static void print_origin(const struct settings *settings, const struct option_spec *option)
{
	const struct origin *origin = &settings->origins[option - config_options.rows];
	char name[OPTION_NAME_SIZE];

	if (origin->source == SOURCE_FILE) {
		print_plain(stdout, settings->file);
		printf(":%u\n", origin->line);
	} else if (origin->source == SOURCE_PROFILE) {
		printf("profile %s\n", profile_name(settings->values.profile));
	} else if (origin->source == SOURCE_VARIABLE) {
		puts(option_variable(option, name));
	} else {
		puts(origin->source == SOURCE_FLAG ? "command line" : "default");
	}
}

void describe_options(const struct settings *settings)
{
	const struct config *values = &settings->values;
	const struct option_spec *previous = NULL;

	fputs("# File: ", stdout);
	print_plain(stdout, settings->file ? settings->file : "none");
	putchar('\n');
	option_for_each(option, config_options) {
		const int indent = short_name(option) == option->name ? 0 : 2;
		size_t size;
		char *text;
		FILE *stream = cli_open_text(&text, &size);

		print_setting(stream, option, values, true);
		cli_close_text(stream);
		change_group(previous, option, "", "");
		printf("%*s%-*s # ", indent, "", COMMENT_COLUMN - indent, text);
		print_origin(settings, option);
		free(text);
		previous = option;
	}
	change_group(previous, NULL, "", "");
}

void describe_settings(const struct settings *settings)
{
	const struct config *values = &settings->values;

	describe_options(settings);
	puts("rules = (");
	for (size_t i = 0; i < values->rule_count; i++) {
		fputs("  ", stdout);
		describe_rule(stdout, &values->rules[i]);
		fputs(i + 1 < values->rule_count ? ", # " : " # ", stdout);
		print_plain(stdout, settings->file);
		printf(":%u\n", values->rules[i].line);
	}
	puts(");");
}

static void add_profile_defaults(struct message *text, const struct option_spec *option)
{
	for (uint32_t profile = PROFILE_DEFAULT + 1; profile < PROFILE_COUNT; profile++)
		if (option_default(option, profile) != option->initial)
			message_add(text, " The %s profile has %s.", profile_name(profile),
				    option_default(option, profile));
}

static void print_explanation(const char *prefix, const struct option_spec *option)
{
	struct message text = { 0 };

	message_add(&text, "%s Takes ", option->help);
	value_describe(option, &text);
	message_add(&text, ".");
	add_profile_defaults(&text, option);
	print_wrapped(prefix, text.text);
}

void describe_help(void)
{
	char name[OPTION_NAME_SIZE];

	puts("\nOptions, with their variables and defaults:");
	option_for_each(option, config_options) {
		printf("\n  %s (%s): %s\n", option->name, option_variable(option, name),
		       option->initial ? option->initial : "not set");
		print_explanation("      ", option);
	}
	puts("\nA rule may have:");
	option_for_each(option, rule_options) {
		const bool general = option_find(&config_options, option->name);

		printf("\n  %s%s\n", option->name, general ? ", as above" : "");
		if (!general)
			print_explanation("      ", option);
	}
}

void describe_sample(void)
{
	const struct option_spec *previous = NULL;

	puts("## Shunt's settings. To change one, take the single # off its line and off its\n"
	     "## group's braces. The values shown are the defaults, or examples where there is\n"
	     "## none. `shunt config check` finds mistakes; `shunt config sample` prints this.");
	option_for_each(option, config_options) {
		const char *indent = short_name(option) == option->name ? "" : "  ";
		const char *value = option->initial ? option->initial : option->example;
		const bool list = option_is_list(option);

		change_group(previous, option, "#", "\n");
		print_explanation(*indent ? "  ## " : "## ", option);
		printf("#%s%s = %s", indent, short_name(option), list ? "[" : "");
		describe_item(stdout, option, value ? value : "");
		puts(list ? "];" : ";");
		previous = option;
	}
	change_group(previous, NULL, "#", "");
	puts("\n## The first rule whose conditions all hold sets the policy for a socket.");
	option_for_each(option, rule_options) {
		if (!option_find(&config_options, option->name)) {
			printf("## %s\n", option->name);
			print_explanation("##   ", option);
		}
	}
	puts("#rules = (\n"
	     "#  { port = 5201; path = \"kernel\"; },\n"
	     "#  { program = \"feed*\"; port = \"9000-9010\"; spin = \"forever\"; }\n"
	     "#);");
}

static void print_values_cell(const struct option_spec *option)
{
	struct message values = { 0 };

	value_describe(option, &values);
	printf(" %s |", values.text);
}

static void print_profiles(void)
{
	fputs("\n## Profiles\n\n| option |", stdout);
	for (uint32_t profile = 0; profile < PROFILE_COUNT; profile++)
		printf(" `%s` |", profile_name(profile));
	puts("\n|---|---|---|---|---|");
	option_for_each(option, config_options) {
		if (!option->latency && !option->throughput && !option->efficient)
			continue;
		printf("| `%s` |", option->name);
		for (uint32_t profile = 0; profile < PROFILE_COUNT; profile++)
			printf(" %s |", option_default(option, profile));
		putchar('\n');
	}
}

void describe_reference(void)
{
	char name[OPTION_NAME_SIZE];

	puts("# Options\n\n"
	     "<!-- Made from src/config/options.h and rule.h by `make update-docs`. -->\n\n"
	     "[Configuration](configuration.md) says where options are set, and "
	     "[Tuning](tuning.md) how to choose them.\n\n"
	     "| option and variable | default | values | meaning |\n|---|---|---|---|");
	option_for_each(option, config_options) {
		printf("| `%s`<br>`%s` | %s |", option->name, option_variable(option, name),
		       option->initial ? option->initial : "not set");
		print_values_cell(option);
		printf(" %s |\n", option->help);
	}
	print_profiles();
	puts("\n## Rules\n\n| name | kind | values | meaning |\n|---|---|---|---|");
	option_for_each(option, rule_options) {
		printf("| `%s` | %s |", option->name,
		       rule_option_is_condition(option) ? "condition" : "setting");
		print_values_cell(option);
		printf(" %s |\n",
		       option_find(&config_options, option->name) ? "As above." : option->help);
	}
}
