#include "stream/courier.h"

#include <limits.h>
#include <linux/filter.h>
#include <linux/futex.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "base/log.h"
#include "base/sys.h"
#include "stream/internal.h"

#define LOOK_INTERVAL (20 * MILLISECOND)
#define TCP_SIZE_OFFSET 12
#define TCP_FLAGS_OFFSET 13

#ifndef SO_BUF_LOCK
#define SO_BUF_LOCK 72
#endif

enum courier_flag {
	COURIER_DONE = 1 << 0,
	COURIER_SENDS_FIN = 1 << 1,
	/* The program has closed the socket. */
	COURIER_IS_LAST = 1 << 2
};

/* In memory that all the holders share. */
struct courier {
	_Atomic uint32_t flags;
	/* A robust futex, so that the kernel marks it if the courier is killed. */
	_Atomic uint32_t owner;
	struct robust_list entry;
	struct robust_list_head head;
};

static int settle(struct stream *stream)
{
	struct link *link = stream->link;

	return link->tx_unsettled ? link->ops->settle_tx(link, stream_fd(stream)) : 0;
}

/* Setting the size also stops its tuning, which only SO_BUF_LOCK (Linux 5.14) undoes. */
static bool settle_in_larger_buffer(struct stream *stream)
{
	const int fd = stream_fd(stream), largest = INT_MAX / 2;
	/* The kernel doubles what it is given. */
	const int size = sys_socket_option(fd, SOL_SOCKET, SO_SNDBUF) / 2;
	const int locks = sys_socket_option(fd, SOL_SOCKET, SO_BUF_LOCK);
	int error;

	if (size <= 0 || locks < 0)
		return false;
	sys_setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &largest, sizeof(largest));
	error = settle(stream);
	sys_setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof(size));
	sys_setsockopt(fd, SOL_SOCKET, SO_BUF_LOCK, &locks, sizeof(locks));
	return !error;
}

/*
 * The peer's resume header may still come. It would reset the closed socket, and destroy what that
 * has yet to send. So from now on the socket hears only segments without data or FIN.
 */
static bool mute(struct stream *stream)
{
	/* It sees the segment from the TCP header on. */
	static struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_B | BPF_ABS, TCP_FLAGS_OFFSET),
		BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, TH_FIN, 7, 0),
		BPF_STMT(BPF_LD | BPF_B | BPF_ABS, TCP_SIZE_OFFSET),
		BPF_STMT(BPF_ALU | BPF_RSH | BPF_K, 4),
		BPF_STMT(BPF_ALU | BPF_LSH | BPF_K, 2),
		BPF_STMT(BPF_MISC | BPF_TAX, 0),
		BPF_STMT(BPF_LD | BPF_W | BPF_LEN, 0),
		BPF_JUMP(BPF_JMP | BPF_JGT | BPF_X, 0, 1, 0),
		BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
		BPF_STMT(BPF_RET | BPF_K, 0),
	};
	const struct sock_fprog filter = { ARRAY_SIZE(code), code };

	return stream->link->rx_unsettled &&
	       !sys_setsockopt(stream_fd(stream), SOL_SOCKET, SO_ATTACH_FILTER, &filter,
			       sizeof(filter));
}

/* Takes the link's own bytes out of the socket, and tells whether the program had any coming. */
static bool has_unread(struct stream *stream)
{
	struct link *link = stream->link;
	struct rx_view view = rx_look(link);

	if (link->rx_unsettled && !view.before && !view.unread) {
		stream_settle_rx(stream);
		view = rx_look(link);
	}
	return view.unread || ((view.before || !link->rx_unsettled) &&
			       sys_ioctl_count(stream_fd(stream), SIOCINQ) > 0);
}

static void deliver(struct stream *stream, struct courier *courier)
{
	const struct linger reset = { .l_onoff = 1 };
	const int fd = stream_fd(stream);
	uint32_t flags;

	while (settle(stream)) {
		struct timespec timeout = clock_to_timespec(LOOK_INTERVAL);
		struct pollfd room = { .fd = fd, .events = POLLOUT };

		if (atomic_load(&courier->flags) & COURIER_IS_LAST && has_unread(stream)) {
			sys_setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
			return;
		}
		sys_call(SYS_ppoll, &room, 1, &timeout, NULL, SYS_SIGSET_SIZE);
	}
	flags = atomic_fetch_or(&courier->flags, COURIER_DONE);
	if (flags & COURIER_SENDS_FIN)
		sys_call(SYS_shutdown, fd, SHUT_WR);
	if (flags & COURIER_IS_LAST && mute(stream) && has_unread(stream))
		sys_setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
}

