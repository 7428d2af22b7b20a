#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../output.h"
#include "internal.h"

static void read_environment(struct import *import, char *const *environment)
{
	import->at = (struct place){ 0 };
	for (; *environment; environment++) {
		const char *entry = *environment, *equals = strchr(entry, '=');
		struct variable variable = { .place.text = entry, .is_exact = true };

		if (!equals || !variable_suffix(entry))
			continue;
		variable.name =
			import_keep(import, cli_format("%.*s", (int)(equals - entry), entry));
		variable.value = text_trim(import_keep(import, cli_format("%s", equals + 1)));
		variable_assign(import, &variable);
	}
}

static void print_result(FILE *out, struct import *import)
{
	fputs("# Imported from ", out);
	for (size_t i = 0; i < import->file_count; i++) {
		fputs(i ? ", " : "", out);
		print_plain(out, import->files[i].path);
	}
	fputs("\n# Both ends of a connection must run Shunt. Between hosts, set rdma.peers too.\n",
	      out);
	convert_variables(out, import);
	convert_rules(out, import);
	remarks_print(out, import);
}

static void deliver(FILE *out, struct import *import)
{
	size_t size;
	char *result;
	FILE *stream = cli_open_text(&result, &size);

	print_result(stream, import);
	cli_close_text(stream);
	import->at = (struct place){ 0 };
	if (size > MAX_CONFIG_FILE_SIZE)
		import_complain(import, "the result would be larger than a settings file may be");
	if (!import->mistakes) {
		fputs(result, out);
		remarks_warn(import);
	}
	free(result);
}

int import_vma_files(FILE *out, const struct import_file *files, size_t count,
		     char *const *environment)
{
	struct import import = { .files = files };

	while (import.file_count < count)
		*APPEND(import.is_read, import.file_count) = false;
	for (size_t i = 0; i < count; i++)
		lines_read(&import, &files[i]);
	read_environment(&import, environment);
	if (!import.mistakes)
		deliver(out, &import);
	while (import.string_count)
		free(import.strings[--import.string_count]);
	free(import.strings);
	free(import.is_read);
	free(import.remarks);
	free(import.rules);
	free(import.sections);
	free(import.variables);
	return import.mistakes ? EXIT_USAGE : EXIT_OK;
}

int import_vma(char *const *paths)
{
	struct import_file *files = NULL;
	size_t count = 0;
	int status;

	if (!*paths)
		cli_usage_error("name the libvma.conf, script or unit to import");
	for (; *paths; paths++) {
		struct import_file *file = APPEND(files, count);
		struct message why = { 0 };

		file->path = *paths;
		if (file_read(&file->contents, file->path, MAX_CONFIG_FILE_SIZE, &why))
			cli_fail(EXIT_USAGE, "%s: %s", file->path, why.text);
	}
	status = import_vma_files(stdout, files, count, environ);
	while (count)
		free(files[--count].contents.data);
	free(files);
	return status;
}
