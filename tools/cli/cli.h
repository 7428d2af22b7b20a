/* What the commands share: their entry points, messages, flags and settings. */
#pragma once

#include <getopt.h>
#include <stdio.h>

#include "config/settings.h"
#include "stats/reason.h"

enum {
	EXIT_OK,
	EXIT_PROBLEM,
	EXIT_USAGE /* or a mistake in the settings */
};

struct command {
	const char *name, *summary;
	/* argv[0] is the command's name. Returns the exit status. */
	int (*main)(int argc, char **argv);
	const char *help;
	/* Prints the part of the help that is generated. May be NULL. */
	void (*more_help)(void);
};

extern const struct command run_command, stat_command, config_command, doctor_command,
	bench_command, capture_command, keygen_command, disable_command, enable_command;

/* The one that is running. */
extern const struct command *current_command;

/* A line on stderr, after "shunt: ". */
void cli_warn(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void cli_fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
_Noreturn void cli_usage_error(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void cli_help(void);
/* Exits with the status, or with EXIT_PROBLEM if the output could not be written. */
_Noreturn void cli_exit(int status);

/* These exit when memory runs out. */
char *cli_format(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));
void cli_export(const char *name, const char *value);
/* A stream into memory. Once it is closed, *text is from malloc. */
FILE *cli_open_text(char **text, size_t *size) __attribute__((returns_nonnull));
void cli_close_text(FILE *stream);
/* As calloc. */
void *cli_allocate(size_t count, size_t item_size) __attribute__((returns_nonnull));
/* Adds a zeroed item to an array from malloc, which it returns. */
void *cli_grow(void *items, size_t *count, size_t item_size) __attribute__((returns_nonnull));
#define APPEND(items, count) \
	((items) = cli_grow(items, &(count), sizeof(*(items))), &(items)[(count)-1])

#define HELP_FLAG                              \
	{                                      \
		"help", no_argument, NULL, 'h' \
	}
/* getopt_long that deals with --help and with mistakes. `in_order` stops at the first operand. */
int cli_next_flag(int argc, char **argv, const struct option *flags, bool in_order);
/* Reads a flag's value with the units and checks of an option. */
uint64_t cli_value(const struct option_spec *spec, const char *text);
int cli_pid(const char *text);

/* REASON_COUNT for a name that this version does not know. */
enum reason reason_named(const char *name);

#define SETTINGS_FLAGS                                                                           \
	{ "config", required_argument, NULL, 'c' }, { "profile", required_argument, NULL, 'p' }, \
	{                                                                                        \
		"set", required_argument, NULL, 's'                                              \
	}
#define SETTINGS_FLAGS_HELP                                                    \
	"  -c, --config FILE      read this configuration file\n"              \
	"  -p, --profile NAME     default, latency, throughput or efficient\n" \
	"  -s, --set NAME=VALUE   set one option; shunt config --help lists them\n"

#define MAX_MISTAKES_SHOWN 20

/* The settings of this run. Mistakes go to stderr unless `report` is changed. */
extern struct settings cli_settings;
/* Takes one of SETTINGS_FLAGS. */
void cli_settings_flag(int flag, const char *value);
/* Reads the file and the variables, under the flags. Returns whether all was well. */
bool cli_settings_load(void);
/* Puts the flags and the file's name in the environment, for the library to find. */
void cli_settings_export(void);
/* The same, with these rules in place of the file's. */
void cli_settings_export_with_rules(const char *rules);

#define LIBRARY_NAME "libshunt.so"

/* Its full name, from malloc. NULL, with the cause in `why`, if it cannot be used. */
char *library_find(struct message *why);
/* Puts the library in LD_PRELOAD, and keeps what is there. */
void library_preload(const char *library);