static _Noreturn void run(struct stream *stream, struct courier *courier)
{
	const int fd = stream_fd(stream);

	courier->owner = (uint32_t)sys_call(SYS_gettid);
	courier->entry.next = &courier->head.list;
	courier->head.list.next = &courier->entry;
	courier->head.futex_offset =
		(long)offsetof(struct courier, owner) - (long)offsetof(struct courier, entry);
	sys_call(SYS_set_robust_list, &courier->head, sizeof(courier->head));
	log_threshold = LOG_LEVEL_OFF;
	if (sys_call(SYS_close_range, fd + 1, UINT_MAX, 0) ||
	    (fd && sys_call(SYS_close_range, 0, fd - 1, 0)))
		for (int other = 0; other < UINT16_MAX; other++)
			if (other != fd)
				sys_close(other);
	sys_call(SYS_setsid);
	sys_call(SYS_prctl, PR_SET_NAME, "shunt-courier");
	deliver(stream, courier);
	for (;;)
		sys_call(SYS_exit_group, 0);
}

/*
 * A grandchild whose parent ends without a signal, so that the application's wait() meets neither.
 * Its signals stay blocked: those that end the application must not take its bytes along.
 */
static bool start(struct stream *stream)
{
	struct courier *courier = sys_map_shared(sizeof(*courier));
	const uint64_t all = UINT64_MAX;
	uint64_t mask = 0;
	int status = -1;
	long pid;

	if (!courier)
		return false;
	sys_call(SYS_rt_sigprocmask, SIG_SETMASK, &all, &mask, SYS_SIGSET_SIZE);
	pid = sys_call(SYS_clone, 0);
	if (!pid) {
		pid = sys_call(SYS_clone, SIGCHLD);
		if (!pid)
			run(stream, courier);
		sys_call(SYS_exit_group, pid < 0);
	}
	if (pid > 0)
		sys_call(SYS_wait4, pid, &status, __WCLONE, NULL);
	sys_call(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, SYS_SIGSET_SIZE);
	if (status) {
		sys_unmap(courier, sizeof(*courier));
		return false;
	}
	stream->side[TX].courier = courier;
	stream->link->tx_unsettled = false;
	return true;
}

bool courier_take_over(struct stream *stream)
{
	return stream->side[TX].courier || settle_in_larger_buffer(stream) || start(stream);
}

bool courier_is_busy(struct stream *stream)
{
	const struct sockaddr disconnect = { .sa_family = AF_UNSPEC };
	struct courier *courier = stream->side[TX].courier;
	bool ended;

	if (likely(!courier))
		return false;
	ended = atomic_load(&courier->owner) & FUTEX_OWNER_DIED;
	if (!(atomic_load(&courier->flags) & COURIER_DONE)) {
		if (!ended)
			return true;
		/* The reader would take later bytes for the rest of the resend. */
		sys_call(SYS_connect, stream_fd(stream), &disconnect, sizeof(disconnect));
	}
	courier_forget(stream);
	return false;
}

void courier_await(struct stream *stream)
{
	while (courier_is_busy(stream))
		sys_sleep(MILLISECOND);
}

/* False if no courier will act on it. */
static bool order(struct stream *stream, enum courier_flag flag)
{
	return courier_is_busy(stream) &&
	       !(atomic_fetch_or(&stream->side[TX].courier->flags, flag) & COURIER_DONE);
}

void courier_expect_close(struct stream *stream, bool certain)
{
	if (certain && order(stream, COURIER_IS_LAST))
		return;
	stream->side[RX].muted = mute(stream);
	/* If this process stays after all, a waiter's next look undoes it. */
	beacon_signal(&stream->pollable.beacon);
}

void courier_unmute(struct stream *stream)
{
	const int unused = 0;

	if (stream->side[RX].muted)
		sys_setsockopt(stream_fd(stream), SOL_SOCKET, SO_DETACH_FILTER, &unused,
			       sizeof(unused));
	stream->side[RX].muted = false;
}

void courier_forget(struct stream *stream)
{
	if (stream->side[TX].courier)
		sys_unmap(stream->side[TX].courier, sizeof(struct courier));
	stream->side[TX].courier = NULL;
}

bool stream_defer_fin(struct stream *stream)
{
	bool deferred;

	lock_take(&stream->side[TX].lock);
	deferred = order(stream, COURIER_SENDS_FIN);
	lock_drop(&stream->side[TX].lock);
	return deferred;
}
