#include "base/ownfd.h"

#include <errno.h>
#include <limits.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fdmap.h"
#include "base/sys.h"

/* The kernel's table grows to the highest number and fork copies it, so "high" has a ceiling. */
#define HIGHEST_BASE 4096
#define ROOM_BELOW_LIMIT 64
/* A call may give out two numbers, and Shunt needs as many for a moment to let go of its own. */
#define MARGIN 4
/* Having given way, Shunt comes back once so many of the highest numbers are free. */
#define ROOM_LOOKED_AT 24
#define ROOM_TO_RETURN 12
#define ROOM_LOOK_INTERVAL (100 * MILLISECOND)

struct lock ownfd_lock;
_Atomic uint32_t sets_begun, sets_made;
_Atomic int ownfd_crowded_from = INT_MAX;
static struct fdmap slots;
static int count;
static _Atomic uint64_t next_room_look; /* 0 unless Shunt has given way */

static void clear_slot(int fd)
{
	count -= ownfd_is(fd);
	fdmap_set(&slots, fd, NULL);
}

/* The program has every number below one that it is given. */
static int find_crowded_from(void)
{
	struct rlimit limit = { 0 };

	if (!count || sys_call(SYS_prlimit64, 0, RLIMIT_NOFILE, NULL, &limit) ||
	    (rlim_t)ownfd_next(0) >= limit.rlim_cur)
		return INT_MAX;
	return (int)min_u64(limit.rlim_cur, INT_MAX) - count - MARGIN;
}

void ownfd_review_limit(void)
{
	store_relaxed(&ownfd_crowded_from, find_crowded_from());
}

bool ownfd_give_way(int fd)
{
	bool is_crowded;

	lock_take(&ownfd_lock);
	ownfd_review_limit();
	is_crowded = fd >= ownfd_crowded_from;
	if (is_crowded)
		next_room_look = clock_coarse() + ROOM_LOOK_INTERVAL;
	lock_drop(&ownfd_lock);
	return is_crowded;
}

static bool has_room(void)
{
	struct pollfd highest[ROOM_LOOKED_AT] = { 0 };
	struct rlimit limit = { 0 };
	size_t looked_at = 0, room = 0;

	sys_call(SYS_prlimit64, 0, RLIMIT_NOFILE, NULL, &limit);
	for (int fd = (int)min_u64(limit.rlim_cur, INT_MAX); fd && looked_at < ROOM_LOOKED_AT;)
		highest[looked_at++].fd = --fd;
	sys_poll_now(highest, looked_at);
	for (size_t i = 0; i < looked_at; i++)
		room += highest[i].revents == POLLNVAL;
	return room >= ROOM_TO_RETURN;
}

bool ownfd_is_short(void)
{
	uint64_t due = next_room_look;

	if (due && clock_coarse() >= due)
		atomic_compare_exchange_strong(&next_room_look, &due,
					       has_room() ? 0
							  : clock_coarse() + ROOM_LOOK_INTERVAL);
	return next_room_look;
}

static int duplicate_from(int fd, rlim_t lowest)
{
	return sys_fcntl(fd, F_DUPFD_CLOEXEC, (long)lowest);
}

/* From `lowest` on, or from the soft limit if that is 0. */
static int duplicate_above_limit(int fd, rlim_t lowest, const struct rlimit *limit)
{
	const struct rlimit raised = { limit->rlim_max, limit->rlim_max };
	struct rlimit previous = *limit;
	int copy;

	if (limit->rlim_cur >= limit->rlim_max ||
	    sys_call(SYS_prlimit64, 0, RLIMIT_NOFILE, &raised, &previous))
		return -EMFILE;
	copy = duplicate_from(fd, lowest ? lowest : previous.rlim_cur);
	sys_call(SYS_prlimit64, 0, RLIMIT_NOFILE, &previous, NULL);
	return copy;
}

static int duplicate_high(int fd)
{
	struct rlimit limit = { 0 };
	int copy = (int)sys_call(SYS_prlimit64, 0, RLIMIT_NOFILE, NULL, &limit);

	if (copy < 0)
		return copy;
	if (limit.rlim_cur > HIGHEST_BASE + ROOM_BELOW_LIMIT)
		return duplicate_from(fd, HIGHEST_BASE);
	copy = duplicate_above_limit(fd, 0, &limit);
	if (copy >= 0)
		return copy;
	/* No room above: use at most the top quarter of what the application may need. */
	return duplicate_from(fd, limit.rlim_cur - min_u64(ROOM_BELOW_LIMIT, limit.rlim_cur / 4));
}

