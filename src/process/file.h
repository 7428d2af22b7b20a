/*
 * The descriptor table: which descriptors are sockets or epoll sets, and the object behind
 * each. Several descriptors may share one file, as they do in the kernel.
 *
 * Files live in pools, so a lookup takes no lock: it takes a reference or one of the file's own
 * locks, and then checks that the table still agrees.
 */
#pragma once

#include "base/fdmap.h"
#include "base/thread.h"
#include "process/vfork.h"
#include "reactor/pollable.h"
#include "socket/holders.h"

struct file;

struct file_ops {
	/* The last descriptor is about to close, or pollable->fd is -1 because it already has. */
	void (*close)(struct file *file);
	void (*free)(struct file *file);
	/* Needs files_lock. Makes pollable->fd another descriptor of the same file, or -1. */
	void (*move)(struct file *file, int fd);
	/* Who else holds it. NULL for a kind of file that is not a socket. */
	struct holders *(*holders)(struct file *file);
	/* Stdio starts (1) or stops (-1) using those directions through some descriptor. */
	void (*count_stdio)(struct file *file, uint32_t directions, int change);
	/* Memory was too short to follow a use of it, so it stays on the kernel until it closes. */
	void (*lose_track)(struct file *file);
	/* Before a fork: takes the file's locks, or returns false rather than wait for them. */
	bool (*try_lock)(struct file *file);
	void (*unlock)(struct file *file);
	/* In a forked child, in place of unlock(). */
	void (*inherit)(struct file *file);
	/* Its lock comes before those of the files in it, so it goes to the front of `files`. */
	bool is_container;
};

struct file {
	const struct file_ops *ops;
	struct pollable *pollable;
	/* One for all its descriptors together, and one for each call that is using it. */
	_Atomic int references;
	/* The rest needs files_lock. */
	int descriptors;
	struct list node;
	/*
	 * Of Shunt's own: keeps the file open for a blocked call, or while a stand-in has its
	 * place.
	 */
	int private_fd;
	uint64_t inode;		  /* 0 until needed */
	_Atomic bool is_stand_in; /* see process/relay/relay.h */
};

/* Adopting is rare, and two threads must not make two files of one socket. */
extern struct lock adopt_lock;
/* Comes after that, and before every other lock. */
extern struct lock files_lock;
extern struct list files;
extern struct fdmap file_table;
/* The entry of a descriptor known to be nothing of Shunt's. NULL means "not looked at yet". */
extern struct file plain_file;

/* The rest of file_peek(): finds out what an unseen descriptor is, such as an inherited one. */
struct file *file_probe(int fd);

static inline struct file *file_entry(int fd)
{
	return unlikely(vfork_is_suspected) ? NULL : fdmap_get(&file_table, fd);
}

/* The descriptor's file or NULL, with no reference. For a thread that is not inside Shunt. */
static inline struct file *file_peek(int fd)
{
	struct file *file = file_entry(fd);

	if (file == &plain_file)
		return NULL;
	return likely(file && !thread_is_inside()) ? file : file_probe(fd);
}

static inline bool file_is_at(const struct file *file, int fd)
{
	return fdmap_get(&file_table, fd) == file;
}

static inline bool file_is_socket(const struct file *file)
{
	return file && file->ops->holders;
}

/*
 * Enters Shunt and takes one of the file's own locks, which keeps it alive. False, with neither, if
 * the descriptor is no longer that file's.
 */
static ALWAYS_INLINE bool file_enter(const struct file *file, int fd, struct lock *lock)
{
	thread_enter();
	lock_take(lock);
	if (likely(file_is_at(file, fd)))
		return true;
	lock_drop(lock);
	thread_leave();
	return false;
}

/* These take no lock, and change the entry only if it is NULL, or only if it is plain. */
void file_enter_plain(int fd);
void file_forget_plain(int fd);

/* The rest are for a thread that is inside. */

/* The descriptor's file with a reference, or NULL. */
struct file *file_get(int fd);
/* Fails if the file is being destroyed. */
bool file_try_hold(struct file *file);
/* For a caller that already knows the file to be alive. */
void file_hold(struct file *file);
/* Once it has no reference left. */
void file_destroy(struct file *file);

/* Handlers are put off inside Shunt, so with one thread nothing can come between the two steps. */
static inline void file_put(struct file *file)
{
	if (is_single_threaded() && load_relaxed(&file->references) > 1)
		store_relaxed(&file->references, load_relaxed(&file->references) - 1);
	else if (unlikely(atomic_fetch_sub(&file->references, 1) == 1))
		file_destroy(file);
}

/* Enters a new file under its first descriptor, or frees it and returns false. */
bool file_install(struct file *file, const struct file_ops *ops, struct pollable *pollable, int fd);
/* Needs files_lock. Enters another descriptor of a file that the caller holds. */
void file_alias(struct file *file, int fd);
/* The kernel has given out the number, so whatever the table has there was closed unseen. */
void file_clear_stale(int fd);
/* Marks a descriptor as used through stdio in those directions, until it closes. */
void file_mark_stdio(struct file *file, int fd, uint32_t directions);

struct file_change {
	int fd;
	/* A socket that lives on, and loses this process's lock meanwhile. With a reference. */
	struct file *survivor;
	struct claim claim;
	/* Another thread may be on its way to the kernel with the number. */
	bool has_stragglers;
};

/*
 * These begin a change: before a call closes a descriptor or puts `successor` in its place, and
 * right after one has made a copy. Until it is finished, other threads that look the number up
 * wait.
 */
void file_begin_close(struct file_change *change, int fd);
void file_begin_replace(struct file_change *change, int fd, struct file *successor);
void file_begin_copy(struct file_change *change, int fd);
void file_finish_change(const struct file_change *change);
/* Waits for such a change. False if it is this thread's own. */
bool file_await_change(int fd);
bool file_is_changing(int fd);
/* With adopt_lock: whether the number still means what it did when the look began. */
void file_begin_look(int fd);
bool file_look_holds(int fd);
bool file_end_look(int fd);

/* These need files_lock. A file that is not a socket has the inode 0. */
uint64_t file_inode(struct file *file);
struct file *file_with_inode(uint64_t inode);

/* Bracket closing descriptors of a file that lives on: each drops this process's lock on it. */
struct claim file_cover_lock(struct file *file);
void file_restore_lock(struct file *file, struct claim claim);
/* Moves a file to a descriptor of Shunt's own, and back to one of the application's. */
int file_go_private(struct file *file);
void file_go_public(struct file *file);

/*
 * In a forked child, where no call is in progress and Shunt's descriptors are closed. Takes the
 * locks that the parent has claimed for it.
 */
void files_inherit(struct claim claim);
