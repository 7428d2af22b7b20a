#include "process/descriptor.h"

#include <errno.h>
#include <limits.h>
#include <sys/resource.h>

#include "base/ownfd.h"
#include "base/sys.h"
#include "process/fork.h"
#include "process/hand_off.h"
#include "process/process.h"
#include "process/tcp_file.h"
#include "reactor/reactor.h"
#include "wait/sleep.h"

/* For calls on a number that was not open, which promise nothing on the kernel either. */
#define STRAGGLER_HOLD (100 * MILLISECOND)

static bool has_file(int fd)
{
	const struct file *entry = fdmap_get(&file_table, fd);

	return entry && entry != &plain_file;
}

/* Another library's fork handler may close descriptors in a child before Shunt's has run. */
static bool may_change_table(void)
{
	if (unlikely(thread_is_inside()))
		fork_catch_up();
	return !thread_is_inside() && !vfork_is_child();
}

void descriptor_mind_limit(int fd)
{
	if (unlikely(fd >= load_relaxed(&ownfd_crowded_from))) {
		const int saved_errno = errno;

		process_yield_descriptors(fd);
		errno = saved_errno;
	}
}

void descriptor_reused(int fd)
{
	int saved_errno;

	descriptor_mind_limit(fd);
	if (likely(!has_file(fd) && !file_is_changing(fd)) || !may_change_table() ||
	    process_is_vfork_child())
		return;
	saved_errno = errno;
	thread_enter();
	file_clear_stale(fd);
	this_thread.touched_kernel = true;
	thread_leave();
	errno = saved_errno;
}

void descriptor_opened(int fd)
{
	descriptor_reused(fd);
	if (process_is_tracking() && !thread_is_inside() && !vfork_is_child())
		file_enter_plain(fd);
}

bool descriptor_close_concerns_shunt(int fd)
{
	if (!may_change_table())
		return false;
	if (file_peek(fd))
		return !process_is_vfork_child();
	file_forget_plain(fd);
	return false;
}

bool descriptor_may_be_borrowed(void)
{
	return unlikely(load_relaxed(&control_state.exists)) && may_change_table() &&
	       !process_is_vfork_child();
}

int descriptor_close(int fd)
{
	struct file_change change;
	int result;

	thread_enter();
	control_exclude();
	file_begin_close(&change, fd);
	result = (int)sys_call6(SYS_close, fd, 0, 0, 0, 0, 0);
	file_finish_change(&change);
	control_admit();
	this_thread.touched_kernel = true;
	thread_leave();
	return result;
}

static int close_stretch(unsigned int first, unsigned int last, int flags)
{
	return first > last ? 0 : (int)sys_call(SYS_close_range, first, last, flags);
}

static int close_around_own(unsigned int first, unsigned int last, int flags)
{
	int error = 0;

	lock_take(&ownfd_lock);
	for (int own = first > INT_MAX ? -1 : ownfd_next((int)first);
	     !error && own >= 0 && (unsigned int)own <= last; own = ownfd_next(own + 1)) {
		error = own ? close_stretch(first, (unsigned int)own - 1, flags) : 0;
		first = (unsigned int)own + 1;
	}
	if (!error)
		error = close_stretch(first, last, flags);
	lock_drop(&ownfd_lock);
	return error;
}

int descriptor_close_range(unsigned int first, unsigned int last, int flags)
{
	const bool only_marks = flags & ~(int)CLOSE_RANGE_UNSHARE;
	int error;

	/* With nothing to close in between, this asks only whether the call would work. */
	if (first > last || only_marks || sys_call(SYS_close_range, UINT_MAX, UINT_MAX, 0))
		return (int)sys_call(SYS_close_range, first, last, flags);
	/* Shunt's own thread must not keep the old table, and with it the descriptors, alive. */
	if (flags && !process_is_vfork_child() && process_has_one_thread())
		flags = 0;
	/* A thread that takes a table of its own closes nothing for the others. */
	if (first <= INT_MAX && (!flags || is_single_threaded()) && !process_is_vfork_child()) {
		for (int fd = fdmap_next(&file_table, (int)first);
		     fd >= 0 && (unsigned int)fd <= last; fd = fdmap_next(&file_table, fd + 1))
			if (descriptor_close_concerns_shunt(fd))
				descriptor_close(fd);
	}
	thread_enter();
	control_exclude();
	error = close_around_own(first, last, flags);
	control_admit();
	thread_leave();
	return error;
}

/* What they read or write goes past the rings, so those have to be closed. */
static void make_way_for_stragglers(struct file *file, const struct file_change *change)
{
	if (change->has_stragglers && tcp_of(file))
		stream_hold(&tcp_of(file)->stream, BOTH_DIRECTIONS, BLOCKER_KERNEL_CALL,
			    STRAGGLER_HOLD);
}

/* Another thread may have replaced the original just before it was copied. */
static bool is_copy(struct file *file, int fd, int copy)
{
	bool same;

	if (!file_is_socket(file) || is_single_threaded() || process_is_sandboxed)
		return file_is_at(file, fd);
	lock_take(&files_lock);
	same = file_inode(file) == socket_inode(copy);
	lock_drop(&files_lock);
	return same;
}

/* A copy that is left without an entry is looked at when it is first used. */
static void enter_copy(struct file *file, int fd, int copy)
{
	const bool is_known = file && is_copy(file, fd, copy);

	if (!is_known || !file_is_at(file, copy))
		file_clear_stale(copy);
	if (!is_known) {
		file_forget_plain(copy);
		return;
	}
	lock_take(&files_lock);
	file_alias(file, copy);
	lock_drop(&files_lock);
}

static int give_result(int result, int saved_errno)
{
	errno = result < 0 ? -result : saved_errno;
	return result < 0 ? -1 : result;
}

