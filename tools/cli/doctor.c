/* shunt doctor: its flags, the checks that need no RDMA, and the summary. */
#include "doctor.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/netlink.h"
#include "build-config.h"
#include "cli.h"
#include "conformance/pass.h"
#include "kernel.h"
#include "output.h"
#include "proc.h"

#define DEFAULT_PORT 7486
#define DEFAULT_GROUP "239.255.74.86"
#define STRING(number) #number
#define EXPANDED_STRING(number) STRING(number)

static unsigned int problems;
static const char *group_name = DEFAULT_GROUP;

static __attribute__((format(printf, 2, 0))) void print_line(const char *subject,
							     const char *format, va_list arguments)
{
	struct message text = { 0 };

	message_add(&text, "  %-14s ", subject);
	message_add_list(&text, format, arguments);
	print_plain(stdout, text.text);
	putchar('\n');
	fflush(stdout);
}

void finding(enum verdict verdict, const char *subject, const char *format, ...)
{
	static const char *const words[] = { "ok     ", "note   ", "PROBLEM" };
	static const enum colour colours[] = { COLOUR_GREEN, COLOUR_YELLOW, COLOUR_RED };
	va_list arguments;

	problems += verdict == VERDICT_PROBLEM;
	print_coloured(colours[verdict], words[verdict]);
	va_start(arguments, format);
	print_line(subject, format, arguments);
	va_end(arguments);
}

void fix(const char *format, ...)
{
	va_list arguments;

	fputs("       ", stdout);
	va_start(arguments, format);
	print_line("          fix:", format, arguments);
	va_end(arguments);
}

static void report_mistake(const struct settings *settings, const char *mistake)
{
	if (settings->mistakes <= MAX_MISTAKES_SHOWN)
		finding(VERDICT_PROBLEM, "settings", "%s", mistake);
}

static void check_settings(void)
{
	const struct config *values = &cli_settings.values;

	cli_settings.report = report_mistake;
	if (!cli_settings_load()) {
		fix("correct them; until then shunt run refuses to start, and the library does "
		    "nothing");
		return;
	}
	finding(VERDICT_OK, "settings", "%s", cli_settings.file ? cli_settings.file : "no file");
	if (values->policy.path == ALLOW_KERNEL) {
		finding(VERDICT_NOTE, "settings",
			"path is kernel, so only rules can make a socket fast");
		fix("set path to auto; shunt config show tells where it is set");
	}
	if (values->rdma.key_file)
		finding(VERDICT_OK, "key", "%s", values->rdma.key_file);
}

/* Returns whether the kernel has the feature. */
static bool check_feature(bool is_there, enum reason reason, const char *effect)
{
	if (is_there)
		return true;
	finding(VERDICT_PROBLEM, "kernel", "%s; so %s", reason_cause(reason), effect);
	fix("%s", reason_remedy(reason));
	return false;
}

struct kernel_verdict {
	bool serves_tcp, serves_udp, serves_groups; /* on this host */
};

static struct kernel_verdict check_kernel(void)
{
	struct kernel_verdict kernel;
	struct utsname system;

	uname(&system);
	finding(VERDICT_OK, "kernel", "Linux %s", system.release);
	kernel.serves_tcp = check_feature(kernel_counts_tcp_bytes(), REASON_NO_TCP_COUNTS,
					  "TCP takes no fast path");
	kernel.serves_tcp &= check_feature(!netlink_lacks_diag(IPPROTO_TCP), REASON_NO_TCP_DIAG,
					   "TCP takes no shared memory");
	kernel.serves_udp =
		check_feature(!netlink_lacks_diag(IPPROTO_UDP), REASON_NO_UDP_DIAG,
			      "UDP takes no shared memory, and receives no unicast over RDMA");
	kernel.serves_groups = check_feature(kernel_seals_writes(), REASON_NO_WRITE_SEAL,
					     "multicast takes no shared memory");
	return kernel;
}

/* Returns whether the library will act in this process's children. */
static bool check_sandbox(void)
{
	if (cli_settings.values.sandbox.trust_inherited || !proc_is_confined(getpid()))
		return true;
	finding(VERDICT_PROBLEM, "sandbox",
		"a seccomp filter is in force, so every socket stays on the kernel");
	fix("if it allows or merely refuses calls, and never kills, set sandbox.trust_inherited");
	return false;
}

