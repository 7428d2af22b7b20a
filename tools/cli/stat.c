/* shunt stat: its flags and its loop. */
#include <errno.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "cli.h"
#include "output.h"
#include "sampling.h"
#include "snapshot.h"

#define CLEAR_SCREEN "\033[H\033[J"
/* Lines of a live view that are left for headings and reasons. */
#define RESERVED_LINES 12
#define FEWEST_ROWS 5
#define DEFAULT_LIMIT 32

bool sampling_wait(struct sampling *sampling)
{
	const uint64_t now = clock_now();
	struct timespec due;

	if (fflush(stdout) || !sampling->repeats ||
	    (sampling->count && sampling->taken++ == sampling->count))
		return false;
	/* Keep to the beat, but do not hurry to make up for a late sample. */
	sampling->due += sampling->interval;
	if (sampling->due <= now)
		sampling->due = now + sampling->interval;
	due = clock_to_timespec(sampling->due);
	while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL) == EINTR)
		continue;
	return true;
}

static void print_live_view(const struct snapshot *snapshot, const struct snapshot *earlier)
{
	struct winsize window = { 0 };
	size_t rows = SIZE_MAX;

	if (output_is_terminal()) {
		const size_t reserved = RESERVED_LINES + snapshot->process_count;

		if (!ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) && window.ws_row)
			rows = max_u64(window.ws_row, reserved + FEWEST_ROWS) - reserved;
		fputs(CLEAR_SCREEN, stdout);
	}
	snapshot_print_table(snapshot, earlier, rows);
	if (!output_is_terminal())
		putchar('\n');
}

/* What is to be shown. A named process that turns out not to be readable is taken out. */
struct selection {
	int *pids;
	size_t count;
	bool has_lost;
	struct breakdown breakdown;
};

/* Returns false if none of the named processes is left. */
static bool take_snapshot(struct snapshot *snapshot, struct selection *selection)
{
	snapshot_take(snapshot, selection->pids, selection->count,
		      selection->breakdown.by_port || selection->breakdown.by_group);
	if (!selection->count)
		return true;
	selection->has_lost |= snapshot->process_count < selection->count;
	selection->count = snapshot->process_count;
	for (size_t i = 0; i < selection->count; i++)
		selection->pids[i] = snapshot->processes[i].pid;
	return selection->count;
}

static void sample_sockets(struct sampling *sampling, struct selection *selection)
{
	struct snapshot snapshot;
	bool goes_on = take_snapshot(&snapshot, selection);

	if (goes_on && !sampling->repeats) {
		if (sampling->format == FORMAT_PROMETHEUS)
			snapshot_print_prometheus(&snapshot, &selection->breakdown);
		else if (sampling->format == FORMAT_JSON)
			snapshot_print_json(&snapshot);
		else
			snapshot_print_table(&snapshot, NULL, SIZE_MAX);
		if (sampling->format == FORMAT_TABLE)
			snapshot_print_delays(&snapshot);
		if (sampling->format == FORMAT_TABLE && sampling->shows_history)
			snapshot_print_history(&snapshot);
	}
	while (goes_on && sampling_wait(sampling)) {
		struct snapshot earlier = snapshot;

		goes_on = take_snapshot(&snapshot, selection);
		if (goes_on && sampling->format == FORMAT_JSON)
			snapshot_print_json(&snapshot);
		else if (goes_on)
			print_live_view(&snapshot, &earlier);
		snapshot_free(&earlier);
	}
	snapshot_free(&snapshot);
}

static int print_every_reason(void)
{
	struct table table = { .headings = { "REASON", "CAUSE AND REMEDY" } };

	for (unsigned int reason = REASON_NONE + 1; reason < REASON_LIMIT; reason++) {
		const struct reason_view view = reason_view(reason);

		if (reason >= REASON_COUNT && reason < STATS_MAX_REASONS)
			continue;
		table_add(&table, COLOUR_NONE, "%s", view.name);
		table_add(&table, COLOUR_NONE, "%s%s%s", view.cause, *view.remedy ? ": " : "",
			  view.remedy);
	}
	table_print(&table);
	return EXIT_OK;
}

static void take_flag(struct sampling *sampling, int flag)
{
	static const struct option_spec interval = { "--interval", OPTION_TIME, .min = MILLISECOND,
						     .max = 3600 * SECOND };
	static const struct option_spec count = { "--count", OPTION_NUMBER, .min = 1,
						  .max = UINT32_MAX };
	const enum format format = flag == 'j' ? FORMAT_JSON : FORMAT_PROMETHEUS;

	if (flag == 'j' || flag == 'P') {
		if (sampling->format != FORMAT_TABLE && sampling->format != format)
			cli_usage_error("choose one of --json and --prometheus");
		sampling->format = format;
		return;
	}
	sampling->repeats = true;
	if (flag == 'i')
		sampling->interval = cli_value(&interval, optarg);
	if (flag == 'n')
		sampling->count = cli_value(&count, optarg);
}

static void take_breakdown_flag(struct breakdown *breakdown, int flag)
{
	static const struct option_spec limit = { "--limit", OPTION_NUMBER, .min = 1,
						  .max = STATS_MAX_LABELS };

	breakdown->by_port |= flag == 'p';
	breakdown->by_group |= flag == 'g';
	if (flag == 'l')
		breakdown->limit = cli_value(&limit, optarg);
}

