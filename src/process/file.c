#include "process/file.h"

#include <unistd.h>

#include "base/clock.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "wait/epoll.h"

#define CHANGE_POLL_INTERVAL (20 * MICROSECOND)

struct lock adopt_lock, files_lock;
struct list files = LIST_INIT(files);
struct fdmap file_table;
struct file plain_file;

/* For each descriptor that is being closed or replaced, the mark of the thread that does it. */
static struct fdmap changers;
/* Numbers that had stragglers when they were replaced. Those may arrive after any later change. */
static struct fdmap contested;
static THREAD_LOCAL alignas(2) char marks[2];

#define CLOSE_MARK (&marks[0])
#define COPY_MARK (&marks[1])

/* The number that a thread is asking the kernel about, until a change of it finishes. */
static _Atomic int looked_at = -1;

/* For each descriptor that stdio uses, a pointer into this array that tells the directions. */
static struct fdmap stdio_marks;
static char stdio_directions[(POLLIN | POLLOUT) + 1];

bool file_try_hold(struct file *file)
{
	int references = load_relaxed(&file->references);

	if (references && is_single_threaded())
		store_relaxed(&file->references, references + 1);
	else
		while (references && !atomic_compare_exchange_weak(&file->references, &references,
								   references + 1))
			continue;
	return references != 0;
}

void file_hold(struct file *file)
{
	(void)file_try_hold(file);
}

struct file *file_get(int fd)
{
	for (;;) {
		struct file *file = fdmap_get(&file_table, fd);

		if (!file || file == &plain_file)
			return NULL;
		if (!file_try_hold(file))
			continue;
		if (likely(file_is_at(file, fd)))
			return file;
		file_put(file);
	}
}

void file_destroy(struct file *file)
{
	epoll_forget(file->pollable);
	file->ops->close(file);
	lock_take(&files_lock);
	list_remove(&file->node);
	lock_drop(&files_lock);
	if (file->private_fd >= 0)
		ownfd_close(&file->private_fd);
	pollable_void_pins(file->pollable);
	file->ops->free(file);
}

/* What stdio does with a descriptor of that number without being told to. */
static uint32_t standard_stream_directions(int fd)
{
	if (fd == STDIN_FILENO)
		return POLLIN;
	return fd == STDOUT_FILENO || fd == STDERR_FILENO ? POLLOUT : 0;
}

static uint32_t stdio_mark_of(int fd)
{
	const char *mark = fdmap_get(&stdio_marks, fd);

	return mark ? (uint32_t)(mark - stdio_directions) : 0;
}

void file_mark_stdio(struct file *file, int fd, uint32_t directions)
{
	const uint32_t marked = stdio_mark_of(fd);

	if (!(directions & ~marked) || !file->ops->count_stdio)
		return;
	fdmap_set(&stdio_marks, fd, &stdio_directions[marked | directions]);
	file->ops->count_stdio(file, directions & ~marked, 1);
}

static void unmark_stdio(struct file *file, int fd)
{
	const uint32_t marked = stdio_mark_of(fd);

	if (!marked)
		return;
	fdmap_set(&stdio_marks, fd, NULL);
	file->ops->count_stdio(file, marked, -1);
}

/* Needs files_lock. */
static int find_descriptor(const struct file *file)
{
	int fd = file->descriptors ? fdmap_next(&file_table, 0) : -1;

	while (fd >= 0 && !file_is_at(file, fd))
		fd = fdmap_next(&file_table, fd + 1);
	return fd;
}

uint64_t file_inode(struct file *file)
{
	if (!file->inode && file_is_socket(file))
		file->inode = socket_inode(file->pollable->fd);
	return file->inode;
}

struct file *file_with_inode(uint64_t inode)
{
	/* A vfork child's numbers may mean other files than the table's. */
	const bool may_look = !process_is_vfork_child();

	list_for_each(node, &files) {
		struct file *file = container_of(node, struct file, node);

		if (file->pollable->fd >= 0 && (may_look ? file_inode(file) : file->inode) == inode)
			return file;
	}
	return NULL;
}

/* Closing any descriptor of a socket drops the process's locks on it, and a child has none. */
static int relock(struct file *file)
{
	return holders_relock(file->ops->holders(file), file->pollable->fd);
}

struct claim file_cover_lock(struct file *file)
{
	struct claim claim = { 0 };

	if (file_is_socket(file) && file->ops->holders(file)->locked && !process_is_sandboxed) {
		claim = claim_for_self();
		claim_place(file->pollable->fd, claim);
	}
	return claim;
}

void file_restore_lock(struct file *file, struct claim claim)
{
	if (claim.length && !relock(file))
		claim_release(file->pollable->fd, claim);
}

