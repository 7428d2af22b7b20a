/* Reads the statements of libvma.conf and libxlio.conf. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "internal.h"

#define BLANKS " \t\v\f"

static const char *const role_names[] = {
	[VMA_TCP_SERVER] = "tcp_server",     [VMA_TCP_CLIENT] = "tcp_client",
	[VMA_UDP_RECEIVER] = "udp_receiver", [VMA_UDP_SENDER] = "udp_sender",
	[VMA_UDP_CONNECT] = "udp_connect",
};

static bool is_transport(const char *word)
{
	return word_is(word, "os") || word_is(word, "vma") || word_is(word, "xlio");
}

static bool resembles_role(const char *word)
{
	return word && (strncasecmp(word, "tcp", 3) == 0 || strncasecmp(word, "udp", 3) == 0);
}

static bool resembles_application_id(const char *word)
{
	struct nearest nearest = { .wanted = word };

	nearest_consider(&nearest, "application-id");
	return strlen(word) >= strlen("application") && nearest.distance <= 4;
}

bool statement_is_meant(const char *line, bool is_wary)
{
	char *copy = cli_format("%s", line), *rest;
	const char *first = strtok_r(copy, BLANKS, &rest);
	const char *second = strtok_r(NULL, BLANKS, &rest), *third = strtok_r(NULL, BLANKS, &rest);
	bool is_meant = false;

	if (first && !strchr(first, '=') && !(second && *second == '='))
		is_meant = resembles_application_id(first) ||
			   (resembles_role(third) &&
			    (word_is(first, "use") || is_transport(second))) ||
			   (resembles_role(second) && is_transport(first));
	/* Scripts have functions named log and daemon, and help texts that start with "use". */
	if (!is_wary && !strchr(line, '='))
		is_meant |=
			word_is(first, "use") || word_is(first, "log") || word_is(first, "daemon");
	free(copy);
	return is_meant;
}

static bool read_role(struct import *import, const char *name, enum vma_role *role)
{
	struct nearest nearest = { .wanted = name };

	for (*role = 0; *role < ARRAY_SIZE(role_names); ++*role) {
		if (word_is(name, role_names[*role]))
			return true;
		nearest_consider(&nearest, role_names[*role]);
	}
	return import_complain(import, "unknown role \"%.60s\"; the nearest is \"%s\"", name,
			       nearest.best);
}

static bool read_ports(struct port_range *ports, char *text, struct message *why)
{
	/* No socket has port 0, but a range may start there. */
	if (text[0] == '0' && text[1 + strspn(text + 1, " ")] == '-')
		text[0] = '1';
	return strcmp(text, "*") == 0 || port_range_parse(ports, text, why);
}

/* Takes ADDRESS:PORTS off the front of *rest. An IPv6 address is in brackets. */
static bool read_end(struct import *import, struct vma_end *end, char **rest)
{
	char *address = *rest + strspn(*rest, BLANKS), *ports;
	char *closer = *address == '[' ? strchr(address, ']') : NULL;
	struct message why = { 0 };

	if (closer) {
		memmove(closer, closer + 1, strlen(closer));
		*rest = closer;
		address++;
	}
	strsep(rest, ":");
	if (!*rest)
		return import_complain(
			import, "expected ADDRESS:PORTS, such as *:5001, not \"%.60s\"", address);
	address = text_trim(address);
	ports = text_trim(strsep(rest, ":"));
	if (!*address || !*ports)
		return import_complain(import, "the %s is missing; * stands for any",
				       *address ? "port" : "address");
	end->has_subnet = strcmp(address, "*") != 0;
	return ((!end->has_subnet || subnet_parse(&end->subnet, address, &why)) &&
		read_ports(&end->ports, ports, &why)) ||
	       import_complain(import, "%s", why.text);
}

/* VMA adds to a section that is named again, which keeps its first place in the order. */
static void open_section(struct import *import, const char *program, const char *id,
			 const struct place *place)
{
	for (size_t i = 0; i < import->section_count; i++) {
		if (strcmp(import->sections[i].program, program) == 0 &&
		    strcmp(import->sections[i].id, id) == 0) {
			import->open_section = i + 1;
			return;
		}
	}
	if (import->section_count == MAX_RULES)
		import_complain(import, "the importer takes at most %d sections", MAX_RULES);
	*APPEND(import->sections, import->section_count) = (struct section){ program, id, *place };
	import->open_section = import->section_count;
}

