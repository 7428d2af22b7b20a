/* shunt stat, for people. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "cli.h"
#include "figures.h"
#include "output.h"
#include "snapshot.h"

enum column {
	RX_FAST,
	RX_KERNEL,
	TX_FAST,
	TX_KERNEL,
	MESSAGES_FAST,
	MESSAGES_KERNEL,
	STALLS,
	DROPS,
	SPINS,
	SLEEPS,
	COLUMN_COUNT
};

#define COUNTER_HEADINGS                                                                     \
	">RX-FAST", ">RX-KERN", ">TX-FAST", ">TX-KERN", ">MSG-FAST", ">MSG-KERN", ">STALLS", \
		">DROPS", ">SPINS", ">SLEEPS", ">MAX-STALL"

struct row {
	const struct process_view *process;
	const struct socket_view *socket;
	double values[COLUMN_COUNT];
	uint64_t longest_stall;
};

static uint64_t fast(const uint64_t by_path[PATH_COUNT])
{
	return by_path[PATH_SHM] + by_path[PATH_RDMA];
}

static uint64_t column_value(const struct counters *counters, enum column column)
{
	const uint64_t values[COLUMN_COUNT] = {
		fast(counters->bytes[RX]),
		counters->bytes[RX][PATH_KERNEL],
		fast(counters->bytes[TX]),
		counters->bytes[TX][PATH_KERNEL],
		fast(counters->messages[RX]) + fast(counters->messages[TX]),
		counters->messages[RX][PATH_KERNEL] + counters->messages[TX][PATH_KERNEL],
		counters->stalls,
		counters->drops,
		counters->spins,
		counters->sleeps,
	};

	return values[column];
}

static void fill_row(struct row *row, const struct counters *now, const struct counters *before,
		     double seconds)
{
	for (enum column column = 0; column < COLUMN_COUNT; column++) {
		const uint64_t value = column_value(now, column);
		const uint64_t start = before ? column_value(before, column) : 0;

		/* Less than before means that an exec has started the counters afresh. */
		row->values[column] = (double)(value < start ? value : value - start) / seconds;
	}
	row->longest_stall = now->longest_stall;
}

void table_add_duration(struct table *table, uint64_t duration)
{
	struct message text = format_amount((double)duration, "ns");
	char *unit = strchr(text.text, ' ');

	*unit++ = '\0';
	table_add(table, COLOUR_NONE, "%s%s", text.text, duration ? unit : "");
}

static void add_counters(struct table *table, const struct row *row)
{
	for (enum column column = 0; column < COLUMN_COUNT; column++)
		table_add_amount(table, row->values[column], column <= TX_KERNEL ? 1024 : 1000);
	table_add_duration(table, row->longest_stall);
}

static const struct process_view *find_process(const struct snapshot *snapshot, int pid)
{
	for (size_t i = 0; snapshot && i < snapshot->process_count; i++)
		if (snapshot->processes[i].pid == pid)
			return &snapshot->processes[i];
	return NULL;
}

/* Sockets come in the order of their descriptors, so *cursor only moves on. */
static const struct counters *earlier_counters(const struct process_view *earlier, size_t *cursor,
					       const struct socket_view *socket)
{
	while (earlier && *cursor < earlier->socket_count) {
		const struct socket_view *old = &earlier->sockets[*cursor];

		if (old->fd > socket->fd)
			break;
		++*cursor;
		if (old->serial == socket->serial)
			return &old->counters;
	}
	return NULL;
}

static int compare_busiest_first(const void *a, const void *b)
{
	const struct row *left = a, *right = b;
	double difference = 0;

	for (enum column column = RX_FAST; column <= TX_KERNEL; column++)
		difference += right->values[column] - left->values[column];
	if (difference != 0)
		return difference > 0 ? 1 : -1;
	if (left->process != right->process)
		return left->process > right->process ? 1 : -1;
	return (left->socket > right->socket) - (left->socket < right->socket);
}