/* Needs files_lock. */
static int go_private(struct file *file)
{
	struct claim claim;
	int error;

	if (file->private_fd >= 0)
		return 0;
	/* Making a private copy closes a temporary one. */
	claim = file_cover_lock(file);
	error = ownfd_keep(&file->private_fd, file->pollable->fd);
	if (!error)
		file->ops->move(file, file->private_fd);
	file_restore_lock(file, claim);
	return error;
}

int file_go_private(struct file *file)
{
	int error;

	lock_take(&files_lock);
	error = go_private(file);
	lock_drop(&files_lock);
	return error;
}

void file_go_public(struct file *file)
{
	lock_take(&files_lock);
	if (file->descriptors && file->private_fd >= 0) {
		file->ops->move(file, find_descriptor(file));
		ownfd_close(&file->private_fd);
	}
	lock_drop(&files_lock);
}

void file_enter_plain(int fd)
{
	fdmap_swap(&file_table, fd, NULL, &plain_file);
}

void file_forget_plain(int fd)
{
	fdmap_swap(&file_table, fd, &plain_file, NULL);
}

/* Needs files_lock. */
static void note_survivor(struct file_change *change, struct file *file)
{
	change->claim = file_cover_lock(file);
	if (change->claim.length) {
		file_hold(file);
		change->survivor = file;
	}
}

/* Like the kernel, keeps the file open for the calls that are still blocked on it. */
static void lose_last_descriptor(struct file_change *change, struct file *file, bool still_open)
{
	int alone = 1;

	if (!still_open)
		file->ops->move(file, file->private_fd);
	if (atomic_compare_exchange_strong(&file->references, &alone, 0)) {
		lock_drop(&files_lock);
		file_destroy(file);
		return;
	}
	epoll_strand(file->pollable, change->fd);
	if (!still_open || go_private(file)) {
		file->ops->close(file);
		file->ops->move(file, -1);
	} else {
		note_survivor(change, file);
	}
	lock_drop(&files_lock);
	file_put(file);
}

/* Needs files_lock, and drops it. */
static void remove_descriptor(struct file_change *change, bool still_open)
{
	const int fd = change->fd;
	struct file *file = fdmap_get(&file_table, fd);

	if (file)
		fdmap_set(&file_table, fd, NULL);
	if (!file || file == &plain_file) {
		lock_drop(&files_lock);
		return;
	}
	unmark_stdio(file, fd);
	if (!--file->descriptors) {
		lose_last_descriptor(change, file, still_open);
		return;
	}
	if (file->pollable->fd == fd)
		file->ops->move(file, find_descriptor(file));
	epoll_strand(file->pollable, fd);
	note_survivor(change, file);
	lock_drop(&files_lock);
}

bool file_is_changing(int fd)
{
	return fdmap_get(&changers, fd);
}

void file_begin_look(int fd)
{
	looked_at = fd;
}

bool file_look_holds(int fd)
{
	return !file_is_changing(fd) && looked_at == fd;
}

bool file_end_look(int fd)
{
	const bool holds = file_look_holds(fd);

	looked_at = -1;
	return holds;
}

/* Before a change's mark goes. */
static void void_look(int fd)
{
	if (unlikely(looked_at == fd))
		atomic_compare_exchange_strong(&looked_at, &fd, -1);
}

/* The change is over, although its thread has not said so yet. */
static void remove_others_mark(int fd, void *mark)
{
	void_look(fd);
	fdmap_swap(&changers, fd, mark, NULL);
}

static bool is_own_mark(const void *mark)
{
	return mark == CLOSE_MARK || mark == COPY_MARK;
}

bool file_await_change(int fd)
{
	for (void *mark; (mark = fdmap_get(&changers, fd));) {
		if (is_own_mark(mark))
			return false;
		/* A close that lingers gives up the number long before it returns. */
		if (!((uintptr_t)mark & 1) && !process_is_sandboxed && !socket_inode(fd))
			remove_others_mark(fd, mark);
		else
			sys_sleep(CHANGE_POLL_INTERVAL);
	}
	return true;
}

/* Whether another thread may be on its way to the kernel with that number. */
static bool may_have_stragglers(int fd)
{
	struct file *entry;

	if (is_single_threaded())
		return false;
	/* A look enters the number as plain before it ends, and all who see that set out. */
	if (looked_at == fd)
		return true;
	entry = fdmap_get(&file_table, fd);
	if (!entry)
		return false;
	return entry == &plain_file || pollable_is_pinned(entry->pollable, RX) ||
	       pollable_is_pinned(entry->pollable, TX);
}

void file_begin_copy(struct file_change *change, int fd)
{
	while (!fdmap_swap(&changers, fd, fdmap_get(&changers, fd), COPY_MARK) &&
	       file_is_changing(fd))
		continue;
	*change = (struct file_change){ .fd = fd, .has_stragglers = may_have_stragglers(fd) };
	/* Only a lookup that finds no entry sees the mark. */
	file_forget_plain(fd);
}

