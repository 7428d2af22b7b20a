/*
 * Carries what could not be moved to the kernel socket to the socket's next holder, if that runs
 * Shunt. The datagrams go into one closed ring, in a file that is named after the socket, since the
 * giver may be gone by then. All holders read the ring, and so take each datagram once between
 * them. A fork makes one too, or the child's exec would take the datagrams from its parent.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/folder.h"
#include "base/sys.h"
#include "session/owner.h"
#include "udp/internal.h"

#define FOLDER "/dev/shm/"
/* The number is the format's. */
#define PREFIX "shunt-queue3-%" PRIx64 "-"
#define OPEN_SAFELY (O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC)

/* Who needs the file's name: its maker until it lets go, and each successor until it has come. */
#define NEED_OF_MAKER UINT32_C(1)
#define NEED_OF_SUCCESSOR UINT32_C(2)

struct path_name {
	char text[sizeof(FOLDER PREFIX) + 32];
};

static struct queue_id id_of(int fd)
{
	return (struct queue_id){ sys_socket_cookie(fd, SO_NETNS_COOKIE),
				  sys_socket_cookie(fd, SO_COOKIE) };
}

static struct path_name name_of_queue(struct queue_id id)
{
	struct path_name name;

	snprintf(name.text, sizeof(name.text), FOLDER PREFIX "%" PRIx64, id.network, id.socket);
	return name;
}

static bool has_name(const struct dgram_ring *ring)
{
	struct stat file = { 0 };

	return ring->file.inode &&
	       !sys_call(SYS_newfstatat, AT_FDCWD, name_of_queue(ring->file.id).text, &file,
			 AT_SYMLINK_NOFOLLOW) &&
	       file.st_ino == ring->file.inode;
}

static void drop_need(const struct dgram_ring *ring, uint32_t need)
{
	if ((atomic_fetch_sub(&ring->control->name_needs, need) <= need ||
	     dgram_ring_is_empty(ring)) &&
	    has_name(ring))
		sys_call(SYS_unlinkat, AT_FDCWD, name_of_queue(ring->file.id).text, 0);
}

static void release(struct dgram_ring *ring)
{
	drop_need(ring, ring->file.is_maker ? NEED_OF_MAKER : 0);
	ring->file.is_maker = false;
}

void carry_let_go(struct dgram *dgram)
{
	queue_for_each(ring, &dgram->queue)
		if (ring->release == release)
			release(ring);
}

static struct dgram_ring *map_ring(int fd, uint32_t size, struct queue_id id)
{
	struct dgram_ring *ring = dgram_ring_create(fd, size);
	struct stat file = { 0 };

	if (ring) {
		sys_call(SYS_fstat, fd, &file);
		ring->file.id = id;
		ring->file.inode = file.st_ino;
		ring->release = release;
		ring->prefix_size = sizeof(struct dgram_ring_prefix);
		ring->inherited = true;
	}
	return ring;
}

/* Enough for records of nothing, each of which gains a prefix. */
static uint32_t size_for(const struct queue *queue)
{
	uint64_t bytes = 0;

	queue_for_each(ring, queue)
		if (!dgram_ring_is_empty(ring))
			bytes += min_u64(dgram_ring_end(ring) - load_relaxed(&ring->control->head),
					 ring->size);
	bytes *= 2 + sizeof(struct dgram_ring_prefix) / sizeof(struct dgram_ring_record);
	return dgram_ring_size_for((uint32_t)min_u64(bytes, DGRAM_RING_MAX_SIZE));
}

static struct dgram_ring *create_ring(int fd, uint32_t size, struct queue_id id)
{
	struct rlimit limit = { .rlim_cur = RLIM_INFINITY };
	struct dgram_ring *ring;

	sys_call(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit);
	if (dgram_ring_memory_size(size) > limit.rlim_cur ||
	    sys_call(SYS_ftruncate, fd, dgram_ring_memory_size(size)) ||
	    sys_call(SYS_fallocate, fd, 0, 0, DGRAM_RING_HEADER_SIZE))
		return NULL;
	ring = map_ring(fd, size, id);
	if (ring) {
		ring->file.is_maker = true;
		store_relaxed(&ring->control->name_needs, NEED_OF_MAKER);
		dgram_ring_open(ring, size);
	}
	return ring;
}

/* False if there is no room, in the ring or in the file system, where a store would be SIGBUS. */
static bool append(struct dgram_ring *ring, int fd, const struct queued *queued)
{
	const uint64_t start = ring->position,
		       size = dgram_ring_record_size(ring, queued->record.size);
	struct dgram_ring_prefix storage;
	struct iovec parts[2];

	if (start + size > ring->size ||
	    sys_call(SYS_fallocate, fd, 0, DGRAM_RING_HEADER_SIZE + start, size))
		return false;
	dgram_ring_locate(queued->ring, queued_payload(queued), queued->record.size, parts);
	dgram_ring_put(ring, queued_prefix(queued, &storage),
		       &(struct datagram){ .parts = parts,
					   .size = queued->record.size,
					   .flags = queued->record.flags,
					   .traffic_class = queued->record.traffic_class },
		       queued->record.time);
	if (!queued_pop(queued))
		ring->position = start;
	return true;
}

