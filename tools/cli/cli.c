#include "cli.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "config/scalar.h"
#include "config/value.h"
#include "output.h"

const struct command *current_command;

static __attribute__((format(printf, 1, 0))) void warn_list(const char *format, va_list arguments)
{
	struct message message = { 0 };

	message_add_list(&message, format, arguments);
	fflush(stdout);
	fputs("shunt: ", stderr);
	print_plain(stderr, message.text);
	fputc('\n', stderr);
}

void cli_warn(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	warn_list(format, arguments);
	va_end(arguments);
}

void cli_fail(int status, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	warn_list(format, arguments);
	va_end(arguments);
	exit(status);
}

void cli_usage_error(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	warn_list(format, arguments);
	va_end(arguments);
	fprintf(stderr, "Try 'shunt %s%s--help'.\n", current_command ? current_command->name : "",
		current_command ? " " : "");
	exit(EXIT_USAGE);
}

void cli_exit(int status)
{
	if (fflush(stdout) || ferror(stdout))
		cli_fail(EXIT_PROBLEM, "cannot write the output: %s", strerror(errno));
	exit(status);
}

void cli_help(void)
{
	fputs(current_command->help, stdout);
	if (current_command->more_help)
		current_command->more_help();
	cli_exit(EXIT_OK);
}

char *cli_format(const char *format, ...)
{
	va_list arguments;
	char *text;
	int length;

	va_start(arguments, format);
	length = vasprintf(&text, format, arguments);
	va_end(arguments);
	if (length < 0)
		cli_fail(EXIT_PROBLEM, "out of memory");
	return text;
}

FILE *cli_open_text(char **text, size_t *size)
{
	FILE *stream = open_memstream(text, size);

	if (!stream)
		cli_fail(EXIT_PROBLEM, "out of memory");
	return stream;
}

void cli_close_text(FILE *stream)
{
	if (fclose(stream))
		cli_fail(EXIT_PROBLEM, "out of memory");
}

void *cli_allocate(size_t count, size_t item_size)
{
	void *items = calloc(count, item_size);

	if (!items)
		cli_fail(EXIT_PROBLEM, "out of memory");
	return items;
}

void *cli_grow(void *items, size_t *count, size_t item_size)
{
	/* The capacity is the count rounded up to a power of two. */
	if (!(*count & (*count - 1)))
		items = reallocarray(items, *count ? 2 * *count : 1, item_size);
	if (!items)
		cli_fail(EXIT_PROBLEM, "out of memory");
	memset((char *)items + (*count)++ * item_size, 0, item_size);
	return items;
}

static _Noreturn void fail_for_flag(const char *word, const struct option *flags)
{
	char *name = cli_format("%.*s", (int)strcspn(word, "="), word);
	struct nearest nearest = { .wanted = name + strspn(name, "-") };

	do
		nearest_consider(&nearest, flags->name);
	while ((++flags)->name);
	if (strcmp(nearest.wanted, nearest.best) == 0 && name[1] == '-')
		cli_usage_error("%s takes no value", name);
	cli_usage_error("unknown flag %s; the nearest is --%s", name, nearest.best);
}

int cli_next_flag(int argc, char **argv, const struct option *flags, bool in_order)
{
	struct message letters = { 0 };
	const int first = optind;
	int flag;

	message_add(&letters, "%s:", in_order ? "+" : "");
	for (const struct option *known = flags; known->name; known++)
		message_add(&letters, "%c%s", known->val, known->has_arg ? ":" : "");
	flag = getopt_long(argc, argv, letters.text, flags, NULL);
	if (flag == 'h')
		cli_help();
	if (flag == ':')
		cli_usage_error("%s needs a value", argv[optind - 1]);
	/* getopt stays on a word until it has read all of its letters. */
	if (flag == '?')
		fail_for_flag(
			argv[optind > first && argv[optind - 1][0] == '-' ? optind - 1 : optind],
			flags);
	return flag;
}

uint64_t cli_value(const struct option_spec *spec, const char *text)
{
	struct message why = { 0 };
	uint64_t value;

	if (!scalar_parse(spec, text, &value, &why))
		cli_usage_error("%s: %s", spec->name, why.text);
	return value;
}

