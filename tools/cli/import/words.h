/*
 * Splits a command line into words as a shell or systemd would, but runs nothing. Not wordexp(),
 * which knows no separators or comments, and would use this process's variables and files.
 */
#pragma once

#include "internal.h"

struct scanner {
	struct import *import;
	const char *in;
	/* import->at.line is that of `counted`. NULL if the text has no lines of its own. */
	const char *counted;
	bool is_unit; /* systemd's syntax: % in place of $, and no operators or comments */
	bool has_given_up;
	unsigned int depth;
	const char *terminator; /* of a here-document that starts on the next line */
};

enum token {
	TOKEN_WORD,
	TOKEN_SEPARATOR, /* between two commands */
	TOKEN_END	 /* of the line */
};

struct word {
	char *text;    /* from malloc, without its quotes */
	bool is_exact; /* or else it holds an expansion that only a run could make, as written */
	bool splits;   /* it is an unquoted expansion, so its spaces separate words */
};

#define MAX_DEPTH 16

enum token scanner_next(struct scanner *scanner, struct word *word);
/* Brings import->at.line up to date. */
void scanner_count_lines(struct scanner *scanner);
