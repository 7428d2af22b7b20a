#include "process/adopt.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/folder.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "process/descriptor.h"
#include "process/fork.h"
#include "process/hand_off.h"
#include "process/process.h"
#include "process/tcp_file.h"
#include "process/udp_file.h"

/* How far to look for copies where there is no /proc. */
#define BLIND_SEARCH_END 4096

/* The inode of each socket descriptor that no call had used when the first socket was adopted. */
static struct fdmap unused_sockets;
static bool has_listed_unused;

/* Starts with the call that the dynamic linker makes too, and so any sandbox allows. */
static uint64_t served_inode(int fd, bool *is_udp)
{
	struct stat status = { 0 };
	int domain, type, protocol;

	if (sys_call(SYS_newfstatat, fd, "", &status, AT_EMPTY_PATH) || !S_ISSOCK(status.st_mode))
		return 0;
	domain = sys_socket_option(fd, SOL_SOCKET, SO_DOMAIN);
	type = sys_socket_option(fd, SOL_SOCKET, SO_TYPE);
	protocol = sys_socket_option(fd, SOL_SOCKET, SO_PROTOCOL);
	*is_udp = udp_is_kind(domain, type, protocol);
	return *is_udp || tcp_is_kind(domain, type, protocol) ? status.st_ino : 0;
}

/*
 * False if no file has that inode. A number that no call has just given to this thread may have
 * been closed since it was looked at, and an entry for it would then stay for ever.
 */
static bool enter_as_copy(int fd, uint64_t inode, bool inherited)
{
	struct file *file;

	lock_take(&files_lock);
	file = file_with_inode(inode);
	if (file && !file_try_hold(file))
		file = NULL;
	if (file && (!inherited || file_look_holds(fd)))
		file_alias(file, fd);
	lock_drop(&files_lock);
	if (file)
		file_put(file);
	return file;
}

enum adoption {
	ADOPTED_NOTHING,
	ADOPTED_COPY, /* of a socket that this process has already */
	ADOPTED_SOCKET,
	ADOPTION_FAILED /* and no other thread is why the number has no entry */
};

static enum adoption adopt(int fd, bool inherited)
{
	bool is_udp = false;
	const uint64_t inode = ownfd_is(fd) ? 0 : served_inode(fd, &is_udp);

	if (!inode)
		file_enter_plain(fd);
	if (!inode || process_is_vfork_child())
		return ADOPTED_NOTHING;
	if (enter_as_copy(fd, inode, inherited))
		return ADOPTED_COPY;
	if (inherited && !file_look_holds(fd))
		return ADOPTED_NOTHING;
	if (inherited)
		holders_note_inherited(fd);
	(is_udp ? udp_adopt : tcp_adopt)(fd, inherited);
	return ADOPTED_SOCKET;
}

static bool is_unseen(int fd)
{
	return !fdmap_get(&file_table, fd) && !file_is_changing(fd);
}

static enum adoption adopt_unseen(int fd)
{
	enum adoption adoption;
	bool has_entry;

	if (!is_unseen(fd))
		return ADOPTED_NOTHING;
	file_begin_look(fd);
	adoption = adopt(fd, true);
	has_entry = fdmap_get(&file_table, fd);
	return file_end_look(fd) && !has_entry ? ADOPTION_FAILED : adoption;
}

static void note_if_unused(int fd)
{
	const uintptr_t inode = is_unseen(fd) && !ownfd_is(fd) ? socket_inode(fd) : 0;

	if (inode)
		/* NOLINTNEXTLINE(performance-no-int-to-ptr): it is only compared. */
		fdmap_set(&unused_sockets, fd, (void *)inode);
}

static void list_unused(void)
{
	struct folder folder = { 0 };
	const char *name;

	has_listed_unused = true;
	if (folder_open(&folder, "/proc/thread-self/fd") < 0) {
		for (int fd = 0; fd < BLIND_SEARCH_END; fd++)
			note_if_unused(fd);
		return;
	}
	while ((name = folder_next(&folder)))
		if (name[0] != '.')
			note_if_unused((int)strtol(name, NULL, 10));
	sys_close(folder.fd);
}

/*
 * A socket may be inherited on several numbers, and its file must know them all before it is
 * closed or traded. Later copies are made by calls that Shunt sees, so one list serves.
 */
