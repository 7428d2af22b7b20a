/* close, dup and their families, and the calls that tell which socket a descriptor is. */
#include "wrap.h"

#include <limits.h>

#include "base/ownfd.h"
#include "base/user_memory.h"
#include "process/descriptor.h"
#include "process/relay/relay.h"

/* To the application, Shunt's own descriptors are not open. */
static bool is_hidden(int fd)
{
	return unlikely(ownfd_is(fd)) && !thread_is_inside();
}

EXPORT int close(int fd)
{
	bool concerns_shunt;
	int result;

	descriptor_prepare_close();
	if (is_hidden(fd))
		return (int)with_errno(-EBADF);
	this_thread.touched_kernel = true;
	KEEPING_ERRNO(concerns_shunt =
			      descriptor_close_concerns_shunt(fd) || descriptor_may_be_borrowed());
	if (!concerns_shunt)
		return REAL(close)(fd);
	thread_allow_cancel();
	KEEPING_ERRNO(result = descriptor_close(fd));
	return (int)with_errno(result);
}
ALSO_KNOWN_AS(close, __close);

EXPORT int close_range(unsigned int first, unsigned int last, int flags)
{
	descriptor_prepare_close();
	return (int)with_errno(descriptor_close_range(first, last, flags));
}

EXPORT void closefrom(int first)
{
	const int saved_errno = errno;

	descriptor_prepare_close();
	first = first < 0 ? 0 : first;
	/* Without close_range, everything up to Shunt's last descriptor goes one by one. */
	if (descriptor_close_range((unsigned int)first, UINT_MAX, 0)) {
		for (; ownfd_next(first) >= 0 || fdmap_next(&file_table, first) >= 0; first++)
			close(first);
		REAL(closefrom)(first);
	}
	errno = saved_errno;
}

static int real_dup(int fd, int command, int lowest)
{
	(void)command, (void)lowest;
	return REAL(dup)(fd);
}

EXPORT int dup(int fd)
{
	descriptor_prepare_open();
	return descriptor_copy(real_dup, fd, F_DUPFD, 0);
}

static int real_dup2(int fd, int to, int flags)
{
	(void)flags;
	return REAL(dup2)(fd, to);
}

EXPORT int dup2(int fd, int to)
{
	descriptor_prepare_close();
	return descriptor_replace(real_dup2, fd, to, 0);
}
ALSO_KNOWN_AS(dup2, __dup2);

EXPORT int dup3(int fd, int to, int flags)
{
	descriptor_prepare_close();
	return descriptor_replace(REAL(dup3), fd, to, flags);
}

static int get_address(int (*real_call)(int, __SOCKADDR_ARG, socklen_t *), int fd, bool remote,
		       __SOCKADDR_ARG address, socklen_t *size)
{
	const struct file *file = vfork_is_child() ? NULL : file_peek(fd);
	struct sockaddr_in6 real;
	socklen_t room, real_size;

	if (likely(!file || !file->is_stand_in) || !user_copy(&room, size, sizeof(room)))
		return real_call(fd, address, size);
	/* The kernel checks the arguments. Both sockets are of one family. */
	if (real_call(fd, address, size))
		return -1;
	real_size = relay_real_address(fd, remote, &real);
	if (room)
		memcpy(address.__sockaddr__, &real, min_size(room, real_size));
	return 0;
}

EXPORT int getsockname(int fd, __SOCKADDR_ARG address, socklen_t *size)
{
	return get_address(REAL(getsockname), fd, false, address, size);
}

EXPORT int getpeername(int fd, __SOCKADDR_ARG address, socklen_t *size)
{
	return get_address(REAL(getpeername), fd, true, address, size);
}
