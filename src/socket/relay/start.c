/* Makes a relay's connection and its process. */
#include <errno.h>
#include <limits.h>
#include <linux/sockios.h>
#include <linux/tcp.h>

#include "base/detached.h"
#include "base/sys.h"
#include "socket/relay/internal.h"
#include "stream/courier.h"
#include "stream/loan.h"

#define ACCEPT_ATTEMPTS 8
#define SPARE_ROOM ((size_t)256 << 10)
#define MOST_ROOM ((size_t)32 << 20)

static int new_socket(sa_family_t family)
{
	return (int)sys_call(SYS_socket, family, SOCK_STREAM | SOCK_CLOEXEC, 0);
}

static long retry(long number, int fd, const void *address, socklen_t size)
{
	long result;

	do
		result = sys_call(number, fd, address, size, SOCK_CLOEXEC);
	while (result == -EINTR);
	return result;
}

/* Anyone could connect in the moment that the port is open. */
static int accept_own(int listener, int stand_in)
{
	struct flow expected, actual;
	int near = flow_of_socket(&expected, stand_in);

	for (int attempt = 0; near >= 0 && attempt < ACCEPT_ATTEMPTS; attempt++) {
		near = (int)retry(SYS_accept4, listener, NULL, 0);
		if (near < 0 || (!flow_of_socket(&actual, near) &&
				 !endpoint_compare(&actual.remote, &expected.local)))
			return near;
		sys_close(near);
	}
	return near < 0 ? near : -EAGAIN;
}

/* On the real socket's own address, so that the stand-in has its family and address at least. */
static int connect_pair(struct relay_setup *setup, int fd)
{
	struct sockaddr_in6 address = { 0 };
	socklen_t size = sizeof(address);
	long error = sys_call(SYS_getsockname, fd, &address, &size);
	const int listener = error ? (int)error : new_socket(address.sin6_family);

	if (listener < 0)
		return listener;
	/* The port lies in the same place in a sockaddr_in. */
	address.sin6_port = 0;
	error = sys_call(SYS_bind, listener, &address, size);
	if (!error)
		error = sys_call(SYS_listen, listener, ACCEPT_ATTEMPTS);
	if (!error)
		error = sys_call(SYS_getsockname, listener, &address, &size);
	setup->stand_in = error ? (int)error : new_socket(address.sin6_family);
	error = setup->stand_in < 0 ? setup->stand_in
				    : retry(SYS_connect, setup->stand_in, &address, size);
	setup->near = error ? (int)error : accept_own(listener, setup->stand_in);
	sys_close(listener);
	return setup->near < 0 ? setup->near : 0;
}