static int copy_untracked(copy_function real_call, int fd, int first, int second)
{
	const int copy = real_call(fd, first, second);

	vfork_note_copy(fd, copy);
	return copy;
}

/* The reference keeps the rings if another thread closes the original meanwhile. */
static struct file *enter_with_file(int fd)
{
	file_peek(fd);
	thread_enter();
	return file_get(fd);
}

/* The number is not known beforehand, so nothing may enter the rings until it is. */
static int copy_file(copy_function real_call, struct file *file, int fd, int command, int lowest)
{
	struct tcp *tcp = tcp_of(file);
	struct file_change change = { .fd = -1 };
	int copy;

	if (tcp)
		stream_lock(&tcp->stream);
	copy = real_call(fd, command, lowest);
	if (copy >= 0)
		file_begin_copy(&change, copy);
	else
		copy = -errno;
	if (tcp && change.has_stragglers)
		stream_hold_locked(&tcp->stream, BOTH_DIRECTIONS, BLOCKER_KERNEL_CALL,
				   STRAGGLER_HOLD);
	if (tcp)
		stream_unlock(&tcp->stream);
	make_way_for_stragglers(file, &change);
	if (copy >= 0)
		enter_copy(file, fd, copy);
	file_finish_change(&change);
	return copy;
}

int descriptor_copy(copy_function real_call, int fd, int command, int lowest)
{
	const int saved_errno = errno;
	struct file *file;
	int copy;

	if (!may_change_table() || process_is_vfork_child())
		return copy_untracked(real_call, fd, command, lowest);
	if (ownfd_is(fd))
		return give_result(-EBADF, 0);
	file = enter_with_file(fd);
	copy = copy_file(real_call, file, fd, command, lowest);
	if (file)
		file_put(file);
	thread_leave();
	descriptor_mind_limit(copy);
	return give_result(copy, saved_errno);
}

/* Leaves the old number open, for the caller to replace. */
static int move_own(int fd, struct file_change *change)
{
	const int error = reactor_move_own_fd(fd);

	/* A file's private descriptor may be the one that moved. */
	lock_take(&files_lock);
	list_for_each(node, &files) {
		struct file *file = container_of(node, struct file, node);

		if (file->private_fd < 0 || file->pollable->fd == file->private_fd)
			continue;
		file->ops->move(file, file->private_fd);
		if (!change->survivor && file_try_hold(file)) {
			change->survivor = file;
			change->claim = file_cover_lock(file);
		}
	}
	lock_drop(&files_lock);
	sleepers_wake_all();
	control_wake();
	return error;
}

/* Nothing may be undone for a call that is going to fail. */
static int check_replacement(int fd, int to, int flags)
{
	struct rlimit limit = { 0 };

	if (flags & ~O_CLOEXEC)
		return -EINVAL;
	if (ownfd_is(fd) || sys_fcntl(fd, F_GETFD, 0) == -EBADF)
		return -EBADF;
	/* The limit may have been lowered since the number was given out. */
	lock_take(&ownfd_lock);
	if (!has_file(to) || sys_call(SYS_prlimit64, 0, RLIMIT_NOFILE, NULL, &limit))
		limit.rlim_cur = RLIM_INFINITY;
	lock_drop(&ownfd_lock);
	return to < 0 || (rlim_t)to >= limit.rlim_cur ? -EBADF : 0;
}

static int replace(copy_function real_call, int fd, int to, int flags)
{
	struct file *file = file_get(fd);
	struct file_change change;
	int result;

	file_begin_replace(&change, to, file);
	/* Nothing tells when those calls have arrived, so no time is long enough to wait. */
	if (change.has_stragglers && file_is_socket(file) && !process_has_one_thread())
		hand_off_file_to_kernel(file);
	result = ownfd_is(to) ? move_own(to, &change) : 0;
	if (!result)
		result = real_call(fd, to, flags) < 0 ? -errno : to;
	if (result >= 0)
		enter_copy(file, fd, to);
	file_finish_change(&change);
	if (file)
		file_put(file);
	this_thread.touched_kernel = true;
	return result;
}

static bool replacement_concerns_shunt(int fd, int to)
{
	/* Another thread may be putting a socket on either number. */
	return file_peek(fd) || has_file(to) || ownfd_is(fd) || ownfd_is(to) ||
	       (!is_single_threaded() && (process_is_tracking() || !list_is_empty(&files)));
}

int descriptor_replace(copy_function real_call, int fd, int to, int flags)
{
	const int saved_errno = errno;
	int result;

	if (fd == to || !may_change_table() || !replacement_concerns_shunt(fd, to) ||
	    process_is_vfork_child())
		return copy_untracked(real_call, fd, to, flags);
	thread_enter();
	control_exclude();
	result = check_replacement(fd, to, flags);
	if (!result)
		result = replace(real_call, fd, to, flags);
	control_admit();
	thread_leave();
	return give_result(result, saved_errno);
}

void descriptor_put_behind(const struct file *file, int by, bool in_vfork_child)
{
	for (int fd = 0; fd < vfork_table_end(in_vfork_child); fd++) {
		const int flags =
			vfork_file_at(in_vfork_child, fd) == file ? sys_fcntl(fd, F_GETFD, 0) : -1;

		if (flags >= 0 && fd != by)
			sys_call(SYS_dup3, by, fd, flags & FD_CLOEXEC ? O_CLOEXEC : 0);
	}
}

void descriptor_use_stdio(int fd, uint32_t directions)
{
	struct file *file;

	if (!file_peek(fd))
		return;
	thread_enter();
	file = file_get(fd);
	if (file) {
		lock_take(&files_lock);
		file_mark_stdio(file, fd, directions);
		lock_drop(&files_lock);
		file_put(file);
	}
	thread_leave();
}
