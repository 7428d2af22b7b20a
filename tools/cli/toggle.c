/* shunt disable, shunt enable and shunt stat --delays: one word in the process's statistics. */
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

static int set_switch(int pid, enum stats_switch which, bool is_on)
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
	if (is_on)
		published.header->switches |= which;
	else
		published.header->switches &= ~(uint32_t)which;
	if (is_on && which == STATS_DISABLED)
		explain_exceptions(pid, &published);
	published_close(&published);
	return EXIT_OK;
}

int toggle_processes(char **words, int count, enum stats_switch which, bool is_on)
{
	int status = EXIT_OK;

	if (!count)
		cli_usage_error("name a process by its id");
	for (int i = 0; i < count; i++)
		cli_pid(words[i]);
	for (int i = 0; i < count; i++)
		status |= set_switch(cli_pid(words[i]), which, is_on);
	return status;
}

static int toggle_main(int argc, char **argv)
{
	static const struct option flags[] = { HELP_FLAG, { 0 } };

	cli_next_flag(argc, argv, flags, false);
	return toggle_processes(argv + optind, argc - optind, STATS_DISABLED,
				current_command == &disable_command);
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
