#include "reactor/fd_copy.h"

#include <linux/futex.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/at_fork.h"
#include "base/clock.h"
#include "base/fd_thread.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "base/thread.h"
#include "reactor/reactor.h"

/* A device has six, and one more for each UD port. */
#define MAX_COPIES 256
/*
 * Counted in naps, each of which gives the program the CPU, however long the machine stood still.
 */
#define NAPS 20
#define NAP MILLISECOND

struct fd_copy {
	int *slot;
	/* In the descriptor thread's table; -1 if it has outlived that table. */
	int number;
	int error;
};

union one_descriptor {
	struct cmsghdr header;
	char space[CMSG_SPACE(sizeof(int))];
};

_Atomic unsigned int fd_copy_hurriers;
_Atomic uint32_t fd_copy_is_waiting;

static struct fd_copy entries[MAX_COPIES];
static size_t fd_copy_count;
static int receiver = -1, sender = -1;
/* Held while `arriving` has a low number. It comes after reactor_lock and before ownfd_lock. */
static struct lock lock;
static struct fd_copy *arriving;

void fd_copies_start(void)
{
	int ends[2];
	bool failed;

	if (sys_call(SYS_socketpair, AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends))
		return;
	failed = ownfd_open(&receiver, ends[0]);
	if (!ownfd_open(&sender, ends[1]) && !failed)
		fd_thread_start(&sender);
}

void fd_copies_stop(void)
{
	fd_thread_stop();
	ownfd_close(&receiver);
	ownfd_close(&sender);
	/* These are librdmacm's, which the program has come to use too. */
	for (size_t i = 0; i < fd_copy_count; i++)
		entries[i].number = -1;
}

static void reset_in_child(void)
{
	fd_copy_count = 0;
	fd_copy_hurriers = 0;
	store_relaxed(&fd_copy_is_waiting, false);
	lock_reset(&lock);
}
AT_FORK(reset_in_child);

static long exchange(long call, int fd, union one_descriptor *control, int flags)
{
	struct msghdr message = { .msg_control = control, .msg_controllen = sizeof(*control) };

	return sys_call(call, fd, &message, flags);
}

static void send_original(void *argument)
{
	struct fd_copy *entry = argument;
	union one_descriptor control = { .header = { .cmsg_len = CMSG_LEN(sizeof(int)),
						     .cmsg_level = SOL_SOCKET,
						     .cmsg_type = SCM_RIGHTS } };

	memcpy(CMSG_DATA(&control.header), &entry->number, sizeof(int));
	/* A context that the program had librdmacm open bears a number of the other table. */
	entry->error =
		entry->number > FD_THREAD_SOCKET
			? (int)exchange(SYS_sendmsg, FD_THREAD_SOCKET, &control, MSG_NOSIGNAL)
			: -EBADF;
}

static int receive_copy(void)
{
	union one_descriptor control = { 0 };
	const int error =
		(int)exchange(SYS_recvmsg, ownfd_number(&receiver), &control, MSG_CMSG_CLOEXEC);
	int fd;

	if (error || control.header.cmsg_type != SCM_RIGHTS)
		return error ? error : -EMFILE;
	memcpy(&fd, CMSG_DATA(&control.header), sizeof(fd));
	return fd;
}

static void take_in(void)
{
	lock_take(&lock);
	if (load_acquire(&fd_copy_is_waiting)) {
		arriving->error = ownfd_open(arriving->slot, receive_copy());
		store_release(&fd_copy_is_waiting, false);
		sys_call(SYS_futex, &fd_copy_is_waiting, FUTEX_WAKE_PRIVATE, 1);
	}
	lock_drop(&lock);
}

void fd_copy_take_in(void)
{
	if (thread_is_inside() || process_is_vfork_child())
		return;
	thread_enter();
	take_in();
	thread_leave();
}

static void receiver_ready(struct reactor_fd *entry, uint32_t events)
{
	(void)entry;
	(void)events;
	/* A vfork child would take it into a table of its own. */
	if (!process_is_vfork_child())
		take_in();
}

static void have_taken_in(struct fd_copy *entry)
{
	const struct timespec nap = clock_to_timespec(NAP);
	struct reactor_fd watch = { &receiver, EPOLLIN, receiver_ready };

	arriving = entry;
	store_release(&fd_copy_is_waiting, true);
	lock_take(&reactor_lock);
	reactor_add(&watch);
	lock_drop(&reactor_lock);
	for (int i = 0; i < NAPS && fd_copy_is_waiting && !fd_copy_hurriers; i++)
		sys_call(SYS_futex, &fd_copy_is_waiting, FUTEX_WAIT_PRIVATE, true, &nap);
	take_in();
	lock_take(&reactor_lock);
	reactor_remove(&watch);
	lock_drop(&reactor_lock);
	/* A message that was left behind would be taken for the next. */
	if (entry->error)
		sys_call(SYS_recvfrom, ownfd_number(&receiver), NULL, 0, 0, NULL, NULL);
}

static void follow(void *argument)
{
	struct fd_copy *entry = argument;
	const int number = ownfd_number(entry->slot);

	if (entry->number < 0 || entry->number == number)
		return;
	entry->error = ownfd_duplicate_at(entry->number, number);
	if (entry->error)
		return;
	sys_close(entry->number);
	entry->number = number;
}

void fd_copies_follow(void)
{
	for (size_t i = 0; is_fd_thread && i < fd_copy_count; i++)
		follow(&entries[i]);
}

static struct fd_copy *find(const int *slot)
{
	for (size_t i = 0; i < fd_copy_count; i++)
		if (entries[i].slot == slot)
			return &entries[i];
	return NULL;
}

int fd_copy_adopt(int *slot)
{
	struct fd_copy entry = { slot, *slot, 0 };

	if (!fd_thread_is_attached())
		return ownfd_is(*slot) ? 0 : ownfd_adopt(slot);
	if (find(slot))
		return 0;
	if (fd_copy_count == MAX_COPIES)
		return -EMFILE;
	fd_thread_run(send_original, &entry);
	if (entry.error)
		return entry.error;
	have_taken_in(&entry);
	if (!entry.error)
		fd_thread_run(follow, &entry);
	if (entry.error) {
		ownfd_close(slot);
		*slot = entry.number;
	} else {
		entries[fd_copy_count++] = entry;
	}
	return entry.error;
}

void fd_copy_release(int *slot)
{
	struct fd_copy *entry = find(slot);

	if (!entry) {
		ownfd_release(slot);
		return;
	}
	ownfd_close(slot);
	*slot = entry->number;
	*entry = entries[--fd_copy_count];
}

static void close_original(void *slot)
{
	sys_close(*(int *)slot);
}

void fd_copy_close(int *slot)
{
	fd_copy_release(slot);
	fd_thread_run(close_original, slot);
	*slot = -1;
}
