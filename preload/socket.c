/*
 * Making, connecting, shutting down and configuring sockets. The kernel does each; Shunt takes
 * note.
 */
#include "wrap.h"

#include <linux/sockios.h>
#include <stdarg.h>

#include "base/fd_thread.h"
#include "base/ownfd.h"
#include "calls/tcp.h"
#include "calls/tcp_options.h"
#include "calls/udp.h"
#include "process/descriptor.h"

EXPORT int socket(int domain, int type, int protocol)
{
	int fd;

	/* librdmacm would keep a connection to ibacm, by a number of the descriptor thread's table.
	 */
	if (unlikely(is_fd_thread) && (type & ~(SOCK_CLOEXEC | SOCK_NONBLOCK)) == SOCK_STREAM)
		return (int)with_errno(-EACCES);
	descriptor_prepare_open();
	fd = REAL(socket)(domain, type, protocol);
	if (tcp_is_kind(domain, type, protocol))
		KEEPING_ERRNO(tcp_created(fd));
	else if (udp_is_kind(domain, type, protocol))
		KEEPING_ERRNO(udp_created(fd));
	else
		descriptor_opened(fd);
	descriptor_mind_limit(fd);
	return fd;
}

EXPORT int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t size)
{
	const int result = REAL(bind)(fd, address, size);

	if (!result)
		KEEPING_ERRNO(udp_addressed(fd, NULL, 0));
	return result;
}

EXPORT int listen(int fd, int backlog)
{
	const int result = REAL(listen)(fd, backlog);

	if (!result)
		KEEPING_ERRNO(tcp_listening(fd));
	return result;
}

static int accepted(int listener, int fd)
{
	const int saved_errno = errno;

	if (tcp_of(file_peek(listener)))
		tcp_accepted(listener, fd);
	else
		descriptor_opened(fd);
	descriptor_mind_limit(fd);
	errno = saved_errno;
	return fd;
}

EXPORT int accept(int listener, __SOCKADDR_ARG address, socklen_t *size)
{
	int fd;

	descriptor_prepare_open();
	fd = REAL(accept)(listener, address, size);
	return accepted(listener, fd);
}

EXPORT int accept4(int listener, __SOCKADDR_ARG address, socklen_t *size, int flags)
{
	int fd;

	descriptor_prepare_open();
	fd = REAL(accept4)(listener, address, size, flags);
	return accepted(listener, fd);
}

EXPORT int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t size)
{
	const struct sockaddr *target = address.__sockaddr__;
	const bool disconnects = tcp_of(file_peek(fd)) && size >= sizeof(target->sa_family) &&
				 size <= sizeof(struct sockaddr_storage) &&
				 user_can_read(target, size) && target->sa_family == AF_UNSPEC;
	int result;

	if (disconnects)
		KEEPING_ERRNO(tcp_disconnecting(fd));
	result = REAL(connect)(fd, address, size);
	if (!disconnects && (!result || errno == EINPROGRESS || errno == EINTR))
		KEEPING_ERRNO(
			tcp_connected(fd, size >= sizeof(struct sockaddr_in) ? target : NULL));
	if (!result)
		KEEPING_ERRNO(udp_addressed(fd, target, size));
	return result;
}
ALSO_KNOWN_AS(connect, __connect);

EXPORT int shutdown(int fd, int how)
{
	bool deferred;

	KEEPING_ERRNO(deferred = tcp_shutting_down(fd, how));
	/* That FIN may have ended the connection already, which is no error. */
	if (deferred && how == SHUT_RDWR)
		KEEPING_ERRNO(REAL(shutdown)(fd, SHUT_RD));
	if (deferred)
		return 0;
	if (how >= SHUT_RD && how <= SHUT_RDWR)
		KEEPING_ERRNO(udp_hold(
			fd, (how != SHUT_WR ? POLLIN : 0U) | (how != SHUT_RD ? POLLOUT : 0U),
			BLOCKER_SHUTDOWN));
	this_thread.touched_kernel = true;
	return REAL(shutdown)(fd, how);
}

static void settings_changed(int fd)
{
	KEEPING_ERRNO(tcp_settings_changed(fd));
	KEEPING_ERRNO(udp_settings_changed(fd));
}

static bool changes_waiting(int level, int name)
{
	return level == SOL_SOCKET &&
	       (name == SO_RCVLOWAT || name == SO_RCVTIMEO_OLD || name == SO_SNDTIMEO_OLD ||
		name == SO_RCVTIMEO_NEW || name == SO_SNDTIMEO_NEW);
}

