#include "process/reclaim.h"

#include <linux/tcp.h>
#include <sys/stat.h>

#include "base/name.h"
#include "base/sys.h"
#include "base/unix.h"
#include "process/descriptor.h"
#include "process/relay/relay.h"
#include "session/owner.h"
#include "socket/eligibility.h"
#include "tcp/position.h"
#include "wait/epoll.h"

#define ANSWER_TIMEOUT (200 * MILLISECOND)
#define RETRY_INTERVAL (100 * MILLISECOND)

static struct name name_of(uint64_t inode)
{
	struct name name = name_start("shunt/relay");

	name_append(&name, &inode, sizeof(inode));
	return name;
}

static void await_input(int fd, uint64_t timeout)
{
	struct pollfd input = { .fd = fd, .events = POLLIN };
	struct timespec time = clock_to_timespec(timeout);

	while (sys_call(SYS_ppoll, &input, 1, timeout == FOREVER ? NULL : &time, NULL,
			SYS_SIGSET_SIZE) == -EINTR)
		continue;
}

/* One byte, with a descriptor unless that is negative. */
static bool send_token(int connection, int fd)
{
	const struct unix_message token = { &(char){ 0 }, 1, &fd, fd >= 0, false, NULL };

	return unix_send(connection, &token) == 1;
}

/* With `fd`, the byte must bring a descriptor. */
static bool receive_token(int connection, int *fd, uint64_t timeout)
{
	int received = -1;
	struct unix_message token = { &(char){ 0 }, 1, &received, fd != NULL, false, NULL };

	await_input(connection, timeout);
	if (unix_receive(connection, &token) != 1)
		return false;
	if (fd)
		*fd = received;
	return !fd || received >= 0;
}

int reclaim_listen(uint64_t stand_in_inode)
{
	const struct name name = name_of(stand_in_inode);

	return unix_listen(&name, 4);
}

static bool is_all_forwarded(int stand_in, int near)
{
	uint64_t written = 0, forwarded = 0;

	return position_written(stand_in, ROLE_CLIENT, &written) >= 0 &&
	       !position_read(near, &forwarded) && written == forwarded;
}

int reclaim_grant(int listener, uint64_t stand_in_inode, int near, int real)
{
	const int connection = (int)sys_call(SYS_accept4, listener, NULL, NULL, SOCK_CLOEXEC);
	int proof = -1;
	bool granted;

	if (connection < 0)
		return connection;
	granted = near >= 0 && receive_token(connection, &proof, ANSWER_TIMEOUT) &&
		  socket_inode(proof) == stand_in_inode && is_all_forwarded(proof, near);
	if (proof >= 0)
		sys_close(proof);
	if (granted && send_token(connection, real))
		return connection;
	sys_close(connection);
	return -EAGAIN;
}

bool reclaim_is_committed(int connection)
{
	return receive_token(connection, NULL, 0);
}

void reclaim_finish(int connection, int near)
{
	sys_call(SYS_shutdown, near, SHUT_WR);
	send_token(connection, -1);
}

/* Only the user who made our socket is believed: anyone else could give us one of their own. */
static int call_relay(int fd)
{
	struct stat status = { 0 };
	struct name name;
	int connection = (int)sys_call(SYS_fstat, fd, &status);

	if (!connection)
		connection = unix_socket();
	if (connection < 0)
		return connection;
	name = name_of(status.st_ino);
	if (unix_connect(connection, &name) < 0)
		return -ECONNREFUSED;
	if (owner_is_behind(&(struct owner){ .uid = status.st_uid }, connection))
		return connection;
	sys_close(connection);
	return -ECONNREFUSED;
}

void reclaim_consider(struct tcp *tcp)
{
	tcp->may_be_stand_in = tcp->file.is_stand_in = relay_is_stand_in(tcp->stream.pollable.fd);
	if (!tcp->may_be_stand_in)
		return;
	stream_lock(&tcp->stream);
	stream_reset_taps(&tcp->stream, true);
	stream_unlock(&tcp->stream);
}

/* What the borrower may have set. TCP_NODELAY is left out, since the stand-in came with it. */
static void copy_settings(int from, int to)
{
	static const int options[] = { SO_RCVTIMEO, SO_SNDTIMEO, SO_RCVLOWAT, SO_LINGER,
				       SO_OOBINLINE };

	for (size_t i = 0; i < ARRAY_SIZE(options); i++) {
		struct timeval value;
		socklen_t size = sizeof(value);

		if (!sys_call(SYS_getsockopt, from, SOL_SOCKET, options[i], &value, &size))
			sys_setsockopt(to, SOL_SOCKET, options[i], &value, size);
	}
	sys_fcntl(to, F_SETFL, sys_fcntl(from, F_GETFL, 0));
}

static bool take_unread(int stand_in, struct ring *ring)
{
	size_t size = 0;
	long got;

	do {
		await_input(stand_in, FOREVER);
		got = sys_call(SYS_recvfrom, stand_in, ring->data + size, ring->size - size,
			       MSG_DONTWAIT, NULL, NULL);
		size += got > 0 ? (size_t)got : 0;
	} while (got > 0 || got == -EAGAIN);
	store_release(&ring->control->tail, ring_advance(0, size));
	return !got && size < ring->size;
}

/* Needs files_lock and the stream's locks. */
static void trade(struct tcp *tcp, int connection)
{
	const struct sockaddr nowhere = { .sa_family = AF_UNSPEC };
	struct stream *stream = &tcp->stream;
	const int fd = stream->pollable.fd;
	struct ring *ring = NULL;
	int real = -1;

	if (!stream_is_idle(stream) || tcp->file.private_fd >= 0 || !send_token(connection, fd) ||
	    !receive_token(connection, &real, ANSWER_TIMEOUT))
		return;
	/* While it was lending, the relay may have given the stand-in to others. */
	if (holders_have_lock(fd))
		holders_add(&stream->eligibility.holders, fd, 0);
	else
		ring = stream_begin_transplant(stream);
	if (ring && send_token(connection, -1)) {
		copy_settings(fd, real);
		/* If the relay was killed just now, its bytes must not go missing in silence. */
		if (!take_unread(fd, ring) || !receive_token(connection, NULL, FOREVER))
			sys_call(SYS_connect, real, &nowhere, sizeof(nowhere));
		descriptor_put_behind(&tcp->file, real, false);
		tcp->file.inode = 0;
		tcp->may_be_stand_in = tcp->file.is_stand_in = false;
	}
	sys_close(real);
	if (ring)
		stream_end_transplant(stream);
}

void reclaim_try(struct tcp *tcp)
{
	struct stream *stream = &tcp->stream;
	const uint64_t now = clock_coarse();
	int connection = -EAGAIN;

	stream_lock(stream);
	if (!stream->eligibility.barred && now >= tcp->next_reclaim) {
		tcp->next_reclaim = now + RETRY_INTERVAL;
		/* The bytes that come back lie in a ring, which a wait that is unseen would miss.
		 */
		if (!eligibility_vet(&stream->eligibility, &stream->pollable))
			connection = call_relay(stream->pollable.fd);
		tcp->may_be_stand_in = connection != -ECONNREFUSED;
	}
	stream_unlock(stream);
	if (connection < 0)
		return;
	/* The kernel's epoll sets would go on watching the stand-in. */
	stream_manage(stream);
	epoll_review(&stream->pollable);
	lock_take(&files_lock);
	stream_lock(stream);
	trade(tcp, connection);
	stream_unlock(stream);
	lock_drop(&files_lock);
	sys_close(connection);
}
