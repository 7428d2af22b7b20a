#include "process/fork.h"

#include <limits.h>
#include <pthread.h>

#include "base/at_fork.h"
#include "base/ownfd.h"
#include "base/pool.h"
#include "base/real.h"
#include "base/sys.h"
#include "process/epoll_file.h"
#include "process/process.h"
#include "process/tcp_file.h"
#include "process/udp_file.h"
#include "session/session.h"

#define FIRST_PATIENCE (2 * MILLISECOND)

/* libc takes its own locks within microseconds, unless it has to wait for one. */
#define STUCK_AFTER MILLISECOND
#define SURELY_STUCK_AFTER SECOND
/* The clock of a thread's processor time, as pthread_getcpuclockid() makes it. */
#define THREAD_CLOCK(task) ((int)(~(unsigned int)(task) << 3) | 6)

static THREAD_LOCAL struct {
	enum {
		FORK_NONE,
		FORK_FROZEN,
		/* It has let go and left, so that another library's handler can use a socket. */
		FORK_OUTSIDE
	} stage;
	int task;
	struct claim claim;
} forking;

/* The thread that holds every lock for its fork, or 0, and what those who wait have seen of it. */
static _Atomic int freezer;
static _Atomic uint64_t freezer_time, freezer_ran;

static void unlock_files_before(const struct list *end)
{
	for (struct list *node = files.next; node != end; node = node->next) {
		struct file *file = container_of(node, struct file, node);

		file->ops->unlock(file);
	}
}

static bool lock_within(struct file *file, uint64_t patience)
{
	uint64_t deadline = 0;

	while (!file->ops->try_lock(file)) {
		if (!deadline)
			deadline = clock_add(clock_now(), patience);
		else if (clock_now() > deadline)
			return false;
		sys_sleep(10 * MICROSECOND);
	}
	return true;
}

/*
 * Sets within sets may be listed out of lock order. One that stays busy may be waiting for a file
 * that is locked here, so all are let go and it is taken first from now on.
 */
static void lock_files(void)
{
	uint64_t patience = FIRST_PATIENCE;

	for (struct list *node = files.next; node != &files;) {
		if (lock_within(container_of(node, struct file, node), patience)) {
			node = node->next;
			continue;
		}
		unlock_files_before(node);
		list_remove(node);
		list_append(files.next, node);
		patience += FIRST_PATIENCE;
	}
}

static void add_holder(struct holders *holders, int fd)
{
	if (!forking.claim.length)
		forking.claim = claim_for_child();
	/* The child does not keep Shunt's own descriptors. */
	if (!ownfd_is(fd))
		holders_add_claimed(holders, fd, forking.claim);
}

static void share_udp(struct udp *udp, void *context)
{
	(void)context;
	add_holder(&udp->dgram.eligibility.holders, udp->dgram.pollable.fd);
	blocking_forget(&udp->blocking);
	dgram_expect_fork(&udp->dgram);
}

static void share(struct tcp *tcp, void *context)
{
	struct stream *stream = &tcp->stream;

	(void)context;
	add_holder(&stream->eligibility.holders, stream->pollable.fd);
	blocking_forget(&tcp->blocking);
	stream_share(stream);
}

bool fork_is_like(uint64_t clone_flags)
{
	return !(clone_flags & (CLONE_VM | CLONE_FILES | CLONE_SETTLS));
}

void fork_prepare(void)
{
	/*
	 * The verbs libraries and libconfig do not fork, so this is a fault's handler or a vfork
	 * child.
	 */
	if (thread_is_inside() || process_is_vfork_child())
		return;
	thread_enter();
	control_exclude();
	forking.claim.length = 0;
	forking.task = process_is_sandboxed ? INT_MAX : (int)sys_call(SYS_gettid);
	real_prepare_fork();
	holders_begin_hand_off();
	lock_take(&files_lock);
	lock_files();
	if (!process_is_sandboxed) {
		epoll_prepare_fork();
		tcp_for_each(share, NULL);
		udp_for_each(share_udp, NULL);
	}
	lock_take(&reactor_lock);
	if (!process_is_sandboxed)
		sessions_retire_rings();
	lock_take(&control_jobs_lock);
	lock_take(&ownfd_lock);
	lock_take(&pool_lock);
	freezer_ran = clock_now();
	freezer = forking.task;
	forking.stage = FORK_FROZEN;
}

static void thaw(int task)
{
	if (!atomic_compare_exchange_strong(&freezer, &task, 0))
		return;
	lock_drop(&pool_lock);
	lock_drop(&ownfd_lock);
	lock_drop(&control_jobs_lock);
	lock_drop(&reactor_lock);
	unlock_files_before(&files);
	lock_drop(&files_lock);
}

/*
 * libc takes the locks of stdio and malloc, and runs older fork handlers, only after Shunt's. A
 * thread that has one of those and uses a socket would wait for ever, and so would the fork. So a
 * thread that waits lets go of Shunt's locks for a fork that has gone to sleep. Every socket is
 * sealed and claimed by then.
 */
static void thaw_if_stuck(void)
{
	const int task = freezer;
	struct timespec time = { 0 };
	uint64_t now, idle;
	char state;

	if (!task)
		return;
	now = clock_now();
	sys_call(SYS_clock_gettime, THREAD_CLOCK(task), &time);
	if (atomic_exchange(&freezer_time, clock_from_timespec(&time)) !=
	    clock_from_timespec(&time))
		freezer_ran = now;
	idle = now - min_u64(freezer_ran, now);
	if (idle < STUCK_AFTER)
		return;
	state = procfs_state(task);
	if (state == 'S' || (state != 'R' && idle >= SURELY_STUCK_AFTER))
		thaw(task);
}

static void finish_in_parent(void)
{
	thaw(forking.task);
	holders_end_hand_off();
	control_admit();
}

static void finish_in_child(void)
{
	if (!process_is_sandboxed)
		process_id = sys_getpid();
	freezer = 0;
	lock_reset(&pool_lock);
	lock_reset(&ownfd_lock);
	ownfd_close_all();
	at_fork_run();
	files_inherit(forking.claim);
}

void fork_finish(bool in_child)
{
	if (forking.stage == FORK_NONE)
		return;
	if (forking.stage == FORK_OUTSIDE)
		thread_enter();
	forking.stage = FORK_NONE;
	real_finish_fork(in_child);
	if (in_child)
		finish_in_child();
	else
		finish_in_parent();
	thread_leave();
}

void fork_finish_bare(bool in_child)
{
	fork_finish(in_child);
	if (in_child)
		process_suspend_control();
}

bool fork_catch_up(void)
{
	if (forking.stage != FORK_FROZEN || this_thread.depth != 1)
		return false;
	if (process_is_vfork_child()) {
		fork_finish(true);
		return true;
	}
	forking.stage = FORK_OUTSIDE;
	thaw(forking.task);
	thread_leave();
	return true;
}

static void after_in_parent(void)
{
	fork_finish(false);
}

static void after_in_child(void)
{
	fork_finish(true);
}

void fork_register(void)
{
	lock_on_long_wait = thaw_if_stuck;
	pthread_atfork(fork_prepare, after_in_parent, after_in_child);
}
