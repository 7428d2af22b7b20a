/*
 * Turns the rounds of tools/compare into its table, with the statistics of `shunt bench`.
 *
 *   tabulate host|lab RESULTS [CHART] <ROUNDS
 *
 * The input has fields between tabs:
 *   row    NAME
 *   line   TITLE UNIT BASE RULE TARGET
 *   base or shunt, the number of the row's line from 1 on, the figure, the path
 */
#include <stdlib.h>

#include "../cli/cli.h"
#include "../cli/output.h"
#include "line.h"

#define FIELDS 6

static struct line *lines;
static size_t line_count;

static void add_figure(struct line *line, enum side side, const char *figure, const char *path)
{
	*APPEND(line->figures[side], line->rounds[side]) = strtod(figure, NULL);
	if (side == SIDE_SHUNT && !strstr(line->path, "kernel"))
		line->path = path;
}

/* The lines keep pointers into the text. */
static void read_rounds(char *text)
{
	const char *row = "";
	size_t first = 0;

	for (char *rest; (rest = strsep(&text, "\n")) && *rest;) {
		const char *field[FIELDS];
		size_t number;

		for (size_t i = 0; i < FIELDS; i++)
			field[i] = rest ? strsep(&rest, "\t") : "";
		number = strtoul(field[1], NULL, 10);
		if (!strcmp(field[0], "row"))
			row = field[1], first = line_count;
		else if (!strcmp(field[0], "line"))
			*APPEND(lines, line_count) =
				(struct line){ row,	  field[1], field[2],
					       field[3],  field[4], strtod(field[5], NULL),
					       .path = "" };
		else if (number - 1 < line_count - first)
			add_figure(&lines[first + number - 1],
				   strcmp(field[0], "base") ? SIDE_SHUNT : SIDE_BASE, field[2],
				   field[3]);
		else
			cli_fail(EXIT_USAGE, "row '%s' has no line '%s'", row, field[1]);
	}
}

static bool has_rule(const struct line *line, const char *rule)
{
	return !strcmp(line->rule, rule);
}

static void work_out(struct line *line)
{
	const size_t rounds = min_size(line->rounds[SIDE_BASE], line->rounds[SIDE_SHUNT]);
	const bool is_inverse = has_rule(line, "gain") && !line_is_rate(line);

	for (enum side side = SIDE_BASE; side <= SIDE_SHUNT; side++)
		line->medians[side] = figures_median(line->figures[side], rounds);
	if (!has_rule(line, "extra")) {
		line->ratio = figures_ratio(line->figures[!is_inverse], line->figures[is_inverse],
					    rounds);
		return;
	}
	for (size_t i = 0; i < rounds; i++)
		line->figures[SIDE_SHUNT][i] -= line->figures[SIDE_BASE][i];
	line->ratio = figures_median(line->figures[SIDE_SHUNT], rounds);
}

/* A row that is meant to be fast meets nothing unless every round was. */
static const char *verdict_of(const struct line *line)
{
	if (strstr(line->path, "kernel"))
		return "NOT FAST";
	return (has_rule(line, "gain") ? line->ratio >= line->target : line->ratio <= line->target)
		       ? "met"
		       : "MISSED";
}

static void add_host_line(struct table *table, const struct line *line)
{
	table_add(table, COLOUR_NONE, "%s", line->title);
	table_add(table, COLOUR_NONE, "%s", line->against);
	for (enum side side = SIDE_BASE; side <= SIDE_SHUNT; side++)
		table_add(table, COLOUR_NONE, "%s",
			  format_amount(line->medians[side], line->unit).text);
	table_add(table, COLOUR_NONE, "%s", line->path);
	if (has_rule(line, "extra")) {
		table_add(table, COLOUR_NONE, "%s%s", line->ratio < 0 ? "" : "+",
			  format_amount(line->ratio, line->unit).text);
		table_add(table, COLOUR_NONE, "<= %s",
			  format_amount(line->target, line->unit).text);
	} else {
		table_add(table, COLOUR_NONE, "%sx", format_number(line->ratio).text);
		table_add(table, COLOUR_NONE, "%s %gx",
			  has_rule(line, "gain") ? ">=" : "<=", line->target);
	}
	table_add(table, COLOUR_NONE, "%s", verdict_of(line));
}

static void add_lab_line(struct table *table, const struct line *line)
{
	table_add(table, COLOUR_NONE, "%s", line->title);
	table_add(table, COLOUR_NONE, "%s", line->path);
	table_add(table, COLOUR_NONE, "%sx the %s of %s", format_number(line->ratio).text,
		  has_rule(line, "gain") ? "speed" : "time", line->against);
}

static void write_results(const char *path)
{
	FILE *file = fopen(path, "w");

	for (const struct line *line = lines; file && line < lines + line_count; line++)
		fprintf(file, "%s\t%s\t%s\t%s\t%s\t%g\t%g\t%g\t%g\t%s\t%s\n", line->row,
			line->title, line->unit, line->against, line->rule, line->target,
			line->medians[SIDE_BASE], line->medians[SIDE_SHUNT], line->ratio,
			line->path, verdict_of(line));
	if (!file || fclose(file))
		cli_fail(EXIT_PROBLEM, "cannot write %s: %m", path);
}

int main(int argc, char **argv)
{
	struct table host = { .headings = { "", "BASE", ">", ">SHUNT", "PATH", ">RATIO", ">TARGET",
					    "" } };
	struct table lab = { .headings = { "", "PATH", "SHUNT, EMULATED" } };
	static char *text;
	bool is_lab;

	if (argc < 3 || getdelim(&text, &(size_t){ 0 }, '\0', stdin) < 0)
		cli_fail(EXIT_USAGE, "usage: tabulate host|lab RESULTS [CHART] <ROUNDS");
	is_lab = !strcmp(argv[1], "lab");
	read_rounds(text);
	for (struct line *line = lines; line < lines + line_count; line++) {
		work_out(line);
		(is_lab ? add_lab_line : add_host_line)(is_lab ? &lab : &host, line);
	}
	table_print(is_lab ? &lab : &host);
	if (!is_lab)
		write_results(argv[2]);
	if (argc > 3)
		chart_write(argv[3], lines, line_count);
	cli_exit(EXIT_OK);
}
