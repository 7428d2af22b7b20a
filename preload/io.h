/* What the wrappers of the read and write families share. */
#pragma once

#include <limits.h>

#include "calls/io.h"
#include "calls/quick.h"
#include "udp.h"

static inline struct tcp *tcp_peek(int fd)
{
	struct file *file = file_peek(fd);
	struct tcp *tcp = tcp_of(file);

	if (!tcp && !udp_of(file))
		this_thread.touched_kernel = true;
	return tcp;
}

/*
 * For the commonest calls, which first try the two cases that need no stack frame of theirs: the
 * real call then returns straight to the application.
 */
static ALWAYS_INLINE bool is_plain(const struct file *entry)
{
	if (entry != &plain_file)
		return false;
	this_thread.touched_kernel = true;
	return true;
}

/* False for vectors that the kernel refuses before it moves a byte. `parts` must be readable. */
static ALWAYS_INLINE bool io_call_init(struct io_call *call, int fd, enum direction direction,
				       const struct iovec *parts, size_t count, int flags)
{
	size_t size = 0;

	*call = (struct io_call){ .fd = fd, .direction = direction };
	for (size_t i = 0; i < count; i++) {
		if (unlikely(parts[i].iov_len > SSIZE_MAX))
			return false;
		size += min_size(parts[i].iov_len, TRANSFER_MAX);
	}
	call->transfer = transfer_of_parts(parts, size, flags);
	return true;
}

/* The next two give NULL too if the kernel is going to refuse the arguments at first sight. */
static ALWAYS_INLINE struct tcp *tcp_for_vector(int fd, const struct iovec *parts, size_t count)
{
	struct tcp *tcp = tcp_peek(fd);

	return tcp && likely(count <= IOV_MAX && user_can_read(parts, count * sizeof(*parts)))
		       ? tcp
		       : NULL;
}

static ALWAYS_INLINE struct tcp *tcp_for_message(int fd, const struct msghdr *message)
{
	return tcp_peek(fd) && likely(user_can_read(message, sizeof(*message)))
		       ? tcp_for_vector(fd, message->msg_iov, message->msg_iovlen)
		       : NULL;
}

static ALWAYS_INLINE void expect_reports_if(bool asks, const struct tcp *tcp, int fd)
{
	if (unlikely(asks) && !load_relaxed(&tcp->stream.asks_for_reports))
		KEEPING_ERRNO(tcp_expect_reports(fd));
}

/* Sets msg_len, or errno. */
static inline bool io_report_size(struct mmsghdr *message, ssize_t size)
{
	const unsigned int length = (unsigned int)size;

	return user_copy(&message->msg_len, &length, sizeof(length)) || !with_errno(-EFAULT);
}

/* Gives libc's result for a call that io_start() returned `started` for. */
#define IO_RESULT(call, started, real_call)                              \
	__extension__({                                                  \
		ssize_t io_result = (started);                           \
		if (unlikely(io_result < 0) && io_result != IO_KERNEL) { \
			io_result = with_errno(io_result);               \
		} else if (unlikely(io_result < 0)) {                    \
			io_result = (real_call);                         \
			KEEPING_ERRNO(io_finish(call, io_result));       \
		}                                                        \
		io_result;                                               \
	})
