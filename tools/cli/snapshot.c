#include "snapshot.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "cli.h"

/* A process that is stopped, or lying, may leave a slot changing hands for good. */
#define TRIES_FOR_A_SLOT 100
#define PATIENCE_FOR_A_PROCESS SECOND

struct reason_view reason_view(unsigned int reason)
{
	if (reason == REASON_LISTENING)
		return (struct reason_view){ "listening", "a listener carries no data itself", "" };
	if (reason == REASON_UNSERVED)
		return (struct reason_view){
			"unserved",
			"Shunt has not taken this socket on, or does not serve its kind", ""
		};
	return (struct reason_view){ reason_name(reason), reason_cause(reason),
				     reason_remedy(reason) };
}

enum path socket_path(const struct socket_view *socket)
{
	return socket->paths[RX] != PATH_KERNEL ? socket->paths[RX] : socket->paths[TX];
}

const char *socket_state(const struct socket_view *socket)
{
	static const char *const names[] = { "closed",	  "established", "syn-sent",
					     "syn-recv",  "fin-wait-1",	 "fin-wait-2",
					     "time-wait", "unconnected", "close-wait",
					     "last-ack",  "listen",	 "closing" };

	return names[socket->net && socket->net->state < ARRAY_SIZE(names) ? socket->net->state
									   : 0];
}

bool socket_has_delays(const struct socket_view *socket)
{
	return socket->delays.longest || socket->delays.untimed;
}

const char *direction_name(enum direction direction)
{
	return direction == RX ? "rx" : "tx";
}

const char *protocol_name(int protocol)
{
	return protocol == IPPROTO_UDP ? "udp" : "tcp";
}

const char *group_format(const struct endpoint *group, char text[ENDPOINT_TEXT_SIZE])
{
	const bool ipv4 = endpoint_is_ipv4(group);

	return inet_ntop(ipv4 ? AF_INET : AF_INET6, group->address + (ipv4 ? 12 : 0), text,
			 ENDPOINT_TEXT_SIZE);
}

bool process_has_udp(const struct process_view *process)
{
	for (size_t i = 0; i < process->socket_count; i++)
		if (process->sockets[i].protocol == IPPROTO_UDP)
			return true;
	return false;
}

void counters_add(struct counters *sum, const struct counters *part)
{
	for (int direction = RX; direction <= TX; direction++) {
		for (int path = 0; path < PATH_COUNT; path++) {
			sum->bytes[direction][path] += part->bytes[direction][path];
			sum->messages[direction][path] += part->messages[direction][path];
		}
	}
	sum->stalls += part->stalls;
	sum->drops += part->drops;
	sum->spins += part->spins;
	sum->sleeps += part->sleeps;
	sum->upgrades += part->upgrades;
	sum->longest_stall = max_u64(sum->longest_stall, part->longest_stall);
}

static void read_history(struct socket_view *socket, const struct socket_stats *record)
{
	const size_t oldest = load_relaxed(&record->change_count);

	for (size_t i = 0; i < STATS_HISTORY; i++) {
		const uint64_t word = load_relaxed(&record->changes[(oldest + i) % STATS_HISTORY]);

		if (word)
			socket->changes[socket->change_count++] = path_change_unpack(word);
	}
}

static void read_live(struct socket_view *socket, const struct socket_stats *record)
{
	struct counters *counters = &socket->counters;
	const enum path fast = stats_fast_path(record);

	socket->protocol = load_acquire(&record->protocol);
	socket->fd = load_relaxed(&record->fd);
	socket->reason = load_relaxed(&record->reason);
	socket->option = socket->reason == REASON_SOCKET_OPTION ? load_relaxed(&record->option) : 0;
	socket->is_polled =
		load_relaxed(&record->is_polled) && !load_relaxed(&record->direction[RX].path);
	counters->upgrades = load_relaxed(&record->upgrades);
	counters->longest_stall = load_relaxed(&record->longest_stall);
	read_history(socket, record);
	for (size_t i = 0; i < DELAY_BUCKETS; i++)
		socket->delays.reads[i] = load_relaxed(&record->delays.reads[i]);
	socket->delays.untimed = load_relaxed(&record->delays.untimed);
	socket->delays.longest = load_relaxed(&record->delays.longest);
	for (int direction = RX; direction <= TX; direction++) {
		const struct direction_stats *stats = &record->direction[direction];
		const uint8_t path = load_relaxed(&stats->path);

		socket->paths[direction] = path < PATH_COUNT ? path : PATH_KERNEL;
		counters->bytes[direction][PATH_KERNEL] = load_relaxed(&stats->kernel_bytes);
		counters->messages[direction][PATH_KERNEL] = load_relaxed(&stats->kernel_calls);
		counters->bytes[direction][fast] = load_relaxed(&stats->fast_bytes);
		counters->messages[direction][fast] = load_relaxed(&stats->fast_calls);
		*(direction == TX ? &counters->stalls : &counters->drops) =
			load_relaxed(&stats->stalls);
		counters->spins += load_relaxed(&stats->spins);
		counters->sleeps += load_relaxed(&stats->sleeps);
	}
}