static void add_socket(struct table *table, const struct row *row)
{
	const struct socket_view *socket = row->socket;
	const struct net_socket *net = socket->net;
	const enum path path = socket_path(socket);
	char text[ENDPOINT_TEXT_SIZE], option[SOCKET_OPTION_TEXT_SIZE];

	table_add(table, COLOUR_NONE, "%d", row->process->pid);
	table_add(table, COLOUR_NONE, "%s", row->process->name);
	table_add(table, COLOUR_NONE, "%d", socket->fd);
	table_add(table, COLOUR_NONE, "%s", protocol_name(socket->protocol));
	table_add(table, COLOUR_NONE, "%s", net ? endpoint_format(&net->flow.local, text) : "-");
	table_add(table, COLOUR_NONE, "%s",
		  net && net->flow.remote.port ? endpoint_format(&net->flow.remote, text) : "-");
	if (path == PATH_KERNEL) {
		table_add(table, reason_is_fallback(socket->reason) ? COLOUR_YELLOW : COLOUR_NONE,
			  "%s", path_name(path));
		table_add(table, COLOUR_NONE, "%s%s%s%s", reason_view(socket->reason).name,
			  socket->option ? "," : "",
			  socket->option ? socket_option_format(socket->option, option) : "",
			  socket->is_polled ? ",polled" : "");
	} else {
		table_add(table, COLOUR_GREEN, "%s", path_name(path));
		table_add(table, COLOUR_NONE, "%s",
			  socket->paths[RX] == socket->paths[TX] ? "-"
			  : socket->paths[RX] == path		 ? "rx_only"
								 : "tx_only");
	}
	add_counters(table, row);
}

static void print_sockets(const struct snapshot *snapshot, const struct snapshot *earlier,
			  double seconds, size_t max_rows)
{
	struct table table = { .headings = { ">PID", "PROGRAM", ">FD", "NET", "LOCAL", "PEER",
					     "PATH", "REASON", COUNTER_HEADINGS } };
	struct row *rows = NULL;
	size_t count = 0;

	for (size_t i = 0; i < snapshot->process_count; i++) {
		const struct process_view *process = &snapshot->processes[i];
		const struct process_view *old = find_process(earlier, process->pid);

		for (size_t j = 0, cursor = 0; j < process->socket_count; j++) {
			struct row *row = APPEND(rows, count);

			row->process = process;
			row->socket = &process->sockets[j];
			fill_row(row, &row->socket->counters,
				 earlier_counters(old, &cursor, row->socket), seconds);
		}
	}
	if (earlier && rows)
		qsort(rows, count, sizeof(*rows), compare_busiest_first);
	for (size_t i = 0; i < count && i < max_rows; i++)
		add_socket(&table, &rows[i]);
	table_print(&table);
	if (count > max_rows)
		printf("... and %zu quieter sockets\n", count - max_rows);
	free(rows);
}

static void print_processes(const struct snapshot *snapshot, const struct snapshot *earlier,
			    double seconds)
{
	struct table table = { .headings = { ">PID", "PROGRAM", ">OPEN", ">FAST", ">CLOSED",
					     COUNTER_HEADINGS, "NOTE" } };

	for (size_t i = 0; i < snapshot->process_count; i++) {
		const struct process_view *process = &snapshot->processes[i];
		const struct process_view *old = find_process(earlier, process->pid);
		struct message note = { 0 };
		size_t fast_count = 0;
		struct row row;

		for (size_t j = 0; j < process->socket_count; j++)
			fast_count += socket_path(&process->sockets[j]) != PATH_KERNEL;
		table_add(&table, COLOUR_NONE, "%d", process->pid);
		table_add(&table, COLOUR_NONE, "%s", process->name);
		table_add(&table, COLOUR_NONE, "%zu", process->socket_count);
		table_add(&table, COLOUR_NONE, "%zu", fast_count);
		table_add(&table, COLOUR_NONE, "%" PRIu64, process->closed);
		fill_row(&row, &process->totals, old ? &old->totals : NULL, seconds);
		add_counters(&table, &row);
		message_add(&note, "%s", process->disabled ? "disabled " : "");
		message_add(&note, "%s", process->times_reads ? "timing reads " : "");
		if (process->rejected)
			message_add(&note, "%" PRIu64 " bad messages ", process->rejected);
		if (process->unrecorded)
			message_add(&note, "%" PRIu64 " calls unrecorded ", process->unrecorded);
		if (process->unlisted)
			message_add(&note, "%" PRIu64 " sockets uncounted", process->unlisted);
		table_add(&table, COLOUR_YELLOW, "%s", text_trim(note.text));
	}
	putchar('\n');
	table_print(&table);
}

