#include "launch.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../cli.h"
#include "../describe.h"

void launch_prepare(void)
{
	struct message why = { 0 };
	char *library = library_find(&why);

	if (!library)
		cli_fail(EXIT_PROBLEM, "%s", why.text);
	cli_settings_export();
	library_preload(library);
	free(library);
	/* If it were inherited as ignored, a worker's pid could be reused before the kill. */
	signal(SIGCHLD, SIG_DFL);
}

/* library_preload() has put it last. */
static void drop_preload(void)
{
	const char *all = getenv("LD_PRELOAD"), *last = all ? strrchr(all, ':') : NULL;

	if (last)
		cli_export("LD_PRELOAD", cli_format("%.*s", (int)(last - all), all));
	else
		unsetenv("LD_PRELOAD");
}

/* The settings in force, with one rule in place of theirs. */
static void omit_kernel_copies(void)
{
	const int file = memfd_create("shunt-bench", 0), output = dup(STDOUT_FILENO);

	if (dup2(file, STDOUT_FILENO) < 0)
		cli_fail(EXIT_PROBLEM, "cannot start a worker: %s", strerror(errno));
	describe_options(&cli_settings);
	puts("rules = ({ address = \"" FEED_GROUP "\"; mirror = false; });");
	fflush(stdout);
	dup2(output, STDOUT_FILENO);
	cli_export(CONFIG_VARIABLE, cli_format("/proc/self/fd/%d", file));
}

/* In a folder of its own, which the worker removes. */
static void record_everything(void)
{
	const char *parent = cli_settings.values.capture.directory;
	char *folder = cli_format("%s/shunt-bench-XXXXXX", parent ? parent : "/dev/shm");

	if (!mkdtemp(folder))
		cli_fail(EXIT_PROBLEM, "cannot make %s: %s", folder, strerror(errno));
	cli_export(RECORDING_VARIABLE, folder);
	cli_export("SHUNT_RECORD", "true");
	free(folder);
}

static _Noreturn void become_worker(const struct orders *orders, int channel, pid_t parent)
{
	if (orders->veth && veth_enter(orders->veth, orders->is_server))
		cli_fail(EXIT_PROBLEM, "cannot enter a namespace: %s", strerror(errno));
	if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent)
		_exit(EXIT_PROBLEM);
	fcntl(channel, F_SETFD, 0);
	cli_export(WORKER_VARIABLE, cli_format("%d", channel));
	if (!orders_want_shunt(orders))
		drop_preload();
	else if (orders->trial.test == TEST_FANOUT)
		omit_kernel_copies();
	else if (orders->trial.side == SIDE_RECORDED && !orders->is_server)
		record_everything();
	execl("/proc/self/exe", "shunt", "bench", NULL);
	cli_fail(EXIT_PROBLEM, "cannot start a worker: %s", strerror(errno));
}

struct child child_start(const struct orders *orders)
{
	const pid_t parent = getpid();
	struct child child;
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
		cli_fail(EXIT_PROBLEM, "cannot start a worker: %s", strerror(errno));
	fflush(stdout);
	child = (struct child){ fork(), ends[0] };
	if (child.pid < 0)
		cli_fail(EXIT_PROBLEM, "cannot start a worker: %s", strerror(errno));
	if (!child.pid)
		become_worker(orders, ends[1], parent);
	close(ends[1]);
	/* If it has died already, reading its outcome will tell. */
	bytes_send(child.channel, orders, sizeof(*orders));
	return child;
}

static int reap(struct child *child)
{
	int status = 0;

	kill(child->pid, SIGKILL);
	waitpid(child->pid, &status, 0);
	close(child->channel);
	*child = (struct child){ .channel = -1 };
	return status;
}

void child_receive(struct child *child, struct outcome *outcome, uint64_t deadline)
{
	const int error = outcome_receive(child->channel, outcome, deadline);
	char *failure = outcome->failure;
	int status;

	if (!error)
		return;
	status = reap(child);
	*outcome = (struct outcome){ .stage = STAGE_FAILED };
	if (error != -ECONNRESET)
		snprintf(failure, sizeof(outcome->failure), "%s", channel_error(error));
	else if (WIFSIGNALED(status))
		snprintf(failure, sizeof(outcome->failure), "it died: %s",
			 strsignal(WTERMSIG(status)));
	else
		snprintf(failure, sizeof(outcome->failure), "it exited with status %d",
			 WEXITSTATUS(status));
}

void child_stop(struct child *child)
{
	if (child->pid)
		reap(child);
}
