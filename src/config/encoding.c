#include <iconv.h>
#include <stdlib.h>
#include <string.h>

#include "config/file.h"
#include "config/tidy.h"

/* What editors and word processors put in place of plain characters. */
static const struct replacement {
	const char *from, *to;
} replacements[] = {
	{ "\r\r\n", "\n" },	  { "\r\n", "\n" },	   { "\r", "\n" },
	{ UTF8_BOM, "" },	  { "\x1a", "" }, /* DOS end of file */
	{ "\xc2\xa0", " " },			  /* no-break space */
	{ "\xe2\x80\xaf", " " },		  /* narrow no-break space */
	{ "\xe2\x80\x8b", "" },			  /* zero-width space */
	{ "\xe2\x80\x93", "-" },		  /* en dash */
	{ "\xe2\x80\x98", "'" },  { "\xe2\x80\x99", "'" }, { "\xe2\x80\x9c", "\"" },
	{ "\xe2\x80\x9d", "\"" },
};

/* What is not a character, such as half a surrogate pair, is left out. */
static size_t from_utf16(char *out, size_t room, const char *in, size_t size)
{
	iconv_t converter = iconv_open("UTF-8//IGNORE", "UTF-16");
	char *end = out;

	if ((intptr_t)converter == -1)
		return SIZE_MAX;
	iconv(converter, (char **)&in, &size, &end, &room);
	iconv_close(converter);
	return (size_t)(end - out);
}

static const struct replacement *find_replacement(const char *in)
{
	for (size_t i = 0; (*in < ' ' || *in > '~') && i < ARRAY_SIZE(replacements); i++)
		if (strncmp(in, replacements[i].from, strlen(replacements[i].from)) == 0)
			return &replacements[i];
	return NULL;
}

bool tidy_replaces(const char *character)
{
	return find_replacement(character) != NULL;
}

/* Returns how much of `in` it took. The result is never longer. */
static size_t put_plain(char **out, const char *in)
{
	const struct replacement *replacement = find_replacement(in);

	if (!replacement) {
		*(*out)++ = *in;
		return 1;
	}
	*out = mempcpy(*out, replacement->to, strlen(replacement->to));
	return strlen(replacement->from);
}

char *tidy_encoding(const char *text, size_t size, struct message *why)
{
	const bool utf16 =
		size >= 2 && (memcmp(text, "\xff\xfe", 2) == 0 || memcmp(text, "\xfe\xff", 2) == 0);
	char *result = calloc(2 * size + 1, 1), *out = result;

	if (!result) {
		message_add(why, "out of memory");
		return NULL;
	}
	if (utf16)
		size = from_utf16(result, 2 * size, text, size);
	else
		memcpy(result, text, size);
	if (strlen(result) != size) {
		message_add(why, "this is not a text file; save it as UTF-8");
		free(result);
		return NULL;
	}
	for (const char *in = result; *in;)
		in += put_plain(&out, in);
	*out = '\0';
	return result;
}
