#include "output.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli.h"
#include "config/tidy.h"

#define LINE_WIDTH 80
#define REPLACEMENT_CHARACTER "\xef\xbf\xbd"

bool output_is_terminal(void)
{
	static int known = -1;

	if (known < 0) {
		const char *terminal = getenv("TERM");

		known = isatty(STDOUT_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0);
	}
	return known;
}

void print_coloured(enum colour colour, const char *text)
{
	static const char *const codes[] = { "", "1", "31", "32", "33" };
	const char *refused = getenv("NO_COLOR");

	if (colour != COLOUR_NONE && output_is_terminal() && !(refused && *refused))
		printf("\033[%sm%s\033[0m", codes[colour], text);
	else
		fputs(text, stdout);
}

/* Decodes one character and returns its length, or 0 if the bytes are not UTF-8. */
static size_t decode(const char *text, uint32_t *code)
{
	static const uint32_t smallest[] = { 0, 0, 0x80, 0x800, 0x10000 };
	const uint8_t lead = (uint8_t)text[0];
	const size_t length = (size_t)2 + (lead >= 0xe0) + (lead >= 0xf0);

	*code = lead;
	if (lead < 0xc0 || lead >= 0xf8)
		return lead < 0x80;
	*code &= 0x7fU >> length;
	for (size_t i = 1; i < length; i++) {
		if (((uint8_t)text[i] & 0xc0) != 0x80)
			return 0;
		*code = *code << 6 | ((uint8_t)text[i] & 0x3f);
	}
	if (*code < smallest[length] || *code > 0x10ffff || (*code >= 0xd800 && *code < 0xe000))
		return 0;
	return length;
}

/* Includes the marks that reverse the direction of the text after them. */
static bool is_control(uint32_t code)
{
	return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
	       (code >= 0x2066 && code <= 0x2069);
}

enum syntax {
	SYNTAX_PLAIN,
	SYNTAX_CONFIG,
	SYNTAX_JSON,
	SYNTAX_PROMETHEUS
};

static void print_escaped(FILE *stream, const char *text, enum syntax syntax)
{
	const char *quote = syntax == SYNTAX_PLAIN ? "" : "\"";

	fputs(quote, stream);
	while (*text) {
		uint32_t code;
		const size_t length = decode(text, &code);
		const bool printable = length && !is_control(code) &&
				       !(syntax == SYNTAX_CONFIG && tidy_replaces(text));

		if (*quote && (*text == '"' || *text == '\\'))
			fprintf(stream, "\\%c", *text);
		else if (printable)
			fwrite(text, 1, length, stream);
		else if (syntax == SYNTAX_JSON && length)
			fprintf(stream, "\\u%04x", code);
		else if (syntax == SYNTAX_PROMETHEUS && *text == '\n')
			fputs("\\n", stream);
		else if (syntax == SYNTAX_JSON || syntax == SYNTAX_PROMETHEUS)
			fputs(REPLACEMENT_CHARACTER, stream);
		else
			for (size_t i = 0; i < length || !i; i++)
				fprintf(stream, "\\x%02x", (uint8_t)text[i]);
		text += length ? length : 1;
	}
	fputs(quote, stream);
}

void print_plain(FILE *stream, const char *text)
{
	print_escaped(stream, text, SYNTAX_PLAIN);
}

void print_json_string(const char *text)
{
	print_escaped(stdout, text, SYNTAX_JSON);
}

void print_prometheus_label(const char *text)
{
	print_escaped(stdout, text, SYNTAX_PROMETHEUS);
}

void print_prometheus_heading(const char *name, const char *type, const char *help)
{
	printf("# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

void print_config_string(FILE *stream, const char *text)
{
	print_escaped(stream, text, SYNTAX_CONFIG);
}

void print_wrapped(const char *prefix, const char *text)
{
	const size_t width = LINE_WIDTH - strlen(prefix);

	while (*text) {
		size_t length = strlen(text);

		if (length > width) {
			const char *space = memrchr(text, ' ', width + 1);

			length = space ? (size_t)(space - text) : strcspn(text, " ");
		}
		printf("%s%.*s\n", prefix, (int)length, text);
		text += length + strspn(text + length, " ");
	}
}

void table_add(struct table *table, enum colour colour, const char *format, ...)
{
	struct cell *cell = APPEND(table->cells, table->cell_count);
	struct message text = { 0 };
	va_list arguments;
	size_t size;
	FILE *stream = cli_open_text(&cell->text, &size);

	va_start(arguments, format);
	message_add_list(&text, format, arguments);
	va_end(arguments);
	print_plain(stream, text.text);
	cli_close_text(stream);
	cell->colour = colour;
}

void table_add_amount(struct table *table, double amount, unsigned int step)
{
	static const char prefixes[] = " KMGTPE";
	size_t power = 0;

	for (; amount >= 999.5 && prefixes[power + 1]; power++)
		amount /= step;
	if (power)
		table_add(table, COLOUR_NONE, "%.*f%c", amount < 9.95, amount, prefixes[power]);
	else
		table_add(table, COLOUR_NONE, "%.0f", amount);
}

static size_t width_of(const char *text)
{
	size_t width = 0;

	for (; *text; text++)
		width += ((uint8_t)*text & 0xc0) != 0x80;
	return width;
}

static void print_row(const struct table *table, const struct cell *cells, const size_t *widths)
{
	size_t gap = 0;

	for (size_t column = 0; table->headings[column]; column++) {
		const size_t padding = widths[column] - width_of(cells[column].text);
		const bool right = table->headings[column][0] == '>';

		gap += right ? padding : 0;
		if (cells[column].text[0]) {
			printf("%*s", (int)gap, "");
			print_coloured(cells[column].colour, cells[column].text);
			gap = 0;
		}
		gap += (right ? 0 : padding) + 2;
	}
	putchar('\n');
}

void table_print(struct table *table)
{
	struct cell headings[MAX_COLUMNS] = { 0 };
	size_t widths[MAX_COLUMNS] = { 0 }, columns = 0;

	do {
		const char *heading = table->headings[columns];

		headings[columns] =
			(struct cell){ (char *)heading + (*heading == '>'), COLOUR_BOLD };
		widths[columns] = width_of(headings[columns].text);
	} while (table->headings[++columns]);
	for (size_t i = 0; i < table->cell_count; i++)
		widths[i % columns] = max_u64(widths[i % columns], width_of(table->cells[i].text));
	print_row(table, headings, widths);
	for (size_t i = 0; i + columns <= table->cell_count; i += columns)
		print_row(table, &table->cells[i], widths);
	while (table->cell_count)
		free(table->cells[--table->cell_count].text);
	free(table->cells);
	table->cells = NULL;
}
