/* Makes a relay's connection and its process. */
#include <errno.h>
#include <sys/resource.h>

#include "base/detached.h"
#include "base/sys.h"
#include "process/relay/internal.h"
#include "tcp/courier.h"
#include "tcp/loan.h"

#define ACCEPT_ATTEMPTS 8
/* A relay has six for each socket at most, and opens others for a moment. */
#define DESCRIPTORS_EACH 8

static int new_socket(sa_family_t family)
{
	return (int)sys_call(SYS_socket, family, SOCK_STREAM | SOCK_CLOEXEC, 0);
}

static long retry(long number, int fd, void *address, uintptr_t size)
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
	struct sockaddr_in6 expected = { 0 }, actual = { 0 };
	socklen_t size = sizeof(expected);
	int near = (int)sys_call(SYS_getsockname, stand_in, &expected, &size);

	for (int attempt = 0; near >= 0 && attempt < ACCEPT_ATTEMPTS; attempt++) {
		near = (int)retry(SYS_accept4, listener, &actual, (uintptr_t)&size);
		if (near < 0 || !memcmp(&actual, &expected, size))
			return near;
		sys_close(near);
	}
	return near < 0 ? near : -EAGAIN;
}

static void stop_listening(struct relay_batch *batch)
{
	if (batch->address_size)
		sys_close(batch->listener);
	batch->address_size = 0;
}

/* On the real socket's own address, so that the stand-in has its family and address at least. */
static int listen_beside(struct relay_batch *batch, int fd)
{
	struct sockaddr_in6 address = { 0 };
	socklen_t size = sizeof(address);
	long error = sys_call(SYS_getsockname, fd, &address, &size);

	/* The port lies in the same place in a sockaddr_in. */
	address.sin6_port = batch->address.sin6_port;
	if (error || (batch->address_size && !memcmp(&address, &batch->address, size)))
		return (int)error;
	stop_listening(batch);
	address.sin6_port = 0;
	batch->listener = new_socket(address.sin6_family);
	if (batch->listener < 0)
		return batch->listener;
	batch->address_size = size;
	error = sys_call(SYS_bind, batch->listener, &address, size);
	if (!error)
		error = sys_call(SYS_listen, batch->listener, ACCEPT_ATTEMPTS);
	return (int)(error ? error
			   : sys_call(SYS_getsockname, batch->listener, &batch->address, &size));
}

static int connect_pair(struct relay_batch *batch, struct relay_setup *setup)
{
	long error = listen_beside(batch, setup->stream->pollable.fd);

	setup->stand_in = error ? (int)error : new_socket(batch->address.sin6_family);
	error = setup->stand_in < 0
			? setup->stand_in
			: retry(SYS_connect, setup->stand_in, &batch->address, batch->address_size);
	setup->near = error ? (int)error : accept_own(batch->listener, setup->stand_in);
	return setup->near < 0 ? setup->near : 0;
}

static void await_input(int fd)
{
	struct pollfd readable = { .fd = fd, .events = POLLIN };

	while (sys_call(SYS_ppoll, &readable, 1, NULL, NULL, SYS_SIGSET_SIZE) == -EINTR)
		continue;
}