static void mark_in_turn(int fd, void *mark)
{
	while (file_await_change(fd) && !fdmap_swap(&changers, fd, NULL, mark) &&
	       file_is_changing(fd))
		continue;
}

void file_begin_close(struct file_change *change, int fd)
{
	*change = (struct file_change){ .fd = fd };
	mark_in_turn(fd, CLOSE_MARK);
	lock_take(&files_lock);
	remove_descriptor(change, true);
}

void file_begin_replace(struct file_change *change, int fd, struct file *successor)
{
	*change = (struct file_change){ .fd = fd };
	/* A socket that is being adopted on that number would take the successor's entry. */
	lock_take(&adopt_lock);
	mark_in_turn(fd, COPY_MARK);
	lock_drop(&adopt_lock);
	lock_take(&files_lock);
	if (successor && file_is_at(successor, fd)) {
		note_survivor(change, successor);
		lock_drop(&files_lock);
		return;
	}
	change->has_stragglers = may_have_stragglers(fd) || fdmap_get(&contested, fd);
	if (change->has_stragglers)
		fdmap_set(&contested, fd, &plain_file);
	remove_descriptor(change, true);
}

static void release_survivor(const struct file_change *change)
{
	if (!change->survivor)
		return;
	lock_take(&files_lock);
	file_restore_lock(change->survivor, change->claim);
	lock_drop(&files_lock);
	file_put(change->survivor);
}

void file_finish_change(const struct file_change *change)
{
	release_survivor(change);
	void_look(change->fd);
	if (!fdmap_swap(&changers, change->fd, CLOSE_MARK, NULL))
		fdmap_swap(&changers, change->fd, COPY_MARK, NULL);
}

void file_clear_stale(int fd)
{
	const struct file *stale = fdmap_get(&file_table, fd);
	void *changer = fdmap_get(&changers, fd);
	struct file_change change = { .fd = fd };

	if (unlikely(changer) && !is_own_mark(changer))
		remove_others_mark(fd, changer);
	if (likely(!stale || stale == &plain_file))
		return;
	lock_take(&files_lock);
	remove_descriptor(&change, false);
	release_survivor(&change);
}

bool file_install(struct file *file, const struct file_ops *ops, struct pollable *pollable, int fd)
{
	bool entered;

	file_clear_stale(fd);
	file->ops = ops;
	file->pollable = pollable;
	file->private_fd = -1;
	file->descriptors = 1;
	lock_take(&files_lock);
	store_relaxed(&file->references, 1);
	entered = fdmap_set(&file_table, fd, file);
	list_append(ops->is_container ? files.next : &files, &file->node);
	if (entered)
		file_mark_stdio(file, fd, standard_stream_directions(fd));
	lock_drop(&files_lock);
	if (!entered)
		file_put(file);
	return entered;
}

void file_alias(struct file *file, int fd)
{
	if (file_is_at(file, fd)) {
		/* A thread that used the number at once has entered it. */
	} else if (fdmap_set(&file_table, fd, file)) {
		/* Another thread closed the original while it was being copied. */
		if (!file->descriptors++)
			file_hold(file);
		file_mark_stdio(file, fd, standard_stream_directions(fd));
	} else if (file->ops->lose_track) {
		file->ops->lose_track(file);
	}
}

static void inherit_lock(struct file *file, struct claim claim)
{
	struct holders *holders = file->ops->holders(file);

	/* The parent is a holder now, and of any age. */
	holders->query.shared_since = 0;
	if (holders->locked && !process_is_sandboxed && !relock(file) && claim.length)
		claim_release(file->pollable->fd, claim);
}

void files_inherit(struct claim claim)
{
	lock_reset(&adopt_lock);
	lock_reset(&files_lock);
	looked_at = -1;
	for (int fd = fdmap_next(&changers, 0); fd >= 0; fd = fdmap_next(&changers, fd + 1))
		fdmap_set(&changers, fd, NULL);
	/* Other threads' watchers and pins are gone; the epoll sets put their own back. */
	list_for_each(node, &files) {
		struct file *file = container_of(node, struct file, node);

		wait_queue_init(&file->pollable->waiters);
		pollable_void_pins(file->pollable);
		store_relaxed(&file->references, 1);
		if (!file_is_at(file, file->pollable->fd))
			file->pollable->fd = find_descriptor(file);
	}
	list_for_each(node, &files) {
		struct file *file = container_of(node, struct file, node);

		if (file_is_socket(file))
			inherit_lock(file, claim);
		file->ops->inherit(file);
	}
	list_for_each_safe(node, &files) {
		struct file *file = container_of(node, struct file, node);

		if (!file->descriptors)
			file_put(file);
	}
}
