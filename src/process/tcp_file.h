/*
 * A TCP socket: a stream in the descriptor table, and the calls that change how it may be served.
 */
#pragma once

#include "wait/blocking.h"
#include "process/file.h"
#include "tcp/stream.h"

struct tcp {
	struct stream stream;
	struct file file;
	struct blocking_cache blocking;
	bool listening;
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
void tcp_adopt(int fd, bool inherited);
/* Sees to the stream's upkeep, and to its epoll sets if it turns managed. */
void tcp_upkeep(struct tcp *tcp);
struct blocking tcp_blocking(struct tcp *tcp);
/* Calls visit() for every connection, with files_lock and no other lock held. */
void tcp_for_each(void (*visit)(struct tcp *tcp, void *context), void *context);

/* These are for the wrappers, and do nothing on a descriptor that is not a TCP socket. */

/* Enters Shunt and gives the socket with a reference, or else NULL. */
struct tcp *tcp_enter(int fd);
void tcp_leave(struct tcp *tcp);

void tcp_created(int fd);
void tcp_listening(int fd);
void tcp_accepted(int listener, int fd);
/* connect, or a send with MSG_FASTOPEN, succeeded or is in progress. */
void tcp_connected(int fd);
/* Before connect with AF_UNSPEC, which resets the connection. */
void tcp_disconnecting(int fd);
/* Returns true if the sending side is seen to, and must be left out of the real call. */
bool tcp_shutting_down(int fd, int how);
/* After a call that may have changed O_NONBLOCK, a timeout or the low-water mark. */
void tcp_settings_changed(int fd);
/* Seals those directions and keeps them on the kernel for that long. Returns false if not TCP. */
bool tcp_hold(int fd, uint32_t directions, enum reason reason, uint64_t duration);
/* FIONREAD's answer, or a negative number if the kernel's own is right. */
int tcp_unread(int fd);
/* Whether bytes are waiting that only Shunt can read. */
bool tcp_has_ring_bytes(int fd);
