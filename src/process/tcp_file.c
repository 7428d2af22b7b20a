#include "process/tcp_file.h"

#include <errno.h>
#include <linux/tcp.h>

#include "base/pool.h"
#include "base/sys.h"
#include "process/control_thread.h"
#include "process/process.h"
#include "process/reclaim.h"
#include "process/unseen.h"
#include "tcp/position.h"
#include "wait/epoll.h"

static struct pool tcp_pool = { .object_size = sizeof(struct tcp),
				.kept_size = offsetof(struct tcp, stream.link) };

static struct stream *stream_of(struct file *file)
{
	return &container_of(file, struct tcp, file)->stream;
}

static void close_file(struct file *file)
{
	stream_close(stream_of(file));
}

static void free_file(struct file *file)
{
	struct tcp *tcp = container_of(file, struct tcp, file);

	error_queue_free(&tcp->stream.stamps.errors);
	pool_free(&tcp_pool, tcp);
}

static void move_file(struct file *file, int fd)
{
	stream_move(stream_of(file), fd);
}

static struct holders *holders_of(struct file *file)
{
	return &stream_of(file)->eligibility.holders;
}

static void count_stdio(struct file *file, uint32_t directions, int change)
{
	stream_count_stdio(stream_of(file), directions, change);
}

static void lose_track(struct file *file)
{
	stream_hold(stream_of(file), BOTH_DIRECTIONS, BLOCKER_NO_MEMORY, FOREVER);
}

/* Whoever holds a stream's lock wants no other file's, so waiting for it is safe. */
static bool lock_file(struct file *file)
{
	stream_lock(stream_of(file));
	return true;
}

static void unlock_file(struct file *file)
{
	stream_unlock(stream_of(file));
}

static void inherit(struct file *file)
{
	stream_inherit(stream_of(file));
}

const struct file_ops tcp_file_ops = {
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

bool tcp_is_kind(int domain, int type, int protocol)
{
	return (domain == AF_INET || domain == AF_INET6) &&
	       (type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) == SOCK_STREAM &&
	       (protocol == 0 || protocol == IPPROTO_TCP);
}

struct tcp *tcp_get(int fd)
{
	struct file *file = file_get(fd);
	struct tcp *tcp = tcp_of(file);

	if (file && !tcp)
		file_put(file);
	return tcp;
}

static bool run_job(struct control_job *job)
{
	struct tcp *tcp = container_of(job, struct tcp, stream.pollable.job);
	bool was_managed, is_settling;

	if (!file_try_hold(&tcp->file))
		return false;
	was_managed = tcp->stream.pollable.managed;
	tcp_upkeep(tcp);
	/* Only now have its epoll sets let go of the kernel socket. */
	if (!was_managed && tcp->stream.pollable.managed)
		tcp_upkeep(tcp);
	/* Or its first wait would read them. */
	if (tcp->stream.pollable.managed)
		tcp_blocking(tcp);
	is_settling = stream_is_settling(&tcp->stream);
	file_put(&tcp->file);
	return is_settling;
}

struct tcp *tcp_create(int fd)
{
	struct tcp *tcp =
		process_is_sandboxed || process_is_vfork_child() ? NULL : pool_alloc(&tcp_pool);

	if (!tcp)
		return NULL;
	stream_init(&tcp->stream, fd, unseen_vet);
	if (!tcp->stream.pollable.job.run)
		tcp->stream.pollable.job.run = run_job;
	return file_install(&tcp->file, &tcp_file_ops, &tcp->stream.pollable, fd) ? tcp_get(fd)
										  : NULL;
}

void tcp_upkeep(struct tcp *tcp)
{
	control_thread_ensure();
	if (stream_upkeep(&tcp->stream))
		epoll_review(&tcp->stream.pollable);
	if (unlikely(tcp->may_be_stand_in))
		reclaim_try(tcp);
	sleepers_tend_timers();
}

void tcp_adopt(int fd, bool inherited)
{
	struct tcp *tcp = tcp_create(fd);
	struct stream *stream;
	int state;

	if (!tcp)
		return;
	stream = &tcp->stream;
	state = tcp_state(fd);
	tcp->listening = state == STATE_LISTEN;
	stream_lock(stream);
	holders_add(&stream->eligibility.holders, fd, 0);
	stream->eligibility.holders.foreign = inherited;
	stream_unlock(stream);
	if (state != STATE_LISTEN && state != STATE_CLOSE)
		stream_start(stream, ROLE_UNKNOWN, 0);
	reclaim_consider(tcp);
	file_put(&tcp->file);
}

struct blocking tcp_blocking(struct tcp *tcp)
{
	struct stream *stream = &tcp->stream;

	return blocking_find(&tcp->blocking, &stream->side[RX].lock, &stream->pollable,
			     &stream->eligibility.holders);
}

bool tcp_needs_wrappers(struct tcp *tcp)
{
	bool needs;

	stream_lock(&tcp->stream);
	needs = stream_needs_wrappers(&tcp->stream);
	stream_unlock(&tcp->stream);
	return needs;
}

void tcp_for_each(void (*visit)(struct tcp *tcp, void *context), void *context)
{
	list_for_each(node, &files) {
		struct tcp *tcp = tcp_of(container_of(node, struct file, node));

		if (tcp && !tcp->listening && load_relaxed(&tcp->file.references))
			visit(tcp, context);
	}
}

struct tcp *tcp_enter(int fd)
{
	struct tcp *tcp;

	if (!tcp_of(file_peek(fd)))
		return NULL;
	thread_enter();
	tcp = tcp_get(fd);
	if (!tcp)
		thread_leave();
	return tcp;
}

void tcp_leave(struct tcp *tcp)
{
	if (tcp)
		file_put(&tcp->file);
	thread_leave();
}
