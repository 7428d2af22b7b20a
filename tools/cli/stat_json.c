/* shunt stat --json */
#include <inttypes.h>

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

static void json_delays(const struct socket_view *socket)
{
	const struct delays *delays = &socket->delays;

	if (!socket_has_delays(socket)) {
		fputs(",\"delays\":null", stdout);
		return;
	}
	printf(",\"delays\":{\"longest_ns\":%" PRIu64 ",\"untimed\":%" PRIu64 ",\"buckets\":[",
	       delays->longest, delays->untimed);
	for (size_t i = 0; i + 1 < DELAY_BUCKETS; i++)
		printf("{\"below_ns\":%" PRIu64 ",\"reads\":%" PRIu64 "},", delay_bound(i),
		       delays->reads[i]);
	printf("{\"below_ns\":null,\"reads\":%" PRIu64 "}]}", delays->reads[DELAY_BUCKETS - 1]);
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
	json_delays(socket);
	putchar('}');
}

static void json_groups(const struct process_view *process)
{
	const size_t count = process_has_udp(process) ? process->network->group_count : 0;
	char text[ENDPOINT_TEXT_SIZE];

	for (size_t i = 0; i < count; i++) {
		const struct net_group *group = &process->network->groups[i];

		printf("%s{\"group\":\"%s\"", i ? "," : "", group_format(&group->address, text));
		json_text("interface", group->interface);
		printf(",\"members\":%u}", group->members);
	}
}

static void json_process(const struct process_view *process)
{
	const char *comma = "";

	printf("{\"pid\":%d,\"program\":", process->pid);
	print_json_string(process->name);
	printf(",\"times_reads\":%s", process->times_reads ? "true" : "false");
	printf(",\"disabled\":%s,\"closed_sockets\":%" PRIu64 ",\"uncounted_sockets\":%" PRIu64
	       ",\"rejected_messages\":%" PRIu64 ",\"unrecorded_calls\":%" PRIu64 ",\"totals\":{",
	       process->disabled ? "true" : "false", process->closed, process->unlisted,
	       process->rejected, process->unrecorded);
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
