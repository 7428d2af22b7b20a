#include "calls/epoll.h"

#include <errno.h>
#include <limits.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/pool.h"
#include "base/sys.h"
#include "base/user_memory.h"
#include "process/process.h"
#include "process/tcp_file.h"
#include "wait/epoll.h"

struct epoll_file {
	struct epoll_set set;
	struct file file;
	void *pool_link;
};

struct managed_wait {
	struct epoll_wait wait;
	struct file *file;
};

static struct pool epoll_pool = { .object_size = sizeof(struct epoll_file),
				  .kept_size = offsetof(struct epoll_file, set.items) };

static struct epoll_set *set_of(struct file *file)
{
	return &container_of(file, struct epoll_file, file)->set;
}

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

static const struct file_ops epoll_file_ops = {
	.close = close_file,
	.free = free_file,
	.move = move_file,
	.try_lock = try_lock_file,
	.unlock = unlock_file,
	.inherit = inherit,
	.is_container = true,
};

static bool is_set(const struct file *file)
{
	return file && file->ops == &epoll_file_ops;
}

static struct pollable *find_target(int fd)
{
	const struct file *file = file_entry(fd);

	return file ? file->pollable : NULL;
}

static void create(int fd, bool adopted)
{
	struct epoll_file *epoll =
		process_is_sandboxed || process_is_vfork_child() ? NULL : pool_alloc(&epoll_pool);

	if (!epoll)
		return;
	epoll_set_init(&epoll->set, fd, find_target, adopted);
	file_install(&epoll->file, &epoll_file_ops, &epoll->set.pollable, fd);
}

