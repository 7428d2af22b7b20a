/* The results as tables. */
#include <inttypes.h>

#include "../cli.h"
#include "../output.h"
#include "config/scalar.h"
#include "plan.h"

struct message row_title(const struct row *row)
{
	const uint64_t unit = row->size % KIB ? 1 : row->size % MIB ? KIB : MIB;
	struct message title = { 0 };

	message_add(&title, "%s %" PRIu64 " %s", row->protocol == PROTOCOL_TCP ? "TCP" : "UDP",
		    row->size / unit,
		    unit == 1	  ? "B"
		    : unit == KIB ? "KiB"
				  : "MiB");
	if (row->test == TEST_FANOUT)
		message_add(&title, " to %zu", row->members);
	if (row->test == TEST_PLAIN)
		message_add(&title, "%s, %s", row->members ? " multicast" : "",
			    reader_names[row->reader]);
	if (row->is_segmented)
		message_add(&title, ", segments");
	return title;
}

const char *side_title(enum side side)
{
	static const char *const titles[SIDE_COUNT] = { "floor",    "ring",    "kernel", "Shunt",
							"in place", "warmed",  "copied", "released",
							"captured", "recorded" };

	return titles[side];
}

static void add_number(struct table *table, double number, const char *suffix)
{
	if (number > 0)
		table_add(table, COLOUR_NONE, "%s%s", format_number(number).text, suffix);
	else
		table_add(table, COLOUR_NONE, "%s", "");
}

/* Rounded down, so that only all of it is 100. */
static unsigned int fast_percent(const struct series *series)
{
	return (unsigned int)min_u64(
		(uint64_t)(100 * (double)series->fast_bytes / (double)series->bytes), 99);
}

static void add_side(struct table *table, const struct series *series, enum side side)
{
	if (!side_is_preloaded(side))
		table_add(table, COLOUR_NONE, "%s", side_title(side));
	else if (series_is_all_fast(series))
		table_add(table, COLOUR_GREEN, "%s: %s", side_title(side), path_name(series->path));
	else if (series->fast_bytes)
		table_add(table, COLOUR_YELLOW, "%s: %u%% fast", side_title(side),
			  fast_percent(series));
	else
		table_add(table, COLOUR_YELLOW, "%s: kernel", side_title(side));
}

static void add_figures(struct table *table, const struct row *row, enum side side)
{
	static const double tails[] = { 0.99, 0.999, 1 };
	const struct series *series = &row->sides[side];
	const double figure = series_figure(series), size = (double)row->size;
	const double cpu_time = side == SIDE_FLOOR ? 0 : series_cpu_time(series);

	if (row->test == TEST_CAPTURE) {
		table_add(table, COLOUR_NONE, "%s", format_time(figure).text);
		if (side > SIDE_SHUNT)
			table_add(table, COLOUR_NONE, "%+.1f ns", row_added_time(row, side));
		else
			table_add(table, COLOUR_NONE, "%s", "");
		return;
	}
	if (test_is_timed(row->test)) {
		table_add(table, COLOUR_NONE, "%s", format_time(figure).text);
		for (size_t i = 0; i < ARRAY_SIZE(tails); i++)
			table_add(table, COLOUR_NONE, "%s",
				  format_time(series_quantile(series, tails[i])).text);
		return;
	}
	table_add(table, COLOUR_NONE, "%s", format_amount(figure, "").text);
	if (test_is_visits(row->test)) {
		table_add(table, COLOUR_NONE, "%s", format_time(cpu_time).text);
		return;
	}
	add_number(table, figure * size * 8 / 1e9, "");
	if (test_is_feed(row->test))
		table_add(table, COLOUR_NONE, "%s", format_time(series_send_time(series)).text);
	else
		add_number(table, cpu_time / size, "");
	if (row->protocol == PROTOCOL_UDP && side != SIDE_FLOOR)
		table_add(table, COLOUR_NONE, "%.1f%%",
			  100 * (double)series->lost / (double)max_u64(series->sent, 1));
	else
		table_add(table, COLOUR_NONE, "%s", "");
}

static void add_row(struct table *table, const struct row *row, bool has_floor, bool has_ring)
{
	struct message title = row_title(row);

	for (enum side side = 0; side < SIDE_COUNT; side++) {
		const bool is_compared = side_is_preloaded(side);

		if (!row->sides[side].rounds)
			continue;
		table_add(table, COLOUR_NONE, "%s", title.text);
		title.text[0] = '\0';
		add_side(table, &row->sides[side], side);
		add_figures(table, row, side);
		add_number(table, is_compared ? row_speed_ratio(row, side, SIDE_KERNEL) : 0, "x");
		if (has_floor)
			add_number(table, is_compared ? row_speed_ratio(row, SIDE_FLOOR, side) : 0,
				   "x");
		if (!has_ring)
			continue;
		add_number(table, is_compared ? row_times_ring(row, side) : 0, "x");
		add_number(table, series_distance(&row->sides[side]), " ns");
	}
}

static struct table start_table(const struct plan *plan, enum test test)
{
	static const char *const titles[TEST_COUNT] = {
		[TEST_LATENCY] = "Latency, one way",
		[TEST_EPOLL] = "Latency through epoll",
		[TEST_POLLING] = "Latency with both ends spinning on recv",
		[TEST_COLD] = "Latency after other work has filled the sender's caches",
		[TEST_RATE] = "Message rate",
		[TEST_BULK] = "Bulk throughput",
		[TEST_CONNECT] = "Connections, with one request each",
		[TEST_SESSION] = "Connections, with ten round trips each",
		[TEST_OPENING] = "The slowest of a connection's first 20 round trips, 1 ms apart",
		[TEST_FIRST] = "A connection's first round trip, 50 ms after connect",
		[TEST_PLAIN] = "From a sender without Shunt, to the reader's receive",
		[TEST_MULTICAST] = "Multicast, from the send to the member's receive",
		[TEST_FANOUT] = "Multicast with mirror = false, to so many members",
		[TEST_CAPTURE] =
			"What a capture adds to a send or a receive, with both ends in one thread",
		[TEST_VIDEO] = "Unicast in bursts of a raw 1080p frame",
	};
	struct message title = { 0 };

