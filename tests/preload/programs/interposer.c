/* Another preloaded library, which finds the real calls late and in each of the usual ways. */
#include <dlfcn.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t write(int fd, const void *bytes, size_t size)
{
	return ((__typeof__(&write))dlsym(RTLD_NEXT, "write"))(fd, bytes, size);
}

int poll(struct pollfd *fds, nfds_t count, int timeout)
{
	return ((__typeof__(&poll))dlsym(RTLD_NEXT, "__poll"))(fds, count, timeout);
}

int close(int fd)
{
	return (int)syscall(SYS_close, fd);
}
