/* shunt bench: turns the flags into a plan. */
#include <limits.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "../cli.h"
#include "control.h"
#include "cpus.h"
#include "launch.h"
#include "plan.h"

#define DEFAULT_PORT 7487
#define MAX_LIST_ITEMS 16

struct list {
	uint64_t items[MAX_LIST_ITEMS];
	size_t count;
};

struct choices {
	struct list tests, protocols, sizes, cpus;
	bool listens, wants_json;
	/* The last flag given that a listener has no use for, and likewise one host alone. */
	const char *client_flag, *network_flag;
};

static const struct list small_size = { { 64 }, 1 };
/* The other tests have that alone. */
static const struct list default_sizes[TEST_COUNT] = {
	[TEST_LATENCY] = { { 64, KIB, 16 * KIB }, 3 },
	[TEST_RATE] = { { 64, KIB }, 2 },
	[TEST_BULK] = { { 16 * KIB, 128 * KIB, MIB }, 3 },
	[TEST_VIDEO] = { { 1400 }, 1 },
};

static const struct option_spec test_spec = { "--test", OPTION_CHOICE, .choices = test_names },
				protocol_spec = { "--protocol", OPTION_CHOICE,
						  .choices = protocol_names },
				size_spec = { "--size", OPTION_SIZE, .min = MIN_MESSAGE_SIZE,
					      .max = MAX_MESSAGE_SIZE },
				time_spec = { "--time", OPTION_TIME, .min = MIN_TRIAL_TIME,
					      .max = MAX_TRIAL_TIME },
				rounds_spec = { "--rounds", OPTION_NUMBER, .min = 1,
						.max = MAX_ROUNDS },
				idle_spec = { "--idle", OPTION_NUMBER, .max = MAX_IDLE_SOCKETS },
				cpus_spec = { "--cpus", OPTION_NUMBER, .max = CPU_SETSIZE - 1 },
				port_spec = { "--port", OPTION_NUMBER, .max = UINT16_MAX },
				channel_spec = { WORKER_VARIABLE, OPTION_NUMBER, .max = INT_MAX };

static void list_add(struct list *list, const struct option_spec *spec, const char *text)
{
	char *copy = cli_format("%s", text);

	for (char *rest = copy; rest;) {
		if (list->count == MAX_LIST_ITEMS)
			cli_usage_error("%s takes at most %d values", spec->name, MAX_LIST_ITEMS);
		list->items[list->count++] = cli_value(spec, text_trim(strsep(&rest, ",")));
	}
	free(copy);
}

/* An empty list selects everything. */
static bool list_selects(const struct list *list, uint64_t item)
{
	for (size_t i = 0; i < list->count; i++)
		if (list->items[i] == item)
			return true;
	return !list->count;
}

/* Returns the flag's name, or NULL if it is not one of a client's. */
static const char *take_client_flag(struct plan *plan, struct choices *choices, int flag)
{
	switch (flag) {
	case 't':
		list_add(&choices->tests, &test_spec, optarg);
		return test_spec.name;
	case 'o':
		list_add(&choices->protocols, &protocol_spec, optarg);
		return protocol_spec.name;
	case 'm':
		list_add(&choices->sizes, &size_spec, optarg);
		return size_spec.name;
	case 'T':
		plan->time = cli_value(&time_spec, optarg);
		return time_spec.name;
	case 'r':
		plan->rounds = cli_value(&rounds_spec, optarg);
		return rounds_spec.name;
	case 'i':
		plan->idle_sockets = cli_value(&idle_spec, optarg);
		return idle_spec.name;
	case 'j':
		choices->wants_json = true;
		return "--json";
	default:
		return NULL;
	}
}

static void read_flags(struct plan *plan, struct choices *choices, int argc, char **argv)
{
	static const struct option flags[] = { SETTINGS_FLAGS,
					       { "test", required_argument, NULL, 't' },
					       { "protocol", required_argument, NULL, 'o' },
					       { "size", required_argument, NULL, 'm' },
					       { "time", required_argument, NULL, 'T' },
					       { "rounds", required_argument, NULL, 'r' },
					       { "idle", required_argument, NULL, 'i' },
					       { "cpus", required_argument, NULL, 'C' },
					       { "json", no_argument, NULL, 'j' },
					       { "listen", no_argument, NULL, 'l' },
					       { "port", required_argument, NULL, 'P' },
					       HELP_FLAG,
					       { 0 } };
	int flag;

	while ((flag = cli_next_flag(argc, argv, flags, false)) != -1) {
		const char *client_flag = take_client_flag(plan, choices, flag);

		if (client_flag) {
			choices->client_flag = client_flag;
		} else if (flag == 'C') {
			list_add(&choices->cpus, &cpus_spec, optarg);
		} else if (flag == 'l') {
			choices->listens = true;
		} else if (flag == 'P') {
			plan->port = (uint16_t)cli_value(&port_spec, optarg);
			choices->network_flag = port_spec.name;
		} else {
			cli_settings_flag(flag, optarg);
		}
	}
	if (argc - optind > 1)
		cli_usage_error("unexpected \"%s\"", argv[optind + 1]);
	plan->host = argv[optind];
	if (choices->listens && choices->client_flag)
		cli_usage_error("%s is for the other host, not for --listen", choices->client_flag);
	if (!choices->listens && !plan->host && choices->network_flag)
		cli_usage_error("%s needs a HOST or --listen", choices->network_flag);
}