int ownfd_duplicate_at(int fd, int number)
{
	struct rlimit limit = { 0 };
	int copy;

	lock_take(&ownfd_lock);
	copy = duplicate_from(fd, (rlim_t)number);
	if (copy == -EINVAL && !sys_call(SYS_prlimit64, 0, RLIMIT_NOFILE, NULL, &limit))
		copy = duplicate_above_limit(fd, (rlim_t)number, &limit);
	lock_drop(&ownfd_lock);
	if (copy >= 0 && copy != number)
		sys_close(copy);
	return copy == number ? 0 : -EMFILE;
}

/* Needs ownfd_lock. */
static int renumber(int *slot, bool is_vital)
{
	int copy = duplicate_high(*slot);

	for (rlim_t lowest = HIGHEST_BASE; is_vital && copy < 0 && lowest > STDERR_FILENO + 1;
	     lowest /= 2)
		copy = duplicate_from(*slot, lowest / 4 * 3);
	if (copy < 0)
		return copy == -EINVAL ? -EMFILE : copy;
	if (!fdmap_set(&slots, copy, slot)) {
		sys_close(copy);
		return -ENOMEM;
	}
	count++;
	__atomic_store_n(slot, copy, __ATOMIC_RELAXED);
	ownfd_review_limit();
	return 0;
}

static int adopt(int *slot, bool is_vital)
{
	const int original = *slot;
	int error;

	lock_take(&ownfd_lock);
	error = !is_vital && ownfd_is_short() ? -EMFILE : renumber(slot, is_vital);
	if (!error)
		sys_close(original);
	lock_drop(&ownfd_lock);
	return error;
}

int ownfd_adopt(int *slot)
{
	return adopt(slot, false);
}

static int adopt_result(int *slot, long result, bool is_vital)
{
	int error = (int)result;

	if (result >= 0) {
		__atomic_store_n(slot, (int)result, __ATOMIC_RELAXED);
		error = adopt(slot, is_vital);
		if (!error)
			return 0;
		sys_close(*slot);
	}
	__atomic_store_n(slot, -1, __ATOMIC_RELAXED);
	return error;
}

int ownfd_open(int *slot, long result)
{
	return adopt_result(slot, result, false);
}

int ownfd_open_epoll(int *slot)
{
	int error;

	sets_begun++;
	error = ownfd_open(slot, sys_call(SYS_epoll_create1, O_CLOEXEC));
	sets_made++;
	return error;
}

int ownfd_keep(int *slot, int fd)
{
	return adopt_result(slot, sys_fcntl(fd, F_DUPFD_CLOEXEC, 0), true);
}

void ownfd_close(int *slot)
{
	lock_take(&ownfd_lock);
	if (*slot >= 0) {
		clear_slot(*slot);
		sys_close(*slot);
		__atomic_store_n(slot, -1, __ATOMIC_RELAXED);
	}
	lock_drop(&ownfd_lock);
}

void ownfd_release(const int *slot)
{
	lock_take(&ownfd_lock);
	if (fdmap_get(&slots, *slot) == slot)
		clear_slot(*slot);
	lock_drop(&ownfd_lock);
}

bool ownfd_is(int fd)
{
	return fdmap_get(&slots, fd) != NULL;
}

int ownfd_next(int from)
{
	return fdmap_next(&slots, from);
}

int *ownfd_move(int fd)
{
	int *slot;

	lock_take(&ownfd_lock);
	slot = fdmap_get(&slots, fd);
	if (slot && renumber(slot, false))
		slot = NULL;
	if (slot)
		clear_slot(fd);
	lock_drop(&ownfd_lock);
	return slot;
}

void ownfd_close_all(void)
{
	next_room_look = 0;
	for (int fd = ownfd_next(0); fd >= 0; fd = ownfd_next(fd + 1))
		ownfd_close(fdmap_get(&slots, fd));
}
