/* Finds the configuration file, and takes settings from libconfig's tree of it. */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sys.h"
#include "config/file.h"
#include "config/libconfig.h"
#include "config/rule.h"
#include "config/settings.h"
#include "config/tidy.h"
#include "config/value.h"

#define FULL_NAME_SIZE (2 * OPTION_NAME_SIZE)

struct document {
	struct settings *settings;
	struct libconfig library;
	char *folder;
	unsigned int lines[MAX_OPTIONS], rules_line; /* where each was set */
};

/* libconfig exits when an allocation fails, so first see that there is room for its worst case. */
static bool has_room_for(const struct tidied *tidied)
{
	const size_t size = 2 * MIB + 8 * strlen(tidied->text) + 512 * tidied->tokens;
	void *probe = sys_map(size, -1);

	if (probe)
		sys_unmap(probe, size);
	return probe != NULL;
}

static __attribute__((format(printf, 3, 4))) void
complain(struct document *document, const struct libconfig_setting *where, const char *format, ...)
{
	struct message message = { 0 };
	va_list arguments;

	va_start(arguments, format);
	message_add_list(&message, format, arguments);
	va_end(arguments);
	settings_complain(document->settings, "%s:%u: %s", document->settings->file, where->line,
			  message.text);
}

static const struct libconfig_setting *
child(const struct document *document, const struct libconfig_setting *parent, unsigned int index)
{
	return document->library.get_elem(parent, index);
}

/* A setting that is not a list counts as a list of one. */
static const struct libconfig_setting *
item(const struct document *document, const struct libconfig_setting *setting, unsigned int index)
{
	if (setting->type == LIBCONFIG_LIST)
		return child(document, setting, index);
	return index ? NULL : setting;
}

static const char *name_of(const struct libconfig_setting *setting, const char *group,
			   char name[FULL_NAME_SIZE])
{
	snprintf(name, FULL_NAME_SIZE, "%.60s%s%.60s", group, *group ? "." : "",
		 strchr(setting->name + 1, TIDY_DOT) + 1);
	for (char *dot = name; (dot = strchr(dot, TIDY_DOT));)
		*dot = '.';
	return name;
}

static void read_value(struct document *document, const struct libconfig_setting *setting,
		       const struct option_spec *option, void *owner)
{
	const struct libconfig_setting *value;

	if (!option_is_list(option) &&
	    (!item(document, setting, 0) || item(document, setting, 1))) {
		complain(document, setting, "%s takes one value, not a list", option->name);
		return;
	}
	for (unsigned int i = 0; (value = item(document, setting, i)); i++) {
		const char *text = document->library.get_string(value);
		struct message why = { 0 };

		if (!text) {
			message_add(&why, "expected ");
			value_describe(option, &why);
		}
		if (!text || !value_parse(option, owner, text, document->folder, &why)) {
			complain(document, value, "%s: %s", option->name, why.text);
			return;
		}
	}
}

static void read_rule_member(struct document *document, const struct libconfig_setting *setting,
			     struct rule *rule)
{
	const unsigned int mistakes = document->settings->mistakes;
	char name[FULL_NAME_SIZE];
	const struct option_spec *option = option_find(&rule_options, name_of(setting, "", name));

	if (!option && (option_find(&config_options, name) || option_is_group(name))) {
		complain(document, setting, "%s cannot be set in a rule", name);
	} else if (!option) {
		complain(document, setting, "unknown name \"%s\" in a rule; the nearest is \"%s\"",
			 name, option_nearest(&rule_options, name));
	} else if (rule_gives(rule, option)) {
		complain(document, setting, "%s is set twice in this rule", option->name);
	} else {
		rule->given |= 1U << (option - rule_options.rows);
		read_value(document, setting, option, rule);
		if (document->settings->mistakes == mistakes && !value_count(option, rule))
			complain(document, setting, "%s is empty; leave it out to match everything",
				 option->name);
	}
}

static void read_rules(struct document *document, const struct libconfig_setting *setting)
{
	struct config *values = &document->settings->values;
	const struct libconfig_setting *group, *member;
	unsigned int count = 0;

	while (item(document, setting, count))
		count++;
	if (count > MAX_RULES) {
		complain(document, setting, "there are %u rules; the limit is %d", count,
			 MAX_RULES);
		return;
	}
	values->rules = calloc(count + 1, sizeof(*values->rules));
	if (!values->rules) {
		complain(document, setting, "out of memory");
		return;
	}
	for (unsigned int i = 0; i < count; i++) {
		struct rule *rule = &values->rules[values->rule_count++];

		group = item(document, setting, i);
		rule->line = group->line;
		if (group->type != LIBCONFIG_GROUP)
			complain(document, group,
				 "expected a rule such as { port = 80; path = \"kernel\"; }");
		for (unsigned int j = 0;
		     group->type == LIBCONFIG_GROUP && (member = child(document, group, j)); j++)
			read_rule_member(document, member, rule);
	}
}

static bool is_first(struct document *document, const struct libconfig_setting *setting,
		     const char *name, unsigned int *line)
{
	if (*line) {
		complain(document, setting, "%s is already set on line %u", name, *line);
		return false;
	}
	*line = setting->line;
	return true;
}