static void forget_settings(void)
{
	char name[OPTION_NAME_SIZE * 4];

	for (size_t i = 0; environ[i];) {
		const size_t length = strcspn(environ[i], "=");

		snprintf(name, sizeof(name), "%.*s", (int)length, environ[i]);
		if (strncmp(name, "SHUNT_", 6) != 0 || !getenv(name) || unsetenv(name))
			i++;
	}
	cli_export(CONFIG_VARIABLE, "/dev/null");
	if (cli_settings.values.sandbox.trust_inherited)
		cli_export("SHUNT_SANDBOX_TRUST_INHERITED", "true");
}

static _Noreturn void exec_probe(const char *library, const struct probe *probe)
{
	char *argv[12] = { "shunt", "doctor", "--probe", cli_format("--port=%u", probe->port) };
	size_t count = 4;

	if (probe->listens)
		argv[count++] = "--listen";
	if (probe->is_full) {
		argv[count++] = "--full";
		argv[count++] = cli_format("--group=%s", group_name);
	}
	if (probe->report)
		argv[count++] = cli_format("--report=%s", probe->report);
	argv[count++] = "--";
	argv[count] = (char *)probe->host;
	/* The test on loopback asks what this host can do, whatever the settings say. */
	if (probe->is_full)
		pass_export_settings(probe);
	else if (probe->listens || probe->host)
		cli_settings_export();
	else
		forget_settings();
	cli_export("SHUNT_UPGRADE_AFTER_CALLS", "0");
	cli_export("SHUNT_ON_FALLBACK", "nothing");
	/* A full ring is to be waited for, and not bypassed. */
	cli_export("SHUNT_STREAM_STALL", "30s");
	library_preload(library);
	execv("/proc/self/exe", argv);
	cli_fail(EXIT_PROBLEM, "cannot start the test: %s", strerror(errno));
}

static bool passes_probe(const char *library, const struct probe *probe)
{
	const pid_t child = fork();
	int status = 0;

	if (!child)
		exec_probe(library, probe);
	if (child < 0 || waitpid(child, &status, 0) < 0)
		finding(VERDICT_PROBLEM, "upgrade", "cannot run the test: %s", strerror(errno));
	else if (WIFSIGNALED(status))
		finding(VERDICT_PROBLEM, "upgrade", "the test died: %s",
			strsignal(WTERMSIG(status)));
	else
		problems += status != 0;
	return child > 0 && !status;
}

static const char *describe_host(bool serves_tcp, struct kernel_verdict kernel)
{
	if (!serves_tcp)
		return kernel.serves_tcp || !kernel.serves_udp ? "the kernel"
							       : "the kernel for TCP";
	if (!kernel.serves_udp)
		return "shared memory for TCP, and the kernel for UDP";
	return kernel.serves_groups ? "shared memory, which needs no RDMA and no set-up"
				    : "shared memory, but the kernel for multicast";
}

static void print_summary(const char *this_host, bool rdma_is_ready)
{
	const struct config *values = &cli_settings.values;

	printf("\nOn this host:   %s\n", this_host);
	if (rdma_is_ready && values->valid && config_enables_rdma(values))
		puts("Between hosts:  RDMA; test it with shunt doctor --listen and shunt doctor "
		     "HOST");
	else
		puts("Between hosts:  the kernel; programs work as they do without Shunt");
	printf("%u problem%s\n", problems, problems == 1 ? "" : "s");
}

