#include "base/procfs.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/folder.h"
#include "base/lock.h"
#include "base/sys.h"
#include "base/thread.h"

/* Descriptors looked at in one search, which bounds it to about a tenth of a second. */
#define SEARCH_BUDGET 60000
/* Searches get one part in so many of the time, and may use up that of a few seconds at once. */
#define SEARCH_SHARE 10
#define SEARCH_CREDIT (5 * SECOND)
#define GATHERING_TIME (5 * MILLISECOND)
#define LONGEST_QUERY_REST (5 * SECOND)
#define FRUITLESS_SEARCH_REST (30 * SECOND)
/* USER_HZ is 100 on every architecture that Shunt supports. */
#define TICK (10 * MILLISECOND)
/* A look at so many costs more than one at their process's age. */
#define FEW_DESCRIPTORS 8
#define BUCKETS 2048
#define MAX_GENERATIONS 32
/* In a process's flags. */
#define PF_KTHREAD 0x00200000

/* Fields of /proc/PID/stat, as proc(5) numbers them. */
enum stat_field {
	STAT_STATE = 3,
	STAT_PARENT,
	STAT_FLAGS = 9,
	STAT_THREADS = 20,
	STAT_START_TIME = 22
};

struct sighting {
	uint32_t inode;
	int pid, fd;
	uint32_t next; /* in its bucket: an index, counted from 1 */
};

/* The latest search, which found the sockets of all other processes and so serves all of ours. */
static struct {
	struct lock lock;
	_Atomic uint64_t number, first_valid;
	uint64_t next_allowed, ended;
	bool complete, has_group;
	/* Processes that started before this had one pass, and not two. */
	uint64_t since;
	/* One more than the start time of the youngest process that could not be looked into. */
	uint64_t hidden_until;
	/* The same, for the latest time at which one of them could have branched off from ours. */
	uint64_t heirs_until;
	/* This process, or the one that a relay serves, and its ancestors. */
	int lineage[MAX_GENERATIONS];
	int budget;
	size_t count;
	struct {
		uint32_t buckets[BUCKETS];
		struct sighting sightings[SEARCH_BUDGET];
	} * found;
} search = { .number = 1, .first_valid = 2 };

/* The next entry whose name is a number, or NULL. */
static const char *next_number(struct folder *folder)
{
	const char *name;

	while ((name = folder_next(folder)) && (name[0] < '0' || name[0] > '9'))
		continue;
	return name;
}

static int number_of(const char *text)
{
	return (int)strtol(text, NULL, 10);
}

static bool link_is(const char *path, const char *target)
{
	char text[64] = "";

	return sys_call(SYS_readlinkat, AT_FDCWD, path, text, sizeof(text) - 1) > 0 &&
	       !strcmp(text, target);
}

/* The inode of the socket that a descriptor's link names, 0 for another file, or an error. */
static long linked_socket(int folder_fd, const char *path)
{
	static const char prefix[] = "socket:[";
	char text[32] = "";
	const long length = sys_call(SYS_readlinkat, folder_fd, path, text, sizeof(text) - 1);

	if (length < 0 || strncmp(text, prefix, sizeof(prefix) - 1))
		return length < 0 ? length : 0;
	return strtol(text + sizeof(prefix) - 1, NULL, 10);
}

struct stat_line {
	char text[512];
};

static int read_stat(struct stat_line *line, int pid)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/%d/stat", pid);
	return sys_read_text(path, line->text, sizeof(line->text));
}

/* The second field is a name in brackets, which may hold spaces and brackets itself. */
static const char *stat_field(const struct stat_line *line, enum stat_field field)
{
	const char *text = strrchr(line->text, ')');

	for (unsigned int number = 2; text && number < field; number++)
		text = strchr(text + 1, ' ');
	return text ? text + 1 : "";
}

static uint64_t stat_number(const struct stat_line *line, enum stat_field field)
{
	return strtoull(stat_field(line, field), NULL, 10);
}

static uint64_t read_clock(clockid_t clock)
{
	struct timespec time = { 0 };

	sys_call(SYS_clock_gettime, clock, &time);
	return clock_from_timespec(&time);
}

uint64_t procfs_now(void)
{
	return read_clock(CLOCK_BOOTTIME) / TICK;
}

uint64_t procfs_start_time(int pid)
{
	struct stat_line line;

	read_stat(&line, pid);
	return stat_number(&line, STAT_START_TIME);
}

char procfs_state(int task)
{
	struct stat_line line;

	read_stat(&line, task);
	return *stat_field(&line, STAT_STATE);
}

