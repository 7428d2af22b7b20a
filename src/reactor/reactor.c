#include "reactor/reactor.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "base/at_fork.h"
#include "base/fdmap.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "reactor/control.h"
#include "reactor/timer.h"

/* Further sources stay armed, so that a turn of a spin costs the same with any number of peers. */
#define HOT_SOURCES 16
/* With more than this, asking the kernel which have fired is quicker than looking at each. */
#define LISTED_SOURCES 64
#define EVENT_BATCH 64
#define MEETINGS_TO_MOVE 64

struct lock reactor_lock;
_Atomic uint8_t reactor_use;

static int epoll_fd = -1, alarm_fd = -1;
static _Atomic uint64_t alarm_time = FOREVER;
static struct fdmap entries;
static _Atomic unsigned int sleepers;

/* All but `sources` may be read without the lock, and are rarely written. */
struct source_list {
	alignas(CACHE_LINE) _Atomic unsigned int count;
	_Atomic(const _Atomic uint64_t *) pending[LISTED_SOURCES];
	_Atomic(struct poller *) pollers[LISTED_SOURCES];
	struct reactor_source *sources[LISTED_SOURCES];
};

/* The second has the hot and the armed, as far as they fit. */
static struct source_list hot, listed;
static _Atomic unsigned int unlisted;

/* It has no entry, and stays ready until it is set again, so that a sleeper cannot miss it. */
static void open_alarm(void)
{
	struct epoll_event event = { .events = EPOLLIN, .data.fd = -1 };

	alarm_time = FOREVER;
	if (!ownfd_open(&alarm_fd, sys_call(SYS_timerfd_create, CLOCK_MONOTONIC, TFD_CLOEXEC)) &&
	    sys_call(SYS_epoll_ctl, epoll_fd, EPOLL_CTL_ADD, alarm_fd, &event))
		ownfd_close(&alarm_fd);
}

static int open_epoll(void)
{
	int error;

	if (epoll_fd >= 0)
		return 0;
	error = ownfd_is_short() ? -EMFILE : ownfd_open_epoll(&epoll_fd);
	if (!error)
		open_alarm();
	return error;
}

bool reactor_set_alarm(void)
{
	struct itimerspec setting = { 0 };

	if (load_relaxed(&alarm_time) != timers_next()) {
		lock_take(&reactor_lock);
		alarm_time = timers_next();
		if (alarm_time != FOREVER)
			setting.it_value = clock_to_timespec(alarm_time);
		if (alarm_fd >= 0 &&
		    sys_call(SYS_timerfd_settime, alarm_fd, TFD_TIMER_ABSTIME, &setting, NULL))
			ownfd_close(&alarm_fd);
		lock_drop(&reactor_lock);
	}
	return ownfd_number(&alarm_fd) >= 0;
}

bool reactor_prepare(void)
{
	int error;

	if (ownfd_number(&epoll_fd) >= 0)
		return false;
	lock_take(&reactor_lock);
	error = open_epoll();
	lock_drop(&reactor_lock);
	return !error;
}

int reactor_unwatched_fd(void)
{
	return load_relaxed(&sleepers) ? -1 : ownfd_number(&epoll_fd);
}

int reactor_add(struct reactor_fd *entry)
{
	const int fd = *entry->fd;
	struct epoll_event event = { .events = entry->events, .data.fd = fd };
	int error = open_epoll();

	if (error)
		return error;
	if (!fdmap_set(&entries, fd, entry))
		return -ENOMEM;
	error = (int)sys_call(SYS_epoll_ctl, epoll_fd, EPOLL_CTL_ADD, fd, &event);
	if (error)
		fdmap_set(&entries, fd, NULL);
	return error;
}

static void remove_number(int fd)
{
	sys_call(SYS_epoll_ctl, epoll_fd, EPOLL_CTL_DEL, fd, NULL);
	fdmap_set(&entries, fd, NULL);
}

void reactor_remove(struct reactor_fd *entry)
{
	if (entry->fd && fdmap_get(&entries, *entry->fd) == entry)
		remove_number(*entry->fd);
}

static bool enlist(struct source_list *list, struct reactor_source *source, unsigned int limit)
{
	const unsigned int count = load_relaxed(&list->count);

	if (count == limit)
		return false;
	list->sources[count] = source;
	store_relaxed(&list->pending[count], source->pending);
	store_relaxed(&list->pollers[count], source->poller);
	store_release(&list->count, count + 1);
	return true;
}

static bool delist(struct source_list *list, const struct reactor_source *source)
{
	const unsigned int count = load_relaxed(&list->count);

	for (unsigned int i = 0; i < count; i++) {
		if (list->sources[i] != source)
			continue;
		list->sources[i] = list->sources[count - 1];
		store_relaxed(&list->pending[i], list->sources[i]->pending);
		store_relaxed(&list->pollers[i], list->sources[i]->poller);
		store_release(&list->count, count - 1);
		return true;
	}
	return false;
}

void reactor_source_remove(struct reactor_source *source)
{
	delist(&hot, source);
	/* A forked child removes sources that it has already forgotten. */
	if (source->known && !delist(&listed, source) && unlisted)
		unlisted--;
	source->known = false;
}

void reactor_source_woke(struct reactor_source *source)
{
	if (!source->known && !enlist(&listed, source, LISTED_SOURCES))
		unlisted++;
	source->known = true;
	delist(&hot, source);
	if (load_relaxed(&sleepers) || !enlist(&hot, source, HOT_SOURCES))
		source->arm(source);
	source->collect(source);
}

