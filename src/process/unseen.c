/* Looks among the process's descriptors for epoll sets and rings that were made or filled unseen.
 */
#include "process/unseen.h"

#include <linux/kcmp.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/at_fork.h"
#include "base/clock.h"
#include "base/lines.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "process/file.h"
#include "socket/holders.h"

/* New descriptors get the lowest number, so past Shunt's table a gap this long is the end. */
#define FINAL_GAP 16
/* A look's work is counted in system calls; this many entries of the table are as much as one. */
#define ENTRIES_PER_CALL 32
/* A longer look also serves the upgrades that follow, for so long that it takes 1% of the time. */
#define SHORT_LOOK 128
#define REUSE_PER_CALL (50 * MICROSECOND)
#define MAX_SETS 256
/* Milliseconds, and bounded since the thread that makes a set may be waiting for this one. */
#define MAKING_TIME 50

/* What the last look saw. Two threads that look at once only make each other look again. */
static struct {
	_Atomic uint64_t valid_until;
	/* The descriptor that ended it. */
	_Atomic int culprit;
	/* The other epoll sets. */
	_Atomic int sets[MAX_SETS];
	_Atomic size_t set_count;
} last;

/* A bit for each of the first descriptors. */
#define NOTED_AT_START 32
static uint32_t open_at_start;

enum kind {
	KIND_CLOSED,
	KIND_OTHER,
	KIND_EPOLL,
	KIND_IO_URING
};

/* For a process without /proc. Neither call takes anything: an event stays where it has no room. */
static enum kind kind_by_trying(int fd)
{
	const long waited = sys_call(SYS_epoll_pwait, fd, NULL, 1, 0, NULL, SYS_SIGSET_SIZE);

	if (waited >= 0 || waited == -EFAULT)
		return KIND_EPOLL;
	if (waited == -EBADF)
		return KIND_CLOSED;
	return sys_call(SYS_io_uring_enter, fd) ? KIND_OTHER : KIND_IO_URING;
}

static enum kind kind_of(int fd)
{
	struct statx status = { 0 };
	char path[48], text[32] = "";
	const long error = sys_call(SYS_statx, fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC,
				    STATX_TYPE, &status);

	if (error == -EBADF)
		return KIND_CLOSED;
	/* An anonymous inode has no type. */
	if (status.stx_mode & S_IFMT)
		return KIND_OTHER;
	snprintf(path, sizeof(path), "/proc/thread-self/fd/%d", fd);
	if (sys_call(SYS_readlinkat, AT_FDCWD, path, text, sizeof(text) - 1) < 0)
		return kind_by_trying(fd);
	if (!strcmp(text, "anon_inode:[eventpoll]"))
		return KIND_EPOLL;
	return strcmp(text, "anon_inode:[io_uring]") ? KIND_OTHER : KIND_IO_URING;
}

static bool is_known(const struct file *file)
{
	return file && file != &plain_file;
}

/* Not by one poll, which takes some files' events and slows a pipe for good. */
void unseen_start(void)
{
	for (int fd = 0; fd < NOTED_AT_START; fd++)
		open_at_start |= (uint32_t)(sys_fcntl(fd, F_GETFD, 0) != -EBADF) << fd;
}

/* A set that Shunt does not know may also be inherited, or one that it had no memory to note. */
static bool was_made_unseen(int set)
{
	return !sys_has_lacked_memory && (sys_fcntl(set, F_GETFD, 0) == FD_CLOEXEC ||
					  (set < NOTED_AT_START && !(open_at_start >> set & 1)));
}

static bool is_stranger(int fd)
{
	return !ownfd_is(fd) && !is_known(file_entry(fd)) && !file_is_changing(fd);
}

/* Another thread may be making or closing it through a wrapper, or for Shunt. */
static bool is_unseen_set(int fd)
{
	for (int waited = 0;; waited++) {
		const uint32_t made = sets_made;

		if (!is_stranger(fd) || !was_made_unseen(fd) || kind_of(fd) != KIND_EPOLL)
			return false;
		if (made == sets_begun || waited == MAKING_TIME)
			return true;
		sys_sleep(MILLISECOND);
	}
}

