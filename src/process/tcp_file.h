/* A TCP socket in the descriptor table. */
#pragma once

#include "process/blocking.h"
#include "process/file.h"
#include "tcp/stream.h"

struct tcp {
	struct stream stream;
	struct file file;
	struct blocking_cache blocking;
	bool listening;
	_Atomic uint16_t listening_port; /* once it has accepted */
	/* It came from another process, and both its ends have one address. */
	_Atomic bool may_be_stand_in;
	uint64_t next_reclaim;
	void *pool_link;
};

extern const struct file_ops tcp_file_ops;

static inline struct tcp *tcp_of(struct file *file)
{
	return file && file->ops == &tcp_file_ops ? container_of(file, struct tcp, file) : NULL;
}

bool tcp_is_kind(int domain, int type, int protocol);

/* These are for a thread that is inside Shunt. */

/* With a reference, or NULL. */
struct tcp *tcp_get(int fd);
struct tcp *tcp_create(int fd);
void tcp_adopt(int fd, bool inherited);
/* Sees to the stream's upkeep, and to its epoll sets if it turns managed. */
void tcp_upkeep(struct tcp *tcp);
struct blocking tcp_blocking(struct tcp *tcp);
/* As stream_needs_wrappers(), with no lock held. */
bool tcp_needs_wrappers(struct tcp *tcp);
/* Calls visit() for every connection, with files_lock and no other lock held. */
void tcp_for_each(void (*visit)(struct tcp *tcp, void *context), void *context);

/* Enters Shunt and gives the socket with a reference, or else NULL. */
struct tcp *tcp_enter(int fd);
void tcp_leave(struct tcp *tcp);