static bool is_wildcard(const struct vma_end *end)
{
	return end->has_subnet && end->subnet.bits == 128 &&
	       endpoint_is_wildcard(&end->subnet.base);
}

static void keep_rule(struct import *import, struct vma_rule *rule, const struct vma_end ends[2])
{
	const bool is_server = rule->role == VMA_TCP_SERVER || rule->role == VMA_UDP_RECEIVER;
	const bool has_two_ends = rule->role == VMA_TCP_CLIENT || rule->role == VMA_UDP_CONNECT;
	const struct vma_end second = has_two_ends ? ends[1] : ANY_END;

	if (!has_two_ends &&
	    (ends[1].has_subnet || ends[1].ports.first > 1 || ends[1].ports.last < UINT16_MAX))
		import_remark(import, REMARK_NOTE, &rule->place,
			      "VMA ignores the second address and port for this role");
	rule->local = is_server ? ends[0] : second;
	rule->remote = is_server ? second : ends[0];
	if (rule->role == VMA_TCP_SERVER && is_wildcard(&rule->local)) {
		rule->local.has_subnet = false;
		import_remark(import, REMARK_NOTE, &rule->place,
			      "now also for a listener on one address, which Shunt does not tell "
			      "from one on all");
	}
	/* For a socket on the wildcard address, VMA compares those of the interfaces. */
	if (is_wildcard(&rule->local) || is_wildcard(&rule->remote)) {
		import_remark(import, REMARK_LEFT_OUT, &rule->place,
			      "VMA never matches 0.0.0.0 here; * stands for any address");
		return;
	}
	if (import->rule_count == MAX_RULES)
		import_complain(import, "Shunt takes at most %d rules", MAX_RULES);
	*APPEND(import->rules, import->rule_count) = *rule;
}

static void read_use(struct import *import, const struct place *place, char *rest)
{
	const char *transport = strtok_r(NULL, BLANKS, &rest),
		   *role = strtok_r(NULL, BLANKS, &rest);
	struct vma_rule rule = { .is_os = word_is(transport, "os"), .place = *place };
	struct vma_end ends[2] = { ANY_END, ANY_END };

	if (!role || !*rest) {
		import_complain(import, "expected use vma|os ROLE ADDRESS:PORTS");
		return;
	}
	if (!read_role(import, role, &rule.role) || !read_end(import, &ends[0], &rest) ||
	    (rest && !read_end(import, &ends[1], &rest)))
		return;
	if (!import->open_section)
		open_section(import, "*", "*", place);
	rule.section = import->open_section - 1;
	if (rest)
		import_complain(import, "unexpected \"%.60s\" after the local port", rest);
	else if (is_transport(transport))
		keep_rule(import, &rule, ends);
	else if (word_is(transport, "sdp") || word_is(transport, "sa") ||
		 word_is(transport, "ulp") || word_is(transport, "*"))
		import_remark(import, REMARK_NO_EQUIVALENT, place,
			      "only vma and os have a counterpart");
	else
		import_complain(import, "unknown transport \"%.60s\"; expected vma or os",
				transport);
}

static void read_application_id(struct import *import, const struct place *place, char *rest)
{
	const char *program = strtok_r(NULL, BLANKS, &rest), *id = strtok_r(NULL, BLANKS, &rest);

	if (!program || strtok_r(NULL, BLANKS, &rest))
		import_complain(import, "expected application-id PROGRAM ID");
	else
		open_section(import, program, id ? id : "*", place);
}

void statement_read(struct import *import, const char *line)
{
	char *words = import_keep(import, cli_format("%s", line)), *rest;
	const char *keyword = strtok_r(words, BLANKS, &rest);
	struct place place = import->at;

	place.text = import_keep(import, cli_format("%s", line));
	import->has_settings = true;
	if (word_is(keyword, "use"))
		read_use(import, &place, rest);
	else if (word_is(keyword, "application-id"))
		read_application_id(import, &place, rest);
	else if (word_is(keyword, "daemon"))
		import_remark(import, REMARK_NO_EQUIVALENT, &place, "Shunt has no daemon");
	else if (word_is(keyword, "log"))
		import_remark(import, REMARK_NO_EQUIVALENT, &place, "set log.level and log.file");
	else if (keyword)
		import_complain(
			import,
			"unknown statement \"%.60s\"; expected use, application-id, log or daemon",
			keyword);
}
