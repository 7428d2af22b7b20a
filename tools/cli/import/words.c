#include "words.h"

#include <stdlib.h>
#include <string.h>

#define BLANKS " \t\v\f"
#define SEPARATORS ";&|()"
/* A few lines that each double a variable would otherwise fill the memory. */
#define MAX_EXPANDED MIB

struct piece {
	FILE *stream;
	char *text;
	size_t size;
	bool is_exact;
};

static void scan_until(struct scanner *scanner, struct piece *piece, const char *stops,
		       bool is_quoted);

void scanner_count_lines(struct scanner *scanner)
{
	for (; scanner->counted && scanner->counted < scanner->in; scanner->counted++)
		scanner->import->at.line += *scanner->counted == '\n';
}

/* Nothing after such a mistake can be told apart, so the rest of the text is skipped. */
static void give_up(struct scanner *scanner, const char *mistake)
{
	if (!scanner->has_given_up)
		import_complain(scanner->import, "%s", mistake);
	scanner->has_given_up = true;
	scanner->in = strchr(scanner->in, '\0');
}

static void piece_open(struct piece *piece)
{
	piece->stream = cli_open_text(&piece->text, &piece->size);
	piece->is_exact = true;
}

static void take_closer(struct scanner *scanner, const char *opener)
{
	struct message mistake = { 0 };

	if (*scanner->in) {
		scanner->in++;
		return;
	}
	message_add(&mistake, "this %s is not closed", opener);
	give_up(scanner, mistake.text);
}

/* Copies from `start` what has been passed over, for want of its value. */
static void put_unknown(const struct scanner *scanner, struct piece *piece, const char *start)
{
	fwrite(start, 1, (size_t)(scanner->in - start), piece->stream);
	piece->is_exact = false;
}

static void put_value(struct scanner *scanner, struct piece *piece, struct variable *variable)
{
	scanner->import->expanded += strlen(variable->value);
	if (scanner->import->expanded > MAX_EXPANDED) {
		give_up(scanner, "the variables expand to more than 1 MiB");
		return;
	}
	fputs(variable->value, piece->stream);
	piece->is_exact &= variable->is_exact;
	variable->is_expanded = true;
}

/* Passes over a closer that no backslash precedes. */
static void skip_escaped(struct scanner *scanner, const char *opener, char closer)
{
	for (; *scanner->in && *scanner->in != closer; scanner->in++)
		scanner->in += scanner->in[0] == '\\' && scanner->in[1];
	take_closer(scanner, opener);
}

static void skip_substitution(struct scanner *scanner)
{
	struct piece unused;
	size_t open = 1;

	piece_open(&unused);
	while (open && *scanner->in) {
		scan_until(scanner, &unused, "()", false);
		if (*scanner->in)
			open = *scanner->in++ == '(' ? open + 1 : open - 1;
	}
	if (open)
		take_closer(scanner, "$(");
	cli_close_text(unused.stream);
	free(unused.text);
}

static void assign_default(struct import *import, const char *name, size_t length,
			   const struct piece *value)
{
	struct variable variable = { .place = import->at, .is_exact = value->is_exact };

	variable.name = import_keep(import, cli_format("%.*s", (int)length, name));
	variable.place.text = import_keep(import, cli_format("%s=%s", variable.name, value->text));
	variable.value = variable.place.text + length + 1;
	variable_assign(import, &variable);
}

/* ${NAME}, and ${NAME:-default} with its kin. A variable that no file sets counts as unset. */
static void scan_braces(struct scanner *scanner, struct piece *piece, const char *start)
{
	const char *name = scanner->in;
	const size_t length = text_is_digit(*name) ? 1 : variable_name_length(name);
	const bool has_colon = name[length] == ':';
	const char sign = name[length + has_colon];
	const bool has_default = length && (sign == '-' || sign == '=');
	struct variable *variable;
	struct piece rest;

	scanner->in += has_default ? length + has_colon + 1 : length;
	piece_open(&rest);
	scan_until(scanner, &rest, "}", false);
	cli_close_text(rest.stream);
	take_closer(scanner, "${");
	variable = variable_find(scanner->import, name, length);
	if (has_default && (!variable || (has_colon && !*variable->value))) {
		fputs(rest.text, piece->stream);
		piece->is_exact &= rest.is_exact;
		if (sign == '=')
			assign_default(scanner->import, name, length, &rest);
	} else if (variable && (has_default || name[length] == '}')) {
		put_value(scanner, piece, variable);
	} else {
		put_unknown(scanner, piece, start);
	}
	free(rest.text);
}

static void scan_expansion(struct scanner *scanner, struct piece *piece, bool is_quoted)
{
	const char *start = scanner->in++;
	const size_t length = variable_name_length(scanner->in);
	struct variable *variable = variable_find(scanner->import, scanner->in, length);
	const char kind = *scanner->in;

	if (variable) {
		scanner->in += length;
		put_value(scanner, piece, variable);
		return;
	}
	if (kind == '{') {
		scanner->in++;
		scan_braces(scanner, piece, start);
		return;
	}
	if (kind == '(') {
		scanner->in++;
		skip_substitution(scanner);
	} else if (kind == '\'' && !is_quoted) {
		scanner->in++;
		skip_escaped(scanner, "'", '\'');
	} else {
		scanner->in += kind == '$' ? 1 : length;
	}
	put_unknown(scanner, piece, start);
}

