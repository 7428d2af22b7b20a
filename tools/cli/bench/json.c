/* The results as JSON. docs/bench.md describes the fields. */
#include <inttypes.h>

#include "../cli.h"
#include "../output.h"
#include "build-config.h"
#include "plan.h"

static const char *const side_keys[SIDE_COUNT] = { "floor",    "ring",	  "kernel", "shunt",
						   "in_place", "warmed",  "copied", "released",
						   "captured", "recorded" };

static void print_number(const char *key, double number)
{
	printf(",\"%s\":%.6g", key, number);
}

static void print_count(const char *key, uint64_t count)
{
	printf(",\"%s\":%" PRIu64, key, count);
}

/* An absent or empty text is null. */
static void print_text(const char *key, const char *text)
{
	printf(",\"%s\":", key);
	if (text && *text)
		print_json_string(text);
	else
		fputs("null", stdout);
}

static void print_latencies(const struct series *series)
{
	const struct histogram *histogram = &series->histogram;
	const char *separator = "";

	print_number("median_ns", series_figure(series));
	print_number("p99_ns", series_quantile(series, 0.99));
	print_number("p999_ns", series_quantile(series, 0.999));
	print_number("max_ns", series_quantile(series, 1));
	print_count("samples", histogram->count);
	fputs(",\"histogram\":[", stdout);
	for (size_t i = 0; i < HISTOGRAM_BUCKETS; i++) {
		if (!histogram->buckets[i])
			continue;
		printf("%s[%.6g,%" PRIu64 "]", separator, histogram_time(histogram, i) / 2,
		       histogram->buckets[i]);
		separator = ",";
	}
	putchar(']');
}

static void print_rates(const struct row *row, enum side side)
{
	const struct series *series = &row->sides[side];

	print_number("per_second", series_figure(series));
	if (!test_is_visits(row->test))
		print_number("bits_per_second", series_figure(series) * (double)row->size * 8);
	if (side == SIDE_FLOOR)
		return;
	if (test_is_feed(row->test))
		print_number("send_ns_each", series_send_time(series));
	print_number("cpu_ns_each", series_cpu_time(series));
	if (!test_is_visits(row->test))
		print_number("cpu_ns_per_byte", series_cpu_time(series) / (double)row->size);
}

static void print_proof_and_ratios(const struct row *row, enum side side)
{
	const struct series *series = &row->sides[side];

	print_text("path", path_name(series->fast_bytes ? series->path : PATH_KERNEL));
	print_count("bytes", series->bytes);
	print_count("fast_bytes", series->fast_bytes);
	print_text("client_reason", series->reasons[END_CLIENT]);
	print_text("server_reason", series->reasons[END_SERVER]);
	if (row->test == TEST_EPOLL)
		print_count("fast_idle_sockets", series->fast_idle_sockets);
	if (side == SIDE_IN_PLACE)
		print_number("in_place_share", series_in_place_share(series));
	if (side == SIDE_IN_PLACE && row->sides[SIDE_COPIED].rounds)
		print_number("gain_over_copied", row_speed_ratio(row, side, SIDE_COPIED));
	if (row->test == TEST_CAPTURE && side != SIDE_SHUNT)
		print_number("added_ns", row_added_time(row, side));
	print_number("gain", row_speed_ratio(row, side, SIDE_KERNEL));
	if (row->sides[SIDE_FLOOR].rounds)
		print_number("times_floor", row_speed_ratio(row, SIDE_FLOOR, side));
	if (row_times_ring(row, side) > 0)
		print_number("times_ring", row_times_ring(row, side));
}

static void print_rounds(const double *figures, size_t count)
{
	putchar('[');
	for (size_t i = 0; i < count; i++)
		printf("%s%.6g", i ? "," : "", figures[i]);
	putchar(']');
}

static void print_side(const struct row *row, enum side side)
{
	const struct series *series = &row->sides[side];

	printf(",\"%s\":{\"rounds\":", side_keys[side]);
	print_rounds(series->figures, series->rounds);
	if (series_distance(series) > 0) {
		fputs(",\"distances_ns\":", stdout);
		print_rounds(series->distances, series->rounds);
	}
	if (!side_is_floor(side)) {
		print_count("sent", series->sent);
		print_count("lost", series->lost);
	}
	if (side_is_preloaded(side))
		print_proof_and_ratios(row, side);
	if (test_is_timed(row->test))
		print_latencies(series);
	else
		print_rates(row, side);
	putchar('}');
}

void plan_print_json(const struct plan *plan)
{
	fputs("{\"version\":\"" PACKAGE_VERSION "\"", stdout);
	print_text("host", plan->host);
	print_text("profile", profile_name(cli_settings.values.profile));
	print_count("client_cpu", (uint64_t)plan->cpus[END_CLIENT]);
	if (!plan->host)
		print_count("server_cpu", (uint64_t)plan->cpus[END_SERVER]);
	print_count("rounds", plan->rounds);
	print_count("time_ns", plan->time);
	print_count("idle_sockets", plan->idle_sockets);
	print_text("no_floor", plan->no_floor.text);
	fputs(",\"results\":[", stdout);
	for (size_t i = 0; i < plan->row_count; i++) {
		const struct row *row = &plan->rows[i];

		printf("%s\n{\"test\":\"%s\"", i ? "," : "", test_names[row->test]);
		print_text("protocol", protocol_names[row->protocol]);
		print_count("size", row->size);
		if (row->members)
			print_count("members", row->members);
		if (row->test == TEST_VIDEO)
			printf(",\"segments\":%s", row->is_segmented ? "true" : "false");
		if (row->test == TEST_PLAIN) {
			print_text("reader", reader_names[row->reader]);
			print_text("link", plan->no_veth.length ? "loopback" : "veth");
		}
		for (enum side side = 0; side < SIDE_COUNT; side++)
			if (row->sides[side].rounds)
				print_side(row, side);
		putchar('}');
	}
	puts("\n]}");
}
