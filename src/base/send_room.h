/* How much a UDP socket is sure to take without a wait, so that the kernel is seldom asked. */
#pragma once

#include <linux/sockios.h>

#include "base/sys.h"

struct send_room {
	int64_t left;
};

/* The kernel rounds its buffers up, and charges for more than them. */
static inline uint64_t kernel_charge(size_t size)
{
	return 2 * (uint64_t)size + 1024;
}

static inline void send_room_charge(struct send_room *room, size_t size)
{
	room->left -= (int64_t)kernel_charge(size);
}

/* Whether the next send is. What `other` has queued counts too, unless that is negative. */
static inline bool send_room_find(struct send_room *room, int fd, int other)
{
	if (unlikely(room->left <= 0))
		room->left = sys_socket_option(fd, SOL_SOCKET, SO_SNDBUF) / 2 -
			     sys_ioctl_count(fd, SIOCOUTQ) -
			     (other < 0 ? 0 : sys_ioctl_count(other, SIOCOUTQ));
	return room->left > 0;
}
