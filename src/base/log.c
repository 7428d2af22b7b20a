#include "base/log.h"

#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/ownfd.h"
#include "base/sys.h"
#include "base/thread.h"

#define LINE_SIZE 1024

enum log_level log_threshold;

static const char *file_pattern;
static int file_fd = -1;
static struct lock opening_lock;
static atomic_flag open_failure_reported = ATOMIC_FLAG_INIT;

void log_configure(enum log_level threshold, const char *file)
{
	log_threshold = threshold;
	file_pattern = file;
}

/* A closed pipe or a file size limit must not kill the program for the sake of a log line. */
static void write_without_signals(int fd, const char *line, size_t length)
{
	const uint64_t broken_pipe = UINT64_C(1) << (SIGPIPE - 1);
	const uint64_t too_large = UINT64_C(1) << (SIGXFSZ - 1);
	const struct timespec no_wait = { 0 };
	uint64_t signals = broken_pipe | too_large, blocked = 0;
	long result;

	sys_call(SYS_rt_sigprocmask, SIG_BLOCK, &signals, &blocked, SYS_SIGSET_SIZE);
	result = sys_call(SYS_write, fd, line, length);
	if (result == -EPIPE || result == -EFBIG)
		sys_call(SYS_rt_sigtimedwait, result == -EPIPE ? &broken_pipe : &too_large, NULL,
			 &no_wait, SYS_SIGSET_SIZE);
	signals &= ~blocked;
	sys_call(SYS_rt_sigprocmask, SIG_UNBLOCK, &signals, NULL, SYS_SIGSET_SIZE);
}

/* Under inetd and its like, that is the client's connection. */
static void write_to_stderr(const char *line, size_t length)
{
	const int family = sys_socket_option(STDERR_FILENO, SOL_SOCKET, SO_DOMAIN);

	if (family != AF_INET && family != AF_INET6)
		write_without_signals(STDERR_FILENO, line, length);
}

/* Appends the text and a newline. Names from outside cannot forge a line or steer a terminal. */
static __attribute__((format(printf, 3, 0))) size_t
finish_line(char line[LINE_SIZE], size_t length, const char *format, va_list arguments)
{
	const int added = vsnprintf(line + length, LINE_SIZE - length, format, arguments);
	const size_t end = min_size(length + (added > 0 ? (size_t)added : 0), LINE_SIZE - 1);

	for (; length < end; length++)
		if ((unsigned char)line[length] < ' ' || line[length] == '\x7f')
			line[length] = '?';
	line[end] = '\n';
	return end + 1;
}

void log_to_stderr(const char *format, ...)
{
	char line[LINE_SIZE];
	va_list arguments;
	size_t length;

	va_start(arguments, format);
	length = finish_line(line, 0, format, arguments);
	va_end(arguments);
	write_to_stderr(line, length);
}

static NOINLINE int open_file(void)
{
	char path[PATH_MAX];
	size_t length = 0;
	int fd = -ENAMETOOLONG;
	const char *from;

	for (from = file_pattern; *from && length + sizeof("2147483647") < sizeof(path); from++) {
		if (from[0] == '%' && from[1] == 'p') {
			length += (size_t)snprintf(path + length, sizeof(path) - length, "%d",
						   sys_getpid());
			from++;
		} else {
			path[length++] = *from;
		}
	}
	path[length] = '\0';
	if (!*from)
		fd = (int)sys_call(
			SYS_openat, AT_FDCWD, path,
			O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0640);
	if (fd < 0 && !atomic_flag_test_and_set(&open_failure_reported))
		log_to_stderr("shunt: cannot open log.file %s: %s", path, strerrordesc_np(-fd));
	return fd;
}

static void write_to_file(const char *line, size_t length)
{
	/* A vfork child's descriptors are not the ones that file_fd speaks of. */
	const bool may_keep = !process_is_vfork_child() && lock_try(&opening_lock);
	int fd;

	if (may_keep) {
		if (file_fd < 0)
			ownfd_open(&file_fd, open_file());
		lock_drop(&opening_lock);
	}
	if (file_fd >= 0 && !process_is_vfork_child()) {
		write_without_signals(file_fd, line, length);
	} else if ((fd = open_file()) >= 0) {
		write_without_signals(fd, line, length);
		sys_close(fd);
	}
}

static unsigned int days_in_month(unsigned int year, unsigned int month)
{
	static const uint8_t days[] = { 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31 };
	const bool leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);

	return month == 1 && leap ? 29U : days[month];
}

/* Not with gmtime_r, which takes a lock and may read the time zone's files. */
static size_t format_time(char line[LINE_SIZE])
{
	unsigned int year = 1970, month = 0, day, second;
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	day = (unsigned int)(now.tv_sec / 86400);
	second = (unsigned int)(now.tv_sec % 86400);
	while (day >= days_in_month(year, month)) {
		day -= days_in_month(year, month);
		month = (month + 1) % 12;
		year += month == 0;
	}
	return (size_t)snprintf(line, LINE_SIZE, "%u-%02u-%02uT%02u:%02u:%02u.%06ldZ", year,
				month + 1, day + 1, second / 3600, second / 60 % 60, second % 60,
				now.tv_nsec / 1000);
}

void log_write(enum log_level level, const char *format, ...)
{
	static const char *const names[] = { "", "error", "info", "debug" };
	const int saved_errno = errno;
	char line[LINE_SIZE];
	size_t length = format_time(line);
	va_list arguments;

	length += (size_t)snprintf(line + length, sizeof(line) - length,
				   " shunt[%d] %s: ", sys_getpid(), names[level]);
	va_start(arguments, format);
	length = finish_line(line, length, format, arguments);
	va_end(arguments);
	if (file_pattern)
		write_to_file(line, length);
	else
		write_to_stderr(line, length);
	errno = saved_errno;
}

bool log_has_room(void)
{
	return file_pattern || sys_poll_one(STDERR_FILENO, POLLOUT) & POLLOUT;
}
