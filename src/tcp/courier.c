#include "tcp/courier.h"

#include <limits.h>
#include <linux/futex.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <signal.h>

#include "base/detached.h"
#include "base/log.h"
#include "base/sys.h"
#include "tcp/internal.h"
#include "tcp/keeper.h"
#include "tcp/loan.h"
#include "tcp/position.h"

#define LOOK_INTERVAL (20 * MILLISECOND)

enum courier_flag {
	/* Orders. */
	COURIER_SENDS_FIN = 1 << 0,
	COURIER_IS_LAST = 1 << 1, /* the program has closed the socket */
	COURIER_GIVES_UP = 1 << 2,
	/* The socket has every byte, and later orders are not followed. */
	COURIER_HAS_SENT = 1 << 3,
	/* It will not touch the socket again while the program holds it. */
	COURIER_DONE = 1 << 4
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

/* What SO_SNDBUF would read after a request for `size`. Tuning may have gone beyond its limit. */
static int buffer_granted(int size)
{
	const int fd = (int)sys_call(SYS_socket, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	int granted;

	if (fd < 0)
		return fd;
	sys_setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof(size));
	granted = sys_socket_option(fd, SOL_SOCKET, SO_SNDBUF);
	sys_close(fd);
	return granted;
}

/* Setting the size also stops its tuning, which only SO_BUF_LOCK (Linux 5.14) undoes. */
static bool settle_in_larger_buffer(struct stream *stream)
{
	const int fd = stream_fd(stream), largest = INT_MAX / 2;
	/* The kernel doubles what it is given. */
	const int size = sys_socket_option(fd, SOL_SOCKET, SO_SNDBUF) / 2;
	const int locks = sys_socket_option(fd, SOL_SOCKET, SO_BUF_LOCK);
	int error;

	if (size <= 0 || locks < 0 || buffer_granted(largest) / 2 <= size)
		return false;
	sys_setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &largest, sizeof(largest));
	error = settle(stream);
	sys_setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof(size));
	sys_setsockopt(fd, SOL_SOCKET, SO_BUF_LOCK, &locks, sizeof(locks));
	return !error;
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

/* A program that is killed, or closes the socket by an exec, says nothing but loses its lock. */
static bool is_orphan_out_of_time(int fd, uint32_t flags)
{
	struct tcp_info info = { 0 };

	sys_getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, sizeof(info));
	return info.tcpi_last_data_sent * MILLISECOND > ORPHAN_PATIENCE &&
	       (flags & COURIER_IS_LAST || !holders_have_lock(fd));
}

/* Returns false if the connection is to be reset. */
static bool deliver(struct stream *stream, struct courier *courier)
{
	const int fd = stream_fd(stream);
	uint32_t flags;

	while (settle(stream)) {
		struct timespec timeout = clock_to_timespec(LOOK_INTERVAL);
		struct pollfd room = { .fd = fd, .events = POLLOUT };

		flags = atomic_load(&courier->flags);
		if (flags & COURIER_GIVES_UP)
			return false;
		if ((flags & COURIER_IS_LAST && has_unread(stream)) ||
		    is_orphan_out_of_time(fd, flags)) {
			sys_reset_at_close(fd);
			return false;
		}
		sys_call(SYS_ppoll, &room, 1, &timeout, NULL, SYS_SIGSET_SIZE);
	}
	flags = atomic_fetch_or(&courier->flags, COURIER_HAS_SENT);
	if (flags & COURIER_SENDS_FIN)
		sys_call(SYS_shutdown, fd, SHUT_WR);
	if (!(flags & COURIER_IS_LAST) || !has_unread(stream))
		return true;
	sys_reset_at_close(fd);
	return false;
}

struct courier_setup {
	struct stream *stream;
	struct courier *courier;
};

