/* What a polled read of a TCP socket tries at each turn. */
#include "calls/io.h"
#include "calls/polled.h"

struct tcp_read {
	struct polled_read polled;
	struct tcp *tcp;
	struct io_call *call;
	size_t target;
	int error;
};

/* In one call, so that every option and control message is the kernel's own. */
static int receive_once(struct stream *stream, struct io_call *call)
{
	struct transfer *transfer = &call->transfer;
	const int fd = stream->pollable.fd, flags = transfer->flags | MSG_DONTWAIT;
	struct msghdr own = { .msg_iov = (struct iovec *)transfer->parts };
	long size;

	if (likely(!call->message && transfer->parts->iov_len >= transfer->size)) {
		size = sys_call(SYS_recvfrom, fd, transfer->parts->iov_base, transfer->size, flags,
				NULL, NULL);
	} else {
		for (size_t room = 0; room < transfer->size; own.msg_iovlen++)
			room += own.msg_iov[own.msg_iovlen].iov_len;
		size = sys_call(SYS_recvmsg, fd, call->message ? call->message : &own, flags);
	}
	if (size == -EAGAIN)
		return -EAGAIN;
	call->message = NULL;
	if (size <= 0 && tap_is_on())
		stream_tap_end(stream, RX, (int)size);
	if (size <= 0)
		return (int)size;
	if (!(flags & MSG_PEEK))
		stream_count_kernel(stream, RX, transfer, (size_t)size);
	transfer->done = (size_t)size;
	return 0;
}

static bool attempt(struct polled_read *polled)
{
	struct tcp_read *read = container_of(polled, struct tcp_read, polled);
	struct stream *stream = &read->tcp->stream;
	struct transfer *transfer = &read->call->transfer;
	const size_t target = read->target;

	read->error = -EAGAIN;
	lock_take(&stream->side[RX].lock);
	if (likely(!load_relaxed(&stream->pollable.managed)))
		read->error = target == 1 && !transfer->done ? receive_once(stream, read->call)
							     : stream_receive(stream, transfer);
	lock_drop(&stream->side[RX].lock);
	/* A read that has bytes ends at the urgent mark. */
	polled->events = transfer->done ? POLLIN | POLLPRI : POLLIN;
	return read->error != -EAGAIN || transfer->done >= target;
}

int io_receive_polling(struct tcp *tcp, struct io_call *call, uint64_t timeout, int *error)
{
	struct tcp_read read;
	int result;

	if (unlikely(tcp->stream.eligibility.holders.shared))
		stream_read_low_water(&tcp->stream);
	read.target = io_target(tcp, call);
	/* These cannot be put together from several calls. */
	if (read.target > 1 && (call->message || call->transfer.flags & MSG_PEEK))
		return POLLED_NO_MORE;
	read.polled.file = &tcp->file;
	read.polled.socket_watch = &tcp->stream.watch;
	read.polled.attempt = attempt;
	read.polled.stats = &tcp->stream.stats;
	read.tcp = tcp;
	read.call = call;
	result = polled_read_run(&read.polled, timeout, &call->rest);
	this_thread.touched_kernel = true;
	*error = read.error;
	return result;
}
