#include "calls/select.h"

#include <errno.h>
#include <limits.h>
#include <string.h>

#include "base/ownfd.h"
#include "base/sys.h"
#include "base/user_memory.h"

#define SET_COUNT 3
#define WORD_BITS ((int)(sizeof(unsigned long) * CHAR_BIT))

/* What each set asks for, and which answers count for it. */
static const short asked[SET_COUNT] = { POLLIN, POLLOUT, POLLPRI };
static const short counted[SET_COUNT] = { POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI };

/* Sets may be longer than FD_SETSIZE, so the FD_ macros and their checks will not do. */
static unsigned long *words_of(fd_set *set)
{
	return (unsigned long *)(void *)set;
}

static size_t size_for(int end)
{
	return end > 0 ? (size_t)((end - 1) / WORD_BITS + 1) * sizeof(unsigned long) : 0;
}

static short events_of(fd_set *const sets[SET_COUNT], int fd)
{
	int events = 0;

	for (int set = 0; set < SET_COUNT; set++)
		if (sets[set] && words_of(sets[set])[fd / WORD_BITS] >> fd % WORD_BITS & 1)
			events |= asked[set];
	return (short)events;
}

/* The first descriptor from `fd` on that is in any set, or `end`. */
static int next_member(fd_set *const sets[SET_COUNT], int fd, int end)
{
	while (fd < end) {
		unsigned long word = 0;

		for (int set = 0; set < SET_COUNT; set++)
			word |= sets[set] ? words_of(sets[set])[fd / WORD_BITS] : 0;
		word >>= fd % WORD_BITS;
		if (word)
			return fd + __builtin_ctzl(word) < end ? fd + __builtin_ctzl(word) : end;
		fd += WORD_BITS - fd % WORD_BITS;
	}
	return end;
}

/*
 * The kernel reads no further than its table goes, so programs pass getdtablesize() with an fd_set
 * of the usual length. Shunt's own descriptors lengthen that table, which must not change the
 * outcome.
 */
static int true_end(int end)
{
	const int used = load_relaxed(&file_table.end);
	int table_size = FD_SETSIZE;

	if (end <= FD_SETSIZE)
		return end;
	/* The table doubles as descriptors are given out, lowest first. */
	while (table_size < end && (table_size < used || (!ownfd_is(table_size) &&
							  sys_fcntl(table_size, F_GETFD, 0) >= 0)))
		table_size *= 2;
	/* An exact end names its last descriptor. */
	if (table_size >= end || (!ownfd_is(end - 1) && sys_fcntl(end - 1, F_GETFD, 0) >= 0))
		return end;
	return table_size;
}

static int report(fd_set *const sets[SET_COUNT], int end, const struct pollfd *fds, size_t count)
{
	int ready = 0;

	for (size_t i = 0; i < count; i++)
		if (fds[i].revents & POLLNVAL)
			return -EBADF;
	for (int set = 0; set < SET_COUNT; set++) {
		if (!sets[set])
			continue;
		if (!user_can_write(sets[set], size_for(end)))
			return -EFAULT;
		memset(sets[set], 0, size_for(end));
		for (size_t i = 0; i < count; i++) {
			if (!(fds[i].events & asked[set]) || !(fds[i].revents & counted[set]))
				continue;
			words_of(sets[set])[fds[i].fd / WORD_BITS] |= 1UL << fds[i].fd % WORD_BITS;
			ready++;
		}
	}
	return ready;
}

/*
 * poll always reports a hang-up, which select ignores outside the read set. Returns if any counts.
 */
static bool drop_uncounted(struct pollfd *fds, size_t count)
{
	bool any = false;

	for (size_t i = 0; i < count; i++) {
		int counting = POLLNVAL;

		for (int set = 0; set < SET_COUNT; set++)
			counting |= fds[i].events & asked[set] ? counted[set] : 0;
		any |= (fds[i].revents & counting) != 0;
		if (fds[i].revents && !(fds[i].revents & counting))
			fds[i] = (struct pollfd){ .fd = -1 };
	}
	return any;
}

int select_start(struct select_call *call, int *end_asked, fd_set *const sets[3], uint64_t *timeout,
		 const sigset_t *mask)
{
	const int end = *end_asked = true_end(*end_asked);
	struct pollfd *fds;
	bool any_file = false;
	size_t count = 0;
	int result;

	call->fds_memory.mapping = call->poll.scratch.mapping = NULL;
	call->poll.pin_count = 0;
	for (int set = 0; set < SET_COUNT; set++)
		if (sets[set] && !user_can_read(sets[set], size_for(end)))
			return POLL_KERNEL;
	for (int fd = next_member(sets, 0, end); fd < end; fd = next_member(sets, fd + 1, end)) {
		any_file |= file_peek(fd) != NULL;
		count++;
	}
	if (!any_file)
		return POLL_KERNEL;
	fds = scratch_take(&call->fds_memory, count * sizeof(*fds));
	if (!fds)
		return -ENOMEM;
	count = 0;
	for (int fd = next_member(sets, 0, end); fd < end; fd = next_member(sets, fd + 1, end))
		fds[count++] = (struct pollfd){ .fd = fd, .events = events_of(sets, fd) };
	do
		result = poll_start(&call->poll, fds, count, timeout, mask);
	while (result > 0 && !drop_uncounted(fds, count));
	if (result >= 0)
		result = report(sets, end, fds, count);
	scratch_drop(&call->fds_memory);
	return result;
}