void epoll_created(int fd)
{
	if (fd < 0 || thread_is_inside())
		return;
	process_start();
	thread_enter();
	create(fd, false);
	thread_leave();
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
static void adopt_set(int fd)
{
	const int stranger = (int)sys_call(SYS_eventfd2, 0, EFD_CLOEXEC);

	if (stranger < 0)
		return;
	if (sys_call(SYS_epoll_ctl, fd, EPOLL_CTL_DEL, stranger, NULL) == -ENOENT)
		create(fd, true);
	sys_close(stranger);
}

/* A registration that cannot be followed would never hear of a ring, so the socket gets none. */
static int add_unfollowed(int epoll_fd, int fd, struct file *target,
			  const struct epoll_event *event)
{
	const int error = (int)sys_call(SYS_epoll_ctl, epoll_fd, EPOLL_CTL_ADD, fd, event);

	if (!error && target->ops->lose_track)
		target->ops->lose_track(target);
	return error;
}

static ALWAYS_INLINE int control_set(struct file *file, int epoll_fd, int operation, int fd,
				     struct file *target, const struct epoll_event *event)
{
	int result;

	if (operation == EPOLL_CTL_ADD && tcp_of(target))
		store_relaxed(&target->pollable->listens, tcp_of(target)->listening);
	result = epoll_set_control(set_of(file), operation, fd, target->pollable, event);
	if (unlikely(result == -ENOMEM) && operation == EPOLL_CTL_ADD && file_is_socket(target) &&
	    !target->pollable->managed)
		result = add_unfollowed(epoll_fd, fd, target, event);
	return result;
}

static NOINLINE int control(int epoll_fd, int operation, int fd, const struct epoll_event *event)
{
	struct file *target = file_get(fd), *file = target ? file_get(epoll_fd) : NULL;
	int result = EPOLL_KERNEL;

	if (unlikely(target && !file && process_is_tracking())) {
		adopt_set(epoll_fd);
		file = file_get(epoll_fd);
		if (!file && operation == EPOLL_CTL_ADD &&
		    !add_unfollowed(epoll_fd, fd, target, event))
			result = 0;
	}
	if (is_set(file))
		result = control_set(file, epoll_fd, operation, fd, target, event);
	if (file)
		file_put(file);
	if (target)
		file_put(target);
	return result;
}

/* Such a descriptor closes unseen, so the count only grows. */
static void count_other_member(struct file *file)
{
	if (is_set(file) && load_relaxed(&set_of(file)->other_count) < INT_MAX)
		set_of(file)->other_count++;
}

int epoll_control(int epoll_fd, int operation, int fd, const struct epoll_event *event)
{
	int result = EPOLL_KERNEL;

	if (file_peek(fd)) {
		struct file *file, *target;

		if (operation != EPOLL_CTL_DEL && !user_can_read(event, sizeof(*event)))
			return EPOLL_KERNEL;
		thread_enter();
		file = file_entry(epoll_fd);
		target = file_entry(fd);
		/* With one thread nothing can close them meanwhile, so they need no references. */
		if (__libc_single_threaded && is_set(file) && target != &plain_file &&
		    file_is_socket(target))
			result = control_set(file, epoll_fd, operation, fd, target, event);
		else
			result = control(epoll_fd, operation, fd, event);
		thread_leave();
	} else if (operation == EPOLL_CTL_ADD) {
		count_other_member(file_peek(epoll_fd));
	}
	if (result == EPOLL_KERNEL)
		this_thread.touched_kernel = true;
	return result;
}

static void abandon(struct waiter *waiter)
{
	file_put(container_of(waiter, struct managed_wait, wait.waiter)->file);
}

static int wait_managed(const struct epoll_call *call, struct file *file)
{
	struct managed_wait managed = {
		.wait = { .waiter = { .abandon = abandon,
				      .timeout = call->timeout,
				      .mask = call->mask },
			  .set = set_of(file),
			  .events = call->events,
			  .room = call->room },
		.file = file,
	};

	return epoll_wait_run(&managed.wait);
}

/* With one thread nothing can change the set during the call, since a handler would end it. */
static bool leave_to_kernel(struct epoll_call *call, struct epoll_set *set)
{
	if (!set->pollable.managed)
		epoll_set_note_wait(set);
	if (set->pollable.managed)
		return false;
	call->set = set;
	if (__libc_single_threaded)
		return true;
	call->pin = pollable_pin(&set->pollable, POLLIN);
	if (!set->pollable.managed) {
		pins_entrust(&call->pin, 1);
		call->started = call->timeout && call->timeout != FOREVER ? clock_now() : 0;
		return true;
	}
	pollable_unpin(&call->pin);
	return false;
}

static int harvest_quickly(const struct epoll_call *call, struct file *file)
{
	struct epoll_set *set = set_of(file);
	int count;

	if (!load_relaxed(&set->pollable.managed) || !file_enter(file, call->fd, &set->lock))
		return 0;
	count = epoll_set_harvest_quickly(set, call->events, call->room, call->timeout);
	lock_drop(&set->lock);
	thread_leave();
	return count;
}

int epoll_start(struct epoll_call *call)
{
	struct file *file = file_peek(call->fd);
	int result = EPOLL_KERNEL, count;

	call->set = NULL;
	call->started = 0;
	if (!is_set(file) || call->room <= 0 || !wait_can_read_mask(call->mask) ||
	    (size_t)call->room > INT_MAX / sizeof(struct epoll_event))
		return EPOLL_KERNEL;
	thread_allow_cancel();
	count = call->mask ? 0 : harvest_quickly(call, file);
	if (count)
		return count;
	thread_enter();
	file = file_get(call->fd);
	if (is_set(file) && !leave_to_kernel(call, set_of(file)))
		result = wait_managed(call, file);
	if (file)
		file_put(file);
	thread_leave();
	if (unlikely(result == -EINTR))
		wait_deliver_masked(call->mask);
	return result;
}

int epoll_finish(struct epoll_call *call, int result)
{
	const int count = call->set ? epoll_set_sift(call->set, call->events, result) : result;

	pins_reclaim();
	pollable_unpin(&call->pin);
	if (count || !result)
		return count;
	if (call->started)
		call->timeout -= min_u64(call->timeout, clock_now() - call->started);
	return EPOLL_KERNEL;
}
