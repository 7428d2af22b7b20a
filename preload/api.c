/* The library's side of <shunt.h>. */
#include "io.h"

#include "calls/status.h"

static int query(int fd, struct shunt_status *result, size_t size)
{
	struct shunt_status status;

	if (!status_read(fd, &status))
		return (int)with_errno(-ENOTSOCK);
	memcpy(result, &status, min_size(size, sizeof(status)));
	return 0;
}

static int seal(int fd)
{
	const bool served = tcp_hold(fd, BOTH_DIRECTIONS, BLOCKER_REQUESTED, 0) || udp_seal(fd);

	return served ? 0 : (int)with_errno(-ENOTSOCK);
}

static int wait_until_fast(int fd, int milliseconds)
{
	return (int)with_errno(status_await_fast(fd, clock_from_milliseconds(milliseconds)));
}

static ssize_t receive(int fd, const void **data, void *spare, size_t size, int flags)
{
	struct tcp *tcp = tcp_peek(fd);
	const struct iovec part = { spare, min_size(size, TRANSFER_MAX) };
	struct io_call call;
	size_t lent;

	*data = spare;
	if (!tcp || flags & ~QUICK_RECEIVE_FLAGS || !io_call_init(&call, fd, RX, &part, 1, flags))
		return recv(fd, spare, size, flags);
	lent = quick_may_serve(tcp) && spare
		       ? quick_receive_in_place(tcp, fd, data, part.iov_len, flags)
		       : 0;
	if (lent)
		return (ssize_t)lent;
	call.transfer.in_place = data;
	return IO_RESULT(&call, io_start(tcp, &call), REAL(recv)(fd, spare, size, flags));
}

/* Returns the socket, with that direction locked, or NULL. */
static ALWAYS_INLINE struct tcp *begin(int fd, enum direction direction)
{
	struct tcp *tcp = tcp_of(file_peek(fd));

	return tcp && quick_begin(tcp, fd, direction) ? tcp : NULL;
}

static int release(int fd, const void *data)
{
	struct tcp *tcp = begin(fd, RX);
	int error;

	if (!tcp)
		return 0;
	error = stream_release(&tcp->stream, data);
	quick_end(tcp, RX, tcp->stream.link);
	return (int)with_errno(error);
}

static void *reserve(int fd, void *spare, size_t size)
{
	struct tcp *tcp = begin(fd, TX);
	void *room;

	if (!tcp)
		return spare;
	room = stream_reserve(&tcp->stream, size);
	quick_end(tcp, TX, false);
	return room ? room : spare;
}

static ssize_t commit(int fd, void *data, void *spare, size_t size, int flags)
{
	struct tcp *tcp = begin(fd, TX);
	int result;

	if (!tcp)
		return with_errno(-EBADF);
	result = stream_commit(&tcp->stream, data, size, spare, flags & ~QUICK_SEND_FLAGS);
	quick_end(tcp, TX, !result);
	if (unlikely(result == STREAM_CONTINUE))
		return send(fd, spare, size, flags);
	return with_errno(result ? result : (ssize_t)size);
}

static void warm(int fd, size_t size)
{
	struct tcp *tcp = begin(fd, TX);

	if (!tcp)
		return;
	stream_warm(&tcp->stream, size);
	quick_end(tcp, TX, tcp->stream.link);
}

EXPORT extern const struct shunt_api shunt_api;
const struct shunt_api shunt_api = {
	.size = sizeof(shunt_api),
	.query = query,
	.seal = seal,
	.wait_until_fast = wait_until_fast,
	.receive = receive,
	.release = release,
	.reserve = reserve,
	.commit = commit,
	.warm = warm,
};