static void read_retired(struct counters *counters, const struct retired_stats retired[2])
{
	for (int direction = RX; direction <= TX; direction++) {
		const struct retired_stats *stats = &retired[direction];

		for (int path = 0; path < PATH_COUNT; path++) {
			counters->bytes[direction][path] = load_relaxed(&stats->bytes[path]);
			counters->messages[direction][path] = load_relaxed(&stats->calls[path]);
		}
		*(direction == TX ? &counters->stalls : &counters->drops) =
			load_relaxed(&stats->stalls);
		counters->spins += load_relaxed(&stats->spins);
		counters->sleeps += load_relaxed(&stats->sleeps);
	}
}

static void read_slot(struct process_view *process, const struct stats_slot *slot, size_t index,
		      uint64_t deadline)
{
	struct socket_view socket;
	struct counters retired;
	struct label_view *label;
	uint64_t closed;
	size_t number;

	for (int tries = 0;; tries++) {
		const uint32_t sequence = load_acquire(&slot->sequence);

		socket = (struct socket_view){ .serial = (uint64_t)(index + 1) << 32 | sequence };
		retired = (struct counters){ .upgrades = load_relaxed(&slot->retired_upgrades),
					     .longest_stall =
						     load_relaxed(&slot->retired_longest_stall) };
		number = load_relaxed(&slot->label);
		read_live(&socket, &slot->live);
		read_retired(&retired, slot->retired);
		closed = load_relaxed(&slot->retired_sockets);
		stats_fence(memory_order_acquire);
		if ((sequence % 2 == 0 && load_relaxed(&slot->sequence) == sequence) ||
		    clock_now() > deadline)
			break;
		if (tries >= TRIES_FOR_A_SLOT)
			usleep(100);
	}
	process->closed += closed;
	counters_add(&process->totals, &retired);
	label = number - 1 < process->label_count ? &process->labels[number - 1] : NULL;
	retired.longest_stall = 0;
	if (label)
		counters_add(&label->counters, &retired);
	/* A free slot's counters may already be those of a socket that opened during the read. */
	if (!socket.protocol)
		return;
	counters_add(&process->totals, &socket.counters);
	if (label) {
		counters_add(&label->counters, &socket.counters);
		label->sockets[socket_path(&socket)]++;
	}
	*APPEND(process->sockets, process->socket_count) = socket;
}

static void read_labels(struct process_view *process, const struct stats_header *header)
{
	const size_t last = min_size(load_acquire(&header->last_label), STATS_MAX_LABELS - 1);

	for (size_t i = 1; i <= last; i++) {
		struct label_view *view = APPEND(process->labels, process->label_count);

		view->label = header->labels[i];
		read_retired(&view->counters, header->label_offsets[i]);
	}
}

static void process_free(struct process_view *process)
{
	free(process->sockets);
	free(process->labels);
	*process = (struct process_view){ 0 };
}

/* Into an empty view, which starts again if a slot changes its label meanwhile. */
static void read_slots(struct process_view *process, const struct published *published,
		       bool with_labels)
{
	const struct stats_header *header = published->header;
	const uint64_t deadline = clock_now() + PATIENCE_FOR_A_PROCESS;

	for (;; process_free(process)) {
		const uint32_t sequence = load_acquire(&header->label_sequence);

		if (with_labels)
			read_labels(process, header);
		for (size_t i = 0; i < published->slot_count; i++)
			read_slot(process, &published->slots[i], i, deadline);
		stats_fence(memory_order_acquire);
		if (!with_labels || clock_now() > deadline ||
		    (sequence % 2 == 0 && load_relaxed(&header->label_sequence) == sequence))
			return;
	}
}

static void read_published(struct process_view *process, const struct published *published,
			   bool with_labels)
{
	const struct stats_header *header = published->header;

	read_slots(process, published, with_labels);
	process->disabled = load_relaxed(&header->switches) & STATS_DISABLED;
	process->times_reads = load_relaxed(&header->switches) & STATS_TIMES_READS;
	process->rejected = load_relaxed(&header->rejected);
	process->unrecorded = load_relaxed(&header->unrecorded);
	process->unlisted = load_relaxed(&header->unlisted);
	for (unsigned int reason = 0; reason < REASON_COUNT; reason++)
		if (reason_is_fallback(reason))
			process->fallbacks[reason] = load_relaxed(&header->reasons[reason]);
	for (size_t i = 0; i < STATS_WAIT_LINES; i++) {
		process->totals.spins += load_relaxed(&header->waits[i].spins);
		process->totals.sleeps += load_relaxed(&header->waits[i].sleeps);
	}
}

static int compare_fds(const void *a, const void *b)
{
	const int left = ((const struct socket_view *)a)->fd;
	const int right = ((const struct socket_view *)b)->fd;

	return (left > right) - (left < right);
}

