#include "transport/rdma/device/worker.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/at_fork.h"
#include "base/clock.h"
#include "base/fatal_signals.h"
#include "base/fd_thread.h"
#include "base/log.h"
#include "base/own_thread.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "base/thread.h"
#include "config/config.h"
#include "reactor/fd_copy.h"
#include "reactor/reactor.h"
#include "transport/rdma/device/timeout.h"

/* Opening a device takes milliseconds, so the thread outlasts a gap between connections. */
#define LINGER (5 * SECOND)
#define HOUSEKEEPING_INTERVAL SECOND
#define WORK_SLICE MILLISECOND
/* A generous bound on the time that sealing one link takes on a working fabric. */
#define SEAL_TIME (50 * MILLISECOND)
#define MAX_WATCHES 64
#define EVENTFD_WATCH MAX_WATCHES

static struct worker {
	/* Guards the fields down to `timed`. No other lock of the transport is taken under it. */
	struct lock lock;
	bool running, joinable, asleep, stopping;
	unsigned int holds, suspensions;
	uint64_t idle_since;
	pthread_t thread;
	int task;
	struct list ready, timed;

	int epoll, eventfd;
	struct job *watches[MAX_WATCHES];
	void (*cleanup)(void);
	/* It is to end whoever holds it: for a suspension, or as the last thread. */
	bool must_end;
	/* Held while the thread works: a child must not inherit a library in mid-call. */
	struct lock fork_lock;
	_Atomic bool forking;
	/* One suspension at a time joins the thread. */
	struct lock suspend_lock;
} worker;

static bool fork_handlers_set;

/* Not inside thread_enter(), which would make the socket layer's own handler stand aside. */
static void before_fork(void)
{
	fd_copy_hurriers++;
	lock_take(&worker.fork_lock);
	fd_copy_hurriers--;
	worker.forking = true;
}

static void after_fork_in_parent(void)
{
	worker.forking = false;
	lock_drop(&worker.fork_lock);
}

static void after_fork_in_child(void)
{
	lock_reset(&worker.fork_lock);
}

bool worker_awaits_fork(void)
{
	return worker.forking;
}

/* Needs the lock. */
static void wake(void)
{
	const uint64_t one = 1;

	if (worker.asleep)
		sys_call(SYS_write, worker.eventfd, &one, sizeof(one));
	worker.asleep = false;
}

void worker_post(struct job *job, uint64_t due)
{
	lock_take(&worker.lock);
	if (!list_is_linked(&job->node) || due < job->due) {
		list_remove(&job->node);
		job->due = due;
		list_append(due ? &worker.timed : &worker.ready, &job->node);
		wake();
	}
	lock_drop(&worker.lock);
}

void worker_cancel(struct job *job)
{
	lock_take(&worker.lock);
	list_remove(&job->node);
	lock_drop(&worker.lock);
}

/* Edge-triggered and by index, so that an entry which outlives its descriptor is harmless. */
static int add_watch(int fd, uint32_t index)
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLET, .data.u32 = index };

	return (int)sys_call(SYS_epoll_ctl, worker.epoll, EPOLL_CTL_ADD, fd, &event);
}

int worker_watch(int fd, struct job *job)
{
	for (uint32_t i = 0; i < MAX_WATCHES; i++) {
		int error;

		if (worker.watches[i])
			continue;
		error = add_watch(fd, i);
		if (!error)
			worker.watches[i] = job;
		return error;
	}
	return -EMFILE;
}

void worker_unwatch(int fd, struct job *job)
{
	sys_call(SYS_epoll_ctl, worker.epoll, EPOLL_CTL_DEL, fd, NULL);
	for (size_t i = 0; i < MAX_WATCHES; i++)
		if (worker.watches[i] == job)
			worker.watches[i] = NULL;
	worker_cancel(job);
}

void worker_on_exit(void (*cleanup)(void))
{
	worker.cleanup = cleanup;
}

void worker_allow_fork(void)
{
	lock_drop(&worker.fork_lock);
}

void worker_forbid_fork(void)
{
	lock_take(&worker.fork_lock);
}

