#include "calls/epoll.h"

#include <errno.h>
#include <limits.h>

#include "base/clock.h"
#include "base/sys.h"
#include "base/user_memory.h"
#include "calls/tcp.h"
#include "process/epoll_file.h"
#include "process/process.h"

struct managed_wait {
	struct epoll_wait wait;
	struct file *file;
};

void epoll_created(int fd)
{
	if (fd < 0 || thread_is_inside())
		return;
	process_start();
	thread_enter();
	epoll_file_create(fd, false);
	thread_leave();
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
		epoll_file_adopt(epoll_fd);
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
		if (is_single_threaded() && is_set(file) && target != &plain_file &&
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

static int wait_in_shunt(const struct epoll_call *call, struct file *file,
			 int (*run)(struct epoll_wait *))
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

	return run(&managed.wait);
}

/* With one thread nothing can change the set during the call, since a handler would end it. */
static bool leave_to_kernel(struct epoll_call *call, struct epoll_set *set)
{
	if (!set->pollable.managed)
		epoll_set_note_wait(set);
	if (set->pollable.managed)
		return false;
	call->set = set;
	if (is_single_threaded())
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

static int wait_on_set(struct epoll_call *call, struct file *file)
{
	struct epoll_set *set = set_of(file);
	int result;

	do {
		if (!leave_to_kernel(call, set))
			return wait_in_shunt(call, file, epoll_wait_run);
		if (likely(!load_relaxed(&set->pollable.kernel_spin)) || !call->timeout)
			return EPOLL_KERNEL;
		result = epoll_finish(call, wait_in_shunt(call, file, epoll_wait_polling));
	} while (result == EPOLL_KERNEL);
	return result;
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
	const bool may_wait = call->timeout;
	int result = EPOLL_KERNEL, count;

	call->set = NULL;
	call->started = 0;
	if (!is_set(file) || call->room <= 0 || !wait_can_read_mask(call->mask) ||
	    (size_t)call->room > INT_MAX / sizeof(struct epoll_event))
		return EPOLL_KERNEL;
	if (unlikely(!load_relaxed(&set_of(file)->pollable.home)))
		store_relaxed(&set_of(file)->pollable.home, home_of_thread());
	thread_allow_cancel();
	count = call->mask ? 0 : harvest_quickly(call, file);
	if (count)
		return count;
	thread_enter();
	file = file_get(call->fd);
	if (is_set(file))
		result = wait_on_set(call, file);
	if (file)
		file_put(file);
	thread_leave();
	if (unlikely(result == -EINTR))
		wait_deliver_masked(call->mask);
	/* With any time to wait, the kernel lets in the signals that the mask allows. */
	else if (!result && call->mask && may_wait && wait_deliver_masked(call->mask))
		result = -EINTR;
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