static void run(void *context)
{
	const struct courier_setup *setup = context;
	struct courier *courier = setup->courier;
	bool is_delivered;

	courier->owner = (uint32_t)sys_call(SYS_gettid);
	courier->entry.next = &courier->head.list;
	courier->head.list.next = &courier->entry;
	courier->head.futex_offset =
		(long)offsetof(struct courier, owner) - (long)offsetof(struct courier, entry);
	sys_call(SYS_set_robust_list, &courier->head, sizeof(courier->head));
	log_threshold = LOG_LEVEL_OFF;
	is_delivered = deliver(setup->stream, courier);
	atomic_fetch_or(&courier->flags, COURIER_DONE);
	if (is_delivered)
		keeper_serve_here(stream_fd(setup->stream));
}

static bool start(struct stream *stream)
{
	struct courier *courier = sys_map_shared(sizeof(*courier));
	const int fd = stream_fd(stream);

	if (!courier)
		return false;
	holders_lock(&stream->eligibility.holders, fd);
	if (detached_start("shunt-courier", run, &(struct courier_setup){ stream, courier }, &fd,
			   1)) {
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

/* The reader would take later bytes, or the end of the stream, for the rest of the resend. */
static void abort_connection(const struct stream *stream)
{
	const struct sockaddr disconnect = { .sa_family = AF_UNSPEC };

	sys_call(SYS_connect, stream_fd(stream), &disconnect, sizeof(disconnect));
}

bool courier_is_busy(struct stream *stream)
{
	struct courier *courier = stream->side[TX].courier;

	if (likely(!courier))
		return false;
	if (!(atomic_load(&courier->owner) & FUTEX_OWNER_DIED) &&
	    !(atomic_load(&courier->flags) & COURIER_DONE))
		return true;
	if (!(atomic_load(&courier->flags) & COURIER_HAS_SENT))
		abort_connection(stream);
	courier_forget(stream);
	return false;
}

void courier_pause(void)
{
	sys_sleep(MILLISECOND);
}

/* False if no courier will act on it. */
static bool order(struct stream *stream, uint32_t flags)
{
	return courier_is_busy(stream) &&
	       !(atomic_fetch_or(&stream->side[TX].courier->flags, flags) & COURIER_HAS_SENT);
}

void courier_give_up(struct stream *stream)
{
	order(stream, COURIER_GIVES_UP);
	while (courier_is_busy(stream))
		courier_pause();
	if (settle(stream))
		abort_connection(stream);
	stream->link->tx_unsettled = stream->side[TX].settling = false;
}

void courier_expect_close(struct stream *stream, bool certain)
{
	const int fd = stream_fd(stream);
	const bool needs_keeper = !has_unread(stream) && stream->link->rx_unsettled;

	if (needs_keeper) {
		holders_lock(&stream->eligibility.holders, fd);
		keeper_mark(fd, true);
		stream->side[RX].has_keeper = true;
	}
	/* A courier that has bytes left finds the mark once it has sent them. */
	if (!order(stream, certain ? COURIER_IS_LAST : 0) && needs_keeper)
		keeper_hand_over(fd);
}

void courier_cancel_close(struct stream *stream)
{
	if (stream->side[RX].has_keeper)
		keeper_mark(stream_fd(stream), false);
	stream->side[RX].has_keeper = false;
}

void courier_forget(struct stream *stream)
{
	if (stream->side[TX].courier)
		sys_unmap(stream->side[TX].courier, sizeof(struct courier));
	stream->side[TX].courier = NULL;
}

bool stream_defer_fin(struct stream *stream)
{
	bool asks_relay, deferred;

	lock_take(&stream->side[TX].lock);
	asks_relay = loan_is_shared(stream) && tcp_state(stream_fd(stream)) != STATE_CLOSE;
	deferred = (asks_relay && loan_defer_fin(stream)) || order(stream, COURIER_SENDS_FIN);
	/* This fails if the relay's FIN came first, and has ended the connection. */
	if (asks_relay && !deferred)
		sys_call(SYS_shutdown, stream_fd(stream), SHUT_WR);
	lock_drop(&stream->side[TX].lock);
	return asks_relay || deferred;
}
