/* An epoll set in the descriptor table. All is for a thread that is inside Shunt. */
#pragma once

#include "process/file.h"
#include "wait/epoll.h"

struct epoll_file {
	struct epoll_set set;
	struct file file;
	void *pool_link;
};

extern const struct file_ops epoll_file_ops;

static inline struct epoll_set *set_of(struct file *file)
{
	return &container_of(file, struct epoll_file, file)->set;
}

static inline bool is_set(const struct file *file)
{
	return file && file->ops == &epoll_file_ops;
}

void epoll_file_create(int fd, bool adopted);
/* Enters a set that no wrapper saw being made, if the descriptor is one. */
void epoll_file_adopt(int fd);
/* With files_lock and every file's own. */
void epoll_prepare_fork(void);
/* Another program gets the file, which may be any or NULL. */
void epoll_hand_off(struct file *file, bool in_vfork_child);
/* With files_lock: completes the hand-offs that a vfork child began. */
void epoll_finish_vfork(void);
