/* The calls that use or change a UDP socket. They do nothing on other descriptors. */
#pragma once

#include "process/udp_file.h"

/* Not a count and not an errno: make the real call. */
#define UDP_KERNEL (-65536)

/* Drops that direction's lock and leaves Shunt, with the upkeep that is due if `tends`. */
static ALWAYS_INLINE void udp_leave(struct udp *udp, enum direction direction, bool tends)
{
	const bool held = tends && unlikely(dgram_is_due(&udp->dgram)) && file_try_hold(&udp->file);

	lock_drop(&udp->dgram.side[direction].lock);
	if (held) {
		udp_upkeep(udp);
		file_put(&udp->file);
	}
	thread_leave();
}

void udp_created(int fd);
/* After bind, for which `remote` is NULL, or connect. */
void udp_addressed(int fd, const struct sockaddr *remote, socklen_t size);
/* Before setsockopt, or else getsockopt. */
void udp_expect_option(int fd, int level, int name, bool sets);
void udp_option_set(int fd, int level, int name, const void *value, socklen_t size);
/* Corrects the kernel's answer to getsockopt. */
void udp_option_complete(int fd, int level, int name, void *value, socklen_t size);
/* After a call that may have changed O_NONBLOCK or a timeout. */
void udp_settings_changed(int fd);
/* Keeps those directions on the kernel for good. */
void udp_hold(int fd, uint32_t directions, enum blocker blocker);
void udp_hold_for_option(int fd, uint32_t directions, uint32_t option);
/* Tells a capture that sendfile or splice has moved that much, */
void udp_spliced(int fd, enum direction direction, size_t size);
/* and that calls will be made of which it cannot hear. */
void udp_escape_tap(int fd);
/* Moves it to the kernel for now. Returns false if it is not UDP. */
bool udp_seal(int fd);
/* Whether datagrams are waiting that only Shunt can read. */
bool udp_has_queued(int fd);
/* FIONREAD's answer, or a negative number if the kernel's own is right. */
int udp_next_size(int fd);
/* When the datagram last read arrived, or 0 if the kernel knows. */
uint64_t udp_last_arrival(int fd);

/*
 * As recvmmsg and sendmmsg, and cancellation points like them. Each returns a count of messages, a
 * negative errno or UDP_KERNEL, and leaves errno alone.
 */
int udp_receive(int fd, struct mmsghdr *messages, unsigned int count, int flags,
		struct timespec *timeout);
int udp_send(int fd, struct mmsghdr *messages, unsigned int count, int flags);
/* The same for a header that is Shunt's own. To receive, its vector must be readable. */
int udp_receive_one(int fd, struct mmsghdr *message, int flags);
int udp_send_one(int fd, struct mmsghdr *message, int flags);

/*
 * Shortcuts for one buffer, which give a negative number or false if the call has to go the long
 * way.
 */
ssize_t udp_receive_quickly(struct udp *udp, int fd, const struct iovec *part, int flags,
			    struct sockaddr *name, socklen_t *name_size);
bool udp_send_quickly(struct udp *udp, int fd, const struct iovec *part, int flags,
		      const struct sockaddr *name, socklen_t name_size);
/*
 * For one buffer and no control data, on a socket that the kernel serves. Returns a size, a
 * negative errno, or UDP_KERNEL if the call has to go the long way.
 */
ssize_t udp_receive_from_kernel(struct udp *udp, int fd, struct msghdr *message, int flags);
