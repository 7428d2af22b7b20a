#include "process/process.h"

#include <errno.h>
#include <pthread.h>

#include "base/fatal_signals.h"
#include "base/ownfd.h"
#include "base/real.h"
#include "base/sys.h"
#include "process/control_thread.h"
#include "process/fork.h"
#include "process/hand_off.h"
#include "process/sandbox.h"
#include "process/tcp_file.h"
#include "process/udp_file.h"
#include "process/unseen.h"
#include "session/owner.h"
#include "session/session.h"
#include "tcp/courier.h"
#include "transport/table.h"
#include "wait/epoll.h"

_Atomic bool process_is_started;

static _Atomic unsigned int suspensions;

static void expect_end(void);

static void start(void)
{
	const int saved_errno = errno;

	thread_enter();
	real_find_all();
	config_load();
	tap_start();
	sandbox_start();
	if (!process_is_sandboxed) {
		process_id = sys_getpid();
		unseen_start();
		control_thread_note_cpus();
	}
	/* The application's next dlerror() must not report our look-ups. */
	dlerror();
	fork_register();
	fatal_signals_at_abort(expect_end);
	store_release(&process_is_started, true);
	thread_leave();
	errno = saved_errno;
}

void process_start(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (unlikely(!load_acquire(&process_is_started)))
		pthread_once(&once, start);
}

static void for_each_connection(void (*visit)(struct tcp *, void *), void *context)
{
	thread_enter();
	lock_take(&files_lock);
	tcp_for_each(visit, context);
	lock_drop(&files_lock);
	thread_leave();
}

static void retire_datagrams(uint32_t blockers, bool only_devices)
{
	thread_enter();
	lock_take(&files_lock);
	udp_retire_all(blockers, only_devices);
	lock_drop(&files_lock);
	thread_leave();
}

static void review_datagrams(void)
{
	thread_enter();
	lock_take(&files_lock);
	udp_upkeep_all();
	lock_drop(&files_lock);
	thread_leave();
}

static void expect_close(struct tcp *tcp, void *context)
{
	(void)context;
	stream_lock(&tcp->stream);
	if (tap_is_on())
		stream_tap_counts(&tcp->stream);
	if (tcp->stream.link)
		stream_expect_close(&tcp->stream);
	stream_unlock(&tcp->stream);
}

/* As before an exec, further use of a socket undoes this. */
static void expect_end(void)
{
	if (thread_is_inside() || process_is_vfork_child())
		return;
	for_each_connection(expect_close, NULL);
	retire_datagrams(process_blockers() | BLOCKER_EXIT, false);
}

void process_exiting(void)
{
	if (thread_is_inside() || process_is_vfork_child())
		return;
	/*
	 * Later exit handlers and other threads may still write, and nothing would flush a ring
	 * again.
	 */
	blocker_add(SCOPE_SOCKETS, BLOCKER_EXIT);
	expect_end();
}

static void retire(struct tcp *tcp, void *context)
{
	(void)context;
	stream_lock(&tcp->stream);
	if (tcp->stream.state != STREAM_UNCONNECTED)
		stream_retire(&tcp->stream, process_blockers());
	stream_unlock(&tcp->stream);
	tcp_upkeep(tcp);
	epoll_review(&tcp->stream.pollable);
}

static void find_courier(struct tcp *tcp, void *context)
{
	bool *found = context;

	stream_lock(&tcp->stream);
	*found |= courier_is_busy(&tcp->stream);
	stream_unlock(&tcp->stream);
}

/* What the process writes unseen from now on would not wait its turn. */
static void await_couriers(void)
{
	for (;;) {
		bool found = false;

		for_each_connection(find_courier, &found);
		if (!found)
			return;
		courier_pause();
	}
}

void process_bar(enum blocker blocker)
{
	if (thread_is_inside() || process_is_vfork_child())
		return;
	blocker_add(SCOPE_SOCKETS, blocker);
	if (blocker != BLOCKER_NO_DESCRIPTORS) {
		thread_enter();
		tap_note_blindness(blockers_reason(blocker));
		thread_leave();
	}
	for_each_connection(retire, NULL);
	retire_datagrams(blocker, false);
	review_datagrams();
	await_couriers();
}

void process_yield_to_kernel(enum blocker blocker)
{
	if (thread_is_inside() || process_is_vfork_child())
		return;
	process_bar(blocker);
	hand_off_to_kernel(-1);
	thread_enter();
	lock_take(&files_lock);
	udp_for_each(udp_requeue, NULL);
	udp_upkeep_all();
	lock_drop(&files_lock);
	thread_leave();
}

static void leave_device(struct tcp *tcp, void *context)
{
	struct stream *stream = &tcp->stream;

	(void)context;
	stream_lock(stream);
	if (stream_uses_device(stream))
		stream_retire(stream, device_blockers());
	stream_unlock(stream);
}

static bool may_use_device(void)
{
	return config_wants_rdma() && transport_find(true) && process_is_tracking() &&
	       !thread_is_inside() && !process_is_vfork_child();
}

static void with_control_thread(void (*action)(void))
{
	if (!config.control.thread || !process_is_tracking() || thread_is_inside() ||
	    process_is_vfork_child())
		return;
	thread_enter();
	action();
	thread_leave();
}

void process_suspend_control(void)
{
	with_control_thread(control_thread_suspend);
}

void process_resume_control(void)
{
	with_control_thread(control_thread_resume);
}

void process_suspend_devices(enum blocker blocker)
{
	process_suspend_control();
	if (!may_use_device())
		return;
	/* Another thread must not make a new offer in between. */
	suspensions++;
	blocker_add(SCOPE_DEVICES, blocker);
	for_each_connection(leave_device, NULL);
	retire_datagrams(blocker, true);
	thread_enter();
	transports_suspend();
	thread_leave();
}

void process_resume_devices(enum blocker blocker)
{
	process_resume_control();
	if (!may_use_device())
		return;
	thread_enter();
	if (!--suspensions)
		transports_resume();
	blocker_remove(SCOPE_DEVICES, blocker);
	thread_leave();
	review_datagrams();
}

void process_yield_descriptors(int fd)
{
	bool is_crowded;

	if (thread_is_inside() || !process_is_tracking() || process_is_vfork_child())
		return;
	thread_enter();
	is_crowded = ownfd_give_way(fd);
	thread_leave();
	if (!is_crowded)
		return;
	process_suspend_devices(BLOCKER_NO_DESCRIPTORS);
	process_bar(BLOCKER_NO_DESCRIPTORS);
	thread_enter();
	sessions_close_idle();
	reactor_close_if_unused();
	sleepers_wake_all();
	sleepers_close_spares();
	/* Last of all, since `shunt stat` cannot see the process without it. */
	if (ownfd_give_way(fd))
		stats_withdraw();
	blocker_remove(SCOPE_SOCKETS, BLOCKER_NO_DESCRIPTORS);
	thread_leave();
	process_resume_devices(BLOCKER_NO_DESCRIPTORS);
}

void process_expect_namespaces(int kinds)
{
	if (!(kinds & (CLONE_NEWNET | CLONE_NEWUSER)) || thread_is_inside() ||
	    process_is_vfork_child())
		return;
	thread_enter();
	tap_note_departure();
	thread_leave();
}

void process_review_surroundings(void)
{
	if (process_is_tracking() && !process_is_vfork_child())
		owner_review_users();
}
