#include "import.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "cli.h"
#include "config/address.h"
#include "config/file.h"
#include "config/tidy.h"
#include "config/value.h"
#include "describe.h"
#include "output.h"

#define SPACES " \t\v\f"

struct import {
	const char *path;
	unsigned int line, mistakes, omission_count;
	/* The program of the current application-id, and its id if that is not this one's. */
	const char *program, *foreign_id;
	const char *own_id, *profile;
	struct rule *rules;
	size_t rule_count;
	FILE *omissions;
};

static const struct vma_role {
	const char *name, *protocol, *role;
} roles[] = {
	{ "tcp_server", "tcp", "server" },   { "tcp_client", "tcp", "client" },
	{ "udp_receiver", "udp", "server" }, { "udp_sender", "udp", "client" },
	{ "udp_connect", "udp", "client" },
};

static __attribute__((format(printf, 2, 3))) bool complain(struct import *import,
							   const char *format, ...)
{
	struct message text = { 0 };
	va_list arguments;

	va_start(arguments, format);
	message_add_list(&text, format, arguments);
	va_end(arguments);
	if (import->mistakes++ < MAX_MISTAKES_SHOWN)
		cli_warn("%s:%u: %s", import->path, import->line, text.text);
	return false;
}

static void omit(struct import *import, const char *statement, const char *why)
{
	fputs("#   ", import->omissions);
	if (import->line)
		fprintf(import->omissions, "line %u: ", import->line);
	print_plain(import->omissions, statement);
	fprintf(import->omissions, "\n#     %s\n", why);
	import->omission_count++;
}

static bool is(const char *word, const char *keyword)
{
	return word && option_names_equal(word, keyword);
}

static const char *profile_for_spec(const char *spec)
{
	if (is(spec, "latency") || is(spec, "ultra-latency") || is(spec, "multi_ring_latency") ||
	    is(spec, "10") || is(spec, "15"))
		return "latency";
	if (is(spec, "throughput"))
		return "throughput";
	return is(spec, "none") || is(spec, "0") || is(spec, "") ? "default" : NULL;
}

static void import_variable(struct import *import, const char *assignment)
{
	char *name = cli_format("%s", assignment), *value = name;

	strsep(&value, "=");
	value = value ? text_trim(value) : strchr(name, '\0');
	value += strspn(value, "\"'");
	value[strcspn(value, "\"';")] = '\0';
	if (is(text_trim(name), "VMA_SPEC") && profile_for_spec(value))
		import->profile = profile_for_spec(value);
	else if (is(name, "VMA_SPEC"))
		omit(import, assignment,
		     "Shunt's profiles are default, latency, throughput and efficient");
	else if (import->line || (!is(name, "VMA_APPLICATION_ID") && !is(name, "VMA_CONFIG_FILE")))
		omit(import, assignment, "see shunt config --help for what can be tuned");
	free(name);
}

static bool rule_set(struct import *import, struct rule *rule, const char *name, const char *value)
{
	const struct option_spec *option = option_find(&rule_options, name);
	struct message why = { 0 };

	if (strcmp(value, "*") == 0)
		return true;
	rule->given |= 1U << (option - rule_options.rows);
	if (!value_parse(option, rule, value, NULL, &why))
		return complain(import, "%s", why.text);
	return value_count(option, rule) ||
	       complain(import, "the %s is missing; * stands for any", name);
}

/* Takes ADDRESS:PORTS off the front of *rest. An IPv6 address is in brackets. */
static bool read_end(struct import *import, struct rule *rule, char **rest)
{
	char *closer = **rest == '[' ? strchr(*rest, ']') : NULL;
	char *address = *rest + (closer != NULL);

	if (closer) {
		memmove(closer, closer + 1, strlen(closer));
		*rest = closer;
	}
	strsep(rest, ":");
	if (!*rest)
		return complain(import, "expected ADDRESS:PORTS, such as *:5001, not \"%.60s\"",
				address);
	address = text_trim(address);
	/* A server on the wildcard address accepts connections on every address. */
	return rule_set(import, rule, "address", strcmp(address, "0.0.0.0") ? address : "*") &&
	       rule_set(import, rule, "port", text_trim(strsep(rest, ":")));
}

static bool is_multicast(const struct rule *rule)
{
	const struct subnet *subnet = rule->when.address.items;

	if (!subnet || rule->when.protocol != RULE_UDP)
		return false;
	return endpoint_is_ipv4(&subnet->base) ? subnet->base.address[12] >> 4 == 0xe
					       : subnet->base.address[0] == 0xff;
}

static const struct vma_role *find_role(struct import *import, const char *name)
{
	struct nearest nearest = { .wanted = name };

	for (size_t i = 0; i < ARRAY_SIZE(roles); i++) {
		if (is(name, roles[i].name))
			return &roles[i];
		nearest_consider(&nearest, roles[i].name);
	}
	complain(import, "unknown role \"%.60s\"; the nearest is \"%s\"", name, nearest.best);
	return NULL;
}

static void keep_rule(struct import *import, struct rule *rule, bool accelerated)
{
	rule_set(import, rule, "program", import->program);
	if (accelerated && is_multicast(rule))
		rule_set(import, rule, "path", "rdma");
	else
		rule_set(import, rule, "path", accelerated ? "auto" : "kernel");
	if (import->rule_count == MAX_RULES)
		complain(import, "Shunt takes at most %d rules", MAX_RULES);
	*APPEND(import->rules, import->rule_count) = *rule;
	*rule = (struct rule){ 0 };
}

