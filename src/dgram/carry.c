/*
 * Carries what could not be moved to the kernel socket to the socket's next holder, if that runs
 * Shunt. The datagrams go into one closed lane, in a file that is named after the socket, since the
 * giver may be gone by then. Both read the lane, and so take each datagram once between them.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/folder.h"
#include "base/owner.h"
#include "base/sys.h"
#include "dgram/internal.h"

#define FOLDER "/dev/shm/"
#define PREFIX "shunt-queue-%" PRIx64 "-"
#define OPEN_SAFELY (O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC)

#ifndef SO_NETNS_COOKIE
#define SO_NETNS_COOKIE 71
#endif

struct path_name {
	char text[sizeof(FOLDER PREFIX) + 32];
};

static uint64_t read_cookie(int fd, int name)
{
	uint64_t cookie = 0;

	sys_getsockopt(fd, SOL_SOCKET, name, &cookie, sizeof(cookie));
	return cookie;
}

static struct queue_id id_of(int fd)
{
	return (struct queue_id){ read_cookie(fd, SO_NETNS_COOKIE), read_cookie(fd, SO_COOKIE) };
}

static struct path_name name_of_queue(struct queue_id id)
{
	struct path_name name;

	snprintf(name.text, sizeof(name.text), FOLDER PREFIX "%" PRIx64, id.network, id.socket);
	return name;
}

/* The giver has read it all, so no successor needs the file. */
static void release(struct lane *lane)
{
	const struct path_name name = name_of_queue(lane->file.id);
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

static struct lane *create_lane(int fd, uint32_t size, struct queue_id id)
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
		lane->file.id = id;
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

/* Whether the socket is gone, going by the first datagram in its file. 0 or 1, or an error. */
static int is_orphaned(int fd, uint64_t cookie)
{
	struct lane_prefix first = { 0 };
	const struct flow *flow = &first.arrival.flow;
	struct owner owner;
	uint64_t tail = 0;
	int error;

	/* Until its end is published, the file is still being written. */
	sys_call(SYS_pread64, fd, &tail, sizeof(tail), offsetof(struct lane_control, tail));
	if (!ring_position(tail) ||
	    sys_call(SYS_pread64, fd, &first, sizeof(first),
		     LANE_HEADER_SIZE + sizeof(struct lane_record)) != sizeof(first))
		return -EINVAL;
	error = owner_find_receiver(&owner, &flow->remote, &flow->local);
	if (error)
		return error == -ENOENT ? 1 : error;
	/* A group's port is shared. */
	return owner.cookie != cookie && !endpoint_is_multicast(&flow->local);
}

/* Nobody is there to delete a file when the last holder of its socket is a program without Shunt.
 */
static void sweep(uint64_t network)
{
	struct path_name prefix;
	const int length = snprintf(prefix.text, sizeof(prefix.text), PREFIX, network);
	struct folder folder;

	if (folder_open(&folder, FOLDER) < 0)
		return;
	for (const char *name; (name = folder_next(&folder));) {
		const int fd = strncmp(name, prefix.text, (size_t)length)
				       ? -1
				       : (int)sys_call(SYS_openat, folder.fd, name,
						       O_RDONLY | OPEN_SAFELY);

		if (fd < 0)
			continue;
		if (is_orphaned(fd, strtoull(name + length, NULL, 16)) == 1)
			sys_call(SYS_unlinkat, folder.fd, name, 0);
		sys_close(fd);
	}
	sys_close(folder.fd);
}

void carry_leave(struct dgram *dgram, int socket)
{
	struct queue *queue = &dgram->queue;
	struct lane *lane = NULL;
	struct path_name name;
	struct queue_id id;
	int fd;

	if (queue_is_empty(queue))
		return;
	id = id_of(socket);
	name = name_of_queue(id);
	sys_call(SYS_unlinkat, AT_FDCWD, name.text, 0);
	fd = (int)sys_call(SYS_openat, AT_FDCWD, name.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC,
			   0600);
	if (fd < 0)
		return;
	lock_take(&dgram->sink_lock);
	if (queue_add(queue, NULL, QUEUE_MAX_LANES))
		lane = create_lane(fd, size_for(queue), id);
	if (lane) {
		fill(dgram, lane, fd);
		queue_add(queue, lane, QUEUE_MAX_LANES);
	}
	lock_drop(&dgram->sink_lock);
	if (!lane || !lane->position)
		sys_call(SYS_unlinkat, AT_FDCWD, name.text, 0);
	/* Finding this socket shows that this thread can see those of its network namespace. */
	else if (id.network && !is_orphaned(fd, id.socket))
		sweep(id.network);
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
	const struct path_name name = name_of_queue(id_of(dgram_fd(dgram)));
	const int fd = (int)sys_call(SYS_openat, AT_FDCWD, name.text, O_RDWR | OPEN_SAFELY);
	struct lane *lane;
	uint32_t size;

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
