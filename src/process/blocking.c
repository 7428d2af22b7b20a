#include "process/blocking.h"

#include <string.h>
#include <sys/time.h>

#include "base/clock.h"
#include "base/direction.h"
#include "base/sys.h"
#include "process/file.h"

/*
 * A negative timeout means "do not wait", but reads back as zero, which means "wait for ever". So
 * it is marked by a lock on the open file, which goes wherever the socket does. The first two bytes
 * are the directions'.
 */
#define FIRST_MARK (SOCKET_LOCK_HOLDER - 16)
#define MARK_EVER 2
#define MARK_UNKNOWN 3
/* From somewhere above this, a timeout reads back as zero too. */
#define ENDLESS_SECONDS INT32_MAX

static int lock_mark(int fd, int command, int mark, short type)
{
	struct flock lock = { .l_type = type, .l_start = FIRST_MARK + mark, .l_len = 1 };

	return sys_fcntl(fd, command, (long)&lock) ? F_UNLCK : lock.l_type;
}

static bool has_mark(int fd, int mark)
{
	return lock_mark(fd, F_GETLK, mark, F_WRLCK) != F_UNLCK;
}

void blocking_note_option(int fd, int name, const void *value)
{
	const int mark = name == SO_RCVTIMEO_OLD || name == SO_RCVTIMEO_NEW ? RX : TX;
	struct timeval time;

	if (name == SO_RCVLOWAT || !file_is_socket(file_peek(fd)))
		return;
	memcpy(&time, value, sizeof(time));
	if (time.tv_sec < 0) {
		lock_mark(fd, F_OFD_SETLK, MARK_EVER, F_RDLCK);
		lock_mark(fd, F_OFD_SETLK, mark, F_RDLCK);
	} else if (!timerisset(&time) || time.tv_sec >= ENDLESS_SECONDS) {
		lock_mark(fd, F_OFD_SETLK, mark, F_UNLCK);
	}
}

bool blocking_had_negative(struct blocking_cache *cache, int fd)
{
	if (!load_relaxed(&cache->had_negative))
		cache->had_negative = 1 + has_mark(fd, MARK_EVER);
	return load_relaxed(&cache->had_negative) > 1;
}

void blocking_note_unknown(int fd)
{
	lock_mark(fd, F_OFD_SETLK, MARK_EVER, F_RDLCK);
	lock_mark(fd, F_OFD_SETLK, MARK_UNKNOWN, F_RDLCK);
}

static uint64_t read_timeout(int fd, enum direction direction, bool had_negative)
{
	struct timeval time = { 0 };

	sys_getsockopt(fd, SOL_SOCKET, direction == RX ? SO_RCVTIMEO : SO_SNDTIMEO, &time,
		       sizeof(time));
	if (!timerisset(&time))
		return had_negative && has_mark(fd, (int)direction) ? 0 : FOREVER;
	return clock_from_timespec(&(struct timespec){ time.tv_sec, time.tv_usec * 1000 });
}

static struct blocking read_settings(int fd)
{
	struct blocking blocking = { .nonblocking = sys_fcntl(fd, F_GETFL, 0) & O_NONBLOCK };

	if (!blocking.nonblocking) {
		const bool had_negative = has_mark(fd, MARK_EVER);

		blocking.is_unknown = had_negative && has_mark(fd, MARK_UNKNOWN);
		blocking.timeout[RX] = read_timeout(fd, RX, had_negative);
		blocking.timeout[TX] = read_timeout(fd, TX, had_negative);
	}
	return blocking;
}

struct blocking blocking_find(struct blocking_cache *cache, struct lock *receive_lock,
			      const struct pollable *pollable, const struct holders *holders)
{
	struct blocking blocking;

	lock_take(receive_lock);
	if (unlikely(!cache->known)) {
		/* Another holder can change them at any time. */
		cache->known = !holders->shared;
		cache->copy = read_settings(pollable->fd);
	}
	blocking = cache->copy;
	lock_drop(receive_lock);
	return blocking;
}
