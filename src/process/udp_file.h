/* A UDP socket: a dgram in the descriptor table. */
#pragma once

#include "process/blocking.h"
#include "process/file.h"
#include "udp/dgram.h"

struct udp {
	struct dgram dgram;
	struct file file;
	struct blocking_cache blocking;
	uint8_t nameless_batches;
	_Atomic uint8_t empty_reads; /* in a row */
	void *pool_link;
};

extern const struct file_ops udp_file_ops;

static inline struct udp *udp_of(struct file *file)
{
	return file && file->ops == &udp_file_ops ? container_of(file, struct udp, file) : NULL;
}

bool udp_is_kind(int domain, int type, int protocol);

/* These are for a thread that is inside Shunt. */

void udp_create(int fd);
void udp_adopt(int fd, bool inherited);
/* Sees to the upkeep that is due, and to its epoll sets if it turns managed or back. */
void udp_upkeep(struct udp *udp);
struct blocking udp_blocking(struct udp *udp);

/* Before another program gets it. A vfork child has its own `fd` for it. */
void udp_give(struct udp *udp, int fd, bool in_vfork_child);
/* A visitor: moves its queued datagrams to the kernel, for a reader that Shunt cannot see. */
void udp_requeue(struct udp *udp, void *context);
/* Calls visit() for every UDP socket, with files_lock and no other lock held. */
void udp_for_each(void (*visit)(struct udp *udp, void *context), void *context);
/* With files_lock: closes every socket's rx channels and tx channels, or only RDMA's. */
void udp_retire_all(uint32_t blockers, bool only_devices);
void udp_upkeep_all(void);
