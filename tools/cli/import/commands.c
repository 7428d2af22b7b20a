/* Finds the words of a command that set a variable for the program it starts. */
#include <stdlib.h>
#include <string.h>

#include "words.h"

/* What the words so far say about the next ones. */
struct command_state {
	bool has_program;
	bool takes_assignments; /* even after the program's name */
	bool takes_name;	/* and then its value, with no = between */
	bool takes_file;
	bool takes_commands;
	bool has_shell;
	bool only_prints;
	bool matters; /* it had something of VMA's */
	const char *name;
};

static bool is_among(const char *word, const char *list)
{
	const size_t length = strlen(word);

	while (*list) {
		const size_t listed = strcspn(list, " ");

		if (listed == length && memcmp(list, word, length) == 0)
			return true;
		list += listed + (list[listed] == ' ');
	}
	return false;
}

/* Whether it names a variable of VMA's, other than to read it. */
static bool has_mention(const char *text)
{
	for (const char *at = text; *at; at++)
		if (variable_suffix(at) &&
		    (at == text || !strchr("${_ABCDEFGHIJKLMNOPQRSTUVWXYZ", at[-1])))
			return true;
	return false;
}

void commands_note_mention(struct import *import, const struct place *place, const char *text)
{
	struct place copy = *place;

	if (!has_mention(text))
		return;
	copy.text = import_keep(import, cli_format("%s", place->text ? place->text : text));
	import_remark(import, REMARK_LEFT_OUT, &copy,
		      "the importer cannot tell that this sets the variable for a program");
}

static void assign(struct scanner *scanner, struct command_state *command, const char *text,
		   bool is_exact)
{
	struct import *import = scanner->import;
	char *name = import_keep(import, cli_format("%s", text)), *value = strchr(name, '=');
	struct variable variable = { .name = name,
				     .place = import->at,
				     .is_exact = is_exact,
				     .is_from_unit = scanner->is_unit };

	*value++ = '\0';
	variable.value = text_trim(value);
	variable.place.text = import_keep(import, cli_format("%s=%s", name, variable.value));
	variable_assign(import, &variable);
	command->matters |= has_mention(text) || strcmp(name, "LD_PRELOAD") == 0;
}

/* The argument of sh -c and the like. */
static void read_nested(const struct scanner *outer, const char *text)
{
	struct scanner scanner = { .import = outer->import, .in = text, .depth = outer->depth + 1 };

	while (*scanner.in)
		commands_read(&scanner, false);
}

/* At this point, so that the lines after it can use and override its values. */
static void read_sourced(struct import *import, const char *path)
{
	struct place place = import->at;
	const struct import_file *file;

	place.text = import_keep(import, cli_format(". %s", path));
	file = import_remark_on_file(import, &place, path);
	if (file)
		lines_read(import, file);
}

static void note_program(struct command_state *command, const char *text)
{
	const char *name = basename(text);

	/* A dash starts an item of a list in YAML. */
	if (!command->has_program && is_among(text, "if then elif else while until do { ! time -"))
		return;
	command->takes_file = !command->has_program && is_among(text, ". source");
	command->has_program = true;
	command->only_prints |= is_among(name, "echo printf");
	command->takes_name = is_among(name, "setenv ENV");
	command->takes_assignments |=
		is_among(name, "export declare typeset readonly local ENV env "
			       "sudo docker podman systemd-run mpirun mpiexec");
	command->takes_commands |= is_among(name, "eval ssh daemon") ||
				   (command->has_shell && *text == '-' && strchr(text, 'c'));
	command->has_shell |= is_among(name, "sh bash dash ksh zsh su runuser");
}

static const char *without_flag(const char *text)
{
	static const char *const flags[] = { "--env=", "--setenv=" };

	for (size_t i = 0; i < ARRAY_SIZE(flags); i++)
		if (strncmp(text, flags[i], strlen(flags[i])) == 0)
			return text + strlen(flags[i]);
	return text;
}

static void read_other_word(struct scanner *scanner, struct command_state *command,
			    const char *text)
{
	struct import *import = scanner->import;

	command->matters |= has_mention(text);
	/* As in "export VMA_SPEC", which adds nothing to the assignment before it. */
	if (!command->takes_assignments || !variable_find(import, text, strlen(text)))
		commands_note_mention(import, &import->at, text);
	note_program(command, text);
}

static void read_word(struct scanner *scanner, struct command_state *command, const char *whole,
		      bool is_exact)
{
	struct import *import = scanner->import;
	const char *text = without_flag(whole);
	const size_t length = variable_name_length(text);

	if (command->only_prints) {
		commands_note_mention(import, &import->at, whole);
	} else if (command->takes_file) {
		read_sourced(import, whole);
		command->takes_file = false;
		command->matters = true;
	} else if (command->name) {
		assign(scanner, command,
		       import_keep(import, cli_format("%s=%s", command->name, whole)), is_exact);
		command->name = NULL;
	} else if (command->takes_commands && has_mention(whole) && scanner->depth < MAX_DEPTH) {
		read_nested(scanner, whole);
		command->matters = true;
	} else if (length && text[length] == '=' &&
		   (!command->has_program || command->takes_assignments)) {
		assign(scanner, command, text, is_exact);
	} else if (length && !text[length] && command->takes_name) {
		command->name = import_keep(import, cli_format("%s", text));
		command->takes_name = false;
	} else {
		read_other_word(scanner, command, whole);
	}
}

static void read_fields(struct scanner *scanner, struct command_state *command, struct word *word)
{
	char *rest;

	if (!word->splits || !word->is_exact || command->takes_commands) {
		read_word(scanner, command, word->text, word->is_exact);
		return;
	}
	for (char *text = word->text; (text = strtok_r(text, " \t\n", &rest)); text = NULL)
		read_word(scanner, command, text, true);
}

bool commands_read(struct scanner *scanner, bool is_list_of_assignments)
{
	bool has_other = false;
	enum token token;

	do {
		struct command_state command = { .takes_assignments = is_list_of_assignments };
		struct word word;
		bool has_words = false;

		while ((token = scanner_next(scanner, &word)) == TOKEN_WORD) {
			read_fields(scanner, &command, &word);
			free(word.text);
			has_words = true;
		}
		if (command.name)
			commands_note_mention(scanner->import, &scanner->import->at, command.name);
		has_other |= has_words && !command.matters;
	} while (token != TOKEN_END);
	return has_other;
}
