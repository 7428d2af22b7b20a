/* How long data waited before it was read, as a row of counts for each socket. */
#include "output.h"
#include "snapshot.h"

static void add_socket(struct table *table, int pid, const struct socket_view *socket)
{
	table_add(table, COLOUR_NONE, "%d", pid);
	table_add(table, COLOUR_NONE, "%d", socket->fd);
	for (size_t i = 0; i < DELAY_BUCKETS; i++)
		table_add_amount(table, (double)socket->delays.reads[i], 1000);
	table_add_amount(table, (double)socket->delays.untimed, 1000);
	table_add_duration(table, socket->delays.longest);
}

void snapshot_print_delays(const struct snapshot *snapshot)
{
	struct table table = { .headings = { ">PID",	">FD",	   "><1us",    "><3us",
					     "><10us",	"><30us",  "><100us",  "><300us",
					     "><1ms",	"><3ms",   "><10ms",   "><30ms",
					     "><100ms", "><300ms", "><1s",     "><3s",
					     "><10s",	">LONGER", ">UNTIMED", ">MAX-DELAY" } };

	for (size_t i = 0; i < snapshot->process_count; i++) {
		const struct process_view *process = &snapshot->processes[i];

		for (size_t j = 0; j < process->socket_count; j++)
			if (socket_has_delays(&process->sockets[j]))
				add_socket(&table, process->pid, &process->sockets[j]);
	}
	if (!table.cell_count)
		return;
	puts("\nReads, by how long their data had waited:");
	table_print(&table);
}