static void sort_sockets(struct process_view *process)
{
	if (process->sockets)
		qsort(process->sockets, process->socket_count, sizeof(*process->sockets),
		      compare_fds);
}

/* Shunt's own, by which a group's sender gives the kernel its copies. */
static bool is_for_copies(const struct net_socket *net)
{
	return endpoint_is_multicast(&net->flow.local) && endpoint_is_multicast(&net->flow.remote);
}

/* Gives each record its addresses, and adds the sockets that have no record. */
static void join_with_kernel(struct process_view *process, const struct descriptors *descriptors)
{
	const struct network *network = process->network;
	const size_t recorded = process->socket_count;
	/* By index in the namespace's table: a socket may have several descriptors. */
	bool *listed = calloc(network->socket_count + 1, sizeof(*listed));

	if (!listed)
		cli_fail(EXIT_PROBLEM, "out of memory");
	sort_sockets(process);
	for (size_t i = 0, j = 0; i < recorded; i++) {
		struct socket_view *socket = &process->sockets[i];

		while (j < descriptors->socket_count && descriptors->sockets[j].fd < socket->fd)
			j++;
		if (j < descriptors->socket_count && descriptors->sockets[j].fd == socket->fd)
			socket->net = network_find(network, descriptors->sockets[j].inode);
		if (socket->net)
			listed[socket->net - network->sockets] = true;
		if (socket->net && socket->net->state == TCP_LISTEN)
			socket->reason = REASON_LISTENING;
	}
	for (size_t j = 0; j < descriptors->socket_count; j++) {
		const struct net_socket *net = network_find(network, descriptors->sockets[j].inode);

		if (!net || listed[net - network->sockets] || is_for_copies(net))
			continue;
		listed[net - network->sockets] = true;
		*APPEND(process->sockets, process->socket_count) = (struct socket_view){
			.fd = descriptors->sockets[j].fd,
			.protocol = net->protocol,
			.net = net,
			.reason = net->state == TCP_LISTEN ? REASON_LISTENING : REASON_UNSERVED,
		};
	}
	sort_sockets(process);
	free(listed);
}

/* Such a process may not even publish its reason. */
static void blame_sandbox(struct process_view *process)
{
	for (size_t i = 0; i < process->socket_count; i++) {
		struct socket_view *socket = &process->sockets[i];

		if (socket->protocol == IPPROTO_TCP && socket->reason == REASON_UNSERVED)
			socket->reason = REASON_SANDBOX;
	}
}

static int add_process(struct snapshot *snapshot, int pid, bool even_if_idle)
{
	static const struct network no_network;
	struct descriptors descriptors;
	struct published published = { 0 };
	int error = descriptors_read(&descriptors, pid);

	if (!error)
		error = published_open(&published, pid, &descriptors, false);
	if (error == -ENODATA && (even_if_idle || descriptors.socket_count) &&
	    proc_has_library(pid))
		error = 0;
	if (!error) {
		struct process_view *process = APPEND(snapshot->processes, snapshot->process_count);

		if (published.header)
			read_published(process, &published, snapshot->has_labels);
		process->pid = pid;
		attribute_read(process->name, "/proc/%d/comm", pid);
		/* The kernel takes milliseconds to list a namespace's sockets. */
		process->network = descriptors.socket_count ? network_of(&snapshot->networks, pid)
							    : &no_network;
		join_with_kernel(process, &descriptors);
		if (!published.header && proc_is_confined(pid))
			blame_sandbox(process);
		if (!even_if_idle && !published.header && !process->socket_count)
			snapshot->process_count--;
	}
	published_close(&published);
	descriptors_free(&descriptors);
	return error;
}

void snapshot_take(struct snapshot *snapshot, const int *pids, size_t pid_count, bool with_labels)
{
	struct listing all = pid_count ? (struct listing){ 0 } : listing_read("/proc");

	*snapshot = (struct snapshot){ .time = clock_now(), .has_labels = with_labels };
	if (!pid_count && !all.count)
		cli_fail(EXIT_PROBLEM, "cannot list processes; is /proc mounted?");
	for (size_t i = 0; i < pid_count; i++) {
		const int error = add_process(snapshot, pids[i], true);

		if (error)
			published_explain(pids[i], error);
	}
	for (size_t i = 0; i < all.count; i++) {
		const int pid = (int)strtol(all.entries[i]->d_name, NULL, 10);

		if (pid && pid != getpid() && add_process(snapshot, pid, false) == -EPROTO)
			cli_warn("left out process %d, which runs another version of Shunt", pid);
	}
	listing_free(&all);
}

void snapshot_free(struct snapshot *snapshot)
{
	for (size_t i = 0; i < snapshot->process_count; i++)
		process_free(&snapshot->processes[i]);
	free(snapshot->processes);
	networks_free(&snapshot->networks);
	*snapshot = (struct snapshot){ 0 };
}
