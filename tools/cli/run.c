/* shunt run: checks the settings, preloads the library and becomes the program. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "build-config.h"
#include "cli.h"
#include "device.h"
#include "program.h"

/* As the shell has them. */
#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127

static void warn_of_idle_device(const struct config *values)
{
#ifdef HAVE_RDMA
	struct listing devices;

	if (config_enables_rdma(values) || values->policy.path == ALLOW_KERNEL ||
	    values->policy.path == ALLOW_SHM)
		return;
	devices = listing_read(DEVICES_FOLDER);
	if (devices.count)
		cli_warn("warning: RDMA device %s is present but not enabled; set rdma.peers to "
			 "use it, or path to shm to silence this",
			 devices.entries[0]->d_name);
	listing_free(&devices);
#else
	(void)values;
#endif
}

static int run_main(int argc, char **argv)
{
	static const struct option flags[] = { SETTINGS_FLAGS, HELP_FLAG, { 0 } };
	struct message why = { 0 };
	struct program program;
	char *library;
	int flag, error;

	while ((flag = cli_next_flag(argc, argv, flags, true)) != -1)
		cli_settings_flag(flag, optarg);
	if (optind == argc)
		cli_usage_error("name the program to run");
	if (!cli_settings_load())
		return EXIT_USAGE;
	library = library_find(&why);
	if (!library)
		cli_fail(EXIT_CANNOT_RUN, "%s", why.text);
	program = program_examine(argv[optind]);
	if (program.obstacle)
		cli_warn("warning: %s %s; its sockets stay on the kernel", argv[optind],
			 program.obstacle);
	else if (!cli_settings.values.sandbox.trust_inherited && proc_is_confined(getpid()))
		cli_warn("warning: a seccomp filter is in force, so sockets stay on the kernel; "
			 "see sandbox.trust_inherited");
	else
		warn_of_idle_device(&cli_settings.values);
	cli_settings_export();
	library_preload(library);
	free(library);
	execvp(argv[optind], argv + optind);
	error = errno;
	cli_fail(error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN, "cannot run %s: %s",
		 argv[optind], strerror(error));
}

const struct command run_command = {
	.name = "run",
	.summary = "run a program under Shunt",
	.main = run_main,
	.help = "Usage: shunt run [FLAG...] [--] PROGRAM [ARGUMENT...]\n\n"
		"Runs the program, and those it starts, with libshunt.so "
		"preloaded.\n\n" SETTINGS_FLAGS_HELP
		"\nThe exit status is the program's own. Otherwise it is 2 for a mistake in the "
		"flags\n"
		"or settings, 126 if the program cannot be run, and 127 if it is not found.\n",
};
