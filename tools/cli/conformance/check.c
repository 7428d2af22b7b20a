#include "check.h"

#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "../cli.h"
#include "../connection.h"
#include "base/clock.h"

/* On a starved host, loading rdma-core can take many seconds. */
#define UPGRADE_PATIENCE (25 * SECOND)
#define PAUSE_MICROSECONDS 2000

struct check check;

void check_end(enum result result, const char *format, ...)
{
	va_list arguments;

	check.outcome->result = (uint8_t)result;
	va_start(arguments, format);
	vsnprintf(check.outcome->text, sizeof(check.outcome->text), format, arguments);
	va_end(arguments);
	/* The other end may still be reading. */
	if (result == RESULT_PASS)
		check_trade(0);
	_exit(result != RESULT_PASS);
}

long check_must(long result, const char *what)
{
	if (result < 0)
		check_end(RESULT_FAIL, "cannot %s: %s", what,
			  errno == EAGAIN ? "nothing came in time" : strerror(errno));
	return result;
}

int check_connect(void)
{
	return (int)check_must(connection_join(check.listener, &check.peer), "connect");
}

/* SIGIO comes only from the kernel's queues, and nobody has asked to get it. */
void stay_on_kernel(int fd)
{
	fcntl(fd, F_SETFL, O_ASYNC);
}

uint64_t check_trade(uint64_t value)
{
	if (connection_trade(check.meeting, &value, &value, sizeof(value)))
		check_end(RESULT_ABANDONED, "the other end stopped");
	return value;
}

void check_stand_still(void)
{
	raise(SIGSTOP);
}

struct shunt_status check_status(int fd)
{
	struct shunt_status status;

	shunt_query(fd, &status);
	return status;
}

void check_await_upgrade(int fd, uint64_t since)
{
	const char *name = check_status(fd).reason;

	if (clock_now() - since > UPGRADE_PATIENCE)
		check_end(strcmp(name, reason_name(REASON_NONE)) ? RESULT_FAIL : RESULT_ABANDONED,
			  "it stayed on the kernel: %s (%s)", name,
			  reason_cause(reason_named(name)));
	usleep(PAUSE_MICROSECONDS);
}
