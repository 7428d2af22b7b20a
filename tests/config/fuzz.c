/* A libFuzzer target for what reads users' text: the file, the key, each option and VMA's files. */
#include <stdlib.h>
#include <string.h>

#include "../tools/cli/cli.h"
#include "../tools/cli/import/import.h"
#include "config/key.h"
#include "config/settings.h"
#include "config/tidy.h"
#include "config/value.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Whatever a value is read as, its printed form must be read as the same. */
static void check_round_trip(const struct option_spec *option, const char *text)
{
	struct config first = { 0 }, second = { 0 };
	struct message why = { 0 }, printed, again;

	if (value_parse(option, &first, text, "/", &why) && value_count(option, &first) &&
	    option->kind != OPTION_FILE) {
		const char *form = value_item(option, &first, 0, &printed);

		if (!value_parse(option, &second, form, "/", &why) ||
		    strcmp(form, value_item(option, &second, 0, &again)) != 0)
			abort();
	}
	value_clear(option, &first);
	value_clear(option, &second);
}

static void refuse_bare_syntax_error(const struct settings *settings, const char *mistake)
{
	const char *cause = strchr(mistake, ' ');

	(void)settings;
	if (cause && strcmp(cause, " syntax error") == 0)
		abort();
}

/* What is imported must load. A value from the environment must be read back as it was. */
static void check_import(const uint8_t *data, size_t size, const char *text)
{
	const struct import_file file = { text, { .data = (char *)data, .size = size } };
	char *environment[] = { cli_format("VMA_LOG_FILE=/%.1000s.", text), NULL }, *result;
	const char *log_file = strchr(environment[0], '/');
	struct settings settings = { .file = strdup("/f") };
	FILE *out = cli_open_text(&result, &size);
	const int status = import_vma_files(out, &file, 1, environment);
	const char *pid = strstr(log_file, "%d");

	cli_close_text(out);
	settings_read_text(&settings, result, size);
	if (status ? size != 0
		   : settings.mistakes || (!pid && strcmp(settings.values.log.file, log_file) != 0))
		abort();
	settings_free(&settings);
	free(result);
	free(environment[0]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct settings settings = { .file = strdup("/f"), .report = refuse_bare_syntax_error };
	char *text = strndup((const char *)data, size);
	uint8_t key[KEY_SIZE];

	/* Not settings_finish(), which would open whatever file the input names as its key. */
	settings_read_text(&settings, (const char *)data, size);
	settings_free(&settings);
	key_parse((const char *)data, size, key);
	option_for_each(option, config_options)
		check_round_trip(option, text);
	check_import(data, size, text);
	free(text);
	return 0;
}
