/* read, recv and their families. */
#include "base/sys.h"
#include "io.h"
#include "process/adopt.h"

/* The error queue is read in the same way for TCP as for UDP. */
#define MESSAGE_OR_REAL(fd, flags, call, real_call)                                             \
	SHUNT_OR_REAL(udp_of(file_peek(fd)) || ((flags)&MSG_ERRQUEUE && tcp_of(file_peek(fd))), \
		      call, real_call)

/* What the kernel says of recvfrom's room for an address, once it has taken the bytes. */
static ALWAYS_INLINE int check_name_size(socklen_t *size)
{
	if (!user_can_write(size, sizeof(*size)))
		return -EFAULT;
	return *size > INT_MAX ? -EINVAL : 0;
}

/* Returns a size, or a negative number if the call has to go the long way. */
static ALWAYS_INLINE ssize_t receive_quickly(struct file *entry, int fd, void *buffer, size_t size,
					     int flags, struct sockaddr *name, socklen_t *name_size)
{
	struct tcp *tcp = tcp_of(entry);
	struct udp *udp = udp_of(entry);

	if (unlikely((!tcp && !udp) || thread_is_inside() || size - 1 >= SSIZE_MAX ||
		     (name && check_name_size(name_size))))
		return -1;
	if (udp)
		return udp_receive_quickly(udp, fd, &(struct iovec){ buffer, size }, flags, name,
					   name_size);
	size = quick_may_serve(tcp) ? quick_receive(tcp, fd, buffer, size, flags) : 0;
	/* TCP gives no address. */
	if (size && name)
		*name_size = 0;
	return size ? (ssize_t)size : -1;
}

static ALWAYS_INLINE ssize_t start_read(struct tcp *tcp, struct io_call *call, int fd,
					const struct iovec *parts, size_t count, int flags)
{
	/* Unlike recv, a read of nothing does not look at the socket. */
	if (!io_call_init(call, fd, RX, parts, count, flags) || !call->transfer.size)
		return IO_KERNEL;
	return io_start(tcp, call);
}

static ALWAYS_INLINE ssize_t start_recv(struct tcp *tcp, struct io_call *call, int fd,
					const struct iovec *parts, size_t count, int flags,
					struct receipt_stamp *receipt, struct msghdr *message)
{
	expect_reports_if(flags & MSG_PEEK, tcp, fd);
	if (unlikely(flags & MSG_OOB) && sys_poll_one(fd, POLLPRI) & POLLPRI)
		tcp_hold(fd, POLLIN, BLOCKER_URGENT_DATA, FOREVER);
	if (!io_call_init(call, fd, RX, parts, count, flags) || flags & MSG_OOB)
		return IO_KERNEL;
	call->transfer.receipt = receipt;
	call->message = message;
	return io_start(tcp, call);
}

static NOINLINE ssize_t read_fully(int fd, void *buffer, size_t size)
{
	struct tcp *tcp = tcp_peek(fd);
	const struct iovec part = { buffer, size };
	struct io_call call;

	if (!tcp)
		return UDP_OR_REAL(fd, udp_readv(fd, &part, 1, 0), REAL(read)(fd, buffer, size));
	return IO_RESULT(&call, start_read(tcp, &call, fd, &part, 1, 0),
			 REAL(read)(fd, buffer, size));
}

EXPORT ssize_t read(int fd, void *buffer, size_t size)
{
	struct file *entry = file_entry(fd);
	ssize_t result;

	if (is_plain(entry))
		return REAL(read)(fd, buffer, size);
	result = receive_quickly(entry, fd, buffer, size, 0, NULL, NULL);
	return likely(result >= 0) ? result : read_fully(fd, buffer, size);
}
ALSO_KNOWN_AS(read, __read);

EXPORT ssize_t readv(int fd, const struct iovec *parts, int count)
{
	struct tcp *tcp = tcp_for_vector(fd, parts, (size_t)count);
	struct io_call call;

	if (!tcp)
		return UDP_OR_REAL(fd, udp_readv(fd, parts, count, 0),
				   REAL(readv)(fd, parts, count));
	return IO_RESULT(&call, start_read(tcp, &call, fd, parts, (size_t)count, 0),
			 REAL(readv)(fd, parts, count));
}

