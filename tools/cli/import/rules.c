/*
 * Turns VMA's rules into one list in which the first match decides. VMA has a list for each role in
 * each section, and asks only those of the first section that fits the program.
 */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "../describe.h"
#include "../output.h"
#include "config/value.h"
#include "internal.h"

struct listing {
	struct import *import;
	FILE *out;
	const char *id;
	size_t section, count;
	const char *comment; /* of the last rule, which waits to see whether a comma is due */
};

static void rule_set(struct rule *rule, const char *name, const char *value)
{
	const struct option_spec *option = option_find(&rule_options, name);
	struct message why = { 0 };

	if (!value_parse(option, rule, value, NULL, &why))
		cli_fail(EXIT_PROBLEM, "%s", why.text);
	rule->given |= 1U << (option - rule_options.rows);
}

static void rule_set_end(struct rule *rule, const char *address_name, const char *port_name,
			 const struct vma_end *end)
{
	struct message address = { 0 }, ports = { 0 };

	if (end->has_subnet) {
		subnet_format(&end->subnet, &address);
		rule_set(rule, address_name, address.text);
	}
	if (end->ports.first > 1 || end->ports.last < UINT16_MAX) {
		port_range_format(&end->ports, &ports);
		rule_set(rule, port_name, ports.text);
	}
}

static void end_last_rule(struct listing *listing, const char *comma)
{
	if (!listing->count)
		return;
	fprintf(listing->out, "%s # ", comma);
	print_plain(listing->out, listing->comment);
	fputc('\n', listing->out);
}

/* Frees the rule. */
static void list(struct listing *listing, struct rule *rule, const struct place *place,
		 const char *remark)
{
	struct import *import = listing->import;
	char *program = cli_format("%s", import->sections[listing->section].program);

	/* In a rule a comma would separate two patterns. */
	for (char *comma = program; (comma = strchr(comma, ','));)
		*comma = '?';
	if (strcmp(program, "*") != 0)
		rule_set(rule, "program", program);
	end_last_rule(listing, ",");
	fputs("  ", listing->out);
	describe_rule(listing->out, rule);
	listing->comment =
		import_keep(import, cli_format("%s%s", place_name(import, place), remark));
	import->at = *place;
	if (listing->count++ == MAX_RULES)
		import_complain(import, "Shunt takes at most %d rules, and this needs more",
				MAX_RULES);
	rule_free(rule);
	free(program);
}

/* Groups on RDMA are IPv4 only. */
static bool is_for_rdma_group(const struct vma_rule *from)
{
	const struct vma_end *end = from->role == VMA_UDP_SENDER ? &from->remote : &from->local;

	return (from->role == VMA_UDP_SENDER || from->role == VMA_UDP_RECEIVER) && !from->is_os &&
	       end->has_subnet && endpoint_is_ipv4(&end->subnet.base) &&
	       endpoint_is_multicast(&end->subnet.base);
}

static const char *path_of(const struct vma_rule *from)
{
	if (from->is_os)
		return "kernel";
	return is_for_rdma_group(from) ? "rdma" : "auto";
}

static struct rule conditions_of(const struct vma_rule *from)
{
	const bool is_tcp = from->role == VMA_TCP_SERVER || from->role == VMA_TCP_CLIENT;
	const bool is_server = from->role == VMA_TCP_SERVER || from->role == VMA_UDP_RECEIVER;
	const bool is_client = from->role == VMA_TCP_CLIENT || from->role == VMA_UDP_SENDER;
	struct rule rule = { 0 };

	rule_set(&rule, "protocol", is_tcp ? "tcp" : "udp");
	if (from->role == VMA_UDP_CONNECT)
		rule_set(&rule, "connected", "true");
	else
		rule_set(&rule, "role", is_server ? "server" : "client");
	rule_set_end(&rule, "local_address", is_server ? "port" : "local_port", &from->local);
	rule_set_end(&rule, "remote_address", is_client ? "port" : "remote_port", &from->remote);
	return rule;
}

static void list_plainly(struct listing *listing, const struct vma_rule *from)
{
	struct rule rule = conditions_of(from);

	rule_set(&rule, "path", path_of(from));
	list(listing, &rule, &from->place, "");
	if (is_for_rdma_group(from))
		import_remark(
			listing->import, REMARK_NOTE, &from->place,
			"the group's senders and members all need such a rule, and rdma.peers; "
			"within one host, path = \"auto\" needs neither");
}

/* Leaves what the other has too. Returns false if that is nothing. */
static bool narrow_end(struct vma_end *end, const struct vma_end *other)
{
	if (other->ports.first > end->ports.first)
		end->ports.first = other->ports.first;
	if (other->ports.last < end->ports.last)
		end->ports.last = other->ports.last;
	if (end->has_subnet && other->has_subnet &&
	    !subnet_contains(&end->subnet, &other->subnet.base) &&
	    !subnet_contains(&other->subnet, &end->subnet.base))
		return false;
	if (other->has_subnet && (!end->has_subnet || other->subnet.bits > end->subnet.bits)) {
		end->has_subnet = true;
		end->subnet = other->subnet;
	}
	return end->ports.first <= end->ports.last;
}

static bool narrow(struct vma_rule *rule, const struct vma_rule *other)
{
	return rule->section == other->section && narrow_end(&rule->local, &other->local) &&
	       narrow_end(&rule->remote, &other->remote);
}

