/* write, send and their families, sendfile and splice. */
#include "io.h"

#include <sys/eventfd.h>

#include "base/sys.h"
#include "process/hand_off.h"

static NOINLINE bool asks_only_for_stamps(const struct msghdr *message, struct transfer *transfer)
{
	struct stamp_request request = { .flags = TRANSFER_OWN_STAMPS };

	if (!stamp_request_read(&request, message) || request.names_key ||
	    request.flags & ~STAMPING_TX_SOFTWARE)
		return false;
	transfer->stamps = request.flags | TRANSFER_OWN_STAMPS;
	return true;
}

/* `control` is the message, if it has control data. */
static ALWAYS_INLINE ssize_t start_send(struct tcp *tcp, struct io_call *call, int fd,
					const struct iovec *parts, size_t count, int flags,
					const struct msghdr *control)
{
	if (!io_call_init(call, fd, TX, parts, count, flags))
		return IO_KERNEL;
	expect_reports_if(flags & MSG_ZEROCOPY, tcp, fd);
	if (unlikely(flags & (MSG_OOB | MSG_FASTOPEN) ||
		     (control && !asks_only_for_stamps(control, &call->transfer))))
		call->kernel_only = true;
	else if (unlikely(!call->transfer.size))
		return io_start_empty_send(tcp, call);
	return io_start(tcp, call);
}

static ALWAYS_INLINE bool send_quickly(struct file *entry, int fd, const void *buffer, size_t size,
				       int flags, const struct sockaddr *name, socklen_t name_size)
{
	struct tcp *tcp = tcp_of(entry);
	struct udp *udp;

	if (unlikely(thread_is_inside()))
		return false;
	if (quick_may_serve(tcp))
		return quick_send(tcp, fd, buffer, size, flags);
	udp = udp_of(entry);
	return udp && udp_send_quickly(udp, fd, &(struct iovec){ (void *)buffer, size }, flags,
				       name, name_size);
}

static ALWAYS_INLINE bool send_parts_quickly(struct tcp *tcp, int fd, const struct iovec *parts,
					     size_t count, int flags)
{
	return count == 1 && quick_may_serve(tcp) &&
	       quick_send(tcp, fd, parts->iov_base, parts->iov_len, flags);
}

static NOINLINE ssize_t write_fully(int fd, const void *buffer, size_t size)
{
	struct tcp *tcp = tcp_peek(fd);
	const struct iovec part = { (void *)buffer, size };
	struct io_call call;

	/*
	 * Software RDMA providers post with this call, and the thread must not be cancelled there.
	 */
	if (!tcp && unlikely(thread_is_inside()))
		return with_errno(sys_call6(SYS_write, fd, (long)buffer, (long)size, 0, 0, 0));
	if (!tcp)
		return UDP_OR_REAL(fd, udp_sendto(fd, buffer, size, 0, NULL, 0),
				   REAL(write)(fd, buffer, size));
	return IO_RESULT(&call, start_send(tcp, &call, fd, &part, 1, 0, NULL),
			 REAL(write)(fd, buffer, size));
}

EXPORT ssize_t write(int fd, const void *buffer, size_t size)
{
	struct file *entry = file_entry(fd);

	if (is_plain(entry) && likely(!thread_is_inside()))
		return REAL(write)(fd, buffer, size);
	return send_quickly(entry, fd, buffer, size, 0, NULL, 0) ? (ssize_t)size
								 : write_fully(fd, buffer, size);
}
ALSO_KNOWN_AS(write, __write);

/* libc's own does not go through write(), which notes that a kernel descriptor may be ready. */
EXPORT int eventfd_write(int fd, eventfd_t value)
{
	return write(fd, &value, sizeof(value)) == sizeof(value) ? 0 : -1;
}

EXPORT ssize_t writev(int fd, const struct iovec *parts, int count)
{
	struct tcp *tcp = tcp_for_vector(fd, parts, (size_t)count);
	struct io_call call;

	if (!tcp)
		return UDP_OR_REAL(fd, udp_writev(fd, parts, count, 0),
				   REAL(writev)(fd, parts, count));
	if (send_parts_quickly(tcp, fd, parts, (size_t)count, 0))
		return (ssize_t)parts->iov_len;
	return IO_RESULT(&call, start_send(tcp, &call, fd, parts, (size_t)count, 0, NULL),
			 REAL(writev)(fd, parts, count));
}

