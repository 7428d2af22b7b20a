/*
 * Carries what could not be moved to the kernel socket to the socket's next holder, if that runs
 * Shunt. The datagrams go into one closed lane, in a file that is named after the socket, since the
 * giver may be gone by then. Both read the lane, and so take each datagram once between them.
 */
#include <inttypes.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/sys.h"
#include "dgram/internal.h"

struct path_name {
	char text[sizeof("/dev/shm/shunt-queue-") + 16];
};

static struct path_name name_of_queue(uint64_t cookie)
{
	struct path_name name;

	snprintf(name.text, sizeof(name.text), "/dev/shm/shunt-queue-%" PRIx64, cookie);
	return name;
}

/* The giver has read it all, so no successor needs the file. */
static void release(struct lane *lane)
{
	const struct path_name name = name_of_queue(lane->file.cookie);
	struct stat file = { 0 };

	if (lane_is_empty(lane) &&
	    !sys_call(SYS_newfstatat, AT_FDCWD, name.text, &file, AT_SYMLINK_NOFOLLOW) &&
	    file.st_ino == lane->file.inode)
		sys_call(SYS_unlinkat, AT_FDCWD, name.text, 0);
}

static struct lane *map_lane(int fd, uint32_t size)
{
	struct lane *lane = lane_create(fd, size);

	if (lane) {
		lane->prefix_size = sizeof(struct lane_prefix);
		lane->inherited = true;
	}
	return lane;
}

/* Enough for records of nothing, each of which gains a prefix. */
static uint32_t size_for(const struct queue *queue)
{
	uint64_t bytes = 0;

	queue_for_each(lane, queue)
		bytes += min_u64(lane_end(lane) - load_relaxed(&lane->control->head), lane->size);
	bytes *= 2 + sizeof(struct lane_prefix) / sizeof(struct lane_record);
	return lane_size_for((uint32_t)min_u64(bytes, LANE_MAX_SIZE));
}

static struct lane *create_lane(int fd, uint32_t size, uint64_t cookie)
{
	struct rlimit limit = { .rlim_cur = RLIM_INFINITY };
	struct stat file = { 0 };
	struct lane *lane;

	sys_call(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit);
	if (lane_memory_size(size) > limit.rlim_cur || sys_call(SYS_fstat, fd, &file) ||
	    sys_call(SYS_ftruncate, fd, lane_memory_size(size)) ||
	    sys_call(SYS_fallocate, fd, 0, 0, LANE_HEADER_SIZE))
		return NULL;
	lane = map_lane(fd, size);
	if (lane) {
		lane->file.cookie = cookie;
		lane->file.inode = file.st_ino;
		lane->release = release;
		lane_open(lane, size);
	}
	return lane;
}

/* False if there is no room, in the lane or in the file system, where a store would be SIGBUS. */
static bool append(struct lane *lane, int fd, const struct queued *queued)
{
	const uint64_t start = lane->position, size = lane_record_size(lane, queued->record.size);
	struct lane_prefix storage;
	struct iovec parts[2];

	if (start + size > lane->size ||
	    sys_call(SYS_fallocate, fd, 0, LANE_HEADER_SIZE + start, size))
		return false;
	lane_locate(queued->lane, queued_payload(queued), queued->record.size, parts);
	lane_put(lane, queued_prefix(queued, &storage),
		 &(struct datagram){ parts, 2, queued->record.size, queued->record.flags },
		 queued->record.time);
	if (!queued_pop(queued))
		lane->position = start;
	return true;
}

static void fill(struct dgram *dgram, struct lane *lane, int fd)
{
	struct queued next;

	while (queue_peek(&dgram->queue, load_relaxed(&dgram->sink.capacity), &next)) {
		/* Whoever reads on gets the kernel's copy. */
		if (next.record.flags & DATAGRAM_MIRRORED && next.lane->prefix_size)
			queued_pop(&next);
		else if (!append(lane, fd, &next))
			break;
	}
	lane_publish(lane);
	lane_close(lane);
}

void carry_leave(struct dgram *dgram)
{
	const struct path_name name = name_of_queue(dgram->options.cookie);
	struct queue *queue = &dgram->queue;
	struct lane *lane = NULL;
	int fd;

	if (queue_is_empty(queue))
		return;
	sys_call(SYS_unlinkat, AT_FDCWD, name.text, 0);
	fd = (int)sys_call(SYS_openat, AT_FDCWD, name.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC,
			   0600);
	if (fd < 0)
		return;
	lock_take(&dgram->sink_lock);
	if (queue_add(queue, NULL, QUEUE_MAX_LANES))
		lane = create_lane(fd, size_for(queue), dgram->options.cookie);
	if (lane) {
		fill(dgram, lane, fd);
		queue_add(queue, lane, QUEUE_MAX_LANES);
	}
	lock_drop(&dgram->sink_lock);
	if (!lane || !lane->position)
		sys_call(SYS_unlinkat, AT_FDCWD, name.text, 0);
	sys_close(fd);
	dgram->receiver.choice = CHOICE_NONE;
}

/* Another user could forge datagrams, or shrink the file under us. */
static uint32_t lane_size_in(int fd)
{
	struct stat file = { 0 };
	uint64_t size;

	if (sys_call(SYS_fstat, fd, &file) || !S_ISREG(file.st_mode) || file.st_nlink != 1 ||
	    file.st_uid != (uid_t)sys_call(SYS_geteuid))
		return 0;
	size = (uint64_t)file.st_size - LANE_HEADER_SIZE;
	return size >= lane_size_for(0) && size <= LANE_MAX_SIZE && !(size & (size - 1))
		       ? (uint32_t)size
		       : 0;
}

void carry_collect(struct dgram *dgram)
{
	struct path_name name;
	struct lane *lane;
	uint64_t cookie = 0;
	uint32_t size;
	int fd;

	sys_getsockopt(dgram_fd(dgram), SOL_SOCKET, SO_COOKIE, &cookie, sizeof(cookie));
	name = name_of_queue(cookie);
	fd = (int)sys_call(SYS_openat, AT_FDCWD, name.text,
			   O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
	if (fd < 0)
		return;
	size = lane_size_in(fd);
	lane = size ? map_lane(fd, size) : NULL;
	sys_close(fd);
	if (!lane)
		return;
	sys_call(SYS_unlinkat, AT_FDCWD, name.text, 0);
	lock_take(&dgram->sink_lock);
	queue_add(&dgram->queue, lane, QUEUE_MAX_LANES);
	lock_drop(&dgram->sink_lock);
	dgram_want_upkeep(dgram);
}