static void place_ends(struct plan *plan, const struct choices *choices)
{
	const struct list *cpus = &choices->cpus;
	const bool has_one_end = choices->listens || plan->host;

	cpus_choose(plan->cpus);
	if (cpus->count && cpus->count != (has_one_end ? 1 : 2))
		cli_usage_error("--cpus needs %s",
				has_one_end ? "one CPU, for this host's end"
					    : "two CPUs, the client's and the server's");
	for (size_t i = 0; i < cpus->count; i++) {
		plan->cpus[i] = (int)cpus->items[i];
		cpus_check(plan->cpus[i], cpus_spec.name);
	}
}

static int count_forms(enum test test, enum protocol protocol)
{
	/* UDP has them as unicast and then as multicast. */
	if (test == TEST_PLAIN)
		return protocol == PROTOCOL_UDP ? 2 * READER_COUNT : READER_COUNT;
	return test == TEST_FANOUT || test == TEST_VIDEO ? 2 : 1;
}

static void add_rows(struct plan *plan, enum test test, enum protocol protocol,
		     const struct list *sizes)
{
	if (!test_has_protocol(test, protocol) || (test_is_feed(test) && plan->host))
		return;
	if (!sizes->count)
		sizes = default_sizes[test].count ? &default_sizes[test] : &small_size;
	for (size_t i = 0; i < sizes->count; i++) {
		if ((protocol == PROTOCOL_UDP && sizes->items[i] > MAX_DATAGRAM_SIZE) ||
		    (test == TEST_CAPTURE && sizes->items[i] > MAX_CAPTURED_SIZE))
			continue;
		for (int form = 0; form < count_forms(test, protocol); form++) {
			struct row *row = APPEND(plan->rows, plan->row_count);

			row->test = test;
			row->protocol = protocol;
			row->size = sizes->items[i];
			if (test == TEST_MULTICAST || test == TEST_FANOUT)
				row->members = form ? MAX_MEMBERS : 1;
			row->is_segmented = test == TEST_VIDEO && form;
			if (test == TEST_PLAIN) {
				row->reader = (enum reader)(form % READER_COUNT);
				row->members = form >= READER_COUNT;
			}
		}
	}
}

static void choose_rows(struct plan *plan, const struct choices *choices)
{
	for (enum test test = 0; test < TEST_COUNT; test++)
		for (enum protocol protocol = 0; protocol < PROTOCOL_COUNT; protocol++)
			if (list_selects(&choices->tests, test) &&
			    list_selects(&choices->protocols, protocol))
				add_rows(plan, test, protocol, &choices->sizes);
	if (!plan->row_count)
		cli_usage_error("nothing to measure: cold, connect, session, opening and first are "
				"for TCP; multicast, fanout and video are for UDP on one host, "
				"and capture and plain for one host; capture takes up to 32K, and "
				"a datagram has at most %d bytes",
				MAX_DATAGRAM_SIZE);
}

static int bench_main(int argc, char **argv)
{
	struct plan plan = {
		.time = 100 * MILLISECOND, .rounds = 7, .idle_sockets = 1000, .port = DEFAULT_PORT
	};
	const char *channel = getenv(WORKER_VARIABLE);
	struct choices choices = { 0 };

	if (channel)
		worker_main((int)cli_value(&channel_spec, channel));
	read_flags(&plan, &choices, argc, argv);
	place_ends(&plan, &choices);
	if (!cli_settings_load())
		return EXIT_USAGE;
	launch_prepare();
	if (choices.listens)
		return listener_run(plan.host, plan.port, plan.cpus[0]);
	choose_rows(&plan, &choices);
	plan_run(&plan);
	(choices.wants_json ? plan_print_json : plan_print)(&plan);
	free(plan.rows);
	return EXIT_OK;
}

const struct command bench_command = {
	.name = "bench",
	.summary = "measure Shunt beside the kernel, on one host or between two",
	.main = bench_main,
	.help = "Usage: shunt bench [FLAG...]                      measure this host\n"
		"       shunt bench [FLAG...] --listen [ADDRESS]   serve one run\n"
		"       shunt bench [FLAG...] HOST                 measure with that listener\n\n"
		"Runs the same socket calls on the kernel and under Shunt, in short alternating\n"
		"rounds, beside the floors: one cache line and a bare ring on a host, raw RDMA\n"
		"writes between hosts. Each figure names the path that carried it. A full run\n"
		"takes about two minutes. A LIST is separated by commas.\n\n"
		"  -t, --test LIST        latency, epoll, polling, cold, rate, bulk, connect,\n"
		"                         session, opening, first, and on one host multicast,\n"
		"                         fanout, video, capture, plain (default: all)\n"
		"  -o, --protocol LIST    tcp or udp (default: both)\n"
		"  -m, --size LIST        message sizes, from 8 to 16M (default: by test)\n"
		"  -T, --time TIME        of one side in one round, up to 10s (default 100ms)\n"
		"  -r, --rounds COUNT     up to 100 (default 7)\n"
		"  -i, --idle COUNT       idle sockets in the epoll test (default 1000)\n"
		"  -C, --cpus LIST        the client's CPU and the server's; between hosts, one\n"
		"  -j, --json             print JSON, with every round's figure\n"
		"  -l, --listen           wait for shunt bench HOST on another host\n"
		"  -P, --port PORT        for TCP and UDP (default 7487; 0 picks a free "
		"one)\n" SETTINGS_FLAGS_HELP "\nEach host uses its own settings. The exit status "
		"is 1 if a test could not run.\n",
};