static void read_option(struct document *document, const struct libconfig_setting *setting,
			const struct option_spec *option)
{
	struct origin *origin = settings_origin(document->settings, option);
	unsigned int *line = &document->lines[option - config_options.rows];
	struct config overridden = { 0 };

	if (!is_first(document, setting, option->name, line))
		return;
	if (origin->source > SOURCE_FILE) {
		read_value(document, setting, option, &overridden);
		value_clear(option, &overridden);
		return;
	}
	*origin = (struct origin){ SOURCE_FILE, *line };
	read_value(document, setting, option, &document->settings->values);
}

static void complain_of_name(struct document *document, const struct libconfig_setting *setting,
			     const char *name)
{
#define GROUP_NAME(group, rows) #group,
	static const char *const groups[] = { OPTION_GROUPS(GROUP_NAME) };
#undef GROUP_NAME
	struct nearest nearest = { .wanted = name };

	if (option_is_group(name)) {
		complain(document, setting, "%s is a group; write %s = { ... };", name, name);
		return;
	}
	if (option_find(&rule_options, name)) {
		complain(document, setting, "%s belongs in a rule: rules = ( { %s = ...; } );",
			 name, name);
		return;
	}
	for (size_t i = 0; setting->type == LIBCONFIG_GROUP && i < ARRAY_SIZE(groups); i++)
		nearest_consider(&nearest, groups[i]);
	nearest_consider(&nearest, option_nearest(&config_options, name));
	nearest_consider(&nearest, "rules");
	complain(document, setting, "unknown option \"%s\"; the nearest is \"%s\"", name,
		 nearest.best);
}

static void read_member(struct document *document, const struct libconfig_setting *setting,
			const char *name)
{
	const struct option_spec *option = option_find(&config_options, name);

	if (option)
		read_option(document, setting, option);
	else if (!option_names_equal(name, "rules"))
		complain_of_name(document, setting, name);
	else if (is_first(document, setting, "rules", &document->rules_line))
		read_rules(document, setting);
}

static void read_root(struct document *document, const struct libconfig_setting *root)
{
	const struct libconfig_setting *setting, *member;
	char name[FULL_NAME_SIZE], member_name[FULL_NAME_SIZE];

	for (unsigned int i = 0; (setting = child(document, root, i)); i++) {
		if (!option_is_group(name_of(setting, "", name)) ||
		    setting->type != LIBCONFIG_GROUP)
			read_member(document, setting, name);
		else
			for (unsigned int j = 0; (member = child(document, setting, j)); j++)
				read_member(document, member, name_of(member, name, member_name));
	}
}

static void read_tidied(struct settings *settings, const struct tidied *tidied)
{
	struct document document = { .settings = settings };
	struct libconfig *library = &document.library;
	union libconfig_tree tree;

	document.folder =
		strndup(settings->file, (size_t)(basename(settings->file) - settings->file));
	if (document.folder && strlen(document.folder) > 1)
		document.folder[strlen(document.folder) - 1] = '\0';
	if (!libconfig_open(library)) {
		settings_complain(settings, "%s: reading it needs libconfig: %s", settings->file,
				  dlerror());
	} else if (!document.folder || !has_room_for(tidied)) {
		settings_complain(settings, "%s: out of memory", settings->file);
	} else {
		library->init(&tree);
		if (library->read_string(&tree, tidied->text))
			read_root(&document, tree.root);
		else
			settings_complain(settings, "%s:%d: %s", settings->file,
					  libconfig_last_error(library, &tree).line,
					  libconfig_last_error(library, &tree).text);
		library->destroy(&tree);
	}
	libconfig_close(library);
	free(document.folder);
}

void settings_read_text(struct settings *settings, const char *text, size_t size)
{
	struct tidied tidied;

	if (!tidy_text(&tidied, text, size))
		settings_complain(settings, "%s:%u: %s", settings->file, tidied.line,
				  tidied.why.text);
	else if (tidied.text[0])
		read_tidied(settings, &tidied);
	free(tidied.text);
}

static bool exists(const char *folder, const char *name, char path[PATH_MAX])
{
	return folder && folder[0] == '/' &&
	       snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX &&
	       !sys_call(SYS_faccessat, AT_FDCWD, path, F_OK);
}

static const char *find_file(char path[PATH_MAX])
{
	const char *named = secure_getenv(CONFIG_VARIABLE);
	const char *user_folder = secure_getenv("XDG_CONFIG_HOME");

	if (named && *named)
		return named;
	if (user_folder && user_folder[0] == '/'
		    ? exists(user_folder, "shunt/shunt.conf", path)
		    : exists(secure_getenv("HOME"), ".config/shunt/shunt.conf", path))
		return path;
	return exists(SYSCONFDIR, "shunt.conf", path) || exists("/etc", "shunt.conf", path) ? path
											    : NULL;
}

void settings_read_file(struct settings *settings, const char *path)
{
	struct message why = { 0 };
	struct file_contents file;
	char found[PATH_MAX];

	path = path ? path : find_file(found);
	if (!path)
		return;
	settings->file = value_absolute_path(path, NULL);
	if (!settings->file) {
		settings_complain(settings, "%s: cannot work out its full name", path);
	} else if (file_read(&file, settings->file, MAX_CONFIG_FILE_SIZE, &why)) {
		settings_complain(settings, "%s: %s", settings->file, why.text);
	} else {
		settings_read_text(settings, file.data, file.size);
		free(file.data);
	}
}
