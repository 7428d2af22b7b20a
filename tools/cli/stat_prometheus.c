/* shunt stat --prometheus: each process's totals, and their parts by port and by group. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>

#include "base/clock.h"
#include "cli.h"
#include "output.h"
#include "snapshot.h"

/* One metric for one process, or for a part of it. */
struct series {
	const struct metric *metric;
	const struct process_view *process;
	const struct label_view *part; /* or NULL */
};

struct metric {
	const char *name, *type, *help;
	void (*print)(const struct series *series);
	size_t offset; /* in the part or else the process, for the printers that serve several
			  metrics */
};

enum scope {
	SCOPE_PORT,
	SCOPE_GROUP
};

static void print_part_labels(const struct stats_label *label)
{
	char text[ENDPOINT_TEXT_SIZE];
	struct endpoint group = { 0 };

	memcpy(group.address, label->group, sizeof(group.address));
	if (label->groups)
		printf(",group=\"%s\"",
		       label->groups == LABEL_ONE_GROUP ? group_format(&group, text) : "other");
	else
		printf(",protocol=\"%s\"", protocol_name(label->protocol));
	if (label->port)
		printf(",port=\"%u\"", ntohs(label->port));
	else
		fputs(",port=\"other\"", stdout);
}

/* Up to the labels that are the metric's own. */
static void begin_sample(const struct series *series)
{
	const struct label_view *part = series->part;

	printf("shunt_%s%s{pid=\"%d\",program=",
	       !part		    ? ""
	       : part->label.groups ? "group_"
				    : "port_",
	       series->metric->name, series->process->pid);
	print_prometheus_label(series->process->name);
	if (part)
		print_part_labels(&part->label);
}

static __attribute__((format(printf, 3, 4))) void sample(const struct series *series,
							 uint64_t value, const char *labels, ...)
{
	va_list arguments;

	begin_sample(series);
	va_start(arguments, labels);
	vprintf(labels, arguments);
	va_end(arguments);
	/* A part's sum falls below zero if a socket changes its label, and then its fast path. */
	printf("} %" PRIu64 "\n", series->part && value > INT64_MAX ? 0 : value);
}

static const uint64_t *field_of(const struct series *series)
{
	const char *base =
		series->part ? (const char *)series->part : (const char *)series->process;

	return (const void *)(base + series->metric->offset);
}

static void print_seconds(const struct series *series)
{
	begin_sample(series);
	printf("} %.9g\n", (double)*field_of(series) / SECOND);
}

static void print_part_sockets(const struct series *series)
{
	for (enum path path = 0; path < PATH_COUNT; path++)
		sample(series, series->part->sockets[path], ",path=\"%s\"", path_name(path));
}

static void print_field(const struct series *series)
{
	sample(series, *field_of(series), "%s", "");
}

static void print_by_path(const struct series *series)
{
	const uint64_t *count = field_of(series);

	for (enum direction direction = RX; direction <= TX; direction++)
		for (enum path path = 0; path < PATH_COUNT; path++)
			sample(series, *count++, ",direction=\"%s\",path=\"%s\"",
			       direction_name(direction), path_name(path));
}

static void print_sockets(const struct series *series)
{
	uint64_t counts[PATH_COUNT] = { 0 };

	for (size_t i = 0; i < series->process->socket_count; i++)
		counts[socket_path(&series->process->sockets[i])]++;
	for (enum path path = 0; path < PATH_COUNT; path++)
		sample(series, counts[path], ",path=\"%s\"", path_name(path));
}

static void print_kernel_sockets(const struct series *series)
{
	uint64_t counts[REASON_LIMIT] = { 0 };

	for (size_t i = 0; i < series->process->socket_count; i++) {
		const struct socket_view *socket = &series->process->sockets[i];
		/* Reasons that this version does not know share a name, and so a series. */
		const bool unknown =
			socket->reason > REASON_COUNT && socket->reason < STATS_MAX_REASONS;

		counts[unknown ? REASON_COUNT : socket->reason] +=
			socket_path(socket) == PATH_KERNEL;
	}
	for (unsigned int reason = 0; reason < REASON_LIMIT; reason++)
		if (counts[reason])
			sample(series, counts[reason], ",reason=\"%s\"", reason_view(reason).name);
}

static void print_fallbacks(const struct series *series)
{
	for (enum reason reason = 0; reason < REASON_COUNT; reason++)
		if (series->process->fallbacks[reason])
			sample(series, series->process->fallbacks[reason], ",reason=\"%s\"",
			       reason_name(reason));
}

static void print_disabled(const struct series *series)
{
	sample(series, series->process->disabled, "%s", "");
}

#define FIELD(member) offsetof(struct process_view, member)