static bool exempts(const struct import *import, const struct vma_rule *from)
{
	for (const struct vma_rule *later = from + 1; later < import->rules + import->rule_count;
	     later++) {
		struct vma_rule both = *later;

		if (later->role == VMA_UDP_CONNECT && later->is_os && narrow(&both, from))
			return true;
	}
	return false;
}

/*
 * "use vma udp_connect" decides nothing itself: it hands a socket to the rules for senders and
 * receivers. Those are repeated for its sockets, ahead of the "use os" that it exempts them from.
 */
static void list_exemption(struct listing *listing, const struct vma_rule *from)
{
	struct import *import = listing->import;
	struct rule rule;

	if (!exempts(import, from)) {
		import_remark(import, REMARK_NOTE, &from->place,
			      "it needs no rule, since udp_sender and udp_receiver still decide");
		return;
	}
	for (size_t i = 0; i < import->rule_count && !import->mistakes; i++) {
		const struct vma_rule *other = &import->rules[i];
		struct vma_rule both = *other;

		if ((both.role != VMA_UDP_SENDER && both.role != VMA_UDP_RECEIVER) ||
		    !narrow(&both, from))
			continue;
		rule = conditions_of(&both);
		rule_set(&rule, "connected", "true");
		rule_set(&rule, "path", path_of(other));
		list(listing, &rule, &from->place,
		     import_keep(import,
				 cli_format(", then %s", place_name(import, &other->place))));
	}
	rule = conditions_of(from);
	list(listing, &rule, &from->place, "");
}

static bool is_one_name(const char *pattern)
{
	return !strpbrk(pattern, "*?[\\");
}

static bool has_our_id(const struct listing *listing, const struct section *section)
{
	return strcmp(section->id, "*") == 0 ||
	       (listing->id &&
		(strcmp(listing->id, "*") == 0 || strcmp(listing->id, section->id) == 0));
}

/* Why VMA would never use the section's rules, or NULL. */
static const char *find_obstacle(const struct listing *listing, const struct section *section)
{
	struct import *import = listing->import;

	if (!has_our_id(listing, section))
		return "it is for another VMA_APPLICATION_ID; import again with that set, into a "
		       "file of its own";
	if (strchr(section->program, '/'))
		return "VMA never gets here, since it matches a program's name without its folder";
	for (const struct section *first = import->sections; first < section; first++)
		if (has_our_id(listing, first) && (strcmp(first->program, "*") == 0 ||
						   strcmp(first->program, section->program) == 0 ||
						   (is_one_name(section->program) &&
						    !fnmatch(first->program, section->program, 0))))
			return import_keep(
				import, cli_format("VMA never gets here: it uses a program's first "
						   "section only, which starts at %s",
						   place_name(import, &first->place)));
	return NULL;
}

/* Whether the section's programs could otherwise reach the rules of a later one. */
static bool needs_an_end(const struct listing *listing, const char *const *obstacles)
{
	const struct import *import = listing->import;
	const char *program = import->sections[listing->section].program;

	for (size_t i = 0; i < import->rule_count; i++) {
		const size_t later = import->rules[i].section;
		const char *other = import->sections[later].program;

		/* One name that this section matched would have been an obstacle. */
		if (later > listing->section && !obstacles[later] && !is_one_name(other) &&
		    (!is_one_name(program) || !fnmatch(other, program, 0)))
			return true;
	}
	return false;
}

static void list_section(struct listing *listing, const char *const *obstacles)
{
	struct import *import = listing->import;
	const struct vma_rule *rules = import->rules;
	const char *obstacle = obstacles[listing->section];

	/* "use os udp_connect" takes a socket whatever the other roles say, so these come first. */
	for (size_t i = 0; i < import->rule_count && !obstacle && !import->mistakes; i++)
		if (rules[i].section == listing->section && rules[i].role == VMA_UDP_CONNECT)
			(rules[i].is_os ? list_plainly : list_exemption)(listing, &rules[i]);
	for (size_t i = 0; i < import->rule_count; i++) {
		if (rules[i].section != listing->section)
			continue;
		if (obstacle)
			import_remark(import, REMARK_LEFT_OUT, &rules[i].place, "%s", obstacle);
		else if (rules[i].role != VMA_UDP_CONNECT)
			list_plainly(listing, &rules[i]);
	}
	if (!obstacle && needs_an_end(listing, obstacles))
		list(listing, &(struct rule){ 0 }, &import->sections[listing->section].place,
		     ": later sections are not for this program");
}

void convert_rules(FILE *out, struct import *import)
{
	const struct variable *id = variable_of_vma(import, "APPLICATION_ID");
	struct listing listing = { import, out, .id = id && id->is_exact ? id->value : NULL };
	const char *obstacles[MAX_RULES] = { 0 };

	if (!import->section_count)
		fputs("\n# No rules were found. VMA reads its own from /etc/libvma.conf, and XLIO "
		      "from "
		      "/etc/libxlio.conf.",
		      out);
	fputs("\nrules = (\n", out);
	for (size_t i = 0; i < import->section_count; i++)
		obstacles[i] = find_obstacle(&listing, &import->sections[i]);
	for (; listing.section < import->section_count; listing.section++)
		list_section(&listing, obstacles);
	end_last_rule(&listing, "");
	fputs(");\n", out);
}
