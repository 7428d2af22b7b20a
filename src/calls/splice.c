/* sendfile and splice: the calls that move bytes between a socket and another descriptor. */
#include <errno.h>
#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/real.h"
#include "base/sys.h"
#include "calls/io.h"
#include "wait/wait.h"

/*
 * Where the file is to be read, or a negative number if pread cannot stand in for sendfile on it.
 */
static off_t start_of(int file, off_t *offset)
{
	if (!offset)
		return sys_call(SYS_lseek, file, 0, SEEK_CUR);
	return user_can_write(offset, sizeof(*offset)) ? *offset : -EFAULT;
}

static bool is_file_error(ssize_t result)
{
	return result == -EINVAL || result == -ESPIPE || result == -EISDIR || result == -EBADF ||
	       result == -EOVERFLOW;
}

ssize_t io_start_sendfile(struct tcp *tcp, struct io_call *call, int file, off_t *offset,
			  size_t size)
{
	const off_t start = process_is_sandboxed ? -1 : start_of(file, offset);
	ssize_t result;

	call->transfer = transfer_of_parts(NULL, size, 0);
	call->transfer.file = file;
	call->transfer.file_offset = start;
	call->kernel_only = file < 0 || start < 0;
	result = io_start(tcp, call);
	/* The kernel may manage what pread could not, and if not it has its own errno for it. */
	if (is_file_error(result)) {
		call->kernel_only = true;
		return io_start(tcp, call);
	}
	if (result > 0 && offset)
		*offset = start + result;
	else if (result > 0)
		sys_call(SYS_lseek, file, start + result, SEEK_SET);
	return result;
}

static bool is_pipe(int fd)
{
	struct stat status = { 0 };

	return !sys_call(SYS_fstat, fd, &status) && S_ISFIFO(status.st_mode);
}

static int look_at_pipe(struct waiter *waiter, enum look kind)
{
	(void)kind;
	return (int)sys_poll_one(waiter->fds->fd, POLLOUT);
}

static void hold_nothing(struct waiter *waiter)
{
	(void)waiter;
}

/* Unlike poll, a wait of Shunt's knows whether a signal's handler restarts the call. */
static ssize_t await_room(int pipe, bool nonblocking)
{
	const bool waits = !nonblocking && !(sys_fcntl(pipe, F_GETFL, 0) & O_NONBLOCK);
	bool restarts;
	int ready;

	do {
		struct pollfd room[1 + SLEEP_EXTRA_FDS] = { { .fd = pipe, .events = POLLOUT } };
		struct waiter waiter = { .look = look_at_pipe,
					 .unwatch = hold_nothing,
					 .abandon = hold_nothing,
					 .timeout = waits ? FOREVER : 0,
					 .fds = room,
					 .fd_count = 1,
					 .is_transfer = true };

		thread_enter();
		ready = wait_run(&waiter);
		restarts = !this_thread.interrupted;
		thread_leave();
	} while (ready == -EINTR && restarts);
	return ready > 0 ? 0 : ready < 0 ? ready : -EAGAIN;
}

static ssize_t receive(struct tcp *tcp, int fd, const struct iovec *part, int flags)
{
	struct io_call call = { .fd = fd,
				.direction = RX,
				.transfer = transfer_of_parts(part, part->iov_len, flags) };
	ssize_t result = io_start(tcp, &call);

	if (result == IO_KERNEL) {
		result = sys_call(SYS_recvfrom, fd, part->iov_base, part->iov_len, flags, NULL,
				  NULL);
		io_finish(&call, result);
	}
	return result;
}

/*
 * A pipe that polls writable takes PIPE_BUF bytes whole, and only those it took leave the socket.
 */
static ssize_t feed_pipe(struct tcp *tcp, int fd, int pipe, size_t size, bool nonblocking)
{
	char buffer[PIPE_BUF];
	size_t done = 0;
	ssize_t result;

	do {
		struct iovec part = { buffer, min_size(size - done, sizeof(buffer)) };

		result = await_room(pipe, nonblocking || done);
		if (!result)
			result = receive(tcp, fd, &part, MSG_PEEK | MSG_DONTWAIT);
		if (result > 0)
			result = sys_call(SYS_write, pipe, buffer, result);
		if (result <= 0)
			break;
		part.iov_len = (size_t)result;
		receive(tcp, fd, &part, MSG_DONTWAIT);
		done += (size_t)result;
	} while (done < size && tcp_has_ring_bytes(fd));
	return done ? (ssize_t)done : result;
}

ssize_t io_start_splice_out(struct tcp *tcp, struct io_call *call, int pipe, size_t size,
			    bool nonblocking)
{
	ssize_t result;

	call->kernel_only = true;
	result = io_start(tcp, call);
	if (result != IO_KERNEL || !size || !tcp_has_ring_bytes(call->fd) || !is_pipe(pipe))
		return result;
	result = feed_pipe(tcp, call->fd, pipe, size, nonblocking);
	io_finish(call, 0);
	return result;
}