static const struct metric metrics[] = {
	{ "sockets", "gauge", "Open sockets, by path.", print_sockets, 0 },
	{ "kernel_sockets", "gauge", "Open sockets on the kernel, by reason.", print_kernel_sockets,
	  0 },
	{ "disabled", "gauge", "1 while shunt disable is in force.", print_disabled, 0 },
	{ "closed_sockets_total", "counter", "Sockets closed.", print_field, FIELD(closed) },
	{ "rejected_messages_total", "counter", "Malformed or forged RDMA datagrams and lookups.",
	  print_field, FIELD(rejected) },
	{ "unrecorded_calls_total", "counter", "Calls that a recording has missed.", print_field,
	  FIELD(unrecorded) },
	{ "bytes_total", "counter", "Bytes moved.", print_by_path, FIELD(totals.bytes) },
	{ "messages_total", "counter", "Calls that moved data.", print_by_path,
	  FIELD(totals.messages) },
	{ "stalls_total", "counter", "Times that a fast path held a sender back.", print_field,
	  FIELD(totals.stalls) },
	{ "longest_stall_seconds", "gauge", "The longest stall so far.", print_seconds,
	  FIELD(totals.longest_stall) },
	{ "drops_total", "counter", "Datagrams dropped.", print_field, FIELD(totals.drops) },
	{ "spins_total", "counter", "Waits that ended while spinning.", print_field,
	  FIELD(totals.spins) },
	{ "sleeps_total", "counter", "Waits that slept.", print_field, FIELD(totals.sleeps) },
	{ "upgrades_total", "counter", "Times that a direction of a socket turned fast.",
	  print_field, FIELD(totals.upgrades) },
	{ "fallbacks_total", "counter",
	  "Times that a socket was kept on or sent back to the kernel, by reason.", print_fallbacks,
	  0 },
};

#define PART(member) offsetof(struct label_view, counters.member)

static const struct metric part_metrics[] = {
	{ "sockets", "gauge", "Open sockets, by path.", print_part_sockets, 0 },
	{ "bytes_total", "counter", "Bytes moved.", print_by_path, PART(bytes) },
	{ "messages_total", "counter", "Calls that moved data.", print_by_path, PART(messages) },
	{ "stalls_total", "counter", "Times that a fast path held a sender back.", print_field,
	  PART(stalls) },
	{ "longest_stall_seconds", "gauge", "The longest stall of an open socket.", print_seconds,
	  PART(longest_stall) },
	{ "drops_total", "counter", "Datagrams dropped.", print_field, PART(drops) },
};

struct parts {
	struct label_view *items;
	size_t count, named;
};

/* The process may have written anything, and no two series may look alike. */
static struct stats_label key_of(const struct stats_label *label, enum scope scope)
{
	struct stats_label key = { .port = label->port };

	if (scope == SCOPE_PORT)
		key.protocol = label->protocol == IPPROTO_UDP ? IPPROTO_UDP : IPPROTO_TCP;
	else
		key.groups =
			label->groups == LABEL_ONE_GROUP ? LABEL_ONE_GROUP : LABEL_OTHER_GROUPS;
	if (key.groups == LABEL_ONE_GROUP)
		memcpy(key.group, label->group, sizeof(key.group));
	return key;
}

static struct label_view *find_part(struct parts *parts, struct stats_label key, size_t limit)
{
	const bool is_named = key.port || key.groups == LABEL_ONE_GROUP;
	struct label_view *part;

	for (size_t i = 0; i < parts->count; i++)
		if (!memcmp(&parts->items[i].label, &key, sizeof(key)))
			return &parts->items[i];
	if (is_named && parts->named == limit)
		return NULL;
	parts->named += is_named;
	part = APPEND(parts->items, parts->count);
	part->label = key;
	return part;
}

/* The first to be used get the series, and not the busiest, so that no count ever changes series.
 */
static struct parts parts_of(const struct process_view *process, enum scope scope, size_t limit)
{
	struct parts parts = { 0 };

	for (size_t i = 0; i < process->label_count; i++) {
		const struct label_view *view = &process->labels[i];
		const struct stats_label rest = { .protocol = view->label.protocol };
		struct label_view *part;

		if (scope == SCOPE_GROUP && !view->label.groups)
			continue;
		part = find_part(&parts, key_of(&view->label, scope), limit);
		if (!part)
			part = find_part(&parts, key_of(&rest, scope), limit);
		counters_add(&part->counters, &view->counters);
		for (enum path path = 0; path < PATH_COUNT; path++)
			part->sockets[path] += view->sockets[path];
	}
	return parts;
}

static void print_heading(const char *scope, const struct metric *metric)
{
	char *name = cli_format("shunt_%s%s", scope, metric->name);

	print_prometheus_heading(name, metric->type, metric->help);
	free(name);
}

static void print_parts(const struct snapshot *snapshot, enum scope scope, size_t limit)
{
	for (size_t m = 0; m < ARRAY_SIZE(part_metrics); m++) {
		const struct metric *metric = &part_metrics[m];

		print_heading(scope == SCOPE_PORT ? "port_" : "group_", metric);
		for (size_t i = 0; i < snapshot->process_count; i++) {
			const struct process_view *process = &snapshot->processes[i];
			const struct parts parts = parts_of(process, scope, limit);

			for (size_t j = 0; j < parts.count; j++)
				metric->print(&(struct series){ metric, process, &parts.items[j] });
			free(parts.items);
		}
	}
}

void snapshot_print_prometheus(const struct snapshot *snapshot, const struct breakdown *breakdown)
{
	for (const struct metric *metric = metrics; metric < metrics + ARRAY_SIZE(metrics);
	     metric++) {
		print_heading("", metric);
		for (size_t i = 0; i < snapshot->process_count; i++)
			metric->print(&(struct series){ metric, &snapshot->processes[i], NULL });
	}
	if (breakdown->by_port)
		print_parts(snapshot, SCOPE_PORT, breakdown->limit);
	if (breakdown->by_group)
		print_parts(snapshot, SCOPE_GROUP, breakdown->limit);
}
