/*
 * Asynchronous I/O. libc's threads, or the kernel, do it out of the wrappers' sight and at a time
 * of their own.
 */
#include "wrap.h"

#include <sys/eventfd.h>

#include "base/scratch.h"
#include "base/sys.h"
#include "base/user_memory.h"
#include "calls/tcp.h"
#include "calls/udp.h"
#include "process/process.h"
#include "raw.h"

/* Keeps those directions on the kernel. Returns true if the kernel lacks input that is waiting. */
static bool hold(int fd, uint32_t directions)
{
	tcp_hold(fd, directions, BLOCKER_KERNEL_CALL, FOREVER);
	udp_hold(fd, directions, BLOCKER_KERNEL_CALL);
	udp_escape_tap(fd);
	return directions & POLLIN && (tcp_has_ring_bytes(fd) || udp_has_queued(fd));
}

/* Returns true if the request was served from the ring. */
static bool prepare(struct aiocb *request, int operation)
{
	const int fd = request->aio_fildes;
	const int saved_errno = errno;
	ssize_t size = -1;

	if ((operation == LIO_READ || operation == LIO_WRITE) &&
	    hold(fd, operation == LIO_READ ? POLLIN : POLLOUT))
		size = read(fd, (void *)request->aio_buf, request->aio_nbytes);
	errno = saved_errno;
	if (size < 0)
		return false;
	request->__return_value = size;
	request->__error_code = 0;
	/* A list with nothing to do sends its notice at once. */
	REAL(lio_listio)(LIO_NOWAIT, &request, 0, &request->aio_sigevent);
	return true;
}

EXPORT int aio_read(struct aiocb *request)
{
	return prepare(request, LIO_READ) ? 0 : REAL(aio_read)(request);
}
ALSO_KNOWN_AS(aio_read, aio_read64);

EXPORT int aio_write(struct aiocb *request)
{
	prepare(request, LIO_WRITE);
	return REAL(aio_write)(request);
}
ALSO_KNOWN_AS(aio_write, aio_write64);

EXPORT int lio_listio(int mode, struct aiocb *const requests[], int count, struct sigevent *notice)
{
	struct scratch scratch;
	struct aiocb **left;
	int result;

	if (count <= 0 || (mode != LIO_WAIT && mode != LIO_NOWAIT))
		return REAL(lio_listio)(mode, requests, count, notice);
	left = scratch_take(&scratch, (size_t)count * sizeof(*left));
	if (!left)
		return (int)with_errno(-EAGAIN);
	for (int i = 0; i < count; i++) {
		struct aiocb *request = requests[i];

		left[i] = request && !prepare(request, request->aio_lio_opcode) ? request : NULL;
	}
	result = REAL(lio_listio)(mode, left, count, notice);
	KEEPING_ERRNO(scratch_drop(&scratch));
	return result;
}
ALSO_KNOWN_AS(lio_listio, lio_listio64);

/* Linux AIO. */

/* IOCB_CMD_POLL, an enumerator that the headers of Linux 4.18 lack. */
#define AIO_POLL 5

static uint32_t directions_of(const struct iocb *request)
{
	switch (request->aio_lio_opcode) {
	case IOCB_CMD_PREAD:
	case IOCB_CMD_PREADV:
		return POLLIN;
	case IOCB_CMD_PWRITE:
	case IOCB_CMD_PWRITEV:
		return POLLOUT;
	case AIO_POLL:
		return (request->aio_buf & (POLL_INPUT | POLLRDHUP) ? POLLIN : 0U) |
		       (request->aio_buf & POLL_OUTPUT ? POLLOUT : 0U);
	default:
		return 0;
	}
}