EXPORT int setsockopt(int fd, int level, int name, const void *value, socklen_t size)
{
	int result;

	KEEPING_ERRNO(udp_expect_option(fd, level, name, true));
	KEEPING_ERRNO(result = tcp_option_check(fd, level, name));
	result = result ? (int)with_errno(result) : REAL(setsockopt)(fd, level, name, value, size);
	if (!result)
		KEEPING_ERRNO(tcp_option_set(fd, level, name));
	if (!result && changes_waiting(level, name)) {
		KEEPING_ERRNO(blocking_note_option(fd, name, value));
		settings_changed(fd);
	} else if (!result) {
		KEEPING_ERRNO(udp_option_set(fd, level, name, value, size));
	}
	return result;
}

EXPORT int getsockopt(int fd, int level, int name, void *value, socklen_t *size)
{
	int result;

	KEEPING_ERRNO(udp_expect_option(fd, level, name, false));
	KEEPING_ERRNO(result = tcp_option_answer(fd, level, name, value, size));
	if (result)
		return 0;
	result = REAL(getsockopt)(fd, level, name, value, size);
	if (!result && MAYBE_NULL(size) && MAYBE_NULL(value)) {
		KEEPING_ERRNO(tcp_option_complete(fd, level, name, value, *size));
		KEEPING_ERRNO(udp_option_complete(fd, level, name, value, *size));
	}
	return result;
}

/* SIGIO comes only from the kernel's queues. */
static void use_signal_driven_io(int fd)
{
	KEEPING_ERRNO(tcp_hold_for_option(fd, SOCKET_OPTION_ASYNC));
	KEEPING_ERRNO(udp_hold_for_option(fd, POLLIN, SOCKET_OPTION_ASYNC));
}

static int real_fcntl(int fd, int command, int argument)
{
	return REAL(fcntl)(fd, command, (long)argument);
}

EXPORT int fcntl(int fd, int command, ...)
{
	va_list arguments;
	long argument;
	int result;

	va_start(arguments, command);
	argument = va_arg(arguments, long);
	va_end(arguments);
	descriptor_prepare_open();
	/*
	 * A program that walks its descriptors must not find Shunt's, and clear their
	 * close-on-exec.
	 */
	if (unlikely(ownfd_is(fd)) && !thread_is_inside())
		return (int)with_errno(-EBADF);
	if (command == F_SETFL && argument & O_ASYNC)
		use_signal_driven_io(fd);
	if (command == F_DUPFD || command == F_DUPFD_CLOEXEC)
		return descriptor_copy(real_fcntl, fd, command, (int)argument);
	result = REAL(fcntl)(fd, command, argument);
	if (command == F_SETFL)
		settings_changed(fd);
	return result;
}
ALSO_KNOWN_AS(fcntl, fcntl64);
ALSO_KNOWN_AS(fcntl, __fcntl);

/* The urgent byte comes after whatever is left in the ring. */
EXPORT int sockatmark(int fd)
{
	return tcp_has_ring_bytes(fd) ? 0 : REAL(sockatmark)(fd);
}

/* Returns the answer, or a negative number if it is the kernel's to give. */
static int answer_ioctl(int fd, unsigned int request)
{
	if (request == FIONREAD)
		return udp_of(file_peek(fd)) ? udp_next_size(fd) : tcp_unread(fd);
	return request == SIOCATMARK && tcp_has_ring_bytes(fd) ? 0 : -1;
}

/* The kernel has not seen a datagram that came by a fast path. */
static bool answer_stamp(int fd, unsigned int request, void *answer)
{
	const uint64_t time =
		request == SIOCGSTAMP_OLD || request == SIOCGSTAMPNS_OLD ? udp_last_arrival(fd) : 0;
	struct timespec stamp = clock_to_timespec(time);

	if (request == SIOCGSTAMP_OLD)
		stamp.tv_nsec /= 1000;
	return time && user_copy(answer, &stamp, sizeof(stamp));
}

EXPORT int ioctl(int fd, unsigned long request, ...)
{
	va_list arguments;
	int *argument;
	int result;

	va_start(arguments, request);
	argument = va_arg(arguments, int *);
	va_end(arguments);
	/* At a bad address the real call gives the error. */
	if (answer_stamp(fd, (unsigned int)request, argument))
		return 0;
	result = answer_ioctl(fd, (unsigned int)request);
	if (result >= 0 && user_copy(argument, &result, sizeof(result)))
		return 0;
	result = REAL(ioctl)(fd, request, argument);
	if (!result && (unsigned int)request == FIONBIO)
		settings_changed(fd);
	else if (!result && (unsigned int)request == FIOASYNC && argument && *argument)
		use_signal_driven_io(fd);
	return result;
}