EXPORT ssize_t pwritev2(int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
	struct tcp *tcp = offset == -1 ? tcp_for_vector(fd, parts, (size_t)count) : NULL;
	struct io_call call;

	if (!tcp)
		return UDP_OR_REAL(fd,
				   offset == -1 ? udp_writev(fd, parts, count,
							     flags & RWF_NOWAIT ? MSG_DONTWAIT : 0)
						: UDP_KERNEL,
				   REAL(pwritev2)(fd, parts, count, offset, flags));
	return IO_RESULT(&call,
			 start_send(tcp, &call, fd, parts, (size_t)count,
				    flags & RWF_NOWAIT ? MSG_DONTWAIT : 0, NULL),
			 REAL(pwritev2)(fd, parts, count, offset, flags));
}
ALSO_KNOWN_AS(pwritev2, pwritev64v2);

static NOINLINE ssize_t send_fully(int fd, const void *buffer, size_t size, int flags)
{
	struct tcp *tcp = tcp_peek(fd);
	const struct iovec part = { (void *)buffer, min_size(size, TRANSFER_MAX) };
	struct io_call call;

	if (!tcp)
		return UDP_OR_REAL(fd, udp_sendto(fd, buffer, size, flags, NULL, 0),
				   REAL(send)(fd, buffer, size, flags));
	return IO_RESULT(&call, start_send(tcp, &call, fd, &part, 1, flags, NULL),
			 REAL(send)(fd, buffer, size, flags));
}

EXPORT ssize_t send(int fd, const void *buffer, size_t size, int flags)
{
	return send_quickly(file_entry(fd), fd, buffer, size, flags, NULL, 0)
		       ? (ssize_t)size
		       : send_fully(fd, buffer, size, flags);
}
ALSO_KNOWN_AS(send, __send);

static NOINLINE ssize_t sendto_fully(int fd, const void *buffer, size_t size, int flags,
				     const struct sockaddr *address, socklen_t address_size)
{
	struct tcp *tcp = tcp_peek(fd);
	const struct iovec part = { (void *)buffer, min_size(size, TRANSFER_MAX) };
	struct io_call call;

	if (!tcp)
		return UDP_OR_REAL(fd, udp_sendto(fd, buffer, size, flags, address, address_size),
				   REAL(sendto)(fd, buffer, size, flags, address, address_size));
	return IO_RESULT(&call, start_send(tcp, &call, fd, &part, 1, flags, NULL),
			 REAL(sendto)(fd, buffer, size, flags, address, address_size));
}

/* A connected TCP socket ignores the address. */
EXPORT ssize_t sendto(int fd, const void *buffer, size_t size, int flags,
		      __CONST_SOCKADDR_ARG address, socklen_t address_size)
{
	const struct sockaddr *name = address.__sockaddr__;

	if (unlikely(name && address_size > sizeof(struct sockaddr_storage)))
		return REAL(sendto)(fd, buffer, size, flags, address, address_size);
	return send_quickly(file_entry(fd), fd, buffer, size, flags, name, address_size)
		       ? (ssize_t)size
		       : sendto_fully(fd, buffer, size, flags, name, address_size);
}

static NOINLINE ssize_t send_with_control(int fd, const struct msghdr *original, int flags)
{
	struct msghdr message = *original;
	struct hand_off hand_off;
	ssize_t result = with_errno(hand_off_begin_message(&hand_off, fd, &message));

	if (!result)
		result = REAL(sendmsg)(fd, &message, flags);
	KEEPING_ERRNO(hand_off_end(&hand_off));
	return result;
}

static bool may_carry_descriptors(const struct msghdr *message)
{
	return !thread_is_inside() && message && user_can_read(message, sizeof(*message)) &&
	       message->msg_controllen && message->msg_controllen <= INT_MAX &&
	       user_can_read(message->msg_control, message->msg_controllen);
}

