#include "process/control_thread.h"

#include <elf.h>
#include <linux/prctl.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/at_fork.h"
#include "base/log.h"
#include "base/own_thread.h"
#include "base/ownfd.h"
#include "base/procfs.h"
#include "base/seccomp.h"
#include "base/sys.h"
#include "process/unseen.h"
#include "reactor/reactor.h"
#include "reactor/timer.h"
#include "ring/resident.h"
#include "socket/blocker.h"
#include "transport/table.h"

/* Short enough to renew a datagram lease in time. Each beat takes the CPU from a spin on it. */
#define BEAT (100 * MILLISECOND)
#define LIFE_AFTER_BEAT (3 * BEAT)
#define FIRST_ABSENCE (5 * MILLISECOND)
#define FIRST_EXCLUDED_NAP (20 * MICROSECOND)
/* A program may change its user back and forth for each request. */
#define RESTART_PAUSE (100 * MILLISECOND)
#define PAUSE_AFTER_FAILURE (10 * SECOND)

static struct control_thread {
	struct lock lock;
	unsigned int suspensions;
	uint64_t last_start;
	_Atomic uint64_t next_start;
	_Atomic bool is_stopping;
	bool is_joinable;
	pthread_t thread;
	int task;
} own;

static cpu_set_t cpus;

/* What the thread's loop keeps. */
struct schedule {
	uint64_t next_work, next_beat;
	/* While the program's threads have more use for the reactor, it leaves that to them. */
	uint64_t absence, absent_until;
	uint64_t excluded_nap;
};

void control_thread_note_cpus(void)
{
	if (config.control.thread && config.control.cpu >= 0)
		CPU_SET((size_t)config.control.cpu, &cpus);
	else if (config.control.thread)
		sys_call(SYS_sched_getaffinity, 0, sizeof(cpus), &cpus);
}

/* The program may be about to open one in its place, and count on getting that number. */
static bool lacks_standard_descriptor(void)
{
	bool lacks = false;

	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		lacks |= sys_fcntl(fd, F_GETFD, 0) == -EBADF;
	return lacks;
}

static void plan_absence(struct schedule *schedule, uint64_t now)
{
	const bool was_absent = schedule->absent_until;
	uint8_t use;

	if (now < schedule->absent_until)
		return;
	use = atomic_exchange(&reactor_use, 0);
	if (use & REACTOR_HAS_INPUT || (use && was_absent) || reactor_unwatched_fd() < 0) {
		schedule->absence =
			was_absent ? min_u64(2 * schedule->absence, BEAT) : FIRST_ABSENCE;
		schedule->absent_until = now + schedule->absence;
	} else {
		schedule->absent_until = 0;
	}
}

static void work(struct schedule *schedule, bool after_event)
{
	uint64_t now = clock_now();

	if (now >= schedule->next_beat) {
		schedule->next_beat = now + BEAT;
		transports_beat();
	}
	reactor_prepare();
	reactor_poll();
	unseen_search_code();
	schedule->next_work = control_run_jobs(after_event);
	procfs_catch_up();
	now = clock_now();
	timers_run(now);
	reactor_set_alarm();
	schedule->next_work = min_u64(schedule->next_work, resident_fill(now));
	plan_absence(schedule, now);
	store_relaxed(&control_state.alive_until, now + LIFE_AFTER_BEAT);
	store_relaxed(&control_state.watches_until,
		      schedule->absent_until ? 0 : now + LIFE_AFTER_BEAT);
	schedule->next_work = min_u64(min_u64(schedule->next_work, timers_next()),
				      schedule->absent_until ? schedule->absent_until : FOREVER);
	schedule->next_work = min_u64(schedule->next_work, schedule->next_beat);
}

/* Returns whether the reactor has an event. */
static bool sleep_until(uint64_t deadline, bool watches)
{
	struct pollfd fds[] = { { ownfd_number(&control_state.eventfd), POLLIN, 0 },
				{ watches ? reactor_unwatched_fd() : -1, POLLIN, 0 } };
	struct timespec timeout = clock_to_timespec(deadline - min_u64(clock_now(), deadline));
	uint64_t wakes;

	if (watches && fds[1].fd < 0)
		store_relaxed(&control_state.watches_until, 0);
	if (sys_call(SYS_ppoll, fds, ARRAY_SIZE(fds), &timeout, NULL, SYS_SIGSET_SIZE) < 0)
		sys_sleep(MILLISECOND);
	/* dup2 may have moved it meanwhile. */
	lock_take(&ownfd_lock);
	if (fds[0].revents)
		sys_call(SYS_read, control_state.eventfd, &wakes, sizeof(wakes));
	lock_drop(&ownfd_lock);
	return fds[1].revents;
}

