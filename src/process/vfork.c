#include "process/vfork.h"

#include "base/sys.h"
#include "process/epoll_file.h"
#include "process/process.h"
#include "process/udp_file.h"

THREAD_LOCAL bool vfork_is_suspected;

/* One past the highest number that a child of this thread has made a copy on. */
static THREAD_LOCAL int copies_end;

/* What the child could not do for its parent. */
static void prepare_socket(struct file *file)
{
	struct holders *holders = file->ops->holders(file);
	struct udp *udp = udp_of(file);

	file_inode(file);
	if ((holders->locked && !udp) || !file->ops->try_lock(file))
		return;
	holders_lock(holders, file->pollable->fd);
	if (udp)
		dgram_expect_other_sender(&udp->dgram);
	file->ops->unlock(file);
}

static THREAD_LOCAL bool excludes_control;

void vfork_prepare(void)
{
	if (thread_is_inside() || !process_is_tracking() || process_is_vfork_child())
		return;
	thread_enter();
	control_exclude();
	excludes_control = true;
	lock_take(&files_lock);
	list_for_each(node, &files) {
		struct file *file = container_of(node, struct file, node);

		if (file_is_socket(file) && file->descriptors)
			prepare_socket(file);
	}
	lock_drop(&files_lock);
	copies_end = 0;
	thread_leave();
	vfork_is_suspected = true;
}

void vfork_finish(void)
{
	if (thread_is_inside() || !process_is_tracking() || vfork_confirm())
		return;
	thread_enter();
	lock_take(&files_lock);
	epoll_finish_vfork();
	lock_drop(&files_lock);
	if (excludes_control)
		control_admit();
	excludes_control = false;
	thread_leave();
}

bool vfork_confirm(void)
{
	return vfork_is_suspected = process_is_vfork_child();
}

void vfork_note_copy(int fd, int copy)
{
	const struct file *file = vfork_file_at(false, fd);

	if (copy >= copies_end)
		copies_end = copy + 1;
	/* An epoll set has no inode by which the exec could tell the copy. */
	if (copy < 0 || !file || thread_is_inside() || !process_is_vfork_child())
		return;
	thread_enter();
	lock_take(&files_lock);
	epoll_hand_off(vfork_file_at(false, fd), true);
	lock_drop(&files_lock);
	thread_leave();
}

int vfork_table_end(bool in_child)
{
	const int end = load_relaxed(&file_table.end);

	return in_child && copies_end > end ? copies_end : end;
}

struct file *vfork_file_at(bool in_child, int fd)
{
	struct file *file = fdmap_get(&file_table, fd);
	const uint64_t inode = in_child ? socket_inode(fd) : 0;

	if (file == &plain_file)
		file = NULL;
	if (!in_child)
		return file;
	if (!inode)
		return NULL;
	/* After an unseen vfork the inode may be unknown. */
	return file_is_socket(file) && (!file->inode || file->inode == inode)
		       ? file
		       : file_with_inode(inode);
}