	message_add(&title, "%s", titles[test]);
	if (test == TEST_EPOLL)
		message_add(&title, ", beside %" PRIu64 " idle sockets", plan->idle_sockets);
	if (test == TEST_PLAIN)
		message_add(&title, ", over %s", plan->no_veth.length ? "loopback" : "veth");
	putchar('\n');
	print_coloured(COLOUR_BOLD, title.text);
	putchar('\n');
	if (test == TEST_CAPTURE)
		return (struct table){ .headings = { "MESSAGE", "PATH", ">EACH CALL", ">ADDED",
						     ">GAIN" } };
	if (test_is_timed(test))
		return (struct table){ .headings = { "MESSAGE", "PATH", ">MEDIAN", ">99%", ">99.9%",
						     ">MAX", ">GAIN" } };
	if (test_is_visits(test))
		return (struct table){ .headings = { "MESSAGE", "PATH", ">A SECOND", ">CPU EACH",
						     ">GAIN" } };
	return (struct table){ .headings = { "MESSAGE", "PATH", ">A SECOND", ">GBIT/S",
					     test_is_feed(test) ? ">EACH SEND" : ">CPU NS/B",
					     ">LOST", ">GAIN" } };
}

/* Prints the rows of the first one's test, and returns how many those were. */
static size_t print_test(const struct plan *plan, const struct row *rows, size_t left)
{
	const bool has_floor = rows->sides[SIDE_FLOOR].rounds;
	const bool has_ring = rows->sides[SIDE_RING].rounds;
	struct table table = start_table(plan, rows->test);
	size_t count = 0, columns = 0;

	while (table.headings[columns])
		columns++;
	table.headings[columns] = has_floor ? ">FLOOR" : NULL;
	if (has_ring) {
		table.headings[columns + 1] = ">RING";
		table.headings[columns + 2] = ">APART";
	}
	while (count < left && rows[count].test == rows->test)
		add_row(&table, &rows[count++], has_floor, has_ring);
	table_print(&table);
	return count;
}

static void print_heading(const struct plan *plan)
{
	static const struct option_spec time = { .kind = OPTION_TIME };
	struct message text = { 0 };

	if (plan->host)
		message_add(&text, "From CPU %d to %s", plan->cpus[END_CLIENT], plan->host);
	else
		message_add(&text, "One host, from CPU %d to CPU %d", plan->cpus[END_CLIENT],
			    plan->cpus[END_SERVER]);
	message_add(&text, "; %s profile; %" PRIu64 " round%s of ",
		    profile_name(cli_settings.values.profile), plan->rounds,
		    plan->rounds == 1 ? "" : "s");
	scalar_format(&time, plan->time, &text);
	print_plain(stdout, text.text);
	puts(".");
}

static bool has_run(const struct plan *plan, enum side side)
{
	for (size_t i = 0; i < plan->row_count; i++)
		if (plan->rows[i].sides[side].rounds)
			return true;
	return false;
}

static void print_legend(const struct plan *plan)
{
	puts("\nGAIN is Shunt's speed over the kernel's: the median of the rounds' ratios.");
	if (has_run(plan, SIDE_FLOOR))
		printf("FLOOR is likewise Shunt's time over that of %s.\n",
		       plan->host ? "raw RDMA writes" : "one cache line between the CPUs");
	if (has_run(plan, SIDE_FLOOR) && plan->rows[plan->row_count - 1].test == TEST_PLAIN)
		puts("With a sender without Shunt, the floor is a reader that spins on recv.");
	if (has_run(plan, SIDE_RING))
		puts("RING is its time over a bare ring's, in rounds with the CPUs as far APART.");
	if (has_run(plan, SIDE_IN_PLACE))
		puts("\"In place\" is Shunt through <shunt.h>, with messages made and read in the "
		     "ring.");
	if (has_run(plan, SIDE_COPIED))
		puts("\"Copied\" makes and reads them as well, but uses send() and recv().");
	if (has_run(plan, SIDE_WARMED))
		puts("\"Warmed\" is Shunt with shunt_warm() between that work and the send.");
	if (has_run(plan, SIDE_RELEASED))
		puts("\"Released\" is Shunt after a capture has ended, and \"recorded\" has record "
		     "= true.");
	if (plan->no_veth.length)
		printf("No veth pair could be made: %s.\n", plan->no_veth.text);
	if (plan->no_floor.length) {
		fputs("No floor: ", stdout);
		print_plain(stdout, plan->no_floor.text);
		puts(".");
	}
}

void plan_print(const struct plan *plan)
{
	print_heading(plan);
	for (size_t done = 0; done < plan->row_count;) {
		const struct row *rows = &plan->rows[done];
		const size_t count = print_test(plan, rows, plan->row_count - done);

		rows_print_notes(plan, rows, count);
		if (!done && test_is_timed(rows->test) && !test_is_visits(rows->test) &&
		    rows->test != TEST_CAPTURE)
			row_print_histogram(rows);
		done += count;
	}
	print_legend(plan);
	plan_print_drift(plan);
}
