/*
 * What the importer's files share. Every input is read first, into VMA's own terms, since a
 * variable in the last file can decide which rules of the first one count.
 */
#pragma once

#include "../cli.h"
#include "config/address.h"
#include "config/rule.h"
#include "import.h"

/* Where something was written, and how. */
struct place {
	const struct import_file *file; /* NULL for the environment */
	unsigned int line;
	const char *text;
};

enum remark_kind {
	REMARK_NO_EQUIVALENT,
	REMARK_LEFT_OUT,
	REMARK_NOTE, /* the one kind that is not counted on stderr */
	REMARK_KINDS
};

/* An assignment to any variable, since a script may build VMA's from others. */
struct variable {
	const char *name, *value;
	struct place place;
	bool is_exact;	   /* its value does not depend on what only a run would tell */
	bool is_expanded;  /* a later word has used it */
	bool is_from_unit; /* by systemd's Environment= */
};

/* An application-id statement. Rules before the first one are in "* *". */
struct section {
	const char *program, *id;
	struct place place;
};

enum vma_role {
	VMA_TCP_SERVER,
	VMA_TCP_CLIENT,
	VMA_UDP_RECEIVER,
	VMA_UDP_SENDER,
	VMA_UDP_CONNECT
};

struct vma_end {
	bool has_subnet;
	struct subnet subnet;
	struct port_range ports;
};

#define ANY_END ((struct vma_end){ .ports = { 1, UINT16_MAX } })

/* A use statement. */
struct vma_rule {
	enum vma_role role;
	bool is_os;
	struct vma_end local, remote;
	size_t section;
	struct place place;
};

struct import {
	const struct import_file *files;
	bool *is_read; /* for each file */
	size_t file_count;
	struct place at; /* what is being read */
	unsigned int mistakes;
	size_t expanded; /* bytes that variables have been replaced with */

	struct variable *variables;
	struct section *sections;
	struct vma_rule *rules;
	struct remark *remarks;
	char **strings;
	size_t variable_count, section_count, rule_count, remark_count, string_count;
	/* The index of the current section plus one, or 0 at the start of a file. */
	size_t open_section;
	bool has_settings; /* some statement or variable of VMA's has been seen */
};

static inline bool word_is(const char *word, const char *keyword)
{
	return word && option_names_equal(word, keyword);
}

static inline bool import_has_given_up(const struct import *import)
{
	return import->mistakes >= MAX_MISTAKES_SHOWN;
}

/* remarks.c */
/* Takes a string from malloc, which then lasts as long as the import. */
char *import_keep(struct import *import, char *string);
/* Reports a mistake at import->at. Returns false. */
bool import_complain(struct import *import, const char *format, ...)
	__attribute__((format(printf, 2, 3)));
void import_remark(struct import *import, enum remark_kind kind, const struct place *place,
		   const char *format, ...) __attribute__((format(printf, 4, 5)));
/* For a setting that names a further file. Returns it if it is one of the inputs, or else NULL. */
const struct import_file *import_remark_on_file(struct import *import, const struct place *place,
						const char *path);
const char *place_name(struct import *import, const struct place *place);
/* "line 3: its text", safe for a comment. */
void place_print(FILE *out, struct import *import, const struct place *place);
void remarks_print(FILE *out, struct import *import);
void remarks_warn(const struct import *import);

/* lines.c: reads one of the inputs, of any kind, unless that has been done. */
void lines_read(struct import *import, const struct import_file *file);

/* statements.c: a line of libvma.conf, without its comment. */
void statement_read(struct import *import, const char *line);
/* Whether it is meant as one. `is_wary` is for a file that surely holds other things. */
bool statement_is_meant(const char *line, bool is_wary);

/* commands.c */
struct scanner;
/* Reads up to the end of a line. Returns whether a command there had nothing of VMA's. */
bool commands_read(struct scanner *scanner, bool is_list_of_assignments);
/* Remarks on text that names a variable of VMA's in a way that was not understood. */
void commands_note_mention(struct import *import, const struct place *place, const char *text);

/* variables.c */
/* What follows VMA_ or XLIO_, or NULL. */
const char *variable_suffix(const char *name);
/* The length of the variable's name that the text starts with. */
size_t variable_name_length(const char *text);
void variable_assign(struct import *import, const struct variable *variable);
struct variable *variable_find(const struct import *import, const char *name, size_t length);
/* The last of VMA_suffix and XLIO_suffix that was set. */
const struct variable *variable_of_vma(const struct import *import, const char *suffix);
/* For an empty Environment=. */
void variables_clear_unit(struct import *import);

/* convert.c and rules.c: the result. */
void convert_variables(FILE *out, struct import *import);
void convert_rules(FILE *out, struct import *import);
