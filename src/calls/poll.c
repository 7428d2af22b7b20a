#include "calls/poll.h"

#include <errno.h>

#include "base/clock.h"
#include "base/sys.h"
#include "base/user_memory.h"

#define LONG_LIST 256

/* Whether Shunt has to do the waiting, if the call `waits` at all. */
static bool needs_wait(const struct pollable *pollable, bool waits)
{
	return pollable->managed || (waits && load_relaxed(&pollable->kernel_spin));
}

static size_t count_files(const struct pollfd *fds, size_t count, bool waits, bool *any_managed)
{
	size_t found = 0;

	for (size_t i = 0; i < count; i++) {
		const struct file *file = file_peek(fds[i].fd);
		struct pollable *pollable = file ? file->pollable : NULL;

		if (!pollable)
			continue;
		found++;
		*any_managed |= needs_wait(pollable, waits);
		if ((uint16_t)fds[i].events & POLL_INPUT)
			pollable_note_wait(pollable);
	}
	return found;
}

static bool make_room(struct poll_call *call, size_t count, size_t file_count)
{
	const size_t each = sizeof(struct poll_entry) + sizeof(struct file *) + sizeof(struct pin);
	struct poll_entry *entries =
		scratch_take(&call->scratch,
			     file_count * each + (count + SLEEP_EXTRA_FDS) * sizeof(struct pollfd));

	if (!entries)
		return false;
	call->wait.entries = entries;
	call->files = (void *)(entries + file_count);
	call->pins = (void *)(call->files + file_count);
	call->wait.waiter.fds = (void *)(call->pins + file_count);
	return true;
}

/* With one thread nothing can upgrade a socket during the call, since a handler would end it. */
static bool leave_to_kernel(struct poll_call *call, struct pollable *pollable, uint32_t events)
{
	struct pin *pin = &call->pins[call->pin_count];

	if (needs_wait(pollable, call->wait.waiter.timeout))
		return false;
	if (is_single_threaded())
		return true;
	*pin = pollable_pin(pollable, events);
	if (pollable->managed) {
		pollable_unpin(pin);
		return false;
	}
	call->pin_count++;
	return true;
}

static void sort_descriptors(struct poll_call *call, size_t file_count)
{
	struct poll_wait *wait = &call->wait;

	for (size_t i = 0; i < wait->count && wait->entry_count + call->pin_count < file_count;
	     i++) {
		struct file *file = file_get(wait->fds[i].fd);

		if (!file)
			continue;
		if (leave_to_kernel(call, file->pollable, (uint16_t)wait->fds[i].events)) {
			file_put(file);
			continue;
		}
		call->files[wait->entry_count] = file;
		wait->entries[wait->entry_count++] =
			(struct poll_entry){ .pollable = file->pollable,
					     .index = i,
					     .is_polled = !file->pollable->managed };
	}
}

void poll_finish(struct poll_call *call)
{
	pins_reclaim();
	for (size_t i = 0; i < call->pin_count; i++)
		pollable_unpin(&call->pins[i]);
	scratch_drop(&call->scratch);
}

static void release(struct waiter *waiter)
{
	struct poll_call *call = container_of(waiter, struct poll_call, wait.waiter);

	for (size_t i = 0; i < call->wait.entry_count; i++)
		file_put(call->files[i]);
	poll_finish(call);
}

/* The kernel looks descriptors up again when it wakes, and so finds those closed meanwhile. */
static int report_closed(const struct poll_call *call, int ready)
{
	const struct poll_wait *wait = &call->wait;

	for (size_t i = 0; i < wait->entry_count; i++) {
		struct pollfd *fd = &wait->fds[wait->entries[i].index];

		if (likely(file_is_at(call->files[i], fd->fd)))
			continue;
		ready -= fd->revents != 0;
		fd->revents = (short)sys_poll_one(fd->fd, (uint16_t)fd->events);
		ready += fd->revents != 0;
	}
	return ready;
}

static int wait_managed(struct poll_call *call, uint64_t *timeout)
{
	const struct waiter *waiter = &call->wait.waiter;
	int result = poll_wait_run(&call->wait);

	if (result >= 0)
		result = report_closed(call, result);
	if (*timeout && *timeout != FOREVER) {
		const uint64_t now = clock_now();

		*timeout = waiter->deadline > now ? waiter->deadline - now : 0;
	}
	release(&call->wait.waiter);
	return result;
}

int poll_start(struct poll_call *call, struct pollfd *fds, size_t count, uint64_t *timeout,
	       const sigset_t *mask)
{
	bool any_managed = false;
	const bool is_valid = count && count <= FDMAP_LIMIT &&
			      user_can_read(fds, count * sizeof(*fds)) && wait_can_read_mask(mask);
	const size_t file_count = is_valid ? count_files(fds, count, *timeout, &any_managed) : 0;
	int result = POLL_KERNEL;

	call->pin_count = 0;
	call->scratch.mapping = NULL;
	if (!file_count || (!any_managed && is_single_threaded()))
		return POLL_KERNEL;
	thread_allow_cancel();
	/* The kernel says so only after its wait, however that ends. */
	if (any_managed &&
	    !user_can_write(&fds->revents, count * sizeof(*fds) - offsetof(struct pollfd, revents)))
		return -EFAULT;
	call->wait = (struct poll_wait){
		.waiter = { .abandon = release, .timeout = *timeout, .mask = mask },
		.fds = fds,
		.count = count,
	};
	if (!make_room(call, count, file_count))
		return -ENOMEM;
	/* Such a list may be longer than RLIMIT_NOFILE, which the kernel refuses. */
	if (count > LONG_LIST && count > (size_t)load_relaxed(&file_table.end))
		call->wait.waiter.fd_count = count;
	thread_enter();
	sort_descriptors(call, file_count);
	pins_entrust(call->pins, call->pin_count);
	if (call->wait.entry_count)
		result = wait_managed(call, timeout);
	thread_leave();
	if (result == -EINTR)
		wait_deliver_masked(mask);
	/* Even with no time to wait, ppoll lets in the signals that its mask allows. */
	else if (!result && mask && wait_deliver_masked(mask))
		result = -EINTR;
	return result;
}
