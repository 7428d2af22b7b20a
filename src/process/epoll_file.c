#include "process/epoll_file.h"

#include <errno.h>
#include <sys/eventfd.h>

#include "base/pool.h"
#include "base/sys.h"

static struct pool epoll_pool = { .object_size = sizeof(struct epoll_file),
				  .kept_size = offsetof(struct epoll_file, set.items) };

static void close_file(struct file *file)
{
	epoll_set_close(set_of(file));
}

static void free_file(struct file *file)
{
	pool_free(&epoll_pool, container_of(file, struct epoll_file, file));
}

static void move_file(struct file *file, int fd)
{
	epoll_set_move(set_of(file), fd);
}

static bool try_lock_file(struct file *file)
{
	return lock_try(&set_of(file)->lock);
}

static void unlock_file(struct file *file)
{
	lock_drop(&set_of(file)->lock);
}

static void inherit(struct file *file)
{
	epoll_set_inherit(set_of(file));
}

const struct file_ops epoll_file_ops = {
	.close = close_file,
	.free = free_file,
	.move = move_file,
	.try_lock = try_lock_file,
	.unlock = unlock_file,
	.inherit = inherit,
	.is_container = true,
};

static struct pollable *find_target(int fd)
{
	const struct file *file = file_entry(fd);

	return file ? file->pollable : NULL;
}

void epoll_file_create(int fd, bool adopted)
{
	struct epoll_file *epoll =
		process_is_sandboxed || process_is_vfork_child() ? NULL : pool_alloc(&epoll_pool);

	if (!epoll)
		return;
	epoll_set_init(&epoll->set, fd, find_target, adopted);
	file_install(&epoll->file, &epoll_file_ops, &epoll->set.pollable, fd);
}

void epoll_prepare_fork(void)
{
	list_for_each(node, &files) {
		struct file *file = container_of(node, struct file, node);

		if (is_set(file))
			epoll_set_prepare_fork(set_of(file));
	}
}

void epoll_hand_off(struct file *file, bool in_vfork_child)
{
	if (is_set(file))
		epoll_set_hand_off(set_of(file), in_vfork_child);
}

void epoll_finish_vfork(void)
{
	list_for_each(node, &files) {
		struct file *file = container_of(node, struct file, node);

		if (is_set(file))
			epoll_set_finish_hand_off(set_of(file));
	}
}

/* Only an epoll set says ENOENT to removing a descriptor that is in none. */
void epoll_file_adopt(int fd)
{
	const int stranger = (int)sys_call(SYS_eventfd2, 0, EFD_CLOEXEC);

	if (stranger < 0)
		return;
	if (sys_call(SYS_epoll_ctl, fd, EPOLL_CTL_DEL, stranger, NULL) == -ENOENT)
		epoll_file_create(fd, true);
	sys_close(stranger);
}