/* Any socket may be put into such a set or ring at any time. */
static enum blocker judge(int fd, enum kind kind)
{
	if (kind < KIND_EPOLL || !(kind == KIND_EPOLL ? is_unseen_set(fd) : is_stranger(fd)))
		return BLOCKER_NONE;
	last.culprit = fd;
	return kind == KIND_EPOLL ? BLOCKER_UNSEEN_CALLS : BLOCKER_IO_URING;
}

/* The pool may be handing the file out again, which only makes the answer stale. */
__attribute__((no_sanitize("thread"))) static bool is_set(const struct file *file)
{
	const struct file_ops *ops = __atomic_load_n(&file->ops, __ATOMIC_RELAXED);

	return ops && ops->is_container;
}

static enum blocker look(void)
{
	size_t set_count = 0;
	uint64_t calls = 0;
	int fd, end = file_table.end + FINAL_GAP;

	for (fd = 0; fd < end; fd++) {
		const struct file *file = file_entry(fd);
		enum blocker blocker;
		enum kind kind;

		if (is_known(file)) {
			if (is_set(file) && set_count < MAX_SETS)
				last.sets[set_count++] = fd;
			continue;
		}
		calls++;
		/* Most numbers without an entry are free, which this finds sooner. */
		kind = !file && sys_fcntl(fd, F_GETFD, 0) == -EBADF ? KIND_CLOSED : kind_of(fd);
		blocker = judge(fd, kind);
		if (blocker)
			return blocker;
		if (kind == KIND_EPOLL && !ownfd_is(fd) && set_count < MAX_SETS)
			last.sets[set_count++] = fd;
		if (kind != KIND_CLOSED && fd >= end - FINAL_GAP && fd < (int)FDMAP_LIMIT)
			end = fd + 1 + FINAL_GAP;
	}
	last.set_count = set_count;
	calls += (uint64_t)fd / ENTRIES_PER_CALL;
	last.valid_until = calls > SHORT_LOOK ? clock_coarse() + calls * REUSE_PER_CALL : 0;
	return BLOCKER_NONE;
}

struct entry_search {
	char inode[32];
	bool found;
};

static void match_entry(const char *line, void *context)
{
	struct entry_search *search = context;

	search->found |= !strncmp(line, "tfd:", 4) && strstr(line, search->inode);
}

static bool is_in_set(int set, int fd)
{
	struct kcmp_epoll_slot slot = { .efd = (uint32_t)set, .tfd = (uint32_t)fd };
	const long self = sys_call(SYS_gettid);
	struct entry_search search = { .found = false };
	char path[48];
	long order;

	/* A set can have several files under one number, such as a socket and its stand-in. */
	while ((order = sys_call(SYS_kcmp, self, self, KCMP_EPOLL_TFD, fd, &slot)) > 0)
		slot.toff++;
	/* Containers commonly forbid the call. */
	if (order != -EPERM && order != -ENOSYS)
		return !order;
	snprintf(path, sizeof(path), "/proc/thread-self/fdinfo/%d", set);
	snprintf(search.inode, sizeof(search.inode), " ino:%llx ",
		 (unsigned long long)socket_inode(fd));
	lines_visit(path, match_entry, &search);
	return search.found;
}

/* Every registration that passed a wrapper is on the socket's wait queue. */
static bool is_registered_unseen(struct pollable *socket)
{
	if (!last.set_count || !wait_queue_is_empty(&socket->waiters))
		return false;
	for (size_t i = 0; i < last.set_count; i++)
		if (is_in_set(last.sets[i], socket->fd))
			return wait_queue_is_empty(&socket->waiters);
	return false;
}

enum blocker unseen_vet(struct pollable *socket)
{
	const int culprit = last.culprit;
	enum blocker blocker = culprit ? judge(culprit, kind_of(culprit)) : BLOCKER_NONE;

	if (blocker)
		return blocker;
	last.culprit = 0;
	if (culprit || !last.valid_until || clock_coarse() >= last.valid_until)
		blocker = look();
	if (!blocker)
		blocker = unseen_search_code();
	return !blocker && socket && is_registered_unseen(socket) ? BLOCKER_UNSEEN_CALLS : blocker;
}

static void forget_makers(void)
{
	sets_made = sets_begun;
}
AT_FORK(forget_makers);