void procfs_read_lineage(void)
{
	struct stat_line line;
	int pid = process_id;

	for (size_t i = 0; i < MAX_GENERATIONS; i++) {
		search.lineage[i] = pid;
		pid = pid && read_stat(&line, pid) > 0 ? (int)stat_number(&line, STAT_PARENT) : 0;
	}
}

/*
 * A process inherits from this one as its descendant, or as an orphan that an ancestor has adopted.
 * So it can have nothing that was handed on after its branch left an ancestor, unless it is a
 * sibling's, with which a fork may have shared the socket.
 */
static uint64_t branching_time(struct stat_line *line)
{
	const uint64_t own_start = stat_number(line, STAT_START_TIME);

	for (size_t step = 0; step < MAX_GENERATIONS; step++) {
		const int parent = (int)stat_number(line, STAT_PARENT);

		for (size_t i = 0; parent && i < MAX_GENERATIONS; i++)
			if (search.lineage[i] == parent)
				return !i || (i == 1 && parent != 1)
					       ? own_start
					       : stat_number(line, STAT_START_TIME);
		if (!parent || read_stat(line, parent) <= 0)
			break;
	}
	return own_start;
}

/* A zombie holds nothing, unless it is only the first thread that has ended. */
static void note_hidden(int pid, bool refused)
{
	struct stat_line line;
	const int length = read_stat(&line, pid);
	uint64_t until;

	if (length < 0) {
		search.complete &= length == -ENOENT || length == -ESRCH;
		return;
	}
	if (*stat_field(&line, STAT_STATE) == 'Z' ? stat_number(&line, STAT_THREADS) <= 1
						  : !refused)
		return;
	if (stat_number(&line, STAT_FLAGS) & PF_KTHREAD)
		return;
	until = stat_number(&line, STAT_START_TIME) + 1;
	search.hidden_until = max_u64(search.hidden_until, until);
	if (until <= search.heirs_until)
		return;
	if (!search.lineage[0])
		procfs_read_lineage();
	search.heirs_until = max_u64(search.heirs_until, branching_time(&line) + 1);
}

static void add_sighting(struct sighting sighting)
{
	uint32_t *bucket = &search.found->buckets[sighting.inode % BUCKETS];

	sighting.next = *bucket;
	search.found->sightings[search.count++] = sighting;
	*bucket = (uint32_t)search.count;
}

static bool is_no_heir(int pid)
{
	const uint64_t start = procfs_start_time(pid);

	return start && start < search.since;
}

/* They are many. They have no program, and lie in a group that no process can join. */
static bool is_kernel_thread(int pid)
{
	char path[32], target;

	if (!search.has_group || sys_call(SYS_getpgid, pid))
		return false;
	snprintf(path, sizeof(path), "/proc/%d/exe", pid);
	return sys_call(SYS_readlinkat, AT_FDCWD, path, &target, 1) == -ENOENT;
}

static void search_process(int pid, bool again)
{
	const int budget = search.budget;
	struct folder folder = { 0 };
	const char *name;
	char path[32];
	long result;

	snprintf(path, sizeof(path), "/proc/%d/fd", pid);
	result = folder_open(&folder, path);
	while ((result >= 0 || result == -ENOENT) && folder.fd >= 0 && search.budget &&
	       (name = next_number(&folder))) {
		if (again && budget - search.budget == FEW_DESCRIPTORS && is_no_heir(pid))
			break;
		search.budget--;
		result = linked_socket(folder.fd, name);
		if (result > 0)
			add_sighting(
				(struct sighting){ (uint32_t)result, pid, number_of(name), 0 });
	}
	if (folder.fd >= 0)
		sys_close(folder.fd);
	if (result == -EACCES || result == -EPERM)
		note_hidden(pid, true);
	else if (!search.budget || (result < 0 && result != -ENOENT && result != -ESRCH))
		search.complete = false;
	else if (search.budget == budget && !again)
		note_hidden(pid, false);
}

static void search_processes(int self, bool again)
{
	struct folder folder = { 0 };
	bool lists_all = false;
	const char *name;

	if (folder_open(&folder, "/proc") >= 0) {
		while (search.complete && (name = next_number(&folder))) {
			const int pid = number_of(name);

			/* With hidepid, other users' processes are not even listed. */
			lists_all |= pid == 1;
			if (pid != self && !is_kernel_thread(pid))
				search_process(pid, again);
		}
		sys_close(folder.fd);
	}
	search.complete &= lists_all && folder.size >= 0;
}