static int examine(const struct probe *probe)
{
	struct message why = { 0 };
	char *library = library_find(&why);
	struct kernel_verdict kernel;
	bool can_test, shm_works, rdma_is_ready;

	if (library) {
		finding(VERDICT_OK, "library", "%s, for " PACKAGE_STRING, library);
	} else {
		finding(VERDICT_PROBLEM, "library", "%s", why.text);
		fix("run make install, or run the shunt that is in the build folder");
	}
	kernel = check_kernel();
	check_settings();
	can_test = check_sandbox() && library;
	rdma_is_ready = doctor_check_rdma();
	if (!probe->listens && !probe->host) {
		shm_works = can_test && kernel.serves_tcp && passes_probe(library, probe);
		print_summary(describe_host(shm_works, kernel), can_test && rdma_is_ready);
	} else if (can_test && cli_settings.values.valid) {
		/* In place of this process, so that a signal meant for it ends the test. */
		exec_probe(library, probe);
	}
	free(library);
	return problems ? EXIT_PROBLEM : EXIT_OK;
}

static void check_full_flags(struct probe *probe)
{
	struct in_addr group = { 0 };

	inet_pton(AF_INET, group_name, &group);
	endpoint_set_address(&probe->group, &group, sizeof(group));
	if (!endpoint_is_multicast(&probe->group))
		cli_usage_error("--group needs an IPv4 multicast address, not \"%s\"", group_name);
	if (probe->is_full && !probe->listens && !probe->host)
		cli_usage_error(
			"--full tests two hosts: add --listen on one, and HOST on the other");
	if (probe->report && (!probe->is_full || probe->listens))
		cli_usage_error("only --full HOST writes a report");
}

static int doctor_main(int argc, char **argv)
{
	static const struct option flags[] = { SETTINGS_FLAGS,
					       { "listen", no_argument, NULL, 'l' },
					       { "port", required_argument, NULL, 'P' },
					       { "full", no_argument, NULL, 'f' },
					       { "group", required_argument, NULL, 'g' },
					       { "report", required_argument, NULL, 'r' },
					       { "probe", no_argument, NULL, 'x' },
					       HELP_FLAG,
					       { 0 } };
	static const struct option_spec port = { "--port", OPTION_NUMBER, .max = UINT16_MAX };
	struct probe probe = { .port = DEFAULT_PORT };
	bool only_probe = false;
	int flag;

	while ((flag = cli_next_flag(argc, argv, flags, false)) != -1) {
		if (flag == 'l')
			probe.listens = true;
		else if (flag == 'P')
			probe.port = (uint16_t)cli_value(&port, optarg);
		else if (flag == 'f')
			probe.is_full = true;
		else if (flag == 'g')
			group_name = optarg;
		else if (flag == 'r')
			probe.report = optarg;
		else if (flag == 'x')
			only_probe = true;
		else
			cli_settings_flag(flag, optarg);
	}
	if (argc - optind > 1)
		cli_usage_error("unexpected \"%s\"", argv[optind + 1]);
	probe.host = argv[optind];
	check_full_flags(&probe);
	return only_probe ? probe_run(&probe) : examine(&probe);
}

const struct command doctor_command = {
	.name = "doctor",
	.summary = "check this host, or test an upgrade between two",
	.main = doctor_main,
	.help = "Usage: shunt doctor [FLAG...]                      check this host\n"
		"       shunt doctor [FLAG...] --listen [ADDRESS]   then wait for one test\n"
		"       shunt doctor [FLAG...] HOST                 then test with that "
		"listener\n\n"
		"Checks the library, the kernel, the settings and key, RDMA devices, ports,\n"
		"addresses, MTU, permissions and locked memory, and gives the fix for each\n"
		"problem. A test makes a real connection, waits for its upgrade, and checks 1 MiB\n"
		"in each direction.\n\n" SETTINGS_FLAGS_HELP
		"  -l, --listen           wait for shunt doctor HOST on another host\n"
		"  -f, --full             at both ends: go on to a conformance pass over RDMA\n"
		"  -r, --report FILE      its JSON report (default shunt-doctor-DATE-TIME.json)\n"
		"  -g, --group ADDRESS    its multicast group (default " DEFAULT_GROUP ")\n"
		"  -P, --port PORT        the test's TCP port (default " EXPANDED_STRING(
			DEFAULT_PORT) "; 0 picks a free one)\n"
				      "  -x, --probe            only test, with the library "
				      "already preloaded\n\n"
				      "The exit status is 1 if there is a problem, or for a test "
				      "if it fails. A lack of\n"
				      "RDMA is a problem only when the settings ask for it.\n",
};
