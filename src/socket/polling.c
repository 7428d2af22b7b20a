#include "socket/polling.h"

#include "base/sys.h"
#include "socket/blocker.h"

/* Any value has a read that does not wait make one pass over the NIC's queue. */
#define BUSY_POLL_MICROSECONDS 50

/* The kernel refuses the first without CAP_NET_ADMIN before Linux 6.4, and the second always. */
static void ask_for_busy_polling(int fd)
{
	if (!sys_socket_option(fd, SOL_SOCKET, SO_BUSY_POLL) &&
	    !sys_set_socket_option(fd, SOL_SOCKET, SO_BUSY_POLL, BUSY_POLL_MICROSECONDS))
		sys_set_socket_option(fd, SOL_SOCKET, SO_PREFER_BUSY_POLL, 1);
}

bool polling_set(struct pollable *socket, struct socket_stats *stats, uint64_t spin,
		 uint32_t barred)
{
	const uint64_t before = load_relaxed(&socket->kernel_spin);

	if (barred & (BLOCKER_BAD_CONFIG | BLOCKER_SANDBOX | BLOCKER_SANITIZER | BLOCKER_DISABLED |
		      BLOCKER_NO_DESCRIPTORS))
		spin = 0;
	if (load_relaxed(&stats->is_polled) != (spin != 0))
		store_relaxed(&stats->is_polled, spin != 0);
	if (likely(spin == before))
		return false;
	if (!before)
		ask_for_busy_polling(socket->fd);
	store_relaxed(&socket->kernel_spin, spin);
	return true;
}
