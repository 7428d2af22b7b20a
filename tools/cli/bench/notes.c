/* What is said under a table wherever a figure is not what it seems. */
#include <inttypes.h>
#include <string.h>

#include "../cli.h"
#include "../output.h"
#include "plan.h"

/* A message that meets the end of the ring is copied, so a little of that is the rule. */
#define USUAL_IN_PLACE_SHARE 0.9

static void add_reason(struct message *note, const char *end, const char *name)
{
	const enum reason reason = reason_named(name);

	if (reason == REASON_COUNT) {
		message_add(note, " %s: a reason that this version does not know.", end);
		return;
	}
	message_add(note, " %s: %s (%s%s%s).", end, name, reason_cause(reason),
		    *reason_remedy(reason) ? "; " : "", reason_remedy(reason));
}

static struct message path_note(const struct series *series)
{
	const char *client = series->reasons[END_CLIENT], *server = series->reasons[END_SERVER];
	struct message note = { 0 };

	message_add(&note, series->fast_bytes ? "part of the traffic went through the kernel."
					      : "Shunt stayed on the kernel.");
	if (!*client && !*server)
		message_add(&note, " Repeat with --set log.level=info to see why.");
	if (*client)
		add_reason(&note, strcmp(client, server) ? "Client" : "Both ends", client);
	if (*server && strcmp(client, server))
		add_reason(&note, "Server", server);
	return note;
}

static void print_note(const struct row *row, const char *text)
{
	struct message note = { 0 };

	message_add(&note, "%s, %s: %s", test_names[row->test], row_title(row).text, text);
	print_wrapped("  ", note.text);
}

static void print_oddities(const struct plan *plan, const struct row *row, enum side side)
{
	const struct series *series = &row->sides[side];
	struct message note = { 0 };

	if (row->test == TEST_CAPTURE && series->lost)
		message_add(&note, "the capture missed some calls, which cost less. ");
	else if (test_is_timed(row->test) && series->lost)
		message_add(&note, "%s lost %" PRIu64 " of %" PRIu64 " pings. ", side_title(side),
			    series->lost, series->sent);
	if (row->test == TEST_EPOLL && series->fast_bytes &&
	    series->fast_idle_sockets < plan->idle_sockets)
		message_add(&note, "%" PRIu64 " of the idle sockets were fast.",
			    series->fast_idle_sockets);
	if (side == SIDE_IN_PLACE && series->fast_bytes &&
	    series_in_place_share(series) < USUAL_IN_PLACE_SHARE)
		message_add(&note, "%.0f%% of the bytes were handled in place.",
			    100 * series_in_place_share(series));
	if (note.length)
		print_note(row, text_trim(note.text));
}

/* A plain sender allows no fast path, and a connection starts on the kernel. */
static bool path_needs_note(const struct row *row, const struct series *series)
{
	if (!series->rounds || row->test == TEST_PLAIN)
		return false;
	return test_is_visits(row->test) ? !series->fast_bytes : !series_is_all_fast(series);
}

/* A reason that holds for the rows that follow is given once. */
void rows_print_notes(const struct plan *plan, const struct row *rows, size_t count)
{
	struct message last = { 0 };

	for (const struct row *row = rows; row < rows + count; row++) {
		for (enum side side = SIDE_KERNEL; side < SIDE_COUNT; side++) {
			const struct series *series = &row->sides[side];
			const struct message note = path_note(series);

			if (side_is_preloaded(side) && path_needs_note(row, series) &&
			    strcmp(note.text, last.text)) {
				print_note(row, note.text);
				last = note;
			}
			print_oddities(plan, row, side);
		}
	}
}

/* On one host the floor is the same work in every row, so a change in it is the machine's. */
void plan_print_drift(const struct plan *plan)
{
	double least = 0, most = 0;

	for (size_t i = 0; !plan->host && i < plan->row_count; i++) {
		const struct series *floor = &plan->rows[i].sides[SIDE_FLOOR];

		for (size_t round = 0;
		     test_is_ping_pong(plan->rows[i].test) && round < floor->rounds; round++) {
			const double time = floor->figures[round];

			least = least > 0 && least < time ? least : time;
			most = most > time ? most : time;
		}
	}
	if (most > 2 * least)
		printf("The floor moved between %s and %s, as when a host moves virtual CPUs,\n"
		       "so figures from different rows may not be comparable.\n",
		       format_time(least).text, format_time(most).text);
}