/* Returns true if the kernel cannot serve the request. */
static bool prepare_linux(struct iocb **entry)
{
	struct iocb *pointer, request;
	const struct file *file;

	if (!user_copy(&pointer, entry, sizeof(pointer)) ||
	    !user_copy(&request, pointer, sizeof(request)))
		return false;
	file = file_peek((int)request.aio_fildes);
	if (!file || !directions_of(&request))
		return false;
	if (file_is_socket(file))
		return hold((int)request.aio_fildes, directions_of(&request)) &&
		       !request.aio_offset;
	/* An epoll set, in which the kernel would miss the fast sockets. */
	if (!process_blockers())
		process_yield_to_kernel(BLOCKER_UNSEEN_CALLS);
	return false;
}

static long submit_one(aio_context_t context, struct iocb *request)
{
	return sys_call6(SYS_io_submit, (long)context, 1, (long)&request, 0, 0, 0);
}

/* The kernel reads a request only while it is submitted, and reports it by its address. */
static long submit_instead(aio_context_t context, struct iocb *request, struct iocb substitute)
{
	const struct iocb original = *request;
	long result;

	if ((int)substitute.aio_fildes < 0)
		return -EAGAIN;
	*request = substitute;
	result = submit_one(context, request);
	*request = original;
	sys_close((int)substitute.aio_fildes);
	return result;
}

/* An eventfd that is as ready as the socket is polled in its place. */
static long submit_poll(aio_context_t context, struct iocb *request)
{
	struct pollfd entry = { (int)request->aio_fildes, (short)request->aio_buf, 0 };
	struct iocb substitute = *request;

	if (poll(&entry, 1, 0) != 1 || !(entry.revents & POLLIN))
		return submit_one(context, request);
	substitute.aio_fildes = (uint32_t)sys_call(SYS_eventfd2, 1, EFD_CLOEXEC);
	substitute.aio_buf = (uint16_t)entry.revents;
	return submit_instead(context, request, substitute);
}

/* A file with a copy of the bytes is read in the socket's place. */
static long submit_read(aio_context_t context, struct iocb *request)
{
	/* NOLINTNEXTLINE(performance-no-int-to-ptr): the kernel's structure has it so. */
	struct iovec part = { (void *)request->aio_buf, request->aio_nbytes };
	const bool has_parts = request->aio_lio_opcode == IOCB_CMD_PREADV;
	struct msghdr message = { .msg_iov = has_parts ? part.iov_base : &part,
				  .msg_iovlen = has_parts ? part.iov_len : 1 };
	const int fd = (int)request->aio_fildes;
	const ssize_t size = recvmsg(fd, &message, MSG_PEEK | MSG_DONTWAIT);
	struct iocb substitute = *request;
	long result;

	if (size < 0)
		return submit_one(context, request);
	substitute.aio_fildes = (uint32_t)sys_memfd("shunt-aio", (size_t)size);
	substitute.aio_rw_flags = 0;
	for (size_t i = 0, done = 0; done < (size_t)size; done += message.msg_iov[i++].iov_len)
		sys_call(SYS_pwrite64, substitute.aio_fildes, message.msg_iov[i].iov_base,
			 min_size(message.msg_iov[i].iov_len, (size_t)size - done), done);
	result = submit_instead(context, request, substitute);
	/* Only a request that the kernel took may take the bytes. */
	if (result == 1)
		recv(fd, NULL, (size_t)size, MSG_TRUNC | MSG_DONTWAIT);
	return result;
}

long aio_submit(aio_context_t context, long count, struct iocb **requests)
{
	const int saved_errno = errno;
	bool needs_help = false;
	long done = 0, result;

	for (long i = 0; i < count && i <= UINT16_MAX && !list_is_empty(&files); i++)
		needs_help |= prepare_linux(&requests[i]);
	errno = saved_errno;
	if (!needs_help)
		return REAL(syscall)(SYS_io_submit, context, count, requests);
	do {
		if (!prepare_linux(&requests[done]))
			result = sys_call6(SYS_io_submit, (long)context, 1, (long)&requests[done],
					   0, 0, 0);
		else if (requests[done]->aio_lio_opcode == AIO_POLL)
			result = submit_poll(context, requests[done]);
		else
			result = submit_read(context, requests[done]);
	} while (result == 1 && ++done < count);
	errno = saved_errno;
	return done ? done : with_errno(result);
}
