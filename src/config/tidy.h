/*
 * Turns a file as people save it into text that libconfig reads safely, line for line. Every value
 * comes out quoted, since libconfig knows no units and wraps large numbers in silence.
 */
#pragma once

#include "config/text.h"

/*
 * libconfig allows no dot in a name, no name twice and none like "true". So if rdma.peers is the
 * third member of its group, it is handed over as *3*rdma*peers.
 */
#define TIDY_DOT '*'

struct tidied {
	char *text; /* from malloc; empty if the file has only comments */
	size_t tokens;
	/* Of a mistake. */
	unsigned int line;
	struct message why;
};

bool tidy_text(struct tidied *result, const char *text, size_t size);

/*
 * The text as UTF-8 with plain newlines and spaces, straight quotes and no byte-order mark, from
 * malloc. NULL if it is not text.
 */
char *tidy_encoding(const char *text, size_t size, struct message *why);
/* Whether that would change the character, which a string must then have as an escape. */
bool tidy_replaces(const char *character);
