/* shunt stat, for programs: JSON and Prometheus's text format. */
#include <inttypes.h>
#include <stdarg.h>

#include "base/clock.h"
#include "output.h"
#include "snapshot.h"

static void json_text(const char *name, const char *text)
{
	printf(",\"%s\":", name);
	if (text && *text)
		print_json_string(text);
	else
		fputs("null", stdout);
}

static void json_by_path(const char *name, const uint64_t counts[2][PATH_COUNT])
{
	for (enum direction direction = RX; direction <= TX; direction++) {
		printf("\"%s_%s\":", direction_name(direction), name);
		for (enum path path = 0; path < PATH_COUNT; path++)
			printf("%c\"%s\":%" PRIu64, path ? ',' : '{', path_name(path),
			       counts[direction][path]);
		fputs("},", stdout);
	}
}

static void json_counters(const struct counters *counters)
{
	json_by_path("bytes", counters->bytes);
	json_by_path("messages", counters->messages);
	printf("\"stalls\":%" PRIu64 ",\"drops\":%" PRIu64 ",\"spins\":%" PRIu64
	       ",\"sleeps\":%" PRIu64 ",\"upgrades\":%" PRIu64,
	       counters->stalls, counters->drops, counters->spins, counters->sleeps,
	       counters->upgrades);
	printf(",\"longest_stall_ns\":%" PRIu64, counters->longest_stall);
}

static void json_history(const struct socket_view *socket)
{
	fputs(",\"history\":[", stdout);
	for (size_t i = 0; i < socket->change_count; i++) {
		const struct path_change *change = &socket->changes[i];

		printf("%s{\"time\":%.6f", i ? "," : "",
		       (double)change->time * MICROSECOND / SECOND);
		json_text("direction", direction_name(change->direction));
		json_text("path", path_name(change->path));
		json_text("reason", change->path ? NULL : reason_name(change->cause));
		putchar('}');
	}
	putchar(']');
}

static void json_socket(const struct socket_view *socket)
{
	const struct net_socket *net = socket->net;
	const struct reason_view reason = socket_path(socket) == PATH_KERNEL
						  ? reason_view(socket->reason)
						  : (struct reason_view){ 0 };
	char text[ENDPOINT_TEXT_SIZE], cause[SOCKET_OPTION_CAUSE_SIZE];

	printf("{\"fd\":%d", socket->fd);
	json_text("protocol", protocol_name(socket->protocol));
	json_text("state", socket_state(socket));
	json_text("local", net ? endpoint_format(&net->flow.local, text) : NULL);
	json_text("peer",
		  net && net->flow.remote.port ? endpoint_format(&net->flow.remote, text) : NULL);
	json_text("path", path_name(socket_path(socket)));
	json_text("rx_path", path_name(socket->paths[RX]));
	json_text("tx_path", path_name(socket->paths[TX]));
	json_text("reason", reason.name);
	json_text("option", socket->option ? socket_option_format(socket->option, text) : NULL);
	json_text("cause", socket->option
				   ? socket_option_cause(socket->reason, socket->option, cause)
				   : reason.cause);
	json_text("remedy", reason.remedy);
	printf(",\"polled\":%s,", socket->is_polled ? "true" : "false");
	json_counters(&socket->counters);
	json_history(socket);
	putchar('}');
}

static void json_groups(const struct process_view *process)
{
	const size_t count = process_has_udp(process) ? process->network->group_count : 0;
	char text[ENDPOINT_TEXT_SIZE];

	for (size_t i = 0; i < count; i++) {
		const struct net_group *group = &process->network->groups[i];

		printf("%s{\"group\":\"%s\"", i ? "," : "", group_format(group, text));
		json_text("interface", group->interface);
		printf(",\"members\":%u}", group->members);
	}
}

