/* The picture brings its own background, so it can be read on a page of any colour. */
#include <stdlib.h>

#include "../cli/cli.h"
#include "line.h"

#define WIDTH 800
#define MARGIN 22
#define BARS_X 300
#define BAR_WIDTH 330
#define BAR_HEIGHT 12

#define PALETTE(page, edge, ink, faint, kernel, shunt)                             \
	".page{fill:" page ";stroke:" edge "}text{fill:" ink "}.faint{fill:" faint \
	"}.kernel{fill:" kernel "}.shunt,.gain{fill:" shunt "}"

static const char style[] =
	"text{font:13px Helvetica,Arial,sans-serif}.small{font-size:11px}.large{font-size:16px}\n"
	".bold,.gain{font-weight:bold}.gain{font-size:16px;text-anchor:end}";
static const char light[] =
	PALETTE("#ffffff", "#d4d9df", "#1d2228", "#5b646e", "#a3abb4", "#0b62d0");
static const char dark[] =
	PALETTE("#12161c", "#39414b", "#e8edf2", "#9aa4af", "#66707b", "#58a6ff");

static void add_text(FILE *body, double x, int y, const char *style_class, const char *text)
{
	fprintf(body, "<text x=\"%.0f\" y=\"%d\" class=\"%s\">", x, y, style_class);
	for (; *text; text++)
		if (strchr("&<>", *text))
			fputs(*text == '&' ? "&amp;" : *text == '<' ? "&lt;" : "&gt;", body);
		else
			fputc(*text, body);
	fputs("</text>\n", body);
}

static void add_box(FILE *body, int x, int y, double width, const char *style_class)
{
	fprintf(body,
		"<rect x=\"%d\" y=\"%d\" width=\"%.1f\" height=\"%d\" rx=\"1.5\" class=\"%s\"/>\n",
		x, y, width, BAR_HEIGHT, style_class);
}

static void add_bar(FILE *body, int y, const struct line *line, enum side side)
{
	const double longest = line->medians[line->medians[SIDE_SHUNT] > line->medians[SIDE_BASE]];
	const double exact = BAR_WIDTH * line->medians[side] / longest,
		     width = exact < 1.5 ? 1.5 : exact;
	struct message label = format_amount(line->medians[side], line->unit);
	const char *micro = strstr(label.text, " us");

	if (micro) {
		label.length = (size_t)(micro - label.text);
		message_add(&label, " µs");
	}
	add_box(body, BARS_X, y, width, side == SIDE_SHUNT ? "shunt" : "kernel");
	add_text(body, BARS_X + width + 6, y + BAR_HEIGHT - 2,
		 side == SIDE_SHUNT ? "small" : "small faint", label.text);
}

static bool belongs(const struct line *line)
{
	return !strcmp(line->against, "kernel") && !strcmp(line->rule, "gain") &&
	       line->target > 1 && !strcmp(line->path, "shm");
}

/* Returns where the next thing goes. */
static int add_group(FILE *body, int top, const struct line *lines, size_t count, bool of_rates)
{
	const int start = top;

	for (const struct line *line = lines; line < lines + count; line++) {
		struct message gain = { 0 };

		if (!belongs(line) || line_is_rate(line) != of_rates)
			continue;
		if (top == start) {
			add_text(body, MARGIN, top + 18, "bold",
				 of_rates ? "Throughput: longer is better"
					  : "Latency: shorter is better");
			top += 30;
		}
		add_text(body, MARGIN, top + BAR_HEIGHT + 5, "", line->title);
		add_bar(body, top, line, SIDE_BASE);
		add_bar(body, top + BAR_HEIGHT + 2, line, SIDE_SHUNT);
		message_add(&gain, "%.*f×", line->ratio < 9.95, line->ratio);
		add_text(body, WIDTH - MARGIN, top + BAR_HEIGHT + 7, "gain", gain.text);
		top += 2 * BAR_HEIGHT + 13;
	}
	return top;
}

/* Returns its height. */
static int draw(FILE *body, const struct line *lines, size_t count)
{
	const char *machine = getenv("MACHINE");
	struct message note = { 0 };
	const int top = 48;
	int bottom;

	add_text(body, MARGIN, 34, "bold large", "Unmodified programs on one host");
	add_box(body, WIDTH - 172, 23, BAR_HEIGHT, "kernel");
	add_text(body, WIDTH - 154, 34, "", "kernel");
	add_box(body, WIDTH - 84, 23, BAR_HEIGHT, "shunt");
	add_text(body, WIDTH - 66, 34, "", "Shunt");
	bottom = add_group(body, add_group(body, top, lines, count, false), lines, count, true);
	if (bottom == top)
		cli_fail(EXIT_USAGE, "none of these rows belongs in the chart");
	message_add(&note,
		    "Each pair has its own scale. Ratios are medians of alternating rounds, by "
		    "tools/compare%s%s.",
		    machine ? " on " : "", machine ? machine : "");
	add_text(body, MARGIN, bottom + 14, "small faint", note.text);
	return bottom + 32;
}

void chart_write(const char *path, const struct line *lines, size_t count)
{
	char *text;
	size_t size;
	FILE *body = cli_open_text(&text, &size), *file;
	const int height = draw(body, lines, count);

	cli_close_text(body);
	file = fopen(path, "w");
	if (file)
		fprintf(file,
			"<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" "
			"viewBox=\"0 0 %d %d\" role=\"img\">\n"
			"<title>Latency and throughput on the kernel and under Shunt</title>\n"
			"<style>\n%s\n%s\n@media (prefers-color-scheme:dark){%s}\n</style>\n"
			"<rect x=\"0.5\" y=\"0.5\" width=\"%d\" height=\"%d\" rx=\"8\" "
			"class=\"page\"/>\n%s</svg>\n",
			WIDTH, height, WIDTH, height, style, light, dark, WIDTH - 1, height - 1,
			text);
	if (!file || fclose(file))
		cli_fail(EXIT_PROBLEM, "cannot write %s: %m", path);
	free(text);
}
