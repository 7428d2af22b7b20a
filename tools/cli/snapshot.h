/* The sockets of Shunt's processes at one moment, and the forms that shunt stat prints them in. */
#pragma once

#include "output.h"
#include "published.h"

/* Reasons for sockets that have no record. They follow the library's own. */
enum {
	REASON_LISTENING = STATS_MAX_REASONS,
	REASON_UNSERVED,
	REASON_LIMIT
};

struct reason_view {
	const char *name, *cause, *remedy;
};

struct reason_view reason_view(unsigned int reason);

struct counters {
	uint64_t bytes[2][PATH_COUNT], messages[2][PATH_COUNT]; /* by direction */
	uint64_t stalls, drops, spins, sleeps, upgrades;
	uint64_t longest_stall; /* in ns */
};

struct delays {
	uint64_t reads[DELAY_BUCKETS], untimed, longest;
};

struct socket_view {
	int fd, protocol;
	uint64_t serial;	      /* with the pid, names it from one snapshot to the next */
	const struct net_socket *net; /* NULL if the kernel no longer lists it */
	enum path paths[2];
	unsigned int reason;
	uint32_t option; /* 0 unless the reason is socket_option */
	bool is_polled;
	struct counters counters;
	struct path_change changes[STATS_HISTORY]; /* the oldest first */
	size_t change_count;
	struct delays delays;
};

/* All the sockets that have had one label. */
struct label_view {
	struct stats_label label;
	struct counters counters;     /* the longest stall is that of the open ones */
	uint64_t sockets[PATH_COUNT]; /* the open ones */
};

struct process_view {
	int pid;
	char name[ATTRIBUTE_SIZE];
	bool disabled, times_reads;
	const struct network *network;
	struct socket_view *sockets; /* by ascending fd */
	size_t socket_count;
	struct counters totals; /* closed sockets included */
	uint64_t closed, unlisted, rejected, unrecorded, fallbacks[REASON_COUNT];
	struct label_view *labels; /* in the order of their first use, if they were asked for */
	size_t label_count;
};

struct snapshot {
	uint64_t time; /* monotonic */
	bool has_labels;
	struct process_view *processes;
	size_t process_count;
	struct network *networks;
};

/*
 * Of the given processes, or with none given of all that can be seen. A given one that cannot be
 * read is explained on stderr and left out.
 */
void snapshot_take(struct snapshot *snapshot, const int *pids, size_t pid_count, bool with_labels);
void snapshot_free(struct snapshot *snapshot);

void counters_add(struct counters *sum, const struct counters *part);
/* The fast path if either direction is on it. */
enum path socket_path(const struct socket_view *socket);
const char *socket_state(const struct socket_view *socket);
bool socket_has_delays(const struct socket_view *socket);
const char *direction_name(enum direction direction);
const char *protocol_name(int protocol);
/* The address without a port. */
const char *group_format(const struct endpoint *group, char text[ENDPOINT_TEXT_SIZE]);
/* Whether the groups of the process's namespace may be its own. */
bool process_has_udp(const struct process_view *process);

/* Adds nanoseconds as one word, such as 1.5ms, so that a row keeps its number of fields. */
void table_add_duration(struct table *table, uint64_t duration);

/* With an earlier snapshot it prints rates, the busiest sockets first. */
void snapshot_print_table(const struct snapshot *snapshot, const struct snapshot *earlier,
			  size_t max_rows);
/* Each socket's last changes of path, in the order of time. */
void snapshot_print_history(const struct snapshot *snapshot);
/* The histograms of the sockets whose reads have been timed, if there are any. */
void snapshot_print_delays(const struct snapshot *snapshot);
void snapshot_print_json(const struct snapshot *snapshot);

/* The series that Prometheus gets beside each process's totals. */
struct breakdown {
	bool by_port, by_group;
	size_t limit; /* of ports, and of groups, for a process. The rest are summed as one */
};

void snapshot_print_prometheus(const struct snapshot *snapshot, const struct breakdown *breakdown);
