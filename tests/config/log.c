#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/log.h"
#include "base/sys.h"
#include "harness/harness.h"

static int capture_stderr(void)
{
	int ends[2];

	MUST(pipe2(ends, O_NONBLOCK));
	MUST(dup2(ends[1], STDERR_FILENO));
	return ends[0];
}

static const char *take_text(int fd)
{
	static char text[4096];
	const ssize_t length = read(fd, text, sizeof(text) - 1);

	text[length > 0 ? length : 0] = '\0';
	return text;
}

TEST_IN_C(Log, ALineHasTheTimeThePidAndNoControlCharacters)
{
	const int captured = capture_stderr();
	const time_t start = time(NULL);
	struct tm parts = { 0 };
	const char *rest;
	char expected[64];

	log_error("silent by default");
	log_configure(LOG_LEVEL_INFO, NULL);
	log_debug("below the level");
	log_info("a\nb\033c");
	rest = strptime(take_text(captured), "%Y-%m-%dT%H:%M:%S.", &parts);
	snprintf(expected, sizeof(expected), "Z shunt[%d] info: a?b?c\n", getpid());
	CHECK(rest && strcmp(rest + 6, expected) == 0);
	CHECK(timegm(&parts) >= start && timegm(&parts) <= time(NULL) + 1);
}

TEST_IN_C(Log, ALongLineIsCutAndStillEnds)
{
	const int captured = capture_stderr();
	const char *text;

	log_write(LOG_LEVEL_ERROR, "%3000d", 1);
	text = take_text(captured);
	CHECK(strlen(text) <= 1024 && text[strlen(text) - 1] == '\n');
}

static void check_no_signal_is_left(void)
{
	/* Older versions of libc look at more of it than the kernel fills. */
	sigset_t set = { 0 };

	CHECK_EQ(errno, EDOM);
	MUST(sigpending(&set));
	CHECK(sigisemptyset(&set));
	MUST(sigprocmask(SIG_BLOCK, NULL, &set));
	CHECK(!sigismember(&set, SIGPIPE) && !sigismember(&set, SIGXFSZ));
}

TEST_IN_C(Log, AClosedPipeOrASizeLimitRaisesNoSignal)
{
	char path[] = "/tmp/shunt-test-XXXXXX";
	const int file = MUST(mkstemp(path));

	signal(SIGPIPE, SIG_DFL);
	close(capture_stderr());
	errno = EDOM;
	log_write(LOG_LEVEL_ERROR, "to a closed pipe");
	check_no_signal_is_left();

	log_configure(LOG_LEVEL_ERROR, path);
	log_error("first");
	MUST(unlink(path));
	MUST(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 0, 0 }));
	errno = EDOM;
	log_error("second");
	check_no_signal_is_left();
	CHECK(strcmp(strrchr(take_text(file), ':'), ": first\n") == 0);
}

TEST_IN_C(Log, AFileThatCannotBeOpenedIsReportedOnce)
{
	const int captured = capture_stderr();

	log_configure(LOG_LEVEL_ERROR, "/dev/null/x");
	log_error("one");
	log_error("two");
	CHECK(strcmp(take_text(captured),
		     "shunt: cannot open log.file /dev/null/x: Not a directory\n") == 0);
}