static void json_process(const struct process_view *process)
{
	const char *comma = "";

	printf("{\"pid\":%d,\"program\":", process->pid);
	print_json_string(process->name);
	printf(",\"disabled\":%s,\"closed_sockets\":%" PRIu64 ",\"uncounted_sockets\":%" PRIu64
	       ",\"rejected_messages\":%" PRIu64 ",\"totals\":{",
	       process->disabled ? "true" : "false", process->closed, process->unlisted,
	       process->rejected);
	json_counters(&process->totals);
	fputs("},\"fallbacks\":{", stdout);
	for (enum reason reason = 0; reason < REASON_COUNT; reason++) {
		if (process->fallbacks[reason]) {
			printf("%s\"%s\":%" PRIu64, comma, reason_name(reason),
			       process->fallbacks[reason]);
			comma = ",";
		}
	}
	fputs("},\"multicast_groups\":[", stdout);
	json_groups(process);
	fputs("],\"sockets\":[", stdout);
	for (size_t i = 0; i < process->socket_count; i++) {
		fputs(i ? "," : "", stdout);
		json_socket(&process->sockets[i]);
	}
	fputs("]}", stdout);
}

void snapshot_print_json(const struct snapshot *snapshot)
{
	printf("{\"time\":%.6f,\"processes\":[", (double)clock_read(CLOCK_REALTIME) / SECOND);
	for (size_t i = 0; i < snapshot->process_count; i++) {
		fputs(i ? "," : "", stdout);
		json_process(&snapshot->processes[i]);
	}
	puts("]}");
}

/* One metric for one process. */
struct series {
	const struct metric *metric;
	const struct process_view *process;
};

struct metric {
	const char *name, *type, *help;
	void (*print)(const struct series *series);
	size_t offset; /* in struct process_view, for the printers that serve several metrics */
};

static __attribute__((format(printf, 3, 4))) void sample(const struct series *series,
							 uint64_t value, const char *labels, ...)
{
	va_list arguments;

	printf("%s{pid=\"%d\",program=", series->metric->name, series->process->pid);
	print_prometheus_label(series->process->name);
	va_start(arguments, labels);
	vprintf(labels, arguments);
	va_end(arguments);
	printf("} %" PRIu64 "\n", value);
}

static const uint64_t *field_of(const struct series *series)
{
	return (const void *)((const char *)series->process + series->metric->offset);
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
	{ "shunt_sockets", "gauge", "Open sockets, by path.", print_sockets, 0 },
	{ "shunt_kernel_sockets", "gauge", "Open sockets on the kernel, by reason.",
	  print_kernel_sockets, 0 },
	{ "shunt_disabled", "gauge", "1 while shunt disable is in force.", print_disabled, 0 },
	{ "shunt_closed_sockets_total", "counter", "Sockets closed.", print_field, FIELD(closed) },
	{ "shunt_rejected_messages_total", "counter",
	  "Malformed or forged RDMA datagrams and lookups.", print_field, FIELD(rejected) },
	{ "shunt_bytes_total", "counter", "Bytes moved.", print_by_path, FIELD(totals.bytes) },
	{ "shunt_messages_total", "counter", "Calls that moved data.", print_by_path,
	  FIELD(totals.messages) },
	{ "shunt_stalls_total", "counter", "Sends that found the ring full.", print_field,
	  FIELD(totals.stalls) },
	{ "shunt_drops_total", "counter", "Datagrams dropped.", print_field, FIELD(totals.drops) },
	{ "shunt_spins_total", "counter", "Waits that ended while spinning.", print_field,
	  FIELD(totals.spins) },
	{ "shunt_sleeps_total", "counter", "Waits that slept.", print_field, FIELD(totals.sleeps) },
	{ "shunt_upgrades_total", "counter", "Times that a direction of a socket turned fast.",
	  print_field, FIELD(totals.upgrades) },
	{ "shunt_fallbacks_total", "counter",
	  "Times that a socket was kept on or sent back to the kernel, by reason.", print_fallbacks,
	  0 },
};

void snapshot_print_prometheus(const struct snapshot *snapshot)
{
	for (const struct metric *metric = metrics; metric < metrics + ARRAY_SIZE(metrics);
	     metric++) {
		print_prometheus_heading(metric->name, metric->type, metric->help);
		for (size_t i = 0; i < snapshot->process_count; i++)
			metric->print(&(struct series){ metric, &snapshot->processes[i] });
	}
}