static void import_use(struct import *import, const char *statement, char *rest)
{
	const char *transport = strtok_r(NULL, SPACES, &rest);
	const char *role_name = strtok_r(NULL, SPACES, &rest);
	struct rule rule = { .line = import->line }, local = { 0 };
	const struct vma_role *role;

	if (!role_name || !*rest) {
		complain(import, "expected use vma|os ROLE ADDRESS:PORTS");
		return;
	}
	role = find_role(import, role_name);
	rest = text_trim(rest);
	if (role && read_end(import, &rule, &rest) && (!rest || read_end(import, &local, &rest))) {
		rule_set(import, &rule, "protocol", role->protocol);
		rule_set(import, &rule, "role", role->role);
		if (rest)
			complain(import, "unexpected \"%.60s\" after the local port", rest);
		else if (is(transport, "sdp") || is(transport, "sa") || is(transport, "ulp"))
			omit(import, statement, "only vma and os have a counterpart");
		else if (!is(transport, "vma") && !is(transport, "xlio") && !is(transport, "os"))
			complain(import, "unknown transport \"%.60s\"; expected vma or os",
				 transport);
		else if (import->foreign_id)
			omit(import, statement,
			     "it is for another VMA_APPLICATION_ID; import again with that set, "
			     "into a file of its own");
		else if (local.given)
			omit(import, statement, "a rule cannot match the two ends separately");
		else
			keep_rule(import, &rule, !is(transport, "os"));
	}
	rule_free(&rule);
	rule_free(&local);
}

static void import_application(struct import *import, char *rest)
{
	char *program = strtok_r(NULL, SPACES, &rest);
	const char *id = strtok_r(NULL, SPACES, &rest);

	if (!program || strtok_r(NULL, SPACES, &rest)) {
		complain(import, "expected application-id PROGRAM ID");
		return;
	}
	/* In a rule a comma would separate two patterns. */
	for (char *comma = program; (comma = strchr(comma, ','));)
		*comma = '?';
	import->program = program;
	import->foreign_id =
		id && strcmp(id, "*") != 0 && strcmp(id, import->own_id) != 0 ? id : NULL;
}

static void import_line(struct import *import, char *line)
{
	char *statement = cli_format("%s", line), *rest;
	const char *keyword = strtok_r(line, SPACES, &rest);
	const char *assignment = is(keyword, "export") ? statement + strlen(keyword) : statement;

	assignment += strspn(assignment, SPACES);
	if (is(keyword, "use"))
		import_use(import, statement, rest);
	else if (is(keyword, "application-id"))
		import_application(import, rest);
	else if (is(keyword, "daemon"))
		omit(import, statement, "Shunt has no daemon");
	else if (is(keyword, "log"))
		omit(import, statement, "set log.level and log.file");
	else if (strncasecmp(assignment, "VMA_", 4) == 0)
		import_variable(import, assignment);
	else if (keyword)
		complain(import,
			 "unknown statement \"%.60s\"; expected use, application-id, log or daemon",
			 keyword);
	free(statement);
}

static void print_result(const struct import *import, const char *omissions)
{
	fputs("# Imported from ", stdout);
	print_plain(stdout, import->path);
	puts("\n# Both ends of a connection must run Shunt. Between hosts, set rdma.peers too.");
	if (import->profile)
		printf("\nprofile = \"%s\";\n", import->profile);
	puts("\nrules = (");
	for (size_t i = 0; i < import->rule_count; i++) {
		fputs("  ", stdout);
		describe_rule(stdout, &import->rules[i]);
		printf("%s # line %u\n", i + 1 < import->rule_count ? "," : "",
		       import->rules[i].line);
	}
	puts(");");
	if (!import->omission_count)
		return;
	printf("\n# These have no equivalent:\n%s", omissions);
	cli_warn("%u setting%s no equivalent; see the end of the output", import->omission_count,
		 import->omission_count == 1 ? " has" : "s have");
}

int import_vma_text(const char *path, const char *text, size_t size, char *const *variables)
{
	static const char id_prefix[] = "VMA_APPLICATION_ID=";
	struct import import = { .path = path, .program = "*", .own_id = "" };
	struct message why = { 0 };
	char *plain = tidy_encoding(text, size, &why), *omissions;

	if (!plain) {
		cli_warn("%s: %s", path, why.text);
		return EXIT_USAGE;
	}
	import.omissions = cli_open_text(&omissions, &size);
	for (char *const *entry = variables; *entry; entry++)
		if (strncmp(*entry, id_prefix, strlen(id_prefix)) == 0)
			import.own_id = *entry + strlen(id_prefix);
	for (char *rest = plain; rest && import.mistakes < MAX_MISTAKES_SHOWN;) {
		char *line = strsep(&rest, "\n");

		import.line++;
		line[strcspn(line, "#")] = '\0';
		import_line(&import, text_trim(line));
	}
	import.line = 0;
	for (char *const *entry = variables; *entry; entry++)
		if (strncmp(*entry, "VMA_", 4) == 0)
			import_variable(&import, *entry);
	cli_close_text(import.omissions);
	if (!import.mistakes)
		print_result(&import, omissions);
	while (import.rule_count)
		rule_free(&import.rules[--import.rule_count]);
	free(import.rules);
	free(omissions);
	free(plain);
	return import.mistakes ? EXIT_USAGE : EXIT_OK;
}

int import_vma(const char *path)
{
	struct message why = { 0 };
	struct file_contents file;
	int status;

	if (!path)
		cli_usage_error("name the libvma.conf to import");
	if (file_read(&file, path, MAX_CONFIG_FILE_SIZE, &why))
		cli_fail(EXIT_USAGE, "%s: %s", path, why.text);
	status = import_vma_text(path, file.data, file.size, environ);
	free(file.data);
	return status;
}