int cli_pid(const char *text)
{
	static const struct option_spec pid = { "PID", OPTION_NUMBER, .min = 1, .max = INT_MAX };

	return (int)cli_value(&pid, text);
}

static void report_mistake(const struct settings *settings, const char *mistake)
{
	if (settings->mistakes <= MAX_MISTAKES_SHOWN)
		cli_warn("%s", mistake);
	else if (settings->mistakes == MAX_MISTAKES_SHOWN + 1)
		cli_warn("there are more mistakes");
}

struct settings cli_settings = { .report = report_mistake };
static const char *named_file;
/* As given, by row of config_options. */
static const char *flag_values[MAX_OPTIONS];

static void set_by_flag(const char *name, const char *value, const char *label)
{
	const struct option_spec *option = option_find(&config_options, name);

	if (!option)
		cli_usage_error("--set: unknown option \"%s\"; the nearest is \"%s\"", name,
				option_nearest(&config_options, name));
	settings_set(&cli_settings, option, value, SOURCE_FLAG, label);
	flag_values[option - config_options.rows] = value;
}

void cli_settings_flag(int flag, const char *value)
{
	const char *equals = strchr(value, '=');
	char *label;

	if (flag == 'c' && !*value) {
		cli_usage_error("--config needs the name of a file");
	} else if (flag == 'c') {
		named_file = value;
	} else if (flag == 'p') {
		set_by_flag("profile", value, "--profile");
	} else if (!equals) {
		cli_usage_error("--set needs NAME=VALUE, not \"%s\"", value);
	} else {
		label = cli_format("--set %.*s", (int)(equals - value), value);
		set_by_flag(text_trim(label + strlen("--set")), equals + 1, label);
		free(label);
	}
}

bool cli_settings_load(void)
{
	settings_read_file(&cli_settings, named_file);
	settings_read_variables(&cli_settings);
	settings_finish(&cli_settings);
	return cli_settings.values.valid;
}

void cli_export(const char *name, const char *value)
{
	if (setenv(name, value, 1))
		cli_fail(EXIT_PROBLEM, "cannot set %s: %s", name, strerror(errno));
}

void cli_settings_export(void)
{
	/* Even one that was found by searching, since a child may have another HOME. */
	if (cli_settings.file)
		cli_export(CONFIG_VARIABLE, cli_settings.file);
	for (size_t i = 0; i < config_options.count; i++) {
		const struct option_spec *option = &config_options.rows[i];
		const char *value = flag_values[i];
		char name[OPTION_NAME_SIZE];
		struct message unused;

		if (option->kind == OPTION_FILE && cli_settings.origins[i].source > SOURCE_FILE &&
		    value_count(option, &cli_settings.values))
			value = value_item(option, &cli_settings.values, 0, &unused);
		if (value)
			cli_export(option_variable(option, name), value);
	}
}

static void export_value(const struct option_spec *option)
{
	char name[OPTION_NAME_SIZE], *text;
	struct message buffer;
	size_t size;
	FILE *list = cli_open_text(&text, &size);

	for (size_t i = 0; i < value_count(option, &cli_settings.values); i++)
		fprintf(list, "%s%s", i ? "," : "",
			value_item(option, &cli_settings.values, i, &buffer));
	cli_close_text(list);
	cli_export(option_variable(option, name), text);
	free(text);
}

void cli_settings_export_with_rules(const char *rules)
{
	const int fd = memfd_create("rules", 0);
	char *path = cli_format("/proc/self/fd/%d", fd);

	if (fd < 0 || dprintf(fd, "%s", rules) < 0)
		cli_fail(EXIT_PROBLEM, "cannot write the test's rules: %s", strerror(errno));
	cli_settings_export();
	for (size_t i = 0; i < config_options.count; i++)
		if (cli_settings.origins[i].source == SOURCE_FILE)
			export_value(&config_options.rows[i]);
	cli_export(CONFIG_VARIABLE, path);
	free(path);
}

enum reason reason_named(const char *name)
{
	enum reason reason = REASON_NONE;

	while (reason < REASON_COUNT && strcmp(reason_name(reason), name) != 0)
		reason++;
	return reason;
}
