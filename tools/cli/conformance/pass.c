#include "pass.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "../cli.h"
#include "../connection.h"
#include "report.h"

#define CHECK_SECONDS 120

static const struct item {
	const char *name;
	void (*run)(void);
	uint8_t needs; /* enum ability */
} checks[] = {
	{ "rc_sizes", verify_rc_sizes, 0 },
	{ "rc_full_rings", verify_rc_full_rings, 0 },
	{ "rc_credits", verify_rc_credits, 0 },
	{ "rc_fork", verify_rc_fork, 0 },
	{ "rc_failover", verify_rc_failover, 0 },
	{ "ud_sizes", verify_ud_sizes, ABILITY_UD },
	{ "multicast", verify_multicast, ABILITY_MULTICAST },
};

static struct report report;
static const char *report_name;
static int exit_status;

void pass_export_settings(const struct probe *probe)
{
	char group[INET_ADDRSTRLEN], *rule;

	inet_ntop(AF_INET, probe->group.address + 12, group, sizeof(group));
	rule = cli_format("rules = ({ address = \"%s\"; path = \"rdma\"; mirror = false; });\n",
			  group);
	cli_settings_export_with_rules(rule);
	free(rule);
}

static int open_report(int flags)
{
	const int fd = open(report_name, O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666);

	if (fd < 0)
		cli_fail(EXIT_PROBLEM, "cannot write %s: %s", report_name, strerror(errno));
	return fd;
}

static void write_report(void)
{
	const int output = dup(STDOUT_FILENO);

	fflush(stdout);
	dup2(open_report(O_TRUNC), STDOUT_FILENO);
	report_print(&report);
	if (fflush(stdout) || ferror(stdout))
		cli_fail(EXIT_PROBLEM, "cannot write %s: %s", report_name, strerror(errno));
	dup2(output, STDOUT_FILENO);
	finding(VERDICT_OK, "report", "%s", report_name);
}

void pass_prepare(const struct probe *probe)
{
	static char dated[64];
	bool existed;

	/* They are all in variables by now. */
	settings_read_variables(&cli_settings);
	settings_finish(&cli_settings);
	if (probe->listens)
		return;
	strftime(dated, sizeof(dated), "shunt-doctor-%Y%m%d-%H%M%S.json",
		 localtime(&(time_t){ time(NULL) }));
	report_name = probe->report ? probe->report : dated;
	/* A run that does not get as far as a report leaves no file, and harms none. */
	existed = !lstat(report_name, &(struct stat){ 0 });
	close(open_report(0));
	if (!existed)
		unlink(report_name);
}

static _Noreturn void run_in_child(const struct item *item, int control)
{
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	close(control);
	alarm(CHECK_SECONDS);
	item->run();
	abort();
}

/* Stands in for a child that has stopped itself: see check_stand_still(). */
static int await_child(pid_t child)
{
	uint64_t value = 0;
	int status = 0;

	while (waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status)) {
		for (int trade = 0; trade < 2 && WSTOPSIG(status) == SIGSTOP; trade++)
			connection_trade(check.meeting, &value, &value, sizeof(value));
		kill(child, SIGCONT);
	}
	return status;
}

static struct outcome run_check(const struct item *item, int control)
{
	struct outcome *outcome = check.outcome;
	pid_t child;
	int status;

	*outcome = (struct outcome){ RESULT_FAIL, "cannot start it" };
	check.meeting = connection_join(check.listener, &check.peer);
	stay_on_kernel(check.meeting);
	child = check.meeting < 0 ? -1 : fork();
	if (!child)
		run_in_child(item, control);
	status = child < 0 ? 0 : await_child(child);
	close(check.meeting);
	if (!WIFSIGNALED(status))
		return *outcome;
	outcome->result = RESULT_FAIL;
	if (WTERMSIG(status) == SIGALRM)
		snprintf(outcome->text, sizeof(outcome->text), "no end after %d s", CHECK_SECONDS);
	else
		snprintf(outcome->text, sizeof(outcome->text), "it died: %s",
			 strsignal(WTERMSIG(status)));
	return *outcome;
}

/* Takes the outcome that says more, or else the client's. Returns as connection_trade(). */
static const char *agree(struct outcome *own, int control)
{
	struct outcome peer;
	const char *why = connection_trade(control, own, &peer, sizeof(peer));

	if (why)
		return why;
	/* The check's last connection may never have been accepted. */
	while (check.is_server && poll(&(struct pollfd){ check.listener, POLLIN, 0 }, 1, 0) > 0)
		close(accept(check.listener, NULL, NULL));
	peer.result = (uint8_t)min_u64(peer.result, RESULT_FAIL);
	peer.text[sizeof(peer.text) - 1] = '\0';
	if (peer.result + check.is_server > own->result)
		*own = peer;
	return connection_trade(control, &peer, &peer, 1);
}

static void add_verdict(const char *name, struct outcome outcome)
{
	static const enum verdict verdicts[] = { VERDICT_OK, VERDICT_PROBLEM, VERDICT_NOTE,
						 VERDICT_PROBLEM };

	report.checks[report.check_count++] = (struct verdict_line){ name, outcome };
	finding(verdicts[outcome.result], name, "%s", outcome.text);
	if (verdicts[outcome.result] == VERDICT_PROBLEM)
		exit_status = EXIT_PROBLEM;
}

static struct outcome failure(const char *text)
{
	struct outcome outcome = { .result = RESULT_FAIL };

	snprintf(outcome.text, sizeof(outcome.text), "%s", text);
	return outcome;
}

static void run_checks(int control)
{
	const uint8_t abilities = report.client.abilities & report.listener.abilities;
	const char *why = NULL;

	for (const struct item *item = checks; item < checks + ARRAY_SIZE(checks) && !why; item++) {
		struct outcome outcome = { RESULT_UNSUPPORTED,
					   "a device cannot carry it, so it stays on the kernel" };

		if (!(item->needs & ~abilities))
			outcome = run_check(item, control);
		why = agree(&outcome, control);
		add_verdict(item->name,
			    why && outcome.result != RESULT_FAIL ? failure(why) : outcome);
	}
}

static const char *introduce(const struct probe *probe, int control, int listener)
{
	static struct host own, peer;
	const char *why;

	check.is_server = probe->listens;
	check.listener = listener;
	check.outcome = mmap(NULL, sizeof(*check.outcome), PROT_READ | PROT_WRITE,
			     MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	check.own = connection_end(control, getsockname);
	check.peer = connection_end(control, getpeername);
	check.port = check.is_server ? check.own.port : check.peer.port;
	check.group = probe->group;
	host_describe(&own);
	why = connection_trade(control, &own, &peer, sizeof(own));
	host_tidy(&peer);
	report.client = check.is_server ? peer : own;
	report.listener = check.is_server ? own : peer;
	return check.outcome == MAP_FAILED ? strerror(ENOMEM) : why;
}

int pass_run(const struct probe *probe, int control, int listener, const char *hindrance)
{
	const struct timeval patience = { .tv_sec = 2 * CHECK_SECONDS };
	const char *why;

	alarm(0);
	stay_on_kernel(control);
	why = introduce(probe, control, listener);
	setsockopt(control, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
	if (hindrance || why)
		add_verdict("upgrade", failure(hindrance ? hindrance : why));
	else
		run_checks(control);
	if (report_name)
		write_report();
	return exit_status;
}
