#include "socket/process.h"

#include <errno.h>
#include <pthread.h>

#include "base/fatal_signals.h"
#include "base/owner.h"
#include "base/real.h"
#include "base/sys.h"
#include "socket/fork.h"
#include "socket/hand_off.h"
#include "socket/sandbox.h"
#include "socket/tcp.h"
#include "socket/udp.h"
#include "socket/unseen.h"
#include "stream/courier.h"
#include "wait/epoll.h"

_Atomic bool process_is_started;

static _Atomic unsigned int rdma_suspensions;

static void expect_end(void);

static void start(void)
{
	const int saved_errno = errno;

	thread_enter();
	real_find_all();
	config_load();
	sandbox_start();
	if (!process_is_sandboxed) {
		process_id = sys_getpid();
		unseen_start();
	}
	/* The application's next dlerror() must not report our look-ups. */
	dlerror();
	barrier_vet_socket = unseen_vet;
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

static void retire_datagrams(enum reason reason, bool only_rdma)
{
	thread_enter();
	lock_take(&files_lock);
	udp_retire_all(reason, only_rdma);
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
	retire_datagrams(barrier_for_process ? barrier_for_process : REASON_SHUTDOWN, false);
}

void process_exiting(void)
{
	if (thread_is_inside() || process_is_vfork_child())
		return;
	/*
	 * Later exit handlers and other threads may still write, and nothing would flush a ring
	 * again.
	 */
	barrier_add(BARRIER_PROCESS, REASON_SHUTDOWN);
	expect_end();
}

static void retire(struct tcp *tcp, void *context)
{
	(void)context;
	stream_lock(&tcp->stream);
	if (tcp->stream.next_upkeep != FOREVER)
		stream_retire(&tcp->stream, barrier_for_process);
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

void process_bar(enum reason reason)
{
	if (thread_is_inside() || process_is_vfork_child())
		return;
	barrier_add(BARRIER_PROCESS, reason);
	for_each_connection(retire, NULL);
	retire_datagrams(reason, false);
	review_datagrams();
	await_couriers();
}

void process_yield_to_kernel(enum reason reason)
{
	if (thread_is_inside() || process_is_vfork_child())
		return;
	process_bar(reason);
	hand_off_to_kernel(-1);
	thread_enter();
	lock_take(&files_lock);
	udp_for_each(udp_requeue, NULL);
	udp_upkeep_all();
	lock_drop(&files_lock);
	thread_leave();
}

static void leave_rdma(struct tcp *tcp, void *context)
{
	struct stream *stream = &tcp->stream;

	(void)context;
	stream_lock(stream);
	if ((stream->link && stream->link->path == PATH_RDMA) ||
	    (stream->offer && stream->offer->transport == &rdma_transport))
		stream_retire(stream, barrier_for_rdma);
	stream_unlock(stream);
}

static bool may_have_rdma(void)
{
	return config_wants_rdma() && rdma_transport.suspend && process_is_tracking() &&
	       !thread_is_inside() && !process_is_vfork_child();
}

void process_suspend_rdma(enum reason reason)
{
	if (!may_have_rdma())
		return;
	/* Another thread must not make a new offer in between. */
	rdma_suspensions++;
	barrier_add(BARRIER_RDMA, reason);
	for_each_connection(leave_rdma, NULL);
	retire_datagrams(reason, true);
	thread_enter();
	rdma_transport.suspend();
	thread_leave();
}

void process_resume_rdma(enum reason reason)
{
	if (!may_have_rdma())
		return;
	thread_enter();
	if (!--rdma_suspensions)
		rdma_transport.resume();
	barrier_remove(BARRIER_RDMA, reason);
	thread_leave();
	review_datagrams();
}

void process_review_surroundings(void)
{
	if (process_is_tracking() && !process_is_vfork_child())
		owner_review_users();
}
