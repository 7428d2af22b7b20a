#include "tcp/keeper.h"

#include <limits.h>
#include <netinet/tcp.h>
#include <sys/resource.h>

#include "base/at_fork.h"
#include "base/detached.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "base/unix.h"
#include "socket/holders.h"
#include "tcp/courier.h"

#define NAME "shunt-keeper"
#define LOOK_INTERVAL (10 * MILLISECOND)
/* It stays this long without a socket, so that one keeper serves a run of closes. */
#define IDLE_TIME (200 * MILLISECOND)

static struct lock channel_lock;
static int channel = -1;

void keeper_mark(int fd, bool is_closing)
{
	socket_lock(fd, F_OFD_SETLK, is_closing ? F_RDLCK : F_UNLCK, SOCKET_LOCK_KEPT);
}

/* Returns whether the socket has to stay open. */
static bool tend(int fd)
{
	/* In this order, since a holder that stays takes its mark away before it closes. */
	const bool is_held = holders_include_shunt(fd);
	struct tcp_info info = { 0 };

	if (socket_lock(fd, F_GETLK, F_WRLCK, SOCKET_LOCK_KEPT) <= 0)
		return false;
	if (is_held)
		return true;
	sys_call(SYS_shutdown, fd, SHUT_WR);
	/* A close that lingers would hold up the other sockets. */
	sys_setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){ 0 }, sizeof(struct linger));
	/* The peer may not read until its own write has ended. */
	sys_call(SYS_recvfrom, fd, NULL, INT_MAX, MSG_TRUNC | MSG_DONTWAIT, NULL, NULL);
	sys_getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, sizeof(info));
	return (info.tcpi_state == TCP_FIN_WAIT1 || info.tcpi_state == TCP_CLOSING ||
		info.tcpi_state == TCP_LAST_ACK) &&
	       info.tcpi_last_data_sent * MILLISECOND <= ORPHAN_PATIENCE;
}

/* Returns false once no more can come. */
static bool receive_sockets(int from, int *highest)
{
	for (;;) {
		int fd = -1;
		struct unix_message message = { &(char){ 0 }, 1, &fd, 1, false, NULL };
		const long result = unix_receive(from, &message);

		if (result <= 0)
			return result == -EAGAIN;
		if (fd > *highest)
			*highest = fd;
	}
}

static void run_for_one(void *fd)
{
	keeper_serve_here(*(const int *)fd);
}

/* Every descriptor of this process but the channel is a socket to keep. */
static void run(void *context)
{
	const int from = *(const int *)context;
	struct rlimit limit = { 0 };
	uint64_t idle_time = 0;
	int highest = -1;

	sys_call(SYS_prlimit64, 0, RLIMIT_NOFILE, NULL, &limit);
	limit.rlim_cur = limit.rlim_max;
	sys_call(SYS_prlimit64, 0, RLIMIT_NOFILE, &limit, NULL);
	for (;;) {
		const bool may_get_more = receive_sockets(from, &highest);
		const int last = highest;

		highest = -1;
		for (int fd = 0; fd <= last; fd++)
			if (fd != from && tend(fd))
				highest = fd;
			else if (fd != from)
				sys_close(fd);
		if (highest < 0 && !may_get_more)
			return;
		idle_time = highest < 0 ? idle_time + LOOK_INTERVAL : 0;
		if (idle_time >= IDLE_TIME)
			sys_call(SYS_shutdown, from, SHUT_RD);
		sys_sleep(LOOK_INTERVAL);
	}
}

static bool send_socket(int to, int fd)
{
	return unix_send(to, &(struct unix_message){ &(char){ 0 }, 1, &fd, 1, false, NULL }) == 1;
}

static bool start(int fd)
{
	int ends[2] = { -1, -1 };
	bool is_started;

	ownfd_close(&channel);
	if (sys_call(SYS_socketpair, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
		return false;
	is_started = send_socket(ends[0], fd) && !detached_start(NAME, run, &ends[1], &ends[1], 1);
	sys_close(ends[1]);
	ownfd_open(&channel, ends[0]);
	return is_started;
}

void keeper_hand_over(int fd)
{
	bool is_sent;

	lock_take(&channel_lock);
	lock_take(&ownfd_lock);
	is_sent = send_socket(channel, fd);
	lock_drop(&ownfd_lock);
	/* A process may have no descriptors to spare, or its user too many in flight. */
	if (!is_sent && !start(fd))
		detached_start(NAME, run_for_one, &fd, &fd, 1);
	lock_drop(&channel_lock);
}

void keeper_serve_here(int fd)
{
	while (tend(fd))
		sys_sleep(LOOK_INTERVAL);
}

static void forget(void)
{
	lock_reset(&channel_lock);
}
AT_FORK(forget);