/* The lock lasts until the borrower has the stand-in, and the caller closes it. */
static int announce_borrower(int stand_in, struct claim claim)
{
	const int error = socket_lock(stand_in, F_SETLK, F_RDLCK, SOCKET_LOCK_HOLDER);

	return error ? error : claim_place(stand_in, claim);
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
	struct unix_message message = { &(char){ 0 }, 1, &stand_in, 1, false, NULL };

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

/* In this order, since a relay that finds the ring empty does not start. */
static bool may_need_relay(struct stream *stream)
{
	return stream_needs_wrappers(stream) || courier_is_busy(stream) ||
	       (stream->link && atomic_load(&stream->link->rx.control->recall) & LOAN_LENT);
}

/* Takes a stand-in or an error, and drops the lock under which they are made. */
static int conclude(struct stream *stream, int stand_in)
{
	if (stand_in < 0 && !needs_relay(stream))
		stand_in = -ENOENT;
	else if (stand_in < 0 && stand_in != -EMFILE && stand_in != -ENOMEM)
		stand_in = -EAGAIN;
	socket_lock(stream->pollable.fd, F_SETLK, F_UNLCK, SOCKET_LOCK_HAND_OFF);
	return stand_in;
}

static int add_to_batch(struct relay_batch *batch, struct stream *stream, struct claim claim)
{
	struct relay_setup *setup = &batch->setups[batch->count];
	int error;

	setup->stream = stream;
	error = connect_pair(batch, setup);
	if (!error)
		error = announce_borrower(setup->stand_in, claim);
	if (error) {
		stop_listening(batch);
		sys_close(setup->near);
		sys_close(setup->stand_in);
	}
	batch->count += !error;
	return error;
}

bool relay_is_full(struct relay_batch *batch)
{
	struct rlimit limit = { 0 };

	if (!batch->room && !sys_call(SYS_prlimit64, 0, RLIMIT_NOFILE, NULL, &limit))
		batch->room = min_u64(limit.rlim_cur / DESCRIPTORS_EACH, RELAY_SOCKETS);
	return batch->count >= batch->room;
}

bool relay_prepare(struct relay_batch *batch, struct stream *stream, struct claim claim)
{
	const int fd = stream->pollable.fd;

	if (!stream_needs_wrappers(stream) ||
	    socket_lock(fd, F_SETLK, F_WRLCK, SOCKET_LOCK_HAND_OFF))
		return false;
	if (!find_stand_in(fd) && !add_to_batch(batch, stream, claim))
		return true;
	socket_lock(fd, F_SETLK, F_UNLCK, SOCKET_LOCK_HAND_OFF);
	return false;
}

static int launch(const struct relay_setup *setups, size_t count, bool served[RELAY_SOCKETS])
{
	int fds[3 * RELAY_SOCKETS + 1], report[2] = { -1, -1 };
	int error = (int)sys_call(SYS_pipe2, report, O_CLOEXEC);

	if (error)
		return error;
	for (size_t i = 0; i < count; i++) {
		atomic_fetch_or(&setups[i].stream->link->rx.control->recall, LOAN_LENT);
		fds[3 * i] = setups[i].stream->pollable.fd;
		fds[3 * i + 1] = setups[i].near;
		fds[3 * i + 2] = setups[i].stand_in;
	}
	fds[3 * count] = report[1];
	error = detached_start("shunt-relay", relay_run,
			       &(struct relay_launch){ setups, count, report[1] }, fds,
			       3 * count + 1);
	sys_close(report[1]);
	while (!error && sys_call(SYS_read, report[0], served, count) == -EINTR)
		continue;
	sys_close(report[0]);
	return error ? error : -EAGAIN;
}

void relay_start(struct relay_batch *batch)
{
	struct relay_setup *setups = batch->setups;
	bool served[RELAY_SOCKETS] = { false };
	int error;

	stop_listening(batch);
	error = launch(setups, batch->count, served);
	for (size_t i = 0; i < batch->count; i++) {
		sys_close(setups[i].near);
		if (!served[i])
			sys_close(setups[i].stand_in);
		setups[i].stand_in =
			conclude(setups[i].stream, served[i] ? setups[i].stand_in : error);
	}
}

int relay_get_stand_in(struct stream *stream, struct claim claim)
{
	const int fd = stream->pollable.fd;
	struct relay_batch batch = { 0 };
	int result = -ECONNREFUSED;
	uint64_t inode;

	if (!may_need_relay(stream))
		return -ENOENT;
	loan_await_lock(fd, F_WRLCK, SOCKET_LOCK_HAND_OFF);
	inode = find_stand_in(fd);
	if (inode)
		result = join(inode, claim);
	/* The borrower must find all that has arrived. */
	if (result >= 0)
		loan_refresh(fd);
	if (result != -ECONNREFUSED || !needs_relay(stream))
		return conclude(stream, result);
	result = add_to_batch(&batch, stream, claim);
	if (result)
		return conclude(stream, result);
	relay_start(&batch);
	return batch.setups[0].stand_in;
}