static void search_again(uint64_t since)
{
	const uint64_t now = clock_now() + SEARCH_CREDIT;
	uint64_t start;
	const int self = sys_getpid();
	char self_name[16];

	if (now < search.next_allowed)
		return;
	start = read_clock(CLOCK_THREAD_CPUTIME_ID);
	if (search.found)
		memset(search.found->buckets, 0, sizeof(search.found->buckets));
	else
		search.found = sys_map(sizeof(*search.found), -1);
	search.number++;
	search.since = since;
	search.has_group = sys_call(SYS_getpgid, 0) > 0;
	search.count = search.hidden_until = search.heirs_until = 0;
	search.budget = SEARCH_BUDGET;
	/* A /proc of another pid namespace would name other processes. */
	snprintf(self_name, sizeof(self_name), "%d", self);
	search.complete = search.found && link_is("/proc/self", self_name);
	/* A holder may have forked and left, or moved the descriptor, behind the first pass. */
	for (int pass = 0; pass < 2 && search.complete; pass++)
		search_processes(self, pass);
	search.next_allowed = max_u64(search.next_allowed, now - SEARCH_CREDIT) +
			      SEARCH_SHARE * (read_clock(CLOCK_THREAD_CPUTIME_ID) - start);
	if (!search.budget)
		search.next_allowed = now + FRUITLESS_SEARCH_REST;
}

/* Returns 1 if a holder that the search found still is one, 0 if it found none, and otherwise -1.
 */
static int confirm_sighting(uint64_t inode)
{
	int result = 0;
	char path[48];

	for (uint32_t next = search.count ? search.found->buckets[inode % BUCKETS] : 0; next;) {
		const struct sighting *sighting = &search.found->sightings[next - 1];

		next = sighting->next;
		if (sighting->inode != inode)
			continue;
		snprintf(path, sizeof(path), "/proc/%d/fd/%d", sighting->pid, sighting->fd);
		if (linked_socket(AT_FDCWD, path) == (long)inode)
			return 1;
		result = -1;
	}
	return result;
}

static enum procfs_verdict judge(struct procfs_query *query)
{
	const int sighted = confirm_sighting(query->inode);

	if (sighted > 0)
		return PROCFS_FOUND;
	if (!query->first_search || sighted || query->since < search.since)
		query->first_search = search.number + 1;
	if (search.number < max_u64(query->first_search, search.first_valid))
		return PROCFS_LATER;
	if (search.complete &&
	    (query->only_heirs ? search.heirs_until : search.hidden_until) <= query->since)
		return PROCFS_NONE;
	query->first_search = search.number + 1;
	query->rest = min_u64(2 * query->rest + MILLISECOND, LONGEST_QUERY_REST);
	query->rests_until = clock_now() + query->rest;
	return PROCFS_UNKNOWN;
}

/* The control thread's own. */
static bool is_wanted;
static uint64_t wanted_since = UINT64_MAX;

void procfs_catch_up(void)
{
	if (!is_wanted || !lock_try(&search.lock))
		return;
	search_again(wanted_since);
	search.ended = clock_now();
	lock_drop(&search.lock);
	is_wanted = false;
	wanted_since = UINT64_MAX;
}

enum procfs_verdict procfs_find_holder(struct procfs_query *query)
{
	enum procfs_verdict verdict = PROCFS_LATER;
	bool is_new;

	if (clock_now() < query->rests_until)
		return PROCFS_UNKNOWN;
	if (!lock_try(&search.lock))
		return verdict;
	/* A holder that hid from the last search may have handed the socket on since. */
	if (query->first_search == 1 && search.heirs_until > query->shared_since)
		query->first_search = 0;
	is_new = !query->first_search;
	verdict = judge(query);
	if (verdict == PROCFS_LATER && this_thread.is_control) {
		wanted_since = min_u64(wanted_since, query->since);
		is_wanted = true;
		/* Other sockets may be about to ask too, and then one search serves them all. */
	} else if (verdict == PROCFS_LATER &&
		   !(is_new && clock_now() - search.ended < GATHERING_TIME)) {
		search_again(query->since);
		search.ended = clock_now();
		verdict = judge(query);
	}
	lock_drop(&search.lock);
	return verdict;
}

void procfs_outdate(void)
{
	search.first_valid = search.number + 1;
}

bool procfs_is_outdated(void)
{
	return search.number < search.first_valid;
}

void procfs_forget(void)
{
	procfs_outdate();
	lock_reset(&search.lock);
	search.lineage[0] = 0;
	search.count = search.next_allowed = 0;
}
