/* What the importer tells the user: mistakes on stderr, and the rest in comments. */
#include <stdlib.h>
#include <string.h>

#include "../output.h"
#include "internal.h"

#define MAX_QUOTED 200

struct remark {
	enum remark_kind kind;
	struct place place;
	const char *why;
	size_t sequence;
};

static const struct {
	const char *heading, *of_one, *of_many;
} kinds[REMARK_KINDS] = {
	[REMARK_NO_EQUIVALENT] = { "These have no equivalent", "has no equivalent",
				   "have no equivalent" },
	[REMARK_LEFT_OUT] = { "These were left out", "was left out", "were left out" },
	[REMARK_NOTE] = { "Notes", NULL, NULL },
};

char *import_keep(struct import *import, char *string)
{
	return *APPEND(import->strings, import->string_count) = string;
}

bool import_complain(struct import *import, const char *format, ...)
{
	const struct place *at = &import->at;
	struct message text = { 0 };
	va_list arguments;

	if (at->file)
		message_add(&text, "%s:%u: ", at->file->path, at->line);
	va_start(arguments, format);
	message_add_list(&text, format, arguments);
	va_end(arguments);
	if (import->mistakes++ < MAX_MISTAKES_SHOWN)
		cli_warn("%s", text.text);
	return false;
}

void import_remark(struct import *import, enum remark_kind kind, const struct place *place,
		   const char *format, ...)
{
	struct remark remark = { kind, *place, NULL, import->remark_count };
	struct message why = { 0 };
	va_list arguments;

	va_start(arguments, format);
	message_add_list(&why, format, arguments);
	va_end(arguments);
	remark.why = import_keep(import, cli_format("%s", why.text));
	*APPEND(import->remarks, import->remark_count) = remark;
}

const struct import_file *import_remark_on_file(struct import *import, const struct place *place,
						const char *path)
{
	/* By its last part, since people import copies from another host. */
	for (size_t i = 0; i < import->file_count; i++) {
		if (strcmp(basename(import->files[i].path), basename(path)) == 0) {
			import_remark(import, REMARK_NOTE, place, "taken to be %s",
				      import->files[i].path);
			return &import->files[i];
		}
	}
	import_remark(import, REMARK_LEFT_OUT, place,
		      "import that file too, by naming both in one command");
	return NULL;
}

const char *place_name(struct import *import, const struct place *place)
{
	if (!place->file)
		return "environment";
	return import_keep(import, import->file_count > 1
					   ? cli_format("%s:%u", place->file->path, place->line)
					   : cli_format("line %u", place->line));
}

void place_print(FILE *out, struct import *import, const struct place *place)
{
	char *text = cli_format("%s: %.*s%s", place_name(import, place), MAX_QUOTED, place->text,
				strlen(place->text) > MAX_QUOTED ? "..." : "");

	print_plain(out, text);
	free(text);
}

static int compare_remarks(const void *first, const void *second)
{
	const struct remark *a = first, *b = second;

	if (a->kind != b->kind)
		return a->kind < b->kind ? -1 : 1;
	if (a->place.file != b->place.file)
		return a->place.file && (!b->place.file || a->place.file < b->place.file) ? -1 : 1;
	if (a->place.line != b->place.line)
		return a->place.line < b->place.line ? -1 : 1;
	return (a->sequence > b->sequence) - (a->sequence < b->sequence);
}

void remarks_print(FILE *out, struct import *import)
{
	if (import->remark_count)
		qsort(import->remarks, import->remark_count, sizeof(*import->remarks),
		      compare_remarks);
	for (size_t i = 0; i < import->remark_count; i++) {
		const struct remark *remark = &import->remarks[i];

		if (!i || remark[-1].kind != remark->kind)
			fprintf(out, "\n# %s:\n", kinds[remark->kind].heading);
		fputs("#   ", out);
		place_print(out, import, &remark->place);
		fputs("\n#     ", out);
		print_plain(out, remark->why);
		fputc('\n', out);
	}
}

void remarks_warn(const struct import *import)
{
	size_t counts[REMARK_KINDS] = { 0 };

	for (size_t i = 0; i < import->remark_count; i++)
		counts[import->remarks[i].kind]++;
	for (enum remark_kind kind = 0; kind < REMARK_NOTE; kind++)
		if (counts[kind])
			cli_warn("%zu setting%s %s; see the end of the output", counts[kind],
				 counts[kind] == 1 ? "" : "s",
				 counts[kind] == 1 ? kinds[kind].of_one : kinds[kind].of_many);
	if (!import->has_settings && !counts[REMARK_LEFT_OUT])
		cli_warn("found nothing of VMA's or XLIO's to import");
}
