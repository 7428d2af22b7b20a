/* shunt stat --history: the sockets' changes of path, as one table in the order of time. */
#include <stdlib.h>
#include <time.h>

#include "cli.h"
#include "output.h"
#include "snapshot.h"

#define MICROSECONDS_PER_SECOND 1000000

struct event {
	const struct process_view *process;
	const struct socket_view *socket;
	const struct path_change *change;
	size_t number; /* keeps those of one microsecond in their order */
};

static int compare_times(const void *a, const void *b)
{
	const struct event *left = a, *right = b;

	if (left->change->time != right->change->time)
		return left->change->time > right->change->time ? 1 : -1;
	return (left->number > right->number) - (left->number < right->number);
}

static void add_event(struct table *table, const struct event *event)
{
	const struct path_change *change = event->change;
	const time_t seconds = (time_t)(change->time / MICROSECONDS_PER_SECOND);
	struct tm parts = { 0 };
	char date[32];

	/* As in the log, so that the two can be laid side by side. */
	gmtime_r(&seconds, &parts);
	strftime(date, sizeof(date), "%Y-%m-%dT%H:%M:%S", &parts);
	table_add(table, COLOUR_NONE, "%s.%06uZ", date,
		  (unsigned int)(change->time % MICROSECONDS_PER_SECOND));
	table_add(table, COLOUR_NONE, "%d", event->process->pid);
	table_add(table, COLOUR_NONE, "%d", event->socket->fd);
	table_add(table, COLOUR_NONE, "%s", direction_name(change->direction));
	table_add(table, change->path ? COLOUR_GREEN : COLOUR_NONE, "%s", path_name(change->path));
	table_add(table, COLOUR_NONE, "%s", change->path ? "-" : reason_name(change->cause));
}

void snapshot_print_history(const struct snapshot *snapshot)
{
	struct table table = { .headings = { "TIME", ">PID", ">FD", "DIR", "PATH", "REASON" } };
	struct event *events = NULL;
	size_t count = 0;

	for (size_t i = 0; i < snapshot->process_count; i++) {
		const struct process_view *process = &snapshot->processes[i];

		for (size_t j = 0; j < process->socket_count; j++) {
			const struct socket_view *socket = &process->sockets[j];

			for (size_t k = 0; k < socket->change_count; k++) {
				const struct event event = { process, socket, &socket->changes[k],
							     count };

				*APPEND(events, count) = event;
			}
		}
	}
	if (!events) {
		puts("\nNo open socket has changed its path.");
		return;
	}
	qsort(events, count, sizeof(*events), compare_times);
	for (size_t i = 0; i < count; i++)
		add_event(&table, &events[i]);
	putchar('\n');
	table_print(&table);
	free(events);
}
