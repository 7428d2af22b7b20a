#include "socket/udp.h"

#include "base/pool.h"
#include "socket/process.h"
#include "wait/epoll.h"

static struct pool udp_pool = { .object_size = sizeof(struct udp),
				.kept_size = offsetof(struct udp, dgram.stats) };

static struct dgram *dgram_of(struct file *file)
{
	return &container_of(file, struct udp, file)->dgram;
}

static void close_file(struct file *file)
{
	dgram_close(dgram_of(file));
}

static void free_file(struct file *file)
{
	pool_free(&udp_pool, container_of(file, struct udp, file));
}

static void move_file(struct file *file, int fd)
{
	dgram_move(dgram_of(file), fd);
}

static struct holders *holders_of(struct file *file)
{
	return &dgram_of(file)->holders;
}

static void count_stdio(struct file *file, uint32_t directions, int change)
{
	dgram_lock(dgram_of(file));
	dgram_count_stdio(dgram_of(file), directions, change);
	dgram_unlock(dgram_of(file));
}

static void lose_track(struct file *file)
{
	dgram_lock(dgram_of(file));
	dgram_hold(dgram_of(file), BOTH_DIRECTIONS, REASON_NO_MEMORY);
	dgram_unlock(dgram_of(file));
}

static bool lock_file(struct file *file)
{
	dgram_lock(dgram_of(file));
	return true;
}

static void unlock_file(struct file *file)
{
	dgram_unlock(dgram_of(file));
}

static void inherit(struct file *file)
{
	dgram_inherit(dgram_of(file));
}

const struct file_ops udp_file_ops = {
	.close = close_file,
	.free = free_file,
	.move = move_file,
	.holders = holders_of,
	.count_stdio = count_stdio,
	.lose_track = lose_track,
	.try_lock = lock_file,
	.unlock = unlock_file,
	.inherit = inherit,
};

bool udp_is_kind(int domain, int type, int protocol)
{
	return (domain == AF_INET || domain == AF_INET6) &&
	       (type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) == SOCK_DGRAM &&
	       (protocol == 0 || protocol == IPPROTO_UDP);
}

static struct udp *allocate(int fd)
{
	struct udp *udp =
		process_is_sandboxed || process_is_vfork_child() ? NULL : pool_alloc(&udp_pool);

	if (udp)
		dgram_init(&udp->dgram, fd);
	return udp;
}

static void install(struct udp *udp, int fd)
{
	if (udp)
		file_install(&udp->file, &udp_file_ops, &udp->dgram.pollable, fd);
}

void udp_adopt(int fd, bool inherited)
{
	struct udp *udp = allocate(fd);

	if (!udp)
		return;
	holders_add(&udp->dgram.holders, fd);
	udp->dgram.holders.foreign = inherited;
	dgram_lock(&udp->dgram);
	dgram_adopted(&udp->dgram);
	dgram_unlock(&udp->dgram);
	/* Its first call may be a poll, which must find it managed if it has a queue or groups. */
	dgram_upkeep(&udp->dgram);
	install(udp, fd);
}

void udp_upkeep(struct udp *udp)
{
	if (dgram_upkeep(&udp->dgram))
		epoll_review(&udp->dgram.pollable);
}

void udp_give(struct udp *udp, int fd, bool in_vfork_child)
{
	dgram_lock(&udp->dgram);
	blocking_forget(&udp->blocking);
	dgram_hand_off(&udp->dgram, fd, in_vfork_child);
	dgram_unlock(&udp->dgram);
}

void udp_requeue(struct udp *udp, void *context)
{
	struct dgram *dgram = &udp->dgram;

	(void)context;
	dgram_lock(dgram);
	if (!queue_is_empty(&dgram->queue))
		dgram_hand_off(dgram, dgram->pollable.fd, false);
	dgram_unlock(dgram);
}

void udp_for_each(void (*visit)(struct udp *udp, void *context), void *context)
{
	list_for_each(node, &files) {
		struct udp *udp = udp_of(container_of(node, struct file, node));

		if (udp && load_relaxed(&udp->file.references))
			visit(udp, context);
	}
}

struct retirement {
	enum reason reason;
	bool only_rdma;
};

static void retire(struct udp *udp, void *context)
{
	const struct retirement *retirement = context;

	dgram_lock(&udp->dgram);
	dgram_retire(&udp->dgram, retirement->reason, retirement->only_rdma);
	dgram_unlock(&udp->dgram);
}

void udp_retire_all(enum reason reason, bool only_rdma)
{
	udp_for_each(retire, &(struct retirement){ reason, only_rdma });
}

static void look_after(struct udp *udp, void *context)
{
	(void)context;
	udp_upkeep(udp);
}

void udp_upkeep_all(void)
{
	udp_for_each(look_after, NULL);
}

/* Enters Shunt and takes both locks, if the descriptor is a UDP socket. */
static struct udp *enter(int fd)
{
	struct file *file;
	struct udp *udp;

	if (!udp_of(file_peek(fd)))
		return NULL;
	thread_enter();
	file = file_get(fd);
	udp = udp_of(file);
	if (udp) {
		dgram_lock(&udp->dgram);
		return udp;
	}
	if (file)
		file_put(file);
	thread_leave();
	return NULL;
}

static void leave(struct udp *udp)
{
	dgram_unlock(&udp->dgram);
	udp_upkeep(udp);
	file_put(&udp->file);
	thread_leave();
}

void udp_created(int fd)
{
	if (fd < 0 || thread_is_inside())
		return;
	process_start();
	thread_enter();
	install(allocate(fd), fd);
	thread_leave();
}

void udp_addressed(int fd, const struct sockaddr *remote, socklen_t size)
{
	struct udp *udp = enter(fd);
	struct endpoint peer = { 0 };

	if (!udp)
		return;
	if (remote)
		endpoint_from_sockaddr(&peer, remote, size);
	dgram_addresses_changed(&udp->dgram, remote ? &peer : NULL);
	leave(udp);
}

void udp_option_set(int fd, int level, int name, const void *value, socklen_t size)
{
	struct udp *udp =
		udp_of(file_peek(fd)) && dgram_follows_option(level, name) ? enter(fd) : NULL;

	if (!udp)
		return;
	dgram_option_set(&udp->dgram, level, name, value, size);
	leave(udp);
}

void udp_settings_changed(int fd)
{
	struct udp *udp = enter(fd);

	if (!udp)
		return;
	blocking_forget(&udp->blocking);
	leave(udp);
}

void udp_hold(int fd, uint32_t directions, enum reason reason)
{
	struct udp *udp = enter(fd);

	if (!udp)
		return;
	dgram_hold(&udp->dgram, directions, reason);
	leave(udp);
}

bool udp_seal(int fd)
{
	struct udp *udp = enter(fd);

	if (!udp)
		return false;
	dgram_bar(&udp->dgram, REASON_REQUESTED);
	leave(udp);
	return true;
}

bool udp_has_queued(int fd)
{
	struct udp *udp = enter(fd);
	bool has_queued;

	if (!udp)
		return false;
	has_queued = !queue_is_empty(&udp->dgram.queue);
	leave(udp);
	return has_queued;
}

int udp_next_size(int fd)
{
	struct udp *udp = enter(fd);
	int size;

	if (!udp)
		return -1;
	size = dgram_next_size(&udp->dgram);
	leave(udp);
	return size;
}

uint64_t udp_last_arrival(int fd)
{
	struct udp *udp = enter(fd);
	uint64_t time;

	if (!udp)
		return 0;
	time = dgram_last_arrival(&udp->dgram);
	leave(udp);
	return time;
}