static void loop(void)
{
	struct schedule schedule = { 0 };
	bool has_event = false;

	while (!own.is_stopping) {
		const bool is_beat = clock_now() >= schedule.next_beat;
		bool has_worked = false;

		if (is_beat && (process_has_only_own_threads() || !process_count_threads()))
			return;
		if (control_begin_work()) {
			has_worked = !process_blockers() && !lacks_standard_descriptor();
			if (has_worked)
				work(&schedule, has_event);
			else
				control_state.alive_until = 0;
			control_end_work();
		}
		if (!has_worked)
			control_state.watches_until = 0;
		schedule.excluded_nap =
			has_worked ? 0
				   : min_u64(2 * schedule.excluded_nap + FIRST_EXCLUDED_NAP, BEAT);
		if (has_worked)
			has_event = sleep_until(schedule.next_work, !schedule.absent_until);
		else
			sleep_until(clock_now() + schedule.excluded_nap, false);
	}
}

/* NOLINTNEXTLINE(bugprone-reserved-identifier): the linker's. */
extern const char __ehdr_start[] __attribute__((visibility("hidden")));

/* A first message would fault on the code that it runs. */
static void map_own_code(void)
{
	const Elf64_Ehdr *header = (const void *)__ehdr_start;
	const Elf64_Phdr *segments = (const void *)(__ehdr_start + header->e_phoff);

	for (size_t i = 0; i < header->e_phnum; i++)
		if (segments[i].p_type == PT_LOAD && segments[i].p_flags & PF_X)
			sys_call(SYS_madvise, header, segments[i].p_vaddr + segments[i].p_memsz,
				 MADV_POPULATE_READ);
}

static void *live(void *unused)
{
	thread_enter();
	own_threads++;
	this_thread.is_control = true;
	own.task = (int)sys_call(SYS_gettid);
	sys_call(SYS_prctl, PR_SET_NAME, "shunt-control");
	map_own_code();
	loop();
	control_state.alive_until = control_state.watches_until = 0;
	if (!own.is_stopping && process_has_only_own_threads() && own_thread_leave_heir())
		own.is_joinable = false;
	own_threads--;
	/* The last thread to end runs the exit handlers, which may use sockets. */
	this_thread.is_control = false;
	thread_leave();
	return unused;
}

/* From here, since the new thread may not get to run as it is. */
static void place(pthread_t thread)
{
	pthread_setschedparam(thread, SCHED_OTHER, &(struct sched_param){ 0 });
	if (pthread_setaffinity_np(thread, sizeof(cpus), &cpus) && config.control.cpu >= 0)
		log_error("control.cpu: CPU %d is not available", config.control.cpu);
}

static int start(uint64_t now)
{
	int error;

	if (ownfd_is_short())
		return -EMFILE;
	/* It could not tell when to end. */
	if (!process_count_threads())
		return -ENOENT;
	error = ownfd_open(&control_state.eventfd,
			   sys_call(SYS_eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK));
	reactor_prepare();
	own.is_stopping = false;
	own.last_start = now;
	/* From now on others keep out of its way. */
	control_state.exists = !error;
	store_relaxed(&control_state.alive_until, error ? 0 : now + LIFE_AFTER_BEAT);
	if (!error)
		error = own_thread_start(&own.thread, live);
	own.is_joinable = !error;
	if (!error) {
		place(own.thread);
		return 0;
	}
	control_state.alive_until = 0;
	control_state.exists = false;
	ownfd_close(&control_state.eventfd);
	return error;
}

void control_thread_start(void)
{
	const uint64_t now = clock_coarse();
	const int saved_errno = errno;

	/* libc allocates for a thread, and makes calls of which no filter is asked beforehand. */
	if (now < load_relaxed(&own.next_start) || process_blockers() || !config.valid ||
	    this_thread.is_handling || load_relaxed(&seccomp_copies) || process_is_vfork_child() ||
	    !lock_try(&own.lock))
		return;
	if (!own.suspensions && !own.is_joinable && start(now)) {
		own.next_start = now + PAUSE_AFTER_FAILURE;
		log_info("the control thread could not start, so the program's own do its work");
	}
	lock_drop(&own.lock);
	errno = saved_errno;
}

void control_thread_suspend(void)
{
	lock_take(&own.lock);
	own.suspensions++;
	own.next_start = FOREVER;
	if (own.is_joinable && !pthread_equal(own.thread, pthread_self())) {
		own.is_stopping = true;
		control_wake();
		own_thread_join(own.thread);
		own_thread_await_gone(own.task);
		own.is_joinable = false;
		control_state.exists = false;
		ownfd_close(&control_state.eventfd);
	}
	lock_drop(&own.lock);
}

void control_thread_resume(void)
{
	lock_take(&own.lock);
	if (own.suspensions && !--own.suspensions)
		own.next_start = own.last_start + RESTART_PAUSE;
	lock_drop(&own.lock);
}

static void reset_in_child(void)
{
	own = (struct control_thread){ .suspensions = own.suspensions };
}
AT_FORK(reset_in_child);