static void print_groups(const struct snapshot *snapshot)
{
	struct table table = { .headings = { "MULTICAST GROUP", "INTERFACE", ">MEMBERS" } };
	char text[ENDPOINT_TEXT_SIZE];

	for (const struct network *network = snapshot->networks; network; network = network->next) {
		bool relevant = false;

		for (size_t i = 0; i < snapshot->process_count; i++)
			relevant |= snapshot->processes[i].network == network &&
				    process_has_udp(&snapshot->processes[i]);
		for (size_t i = 0; relevant && i < network->group_count; i++) {
			table_add(&table, COLOUR_NONE, "%s",
				  group_format(&network->groups[i].address, text));
			table_add(&table, COLOUR_NONE, "%s", network->groups[i].interface);
			table_add(&table, COLOUR_NONE, "%u", network->groups[i].members);
		}
	}
	if (table.cell_count) {
		putchar('\n');
		table_print(&table);
	}
}

static void print_reasons(const struct snapshot *snapshot)
{
	struct table table = { .headings = { "REASON", ">NOW", ">EVER", "CAUSE AND REMEDY" } };
	uint64_t now[REASON_LIMIT] = { 0 }, ever[REASON_LIMIT] = { 0 };

	for (size_t i = 0; i < snapshot->process_count; i++) {
		const struct process_view *process = &snapshot->processes[i];

		for (size_t j = 0; j < process->socket_count; j++)
			now[process->sockets[j].reason] +=
				socket_path(&process->sockets[j]) == PATH_KERNEL;
		for (unsigned int reason = 0; reason < REASON_COUNT; reason++)
			ever[reason] += process->fallbacks[reason];
	}
	for (unsigned int reason = REASON_NONE + 1; reason < REASON_LIMIT; reason++) {
		const struct reason_view view = reason_view(reason);

		if ((!now[reason] && !ever[reason]) || reason == REASON_LISTENING)
			continue;
		table_add(&table, COLOUR_NONE, "%s", view.name);
		table_add(&table, COLOUR_NONE, "%" PRIu64, now[reason]);
		if (reason_is_fallback(reason))
			table_add(&table, COLOUR_NONE, "%" PRIu64, ever[reason]);
		else
			table_add(&table, COLOUR_NONE, "-");
		table_add(&table, COLOUR_NONE, "%s%s%s", view.cause, *view.remedy ? ": " : "",
			  view.remedy);
	}
	if (table.cell_count) {
		putchar('\n');
		table_print(&table);
	}
}

void snapshot_print_table(const struct snapshot *snapshot, const struct snapshot *earlier,
			  size_t max_rows)
{
	const double seconds = earlier ? (double)(snapshot->time - earlier->time) / SECOND : 1;

	if (earlier)
		printf("Rates per second, over %.3f s\n", seconds);
	if (!snapshot->process_count) {
		puts("No process that you may see has a socket under Shunt.");
		return;
	}
	print_sockets(snapshot, earlier, seconds, max_rows);
	print_processes(snapshot, earlier, seconds);
	print_groups(snapshot);
	print_reasons(snapshot);
}