EXPORT ssize_t preadv2(int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
	struct tcp *tcp = offset == -1 ? tcp_for_vector(fd, parts, (size_t)count) : NULL;
	struct io_call call;

	if (!tcp)
		return UDP_OR_REAL(fd,
				   offset == -1 ? udp_readv(fd, parts, count,
							    flags & RWF_NOWAIT ? MSG_DONTWAIT : 0)
						: UDP_KERNEL,
				   REAL(preadv2)(fd, parts, count, offset, flags));
	return IO_RESULT(&call,
			 start_read(tcp, &call, fd, parts, (size_t)count,
				    flags & RWF_NOWAIT ? MSG_DONTWAIT : 0),
			 REAL(preadv2)(fd, parts, count, offset, flags));
}
ALSO_KNOWN_AS(preadv2, preadv64v2);

static NOINLINE ssize_t recv_message(int fd, void *buffer, size_t size, int flags)
{
	return MESSAGE_OR_REAL(fd, flags, udp_recvfrom(fd, buffer, size, flags, NULL, NULL),
			       REAL(recv)(fd, buffer, size, flags));
}

static NOINLINE ssize_t recv_stream(int fd, void *buffer, size_t size, int flags, struct tcp *tcp)
{
	const struct iovec part = { buffer, min_size(size, TRANSFER_MAX) };
	struct io_call call;

	return IO_RESULT(&call, start_recv(tcp, &call, fd, &part, 1, flags, NULL, NULL),
			 REAL(recv)(fd, buffer, size, flags));
}

/* Two functions with small frames, since the bytes wait for every return. */
static NOINLINE ssize_t recv_fully(int fd, void *buffer, size_t size, int flags)
{
	struct tcp *tcp = tcp_peek(fd);

	return !tcp || flags & MSG_ERRQUEUE ? recv_message(fd, buffer, size, flags)
					    : recv_stream(fd, buffer, size, flags, tcp);
}

EXPORT ssize_t recv(int fd, void *buffer, size_t size, int flags)
{
	const ssize_t result = receive_quickly(file_entry(fd), fd, buffer, size, flags, NULL, NULL);

	return likely(result >= 0) ? result : recv_fully(fd, buffer, size, flags);
}
ALSO_KNOWN_AS(recv, __recv);

static NOINLINE ssize_t recvfrom_fully(int fd, void *buffer, size_t size, int flags,
				       __SOCKADDR_ARG address, socklen_t *address_size)
{
	struct tcp *tcp = tcp_peek(fd);
	const struct iovec part = { buffer, min_size(size, TRANSFER_MAX) };
	struct io_call call;
	ssize_t started;

	if (!tcp || flags & MSG_ERRQUEUE)
		return MESSAGE_OR_REAL(
			fd, flags,
			udp_recvfrom(fd, buffer, size, flags, address.__sockaddr__, address_size),
			REAL(recvfrom)(fd, buffer, size, flags, address, address_size));
	started = start_recv(tcp, &call, fd, &part, 1, flags, NULL, NULL);
	/* TCP gives no address. */
	if (started >= 0 && address.__sockaddr__) {
		const int error = check_name_size(address_size);

		if (error)
			return with_errno(error);
		*address_size = 0;
	}
	return IO_RESULT(&call, started,
			 REAL(recvfrom)(fd, buffer, size, flags, address, address_size));
}

EXPORT ssize_t recvfrom(int fd, void *buffer, size_t size, int flags, __SOCKADDR_ARG address,
			socklen_t *address_size)
{
	const ssize_t result = receive_quickly(file_entry(fd), fd, buffer, size, flags,
					       address.__sockaddr__, address_size);

	return likely(result >= 0) ? result
				   : recvfrom_fully(fd, buffer, size, flags, address, address_size);
}

/* Returns the size of the control data. */
static NOINLINE size_t put_stamp(struct msghdr *message, const struct receipt_stamp *receipt)
{
	struct control control = { message, 0, message->msg_controllen };

	if (receipt->time.software || receipt->time.device)
		stamping_put(&receipt->stamping, &control, receipt->time.software,
			     receipt->time.device);
	return control.used;
}

