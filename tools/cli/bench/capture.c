/*
 * What a capture adds to a call. One thread has both ends, which leaves the other CPU to the
 * command. It pauses after each burst for the command to catch up, since a missed call would be a
 * cheap one.
 */
#include <dirent.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../cli.h"
#include "talk.h"

#define BURST_BYTES (128 * KIB)
#define PAUSE_MICROSECONDS 4000

struct command_run {
	pid_t pid;
	FILE *errors;
};

static _Noreturn void become_command(const struct orders *orders, pid_t parent, int errors)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET((size_t)orders->other_cpu, &cpus);
	sched_setaffinity(0, sizeof(cpus), &cpus);
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	dup2(errors, STDERR_FILENO);
	unsetenv("LD_PRELOAD");
	execl("/proc/self/exe", "shunt", "capture", "-w", "/dev/null", cli_format("%d", parent),
	      NULL);
	_exit(EXIT_PROBLEM);
}

/* Before there is a socket for it to inherit. */
static struct command_run start_command(const struct orders *orders)
{
	const pid_t parent = getpid();
	struct command_run run;
	char line[200] = "";
	int ends[2];

	/* Yama would let only an ancestor. */
	prctl(PR_SET_PTRACER, parent);
	worker_check(pipe2(ends, O_CLOEXEC), "make a pipe");
	run.pid = worker_check(fork(), "start shunt capture");
	if (!run.pid)
		become_command(orders, parent, ends[1]);
	close(ends[1]);
	run.errors = fdopen(ends[0], "r");
	if (!run.errors || !fgets(line, sizeof(line), run.errors) || !strstr(line, "capturing"))
		worker_fail("shunt capture did not start: %s", text_trim(line));
	return run;
}

/* Returns whether it missed nothing. */
static bool stop_command(const struct command_run *run)
{
	int status = -1;

	kill(run->pid, SIGINT);
	waitpid(run->pid, &status, 0);
	fclose(run->errors);
	return !status;
}

/* The file in use stays mapped. */
static void delete_recording(bool with_folder)
{
	const char *path = getenv(RECORDING_VARIABLE);
	DIR *folder = path ? opendir(path) : NULL;

	for (const struct dirent *entry; folder && (entry = readdir(folder));)
		unlinkat(dirfd(folder), entry->d_name, 0);
	if (folder)
		closedir(folder);
	if (folder && with_folder)
		rmdir(path);
}

static void connect_ends(struct worker *worker, struct talk *sender, struct talk *reader)
{
	const enum protocol protocol = (enum protocol)worker->orders.trial.protocol;
	const int bound = talk_bind(worker, protocol);

	worker->orders.ports[protocol] = (uint16_t)worker->outcome.ports[protocol];
	sender->fd = talk_dial(&worker->orders, protocol);
	reader->fd = protocol == PROTOCOL_TCP ? talk_accept(&worker->orders, bound) : bound;
}

static void burst(struct worker *worker, const struct talk *sender, const struct talk *reader)
{
	const uint64_t count = max_u64(BURST_BYTES / sender->size, 1), start = clock_now();

	for (uint64_t number = 1; number <= count; number++) {
		talk_send(sender, number);
		if (talk_receive(reader) != number)
			worker_fail("a message differs from what was sent");
	}
	/* What is reported is half of a sample. */
	histogram_add(&worker->histogram, (clock_now() - start + count / 2) / count);
	worker->outcome.sent += count;
	worker->outcome.received += count;
	if (worker->orders.trial.side == SIDE_RECORDED)
		delete_recording(false);
	usleep(PAUSE_MICROSECONDS);
}

static bool may_become_fast(int fd)
{
	struct shunt_status status;

	return shunt_is_loaded() && !shunt_query(fd, &status) && !status.receive_path &&
	       reason_may_pass(reason_named(status.reason));
}

static void measure(struct worker *worker)
{
	const struct trial *trial = &worker->orders.trial;
	const bool has_command = trial->side == SIDE_CAPTURED || trial->side == SIDE_RELEASED;
	const struct command_run run =
		has_command ? start_command(&worker->orders) : (struct command_run){ 0 };
	struct talk sender = talk_make(worker), reader = talk_make(worker);
	uint64_t deadline = clock_now() + trial->patience;

	connect_ends(worker, &sender, &reader);
	do
		burst(worker, &sender, &reader);
	while (may_become_fast(reader.fd) && clock_now() < deadline);
	if (trial->side == SIDE_RELEASED)
		stop_command(&run);
	burst(worker, &sender, &reader);
	worker_begin(worker, reader.fd);
	deadline = clock_now() + trial->time;
	do
		burst(worker, &sender, &reader);
	while (clock_now() < deadline);
	worker_end(worker, reader.fd);
	if (trial->side == SIDE_CAPTURED && !stop_command(&run))
		worker->outcome.unanswered = worker->outcome.sent;
	if (trial->side == SIDE_RECORDED)
		delete_recording(true);
}

void capture_run(struct worker *worker)
{
	if (!worker->orders.is_server) {
		measure(worker);
		return;
	}
	worker_report(worker, STAGE_READY);
	worker->outcome.elapsed = 1;
	worker_report(worker, STAGE_DONE);
}