/* Readies the jobs whose time has come. Returns how long to sleep. */
static uint64_t prepare_sleep(void)
{
	const uint64_t now = clock_now();
	uint64_t next = now + HOUSEKEEPING_INTERVAL;

	lock_take(&worker.lock);
	list_for_each_safe(node, &worker.timed) {
		struct job *job = container_of(node, struct job, node);

		if (job->due > now) {
			next = min_u64(next, job->due);
			continue;
		}
		job->due = 0;
		list_remove(node);
		list_append(&worker.ready, node);
	}
	worker.asleep = list_is_empty(&worker.ready) && !worker.stopping;
	if (!worker.asleep)
		next = now;
	lock_drop(&worker.lock);
	return next - now;
}

static void await_events(void)
{
	struct epoll_event events[MAX_WATCHES] = { 0 };
	const uint64_t time = prepare_sleep();
	long count;

	/* epoll counts in milliseconds. */
	if (time && time < MILLISECOND)
		sys_call(SYS_ppoll, (&(struct pollfd){ worker.epoll, POLLIN, 0 }), 1,
			 (&(struct timespec){ 0, (long)time }), NULL, SYS_SIGSET_SIZE);
	count = sys_call(SYS_epoll_pwait, worker.epoll, events, MAX_WATCHES, time / MILLISECOND,
			 NULL, SYS_SIGSET_SIZE);
	lock_take(&worker.lock);
	worker.asleep = false;
	lock_drop(&worker.lock);
	for (long i = 0; i < count; i++)
		if (events[i].data.u32 != EVENTFD_WATCH && worker.watches[events[i].data.u32])
			worker_post(worker.watches[events[i].data.u32], 0);
}

static bool run_one_job(void)
{
	struct job *job = NULL;

	lock_take(&worker.fork_lock);
	lock_take(&worker.lock);
	if (!list_is_empty(&worker.ready)) {
		job = container_of(worker.ready.next, struct job, node);
		list_remove(&job->node);
	}
	lock_drop(&worker.lock);
	if (job)
		job->run(job);
	lock_drop(&worker.fork_lock);
	return job != NULL;
}

/* Inside a chroot, what is given back could not be had again. */
static bool can_start_again(void)
{
	return !worker.cleanup ||
	       !sys_call(SYS_faccessat, AT_FDCWD, "/dev/infiniband/rdma_cm", F_OK);
}

static bool should_end(uint64_t *last_check)
{
	const uint64_t now = clock_now();
	bool stopping, idle;

	lock_take(&worker.lock);
	stopping = worker.stopping;
	idle = !worker.holds && now >= worker.idle_since + LINGER;
	lock_drop(&worker.lock);
	worker.must_end |= stopping;
	if (stopping || now - *last_check < HOUSEKEEPING_INTERVAL)
		return stopping;
	*last_check = now;
	worker.must_end |= process_has_only_own_threads();
	return worker.must_end || (idle && can_start_again());
}

bool worker_must_end(void)
{
	return worker.must_end;
}

/* False if a new hold came while the thread cleaned up. */
static bool end(void)
{
	bool ended;

	while (run_one_job())
		continue;
	lock_take(&worker.fork_lock);
	if (worker.cleanup)
		worker.cleanup();
	worker.cleanup = NULL;
	lock_take(&worker.lock);
	ended = !worker.holds;
	if (ended) {
		worker.running = worker.must_end = false;
		/* Under the lock, so that the next hold catches them afterwards. */
		fatal_signals_release();
		fd_copies_stop();
		ownfd_close(&worker.epoll);
		ownfd_close(&worker.eventfd);
	}
	lock_drop(&worker.lock);
	lock_drop(&worker.fork_lock);
	return ended;
}

static void move_this_thread(void *error)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET((size_t)config.rdma.thread_cpu, &cpus);
	*(long *)error = sys_call(SYS_sched_setaffinity, 0, sizeof(cpus), &cpus);
}

static void move_to_chosen_cpu(void)
{
	long error;

	if (config.rdma.thread_cpu < 0)
		return;
	fd_thread_run(move_this_thread, &error);
	move_this_thread(&error);
	if (error)
		log_error("rdma.thread_cpu: CPU %d is not available", config.rdma.thread_cpu);
}

