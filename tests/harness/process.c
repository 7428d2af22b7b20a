#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "harness/harness.h"

struct stage {
	int reached;
};

uint64_t time_now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

void *shared_alloc(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

struct stage *stage_new(void)
{
	return shared_alloc(sizeof(struct stage));
}

void stage_reach(struct stage *stage, int number)
{
	__atomic_store_n(&stage->reached, number, __ATOMIC_RELEASE);
}

void stage_await(const struct stage *stage, int number)
{
	AWAIT(__atomic_load_n(&stage->reached, __ATOMIC_ACQUIRE) >= number);
}

static int wait_for(pid_t pid, int options)
{
	int status = 0;

	while (waitpid(pid, &status, options) < 0)
		CHECK_EQ(errno, EINTR);
	return status;
}

int child_wait(pid_t pid)
{
	const int status = wait_for(pid, 0);

	return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

int child_wait_by_pidfd(int pidfd)
{
	/* P_PIDFD, which glibc names from 2.36 on. */
	const idtype_t by_pidfd = (idtype_t)3;
	siginfo_t info = { 0 };

	while (waitid(by_pidfd, (id_t)pidfd, &info, WEXITED))
		CHECK_EQ(errno, EINTR);
	return info.si_code == CLD_EXITED ? info.si_status : -info.si_status;
}

void child_stop(pid_t pid)
{
	int status;

	MUST(kill(pid, SIGSTOP));
	status = wait_for(pid, WUNTRACED);
	CHECK(WIFSTOPPED(status));
}

/* Leaves the text empty if the file is gone. */
static void read_text(const char *path, char *text, size_t size)
{
	const int fd = open(path, O_RDONLY | O_CLOEXEC);
	const ssize_t length = fd < 0 ? 0 : read(fd, text, size - 1);

	text[length > 0 ? length : 0] = '\0';
	if (fd >= 0)
		close(fd);
}

bool task_is_asleep(pid_t task)
{
	char path[64], text[512];

	snprintf(path, sizeof(path), "/proc/%d/task/%d/stat", task, task);
	read_text(path, text, sizeof(text));
	return strstr(text, ") S ") != NULL;
}

size_t folder_size(const char *path)
{
	DIR *folder = opendir(path);
	size_t count = 0;

	CHECK(folder);
	for (const struct dirent *entry; (entry = readdir(folder));)
		count += entry->d_name[0] != '.';
	closedir(folder);
	return count;
}

long process_status(const char *field)
{
	char text[4096];
	const char *found;

	read_text("/proc/self/status", text, sizeof(text));
	found = strstr(text, field);
	CHECK(found);
	return strtol(found + strlen(field) + 1, NULL, 10);
}

__attribute__((format(printf, 3, 0))) static void
command_init(struct peer_command *command, enum peer_kind kind, const char *format, va_list values)
{
	static const char plain[] = "LD_PRELOAD= SHUNT_TEST_PATH=kernel ";
	const size_t most_arguments = sizeof(command->argv) / sizeof(command->argv[0]);
	const size_t most_variables = sizeof(command->envp) / sizeof(command->envp[0]);
	const char *program = test_file("peer");
	size_t arguments = 0, variables = 0;
	char steps[1024];
	char *rest;

	vsnprintf(steps, sizeof(steps), format, values);
	CHECK(!strchr(program, '\''));
	CHECK(snprintf(command->line, sizeof(command->line), "%s'%s' %s",
		       kind == PEER_PLAIN ? plain : "", program,
		       steps) < (int)sizeof(command->line));
	command->argv[arguments++] = command->words;
	rest = stpcpy(command->words, program) + 1;
	memcpy(rest, steps, strlen(steps) + 1);
	while (rest && arguments + 1 < most_arguments)
		command->argv[arguments++] = strsep(&rest, " ");
	CHECK(!rest);
	command->argv[arguments] = NULL;

	for (char **variable = environ; *variable; variable++) {
		if (kind == PEER_PLAIN && (strstr(*variable, "LD_PRELOAD=") == *variable ||
					   strstr(*variable, "SHUNT_TEST_PATH=") == *variable))
			continue;
		CHECK(variables + 1 < most_variables);
		command->envp[variables++] = *variable;
	}
	command->envp[variables] = NULL;
}

void peer_command_init(struct peer_command *command, enum peer_kind kind, const char *steps, ...)
{
	va_list values;

	va_start(values, steps);
	command_init(command, kind, steps, values);
	va_end(values);
}

pid_t peer_start(enum peer_kind kind, const char *steps, ...)
{
	struct peer_command command;
	va_list values;
	pid_t pid = -1;

	va_start(values, steps);
	command_init(&command, kind, steps, values);
	va_end(values);
	CHECK_EQ(posix_spawn(&pid, command.argv[0], NULL, NULL, command.argv, command.envp), 0);
	return pid;
}

void process_limit(int resource, uint64_t value)
{
	const struct rlimit limit = { value, value };

	MUST(setrlimit((__rlimit_resource_t)resource, &limit));
}

void process_require_root(void)
{
	char map[256];

	read_text("/proc/self/uid_map", map, sizeof(map));
	if (geteuid() || strstr(map, " 1\n"))
		case_skip("this case changes its user, and so needs root");
}

void process_drop_capabilities(void)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3, 0 };
	const struct __user_cap_data_struct none[2] = { 0 };

	MUST(syscall(SYS_capset, &header, none));
}

void process_fork_briefly(void)
{
	const pid_t child = MUST(fork());

	if (!child)
		_exit(0);
	CHECK_EQ(child_wait(child), 0);
}