EXPORT ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
	struct tcp *tcp = tcp_for_message(fd, message);
	struct receipt_stamp receipt;
	struct io_call call;
	bool has_room, wants_stamp;
	ssize_t result;

	if (!tcp || flags & MSG_ERRQUEUE) {
		result = MESSAGE_OR_REAL(fd, flags,
					 message ? udp_recvmsg(fd, message, flags) : UDP_KERNEL,
					 REAL(recvmsg)(fd, message, flags));
		if (result >= 0 && message && message->msg_controllen)
			KEEPING_ERRNO(adopt_received(fd, message, flags));
		return result;
	}
	has_room = message->msg_controllen;
	expect_reports_if(has_room, tcp, fd);
	wants_stamp = load_relaxed(&tcp->stream.stamps.are_on);
	if (unlikely(wants_stamp))
		receipt = (struct receipt_stamp){ 0 };
	result = start_recv(tcp, &call, fd, message->msg_iov, message->msg_iovlen, flags,
			    wants_stamp ? &receipt : NULL, has_room ? message : NULL);
	if (result >= 0 && (!has_room || call.message)) {
		if (unlikely(!user_can_write(message, sizeof(*message))))
			return with_errno(-EFAULT);
		if (message->msg_name)
			message->msg_namelen = 0;
		message->msg_flags = flags & MSG_CMSG_CLOEXEC;
		message->msg_controllen = unlikely(wants_stamp) ? put_stamp(message, &receipt) : 0;
	}
	return IO_RESULT(&call, result, REAL(recvmsg)(fd, message, flags));
}

/* As in the kernel, the timeout is looked at only between messages. */
static int receive_each(int fd, struct mmsghdr *messages, unsigned int count, int flags,
			struct timespec *timeout)
{
	const uint64_t deadline =
		timeout ? clock_add(clock_now(), clock_from_timespec(timeout)) : FOREVER;
	const int saved_errno = errno;
	unsigned int done = 0;

	while (done < count) {
		const int more_flags = done && flags & MSG_WAITFORONE ? MSG_DONTWAIT : 0;
		const ssize_t size = recvmsg(fd, &messages[done].msg_hdr,
					     (flags & ~MSG_WAITFORONE) | more_flags);
		uint64_t now;

		if (size < 0 || !io_report_size(&messages[done], size))
			break;
		done++;
		if (!timeout)
			continue;
		now = min_u64(clock_now(), deadline);
		*timeout = clock_to_timespec(deadline - now);
		if (now == deadline)
			break;
	}
	if (count && !done)
		return -1;
	errno = saved_errno;
	return (int)done;
}

EXPORT int recvmmsg(int fd, struct mmsghdr *messages, unsigned int count, int flags,
		    struct timespec *timeout)
{
	int done;

	if (messages && (tcp_peek(fd) || (flags & MSG_ERRQUEUE && udp_of(file_peek(fd)))) &&
	    (!timeout || (user_can_write(timeout, sizeof(*timeout)) && clock_is_valid(timeout))))
		return receive_each(fd, messages, count, flags, timeout);
	done = (int)UDP_OR_REAL(fd, udp_receive(fd, messages, count, flags, timeout),
				REAL(recvmmsg)(fd, messages, count, flags, timeout));
	for (int i = 0; messages && i < done; i++)
		if (messages[i].msg_hdr.msg_controllen)
			KEEPING_ERRNO(adopt_received(fd, &messages[i].msg_hdr, flags));
	return done;
}

WRAPPER(ssize_t, __read_chk, int fd, void *buffer, size_t size, size_t room)
{
	if (size > room)
		__chk_fail();
	return read(fd, buffer, size);
}

WRAPPER(ssize_t, __recv_chk, int fd, void *buffer, size_t size, size_t room, int flags)
{
	if (size > room)
		__chk_fail();
	return recv(fd, buffer, size, flags);
}

WRAPPER(ssize_t, __recvfrom_chk, int fd, void *buffer, size_t size, size_t room, int flags,
	struct sockaddr *address, socklen_t *address_size)
{
	if (size > room)
		__chk_fail();
	return recvfrom(fd, buffer, size, flags, address, address_size);
}