bool poller_is_crowded(struct poller *poller, struct crowding *crowding, uint32_t home)
{
	if (home != crowding->home)
		*crowding = (struct crowding){ .home = home };
	if (load_relaxed(&poller->last_user) == home)
		return false;
	store_relaxed(&poller->last_user, home);
	return ++crowding->meetings % MEETINGS_TO_MOVE == 0;
}

static bool may_be_pending(const _Atomic uint64_t *pending)
{
	return !pending || load_relaxed(pending);
}

static ALWAYS_INLINE bool any_may_be_pending(const struct source_list *list)
{
	const unsigned int count = load_acquire(&list->count);

	for (unsigned int i = 0; i < count; i++)
		if (may_be_pending(load_relaxed(&list->pending[i])))
			return true;
	return false;
}

static void collect(const struct source_list *list, bool with_pollers)
{
	for (unsigned int i = load_relaxed(&list->count); i-- > 0;) {
		struct reactor_source *source = list->sources[i];

		if (source->poller ? with_pollers : load_relaxed(source->pending) != 0)
			source->collect(source);
	}
}

/* Returns whether any other source has something. */
static ALWAYS_INLINE bool poll_own_queues(const struct source_list *list, bool waits)
{
	const unsigned int count = load_acquire(&list->count);
	bool is_pending = false;

	for (unsigned int i = 0; i < count; i++) {
		const _Atomic uint64_t *pending = load_relaxed(&list->pending[i]);
		struct poller *poller = pending ? NULL : load_relaxed(&list->pollers[i]);

		if (poller && load_relaxed(&poller->homes) & own_home)
			poller->poll(poller, waits);
		is_pending |= pending && load_relaxed(pending);
	}
	return is_pending;
}

void reactor_collect(void)
{
	if (poll_own_queues(&hot, false) && lock_try(&reactor_lock)) {
		collect(&hot, false);
		lock_drop(&reactor_lock);
	}
}

bool reactor_is_quiet(void)
{
	/* Another thread may have taken a source's news, and not have passed it on yet. */
	return !load_relaxed(&unlisted) && !any_may_be_pending(&listed) &&
	       load_acquire(&reactor_lock.state) == LOCK_FREE;
}

void reactor_catch_up(void)
{
	if (reactor_is_quiet())
		return;
	if (unlikely(load_relaxed(&unlisted))) {
		reactor_poll();
		return;
	}
	if (!poll_own_queues(&listed, true) && load_acquire(&reactor_lock.state) == LOCK_FREE)
		return;
	lock_take(&reactor_lock);
	collect(&listed, false);
	lock_drop(&reactor_lock);
}

static void poll_and_unlock(void)
{
	struct epoll_event events[EVENT_BATCH];
	long count = EVENT_BATCH;

	/* Bounded, since a peer can keep its wake socket ready. */
	for (int round = 0; round < 16 && count == EVENT_BATCH && epoll_fd >= 0; round++) {
		count = sys_call(SYS_epoll_pwait, epoll_fd, events, EVENT_BATCH, 0, NULL,
				 SYS_SIGSET_SIZE);
		for (long i = 0; i < count; i++) {
			/* By number, because an earlier handler may have removed the entry. */
			struct reactor_fd *entry = fdmap_get(&entries, events[i].data.fd);

			if (entry)
				entry->ready(entry, events[i].events);
		}
	}
	collect(&hot, true);
	lock_drop(&reactor_lock);
}

void reactor_poll(void)
{
	lock_take(&reactor_lock);
	poll_and_unlock();
}

void reactor_try_poll(void)
{
	if (!lock_is_held(&reactor_lock) && lock_try(&reactor_lock))
		poll_and_unlock();
	/* A spin of higher priority may be keeping the control thread from letting go. */
	else if (load_relaxed(&control_state.exists) && !control_is_alive(clock_coarse()))
		reactor_poll();
}

int reactor_sleep_begin(void)
{
	int fd;

	lock_take(&reactor_lock);
	store_relaxed(&sleepers, load_relaxed(&sleepers) + 1);
	reactor_note_use(REACTOR_HAS_INPUT);
	while (load_relaxed(&hot.count))
		reactor_source_woke(hot.sources[0]);
	open_epoll();
	fd = epoll_fd;
	lock_drop(&reactor_lock);
	return fd;
}

void reactor_sleep_end(void)
{
	lock_take(&reactor_lock);
	store_relaxed(&sleepers, load_relaxed(&sleepers) - 1);
	lock_drop(&reactor_lock);
}

void reactor_close_if_unused(void)
{
	lock_take(&reactor_lock);
	if (fdmap_next(&entries, 0) < 0) {
		ownfd_close(&alarm_fd);
		ownfd_close(&epoll_fd);
	}
	lock_drop(&reactor_lock);
}

int reactor_move_own_fd(int fd)
{
	struct reactor_fd *entry;
	int error = 0;

	lock_take(&reactor_lock);
	entry = fdmap_get(&entries, fd);
	if (!ownfd_move(fd)) {
		error = -EMFILE;
	} else if (entry) {
		remove_number(fd);
		reactor_add(entry);
	}
	lock_drop(&reactor_lock);
	return error;
}

static void reset_in_child(void)
{
	for (int fd = fdmap_next(&entries, 0); fd >= 0; fd = fdmap_next(&entries, fd + 1))
		fdmap_set(&entries, fd, NULL);
	hot.count = listed.count = unlisted = 0;
	sleepers = 0;
	lock_reset(&reactor_lock);
}
AT_FORK(reset_in_child);
