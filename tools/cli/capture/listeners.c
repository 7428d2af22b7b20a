#include "listeners.h"

#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../cli.h"
#include "../proc.h"
#include "base/lines.h"
#include "base/sys.h"
#include "base/unix.h"

static uint64_t namespace_of(int pid, const char *kind)
{
	struct message path = { 0 };

	message_add(&path, "/proc/%d/ns/%s", pid, kind);
	return sys_inode(AT_FDCWD, path.text);
}

static bool shares(int pid, const char *kind)
{
	return namespace_of(pid, kind) == namespace_of(getpid(), kind);
}

static int enter(int pid, const char *kind)
{
	struct message path = { 0 };

	message_add(&path, "/proc/%d/ns/%s", pid, kind);
	return setns(open(path.text, O_RDONLY | O_CLOEXEC), 0);
}

/* In a child, since the owner of a user namespace can enter it but not come back. */
static int socket_beside(int pid)
{
	int ends[2], fd = -EPERM;
	struct unix_message message = {
		.bytes = &(char){ 0 }, .size = 1, .fds = &fd, .fd_count = 1
	};
	pid_t child;

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
		return -errno;
	child = fork();
	if (!child) {
		if (!enter(pid, "net") || (!enter(pid, "user") && !enter(pid, "net")))
			fd = unix_socket();
		_exit(fd < 0 || unix_send(ends[1], &message) < 0);
	}
	while (child > 0 && waitpid(child, NULL, 0) < 0 && errno == EINTR)
		continue;
	unix_receive(ends[0], &message);
	close(ends[0]);
	close(ends[1]);
	return fd;
}

static int listen_beside(struct listeners *listeners, int pid)
{
	const uint64_t network = namespace_of(pid, "net");
	const struct name name = capture_name(listeners->request.id);
	int fd, error;

	for (size_t i = 0; i < listeners->count; i++)
		if (listeners->networks[i] == network)
			return 0;
	if (!network)
		return -ESRCH;
	fd = shares(pid, "net") ? unix_socket() : socket_beside(pid);
	if (fd < 0)
		return fd;
	if (!bind(fd, (const struct sockaddr *)&name.address, name.size) &&
	    !listen(fd, CALLERS_BACKLOG)) {
		*APPEND(listeners->networks, listeners->count) = network;
		callers_listen(&listeners->callers, fd);
		return 0;
	}
	error = -errno;
	close(fd);
	return error;
}

static void map_user(const char *line, void *uid)
{
	char *rest;
	const unsigned long inside = strtoul(line, &rest, 10), outside = strtoul(rest, &rest, 10);

	if (geteuid() >= outside && geteuid() - outside < strtoul(rest, NULL, 10))
		*(uint32_t *)uid = (uint32_t)(inside + geteuid() - outside);
}

static uint32_t user_as_seen_by(int pid)
{
	char value[ATTRIBUTE_SIZE];
	struct message path = { 0 };
	uint32_t uid;

	if (shares(pid, "user"))
		return geteuid();
	uid = (uint32_t)strtoul(attribute_read(value, "/proc/sys/kernel/overflowuid"), NULL, 10);
	message_add(&path, "/proc/%d/uid_map", pid);
	lines_visit(path.text, map_user, &uid);
	return uid;
}

int listeners_invite(struct listeners *listeners, int pid, struct capture_request *request)
{
	*request = listeners->request;
	request->pid = shares(pid, "pid") ? (uint32_t)getpid() : 0;
	request->uid = user_as_seen_by(pid);
	return listen_beside(listeners, pid);
}

struct search {
	struct name name;
	bool is_found;
};

static void find_name(const char *line, void *context)
{
	struct search *search = context;

	search->is_found |= strstr(line, search->name.address.sun_path + 1) != NULL;
}

bool listeners_exist(int pid, uint64_t id)
{
	struct search search = { .name = capture_name(id) };
	struct message path = { 0 };

	message_add(&path, "/proc/%d/net/unix", pid);
	lines_visit(path.text, find_name, &search);
	return search.is_found;
}