static void *work(void *unused)
{
	uint64_t last_check = clock_now();

	thread_enter();
	own_threads++;
	worker.task = (int)sys_call(SYS_gettid);
	pthread_setname_np(pthread_self(), "shunt-rdma");
	/* The descriptor thread is started after this thread, under the lock. */
	lock_take(&worker.lock);
	lock_drop(&worker.lock);
	fd_thread_attach();
	move_to_chosen_cpu();
	do {
		await_events();
		/* Bounded, so that a crowd of handshakes does not hold up deadlines and events. */
		for (const uint64_t until = clock_now() + WORK_SLICE;
		     run_one_job() && clock_now() < until;)
			continue;
	} while (!should_end(&last_check) || !end());
	if (process_has_only_own_threads() && own_thread_leave_heir())
		worker.joinable = false;
	own_threads--;
	/* The last thread to end runs the exit handlers, which may use sockets. */
	thread_leave();
	return unused;
}

/* Needs the lock. */
static enum reason start(void)
{
	int error;

	if (worker.joinable)
		own_thread_join(worker.thread);
	worker.joinable = false;
	list_init(&worker.ready);
	list_init(&worker.timed);
	worker.eventfd = -1;
	error = ownfd_open_epoll(&worker.epoll);
	if (!error)
		error = ownfd_open(&worker.eventfd,
				   sys_call(SYS_eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK));
	if (!error)
		error = add_watch(worker.eventfd, EVENTFD_WATCH);
	if (!error && !own_thread_start(&worker.thread, work)) {
		worker.running = worker.joinable = true;
		fd_copies_start();
		return REASON_NONE;
	}
	ownfd_close(&worker.epoll);
	ownfd_close(&worker.eventfd);
	return error ? reason_of_shortage(error) : REASON_NO_THREAD;
}

enum reason worker_hold(void)
{
	const int saved_errno = errno;
	enum reason reason = REASON_NONE;
	unsigned int holds = 0;
	bool starts;

	lock_take(&worker.lock);
	starts = !worker.running;
	/* Set this late so that they run before the allocator's, which the thread depends on. */
	if (!fork_handlers_set)
		fork_handlers_set =
			!pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
	if (!fork_handlers_set)
		reason = REASON_NO_MEMORY;
	else if (worker.suspensions)
		reason = REASON_KERNEL_CALL;
	else if (starts)
		reason = start();
	if (!reason)
		holds = ++worker.holds;
	lock_drop(&worker.lock);
	/* The reactor's set and the log's file are opened here, where they take no number in use.
	 */
	if (!reason)
		reactor_prepare();
	if (!reason && !process_is_vfork_child())
		fatal_signals_catch(2 * rdma_timeout() + SECOND + holds * SEAL_TIME);
	if (!reason && starts)
		log_info("the RDMA thread has started");
	errno = saved_errno;
	return reason;
}

void worker_release(void)
{
	lock_take(&worker.lock);
	if (!--worker.holds)
		worker.idle_since = clock_now();
	lock_drop(&worker.lock);
}

void worker_suspend(void)
{
	bool joinable;

	lock_take(&worker.suspend_lock);
	lock_take(&worker.lock);
	worker.suspensions++;
	worker.stopping = true;
	joinable = worker.joinable;
	worker.joinable = false;
	wake();
	lock_drop(&worker.lock);
	if (joinable) {
		fd_copy_hurriers++;
		own_thread_join(worker.thread);
		fd_copy_hurriers--;
		own_thread_await_gone(worker.task);
	}
	lock_drop(&worker.suspend_lock);
}

void worker_resume(void)
{
	lock_take(&worker.lock);
	if (worker.suspensions)
		worker.suspensions--;
	worker.stopping = worker.suspensions != 0;
	lock_drop(&worker.lock);
}

static void reset_in_child(void)
{
	worker = (struct worker){ 0 };
	fatal_signals_release();
}
AT_FORK(reset_in_child);
