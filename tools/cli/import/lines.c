/* Tells libvma.conf's statements, shell commands and systemd's settings apart, line by line. */
#include <stdlib.h>
#include <string.h>

#include "config/tidy.h"
#include "words.h"

#define BLANKS " \t\v\f"

enum file_kind {
	FILE_STATEMENTS, /* nothing else is there, so what is no statement is a mistake */
	FILE_MIXED,
	FILE_SCRIPT,
	FILE_UNIT
};

struct reader {
	struct scanner scanner;
	enum file_kind kind;
	/* The lines that had nothing of VMA's. */
	struct place first_other;
	unsigned int other_count;
};

static bool starts_with(const char *text, const char *start)
{
	return strncmp(text, start, strlen(start)) == 0;
}

static bool sets_a_variable(const char *line)
{
	const size_t length = strcspn(line, "#\n");

	return memchr(line, '=', length) || memmem(line, length, "VMA_", 4) ||
	       memmem(line, length, "XLIO_", 5);
}

static enum file_kind find_kind(const char *text)
{
	enum file_kind kind = FILE_STATEMENTS;

	if (starts_with(text + strspn(text, BLANKS "\n"), "#!"))
		return FILE_SCRIPT;
	for (const char *line = text; *line; line = strchrnul(line, '\n')) {
		line += strspn(line, BLANKS "\n");
		if (starts_with(line, "[Service]") || starts_with(line, "[Manager]"))
			return FILE_UNIT;
		if (sets_a_variable(line))
			kind = FILE_MIXED;
	}
	return kind;
}

/* XLIO's newer settings file. */
static bool is_json(const char *text)
{
	text += strspn(text, BLANKS "\n");
	return *text == '{' && text[1 + strspn(text + 1, BLANKS "\n")] == '"';
}

/* Moves past a line and those that continue it. Returns them as one, from malloc. */
static char *take_line(struct scanner *scanner)
{
	bool goes_on = false;
	size_t size;
	char *text;
	FILE *stream = cli_open_text(&text, &size);

	do {
		const char *line = scanner->in + strspn(scanner->in, BLANKS);
		const char *end = strchrnul(line, '\n');

		scanner->in = end + (*end == '\n');
		/* systemd lets a comment stand between the parts. */
		if (*line == '#' || *line == ';')
			continue;
		while (end > line && text_is_space(end[-1]))
			end--;
		goes_on = end > line && end[-1] == '\\';
		fprintf(stream, "%.*s%s", (int)(end - line) - goes_on, line, goes_on ? " " : "");
	} while (goes_on && *scanner->in);
	cli_close_text(stream);
	return text;
}

/* The value, if the line sets a key that starts so. */
static const char *unit_value(const char *line, const char *key)
{
	const char *equals = line + variable_name_length(line);

	equals += strspn(equals, BLANKS);
	if (!starts_with(line, key) || *equals != '=')
		return NULL;
	return equals + 1 + strspn(equals + 1, BLANKS);
}

/* Returns false for a line that is none of systemd's ways to set a variable. */
static bool read_unit_line(struct import *import, const char *line, bool *is_other)
{
	struct scanner scanner = { .import = import, .is_unit = true };
	const char *file = unit_value(line, "EnvironmentFile");
	const char *list = unit_value(line + (starts_with(line, "Default") ? strlen("Default") : 0),
				      "Environment");

	scanner.in = list ? list : unit_value(line, "ExecStart");
	if (file) {
		struct place place = import->at;

		place.text = import_keep(import, cli_format("%s", line));
		import_remark_on_file(import, &place, file + (*file == '-'));
	} else if (list && !*list) {
		variables_clear_unit(import);
	} else if (scanner.in) {
		*is_other = commands_read(&scanner, list != NULL);
	}
	return scanner.in != NULL;
}

static bool read_statement(struct reader *reader, const char *line)
{
	const bool is_wary = reader->kind >= FILE_SCRIPT || reader->scanner.terminator;
	char *copy = cli_format("%.*s", (int)strcspn(line, "#"), line);
	const char *statement = text_trim(copy);
	const bool is_meant =
		reader->kind == FILE_STATEMENTS || statement_is_meant(statement, is_wary);

	if (is_meant)
		statement_read(reader->scanner.import, statement);
	free(copy);
	return is_meant;
}

static void read_line(struct reader *reader)
{
	struct scanner *scanner = &reader->scanner;
	struct import *import = scanner->import;
	const struct place place = import->at;
	const char *start = scanner->in;
	char *line = take_line(scanner);
	bool is_other = false;

	if (scanner->terminator && strcmp(line, scanner->terminator) == 0) {
		scanner->terminator = NULL;
	} else if (*line && !read_statement(reader, line) &&
		   !read_unit_line(import, line, &is_other)) {
		if (reader->kind == FILE_UNIT || scanner->terminator) {
			commands_note_mention(import, &place, line);
			is_other = true;
		} else {
			/* The shell has its own idea of where a line ends. */
			scanner->in = start;
			is_other = commands_read(scanner, false);
		}
	}
	if (is_other && !reader->other_count++) {
		reader->first_other = place;
		reader->first_other.text = import_keep(import, cli_format("%s", line));
	}
	free(line);
}

static void read_text(struct import *import, const char *text)
{
	struct reader reader = { .scanner = { .import = import, .in = text, .counted = text },
				 .kind = find_kind(text) };

	if (is_json(text)) {
		import_complain(import, "XLIO's JSON settings cannot be imported; give the XLIO_* "
					"variables that its README maps them to");
		return;
	}
	while (*reader.scanner.in && !import_has_given_up(import)) {
		scanner_count_lines(&reader.scanner);
		read_line(&reader);
	}
	if (reader.other_count == 1)
		import_remark(import, REMARK_NOTE, &reader.first_other, "it sets nothing of VMA's");
	else if (reader.other_count)
		import_remark(import, REMARK_NOTE, &reader.first_other,
			      "this and %u more of the file's lines set nothing of VMA's",
			      reader.other_count - 1);
}

void lines_read(struct import *import, const struct import_file *file)
{
	/* A script may be in the middle of sourcing this one. */
	const struct place outer = import->at;
	struct message why = { 0 };
	char *text;

	if (import->is_read[file - import->files])
		return;
	import->is_read[file - import->files] = true;
	import->at = (struct place){ .file = file, .line = 1 };
	import->open_section = 0;
	text = tidy_encoding(file->contents.data, file->contents.size, &why);
	if (text)
		read_text(import, text);
	else
		import_complain(import, "%s", why.text);
	free(text);
	import->at = outer;
}