static void scan_backslash(struct scanner *scanner, struct piece *piece, bool is_quoted)
{
	const char next = *++scanner->in;

	if (!next)
		return;
	if (is_quoted && !strchr("$`\"\\\n", next))
		fputc('\\', piece->stream);
	if (next != '\n')
		fputc(next, piece->stream);
	scanner->in++;
}

static void scan_one(struct scanner *scanner, struct piece *piece, bool is_quoted)
{
	const char *start = scanner->in;

	if (*start == '\\') {
		scan_backslash(scanner, piece, is_quoted);
	} else if (*start == '\'' && !is_quoted) {
		scanner->in = strchrnul(start + 1, '\'');
		fwrite(start + 1, 1, (size_t)(scanner->in - start - 1), piece->stream);
		take_closer(scanner, "'");
	} else if (*start == '"') {
		scanner->in++;
		scan_until(scanner, piece, "\"", true);
		take_closer(scanner, "\"");
	} else if (*start == '$' && !scanner->is_unit) {
		scan_expansion(scanner, piece, is_quoted);
	} else if (*start == '`' && !scanner->is_unit) {
		scanner->in++;
		skip_escaped(scanner, "`", '`');
		put_unknown(scanner, piece, start);
	} else {
		if (*start == '%' && scanner->is_unit) {
			piece->is_exact &= !text_is_letter(start[1]);
			scanner->in += start[1] == '%';
		}
		fputc(*scanner->in++, piece->stream);
	}
}

static void scan_until(struct scanner *scanner, struct piece *piece, const char *stops,
		       bool is_quoted)
{
	if (++scanner->depth > MAX_DEPTH)
		give_up(scanner, "quotes and expansions are nested too deeply");
	while (*scanner->in && !strchr(stops, *scanner->in))
		scan_one(scanner, piece, is_quoted);
	scanner->depth--;
}

/* No shell takes "VMA_SPEC = latency", but systemd's files and people's notes have it. */
static void scan_spaced_assignment(struct scanner *scanner, struct piece *piece)
{
	const size_t length = variable_name_length(scanner->in);
	const char *equals = scanner->in + length + strspn(scanner->in + length, BLANKS);
	const char *value, *after;

	if (!variable_suffix(scanner->in) || *equals != '=')
		return;
	value = equals + 1 + strspn(equals + 1, BLANKS);
	after = value + strcspn(value, BLANKS SEPARATORS "=#\\\n");
	after += strspn(after, BLANKS);
	/* "VMA_SPEC= feed --fast" does mean an empty value. */
	if (*value == '#' || (equals == scanner->in + length && !strchr(";#\n", *after)))
		return;
	fprintf(piece->stream, "%.*s=", (int)length, scanner->in);
	scanner->in = value;
}

static void scan_word(struct scanner *scanner, struct word *word)
{
	struct piece piece;

	word->splits = *scanner->in == '$' && !scanner->is_unit;
	piece_open(&piece);
	scan_spaced_assignment(scanner, &piece);
	scan_until(scanner, &piece, scanner->is_unit ? BLANKS "\n" : BLANKS SEPARATORS "<>\n",
		   false);
	cli_close_text(piece.stream);
	word->text = piece.text;
	word->is_exact = piece.is_exact;
}

static void scan_redirection(struct scanner *scanner)
{
	const size_t length = strspn(scanner->in, "<>");
	const bool may_start_document = length == 2 && strncmp(scanner->in, "<<", 2) == 0;
	struct word word;

	scanner->in += length;
	scanner->in += *scanner->in == '-' || *scanner->in == '&';
	scanner->in += strspn(scanner->in, BLANKS);
	scan_word(scanner, &word);
	/* Before a number it is a shift. */
	if (may_start_document && variable_name_length(word.text))
		scanner->terminator = import_keep(scanner->import, word.text);
	else
		free(word.text);
}

enum token scanner_next(struct scanner *scanner, struct word *word)
{
	for (;;) {
		const char *in = scanner->in += strspn(scanner->in, BLANKS);

		scanner_count_lines(scanner);
		if (!*in || *in == '\n') {
			scanner->in += *in == '\n';
			return TOKEN_END;
		}
		if (in[0] == '\\' && in[1] == '\n') {
			scanner->in += 2;
		} else if (scanner->is_unit || !strchr(SEPARATORS "#<>", *in)) {
			scan_word(scanner, word);
			return TOKEN_WORD;
		} else if (*in == '#') {
			scanner->in = strchrnul(in, '\n');
		} else if (*in == '<' || *in == '>') {
			scan_redirection(scanner);
		} else {
			scanner->in++;
			return TOKEN_SEPARATOR;
		}
	}
}
