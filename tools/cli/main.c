/* The shunt command: picks a subcommand. */
#include <stdlib.h>
#include <string.h>

#include "build-config.h"
#include "cli.h"

static const struct command *const commands[] = {
	&run_command,	 &stat_command,	  &capture_command, &doctor_command, &bench_command,
	&config_command, &keygen_command, &disable_command, &enable_command,
};

static void print_help(FILE *stream)
{
	fputs("Usage: shunt COMMAND [ARGUMENT...]\n\n"
	      "Runs unmodified socket programs over RDMA and shared memory.\n\nCommands:\n",
	      stream);
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		fprintf(stream, "  %-8s  %s\n", commands[i]->name, commands[i]->summary);
	fputs("\nEach command has --help. shunt --version prints the version.\n", stream);
}

static const struct command *find_command(const char *name)
{
	struct nearest nearest = { .wanted = name };

	for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
		if (strcmp(commands[i]->name, name) == 0)
			return commands[i];
		nearest_consider(&nearest, commands[i]->name);
	}
	if (name[0] == '-')
		cli_usage_error("flags go after the command, as in shunt run %s ...", name);
	cli_usage_error("unknown command \"%s\"; the nearest is \"%s\"", name, nearest.best);
}

static bool is_help(const char *word)
{
	return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0;
}

int main(int argc, char **argv)
{
	if (argc < 2) {
		print_help(stderr);
		return EXIT_USAGE;
	}
	if (strcmp(argv[1], "--version") == 0 || strcmp(argv[1], "-V") == 0) {
		puts(PACKAGE_STRING);
		cli_exit(EXIT_OK);
	}
	if (is_help(argv[1]) && argc == 2) {
		print_help(stdout);
		cli_exit(EXIT_OK);
	}
	current_command = find_command(argv[is_help(argv[1]) ? 2 : 1]);
	if (is_help(argv[1]))
		cli_help();
	cli_exit(current_command->main(argc - 1, argv + 1));
}
