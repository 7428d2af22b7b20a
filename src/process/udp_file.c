#include "process/udp_file.h"

#include "base/pool.h"
#include "process/control_thread.h"
#include "process/process.h"
#include "process/unseen.h"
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
	error_queue_free(&dgram_of(file)->errors);
	pool_free(&udp_pool, container_of(file, struct udp, file));
}

static void move_file(struct file *file, int fd)
{
	dgram_move(dgram_of(file), fd);
}

static struct holders *holders_of(struct file *file)
{
	return &dgram_of(file)->eligibility.holders;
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
	dgram_hold(dgram_of(file), BOTH_DIRECTIONS, BLOCKER_NO_MEMORY);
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

static bool run_job(struct control_job *job)
{
	struct udp *udp = container_of(job, struct udp, dgram.pollable.job);
	bool is_settling;

	if (!file_try_hold(&udp->file))
		return false;
	dgram_refresh(&udp->dgram);
	udp_upkeep(udp);
	is_settling = dgram_is_settling(&udp->dgram);
	file_put(&udp->file);
	return is_settling;
}

static struct udp *allocate(int fd)
{
	struct udp *udp =
		process_is_sandboxed || process_is_vfork_child() ? NULL : pool_alloc(&udp_pool);

	if (!udp)
		return NULL;
	dgram_init(&udp->dgram, fd, unseen_vet);
	if (!udp->dgram.pollable.job.run)
		udp->dgram.pollable.job.run = run_job;
	return udp;
}

static void install(struct udp *udp, int fd)
{
	if (udp)
		file_install(&udp->file, &udp_file_ops, &udp->dgram.pollable, fd);
}

void udp_create(int fd)
{
	struct udp *udp = allocate(fd);

	if (udp && tap_is_on())
		udp->dgram.birth = clock_wall();
	install(udp, fd);
}

void udp_adopt(int fd, bool inherited)
{
	struct udp *udp = allocate(fd);

	if (!udp)
		return;
	holders_add(&udp->dgram.eligibility.holders, fd, 0);
	udp->dgram.eligibility.holders.foreign = inherited;
	dgram_lock(&udp->dgram);
	dgram_adopted(&udp->dgram);
	dgram_unlock(&udp->dgram);
	/* Its first call may be a poll, which must find it managed if it has a queue or groups. */
	dgram_upkeep(&udp->dgram);
	install(udp, fd);
}

void udp_upkeep(struct udp *udp)
{
	control_thread_ensure();
	if (dgram_upkeep(&udp->dgram))
		epoll_review(&udp->dgram.pollable);
	sleepers_tend_timers();
}

struct blocking udp_blocking(struct udp *udp)
{
	struct dgram *dgram = &udp->dgram;

	return blocking_find(&udp->blocking, &dgram->side[RX].lock, &dgram->pollable,
			     &dgram->eligibility.holders);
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
	uint32_t blockers;
	bool only_devices;
};

static void retire(struct udp *udp, void *context)
{
	const struct retirement *retirement = context;

	dgram_lock(&udp->dgram);
	dgram_retire(&udp->dgram, retirement->blockers, retirement->only_devices);
	dgram_unlock(&udp->dgram);
}

void udp_retire_all(uint32_t blockers, bool only_devices)
{
	udp_for_each(retire, &(struct retirement){ blockers, only_devices });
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