static void fill(struct dgram *dgram, struct dgram_ring *ring, int fd)
{
	struct queued next;

	while (queue_peek(&dgram->queue, load_relaxed(&dgram->sink.capacity), &next)) {
		/* Whoever reads on gets the kernel's copy. */
		if (next.record.flags & DATAGRAM_MIRRORED && next.ring->prefix_size)
			queued_pop(&next);
		else if (!append(ring, fd, &next))
			break;
	}
	dgram_ring_publish(ring);
	dgram_ring_close(ring);
}

/* Whether the socket is gone, going by the first datagram in its file. 0 or 1, or an error. */
static int is_orphaned(int fd, uint64_t cookie)
{
	struct dgram_ring_prefix first = { 0 };
	const struct flow *flow = &first.arrival.flow;
	struct owner owner;
	uint64_t tail = 0;
	int error;

	/* Until its end is published, the file is still being written. */
	sys_call(SYS_pread64, fd, &tail, sizeof(tail), offsetof(struct dgram_ring_control, tail));
	if (!ring_position(tail) ||
	    sys_call(SYS_pread64, fd, &first, sizeof(first),
		     DGRAM_RING_HEADER_SIZE + sizeof(struct dgram_ring_record)) != sizeof(first))
		return -EINVAL;
	error = owner_find_receiver(&owner, &flow->remote, &flow->local, first.arrival.interface);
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

/* Whether the queue is left where it is: in a file already, or with a parent that goes on filling
 * it. */
static bool stays(const struct queue *queue, uint32_t need)
{
	struct dgram_ring *filled = NULL;

	queue_for_each(ring, queue) {
		if (dgram_ring_is_empty(ring))
			continue;
		if (filled)
			return false;
		filled = ring;
	}
	if (!filled || (filled->inherited && filled->prefix_size && dgram_ring_is_open(filled)))
		return true;
	return filled->file.inode && atomic_fetch_add(&filled->control->name_needs, need) &&
	       has_name(filled);
}

void carry_leave(struct dgram *dgram, int socket, bool has_successor)
{
	const uint32_t need = has_successor ? NEED_OF_SUCCESSOR : 0;
	struct queue *queue = &dgram->queue;
	struct dgram_ring *ring = NULL;
	struct path_name name;
	struct queue_id id;
	int fd;

	if (stays(queue, need))
		return;
	id = id_of(socket);
	name = name_of_queue(id);
	sys_call(SYS_unlinkat, AT_FDCWD, name.text, 0);
	fd = (int)sys_call(SYS_openat, AT_FDCWD, name.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC,
			   0600);
	if (fd < 0)
		return;
	lock_take(&dgram->sink_lock);
	if (queue_add(queue, NULL, QUEUE_MAX_RINGS))
		ring = create_ring(fd, size_for(queue), id);
	if (ring) {
		atomic_fetch_add(&ring->control->name_needs, need);
		fill(dgram, ring, fd);
		queue_add(queue, ring, QUEUE_MAX_RINGS);
	}
	lock_drop(&dgram->sink_lock);
	if (!ring || !ring->position)
		sys_call(SYS_unlinkat, AT_FDCWD, name.text, 0);
	/* Finding this socket shows that this thread can see those of its network namespace. */
	else if (id.network && !is_orphaned(fd, id.socket))
		sweep(id.network);
	sys_close(fd);
	dgram->receiver.choice = CHOICE_NONE;
}

/* Another user could forge datagrams, or shrink the file under us. */
static uint32_t dgram_ring_size_in(int fd)
{
	struct stat file = { 0 };
	uint64_t size;

	if (sys_call(SYS_fstat, fd, &file) || !S_ISREG(file.st_mode) || file.st_nlink != 1 ||
	    file.st_uid != (uid_t)sys_call(SYS_geteuid))
		return 0;
	size = (uint64_t)file.st_size - DGRAM_RING_HEADER_SIZE;
	return size >= dgram_ring_size_for(0) && size <= DGRAM_RING_MAX_SIZE &&
			       is_power_of_two(size)
		       ? (uint32_t)size
		       : 0;
}

void carry_collect(struct dgram *dgram)
{
	const struct queue_id id = id_of(dgram_fd(dgram));
	const int fd =
		(int)sys_call(SYS_openat, AT_FDCWD, name_of_queue(id).text, O_RDWR | OPEN_SAFELY);
	struct dgram_ring *ring;
	uint32_t size;

	if (fd < 0)
		return;
	size = dgram_ring_size_in(fd);
	ring = size ? map_ring(fd, size, id) : NULL;
	sys_close(fd);
	if (!ring)
		return;
	drop_need(ring, load_relaxed(&ring->control->name_needs) >= NEED_OF_SUCCESSOR
				? NEED_OF_SUCCESSOR
				: 0);
	lock_take(&dgram->sink_lock);
	queue_add(&dgram->queue, ring, QUEUE_MAX_RINGS);
	lock_drop(&dgram->sink_lock);
	dgram_want_upkeep(dgram);
}
