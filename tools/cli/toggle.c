/* shunt disable and shunt enable: one word in the process's statistics. */
#include "cli.h"
#include "published.h"

static void explain_exceptions(int pid, const struct published *published)
{
	for (size_t i = 0; i < published->slot_count; i++) {
		const struct socket_stats *record = &published->slots[i].live;

		if (load_relaxed(&record->protocol) && load_relaxed(&record->has_no_mirror))
			cli_warn("process %d: fd %d stays on RDMA for a group whose rule has "
				 "mirror = false, "
				 "since the kernel would bring it nothing",
				 pid, load_relaxed(&record->fd));
	}
}

static int set_disabled(int pid, bool disabled)
{
	struct descriptors descriptors;
	struct published published;
	int error = descriptors_read(&descriptors, pid);

	if (!error)
		error = published_open(&published, pid, &descriptors, true);
	descriptors_free(&descriptors);
	if (error) {
		published_explain(pid, error);
		return EXIT_PROBLEM;
	}
	store_relaxed(&published.header->disabled, disabled);
	if (disabled)
		explain_exceptions(pid, &published);
	published_close(&published);
	return EXIT_OK;
}

static int toggle_main(int argc, char **argv)
{
	static const struct option flags[] = { HELP_FLAG, { 0 } };
	int status = EXIT_OK;

	cli_next_flag(argc, argv, flags, false);
	if (optind == argc)
		cli_usage_error("name a process by its id");
	for (int i = optind; i < argc; i++)
		cli_pid(argv[i]);
	for (int i = optind; i < argc; i++)
		status |= set_disabled(cli_pid(argv[i]), current_command == &disable_command);
	return status;
}

#define STATUS_HELP "\nThe exit status is 1 if some process could not be changed.\n"

const struct command disable_command = {
	.name = "disable",
	.summary = "move a running process's sockets to the kernel",
	.main = toggle_main,
	.help = "Usage: shunt disable PID...\n\n"
		"Moves the processes' sockets to the kernel, where tcpdump sees them, and keeps\n"
		"new ones there. No byte is lost. A connection moves when it is next used.\n"
		"Children forked from now on start disabled; name those already "
		"running.\n" STATUS_HELP,
};

const struct command enable_command = {
	.name = "enable",
	.summary = "let a disabled process use the fast paths again",
	.main = toggle_main,
	.help = "Usage: shunt enable PID...\n\n"
		"Undoes shunt disable. Connections upgrade again as they are used.\n" STATUS_HELP,
};