EXPORT ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
	struct tcp *tcp = tcp_for_message(fd, message);
	struct io_call call;

	if (!tcp && message && udp_of(file_peek(fd)))
		return UDP_OR_REAL(fd, udp_sendmsg(fd, message, flags),
				   REAL(sendmsg)(fd, message, flags));
	if (!tcp)
		return may_carry_descriptors(message) ? send_with_control(fd, message, flags)
						      : REAL(sendmsg)(fd, message, flags);
	if (!message->msg_controllen &&
	    send_parts_quickly(tcp, fd, message->msg_iov, message->msg_iovlen, flags))
		return (ssize_t)message->msg_iov->iov_len;
	return IO_RESULT(&call,
			 start_send(tcp, &call, fd, message->msg_iov, message->msg_iovlen, flags,
				    message->msg_controllen ? message : NULL),
			 REAL(sendmsg)(fd, message, flags));
}

static bool is_sent_whole(const struct mmsghdr *message)
{
	size_t size = 0;

	for (size_t i = 0; i < message->msg_hdr.msg_iovlen; i++)
		size += message->msg_hdr.msg_iov[i].iov_len;
	return message->msg_len == size;
}

static int send_each(int fd, struct mmsghdr *messages, unsigned int count, int flags)
{
	const int saved_errno = errno;
	unsigned int done = 0;

	while (done < count) {
		const ssize_t size = sendmsg(fd, &messages[done].msg_hdr, flags);

		if (size < 0 || !io_report_size(&messages[done], size))
			break;
		if (!is_sent_whole(&messages[done++]))
			break;
	}
	if (count && !done)
		return -1;
	errno = saved_errno;
	return (int)done;
}

static bool any_carries_sockets(struct mmsghdr *messages, unsigned int count)
{
	for (unsigned int i = 0; i < count; i++)
		if (may_carry_descriptors(&messages[i].msg_hdr) &&
		    hand_off_is_needed(&messages[i].msg_hdr))
			return true;
	return false;
}

EXPORT int sendmmsg(int fd, struct mmsghdr *messages, unsigned int count, int flags)
{
	count = (unsigned int)min_size(count, IOV_MAX);
	if (messages &&
	    (tcp_peek(fd) || (!udp_of(file_peek(fd)) && any_carries_sockets(messages, count))))
		return send_each(fd, messages, count, flags);
	return (int)UDP_OR_REAL(fd, udp_send(fd, messages, count, flags),
				REAL(sendmmsg)(fd, messages, count, flags));
}

/* How these calls cut their bytes into datagrams is the kernel's business. */
static void keep_udp_on_kernel(int from, int to)
{
	KEEPING_ERRNO(udp_hold(from, POLLIN, BLOCKER_KERNEL_CALL));
	KEEPING_ERRNO(udp_hold(to, POLLOUT, BLOCKER_KERNEL_CALL));
}

static ssize_t note_udp_splice(int from, int to, ssize_t size)
{
	if (size > 0)
		KEEPING_ERRNO(udp_spliced(from, RX, (size_t)size);
			      udp_spliced(to, TX, (size_t)size));
	return size;
}

EXPORT ssize_t sendfile(int to, int from, off_t *offset, size_t size)
{
	struct tcp *sink = size ? tcp_peek(to) : NULL,
		   *source = sink || offset ? NULL : tcp_peek(from);
	struct io_call call = { .fd = sink ? to : from, .direction = sink ? TX : RX };

	keep_udp_on_kernel(from, to);
	if (!sink && !source)
		return note_udp_splice(from, to, REAL(sendfile)(to, from, offset, size));
	return IO_RESULT(&call,
			 sink ? io_start_sendfile(sink, &call, from, offset, size)
			      : io_start_splice_out(source, &call, to, size, false),
			 REAL(sendfile)(to, from, offset, size));
}
ALSO_KNOWN_AS(sendfile, sendfile64);

EXPORT ssize_t splice(int from, loff_t *from_offset, int to, loff_t *to_offset, size_t size,
		      unsigned int flags)
{
	struct tcp *sink = tcp_peek(to), *source = sink ? NULL : tcp_peek(from);
	struct io_call call = { .fd = sink ? to : from,
				.direction = sink ? TX : RX,
				.kernel_only = true };

	keep_udp_on_kernel(from, to);
	if ((!sink && !source) || from_offset || to_offset)
		return note_udp_splice(from, to,
				       REAL(splice)(from, from_offset, to, to_offset, size, flags));
	return IO_RESULT(
		&call,
		sink ? io_start(sink, &call)
		     : io_start_splice_out(source, &call, to, size, flags & SPLICE_F_NONBLOCK),
		REAL(splice)(from, NULL, to, NULL, size, flags));
}