static void check_breakdown(struct breakdown *breakdown, bool is_possible)
{
	const bool is_wanted = breakdown->by_port || breakdown->by_group;

	if (is_wanted && !is_possible)
		cli_usage_error("--by-port and --by-group need --prometheus, without --fabric");
	if (breakdown->limit && !is_wanted)
		cli_usage_error("--limit needs --by-port or --by-group");
	if (!breakdown->limit)
		breakdown->limit = DEFAULT_LIMIT;
}

static int switch_delays(const char *value, int flag_count, char **words, int count)
{
	if (strcmp(value, "on") != 0 && strcmp(value, "off") != 0)
		cli_usage_error("--delays takes on or off");
	if (flag_count > 1)
		cli_usage_error("--delays prints nothing, so it takes no other flag");
	return toggle_processes(words, count, STATS_TIMES_READS, !strcmp(value, "on"));
}

static int stat_main(int argc, char **argv)
{
	static const struct option flags[] = { { "watch", no_argument, NULL, 'w' },
					       { "interval", required_argument, NULL, 'i' },
					       { "count", required_argument, NULL, 'n' },
					       { "json", no_argument, NULL, 'j' },
					       { "prometheus", no_argument, NULL, 'P' },
					       { "by-port", no_argument, NULL, 'p' },
					       { "by-group", no_argument, NULL, 'g' },
					       { "limit", required_argument, NULL, 'l' },
					       { "history", no_argument, NULL, 'H' },
					       { "delays", required_argument, NULL, 'd' },
					       { "fabric", no_argument, NULL, 'f' },
					       { "reasons", no_argument, NULL, 'r' },
					       HELP_FLAG,
					       { 0 } };
	struct sampling sampling = { .interval = SECOND };
	struct selection selection = { 0 };
	bool fabric = false;
	const char *delays = NULL;
	int flag, flag_count = 0;

	for (; (flag = cli_next_flag(argc, argv, flags, false)) != -1; flag_count++) {
		if (flag == 'r')
			return print_every_reason();
		if (flag == 'd')
			delays = optarg;
		else if (flag == 'f')
			fabric = true;
		else if (flag == 'H')
			sampling.shows_history = true;
		else if (flag == 'p' || flag == 'g' || flag == 'l')
			take_breakdown_flag(&selection.breakdown, flag);
		else
			take_flag(&sampling, flag);
	}
	if (delays)
		return switch_delays(delays, flag_count, argv + optind, argc - optind);
	if (sampling.repeats && sampling.format == FORMAT_PROMETHEUS)
		cli_usage_error("--prometheus prints one sample, so it cannot repeat");
	if (sampling.shows_history && sampling.format != FORMAT_JSON &&
	    (sampling.repeats || sampling.format == FORMAT_PROMETHEUS || fabric))
		cli_usage_error("--history belongs to one table of sockets; --json always has it");
	check_breakdown(&selection.breakdown, sampling.format == FORMAT_PROMETHEUS && !fabric);
	if (fabric && optind < argc)
		cli_usage_error("--fabric shows devices, so it takes no PID");
	if (fabric)
		return fabric_sample(&sampling);
	for (; optind < argc; optind++) {
		const int pid = cli_pid(argv[optind]);
		size_t i = 0;

		while (i < selection.count && selection.pids[i] != pid)
			i++;
		if (i == selection.count)
			*APPEND(selection.pids, selection.count) = pid;
	}
	sample_sockets(&sampling, &selection);
	free(selection.pids);
	return selection.has_lost ? EXIT_PROBLEM : EXIT_OK;
}

const struct command stat_command = {
	.name = "stat",
	.summary = "list sockets with their path, or the reason why they are on the kernel",
	.main = stat_main,
	.help = "Usage: shunt stat [FLAG...] [PID...]\n\n"
		"Lists the sockets of the given processes, or of every process under Shunt that\n"
		"you may see; then each process's totals, multicast groups, and the reasons for\n"
		"being on the kernel, with their remedies.\n\n"
		"  -w, --watch           repeat, and show rates\n"
		"  -i, --interval TIME   between samples, from 1ms (default 1s); implies --watch\n"
		"  -n, --count N         stop after N samples; implies --watch\n"
		"  -H, --history         add each socket's last changes of path, with time and "
		"reason\n"
		"  -d, --delays on|off   have the processes time how long data waits to be read\n"
		"  -j, --json            one line of JSON for each sample\n"
		"  -P, --prometheus      each process's totals, in Prometheus's text format\n"
		"  -p, --by-port         with --prometheus: add series for each server's port\n"
		"  -g, --by-group        the same for each multicast group\n"
		"  -l, --limit N         ports, and groups, that a process names (default 32)\n"
		"  -f, --fabric          the RDMA devices' counters, in place of sockets\n"
		"  -r, --reasons         list every reason that Shunt can give\n\n"
		"The exit status is 1 if there is no device for --fabric, or if a given process\n"
		"cannot be read; the others are still listed. It is 2 for a mistake in the "
		"flags.\n",
};