static void adopt_copies(int fd)
{
	const uintptr_t inode = socket_inode(fd);

	if (!has_listed_unused)
		list_unused();
	for (int copy = fdmap_next(&unused_sockets, 0); copy >= 0;
	     copy = fdmap_next(&unused_sockets, copy + 1)) {
		if ((uintptr_t)fdmap_get(&unused_sockets, copy) != inode)
			continue;
		fdmap_set(&unused_sockets, copy, NULL);
		if (is_unseen(copy) && socket_inode(copy) == inode)
			adopt_unseen(copy);
	}
}

static enum adoption adopt_with_copies(int fd)
{
	const enum adoption adoption = adopt_unseen(fd);

	if (adoption == ADOPTED_SOCKET)
		adopt_copies(fd);
	return adoption;
}

static enum adoption probe(int fd)
{
	enum adoption adoption;
	bool is_plain;

	lock_take(&adopt_lock);
	adoption = adopt_with_copies(fd);
	is_plain = file_is_at(&plain_file, fd);
	/* libc may be using the same socket, and would never pass through a wrapper. */
	for (int standard = 0; !is_plain && standard <= STDERR_FILENO; standard++)
		adopt_with_copies(standard);
	lock_drop(&adopt_lock);
	return adoption;
}

struct file *file_probe(int fd)
{
	struct file *file = NULL;

	if (thread_is_inside())
		return file_entry(fd) && fork_catch_up() ? file_entry(fd) : NULL;
	if ((unsigned int)fd >= FDMAP_LIMIT || !load_acquire(&process_is_started))
		return NULL;
	if (vfork_is_child()) {
		hand_off_to_vfork_child(fd);
		return NULL;
	}
	thread_enter();
	while (file_await_change(fd)) {
		const bool gets_no_entry = !process_is_tracking() || (!fdmap_get(&file_table, fd) &&
								      probe(fd) == ADOPTION_FAILED);

		file = fdmap_get(&file_table, fd);
		/* A call that goes to the kernel needs the plain entry: it marks a straggler. */
		if (!file_is_changing(fd) && file_is_at(file, fd) && (file || gets_no_entry))
			break;
	}
	thread_leave();
	return file == &plain_file ? NULL : file;
}

static void adopt_new(int fd, int carrier, bool only_peeked)
{
	enum adoption adoption;

	descriptor_reused(fd);
	if (fd < 0 || thread_is_inside() || !process_is_tracking() || vfork_is_child())
		return;
	thread_enter();
	lock_take(&adopt_lock);
	adoption = adopt(fd, false);
	if (adoption == ADOPTED_SOCKET || (adoption == ADOPTED_COPY && carrier >= 0))
		holders_note_received(fd, carrier, only_peeked);
	if (adoption == ADOPTED_SOCKET)
		adopt_copies(fd);
	lock_drop(&adopt_lock);
	thread_leave();
}

void adopt_descriptor(int fd)
{
	adopt_new(fd, -1, false);
}

bool message_visit_descriptors(struct msghdr *message, bool (*visit)(int *fd, void *context),
			       void *context)
{
	const char *end = (const char *)message->msg_control + message->msg_controllen;

	if (!message->msg_control)
		return true;
	for (struct cmsghdr *header = CMSG_FIRSTHDR(message); header;
	     header = CMSG_NXTHDR(message, header)) {
		int *fds = (int *)(void *)CMSG_DATA(header);

		if (header->cmsg_len < CMSG_LEN(0) ||
		    header->cmsg_len > (size_t)(end - (char *)header))
			break;
		if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
			continue;
		for (size_t i = 0; i < (header->cmsg_len - CMSG_LEN(0)) / sizeof(int); i++)
			if (!visit(&fds[i], context))
				return false;
	}
	return true;
}

struct receipt {
	int carrier, flags;
};

/* NOLINTNEXTLINE(readability-non-const-parameter): other visitors write through it. */
static bool adopt_one(int *fd, void *context)
{
	const struct receipt *receipt = context;

	adopt_new(*fd, receipt->carrier, receipt->flags & MSG_PEEK);
	return true;
}

void adopt_received(int carrier, struct msghdr *message, int flags)
{
	message_visit_descriptors(message, adopt_one, &(struct receipt){ carrier, flags });
}