static void copy_settings(const struct relay_setup *setup, int fd)
{
	static const int options[] = { SO_RCVTIMEO, SO_SNDTIMEO, SO_OOBINLINE };
	const int on = 1;

	for (size_t i = 0; i < ARRAY_SIZE(options); i++) {
		struct timeval value = { 0 };

		if (!sys_getsockopt(fd, SOL_SOCKET, options[i], &value, sizeof(value)))
			sys_setsockopt(setup->stand_in, SOL_SOCKET, options[i], &value,
				       sizeof(value));
	}
	keep_urgent_inline(setup->near);
	sys_fcntl(setup->stand_in, F_SETFL, sys_fcntl(fd, F_GETFL, 0) & O_NONBLOCK);
	/* Nagle's algorithm is the real socket's business. */
	sys_setsockopt(setup->stand_in, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
	sys_setsockopt(setup->near, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

static void await_input(int fd)
{
	struct pollfd readable = { .fd = fd, .events = POLLIN };

	while (sys_call(SYS_ppoll, &readable, 1, NULL, NULL, SYS_SIGSET_SIZE) == -EINTR)
		continue;
}

/* The relay sends one byte when it holds its lock. If it failed, its end closes instead. */
static int await_relay(int stand_in)
{
	char byte;

	await_input(stand_in);
	return sys_call(SYS_recvfrom, stand_in, &byte, 1, MSG_DONTWAIT, NULL, NULL) == 1 ? 0
											 : -EAGAIN;
}

/* The lock lasts until the borrower has the stand-in, and the caller closes it. */
static int announce_borrower(int stand_in, struct claim claim)
{
	const int error = socket_lock(stand_in, F_SETLK, F_RDLCK, SOCKET_LOCK_HOLDER);

	return error ? error : claim_place(stand_in, claim);
}

/* A low-water mark grows the receive buffer to fit it, and unlike SO_RCVBUF does not fix its size.
 */
static void make_room(int stand_in, const struct stream *stream)
{
	const int queued = sys_ioctl_count(stream->pollable.fd, SIOCINQ);
	const int size = (int)min_size(stream_ring_unread(stream) +
					       (queued > 0 ? (size_t)queued : 0) + SPARE_ROOM,
				       MOST_ROOM);

	sys_setsockopt(stand_in, SOL_SOCKET, SO_RCVLOWAT, &size, sizeof(size));
	sys_setsockopt(stand_in, SOL_SOCKET, SO_RCVLOWAT, &(int){ 1 }, sizeof(int));
}

static int start(struct stream *stream, struct claim claim)
{
	struct relay_setup setup = { stream, -1, -1 };
	int error = connect_pair(&setup, stream->pollable.fd);

	if (!error)
		error = announce_borrower(setup.stand_in, claim);
	if (!error) {
		copy_settings(&setup, stream->pollable.fd);
		make_room(setup.stand_in, stream);
		relay_note_addresses(setup.stand_in, stream->pollable.fd);
		atomic_fetch_or(&stream->link->rx.control->recall, LOAN_LENT);
		error = detached_start(
			"shunt-relay", relay_run, &setup,
			(const int[]){ stream->pollable.fd, setup.near, setup.stand_in }, 3,
			stream->link->mapping);
	}
	if (setup.near >= 0)
		sys_close(setup.near);
	if (!error)
		error = await_relay(setup.stand_in);
	if (error && setup.stand_in >= 0)
		sys_close(setup.stand_in);
	return error ? error : setup.stand_in;
}

/* The inode of the stand-in through which a relay lends this socket, or 0. */
static uint64_t find_stand_in(int fd)
{
	return socket_find_lock(fd, SOCKET_LOCK_STAND_INS, SOCKET_LOCK_STAND_INS) %
	       SOCKET_LOCK_STAND_INS;
}

static int join(uint64_t inode, struct claim claim)
{
	const struct name name = share_name(inode);
	int stand_in = -1, connection = unix_socket(), error;
	struct unix_message message = { &(char){ 0 }, 1, &stand_in, 1, false };

	if (connection >= 0)
		connection = unix_connect(connection, &name);
	if (connection < 0)
		return connection;
	await_input(connection);
	unix_receive(connection, &message);
	sys_close(connection);
	if (stand_in < 0)
		return message.truncated ? -EMFILE : -ECONNREFUSED;
	error = socket_inode(stand_in) == inode ? announce_borrower(stand_in, claim)
						: -ECONNREFUSED;
	/* This process may be a borrower too, and loses its lock when it closes this copy. */
	if (!error)
		error = claim_place(stand_in, claim_for_programs(procfs_now()));
	if (error)
		sys_close(stand_in);
	return error ? error : stand_in;
}

/* An earlier borrower's bytes must be neither overtaken nor read twice. */
static bool needs_relay(struct stream *stream)
{
	return stream_needs_wrappers(stream) || courier_is_busy(stream) ||
	       find_stand_in(stream->pollable.fd) || loan_flush(stream);
}

int relay_get_stand_in(struct stream *stream, struct claim claim)
{
	const int fd = stream->pollable.fd;
	int stand_in = -ECONNREFUSED;
	uint64_t inode;

	/* In this order, since a relay that finds the ring empty does not start. */
	if (!stream_needs_wrappers(stream) && !courier_is_busy(stream) &&
	    !(stream->link && atomic_load(&stream->link->rx.control->recall) & LOAN_LENT))
		return -ENOENT;
	loan_await_lock(fd, F_WRLCK, SOCKET_LOCK_HAND_OFF);
	inode = find_stand_in(fd);
	if (inode)
		stand_in = join(inode, claim);
	if (stand_in == -ECONNREFUSED && needs_relay(stream))
		stand_in = start(stream, claim);
	/* The borrower must find all that has arrived. */
	if (stand_in >= 0)
		loan_refresh(fd);
	else if (!needs_relay(stream))
		stand_in = -ENOENT;
	else if (stand_in != -EMFILE && stand_in != -ENOMEM)
		stand_in = -EAGAIN;
	socket_lock(fd, F_SETLK, F_UNLCK, SOCKET_LOCK_HAND_OFF);
	return stand_in;
}
